//! Frames: calling Python functions, running their instructions and unwinding through their handlers.

mod bind;
mod calls;
pub mod code;
mod exceptions;
pub mod generator;
mod names;
mod step;
mod unused_class;

use std::rc::Rc;

use pyo3::prelude::*;
use stoker_cpython::instr::{Label, Located};
use stoker_ir::guard::Check;
use stoker_ir::plan::Location;

use self::code::Code;
use crate::tracer::{Args, DEPTH_LIMIT, Halt, Mark, STACK_RESERVE, Tracer};
use crate::{Obj, breaks};

pub struct Frame<'py> {
    pub function: Obj<'py>,
    pub code: Rc<Code<'py>>,
    pub locals: Vec<Option<Obj<'py>>>,
    /// `None` is the null that marks a call without `self`.
    pub stack: Vec<Option<Obj<'py>>>,
    /// The instruction that is running, or is next.
    pub at: Label,
    /// The graph can be broken here: every frame from the entry down to this one was made by a plain call,
    /// whose result is this frame's. Generators, operators and callbacks from C are not.
    resumable: bool,
    /// One of stoker's own models of a builtin.
    model: bool,
    mark: Option<Mark>,
    tensor_calls_before: u64,
}

/// A frame that an error has left.
pub struct Unwound {
    pub location: Option<Location>,
    pub mark: Option<Mark>,
    /// Library code that has recorded no tensor work, so breaking outside it loses nothing.
    pub idle_library: bool,
}

/// How a frame's run ended.
pub enum Exit<'py> {
    Return(Obj<'py>),
    Yield(Obj<'py>),
    /// A generator function has bound its arguments.
    Generator,
}

impl<'py> Frame<'py> {
    fn current(&self) -> Located {
        self.code.decoded.instrs[self.at as usize]
    }

    fn push(&mut self, value: Obj<'py>) {
        self.stack.push(Some(value));
    }

    fn pop_nullable(&mut self) -> Option<Obj<'py>> {
        self.stack.pop().expect("CPython's compiler balances the stack")
    }

    fn pop(&mut self) -> Obj<'py> {
        self.pop_nullable().expect("null appears only under a call")
    }

    fn pop_many(&mut self, count: u32) -> Vec<Obj<'py>> {
        self.stack.split_off(self.stack.len() - count as usize).into_iter().flatten().collect()
    }

    fn peek(&self, depth: u32) -> Obj<'py> {
        self.stack[self.stack.len() - depth as usize].clone().expect("null appears only under a call")
    }
}

impl<'py> Tracer<'_, 'py> {
    fn frame(&self, function: &Obj<'py>, resumable: bool) -> PyResult<Frame<'py>> {
        let code = self.code(&function.getattr("__code__")?)?;
        if let Some(path) = self.origin(function) {
            self.check(path, Check::Function(code.hash));
        }
        if code.is_async() {
            return Err(self.unsupported(breaks::UNKNOWN_CALL, format!("{} is asynchronous", code.name)));
        }
        let model = self.known.is_model(function)?;
        Ok(Frame {
            function: function.clone(),
            locals: vec![None; code.decoded.slots.len()],
            stack: Vec::new(),
            at: 0,
            resumable: resumable && !model && !code.is_generator(),
            model,
            mark: None,
            tensor_calls_before: self.progress.tensor_calls.get(),
            code,
        })
    }

    /// Calls a Python function by interpreting it.
    pub fn inline(&self, function: &Obj<'py>, args: Args<'py>, resumable: bool) -> PyResult<Obj<'py>> {
        let mut frame = self.frame(function, resumable)?;
        self.bind(&mut frame, args)?;
        self.run_to_end(frame)
    }

    /// Runs the rest of a frame that a break has left.
    pub fn resume(
        &self,
        function: &Obj<'py>,
        at: Label,
        locals: Vec<Option<Obj<'py>>>,
        stack: Vec<Option<Obj<'py>>>,
    ) -> PyResult<Obj<'py>> {
        self.run_to_end(Frame { at, locals, stack, ..self.frame(function, true)? })
    }

    fn run_to_end(&self, mut frame: Frame<'py>) -> PyResult<Obj<'py>> {
        let outer = self.torch.in_joined_backward.get();
        self.torch
            .in_joined_backward
            .set(outer.map(|is_users| if frame.model { is_users } else { !frame.code.library }));
        let exit = self.run(&mut frame, None);
        self.torch.in_joined_backward.set(outer);
        match exit {
            Ok(Exit::Return(value)) => Ok(value),
            Ok(Exit::Generator) => self.make_generator(frame),
            Ok(Exit::Yield(_)) => Err(self.fault("a plain function yielded")),
            Err(error) => {
                if matches!(*self.stack.halt.borrow(), Some(Halt::Arrived)) {
                    self.stack.suspended.borrow_mut().push(frame);
                }
                Err(error)
            }
        }
    }

    /// Runs a frame until it returns or yields. With `thrown`, its current instruction raises that instead.
    fn run(&self, frame: &mut Frame<'py>, thrown: Option<PyErr>) -> PyResult<Exit<'py>> {
        if self.stack.depth.get() >= DEPTH_LIMIT {
            return Err(self.over_limit(format!("calls are nested more than {DEPTH_LIMIT} deep")));
        }
        // A trace may run on the caller's own thread, whose stack can be small.
        if stacker::remaining_stack().is_some_and(|bytes| bytes < STACK_RESERVE) {
            return Err(self.over_limit("calls are nested too deep for this thread's stack".to_owned()));
        }
        self.stack.depth.set(self.stack.depth.get() + 1);
        let exit = self.run_with_handlers(frame, thrown);
        self.stack.depth.set(self.stack.depth.get() - 1);
        if exit.is_err() {
            let (code, line) = (&frame.code, frame.current().line);
            self.stack.unwound.borrow_mut().push(Unwound {
                location: (!frame.model).then(|| Location {
                    file: code.file.clone(),
                    line,
                    function: code.name.clone(),
                }),
                mark: frame.mark,
                idle_library: code.library && self.progress.tensor_calls.get() == frame.tensor_calls_before,
            });
        }
        exit
    }

    fn run_with_handlers(&self, frame: &mut Frame<'py>, thrown: Option<PyErr>) -> PyResult<Exit<'py>> {
        if let Some(error) = thrown {
            self.catch(frame, error)?;
        }
        loop {
            self.tick()?;
            let located = frame.current();
            if frame.resumable && located.offset.is_some() {
                let mark = self.progress.mark.get() + 1;
                self.progress.mark.set(mark);
                frame.mark = Some(mark);
                if self.progress.stop_at == Some(mark) {
                    return Err(self.stop(Halt::Arrived));
                }
            }
            if self.request.with_lines && !frame.model {
                let code = &frame.code;
                self.recorder.enter_line(self.py, &code.file, located.line, &code.name, code.library)?;
            }
            match self.step(frame, located.instr) {
                Ok(Some(exit)) => return Ok(exit),
                Ok(None) => {}
                Err(error) => self.catch(frame, error)?,
            }
        }
    }
}
