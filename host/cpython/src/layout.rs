//! Reads of CPython's objects that run no Python code, and the words of memory that such reads depend on.
//!
//! # Safety
//! Every function here needs the GIL and live objects. Results are borrowed unless they say otherwise.

#![allow(clippy::missing_safety_doc, reason = "one contract holds for the whole module")]

use std::ptr::null_mut;

use pyo3::ffi::{self, PyObject, PyTypeObject};

use crate::minor_version;

pub type Ptr = *mut PyObject;

unsafe extern "C" {
    static mut PyODict_Type: PyTypeObject;
    fn _PyType_Lookup(class: *mut PyTypeObject, name: Ptr) -> Ptr;
    fn _PyObject_GetDictPtr(object: Ptr) -> *mut Ptr;
}

/// An aligned word inside an object, and what it held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Word {
    address: usize,
    held: usize,
}

impl Word {
    /// The word that contains `field`.
    pub unsafe fn at<T>(field: *const T) -> Word {
        let address = field as usize & !(size_of::<usize>() - 1);
        // SAFETY: objects are aligned to words, so the whole word is inside the caller's object.
        Word { address, held: unsafe { *(address as *const usize) } }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// The object that holds the word must be known to be alive, with the same layout.
    #[inline(always)]
    pub unsafe fn is_unchanged(&self) -> bool {
        // SAFETY: the caller vouches for the address.
        unsafe { *(self.address as *const usize) == self.held }
    }
}

#[inline]
pub unsafe fn is_type(object: Ptr) -> bool {
    // SAFETY: the module's contract.
    unsafe { ffi::PyType_Check(object) != 0 }
}

/// Whether a class's attributes are fixed, which only C types can be.
#[inline]
pub unsafe fn is_immutable(class: *mut PyTypeObject) -> bool {
    // SAFETY: the module's contract.
    unsafe { ffi::PyType_HasFeature(class, ffi::Py_TPFLAGS_IMMUTABLETYPE) != 0 }
}

/// Looks a name up along the MRO, through CPython's own cache. Null if it is absent.
#[inline]
pub unsafe fn class_attribute(class: *mut PyTypeObject, name: Ptr) -> Ptr {
    // SAFETY: the module's contract.
    unsafe { _PyType_Lookup(class, name) }
}

pub unsafe fn mro<'a>(class: *mut PyTypeObject) -> &'a [Ptr] {
    // SAFETY: the module's contract. The MRO is a tuple once the class is ready.
    unsafe { if (*class).tp_mro.is_null() { &[] } else { tuple_items((*class).tp_mro) } }
}

/// What this very class, and not a base, defines under a name. Null if nothing.
pub unsafe fn own_attribute(class: *mut PyTypeObject, name: Ptr) -> Ptr {
    // SAFETY: the module's contract. From 3.12 on, builtin types keep their dict elsewhere; their bases are builtin
    // too, so an attribute is their own unless the base gives the same object.
    unsafe {
        if !(*class).tp_dict.is_null() {
            return ffi::PyDict_GetItem((*class).tp_dict, name);
        }
        let (found, base) = (class_attribute(class, name), (*class).tp_base);
        if !base.is_null() && class_attribute(base, name) == found { null_mut() } else { found }
    }
}

#[inline]
pub unsafe fn tuple_items<'a>(tuple: Ptr) -> &'a [Ptr] {
    // SAFETY: the caller's object is a tuple, whose items follow its header.
    unsafe {
        let items = (&raw const (*tuple.cast::<ffi::PyTupleObject>()).ob_item).cast::<Ptr>();
        std::slice::from_raw_parts(items, ffi::Py_SIZE(tuple) as usize)
    }
}

/// The items of a list or tuple, or of a subclass.
#[inline]
pub unsafe fn sequence_items<'a>(object: Ptr) -> Option<&'a [Ptr]> {
    // SAFETY: each cast follows a check of the type. An empty list may have no array.
    unsafe {
        if ffi::PyTuple_Check(object) != 0 {
            return Some(tuple_items(object));
        }
        (ffi::PyList_Check(object) != 0).then(|| match ffi::Py_SIZE(object) as usize {
            0 => &[][..],
            length => std::slice::from_raw_parts((*object.cast::<ffi::PyListObject>()).ob_item, length),
        })
    }
}

/// The instance dict, which is made if the object has room for one but has not needed it. Null if it has no room.
#[inline]
pub unsafe fn instance_dict(object: Ptr) -> Ptr {
    // SAFETY: the module's contract. The object owns the dict, so it outlives the reference given up here.
    unsafe {
        let place = _PyObject_GetDictPtr(object);
        if place.is_null() {
            return null_mut();
        }
        if (*place).is_null() && !is_type(object) {
            ffi::Py_XDECREF(ffi::PyObject_GenericGetDict(object, null_mut()));
            ffi::PyErr_Clear();
        }
        *place
    }
}

pub unsafe fn class_word(object: Ptr) -> Word {
    // SAFETY: the module's contract.
    unsafe { Word::at(&raw const (*object).ob_type) }
}

/// The length of a list, tuple or dict.
pub unsafe fn length_word(container: Ptr) -> Word {
    // SAFETY: all three keep it right after the common header.
    unsafe { Word::at(&raw const (*container.cast::<ffi::PyVarObject>()).ob_size) }
}

/// Where the object keeps its instance dict, if its class alone decides that.
pub unsafe fn instance_dict_word(object: Ptr) -> Option<Word> {
    // SAFETY: the module's contract.
    unsafe {
        let place = _PyObject_GetDictPtr(object);
        let class = &*ffi::Py_TYPE(object);
        let follows_items = class.tp_dictoffset < 0 && class.tp_itemsize != 0;
        (!place.is_null() && !follows_items).then(|| Word::at(place))
    }
}

/// A number that no other class has had, and that changes with the attributes or bases of this one or its bases.
pub unsafe fn class_version(class: *mut PyTypeObject) -> Option<Word> {
    /// Before 3.13, the number counts only with this flag.
    const VALID: std::ffi::c_ulong = 1 << 19;
    // SAFETY: the module's contract. Any lookup of an interned name makes CPython give the class a number.
    unsafe {
        if (*class).tp_version_tag == 0 {
            class_attribute(class, pyo3::intern!(pyo3::Python::assume_attached(), "__class__").as_ptr());
        }
        let is_valid = minor_version() >= 13 || ffi::PyType_HasFeature(class, VALID) != 0;
        (is_valid && (*class).tp_version_tag != 0).then(|| Word::at(&raw const (*class).tp_version_tag))
    }
}

/// A word that changes with this dict's entries, and that a later dict at the same address does not bring back.
pub unsafe fn dict_version(dict: Ptr) -> Option<Word> {
    // SAFETY: the module's contract. Up to 3.12, CPython's own number follows the count of entries.
    unsafe {
        #[cfg(Py_3_13)]
        return crate::watch::dict_version(dict);
        #[cfg(not(Py_3_13))]
        Some(Word::at((&raw const (*dict.cast::<ffi::PyDictObject>()).ma_used).add(1)))
    }
}

/// A count of the changes to an `OrderedDict`'s order, which leave its `dict_version` alone.
pub unsafe fn order_version(ordered_dict: Ptr) -> Word {
    /// Before the count come both ends of the list, the table of nodes, its size and its sentinel.
    const WORDS_BEFORE: usize = 5;
    // SAFETY: these fields follow the dict's own.
    unsafe { Word::at(ordered_dict.cast::<ffi::PyDictObject>().add(1).cast::<usize>().add(WORDS_BEFORE)) }
}

/// The pointer that a member or getset descriptor yields for an object, if it only loads one.
pub unsafe fn described_word(object: Ptr, descriptor: Ptr) -> Option<Word> {
    /// `T_OBJECT` and `T_OBJECT_EX`.
    const OBJECT_MEMBERS: [std::ffi::c_int; 2] = [6, 16];
    // SAFETY: each cast follows a check of the descriptor's type, or of the class that it belongs to.
    unsafe {
        let is_member = ffi::Py_TYPE(descriptor) == &raw mut ffi::PyMemberDescr_Type;
        if !is_member && ffi::Py_TYPE(descriptor) != &raw mut ffi::PyGetSetDescr_Type {
            return None;
        }
        let owner = (*descriptor.cast::<ffi::PyDescrObject>()).d_type;
        if ffi::PyObject_TypeCheck(object, owner) == 0 {
            return None;
        }
        if is_member {
            let member = &*(*descriptor.cast::<ffi::PyMemberDescrObject>()).d_member;
            return OBJECT_MEMBERS.contains(&member.type_code).then(|| Word::at(object.byte_offset(member.offset)));
        }
        let getset = &*descriptor.cast::<ffi::PyGetSetDescrObject>();
        let is_function = owner == &raw mut ffi::PyFunction_Type;
        let function = object.cast::<ffi::PyFunctionObject>();
        let class = object.cast::<ffi::PyHeapTypeObject>();
        let is_heap_class =
            owner == &raw mut ffi::PyType_Type && ffi::PyType_HasFeature(class.cast(), ffi::Py_TPFLAGS_HEAPTYPE) != 0;
        Some(match std::ffi::CStr::from_ptr((*getset.d_getset).name).to_bytes() {
            b"__code__" if is_function => Word::at(&raw const (*function).func_code),
            b"__defaults__" if is_function => Word::at(&raw const (*function).func_defaults),
            b"__kwdefaults__" if is_function => Word::at(&raw const (*function).func_kwdefaults),
            b"__name__" if is_function => Word::at(&raw const (*function).func_name),
            b"__qualname__" if is_function => Word::at(&raw const (*function).func_qualname),
            b"__name__" if is_heap_class => Word::at(&raw const (*class).ht_name),
            b"__qualname__" if is_heap_class => Word::at(&raw const (*class).ht_qualname),
            b"__bases__" if is_heap_class => Word::at(&raw const (*class).ht_type.tp_bases),
            b"__class__" if owner == &raw mut ffi::PyBaseObject_Type => class_word(object),
            b"cell_contents" if owner == &raw mut ffi::PyCell_Type => {
                Word::at(&raw const (*object.cast::<ffi::PyCellObject>()).ob_ref)
            }
            _ => return None,
        })
    }
}

/// An `OrderedDict`'s keys in its own order. Its iterator would hash each key, which may run Python code.
pub unsafe fn ordered_keys(ordered_dict: Ptr) -> Vec<Ptr> {
    #[repr(C)]
    struct Node {
        key: Ptr,
        hash: isize,
        next: *const Node,
    }
    // SAFETY: the first node of the list follows the dict's own fields.
    unsafe {
        let first = *ordered_dict.cast::<ffi::PyDictObject>().add(1).cast::<*const Node>();
        std::iter::successors(first.as_ref(), |node| node.next.as_ref()).map(|node| node.key).collect()
    }
}

pub unsafe fn is_ordered_dict(object: Ptr) -> bool {
    // SAFETY: the module's contract.
    unsafe { ffi::PyObject_TypeCheck(object, &raw mut PyODict_Type) != 0 }
}

/// Where a `mappingproxy` keeps its mapping.
pub unsafe fn proxied_place(object: Ptr) -> Option<*const Ptr> {
    // SAFETY: the mapping is a proxy's only field.
    unsafe { (ffi::Py_TYPE(object) == &raw mut ffi::PyDictProxy_Type).then(|| object.add(1).cast_const().cast()) }
}

/// How often an `lru_cache` has run its function. Its `cache_info` would run Python code to say so.
pub unsafe fn lru_cache_misses(cache: Ptr) -> isize {
    /// Before the count come a list node of five words, the wrapper, `typed`, the dict, hits, the function and the size.
    const WORDS_BEFORE: usize = 11;
    // SAFETY: these fields follow the common header.
    unsafe { *cache.add(1).cast::<isize>().add(WORDS_BEFORE) }
}
