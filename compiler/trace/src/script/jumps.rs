//! The script's side of branches and loops. What is added here follows the graph that is being recorded.

use pyo3::prelude::*;
use stoker_ir::script::{Action, Label, Make, Var};

use crate::known::address;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    pub fn new_var(&self) -> Var {
        self.effects.builder.borrow_mut().new_var()
    }

    pub fn new_label(&self) -> Label {
        Label(self.new_var().0)
    }

    pub fn place(&self, label: Label) {
        self.effects.builder.borrow_mut().current.push(Action::Label(label));
    }

    pub fn jump(&self, to: Label, unless: Option<&Obj<'py>>) -> PyResult<()> {
        let unless = unless.map(|condition| self.build(condition)).transpose()?;
        self.effects.builder.borrow_mut().current.push(Action::Jump { to, unless });
        Ok(())
    }

    pub fn assign_tuple(&self, var: Var, items: &[Obj<'py>]) -> PyResult<()> {
        let items = items.iter().map(|item| self.build(item)).collect::<PyResult<_>>()?;
        self.effects.builder.borrow_mut().current.push(Action::Let(var, Make::Tuple(items)));
        Ok(())
    }

    pub fn assign_call(&self, var: Var, callee: &Callee<'py>, args: &Args<'py>) -> PyResult<()> {
        let call = self.prepare_call(self.build_callee(callee)?, args)?;
        self.effects.builder.borrow_mut().current.push(Action::Let(var, call));
        Ok(())
    }

    /// Makes a call on a tensor that the traced code made, whose result stands for that tensor from then on.
    pub fn replace_tensor(&self, tensor: &Obj<'py>, callee: &Callee<'py>, args: &Args<'py>) -> PyResult<()> {
        let var = self.effects.builder.borrow_mut().tensor(self.recorder.export(tensor));
        self.assign_call(var, callee, args)?;
        // It may yet be given attributes.
        self.effects.builder.borrow_mut().built.remove(&address(tensor));
        self.end_graph()
    }

    /// Traces code that a call may run any number of times, or never. So it may change nothing but tensors.
    pub fn enclosed<T>(&self, trace: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let early_calls =
            || self.effects.builder.borrow().prelude.iter().filter(|action| **action == Action::Commit).count();
        let (built, scope) = (self.effects.builder.borrow().built.clone(), self.recorder.open_scope());
        let before = (self.write_count(), early_calls());
        let effects = self.effects.journal.borrow().effects.len();
        let result = trace().map_err(|error| match self.halted() {
            true => error,
            false => self.unsupported(breaks::TENSOR_OPERATION, "a branch or a loop's body raises an exception"),
        })?;
        // Blocks such as `no_grad` undo what they set.
        let is_setter = |callee: &Callee<'py>| match callee {
            Callee::Value(callee) => self.recorder.role(callee) == Some(stoker_record::Role::Setter),
            Callee::From { .. } | Callee::Global(..) => false,
        };
        let only_sets =
            self.effects.journal.borrow().effects.iter().skip(effects).all(|effect| is_setter(&effect.callee));
        if !only_sets || before != (self.write_count(), early_calls()) {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "a branch or a loop's body changes Python's state"));
        }
        self.recorded(self.recorder.close_scope(scope))?;
        self.effects.builder.borrow_mut().built = built;
        Ok(result)
    }
}
