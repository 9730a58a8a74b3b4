//! One check of the object at a path.

use std::sync::OnceLock;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFloat, PyString};
use stoker_cpython::layout::{self, Ptr};
use stoker_cpython::{Obj, code_hash, is_permanent, native_name};
use stoker_ir::guard::{Check, Literal, Path, TensorSpec};
use stoker_ir::{Bindings, DType, Device, Digest, RealSym, Size, Sym};
use stoker_torch::TensorRef;

use crate::abstract_class::VirtualSubclass;
use crate::literal::{equals, exact_int, literal_of, to_python};
use crate::objects;

/// Bound ints leave room for the sums that sizes are made of.
const INT_RANGE: std::ops::Range<i64> = -(1 << 62)..1 << 62;

/// What a number must be.
pub(crate) enum Number {
    Const(i64),
    Bind(Sym),
    /// All of its symbols are bound by now.
    Equals(Size),
}

/// Tracks which symbols the checks so far have bound.
pub(crate) struct Symbols {
    pub bound: Vec<bool>,
    /// Numbers met before their symbols were bound. Each waits in a spare symbol, to be compared at the end.
    pub deferred: Vec<(Sym, Size)>,
}

pub(crate) struct TensorTest {
    dtype: DType,
    device: Device,
    requires_grad: bool,
    offset: Option<i64>,
    sizes: Vec<Number>,
    strides: Vec<Number>,
}

/// A [`Check`] whose constants are Python objects.
pub(crate) enum Test {
    Missing,
    Present,
    Equals(Literal, Py<PyAny>),
    /// With the first value that passed, which is quicker to compare than to hash.
    Hashed(Digest, OnceLock<(Literal, Py<PyAny>)>),
    AnyText {
        is_bytes: bool,
    },
    Int(Number),
    BindReal(RealSym),
    /// With the first object that passed, if it may be kept.
    Native(String, OnceLock<Py<PyAny>>),
    Function(Digest),
    Len(u32),
    LongerThan(u32),
    Keys(Vec<(Literal, Py<PyAny>)>),
    Is(Path, bool),
    Subclass(Path, bool),
    VirtualSubclass(Path, bool, VirtualSubclass),
    Address(u64),
    Tensor(TensorTest),
}

/// The second path that a check looks at.
pub(crate) fn other_path(check: &Check) -> Option<Path> {
    match check {
        Check::Is(other) | Check::IsNot(other) | Check::Subclass(other, _) | Check::VirtualSubclass(other, _) => {
            Some(*other)
        }
        _ => None,
    }
}

impl Symbols {
    fn number(&mut self, size: &Size) -> Number {
        if let Some(constant) = size.as_const() {
            return Number::Const(constant);
        }
        if size.symbols().iter().all(|symbol| self.bound[symbol.index()]) {
            return Number::Equals(size.clone());
        }
        let symbol = size.as_sym().unwrap_or_else(|| {
            let spare = Sym::new(self.bound.len());
            self.bound.push(false);
            self.deferred.push((spare, size.clone()));
            spare
        });
        self.bound[symbol.index()] = true;
        Number::Bind(symbol)
    }

    fn tensor(&mut self, TensorSpec { ty, requires_grad, offset }: &TensorSpec) -> TensorTest {
        let sizes = ty.sizes.iter().map(|size| self.number(size)).collect();
        let strides = ty.strides.iter().map(|stride| self.number(stride)).collect();
        TensorTest {
            dtype: ty.dtype,
            device: ty.device,
            requires_grad: *requires_grad,
            offset: *offset,
            sizes,
            strides,
        }
    }
}

impl Number {
    #[inline]
    fn admits(&self, actual: i64, ints: &mut [i64]) -> bool {
        match self {
            Number::Const(expected) => actual == *expected,
            Number::Equals(size) => actual == size.eval(ints),
            Number::Bind(symbol) => {
                ints[symbol.index()] = actual;
                true
            }
        }
    }
}

impl TensorTest {
    #[inline]
    fn admits(&self, tensor: TensorRef, ints: &mut [i64]) -> bool {
        let mut all = |expected: &[Number], actual: &[i64]| {
            expected.len() == actual.len() && expected.iter().zip(actual).all(|(number, at)| number.admits(*at, ints))
        };
        tensor.is_plain()
            && tensor.dtype() == Some(self.dtype)
            && tensor.device() == Some(self.device)
            && tensor.requires_grad() == self.requires_grad
            && self.offset.is_none_or(|offset| tensor.storage_offset() == offset)
            && all(&self.sizes, tensor.sizes())
            && all(&self.strides, tensor.strides())
    }
}

impl Test {
    pub fn link(py: Python<'_>, check: &Check, symbols: &mut Symbols) -> PyResult<Test> {
        let constant = |literal: &Literal| to_python(py, literal).map(|constant| (literal.clone(), constant.unbind()));
        Ok(match check {
            Check::Missing => Test::Missing,
            Check::Present => Test::Present,
            Check::Equals(literal) => constant(literal).map(|(literal, constant)| Test::Equals(literal, constant))?,
            Check::Hashed(digest) => Test::Hashed(*digest, OnceLock::new()),
            Check::AnyText { is_bytes } => Test::AnyText { is_bytes: *is_bytes },
            Check::BindInt(symbol) => Test::Int(symbols.number(&Size::from(*symbol))),
            Check::BindReal(symbol) => Test::BindReal(*symbol),
            Check::Native(name) => Test::Native(name.clone(), OnceLock::new()),
            Check::Function(hash) => Test::Function(*hash),
            Check::Len(length) => Test::Len(*length),
            Check::LongerThan(length) => Test::LongerThan(*length),
            Check::Keys(keys) => Test::Keys(keys.iter().map(constant).collect::<PyResult<_>>()?),
            Check::Is(other) => Test::Is(*other, true),
            Check::IsNot(other) => Test::Is(*other, false),
            Check::Subclass(other, expected) => Test::Subclass(*other, *expected),
            Check::VirtualSubclass(other, expected) => {
                Test::VirtualSubclass(*other, *expected, VirtualSubclass::default())
            }
            Check::Address(address) => Test::Address(*address),
            Check::Tensor(spec) => Test::Tensor(symbols.tensor(spec)),
        })
    }

    /// # Safety
    /// As for [`Test::passes`].
    #[inline]
    pub unsafe fn would_run_python(&self, py: Python<'_>, path: Path, values: &[Ptr]) -> bool {
        let Test::VirtualSubclass(other, _, memo) = self else { return false };
        // SAFETY: the caller's contract.
        unsafe { memo.remembered(py, values[path.index()], values[other.index()]) }.is_none()
    }

    /// # Safety
    /// `values` must hold null or a live object at `path`, and at the other path that this check names. If the check
    /// would run Python code, they must be owned.
    #[inline]
    pub unsafe fn passes(&self, py: Python<'_>, path: Path, values: &[Ptr], bindings: &mut Bindings) -> bool {
        let pointer = values[path.index()];
        // SAFETY: the caller's contract.
        let Some(value) = (unsafe { Borrowed::from_ptr_or_opt(py, pointer) }) else {
            return matches!(self, Test::Missing);
        };
        let at = |other: &Path| Some(values[other.index()]).filter(|other| !other.is_null());
        match self {
            Test::Missing => false,
            Test::Present => true,
            Test::Equals(literal, constant) => equals(&value, literal, constant.bind(py)),
            Test::Hashed(digest, known) => has_digest(&value, digest, known),
            Test::AnyText { is_bytes: true } => value.is_exact_instance_of::<PyBytes>() && is_filled(&value),
            Test::AnyText { is_bytes: false } => value.is_exact_instance_of::<PyString>() && is_filled(&value),
            Test::Int(number) => exact_int(&value)
                .is_some_and(|actual| INT_RANGE.contains(&actual) && number.admits(actual, &mut bindings.ints)),
            Test::BindReal(symbol) => {
                value.cast_exact::<PyFloat>().map(|real| bindings.reals[symbol.index()] = real.value()).is_ok()
            }
            Test::Native(name, known) => is_named(&value, name, known),
            Test::Function(hash) => code_of(&value).is_some_and(|code| code_hash(&code) == *hash),
            // SAFETY: the value is live.
            Test::Len(length) => (unsafe { objects::length(py, pointer) }) == Some(*length as usize),
            // SAFETY: the value is live.
            Test::LongerThan(length) => (unsafe { objects::length(py, pointer) }) > Some(*length as usize),
            Test::Keys(keys) => has_keys(&value, keys),
            Test::Is(other, expected) => at(other).is_some_and(|other| (other == pointer) == *expected),
            // SAFETY: the value is live, and is checked to be a class.
            Test::Subclass(other, expected) => at(other).is_some_and(|other| unsafe {
                layout::is_type(pointer) && layout::mro(pointer.cast()).contains(&other) == *expected
            }),
            Test::VirtualSubclass(other, expected, memo) => {
                // SAFETY: the caller's contract.
                at(other).and_then(|other| unsafe { memo.answer(py, pointer, other) }) == Some(*expected)
            }
            Test::Address(address) => pointer as u64 == *address,
            Test::Tensor(test) => TensorRef::of(&value).is_some_and(|tensor| test.admits(tensor, &mut bindings.ints)),
        }
    }
}

pub(crate) fn code_of<'py>(function: &Obj<'py>) -> Option<Obj<'py>> {
    let pointer = function.as_ptr();
    // SAFETY: it is checked to be a function, which always has code.
    unsafe {
        (ffi::PyFunction_Check(pointer) != 0)
            .then(|| Bound::from_borrowed_ptr(function.py(), ffi::PyFunction_GetCode(pointer)))
    }
}

fn is_filled(text: &Obj) -> bool {
    text.len().is_ok_and(|length| length > 0)
}

fn has_digest(value: &Obj, digest: &Digest, known: &OnceLock<(Literal, Py<PyAny>)>) -> bool {
    if let Some((literal, constant)) = known.get() {
        return equals(value, literal, constant.bind(value.py()));
    }
    let literal = literal_of(value).filter(|literal| stoker_ir::digest(literal) == *digest);
    literal.map(|literal| known.get_or_init(|| (literal, value.clone().unbind()))).is_some()
}

fn is_named(value: &Obj, name: &str, known: &OnceLock<Py<PyAny>>) -> bool {
    if known.get().is_some_and(|known| known.is(value)) {
        return true;
    }
    let passes = native_name(value).as_deref() == Some(name);
    if passes && is_permanent(value) {
        known.get_or_init(|| value.clone().unbind());
    }
    passes
}

fn has_keys(dict: &Obj, expected: &[(Literal, Py<PyAny>)]) -> bool {
    let py = dict.py();
    // SAFETY: the dict is live, and keeps its keys alive.
    unsafe {
        let is_same = |(key, (literal, constant)): (Ptr, &(Literal, Py<PyAny>))| {
            equals(&Borrowed::from_ptr(py, key), literal, constant.bind(py))
        };
        objects::length(py, dict.as_ptr()) == Some(expected.len())
            && objects::keys(dict.as_ptr())
                .is_some_and(|keys| keys.len() == expected.len() && keys.into_iter().zip(expected).all(is_same))
    }
}
