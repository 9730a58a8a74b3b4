//! A frame between plans.

use std::sync::Arc;

use pyo3::exceptions::{PyBaseException, PyRuntimeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};
use stoker_cpython::instr::{Decoded, Instr, Label, Located, Test, UnaryOp};
use stoker_cpython::{Obj, Suspended, call_from, decode, live_at, run_snippet};
use stoker_ir::plan::Entry;

pub(crate) struct Frame<'py> {
    pub state: Suspended<'py>,
    pub decoded: Arc<Decoded>,
    /// Locals that will not be read again, by slot. They last as long as in CPython, since one may own a lock or a file.
    dead: Vec<Option<Obj<'py>>>,
}

#[pyfunction]
fn raise_again(exception: Obj<'_>) -> PyResult<()> {
    Err(PyErr::from_value(exception))
}

impl<'py> Frame<'py> {
    pub fn new(
        function: Obj<'py>,
        at: Label,
        locals: Vec<Option<Obj<'py>>>,
        stack: Vec<Option<Obj<'py>>>,
    ) -> PyResult<Frame<'py>> {
        let code = function.getattr(intern!(function.py(), "__code__"))?;
        let decoded = decode(&code)?;
        if at as usize >= decoded.instrs.len() || locals.len() != decoded.slots.len() {
            return Err(PyValueError::new_err("its position or locals do not fit its code"));
        }
        Ok(Frame { dead: vec![None; locals.len()], state: Suspended { function, code, at, locals, stack }, decoded })
    }

    pub fn py(&self) -> Python<'py> {
        self.state.code.py()
    }

    pub fn current(&self) -> Located {
        self.decoded.instrs[self.state.at as usize]
    }

    pub fn push(&mut self, value: Obj<'py>) {
        self.state.stack.push(Some(value));
    }

    pub fn pop(&mut self) -> PyResult<Obj<'py>> {
        self.state.stack.pop().flatten().ok_or_else(bad_stack)
    }

    /// The position in the stack of the entry at this depth, counting from 1 at the top.
    pub fn position(&self, depth: u32) -> PyResult<usize> {
        self.state.stack.len().checked_sub(depth as usize).ok_or_else(bad_stack)
    }

    pub fn peek(&self, depth: u32) -> PyResult<Obj<'py>> {
        self.state.stack[self.position(depth)?].clone().ok_or_else(bad_stack)
    }

    /// Runs a snippet at the current line.
    pub fn run(&self, body: &str, operands: &[&Obj<'py>]) -> PyResult<Obj<'py>> {
        run_snippet(&self.state.function, self.current().line, body, operands)
    }

    /// Makes a call from the current line.
    pub fn call(&self, callee: &Obj<'py>, args: &[Obj<'py>]) -> PyResult<Obj<'py>> {
        call_from(&self.state.function, self.current().line, callee, args, &[])
    }

    /// Adds this frame to the traceback of an exception that comes out of a call.
    pub fn add_to_traceback(&self, error: PyErr) -> PyErr {
        let exception = error.into_value(self.py()).into_bound(self.py()).into_any();
        let raised = wrap_pyfunction!(raise_again, self.py()).and_then(|raise| self.call(&raise, &[exception]));
        raised.expect_err("it always raises")
    }

    /// Moves to the handler of the current instruction, or gives the exception back if there is none.
    pub fn catch(&mut self, error: PyErr) -> PyResult<()> {
        let located = self.current();
        let Some(handler) = located.handler else { return Err(error) };
        self.state.stack.truncate(handler.depth as usize);
        if handler.push_offset {
            self.push(PyInt::new(self.py(), located.offset.unwrap_or(0) / 2).into_any());
        }
        self.push(error.into_value(self.py()).into_bound(self.py()).into_any());
        self.state.at = handler.target;
        Ok(())
    }

    /// Whether a plan that starts at the current instruction would gain nothing over one that starts after it.
    pub fn is_at_plain_step(&self) -> bool {
        let instr_at = |label: Label| self.decoded.instrs.get(label as usize).map(|located| located.instr);
        let is_bool = || self.peek(1).is_ok_and(|top| top.is_exact_instance_of::<PyBool>());
        match self.current().instr {
            // No plan can start inside one of CPython's instructions, since CPython could not take its place.
            _ if self.current().offset.is_none() => true,
            // A plan would stop here at once, as its iterator comes from outside.
            _ if self.decoded.starts_turn(self.state.at) => true,
            Instr::Nop | Instr::Pop | Instr::StoreLocal(_) | Instr::Return => true,
            Instr::LoadLocal(_) | Instr::LoadConst(_) | Instr::LoadSmallInt(_) | Instr::LoadBuiltin(_) => {
                instr_at(self.state.at + 1) == Some(Instr::Return)
            }
            Instr::Jump(target) => target > self.state.at || self.decoded.starts_turn(target),
            Instr::JumpIf(Test::None | Test::NotNone, _) => true,
            Instr::JumpIf(..) | Instr::Unary(UnaryOp::Truth) => is_bool(),
            _ => false,
        }
    }

    /// What a plan for the rest of this frame is looked up by, and runs on.
    pub fn entry(&self) -> PyResult<(Entry, Vec<Obj<'py>>)> {
        let Suspended { function, code, at, locals, stack } = &self.state;
        let live = live_at(code, *at)?;
        let locals: Vec<Option<&Obj>> =
            locals.iter().zip(&*live).map(|(local, is_live)| local.as_ref().filter(|_| *is_live)).collect();
        let entry = Entry::Resume {
            at: *at,
            locals: locals.iter().map(Option::is_some).collect(),
            stack: stack.iter().map(Option::is_some).collect(),
        };
        let inputs = [function].into_iter().chain(locals.into_iter().flatten()).chain(stack.iter().flatten());
        Ok((entry, inputs.cloned().collect()))
    }

    /// Takes over the dead locals of the frame that a plan has advanced to this one.
    pub fn succeed(&mut self, earlier: Frame<'py>) -> PyResult<()> {
        let live = live_at(&earlier.state.code, earlier.state.at)?;
        let locals = earlier.state.locals.into_iter().zip(&*live).map(|(local, is_live)| local.filter(|_| !is_live));
        for (slot, (local, dead)) in locals.zip(earlier.dead).enumerate().take(self.dead.len()) {
            self.dead[slot] = local.or(dead).filter(|_| self.state.locals[slot].is_none());
        }
        Ok(())
    }

    /// Lets CPython run the rest.
    pub fn finish(self) -> PyResult<Obj<'py>> {
        // CPython hands a caught exception's traceback to `__exit__` without checking that there is one.
        if matches!(self.current().instr, Instr::PushHandled | Instr::ExitWithException)
            && let Ok(exception) = self.peek(1)?.cast_into::<PyBaseException>()
            && PyErr::from_value(exception.clone().into_any()).traceback(self.py()).is_none()
        {
            self.add_to_traceback(PyErr::from_value(exception.into_any())).into_value(self.py());
        }
        let Frame { state, dead: _kept_until_the_end, .. } = self;
        state.finish()
    }
}

fn bad_stack() -> PyErr {
    PyRuntimeError::new_err("stoker lost track of a frame's stack after a graph break")
}
