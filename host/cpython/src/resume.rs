//! Lets CPython run the rest of a frame.
//!
//! The code for that is a prologue and then a copy of the original bytes, with the same slots. Each live value
//! arrives in a free variable of its own, after those slots, and the prologue empties it as it takes the value.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};
use pyo3::{ffi, intern};

use crate::code::{notes, opnames};
use crate::instr::{Instr, Label};
use crate::tables::{ExceptionRange, first_line_entries, read_exception_table, write_exception_table};
use crate::{Obj, decode, minor_version};

/// A frame that has been stopped at an instruction.
pub struct Suspended<'py> {
    pub function: Obj<'py>,
    pub code: Obj<'py>,
    pub at: Label,
    /// By slot. `None` is unbound.
    pub locals: Vec<Option<Obj<'py>>>,
    /// Bottom first. `None` is null.
    pub stack: Vec<Option<Obj<'py>>>,
}

/// All that the generated code depends on: the position, and which locals and stack entries have a value.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    at: Label,
    locals: Vec<bool>,
    stack: Vec<bool>,
}

struct Assembler {
    opnames: &'static [&'static str],
    bytes: Vec<u8>,
}

impl Assembler {
    fn opcode(&self, name: &str) -> u8 {
        self.opnames.iter().position(|own| *own == name).expect("every version has the prologue's opcodes") as u8
    }

    /// Leaves any inline cache to the caller.
    fn emit(&mut self, name: &str, arg: usize) {
        for byte in (1..=arg.max(1).ilog2() / 8).rev() {
            self.bytes.extend([self.opcode("EXTENDED_ARG"), (arg >> (8 * byte)) as u8]);
        }
        self.bytes.extend([self.opcode(name), arg as u8]);
    }

    fn take(&mut self, carrier: &mut usize) {
        self.emit("LOAD_DEREF", *carrier);
        self.emit("DELETE_DEREF", *carrier);
        *carrier += 1;
    }
}

/// A new function of this code, with the globals of `like`.
pub(crate) fn function_like<'py>(like: &Obj<'py>, code: &Obj<'py>) -> PyResult<Obj<'py>> {
    let globals = like.getattr(intern!(like.py(), "__globals__"))?.cast_into::<PyDict>()?;
    // SAFETY: the caller's code is a code object, and the result is a new reference.
    unsafe { Bound::from_owned_ptr_or_err(like.py(), ffi::PyFunction_New(code.as_ptr(), globals.as_ptr())) }
}

impl<'py> Suspended<'py> {
    /// Runs the frame to its end. It must be at an instruction that has an offset.
    pub fn finish(self) -> PyResult<Obj<'py>> {
        let Suspended { function, code, at, mut locals, stack } = self;
        let py = code.py();
        let own_closure = function.getattr(intern!(py, "__closure__"))?.cast_into::<PyTuple>();
        let own_closure: Vec<Obj> = own_closure.into_iter().flatten().collect();
        // Free variables are not in their slots until the frame has copied them.
        let free = locals.split_off(locals.len().saturating_sub(own_closure.len()));
        let mut closure: Vec<Obj> = free.into_iter().zip(own_closure).map(|(slot, own)| slot.unwrap_or(own)).collect();

        let bound = |values: &[Option<Obj>]| values.iter().map(Option::is_some).collect();
        let shape = Shape { at, locals: bound(&locals), stack: bound(&stack) };
        let generated =
            notes(&code)?.resumptions.get_or_make(shape, |shape| generate(&code, shape).map(std::sync::Arc::new))?;
        for value in locals.into_iter().chain(stack).flatten() {
            // SAFETY: the value is live, and the result is a new reference.
            closure.push(unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyCell_New(value.as_ptr())) }?);
        }
        let rest = function_like(&function, generated.code.bind(py))?;
        let closure = PyTuple::new(py, closure)?;
        // SAFETY: it is a new function, and the tuple has one cell for each of its code's free variables.
        if unsafe { ffi::PyFunction_SetClosure(rest.as_ptr(), closure.as_ptr()) } != 0 {
            return Err(PyErr::fetch(py));
        }
        if generated.takes_argument { rest.call1((py.None(),)) } else { rest.call0() }
    }
}

pub(crate) struct Resumption {
    code: Py<PyAny>,
    /// `super()` works only in code that has a parameter, so the first stays. The prologue replaces its value.
    takes_argument: bool,
}

fn generate(code: &Obj, shape: &Shape) -> PyResult<Resumption> {
    let py = code.py();
    let decoded = decode(code)?;
    let mut free: Vec<String> = code.getattr("co_freevars")?.extract()?;
    let offset = decoded.instrs.get(shape.at as usize).and_then(|located| located.offset);
    let Some(offset) = offset.filter(|_| shape.locals.len() + free.len() == decoded.slots.len()) else {
        return Err(PyValueError::new_err(format!("CPython cannot take over this frame at instruction {}", shape.at)));
    };
    let carriers = shape.locals.iter().chain(&shape.stack).filter(|has_value| **has_value).count();
    free.extend((0..carriers).map(|carrier| format!("<resumed {carrier}>")));
    let takes_argument = code.getattr("co_argcount")?.is_truthy()?;

    let mut assembler = Assembler { opnames: opnames(py)?, bytes: Vec::new() };
    write_prologue(&mut assembler, shape, free.len(), decoded.slots.len(), takes_argument);
    assembler.emit("JUMP_FORWARD", offset as usize / 2);
    let shift = assembler.bytes.len();
    assembler.bytes.extend(code.getattr("co_code")?.extract::<Vec<u8>>()?);
    // The prologue has copied the closure, and the original's count would put it in the wrong slots.
    let nop = assembler.opcode("NOP");
    if let [first, second, ..] = decoded.instrs.as_slice()
        && let (Instr::CopyFreeVars(_), Some(end)) = (first.instr, second.offset)
    {
        assembler.bytes[shift..shift + end as usize]
            .chunks_exact_mut(2)
            .for_each(|unit| unit.copy_from_slice(&[nop, 0]));
    }

    if minor_version() >= 14 {
        // With an argument it takes an offset from the stack as a tagged word, where ours is an object.
        let reraise = assembler.opcode("RERAISE");
        assembler.bytes[shift..].chunks_exact_mut(2).filter(|unit| unit[0] == reraise).for_each(|unit| unit[1] = 0);
    }

    let ranges = read_exception_table(code.getattr("co_exceptiontable")?.extract()?);
    let moved = |offset: u32| offset + shift as u32;
    let ranges = ranges.into_iter().map(|range| ExceptionRange {
        start: moved(range.start),
        end: moved(range.end),
        target: moved(range.target),
        ..range
    });
    let lines = [first_line_entries(shift), code.getattr("co_linetable")?.extract()?].concat();
    let flags = code.getattr("co_flags")?.extract::<i32>()? & !(ffi::CO_VARARGS | ffi::CO_VARKEYWORDS);

    let changes = PyDict::new(py);
    changes.set_item("co_code", PyBytes::new(py, &assembler.bytes))?;
    changes.set_item("co_exceptiontable", PyBytes::new(py, &write_exception_table(ranges)))?;
    changes.set_item("co_linetable", PyBytes::new(py, &lines))?;
    changes.set_item("co_freevars", PyTuple::new(py, free)?)?;
    changes.set_item("co_argcount", usize::from(takes_argument))?;
    changes.set_item("co_posonlyargcount", 0)?;
    changes.set_item("co_kwonlyargcount", 0)?;
    changes.set_item("co_flags", flags)?;
    changes.set_item("co_stacksize", code.getattr("co_stacksize")?.extract::<usize>()?.max(shape.stack.len()) + 1)?;
    Ok(Resumption { code: code.call_method("replace", (), Some(&changes))?.unbind(), takes_argument })
}

fn write_prologue(assembler: &mut Assembler, shape: &Shape, free: usize, mut carrier: usize, takes_argument: bool) {
    if free > 0 {
        assembler.emit("COPY_FREE_VARS", free);
    }
    assembler.emit("RESUME", 0);
    if minor_version() >= 15 {
        assembler.emit("CACHE", 0);
    }
    if takes_argument {
        assembler.emit("DELETE_FAST", 0);
    }
    for slot in (0..shape.locals.len()).filter(|slot| shape.locals[*slot]) {
        assembler.take(&mut carrier);
        assembler.emit("STORE_FAST", slot);
    }
    for has_value in &shape.stack {
        if *has_value { assembler.take(&mut carrier) } else { assembler.emit("PUSH_NULL", 0) }
    }
}
