//! Getting, setting and deleting attributes.

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use stoker_ir::guard::{Access, Literal, Path};

use crate::known::{has_type, is_kind};
use crate::natives::callbacks::Super;
use crate::outside::journal::{Callee, Effect};
use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

/// C types that forward attribute lookups to another object, in a way that is not modelled.
const FORWARDERS: [&str; 5] = [
    "builtins.super",
    "builtins.instancemethod",
    "weakref.ProxyType",
    "weakref.CallableProxyType",
    "types.GenericAlias",
];

/// An object's own dict with no guard, if it has one.
pub fn raw_instance_dict<'py>(object: &Obj<'py>) -> Option<Obj<'py>> {
    stoker_guards::read(object.py(), &Access::InstanceDict(Path(0)), &[], &|_| Some(object.clone()))
}

impl<'py> Tracer<'_, 'py> {
    pub fn get_attr(&self, object: &Obj<'py>, name: &str) -> PyResult<Obj<'py>> {
        self.lookup(object, name)?.ok_or_else(|| self.missing_attribute(object, name))
    }

    /// An attribute, or `None` where getting it raises `AttributeError`.
    pub fn find_attr(&self, object: &Obj<'py>, name: &str) -> PyResult<Option<Obj<'py>>> {
        Ok(self.unless::<PyAttributeError, _>(self.lookup(object, name))?.flatten())
    }

    pub fn missing_attribute(&self, object: &Obj<'py>, name: &str) -> PyErr {
        let own_name = || object.getattr("__name__").map(|name| name.to_string()).unwrap_or_default();
        PyAttributeError::new_err(if object.is_instance_of::<PyType>() {
            format!("type object '{}' has no attribute '{name}'", own_name())
        } else if has_type(object, &self.known.module) {
            format!("module '{}' has no attribute '{name}'", own_name())
        } else {
            format!("'{}' object has no attribute '{name}'", self.class_name(object))
        })
    }

    /// `Ok(None)` spares making the exception for an attribute that is plainly absent.
    fn lookup(&self, object: &Obj<'py>, name: &str) -> PyResult<Option<Obj<'py>>> {
        if let Ok(proxy) = object.cast_exact::<Super>() {
            return self.lookup_in_super(proxy.get(), name);
        }
        let object = &self.concrete(object)?;
        if let Some(entry) = self.filled_entry(object, name)? {
            return Ok(Some(entry));
        }
        let class = self.type_of(object)?;
        let getter = self.class_attr(&class, "__getattribute__")?.unwrap_or_else(|| self.none());
        let found = match self.native_name(&getter) {
            Some(native) => self.native_lookup(native.trim_end_matches(".__getattribute__"), object, name),
            None => self
                .call(&self.bind_descriptor(&getter, Some(object), &class)?, Args::of(&[&self.text(name)]))
                .map(Some),
        };
        if matches!(found, Ok(Some(_))) || self.halted() {
            return found;
        }
        let Some(fallback) = self.special(object, "__getattr__")? else { return found };
        self.unless::<PyAttributeError, _>(found)?;
        self.call(&fallback, Args::of(&[&self.text(name)])).map(Some)
    }

    /// The `__getattribute__` of the C type with this name.
    pub fn native_lookup(&self, owner: &str, object: &Obj<'py>, name: &str) -> PyResult<Option<Obj<'py>>> {
        if FORWARDERS.contains(&owner) {
            return Err(self.unsupported(breaks::OPAQUE_VALUE, format!("attribute {name} of a {owner}")));
        }
        if object.is_instance_of::<PyType>() && owner != "builtins.object" {
            return self.lookup_in_class(object, name);
        }
        let found = self.generic_lookup(object, name)?;
        match owner {
            "builtins.method" if found.is_none() => self.lookup(&self.field(object, "__func__")?, name),
            "builtins.module" if found.is_none() => {
                let globals = self.instance_dict(object)?;
                let fallback =
                    globals.map(|globals| self.dict_get(&globals, &self.text("__getattr__"))).transpose()?.flatten();
                fallback.map(|fallback| self.call(&fallback, Args::of(&[&self.text(name)]))).transpose()
            }
            _ => Ok(found),
        }
    }

    fn generic_lookup(&self, object: &Obj<'py>, name: &str) -> PyResult<Option<Obj<'py>>> {
        let class = self.type_of(object)?;
        let inherited = self.class_attr(&class, name)?;
        if !inherited.as_ref().map_or(Ok(false), |inherited| self.is_data_descriptor(inherited))?
            && let Some(dict) = self.instance_dict(object)?
            && let Some(own) = self.dict_get(&dict, &self.text(name))?
        {
            return Ok(Some(own));
        }
        inherited.map(|inherited| self.bind_descriptor(&inherited, Some(object), &class)).transpose()
    }

    fn lookup_in_class(&self, class: &Obj<'py>, name: &str) -> PyResult<Option<Obj<'py>>> {
        let metaclass = self.type_of(class)?;
        let from_metaclass = self.class_attr(&metaclass, name)?;
        if !from_metaclass.as_ref().map_or(Ok(false), |found| self.is_data_descriptor(found))?
            && let Some(own) = self.class_attr(class, name)?
        {
            return self.bind_descriptor(&own, None, class).map(Some);
        }
        from_metaclass.map(|found| self.bind_descriptor(&found, Some(class), &metaclass)).transpose()
    }

    fn lookup_in_super(&self, proxy: &Super, name: &str) -> PyResult<Option<Obj<'py>>> {
        let (start, object) = (proxy.start.bind(self.py), proxy.object.bind(self.py));
        let on_class = object.is_instance_of::<PyType>() && self.is_subclass(object, start)?;
        let class = if on_class { object.clone() } else { self.type_of(object)? };
        if !self.is_subclass(&class, start)? {
            return Err(self.unsupported(breaks::OPAQUE_VALUE, "super() of an object that is not of its class"));
        }
        let found = self.super_attr(&class, start, name)?;
        found.map(|found| self.bind_descriptor(&found, (!on_class).then_some(object), &class)).transpose()
    }

    /// The dict that holds an object's own attributes, if its class gives it one.
    pub fn instance_dict(&self, object: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        // A symbol has attributes of its own, and the number that it stands for has none.
        if self.is_symbolic_number(object) {
            return Ok(None);
        }
        if let Some(path) = self.origin(object).filter(|_| self.native_name(object).is_none()) {
            if is_kind(object, &self.known.thread_local) {
                return self.read(self.reading_method(
                    path,
                    "__getattribute__",
                    vec![Literal::Str("__dict__".to_owned())],
                ));
            }
            // The guard on a C class already says that its instances have none.
            if self.native_name(&object.get_type()).is_some() && raw_instance_dict(object).is_none() {
                return Ok(None);
            }
            return self.read(Access::InstanceDict(path));
        }
        if !self.is_tensor(object) {
            return Ok(raw_instance_dict(object));
        }
        self.add_note(
            object,
            Note::Tensor { class: self.known.tensor.clone(), attributes: PyDict::new(self.py).into_any() },
        );
        Ok(self.note(object).and_then(|note| match &*note {
            Note::Tensor { attributes, .. } => Some(attributes.clone()),
            _ => None,
        }))
    }

    /// Sets an attribute, or deletes it if `value` is `None`.
    pub fn set_attr(&self, object: &Obj<'py>, name: &str, value: Option<&Obj<'py>>) -> PyResult<()> {
        let mut args = Args::of(&[&self.text(name)]);
        args.positional.extend(value.cloned());
        self.call_special(object, if value.is_some() { "__setattr__" } else { "__delattr__" }, args).map(drop)
    }

    /// The `__setattr__` or `__delattr__` of the C type with this name.
    pub fn native_set_attr(
        &self,
        owner: &str,
        object: &Obj<'py>,
        name: &str,
        value: Option<&Obj<'py>>,
    ) -> PyResult<()> {
        if FORWARDERS.contains(&owner) || self.native_name(object).is_some() {
            return Err(self.unsupported(breaks::SIDE_EFFECT, format!("a write to {name} of a {owner}")));
        }
        if !object.is_instance_of::<PyType>() {
            return self.generic_set_attr(object, name, value);
        }
        let described = self.class_attr(&self.type_of(object)?, name)?.is_some();
        let Some((value, path)) = value.filter(|_| !described).zip(self.origin(object)) else {
            return Err(self.unsupported(breaks::SIDE_EFFECT, format!("a change to {name} of a class")));
        };
        let args = Args::of(&[object, &self.text(name), value]);
        let replay = Effect { callee: Callee::Global("builtins", "type.__setattr__"), args };
        self.write_shared_field(object, name, &Access::ClassAttr(path, name.to_owned()), Some(value), replay)
    }

    pub fn generic_set_attr(&self, object: &Obj<'py>, name: &str, value: Option<&Obj<'py>>) -> PyResult<()> {
        if let Some(descriptor) = self.class_attr(&self.type_of(object)?, name)?
            && self.is_data_descriptor(&descriptor)?
        {
            let mut args = Args::of(&[object]);
            args.positional.extend(value.cloned());
            let method = self.special(&descriptor, if value.is_some() { "__set__" } else { "__delete__" })?;
            return self.call(&method.ok_or_else(|| self.missing_attribute(object, name))?, args).map(drop);
        }
        let key = self.text(name);
        match self.instance_dict(object)? {
            Some(dict) if value.is_some() || self.dict_contains(&dict, &key)? => self.dict_write(&dict, &key, value),
            _ => Err(self.missing_attribute(object, name)),
        }
    }
}
