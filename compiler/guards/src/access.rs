//! One read of the caller's objects. The tracer and the linked guards share it, so they cannot disagree.

use std::ptr::null_mut;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyString, PyTuple};
use stoker_cpython::layout::{self, Ptr};
use stoker_cpython::{Obj, finish_lazy_import, is_lazy_import};
use stoker_ir::guard::{Access, Literal, Path};
use stoker_torch::Torch;

use crate::literal::to_python;
use crate::objects;

/// An [`Access`] whose names and keys are Python objects.
pub(crate) enum Read {
    Input(u32),
    Module(Py<PyAny>),
    TypeOf(Path),
    InstanceDict(Path),
    ClassAttr(Path, Py<PyAny>),
    SuperAttr(Path, Path, Py<PyAny>),
    Described(Path, Path),
    Field(Path, Py<PyAny>),
    Index(Path, u32),
    Key(Path, Py<PyAny>),
    KeyAt(Path, Path),
    Items(Path),
    Call(Path, Py<PyAny>),
    CallWithText(Path, Vec<Py<PyAny>>, usize, Path),
    Proxied(Path),
    Import(Py<PyAny>),
    Filled(Path, Py<PyAny>),
    AccumulatorHooks(Path),
    FragileView(Path),
}

/// Does one read, given the objects at its parent paths. `None` means that the path is missing.
pub fn read<'py>(
    py: Python<'py>,
    access: &Access,
    inputs: &[Obj<'py>],
    found: &dyn Fn(Path) -> Option<Obj<'py>>,
) -> Option<Obj<'py>> {
    let parents = access.parents().map(|path| Some((path, found(path)?))).collect::<Option<Vec<_>>>()?;
    let parent = |wanted| parents.iter().find(|(path, _)| *path == wanted).map_or(null_mut(), |(_, at)| at.as_ptr());
    let mut made = Vec::new();
    // SAFETY: `parents` and `made` keep every object alive until the result has a reference of its own.
    unsafe { Bound::from_borrowed_ptr_or_opt(py, Read::link(py, access).ok()?.run(py, inputs, parent, &mut made)) }
}

impl Read {
    pub fn link(py: Python<'_>, access: &Access) -> PyResult<Read> {
        let name = |name: &str| PyString::intern(py, name).into_any().unbind();
        Ok(match access {
            Access::Input(position) => Read::Input(*position),
            Access::Module(module) => Read::Module(name(module)),
            Access::TypeOf(object) => Read::TypeOf(*object),
            Access::InstanceDict(object) => Read::InstanceDict(*object),
            Access::ClassAttr(class, attribute) => Read::ClassAttr(*class, name(attribute)),
            Access::SuperAttr(class, after, attribute) => Read::SuperAttr(*class, *after, name(attribute)),
            Access::Described(object, descriptor) => Read::Described(*object, *descriptor),
            Access::Field(object, field) => Read::Field(*object, name(field)),
            Access::Index(sequence, index) => Read::Index(*sequence, *index),
            Access::Key(dict, key) => Read::Key(*dict, to_python(py, key)?.unbind()),
            Access::KeyAt(dict, key) => Read::KeyAt(*dict, *key),
            Access::Import(module) => Read::Import(name(module)),
            Access::Filled(namespace, entry) => Read::Filled(*namespace, name(entry)),
            Access::Proxied(proxy) => Read::Proxied(*proxy),
            Access::AccumulatorHooks(leaf) => Read::AccumulatorHooks(*leaf),
            Access::FragileView(tensor) => Read::FragileView(*tensor),
            Access::Items(container) => Read::Items(*container),
            Access::Call(callee, args) => Read::Call(*callee, to_python(py, &Literal::Tuple(args.clone()))?.unbind()),
            Access::CallWithText(callee, args, position, text) => {
                let args = args.iter().map(|arg| Ok(to_python(py, arg)?.unbind())).collect::<PyResult<_>>()?;
                Read::CallWithText(*callee, args, *position as usize, *text)
            }
        })
    }

    /// As [`Read::run`], but `None` if Python code ran, after which nothing borrowed can be trusted.
    ///
    /// # Safety
    /// As for [`Read::run`].
    #[inline]
    pub unsafe fn run_without_python<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        value: impl Fn(Path) -> Ptr,
        made: &mut Vec<Obj<'py>>,
    ) -> Option<Ptr> {
        // SAFETY: the caller's contract, and the callee is owned while it runs.
        unsafe {
            let callee = match self {
                Read::Call(callee, _) | Read::CallWithText(callee, ..) => value(*callee),
                Read::Import(name) => return objects::loaded_module(name.as_ptr()),
                Read::Filled(namespace, name) => return objects::own_entry(value(*namespace), name.as_ptr()),
                Read::Key(dict, key) => {
                    let dict = value(*dict);
                    let found = if dict.is_null() { dict } else { objects::dict_entry(dict, key.as_ptr()) };
                    return (!is_lazy_import(found)).then_some(found);
                }
                _ => return Some(self.run(py, inputs, value, made)),
            };
            made.extend(Bound::from_borrowed_ptr_or_opt(py, callee));
            let misses = objects::cache_misses(callee);
            Some(self.run(py, inputs, value, made)).filter(|_| objects::cache_misses(callee) == misses)
        }
    }

    /// The object there, borrowed, or null. One that the read itself creates is kept alive in `made`.
    ///
    /// # Safety
    /// `value` must give null or a live object for each parent.
    #[inline]
    pub unsafe fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        value: impl Fn(Path) -> Ptr,
        made: &mut Vec<Obj<'py>>,
    ) -> Ptr {
        let at = |path: &Path| Some(value(*path)).filter(|object| !object.is_null());
        let mut keep = |object: Obj<'py>| {
            let pointer = object.as_ptr();
            made.push(object);
            pointer
        };
        // SAFETY: the parents are live, and each is checked to be of the kind that its read expects.
        let mut find = || unsafe {
            let class_at = |path| at(path).filter(|class| layout::is_type(*class)).map(Ptr::cast::<ffi::PyTypeObject>);
            Some(match self {
                Read::Input(position) => inputs.get(*position as usize)?.as_ptr(),
                Read::Module(name) => objects::loaded_module(name.as_ptr())?,
                Read::Import(name) => objects::loaded_module(name.as_ptr()).or_else(|| {
                    py.import(name.bind(py).cast::<PyString>().ok()?).ok()?;
                    objects::loaded_module(name.as_ptr())
                })?,
                Read::Filled(namespace, name) => objects::own_entry(at(namespace)?, name.as_ptr()).or_else(|| {
                    let namespace = Bound::from_borrowed_ptr(py, at(namespace)?);
                    namespace.getattr(name.bind(py).cast::<PyString>().ok()?).ok()?;
                    objects::own_entry(namespace.as_ptr(), name.as_ptr())
                })?,
                Read::TypeOf(object) => ffi::Py_TYPE(at(object)?).cast(),
                Read::InstanceDict(object) => layout::instance_dict(at(object)?),
                Read::ClassAttr(class, name) => layout::class_attribute(class_at(class)?, name.as_ptr()),
                Read::SuperAttr(class, after, name) => {
                    let after = at(after)?;
                    let later = layout::mro(class_at(class)?).iter().skip_while(|base| **base != after).skip(1);
                    later.map(|base| layout::own_attribute(base.cast(), name.as_ptr())).find(|own| !own.is_null())?
                }
                Read::Described(object, descriptor) => keep(objects::described(py, at(object)?, at(descriptor)?)?),
                Read::Field(object, name) => {
                    let object = at(object)?;
                    let descriptor = objects::field_descriptor(py, ffi::Py_TYPE(object), name.as_ptr());
                    keep(objects::described(py, object, descriptor)?)
                }
                Read::Index(sequence, index) => *layout::sequence_items(at(sequence)?)?.get(*index as usize)?,
                Read::Key(dict, key) => match objects::dict_entry(at(dict)?, key.as_ptr()) {
                    lazy if is_lazy_import(lazy) => finish_lazy_import(py, at(dict)?, key.as_ptr(), lazy)?,
                    found => found,
                },
                Read::KeyAt(dict, key) => objects::dict_entry_by_identity(at(dict)?, at(key)?),
                Read::Proxied(proxy) => *layout::proxied_place(at(proxy)?)?,
                Read::AccumulatorHooks(leaf) => {
                    let (torch, leaf) = (Torch::get(py).ok()?, Bound::from_borrowed_ptr(py, at(leaf)?));
                    // If that guess is wrong, the call's own check says so.
                    PyBool::new(py, !crate::beside::is_view_in_use(&leaf) && torch.accumulator_has_hooks(&leaf).ok()?)
                        .as_ptr()
                }
                Read::FragileView(tensor) => {
                    PyBool::new(py, stoker_torch::is_fragile_view(&Bound::from_borrowed_ptr(py, at(tensor)?)).ok()?)
                        .as_ptr()
                }
                Read::Items(container) => keep(objects::items(py, at(container)?)?),
                Read::Call(callee, args) => keep(objects::call_native(py, at(callee)?, args.as_ptr())?),
                Read::CallWithText(callee, args, position, text) => {
                    let mut args: Vec<_> = args.iter().map(|arg| arg.bind(py).clone()).collect();
                    *args.get_mut(*position)? = Bound::from_borrowed_ptr(py, at(text)?);
                    keep(objects::call_native(py, at(callee)?, PyTuple::new(py, args).ok()?.as_ptr())?)
                }
            })
        };
        find().unwrap_or(null_mut())
    }
}
