//! Where a `c10::TensorImpl` keeps the fields that every call reads.

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use stoker_ir::{DType, Device};

use crate::symbols::Symbols;
use crate::tensor::handle_of;
use crate::{Obj, TensorRef, Torch, UnknownTorch};

/// Sizes and strides up to this rank lie inside the tensor.
pub(crate) const INLINE_RANK: usize = 5;

/// A `c10::DataPtr`, as libstdc++ lays it out.
#[repr(C)]
pub(crate) struct DataPtr {
    pub data: *mut u8,
    pub deleter: Option<unsafe extern "C" fn(*mut u8)>,
    pub context: *mut u8,
    pub device: [i8; 2],
}

/// The start of a `c10::StorageImpl`.
#[repr(C)]
pub(crate) struct Storage {
    _vtable: usize,
    /// Strong references in the low half.
    pub references: u64,
    pub data: DataPtr,
    /// Negative if symbolic.
    pub bytes: i64,
}

/// The start of a `c10::TensorImpl`.
#[repr(C)]
pub(crate) struct Head {
    _vtable: usize,
    _references: u64,
    pub storage: *const Storage,
    pub autograd: *const u8,
}

/// The run of fields that starts at `sizes_and_strides_`.
#[repr(C)]
pub(crate) struct Geometry {
    pub rank: usize,
    /// Sizes and then strides, or a pointer to them.
    pub dims: [i64; 2 * INLINE_RANK],
    pub offset: i64,
    pub numel: i64,
    pub dtype: u16,
    pub device: [i8; 2],
}

/// Offsets in a `c10::TensorImpl`.
pub(crate) struct Layout {
    pub geometry: usize,
    pub keys: usize,
}

fn unknown() -> UnknownTorch {
    UnknownTorch::new("its tensors have an unknown layout")
}

fn empty<'py>(torch: &Bound<'py, PyModule>, sizes: &[i64], dtype: &str, device: &str) -> PyResult<Obj<'py>> {
    let py = torch.py();
    let options = [("dtype", torch.getattr(dtype)?), ("device", device.into_pyobject(py)?.into_any())];
    torch.call_method("empty", (sizes,), Some(&options.into_py_dict(py)?))
}

impl Layout {
    pub fn probe(torch: &Bound<'_, PyModule>, symbols: &Symbols) -> Result<Layout, UnknownTorch> {
        let sample = empty(torch, &[2, 3], "float32", "cpu")?;
        let handle = handle_of(&sample);
        // SAFETY: the object is larger than the header and the one word that is read.
        let inner = unsafe { *handle };
        if sample.getattr("_cdata")?.extract::<usize>()? != inner as usize {
            return Err(unknown());
        }
        let mut sizes = std::ptr::null();
        // SAFETY: the handle was just shown to be a tensor.
        unsafe { (symbols.get_sizes)(handle, &mut sizes) };
        let geometry = (sizes as usize).wrapping_sub(inner as usize + size_of::<usize>());
        if !(size_of::<Head>()..128).contains(&geometry) {
            return Err(unknown());
        }
        let keys = torch.getattr("_C")?.call_method1("_dispatch_keys", (&sample,))?;
        let keys: u64 = keys.call_method0("raw_repr")?.extract()?;
        let after = geometry + size_of::<Geometry>();
        // SAFETY: the key set is the last field, and the search stops on reaching it.
        let found = [after, after + 8].into_iter().find(|&at| unsafe { *inner.add(at).cast::<u64>() } == keys);
        Ok(Layout { geometry, keys: found.ok_or_else(unknown)? })
    }
}

/// Compares what [`TensorRef`] reads with what Python reports, on tensors of several kinds.
pub(crate) fn cross_check(py: Python<'_>, torch: &Torch) -> Result<(), UnknownTorch> {
    let module = torch.module(py);
    let sliced = empty(module, &[4, 6], "int64", "cpu")?.call_method1("narrow", (1, 2, 3))?;
    let deep = empty(module, &[2, 1, 3, 1, 2, 2, 3], "bfloat16", "cpu")?.call_method1("transpose", (0, 6))?;
    let conjugate = empty(module, &[3], "complex64", "cpu")?.call_method0("conj")?;
    let samples = [
        (sliced, DType::I64, Device::Cpu, true),
        (deep.call_method0("detach")?.call_method0("requires_grad_")?, DType::BF16, Device::Cpu, true),
        (empty(module, &[], "float64", "meta")?, DType::F64, Device::Meta, true),
        (conjugate, DType::C64, Device::Cpu, false),
    ];
    for (sample, dtype, device, plain) in &samples {
        let tensor = TensorRef::with(torch, sample).ok_or_else(unknown)?;
        let storage_bytes: usize = sample.call_method0("untyped_storage")?.call_method0("nbytes")?.extract()?;
        let agrees = (tensor.dtype(), tensor.device()) == (Some(*dtype), Some(*device))
            && tensor.sizes() == sample.getattr("shape")?.extract::<Vec<i64>>()?
            && tensor.strides() == sample.call_method0("stride")?.extract::<Vec<i64>>()?
            && tensor.storage_offset() == sample.call_method0("storage_offset")?.extract::<i64>()?
            && tensor.numel() == sample.call_method0("numel")?.extract::<i64>()?
            && tensor.requires_grad() == sample.getattr("requires_grad")?.is_truthy()?
            && tensor.data_ptr() as usize == sample.call_method0("data_ptr")?.extract::<usize>()?
            && tensor.storage_bytes() == storage_bytes
            && tensor.is_plain() == *plain;
        if !agrees {
            return Err(unknown());
        }
    }
    let whole = empty(module, &[2], "float32", "cpu")?;
    let alone = || TensorRef::with(torch, &whole).is_some_and(|tensor| tensor.owns_storage_alone());
    let before = alone();
    let _alias = whole.call_method0("detach")?;
    if before && !alone() { Ok(()) } else { Err(unknown()) }
}
