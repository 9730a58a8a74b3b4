//! Objects through which C code, such as `map` or `itertools`, calls back into the interpreter.

use pyo3::exceptions::{PyRuntimeError, PyStopIteration};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use scoped_tls_hkt::scoped_thread_local;

use crate::Obj;
use crate::frames::generator::Generator;
use crate::tracer::{Args, Note, Tracer};

#[derive(Default)]
pub struct Callbacks<'py> {
    pub generators: Vec<(Obj<'py>, Generator<'py>)>,
}

/// What C code does with a callback's result.
#[derive(Clone, Copy)]
pub enum Answer {
    Any,
    Truth,
    Plain,
    Text,
    Iterator,
}

/// The running interpreter, without its lifetimes.
trait Interpreter {
    fn advance(&self, iterator: &Py<PyAny>) -> PyResult<Py<PyAny>>;
    fn answer(&self, callable: &TracedCallable, args: Py<PyTuple>, keywords: Option<Py<PyDict>>)
    -> PyResult<Py<PyAny>>;
    fn help(&self, question: Question, args: &Py<PyTuple>) -> PyResult<Py<PyAny>>;
}

scoped_thread_local!(static RUNNING: for<'a> &'a (dyn Interpreter + 'a));

/// Sends this thread's callbacks to `tracer` while `run` runs.
pub fn serving<T>(tracer: &Tracer<'_, '_>, run: impl FnOnce() -> T) -> T {
    RUNNING.set(tracer, run)
}

fn interpreted(act: impl FnOnce(&dyn Interpreter) -> PyResult<Py<PyAny>>) -> PyResult<Py<PyAny>> {
    if !RUNNING.is_set() {
        return Err(PyRuntimeError::new_err("a value from a trace was used after the trace had ended"));
    }
    RUNNING.with(|interpreter| act(interpreter))
}

impl Interpreter for Tracer<'_, '_> {
    fn help(&self, question: Question, args: &Py<PyTuple>) -> PyResult<Py<PyAny>> {
        let args = args.bind(self.py);
        let answer = match question {
            Question::Dispatch => self.dispatch_to_wrappers(&args.get_item(0)?, &args.get_item(1)?, &args.get_item(2)?),
            Question::Derivation => self.derivation_of(&args.get_item(0)?),
            Question::Saves => self.policy_saves(args.extract()?).map(|saves| self.boolean(saves)),
        };
        answer.map(Bound::unbind)
    }

    fn advance(&self, iterator: &Py<PyAny>) -> PyResult<Py<PyAny>> {
        self.next(iterator.bind(self.py))?.map(Bound::unbind).ok_or_else(|| PyStopIteration::new_err(()))
    }

    fn answer(
        &self,
        callable: &TracedCallable,
        args: Py<PyTuple>,
        keywords: Option<Py<PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        let keywords =
            keywords.map(|keywords| keywords.bind(self.py).items().extract()).transpose()?.unwrap_or_default();
        let args = Args { positional: args.bind(self.py).iter().collect(), keywords };
        let result = self.call(callable.callee.bind(self.py), args)?;
        let answer = match callable.answer {
            Answer::Any => result,
            Answer::Truth => self.boolean(self.truth(&result)?),
            Answer::Plain => self.plain(&result)?,
            Answer::Text => self.for_formatting(&result)?,
            Answer::Iterator => self.handed_to_c(result)?,
        };
        Ok(answer.unbind())
    }
}

#[derive(Clone, Copy)]
enum Question {
    Dispatch,
    Derivation,
    Saves,
}

/// What the recorder asks, from below autograd.
#[pyclass(frozen, immutable_type, module = "stoker._native")]
struct ForRecorder;

#[pymethods]
impl ForRecorder {
    #[pyo3(signature = (*args))]
    fn dispatch(&self, args: Py<PyTuple>) -> PyResult<Py<PyAny>> {
        interpreted(|interpreter| interpreter.help(Question::Dispatch, &args))
    }

    #[pyo3(signature = (*args))]
    fn derivation(&self, args: Py<PyTuple>) -> PyResult<Py<PyAny>> {
        interpreted(|interpreter| interpreter.help(Question::Derivation, &args))
    }

    #[pyo3(signature = (*args))]
    fn saves(&self, args: Py<PyTuple>) -> PyResult<Py<PyAny>> {
        interpreted(|interpreter| interpreter.help(Question::Saves, &args))
    }
}

/// A generator of the traced code, by its position in [`Callbacks::generators`].
#[pyclass(frozen, immutable_type, module = "stoker._native")]
pub struct TracedGenerator(pub usize);

/// What `super()` gives. CPython's own would reject a stand-in, whose real class is not the one it claims.
#[pyclass(frozen, immutable_type, module = "stoker._native")]
pub struct Super {
    pub start: Py<PyAny>,
    pub object: Py<PyAny>,
}

#[pyclass(frozen, immutable_type, module = "stoker._native")]
struct TracedIterator(Py<PyAny>);

#[pymethods]
impl TracedIterator {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self) -> PyResult<Py<PyAny>> {
        interpreted(|interpreter| interpreter.advance(&self.0))
    }
}

#[pyclass(frozen, immutable_type, module = "stoker._native")]
struct TracedCallable {
    callee: Py<PyAny>,
    answer: Answer,
}

#[pymethods]
impl TracedCallable {
    #[pyo3(signature = (*args, **keywords))]
    fn __call__(&self, args: Py<PyTuple>, keywords: Option<Py<PyDict>>) -> PyResult<Py<PyAny>> {
        interpreted(|interpreter| interpreter.answer(self, args, keywords))
    }
}

#[pyclass(frozen, immutable_type, module = "stoker._native")]
struct TracedIterable(TracedCallable);

#[pymethods]
impl TracedIterable {
    fn __iter__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.0.__call__(PyTuple::empty(py).unbind(), None)
    }
}

/// An object that `%` or `str.format` is to write. It forwards to the model `format_part`.
#[pyclass(frozen, immutable_type, module = "stoker._native")]
struct TracedText(TracedCallable);

#[pymethods]
impl TracedText {
    fn __str__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.ask(py, "__str__", None)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.ask(py, "__repr__", None)
    }

    fn __float__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.ask(py, "__float__", None)
    }

    fn __int__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.ask(py, "__int__", None)
    }

    fn __index__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.ask(py, "__index__", None)
    }

    fn __format__(&self, spec: Obj<'_>) -> PyResult<Py<PyAny>> {
        self.ask(spec.py(), "__format__", Some(spec))
    }

    fn __getitem__(&self, key: Obj<'_>) -> PyResult<Py<PyAny>> {
        self.ask(key.py(), "__getitem__", Some(key))
    }

    fn __getattribute__(&self, name: Obj<'_>) -> PyResult<Py<PyAny>> {
        self.ask(name.py(), "getattr", Some(name))
    }
}

impl TracedText {
    fn ask<'py>(&self, py: Python<'py>, method: &str, argument: Option<Obj<'py>>) -> PyResult<Py<PyAny>> {
        let args: Vec<_> = [method.into_pyobject(py)?.into_any()].into_iter().chain(argument).collect();
        self.0.__call__(PyTuple::new(py, args)?.unbind(), None)
    }
}

impl<'py> Tracer<'_, 'py> {
    pub fn serve_recorder(&self) -> PyResult<()> {
        Bound::new(self.py, ForRecorder).map(|asker| self.recorder.serve(asker.into_any()))
    }

    /// A value that C code can write as text.
    pub(super) fn for_formatting(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let forwarding = |part: &Obj<'py>| {
            if self.is_symbolic_number(part) {
                return self.concrete(part).map(Some);
            }
            let callee = self.method(&self.known.models.getattr("format_part")?, part)?.unbind();
            Ok(Some(Bound::new(self.py, TracedText(TracedCallable { callee, answer: Answer::Text }))?.into_any()))
        };
        self.plain_copy(value, 0, &forwarding)?.ok_or_else(|| self.opaque(value))
    }

    pub(super) fn callback(&self, callee: &Obj<'py>, answer: Answer) -> PyResult<Obj<'py>> {
        let callback = Bound::new(self.py, TracedCallable { callee: callee.clone().unbind(), answer })?.into_any();
        self.add_note(&callback, Note::StandsFor(callee.clone()));
        Ok(callback)
    }

    /// An iterable that C code can walk.
    pub(super) fn iterator_for_c(&self, iterable: &Obj<'py>) -> PyResult<Obj<'py>> {
        if goes_in_whole(iterable) {
            return self.contents(iterable);
        }
        self.handed_to_c(self.iter(iterable)?)
    }

    /// The same, but its `__iter__` runs only when C code calls it.
    pub(super) fn iterable_for_c(&self, iterable: &Obj<'py>) -> PyResult<Obj<'py>> {
        if goes_in_whole(iterable) {
            return self.contents(iterable);
        }
        let callee = self.method(&self.known.builtin("iter")?, iterable)?.unbind();
        let wrapper =
            Bound::new(self.py, TracedIterable(TracedCallable { callee, answer: Answer::Iterator }))?.into_any();
        self.add_note(&wrapper, Note::StandsFor(iterable.clone()));
        Ok(wrapper)
    }

    fn handed_to_c(&self, iterator: Obj<'py>) -> PyResult<Obj<'py>> {
        if self.is_fresh_native_iterator(&iterator) {
            return Ok(iterator);
        }
        let wrapper = Bound::new(self.py, TracedIterator(iterator.clone().unbind()))?.into_any();
        self.add_note(&wrapper, Note::StandsFor(iterator));
        Ok(wrapper)
    }
}

/// C code that extends a list by itself must see that it is the same one.
fn goes_in_whole(iterable: &Obj<'_>) -> bool {
    iterable.is_exact_instance_of::<PyList>() || iterable.is_exact_instance_of::<PyTuple>()
}
