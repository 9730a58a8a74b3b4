//! Why a run stopped, and what eager would have raised.

use pyo3::exceptions::{PyIndexError, PyRuntimeError};
use pyo3::prelude::*;
use stoker_ir::Device;
use stoker_ir::program::Raises;

pyo3::import_exception!(torch, OutOfMemoryError);

#[derive(Debug)]
pub enum RunError {
    /// Nothing happened, and the generators are as they were: run eagerly.
    Retry,
    Raise(PyErr),
    /// Our own bug.
    Fault(String),
}

impl From<PyErr> for RunError {
    fn from(error: PyErr) -> RunError {
        RunError::Raise(error)
    }
}

/// Why a schedule stopped.
#[derive(Debug)]
pub(crate) enum Failure {
    /// A kernel met a bad value. It holds the kernel's label.
    Check(Raises, String),
    Assert,
    OutOfMemory,
    OutOfGpuMemory,
    Python(PyErr),
    Fault(String),
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Failure {
        Failure::Python(error)
    }
}

impl Failure {
    pub fn no_room_on(device: Device) -> Failure {
        if matches!(device, Device::Cuda(_)) { Failure::OutOfGpuMemory } else { Failure::OutOfMemory }
    }

    pub fn is_out_of_memory(&self, py: Python<'_>) -> bool {
        match self {
            Failure::Python(error) => error.is_instance_of::<OutOfMemoryError>(py),
            other => matches!(other, Failure::OutOfMemory | Failure::OutOfGpuMemory),
        }
    }

    /// For a failure that eager cannot be left to repeat.
    pub fn into_exception(self) -> PyErr {
        match self {
            Failure::Check(Raises::IndexError, label) => {
                PyIndexError::new_err(format!("index out of range (in the fused operators: {label})"))
            }
            Failure::Check(Raises::RuntimeError, label) => {
                PyRuntimeError::new_err(format!("an index or value is out of range (in the fused operators: {label})"))
            }
            Failure::Assert => PyRuntimeError::new_err("a check on a size or number that depends on data failed"),
            // Batch-size finders know these errors by their classes and their first words.
            Failure::OutOfMemory => {
                PyRuntimeError::new_err("DefaultCPUAllocator: can't allocate memory for a compiled step")
            }
            Failure::OutOfGpuMemory => OutOfMemoryError::new_err("CUDA out of memory. A compiled step needs more."),
            Failure::Python(error) => error,
            Failure::Fault(reason) => PyRuntimeError::new_err(format!("stoker failed, and this is its bug: {reason}")),
        }
    }
}
