//! Swaps objects inside a call's arguments and results.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySlice, PyTuple};

use crate::{Failure, Obj, unsupported};

/// Deeper arguments mean nothing to torch, and may be cyclic.
const DEEPEST_ARGUMENT: usize = 130;

/// Objects that were swapped for a call, each with the one that it replaced.
pub type Swaps<'py> = Vec<(Obj<'py>, Obj<'py>)>;

pub type Arguments<'py> = (Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>);

type Leaves<'a, 'py> = &'a mut dyn FnMut(&Obj<'py>) -> Result<Obj<'py>, Failure>;

/// Applies `leaf` to everything in a call that is not a tuple, a list or a slice.
pub fn map_arguments<'py>(
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
    leaf: Leaves<'_, 'py>,
) -> Result<Arguments<'py>, Failure> {
    let args = map_leaves(args, leaf, 0)?.cast_into().map_err(PyErr::from)?;
    let Some(kwargs) = kwargs else { return Ok((args, None)) };
    let mapped = PyDict::new(args.py());
    for (keyword, value) in kwargs {
        mapped.set_item(keyword, map_leaves(&value, leaf, 0)?)?;
    }
    Ok((args, Some(mapped)))
}

/// Goes into tuples, lists and slices, and rebuilds only those in which something changed.
fn map_leaves<'py>(object: &Obj<'py>, leaf: Leaves<'_, 'py>, depth: usize) -> Result<Obj<'py>, Failure> {
    let py = object.py();
    let items: Vec<Obj<'py>> = if let Ok(tuple) = object.cast::<PyTuple>() {
        tuple.iter().collect()
    } else if let Ok(list) = object.cast::<PyList>() {
        list.iter().collect()
    } else if object.is_instance_of::<PySlice>() {
        ["start", "stop", "step"].into_iter().map(|name| object.getattr(name)).collect::<PyResult<_>>()?
    } else {
        return leaf(object);
    };
    if depth > DEEPEST_ARGUMENT {
        return unsupported(format!("an argument nested more than {DEEPEST_ARGUMENT} deep"));
    }
    let mapped = items.iter().map(|item| map_leaves(item, leaf, depth + 1)).collect::<Result<Vec<_>, _>>()?;
    Ok(if mapped.iter().zip(&items).all(|(new, old)| new.is(old)) {
        object.clone()
    } else if object.is_instance_of::<PyList>() {
        PyList::new(py, mapped)?.into_any()
    } else if object.is_instance_of::<PySlice>() {
        object.get_type().call1(PyTuple::new(py, mapped)?)?
    } else if object.get_type().module()?.to_str()?.starts_with("torch") {
        // `torch.Size` and the named results are made from one sequence.
        object.get_type().call1((mapped,))?
    } else {
        PyTuple::new(py, mapped)?.into_any()
    })
}

pub fn swapped_back<'py>(result: Obj<'py>, swaps: &Swaps<'py>) -> Result<Obj<'py>, Failure> {
    if swaps.is_empty() {
        return Ok(result);
    }
    let original = |object: &Obj<'py>| {
        swaps.iter().rev().fold(object.clone(), |now, (new, old)| if now.is(new) { old.clone() } else { now })
    };
    map_leaves(&result, &mut |object| Ok(original(object)), 0)
}
