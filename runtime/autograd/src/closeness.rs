//! Compares tensors a piece at a time, so that their float64 copies stay small.

use pyo3::prelude::*;
use stoker_ir::{DType, Device};
use stoker_tensors::views::tensor;
use stoker_torch::{Obj, Torch};

const PIECE: i64 = 1 << 20;

pub fn has_values(object: &&Obj<'_>) -> bool {
    tensor(object).is_ok_and(|found| found.numel() > 0 && found.device() != Some(Device::Meta))
}

fn pieces<'py>(object: &Obj<'py>) -> PyResult<impl Iterator<Item = PyResult<Obj<'py>>> + use<'py>> {
    let wide = if tensor(object)?.dtype().is_some_and(DType::is_complex) { DType::C128 } else { DType::F64 };
    let wide = Torch::get(object.py())?.dtype_to_python(object.py(), wide);
    let pieces = object.call_method1("reshape", (-1,))?.call_method1("split", (PIECE,))?;
    Ok(pieces.try_iter()?.map(move |piece| piece?.call_method1("to", (&wide,))))
}

/// The largest magnitude that is finite.
pub fn largest(object: &Obj<'_>) -> PyResult<f64> {
    pieces(object)?.try_fold(0.0, |most: f64, piece| {
        let magnitudes = piece?.call_method0("abs")?.call_method1("nan_to_num", (0.0, 0.0, 0.0))?;
        Ok(most.max(magnitudes.call_method0("max")?.call_method0("item")?.extract()?))
    })
}

/// An absent tensor counts as zero.
pub fn agree(found: Option<&Obj<'_>>, wanted: Option<&Obj<'_>>, relative: f64, absolute: f64) -> PyResult<bool> {
    let Some(present) = found.or(wanted).filter(has_values) else { return Ok(true) };
    let module = Torch::get(present.py())?.module(present.py());
    let or_zeros = |side: Option<&Obj<'_>>| match side {
        Some(object) => Ok(object.clone().unbind()),
        None => module.call_method1("zeros_like", (present,)).map(Bound::unbind),
    };
    let (found, wanted) = (or_zeros(found)?.into_bound(present.py()), or_zeros(wanted)?.into_bound(present.py()));
    if tensor(&found)?.sizes() != tensor(&wanted)?.sizes() {
        return Ok(false);
    }
    for (found, wanted) in pieces(&found)?.zip(pieces(&wanted)?) {
        if !module.call_method1("allclose", (found?, wanted?, relative, absolute, true))?.is_truthy()? {
            return Ok(false);
        }
    }
    Ok(true)
}
