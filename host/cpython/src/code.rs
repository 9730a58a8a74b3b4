//! What is known about a live code object. It is kept on the object, so it goes when the code does.

use std::ffi::c_void;
use std::hash::Hash;
use std::sync::{Arc, Mutex, OnceLock};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::{ffi, intern};
use rustc_hash::FxHashMap;

use crate::decode::{RawCode, decode_raw};
use crate::instr::{Decoded, Label};
use crate::resume::{Resumption, Shape};
use crate::{Obj, live_slots};

#[derive(Default)]
pub(crate) struct Notes {
    hash: OnceLock<[u8; 32]>,
    decoded: OnceLock<Arc<Decoded>>,
    live: Memo<Label, Arc<[bool]>>,
    pub resumptions: Memo<Shape, Arc<Resumption>>,
    /// By line and body.
    pub snippets: Memo<(u32, String), Arc<Py<PyAny>>>,
}

pub(crate) struct Memo<K, V>(Mutex<FxHashMap<K, V>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Memo(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    /// The lock is not held while `make` runs, since that may let go of the GIL.
    pub fn get_or_make(&self, key: K, make: impl FnOnce(&K) -> PyResult<V>) -> PyResult<V> {
        let entries = || self.0.lock().expect("nothing panics under this lock");
        if let Some(known) = entries().get(&key) {
            return Ok(known.clone());
        }
        let made = make(&key)?;
        let kept = entries().entry(key).or_insert_with(|| made.clone()).clone();
        Ok(kept)
    }
}

/// The `11` of Python 3.11.
#[inline]
pub fn minor_version() -> u8 {
    // SAFETY: a constant that CPython exports.
    (unsafe { ffi::Py_Version } >> 16) as u8
}

unsafe extern "C" fn drop_notes(notes: *mut c_void) {
    if !notes.is_null() {
        // SAFETY: only `notes` stores under our index, and it stores boxes.
        drop(unsafe { Box::from_raw(notes.cast::<Notes>()) });
    }
}

pub(crate) fn notes<'a>(code: &'a Obj<'_>) -> PyResult<&'a Notes> {
    static INDEX: OnceLock<ffi::Py_ssize_t> = OnceLock::new();
    // SAFETY: the GIL is held and not released in here. The box lives as long as the code object.
    unsafe {
        if ffi::PyCode_Check(code.as_ptr()) == 0 {
            return Err(PyTypeError::new_err("expected a code object"));
        }
        let index = *INDEX.get_or_init(|| ffi::PyUnstable_Eval_RequestCodeExtraIndex(drop_notes));
        if index < 0 {
            return Err(PyValueError::new_err("other tools have taken every slot for notes on code objects"));
        }
        let mut stored = std::ptr::null_mut();
        ffi::PyUnstable_Code_GetExtra(code.as_ptr(), index, &mut stored);
        if stored.is_null() {
            stored = Box::into_raw(Box::<Notes>::default()).cast();
            if ffi::PyUnstable_Code_SetExtra(code.as_ptr(), index, stored) != 0 {
                drop_notes(stored);
                return Err(PyErr::fetch(code.py()));
            }
        }
        Ok(&*stored.cast::<Notes>())
    }
}

/// Fills `cell` without holding its lock while `make` runs, since that may let go of the GIL.
fn remembered<T>(cell: &OnceLock<T>, make: impl FnOnce() -> PyResult<T>) -> PyResult<&T> {
    if let Some(known) = cell.get() {
        return Ok(known);
    }
    let made = make()?;
    Ok(cell.get_or_init(|| made))
}

/// The instructions of a code object, decoded once.
pub fn decode(code: &Obj) -> PyResult<Arc<Decoded>> {
    let decode = || decode_raw(&raw_code(code)?).map(Arc::new).map_err(PyValueError::new_err);
    remembered(&notes(code)?.decoded, decode).cloned()
}

/// [`live_slots`] of a code object, worked out once for each position.
pub fn live_at(code: &Obj, at: Label) -> PyResult<Arc<[bool]>> {
    notes(code)?.live.get_or_make(at, |at| Ok(live_slots(&*decode(code)?, *at).into()))
}

/// A hash of what the code does, nested code included, whatever its file and lines.
///
/// What cannot be hashed gets a value that nothing else has, so a guard on it never passes.
pub fn code_hash(code: &Obj) -> [u8; 32] {
    let hash = notes(code).and_then(|notes| remembered(&notes.hash, || crate::hash::of_code(code)));
    hash.map_or_else(|_| crate::hash::unique(), |hash| *hash)
}

pub(crate) fn opnames(py: Python<'_>) -> PyResult<&'static [&'static str]> {
    static NAMES: PyOnceLock<Vec<&'static str>> = PyOnceLock::new();
    let load = || -> PyResult<_> {
        let names: Vec<String> = py.import("opcode")?.getattr("opname")?.extract()?;
        Ok(names.into_iter().map(|name| &*name.leak()).collect())
    };
    Ok(NAMES.get_or_try_init(py, load)?)
}

fn raw_code(code: &Obj) -> PyResult<RawCode<'static>> {
    let py = code.py();
    let mut lines = Vec::new();
    for range in code.call_method0(intern!(py, "co_lines"))?.try_iter()? {
        let (start, _, line): (u32, u32, Option<u32>) = range?.extract()?;
        lines.extend(line.filter(|line| *line > 0).map(|line| (start, line)));
    }
    Ok(RawCode {
        minor_version: minor_version(),
        opnames: opnames(py)?,
        bytes: code.getattr(intern!(py, "co_code"))?.extract()?,
        exception_table: code.getattr(intern!(py, "co_exceptiontable"))?.extract()?,
        first_line: code.getattr(intern!(py, "co_firstlineno"))?.extract()?,
        lines,
        names: code.getattr(intern!(py, "co_names"))?.extract()?,
        variables: code.getattr(intern!(py, "co_varnames"))?.extract()?,
        cells: code.getattr(intern!(py, "co_cellvars"))?.extract()?,
        free: code.getattr(intern!(py, "co_freevars"))?.extract()?,
    })
}
