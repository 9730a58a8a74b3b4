//! Single items of the program's lists, tuples and deques, at a cost that does not grow with their length.

use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PySlice, PyTuple};
use stoker_guards::MOST_ITEMS;
use stoker_ir::guard::{Access, Check, Literal, Path};

use crate::known::is_kind;
use crate::natives::NativeCall;
use crate::tracer::Tracer;
use crate::{Obj, breaks};

/// A shorter list is copied whole, which serves every later use of it.
const SHORT: usize = 64;

/// Stands for a tuple that is too long to import. Only its length and single items can be read.
#[pyclass(frozen, immutable_type, module = "stoker._native")]
pub struct LongTuple;

impl<'py> Tracer<'_, 'py> {
    pub(super) fn import_long_tuple(&self, object: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        let is_long = object.cast::<PyTuple>().is_ok_and(|tuple| tuple.len() > MOST_ITEMS);
        is_long.then(|| Ok(Bound::new(self.py, LongTuple)?.into_any())).transpose()
    }

    pub fn refuse_long_tuple(&self, value: &Obj<'py>) -> PyResult<()> {
        if value.is_exact_instance_of::<LongTuple>() { Err(self.too_long(value)) } else { Ok(()) }
    }

    pub(super) fn too_long(&self, container: &Obj<'py>) -> PyErr {
        let detail = format!("all of a {} of more than {MOST_ITEMS} items is used", self.class_name(container));
        self.unsupported(breaks::LIMIT, detail)
    }

    pub fn sequence_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let Some([receiver, rest @ ..]) = call.positional() else { return Ok(None) };
        if let ("builtins.tuple", Some(path)) = (call.owner, self.long_tuple(receiver)) {
            let length = self.found(path).map_or(Ok(0), |tuple| PyResult::Ok(tuple.cast::<PyTuple>()?.len()))?;
            self.check(path, Check::Len(length as u32));
            return match (call.method, rest) {
                ("__len__", []) => Ok(Some(self.int(length))),
                ("__getitem__", [index]) => match self.position(index, length, || Ok(length))? {
                    Some(position) => self.read_existing(Access::Index(path, position)).map(Some),
                    None => Err(self.too_long(receiver)),
                },
                _ => Err(self.too_long(receiver)),
            };
        }
        if let ("collections.deque", "append", [item]) = (call.owner, call.method, rest)
            && is_kind(receiver, &self.known.deque)
        {
            return self.append(receiver, item).map(|()| Some(self.none()));
        }
        let is_list = call.owner == "builtins.list" && receiver.is_instance_of::<PyList>();
        let Some(path) = is_list.then(|| self.unshadowed(receiver)).flatten() else { return Ok(None) };
        let (list, length) = (receiver, self.real_len(receiver)?);
        let place = |index| self.position(index, length, || self.container_len(list));
        match (call.method, rest) {
            _ if length <= SHORT => Ok(None),
            ("__getitem__", [slice]) if slice.is_instance_of::<PySlice>() => self.list_slice(list, path, slice),
            ("__getitem__", [index]) => place(index)?.map(|position| self.list_item(list, path, position)).transpose(),
            ("__setitem__", [index, item]) if !self.has_appended(list) => Ok(place(index)?.map(|position| {
                self.exists(Access::Index(path, position));
                self.write_entry(list, path, self.int(position as usize), Literal::Int(position.into()), Some(item));
                self.none()
            })),
            _ => Ok(None),
        }
    }

    /// The path of the tuple that this stands for.
    pub fn long_tuple(&self, value: &Obj<'py>) -> Option<Path> {
        value.is_exact_instance_of::<LongTuple>().then(|| self.origin(value))?
    }

    /// Where an index lies among the `real` items that the program's sequence has, if it does.
    fn position(
        &self,
        index: &Obj<'py>,
        real: usize,
        length: impl FnOnce() -> PyResult<usize>,
    ) -> PyResult<Option<u32>> {
        let index = self.concrete(index)?;
        let Some(index) = index.cast_exact::<PyInt>().ok().and_then(|index| index.extract::<i64>().ok()) else {
            return Ok(None);
        };
        let position = if index < 0 { index + length()? as i64 } else { index };
        Ok(u32::try_from(position).ok().filter(|position| (*position as usize) < real))
    }

    fn list_item(&self, list: &Obj<'py>, path: Path, position: u32) -> PyResult<Obj<'py>> {
        match self.written_entry(list, path, &Literal::Int(position.into())).flatten() {
            Some(written) => Ok(written),
            None => self.read_existing(Access::Index(path, position)),
        }
    }

    fn list_slice(&self, list: &Obj<'py>, path: Path, slice: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        if self.has_appended(list) {
            return Ok(None);
        }
        let bounds = self.index(slice)?.cast_into::<PySlice>()?.indices(self.container_len(list)? as isize)?;
        if bounds.slicelength > MOST_ITEMS {
            return Err(self.too_long(list));
        }
        let item = |turn: usize| self.list_item(list, path, (bounds.start + turn as isize * bounds.step) as u32);
        self.list(&(0..bounds.slicelength).map(item).collect::<PyResult<Vec<_>>>()?).map(Some)
    }
}
