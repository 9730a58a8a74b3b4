//! Python functions that are not simply inlined. `stoker._special` lists them, with their treatments.

use pyo3::prelude::*;
use pyo3::types::PyInt;
use stoker_ir::guard::{Access, Check};

use super::NativeCall;
use super::callbacks::Answer;
use crate::known::{address, has_type};
use crate::protocols::raw_class_attr;
use crate::tracer::{Args, Note, Tracer};
use crate::treatment::Treatment;
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    pub fn pin_function(&self, function: &Obj<'py>) -> PyResult<()> {
        if let Some(path) = self.origin(function) {
            self.check(path, Check::Function(self.code(&function.getattr("__code__")?)?.hash));
        }
        Ok(())
    }

    pub fn treatment(&self, function: &Obj<'py>) -> Option<&Treatment> {
        if !has_type(function, &self.known.function) {
            return None;
        }
        let listed = |object: &Obj<'py>| self.known.special_functions.get(&address(object));
        listed(function).or_else(|| listed(&function.getattr("__code__").ok()?)).map(|(_, treatment)| treatment)
    }

    pub fn call_special_function(
        &self,
        treatment: &Treatment,
        function: &Obj<'py>,
        mut args: Args<'py>,
        resumable: bool,
    ) -> PyResult<Obj<'py>> {
        match (treatment, args.positional.as_slice()) {
            (Treatment::True, _) => Ok(self.boolean(true)),
            (Treatment::Compiling, _) => Ok(self.boolean(!self.is_called_by_a_layer()?)),
            (Treatment::False, _) => Ok(self.boolean(false)),
            (Treatment::Break, _) => {
                Err(self.unsupported(breaks::DISABLED, function.getattr("__qualname__")?.to_string()))
            }
            (Treatment::Nothing, _) => Ok(self.none()),
            (Treatment::FirstArgument, [first, ..]) => Ok(first.clone()),
            (Treatment::Unwrap, _) => self.tail_call(&self.get_attr(function, "__wrapped__")?, args, resumable),
            (Treatment::Annotation, _) => self.make_annotation(function, args),
            (Treatment::DrawInt | Treatment::DrawFloat, [source, ..]) if self.is_ordinary_random(source)? => {
                self.draw(function, &args, *treatment == Treatment::DrawInt)
            }
            (Treatment::Check, [condition, ..])
                if self.is_symbolic_number(condition) && self.assume(condition, true)? =>
            {
                Ok(self.none())
            }
            (Treatment::Launch, _) => self.launch_between_graphs(function, &args),
            (Treatment::Checkpoint, _) => self.call_checkpoint(function, args),
            (Treatment::Report, _) => self.replay_report(function, &args),
            (Treatment::Pure, _) => self.call_pure(function, &args),
            (Treatment::GpuQuery, _) => {
                self.torch.has_asked_about_gpus.set(true);
                self.call_pure(function, &args)
            }
            (Treatment::Import, [name]) => self.import_module(&self.attribute_name(name)?),
            (Treatment::Import, [name, package]) => {
                let resolve = self.py.import("importlib.util")?.getattr("resolve_name")?;
                self.import_module(&resolve.call1((self.plain(name)?, self.plain(package)?))?.extract::<String>()?)
            }
            (Treatment::Fill, [namespace, name]) => Err(self.refuse_entry(function, namespace, &self.plain(name)?)),
            (Treatment::RegisterHook, [tensor, hook]) => self.register_hook(tensor, hook),
            (Treatment::GeneratorState, []) => self.generator_state(function),
            (Treatment::IsPlain, values) => Ok(self.boolean(self.is_plain(&self.tuple(values)?)?)),
            (Treatment::Special, [object, name]) => {
                Ok(self.special(object, &name.to_string())?.unwrap_or_else(|| self.none()))
            }
            (Treatment::Refuse, [reason]) => Err(self.unsupported(breaks::OPAQUE_VALUE, reason.to_string())),
            (Treatment::Native, [_, ..]) => {
                let callee = args.positional.remove(0);
                let name = self.native_name(&callee).ok_or_else(|| self.opaque(&callee))?;
                let (owner, method) = name.rsplit_once('.').unwrap_or_default();
                self.run_native(&NativeCall { owner, method, callee: &callee, args: &args })
            }
            _ => self.call_treated_by_torch(treatment, function, args, resumable),
        }
    }

    /// torch's own layers take other paths for its compiler, on which their results differ from eager's.
    fn is_called_by_a_layer(&self) -> PyResult<bool> {
        let Some((caller, _)) = self.stack.callers.borrow().last().cloned() else { return Ok(false) };
        let module = caller.getattr("__globals__")?.get_item("__name__").and_then(|name| name.extract::<String>());
        Ok(module.is_ok_and(|module| module.starts_with("torch.nn.modules.")))
    }

    /// Runs a function of the standard library whose result depends on its arguments alone.
    fn call_pure(&self, function: &Obj<'py>, args: &Args<'py>) -> PyResult<Obj<'py>> {
        let prepared = args.try_map(|value| match value.is_instance_of::<PyInt>() {
            true => self.index(value),
            false if value.is_callable() && self.native_name(value).is_none() => self.callback(value, Answer::Plain),
            false => self.base_value(value),
        })?;
        let result = prepared.apply(function).inspect_err(|error| error.set_traceback(self.py, None))?;
        if has_type(&result, &self.known.pattern) && self.origin(&result).is_none() {
            self.add_note(&result, Note::MadeBy(function.clone(), prepared));
        }
        self.note_birth(&result);
        Ok(result)
    }

    /// Subscripts one of `typing`'s forms. That fills caches and compiles strings, but its result is only carried around.
    fn make_annotation(&self, function: &Obj<'py>, args: Args<'py>) -> PyResult<Obj<'py>> {
        let annotation = args.apply(function).map_err(|error| self.raises(error.to_string()))?;
        self.add_note(&annotation, Note::MadeBy(function.clone(), args));
        Ok(annotation)
    }

    /// An entry of a namespace whose `__getattr__` makes each on first use, as those of `torch.ops` do.
    /// The guard makes it too, so a plan holds whether or not anything has used the entry yet.
    pub fn filled_entry(&self, namespace: &Obj<'py>, name: &str) -> PyResult<Option<Obj<'py>>> {
        let Some(path) = self.outside(namespace).filter(|_| !name.starts_with("__")) else { return Ok(None) };
        let class = namespace.get_type();
        if raw_class_attr(&class, "__getattr__").is_none_or(|filler| self.treatment(&filler) != Some(&Treatment::Fill))
        {
            return Ok(None);
        }
        self.pin_function(&self.class_attr(&class, "__getattr__")?.unwrap_or_else(|| self.none()))?;
        let entry = Access::Filled(path, name.to_owned());
        if self.class_attr(&class, name)?.is_some() || self.found(self.path(entry.clone())).is_none() {
            return Ok(None);
        }
        self.read(entry)
    }

    /// Such a `__getattr__` itself, which is reached only for a name that it cannot make.
    fn refuse_entry(&self, function: &Obj<'py>, namespace: &Obj<'py>, name: &Obj<'py>) -> PyErr {
        let error = function.call1((namespace, name)).err().unwrap_or_else(|| self.opaque(namespace));
        error.set_traceback(self.py, None);
        error
    }
}
