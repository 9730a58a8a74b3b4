//! torch's Python functions that are not simply inlined, and what the interpreter offers to their models.
//! `stoker._special` lists them.

use pyo3::prelude::*;

use crate::Obj;
use crate::outside::journal::Callee;
use crate::tracer::{Args, Tracer};
use crate::treatment::Treatment;

impl<'py> Tracer<'_, 'py> {
    pub fn call_treated_by_torch(
        &self,
        treatment: &Treatment,
        function: &Obj<'py>,
        mut args: Args<'py>,
        resumable: bool,
    ) -> PyResult<Obj<'py>> {
        match (treatment, args.positional.as_slice()) {
            (Treatment::Model(model), _) => {
                self.inline(&self.known.models.getattr(model)?, args.after(&self.import_module("torch")?), false)
            }
            (Treatment::Around(model), _) => {
                let args = args.after(function).after(&self.import_module("torch")?);
                self.inline(&self.known.models.getattr(model)?, args, false)
            }
            (Treatment::Collective, _) => self.call_collective(function, &args),
            (Treatment::ModuleHook, [helper, given]) => self.hook_module(function, helper, given),
            (Treatment::EnterRange, [range]) => Ok(self.enter_range(function, range)),
            (Treatment::LeaveRange, [range, _, _, _]) => Ok(self.leave_range(function, range)),
            (Treatment::CorrectAliasing, [operator, given, _, result]) => {
                self.recorded(self.recorder.aliased_result(operator, &self.collect(given)?, result))
            }
            (Treatment::IsSymbolic, [number]) => Ok(self.boolean(self.is_symbolic_number(number))),
            (Treatment::AdoptResults, [likes, is_tracked, function, rest @ ..]) => {
                let rest = Args { positional: rest.to_vec(), keywords: Vec::new() };
                self.call_for_real(function, &rest, likes, self.truth(is_tracked)?)
            }
            (Treatment::RealResult, [_, ..]) => {
                let callee = Callee::Value(args.positional.remove(0));
                self.placeholder(self.call_between_graphs(callee, &args, false)?)
            }
            (Treatment::Portable, [value]) => Ok(self.portable(value)?.unwrap_or_else(|| self.none())),
            (Treatment::FlexAttention, _) => self.call_flex_attention(function, args, resumable),
            (Treatment::Unbroken, _) => self.inline(function, args, false),
            (Treatment::Functorch, _) => {
                let name = function.getattr("__name__")?.to_string();
                self.call(&self.py.import("torch._C._functorch")?.getattr(name)?, args)
            }
            // What it registers serves eager and the trace alike, and a plan needs none of it.
            (Treatment::SetUp, []) => function.call0(),
            (Treatment::Branch, [predicate, first, second, operands]) => {
                self.either(predicate, [first, second], operands)
            }
            (Treatment::Repeat, [test, body, start]) => self.repeat(test, body, start),
            (Treatment::Known, [number]) => Ok(self.recorder.specialise(number).unwrap_or_else(|_| self.none())),
            (Treatment::LeavesOf, [outputs, inputs]) => self.leaves_of(outputs, inputs),
            (Treatment::Differentiate, _) => self.differentiate(&args),
            (Treatment::InForwardMode, [grad_mode, function, args]) => {
                self.call_in_forward_mode(grad_mode, function, args)
            }
            (Treatment::AsWritten, [_, ..]) => self.inline(&args.positional.remove(0), args, false),
            (Treatment::MemoryOf, [tensor]) => Ok(self.int(self.recorded(self.recorder.keep_apart(tensor))?.1)),
            _ => self.inline(function, args, resumable),
        }
    }
}
