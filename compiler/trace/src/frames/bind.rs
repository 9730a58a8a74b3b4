//! Binds a call's arguments to a function's parameters.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::Frame;
use crate::tracer::{Args, Tracer};

impl<'py> Tracer<'_, 'py> {
    pub(super) fn bind(&self, frame: &mut Frame<'py>, args: Args<'py>) -> PyResult<()> {
        let code = frame.code.clone();
        let mismatch = |what: String| self.raises(format!("TypeError: {}() {what}", code.name));
        let named = code.positional + code.keyword_only;
        let Args { mut positional, keywords } = args;

        let extra = positional.split_off(code.positional.min(positional.len()));
        for (slot, value) in positional.into_iter().enumerate() {
            frame.locals[slot] = Some(value);
        }
        if code.takes_varargs() {
            frame.locals[named] = Some(self.tuple(&extra)?);
        } else if !extra.is_empty() {
            return Err(mismatch("got too many positional arguments".to_owned()));
        }

        let others = PyDict::new(self.py);
        for (name, value) in keywords {
            match (code.positional_only..named).find(|&slot| code.decoded.slots[slot] == name) {
                Some(slot) if frame.locals[slot].is_none() => frame.locals[slot] = Some(value),
                Some(_) => return Err(mismatch(format!("got multiple values for argument '{name}'"))),
                None if code.takes_varkeywords() => others.set_item(name, value)?,
                None => return Err(mismatch(format!("got an unexpected keyword argument '{name}'"))),
            }
        }
        if code.takes_varkeywords() {
            frame.locals[named + usize::from(code.takes_varargs())] = Some(others.into_any());
        }

        for slot in 0..named {
            if frame.locals[slot].is_some() {
                continue;
            }
            let name = &code.decoded.slots[slot];
            let default = if slot < code.positional {
                let defaults = self.field(&frame.function, "__defaults__")?.cast_into::<PyTuple>().ok();
                defaults
                    .and_then(|defaults| defaults.get_item((defaults.len() + slot).checked_sub(code.positional)?).ok())
            } else {
                let defaults = self.field(&frame.function, "__kwdefaults__")?;
                if defaults.is_none() { None } else { self.dict_get(&defaults, &self.text(name))? }
            };
            frame.locals[slot] = Some(default.ok_or_else(|| mismatch(format!("is missing argument '{name}'")))?);
        }
        Ok(())
    }
}
