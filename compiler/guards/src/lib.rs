//! Links and evaluates guards.
//!
//! Guards link to one flat program, in which each path is read once. Most of what it reads is the same from
//! one call to the next, so a walk that passes leaves a shortcut for the next.

#![allow(unsafe_code, reason = "guards read CPython's objects through borrowed pointers, on every call")]

mod abstract_class;
mod access;
mod beside;
mod check;
mod describe;
mod evidence;
mod failure;
mod linked;
mod literal;
mod objects;
mod program;
mod shortcut;
#[cfg(test)]
mod tests;

pub use access::read;
pub use beside::beside_caller;
pub use describe::{describe, describe_checks, input_names};
pub use linked::{Answer, Linked, Match};
pub use literal::{MOST_ITEMS, literal_of, to_python};
