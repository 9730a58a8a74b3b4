//! The Python state that checkpoints have read, and that eager reads again when a backward runs them.
//!
//! The program's own objects are noted place by place. Fresh ones are read by CPython's own code, unseen, so all that
//! a checkpoint can reach among them counts as read.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyFunction, PyInt, PyModule, PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::guard::{Access, Literal};

use crate::Obj;
use crate::known::address;
use crate::tracer::{Mark, Tracer};

/// A part of one of the program's objects.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Part {
    Field(String),
    Entry(Literal),
    Items,
}

/// What a place holds, as far as the trace has written it.
type Written<'py> = Option<Vec<Obj<'py>>>;

struct Place<'py> {
    at: Mark,
    owner: Obj<'py>,
    part: Part,
    written: Written<'py>,
    /// The checkpoint filled it before it looked.
    is_overwritten: bool,
}

struct Fresh<'py> {
    at: Mark,
    object: Obj<'py>,
    parts: Vec<Obj<'py>>,
}

struct Open {
    at: Mark,
    first_place: usize,
    places: FxHashSet<(usize, Part)>,
    reached: FxHashSet<usize>,
}

#[derive(Default)]
pub struct Rereads<'py> {
    open: Option<Open>,
    places: Vec<Place<'py>>,
    /// By address, with the first checkpoint that reached it.
    fresh: FxHashMap<usize, Fresh<'py>>,
    /// The first checkpoint for which one of those was found changed, when a later one reached it.
    outdated: Option<Mark>,
}

impl Rereads<'_> {
    /// Whether the traced code is in a checkpoint that a backward may run again.
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }
}

pub fn is_same(left: &Obj<'_>, right: &Obj<'_>) -> bool {
    left.is(right) || stoker_guards::literal_of(left).is_some_and(|it| Some(it) == stoker_guards::literal_of(right))
}

fn are_same(left: &[Obj<'_>], right: &[Obj<'_>]) -> bool {
    left.len() == right.len() && left.iter().zip(right).all(|(left, right)| is_same(left, right))
}

impl<'py> Tracer<'_, 'py> {
    /// For the checkpoint that is called `at` a mark, with these objects. False if it is inside another.
    pub fn start_noting_reads<'o>(&self, at: Mark, given: impl Iterator<Item = &'o Obj<'py>>) -> PyResult<bool>
    where
        'py: 'o,
    {
        if self.torch.rereads.borrow().is_open() {
            return Ok(false);
        }
        let first_place = self.torch.rereads.borrow().places.len();
        let open = Open { at, first_place, places: FxHashSet::default(), reached: FxHashSet::default() };
        self.torch.rereads.borrow_mut().open = Some(open);
        self.reach(given.cloned().collect()).map(|()| true)
    }

    /// Says whether the checkpoint has left something updated. To add to a fresh object is harmless.
    pub fn stop_noting_reads(&self) -> PyResult<bool> {
        let mut rereads = self.torch.rereads.borrow_mut();
        let Some(Open { first_place, reached, .. }) = rereads.open.take() else { return Ok(false) };
        let mut has_updated = false;
        for place in rereads.places.split_off(first_place).into_iter().filter(|place| !place.is_overwritten) {
            match self.change_of(&place)? {
                Some(now) => has_updated |= !self.is_cached(&place, &now),
                None => rereads.places.push(place),
            }
        }
        for fresh in rereads.fresh.iter_mut().filter(|(address, _)| reached.contains(address)).map(|(_, it)| it) {
            let now = self.parts_of(&fresh.object)?;
            has_updated |= !now.get(..fresh.parts.len()).is_some_and(|start| are_same(start, &fresh.parts));
            fresh.parts = now;
        }
        Ok(has_updated)
    }

    /// Whether an entry that was found empty has got what a second run would only read. A number may be a count.
    fn is_cached(&self, place: &Place<'py>, now: &[Obj<'py>]) -> bool {
        let is_number = |it: &Obj<'py>| it.is_exact_instance_of::<PyInt>() || it.is_exact_instance_of::<PyFloat>();
        matches!(place.part, Part::Entry(_))
            && self.found_in(place).is_none_or(|found| found.iter().all(PyAnyMethods::is_none))
            && !now.iter().any(is_number)
    }

    pub(super) fn note_read(&self, owner: &Obj<'py>, part: impl FnOnce() -> Part) {
        self.note_place(owner, part, false);
    }

    pub(super) fn note_overwrite(&self, owner: &Obj<'py>, part: impl FnOnce() -> Part) {
        self.note_place(owner, part, true);
    }

    fn note_place(&self, owner: &Obj<'py>, part: impl FnOnce() -> Part, is_overwritten: bool) {
        let mut rereads = self.torch.rereads.borrow_mut();
        let Some(open) = &mut rereads.open else { return };
        let (at, part) = (open.at, part());
        if open.places.insert((address(owner), part.clone())) {
            // Listing a builtin container fails only for want of memory.
            let written = self.written_part(owner, &part).unwrap_or_default();
            let found = written.clone().unwrap_or_default();
            rereads.places.push(Place { at, owner: owner.clone(), part, written, is_overwritten });
            drop(rereads);
            _ = self.reach(found);
        }
    }

    /// Notes the fresh objects to which these lead.
    fn reach(&self, mut waiting: Vec<Obj<'py>>) -> PyResult<()> {
        let Rereads { open: Some(open), fresh, outdated, .. } = &mut *self.torch.rereads.borrow_mut() else {
            return Ok(());
        };
        while let Some(object) = waiting.pop() {
            if !open.reached.insert(address(&object)) || self.outside(&object).is_some() {
                continue;
            }
            let parts = self.parts_of(&object)?;
            waiting.extend(parts.iter().cloned());
            let first = Fresh { at: open.at, object: object.clone(), parts: parts.clone() };
            let known = fresh.entry(address(&object)).or_insert(first);
            if !are_same(&std::mem::replace(&mut known.parts, parts), &known.parts) {
                *outdated = Some(outdated.map_or(known.at, |earlier| earlier.min(known.at)));
            }
        }
        Ok(())
    }

    /// What a fresh object refers to. Those of a container are in the order of their coming.
    fn parts_of(&self, object: &Obj<'py>) -> PyResult<Vec<Obj<'py>>> {
        let is_shared = |it: &Obj<'py>| it.is_instance_of::<PyType>() || it.is_instance_of::<PyModule>();
        if is_shared(object) || self.is_tensor(object) || self.recorder.symbolic(object).is_some() {
            return Ok(Vec::new());
        }
        if object.is_instance_of::<PyFunction>() {
            return ["__closure__", "__defaults__", "__kwdefaults__"]
                .iter()
                .map(|name| object.getattr(*name))
                .collect();
        }
        let attributes = self.py.get_type::<PyAny>().call_method1("__getattribute__", (object, "__dict__")).ok();
        let rest: Vec<Obj<'py>> = if self.is_container(object) {
            self.items_of(object)?
        } else {
            // Asking for the dict has made it, so the collector now names that in place of its values.
            self.py.import("gc")?.call_method1("get_referents", (object,))?.extract()?
        };
        Ok(attributes.into_iter().chain(rest).collect())
    }

    fn items_of(&self, container: &Obj<'py>) -> PyResult<Vec<Obj<'py>>> {
        let listed: Vec<Obj<'py>> = self.listed_contents(container)?.extract()?;
        if !container.is_instance_of::<PyDict>() {
            return Ok(listed);
        }
        Ok(listed.iter().filter_map(|pair| pair.cast::<PyTuple>().ok()).flat_map(PyTupleMethods::iter).collect())
    }

    fn written_part(&self, owner: &Obj<'py>, part: &Part) -> PyResult<Written<'py>> {
        if let Part::Field(name) = part {
            return Ok(self.effects.journal.borrow().latest(owner, name).map(Vec::from_iter));
        }
        let shadows = self.heap.shadows.borrow();
        let Some(shadow) = shadows.get(&address(owner)).filter(|shadow| shadow.changed) else { return Ok(None) };
        Ok(match (part, &shadow.copy) {
            (Part::Entry(key), None) => shadow.latest.get(key).cloned().map(Vec::from_iter),
            (Part::Entry(key), Some(copy)) if copy.is_instance_of::<PyDict>() => {
                let items = self.items_of(copy)?;
                let entry = items.chunks(2).find(|entry| stoker_guards::literal_of(&entry[0]).as_ref() == Some(key));
                Some(entry.map_or_else(Vec::new, |entry| entry[1..].to_vec()))
            }
            (_, Some(copy)) => Some(self.items_of(copy)?),
            (_, None) => {
                let writes = shadow.writes.iter().flat_map(|(key, value)| [key].into_iter().chain(value));
                Some(writes.chain(&shadow.appended).cloned().collect())
            }
        })
    }

    /// What the checkpoint found in a place, if that is known.
    fn found_in(&self, Place { owner, part, written, .. }: &Place<'py>) -> Written<'py> {
        let access = match part {
            _ if written.is_some() => return written.clone(),
            Part::Field(name) => Access::Field(self.origin(owner)?, name.clone()),
            Part::Entry(key) => Access::Key(self.origin(owner)?, key.clone()),
            Part::Items => return None,
        };
        let (path, _) = self.times_read(&access)?;
        Some(vec![self.reads.borrow().imported[&path].clone()])
    }

    /// What a place holds now, if that may be something else.
    fn change_of(&self, place: &Place<'py>) -> PyResult<Written<'py>> {
        let now = self.written_part(&place.owner, &place.part)?;
        Ok(now.filter(|now| !self.found_in(place).is_some_and(|then| are_same(&then, now))))
    }

    /// The first checkpoint that would now read something else.
    pub fn first_outdated_read(&self) -> PyResult<Option<Mark>> {
        let rereads = self.torch.rereads.borrow();
        let mut found = Vec::from_iter(rereads.outdated);
        for place in &rereads.places {
            found.extend(self.change_of(place)?.map(|_| place.at));
        }
        for Fresh { at, object, parts } in rereads.fresh.values() {
            found.extend((!are_same(parts, &self.parts_of(object)?)).then_some(at));
        }
        Ok(found.into_iter().min())
    }

    /// The first checkpoint that has read a cell which the frames of a break may go on to rebind.
    pub fn first_read_of_what_will_be_rebound(&self) -> Option<Mark> {
        let (frames, rereads) = (self.stack.suspended.borrow(), self.torch.rereads.borrow());
        let places = rereads.places.iter().map(|place| (&place.owner, place.at));
        let mut read = places.chain(rereads.fresh.values().map(|fresh| (&fresh.object, fresh.at))).peekable();
        read.peek()?;
        let cells = frames.iter().flat_map(|frame| {
            let slots = stoker_cpython::rebound_cells(&frame.code.decoded, frame.at).into_iter();
            slots.filter_map(|slot| frame.locals[slot as usize].as_ref().map(address))
        });
        let cells: FxHashSet<usize> = cells.collect();
        read.filter(|(object, _)| cells.contains(&address(object))).map(|(_, at)| at).min()
    }
}
