//! The container methods that need no shadow of the whole container.

use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet, PySlice};

use super::NativeCall;
use crate::Obj;
use crate::tracer::{Args, Note, Tracer};

impl<'py> Tracer<'_, 'py> {
    pub(super) fn dict_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let Some([receiver, rest @ ..]) = call.positional() else { return Ok(None) };
        if call.owner == "builtins.mappingproxy" {
            return self.through_proxy(call.method, receiver, rest);
        }
        if !(call.owner.starts_with("builtins.") || call.owner.starts_with("collections."))
            || !self.is_container(receiver)
        {
            return Ok(None);
        }
        let key_error = |key: &Obj<'py>| {
            self.py.get_type::<PyKeyError>().call1((key,)).map_or_else(|error| error, PyErr::from_value)
        };
        let (is_dict, is_list) = (receiver.is_instance_of::<PyDict>(), receiver.is_instance_of::<PyList>());
        Ok(Some(match (call.method, rest) {
            ("__len__", []) => self.int(self.container_len(receiver)?),
            ("append", [item]) if is_list => self.append(receiver, item).map(|()| self.none())?,
            ("__setitem__", [slice, items]) if is_list && slice.is_instance_of::<PySlice>() => {
                let slice = self.index(slice)?;
                // Bad bounds raise before any item is taken.
                slice.cast::<PySlice>()?.indices(0)?;
                let items = self.list(&self.collect(items)?)?;
                call.callee.call1((self.contents_to_change(receiver)?, slice, items))?
            }
            ("__contains__", [key]) if is_dict => self.boolean(self.dict_contains(receiver, key)?),
            ("__contains__", [item]) if call.owner.ends_with("set") && !item.is_instance_of::<PySet>() => {
                return self.set_contains(receiver, item);
            }
            _ if !is_dict => return Ok(None),
            ("get", [key]) => self.dict_get(receiver, key)?.unwrap_or_else(|| self.none()),
            ("get", [key, default]) => self.dict_get(receiver, key)?.unwrap_or_else(|| default.clone()),
            ("__getitem__", [key]) => match self.dict_get(receiver, key)? {
                Some(value) => value,
                None => {
                    self.call(&self.special(receiver, "__missing__")?.ok_or_else(|| key_error(key))?, Args::of(&[key]))?
                }
            },
            ("__setitem__", [key, value]) => self.dict_write(receiver, key, Some(value)).map(|()| self.none())?,
            ("__delitem__", [key]) if !self.dict_contains(receiver, key)? => return Err(key_error(key)),
            ("__delitem__", [key]) => self.dict_write(receiver, key, None).map(|()| self.none())?,
            _ => return Ok(None),
        }))
    }

    fn through_proxy(&self, method: &str, receiver: &Obj<'py>, rest: &[Obj<'py>]) -> PyResult<Option<Obj<'py>>> {
        if let ("__new__", [mapping]) = (method, rest) {
            let proxy = self.known.mapping_proxy.call1((mapping,))?;
            self.add_note(&proxy, Note::ProxyOf(mapping.clone()));
            return Ok(Some(proxy));
        }
        let mapping = match self.note(receiver).as_deref() {
            Some(Note::ProxyOf(mapping)) => mapping.clone(),
            // Any other is the namespace of an immutable class.
            _ => receiver.call_method0("copy")?,
        };
        self.call(&self.get_attr(&mapping, method)?, Args { positional: rest.to_vec(), keywords: Vec::new() }).map(Some)
    }
}
