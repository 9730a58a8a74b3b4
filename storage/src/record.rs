//! The records of format 1. Changing one of these types means a new format.

use std::collections::BTreeMap;
use std::fmt;

use bincode::{Decode, Encode};

use crate::envelope::{Envelope, Kind, Record};
use crate::{Damage, Digest, Tuning, from_hex, hex};

#[derive(Encode, Decode)]
pub struct PlanRecord {
    pub key: Digest,
    /// For people: the function's name.
    pub label: String,
    pub bytes: Vec<u8>,
}

/// A shared object from one run of a compiler.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Library {
    /// The keys of the kernels in it.
    pub kernels: Vec<Digest>,
    pub bytes: Vec<u8>,
}

/// Says which library holds a kernel.
#[derive(Encode, Decode)]
pub struct KernelRecord {
    pub key: Digest,
    pub library: Digest,
    /// The local compiler that built it. Code from a bundle or a fleet has none, and serves whatever is installed.
    pub compiler: Option<Digest>,
}

/// Opens a bundle, and lists the records that follow it.
#[derive(Encode, Decode)]
pub struct Manifest {
    pub names: Vec<Name>,
}

/// The index's tunings, for processes that may not open it.
pub type TuningsRecord = BTreeMap<Digest, Tuning>;

impl Record for TuningsRecord {
    const KIND: Kind = Kind::Tunings;
}

impl Record for PlanRecord {
    const KIND: Kind = Kind::Plan;
}

impl Record for Library {
    const KIND: Kind = Kind::Library;
}

impl Record for KernelRecord {
    const KIND: Kind = Kind::Kernel;
}

impl Record for Manifest {
    const KIND: Kind = Kind::Bundle;
}

/// The address of a record that is counted, listed and evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub enum Name {
    Plan { key: Digest, id: Digest },
    Library { id: Digest },
}

pub enum Artifact {
    Plan(PlanRecord),
    Library(Library),
}

impl Name {
    pub fn id(&self) -> &Digest {
        let (Self::Plan { id, .. } | Self::Library { id }) = self;
        id
    }

    /// The inverse of `Display`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        match text.split('-').collect::<Vec<_>>()[..] {
            ["plan", key, id] => Some(Self::Plan { key: from_hex(key)?, id: from_hex(id)? }),
            ["library", id] => Some(Self::Library { id: from_hex(id)? }),
            _ => None,
        }
    }

    /// Decodes the record, provided that it is the one that this name stands for.
    pub(crate) fn open(&self, envelope: &Envelope) -> Result<Artifact, Damage> {
        if envelope.id() != *self.id() {
            return Err(Damage::Misplaced);
        }
        match self {
            Self::Library { .. } => envelope.open().map(Artifact::Library),
            Self::Plan { key, .. } => {
                let plan: PlanRecord = envelope.open()?;
                if plan.key == *key { Ok(Artifact::Plan(plan)) } else { Err(Damage::Misplaced) }
            }
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plan { key, id } => write!(f, "plan-{}-{}", hex(key), hex(id)),
            Self::Library { id } => write!(f, "library-{}", hex(id)),
        }
    }
}
