//! Hashes of code objects that are equal from one process to the next.

use std::hash::{BuildHasher, RandomState};

use blake3::Hasher;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyCode, PyComplex, PyFloat, PyFrozenSet, PyInt, PySlice, PyString, PyTuple};

use crate::{Obj, code_hash, minor_version};

const PARTS: [&str; 11] = [
    "co_argcount",
    "co_posonlyargcount",
    "co_kwonlyargcount",
    "co_flags",
    "co_code",
    "co_exceptiontable",
    "co_names",
    "co_varnames",
    "co_cellvars",
    "co_freevars",
    "co_consts",
];

/// The last `marshal` format in which the bytes do not depend on interning or reference counts.
const PLAIN_MARSHAL: i32 = 2;

pub fn of_code(code: &Obj) -> PyResult<[u8; 32]> {
    let mut hasher = Hasher::new();
    hasher.update(&[minor_version()]);
    add_attributes(&mut hasher, code, &PARTS)?;
    Ok(hasher.finalize().into())
}

pub fn unique() -> [u8; 32] {
    let random = [0, 1].map(|salt| RandomState::new().hash_one(salt).to_le_bytes());
    blake3::hash(random.as_flattened()).into()
}

fn add_attributes(hasher: &mut Hasher, object: &Obj, names: &[&str]) -> PyResult<()> {
    names.iter().try_for_each(|name| add(hasher, &object.getattr(*name)?))
}

fn add(hasher: &mut Hasher, constant: &Obj) -> PyResult<()> {
    if let Ok(tuple) = constant.cast_exact::<PyTuple>() {
        hasher.update(b"(").update(&tuple.len().to_le_bytes());
        tuple.iter().try_for_each(|item| add(hasher, &item))?;
    } else if let Ok(set) = constant.cast_exact::<PyFrozenSet>() {
        let hash_alone = |item: Obj| {
            let mut alone = Hasher::new();
            add(&mut alone, &item).map(|()| alone.finalize().into())
        };
        let mut items = set.iter().map(hash_alone).collect::<PyResult<Vec<[u8; 32]>>>()?;
        items.sort_unstable();
        hasher.update(b">").update(&items.len().to_le_bytes()).update(items.as_flattened());
    } else if constant.is_exact_instance_of::<PyCode>() {
        // Functions made from nested code take their names from it.
        add_attributes(hasher.update(b"c").update(&code_hash(constant)), constant, &["co_name", "co_qualname"])?;
    } else if constant.is_exact_instance_of::<PySlice>() {
        add_attributes(hasher.update(b":"), constant, &["start", "stop", "step"])?;
    } else if is_scalar(constant) {
        hasher.update(pyo3::marshal::dumps(constant, PLAIN_MARSHAL)?.as_bytes());
    } else {
        // Only `code.replace` puts other objects here, and their contents may change.
        hasher.update(&unique());
    }
    Ok(())
}

fn is_scalar(constant: &Obj) -> bool {
    constant.is_none()
        || constant.is(constant.py().Ellipsis())
        || constant.is_exact_instance_of::<PyString>()
        || constant.is_exact_instance_of::<PyInt>()
        || constant.is_exact_instance_of::<PyBool>()
        || constant.is_exact_instance_of::<PyFloat>()
        || constant.is_exact_instance_of::<PyComplex>()
        || constant.is_exact_instance_of::<PyBytes>()
}
