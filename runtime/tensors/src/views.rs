//! Tensors made through torch's own methods, so that autograd can follow.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use stoker_ir::{DType, Device, Size, TensorType};
use stoker_torch::{Obj, TensorRef, Torch};

use crate::aten::same_places;
use crate::malformed;

/// A [`TensorType`] with its symbols' values filled in.
pub struct Layout {
    pub dtype: DType,
    pub device: Device,
    pub sizes: Vec<i64>,
    pub strides: Vec<i64>,
}

pub fn tensor<'a>(object: &'a Obj<'_>) -> PyResult<TensorRef<'a>> {
    TensorRef::of(object).ok_or_else(|| malformed("a value is not a tensor"))
}

fn is_contiguous(sizes: &[i64], strides: &[i64]) -> bool {
    let mut expected = 1;
    sizes.iter().zip(strides).rev().all(|(size, stride)| {
        let fits = *size == 1 || *stride == expected;
        expected *= size;
        fits
    })
}

/// Like `copy_`, but also where the target repeats itself along broadcast dims.
pub fn copy_into<'py>(target: &Obj<'py>, source: &Obj<'py>) -> PyResult<()> {
    let (py, shape) = (target.py(), tensor(target)?);
    let dims = shape.sizes().iter().zip(shape.strides()).enumerate();
    let repeated: Vec<usize> =
        dims.filter(|(_, (size, stride))| **size > 1 && **stride == 0).map(|dim| dim.0).collect();
    let once = |tensor: &Obj<'py>| {
        repeated.iter().try_fold(tensor.clone(), |tensor, dim| tensor.call_method1(intern!(py, "narrow"), (dim, 0, 1)))
    };
    once(target)?.call_method1(intern!(py, "copy_"), (once(source)?,)).map(drop)
}

pub fn detach<'py>(tensor: &Obj<'py>) -> PyResult<Obj<'py>> {
    tensor.call_method0(intern!(tensor.py(), "detach"))
}

pub fn version(tensor: &Obj<'_>) -> PyResult<i64> {
    tensor.getattr(intern!(tensor.py(), "_version"))?.extract()
}

impl Layout {
    pub fn of(ty: &TensorType, symbols: &[i64]) -> Layout {
        let evaluate = |sizes: &[Size]| sizes.iter().map(|size| size.eval(symbols)).collect();
        Layout { dtype: ty.dtype, device: ty.device, sizes: evaluate(&ty.sizes), strides: evaluate(&ty.strides) }
    }

    pub fn describes(&self, tensor: TensorRef<'_>) -> bool {
        tensor.is_plain()
            && (tensor.dtype(), tensor.device()) == (Some(self.dtype), Some(self.device))
            && tensor.sizes() == self.sizes
            && same_places(&self.sizes, tensor.strides(), &self.strides)
    }

    pub fn empty<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
        let torch = Torch::get(py)?;
        let options =
            [("dtype", torch.dtype_to_python(py, self.dtype)), ("device", torch.device_to_python(py, self.device)?)];
        torch.module(py).call_method(
            intern!(py, "empty_strided"),
            (&self.sizes, &self.strides),
            Some(&options.into_py_dict(py)?),
        )
    }

    /// A new tensor with this layout and the source's contents.
    pub fn copy_of<'py>(&self, source: &Obj<'py>) -> PyResult<Obj<'py>> {
        let copy = self.empty(source.py())?;
        copy_into(&copy, source)?;
        Ok(copy)
    }

    /// The source itself if it has this layout, or else a copy that has.
    pub fn conform<'py>(&self, source: Obj<'py>) -> PyResult<Obj<'py>> {
        if self.describes(tensor(&source)?) { Ok(source) } else { self.copy_of(&source) }
    }

    /// As [`Layout::conform`], but for dims of size 1 too. On some of their strides, ATen's batch norm goes wrong.
    pub fn conform_exactly<'py>(&self, source: Obj<'py>) -> PyResult<Obj<'py>> {
        let conformed = self.conform(source)?;
        if tensor(&conformed)?.strides() == self.strides { Ok(conformed) } else { self.view_of(&conformed, 0) }
    }

    /// A view with this layout on the base's storage. `offset` counts our elements from the base's first.
    pub fn view_of<'py>(&self, base: &Obj<'py>, offset: i64) -> PyResult<Obj<'py>> {
        let (py, found) = (base.py(), tensor(base)?);
        let base_dtype = found.dtype().ok_or_else(|| malformed("a view's base has an unknown dtype"))?;
        let start = found.storage_offset() * base_dtype.bytes() as i64 / self.dtype.bytes() as i64 + offset;
        let strided =
            |base: &Obj<'py>| base.call_method1(intern!(py, "as_strided"), (&self.sizes, &self.strides, start));
        if base_dtype != self.dtype {
            return strided(&whole_storage_as(base, base_dtype, self.dtype)?);
        }
        // The derivative of `view` is free, and that of `as_strided` fills and copies.
        let reshapes = offset == 0
            && found.numel() == self.sizes.iter().product::<i64>()
            && is_contiguous(found.sizes(), found.strides())
            && is_contiguous(&self.sizes, &self.strides);
        if reshapes {
            let view = base.call_method1(intern!(py, "view"), (&self.sizes,))?;
            if tensor(&view)?.strides() == self.strides {
                return Ok(view);
            }
        }
        strided(base)
    }
}

/// The base's storage as a view of another dtype, which keeps gradients between real and complex.
fn whole_storage_as<'py>(base: &Obj<'py>, from: DType, to: DType) -> PyResult<Obj<'py>> {
    let (py, torch) = (base.py(), Torch::get(base.py())?);
    let widest = from.bytes().max(to.bytes());
    let length = tensor(base)?.storage_bytes() / widest * widest / from.bytes();
    let flat = base.call_method1("as_strided", ([length], [1], 0))?;
    match (from, to) {
        (DType::C32, DType::F16) | (DType::C64, DType::F32) | (DType::C128, DType::F64) => {
            torch.module(py).call_method1("view_as_real", (flat,))
        }
        (DType::F16, DType::C32) | (DType::F32, DType::C64) | (DType::F64, DType::C128) => {
            torch.module(py).call_method1("view_as_complex", (flat.call_method1("view", (length / 2, 2))?,))
        }
        _ => flat.call_method1("view", (torch.dtype_to_python(py, to),)),
    }
}
