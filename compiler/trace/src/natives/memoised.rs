//! `functools.lru_cache`. Eager runs the body once for each key, so its answer may be older than the state it read.
//!
//! The body is interpreted to show that it is harmless, and then the cache itself is asked at each call: by a guard
//! for literal positional arguments, and otherwise by the script, which leaves the call to eager if it disagrees.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use stoker_guards::literal_of;
use stoker_ir::guard::{Access, Check};
use stoker_record::Symbolic;

use crate::outside::journal::Callee;
use crate::protocols::raw_class_attr;
use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    pub(super) fn call_memoised(&self, cache: &Obj<'py>, args: Args<'py>) -> PyResult<Obj<'py>> {
        let path = self.outside(cache).ok_or_else(|| self.opaque(cache))?;
        let literals = args.positional.iter().map(|arg| self.literal(arg)).collect::<Option<Vec<_>>>();
        let entry = literals.filter(|_| args.keywords.is_empty()).map(|literals| Access::Call(path, literals));
        let body = self.get_attr(cache, "__wrapped__")?;
        let held = if entry.is_some() { self.held_by(cache, &args)? } else { None };
        if let Some((entry, held)) = entry.clone().zip(held.as_ref())
            && !held.is_none()
            && literal_of(held).is_some()
        {
            self.pin_function(&body)?;
            return self.read_existing(entry);
        }
        for value in args.values().filter(|value| !self.holds_symbols(value)) {
            self.key(value)?;
        }
        self.replay_writes_so_far()?;
        let activity = || (self.progress.tensor_calls.get(), self.write_count());
        let progress = || (self.effects.journal.borrow().effects.len(), self.effects.journal.borrow().reads_of_writes);
        let (before, (effects, reads_of_writes)) = (activity(), progress());
        let result = self.call(&body, args.clone())?;
        let reports = progress().0 > effects;
        if before != activity() || (reports && !result.is_none()) {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "a memoised function makes tensors or changes state"));
        }
        // One that only reports, as `warning_once` does, is replayed whole, so that its cache decides.
        if reports {
            self.effects.journal.borrow_mut().effects.truncate(effects);
            return self.replay_in_order(Callee::Value(cache.clone()), args).map(|()| result);
        }
        // The cache is asked before any write is made.
        if progress().1 != reads_of_writes && held.is_none() {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "a memoised function reads what the call has written"));
        }
        let result = match entry {
            // Only the cache has the very object that other calls get.
            Some(entry) => return self.read_existing(entry),
            None if args.values().all(|value| self.can_be_made_at_entry(value, 0)) => {
                self.confirm(cache, &args, result)?
            }
            None if args.values().any(|value| self.is_new_key(value)) => result,
            None => {
                return Err(self.unsupported(breaks::SIDE_EFFECT, "a cache's key is known only once the graph has run"));
            }
        };
        if self.is_container(&result) && self.origin(&result).is_none() {
            self.add_note(&result, Note::Memoised);
        }
        Ok(result)
    }

    /// Has the script ask the cache, and gives the answer that it is to expect.
    fn confirm(&self, cache: &Obj<'py>, args: &Args<'py>, mut answer: Obj<'py>) -> PyResult<Obj<'py>> {
        if !args.values().any(|value| self.holds_symbols(value) || self.is_tensor(value)) {
            let traced = self.concrete(&answer)?;
            answer = self.held_by(cache, args)?.filter(|held| literal_of(held).is_some()).unwrap_or(traced);
        }
        let expected = Some(&answer).filter(|answer| self.exists_at_entry(answer));
        let expected = self.tuple(expected.cloned().as_slice())?;
        if self.has_drawn() {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "a cache is asked after a random number was drawn"));
        }
        self.require(Callee::Global("stoker._replay", "answers"), &args.clone().after(cache).after(&expected))?;
        Ok(answer)
    }

    /// What the cache holds already. Its body never runs.
    fn held_by(&self, cache: &Obj<'py>, args: &Args<'py>) -> PyResult<Option<Obj<'py>>> {
        Ok(args.clone().after(cache).apply(&self.known.remembered)?.get_item(0).ok())
    }

    /// Whether no cache can hold this key, since part of it is new and equal only to itself.
    fn is_new_key(&self, key: &Obj<'py>) -> bool {
        if let Ok(items) = key.cast::<PyTuple>() {
            return items.iter().any(|item| self.is_new_key(&item));
        }
        self.origin(key).is_none() && (self.is_tensor(key) || self.is_hashed_by_identity(key))
    }

    fn is_hashed_by_identity(&self, value: &Obj<'py>) -> bool {
        let hash = raw_class_attr(&value.get_type(), "__hash__").and_then(|hash| self.native_name(&hash));
        hash.as_deref() == Some("builtins.object.__hash__") && self.recorder.symbolic(value).is_none()
    }

    /// Whether the script can make an equal key before its first graph.
    fn can_be_made_at_entry(&self, key: &Obj<'py>, depth: usize) -> bool {
        const DEEPEST: usize = 8;
        if self.exists_at_entry(key) || self.native_name(key).is_some() {
            return true;
        }
        if depth == DEEPEST || self.is_new_key(key) || self.recorder.symbolic(key).is_some() {
            return false;
        }
        let parts = self.py.import("gc").and_then(|gc| gc.call_method1("get_referents", (key,))?.extract());
        parts.is_ok_and(|parts: Vec<Obj<'py>>| parts.iter().all(|part| self.can_be_made_at_entry(part, depth + 1)))
    }

    /// Whether the script can make this value before its first graph.
    fn exists_at_entry(&self, value: &Obj<'py>) -> bool {
        if let Ok(items) = value.cast_exact::<PyTuple>() {
            return items.iter().all(|item| self.exists_at_entry(&item));
        }
        let binds = |check: &Check, symbol| match check {
            Check::BindInt(bound) => *bound == symbol,
            Check::Tensor(spec) => spec.ty.sizes.iter().any(|size| size.mentions(symbol)),
            _ => false,
        };
        let is_bound = |symbol| self.reads.borrow().guards.checks.iter().any(|(_, check)| binds(check, symbol));
        match self.recorder.symbolic(value) {
            Some(Symbolic::Int(size)) => size.symbols().into_iter().all(is_bound),
            Some(Symbolic::Real(_)) => self.reads.borrow().imported.values().any(|input| input.is(value)),
            _ => self.origin(value).is_some() || literal_of(value).is_some(),
        }
    }

    fn holds_symbols(&self, value: &Obj<'py>) -> bool {
        let in_tuple = || value.cast::<PyTuple>().is_ok_and(|items| items.iter().any(|item| self.holds_symbols(&item)));
        self.is_symbolic_number(value) || in_tuple()
    }
}
