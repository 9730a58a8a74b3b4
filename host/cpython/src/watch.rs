//! Version numbers for dicts, kept by a dict watcher, since CPython's own are not up to date from 3.13 on.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::ffi;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::layout::{Ptr, Word};

/// `PyDict_EVENT_DEALLOCATED`.
const DEALLOCATED: c_int = 5;

/// This release tells no watcher when an attribute is assigned.
const SILENT_RELEASE: std::ffi::c_ulong = 0x03_0d_00;

unsafe extern "C" {
    fn PyDict_AddWatcher(callback: unsafe extern "C" fn(c_int, Ptr, Ptr, Ptr) -> c_int) -> c_int;
}

/// A number only ever grows, and its memory is never freed, since guards may still compare it after its dict has gone.
struct Versions {
    by_address: FxHashMap<usize, &'static AtomicUsize>,
    spare: Vec<&'static AtomicUsize>,
}

/// Locked only under the GIL.
fn versions() -> MutexGuard<'static, Versions> {
    static VERSIONS: Mutex<Versions> =
        Mutex::new(Versions { by_address: FxHashMap::with_hasher(FxBuildHasher), spare: Vec::new() });
    VERSIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn changed(event: c_int, dict: Ptr, _key: Ptr, _value: Ptr) -> c_int {
    let Versions { by_address, spare } = &mut *versions();
    if let Some(version) = by_address.get(&dict.addr()) {
        version.fetch_add(1, Relaxed);
    }
    if event == DEALLOCATED {
        spare.extend(by_address.remove(&dict.addr()));
    }
    0
}

/// `None` if other tools have taken all of CPython's few watchers.
///
/// # Safety
/// Needs the GIL and a live dict.
pub(crate) unsafe fn dict_version(dict: Ptr) -> Option<Word> {
    static WATCHER: OnceLock<Option<c_int>> = OnceLock::new();
    // SAFETY: the caller's contract. None of these calls lets go of the GIL.
    unsafe {
        let watcher = WATCHER.get_or_init(|| {
            let watcher = (ffi::Py_Version >> 8 != SILENT_RELEASE).then(|| PyDict_AddWatcher(changed));
            ffi::PyErr_Clear();
            watcher.filter(|watcher| *watcher >= 0)
        });
        // It fails only for an unknown watcher or for what is no dict.
        ffi::PyDict_Watch((*watcher)?, dict);
        let Versions { by_address, spare } = &mut *versions();
        let unused = || spare.pop().unwrap_or_else(|| Box::leak(Box::default()));
        Some(Word::at(by_address.entry(dict.addr()).or_insert_with(unused).as_ptr()))
    }
}
