//! Globals, builtins and imports.

use pyo3::exceptions::{PyImportError, PyNameError, PyUnboundLocalError};
use pyo3::prelude::*;
use stoker_cpython::instr::Instr;
use stoker_ir::guard::Access;

use super::Frame;
use crate::Obj;
use crate::tracer::{Args, Tracer};

impl<'py> Tracer<'_, 'py> {
    pub(super) fn globals(&self, frame: &Frame<'py>) -> PyResult<Obj<'py>> {
        self.field(&frame.function, "__globals__")
    }

    pub(super) fn load_global(&self, frame: &Frame<'py>, name: &str) -> PyResult<Obj<'py>> {
        if frame.model {
            return frame.function.getattr("__globals__")?.get_item(name).or_else(|_| self.known.builtin(name));
        }
        let key = self.text(name);
        if let Some(value) = self.dict_get(&self.globals(frame)?, &key)? {
            return Ok(value);
        }
        let builtins = frame.function.getattr("__builtins__")?;
        let builtins = match self.module("builtins")? {
            Some(module) if builtins.is(module.getattr("__dict__")?) => self.instance_dict(&module)?,
            _ => Some(self.field(&frame.function, "__builtins__")?),
        };
        let found = builtins.map(|builtins| self.dict_get(&builtins, &key)).transpose()?.flatten();
        found.ok_or_else(|| PyNameError::new_err(format!("name '{name}' is not defined")))
    }

    pub(super) fn write_global(&self, frame: &Frame<'py>, name: &str, value: Option<&Obj<'py>>) -> PyResult<()> {
        let (globals, key) = (self.globals(frame)?, self.text(name));
        if value.is_none() && !self.dict_contains(&globals, &key)? {
            return Err(PyNameError::new_err(format!("name '{name}' is not defined")));
        }
        self.dict_write(&globals, &key, value)
    }

    pub(super) fn unbound(&self, frame: &Frame<'py>, slot: u32) -> PyErr {
        let decoded = &frame.code.decoded;
        let name = &decoded.slots[slot as usize];
        let free = decoded.instrs.iter().find_map(|located| match located.instr {
            Instr::CopyFreeVars(count) => Some(count as usize),
            _ => None,
        });
        let problem = format!("variable '{name}' where it is not associated with a value");
        if slot as usize >= decoded.slots.len() - free.unwrap_or(0) {
            PyNameError::new_err(format!("cannot access free {problem} in enclosing scope"))
        } else {
            PyUnboundLocalError::new_err(format!("cannot access local {problem}"))
        }
    }

    /// A module by its full name. One that is not loaded yet is really imported, as eager is about to do.
    pub fn import_module(&self, name: &str) -> PyResult<Obj<'py>> {
        let failure = self.py.import(name).err();
        let access = if failure.is_none() { Access::Import } else { Access::Module };
        match self.read(access(name.to_owned()))? {
            Some(module) if !module.is_none() => Ok(module),
            _ => {
                let error = failure.unwrap_or_else(|| PyImportError::new_err(format!("import of {name} failed")));
                error.set_traceback(self.py, None);
                Err(error)
            }
        }
    }

    pub(super) fn import_name(
        &self,
        frame: &Frame<'py>,
        name: &str,
        level: usize,
        wanted: &Obj<'py>,
    ) -> PyResult<Obj<'py>> {
        let mut full_name = name.to_owned();
        if level > 0 {
            let package = self.dict_get(&self.globals(frame)?, &self.text("__package__"))?;
            let package: String = package.and_then(|package| package.extract().ok()).unwrap_or_default();
            let Some(base) = package.rsplitn(level, '.').nth(level - 1).filter(|base| !base.is_empty()) else {
                return Err(self.raises("ImportError: a relative import has no parent package"));
            };
            full_name = if name.is_empty() { base.to_owned() } else { format!("{base}.{name}") };
        }
        let module = self.import_module(&full_name)?;
        if wanted.is_truthy()? { Ok(module) } else { self.import_module(full_name.split('.').next().unwrap_or(name)) }
    }

    pub(super) fn import_from(&self, module: &Obj<'py>, name: &str) -> PyResult<Obj<'py>> {
        if let Some(value) = self.find_attr(module, name)? {
            return Ok(value);
        }
        let package: String = self.get_attr(module, "__name__")?.extract()?;
        let missing = || PyImportError::new_err(format!("cannot import name '{name}' from '{package}'"));
        self.unless::<PyImportError, _>(self.import_module(&format!("{package}.{name}")))?.ok_or_else(missing)
    }

    /// The arguments that `super()` finds for itself.
    pub(super) fn implicit_super_args(&self, frame: &Frame<'py>) -> PyResult<Args<'py>> {
        let decoded = &frame.code.decoded;
        let mut first = frame.locals.first().cloned().flatten().filter(|_| frame.code.positional > 0);
        if decoded.instrs.iter().any(|located| located.instr == Instr::MakeCell(0)) {
            first = first.map(|cell| self.cell_get(&cell)).transpose()?.flatten();
        }
        let cell =
            decoded.slots.iter().rposition(|name| name == "__class__").and_then(|slot| frame.locals[slot].clone());
        match (cell.map(|cell| self.cell_get(&cell)).transpose()?.flatten(), first) {
            (Some(class), Some(first)) => Ok(Args::of(&[&class, &first])),
            _ => Err(self.raises("RuntimeError: super() has no class or no arguments")),
        }
    }
}
