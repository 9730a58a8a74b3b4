//! Tensors read and made without calling Python.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::null_mut;

use pyo3::ffi;
use pyo3::prelude::*;
use stoker_ir::{DType, Device};

use crate::layout::{Geometry, Head, INLINE_RANK, Storage};
use crate::symbols::Handle;
use crate::torch::{CPU, CUDA, META};
use crate::{Obj, Torch};

/// A Python tensor holds its `at::Tensor` straight after the object header.
pub(crate) fn handle_of(object: &Obj<'_>) -> Handle {
    object.as_ptr().wrapping_add(1).cast()
}

/// A look at a live tensor. Do not keep its slices across a call that may resize the tensor.
#[derive(Clone, Copy)]
pub struct TensorRef<'a> {
    torch: &'a Torch,
    handle: Handle,
    owner: PhantomData<&'a ()>,
}

impl<'a> TensorRef<'a> {
    /// `None` unless the object is a tensor, of any subclass.
    #[inline]
    pub fn of(object: &'a Obj<'_>) -> Option<TensorRef<'a>> {
        TensorRef::with(Torch::get(object.py()).ok()?, object)
    }

    #[inline]
    pub fn with(torch: &'a Torch, object: &'a Obj<'_>) -> Option<TensorRef<'a>> {
        let (py, class) = (object.py(), object.get_type_ptr());
        let is_tensor = class == torch.parameter_type(py).as_type_ptr()
            || class == torch.tensor_type(py).as_type_ptr()
            // SAFETY: both are live types.
            || unsafe { ffi::PyType_IsSubtype(class, torch.tensor_base(py).as_type_ptr()) } != 0;
        is_tensor.then(|| TensorRef { torch, handle: handle_of(object), owner: PhantomData })
    }

    pub(crate) fn handle(self) -> Handle {
        self.handle
    }

    #[inline]
    fn field<T>(self, offset: usize) -> &'a T {
        // SAFETY: the owner keeps the tensor alive, and `layout::cross_check` has proved the offsets.
        unsafe { &*(*self.handle).add(offset).cast() }
    }

    #[inline]
    fn geometry(self) -> &'a Geometry {
        self.field(self.torch.layout.geometry)
    }

    #[inline]
    fn keys(self) -> u64 {
        *self.field(self.torch.layout.keys)
    }

    #[inline]
    fn storage(self) -> Option<&'a Storage> {
        // SAFETY: a tensor's storage is null, or lives as long as the tensor refers to it.
        unsafe { self.field::<Head>(0).storage.as_ref() }
    }

    /// `None` for a type that the IR lacks.
    #[inline]
    pub fn dtype(self) -> Option<DType> {
        *self.torch.dtype_by_code.get(usize::from(self.geometry().dtype))?
    }

    /// `None` for a device that the IR lacks.
    #[inline]
    pub fn device(self) -> Option<Device> {
        match self.geometry().device {
            [CPU, _] => Some(Device::Cpu),
            [CUDA, index] => u8::try_from(index).ok().map(Device::Cuda),
            [META, _] => Some(Device::Meta),
            _ => None,
        }
    }

    #[inline]
    fn dims(self, which: usize) -> &'a [i64] {
        let Geometry { rank, dims, .. } = self.geometry();
        if *rank <= INLINE_RANK {
            return &dims[which * INLINE_RANK..][..*rank];
        }
        // SAFETY: past the inline rank, the first word points to all the sizes and then all the strides.
        unsafe { std::slice::from_raw_parts((dims[0] as *const i64).add(which * rank), *rank) }
    }

    /// Meaningless for nested tensors and symbolic sizes, which are not [plain](Self::is_plain).
    #[inline]
    pub fn sizes(self) -> &'a [i64] {
        self.dims(0)
    }

    #[inline]
    pub fn strides(self) -> &'a [i64] {
        self.dims(1)
    }

    #[inline]
    pub fn storage_offset(self) -> i64 {
        self.geometry().offset
    }

    #[inline]
    pub fn numel(self) -> i64 {
        self.geometry().numel
    }

    #[inline]
    pub fn requires_grad(self) -> bool {
        // SAFETY: the tensor is alive, and this only reads it.
        !self.field::<Head>(0).autograd.is_null() && unsafe { (self.torch.symbols.requires_grad)(*self.handle) }
    }

    /// Whether it has a `grad_fn` already. A view may get one only when it is asked.
    pub(crate) fn has_node(self) -> bool {
        // SAFETY: the tensor is alive, and this only reads it.
        !unsafe { (self.torch.symbols.present_node)(self.handle()) }.is_null()
    }

    /// Whether it was made in inference mode, and so has no version counter.
    #[inline]
    pub fn is_inference(self) -> bool {
        self.keys() & (self.torch.keys.autograd | self.torch.keys.view_tracking) == 0
    }

    /// Whether its class defines `__torch_dispatch__`.
    #[inline]
    pub fn has_python_dispatch(self) -> bool {
        self.keys() & self.torch.keys.python != 0
    }

    /// Whether it only stands for other tensors, as subclasses with Python dispatch and batched tensors do.
    #[inline]
    pub fn is_wrapper(self) -> bool {
        self.keys() & self.torch.keys.wrapper != 0
    }

    /// Dense, strided and unquantised, of a dtype and device that the IR has, with no conjugate or negative
    /// bit, functorch wrapper or Python dispatch, and with storage behind every element.
    #[inline]
    pub fn is_plain(self) -> bool {
        let (Some(dtype), Some(device), Some(storage)) = (self.dtype(), self.device(), self.storage()) else {
            return false;
        };
        if self.keys() & !self.torch.keys.plain != 0 || storage.bytes < 0 {
            return false;
        }
        let backed = || (self.storage_offset() + self.extent()) * dtype.bytes() as i64 <= storage.bytes;
        self.numel() == 0 || device == Device::Meta || (!storage.data.data.is_null() && backed())
    }

    /// Elements from the first to one past the last.
    #[inline]
    fn extent(self) -> i64 {
        if self.numel() == 0 {
            return 0;
        }
        self.sizes().iter().zip(self.strides()).fold(1, |extent, (size, stride)| extent + (size - 1) * stride)
    }

    /// The first element, for reading. Null where there is no memory.
    #[inline]
    pub fn data_ptr(self) -> *mut u8 {
        match (self.storage(), self.dtype()) {
            (Some(storage), Some(dtype)) if !storage.data.data.is_null() => {
                storage.data.data.wrapping_add(self.storage_offset() as usize * dtype.bytes())
            }
            _ => null_mut(),
        }
    }

    /// The first element, for writing: a lazy clone gets memory of its own first.
    pub fn data_ptr_mut(self) -> Option<*mut u8> {
        let mut data = null_mut();
        // SAFETY: the handle is a live tensor.
        (unsafe { (self.torch.symbols.get_data_ptr)(self.handle, &mut data) } == 0).then_some(data)
    }

    /// The addresses between its first and last byte. Empty if it has no elements or no memory.
    #[inline]
    pub fn byte_span(self) -> Range<usize> {
        let start = self.data_ptr() as usize;
        let bytes = self.dtype().filter(|_| start != 0).map_or(0, DType::bytes);
        start..start + self.extent() as usize * bytes
    }

    /// Equal for two live tensors exactly when they share a storage. Zero without one.
    #[inline]
    pub fn storage_id(self) -> usize {
        self.field::<Head>(0).storage as usize
    }

    pub fn storage_bytes(self) -> usize {
        self.storage().map_or(0, |storage| storage.bytes.max(0) as usize)
    }

    /// How many tensors and storage objects refer to its storage.
    pub fn storage_references(self) -> usize {
        self.storage().map_or(0, |storage| storage.references as u32 as usize)
    }

    /// Whether no other tensor or storage object refers to its storage.
    pub fn owns_storage_alone(self) -> bool {
        self.storage_references() == 1
    }

    /// Tells autograd that the contents changed. Does nothing for an inference tensor.
    pub fn bump_version(self) {
        if !self.is_inference() {
            // SAFETY: it throws only for tensors with no version counter.
            unsafe { (self.torch.symbols.bump_version)(self.handle) }
        }
    }

    /// Another reference to the same tensor.
    pub fn to_owned(self, torch: &'static Torch) -> Tensor {
        // SAFETY: the handle is a live tensor.
        Tensor::made(torch, |made| unsafe { (torch.symbols.new_handle)(self.handle, made) }).expect("copies a pointer")
    }

    /// A new tensor over the same storage, unknown to autograd. `offset` counts from this one's first element.
    pub fn window(self, torch: &'static Torch, sizes: &[i64], strides: &[i64], offset: i64) -> Option<Tensor> {
        assert_eq!(sizes.len(), strides.len());
        // SAFETY: the handle is a live tensor, and both slices have the given length.
        Tensor::made(torch, |made| unsafe {
            (torch.symbols.reinterpret)(self.handle, sizes.len() as i64, sizes.as_ptr(), strides.as_ptr(), offset, made)
        })
    }
}

/// An owned reference to a tensor, which needs no Python object.
///
/// Dropping one whose tensor has a Python object takes the GIL.
pub struct Tensor {
    torch: &'static Torch,
    handle: Handle,
}

// SAFETY: torch counts references atomically.
unsafe impl Send for Tensor {}
// SAFETY: shared references only read.
unsafe impl Sync for Tensor {}

fn device_code(device: Device) -> (i32, i32) {
    match device {
        Device::Cpu => (CPU.into(), -1),
        Device::Cuda(index) => (CUDA.into(), index.into()),
        Device::Meta => (META.into(), -1),
    }
}

impl Tensor {
    fn made(torch: &'static Torch, make: impl FnOnce(*mut Handle) -> i32) -> Option<Tensor> {
        let mut handle = null_mut();
        (make(&mut handle) == 0).then(|| Tensor { torch, handle })
    }

    /// Uninitialised. `None` if torch refuses, as it does when memory runs out.
    pub fn empty(
        torch: &'static Torch,
        dtype: DType,
        device: Device,
        sizes: &[i64],
        strides: &[i64],
    ) -> Option<Tensor> {
        assert_eq!(sizes.len(), strides.len());
        let (dtype, (kind, index)) = (torch.dtype_code(dtype), device_code(device));
        // SAFETY: both slices have the given length.
        Tensor::made(torch, |made| unsafe {
            (torch.symbols.empty_strided)(
                sizes.len() as i64,
                sizes.as_ptr(),
                strides.as_ptr(),
                dtype,
                kind,
                index,
                made,
            )
        })
    }

    /// A tensor over memory that it does not own.
    ///
    /// # Safety
    /// The memory must cover every element, for as long as this tensor or a view of it is used.
    pub unsafe fn borrowing(
        torch: &'static Torch,
        data: *mut u8,
        dtype: DType,
        device: Device,
        sizes: &[i64],
        strides: &[i64],
    ) -> Option<Tensor> {
        assert_eq!(sizes.len(), strides.len());
        let (rank, dtype, (kind, index)) = (sizes.len() as i64, torch.dtype_code(dtype), device_code(device));
        // SAFETY: both slices have the given length, and the caller vouches for the memory.
        Tensor::made(torch, |made| unsafe {
            (torch.symbols.from_blob)(data, rank, sizes.as_ptr(), strides.as_ptr(), 0, dtype, kind, index, made)
        })
    }

    #[inline]
    pub fn get(&self) -> TensorRef<'_> {
        TensorRef { torch: self.torch, handle: self.handle, owner: PhantomData }
    }

    /// Sets this matrix to `left @ right`, or adds that to it. `None` if torch refuses.
    pub fn set_to_product(&self, left: &Tensor, right: &Tensor, accumulate: bool) -> Option<()> {
        let (out, kept) = (self.handle, f64::from(accumulate));
        // SAFETY: all three are live tensors.
        (unsafe { (self.torch.symbols.addmm)(out, out, left.handle, right.handle, kept, 1.0) } == 0).then_some(())
    }

    /// The tensor's one Python object, made now if it has none.
    pub fn to_python<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
        // SAFETY: the GIL is held, and the function returns a new reference.
        unsafe { Bound::from_owned_ptr_or_err(py, (self.torch.symbols.wrap)(self.handle)) }
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        unsafe { (self.torch.symbols.delete_handle)(self.handle) };
    }
}
