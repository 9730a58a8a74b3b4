//! Interprets loop IR over tiles, with no C compiler.
