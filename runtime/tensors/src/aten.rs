//! Calls to torch's operators, through their overload objects.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, ffi, intern};
use stoker_executor::{Linker, Numbers, Window};
use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Aten, Binds, Effect};
use stoker_ir::{Bindings, Real, Size, program};
use stoker_torch::{Obj, Tensor, TensorRef, Torch};

use crate::cuda::Product;
use crate::failure::Failure;
use crate::frame::Frame;
use crate::malformed;

/// An overload, with what its schema says about calling it.
pub struct Overload {
    callable: Callable,
    positional: usize,
    /// The names of the arguments after the positional ones.
    keywords: Option<Py<PyTuple>>,
    /// For each return, whether it is only a written argument handed back.
    echoes: Vec<bool>,
}

enum Callable {
    Aten(Py<PyAny>),
    /// Found at each call: once another library's operator is defined anew, the old object points to freed memory.
    Named(String),
}

/// What an operator returned, with lists flattened.
#[derive(Default)]
pub struct Returned<'py> {
    /// Python's `None` where one is undefined.
    pub tensors: Vec<Obj<'py>>,
    numbers: Vec<Obj<'py>>,
}

impl Overload {
    pub fn find(py: Python<'_>, torch: &Torch, operator: Operator) -> PyResult<Overload> {
        let overload = torch.operator(py, operator)?;
        let schema = overload.getattr(intern!(py, "_schema"))?;
        let (mut positional, mut keywords) = (0, Vec::new());
        for argument in schema.getattr(intern!(py, "arguments"))?.try_iter()? {
            let argument = argument?;
            if argument.getattr(intern!(py, "kwarg_only"))?.is_truthy()? {
                keywords.push(PyString::intern(py, argument.getattr(intern!(py, "name"))?.extract()?));
            } else {
                positional += 1;
            }
        }
        let is_echo = |result: PyResult<Obj<'_>>| {
            let alias = result?.getattr(intern!(py, "alias_info"))?;
            Ok(!alias.is_none() && alias.getattr(intern!(py, "is_write"))?.is_truthy()?)
        };
        // The overload's own `__call__` is a Python function that only forwards to `_op`.
        let callable = if operator.is_aten() {
            Callable::Aten(overload.getattr(intern!(py, "_op"))?.unbind())
        } else {
            Callable::Named(format!("{operator}._op"))
        };
        Ok(Overload {
            callable,
            positional,
            keywords: (!keywords.is_empty()).then(|| PyTuple::new(py, keywords)).transpose()?.map(Bound::unbind),
            echoes: schema.getattr(intern!(py, "returns"))?.try_iter()?.map(is_echo).collect::<PyResult<_>>()?,
        })
    }

    /// Takes every argument of the schema, in order.
    pub fn call<'py>(&self, py: Python<'py>, args: &[Obj<'py>]) -> PyResult<Returned<'py>> {
        if args.len() != self.positional + self.keywords.as_ref().map_or(0, |names| names.bind(py).len()) {
            return Err(malformed("an operator has the wrong number of arguments"));
        }
        let keywords = self.keywords.as_ref().map_or(std::ptr::null_mut(), Py::as_ptr);
        let callable = match &self.callable {
            Callable::Aten(callable) => callable.bind(py),
            Callable::Named(name) => &Torch::get(py)?.operator(py, name)?,
        };
        // SAFETY: a `Bound` is one pointer, and there is an argument for each position and each keyword.
        let result = unsafe {
            let result = ffi::PyObject_Vectorcall(callable.as_ptr(), args.as_ptr().cast(), self.positional, keywords);
            Bound::from_owned_ptr_or_err(py, result)?
        };
        let mut returned = Returned::default();
        match self.echoes.as_slice() {
            [] | [true] => {}
            [false] => returned.add(result),
            echoes => {
                let results = result.cast_into::<PyTuple>()?.into_iter().zip(echoes);
                results.filter(|(_, echo)| !**echo).for_each(|(result, _)| returned.add(result));
            }
        }
        Ok(returned)
    }
}

impl<'py> Returned<'py> {
    fn add(&mut self, result: Obj<'py>) {
        if result.is_none() || TensorRef::of(&result).is_some() {
            self.tensors.push(result);
        } else if let Ok(list) = result.cast::<PyList>() {
            list.iter().for_each(|item| self.add(item));
        } else {
            self.numbers.push(result);
        }
    }

    /// Gives symbols their values. [`Binds::Dim`] counts `skipped` results before the returned ones.
    pub fn bind(&self, binds: &[Binds], skipped: usize, bindings: &mut Bindings) -> PyResult<()> {
        let missing = || malformed("an operator did not return the number that it binds");
        let mut numbers = self.numbers.iter();
        for bind in binds {
            match *bind {
                Binds::Int(sym) => bindings.ints[sym.index()] = numbers.next().ok_or_else(missing)?.extract()?,
                Binds::Real(sym) => bindings.reals[sym.index()] = numbers.next().ok_or_else(missing)?.extract()?,
                Binds::Dim { result, dim, sym } => {
                    let tensor = self.tensors.get(result.wrapping_sub(skipped)).and_then(TensorRef::of);
                    bindings.ints[sym.index()] =
                        *tensor.and_then(|found| found.sizes().get(dim)).ok_or_else(missing)?;
                }
            }
        }
        Ok(())
    }
}

/// An argument with its constant parts already made.
pub enum Argument<T> {
    Constant(Py<PyAny>),
    Tensor(T),
    Int(Size),
    Real(Real),
    Object(usize),
    List(Vec<Argument<T>>),
}

impl<T> Argument<T> {
    pub fn link<U>(py: Python<'_>, torch: &Torch, arg: &Arg<U>, tensor: &mut dyn FnMut(&U) -> T) -> PyResult<Self> {
        Ok(Argument::Constant(match arg {
            Arg::None => py.None(),
            Arg::Bool(value) => PyBool::new(py, *value).into_py_any(py)?,
            Arg::Int(Size::Const(value)) => value.into_py_any(py)?,
            Arg::Real(Real::Const(value)) => value.get().into_py_any(py)?,
            Arg::Complex(real, imaginary) => {
                PyComplex::from_doubles(py, real.get(), imaginary.get()).into_py_any(py)?
            }
            Arg::Str(text) => text.into_py_any(py)?,
            Arg::DType(dtype) => torch.dtype_to_python(py, *dtype).unbind(),
            Arg::Device(device) => torch.device_to_python(py, *device)?.unbind(),
            Arg::Named(name) => torch.module(py).getattr(name)?.unbind(),
            Arg::Tensor(place) => return Ok(Argument::Tensor(tensor(place))),
            Arg::Int(size) => return Ok(Argument::Int(size.clone())),
            Arg::Real(real) => return Ok(Argument::Real(real.clone())),
            Arg::Object(index) => return Ok(Argument::Object(*index as usize)),
            Arg::List(items) => {
                let items = items.iter().map(|item| Argument::link(py, torch, item, tensor));
                let items = items.collect::<PyResult<Vec<_>>>()?;
                let constants =
                    items.iter().map(|item| if let Argument::Constant(made) = item { Some(made) } else { None });
                match constants.collect::<Option<Vec<_>>>() {
                    Some(constants) => PyList::new(py, constants)?.into_py_any(py)?,
                    None => return Ok(Argument::List(items)),
                }
            }
        }))
    }

    pub fn make<'py>(
        &self,
        py: Python<'py>,
        bindings: &Bindings,
        objects: &[Obj<'py>],
        tensor: &mut dyn FnMut(&T) -> Result<Obj<'py>, Failure>,
    ) -> Result<Obj<'py>, Failure> {
        Ok(match self {
            Argument::Constant(made) => made.bind(py).clone(),
            Argument::Tensor(place) => tensor(place)?,
            Argument::Int(size) => size.eval(&bindings.ints).into_bound_py_any(py)?,
            Argument::Real(real) => PyFloat::new(py, real.eval(bindings)).into_any(),
            Argument::Object(index) => objects.get(*index).ok_or_else(|| malformed("an object is missing"))?.clone(),
            Argument::List(items) => {
                let items = items.iter().map(|item| item.make(py, bindings, objects, tensor));
                PyList::new(py, items.collect::<Result<Vec<_>, _>>()?)?.into_any()
            }
        })
    }
}

/// A linked [`program::Step::Aten`].
pub struct Call {
    op: Aten,
    operator: Arc<Overload>,
    args: Vec<Argument<Window>>,
    results: Vec<Option<Window>>,
    /// An LSTM returns the workspace of its backward only in grad mode. Where it was traced, it binds that size.
    needs_grad_mode: bool,
    /// The expressions of the table that change with the symbols that this call binds.
    stale: Vec<usize>,
    pub(crate) product: Option<Product>,
}

/// Whether two layouts of these sizes put each element in the same place.
pub fn same_places(sizes: &[i64], left: &[i64], right: &[i64]) -> bool {
    sizes.contains(&0) || sizes.iter().zip(left.iter().zip(right)).all(|(size, (a, b))| *size == 1 || a == b)
}

impl Call {
    pub fn link(
        py: Python<'_>,
        (op, operator): (&Aten, Arc<Overload>),
        args: &[Arg<program::Window>],
        results: &[Option<program::Window>],
        linker: &mut Linker<'_>,
    ) -> PyResult<Call> {
        let torch = Torch::get(py)?;
        let args = args.iter().map(|arg| Argument::link(py, torch, arg, &mut |window| linker.window(window)));
        Ok(Call {
            args: args.collect::<PyResult<_>>()?,
            op: op.clone(),
            operator,
            results: results.iter().map(|result| result.as_ref().map(|window| linker.window(window))).collect(),
            needs_grad_mode: op.operator == Operator::MkldnnRnnLayer && !op.binds.is_empty(),
            stale: Vec::new(),
            product: None,
        })
    }

    pub fn find_stale_numbers(&mut self, numbers: &Numbers) {
        let bound = self.op.binds.iter().filter_map(|bind| match bind {
            Binds::Int(sym) | Binds::Dim { sym, .. } => Some(*sym),
            Binds::Real(_) => None,
        });
        self.stale = numbers.depending_on(&bound.collect::<Vec<_>>());
    }

    pub(crate) fn run(&self, frame: &mut Frame<'_, '_>) -> Result<(), Failure> {
        // The profiler hears of an operator only from the dispatcher.
        if let Some(product) = &self.product
            && !frame.is_watched
            && product.run(frame)?
        {
            return Ok(());
        }
        let py = frame.py;
        let mut storages = Vec::new();
        let mut tensor = |window: &Window| {
            let made = frame.argument(window)?;
            storages.extend(TensorRef::of(&made).map(TensorRef::storage_id));
            Ok(made)
        };
        let args = self.args.iter().map(|arg| arg.make(py, frame.memory.bindings, frame.objects, &mut tensor));
        let args = args.collect::<Result<Vec<_>, _>>()?;
        *frame.memory.committed |= self.op.effect == Effect::Opaque;
        let grad_mode = self.needs_grad_mode.then(|| frame.schedule.torch.with_grad(true));
        let returned = self.operator.call(py, &args)?;
        drop(grad_mode);
        if self.op.operator.is_collective() {
            let wait = frame.schedule.torch.operator(py, "_c10d_functional.wait_tensor.default")?;
            returned.tensors.iter().try_for_each(|result| wait.call1((result,)).map(drop))?;
        }

        let memory = &mut frame.memory;
        returned.bind(&self.op.binds, 0, memory.bindings)?;
        frame.schedule.steps.numbers.fill(&mut memory.numbers, &memory.bindings.ints, self.stale.iter().copied());
        for (position, window) in self.results.iter().enumerate() {
            if let Some(window) = window {
                let tensor = self.adopt(frame, window, returned.tensors.get(position), &storages)?;
                frame.hold(window.buffer, tensor);
            }
        }
        Ok(())
    }

    /// Takes over a result if it has the expected layout and shares nothing, and copies it otherwise.
    fn adopt<'py>(
        &self,
        frame: &Frame<'_, 'py>,
        window: &Window,
        result: Option<&Obj<'py>>,
        arguments: &[usize],
    ) -> Result<Tensor, Failure> {
        let (name, memory) = (self.op.operator, &frame.memory);
        let Some((result, found)) = result.and_then(|result| Some((result, TensorRef::of(result)?))) else {
            return Err(Failure::fault(format!("{name} did not return a tensor that was traced")));
        };
        let (traced, real) = (
            (Some(window.dtype), Some(window.device), memory.sizes(window)),
            (found.dtype(), found.device(), found.sizes()),
        );
        if real != traced {
            return Err(Failure::fault(format!("{name} returned {real:?}, but was traced as {traced:?}")));
        }
        // A custom operator may hand out a tensor that it keeps.
        // SAFETY: the object is alive.
        let kept_elsewhere = unsafe { ffi::Py_REFCNT(result.as_ptr()) } > 1;
        let unshared = found.owns_storage_alone() && !arguments.contains(&found.storage_id()) && !kept_elsewhere;
        let usable = found.is_plain() && !found.requires_grad() && memory.numbers[window.offset] == 0;
        if unshared && usable && same_places(found.sizes(), found.strides(), memory.strides(window)) {
            Ok(found.to_owned(frame.schedule.torch))
        } else {
            frame.copy_as(window, result)
        }
    }
}
