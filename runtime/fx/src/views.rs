//! Views, copies and constants.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyByteArray};
use stoker_ir::Operator;
use stoker_ir::graph::{Value, View};
use stoker_ir::types::contiguous_strides;
use stoker_ir::{DType, Size, TensorType};
use stoker_torch::Obj;

use crate::Builder;
use stoker_tensors::views::Layout;

fn is_contiguous(ty: &TensorType) -> bool {
    ty.strides == contiguous_strides(&ty.sizes)
}

impl<'py> Builder<'_, 'py> {
    /// `reshape` names the operator that changes sizes: `view` where the result must share memory.
    pub(crate) fn view(
        &mut self,
        source: Obj<'py>,
        from: &TensorType,
        view: &View,
        to: &TensorType,
        reshape: Operator,
    ) -> PyResult<Obj<'py>> {
        match view {
            View::Reshape | View::Expand => {
                let sizes = self.sizes(&to.sizes)?;
                self.aten(if *view == View::Expand { Operator::Expand } else { reshape }, (source, sizes))
            }
            View::Permute(dims) => self.aten(Operator::Permute, (source, dims)),
            View::Slice { dim, start, step } => {
                let args =
                    (source, dim, self.size(start)?, self.size(&(start + &to.sizes[*dim] * step))?, self.size(step)?);
                self.aten(Operator::Slice, args)
            }
            View::Select { dim, index } => {
                let index = self.size(index)?;
                self.aten(Operator::Select, (source, dim, index))
            }
            View::AsStrided { offset } => self.strided(source, from, to, offset),
        }
    }

    /// A view of type `to` on the base's memory. `offset` counts its elements from the base's first.
    pub(crate) fn strided(
        &mut self,
        mut base: Obj<'py>,
        from: &TensorType,
        to: &TensorType,
        offset: &Size,
    ) -> PyResult<Obj<'py>> {
        let sizes = self.sizes(&to.sizes)?;
        if from.dtype != to.dtype {
            base = self.reinterpreted(base, from, to.dtype)?;
        } else if *offset == Size::ZERO && from.numel() == to.numel() && is_contiguous(from) && is_contiguous(to) {
            return self.aten(Operator::Reshape, (base, sizes));
        }
        let strides = self.sizes(&to.strides)?;
        if *offset == Size::ZERO {
            return self.aten(Operator::AsStrided, (base, sizes, strides));
        }
        let offsets = (self.aten(Operator::SymStorageOffset, (&base,))?, self.size(offset)?);
        self.aten(Operator::AsStrided, (base, sizes, strides, self.python("operator", "add", offsets)?))
    }

    /// The memory that the base spans as a vector of another dtype, which keeps gradients between real and complex.
    fn reinterpreted(&mut self, base: Obj<'py>, from: &TensorType, to: DType) -> PyResult<Obj<'py>> {
        let reach = from.sizes.iter().zip(&from.strides).map(|(size, stride)| (size - &Size::ONE) * stride);
        let group = Size::from((to.bytes() / from.dtype.bytes()).max(1) as i64);
        let length = self.size(&(reach.fold(Size::ONE, |span, reach| span + reach).floor_div(&group) * group))?;
        let flat = self.aten(Operator::AsStrided, (base, [length], [1]))?;
        match (from.dtype, to) {
            (DType::C32, DType::F16) | (DType::C64, DType::F32) | (DType::C128, DType::F64) => {
                self.aten(Operator::ViewAsReal, (flat,))
            }
            (DType::F16, DType::C32) | (DType::F32, DType::C64) | (DType::F64, DType::C128) => {
                self.aten(Operator::ViewAsComplex, (self.aten(Operator::ViewAs, (flat, [-1, 2]))?,))
            }
            _ => self.aten(Operator::ViewDtype, (flat, self.torch.dtype_to_python(self.py, to))),
        }
    }

    /// A copy with the traced strides.
    pub(crate) fn copy_of(&mut self, value: Value) -> PyResult<Obj<'py>> {
        let (source, ty) = (self.value(value)?, self.graph.ty(value));
        if is_contiguous(ty) {
            let format = [("memory_format", self.torch.module(self.py).getattr("contiguous_format")?)];
            let clone = self.torch.operator(self.py, Operator::CloneTensor)?;
            return self.fx.call_method1("call_function", (clone, (source,), format.into_py_dict(self.py)?));
        }
        let args = (&source, self.sizes(&ty.sizes)?, self.sizes(&ty.strides)?);
        self.aten(Operator::CopyInPlace, (self.aten(Operator::NewEmptyStrided, args)?, &source))
    }

    pub(crate) fn constant(&mut self, bytes: &[u8], ty: &TensorType) -> PyResult<Obj<'py>> {
        let (py, layout) = (self.py, Layout::of(ty, &[]));
        let tensor = if bytes.is_empty() {
            layout.empty(py)?
        } else {
            let dtype = [("dtype", self.torch.dtype_to_python(py, ty.dtype))].into_py_dict(py)?;
            let flat = self.torch.module(py).call_method("frombuffer", (PyByteArray::new(py, bytes),), Some(&dtype))?;
            layout.copy_of(&flat.call_method1("view", (&layout.sizes,))?)?
        };
        let name = format!("constant_{}", self.constants.len());
        self.constants.set_item(&name, tensor)?;
        self.fx.call_method1("get_attr", (name,))
    }
}
