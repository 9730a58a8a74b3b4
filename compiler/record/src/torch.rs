//! The parts of torch's Python surface that the recorder drives.

use std::ops::Deref;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use stoker_ir::{DType, Device, Size, TensorType};

use crate::Obj;
use crate::numbers::{Number, Symbols, to_python};

/// The error that C++ code gets when it reaches for a stand-in's memory.
pub const NO_DATA: &str = "stoker: a stand-in tensor has no data";

/// Lets a stand-in take any strides later, and spares torch the symbolic arithmetic for the real figure.
const STORAGE_BYTES: i64 = 1 << 60;

pub struct Torch {
    host: &'static stoker_torch::Torch,
    /// `torch._C`.
    pub native: Py<PyAny>,
    pub stand_in: Py<PyAny>,
    pub sym_int: Py<PyAny>,
    pub sym_float: Py<PyAny>,
    pub sym_bool: Py<PyAny>,
    pub engine: Py<PyAny>,
    make_wrapper: Py<PyAny>,
    cpu: Py<PyAny>,
    /// Layouts and memory formats, with their names.
    pub named: Vec<(Py<PyAny>, &'static str)>,
}

impl Deref for Torch {
    type Target = stoker_torch::Torch;

    fn deref(&self) -> &stoker_torch::Torch {
        self.host
    }
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Torch> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let host = stoker_torch::Torch::get(py)?;
            let attribute = |name: &str| host.module(py).getattr(name).map(Bound::unbind);
            let names = ["strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"];
            Ok(Torch {
                host,
                native: attribute("_C")?,
                stand_in: py.import("stoker._standin")?.getattr("StandIn")?.unbind(),
                sym_int: attribute("SymInt")?,
                sym_float: attribute("SymFloat")?,
                sym_bool: attribute("SymBool")?,
                engine: py.import("torch.autograd")?.getattr("Variable")?.getattr("_execution_engine")?.unbind(),
                make_wrapper: host.tensor_type(py).getattr("_make_wrapper_subclass")?.unbind(),
                cpu: host.device_to_python(py, Device::Cpu)?.unbind(),
                named: names.into_iter().map(|name| Ok((attribute(name)?, name))).collect::<PyResult<_>>()?,
            })
        })
    }

    pub fn is_symbolic_number(&self, object: &Obj<'_>) -> bool {
        let class = object.get_type_ptr().cast();
        [&self.sym_int, &self.sym_float, &self.sym_bool].iter().any(|known| known.as_ptr() == class)
    }

    pub fn is_stand_in(&self, object: &Obj<'_>) -> bool {
        object.get_type_ptr().cast() == self.stand_in.as_ptr()
    }

    pub fn device<'py>(&self, py: Python<'py>, device: Device) -> PyResult<Obj<'py>> {
        if device == Device::Cpu { Ok(self.cpu.bind(py).clone()) } else { self.device_to_python(py, device) }
    }

    fn options<'py>(&self, py: Python<'py>, dtype: DType, device: Device) -> PyResult<Bound<'py, PyDict>> {
        let options = PyDict::new(py);
        options.set_item(intern!(py, "dtype"), self.dtype_to_python(py, dtype))?;
        options.set_item(intern!(py, "device"), self.device(py, device)?)?;
        Ok(options)
    }

    pub fn new_stand_in<'py>(
        &self,
        py: Python<'py>,
        symbols: &Symbols,
        ty: &TensorType,
        offset: &Size,
    ) -> PyResult<Obj<'py>> {
        let options = self.options(py, ty.dtype, ty.device)?;
        options.set_item(intern!(py, "storage_size"), STORAGE_BYTES)?;
        let (sizes, strides, offset) = geometry(py, symbols, ty, offset)?;
        let tensor = self.make_wrapper.bind(py).call((&self.stand_in, sizes, strides, offset), Some(&options))?;
        let native = self.native.bind(py);
        let storage = native.call_method1(intern!(py, "_storage_address"), (&tensor,))?;
        native.call_method1(intern!(py, "_set_storage_data_ptr_access_error_msg"), (storage, intern!(py, NO_DATA)))?;
        Ok(tensor)
    }

    /// Gives a stand-in other sizes and strides, unseen by the recorder and by autograd.
    pub fn restride(&self, tensor: &Obj<'_>, symbols: &Symbols, ty: &TensorType, offset: &Size) -> PyResult<()> {
        let py = tensor.py();
        let geometry = geometry(py, symbols, ty, offset)?;
        let _below = self.below_autograd();
        let _undispatched = Context::enter(self.native.bind(py).call_method0("_DisableTorchDispatch")?)?;
        tensor.call_method1("as_strided_", geometry).map(drop)
    }

    /// A real tensor in which every element is `value`.
    pub fn filled<'py>(&self, py: Python<'py>, symbols: &Symbols, ty: &TensorType, value: i64) -> PyResult<Obj<'py>> {
        let length = if symbols.hint(&ty.numel()) == 0 { 0 } else { symbols.hint(&crate::layout::span(ty)) };
        let options = self.options(py, ty.dtype, ty.device)?;
        let flat = self.module(py).call_method(intern!(py, "full"), ((length,), value), Some(&options))?;
        flat.call_method1(intern!(py, "as_strided"), (symbols.hints(&ty.sizes), symbols.hints(&ty.strides)))
    }

    /// Calls one of `torch._C`'s setters, and gives the call that undoes it.
    pub fn switch<'py>(&self, py: Python<'py>, getter: &str, setter: &str, value: bool) -> PyResult<Context<'py>> {
        let native = self.native.bind(py);
        let (before, setter) = (native.call_method0(getter)?, native.getattr(setter)?);
        setter.call1((value,))?;
        Ok(Context { leave: setter, arguments: PyTuple::new(py, [before])? })
    }

    pub fn is_faking(&self, py: Python<'_>) -> PyResult<bool> {
        let native = self.native.bind(py);
        let key = native.getattr(intern!(py, "_TorchDispatchModeKey"))?.getattr(intern!(py, "FAKE"))?;
        Ok(!native.call_method1(intern!(py, "_get_dispatch_mode"), (key,))?.is_none())
    }

    pub fn push_mode<'py>(&self, mode: &Obj<'py>) -> PyResult<Context<'py>> {
        let (py, native) = (mode.py(), self.native.bind(mode.py()));
        let leave = native.getattr(intern!(py, "_pop_torch_dispatch_stack"))?;
        native.call_method1(intern!(py, "_push_on_torch_dispatch_stack"), (mode,))?;
        Ok(Context { leave, arguments: PyTuple::new(py, [py.None()])? })
    }
}

type Geometry<'py> = (Bound<'py, PyTuple>, Bound<'py, PyTuple>, Obj<'py>);

fn geometry<'py>(py: Python<'py>, symbols: &Symbols, ty: &TensorType, offset: &Size) -> PyResult<Geometry<'py>> {
    let int = |size: &Size| to_python(py, symbols, &Number::Int(size.clone()));
    let ints = |sizes: &[Size]| PyTuple::new(py, sizes.iter().map(int).collect::<PyResult<Vec<_>>>()?);
    Ok((ints(&ty.sizes)?, ints(&ty.strides)?, int(offset)?))
}

/// A change to this thread's state, which is undone when this is dropped.
#[must_use]
pub struct Context<'py> {
    leave: Obj<'py>,
    arguments: Bound<'py, PyTuple>,
}

impl<'py> Context<'py> {
    /// As a `with` statement does.
    pub fn enter(manager: Obj<'py>) -> PyResult<Context<'py>> {
        let py = manager.py();
        let leave = manager.getattr(intern!(py, "__exit__"))?;
        manager.call_method0(intern!(py, "__enter__"))?;
        Ok(Context { leave, arguments: PyTuple::new(py, [py.None(), py.None(), py.None()])? })
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.leave.call1(&self.arguments) {
            error.write_unraisable(self.leave.py(), Some(&self.leave));
        }
    }
}
