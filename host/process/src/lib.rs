//! How stoker's threads share a process with a program that knows nothing of them.

mod contain;
mod environment;
pub mod forks;
pub mod heap;
mod limits;
pub mod pace;
pub mod room;

pub use contain::contain;
pub use environment::Environment;
