//! The switches behind `sdpa_kernel`. They belong to the whole process, so the tracer never turns the real ones.

use pyo3::prelude::*;
use stoker_ir::Device;
use stoker_torch::TensorRef;

use crate::natives::NativeCall;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};
use crate::{Obj, breaks};

/// Stands for an `SDPAParams` on tensors that are not on a GPU.
#[pyclass(frozen, dict, immutable_type, module = "stoker._native")]
struct ParamsOffCuda;

impl<'py> Tracer<'_, 'py> {
    /// Makes an `SDPAParams`, if `class` is that. It can be read, and asked about CUDA's kernels.
    pub fn attention_params(&self, class: &Obj<'py>, args: &Args<'py>) -> PyResult<Option<Obj<'py>>> {
        let is_params = class.is(self.py.import("torch._C")?.getattr("_SDPAParams")?);
        let Some(query) = args.positional.first().filter(|query| is_params && self.is_tensor(query)) else {
            return Ok(None);
        };
        if self.tensor_field(query, "is_cuda")?.is_truthy()? {
            return Ok(None);
        }
        let params = Bound::new(self.py, ParamsOffCuda)?.into_any();
        let fields = ["query", "key", "value", "attn_mask", "dropout", "is_causal", "enable_gqa"];
        if args.positional.len() != fields.len() {
            return Ok(None);
        }
        fields.into_iter().zip(&args.positional).try_for_each(|(name, value)| params.setattr(name, value))?;
        self.note_birth(&params);
        Ok(Some(params))
    }

    pub(super) fn attention_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        if let (true, Some([params, explains])) = (call.method.starts_with("_can_use_"), call.positional())
            && params.is_instance_of::<ParamsOffCuda>()
            && !self.truth(explains)?
        {
            return Ok(Some(self.boolean(false)));
        }
        let switched = |backend: &str| self.torch.attention_backends.borrow().get(backend).copied();
        if let (Some(backend), Some([on])) = (call.method.strip_prefix("_set_sdp_use_"), call.positional()) {
            let on = self.truth(on)?;
            self.torch.attention_backends.borrow_mut().insert(backend.to_owned(), on);
            self.replay(Callee::Value(call.callee.clone()), call.args.clone());
            return Ok(Some(self.none()));
        }
        if let Some(backend) = call.method.strip_prefix("_get_").and_then(|rest| rest.strip_suffix("_sdp_enabled")) {
            return Ok(switched(backend).map(|on| self.boolean(on)));
        }
        if call.method != "scaled_dot_product_attention" || self.torch.attention_backends.borrow().is_empty() {
            return Ok(None);
        }
        let on_gpu =
            |tensor: &Obj<'py>| TensorRef::of(tensor).is_some_and(|it| matches!(it.device(), Some(Device::Cuda(_))));
        if call.args.values().any(on_gpu) {
            let reason = "attention on a GPU, after its back ends were switched inside the compiled call";
            return Err(self.unsupported(breaks::SIDE_EFFECT, reason));
        }
        let (mut args, mut as_at_entry) = (call.args.clone(), true);
        for backend in ["flash", "math"] {
            let at_entry = self.thread_state(&format!("_get_{backend}_sdp_enabled"), &[])?.is_truthy()?;
            let now = switched(backend).unwrap_or(at_entry);
            as_at_entry &= now == at_entry;
            args.keywords.push((format!("{backend}_at_entry"), self.boolean(at_entry)));
            args.keywords.push((backend.to_owned(), self.boolean(now)));
        }
        if as_at_entry {
            return Ok(None);
        }
        let torch = self.import_module("torch")?;
        self.inline(&self.known.models.getattr("switched_attention")?, args.after(call.callee).after(&torch), false)
            .map(Some)
    }
}
