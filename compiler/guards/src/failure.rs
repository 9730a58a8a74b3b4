//! A failed guard in words, with what was there when the plan was traced and what is there now.

use pyo3::prelude::*;
use pyo3::types::PyType;
use stoker_cpython::{Obj, code_hash, native_name, type_name};
use stoker_ir::Bindings;
use stoker_ir::guard::{Check, Literal, Path, TensorSpec};
use stoker_torch::TensorRef;

use crate::check::code_of;
use crate::describe::{self, Words, truth};
use crate::literal::literal_of;
use crate::objects;
use crate::program::Failure;

impl Failure {
    pub fn in_words<'py>(
        &self,
        words: &Words,
        found: &dyn Fn(Path) -> Option<Obj<'py>>,
        bindings: &Bindings,
    ) -> String {
        let path = |path: &Path| words.path(*path);
        match self {
            Failure::Check(position) => {
                let (at, check) = &words.guards.checks[*position];
                let (at, value) = (path(at), found(*at));
                let tensor = value.as_ref().and_then(TensorRef::of);
                match (check, &value, tensor) {
                    (Check::Tensor(spec), _, Some(tensor)) => tensor_change(&at, spec, tensor),
                    (_, Some(value), _) => format!("{at} was {}, and is now {}", words.check(check), now(check, value)),
                    (_, None, _) => format!("{at} was {}, and is now absent", words.check(check)),
                }
            }
            Failure::Gone(at) => format!("{} was present, and is now absent", path(at)),
            Failure::Same(first, second) => {
                format!("{} and {} were distinct, and are now the same object", path(first), path(second))
            }
            Failure::Overlap(first, second) => {
                format!("{} and {} now share memory, and one of them is written", path(first), path(second))
            }
            Failure::Deferred(size) => {
                format!("a size or stride was {size}, and no longer is{}", symbols(words, bindings))
            }
            Failure::Condition(position) => {
                format!("{} held, and no longer does{}", words.guards.conditions[*position], symbols(words, bindings))
            }
        }
    }
}

/// Where each symbol comes from, and its value now.
fn symbols(words: &Words, bindings: &Bindings) -> String {
    let mut sources = std::collections::BTreeMap::new();
    let mut note = |symbol: String, source: String, value: String| {
        sources.entry(symbol.clone()).or_insert_with(|| format!("; {symbol} is {source}, now {value}"));
    };
    for (path, check) in &words.guards.checks {
        match check {
            Check::BindInt(int) => note(int.to_string(), words.path(*path), bindings.ints[int.index()].to_string()),
            Check::BindReal(real) => {
                note(real.to_string(), words.path(*path), bindings.reals[real.index()].to_string())
            }
            Check::Tensor(spec) => {
                for (dim, size) in
                    spec.ty.sizes.iter().enumerate().filter_map(|(dim, size)| Some((dim, size.as_sym()?)))
                {
                    let source = format!("{}.shape[{dim}]", words.path(*path));
                    note(size.to_string(), source, bindings.ints[size.index()].to_string());
                }
            }
            _ => {}
        }
    }
    sources.into_values().collect()
}

fn tensor_change(at: &str, spec: &TensorSpec, tensor: TensorRef) -> String {
    let ty = &spec.ty;
    let change = |part: &str, old: &str, new: &str| format!("{at}.{part} was {old}, and is now {new}");
    let (true, Some(dtype), Some(device)) = (tensor.is_plain(), tensor.dtype(), tensor.device()) else {
        return format!("{at} was a plain dense tensor, and now is not");
    };
    let mut sizes = ty.sizes.iter().zip(tensor.sizes());
    let keeps_shape =
        ty.sizes.len() == tensor.sizes().len() && sizes.all(|(old, new)| old.as_const().is_none_or(|old| old == *new));
    let shapes = (format!("{:?}", ty.sizes), format!("{:?}", tensor.sizes()));
    let strides = (format!("{:?}", ty.strides), format!("{:?}", tensor.strides()));
    if dtype != ty.dtype {
        change("dtype", ty.dtype.name(), dtype.name())
    } else if device != ty.device {
        change("device", &describe::device(ty.device), &describe::device(device))
    } else if tensor.requires_grad() != spec.requires_grad {
        change("requires_grad", truth(spec.requires_grad), truth(tensor.requires_grad()))
    } else if let Some(offset) = spec.offset.filter(|offset| *offset != tensor.storage_offset()) {
        change("storage_offset()", &offset.to_string(), &tensor.storage_offset().to_string())
    } else if !keeps_shape {
        change("shape", &shapes.0, &shapes.1)
    } else if shapes.0 == shapes.1 {
        change("stride()", &strides.0, &strides.1)
    } else {
        let layout = |shape: &str, strides: &str| format!("{shape} with strides {strides}");
        change("shape", &layout(&shapes.0, &strides.0), &layout(&shapes.1, &strides.1))
    }
}

/// The value, in the terms of the check that it failed.
fn now(check: &Check, value: &Obj) -> String {
    let (py, pointer) = (value.py(), value.as_ptr());
    // SAFETY: the value is live, and a dict keeps its keys alive.
    let in_terms = unsafe {
        match check {
            Check::Len(_) | Check::LongerThan(_) => {
                objects::length(py, pointer).map(|length| format!("of length {length}"))
            }
            Check::Keys(_) => objects::keys(pointer).map(|keys| {
                let keys: Vec<String> = keys.iter().map(|key| name(&Borrowed::from_ptr(py, *key))).collect();
                format!("a dict with keys [{}]", describe::shortened(keys.join(", ")))
            }),
            // These are names.
            Check::Equals(expected) if expected.has_text() => literal_of(value).map(|name| describe::literal(&name)),
            Check::Is(_) => Some(format!("another: {}", summary(value))),
            Check::IsNot(_) => Some("that very object".to_owned()),
            _ => None,
        }
    };
    in_terms.unwrap_or_else(|| summary(value))
}

/// As [`name`], but it does not give text away.
fn summary(value: &Obj) -> String {
    let text = literal_of(value).filter(Literal::has_text);
    text.map_or_else(|| name(value), |text| describe::hashed(&stoker_ir::digest(&text)))
}

/// Like `repr`, but runs none of the user's code.
fn name(value: &Obj) -> String {
    let short = |name: String| name.trim_start_matches("builtins.").to_owned();
    literal_of(value)
        .map(|literal| describe::literal(&literal))
        .or_else(|| code_of(value).map(|code| describe::function(&code_hash(&code))))
        .or_else(|| native_name(value).map(short))
        .or_else(|| value.cast::<PyType>().ok().map(type_name))
        .unwrap_or_else(|| format!("an instance of {}", short(type_name(&value.get_type()))))
}
