//! The door to torch: its C ABI and private entry points.
