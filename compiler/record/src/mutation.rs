//! Operators that write: in place, into `out` arguments, or to a tensor's sizes.

use pyo3::prelude::*;
use stoker_ir::Operator;
use stoker_ir::graph::Op;
use stoker_ir::graph::{Arg, Value, View};
use stoker_ir::operators::parameters::{SIZE, STORAGE_OFFSET, STRIDE};
use stoker_ir::{Cond, Size, TensorType};
use stoker_torch::TensorRef;

use crate::arguments::{Operand, category, operands};
use crate::dispatch::record;
use crate::infer::{infer, trial};
use crate::layout::{self, Format};
use crate::numbers::{Symbols, eq, ge, le, lt};
use crate::rules::Call;
use crate::schema::Schema;
use crate::session::Session;
use crate::tape::WindowId;
use crate::{Failure, TensorId, unseen, unsupported};

/// Records any ATen operator that is not a view, and gives its new results.
pub fn compute(
    session: &Session,
    py: Python<'_>,
    operator: &Schema,
    args: &[Arg<Operand>],
) -> Result<Vec<Option<Value>>, Failure> {
    let mutated = operator.mutated(args);
    let targets = operands(mutated.iter().map(|&position| &args[position]));
    targets.iter().try_for_each(|target| check_overlap(session, operator, target, args))?;
    let unseen: Vec<_> = targets.iter().filter_map(|target| unseen::start(session, py, operator, target)).collect();
    let twin = if targets.is_empty() { None } else { operator.functional_twin(py)? };
    let results = match twin {
        Some(twin) => through_twin(session, py, operator, twin, args, &targets).map(|()| Vec::new())?,
        None => record(session, py, operator, args, infer(session, py, operator, args)?)?,
    };
    unseen.into_iter().for_each(|write| write.finish(session));
    Ok(results)
}

/// ATen would count an explicit offset from the start of whatever buffer the operand ends up in.
pub fn scatter_strided(
    session: &Session,
    py: Python<'_>,
    operator: &Schema,
    args: &[Arg<Operand>],
) -> Result<Vec<Option<Value>>, Failure> {
    let (symbols, call) = (&session.symbols, Call::new(session, operator, args));
    let ([Arg::Tensor(base), Arg::Tensor(source), ..], Some(offset)) = (args, call.size(STORAGE_OFFSET)) else {
        return compute(session, py, operator, args);
    };
    let offset = offset - &base.offset;
    let window = call.lengths(SIZE).zip(call.lengths(STRIDE)).filter(|(sizes, strides)| sizes.len() == strides.len());
    let suits = |ty: &TensorType| {
        layout::is_dense(symbols, &base.ty)
            && same_sizes(symbols, &ty.sizes, &source.ty.sizes)
            && !layout::overlaps_itself(symbols, ty)
            && symbols.holds(Cond::All(vec![ge(&offset, 0), le(&offset + layout::span(ty), base.ty.numel())]))
    };
    let Some(ty) = window.map(|(sizes, strides)| TensorType { sizes, strides, ..base.ty }).filter(suits) else {
        return unsupported("as_strided_scatter with these arguments");
    };
    let mut tape = session.tape();
    let (old, new) = (tape.read_tensor(base.id), tape.read_tensor(source.id));
    let whole = tape.add_storage(old);
    let window = tape.add_view(whole, View::AsStrided { offset: offset.clone() }, ty.clone(), offset);
    let replaced = tape.read(window);
    let new = tape.emit_copy(replaced, new, layout::like(symbols, &ty));
    tape.write(window, new)?;
    Ok(vec![Some(tape.read(whole))])
}

/// Eager rejects these writes, or gives a result that depends on the order of its loops.
fn check_overlap(session: &Session, operator: &Schema, target: &Operand, args: &[Arg<Operand>]) -> Result<(), Failure> {
    let (symbols, tape) = (&session.symbols, session.tape());
    if layout::overlaps_itself(symbols, &target.ty) {
        return unsupported("a write to a tensor whose elements share memory");
    }
    let storage = tape.storage_of(target.id);
    for other in operands(args).into_iter().filter(|other| tape.storage_of(other.id) == storage) {
        let same = other.ty == target.ty && other.offset == target.offset;
        let is_addend =
            matches!(&args[0], Arg::Tensor(first) if std::ptr::eq(first, other)) && operator.adds_to_first();
        if std::ptr::eq(other, target)
            || same && (operator.is_pointwise || operator.id == Operator::CopyInPlace || is_addend)
        {
            continue;
        }
        if may_meet(symbols, target, other) {
            return unsupported(format!("{} on tensors that overlap in memory", operator.id));
        }
    }
    Ok(())
}

/// False if the two lie apart, as wholes or within each stretch that one of the target's strides steps over.
fn may_meet(symbols: &Symbols, target: &Operand, other: &Operand) -> bool {
    if target.ty.dtype.bytes() != other.ty.dtype.bytes() {
        return true;
    }
    let apart_within = |period: Option<&Size>| {
        let bounds = |operand: &Operand| {
            let is_inner = |stride: &Size| period.is_none_or(|period| !symbols.holds(eq(stride.modulo(period), 0)));
            let inner = operand.ty.sizes.iter().zip(&operand.ty.strides).filter(|(_, stride)| is_inner(stride));
            let start = period.map_or(operand.offset.clone(), |period| operand.offset.modulo(period));
            (inner.fold(start.clone(), |last, (size, stride)| last + (size - 1) * stride), start)
        };
        let ((a_last, a_start), (b_last, b_start)) = (bounds(target), bounds(other));
        period.is_none_or(|period| symbols.holds(Cond::All(vec![lt(&a_last, period), lt(&b_last, period)])))
            && symbols.holds(Cond::Any(vec![lt(&a_last, b_start), lt(&b_last, a_start)]))
    };
    let is_empty = |operand: &Operand| symbols.holds(eq(operand.ty.numel(), 0));
    let periods = target.ty.strides.iter().filter(|stride| symbols.hint(stride) > 1);
    !(is_empty(target) || is_empty(other) || periods.map(Some).chain([None]).any(apart_within))
}

fn through_twin(
    session: &Session,
    py: Python<'_>,
    operator: &Schema,
    twin: &Schema,
    args: &[Arg<Operand>],
    targets: &[&Operand],
) -> Result<(), Failure> {
    let symbols = &session.symbols;
    let inputs = &args[..twin.parameters.len()];
    let has_out = inputs.len() < args.len();
    let mut inferred = infer(session, py, twin, inputs)?;
    let mut resized = Vec::new();
    for (target, ty) in targets.iter().zip(&mut inferred.types) {
        let converts = |ty: &TensorType| {
            let widens = category(ty.dtype) <= category(target.ty.dtype);
            ty.dtype == target.ty.dtype || widens && (twin.is_pointwise || twin.accumulates())
        };
        let resizes = has_out && target.ty.sizes.contains(&Size::ZERO);
        let fits = |ty: &&mut TensorType| converts(ty) && (resizes || same_sizes(symbols, &ty.sizes, &target.ty.sizes));
        let Some(ty) = ty.as_mut().filter(fits) else {
            return match trial(session, py, operator, args) {
                Ok(_) => unsupported(format!("{} into a tensor of another size or dtype", operator.id)),
                Err(failure) => Err(failure),
            };
        };
        resized.push(resizes && ty.sizes != target.ty.sizes);
        if !resizes && ty.dtype == target.ty.dtype {
            *ty = layout::like(symbols, &target.ty);
        }
    }
    let values = record(session, py, twin, inputs, inferred)?;
    for ((target, value), resized) in targets.iter().zip(values.into_iter().flatten()).zip(resized) {
        let mut tape = session.tape();
        let (window, ty) = (tape.window_of(target.id), tape.draft().graph.ty(value).clone());
        let value = if ty.dtype == target.ty.dtype {
            value
        } else if resized {
            return unsupported(format!("{} into an empty tensor of another dtype", operator.id));
        } else {
            let old = tape.read(window);
            tape.emit_copy(old, value, layout::like(symbols, &target.ty))
        };
        if resized {
            let window = tape.add_storage(value);
            drop(tape);
            replace_memory(session, py, target, window)?;
        } else {
            tape.write(window, value)?;
        }
    }
    Ok(())
}

fn same_sizes(symbols: &Symbols, left: &[Size], right: &[Size]) -> bool {
    left.len() == right.len() && left.iter().zip(right).all(|(left, right)| symbols.expect(eq(left, right)).is_some())
}

/// Makes a stand-in mean another window.
pub fn rebind(session: &Session, py: Python<'_>, tensor: TensorId, window: WindowId) -> Result<(), Failure> {
    let mut tape = session.tape();
    if tape.window_of(tensor) == window {
        // Autograd gives the tensor a new history all the same.
        let is_input = tape.draft().inputs.iter().any(|input| input.stand_in == tensor);
        if is_input && session.is_tracked(&tape.object(py, tensor)) {
            return unsupported("changing the sizes of an input that requires grad in place");
        }
        return Ok(());
    }
    let (object, (ty, offset)) = (tape.object(py, tensor), tape.geometry(window));
    let (storage, has_history) =
        (tape.storage_of(tensor), TensorRef::of(&object).is_some_and(TensorRef::requires_grad));
    tape.check_write_for_views(storage)?;
    if tape.draft().inputs.iter().any(|input| input.stand_in == tensor) {
        if has_history || offset != Size::ZERO {
            return unsupported("changing the strides of an input that requires grad, or its offset");
        }
        // The guard on written tensors also rules out that it is another input under a second name.
        let family = tape.storage(storage).family;
        tape.written.insert(family);
    }
    if !tape.checkpoints.is_open() {
        let family = tape.storage(storage).family;
        tape.checkpoints.note_write(family);
    }
    tape.rebind(tensor, window);
    tape.note_change(storage);
    drop(tape);
    Ok(session.torch.restride(&object, &session.symbols, &ty, &offset)?)
}

/// Grows an empty tensor. Eager would reuse the memory of one that is a view.
fn replace_memory(session: &Session, py: Python<'_>, target: &Operand, window: WindowId) -> Result<(), Failure> {
    let tape = session.tape();
    let storage = tape.storage(tape.storage_of(target.id));
    if storage.input.is_some() || !tape.window(storage.whole).ty.sizes.contains(&Size::ZERO) {
        return unsupported("resizing a view, or a tensor that was made outside the graph");
    }
    drop(tape);
    rebind(session, py, target.id, window)
}

/// `resize_` and `resize_as_`, given the arguments after the target.
pub fn resize(session: &Session, py: Python<'_>, target: &Operand, args: &[Arg<Operand>]) -> Result<(), Failure> {
    let symbols = &session.symbols;
    let size = |arg: &Arg<Operand>| match arg {
        Arg::Int(size) if symbols.expect(ge(size, 0)).is_some() => Some(size.clone()),
        _ => None,
    };
    let sizes = match args {
        [Arg::List(sizes), Arg::None] => sizes.iter().map(size).collect(),
        [Arg::Tensor(model), Arg::None] => Some(model.ty.sizes.clone()),
        _ => None,
    };
    let Some(sizes) = sizes else { return unsupported("resizing with these arguments") };
    if sizes == target.ty.sizes {
        return Ok(());
    }
    let ty = layout::contiguous(&target.ty, sizes);
    let mut tape = session.tape();
    if symbols.holds(eq(ty.numel(), target.ty.numel())) && layout::is_in_format(symbols, &target.ty, Format::Contiguous)
    {
        let source = tape.window_of(target.id);
        let window = tape.add_view(source, View::Reshape, ty, target.offset.clone());
        drop(tape);
        return rebind(session, py, target.id, window);
    }
    let sizes = Arg::List(ty.sizes.iter().cloned().map(Arg::Int).collect());
    let args = vec![sizes, Arg::DType(ty.dtype), Arg::None, Arg::Device(ty.device), Arg::None, Arg::None];
    let value = tape.emit_one(Op::pure(Operator::Empty), args, ty);
    let window = tape.add_storage(value);
    drop(tape);
    replace_memory(session, py, target, window)
}
