//! Graphs, sizes, loop IR and plans, as plain data.
//!
//! Nothing here holds an address or knows about Python or I/O, so the same bytes serve this process, the
//! next one and another machine.

pub mod attention;
pub mod graph;
pub mod guard;
pub mod history;
pub mod loops;
pub mod operators;
pub mod plan;
pub mod program;
pub mod scalar;
pub mod script;
pub mod size;
mod text;
pub mod types;

pub use operators::Operator;
pub use scalar::{Bindings, Compare, Cond, Float, Real, RealSym};
pub use size::{Size, Sym};
pub use types::{DType, Device, TensorType};

/// A content hash.
pub type Digest = [u8; 32];

/// Hashes any IR by its encoding.
pub fn digest(value: &impl bincode::Encode) -> Digest {
    let mut hasher = blake3::Hasher::new();
    bincode::encode_into_std_write(value, &mut hasher, bincode::config::standard()).expect("a hasher takes any bytes");
    *hasher.finalize().as_bytes()
}

/// Declares a typed index that prints as its prefix and number.
#[macro_export]
macro_rules! index_type {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, bincode::Encode, bincode::Decode)]
        pub struct $name(pub u32);

        impl $name {
            pub fn new(index: usize) -> Self {
                Self(u32::try_from(index).expect("fewer than 2^32 entities"))
            }

            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, concat!($prefix, "{}"), self.0)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}
