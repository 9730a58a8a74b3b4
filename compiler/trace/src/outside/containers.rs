//! Shadows of the program's lists, dicts, sets and deques.
//!
//! A shadow is a fresh container with the same contents, as interpreter values, on which CPython's own methods
//! then run. Making one guards every item, so the commonest operations avoid it: reading or writing a single
//! key of a dict, and appending to a list.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyList, PySet, PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::guard::{Access, Check, Literal, Path};

use crate::known::{address, is_kind};
use crate::tracer::{Note, Tracer};
use crate::{Obj, breaks};

pub struct Shadow<'py> {
    pub original: Obj<'py>,
    pub path: Path,
    /// The whole contents, once something has needed them.
    pub copy: Option<Obj<'py>>,
    pub changed: bool,
    /// Until then, a dict's writes in order. `None` deletes.
    pub writes: Vec<(Obj<'py>, Option<Obj<'py>>)>,
    pub latest: FxHashMap<Literal, Option<Obj<'py>>>,
    /// Until then, what was appended to a list.
    pub appended: Vec<Obj<'py>>,
    /// How many of the writes and appends are already among the journal's effects.
    pub replayed: usize,
    /// The keys that were read or written, unless the trace depends on more than those.
    pub keys_used: Option<FxHashSet<Literal>>,
}

impl<'py> Tracer<'_, 'py> {
    fn with_shadow<T>(&self, container: &Obj<'py>, path: Path, act: impl FnOnce(&mut Shadow<'py>) -> T) -> T {
        act(self.shadows.borrow_mut().entry(address(container)).or_insert_with(|| Shadow {
            original: container.clone(),
            path,
            copy: None,
            changed: false,
            writes: Vec::new(),
            latest: FxHashMap::default(),
            appended: Vec::new(),
            replayed: 0,
            keys_used: Some(FxHashSet::default()),
        }))
    }

    fn change_shadow(&self, container: &Obj<'py>, path: Path, change: impl FnOnce(&mut Shadow<'py>)) {
        self.journal.borrow_mut().writes += 1;
        self.with_shadow(container, path, |shadow| {
            shadow.changed = true;
            change(shadow);
        });
    }

    /// What the trace last wrote under a key of a dict that has no whole shadow, if it wrote there.
    fn written_entry(&self, dict: &Obj<'py>, path: Path, key: &Literal) -> Option<Option<Obj<'py>>> {
        let written = self.with_shadow(dict, path, |shadow| shadow.latest.get(key).cloned());
        self.journal.borrow_mut().reads_of_writes += u64::from(written.is_some());
        written
    }

    fn note_whole_read(&self, container: &Obj<'py>) {
        self.journal.borrow_mut().reads_of_writes += u64::from(self.was_changed(container));
    }

    /// The path of an outside container that has no whole shadow yet.
    fn unshadowed(&self, container: &Obj<'py>) -> Option<Path> {
        self.outside(container).filter(|&path| self.with_shadow(container, path, |shadow| shadow.copy.is_none()))
    }

    /// Whether the trace has written to this container of the program's.
    pub fn was_changed(&self, container: &Obj<'py>) -> bool {
        self.shadows.borrow().get(&address(container)).is_some_and(|shadow| shadow.changed)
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
        if self.in_joined_backward.get() == Some(true) {
            self.refuse_state(&Access::Items(path), container)?;
        }
        self.note_whole_read(container);
        if let Some(copy) = self.with_shadow(container, path, |shadow| shadow.copy.clone()) {
            return Ok(copy);
        }
        let copy = self.copy_contents(container, path)?;
        let (writes, appended) = self.with_shadow(container, path, |shadow| {
            shadow.copy = Some(copy.clone());
            shadow.keys_used = None;
            shadow.replayed = 0;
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
        if let Ok(list) = container.cast::<PyList>() {
            let length = list.len();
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
            container.clone()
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

    /// The length of a builtin container, ignoring overrides.
    pub fn container_len(&self, container: &Obj<'py>) -> PyResult<usize> {
        let length = |container: &Obj<'py>| {
            let base = self.native_base(&container.get_type()).unwrap_or_else(|| container.get_type().into_any());
            base.call_method1("__len__", (container,))?.extract::<usize>()
        };
        if let Some(path) = self.unshadowed(container)
            && let Some(appended) = self.with_shadow(container, path, |shadow| {
                shadow.keys_used = None;
                shadow.writes.is_empty().then_some(shadow.appended.len())
            })
        {
            self.note_whole_read(container);
            let real = length(container)?;
            self.check(path, Check::Len(real as u32));
            return Ok(real + appended);
        }
        length(&self.contents(container)?)
    }

    pub fn list_append(&self, list: &Obj<'py>, item: &Obj<'py>) -> PyResult<()> {
        let Some(path) = self.unshadowed(list) else {
            return self.contents_to_change(list)?.cast::<PyList>()?.append(item);
        };
        self.change_shadow(list, path, |shadow| shadow.appended.push(item.clone()));
        Ok(())
    }

    /// A key made ready for hashing, and the place that holds its value if the dict needs no shadow for it.
    fn dict_place(&self, dict: &Obj<'py>, key: &Obj<'py>) -> PyResult<(Obj<'py>, Option<(Path, Literal)>)> {
        let key = self.key(key)?;
        if self.outside(dict).is_some() {
            self.pin_if_id(&key)?;
        }
        let place = self.unshadowed(dict).and_then(|path| Some((path, stoker_guards::literal_of(&key)?)));
        // Only strings are equal exactly when their literals are, which the record of writes relies on.
        let place = place.filter(|(path, literal)| {
            self.with_shadow(dict, *path, |shadow| {
                shadow.keys_used.as_mut().map(|keys| keys.insert(literal.clone()));
                shadow.writes.is_empty() || matches!(literal, Literal::Str(_))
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
        if let Some((path, literal @ Literal::Str(_))) = place {
            let is_plain_store = !self.was_seen_filled(&Access::Key(path, literal.clone()));
            self.journal.borrow_mut().plain_stores += u64::from(is_plain_store);
            self.change_shadow(dict, path, |shadow| {
                shadow.latest.insert(literal, value.cloned());
                shadow.writes.push((key, value.cloned()));
            });
            return Ok(());
        }
        let contents = self.contents_to_change(dict)?;
        let class = self.dict_class(&contents);
        match value {
            Some(value) => class.call_method1("__setitem__", (&contents, key, value)).map(drop),
            None => class.call_method1("__delitem__", (&contents, key)).map(drop),
        }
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
