//! What each of torch's C callables does. One that is not listed is never called during a trace.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::torch::Torch;
use crate::{Obj, Role};

/// Functions and methods that reach the dispatcher, or read only sizes, and have no ATen operator's name.
const OTHER_OPERATORS: &str = "
    __add__ __radd__ __iadd__ __sub__ __isub__ __mul__ __rmul__ __imul__ __div__ __idiv__ __truediv__ __floordiv__
    __ifloordiv__ __mod__ __imod__ __matmul__ __rand__ __ror__ __rxor__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__
    __ge__ __getitem__ __setitem__ __len__ __bool__ __nonzero__ __int__ __long__ __index__ __float__ tolist
    bfloat16 bool byte cdouble cfloat char double float half int long short cpu cuda type element_size ndimension
    nelement dim numel get_device is_contiguous new new_tensor tensor as_tensor asarray";

/// These have an operator's name, but touch memory, autograd or files in ways that a stand-in cannot mimic.
const HIDDEN: &str = "
    sym_storage_offset set_ set_data is_set_to retain_grad retains_grad _backward _version is_leaf
    is_inference is_pinned pin_memory record_stream from_file _print data output_nr
    _cufft_clear_plan_cache _cufft_set_plan_cache_max_size _cufft_get_plan_cache_size _cufft_get_plan_cache_max_size";

/// In `torch._C`.
const QUERIES: &str = "
    is_grad_enabled is_inference_mode_enabled get_default_dtype _is_any_autocast_enabled _is_autocast_available
    is_autocast_enabled is_autocast_cpu_enabled get_autocast_dtype get_autocast_cpu_dtype get_autocast_gpu_dtype
    is_autocast_cache_enabled _autocast_supported_devices _get_privateuse1_backend_name _get_deterministic_algorithms
    _get_deterministic_algorithms_warn_only _get_deterministic_fill_uninitialized_memory _get_mkldnn_enabled
    _get_cudnn_enabled _get_cudnn_deterministic _get_flash_sdp_enabled _get_mem_efficient_sdp_enabled
    _cuda_getDevice _cuda_isInBadFork
    _get_math_sdp_enabled _get_cudnn_sdp_enabled _get_overrideable_sdp_enabled _get_tracing_state _is_tracing
    _are_functorch_transforms_active _len_torch_dispatch_stack _is_fwd_grad_enabled _infer_size _log_api_usage_once
    _nn._parse_to device Size finfo iinfo Size.numel dtype.to_real dtype.to_complex
    _functorch.is_batchedtensor _functorch.is_functorch_wrapped_tensor _functorch.is_gradtrackingtensor
    _functorch.peek_interpreter_stack _functorch.maybe_current_level _functorch.unwrap_if_dead _is_fake_tensor
    _VariableFunctions.promote_types _VariableFunctions.can_cast";

/// In `torch._C._functorch`. Forward mode is absent: its levels belong to the whole process.
const TRANSFORMS: &str = "
    _vmap_increment_nesting _vmap_decrement_nesting _add_batch_dim _remove_batch_dim _grad_increment_nesting
    _grad_decrement_nesting _wrap_for_grad _unwrap_for_grad get_inplace_requires_grad_allowed
    set_inplace_requires_grad_allowed";

const SETTERS: &str = "
    _set_grad_enabled set_autocast_enabled set_autocast_cpu_enabled set_autocast_dtype set_autocast_cpu_dtype
    set_autocast_gpu_dtype set_autocast_cache_enabled autocast_increment_nesting autocast_decrement_nesting
    clear_autocast_cache _InferenceMode _InferenceMode.__enter__ _InferenceMode.__exit__";

/// Classes that are called to make a tensor.
const CONSTRUCTORS: &str = "
    Tensor FloatTensor DoubleTensor HalfTensor BFloat16Tensor LongTensor IntTensor ShortTensor CharTensor ByteTensor
    BoolTensor";

pub struct Known {
    pub role: Role,
    pub name: String,
    /// Keeps the address from being reused.
    _object: Py<PyAny>,
}

pub struct Roles {
    by_address: FxHashMap<usize, Known>,
    overload: Py<PyAny>,
    packet: Py<PyAny>,
}

impl Roles {
    pub fn get(py: Python<'_>) -> PyResult<&'static Roles> {
        static ROLES: PyOnceLock<Roles> = PyOnceLock::new();
        ROLES.get_or_try_init(py, || Roles::build(py))
    }

    fn build(py: Python<'_>) -> PyResult<Roles> {
        let torch = Torch::get(py)?;
        let native = torch.native.bind(py);
        let mut by_address = FxHashMap::default();
        let mut add = |owner: &Obj<'_>, name: &str, role| {
            // Each version of torch lacks a few.
            let found = name.split('.').try_fold(owner.clone(), |owner, part| owner.getattr(part));
            if let Some(object) = found.ok().filter(|object| object.is_callable()) {
                // A pybind11 method is a function inside a wrapper, and either may be called.
                let wrapper = name.split_once('.').and_then(|(class, method)| {
                    owner.getattr(class).and_then(|class| class.getattr("__dict__")?.get_item(method)).ok()
                });
                let unwrapped = object.getattr("__func__").ok();
                for object in [object].into_iter().chain(wrapper).chain(unwrapped) {
                    by_address
                        .insert(object.as_ptr() as usize, Known { role, name: name.into(), _object: object.unbind() });
                }
            }
        };
        let registered: Vec<String> = native.call_method0("_dispatch_get_all_op_names")?.extract()?;
        let aten = registered.iter().filter_map(|name| name.strip_prefix("aten::")?.split('.').next());
        let mut operators: FxHashSet<&str> = aten.chain(OTHER_OPERATORS.split_whitespace()).collect();
        HIDDEN.split_whitespace().for_each(|name| _ = operators.remove(name));
        for owner in ["TensorBase", "_VariableFunctions", "_nn", "_fft", "_linalg", "_special"] {
            let owner = native.getattr(owner)?;
            let names: Vec<String> = owner.dir()?.extract()?;
            for name in names.iter().filter(|name| operators.contains(name.as_str())) {
                add(&owner, name, Role::Operator);
            }
        }
        CONSTRUCTORS.split_whitespace().for_each(|name| add(torch.module(py), name, Role::Operator));
        QUERIES.split_whitespace().for_each(|name| add(native, name, Role::Query));
        SETTERS.split_whitespace().for_each(|name| add(native, name, Role::Setter));
        let functorch = native.getattr("_functorch")?;
        TRANSFORMS.split_whitespace().for_each(|name| add(&functorch, name, Role::Transform));
        let ops = py.import("torch._ops")?;
        Ok(Roles {
            by_address,
            overload: ops.getattr("OpOverload")?.unbind(),
            packet: ops.getattr("OpOverloadPacket")?.unbind(),
        })
    }

    pub fn find(&self, callable: &Obj<'_>) -> Option<&Known> {
        self.by_address.get(&(callable.as_ptr() as usize))
    }

    /// The library and the name of an `OpOverload` or of a packet of them.
    pub fn operator_name(&self, callable: &Obj<'_>) -> Option<(String, String)> {
        let class = callable.get_type();
        if !class.is(&self.overload) && !class.is(&self.packet) {
            return None;
        }
        let name = callable.str().ok()?.to_string();
        let mut parts = name.split('.').map(str::to_owned);
        parts.next().zip(parts.next())
    }

    pub fn role(&self, callable: &Obj<'_>) -> Option<Role> {
        if let Some(known) = self.find(callable) {
            return Some(known.role);
        }
        let (library, name) = self.operator_name(callable)?;
        if library != "aten" {
            return Some(Role::Operator);
        }
        // TorchScript's builtins, such as `aten.manual_seed`, have packets too but never reach the dispatcher.
        let native = Torch::get(callable.py()).ok()?.native.bind(callable.py());
        let dispatches = |overload: &Obj<'_>| -> PyResult<bool> {
            native.call_method1("_dispatch_has_kernel", (overload.call_method0("name")?,))?.is_truthy()
        };
        let dispatches = if callable.get_type().is(&self.overload) {
            dispatches(callable).ok()?
        } else {
            let names: Vec<String> = callable.call_method0("overloads").ok()?.extract().ok()?;
            names.iter().any(|name| callable.getattr(name).and_then(|overload| dispatches(&overload)).unwrap_or(false))
        };
        (dispatches && !HIDDEN.split_whitespace().any(|hidden| hidden == name)).then_some(Role::Operator)
    }
}
