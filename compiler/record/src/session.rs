//! The state of one trace, which is also the dispatch mode that torch calls.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, TryLockError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use stoker_ir::graph::Value;
use stoker_ir::{DType, TensorType};
use stoker_torch::{State, TensorRef};

use crate::infer::Samples;
use crate::numbers::Symbols;
use crate::schema::Schema;
use crate::tape::{Tape, WindowId};
use crate::torch::{Context, NO_DATA, Torch};
use crate::{Failure, Obj, TensorId, dispatch};

#[pyclass(frozen, module = "stoker")]
pub struct Session {
    pub torch: &'static Torch,
    pub symbols: Symbols,
    pub default_dtype: DType,
    pub called_in_inference: bool,
    pub called_with_grad: bool,
    state: State,
    /// Whether the process's settings were ever seen to differ from the caller's.
    was_disturbed: AtomicBool,
    tape: Mutex<Tape>,
    samples: Mutex<Samples>,
    interpreter: OnceLock<Py<PyAny>>,
}

#[pymethods]
impl Session {
    #[pyo3(signature = (operator, _types, args, kwargs = None))]
    fn __torch_dispatch__<'py>(
        this: &Bound<'py, Session>,
        operator: &Obj<'py>,
        _types: &Obj<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Obj<'py>> {
        // A backward is recorded in one call, which the interpreter cannot cut into slices.
        stoker_process::pace::give_way(|rest| this.py().detach(rest));
        if std::mem::take(&mut this.get().tape().declines_next) {
            return Ok(this.py().NotImplemented().into_bound(this.py()));
        }
        // DTensor works out its results' sizes on torch's own fake tensors.
        if this.get().has_met_wrappers() && this.get().torch.is_faking(this.py())? {
            return operator.call(args, kwargs);
        }
        let settings = this.get().check_settings();
        settings
            .and_then(|()| Schema::of(operator))
            .and_then(|operator| dispatch::handle(this, operator, args, kwargs))
            .map_err(|failure| this.get().symbols.raise(failure))
    }
}

/// Only the tracer's thread takes these locks, so one that is held means that torch has called us back.
fn borrow<T>(lock: &Mutex<T>) -> MutexGuard<'_, T> {
    match lock.try_lock() {
        Ok(guard) => guard,
        Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        Err(TryLockError::WouldBlock) => panic!("the recorder was re-entered"),
    }
}

impl Session {
    pub fn new<'py>(py: Python<'py>, state: &State) -> PyResult<Bound<'py, Session>> {
        let (torch, symbols) = (Torch::get(py)?, Symbols::default());
        let default_dtype = torch.dtype_of(&torch.module(py).call_method0("get_default_dtype")?).unwrap_or(DType::F32);
        let tape = Mutex::new(Tape::new(symbols.clone()));
        Bound::new(
            py,
            Session {
                torch,
                symbols,
                default_dtype,
                called_in_inference: state.inference_mode(),
                called_with_grad: state.grad_enabled(),
                state: state.clone(),
                was_disturbed: AtomicBool::new(!state.process_is_unchanged(torch)),
                tape,
                samples: Mutex::default(),
                interpreter: OnceLock::new(),
            },
        )
    }

    /// torch reads the default dtype and the back ends' flags itself, and the program may change them beside a trace.
    /// So this goes wherever torch takes over or hands back. Once it has failed, it always does.
    pub fn check_settings(&self) -> Result<(), Failure> {
        if self.state.process_is_unchanged(self.torch) && !self.was_disturbed.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.was_disturbed.store(true, Ordering::Relaxed);
        Err(Failure::Fault("another thread changed torch's default dtype or flags during the trace".into()))
    }

    pub fn tape(&self) -> MutexGuard<'_, Tape> {
        borrow(&self.tape)
    }

    pub fn serve(&self, interpreter: Obj<'_>) {
        self.interpreter.get_or_init(|| interpreter.unbind());
    }

    /// Until then, no call need be searched for them.
    pub fn has_met_wrappers(&self) -> bool {
        self.interpreter.get().is_some()
    }

    pub fn interpreter<'py>(&self, py: Python<'py>) -> Result<Obj<'py>, Failure> {
        let interpreter = self.interpreter.get().ok_or_else(|| Failure::Fault("no interpreter is serving".into()))?;
        Ok(interpreter.bind(py).clone())
    }

    pub fn samples(&self) -> MutexGuard<'_, Samples> {
        borrow(&self.samples)
    }

    pub fn stand_in<'py>(&self, py: Python<'py>, window: WindowId) -> PyResult<(Obj<'py>, TensorId)> {
        let (ty, offset) = self.tape().geometry(window);
        let object = self.torch.new_stand_in(py, &self.symbols, &ty, &offset)?;
        let tensor = self.tape().add_stand_in(&object, window);
        Ok((object, tensor))
    }

    /// A stand-in with memory of its own.
    pub fn holding<'py>(&self, py: Python<'py>, value: Value) -> PyResult<(Obj<'py>, TensorId)> {
        let window = self.tape().add_storage(value);
        self.stand_in(py, window)
    }

    /// A stand-in for a value that no node makes.
    pub fn placeholder<'py>(&self, py: Python<'py>, ty: TensorType) -> PyResult<(Obj<'py>, TensorId, Value)> {
        let value = self.tape().draft().graph.add_value(ty);
        let (object, tensor) = self.holding(py, value)?;
        Ok((object, tensor, value))
    }

    /// Whether autograd follows this stand-in into the current call.
    pub fn is_tracked(&self, tensor: &Obj<'_>) -> bool {
        self.torch.grad_enabled() && TensorRef::of(tensor).is_some_and(TensorRef::requires_grad)
    }

    /// Runs torch with the mode active. An exception is the user's unless it came from the recorder.
    pub fn record<'py, T>(this: &Bound<'py, Session>, run: impl FnOnce() -> PyResult<T>) -> Result<T, Failure> {
        let session = this.get();
        session.check_settings()?;
        let result = {
            let _mode = session.torch.push_mode(this)?;
            run()
        };
        let failure = session.symbols.take_failure();
        session.check_settings()?;
        if let Some(failure) = failure {
            return Err(failure);
        }
        result.map_err(|error| match error.to_string() {
            text if text.contains(NO_DATA) => Failure::DataDependent("this function reads a tensor's memory".into()),
            text if text.contains("INTERNAL ASSERT") => Failure::Unsupported(Failure::Raised(error).to_string()),
            _ => Failure::Raised(error),
        })
    }

    /// Until the result is dropped, operators are not seen by the `torch.func` transforms that are open.
    pub fn outside_transforms<'py>(&self, py: Python<'py>) -> PyResult<Option<Context<'py>>> {
        let is_inside = self.tape().transforms > 0;
        is_inside.then(|| Context::enter(self.torch.native.bind(py).call_method0("_DisableFuncTorch")?)).transpose()
    }

    /// Hides torch function modes, which are the interpreter's to follow. Turns inference mode into `no_grad`, since it
    /// would skip the dispatch keys at which composites expand.
    pub fn prepare_thread<'py>(&self, py: Python<'py>) -> PyResult<[Option<Context<'py>>; 2]> {
        let native = self.torch.native.bind(py);
        let mut contexts = [None, None];
        if self.state.function_modes() > 0 {
            contexts[1] = Some(Context::enter(native.call_method0("DisableTorchFunction")?)?);
        }
        let in_inference = native.call_method0(intern!(py, "is_inference_mode_enabled"))?.is_truthy()?;
        if self.tape().open_wrappers == 0 {
            self.tape().in_inference = in_inference;
        }
        if in_inference {
            contexts[0] = Some(Context::enter(native.call_method1("_InferenceMode", (false,))?)?);
            native.call_method1("_set_grad_enabled", (false,))?;
        }
        Ok(contexts)
    }
}
