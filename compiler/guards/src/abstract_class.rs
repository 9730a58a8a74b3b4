//! `issubclass` with an abstract base class, asked again only when the answer may have changed.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use stoker_cpython::layout::{self, Ptr, Word};

/// The versions of both classes, and `abc`'s count of registrations.
type Question = (Word, Word, u64);

#[derive(Default)]
pub(crate) struct VirtualSubclass {
    last: Mutex<Option<(Question, bool)>>,
}

unsafe fn question(py: Python<'_>, class: Ptr, base: Ptr) -> Option<Question> {
    static TOKEN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    // SAFETY: the caller's pointers are null or live, and each is checked to be a class.
    let version =
        |at: Ptr| unsafe { (!at.is_null() && layout::is_type(at)).then(|| layout::class_version(at.cast()))? };
    let token = TOKEN.import(py, "abc", "get_cache_token").ok()?.call0().ok()?.extract().ok()?;
    Some((version(class)?, version(base)?, token))
}

impl VirtualSubclass {
    /// The answer, if it can be had without running Python code.
    ///
    /// # Safety
    /// Each pointer must be null or live.
    pub unsafe fn remembered(&self, py: Python<'_>, class: Ptr, base: Ptr) -> Option<bool> {
        // SAFETY: the caller's contract.
        let question = unsafe { question(py, class, base) }?;
        self.last.try_lock().ok()?.filter(|(asked, _)| *asked == question).map(|(_, answer)| answer)
    }

    /// # Safety
    /// Both pointers must stay live while Python code runs, unless the answer is remembered.
    pub unsafe fn answer(&self, py: Python<'_>, class: Ptr, base: Ptr) -> Option<bool> {
        // SAFETY: the caller's contract.
        unsafe {
            self.remembered(py, class, base).or_else(|| {
                let question = question(py, class, base)?;
                let class = Borrowed::from_ptr(py, class).cast::<pyo3::types::PyType>().ok()?;
                let answer = class.is_subclass(&Borrowed::from_ptr(py, base)).ok()?;
                if let Ok(mut last) = self.last.try_lock() {
                    *last = Some((question, answer));
                }
                Some(answer)
            })
        }
    }
}
