//! Writes to the program's objects other than containers, and calls to replay once the graph has run.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyList;
use rustc_hash::FxHashMap;
use stoker_ir::guard::{Access, Literal, Path};

use crate::Obj;
use crate::known::address;
use crate::outside::identities::IntKeys;
use crate::outside::rereads::Part;
use crate::outside::shared::{Kind, Shared};
use crate::protocols::caught::Raised;
use crate::tracer::{Args, Tracer};

/// A call that the plan makes for real after its graphs.
pub struct Effect<'py> {
    pub callee: Callee<'py>,
    pub args: Args<'py>,
}

pub enum Callee<'py> {
    Value(Obj<'py>),
    /// To be called as if from this line of this function, which is what warnings and log records name.
    From {
        callee: Obj<'py>,
        function: Obj<'py>,
        line: u32,
    },
    /// A dotted name in a module.
    Global(&'static str, &'static str),
}

#[derive(Default)]
pub struct Journal<'py> {
    pub effects: Vec<Effect<'py>>,
    /// Changes to containers are replayed after this many of the effects, and ahead of the rest.
    ordered: usize,
    /// The latest value of each written cell, slot or class attribute, by owner and name. `None` is deleted.
    fields: FxHashMap<(usize, String), (Obj<'py>, Option<Obj<'py>>)>,
    /// For each name, the owners on which it was read or written.
    owners: FxHashMap<String, Vec<Path>>,

    /// Keys whose `__eq__` is written in Python, by their hash.
    pub keys: FxHashMap<isize, Vec<Obj<'py>>>,
    /// Counts writes of every kind, to tell whether some stretch of code made any.
    pub writes: u64,
    /// Counts the reads that may have seen such a write.
    pub reads_of_writes: u64,
    pub int_keys: IntKeys<'py>,
    pub shared: Shared<'py>,
    /// The exceptions that the traced code has raised, by address.
    pub raised: FxHashMap<usize, Raised<'py>>,
}

impl<'py> Journal<'py> {
    pub fn has_written_field(&self, owner: &Obj<'py>) -> bool {
        self.fields.keys().any(|(written, _)| *written == address(owner))
    }

    pub fn latest(&self, owner: &Obj<'py>, name: &str) -> Option<Option<Obj<'py>>> {
        self.fields.get(&(address(owner), name.to_owned())).map(|(_, value)| value.clone())
    }

    pub fn written_classes(&self, name: &str) -> Vec<Obj<'py>> {
        let written = self.fields.iter().filter(|((_, field), _)| field == name).map(|(_, (owner, _))| owner);
        written.filter(|owner| owner.is_instance_of::<pyo3::types::PyType>()).cloned().collect()
    }
}

impl<'py> Tracer<'_, 'py> {
    pub fn replay(&self, callee: Callee<'py>, args: Args<'py>) {
        self.effects.journal.borrow_mut().effects.push(Effect { callee, args });
    }

    /// What the trace last wrote to a field of an outside object, if it wrote to it.
    pub fn written_field(&self, owner: &Obj<'py>, name: &str) -> Option<Option<Obj<'py>>> {
        self.note_read(owner, || Part::Field(name.to_owned()));
        let mut journal = self.effects.journal.borrow_mut();
        if let Some(path) = self.origin(owner) {
            match journal.owners.get_mut(name) {
                Some(owners) if owners.last() == Some(&path) => {}
                Some(owners) => owners.push(path),
                None => _ = journal.owners.insert(name.to_owned(), vec![path]),
            }
        }
        if journal.fields.is_empty() {
            return None;
        }
        let written = journal.latest(owner, name);
        journal.reads_of_writes += u64::from(written.is_some());
        drop(journal);
        if written.is_some() {
            self.note_reread(owner, &Literal::Str(name.to_owned()));
        }
        written
    }

    /// Records a write to a field, and the call that replays it.
    pub fn write_field(&self, owner: &Obj<'py>, name: &str, value: Option<&Obj<'py>>, replay: Effect<'py>) {
        self.note_overwrite(owner, || Part::Field(name.to_owned()));
        self.written_field(owner, name);
        let mut journal = self.effects.journal.borrow_mut();
        journal.fields.insert((address(owner), name.to_owned()), (owner.clone(), value.cloned()));
        journal.effects.push(replay);
        journal.writes += 1;
    }

    /// The same, for a field that other threads may write too, and that `access` reads.
    pub fn write_shared_field(
        &self,
        owner: &Obj<'py>,
        name: &str,
        access: &Access,
        value: Option<&Obj<'py>>,
        replay: Effect<'py>,
    ) -> PyResult<()> {
        let key = self.text(name);
        self.note_rewrite(Kind::Field, owner, &key, access, value);
        let counting = value.map(|value| self.counting(owner, &key, value)).transpose()?.flatten();
        self.write_field(owner, name, value, counting.unwrap_or(replay));
        Ok(())
    }

    pub fn cell_get(&self, cell: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let Some(path) = self.outside(cell) else { return Ok(cell.getattr("cell_contents").ok()) };
        match self.written_field(cell, "cell_contents") {
            Some(written) => Ok(written),
            None => self.read(Access::Field(path, "cell_contents".to_owned())),
        }
    }

    pub fn cell_write(&self, cell: &Obj<'py>, value: Option<&Obj<'py>>) -> PyResult<()> {
        let Some(path) = self.outside(cell) else {
            return match value {
                Some(value) => cell.setattr("cell_contents", value),
                None => cell.delattr("cell_contents"),
            };
        };
        let mut args = Args::of(&[cell, &self.text("cell_contents")]);
        args.positional.extend(value.cloned());
        let callee = Callee::Global("builtins", if value.is_some() { "setattr" } else { "delattr" });
        let access = Access::Field(path, "cell_contents".to_owned());
        self.write_shared_field(cell, "cell_contents", &access, value, Effect { callee, args })
    }

    /// A number that moves with every write to the program's objects.
    pub fn write_count(&self) -> u64 {
        self.effects.journal.borrow().writes
    }

    /// Queues a call that may itself look at the program's objects, as `print` looks at `sys.stdout`.
    pub fn replay_in_order(&self, callee: Callee<'py>, args: Args<'py>) -> PyResult<()> {
        self.replay_writes_so_far()?;
        self.replay(callee, args);
        let mut journal = self.effects.journal.borrow_mut();
        journal.ordered = journal.effects.len();
        Ok(())
    }

    /// Moves the latest effect ahead of all others, and so of every change to a container.
    pub fn replay_latest_first(&self) {
        let mut journal = self.effects.journal.borrow_mut();
        journal.effects.rotate_right(1);
        journal.ordered += 1;
    }

    /// Queues the single writes and appends made up to now. A container with a whole shadow waits until the end.
    pub fn replay_writes_so_far(&self) -> PyResult<()> {
        self.replay_changes(false)
    }

    /// Queues the calls that bring each changed container up to date.
    pub fn replay_containers(&self) -> PyResult<()> {
        self.replay_changes(true)
    }

    fn replay_changes(&self, whole_shadows: bool) -> PyResult<()> {
        let mut shadows = self.heap.shadows.borrow_mut();
        let mut changed: Vec<_> = shadows.values_mut().filter(|shadow| shadow.changed).collect();
        changed.sort_by_key(|shadow| shadow.path);
        let mut effects = Vec::new();
        for shadow in changed {
            let call = |name, args: &[&Obj<'py>]| Effect {
                callee: Callee::Global("stoker._replay", name),
                args: Args::of(args).after(&shadow.original),
            };
            if let Some(copy) = shadow.copy.as_ref().filter(|_| whole_shadows) {
                let next = shadow.witness.as_ref().map(|witness| witness.call_method0("__next__"));
                if matches!(next, Some(Err(error)) if error.is_instance_of::<PyRuntimeError>(self.py)) {
                    let callee = Callee::Global("collections", "deque.clear");
                    effects.push(Effect { callee, args: Args::of(&[&shadow.original]) });
                }
                effects.push(self.refilling(&shadow.original, &self.listed_contents(copy)?)?);
            }
            for (key, value) in &shadow.writes[shadow.replayed.0..] {
                // A value that a later write replaces need never be made.
                let last = stoker_guards::literal_of(key).and_then(|key| shadow.latest.get(&key).cloned()?);
                let last = last.unwrap_or_else(|| self.none());
                effects.push(match value {
                    Some(_) => self.counting(&shadow.original, key, &last)?.unwrap_or(call("set_entry", &[key, &last])),
                    None => call("delete_entry", &[key]),
                });
            }
            if let appended @ [_, ..] = &shadow.appended[shadow.replayed.1..] {
                effects.push(call("extend", &[PyList::new(self.py, appended)?.as_any()]));
            }
            shadow.replayed = (shadow.writes.len(), shadow.appended.len());
        }
        let mut journal = self.effects.journal.borrow_mut();
        let at = journal.ordered.min(journal.effects.len());
        journal.ordered = at + effects.len();
        journal.effects.splice(at..at, effects);
        Ok(())
    }

    /// A list of a fresh container's items, or of a dict's pairs, ignoring overrides.
    pub fn listed_contents(&self, container: &Obj<'py>) -> PyResult<Obj<'py>> {
        let items = if container.is_instance_of::<pyo3::types::PyDict>() {
            self.dict_class(container).call_method1("items", (container,))?
        } else {
            let base = self.native_base(&container.get_type()).unwrap_or_else(|| container.get_type().into_any());
            base.call_method1("__iter__", (container,))?
        };
        self.py.get_type::<PyList>().call1((items,))
    }

    /// Sets of paths that were different objects here, and would see each other's writes if they were one.
    pub(super) fn alias_groups(&self) -> Vec<Vec<Path>> {
        let (journal, shadows) = (self.effects.journal.borrow(), self.heap.shadows.borrow());
        let mut groups: Vec<Vec<Path>> = Vec::new();
        let names: rustc_hash::FxHashSet<_> = journal.fields.keys().map(|(_, name)| name).collect();
        groups.extend(names.into_iter().filter_map(|name| journal.owners.get(name).cloned()));

        let mut by_class: FxHashMap<usize, (bool, rustc_hash::FxHashSet<_>)> = FxHashMap::default();
        for shadow in shadows.values().filter(|shadow| shadow.changed) {
            let (whole, keys) = by_class.entry(shadow.original.get_type_ptr() as usize).or_default();
            *whole |= shadow.copy.is_some();
            keys.extend(shadow.writes.iter().filter_map(|(key, _)| stoker_guards::literal_of(key)));
        }
        for (class, (whole, written)) in by_class {
            let alike = shadows.values().filter(|shadow| shadow.original.get_type_ptr() as usize == class);
            let exposed = alike.filter(|shadow| {
                whole || shadow.changed || shadow.keys_used.as_ref().is_none_or(|keys| !keys.is_disjoint(&written))
            });
            groups.push(exposed.map(|shadow| shadow.path).collect());
        }
        for group in &mut groups {
            group.sort();
            group.dedup();
        }
        groups
    }
}
