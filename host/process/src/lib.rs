//! How stoker's threads share a process with a program that knows nothing of them.

mod environment;
pub mod forks;
pub mod pace;
pub mod room;

pub use environment::Environment;
