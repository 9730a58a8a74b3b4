//! The object that `stoker.compile` returns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFunction, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, ffi, intern};
use stoker_ir::Digest;
use stoker_ir::plan::Entry;

use crate::call::{Arguments, Call};
use crate::gil::GilCell;
use crate::options::Options;
use crate::site::{self, Site};
use crate::{Obj, raw};

/// Runs a plan if one matches the call, and otherwise the callable that it wraps.
#[pyclass(frozen, dict, weakref, immutable_type, module = "stoker._native")]
pub struct Compiled {
    pub vectorcall: ffi::vectorcallfunc,
    pub target: Py<PyAny>,
    pub given_options: Py<PyAny>,
    pub options: Options,
    slots: GilCell<Slots>,
}

/// One callable's use of a site, which may be shared with other callables.
pub struct Slot {
    /// The code that resumes here, or `None` for a call.
    resumes: Option<Digest>,
    pub site: Arc<Site>,
    pub traces: AtomicU32,
    pub warned_of_limit: AtomicBool,
}

#[derive(Default)]
struct Slots {
    epoch: u64,
    slots: Vec<Arc<Slot>>,
}

impl Compiled {
    pub fn slot_for_call(&self, py: Python<'_>, arguments: &Arguments<'_>) -> PyResult<Arc<Slot>> {
        if let Some(slot) = self.find_slot(py, |slot| arguments.fits(&slot.site.entry)) {
            return Ok(slot);
        }
        let (code, classes): (Option<Obj>, String) =
            helpers(py)?.call_method1("identify", (&self.target,))?.extract()?;
        Ok(self.add_slot(py, None, Site::get(py, code.as_ref(), &classes, &arguments.entry()?, &self.options)?))
    }

    pub fn slot_for_resume(&self, entry: &Entry, function: &Obj<'_>) -> PyResult<Arc<Slot>> {
        let py = function.py();
        let code = function.getattr(intern!(py, "__code__"))?;
        let resumes = Some(stoker_cpython::code_hash(&code));
        if let Some(slot) = self.find_slot(py, |slot| slot.resumes == resumes && slot.site.entry == *entry) {
            return Ok(slot);
        }
        Ok(self.add_slot(py, resumes, Site::get(py, Some(&code), "", entry, &self.options)?))
    }

    fn find_slot(&self, py: Python<'_>, wanted: impl Fn(&Slot) -> bool) -> Option<Arc<Slot>> {
        let epoch = site::epoch();
        let (found, _forgotten) = self.slots.with(py, |slots| {
            let forgotten =
                (slots.epoch != epoch).then(|| std::mem::replace(slots, Slots { epoch, slots: Vec::new() }));
            (slots.slots.iter().find(|slot| wanted(slot)).cloned(), forgotten)
        });
        found
    }

    fn add_slot(&self, py: Python<'_>, resumes: Option<Digest>, site: Arc<Site>) -> Arc<Slot> {
        self.find_slot(py, |slot| Arc::ptr_eq(&slot.site, &site)).unwrap_or_else(|| {
            let slot = Arc::new(Slot { resumes, site, traces: 0.into(), warned_of_limit: false.into() });
            self.slots.with(py, |slots| slots.slots.push(slot.clone()));
            slot
        })
    }
}

pub fn helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "stoker._callable"))
}

#[pymethods]
impl Compiled {
    #[new]
    fn new<'py>(target: Obj<'py>, options: Obj<'py>) -> PyResult<Bound<'py, Self>> {
        let py = target.py();
        let compiled = Self {
            vectorcall: raw::vectorcall,
            target: target.unbind(),
            options: options.extract()?,
            given_options: options.unbind(),
            slots: GilCell::default(),
        };
        raw::without_collections(py, || Bound::new(py, compiled)).inspect(raw::enable_vectorcall)
    }

    #[getter(__wrapped__)]
    fn wrapped(&self) -> &Py<PyAny> {
        &self.target
    }

    /// By this and the next, `torch.compiler.disable` and `torch.compile` take the wrapper off.
    #[getter(_torchdynamo_orig_callable)]
    fn original(&self) -> &Py<PyAny> {
        &self.target
    }

    #[getter(_torchdynamo_wrapper_id)]
    fn wrapper_id(slf: &Bound<'_, Self>) -> usize {
        slf.as_ptr().addr()
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        slf: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Obj<'py>> {
        Call::run(slf.get(), &Arguments::of(slf, args, kwargs)?)
    }

    /// Binds as the function that it wraps would.
    fn __get__<'py>(slf: Bound<'py, Self>, instance: Option<Obj<'py>>, _owner: Option<Obj<'py>>) -> PyResult<Obj<'py>> {
        let py = slf.py();
        match instance.filter(|_| slf.get().target.bind(py).is_instance_of::<PyFunction>()) {
            Some(instance) => raw::bind_method(&slf, &instance),
            None => Ok(slf.into_any()),
        }
    }

    fn __getattr__<'py>(&self, name: &Bound<'py, PyString>) -> PyResult<Obj<'py>> {
        self.target.bind(name.py()).getattr(name)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("<compiled {}>", self.target.bind(py).repr()?))
    }

    fn __copy__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __deepcopy__<'py>(slf: &Bound<'py, Self>, memo: Obj<'py>) -> PyResult<Obj<'py>> {
        helpers(slf.py())?.call_method1("deep_copy", (slf, memo))
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<Obj<'py>> {
        helpers(slf.py())?.call_method1("reduce", (slf,))
    }

    /// Sites hold no object of the user's, so the target and a backend are all that can close a cycle.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.given_options)?;
        visit.call(&self.options.backend)?;
        visit.call(&self.target)
    }
}
