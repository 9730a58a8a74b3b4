//! What the interpreter cannot show of an exception: its traceback, and CPython's wording of an error that the
//! interpreter raised in its place. Code that wants either breaks the graph where the exception was raised.

use pyo3::exceptions::{PyAttributeError, PyLookupError, PyRuntimeError, PyStopIteration, PyTypeError};
use pyo3::prelude::*;
use stoker_cpython::instr::{Instr, Located};

use crate::known::address;
use crate::tracer::{Halt, Mark, Tracer};
use crate::{Obj, breaks};

pub struct Raised<'py> {
    /// Held so that its address stays its own.
    _exception: Obj<'py>,
    at: Mark,
    has_our_words: bool,
    traceback: Obj<'py>,
    lines: Vec<(Obj<'py>, u32)>,
}

/// Stands for the traceback of an exception raised at this mark. It can only be passed around.
#[pyclass(frozen, immutable_type, module = "stoker._native")]
pub struct Traceback(Mark);

/// The fields that do not depend on an error's wording.
const LINKS: [&str; 4] = ["__context__", "__cause__", "__suppress_context__", "__traceback__"];

impl<'py> Tracer<'_, 'py> {
    /// Notes an exception as it comes out of an instruction of this function.
    pub fn note_raise(&self, error: &PyErr, function: &Obj<'py>, located: Located, in_model: bool) -> PyResult<()> {
        let exception = error.value(self.py).as_any();
        self.note_first_raise(exception, located.instr, in_model)?;
        // A function that the trace made is left out, since rebuilding it would take all of its closure.
        if located.instr != Instr::Reraise
            && self.origin(function).is_some()
            && let Some(raised) = self.effects.journal.borrow_mut().raised.get_mut(&address(exception))
        {
            raised.lines.push((function.clone(), located.line));
        }
        Ok(())
    }

    fn note_first_raise(&self, exception: &Obj<'py>, instr: Instr, in_model: bool) -> PyResult<()> {
        if self.origin(exception).is_some() || self.effects.journal.borrow().raised.contains_key(&address(exception)) {
            return Ok(());
        }
        let is_protocols = exception.is_instance_of::<PyTypeError>()
            || exception.is_instance_of::<PyAttributeError>()
            || exception.is_instance_of::<PyRuntimeError>();
        let is_signal = exception.is_instance_of::<PyLookupError>() || exception.is_instance_of::<PyStopIteration>();
        let is_models = in_model && !is_signal && !matches!(instr, Instr::Call { .. } | Instr::CallUnpacked { .. });
        // The program's own exceptions were noted as they were made.
        let has_our_words = is_models || (is_protocols && self.note(exception).is_none());
        let at = self.progress.mark.get();
        let traceback = Bound::new(self.py, Traceback(at))?.into_any();
        let raised = Raised { _exception: exception.clone(), at, has_our_words, traceback, lines: Vec::new() };
        self.effects.journal.borrow_mut().raised.insert(address(exception), raised);
        Ok(())
    }

    pub fn traceback_of(&self, exception: &Obj<'py>) -> PyResult<Obj<'py>> {
        let own = self.effects.journal.borrow().raised.get(&address(exception)).map(|raised| raised.traceback.clone());
        match own.or_else(|| self.written_field(exception, "__traceback__").flatten()) {
            Some(traceback) => Ok(traceback),
            None => self.field(exception, "__traceback__"),
        }
    }

    /// Whether this is a stand-in for a traceback, which may be given only to its own exception. That changes nothing.
    pub fn restores_traceback(&self, exception: &Obj<'py>, traceback: &Obj<'py>) -> PyResult<bool> {
        if !traceback.is_exact_instance_of::<Traceback>() {
            return Ok(false);
        }
        if !self.traceback_of(exception)?.is(traceback) {
            self.refuse_unknown_part(traceback, None)?;
        }
        Ok(true)
    }

    /// The functions and lines that an exception has passed, innermost first.
    pub fn lines_passed(&self, exception: &Obj<'py>) -> Vec<(Obj<'py>, u32)> {
        self.effects
            .journal
            .borrow()
            .raised
            .get(&address(exception))
            .map(|raised| raised.lines.clone())
            .unwrap_or_default()
    }

    /// Called before a field of a value is read, or with no name, before all of it is rebuilt.
    pub fn refuse_unknown_part(&self, value: &Obj<'py>, name: Option<&str>) -> PyResult<()> {
        let worded = |raised: &&Raised<'py>| raised.has_our_words && !name.is_some_and(|name| LINKS.contains(&name));
        let (at, detail) =
            match (value.cast_exact::<Traceback>(), self.effects.journal.borrow().raised.get(&address(value))) {
                (Ok(traceback), _) => (traceback.get().0, "the traceback of a caught exception"),
                (_, Some(raised)) if worded(&raised) => (raised.at, "the message of an error that CPython raises"),
                _ => return Ok(()),
            };
        Err(self.stop(Halt::Break { code: breaks::OPAQUE_VALUE, detail: detail.to_owned(), at: Some(at) }))
    }
}
