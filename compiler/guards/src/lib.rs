//! Builds, links and evaluates guards.

#![allow(unsafe_code, reason = "guards read CPython's objects through borrowed pointers, on every call")]

mod access;
mod literal;
mod objects;

pub use access::read;
pub use literal::{literal_of, to_python};
