//! What the interpreter does with a Python function in place of inlining it. `stoker._special` says which get what.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[derive(Clone, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Treatment {
    /// This function of `stoker._models` runs in its place, with torch as a first argument.
    #[strum(disabled)]
    Model(String),
    /// The same, but the model is also given the function.
    #[strum(disabled)]
    Around(String),

    // A fixed answer.
    True,
    False,
    Compiling,
    Nothing,
    FirstArgument,
    Break,

    // Called for real while tracing.
    Annotation,
    Pure,
    GpuQuery,
    SetUp,
    Import,
    Fill,

    // Called for real by the script.
    DrawInt,
    DrawFloat,
    Launch,
    Report,
    Collective,
    GeneratorState,
    EnterRange,
    LeaveRange,

    // Known to the recorder.
    Check,
    Checkpoint,
    RegisterHook,
    ModuleHook,
    Functorch,
    CorrectAliasing,

    // Inlined in another way.
    Unwrap,
    Unbroken,
    FlexAttention,

    // What the interpreter offers to models, each of which says what it does.
    IsPlain,
    Special,
    Refuse,
    Native,
    Branch,
    Repeat,
    Known,
    LeavesOf,
    Differentiate,
    InForwardMode,
    AsWritten,
    MemoryOf,
    IsSymbolic,
    AdoptResults,
    RealResult,
    Portable,
}

impl Treatment {
    pub fn named(name: &str) -> PyResult<Treatment> {
        match name.split_once(' ') {
            Some(("model", model)) => Ok(Treatment::Model(model.to_owned())),
            Some(("around", model)) => Ok(Treatment::Around(model.to_owned())),
            _ => name.parse().map_err(|_| PyValueError::new_err(format!("there is no treatment {name:?}"))),
        }
    }
}
