//! `torch.func`. Its real transforms run on the stand-ins, above the dispatch mode, which sees only plain operators.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use stoker_torch::TensorRef;

use super::Recorder;
use crate::nested::Swaps;
use crate::session::Session;
use crate::{Failure, Obj, TensorId, unsupported};

impl Recorder {
    /// Whether a `vmap` or a `grad` is under way.
    pub fn in_transform(&self) -> bool {
        self.session.get().tape().transforms > 0
    }

    /// The stand-in inside a transform's wrappers, if this is such a wrapper.
    pub fn wrapped(&self, object: &Obj<'_>) -> Option<TensorId> {
        let (py, session) = (object.py(), self.session.get());
        if !self.has_transformed.get() || !object.get_type().is(session.torch.tensor_type(py)) {
            return None;
        }
        let functorch = session.torch.native.bind(py).getattr(intern!(py, "_functorch")).ok()?;
        let mut inner = object.clone();
        while functorch.call_method1(intern!(py, "is_functorch_wrapped_tensor"), (&inner,)).ok()?.is_truthy().ok()? {
            inner = functorch.call_method1(intern!(py, "get_unwrapped"), (&inner,)).ok()?;
        }
        session.tape().find(&inner)
    }

    /// Whether the stand-in that this is, or wraps, requires grad.
    pub fn is_tracked_inside(&self, object: &Obj<'_>) -> bool {
        let inner = self.wrapped(object).map(|id| self.session.get().tape().object(object.py(), id));
        TensorRef::of(inner.as_ref().unwrap_or(object)).is_some_and(TensorRef::requires_grad)
    }

    pub(super) fn call_transform<'py>(
        &self,
        name: &str,
        callable: &Obj<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Obj<'py>, Failure> {
        let (py, this) = (callable.py(), self.session.bind(callable.py()));
        let session = this.get();
        self.has_transformed.set(true);
        // These set dispatch keys, which a guard around the call would put back.
        if name.ends_with("_nesting") {
            let opens = name.ends_with("increment_nesting");
            let native = session.torch.native.bind(py);
            if opens && name.contains("_grad_") && native.call_method0("is_inference_mode_enabled")?.is_truthy()? {
                return unsupported("a torch.func transform that differentiates, in inference mode");
            }
            let level = callable.call(args, kwargs).map_err(Failure::Raised)?;
            let mut tape = session.tape();
            tape.transforms = if opens { tape.transforms + 1 } else { tape.transforms - 1 };
            return Ok(level);
        }
        let _prepared = session.prepare_thread(py)?;
        let (args, kwargs) = self.current_arguments(args, kwargs, &mut Swaps::new())?;
        let result = Session::record(this, || callable.call(args, kwargs.as_ref()))?;
        Ok(self.handle_of(&result))
    }

    /// Ends the transforms that a stopped trace has left open on this thread.
    pub(super) fn leave_transforms(&self, py: Python<'_>) -> PyResult<()> {
        let session = self.session.get();
        if std::mem::take(&mut session.tape().transforms) > 0 {
            let functorch = session.torch.native.bind(py).getattr("_functorch")?;
            functorch.call_method1("set_inplace_requires_grad_allowed", (false,))?;
            functorch.call_method1("pop_dynamic_layer_stack_and_undo_to_depth", (0,))?;
        }
        Ok(())
    }
}
