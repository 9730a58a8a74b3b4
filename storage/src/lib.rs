//! The persistent cache. It stores plans and machine code without knowing what either means.
//!
//! What must stay true:
//! - Records are the only truth. Each is a checksummed file, published by rename, so a reader needs no lock.
//! - Locks and leases only save work. Where they do nothing, results are the same.
//! - A process that trains never opens sled. It leaves notes in a journal, and a helper process folds them
//!   into the index, which orders, totals and evicts. It alone knows uses, costs and tunings, which only save work.
//! - No failure here stops training. It costs a miss and one warning.

pub mod bundle;
mod cache;
mod envelope;
mod folder;
pub mod index;
mod lease;
mod notes;
mod record;
mod shared;
mod trust;
mod warnings;

pub use cache::{Cache, StoredPlan};
pub use envelope::{Damage, FORMAT, decode, encode};
pub use folder::{Error, Folder};
pub use lease::{Lease, LeaseWatch};
pub use notes::Tuning;
pub use record::{Library, Name};
pub use shared::{Server, ServerError};
pub use warnings::Warnings;

/// A content hash.
pub type Digest = [u8; 32];

pub fn hex(digest: &Digest) -> String {
    blake3::Hash::from_bytes(*digest).to_hex().to_string()
}

pub fn from_hex(text: &str) -> Option<Digest> {
    blake3::Hash::from_hex(text).ok().map(Into::into)
}
