//! Records the ATen operators that torch runs on stand-in tensors.
