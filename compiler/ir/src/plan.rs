//! A plan: what serves one kind of call, or the rest of a frame after a break.

mod sightings;

use std::sync::Arc;

use bincode::{Decode, Encode};

pub use self::sightings::Sightings;
use crate::Bindings;
use crate::graph::Graph;
use crate::guard::Guards;
use crate::program::Lowered;
use crate::script::Script;

/// Where a trace starts, and what its inputs mean.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Entry {
    /// The inputs are any callable, then its arguments, of which the last go by these keywords.
    Call { positional: u32, keywords: Vec<String> },
    /// The inputs are a Python function, then the locals marked true, then the stack entries marked true.
    /// See [`crate::script::LiveFrame`] for their order.
    Resume { at: u32, locals: Vec<bool>, stack: Vec<bool> },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Location {
    pub file: String,
    pub line: u32,
    pub function: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum StopKind {
    /// A graph break: the tracer cannot follow this.
    Unsupported,
    /// The user's code raises here, and eager must be the one to do it.
    Raises,
    /// The next turn of a loop that an earlier break left, which is no new break.
    LoopTurn,
}

/// Why a trace ended before its entry returned.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Stop {
    pub kind: StopKind,
    /// Stable, as `B003`.
    pub code: String,
    pub explanation: String,
    pub hint: String,
    /// Outermost first.
    pub stack: Vec<Location>,
}

/// What the tracer makes.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Capture {
    pub entry: Entry,
    pub guards: Guards,
    pub script: Script,
    /// More than one where real calls must come in between, as for a tensor hook.
    pub graphs: Vec<Graph>,
    /// The symbols' values while tracing, to guide choices that do not affect results.
    pub hints: Bindings,
    pub stop: Option<Stop>,
    pub sightings: Sightings,
    /// The architectures of the process's GPUs, if the trace may have depended on them.
    pub gpus: Option<Vec<u16>>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Plan {
    pub capture: Capture,
    /// One for each graph.
    pub lowered: Vec<Arc<Lowered>>,
}
