//! What traced code asks of torch about the process: its settings, and its place among other ranks.

use pyo3::prelude::*;
use stoker_ir::guard::Access;

use crate::natives::NativeCall;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    /// The guards make the same call again, and compare its answer.
    pub(super) fn process_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let is_getter = call.method.starts_with("_get_")
            || matches!(call.method, "is_anomaly_enabled" | "_accelerator_getAccelerator");
        let access = match (call.owner, call.method, call.positional()) {
            ("torch._C._distributed_c10d.ProcessGroup", "rank" | "size" | "name", Some([group])) => {
                self.outside(group).map(|group| self.reading_method(group, call.method, Vec::new()))
            }
            ("torch._C", _, Some(args)) if is_getter && self.recorder.role(call.callee).is_none() => {
                let literals = args.iter().map(|arg| self.literal(arg)).collect::<Option<Vec<_>>>();
                self.origin(call.callee).zip(literals).map(|(getter, literals)| Access::Call(getter, literals))
            }
            ("torch._C._cpu", _, Some([])) if is_getter || call.method.starts_with("_is_") => {
                let answer = |getter| self.read_existing(Access::Call(getter, Vec::new()));
                return self.origin(call.callee).map(answer).transpose();
            }
            _ => None,
        };
        Ok(access.and_then(|access| self.pin(access)))
    }

    /// A collective that is waited for, and so returns nothing. It runs on the real tensors between two graphs.
    pub(super) fn call_collective(&self, function: &Obj<'py>, args: &Args<'py>) -> PyResult<Obj<'py>> {
        let bind = self.py.import("inspect")?.call_method1("signature", (function,))?.getattr("bind")?;
        let bound = args.apply(&bind).map_err(|error| self.raises(error.to_string()))?;
        let asynchronous = bound.getattr("arguments")?.call_method1("get", ("async_op", false))?;
        if self.truth(&asynchronous)? {
            return Err(self.unsupported(breaks::TENSOR_OPERATION, "a collective with async_op=True"));
        }
        // Eager makes it again in the backward, and another rank may still be running eagerly.
        if self.recorder.in_checkpoint() {
            return Err(self.unsupported(breaks::TENSOR_OPERATION, "a collective inside a checkpoint"));
        }
        self.call_between_graphs(Callee::Value(function.clone()), args, true).map(|_| self.none())
    }
}
