//! A `class` statement is skipped if making the class runs none of the program's code, and nothing then reads it.

use pyo3::prelude::*;
use pyo3::types::PyType;
use stoker_cpython::instr::Instr;

use super::Frame;
use crate::tracer::{Args, Halt, Mark, Tracer};
use crate::{Obj, breaks};

const DECORATORS: [&str; 3] = ["staticmethod", "classmethod", "property"];
const BASE_TYPE_FLAG: u64 = 1 << 10;

/// Lies in the local variable of a class that was not made, with the place of its statement.
#[pyclass(frozen, immutable_type, module = "stoker._native")]
struct Unmade(Mark);

impl<'py> Tracer<'_, 'py> {
    /// Stands in for a call of `__build_class__`, where that is safe.
    pub(super) fn skip_class(&self, frame: &Frame<'py>, args: &Args<'py>) -> PyResult<Option<Obj<'py>>> {
        let next = frame.code.decoded.instrs.get(frame.at as usize + 1).map(|located| located.instr);
        let (Some(Instr::StoreLocal(_)), [body, _, bases @ ..], []) = (next, &args.positional[..], &args.keywords[..])
        else {
            return Ok(None);
        };
        let is_quiet = match bases {
            [] => true,
            [base] => self.is_quiet_base(base)?,
            _ => false,
        };
        if !is_quiet || self.origin(body).is_some() || !self.only_defines(frame, body)? {
            return Ok(None);
        }
        Ok(Some(Bound::new(self.py, Unmade(self.progress.mark.get()))?.into_any()))
    }

    /// Moves the break back to the statement once its class is wanted.
    pub fn refuse_unmade_class(&self, value: &Obj<'py>) -> PyResult<()> {
        let Ok(unmade) = value.cast_exact::<Unmade>() else { return Ok(()) };
        let detail = "builtins.__build_class__".to_owned();
        Err(self.stop(Halt::Break { code: breaks::UNKNOWN_CALL, detail, at: Some(unmade.get().0) }))
    }

    fn is_quiet_base(&self, base: &Obj<'py>) -> PyResult<bool> {
        if !base.is_instance_of::<PyType>() || base.getattr("__flags__")?.extract::<u64>()? & BASE_TYPE_FLAG == 0 {
            return Ok(false);
        }
        let (metaclass, function) = (self.type_of(base)?, self.import_module("torch.autograd")?);
        let is_known = metaclass.is(self.py.get_type::<PyType>())
            || metaclass.is(self.type_of(&self.get_attr(&function, "Function")?)?);
        let hook = self.class_attr(base, "__init_subclass__")?;
        Ok(is_known && hook.is_some_and(|hook| self.native_name(&hook).is_some()))
    }

    fn only_defines(&self, frame: &Frame<'py>, body: &Obj<'py>) -> PyResult<bool> {
        let mut decorators = 0;
        for instr in self.py.import("dis")?.call_method1("get_instructions", (body,))?.try_iter()? {
            let instr = instr?;
            let opcode: String = instr.getattr("opname")?.extract()?;
            let name = instr.getattr("argrepr")?.to_string();
            let is_decorator = DECORATORS.contains(&name.as_str());
            match opcode.as_str() {
                "LOAD_NAME" if name == "__name__" => {}
                "LOAD_NAME" if is_decorator && self.load_global(frame, &name)?.is(self.known.builtin(&name)?) => {
                    decorators += 1;
                }
                "CALL" if decorators > 0 && instr.getattr("arg")?.eq(0)? => decorators -= 1,
                "STORE_NAME" if decorators == 0 && !is_decorator && name != "__slots__" => {}
                _ if stoker_cpython::decode::only_defines(&opcode, &name) => {}
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}
