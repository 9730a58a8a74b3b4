//! The builtin functions that look at the interpreter's own state, and numbers that stay symbols.

use pyo3::exceptions::{PyTypeError, PyWarning};
use pyo3::prelude::*;
use pyo3::types::PyType;
use stoker_ir::guard::Access;
use stoker_ir::plan::Entry;

use super::NativeCall;
use super::callbacks::Super;
use crate::known::has_type;
use crate::outside::journal::Callee;
use crate::outside::texts::is_text;
use crate::protocols::binary_named;
use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    pub(super) fn builtin_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        match (call.owner, call.method) {
            ("builtins", "print") => return self.replay_report(call.callee, call.args).map(Some),
            ("_warnings", "warn") => return self.replay_warning(call.callee, call.args).map(Some),
            ("functools.partial", "__new__") => return self.flatten_partial(call),
            _ => {}
        }
        let Some(args) = call.positional() else { return Ok(None) };
        if is_symbolic_function(call, args.len()) && self.is_symbolic_arithmetic(args) {
            // `math.pow` gives a float even for ints.
            let name = if (call.owner, call.method) == ("math", "pow") { "math.pow" } else { call.method };
            return self.arithmetic(name, args).map(Some);
        }
        if let ("_operator", [left, right]) = (call.owner, args)
            && let Some((op, in_place)) = binary_named(call.method)
        {
            return self.binary(op, in_place, left, right).map(Some);
        }
        let none = |()| self.none();
        Ok(Some(match (call.owner, call.method, args) {
            ("builtins", "len", [value]) => self.len(value)?,
            ("builtins", "isinstance", [value, classes]) => {
                self.boolean(self.class_test("__instancecheck__", value, classes)?)
            }
            ("builtins", "issubclass", [class, classes]) => {
                self.boolean(self.class_test("__subclasscheck__", class, classes)?)
            }
            ("builtins", "type", [value]) => self.type_of(value)?,
            ("builtins", "bool", [value]) => self.condition(value)?,
            ("builtins", "callable", [value]) => {
                self.boolean(self.class_attr(&self.type_of(value)?, "__call__")?.is_some())
            }
            ("builtins", "getattr", [object, name]) => self.get_attr(object, &self.attribute_name(name)?)?,
            ("builtins", "getattr", [object, name, default]) => {
                self.find_attr(object, &self.attribute_name(name)?)?.unwrap_or_else(|| default.clone())
            }
            ("builtins", "hasattr", [object, name]) => {
                self.boolean(self.find_attr(object, &self.attribute_name(name)?)?.is_some())
            }
            ("builtins", "setattr", [object, name, value]) => {
                self.set_attr(object, &self.attribute_name(name)?, Some(value)).map(none)?
            }
            ("builtins", "delattr", [object, name]) => {
                self.set_attr(object, &self.attribute_name(name)?, None).map(none)?
            }
            ("builtins", "vars", [object]) => self
                .find_attr(object, "__dict__")?
                .ok_or_else(|| PyTypeError::new_err("vars() argument must have __dict__"))?,
            ("builtins", "id", [value]) => self.id_of(value)?,
            ("builtins", "hash", [value]) => self.hash_of(call.callee, value)?,
            ("builtins", "iter", [iterable]) => self.iter(iterable)?,
            ("builtins", "next", [iterator]) => self.call_special(iterator, "__next__", Args::default())?,
            ("builtins", "next", [iterator, default]) => self.next(iterator)?.unwrap_or_else(|| default.clone()),
            ("builtins", "super", [start, object]) => {
                let proxy = Super { start: start.clone().unbind(), object: object.clone().unbind() };
                let proxy = Bound::new(self.py, proxy)?.into_any();
                self.add_note(&proxy, Note::MadeBy(call.callee.clone(), call.args.clone()));
                proxy
            }
            ("builtins", "locals" | "globals" | "vars" | "dir", [])
            | ("builtins", "eval" | "exec", _)
            | ("sys", "_getframe", _) => {
                return Err(self.unsupported(breaks::BYTECODE, format!("{}() looks at the running frame", call.method)));
            }
            ("sys", "getrecursionlimit", [])
            | ("_abc", "get_cache_token", [])
            | ("torch._C", "get_num_threads" | "_cuda_getDeviceCount", []) => self.read_existing(Access::Call(
                self.locate(call.callee)?.ok_or_else(|| self.opaque(call.callee))?,
                Vec::new(),
            ))?,
            ("sys", "exception", []) => self.stack.handling.borrow().clone().unwrap_or_else(|| self.none()),
            ("sys", "exc_info", []) => match self.stack.handling.borrow().clone() {
                Some(exception) => {
                    self.tuple(&[self.type_of(&exception)?, exception.clone(), self.traceback_of(&exception)?])?
                }
                None => self.tuple(&[self.none(), self.none(), self.none()])?,
            },
            _ => return Ok(None),
        }))
    }

    /// The traced frame that a report's `stacklevel` names, which then becomes the innermost, and how many
    /// frames beyond the traced ones it reaches.
    fn take_reported_caller(&self, args: &mut Args<'py>, is_logging: bool) -> Option<(Obj<'py>, u32, usize)> {
        let is_warning = |args: &Args<'py>| {
            !is_logging && args.positional.get(1).is_some_and(|category| category.is_instance_of::<PyType>())
        };
        let by_position = is_warning(args);
        let by_keyword = args.keywords.iter_mut().find(|(name, _)| name == "stacklevel").map(|(_, level)| level);
        let given = by_keyword.or(args.positional.get_mut(2).filter(|_| by_position));
        let level = given.as_ref().map_or(Some(1), |level| level.extract::<usize>().ok())?.max(1);
        let callers = self.stack.callers.borrow();
        let (function, line) = callers.iter().rev().nth(level - 1).or(callers.first())?;
        let beyond = level.saturating_sub(callers.len());
        if let Some(given) = given {
            *given = self.int(1 + beyond);
        }
        Some((function.clone(), *line, beyond))
    }

    /// A warning that a filter turns into an error must be raised in its place, so then eager runs the call.
    fn replay_warning(&self, callee: &Obj<'py>, args: &Args<'py>) -> PyResult<Obj<'py>> {
        let argument = |position: usize, name: &str| {
            let by_name = args.keywords.iter().find(|(own, _)| own == name).map(|(_, value)| value);
            args.positional.get(position).or(by_name).cloned().unwrap_or_else(|| self.none())
        };
        let category = match argument(0, "message") {
            warning if warning.is_instance_of::<PyWarning>() => self.type_of(&warning)?,
            _ => argument(1, "category"),
        };
        if !category.is_none() && !category.is_instance_of::<PyType>() {
            return Err(self.raises("TypeError: the category of a warning must be a class"));
        }
        self.require(Callee::Global("stoker._replay", "only_warns"), &Args::of(&[&category]))?;
        self.replay_report(callee, args)
    }

    /// Leaves a call that only reports something, as `print` does, until the graph has run.
    pub(super) fn replay_report(&self, callee: &Obj<'py>, args: &Args<'py>) -> PyResult<Obj<'py>> {
        if self.open_context_token().is_some() {
            return Err(self.unsupported(breaks::SIDE_EFFECT, "a report is made while a context variable is set"));
        }
        for (name, value) in args.keywords.iter().filter(|(name, _)| name == "exc_info" || name == "stack_info") {
            if self.truth(value)? {
                return Err(self.unsupported(breaks::SIDE_EFFECT, format!("a log record is made with {name}")));
            }
        }
        // What is printed must be as it is now. Streams, loggers and warning classes are only passed along.
        let unchanging = |value: &Obj<'py>| Ok(self.is_symbolic_number(value).then(|| value.clone()));
        let snapshot = |value: &Obj<'py>| {
            if is_text(value) || value.is_instance_of::<PyType>() || value.is_instance_of::<PyWarning>() {
                return Ok(value.clone());
            }
            self.plain_copy(value, 0, &unchanging)?.ok_or_else(|| self.opaque(value))
        };
        let is_method = has_type(callee, &self.known.function);
        let mut kept = Args::default();
        for (position, value) in args.positional.iter().enumerate() {
            kept.positional.push(if is_method && position == 0 { value.clone() } else { snapshot(value)? });
        }
        for (name, value) in &args.keywords {
            kept.keywords.push((name.clone(), if name == "file" { value.clone() } else { snapshot(value)? }));
        }
        let callee = callee.clone();
        let callee = match self.take_reported_caller(&mut kept, is_method) {
            // The callers of a resumed frame are really there only while an instruction runs for real.
            Some((.., 1..)) if matches!(self.request.entry, Entry::Resume { .. }) => {
                return Err(self.unsupported(breaks::SIDE_EFFECT, "a report names the caller of a broken frame"));
            }
            Some((function, line, _)) => Callee::From { callee, function, line },
            None => Callee::Value(callee),
        };
        self.replay_in_order(callee, kept).map(|()| self.none())
    }
}

/// The functions of numbers that the recorder can apply to symbols.
fn is_symbolic_function(call: &NativeCall<'_, '_>, arguments: usize) -> bool {
    match (call.owner, arguments) {
        ("builtins", 1) => matches!(call.method, "int" | "float" | "abs" | "round"),
        ("builtins", 2) => matches!(call.method, "min" | "max" | "pow"),
        ("math", 1) => "sqrt exp expm1 log log2 log10 log1p sin cos tan tanh atan fabs floor ceil trunc"
            .split(' ')
            .any(|known| known == call.method),
        ("math", 2) => call.method == "pow",
        _ => false,
    }
}
