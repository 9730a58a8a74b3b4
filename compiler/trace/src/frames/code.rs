//! What the interpreter needs to know about a code object.

use std::rc::Rc;

use pyo3::prelude::*;
use stoker_cpython::instr::Decoded;

use crate::known::address;
use crate::tracer::Tracer;
use crate::{Obj, breaks};

const VARARGS: u32 = 0x04;
const VARKEYWORDS: u32 = 0x08;
const GENERATOR: u32 = 0x20;
const ASYNC: u32 = 0x80 | 0x100 | 0x200;

pub struct Code<'py> {
    /// Held so that its address stays its own.
    _object: Obj<'py>,
    pub hash: stoker_ir::Digest,
    pub decoded: std::sync::Arc<Decoded>,
    pub constants: Vec<Obj<'py>>,
    pub names: Vec<String>,
    pub positional: usize,
    pub positional_only: usize,
    pub keyword_only: usize,
    flags: u32,
    pub file: String,
    pub name: String,
    /// Part of torch or of the standard library.
    pub library: bool,
}

impl Code<'_> {
    pub fn takes_varargs(&self) -> bool {
        self.flags & VARARGS != 0
    }

    pub fn takes_varkeywords(&self) -> bool {
        self.flags & VARKEYWORDS != 0
    }

    pub fn is_generator(&self) -> bool {
        self.flags & GENERATOR != 0
    }

    pub fn is_async(&self) -> bool {
        self.flags & ASYNC != 0
    }
}

impl<'py> Tracer<'_, 'py> {
    pub fn code(&self, object: &Obj<'py>) -> PyResult<Rc<Code<'py>>> {
        if let Some(code) = self.heap.codes.borrow().get(&address(object)) {
            return Ok(code.clone());
        }
        let decoded =
            stoker_cpython::decode(object).map_err(|error| self.unsupported(breaks::BYTECODE, error.to_string()))?;
        let file: String = object.getattr("co_filename")?.str()?.to_string_lossy().into_owned();
        let inside = |folder: &String| file.strip_prefix(folder).is_some_and(|rest| !rest.contains("-packages"));
        let code = Rc::new(Code {
            _object: object.clone(),
            hash: stoker_cpython::code_hash(object),
            decoded,
            constants: object.getattr("co_consts")?.extract()?,
            names: object.getattr("co_names")?.extract()?,
            positional: object.getattr("co_argcount")?.extract()?,
            positional_only: object.getattr("co_posonlyargcount")?.extract()?,
            keyword_only: object.getattr("co_kwonlyargcount")?.extract()?,
            flags: object.getattr("co_flags")?.extract()?,
            name: object.getattr("co_name")?.extract()?,
            library: file.starts_with("<frozen ") || self.known.library_folders.iter().any(inside),
            file,
        });
        self.heap.codes.borrow_mut().insert(address(object), code.clone());
        Ok(code)
    }
}
