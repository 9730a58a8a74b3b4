//! Why a run stopped, and what eager would have raised.

use pyo3::exceptions::{PyIndexError, PyRuntimeError};
use pyo3::prelude::*;
use stoker_executor::Halt;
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
pub enum Failure {
    Halt(Halt),
    Python(PyErr),
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Failure {
        Failure::Python(error)
    }
}

impl From<Halt> for Failure {
    fn from(halt: Halt) -> Failure {
        Failure::Halt(halt)
    }
}

impl From<stoker_cuda::Error> for Failure {
    fn from(error: stoker_cuda::Error) -> Failure {
        Failure::Halt(error.into())
    }
}

pub fn malformed(what: &str) -> PyErr {
    PyRuntimeError::new_err(format!("cannot link a program: {what}"))
}

impl Failure {
    pub fn fault(reason: impl Into<String>) -> Failure {
        Failure::Halt(Halt::Fault(reason.into()))
    }

    pub fn no_room_on(device: Device) -> Failure {
        Failure::Halt(Halt::no_room_on(device))
    }

    pub fn is_out_of_memory(&self, py: Python<'_>) -> bool {
        match self {
            Failure::Python(error) => error.is_instance_of::<OutOfMemoryError>(py),
            Failure::Halt(halt) => matches!(halt, Halt::OutOfMemory | Halt::OutOfGpuMemory),
        }
    }

    /// For a failure that eager cannot be left to repeat.
    pub fn into_exception(self) -> PyErr {
        let halt = match self {
            Failure::Python(error) => return error,
            Failure::Halt(halt) => halt,
        };
        match halt {
            Halt::Check(Raises::IndexError, label) => {
                PyIndexError::new_err(format!("index out of range (in the fused operators: {label})"))
            }
            Halt::Check(Raises::RuntimeError, label) => {
                PyRuntimeError::new_err(format!("an index or value is out of range (in the fused operators: {label})"))
            }
            Halt::Assert => PyRuntimeError::new_err("a check on a size or number that depends on data failed"),
            Halt::DeviceAssert => PyRuntimeError::new_err("CUDA error: device-side assert triggered"),
            // Batch-size finders know these errors by their classes and their first words.
            Halt::OutOfMemory => {
                PyRuntimeError::new_err("DefaultCPUAllocator: can't allocate memory for a compiled step")
            }
            Halt::OutOfGpuMemory => OutOfMemoryError::new_err("CUDA out of memory. A compiled step needs more."),
            Halt::Fault(reason) => PyRuntimeError::new_err(format!("stoker failed, and this is its bug: {reason}")),
        }
    }
}
