//! Generators made by the traced code: suspended frames that the interpreter runs on demand.

use pyo3::exceptions::{PyGeneratorExit, PyRuntimeError, PyStopIteration, PyTypeError, PyValueError};
use pyo3::prelude::*;
use stoker_cpython::instr::{Instr, Label, Test};

use super::{Exit, Frame};
use crate::Obj;
use crate::natives::callbacks::TracedGenerator;
use crate::tracer::{Args, Tracer};

pub enum Generator<'py> {
    Suspended { frame: Box<Frame<'py>>, started: bool, handling: Option<Obj<'py>> },
    Running,
    Finished,
}

/// What a generator gave when it was resumed.
pub enum Resumed<'py> {
    Yielded(Obj<'py>),
    Returned(Obj<'py>),
}

impl<'py> Resumed<'py> {
    /// As `send` reports it.
    pub fn or_stop_iteration(self) -> PyResult<Obj<'py>> {
        match self {
            Resumed::Yielded(value) => Ok(value),
            Resumed::Returned(value) if value.is_none() => Err(PyStopIteration::new_err(())),
            Resumed::Returned(value) => {
                Err(PyErr::from_value(value.py().get_type::<PyStopIteration>().call1((value,))?))
            }
        }
    }
}

impl<'py> Tracer<'_, 'py> {
    pub(super) fn make_generator(&self, frame: Frame<'py>) -> PyResult<Obj<'py>> {
        let mut callbacks = self.heap.callbacks.borrow_mut();
        let generator = Bound::new(self.py, TracedGenerator(callbacks.generators.len()))?.into_any();
        callbacks
            .generators
            .push((generator.clone(), Generator::Suspended { frame: Box::new(frame), started: false, handling: None }));
        self.note_birth(&generator);
        Ok(generator)
    }

    pub fn generator_index(&self, value: &Obj<'py>) -> Option<usize> {
        value.cast_exact::<TracedGenerator>().ok().map(|generator| generator.get().0)
    }

    /// Sends a value into a generator, or throws an exception into it.
    pub fn resume_generator(&self, index: usize, input: PyResult<Obj<'py>>) -> PyResult<Resumed<'py>> {
        let set = |state| std::mem::replace(&mut self.heap.callbacks.borrow_mut().generators[index].1, state);
        let (mut frame, started, own_handling) = match set(Generator::Running) {
            Generator::Suspended { frame, started, handling } => (frame, started, handling),
            Generator::Running => return Err(PyValueError::new_err("generator already executing")),
            Generator::Finished => {
                set(Generator::Finished);
                return input.map(|_| Resumed::Returned(self.none()));
            }
        };
        if !started && input.as_ref().is_ok_and(|value| !value.is_none()) {
            set(Generator::Suspended { frame, started, handling: own_handling });
            return Err(PyTypeError::new_err("can't send non-None value to a just-started generator"));
        }
        let callers = self.stack.handling.borrow().clone();
        if own_handling.is_some() {
            self.stack.handling.replace(own_handling);
        }
        let exit = match input {
            Ok(value) => {
                frame.push(value);
                frame.at += 1;
                self.run(&mut frame, None)
            }
            Err(error) => self.throw_into(&mut frame, error),
        };
        let is_own = |handled: &Obj<'py>| !callers.as_ref().is_some_and(|callers| callers.is(handled));
        let handling = self.stack.handling.replace(callers.clone()).filter(is_own);
        if let Ok(Exit::Yield(value)) = exit {
            set(Generator::Suspended { frame, started: true, handling });
            return Ok(Resumed::Yielded(value));
        }
        set(Generator::Finished);
        match self.unless::<PyStopIteration, _>(exit)? {
            Some(Exit::Return(value)) => Ok(Resumed::Returned(value)),
            Some(_) => Err(self.fault("a generator started twice")),
            None => Err(PyRuntimeError::new_err("generator raised StopIteration")),
        }
    }

    /// Where a frame that is suspended in `yield from` goes on once the inner generator has returned.
    fn delegation_end(frame: &Frame<'py>) -> Option<Label> {
        match frame.code.decoded.instrs.get((frame.at as usize).checked_sub(1)?)?.instr {
            Instr::Send(end) => Some(end),
            _ => None,
        }
    }

    fn throw_into(&self, frame: &mut Frame<'py>, error: PyErr) -> PyResult<Exit<'py>> {
        let Some(end) = Self::delegation_end(frame) else { return self.run(frame, Some(error)) };
        let closing = error.is_instance_of::<PyGeneratorExit>(self.py);
        let Some(method) = self.find_attr(&frame.peek(1), if closing { "close" } else { "throw" })? else {
            return self.run(frame, Some(error));
        };
        if closing {
            return self.run(frame, Some(self.call(&method, Args::default()).err().unwrap_or(error)));
        }
        match self.resumed_from(self.call(&method, Args::of(&[error.value(self.py)]))) {
            Ok(Resumed::Yielded(value)) => Ok(Exit::Yield(value)),
            Ok(Resumed::Returned(value)) => {
                frame.pop();
                frame.push(value);
                frame.at = end;
                self.run(frame, None)
            }
            Err(error) => self.run(frame, Some(error)),
        }
    }

    fn resumed_from(&self, result: PyResult<Obj<'py>>) -> PyResult<Resumed<'py>> {
        match result {
            Err(stop) if stop.is_instance_of::<PyStopIteration>(self.py) => {
                self.get_attr(stop.value(self.py), "value").map(Resumed::Returned)
            }
            result => result.map(Resumed::Yielded),
        }
    }

    /// One turn of `yield from`.
    pub(super) fn send(&self, receiver: &Obj<'py>, value: Obj<'py>) -> PyResult<Resumed<'py>> {
        if let Some(index) = self.generator_index(receiver) {
            return self.resume_generator(index, Ok(value));
        }
        self.resumed_from(if value.is_none() {
            self.call_special(receiver, "__next__", Args::default())
        } else {
            self.call(&self.get_attr(receiver, "send")?, Args::of(&[&value]))
        })
    }

    pub fn close_generator(&self, index: usize) -> PyResult<Obj<'py>> {
        match self.unless::<PyGeneratorExit, _>(self.resume_generator(index, Err(PyGeneratorExit::new_err(()))))? {
            Some(Resumed::Yielded(_)) => Err(PyRuntimeError::new_err("generator ignored GeneratorExit")),
            Some(Resumed::Returned(result)) if stoker_cpython::behaviour::close_gives_result() => Ok(result),
            _ => Ok(self.none()),
        }
    }

    /// A generator that was dropped inside a `try` or `with` block, and has something to do on closing. CPython
    /// would do that at the moment that its last reference went, which the interpreter cannot tell.
    pub fn abandoned_generator(&self) -> Option<Obj<'py>> {
        self.heap.callbacks.borrow().generators.iter().find_map(|(generator, state)| match state {
            Generator::Suspended { frame, started: true, .. } if !closes_quietly(frame) => Some(generator.clone()),
            _ => None,
        })
    }

    pub fn generator_name(&self, index: usize) -> Option<String> {
        match &self.heap.callbacks.borrow().generators[index].1 {
            Generator::Suspended { frame, .. } => Some(format!("generator {} of {}", frame.code.name, frame.code.file)),
            Generator::Running | Generator::Finished => None,
        }
    }
}

/// Whether `GeneratorExit` would leave a frame through nothing but `except` clauses for other exceptions.
fn closes_quietly(frame: &Frame<'_>) -> bool {
    let instrs = &frame.code.decoded.instrs;
    let catches_exit =
        |name: u32| matches!(frame.code.names[name as usize].as_str(), "GeneratorExit" | "BaseException");
    let follows_match =
        |at: Option<Label>| at.is_some_and(|at| instrs[at as usize - 1].instr == Instr::ExceptionMatches);
    let mut next = frame.current().handler.map(|handler| handler.target);
    while let Some(located) = next.map(|at| instrs[at as usize]) {
        next = match located.instr {
            Instr::LoadGlobal(name) if catches_exit(name) => return false,
            Instr::JumpIf(Test::False, past_clause) if follows_match(next) => Some(past_clause),
            Instr::Reraise => located.handler.map(|handler| handler.target),
            Instr::PushHandled | Instr::PopHandled | Instr::ExceptionMatches | Instr::LoadGlobal(_) => {
                next.map(|at| at + 1)
            }
            Instr::BuildTuple(_) | Instr::Copy(_) | Instr::Nop => next.map(|at| at + 1),
            _ => return false,
        };
    }
    true
}
