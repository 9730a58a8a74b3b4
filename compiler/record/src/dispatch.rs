//! What the dispatch mode does with each operator.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyTuple};
use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Aten, Binds, Effect, Graph, Op, Value, View};
use stoker_ir::operators::Shape;
use stoker_ir::operators::parameters::MEMORY_FORMAT;
use stoker_ir::{Cond, DType, Real, Size};
use stoker_torch::TensorRef;

use crate::arguments::{Operand, category, operands, parse, read_all, type_of};
use crate::history::origins::{self, Maker, Origin};
use crate::infer::{Inferred, assemble, trial};
use crate::numbers::{Number, eq, ge, le, ne, to_python};
use crate::rules::{self, Call, ViewRule, Viewed};
use crate::schema::{Kind, Schema};
use crate::session::Session;
use crate::tape::{Tape, WindowId};
use crate::{Failure, Obj, changing, custom, layout, mutation, unsupported, wrappers};

pub fn handle<'py>(
    this: &Bound<'py, Session>,
    operator: &'static Schema,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Result<Obj<'py>, Failure> {
    let (py, session) = (this.py(), this.get());
    if !std::mem::take(&mut session.tape().asks_what_is_saved) {
        return handle_alone(this, operator, args, kwargs);
    }
    let first_node = session.tape().draft().graph.nodes.len();
    let result = handle_alone(this, operator, args, kwargs)?;
    if !operator.detaches() {
        let saves = session.interpreter(py)?.call_method1("saves", (&operator.object, args, kwargs, &result));
        if saves.map_err(Failure::Raised)?.is_truthy()? {
            session.tape().interrupt_checkpoint(first_node);
        }
    }
    session.tape().asks_what_is_saved = true;
    Ok(result)
}

fn handle_alone<'py>(
    this: &Bound<'py, Session>,
    operator: &'static Schema,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Result<Obj<'py>, Failure> {
    let (py, session) = (this.py(), this.get());
    if session.has_met_wrappers() {
        if let Some(result) = wrappers::handle(this, operator, args, kwargs)? {
            return Ok(result);
        }
        if operator.is_composite && operator.id.is_aten() && session.tape().open_wrappers > 0 {
            return expand(this, operator, "CompositeImplicitAutograd", args, kwargs);
        }
    }
    if operator.id.is_collective() && matches!(operator.id.base(), "wait_tensor" | "_wrap_tensor_autograd") {
        return custom::awaited(session, &args.get_item(0)?);
    }
    if matches!(operator.kind, Kind::Refused) {
        return unsupported(format!("the operator {}", operator.id));
    }
    let writes = operator.writes();
    if writes && session.tape().open_lists == 0 {
        origins::settle(session, py)?;
    }
    let first_literal = session.tape().next_tensor();
    let mut parsed = parse(session, operator, args, kwargs)?;
    changing::restore(&mut session.tape().changing, operator, &mut parsed);
    if let Some(seen) = &mut session.tape().operands_seen {
        seen.extend(operands(&parsed).iter().map(|operand| operand.id));
    }
    // Lists that are written get a node for each tensor, just as from the operators that they expand to.
    let is_list = matches!(operator.kind, Kind::Foreach);
    let origin = if is_list && writes {
        None
    } else {
        Origin::begin(session, py, Maker::Operator(operator), &parsed, first_literal)?
    };
    let result = if is_list { expand_foreach(this, operator, args, kwargs)? } else { apply(this, operator, parsed)? };
    if let Some(origin) = origin {
        let returned =
            if operator.returns.len() == 1 { vec![result.clone()] } else { result.extract().unwrap_or_default() };
        origin.end(session, py, &returned);
    }
    Ok(result)
}

fn apply<'py>(
    this: &Bound<'py, Session>,
    operator: &'static Schema,
    args: Vec<Arg<Operand>>,
) -> Result<Obj<'py>, Failure> {
    let (py, session) = (this.py(), this.get());
    let stand_ins = |windows: Vec<WindowId>| -> PyResult<Vec<Obj<'py>>> {
        windows.into_iter().map(|window| Ok(session.stand_in(py, window)?.0)).collect()
    };
    let (args, new) = match operator.kind {
        Kind::Refused | Kind::Foreach => return Err(Failure::Fault(format!("{} cannot be applied", operator.id))),
        // C++ that cannot take symbols asks for the sizes in this way.
        Kind::Compute if operator.id == Operator::Sizes => {
            let sizes = first(&args)?.ty.sizes.iter().map(|size| session.symbols.fix(size)).collect::<Option<Vec<_>>>();
            return Ok(PyTuple::new(py, sizes.ok_or_else(Failure::needs_value)?)?.into_any());
        }
        Kind::Item => return item(session, py, first(&args)?),
        Kind::SameSize => return same_size(session, py, &args),
        Kind::Custom => {
            let inferred = custom::infer(this, operator, &args)?;
            let is_predicting = session.tape().is_predicting;
            let values = if is_predicting {
                let mut tape = session.tape();
                inferred.types.into_iter().map(|ty| ty.map(|ty| tape.draft().graph.add_value(ty))).collect()
            } else {
                record(session, py, operator, &args, inferred)?
            };
            (args, new_tensors(session, py, values)?)
        }
        Kind::Compute if std::mem::take(&mut session.tape().next_clone_aliases) => {
            let window = session.tape().window_of(first(&args)?.id);
            (args, stand_ins(vec![window])?)
        }
        Kind::Compute if operator.id == Operator::AsStridedScatter => {
            let values = mutation::scatter_strided(session, py, operator, &args)?;
            (args, new_tensors(session, py, values)?)
        }
        Kind::Compute => {
            let (canonical, args) = canonical(py, operator, args)?;
            let values = mutation::compute(session, py, canonical, &args)?;
            let new = new_tensors(session, py, values)?;
            if operator.id == Operator::CloneTensor && may_stand_for_view(session, operator, &args) {
                note_maybe_shared(session, first(&args)?, &new[0]);
            }
            (args, new)
        }
        Kind::View(rule) => {
            let windows = views(session, py, operator, rule, &args)?;
            (args, stand_ins(windows)?)
        }
        Kind::UnsafeView(rule) => {
            let windows = views(session, py, operator, Some(rule), &args)?;
            let values = windows.into_iter().map(|window| Some(session.tape().read(window))).collect();
            let (new, source) = (new_tensors(session, py, values)?, first(&args)?);
            let storage = session.tape().storage_of(source.id);
            if session.tape().storage(storage).maybe_shared.is_some() {
                new.iter().for_each(|new| note_maybe_shared(session, source, new));
            }
            (args, new)
        }
        Kind::Restride(rule) => {
            let windows = views(session, py, operator, Some(rule), &args)?;
            mutation::rebind(session, py, first(&args)?.id, windows[0])?;
            (args, Vec::new())
        }
        Kind::Resize => {
            mutation::resize(session, py, first(&args)?, &args[1..])?;
            (args, Vec::new())
        }
        Kind::Lazy(at_once) => {
            let window = eager_copy(session, at_once, first(&args)?)?;
            (args, stand_ins(vec![window])?)
        }
    };
    assemble(session, py, operator, &args, new)
}

fn first(args: &[Arg<Operand>]) -> Result<&Operand, Failure> {
    match args.first() {
        Some(Arg::Tensor(operand)) => Ok(operand),
        _ => unsupported("a number where only a tensor will do"),
    }
}

fn new_tensors<'py>(session: &Session, py: Python<'py>, values: Vec<Option<Value>>) -> PyResult<Vec<Obj<'py>>> {
    let tensor = |value: Option<Value>| match value {
        Some(value) => Ok(session.holding(py, value)?.0),
        None => Ok(py.None().into_bound(py)),
    };
    values.into_iter().map(tensor).collect()
}

/// Whether a `clone` may be that of `reshape` or `contiguous`, which had to guess that a late size is not 1.
fn may_stand_for_view(session: &Session, operator: &Schema, args: &[Arg<Operand>]) -> bool {
    let (symbols, call) = (&session.symbols, Call::new(session, operator, args));
    let is_late = |size: &Size| symbols.is_late(&Number::Int(size.clone()));
    !session.tape().in_backward
        && matches!(call.arg(MEMORY_FORMAT), Arg::Named(format) if format != "preserve_format")
        && call.first().is_some_and(|ty| ty.sizes.iter().any(is_late) && call.in_asked_format(ty).as_ref() != Some(ty))
}

fn note_maybe_shared(session: &Session, source: &Operand, copy: &Obj<'_>) {
    let mut tape = session.tape();
    let source = tape.storage_of(source.id);
    let original = *tape.storage_mut(source).maybe_shared.get_or_insert(source);
    if let Some(copy) = tape.find(copy).map(|copy| tape.storage_of(copy)) {
        tape.storage_mut(copy).maybe_shared = Some(original);
    }
}

/// Replaces autograd's private spellings by the public ones.
fn canonical(
    py: Python<'_>,
    operator: &'static Schema,
    mut args: Vec<Arg<Operand>>,
) -> Result<(&'static Schema, Vec<Arg<Operand>>), Failure> {
    let public = match operator.id {
        Operator::EfficientZeros => Operator::Zeros,
        Operator::UnsafeIndexTensor => Operator::IndexTensor,
        Operator::UnsafeIndexPut => Operator::IndexPut,
        Operator::IndexPutImplInPlace => {
            args.pop();
            Operator::IndexPutInPlace
        }
        // In training it ignores the running statistics, which the next step changes.
        Operator::BatchNormBackward if args[7] == Arg::Bool(true) => {
            args[3..5].fill(Arg::None);
            return Ok((operator, args));
        }
        _ => return Ok((operator, args)),
    };
    Ok((Schema::find(py, public)?, args))
}

/// Appends the call, and makes its writes. Gives its other results.
pub fn record(
    session: &Session,
    py: Python<'_>,
    operator: &Schema,
    args: &[Arg<Operand>],
    Inferred { types, mut binds, by_rule }: Inferred,
) -> Result<Vec<Option<Value>>, Failure> {
    let mutated = operator.mutated(args);
    let targets = operands(mutated.iter().map(|&position| &args[position]));
    let mut tape = session.tape();
    if operator.id.is_collective() {
        // Eager makes it again in the backward, and another rank may still be running eagerly.
        if tape.checkpoints.is_open() {
            return unsupported("a collective inside a checkpoint");
        }
        tape.collectives += 1;
    }
    let effect = match operator.kind {
        Kind::Custom if tape.in_backward && operator.id.is_collective() => Effect::Pure,
        Kind::Custom => Effect::Opaque,
        _ if operator.is_random => Effect::Random,
        // A gradient that nobody wants is not computed by eager either.
        _ if tape.in_backward => Effect::Pure,
        _ if !by_rule || rules::checks_values(&Call::new(session, operator, args)) => Effect::Checks,
        _ => Effect::Pure,
    };
    for bind in &mut binds {
        if let Binds::Dim { result, .. } = bind {
            *result += targets.len();
        }
    }
    let (values, untracked) = read_with_tracking(session, py, &mut tape, args);
    let types = targets.iter().map(|target| Some(target.ty.clone())).chain(types).collect();
    let mut results = tape.emit(Op::Aten(Aten { operator: operator.id, mutated, effect, binds }), values, types);
    let graph = &mut tape.draft().graph;
    let node = graph.nodes.len() - 1;
    graph.untracked.extend(untracked.into_iter().map(|value| (node, value)));
    let new = results.split_off(targets.len());
    for (target, value) in targets.iter().zip(results.into_iter().flatten()) {
        let window = tape.window_of(target.id);
        tape.write(window, value)?;
    }
    Ok(new)
}

/// The arguments' values, and those among them that autograd does not follow into this call.
fn read_with_tracking(
    session: &Session,
    py: Python<'_>,
    tape: &mut Tape,
    args: &[Arg<Operand>],
) -> (Vec<Arg<Value>>, Vec<Value>) {
    if tape.in_backward {
        return (read_all(tape, args), Vec::new());
    }
    let mut tracked = Vec::new();
    for operand in operands(args) {
        if session.is_tracked(&tape.object(py, operand.id)) {
            tracked.push((operand.id, tape.read_tensor(operand.id)));
        }
    }
    let mut untracked = Vec::new();
    let mut read = |operand: &Operand| {
        let mut value = tape.read_tensor(operand.id);
        if category(operand.ty.dtype) >= 2 && !tracked.iter().any(|(tensor, _)| *tensor == operand.id) {
            // As in `x * x.detach()`, where the two uses must be told apart.
            if tracked.iter().any(|(_, other)| *other == value) {
                value = tape.emit_view(View::Reshape, value, operand.ty.clone());
            }
            untracked.push(value);
        }
        value
    };
    (args.iter().map(|arg| arg.map_tensors(&mut read)).collect(), untracked)
}

fn views(
    session: &Session,
    py: Python<'_>,
    operator: &Schema,
    rule: Option<ViewRule>,
    args: &[Arg<Operand>],
) -> Result<Vec<WindowId>, Failure> {
    let (symbols, source) = (&session.symbols, first(args)?);
    let call = Call::new(session, operator, args);
    let viewed = match rule.and_then(|rule| rule(&call, source)) {
        Some(viewed) => viewed,
        None if operator.id.shape() == Shape::AsStrided => return unsupported("as_strided with these arguments"),
        None => tried_views(session, py, operator, source, args)?,
    };
    let mut tape = session.tape();
    let (whole, _) = tape.geometry(tape.storage(tape.storage_of(source.id)).whole);
    let mut windows = Vec::new();
    for Viewed { view, ty, offset } in viewed {
        if operator.id.shape() == Shape::AsStrided && !symbols.holds(eq(ty.numel(), 0)) {
            let end = (&offset + layout::span(&ty)) * ty.dtype.bytes() as i64;
            let inside = vec![ge(&offset, 0), le(end, layout::span(&whole) * whole.dtype.bytes() as i64)];
            if symbols.expect(Cond::All(inside)).is_none() {
                return unsupported("as_strided beyond the tensor that its argument is a view of");
            }
        }
        let window = tape.window_of(source.id);
        windows.push(tape.add_view(window, view, ty, offset));
    }
    Ok(windows)
}

fn tried_views(
    session: &Session,
    py: Python<'_>,
    operator: &Schema,
    source: &Operand,
    args: &[Arg<Operand>],
) -> Result<Vec<Viewed>, Failure> {
    let viewed = |result: &Obj<'_>| {
        let ty = type_of(result).filter(|ty| ty.dtype == source.ty.dtype)?;
        let offset = &source.offset + TensorRef::of(result)?.storage_offset();
        Some(Viewed { view: View::AsStrided { offset: offset.clone() }, ty, offset })
    };
    let found: Option<Vec<Viewed>> = trial(session, py, operator, args)?.iter().map(viewed).collect();
    match found {
        Some(found) if !matches!(operator.kind, Kind::Restride(_)) => Ok(found),
        _ => unsupported(format!("{} with these arguments", operator.id)),
    }
}

fn eager_copy(session: &Session, at_once: Operator, source: &Operand) -> Result<WindowId, Failure> {
    let mut tape = session.tape();
    let value = tape.read_tensor(source.id);
    let value = tape.emit_one(Op::pure(at_once), vec![Arg::Tensor(value)], layout::like(&session.symbols, &source.ty));
    let window = tape.add_storage(value);
    let (copy, source) = (tape.window(window).storage, tape.storage_of(source.id));
    tape.note_copy(copy, Some(source)).map(|()| window)
}

fn same_size<'py>(session: &Session, py: Python<'py>, args: &[Arg<Operand>]) -> Result<Obj<'py>, Failure> {
    let (left, right) = (&first(args)?.ty.sizes, &first(&args[1..])?.ty.sizes);
    let equal = Cond::All(left.iter().zip(right).map(|(left, right)| eq(left, right)).collect());
    let same = left.len() == right.len() && session.symbols.decide(&equal).ok_or_else(Failure::needs_value)?;
    Ok(PyBool::new(py, same).to_owned().into_any())
}

/// Code that skips layers at random asks `torch.rand([]) < rate` even when the rate is zero.
fn is_draw_below_zero(graph: &Graph, value: Value) -> bool {
    let maker = |value: Value| graph.nodes.iter().rfind(|node| node.results.contains(&Some(value)));
    let Some(test) = maker(value).filter(|node| node.calls(Operator::LtScalar)) else { return false };
    let is_zero = |rate: &Arg<Value>| match rate {
        Arg::Real(Real::Const(rate)) => rate.get() == 0.0,
        other => matches!(other, Arg::Int(Size::Const(0))),
    };
    matches!(&test.args[..], [Arg::Tensor(draw), rate]
        if is_zero(rate) && maker(*draw).is_some_and(|node| node.calls(Operator::Rand)))
}

/// A tensor's one element, as a Python number.
pub fn item<'py>(session: &Session, py: Python<'py>, source: &Operand) -> Result<Obj<'py>, Failure> {
    let symbols = &session.symbols;
    let mut tape = session.tape();
    let storage = tape.storage(tape.storage_of(source.id));
    if let (Some(flat), 0, Size::Const(offset)) = (&storage.constant, storage.version, &source.offset) {
        let (flat, whole) = (flat.bind(py).clone(), tape.geometry(storage.whole).0);
        if whole == layout::contiguous(&source.ty, whole.sizes.clone()) {
            let _below = session.torch.below_autograd();
            return Ok(flat.get_item(*offset)?.call_method0("item")?);
        }
    }
    let value = tape.read_tensor(source.id);
    if is_draw_below_zero(&tape.draft().graph, value) {
        return Ok(PyBool::new(py, false).to_owned().into_any());
    }
    let (binds, number) = match source.ty.dtype {
        _ if source.ty.device == stoker_ir::Device::Meta => return unsupported("the value of a meta tensor"),
        dtype if dtype.is_complex() || dtype == DType::U64 => {
            return unsupported(format!("a {} as a number", dtype.name()));
        }
        dtype if dtype.is_float() => {
            let sym = symbols.new_late_real();
            (Binds::Real(sym), Number::Real(Real::Sym(sym)))
        }
        DType::Bool => {
            let sym = symbols.new_late_int(0, 1);
            (Binds::Int(sym), Number::Bool(ne(sym, 0)))
        }
        _ => {
            let sym = symbols.new_late_int(i64::MIN, i64::MAX);
            (Binds::Int(sym), Number::Int(sym.into()))
        }
    };
    let op = Op::Aten(Aten { binds: vec![binds], ..Aten::pure(Operator::LocalScalarDense) });
    tape.emit(op, vec![Arg::Tensor(value)], Vec::new());
    Ok(to_python(py, symbols, &number)?)
}

/// Runs the kernel that loops over the lists, so that the graph gets operators that can be fused.
fn expand_foreach<'py>(
    this: &Bound<'py, Session>,
    operator: &Schema,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Result<Obj<'py>, Failure> {
    this.get().tape().open_lists += 1;
    let result = expand(this, operator, "CompositeExplicitAutograd", args, kwargs);
    this.get().tape().open_lists -= 1;
    result
}

/// Runs the kernel for this key, which calls other operators.
fn expand<'py>(
    this: &Bound<'py, Session>,
    operator: &Schema,
    key: &str,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Result<Obj<'py>, Failure> {
    let py = this.py();
    let key = this.get().torch.native.bind(py).getattr("DispatchKey")?.getattr(key)?;
    let args = PyTuple::new(py, [key].into_iter().chain(args).collect::<Vec<_>>())?;
    let kernel = operator.object.bind(py).getattr("_op_dk")?;
    Session::record(this, || kernel.call(args, kwargs))
}
