//! The C methods that make up the object model, and the callable objects that CPython provides.

use pyo3::exceptions::{PyBaseException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyString, PyType};
use stoker_ir::guard::Access;

use super::NativeCall;

use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    pub(super) fn attribute_name(&self, name: &Obj<'py>) -> PyResult<String> {
        let name = self.plain(name)?;
        Ok(name
            .cast::<PyString>()
            .map_err(|_| self.raises("TypeError: an attribute's name must be a string"))?
            .to_string())
    }

    pub(super) fn object_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let Some([receiver, rest @ ..]) = call.positional() else { return Ok(None) };
        let (owner, none) = (call.owner, |()| self.none());
        if let Some(index) = self.generator_index(receiver).filter(|_| owner == "builtins.generator") {
            return self.generator_method(index, call.method, receiver, rest);
        }
        Ok(Some(match (owner, call.method, rest) {
            (_, "__getattribute__", [name]) => {
                let name = self.attribute_name(name)?;
                self.native_lookup(owner, receiver, &name)?.ok_or_else(|| self.missing_attribute(receiver, &name))?
            }
            (_, "__setattr__", [name, value]) => {
                self.native_set_attr(owner, receiver, &self.attribute_name(name)?, Some(value)).map(none)?
            }
            (_, "__delattr__", [name]) => {
                self.native_set_attr(owner, receiver, &self.attribute_name(name)?, None).map(none)?
            }
            (_, "__get__", [instance, class @ ..]) => {
                let class = class.first().cloned().map_or_else(|| self.type_of(instance), Ok)?;
                self.native_get(owner, receiver, Some(instance).filter(|instance| !instance.is_none()), &class)?
            }
            (_, "__set__", [instance, value]) => self.native_set(owner, receiver, instance, Some(value)).map(none)?,
            (_, "__delete__", [instance]) => self.native_set(owner, receiver, instance, None).map(none)?,
            (_, "__iter__", []) if receiver.is_instance_of::<PyIterator>() && !self.is_container(receiver) => {
                receiver.clone()
            }
            (_, "__next__", []) if self.can_follow(owner) => match self.outside(receiver) {
                Some(path) => self.advance_outside_iterator(receiver, path)?,
                None => return Ok(None),
            },
            ("builtins.object" | "builtins.NoneType", "__eq__", [other]) if self.identical(receiver, other) => {
                self.boolean(true)
            }
            ("builtins.object" | "builtins.NoneType", "__eq__" | "__lt__" | "__le__" | "__gt__" | "__ge__", [_]) => {
                self.py.NotImplemented().into_bound(self.py)
            }
            (_, "with_traceback", [traceback]) if self.restores_traceback(receiver, traceback)? => receiver.clone(),
            ("builtins.object", "__hash__", []) => self.hash_of_address(receiver)?,
            (_, "__hash__", []) if self.shows_salted_hash(receiver)? => return Err(self.opaque(receiver)),
            ("builtins.type", "__instancecheck__", [value]) => self.boolean(self.is_plain_instance(value, receiver)?),
            ("builtins.type", "__subclasscheck__", [class]) | ("_abc", "_abc_subclasscheck", [class])
                if !class.is_instance_of::<PyType>() =>
            {
                return Err(PyTypeError::new_err("issubclass() arg 1 must be a class"));
            }
            ("builtins.type", "__subclasscheck__", [class]) => self.boolean(self.is_subclass(class, receiver)?),
            ("_abc", "_abc_subclasscheck", [class]) => self.boolean(self.is_virtual_subclass(class, receiver)?),
            ("_abc", "_abc_instancecheck", [value]) => self.boolean(
                self.is_plain_instance(value, receiver)?
                    || self.is_virtual_subclass(&self.type_of(value)?, receiver)?,
            ),
            ("builtins.type", "__subclasses__", []) => match self.locate(receiver)? {
                Some(class) => {
                    let listed = self.read_existing(self.reading_method(class, "__subclasses__", Vec::new()))?;
                    self.list(&self.collect(&listed)?)?
                }
                None => return Ok(None),
            },
            ("_random.Random", "random", []) => self.draw(call.callee, call.args, false)?,
            // An object that the trace made is left out, since the interpreter keeps it alive for too long.
            ("weakref.ReferenceType", "__new__", [target, callback @ ..])
                if self.outside(target).is_some() || self.native_name(target).is_some() =>
            {
                let mut harmless = Args::of(&[receiver, target]);
                harmless.positional.extend(callback.first().map(|_| self.known.builtin("id")).transpose()?);
                let reference = harmless.apply(call.callee)?;
                self.add_note(&reference, Note::MadeBy(call.callee.clone(), call.args.clone()));
                reference
            }
            ("weakref.ReferenceType", "__init__", [_] | [_, _]) => self.none(),
            _ => return Ok(None),
        }))
    }

    /// Whether the pickled form of an iterator of this class tells all that it will yield.
    fn can_follow(&self, class: &str) -> bool {
        match class.trim_start_matches("builtins.") {
            "list_iterator" | "tuple_iterator" | "range_iterator" | "str_iterator" | "str_ascii_iterator" => true,
            // These pickle a copy of what is left, which would not show the trace's own writes.
            "dict_keyiterator" | "dict_valueiterator" | "dict_itemiterator" | "odict_iterator" | "set_iterator" => {
                !self.heap.shadows.borrow().values().any(|shadow| shadow.changed)
            }
            _ => false,
        }
    }

    fn generator_method(
        &self,
        index: usize,
        method: &str,
        generator: &Obj<'py>,
        args: &[Obj<'py>],
    ) -> PyResult<Option<Obj<'py>>> {
        let input = match (method, args) {
            ("__iter__", []) => return Ok(Some(generator.clone())),
            ("close", []) => return self.close_generator(index).map(Some),
            ("__next__", []) => Ok(self.none()),
            ("send", [value]) => Ok(value.clone()),
            ("throw", [_, exception, ..]) if exception.is_instance_of::<PyBaseException>() => {
                Err(PyErr::from_value(exception.clone()))
            }
            ("throw", [exception]) => Err(PyErr::from_value(self.exception_from(exception)?)),
            _ => return Err(self.opaque(generator)),
        };
        self.resume_generator(index, input)?.or_stop_iteration().map(Some)
    }

    /// The `__call__` of the C type with this name. The first argument is the object that is called.
    pub(super) fn call_native_object(&self, kind: &str, mut args: Args<'py>, resumable: bool) -> PyResult<Obj<'py>> {
        let object = args.positional.remove(0);
        match kind {
            "builtins.type" => self.instantiate(&object, args),
            "builtins.function" | "builtins.method" => self.tail_call(&object, args, resumable),
            "builtins.staticmethod" | "builtins.instancemethod" => {
                self.tail_call(&self.field(&object, "__func__")?, args, resumable)
            }
            "stoker._native.Compiled" => self.tail_call(&self.field(&object, "__wrapped__")?, args, resumable),
            "functools._lru_cache_wrapper" => self.call_memoised(&object, args),
            "functools.partial" => {
                self.tail_call(&self.field(&object, "func")?, self.with_partial_args(&object, args)?, resumable)
            }
            "weakref.ReferenceType" => self.referent(&object),
            "functools.KeyWrapper" if self.outside(&object).is_none() => args.apply(&object),
            "types.GenericAlias" if self.native_name(&self.field(&object, "__origin__")?).is_some() => {
                self.call(&self.field(&object, "__origin__")?, args)
            }
            "operator.itemgetter" | "operator.attrgetter" | "operator.methodcaller" if args.positional.len() == 1 => {
                // Only the pickled form of these says what they get.
                let (maker, parts) = match self.outside(&object) {
                    Some(path) => {
                        let reduced = self.path(self.reading_method(path, "__reduce__", Vec::new()));
                        (self.read_existing(Access::Index(reduced, 0))?, self.read_existing(Access::Index(reduced, 1))?)
                    }
                    None => object.call_method0("__reduce__")?.extract()?,
                };
                self.call_model(&kind.replace("operator.", "apply_"), &[&maker, &parts, &args.positional[0]])
            }
            _ => {
                if let Some(result) = self.value_method(&object, &args)?.or(self.new_value(&object, &args)?) {
                    return Ok(result);
                }
                let name = self.find_attr(&object, "__qualname__")?.filter(|name| name.is_instance_of::<PyString>());
                Err(self.unsupported(
                    breaks::UNKNOWN_CALL,
                    name.map_or_else(|| format!("a {kind}"), |name| name.to_string()),
                ))
            }
        }
    }

    /// What a weak reference points to.
    pub fn referent(&self, reference: &Obj<'py>) -> PyResult<Obj<'py>> {
        match (self.outside(reference), self.note(reference).as_deref()) {
            (Some(path), _) => self.read_existing(self.reading_method(path, "__call__", Vec::new())),
            (None, Some(Note::MadeBy(_, args))) => Ok(args.positional[1].clone()),
            (None, _) => Err(self.opaque(reference)),
        }
    }

    fn with_partial_args(&self, partial: &Obj<'py>, args: Args<'py>) -> PyResult<Args<'py>> {
        let mut bound = Args { positional: self.collect(&self.field(partial, "args")?)?, keywords: Vec::new() };
        for (name, value) in self.mapping_items(&self.field(partial, "keywords")?)? {
            bound.keywords.push((name.extract()?, value));
        }
        let mut given = args.positional.into_iter();
        for open in bound.positional.iter_mut().filter(|held| stoker_cpython::behaviour::is_placeholder(held)) {
            self.type_of(open)?;
            *open = given.next().ok_or_else(|| self.raises("TypeError: a partial's placeholder is not filled"))?;
        }
        bound.positional.extend(given);
        for (name, value) in args.keywords {
            match bound.keywords.iter_mut().find(|(earlier, _)| *earlier == name) {
                Some(earlier) => earlier.1 = value,
                None => bound.keywords.push((name, value)),
            }
        }
        Ok(bound)
    }

    /// `partial(inner, ...)`, where `inner` is one of the program's own, which CPython would read unseen.
    pub(super) fn flatten_partial(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let [class, inner, rest @ ..] = call.args.positional.as_slice() else { return Ok(None) };
        let Some(path) = self.outside(inner).filter(|_| crate::known::is_kind(inner, &self.known.partial)) else {
            return Ok(None);
        };
        if !inner.get_type().is(&self.known.partial) {
            return Err(self.opaque(inner));
        }
        // CPython merges them only while the inner one has no dict, and any other way to look would make one.
        let state = self.path(Access::Index(self.path(self.reading_method(path, "__reduce__", Vec::new())), 2));
        if !self.read_existing(Access::Index(state, 3))?.is_none() {
            return Ok(None);
        }
        let args =
            self.with_partial_args(inner, Args { positional: rest.to_vec(), keywords: call.args.keywords.clone() })?;
        self.call(call.callee, args.after(&self.field(inner, "func")?).after(class)).map(Some)
    }
}
