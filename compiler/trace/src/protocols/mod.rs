//! Python's object model. With these right, `nn.Module`, dataclasses and the like are ordinary code.

pub mod attributes;
mod calls;
pub mod caught;
mod classes;
mod descriptors;
mod iteration;
mod operators;

pub use classes::{class_title, raw_class_attr};
pub use operators::binary_named;
