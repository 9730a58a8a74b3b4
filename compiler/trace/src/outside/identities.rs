//! Numbers that differ from process to process: addresses from `id`, and the hashes of strings.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFrozenSet, PyString, PyTuple};
use stoker_ir::guard::{Access, Check, Literal};

use crate::Obj;
use crate::known::address;
use crate::tracer::{Args, Note, Tracer};

/// No object lies in the first pages of memory.
const LOWEST_ADDRESS: usize = 1 << 16;

/// The ints that the trace has used as keys. Its own dicts and sets compare them unseen.
#[derive(Default)]
pub struct IntKeys<'py> {
    unpinned_ids: Vec<Obj<'py>>,
    /// Some key that did not come from `id` here could be an address all the same.
    has_foreign_address: bool,
    /// How many keys are being hashed. Only a container sees those hashes.
    pub hashing: usize,
}

impl<'py> Tracer<'_, 'py> {
    /// `id`, as a number that remembers whose it is.
    pub fn id_of(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let value = &self.concrete(value)?;
        self.rely_on_identity(value);
        let real = self.origin(value).and_then(|path| self.found(path)).unwrap_or_else(|| value.clone());
        let id = self.int(address(&real));
        self.add_note(&id, Note::IdOf(value.clone()));
        Ok(id)
    }

    /// `object.__hash__`. Any number of the object's own serves a container, and the id needs no guard.
    pub fn hash_of_address(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let id = self.id_of(value)?;
        if self.effects.journal.borrow().int_keys.hashing > 0 {
            return Ok(id);
        }
        let real = self.locate(value)?.and_then(|path| self.found(path)).ok_or_else(|| self.opaque(value))?;
        self.pin_if_id(&id)?;
        self.py.get_type::<PyAny>().call_method1("__hash__", (real,))
    }

    /// Guards an address that has been taken for a number like any other.
    pub fn pin_if_id(&self, value: &Obj<'py>) -> PyResult<()> {
        if let Some(note) = self.note(value)
            && let Note::IdOf(object) = &*note
            && let Some(path) = self.locate(object)?
        {
            self.check(path, Check::Address(value.extract()?));
        }
        Ok(())
    }

    /// Ids that meet only each other need no guard on their values.
    pub fn note_int_key(&self, key: &Obj<'py>) -> PyResult<()> {
        if !key.extract::<usize>().is_ok_and(|key| key >= LOWEST_ADDRESS && key.is_multiple_of(align_of::<usize>())) {
            return Ok(());
        }
        let exposed = {
            let keys = &mut self.effects.journal.borrow_mut().int_keys;
            match self.note(key).as_deref() {
                Some(Note::IdOf(_)) => keys.unpinned_ids.push(key.clone()),
                _ => keys.has_foreign_address = true,
            }
            if keys.has_foreign_address { std::mem::take(&mut keys.unpinned_ids) } else { Vec::new() }
        };
        exposed.iter().try_for_each(|id| self.pin_if_id(id))
    }

    /// Whether the program would see a hash that differs between processes.
    pub fn shows_salted_hash(&self, value: &Obj<'py>) -> PyResult<bool> {
        Ok(self.effects.journal.borrow().int_keys.hashing == 0 && self.holds_text(value)?)
    }

    fn holds_text(&self, value: &Obj<'py>) -> PyResult<bool> {
        let items: Vec<Obj<'py>> = if value.is_instance_of::<PyTuple>() {
            self.contents(value)?.cast::<PyTuple>()?.iter().collect()
        } else if value.is_instance_of::<PyFrozenSet>() {
            self.contents(value)?.try_iter()?.collect::<PyResult<_>>()?
        } else {
            return Ok(value.is_instance_of::<PyString>() || value.is_instance_of::<PyBytes>());
        };
        items.iter().try_fold(false, |found, item| Ok(found || self.holds_text(item)?))
    }

    /// The builtin `hash`, which is `function`. A string's is salted, so a plan reads it in the process that runs it.
    pub fn hash_of(&self, function: &Obj<'py>, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let key = self.key(value)?;
        let is_seen = self.effects.journal.borrow().int_keys.hashing == 0;
        if let Some(literal) = self.literal(&key).filter(|literal| is_seen && !is_numeric(literal))
            && let Some(path) = self.locate(function)?
        {
            return self.read_existing(Access::Call(path, vec![literal]));
        }
        let hash = self.call_special(&key, "__hash__", Args::default())?;
        // CPython folds what a `__hash__` returns into a machine word.
        if hash.extract::<isize>().is_ok_and(|hash| hash != -1) || self.is_symbolic_number(&hash) {
            return Ok(hash);
        }
        self.call_special(&hash, "__hash__", Args::default())
    }
}

fn is_numeric(literal: &Literal) -> bool {
    match literal {
        Literal::Tuple(items) => items.iter().all(is_numeric),
        other => matches!(other, Literal::Bool(_) | Literal::Int(_) | Literal::Float(_) | Literal::Shape(_)),
    }
}
