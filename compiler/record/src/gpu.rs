//! What differs for tensors on a GPU.

use pyo3::exceptions::PyNotImplementedError;
use pyo3::prelude::*;
use stoker_ir::Operator;
use stoker_ir::graph::Arg;
use stoker_ir::operators::parameters::*;
use stoker_ir::{Device, Size, TensorType};

use crate::arguments::{Operand, category, type_of};
use crate::numbers::{Number, to_python};
use crate::rules::{Call, Types};
use crate::schema::Schema;
use crate::session::Session;
use crate::{Failure, Obj, layout, unsupported};

/// The efficient kernel pads each head's log-sums to a multiple of this.
const SUMS_ALIGNMENT: i64 = 32;

/// The results of a fused attention kernel, or of its backward.
///
/// Their layouts, and the odd tensors beside them, change from one release of torch or cuDNN to the next. So `run`
/// tries the real kernel at the traced sizes, and each result's sizes are then put in terms of the arguments'.
///
/// Say the query is `[2, 3, s0, 16]`, and `s0` is 24 in this trace. The kernel returns an output of `[2, 3, 24, 16]` and
/// log-sums of `[2, 3, 32]`. Those match `[2, 3, s0, 16]` and `[2, 3, 32 * ceil(s0 / 32)]`, which so serve every length.
pub fn attention<'py>(
    session: &Session,
    operator: &Schema,
    args: &[Arg<Operand>],
    run: impl FnOnce(&[Arg<Operand>]) -> Result<Vec<Obj<'py>>, Failure>,
) -> Result<Types, Failure> {
    let unusual = || unsupported(format!("{} with these arguments", operator.id));
    let (Some(forms), Some(dropout)) =
        (likely_sizes(&Call::new(session, operator, args), operator.id), operator.position(DROPOUT_P))
    else {
        return unusual();
    };
    // With no dropout it draws nothing, so the program's generator stays where it is.
    let mut without_dropout = args.to_vec();
    without_dropout[dropout] = Arg::Real(0.0.into());

    let (symbols, mut types) = (&session.symbols, Vec::new());
    for (position, result) in run(&without_dropout)?.iter().enumerate() {
        let Some(found) = type_of(result) else {
            types.extend(result.is_none().then_some(None));
            continue;
        };
        let mut candidates = forms.get(position).into_iter().flatten();
        types.push(Some(match candidates.find(|sizes| symbols.hints(sizes) == symbols.hints(&found.sizes)) {
            Some(sizes) => {
                let mut innermost_first: Vec<usize> = (0..sizes.len()).rev().collect();
                innermost_first.sort_by_key(|dim| symbols.hint(&found.strides[*dim]));
                layout::ordered(&found, sizes.clone(), &innermost_first)
            }
            // Seeds and placeholders.
            None if symbols.hint(&found.numel()) <= 2 => found,
            None => return unusual(),
        }));
    }
    Ok(types)
}

/// For each result, the sizes that it may have.
fn likely_sizes(call: &Call<'_>, operator: Operator) -> Option<Vec<Vec<Vec<Size>>>> {
    let sizes = |name| call.tensor(name).map(|ty| ty.sizes.clone());
    let (query, value) = (sizes(QUERY)?, sizes(VALUE)?);
    let ([batch, heads, length, _], [.., width], false) = (&query[..], &value[..], call.flag(RETURN_DEBUG_MASK)) else {
        return None;
    };
    if call.has(GRAD_OUT) || call.has(GRAD_OUT_) {
        return Some([QUERY, KEY, VALUE, ATTN_BIAS].map(|operand| Vec::from_iter(sizes(operand))).into());
    }
    let per_head = |rest: &[Size]| [&[batch.clone(), heads.clone()], rest].concat();
    let sums = match operator {
        Operator::EfficientAttention => length.ceil_div(&SUMS_ALIGNMENT.into()) * SUMS_ALIGNMENT,
        _ => length.clone(),
    };
    let output = per_head(&[length.clone(), width.clone()]);
    let log_sums = vec![per_head(std::slice::from_ref(&sums)), per_head(&[sums, Size::ONE]), per_head(&[Size::ZERO])];
    Some(vec![vec![output], log_sums])
}

/// The numbers that a fused attention kernel returns among its tensors: the lengths of the query and of the key.
pub fn attention_lengths<'py>(
    session: &Session,
    py: Python<'py>,
    operator: &Schema,
    args: &[Arg<Operand>],
) -> Result<Vec<Obj<'py>>, Failure> {
    let call = Call::new(session, operator, args);
    let lengths = [QUERY, KEY].into_iter().filter_map(|name| call.tensor(name)?.sizes.get(2).cloned());
    lengths.map(|length| Ok(to_python(py, &session.symbols, &Number::Int(length))?)).collect()
}

/// The same arguments on the CPU, if some are indices on a GPU. A bad placeholder raises on the CPU, but on a GPU it
/// would be a device-side assert, which ends the program.
pub fn moved_to_cpu(args: &[Arg<TensorType>]) -> Option<Vec<Arg<TensorType>>> {
    let mut has_indices = false;
    let mut moved = |ty: &TensorType| {
        has_indices |= matches!(ty.device, Device::Cuda(_)) && category(ty.dtype) < 2;
        TensorType { device: Device::Cpu, ..ty.clone() }
    };
    let moved = args.iter().map(|arg| arg.map_tensors(&mut moved)).collect();
    has_indices.then_some(moved)
}

/// Whether an error of such a call says only that the CPU lacks the operator.
pub fn is_gpu_only(py: Python<'_>, error: &PyErr) -> bool {
    error.is_instance_of::<PyNotImplementedError>(py)
}
