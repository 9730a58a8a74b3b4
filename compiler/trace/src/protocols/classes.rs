//! Classes: an object's own, their attributes, and `isinstance`.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyTraceback, PyTuple, PyType};
use stoker_ir::guard::{Access, Check, Path};
use stoker_record::Symbolic;

use super::caught::Traceback;
use crate::known::{has_type, inherits};
use crate::natives::callbacks::Super;
use crate::natives::numpy::NumpyValue;
use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

/// The bits of `__flags__` that `match` looks at.
const SEQUENCE_FLAG: u64 = 1 << 5;
const MAPPING_FLAG: u64 = 1 << 6;

/// A name looked up along an MRO with no guard.
pub fn raw_class_attr<'py>(class: &Obj<'py>, name: &str) -> Option<Obj<'py>> {
    stoker_guards::read(class.py(), &Access::ClassAttr(Path(0), name.to_owned()), &[], &|_| Some(class.clone()))
}

pub fn class_title(class: &Obj<'_>) -> String {
    class.cast::<PyType>().map_or_else(|_| "a class".to_owned(), stoker_cpython::type_name)
}

impl<'py> Tracer<'_, 'py> {
    /// The class that the traced code sees, which for a stand-in is that of the value it stands for.
    pub fn type_of(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        if let Some(path) = self.long_tuple(value) {
            return self.read_existing(Access::TypeOf(path));
        }
        Ok(match self.recorder.symbolic(value) {
            Some(Symbolic::Tensor(_)) => match self.origin(value) {
                Some(path) => self.read_existing(Access::TypeOf(path))?,
                None => match self.note(value).as_deref() {
                    Some(Note::Tensor { class, .. }) => class.clone(),
                    _ => self.known.tensor.clone(),
                },
            },
            Some(Symbolic::Int(_)) => self.py.get_type::<PyInt>().into_any(),
            Some(Symbolic::Real(_)) => self.py.get_type::<PyFloat>().into_any(),
            Some(Symbolic::Bool(_)) => self.py.get_type::<PyBool>().into_any(),
            None if self.generator_index(value).is_some() => self.known.generator.clone(),
            None if value.is_exact_instance_of::<Traceback>() => self.py.get_type::<PyTraceback>().into_any(),
            None if value.is_exact_instance_of::<Super>() => self.known.builtin("super")?,
            None => value
                .cast_exact::<NumpyValue>()
                .map_or(value, |array| array.get().example.bind(self.py))
                .get_type()
                .into_any(),
        })
    }

    fn class_path(&self, class: &Obj<'py>) -> PyResult<Path> {
        let lost =
            || self.unsupported(breaks::OPAQUE_VALUE, format!("{} cannot be found by its name", class_title(class)));
        self.locate(class)?.ok_or_else(lost)
    }

    /// A name looked up along a class's MRO, with no descriptor applied.
    pub fn class_attr(&self, class: &Obj<'py>, name: &str) -> PyResult<Option<Obj<'py>>> {
        if self.native_name(class).is_some() {
            return Ok(raw_class_attr(class, name));
        }
        let path = self.class_path(class)?;
        if let Some(Some(written)) = self.written_field(class, name) {
            return Ok(Some(written));
        }
        self.refuse_written_base(class, name)?;
        self.read(Access::ClassAttr(path, name.to_owned()))
    }

    /// The same, among the classes that come after `start`.
    pub fn super_attr(&self, class: &Obj<'py>, start: &Obj<'py>, name: &str) -> PyResult<Option<Obj<'py>>> {
        self.refuse_written_base(class, name)?;
        self.read(Access::SuperAttr(self.class_path(class)?, self.class_path(start)?, name.to_owned()))
    }

    fn refuse_written_base(&self, class: &Obj<'py>, name: &str) -> PyResult<()> {
        let written = self.effects.journal.borrow().written_classes(name);
        for base in &written {
            if self.is_subclass(class, base)? {
                return Err(self.unsupported(breaks::SIDE_EFFECT, format!("{name} is inherited after it was written")));
            }
        }
        Ok(())
    }

    /// Whether `base` is in the MRO of `class`.
    pub fn is_subclass(&self, class: &Obj<'py>, base: &Obj<'py>) -> PyResult<bool> {
        let answer = inherits(class, base);
        if !class.is(base)
            && self.native_name(class).is_none()
            && let Some(base) = self.locate(base)?
        {
            self.check(self.class_path(class)?, Check::Subclass(base, answer));
        }
        Ok(answer)
    }

    /// What `abc` says of a class, which counts registered and duck-typed ones too.
    pub fn is_virtual_subclass(&self, class: &Obj<'py>, base: &Obj<'py>) -> PyResult<bool> {
        if self.is_subclass(class, base)? {
            return Ok(true);
        }
        let answer = class.cast::<PyType>()?.is_subclass(base)?;
        if let Some(path) = self.locate(class)? {
            self.check(path, Check::VirtualSubclass(self.class_path(base)?, answer));
        }
        Ok(answer)
    }

    /// `isinstance` or `issubclass`, by the name of the metaclass's method.
    pub fn class_test(&self, method: &str, value: &Obj<'py>, classes: &Obj<'py>) -> PyResult<bool> {
        if has_type(classes, &self.known.union) {
            return self.class_test(method, value, &self.field(classes, "__args__")?);
        }
        if let Ok(classes) = classes.cast::<PyTuple>() {
            for class in classes {
                if self.class_test(method, value, &class)? {
                    return Ok(true);
                }
            }
            return Ok(false);
        }
        if method == "__instancecheck__" && self.type_of(value)?.is(classes) {
            return Ok(true);
        }
        let Some(test) = self.special(classes, method)? else {
            return Err(self.raises(format!("TypeError: a {} is no class to test against", self.class_name(classes))));
        };
        self.truth(&self.call(&test, Args::of(&[value]))?)
    }

    /// `type.__instancecheck__`, which also believes an overridden `__class__`.
    pub fn is_plain_instance(&self, value: &Obj<'py>, class: &Obj<'py>) -> PyResult<bool> {
        let actual = self.type_of(value)?;
        if self.is_subclass(&actual, class)? {
            return Ok(true);
        }
        if self.class_attr(&actual, "__class__")?.is_none_or(|descriptor| self.native_name(&descriptor).is_some()) {
            return Ok(false);
        }
        let claimed = self.find_attr(value, "__class__")?.filter(|claimed| claimed.is_instance_of::<PyType>());
        claimed.map_or(Ok(false), |claimed| self.is_subclass(&claimed, class))
    }

    pub fn matches_as_sequence(&self, value: &Obj<'py>) -> PyResult<bool> {
        self.has_match_flag(value, SEQUENCE_FLAG, "Sequence")
    }

    pub fn matches_as_mapping(&self, value: &Obj<'py>) -> PyResult<bool> {
        self.has_match_flag(value, MAPPING_FLAG, "Mapping")
    }

    fn has_match_flag(&self, value: &Obj<'py>, flag: u64, abstract_class: &str) -> PyResult<bool> {
        let class = self.type_of(value)?;
        if self.native_name(&class).is_none() {
            // Other bits of the flags change as the program runs, so guard on what sets this one.
            self.is_virtual_subclass(&class, &self.get_attr(&self.import_module("collections.abc")?, abstract_class)?)?;
        }
        Ok(class.getattr("__flags__")?.extract::<u64>()? & flag != 0)
    }
}
