//! State that a plan reads and then writes, which other threads may write while its graphs run.
//!
//! Eager reads and writes such a place in one go. So before its effects the script checks that each still holds what
//! the guards found, and otherwise leaves the call to eager. A counter needs no check: `self.calls += 1` adds to
//! whatever is there by then.

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};
use rustc_hash::FxHashMap;
use stoker_ir::guard::{Access, Literal, Path};
use stoker_ir::script::Var;

use super::journal::{Callee, Effect};
use crate::Obj;
use crate::known::address;
use crate::tracer::{Args, Tracer};

const HELPERS: &str = "stoker._shared";

#[derive(Default)]
pub struct Shared<'py> {
    /// In the order of their first writes.
    rewrites: Vec<Rewrite<'py>>,
    positions: FxHashMap<(usize, Literal), usize>,
    /// What the latest `+=` or `-=` on numbers gave, if it goes straight back to where it came from.
    pub latest_sum: Option<Obj<'py>>,
    /// By the address of each container that the script refills, what other threads have added to it.
    additions: FxHashMap<usize, Var>,
}

/// Each has a class of its name in `stoker._shared`, which reads and writes such a place.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Entry,
    Field,
}

struct Rewrite<'py> {
    kind: Kind,
    owner: Obj<'py>,
    key: Obj<'py>,
    old: Path,
    /// So far it has been written once, with the sum of what it held.
    is_sum: bool,
    /// Nothing else has used what it held or holds.
    is_unused: bool,
}

impl<'py> Tracer<'_, 'py> {
    /// Called for each write to a single place, which `access` reads.
    pub fn note_rewrite(&self, kind: Kind, owner: &Obj<'py>, key: &Obj<'py>, access: &Access, new: Option<&Obj<'py>>) {
        let Some(((old, times), literal)) = self.times_read(access).zip(stoker_guards::literal_of(key)) else { return };
        let is_number = |old: Obj<'py>| old.is_exact_instance_of::<PyInt>() || old.is_exact_instance_of::<PyFloat>();
        let is_number = self.found(old).is_some_and(is_number);
        let Shared { rewrites, positions, latest_sum, .. } = &mut self.effects.journal.borrow_mut().shared;
        let position = *positions.entry((address(owner), literal)).or_insert(rewrites.len());
        let is_sum = is_number && latest_sum.take_if(|sum| new.is_some_and(|new| sum.is(new))).is_some();
        match rewrites.get_mut(position) {
            Some(earlier) => earlier.is_sum = false,
            None => {
                let (owner, key) = (owner.clone(), key.clone());
                rewrites.push(Rewrite { kind, owner, key, old, is_sum, is_unused: times == 1 });
            }
        }
    }

    /// Called when the traced code reads what it has written.
    pub(super) fn note_reread(&self, owner: &Obj<'py>, key: &Literal) {
        let Shared { rewrites, positions, .. } = &mut self.effects.journal.borrow_mut().shared;
        if let Some(position) = positions.get(&(address(owner), key.clone())) {
            rewrites[*position].is_unused = false;
        }
    }

    /// The effect that adds to a counter, if this place is one.
    pub(super) fn counting(&self, owner: &Obj<'py>, key: &Obj<'py>, new: &Obj<'py>) -> PyResult<Option<Effect<'py>>> {
        let shared = &self.effects.journal.borrow().shared;
        let position = stoker_guards::literal_of(key).and_then(|key| shared.positions.get(&(address(owner), key)));
        let Some(rewrite) = position.map(|position| &shared.rewrites[*position]).filter(|rewrite| rewrite.is_sum)
        else {
            return Ok(None);
        };
        let mut positional = self.describe_place(rewrite)?.to_vec();
        positional.push(new.clone());
        Ok(Some(Effect { callee: Callee::Global(HELPERS, "count"), args: Args { positional, keywords: Vec::new() } }))
    }

    fn describe_place(&self, Rewrite { kind, owner, key, old, .. }: &Rewrite<'py>) -> PyResult<[Obj<'py>; 4]> {
        let kind = self.placeholder(self.global(HELPERS, &format!("{kind:?}")))?;
        Ok([kind, owner.clone(), key.clone(), self.placeholder(self.found_var(*old))?])
    }

    /// The effect that gives a container these items, and keeps what other threads have added.
    pub(super) fn refilling(&self, container: &Obj<'py>, items: &Obj<'py>) -> PyResult<Effect<'py>> {
        let added = self.placeholder(self.effects.journal.borrow().shared.additions[&address(container)])?;
        Ok(Effect { callee: Callee::Global(HELPERS, "refill"), args: Args::of(&[container, items, &added]) })
    }

    pub fn recheck_shared_state(&self) -> PyResult<()> {
        let mut places = Vec::new();
        for rewrite in self.effects.journal.borrow().shared.rewrites.iter().filter(|it| !(it.is_sum && it.is_unused)) {
            places.push(self.tuple(&self.describe_place(rewrite)?)?);
        }
        let mut refilled: Vec<_> = (self.heap.shadows.borrow().values())
            .filter(|shadow| shadow.changed && shadow.copy.is_some())
            .map(|shadow| (shadow.path, shadow.original.clone()))
            .collect();
        refilled.sort_by_key(|(path, _)| *path);
        for (_, container) in refilled {
            let snapshot = self.call_at_entry(Callee::Global(HELPERS, "snapshot"), &Args::of(&[&container]))?;
            let args = Args::of(&[&container, &self.placeholder(snapshot)?]);
            let added = self.call_after_graph(Callee::Global(HELPERS, "additions"), &args)?;
            self.effects.journal.borrow_mut().shared.additions.insert(address(&container), added);
            self.recheck(self.call_after_graph(
                Callee::Global("operator", "is_"),
                &Args::of(&[&self.placeholder(added)?, &self.none()]),
            )?);
        }
        if !places.is_empty() {
            let places = Args { positional: places, keywords: Vec::new() };
            self.recheck(self.call_after_graph(Callee::Global(HELPERS, "untouched"), &places)?);
        }
        Ok(())
    }
}
