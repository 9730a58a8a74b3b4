//! Iteration, unpacking, and reading whole mappings.

use pyo3::exceptions::{PyStopIteration, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyIterator, PyList, PyTuple};
use stoker_ir::guard::{Access, Path};

use crate::frames::generator::Resumed;
use crate::outside::journal::{Callee, Effect};
use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    pub fn iter(&self, iterable: &Obj<'py>) -> PyResult<Obj<'py>> {
        if self.generator_index(iterable).is_some() {
            return Ok(iterable.clone());
        }
        if let Some(method) = self.special(iterable, "__iter__")? {
            let iterator = self.call(&method, Args::default())?;
            let is_native = self.is_fresh_native_iterator(&iterator) || self.generator_index(&iterator).is_some();
            if !is_native && self.special(&iterator, "__next__")?.is_none() {
                return Err(PyTypeError::new_err("iter() returned no iterator"));
            }
            return Ok(iterator);
        }
        if self.special(iterable, "__getitem__")?.is_some() {
            return self.call_model("iterate_by_index", &[iterable]);
        }
        Err(PyTypeError::new_err(format!("'{}' object is not iterable", self.class_name(iterable))))
    }

    /// An iterator of a C type that the traced code made. All that it draws on is safe to run for real.
    pub fn is_fresh_native_iterator(&self, iterator: &Obj<'py>) -> bool {
        iterator.is_instance_of::<PyIterator>()
            && self.origin(iterator).is_none()
            && self.native_name(&iterator.get_type()).is_some()
    }

    pub fn next(&self, iterator: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        if let Some(index) = self.generator_index(iterator) {
            return Ok(match self.resume_generator(index, Ok(self.none()))? {
                Resumed::Yielded(item) => Some(item),
                Resumed::Returned(_) => None,
            });
        }
        if self.is_fresh_native_iterator(iterator) {
            return iterator.cast::<PyIterator>()?.clone().next().transpose();
        }
        self.unless::<PyStopIteration, _>(self.call_special(iterator, "__next__", Args::default()))
    }

    /// The next item of a sequence's iterator that was passed in. Its pickled form tells where it stands.
    pub fn advance_outside_iterator(&self, iterator: &Obj<'py>, path: Path) -> PyResult<Obj<'py>> {
        if self.note(iterator).is_none() {
            let state = self.pickled(path);
            let contents = self.contents(&self.read_existing(Access::Index(self.path(Access::Index(state, 1)), 0))?)?;
            let follower = self.c_constructor_owner(&contents.get_type())?.call_method1("__iter__", (contents,))?;
            if let Some(position) = self.read(Access::Index(state, 2))?.filter(|position| !position.is_none()) {
                follower.call_method1("__setstate__", (self.concrete(&position)?,))?;
            }
            self.add_note(iterator, Note::Follower(follower));
        }
        let note = self.note(iterator);
        let Some(Note::Follower(follower)) = note.as_deref() else { return Err(self.opaque(iterator)) };
        let source = self.path(Access::Index(self.path(Access::Index(self.pickled(path), 1)), 0));
        if self.found(source).is_some_and(|source| self.was_changed(&source)) {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "an iterator that was passed in walks a changed list"));
        }
        let advance = Effect { callee: Callee::Global("builtins", "next"), args: Args::of(&[iterator, &self.none()]) };
        self.write_field(iterator, "__next__", None, advance);
        self.replay_latest_first();
        follower.call_method0("__next__")
    }

    fn pickled(&self, path: Path) -> Path {
        self.path(self.reading_method(path, "__reduce__", Vec::new()))
    }

    pub fn collect(&self, iterable: &Obj<'py>) -> PyResult<Vec<Obj<'py>>> {
        self.take(iterable, usize::MAX)
    }

    fn take(&self, iterable: &Obj<'py>, most: usize) -> PyResult<Vec<Obj<'py>>> {
        if iterable.is_exact_instance_of::<PyTuple>() || iterable.is_exact_instance_of::<PyList>() {
            return self.contents(iterable)?.try_iter()?.take(most).collect();
        }
        let (iterator, mut items) = (self.iter(iterable)?, Vec::new());
        while items.len() < most
            && let Some(item) = self.next(&iterator)?
        {
            self.tick()?;
            items.push(item);
        }
        Ok(items)
    }

    /// The targets of an assignment such as `a, *b, c = value`. `after` counts those behind the star, if any.
    pub fn unpack(&self, value: &Obj<'py>, before: usize, after: Option<usize>) -> PyResult<Vec<Obj<'py>>> {
        let mut items = self.take(value, if after.is_some() { usize::MAX } else { before + 1 })?;
        let (wanted, got) = (before + after.unwrap_or(0), items.len());
        if got < wanted {
            let at_least = if after.is_some() { "at least " } else { "" };
            return Err(PyValueError::new_err(format!(
                "not enough values to unpack (expected {at_least}{wanted}, got {got})"
            )));
        }
        match after {
            None if got > wanted => {
                let length = match stoker_cpython::behaviour::unpacking_tells_length(value) {
                    true => format!(", got {}", self.contents(value)?.len()?),
                    false => String::new(),
                };
                return Err(PyValueError::new_err(format!("too many values to unpack (expected {wanted}{length})")));
            }
            None => {}
            Some(after) => {
                let middle: Vec<_> = items.drain(before..got - after).collect();
                items.insert(before, self.list(&middle)?);
            }
        }
        Ok(items)
    }

    /// The pairs that `**mapping` yields.
    pub fn mapping_items(&self, mapping: &Obj<'py>) -> PyResult<Vec<(Obj<'py>, Obj<'py>)>> {
        if mapping.is_exact_instance_of::<PyDict>() {
            return Ok(self.contents(mapping)?.cast::<PyDict>()?.iter().collect());
        }
        self.call_model("mapping_items", &[mapping])?.extract()
    }

    pub fn merge_mapping(&self, dict: &Obj<'py>, mapping: &Obj<'py>, unique: bool) -> PyResult<()> {
        for (key, value) in self.mapping_items(mapping)? {
            if unique && self.dict_contains(dict, &key)? {
                return Err(self.raises("TypeError: a keyword argument is given twice"));
            }
            self.dict_write(dict, &key, Some(&value))?;
        }
        Ok(())
    }
}
