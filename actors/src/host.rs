//! What the actors ask of the process that they compile for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use stoker_executor::KernelCode;
use stoker_ir::Digest;
use stoker_ir::plan::{Capture, Plan};
use stoker_ir::program::Lowered;

/// A bug of ours, in words. It fails one compile.
pub type Fault = String;

/// How a fault starts that is no bug, and of which the user has been told.
pub const UNSERVED_GPU: &str = "stoker has no kernels for this GPU";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// With the hash of its bytes.
    Cache(Digest),
    Trace,
}

/// A plan with all that it needs to run.
pub struct Finished {
    pub plan: Arc<Plan>,
    /// For each kernel of each graph, in order.
    pub code: Vec<KernelCode>,
    /// How many of its first calls are checked, and against what: its graphs with no kernels.
    pub verified_calls: u32,
    pub references: Vec<Lowered>,
    /// How long it took to trace and lower.
    pub cost: Duration,
}

/// Each method may block the thread that calls it.
pub trait Host: Send + Sync + 'static {
    /// The call that missed.
    type Call: Send + Sync + 'static;

    /// The stored plans whose guards it has been given already.
    fn known_plans(&self, call: &Self::Call) -> Result<BTreeSet<Digest>, Fault>;

    /// The candidate whose guards the call matches. `fresh` has those that were not known.
    fn choose(
        &self,
        call: &Self::Call,
        candidates: Vec<Digest>,
        fresh: BTreeMap<Digest, Arc<Plan>>,
    ) -> Result<Option<Digest>, Fault>;

    /// Nothing was found, and nothing is to be traced.
    fn leave(&self, call: &Self::Call) -> Result<(), Fault>;

    /// `None` ends the compile without a failure.
    fn trace(&self, call: &Self::Call) -> Result<Option<Capture>, Fault>;

    /// From here on, calls can tell whether this compile is for them.
    fn publish(&self, call: &Self::Call, capture: &Capture, origin: Origin) -> Result<(), Fault>;

    /// Says whether the plan is to be stored now.
    fn install(&self, call: &Self::Call, finished: Finished) -> Result<bool, Fault>;

    /// Called once for a compile that failed, before anyone who waits for it wakes.
    fn failed(&self, call: &Self::Call, fault: Fault);
}
