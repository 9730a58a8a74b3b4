//! The types of an operator's results.
//!
//! A rule in Rust gives the sizes and strides, symbolically. Most rules leave the dtypes, and the errors that depend
//! on dtypes, to a *sample*: the real operator on tensors of at most two elements a dim, once for each signature.
//! Where there is no rule, or it declines, a *trial* runs the real operator at the traced sizes, and those become
//! guards. So every error that the user sees is eager's own. torch's meta kernels are never used: they import sympy.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyList, PyTuple};
use rustc_hash::FxHashMap;
use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Binds};
use stoker_ir::operators::Trait;
use stoker_ir::operators::parameters::{GENERATOR, UNSAFE};
use stoker_ir::{DType, Device, Size, TensorType};

use crate::arguments::{Operand, call_as, operands, to_object, type_of};
use crate::numbers::{Number, Symbols};
use crate::rules::{Call, Dtypes, Types, changing_fill_fits};
use crate::schema::{Returned, Schema};
use crate::session::Session;
use crate::{Failure, Obj, gpu, layout, unsupported};

/// By operator and arguments, the dtypes of the results, or `None` for an error.
pub type Samples = FxHashMap<(usize, Vec<Arg<TensorType>>), Option<Vec<Option<DType>>>>;

pub struct Inferred {
    /// The tensors that it returns, other than its arguments, with lists flattened.
    pub types: Types,
    pub binds: Vec<Binds>,
    pub by_rule: bool,
}

pub fn infer(session: &Session, py: Python<'_>, operator: &Schema, args: &[Arg<Operand>]) -> Result<Inferred, Failure> {
    // Autograd calls some backward operators even if no gradient has come, and they then return none.
    let lacks_gradient = matches!(args.first(), Some(Arg::None));
    if !lacks_gradient && let Some(inferred) = by_rule(session, py, operator, args)? {
        return Ok(inferred);
    }
    if operator.id.has(Trait::GpuAttention) {
        if lacks_gradient {
            return Ok(Inferred { types: vec![None; operator.returns.len()], binds: Vec::new(), by_rule: true });
        }
        let types = gpu::attention(session, operator, args, |args| {
            let hinted_type = |ty: &TensorType| {
                let all = |sizes: &[Size]| sizes.iter().map(|size| session.symbols.hint(size).into()).collect();
                Ok(TensorType { sizes: all(&ty.sizes), strides: all(&ty.strides), ..*ty })
            };
            let args = convert_all(args, &|number| Ok(hinted(&session.symbols, number)), &hinted_type)?;
            Ok(run(session, py, operator, &args)?.1)
        })?;
        return Ok(Inferred { types, binds: Vec::new(), by_rule: true });
    }
    if operator.returns.is_empty() && operator.mutated(args).is_empty() {
        return Ok(Inferred { types: Vec::new(), binds: Vec::new(), by_rule: false });
    }
    let results = trial(session, py, operator, args)?;
    if operator.sizes_depend_on_data(args) {
        return Err(Failure::DataDependent(format!("the sizes of the result of {} depend on data", operator.id)));
    }
    let mut types = Vec::new();
    for result in results {
        types.push(match type_of(&result) {
            Some(ty) => Some(layout::like(&session.symbols, &ty)),
            None if result.is_none() => None,
            None => return unsupported(format!("{} returns something other than a dense tensor", operator.id)),
        });
    }
    Ok(Inferred { types, binds: Vec::new(), by_rule: false })
}

fn by_rule(
    session: &Session,
    py: Python<'_>,
    operator: &Schema,
    args: &[Arg<Operand>],
) -> Result<Option<Inferred>, Failure> {
    let Some(rule) = operator.rule else { return Ok(None) };
    let first_new = session.symbols.int_count();
    let call = Call::new(session, operator, args);
    let is_usual = call.devices_agree() && changing_fill_fits(&call).is_some();
    let Some(mut types) = is_usual.then(|| (rule.types)(&call)).flatten() else { return Ok(None) };
    if rule.dtypes == Dtypes::Sampled {
        let Some(dtypes) = sample(session, py, operator, args)? else { return Ok(None) };
        if dtypes.len() != types.len() {
            return Ok(None);
        }
        for (ty, dtype) in types.iter_mut().zip(dtypes) {
            *ty = ty.take().zip(dtype).map(|(ty, dtype)| TensorType { dtype, ..ty });
        }
    }
    let mut binds = Vec::new();
    for sym in (first_new..session.symbols.int_count()).map(stoker_ir::Sym::new) {
        binds.extend(types.iter().enumerate().find_map(|(result, ty)| {
            let dim = ty.as_ref()?.sizes.iter().position(|size| size.as_sym() == Some(sym))?;
            Some(Binds::Dim { result, dim, sym })
        }));
    }
    Ok(Some(Inferred { types, binds, by_rule: true }))
}

/// Replaces each number and each tensor.
fn convert(
    arg: &Arg<Operand>,
    number: &dyn Fn(Number) -> Result<Number, Failure>,
    tensor: &dyn Fn(&TensorType) -> Result<TensorType, Failure>,
) -> Result<Arg<TensorType>, Failure> {
    let number = |given| {
        number(given).map(|number| match number {
            Number::Int(size) => Arg::Int(size),
            Number::Real(real) => Arg::Real(real),
            Number::Bool(_) => Arg::None,
        })
    };
    match arg {
        Arg::Tensor(operand) => tensor(&operand.ty).map(Arg::Tensor),
        Arg::Int(size) => number(Number::Int(size.clone())),
        Arg::Real(real) => number(Number::Real(real.clone())),
        _ => Ok(arg.map_tensors(&mut |operand| operand.ty.clone())),
    }
}

fn convert_all(
    args: &[Arg<Operand>],
    number: &dyn Fn(Number) -> Result<Number, Failure>,
    tensor: &dyn Fn(&TensorType) -> Result<TensorType, Failure>,
) -> Result<Vec<Arg<TensorType>>, Failure> {
    let one = |arg: &Arg<Operand>| match arg {
        Arg::List(items) => convert_all(items, number, tensor).map(Arg::List),
        _ => convert(arg, number, tensor),
    };
    args.iter().map(one).collect()
}

fn hinted(symbols: &Symbols, number: Number) -> Number {
    match number {
        Number::Int(size) => Number::Int(symbols.hint(&size).into()),
        Number::Real(real) => Number::Real(symbols.real_hint(&real).into()),
        Number::Bool(_) => number,
    }
}

fn sample(
    session: &Session,
    py: Python<'_>,
    operator: &Schema,
    args: &[Arg<Operand>],
) -> Result<Option<Vec<Option<DType>>>, Failure> {
    let symbols = &session.symbols;
    let hinted = |number| Ok(hinted(symbols, number));
    let shrunk = |ty: &TensorType| {
        let sizes = ty.sizes.iter().map(|size| symbols.hint(size).clamp(0, 2).into()).collect();
        Ok(TensorType::contiguous(ty.dtype, Device::Cpu, sizes))
    };
    let key = (operator.object.as_ptr() as usize, convert_all(args, &hinted, &shrunk)?);
    if let Some(known) = session.samples().get(&key) {
        return Ok(known.clone());
    }
    let dtypes = match run(session, py, operator, &key.1) {
        Ok((_, results)) => Some(results.iter().map(|result| type_of(result).map(|ty| ty.dtype)).collect()),
        Err(Failure::Raised(_)) => None,
        Err(failure) => return Err(failure),
    };
    session.samples().insert(key, dtypes.clone());
    Ok(dtypes)
}

/// The real operator's new results at the traced sizes, which the plan is then bound to.
pub fn trial<'py>(
    session: &Session,
    py: Python<'py>,
    operator: &Schema,
    args: &[Arg<Operand>],
) -> Result<Vec<Obj<'py>>, Failure> {
    let symbols = &session.symbols;
    let fixed = |number| match number {
        Number::Int(size) => fix(symbols, &size).map(Number::Int),
        _ => symbols.specialise(&number),
    };
    let fixed_type = |ty: &TensorType| {
        let all = |sizes: &[Size]| sizes.iter().map(|size| fix(symbols, size)).collect::<Result<_, _>>();
        Ok(TensorType { sizes: all(&ty.sizes)?, strides: all(&ty.strides)?, ..*ty })
    };
    let fixed_args = convert_all(args, &fixed, &fixed_type)?;
    let (objects, results) = run(session, py, operator, &fixed_args).map_err(|failure| match failure {
        // Its values may be to blame, unless a rule has already found the arguments wanting.
        Failure::Raised(error) if operator.rule.is_none() && !operands(args).is_empty() && !operator.is_view() => {
            Failure::Unsupported(format!("{} could not be tried on placeholder values: {error}", operator.id))
        }
        _ => failure,
    })?;
    for position in operator.mutated(args) {
        if let Arg::Tensor(before) = &fixed_args[position]
            && type_of(&objects[position]).is_none_or(|after| after.sizes != before.sizes)
        {
            return unsupported(format!("{} resizes one of its arguments", operator.id));
        }
    }
    Ok(results)
}

fn fix(symbols: &Symbols, size: &Size) -> Result<Size, Failure> {
    symbols.fix(size).map(Size::Const).ok_or_else(Failure::needs_value)
}

/// Gives the real arguments and the new results.
fn run<'py>(
    session: &Session,
    py: Python<'py>,
    operator: &Schema,
    args: &[Arg<TensorType>],
) -> Result<(Vec<Obj<'py>>, Vec<Obj<'py>>), Failure> {
    let (torch, generator) = (session.torch, operator.position(GENERATOR));
    if operator.is_random && generator.is_none() && !operator.id.has(Trait::GpuAttention) {
        return unsupported(format!("{} with these arguments, since trying it would move the generator", operator.id));
    }
    let _below = torch.below_autograd();
    let call = |args: &[Arg<TensorType>], first: bool| -> PyResult<PyResult<_>> {
        // Zero is a good index and one a good divisor. LAPACK's pivots are 32 bits wide, and count from one.
        let value = |dtype| i64::from(if first { dtype != DType::I64 } else { dtype != DType::I32 });
        let mut device = Device::Cpu;
        let mut objects = Vec::new();
        for arg in args {
            objects.push(to_object(py, &session.symbols, arg, &mut |ty| match ty {
                Some(ty) => {
                    device = ty.device;
                    let tensor = torch.filled(py, &session.symbols, ty, value(ty.dtype))?;
                    if !first && ty.dtype.is_float() && ty.dtype.fits_kernels() && ty.sizes.len() > 1 {
                        // A matrix of ones is singular.
                        tensor.call_method1("diagonal", (0, -2, -1))?.call_method1("fill_", (2,))?;
                    }
                    Ok(tensor)
                }
                None => Ok(py.None().into_bound(py)),
            })?);
        }
        // Skips a check that the lengths of the segments add up. Zeros are safe without it.
        if let (true, Operator::SegmentReduce, Some(position)) = (first, operator.id, operator.position(UNSAFE)) {
            objects[position] = PyBool::new(py, true).to_owned().into_any();
        }
        if let Some(position) = generator {
            let device = if device == Device::Meta { Device::Cpu } else { device };
            objects[position] = torch.native.bind(py).call_method1("Generator", (torch.device(py, device)?,))?;
        }
        Ok(call_as(operator.object.bind(py), operator, objects.clone()).map(|result| (objects, result)))
    };
    let moved = gpu::moved_to_cpu(args).filter(|_| !operator.id.has(Trait::GpuAttention));
    let attempt = |first| match moved.as_ref().map(|on_cpu| call(on_cpu, first)).transpose()? {
        Some(Err(error)) if !gpu::is_gpu_only(py, &error) => Ok(Err(error)),
        _ => call(args, first),
    };
    let (objects, result) = match attempt(true)? {
        Ok(outcome) => outcome,
        Err(error) => attempt(false)?.map_err(|_| Failure::Raised(error))?,
    };
    Ok((objects, new_results(operator, result)?))
}

/// What a call returned, without its own arguments and with lists flattened.
pub fn new_results<'py>(operator: &Schema, result: Obj<'py>) -> PyResult<Vec<Obj<'py>>> {
    let parts = if operator.returns.len() > 1 { result.cast_into::<PyTuple>()?.iter().collect() } else { vec![result] };
    let mut flat = Vec::new();
    for (returned, part) in operator.returns.iter().zip(parts) {
        match returned {
            Returned::Tensor | Returned::Other => flat.push(part),
            Returned::List => flat.extend(part.extract::<Vec<Obj<'py>>>()?),
            Returned::Argument(_) => {}
        }
    }
    Ok(flat)
}

/// The inverse of [`new_results`].
pub fn assemble<'py>(
    session: &Session,
    py: Python<'py>,
    operator: &Schema,
    args: &[Arg<Operand>],
    new: Vec<Obj<'py>>,
) -> Result<Obj<'py>, Failure> {
    let count = |kind| operator.returns.iter().filter(|returned| **returned == kind).count();
    let is_attention = operator.id.has(Trait::GpuAttention);
    let mut numbers = if is_attention { gpu::attention_lengths(session, py, operator, args)? } else { Vec::new() };
    if count(Returned::List) > 1 || count(Returned::Other) > numbers.len() {
        return unsupported(format!("the kind of result that {} has", operator.id));
    }
    let list_length = new.len().saturating_sub(count(Returned::Tensor));
    let mut new = new.into_iter();
    let mut parts = Vec::new();
    for returned in &operator.returns {
        parts.push(match returned {
            Returned::Argument(position) => to_object(py, &session.symbols, &args[*position], &mut |operand| {
                Ok(operand.map_or(py.None().into_bound(py), |operand| session.tape().object(py, operand.id)))
            })?,
            Returned::Other => numbers.remove(0),
            Returned::List => PyList::new(py, new.by_ref().take(list_length).collect::<Vec<_>>())?.into_any(),
            _ => new.next().ok_or_else(|| Failure::Fault(format!("too few results for {}", operator.id)))?,
        });
    }
    Ok(match parts.len() {
        0 => py.None().into_bound(py),
        1 => parts.remove(0),
        _ => PyTuple::new(py, parts)?.into_any(),
    })
}
