//! Shadows of the program's lists, dicts, sets and deques.
//!
//! A shadow is a fresh container with the same contents, as interpreter values, on which CPython's own methods
//! then run. Making one guards every item, so the commonest operations avoid it: reading or writing a single
//! key of a dict or item of a long list, and appending. A container past [`MOST_ITEMS`] gets none.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyList, PySet, PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};
use stoker_guards::MOST_ITEMS;
use stoker_ir::guard::{Access, Check, Literal, Path};

use super::rereads::Part;
use super::shared::Kind;
use crate::known::{address, is_kind};
use crate::tracer::{Note, Tracer};
use crate::{Obj, breaks};

pub struct Shadow<'py> {
    pub original: Obj<'py>,
    pub path: Path,
    /// The whole contents, once something has needed them.
    pub copy: Option<Obj<'py>>,
    pub changed: bool,
    /// For a deque, an iterator over the copy. It raises once a change would have spoiled the program's own iterators.
    pub witness: Option<Obj<'py>>,
    /// Until then, the writes to single keys or positions, in order. `None` deletes.
    pub writes: Vec<(Obj<'py>, Option<Obj<'py>>)>,
    pub latest: FxHashMap<Literal, Option<Obj<'py>>>,
    /// Until then, what was appended to a list or deque.
    pub appended: Vec<Obj<'py>>,
    /// How many of the writes and appends are already among the journal's effects.
    pub replayed: (usize, usize),
    /// The keys that were read or written, unless the trace depends on more than those.
    pub keys_used: Option<FxHashSet<Literal>>,
}

/// Two such keys are equal exactly when their literals are, which the record of writes relies on. 1 and 1.0 are not.
fn is_exact_key(key: &Literal) -> bool {
    match key {
        Literal::Tuple(items) => items.iter().all(is_exact_key),
        other => matches!(other, Literal::Str(_) | Literal::Int(_) | Literal::None | Literal::Torch(_)),
    }
}

impl<'py> Tracer<'_, 'py> {
    fn with_shadow<T>(&self, container: &Obj<'py>, path: Path, act: impl FnOnce(&mut Shadow<'py>) -> T) -> T {
        act(self.heap.shadows.borrow_mut().entry(address(container)).or_insert_with(|| Shadow {
            original: container.clone(),
            path,
            copy: None,
            changed: false,
            witness: None,
            writes: Vec::new(),
            latest: FxHashMap::default(),
            appended: Vec::new(),
            replayed: (0, 0),
            keys_used: Some(FxHashSet::default()),
        }))
    }

    fn change_shadow(&self, container: &Obj<'py>, path: Path, change: impl FnOnce(&mut Shadow<'py>)) {
        self.effects.journal.borrow_mut().writes += 1;
        self.with_shadow(container, path, |shadow| {
            shadow.changed = true;
            change(shadow);
        });
    }

    /// What the trace last wrote under a key of a dict that has no whole shadow, if it wrote there.
    pub(super) fn written_entry(&self, dict: &Obj<'py>, path: Path, key: &Literal) -> Option<Option<Obj<'py>>> {
        self.note_read(dict, || Part::Entry(key.clone()));
        let written = self.with_shadow(dict, path, |shadow| {
            shadow.keys_used.as_mut().map(|keys| keys.insert(key.clone()));
            shadow.latest.get(key).cloned()
        });
        if written.is_some() {
            self.note_reread(dict, key);
        }
        self.effects.journal.borrow_mut().reads_of_writes += u64::from(written.is_some());
        written
    }

    fn note_whole_read(&self, container: &Obj<'py>) {
        self.note_read(container, || Part::Items);
        self.effects.journal.borrow_mut().reads_of_writes += u64::from(self.was_changed(container));
    }

    /// The path of an outside container that has no whole shadow yet.
    pub(super) fn unshadowed(&self, container: &Obj<'py>) -> Option<Path> {
        self.outside(container).filter(|&path| self.with_shadow(container, path, |shadow| shadow.copy.is_none()))
    }

    /// Whether the trace has written to this container of the program's.
    pub fn was_changed(&self, container: &Obj<'py>) -> bool {
        self.heap.shadows.borrow().get(&address(container)).is_some_and(|shadow| shadow.changed)
    }

    pub(super) fn has_appended(&self, list: &Obj<'py>) -> bool {
        self.heap.shadows.borrow().get(&address(list)).is_some_and(|shadow| !shadow.appended.is_empty())
    }

    pub fn is_container(&self, value: &Obj<'py>) -> bool {
        value.is_instance_of::<PyList>()
            || value.is_instance_of::<PyDict>()
            || value.is_instance_of::<PySet>()
            || value.is_instance_of::<PyFrozenSet>()
            || is_kind(value, &self.known.deque)
    }

    /// The object on which to run a builtin container's own methods. Anything else is returned as it is.
    pub fn contents(&self, container: &Obj<'py>) -> PyResult<Obj<'py>> {
        let Some(path) = self.outside(container).filter(|_| self.is_container(container)) else {
            return Ok(container.clone());
        };
        if self.torch.in_joined_backward.get() == Some(true) {
            self.refuse_state(&Access::Items(path), container)?;
        }
        self.note_whole_read(container);
        if let Some(copy) = self.with_shadow(container, path, |shadow| shadow.copy.clone()) {
            return Ok(copy);
        }
        if self.real_len(container)? > MOST_ITEMS {
            // A plan that breaks here must not serve a container that is short enough.
            self.check(path, Check::LongerThan(MOST_ITEMS as u32));
            return Err(self.too_long(container));
        }
        let copy = self.copy_contents(container, path)?;
        let witness = is_kind(container, &self.known.deque).then(|| copy.call_method0("__iter__")).transpose()?;
        let (writes, appended) = self.with_shadow(container, path, |shadow| {
            shadow.witness = witness;
            shadow.copy = Some(copy.clone());
            shadow.keys_used = None;
            shadow.replayed = (0, 0);
            (std::mem::take(&mut shadow.writes), std::mem::take(&mut shadow.appended))
        });
        for (key, value) in writes {
            match value {
                Some(value) => copy.set_item(key, value)?,
                None => copy.del_item(key)?,
            }
        }
        for item in appended {
            copy.call_method1("append", (item,))?;
        }
        self.add_note(&copy, Note::StandsFor(container.clone()));
        Ok(copy)
    }

    /// The same, for a method that changes the container.
    pub fn contents_to_change(&self, container: &Obj<'py>) -> PyResult<Obj<'py>> {
        if matches!(self.note(container).as_deref(), Some(Note::Memoised)) {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "what a memoised function returned is changed"));
        }
        let copy = self.contents(container)?;
        if let Some(path) = self.outside(container) {
            self.change_shadow(container, path, |_| ());
        }
        Ok(copy)
    }

    fn copy_contents(&self, container: &Obj<'py>, path: Path) -> PyResult<Obj<'py>> {
        let item = |of: Path, index: usize| self.read_existing(Access::Index(of, index as u32));
        if container.is_instance_of::<PyList>() {
            let length = self.real_len(container)?;
            self.check(path, Check::Len(length as u32));
            return self.list(&(0..length).map(|index| item(path, index)).collect::<PyResult<Vec<_>>>()?);
        }
        let listing = self.path(Access::Items(path));
        let listed = self
            .found(listing)
            .ok_or_else(|| self.unsupported(breaks::OPAQUE_VALUE, "a container cannot be listed"))?;
        let listed = listed.cast_into::<PyTuple>()?;
        if container.is_instance_of::<PyDict>() {
            return self.copy_dict(container, path, listing, &listed);
        }
        self.check(listing, Check::Len(listed.len() as u32));
        let items = (0..listed.len()).map(|index| item(listing, index)).collect::<PyResult<Vec<_>>>()?;
        if is_kind(container, &self.known.deque) {
            let limit = self.pin(Access::Field(path, "maxlen".to_owned()));
            return self.known.deque.call1((self.list(&items)?, limit));
        }
        let keys = items.iter().map(|item| self.key(item)).collect::<PyResult<Vec<_>>>()?;
        // Copying the set itself keeps its order of iteration, which adding the items one by one may not.
        let same = listed.iter().zip(&keys).all(|(real, key)| real.is(key));
        let source = if same && self.native_name(&container.get_type()).is_some() {
            self.as_it_was(container)
        } else {
            self.list(&keys)?
        };
        if container.is_instance_of::<PySet>() {
            return self.py.get_type::<PySet>().call1((source,));
        }
        Ok(PyFrozenSet::new(self.py, source.try_iter()?.collect::<PyResult<Vec<_>>>()?)?.into_any())
    }

    fn copy_dict(
        &self,
        dict: &Obj<'py>,
        path: Path,
        listing: Path,
        listed: &Bound<'py, PyTuple>,
    ) -> PyResult<Obj<'py>> {
        let copy = if is_kind(dict, &self.known.ordered_dict) {
            self.known.ordered_dict.call0()?
        } else {
            PyDict::new(self.py).into_any()
        };
        let keys: Vec<_> = listed.iter().step_by(2).collect();
        if let Some(literals) = keys.iter().map(stoker_guards::literal_of).collect::<Option<Vec<_>>>() {
            self.check(path, Check::Keys(literals.clone()));
            for (key, literal) in keys.iter().zip(literals) {
                copy.set_item(key, self.read_existing(Access::Key(path, literal))?)?;
            }
            return Ok(copy);
        }
        self.check(listing, Check::Len(listed.len() as u32));
        for index in (0..listed.len() as u32).step_by(2) {
            let key = self.key(&self.read_existing(Access::Index(listing, index))?)?;
            copy.set_item(key, self.read_existing(Access::Index(listing, index + 1))?)?;
        }
        Ok(copy)
    }

    pub(super) fn real_len(&self, container: &Obj<'py>) -> PyResult<usize> {
        let container = &self.as_it_was(container);
        let base = self.native_base(&container.get_type()).unwrap_or_else(|| container.get_type().into_any());
        base.call_method1("__len__", (container,))?.extract()
    }

    /// The length of a builtin container, ignoring overrides.
    pub fn container_len(&self, container: &Obj<'py>) -> PyResult<usize> {
        if let Some(path) = self.unshadowed(container)
            && let Some(appended) = self.with_shadow(container, path, |shadow| {
                shadow.keys_used = None;
                (shadow.writes.is_empty() || container.is_instance_of::<PyList>()).then_some(shadow.appended.len())
            })
        {
            self.note_whole_read(container);
            let real = self.real_len(container)?;
            self.check(path, Check::Len(real as u32));
            let limit = (appended > 0 && is_kind(container, &self.known.deque))
                .then(|| self.pin(Access::Field(path, "maxlen".to_owned()))?.extract().ok());
            return Ok((real + appended).min(limit.flatten().unwrap_or(usize::MAX)));
        }
        self.real_len(&self.contents(container)?)
    }

    /// Appends to a list or deque, ignoring overrides.
    pub fn append(&self, sequence: &Obj<'py>, item: &Obj<'py>) -> PyResult<()> {
        if let Some(path) = self.unshadowed(sequence) {
            self.note_read(sequence, || Part::Items);
            self.change_shadow(sequence, path, |shadow| shadow.appended.push(item.clone()));
            return Ok(());
        }
        let contents = self.contents_to_change(sequence)?;
        match contents.cast::<PyList>() {
            Ok(list) => list.append(item),
            Err(_) => self.known.deque.call_method1("append", (contents, item)).map(drop),
        }
    }

    /// A key made ready for hashing, and the place that holds its value if the dict needs no shadow for it.
    fn dict_place(&self, dict: &Obj<'py>, key: &Obj<'py>) -> PyResult<(Obj<'py>, Option<(Path, Literal)>)> {
        let key = self.key(key)?;
        if self.outside(dict).is_some() {
            self.pin_if_id(&key)?;
        }
        let place = self.unshadowed(dict).and_then(|path| Some((path, stoker_guards::literal_of(&key)?)));
        let place = place.filter(|(path, literal)| {
            self.with_shadow(dict, *path, |shadow| {
                match &mut shadow.keys_used {
                    Some(keys) if is_exact_key(literal) => _ = keys.insert(literal.clone()),
                    keys => *keys = None,
                }
                shadow.writes.is_empty() || is_exact_key(literal)
            })
        });
        Ok((key, place))
    }

    /// A dict's entry, ignoring overrides.
    pub fn dict_get(&self, dict: &Obj<'py>, key: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let (key, place) = self.dict_place(dict, key)?;
        if let Some((path, literal)) = place {
            return match self.written_entry(dict, path, &literal) {
                Some(written) => Ok(written),
                None => self.read(Access::Key(path, literal)),
            };
        }
        // Registries are keyed by class, and are too large and too changeable to guard whole.
        if key.is_instance_of::<PyType>()
            && let Some(path) = self.unshadowed(dict)
            && let Some(key_path) = self.locate(&key)?
        {
            self.with_shadow(dict, path, |shadow| shadow.keys_used = None);
            return self.read(Access::KeyAt(path, key_path));
        }
        self.contents(dict)?.cast::<PyDict>()?.get_item(key)
    }

    pub fn dict_contains(&self, dict: &Obj<'py>, key: &Obj<'py>) -> PyResult<bool> {
        if let (_, Some((path, literal))) = self.dict_place(dict, key)? {
            let written = self.written_entry(dict, path, &literal).map(|written| written.is_some());
            return Ok(written.unwrap_or_else(|| self.exists(Access::Key(path, literal))));
        }
        Ok(self.dict_get(dict, key)?.is_some())
    }

    /// Sets a dict's entry, ignoring overrides. `None` deletes one that the caller knows to be there.
    pub fn dict_write(&self, dict: &Obj<'py>, key: &Obj<'py>, value: Option<&Obj<'py>>) -> PyResult<()> {
        let (key, place) = self.dict_place(dict, key)?;
        if let Some((path, literal)) = place.filter(|(_, literal)| is_exact_key(literal)) {
            self.write_entry(dict, path, key, literal, value);
            return Ok(());
        }
        let contents = self.contents_to_change(dict)?;
        let class = self.dict_class(&contents);
        match value {
            Some(value) => class.call_method1("__setitem__", (&contents, key, value)).map(drop),
            None => class.call_method1("__delitem__", (&contents, key)).map(drop),
        }
    }

    /// Writes one key or position of a container that has no whole shadow.
    pub(super) fn write_entry(
        &self,
        container: &Obj<'py>,
        path: Path,
        key: Obj<'py>,
        literal: Literal,
        value: Option<&Obj<'py>>,
    ) {
        let access = match (&literal, container.is_instance_of::<PyList>()) {
            (Literal::Int(position), true) => Access::Index(path, *position as u32),
            _ => Access::Key(path, literal.clone()),
        };
        self.note_overwrite(container, || Part::Entry(literal.clone()));
        self.note_rewrite(Kind::Entry, container, &key, &access, value);
        self.change_shadow(container, path, |shadow| {
            shadow.latest.insert(literal, value.cloned());
            shadow.writes.push((key, value.cloned()));
        });
    }

    /// `OrderedDict` or `dict`: the class whose methods keep this one's order right.
    pub fn dict_class(&self, dict: &Obj<'py>) -> Obj<'py> {
        let ordered = is_kind(dict, &self.known.ordered_dict);
        if ordered { self.known.ordered_dict.clone() } else { self.py.get_type::<PyDict>().into_any() }
    }

    /// Membership in an outside set, guarded without its order, which differs from process to process.
    pub fn set_contains(&self, set: &Obj<'py>, item: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let key = self.key(item)?;
        let Some(path) = self.unshadowed(set) else { return Ok(None) };
        self.pin_if_id(&key)?;
        self.with_shadow(set, path, |shadow| shadow.keys_used = None);
        Ok(stoker_guards::literal_of(&key)
            .and_then(|key| self.pin(self.reading_method(path, "__contains__", vec![key]))))
    }
}
