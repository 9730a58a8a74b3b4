//! Descriptors: the user's, and those that CPython provides.

use pyo3::exceptions::{PyAttributeError, PyBaseException};
use pyo3::prelude::*;
use pyo3::types::PyType;
use stoker_ir::guard::Access;

use crate::known::has_type;
use crate::natives::numpy::NumpyValue;
use crate::outside::journal::{Callee, Effect};
use crate::tensors::is_view;
use crate::tracer::{Args, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    pub fn is_data_descriptor(&self, attribute: &Obj<'py>) -> PyResult<bool> {
        if has_type(attribute, &self.known.function) {
            return Ok(false);
        }
        let class = self.type_of(attribute)?;
        Ok(self.class_attr(&class, "__set__")?.is_some() || self.class_attr(&class, "__delete__")?.is_some())
    }

    pub fn method(&self, function: &Obj<'py>, receiver: &Obj<'py>) -> PyResult<Obj<'py>> {
        if receiver.is_none() {
            // `MethodType` refuses `None`.
            return self.known.partial.call1((function, receiver));
        }
        self.known.method.call1((function, receiver))
    }

    /// A class attribute as it is seen from an instance, or from the class itself.
    pub fn bind_descriptor(
        &self,
        attribute: &Obj<'py>,
        instance: Option<&Obj<'py>>,
        class: &Obj<'py>,
    ) -> PyResult<Obj<'py>> {
        if has_type(attribute, &self.known.function) {
            return instance.map_or_else(|| Ok(attribute.clone()), |instance| self.method(attribute, instance));
        }
        let Some(getter) = self.class_attr(&self.type_of(attribute)?, "__get__")? else { return Ok(attribute.clone()) };
        match self.native_name(&getter) {
            Some(native) => self.native_get(native.trim_end_matches(".__get__"), attribute, instance, class),
            None => self.call(&getter, Args::of(&[attribute, instance.unwrap_or(&self.none()), class])),
        }
    }

    /// The `__get__` of the C type with this name.
    pub fn native_get(
        &self,
        kind: &str,
        descriptor: &Obj<'py>,
        instance: Option<&Obj<'py>>,
        class: &Obj<'py>,
    ) -> PyResult<Obj<'py>> {
        match (kind, instance) {
            ("builtins.staticmethod", _) | ("builtins.instancemethod", None) => self.field(descriptor, "__func__"),
            ("builtins.classmethod", _) => self.method(&self.field(descriptor, "__func__")?, class),
            ("builtins.classmethod_descriptor", _) => self.method(descriptor, class),
            ("builtins.instancemethod", Some(instance)) => self.method(&self.field(descriptor, "__func__")?, instance),
            ("stoker._native.Compiled", Some(instance)) => {
                self.bind_descriptor(&self.field(descriptor, "__wrapped__")?, Some(instance), class)
            }
            (
                "builtins.function"
                | "builtins.method_descriptor"
                | "builtins.wrapper_descriptor"
                | "functools._lru_cache_wrapper",
                Some(instance),
            ) => self.method(descriptor, instance),
            ("builtins.member_descriptor" | "builtins.getset_descriptor", Some(instance)) => {
                self.get_field(descriptor, instance)
            }
            ("builtins.property", Some(instance)) => self.get_property(descriptor, instance),
            ("_collections._tuplegetter" | "collections._tuplegetter", Some(instance)) => {
                if let Some(path) = self.origin(descriptor) {
                    let arguments =
                        self.path(Access::Index(self.path(self.reading_method(path, "__reduce__", Vec::new())), 1));
                    self.pin(Access::Index(arguments, 0));
                }
                descriptor.call_method1("__get__", (instance,))
            }
            ("functools.partial", Some(instance)) if stoker_cpython::behaviour::partials_bind() => {
                self.method(descriptor, instance)
            }
            ("builtins.method", _) => Ok(descriptor.clone()),
            (_, None) if !kind.starts_with("pybind11") => Ok(descriptor.clone()),
            _ => Err(self.unsupported(breaks::OPAQUE_VALUE, format!("a descriptor of type {kind}"))),
        }
    }

    fn get_property(&self, property: &Obj<'py>, instance: &Obj<'py>) -> PyResult<Obj<'py>> {
        let getter = self.field(property, "fget")?;
        if getter.is_none() {
            return Err(PyAttributeError::new_err("property has no getter"));
        }
        // pybind11 makes properties of nameless C functions.
        let function =
            if getter.get_type().name()? == "instancemethod" { getter.getattr("__func__")? } else { getter.clone() };
        if has_type(&function, &self.known.builtin_function)
            && function.getattr("__name__")?.is_empty()?
            && let Some((path, name)) = self.outside(instance).zip(name_in_class(property, &instance.get_type()))
        {
            return self.read_existing(Access::Field(path, name));
        }
        self.call(&getter, Args::of(&[instance]))
    }

    /// What a member or getset descriptor yields.
    fn get_field(&self, descriptor: &Obj<'py>, instance: &Obj<'py>) -> PyResult<Obj<'py>> {
        let name: String = descriptor.getattr("__name__")?.extract()?;
        let found = if name == "__class__" {
            Some(self.type_of(instance)?)
        } else if name == "__dict__" && !instance.is_instance_of::<PyType>() {
            self.instance_dict(instance)?
        } else if name == "__dict__" && self.effects.journal.borrow().has_written_field(instance) {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "the namespace of a class is read after a write to it"));
        } else if name == "__traceback__" && instance.is_instance_of::<PyBaseException>() {
            Some(self.traceback_of(instance)?)
        } else if self.is_tensor(instance) {
            let overridden = self.call_overrides(|| self.get_attr(descriptor, "__get__"), &Args::of(&[instance]))?;
            Some(overridden.map_or_else(|| self.tensor_field(instance, &name), Ok)?)
        } else if let Some(found) = self.wrapper_field(instance, &name)? {
            Some(found)
        } else if let Some(resolved) = is_view(&name).then(|| self.resolved(instance)).transpose()?.flatten() {
            Some(self.tensor_field(&resolved, &name)?)
        } else if let Ok(array) = instance.cast_exact::<NumpyValue>() {
            Some(self.numpy_field(array, &name)?)
        } else if let Some(path) = self.outside(instance) {
            match (self.written_field(instance, &name), self.origin(descriptor)) {
                (Some(written), _) => written,
                (None, Some(descriptor)) => self.read(Access::Described(path, descriptor))?,
                (None, None) => self.read(Access::Field(path, name.clone()))?,
            }
        } else if self.generator_index(instance).is_some() {
            return Err(self.opaque(instance));
        } else {
            self.refuse_unknown_part(instance, Some(&name))?;
            return descriptor.call_method1("__get__", (instance, instance.get_type()));
        };
        found.ok_or_else(|| self.missing_attribute(instance, &name))
    }

    /// The `__set__` or `__delete__` of the C type with this name.
    pub fn native_set(
        &self,
        kind: &str,
        descriptor: &Obj<'py>,
        instance: &Obj<'py>,
        value: Option<&Obj<'py>>,
    ) -> PyResult<()> {
        let mut args = Args::of(&[instance]);
        args.positional.extend(value.cloned());
        if kind == "builtins.property" {
            let accessor = self.field(descriptor, if value.is_some() { "fset" } else { "fdel" })?;
            if accessor.is_none() {
                return Err(PyAttributeError::new_err(format!(
                    "property of '{}' object has no setter",
                    self.class_name(instance)
                )));
            }
            return self.call(&accessor, args).map(drop);
        }
        if !matches!(kind, "builtins.member_descriptor" | "builtins.getset_descriptor") {
            return Err(self.unsupported(breaks::SIDE_EFFECT, format!("a write through a {kind}")));
        }
        let name: String = descriptor.getattr("__name__")?.extract()?;
        if self.is_tensor(instance) {
            return self.set_tensor_field(instance, &name, value);
        }
        if let ("__traceback__", Some(value)) = (name.as_str(), value)
            && self.restores_traceback(instance, value)?
        {
            return Ok(());
        }
        let changes_kind = matches!(name.as_str(), "__class__" | "__dict__" | "__code__");
        if self.origin(instance).is_none() && !changes_kind && !instance.is_exact_instance_of::<NumpyValue>() {
            return args.apply(&descriptor.getattr(if value.is_some() { "__set__" } else { "__delete__" })?).map(drop);
        }
        let is_slot =
            kind == "builtins.member_descriptor" && self.native_name(&descriptor.getattr("__objclass__")?).is_none();
        let stores_as_given =
            is_slot || instance.is_instance_of::<PyBaseException>() || has_type(instance, &self.known.cell);
        if changes_kind || !stores_as_given {
            return Err(
                self.unsupported(breaks::SIDE_EFFECT, format!("a write to {name} of a {}", self.class_name(instance)))
            );
        }
        if value.is_none() {
            self.get_field(descriptor, instance)?;
        }
        args.positional.insert(1, self.text(&name));
        let callee =
            Callee::Global("builtins", if value.is_some() { "object.__setattr__" } else { "object.__delattr__" });
        match self.origin(instance).zip(self.origin(descriptor)).filter(|_| is_slot) {
            Some((path, slot)) => self.write_shared_field(
                instance,
                &name,
                &Access::Described(path, slot),
                value,
                Effect { callee, args },
            )?,
            None => self.write_field(instance, &name, value, Effect { callee, args }),
        }
        Ok(())
    }
}

fn name_in_class<'py>(member: &Obj<'py>, class: &Bound<'py, PyType>) -> Option<String> {
    let namespaces =
        class.mro().into_iter().filter_map(|base| base.getattr("__dict__").ok()?.call_method0("items").ok());
    let mut members = namespaces.flat_map(|items| items.try_iter().into_iter().flatten().flatten());
    members
        .find_map(|pair| pair.extract::<(String, Obj<'py>)>().ok().filter(|(_, found)| found.is(member)))
        .map(|(name, _)| name)
}
