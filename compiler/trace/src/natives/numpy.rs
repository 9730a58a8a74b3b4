//! NumPy. Its calls stay NumPy's own: the script makes them for real, between the graphs.
//!
//! While tracing, each runs on examples of the right shape and dtype, to learn those of its result. So only
//! calls whose result's shape does not depend on the data are taken; `stoker._numpy` says which those are.

use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use stoker_ir::guard::{Access, Path};
use stoker_ir::script::Var;

use super::NativeCall;
use crate::known::is_kind;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};
use crate::{Obj, breaks};

const LAYOUT: [&str; 7] = ["shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides"];

/// An array or NumPy scalar that only the running script will have.
#[pyclass(frozen, immutable_type, module = "stoker._native")]
pub struct NumpyValue {
    pub var: Var,
    pub example: Py<PyAny>,
}

impl<'py> Tracer<'_, 'py> {
    fn numpy_helper(&self, name: &str) -> PyResult<Obj<'py>> {
        self.py.import("stoker._numpy")?.getattr(name)
    }

    /// A NumPy scalar or dtype with a known value. It is immutable, so NumPy may work on it while tracing.
    pub fn is_numpy_constant(&self, value: &Obj<'py>) -> bool {
        self.known.numpy.as_ref().is_some_and(|numpy| is_kind(value, &numpy.scalar) || is_kind(value, &numpy.dtype))
    }

    /// Guards a NumPy object that was passed in: an array by its layout, and a scalar by its value.
    pub fn import_numpy(&self, path: Path, object: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let Some(numpy) = &self.known.numpy else { return Ok(None) };
        let is_array = object.get_type().is(&numpy.array);
        if !(is_array || self.is_numpy_constant(object))
            || !self.numpy_helper("holds_numbers")?.call1((object,))?.is_truthy()?
        {
            return Ok(None);
        }
        let dtype =
            if is_kind(object, &numpy.dtype) { path } else { self.path(Access::Field(path, "dtype".to_owned())) };
        self.pin(Access::Field(dtype, "str".to_owned()));
        if is_array {
            for name in ["shape", "strides"] {
                self.pin(Access::Field(path, name.to_owned()));
            }
            return self
                .numpy_value(self.found_var(path), self.numpy_helper("example_like")?.call1((object,))?)
                .map(Some);
        }
        if dtype != path {
            self.pin(self.reading_method(path, "tobytes", Vec::new()));
        }
        Ok(Some(object.clone()))
    }

    fn numpy_value(&self, var: Var, example: Obj<'py>) -> PyResult<Obj<'py>> {
        Ok(Bound::new(self.py, NumpyValue { var, example: example.unbind() })?.into_any())
    }

    pub fn numpy_field(&self, value: &Bound<'py, NumpyValue>, name: &str) -> PyResult<Obj<'py>> {
        if LAYOUT.contains(&name) {
            return value.get().example.bind(self.py).getattr(name);
        }
        if !matches!(name, "T" | "mT" | "real" | "imag") {
            return Err(self.opaque(value));
        }
        self.run_numpy(&self.known.builtin("getattr")?, &Args::of(&[value, &self.text(name)]))
    }

    /// Takes the call if its callee is NumPy's.
    pub fn call_numpy(&self, callee: &Obj<'py>, args: &Args<'py>) -> PyResult<Option<Obj<'py>>> {
        if self.known.numpy.is_none() || !self.numpy_helper("is_static")?.call1((callee,))?.is_truthy()? {
            return Ok(None);
        }
        if let Some(path) = self.outside(callee) {
            self.pin(Access::Field(path, "__name__".to_owned()))
                .map(drop)
                .map_or_else(|| self.get_attr(callee, "__name__").map(drop), Ok)?;
        }
        self.run_numpy(callee, args).map(Some)
    }

    fn run_numpy(&self, callee: &Obj<'py>, args: &Args<'py>) -> PyResult<Obj<'py>> {
        let unknown = std::cell::RefCell::new(Vec::new());
        let passed = |value: &Obj<'py>| {
            if value.is_exact_instance_of::<NumpyValue>() {
                unknown.borrow_mut().push(value.cast::<NumpyValue>()?.get().example.clone_ref(self.py));
                return Ok(Some(value.clone()));
            }
            let is_scalar_class = value.is_instance_of::<PyType>() && self.native_name(value).is_some();
            if is_scalar_class { Ok(Some(value.clone())) } else { self.plain(value).map(Some) }
        };
        let args = args.try_map(|value| self.plain_copy(value, 0, &passed)?.ok_or_else(|| self.opaque(value)))?;
        let example = |value: &Obj<'py>| Ok(Some(value.cast::<NumpyValue>()?.get().example.bind(self.py).clone()));
        let (positional, keywords) = args
            .try_map(|value| Ok(self.plain_copy(value, 0, &example)?.unwrap_or_else(|| self.none())))?
            .to_python(self.py)?;
        let unknown = unknown.into_inner();
        let result = self.numpy_helper("call_on_examples")?.call1((
            callee,
            positional,
            keywords,
            PyTuple::new(self.py, &unknown)?,
        ));
        let result = result
            .map_err(|error| self.unsupported(breaks::UNKNOWN_CALL, format!("NumPy: {}", error.value(self.py))))?;
        let is_length = result.is_exact_instance_of::<pyo3::types::PyInt>();
        let is_constant = self.is_numpy_constant(&result) || self.is_plain(&result)?;
        if result.is(self.py.NotImplemented()) || (is_constant && (unknown.is_empty() || is_length)) {
            return Ok(result);
        }
        // It may write to an array, so it is never repeated.
        let var = self.call_between_graphs(Callee::Value(callee.clone()), &args, true)?;
        self.numpy_result(var, result)
    }

    fn numpy_result(&self, var: Var, example: Obj<'py>) -> PyResult<Obj<'py>> {
        if example.is_none() {
            return Ok(example);
        }
        if example.is_exact_instance_of::<PyTuple>() || example.is_exact_instance_of::<pyo3::types::PyList>() {
            let parts = example
                .try_iter()?
                .enumerate()
                .map(|(position, part)| self.numpy_result(self.part_of(var, position), part?));
            return example.get_type().call1((parts.collect::<PyResult<Vec<_>>>()?,));
        }
        if !self.numpy_helper("holds_numbers")?.call1((&example,))?.is_truthy()? {
            return Err(self.unsupported(breaks::DATA_DEPENDENT, "Python needs a value that is inside an array"));
        }
        self.numpy_value(var, example)
    }

    /// `Tensor.numpy` and `torch.from_numpy`, whose results share memory with their arguments.
    pub fn numpy_bridge(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let between = || {
            self.torch.shares_memory_with_numpy.set(true);
            self.call_between_graphs(Callee::Value(call.callee.clone()), call.args, false)
        };
        match (call.method, call.positional()) {
            ("numpy", Some([tensor])) if self.is_tensor(tensor) && self.known.numpy.is_some() => {
                let describe = |name: &str| self.plain(&self.tensor_field(tensor, name)?);
                let strides = self.plain(&self.call(&self.get_attr(tensor, "stride")?, Args::default())?)?;
                let layout =
                    (describe("shape")?, strides, describe("dtype")?, describe("device")?, describe("requires_grad")?);
                let example = self
                    .numpy_helper("example_of_tensor")?
                    .call1(layout)
                    .map_err(|error| self.raises(error.to_string()))?;
                self.numpy_value(between()?, example).map(Some)
            }
            ("from_numpy", Some([array])) if array.is_exact_instance_of::<NumpyValue>() => {
                let example =
                    self.numpy_helper("example_like")?.call1((&array.cast::<NumpyValue>()?.get().example,))?;
                let real = call.callee.call1((example,)).map_err(|error| self.raises(error.to_string()))?;
                self.adopt(&self.stand_in_like(&real)?, false, between()?).map(Some)
            }
            _ => Ok(None),
        }
    }
}
