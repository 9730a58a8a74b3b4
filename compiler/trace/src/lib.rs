//! The symbolic bytecode interpreter.
