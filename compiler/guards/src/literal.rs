//! Between immutable Python values and [`Literal`]s. No Python code runs.

use std::ffi::CStr;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyComplex, PyFloat, PyInt, PyRange, PySlice, PyString, PyTuple};
use pyo3::{ffi, intern};
use stoker_cpython::Obj;
use stoker_cpython::layout::is_immutable;
use stoker_ir::guard::Literal;

/// Tuples nested deeper than this are not literals.
const MAX_DEPTH: usize = 32;

/// The most items of a container that are ever copied or guarded one by one.
pub const MOST_ITEMS: usize = 1 << 16;

/// The literal for a value of exactly one of the literal types.
pub fn literal_of(value: &Obj) -> Option<Literal> {
    nested_literal(value, 0)
}

fn nested_literal(value: &Obj, depth: usize) -> Option<Literal> {
    let py = value.py();
    let inner = |item: Obj| (depth < MAX_DEPTH).then(|| nested_literal(&item, depth + 1))?;
    let part = |name: &str| value.getattr(name).ok();
    Some(if value.is_none() {
        Literal::None
    } else if let Ok(truth) = value.cast_exact::<PyBool>() {
        Literal::Bool(truth.is_true())
    } else if value.is_exact_instance_of::<PyInt>() {
        match exact_int(value) {
            Some(number) => Literal::Int(number),
            None => Literal::BigInt(value.call_method1("__format__", ("#x",)).ok()?.extract().ok()?),
        }
    } else if let Ok(number) = value.cast_exact::<PyFloat>() {
        Literal::Float(number.value().into())
    } else if let Ok(text) = value.cast_exact::<PyString>() {
        Literal::Str(text.to_str().ok()?.to_owned())
    } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
        Literal::Tuple((tuple.len() <= MOST_ITEMS).then(|| tuple.iter().map(inner).collect::<Option<_>>())??)
    } else if let Ok(bytes) = value.cast_exact::<PyBytes>() {
        Literal::Bytes(bytes.as_bytes().to_vec())
    } else if let Ok(number) = value.cast_exact::<PyComplex>() {
        Literal::Complex(number.real().into(), number.imag().into())
    } else if value.is_exact_instance_of::<PySlice>() {
        Literal::Slice(Box::new([inner(part("start")?)?, inner(part("stop")?)?, inner(part("step")?)?]))
    } else if value.is_exact_instance_of::<PyRange>() {
        Literal::Range(exact_int(&part("start")?)?, exact_int(&part("stop")?)?, exact_int(&part("step")?)?)
    } else if value.is(py.Ellipsis()) {
        Literal::Ellipsis
    } else if value.is(py.NotImplemented()) {
        Literal::NotImplemented
    } else {
        return torch_literal(value);
    })
}

fn torch_literal(value: &Obj) -> Option<Literal> {
    // SAFETY: the value keeps its class, and so the class's name, alive.
    let class_name = unsafe {
        let class = ffi::Py_TYPE(value.as_ptr());
        is_immutable(class).then(|| CStr::from_ptr((*class).tp_name).to_bytes())?
    };
    let text = || value.str().ok()?.extract::<String>().ok();
    match class_name {
        b"torch.dtype" | b"torch.layout" | b"torch.memory_format" | b"torch.qscheme" => {
            Some(Literal::Torch(text()?.strip_prefix("torch.")?.to_owned()))
        }
        b"torch.device" => text().map(Literal::Device),
        b"torch.Size" => {
            value.cast::<PyTuple>().ok()?.iter().map(|size| exact_int(&size)).collect::<Option<_>>().map(Literal::Shape)
        }
        _ => None,
    }
}

#[inline]
pub(crate) fn exact_int(value: &Obj) -> Option<i64> {
    let mut overflow = 0;
    // SAFETY: the value is live, and this cannot fail on an int.
    let read = || unsafe { ffi::PyLong_AsLongLongAndOverflow(value.as_ptr(), &mut overflow) };
    value.is_exact_instance_of::<PyInt>().then(read).filter(|_| overflow == 0)
}

/// The value that a literal stands for. Strings are interned, so dict lookups find them by address.
pub fn to_python<'py>(py: Python<'py>, literal: &Literal) -> PyResult<Obj<'py>> {
    let torch = |name: &str| py.import(intern!(py, "torch"))?.getattr(name);
    let tuple = |items: &[Literal]| {
        PyTuple::new(py, items.iter().map(|item| to_python(py, item)).collect::<PyResult<Vec<_>>>()?)
    };
    Ok(match literal {
        Literal::None => py.None().into_bound(py),
        Literal::Ellipsis => py.Ellipsis().into_bound(py),
        Literal::NotImplemented => py.NotImplemented().into_bound(py),
        Literal::Bool(truth) => PyBool::new(py, *truth).to_owned().into_any(),
        Literal::Int(number) => PyInt::new(py, *number).into_any(),
        Literal::BigInt(digits) => py.get_type::<PyInt>().call1((digits, 16))?,
        Literal::Float(number) => PyFloat::new(py, number.get()).into_any(),
        Literal::Complex(real, imaginary) => PyComplex::from_doubles(py, real.get(), imaginary.get()).into_any(),
        Literal::Str(text) => PyString::intern(py, text).into_any(),
        Literal::Bytes(bytes) => PyBytes::new(py, bytes).into_any(),
        Literal::Tuple(items) => tuple(items)?.into_any(),
        Literal::Slice(parts) => py.get_type::<PySlice>().call1(tuple(&parts[..])?)?,
        Literal::Range(start, stop, step) => py.get_type::<PyRange>().call1((start, stop, step))?,
        Literal::Torch(name) => torch(name)?,
        Literal::Device(name) => torch("device")?.call1((name,))?,
        Literal::Shape(sizes) => torch("Size")?.call1((sizes,))?,
    })
}

/// Whether a value is this literal, of which `constant` is the Python form.
pub(crate) fn equals(value: &Obj, literal: &Literal, constant: &Obj) -> bool {
    if value.is(constant) {
        return true;
    }
    if value.get_type_ptr() != constant.get_type_ptr() {
        return false;
    }
    match (literal, value.cast::<PyTuple>(), constant.cast::<PyTuple>()) {
        (Literal::Tuple(literals), Ok(items), Ok(constants)) => {
            let mut triples = items.as_slice().iter().zip(literals).zip(constants.as_slice());
            items.len() == literals.len() && triples.all(|((item, literal), constant)| equals(item, literal, constant))
        }
        (Literal::Int(number), ..) => exact_int(value) == Some(*number),
        (Literal::Str(_) | Literal::Bytes(_) | Literal::Device(_), ..) => value.eq(constant).unwrap_or(false),
        _ => literal_of(value).as_ref() == Some(literal),
    }
}
