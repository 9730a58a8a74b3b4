//! Operators of other libraries. Their `register_fake` function gives the types of their results.

use pyo3::prelude::*;
use stoker_ir::graph::Arg;

use crate::arguments::{Operand, call_as, to_object};
use crate::infer::{Inferred, new_results};
use crate::schema::Schema;
use crate::session::Session;
use crate::torch::Torch;
use crate::{Failure, Obj, layout, unsupported};

/// Given an operator's name as `library::name.overload`.
fn fake_of<'py>(name: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
    let registry = Torch::get(name.py())?.module(name.py()).getattr("_library")?.getattr("simple_registry")?;
    let kernel =
        registry.getattr("singleton")?.call_method1("find", (name,))?.getattr("fake_impl")?.getattr("kernel")?;
    if kernel.is_none() { Ok(None) } else { kernel.getattr("func").map(Some) }
}

/// Of a packet, or an overload alone.
pub fn overloads<'py>(callable: &Obj<'py>) -> PyResult<Vec<Obj<'py>>> {
    if callable.hasattr("_schema")? {
        return Ok(vec![callable.clone()]);
    }
    let names: Vec<String> = callable.call_method0("overloads")?.extract()?;
    names.iter().map(|name| callable.getattr(name)).collect()
}

/// Checks an overload or a packet before torch runs any of its kernels, which may be the user's Python.
pub fn admit(callable: &Obj<'_>, needs_grad: bool) -> Result<(), Failure> {
    let native = Torch::get(callable.py())?.native.bind(callable.py());
    for overload in overloads(callable)? {
        let name = overload.call_method0("name")?;
        if Schema::of(&overload)?.id.is_collective() && !needs_grad {
            continue;
        }
        if fake_of(&name)?.is_none() {
            return unsupported(format!("the operator {name}, which has no register_fake function"));
        }
        let expands =
            native.call_method1("_dispatch_has_kernel_for_dispatch_key", (&name, "CompositeImplicitAutograd"))?;
        if expands.is_truthy()? || overload.getattr("is_view")?.is_truthy()? {
            return unsupported(format!("the operator {name}, which is a composite or a view"));
        }
        let is_mutable = overload.getattr("_schema")?.getattr("is_mutable")?.is_truthy()?;
        if needs_grad && is_mutable {
            return unsupported(format!("the operator {name}, which writes, on tensors that require grad"));
        }
    }
    if needs_grad { Err(Failure::NeedsCallOut) } else { Ok(()) }
}

fn meta_kernel<'py>(py: Python<'py>, operator: &Schema) -> PyResult<Obj<'py>> {
    let key = Torch::get(py)?.native.bind(py).getattr("DispatchKey")?.getattr("Meta")?;
    py.import("functools")?.call_method1("partial", (operator.object.bind(py).getattr("_op_dk")?, key))
}

/// A plan waits for each collective at once, so waiting for the result of one does nothing.
pub fn awaited<'py>(session: &Session, tensor: &Obj<'py>) -> Result<Obj<'py>, Failure> {
    let tape = session.tape();
    let window = tape.find(tensor).filter(|id| tape.position_of_input(*id).is_none()).map(|id| tape.window_of(id));
    drop(tape);
    match window {
        Some(window) => Ok(session.stand_in(tensor.py(), window)?.0),
        None => unsupported("waiting for a collective that was started outside the graph"),
    }
}

pub fn infer(this: &Bound<'_, Session>, operator: &Schema, args: &[Arg<Operand>]) -> Result<Inferred, Failure> {
    let (py, session) = (this.py(), this.get());
    let fake = match operator.id.is_collective() {
        true => Some(meta_kernel(py, operator)?),
        false => fake_of(&operator.object.bind(py).call_method0("name")?)?,
    };
    let Some(fake) = fake else {
        return unsupported(format!("the operator {}, which has no register_fake function", operator.id));
    };
    session.tape().flush_assertions();
    let (nodes, ints) = (session.tape().draft().graph.nodes.len(), session.symbols.int_count());
    // It works on tensors of its own, so that all it does can be dropped.
    let mut objects = Vec::new();
    for arg in args {
        objects.push(to_object(py, &session.symbols, arg, &mut |operand| match operand {
            Some(operand) => Ok(session.placeholder(py, operand.ty.clone())?.0),
            None => Ok(py.None().into_bound(py)),
        })?);
    }
    let result = Session::record(this, || call_as(&fake, operator, objects)).map_err(|failure| {
        Failure::Unsupported(format!("the register_fake function of {} failed: {failure}", operator.id))
    })?;
    let mut tape = session.tape();
    tape.flush_assertions();
    tape.draft().graph.untracked.retain(|(node, _)| *node < nodes);
    tape.draft().graph.unseen_writes.retain(|write| write.node < nodes);
    let dropped = tape.draft().graph.nodes.split_off(nodes);
    if session.symbols.int_count() != ints {
        return Err(Failure::DataDependent(format!("the sizes of the result of {} depend on data", operator.id)));
    }
    let assertions = dropped.into_iter().filter(|node| matches!(node.op, stoker_ir::graph::Op::Assert(_)));
    tape.draft().graph.nodes.extend(assertions);
    let mut types = Vec::new();
    for result in new_results(operator, result)? {
        types.push(match tape.find(&result) {
            Some(tensor) => Some(layout::like(&session.symbols, &Operand::of(&tape, tensor).ty)),
            None if result.is_none() => None,
            None => return unsupported(format!("{} returns something other than tensors", operator.id)),
        });
    }
    Ok(Inferred { types, binds: Vec::new(), by_rule: false })
}
