//! The program's own objects: reading them under guards, and writing to them without changing them.

pub mod containers;
pub mod identities;
mod import;
pub mod journal;
pub mod moment;
pub mod reads;
pub mod rereads;
pub mod sequences;
pub mod shared;
pub mod sightings;
pub mod texts;
