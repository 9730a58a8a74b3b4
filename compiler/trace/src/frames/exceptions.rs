//! Raising and catching exceptions.

use pyo3::exceptions::{PyBaseException, PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

use stoker_cpython::instr::{Instr, Label};

use super::Frame;
use crate::Obj;
use crate::tracer::{Args, DEPTH_LIMIT, Tracer};

/// Whether the code from here on runs straight into a `raise` that its own frame does not catch.
fn only_raises(frame: &Frame<'_>, from: Label) -> bool {
    let leaves = |instr: Instr| {
        instr.target().is_some() || matches!(instr, Instr::Raise(_) | Instr::Return | Instr::Yield | Instr::Reraise)
    };
    let end = frame.code.decoded.instrs[from as usize..].iter().find(|located| leaves(located.instr));
    end.is_some_and(|end| matches!(end.instr, Instr::Raise(_)) && end.handler.is_none())
}

impl<'py> Tracer<'_, 'py> {
    /// Moves a frame to the handler of its current instruction, or gives the error back if it has none.
    pub(super) fn catch(&self, frame: &mut Frame<'py>, error: PyErr) -> PyResult<()> {
        if !self.halted() {
            self.note_raise(&error, &frame.function, frame.current(), frame.model)?;
        }
        let Some(handler) = frame.current().handler.filter(|_| !self.halted()) else { return Err(error) };
        self.stack.unwound.borrow_mut().clear();
        let exception = error.into_value(self.py).into_bound(self.py).into_any();
        // One that was noted came from a `raise`, or has been caught before.
        if self.note(&exception).is_none() {
            self.chain_to_handled(&exception)?;
        }
        frame.stack.truncate(handler.depth as usize);
        if handler.push_offset {
            frame.push(self.int(0));
        }
        frame.push(exception);
        frame.at = handler.target;
        Ok(())
    }

    /// Sets `__context__`, as CPython does when it raises inside a handler.
    fn chain_to_handled(&self, exception: &Obj<'py>) -> PyResult<()> {
        let Some(handled) = self.stack.handling.borrow().clone() else { return Ok(()) };
        let context = self.py.get_type::<PyBaseException>().getattr("__context__")?;
        let mut link = handled.clone();
        for _ in 0..DEPTH_LIMIT {
            // A chain that already holds it must not become a cycle.
            if link.is(exception) || self.outside(exception).is_some() {
                break;
            }
            if link.is_none() {
                return context.call_method1("__set__", (exception, handled)).map(drop);
            }
            link = context.call_method1("__get__", (link,))?;
        }
        Ok(())
    }

    pub(super) fn start_handling(&self, exception: &Obj<'py>) -> Obj<'py> {
        self.note_birth(exception);
        self.stack.handling.replace(Some(exception.clone())).unwrap_or_else(|| self.none())
    }

    /// The exception that `raise value` raises.
    pub fn exception_from(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let base = self.py.get_type::<PyBaseException>().into_any();
        if value.is_instance_of::<PyType>() && self.is_subclass(value, &base)? {
            return self.call(value, Args::default());
        }
        if self.is_subclass(&self.type_of(value)?, &base)? {
            return Ok(value.clone());
        }
        Err(PyTypeError::new_err("exceptions must derive from BaseException"))
    }

    /// The error for a `raise` statement with these operands.
    pub(super) fn raise(&self, operands: &[Obj<'py>]) -> PyResult<PyErr> {
        let Some(value) = operands.first() else {
            let handled = self.stack.handling.borrow().clone();
            return Ok(
                handled.map_or_else(|| PyRuntimeError::new_err("No active exception to reraise"), PyErr::from_value)
            );
        };
        let exception = self.exception_from(value)?;
        if let Some(cause) = operands.get(1) {
            let cause = if cause.is_none() { cause.clone() } else { self.exception_from(cause)? };
            self.generic_set_attr(&exception, "__cause__", Some(&cause))?;
        }
        self.chain_to_handled(&exception)?;
        Ok(PyErr::from_value(exception))
    }

    pub(super) fn exception_matches(&self, exception: &Obj<'py>, classes: &Obj<'py>) -> PyResult<bool> {
        let classes =
            classes.cast::<PyTuple>().map_or_else(|_| vec![classes.clone()], |classes| classes.iter().collect());
        let (base, class) = (self.py.get_type::<PyBaseException>().into_any(), self.type_of(exception)?);
        let mut matches = false;
        for wanted in &classes {
            if !wanted.is_instance_of::<PyType>() || !self.is_subclass(wanted, &base)? {
                return Err(PyTypeError::new_err(
                    "catching classes that do not inherit from BaseException is not allowed",
                ));
            }
            matches |= self.is_subclass(&class, wanted)?;
        }
        Ok(matches)
    }

    /// The truth of a branch's condition. If that is known only when the graph runs, and one side does nothing
    /// but raise, the other is taken: should the graph find otherwise, eager runs the call again and raises.
    pub(super) fn branch(
        &self,
        frame: &Frame<'py>,
        value: &Obj<'py>,
        if_true: Label,
        if_false: Label,
    ) -> PyResult<bool> {
        let condition = self.condition(value)?;
        if self.is_symbolic_number(&condition) && !self.effects.committed.get() {
            for (truth, other_side) in [(true, if_false), (false, if_true)] {
                if only_raises(frame, other_side) {
                    return Ok(self.assume(&condition, truth)? == truth);
                }
            }
        }
        self.truth(&condition)
    }

    /// Goes on as if a condition had this truth, under a guard or a check in the graph. False if it has the other.
    pub fn assume(&self, condition: &Obj<'py>, truth: bool) -> PyResult<bool> {
        self.recorded(self.recorder.expect(condition, truth))
    }

    /// Turns one class of exception into `None`, as protocols do with `AttributeError` and `StopIteration`.
    pub fn unless<E: pyo3::PyTypeInfo, T>(&self, result: PyResult<T>) -> PyResult<Option<T>> {
        let error = match result {
            Ok(value) => return Ok(Some(value)),
            Err(error) => error,
        };
        if self.halted() || !self.is_subclass(&self.type_of(error.value(self.py))?, &self.py.get_type::<E>())? {
            return Err(error);
        }
        self.stack.unwound.borrow_mut().clear();
        Ok(None)
    }
}
