//! `threading.Lock` and `RLock`, which libraries take while they fill a cache.
//!
//! The script holds the real lock while it makes its effects, and also during its graphs if tensor work was done under
//! it. If another thread has the lock at the start, what the guards read may be half written, and eager runs the call.

use pyo3::prelude::*;

use super::NativeCall;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Halt, Mark, Note, Tracer};
use crate::{Obj, breaks};

#[derive(Default)]
pub struct Locks<'py> {
    open: Vec<Taken<'py>>,
    /// The program's locks that were taken, and whether tensor work was done under each.
    used: Vec<(Obj<'py>, bool)>,
}

struct Taken<'py> {
    lock: Obj<'py>,
    at: Mark,
    tensor_calls: u64,
}

impl<'py> Tracer<'_, 'py> {
    pub(super) fn lock_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        match (call.owner, call.method, call.positional()) {
            ("_thread", "allocate_lock", Some([])) | ("_thread.RLock" | "_thread.lock", "__new__", Some([_])) => {
                let lock = call.args.apply(call.callee)?;
                self.add_note(&lock, Note::MadeBy(call.callee.clone(), call.args.clone()));
                Ok(Some(lock))
            }
            ("_thread.RLock" | "_thread.lock", "acquire" | "__enter__", Some([lock])) => {
                Ok(self.take_lock(lock, call.owner == "_thread.RLock"))
            }
            ("_thread.RLock" | "_thread.lock", "release", Some([lock]))
            | ("_thread.RLock" | "_thread.lock", "__exit__", Some([lock, _, _, _])) => Ok(self.release_lock(lock)),
            _ => Ok(None),
        }
    }

    fn take_lock(&self, lock: &Obj<'py>, is_reentrant: bool) -> Option<Obj<'py>> {
        let open = &mut self.effects.locks.borrow_mut().open;
        if !is_reentrant && open.iter().any(|taken| taken.lock.is(lock)) {
            return None;
        }
        self.rely_on_identity(lock);
        open.push(Taken {
            lock: lock.clone(),
            at: self.progress.mark.get(),
            tensor_calls: self.progress.tensor_calls.get(),
        });
        Some(self.boolean(true))
    }

    fn release_lock(&self, lock: &Obj<'py>) -> Option<Obj<'py>> {
        let Locks { open, used } = &mut *self.effects.locks.borrow_mut();
        let taken = open.remove(open.iter().rposition(|taken| taken.lock.is(lock))?);
        let covers_tensors = taken.tensor_calls != self.progress.tensor_calls.get();
        match used.iter_mut().find(|(own, _)| own.is(lock)) {
            Some((_, covers)) => *covers |= covers_tensors,
            None => used.extend(self.outside(lock).map(|_| (taken.lock, covers_tensors))),
        }
        Some(self.none())
    }

    /// A lock that is still held at the end is left to eager to take.
    pub fn hold_locks(&self) -> PyResult<()> {
        let Locks { open, used } = self.effects.locks.take();
        if let Some(Taken { at, .. }) = open.first() {
            let detail = "a lock is held when the graph ends".to_owned();
            return Err(self.stop(Halt::Break { code: breaks::SIDE_EFFECT, detail, at: Some(*at) }));
        }
        for (lock, covers_tensors) in used {
            if !covers_tensors {
                self.require(Callee::Global("stoker._replay", "is_free"), &Args::of(&[&lock]))?;
            }
            self.hold(&lock, covers_tensors)?;
        }
        Ok(())
    }
}
