//! Calls of operators, and how their returns become a node's results.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use stoker_ir::Operator;
use stoker_ir::graph::{Aten, Binds, Node, Value};
use stoker_torch::Obj;

use crate::Builder;
use crate::numbers::Symbol;
use stoker_tensors::aten::Argument;
use stoker_tensors::malformed;

enum Return {
    /// A written argument, handed back.
    Echo,
    Tensor,
    Tensors,
    Number,
}

impl Return {
    fn of(declared: &Obj<'_>) -> PyResult<Return> {
        let (alias, kind) = (declared.getattr("alias_info")?, declared.getattr("type")?.to_string());
        Ok(match (kind.contains("Tensor"), kind.starts_with("List")) {
            _ if !alias.is_none() && alias.getattr("is_write")?.is_truthy()? => Return::Echo,
            (true, true) => Return::Tensors,
            (true, false) => Return::Tensor,
            (false, _) => Return::Number,
        })
    }
}

impl<'py> Builder<'_, 'py> {
    pub(crate) fn operator(&mut self, op: &Aten, node: &Node) -> PyResult<Vec<Obj<'py>>> {
        let py = self.py;
        let twin = in_place_twin(py, self.torch, op.operator)?;
        let mutated = if twin.is_some() { &[0] } else { op.mutated.as_slice() };
        let overload = self.torch.operator(py, twin.unwrap_or(op.operator))?;
        let schema = overload.getattr("_schema")?;

        let (mut positional, keywords, mut made) = (Vec::new(), PyDict::new(py), Vec::new());
        for (position, (arg, declared)) in node.args.iter().zip(schema.getattr("arguments")?.try_iter()?).enumerate() {
            let (arg, declared) = (Argument::link(py, self.torch, arg, &mut |value| *value)?, declared?);
            let arg = self.argument(&arg, &mut mutated.contains(&position).then_some(&mut made))?;
            if !declared.getattr("kwarg_only")?.is_truthy()? {
                positional.push(arg);
            } else if !arg.is_none() || !declared.call_method0("has_default_value")?.is_truthy()? {
                keywords.set_item(declared.getattr("name")?, arg)?;
            }
        }
        let call = self.fx.call_method1("call_function", (overload, PyTuple::new(py, positional)?, keywords))?;

        let returns = schema.getattr("returns")?.try_iter()?.map(|declared| Return::of(&declared?));
        let returns = returns.collect::<PyResult<Vec<_>>>()?;
        let singles = made.len() + returns.iter().filter(|kind| matches!(kind, Return::Tensor)).count();
        let lists = returns.iter().filter(|kind| matches!(kind, Return::Tensors)).count();
        let list_length = node.results.len().saturating_sub(singles) / lists.max(1);
        let item = |of: &Obj<'py>, position: usize| self.python("operator", "getitem", (of, position));
        let mut numbers = Vec::new();
        for (position, kind) in returns.iter().enumerate() {
            let returned = || if returns.len() == 1 { Ok(call.clone()) } else { item(&call, position) };
            match kind {
                Return::Echo => {}
                Return::Tensor => made.push(returned()?),
                Return::Number => numbers.push(returned()?),
                Return::Tensors => {
                    let list = returned()?;
                    made.extend((0..list_length).map(|position| item(&list, position)).collect::<PyResult<Vec<_>>>()?);
                }
            }
        }
        self.bind_all(&op.binds, numbers, &made)?;
        Ok(made)
    }

    fn bind_all(&mut self, binds: &[Binds], numbers: Vec<Obj<'py>>, tensors: &[Obj<'py>]) -> PyResult<()> {
        let mut numbers = numbers.into_iter();
        let mut number = || numbers.next().ok_or_else(|| malformed("an operator returns no number to bind"));
        for bind in binds {
            let (symbol, node) = match *bind {
                // It may be a bool, which an operator would take for another type.
                Binds::Int(sym) => (Symbol::Int(sym), self.python("torch", "sym_int", (number()?,))?),
                Binds::Real(sym) => (Symbol::Real(sym), number()?),
                Binds::Dim { result, dim, sym } => {
                    (Symbol::Int(sym), self.aten(Operator::SymSizeInt, (&tensors[result], dim))?)
                }
            };
            self.bind(symbol, node);
        }
        Ok(())
    }

    /// With `written`, the operator gets copies of the tensors, which are added there.
    fn argument(&mut self, arg: &Argument<Value>, written: &mut Option<&mut Vec<Obj<'py>>>) -> PyResult<Obj<'py>> {
        match (arg, written.as_mut()) {
            (Argument::Constant(constant), _) => Ok(constant.bind(self.py).clone()),
            (Argument::Tensor(value), None) => self.value(*value),
            (Argument::Tensor(value), Some(copies)) => self.copy_of(*value).inspect(|copy| copies.push(copy.clone())),
            (Argument::Int(size), _) => self.size(size),
            (Argument::Real(real), _) => self.real(real),
            (Argument::Object(position), _) => Ok(self.objects[*position].clone()),
            (Argument::List(items), _) => {
                let items = items.iter().map(|item| self.argument(item, written)).collect::<PyResult<Vec<_>>>()?;
                Ok(PyList::new(self.py, items)?.into_any())
            }
        }
    }
}

/// The pure operators that torch derives from in-place ones, such as `copy` and `zero`, have no derivative.
fn in_place_twin(py: Python<'_>, torch: &stoker_torch::Torch, pure: Operator) -> PyResult<Option<Operator>> {
    let generated = torch.module(py).getattr("Tag")?.getattr("generated")?;
    let derived = pure == Operator::CopyFrom || torch.operator(py, pure)?.getattr("tags")?.contains(generated)?;
    Ok(derived.then(|| pure.in_place()).filter(|twin| torch.operator(py, twin).is_ok()))
}
