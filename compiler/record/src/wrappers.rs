//! Operators on wrapper subclasses: tensors with no data of their own, whose class says what each operator means.
//!
//! They are met where torch meets them, below autograd and autocast, so those need no special case. The code of a
//! user's class goes back to the interpreter, which guards it. That of torch's own classes runs for real. Either way
//! it ends in operators on stand-ins, which are recorded as usual.
//!
//! A wrapper has a *shell* on the tape: a name by which autograd's nodes can refer to it, with no value behind it.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use stoker_ir::graph::Arg;
use stoker_ir::operators::Trait;
use stoker_ir::{DType, Device, TensorType};
use stoker_torch::TensorRef;

use crate::arguments::{Operand, parse};
use crate::history::origins::{self, Maker, Origin};
use crate::nested::map_arguments;
use crate::schema::Schema;
use crate::session::Session;
use crate::torch::Context;
use crate::{Failure, Obj, TensorId, unsupported};

/// Stands in a call's arguments for one of the graph's objects.
#[pyclass(frozen, module = "stoker")]
pub struct ObjectAt(pub u32);

/// Whether this class is one of torch's own wrappers, or of the Functions that go with them.
pub fn is_torchs_own(class: &Obj<'_>) -> bool {
    const PACKAGES: [&str; 3] =
        ["torch.distributed.tensor", "torch.distributed._functional_collectives", "torch.nested."];
    let module = class.getattr(intern!(class.py(), "__module__")).and_then(|module| module.extract::<String>());
    module.is_ok_and(|module| PACKAGES.iter().any(|package| module.starts_with(package)))
}

pub fn is_wrapper(session: &Session, object: &Obj<'_>) -> bool {
    !session.torch.is_stand_in(object) && TensorRef::of(object).is_some_and(TensorRef::has_python_dispatch)
}

/// The stand-ins and wrappers in a call, in order.
fn tensors_in<'py>(
    session: &Session,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Result<Vec<Obj<'py>>, Failure> {
    let mut found = Vec::new();
    map_arguments(args, kwargs, &mut |object| {
        found.extend((session.torch.is_stand_in(object) || is_wrapper(session, object)).then(|| object.clone()));
        Ok(object.clone())
    })?;
    Ok(found)
}

/// A stand-in's name, or a wrapper's shell.
pub fn name_of(session: &Session, tensor: &Obj<'_>) -> Result<TensorId, Failure> {
    let mut tape = session.tape();
    match tape.find_with_shells(tensor) {
        Some(id) if tape.is_current(id) || !session.is_tracked(tensor) => Ok(id),
        Some(_) => unsupported("a tensor subclass whose history spans several graphs"),
        None => Ok(tape.add_shell(tensor, TensorType::contiguous(DType::Bool, Device::Cpu, Vec::new()))),
    }
}

/// Notes a call on torch's own wrappers that `run` makes, if autograd will give it a node.
pub fn with_origin<'py>(
    session: &Session,
    maker: Maker,
    arguments: &[Obj<'py>],
    run: impl FnOnce() -> Result<Obj<'py>, Failure>,
) -> Result<Obj<'py>, Failure> {
    let as_arg = |object: &Obj<'py>| match TensorRef::of(object) {
        Some(_) => name_of(session, object).map(|id| Arg::Tensor(Operand::of(&session.tape(), id))),
        None => Ok(Arg::None),
    };
    let args = arguments.iter().map(as_arg).collect::<Result<Vec<_>, _>>()?;
    let origin = arguments.first().map(|any| Origin::begin(session, any.py(), maker, &args, TensorId(u32::MAX)));
    let (origin, result) = (origin.transpose()?.flatten(), run()?);
    if let Some(origin) = origin {
        let results = tensors_in(session, &PyTuple::new(result.py(), [&result])?, None)?;
        results.iter().try_for_each(|tensor| name_of(session, tensor).map(drop))?;
        origin.end(session, result.py(), &results);
    }
    Ok(result)
}

/// Takes a call from the dispatch mode, if a wrapper is among its arguments.
pub fn handle<'py>(
    this: &Bound<'py, Session>,
    operator: &'static Schema,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Result<Option<Obj<'py>>, Failure> {
    let (py, session) = (this.py(), this.get());
    let tensors = tensors_in(session, args, kwargs)?;
    let wrappers: Vec<_> = tensors.iter().filter(|tensor| is_wrapper(session, tensor)).collect();
    let own = wrappers.iter().filter(|wrapper| is_torchs_own(&wrapper.get_type())).count();
    if wrappers.is_empty() {
        return Ok(None);
    }
    if operator.writes() {
        origins::settle(session, py)?;
    }
    let result = match own {
        0 => interpret(this, operator, args, kwargs, &tensors),
        _ if own < wrappers.len() => unsupported("an operator on both torch's tensor subclasses and another's"),
        // They move the real generator, to give each rank numbers of its own.
        _ if operator.is_random && !operator.id.has(Trait::GpuAttention) => unsupported("random numbers in a DTensor"),
        _ if operator.detaches() => delegate(this, operator, args, kwargs),
        _ => with_origin(session, Maker::OnSubclass, &tensors, || delegate(this, operator, args, kwargs)),
    };
    session.tape().call_has_effects = true;
    result.map(Some)
}

/// Runs the code of a wrapper's class, which makes no autograd nodes.
fn inside<T>(session: &Session, py: Python<'_>, run: impl FnOnce() -> T) -> PyResult<T> {
    let _untracked = session.torch.switch(py, "is_grad_enabled", "_set_grad_enabled", false)?;
    session.tape().open_wrappers += 1;
    let result = run();
    session.tape().open_wrappers -= 1;
    Ok(result)
}

/// Makes the call again, which the mode declines, so that torch hands it to the wrapper's class.
fn delegate<'py>(
    this: &Bound<'py, Session>,
    operator: &Schema,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Result<Obj<'py>, Failure> {
    let (py, session) = (this.py(), this.get());
    let _no_overrides = Context::enter(session.torch.native.bind(py).call_method0("DisableTorchFunctionSubclass")?)?;
    let written = args.iter().next().filter(|first| operator.writes() && is_wrapper(session, first));
    let layout = || written.as_ref().map(|it| it.call_method0("__tensor_flatten__")?.get_item(1)).transpose();
    let before = layout()?;
    session.tape().declines_next = true;
    let result = inside(session, py, || Session::record(this, || operator.object.bind(py).call(args, kwargs)))?;
    session.tape().declines_next = false;
    match before.zip(layout()?) {
        Some((before, after)) if before.ne(&after)? => unsupported("a write that changes how a tensor is sharded"),
        _ => result,
    }
}

fn interpret<'py>(
    this: &Bound<'py, Session>,
    operator: &'static Schema,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
    tensors: &[Obj<'py>],
) -> Result<Obj<'py>, Failure> {
    let (py, session) = (this.py(), this.get());
    let interpreter = session.interpreter(py)?;
    let makes_node = !operator.detaches() && tensors.iter().any(|tensor| session.is_tracked(tensor));
    let mut origin = None;
    if makes_node {
        if operator.writes() || tensors.iter().any(|it| is_wrapper(session, it) && session.is_tracked(it)) {
            return unsupported("a gradient for a wrapper subclass, or through a write with one");
        }
        // A second derivative makes this call again, on wrappers that the script derives from the program's own.
        let (args, kwargs) = map_arguments(args, kwargs, &mut |object| {
            if !is_wrapper(session, object) {
                return Ok(object.clone());
            }
            let derivation = interpreter.call_method1("derivation", (object,)).map_err(Failure::Raised)?;
            let mut tape = session.tape();
            tape.draft().objects.push(derivation.unbind());
            Ok(Bound::new(py, ObjectAt(tape.draft().objects.len() as u32 - 1))?.into_any())
        })?;
        let first_literal = session.tape().next_tensor();
        let parsed = parse(session, operator, &args, kwargs.as_ref())?;
        if parsed
            .iter()
            .any(|arg| matches!(arg, Arg::List(items) if items.iter().any(|it| matches!(it, Arg::Object(_)))))
        {
            return unsupported("a gradient through a list that holds a wrapper subclass");
        }
        origin = Origin::begin(session, py, Maker::Operator(operator), &parsed, first_literal)?;
    }
    let first_new = session.tape().next_tensor();
    let result = inside(session, py, || interpreter.call_method1("dispatch", (&operator.object, args, kwargs)))?;
    let result = result.map_err(Failure::Raised)?;
    if let Some(origin) = origin {
        let returned = if operator.returns.len() == 1 { vec![result.clone()] } else { result.extract()? };
        let is_new = |tensor: &Obj<'py>| session.tape().find(tensor).is_some_and(|id| id >= first_new);
        if !tensors_in(session, &PyTuple::new(py, &returned)?, None)?.iter().all(is_new) {
            return unsupported("a gradient for a wrapper subclass");
        }
        origin.end(session, py, &returned);
    }
    Ok(result)
}
