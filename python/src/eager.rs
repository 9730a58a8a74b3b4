//! The reasons that a user is given for a call that was not compiled.

/// Why an entry runs eagerly.
#[derive(Debug, thiserror::Error)]
pub enum Eager {
    #[error("its plan is still being compiled")]
    Compiling,
    #[error("swap_after asks for more eager calls")]
    SwapAfter,
    #[error("the compile queue is full, so a later call will ask again")]
    QueueFull,
    #[error("no plan is installed or cached for this call, and on_miss forbids making one{0}")]
    NoPlan(String),
    #[error("it has reached its recompile_limit of {limit}{reason}")]
    Limit { limit: usize, reason: String },
    #[error("what it reads has changed under {0} traces. Raise stall_ms, or pass background=False")]
    Restless(usize),
    #[error("the process has no room for a compile: {0}")]
    NoRoom(String),
    #[error("{0} is on, and must see your code run")]
    Watched(&'static str),
    #[error("stoker failed on it: {0}")]
    Fault(String),
    #[error("a dispatch mode, a functorch transform, forward-mode differentiation or jit tracing is active")]
    Mode,
    #[error("the stance is force_eager, or torch._dynamo.config.disable is set")]
    Forced,
    #[error("a checkpoint is recomputing what ran eagerly")]
    Recomputation,
    #[error("it has collectives, and a checkpoint is around the compiled call")]
    CheckpointedCollectives,
    #[error("saved-tensor hooks were pushed inside the compiled call, and may compute this again outside it")]
    InnerHooks,
    #[error("under saved-tensor hooks, its plan takes over once the eager forwards have had their backward")]
    AwaitsBackward,
    #[error("the setting `target` builds for wider vectors than this processor has")]
    OtherTarget,
    #[error("another thread changed what its guards read")]
    Changed,
    #[error("it was called from inside the compiler, from a signal handler, or at exit")]
    CannotWait,
    #[error("{0}")]
    Unusable(String),
}

impl Eager {
    pub fn is_for_want_of_a_plan(&self) -> bool {
        matches!(self, Eager::Compiling | Eager::SwapAfter | Eager::QueueFull | Eager::NoPlan(_) | Eager::Limit { .. })
    }
}
