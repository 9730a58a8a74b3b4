//! Recipes that rebuild an interpreter value as a real object when the plan runs.

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict, PyFrozenSet, PyIterator, PyList, PySlice, PyTuple, PyType};
use stoker_ir::guard::Literal;
use stoker_ir::script::{Make, Var};
use stoker_record::Symbolic;

use super::Placeholder;
use crate::known::{address, has_type, is_kind};
use crate::natives::is_scalar;
use crate::natives::numpy::NumpyValue;
use crate::outside::texts::Spelling;
use crate::protocols::attributes::raw_instance_dict;
use crate::tracer::{DEPTH_LIMIT, Halt, Note, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    /// Moves the break back to where the value was made, so that eager makes it.
    pub(super) fn cannot_rebuild(&self, value: &Obj<'py>) -> PyErr {
        let at = match self.note(value).as_deref() {
            Some(Note::Born(born) | Note::Walks { born, .. }) => *born,
            _ => 0,
        };
        let name = self.generator_index(value).and_then(|index| self.generator_name(index));
        self.stop(Halt::Break {
            code: breaks::ESCAPES,
            detail: format!("a {}", name.unwrap_or_else(|| self.class_name(value))),
            at: Some(at),
        })
    }

    fn remember(&self, value: &Obj<'py>, var: Var) -> Var {
        self.effects.builder.borrow_mut().built.insert(address(value), (value.clone(), var));
        var
    }

    fn already_built(&self, value: &Obj<'py>) -> Option<Var> {
        self.effects.builder.borrow().built.get(&address(value)).map(|(_, var)| *var)
    }

    fn replay_helper(&self, name: &str, args: &[Var]) -> Var {
        self.emit_call(self.global("stoker._replay", name), args)
    }

    fn build_all(&self, values: &Obj<'py>) -> PyResult<Vec<Var>> {
        values.try_iter()?.map(|value| self.build(&value?)).collect()
    }

    fn build_attrs(&self, value: &Obj<'py>, names: &[&str]) -> PyResult<Vec<Var>> {
        names.iter().map(|name| self.build(&value.getattr(*name)?)).collect()
    }

    fn emit_set_attr(&self, owner: Var, name: &str, value: &Obj<'py>) -> PyResult<()> {
        self.emit_call(
            self.global("builtins", "object.__setattr__"),
            &[owner, self.build(&self.text(name))?, self.build(value)?],
        );
        Ok(())
    }

    pub(super) fn build(&self, value: &Obj<'py>) -> PyResult<Var> {
        if let Some(var) = self.already_built(value) {
            return Ok(var);
        }
        if self.stack.depth.get() >= 2 * DEPTH_LIMIT {
            return Err(self.over_limit("a result is nested too deeply".to_owned()));
        }
        self.stack.depth.set(self.stack.depth.get() + 1);
        let var = self.build_anew(value);
        self.stack.depth.set(self.stack.depth.get() - 1);
        Ok(self.remember(value, var?))
    }

    fn build_anew(&self, value: &Obj<'py>) -> PyResult<Var> {
        self.refuse_unmade_class(value)?;
        self.refuse_unknown_part(value, None)?;
        if let Some(path) = self.origin(value).or_else(|| self.text_path(value)) {
            return Ok(self.emit(Make::Found(path)));
        }
        if let Some(symbolic) = self.recorder.symbolic(value) {
            return self.build_symbolic(value, symbolic);
        }
        match self.note(value).as_deref() {
            Some(Note::StandsFor(original)) => return self.build(original),
            Some(Note::MadeBy(callee, args)) => {
                let var = self.remember(value, self.emit(self.prepare_call(self.build(callee)?, args)?));
                if let Some(attributes) = raw_instance_dict(value).filter(|_| is_kind(value, &self.known.tensor)) {
                    self.build_instance_dict(var, &attributes)?;
                }
                return Ok(var);
            }
            Some(Note::IdOf(object)) => {
                return Ok(self.emit_call(self.global("builtins", "id"), &[self.build(object)?]));
            }
            Some(Note::ProxyOf(mapping)) => {
                return Ok(self.emit_call(self.global("types", "MappingProxyType"), &[self.build(mapping)?]));
            }
            Some(Note::ConstantOf(function, index)) => {
                let code = match self.origin(function) {
                    Some(_) => self.emit(Make::Attr(self.build(function)?, "__code__".to_owned())),
                    None => self.build(&function.getattr("__code__")?)?,
                };
                return Ok(self.emit(Make::Item(self.emit(Make::Attr(code, "co_consts".to_owned())), *index)));
            }
            Some(Note::Walks { method, source, .. }) => return self.build_dict_iterator(value, method, source),
            Some(Note::Memoised | Note::Born(_) | Note::Tensor { .. } | Note::Follower(_)) | None => {}
        }
        let is_id = |item: Obj<'py>| matches!(self.note(&item).as_deref(), Some(Note::IdOf(_)));
        let holds_id = || value.cast::<PyTuple>().is_ok_and(|items| items.iter().any(is_id));
        let literal = stoker_guards::literal_of(value).filter(|_| !holds_id() && !value.is_instance_of::<PySlice>());
        if let Some(literal) = literal.filter(|literal| !self.may_hold_text(value, literal)) {
            return self.build_literal(value, literal);
        }
        if let Ok(placeholder) = value.cast_exact::<Placeholder>() {
            return Ok(placeholder.get().0);
        }
        if let Ok(array) = value.cast_exact::<NumpyValue>() {
            return Ok(array.get().var);
        }
        if value.is_instance_of::<PyType>() || self.native_name(value).is_some() {
            return self.build_named(value);
        }
        self.build_fresh(value)
    }

    fn build_literal(&self, value: &Obj<'py>, literal: Literal) -> PyResult<Var> {
        let operator =
            |name: &str, left: Var, right: Var| self.emit_call(self.global("operator", name), &[left, right]);
        Ok(match self.spelling(value, &literal)? {
            None => self.emit(Make::Literal(literal)),
            Some(Spelling::Whole(path)) => self.found_var(path),
            Some(Spelling::Slice(path, start, end)) => {
                let bounds = [Literal::Int(start as i64), Literal::Int(end as i64), Literal::None];
                operator("getitem", self.found_var(path), self.emit(Make::Literal(Literal::Slice(bounds.into()))))
            }
            Some(Spelling::Between(before, path, after)) => {
                operator("add", operator("add", self.build(&before)?, self.found_var(path)), self.build(&after)?)
            }
        })
    }

    /// Its pickled form is only a copy of what is left, which would miss later writes to the dict.
    fn build_dict_iterator(&self, iterator: &Obj<'py>, method: &Obj<'py>, source: &Obj<'py>) -> PyResult<Var> {
        let left = iterator.call_method0("__reduce__").and_then(|reduced| reduced.get_item(1)?.get_item(0)?.len());
        let is_current = self.effects.builder.borrow().effects_are_made || self.write_count() == 0;
        let left = left.ok().filter(|_| is_current).ok_or_else(|| self.cannot_rebuild(iterator))?;
        let (whole, method) = match self.is_container(source) {
            true => (self.container_len(source)?, self.build(method)?),
            // No module names the classes of an ordered dict's views.
            false => (
                source.len()?,
                self.global("builtins", method.getattr("__name__")?.extract::<&str>()?.trim_matches('_')),
            ),
        };
        let again = self.emit_call(method, &[self.build(source)?]);
        let taken = whole.saturating_sub(left);
        Ok(self.replay_helper("skip", &[again, self.build(&self.int(taken))?]))
    }

    fn build_symbolic(&self, value: &Obj<'py>, symbolic: Symbolic) -> PyResult<Var> {
        Ok(match symbolic {
            Symbolic::Int(size) => self.emit(Make::Int(size)),
            Symbolic::Real(real) => self.emit(Make::Real(real)),
            Symbolic::Bool(cond) => self.emit(Make::Bool(cond)),
            Symbolic::Tensor(_) if self.recorder.wrapped(value).is_some() => return Err(self.transform_escapes()),
            Symbolic::Tensor(_) => {
                let id = self.recorder.export(value);
                let var = self.effects.builder.borrow_mut().tensor(id);
                let note = self.note(value);
                let Some(Note::Tensor { class, attributes }) = note.as_deref() else { return Ok(var) };
                let var = if class.is(&self.known.tensor) {
                    var
                } else {
                    self.replay_helper("as_subclass", &[var, self.build(class)?])
                };
                self.build_instance_dict(self.remember(value, var), attributes)?;
                var
            }
        })
    }

    /// A class or C function, by its place in a module or in its class.
    fn build_named(&self, value: &Obj<'py>) -> PyResult<Var> {
        if let Some((module, name)) = self.global_name(value) {
            return Ok(self.global(&module, &name));
        }
        let owner = value.getattr("__objclass__").or_else(|_| value.getattr("__self__")).ok();
        let owner = owner.filter(|owner| owner.is_instance_of::<PyType>()).ok_or_else(|| self.cannot_rebuild(value))?;
        let namespace = self.emit(Make::Attr(self.build(&owner)?, "__dict__".to_owned()));
        Ok(self.emit_call(self.global("operator", "getitem"), &[namespace, self.build(&value.getattr("__name__")?)?]))
    }

    fn build_fresh(&self, value: &Obj<'py>) -> PyResult<Var> {
        let known = self.known;
        if value.is_exact_instance_of::<PyTuple>() {
            return Ok(self.emit(Make::Tuple(self.build_all(value)?)));
        }
        if value.is_exact_instance_of::<PyList>() || value.is_exact_instance_of::<PyDict>() {
            return self.build_display(value);
        }
        if has_type(value, &known.cell) {
            let cell = self.emit_call(self.global("types", "CellType"), &[]);
            self.effects.builder.borrow_mut().empty_cells.push((value.clone(), cell));
            return Ok(cell);
        }
        if has_type(value, &known.function) {
            return self.build_function(value);
        }
        if has_type(value, &known.method) {
            return Ok(self.replay_helper("bind", &self.build_attrs(value, &["__func__", "__self__"])?));
        }
        if value.is_instance_of::<PySlice>() {
            return Ok(
                self.emit_call(self.global("builtins", "slice"), &self.build_attrs(value, &["start", "stop", "step"])?)
            );
        }
        let (class, base) = (value.get_type(), self.c_constructor_owner(&value.get_type())?);
        let is_simple = base.is(self.py.get_type::<PyAny>()) && (self.native_name(&class).is_none() || class.is(&base));
        if is_simple
            || (is_scalar(value) && self.native_name(&class).is_none())
            || self.is_container(value)
            || value.is_instance_of::<PyTuple>()
            || value.is_instance_of::<PyBaseException>()
        {
            return self.build_instance(value, &base);
        }
        // The pickled form of these forgets that their container has changed, on which they must raise.
        let watches = |name: &str| name.ends_with("iterator") && (name.contains("deque") || name.contains("set_"));
        if self.native_name(&class).is_none_or(|name| watches(&name)) || self.generator_index(value).is_some() {
            return Err(self.cannot_rebuild(value));
        }
        self.build_pickled(value)
    }

    fn build_display(&self, value: &Obj<'py>) -> PyResult<Var> {
        let make = |items: Vec<Var>| match value.is_instance_of::<PyList>() {
            true => Make::List(items),
            false => Make::Dict(items.chunks(2).map(|pair| (pair[0], pair[1])).collect()),
        };
        if self.effects.builder.borrow().unfinished.contains(&address(value)) {
            return Ok(self.emit(make(Vec::new())));
        }
        let items: Vec<_> = match value.cast::<PyDict>() {
            Ok(dict) => dict.iter().flat_map(|(key, value)| [key, value]).collect(),
            Err(_) => value.extract()?,
        };
        self.effects.builder.borrow_mut().unfinished.push(address(value));
        let whole = self.emit(make(self.build_all(&self.list(&items)?)?));
        self.effects.builder.borrow_mut().unfinished.pop();
        let Some(shell) = self.already_built(value) else { return Ok(whole) };
        self.replay_helper("refill", &[shell, whole]);
        Ok(shell)
    }

    fn build_function(&self, function: &Obj<'py>) -> PyResult<Var> {
        if self.known.is_model(function)? {
            return Err(self.cannot_rebuild(function));
        }
        let names = ["__code__", "__globals__", "__name__", "__defaults__", "__closure__"];
        let var = self.remember(
            function,
            self.emit_call(self.global("types", "FunctionType"), &self.build_attrs(function, &names)?),
        );
        let parts = names.iter().map(|name| function.getattr(*name)).collect::<PyResult<Vec<_>>>()?;
        let pristine = self.known.function.call1(PyTuple::new(self.py, parts)?)?;
        for name in stoker_cpython::behaviour::function_attributes(function)? {
            let own = function.getattr(name)?;
            let is_empty = own.cast_exact::<PyDict>().is_ok_and(|dict| dict.is_empty());
            if !own.is(pristine.getattr(name)?) && !is_empty {
                self.emit_set_attr(var, name, &own)?;
            }
        }
        self.build_instance_dict(var, &function.getattr("__dict__")?).map(|()| var)
    }

    pub(super) fn fill_cells(&self) -> PyResult<()> {
        loop {
            let next = self.effects.builder.borrow_mut().empty_cells.pop();
            let Some((cell, var)) = next else { return Ok(()) };
            if let Ok(contents) = cell.getattr("cell_contents") {
                self.emit_set_attr(var, "cell_contents", &contents)?;
            }
        }
    }

    /// Makes an instance without running any of its class's code, then gives it its contents and attributes.
    fn build_instance(&self, value: &Obj<'py>, base: &Obj<'py>) -> PyResult<Var> {
        if is_kind(value, &self.known.builtin("BaseExceptionGroup")?) {
            return Err(self.cannot_rebuild(value));
        }
        let class = value.get_type();
        let mut args = vec![self.build(&class)?];
        let is_frozen = value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyFrozenSet>();
        if is_frozen {
            args.push(self.build(&self.listed_contents(value)?)?);
        } else if is_scalar(value) {
            args.push(self.build(&self.base_value(value)?)?);
        }
        let constructor = self.emit(Make::Attr(self.build(base)?, "__new__".to_owned()));
        let var = self.remember(value, self.emit_call(constructor, &args));
        let field = |owner: &Obj<'py>, name: &str| self.build(&owner.getattr(name)?.call_method1("__get__", (value,))?);
        if value.is_instance_of::<PyBaseException>() {
            let owner = self.py.get_type::<PyBaseException>().into_any();
            let error_args = owner.getattr("args")?.call_method1("__get__", (value,))?;
            // C code may put a named tuple there, which Python code cannot.
            if !error_args.is_exact_instance_of::<PyTuple>() {
                return Err(self.cannot_rebuild(value));
            }
            self.replay_helper(
                "fill_exception",
                &[var, self.build(&error_args)?, field(&owner, "__context__")?, field(&owner, "__cause__")?],
            );
            let traceback = owner.getattr("__traceback__")?.call_method1("__get__", (value,))?;
            if self.origin(&traceback).is_some() {
                self.emit_set_attr(var, "__traceback__", &traceback)?;
            }
            for (function, line) in self.lines_passed(value) {
                let (function, callee) = (self.build(&function)?, self.global("stoker._replay", "pass_through_caller"));
                self.emit(Make::CallFrom { function, line, callee, args: vec![var], keywords: Vec::new() });
            }
        } else if is_kind(value, &self.known.deque) {
            let parts = [var, self.build(&self.listed_contents(value)?)?, field(&self.known.deque, "maxlen")?];
            self.emit_call(self.global("collections", "deque.__init__"), &parts);
        } else if self.is_container(value) && !is_frozen {
            self.replay_helper("refill", &[var, self.build(&self.listed_contents(value)?)?]);
        }
        if !is_frozen {
            self.build_slots(value, var)?;
        }
        if let Some(attributes) = raw_instance_dict(value) {
            self.build_instance_dict(var, &attributes)?;
        }
        Ok(var)
    }

    fn build_slots(&self, value: &Obj<'py>, var: Var) -> PyResult<()> {
        let is_exception = value.is_instance_of::<PyBaseException>();
        for owner in value.get_type().mro() {
            let is_native = self.native_name(&owner).is_some();
            if is_native && !is_exception && !owner.is(&self.known.default_dict) {
                continue;
            }
            for member in owner.getattr("__dict__")?.call_method0("values")?.try_iter()? {
                let member = member?;
                if has_type(&member, &self.known.member_descriptor)
                    && let Ok(held) = member.call_method1("__get__", (value,))
                    // C reports a field that was never set as `None`.
                    && !(is_native && held.is_none())
                {
                    self.emit_set_attr(var, &member.getattr("__name__")?.to_string(), &held)?;
                }
            }
        }
        Ok(())
    }

    fn build_instance_dict(&self, owner: Var, attributes: &Obj<'py>) -> PyResult<()> {
        if attributes.is_truthy()? { self.emit_set_attr(owner, "__dict__", attributes) } else { Ok(()) }
    }

    /// Iterators, partials and other C objects say how to remake them when they are pickled.
    fn build_pickled(&self, value: &Obj<'py>) -> PyResult<Var> {
        let reduced = value.call_method0("__reduce__").ok().and_then(|reduced| reduced.extract::<Vec<Obj<'py>>>().ok());
        let Some([callee, args, state @ ..]) = reduced.as_deref().filter(|parts| parts.len() <= 3) else {
            return Err(self.cannot_rebuild(value));
        };
        // An iterator's place means nothing in a container whose changes are still to be made.
        let is_changed = |part: Obj<'py>| match self.note(&part).as_deref() {
            Some(Note::StandsFor(source)) => self.was_changed(source),
            _ => false,
        };
        if !self.effects.builder.borrow().effects_are_made && args.try_iter()?.flatten().any(is_changed) {
            return Err(self.cannot_rebuild(value));
        }
        // Unpickling moves a place beyond the end of a shortened sequence back into it.
        let sequence =
            args.get_item(0).ok().filter(|it| it.is_instance_of::<PyList>() || it.is_instance_of::<PyByteArray>());
        if let (Some(sequence), Some(Ok(place))) = (sequence, state.first().map(|place| place.extract::<i64>()))
            && value.is_instance_of::<PyIterator>()
            && place + i64::from(callee.is(&self.py.import("builtins")?.getattr("reversed")?))
                > self.contents(&sequence)?.len()? as i64
        {
            return Err(self.cannot_rebuild(value));
        }
        let var = self.remember(value, self.emit_call(self.build(callee)?, &self.build_all(args)?));
        for state in state.iter().filter(|state| !state.is_none()) {
            self.replay_helper("restore_state", &[var, self.build(state)?]);
        }
        Ok(var)
    }
}
