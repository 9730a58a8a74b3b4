//! What the actors ask of the compiler.

/// A bug of ours, in words. It fails one compile.
pub type Fault = String;

pub enum Lookup<Plan, Code> {
    /// A stored plan serves the call, and all of its code is at hand.
    Hit(Plan, Code),
    /// A stored plan serves the call, but some of its code must be built again.
    Unbuilt(Plan),
    Miss,
    /// Nothing was found, and nothing is to be traced.
    Settled,
}

/// The stages of a compile. Each runs on its actor's thread and may block it.
pub trait Stages: Send + Sync + 'static {
    /// One miss, with whatever its stages share.
    type Job: Send + Sync + 'static;
    type Capture: Send + 'static;
    type Plan: Send + 'static;
    type Code: Send + 'static;

    fn lookup(&self, job: &Self::Job) -> Result<Lookup<Self::Plan, Self::Code>, Fault>;

    /// `None` ends the compile without a failure.
    fn trace(&self, job: &Self::Job) -> Result<Option<Self::Capture>, Fault>;

    fn guards(&self, job: &Self::Job, capture: Self::Capture) -> Result<Self::Capture, Fault>;

    fn codegen(&self, job: &Self::Job, capture: Self::Capture) -> Result<Self::Plan, Fault>;

    /// Runs on a thread of its own, so that a slow build holds up no other compile. It opens its own spans.
    fn build(&self, job: &Self::Job, plan: &Self::Plan) -> Result<Self::Code, Fault>;

    /// Says whether the plan is to be stored now.
    fn install(&self, job: &Self::Job, plan: &Self::Plan, code: Self::Code) -> Result<bool, Fault>;

    fn store(&self, job: &Self::Job, plan: &Self::Plan) -> Result<(), Fault>;

    /// Called once for a compile that failed, before anyone who waits for it wakes.
    fn failed(&self, job: &Self::Job, fault: Fault);
}
