//! Runs one instruction for real. Whatever may reach the user's code runs in a snippet, with Python's own errors.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyDict, PyInt, PySlice, PyString, PyTuple};
use pyo3::{ffi, intern};
use stoker_cpython::instr::{BinaryOp, CompareOp, Conversion, Instr, Label, Test, UnaryOp};
use stoker_cpython::{Obj, call_from, is_lazy_import, layout, native_name};

use crate::frame::Frame;

/// Callees that look at the frame which calls them.
const NEED_A_REAL_FRAME: [&str; 8] = [
    "builtins.breakpoint",
    "builtins.dir",
    "builtins.eval",
    "builtins.exec",
    "builtins.locals",
    "builtins.super",
    "builtins.vars",
    "sys._getframe",
];

pub(crate) enum Flow<'py> {
    Next,
    Jump(Label),
    Return(Obj<'py>),
    /// Nothing has changed, and only CPython can run this.
    NeedsCPython,
}

macro_rules! builtin {
    ($py:expr, $name:literal) => {{
        static BUILTIN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        BUILTIN.import($py, "builtins", $name)?
    }};
}

impl<'py> Frame<'py> {
    /// Runs the current instruction. The position stays, so that an exception finds its handler.
    pub fn step(&mut self) -> PyResult<Flow<'py>> {
        let py = self.py();
        match self.current().instr {
            Instr::Nop => {}
            Instr::Pop => _ = self.state.stack.pop(),
            Instr::PushNull => self.state.stack.push(None),
            Instr::Swap(depth) => {
                let (other, top) = (self.position(depth)?, self.position(1)?);
                self.state.stack.swap(other, top);
            }
            Instr::LoadConst(index) => self.push(self.constant(index)?),
            Instr::LoadSmallInt(value) => self.push(PyInt::new(py, value).into_any()),
            Instr::LoadBuiltin(name) => self.push(py.import(intern!(py, "builtins"))?.getattr(name)?),
            Instr::LoadLocal(slot) => return Ok(self.push_if_found(self.state.locals[slot as usize].clone())),
            Instr::StoreLocal(slot) => self.state.locals[slot as usize] = self.state.stack.pop().flatten(),
            Instr::LoadGlobal(name) => return Ok(self.push_if_found(self.global(&self.name(name)?)?)),
            Instr::Return => return self.pop().map(Flow::Return),

            Instr::LoadAttr(name) => self.attribute(name, 1, builtin!(py, "getattr")).map(|value| self.push(value))?,
            Instr::LoadMethod(name) => {
                let method = self.attribute(name, 1, builtin!(py, "getattr"))?;
                self.state.stack.extend([None, Some(method)]);
            }
            Instr::StoreAttr(name) => _ = self.attribute(name, 2, builtin!(py, "setattr"))?,
            Instr::DeleteAttr(name) => _ = self.attribute(name, 1, builtin!(py, "delattr"))?,
            Instr::GetItem => self.evaluate(2, "return a[b]")?,
            Instr::SetItem => _ = self.consume(3, "b[c] = a")?,
            Instr::DeleteItem => _ = self.consume(2, "del a[b]")?,
            Instr::BuildSlice(2) => {
                self.consume_all(2, |_, ends| py.get_type::<PySlice>().call1(PyTuple::new(py, ends)?))?
            }

            Instr::Unary(op) => self.evaluate(1, &format!("return {} a", unary_sign(op)))?,
            Instr::Binary { op, in_place: false } => self.evaluate(2, &format!("return a {} b", binary_sign(op)))?,
            Instr::Binary { op, in_place: true } => self.evaluate(2, &format!("a {}= b; return a", binary_sign(op)))?,
            Instr::Compare(op) => self.evaluate(2, &format!("return a {} b", comparison_sign(op)))?,
            Instr::Is { negated } => self.evaluate(2, if negated { "return a is not b" } else { "return a is b" })?,
            Instr::Contains { negated } => {
                self.evaluate(2, if negated { "return a not in b" } else { "return a in b" })?
            }
            Instr::Format { conversion, has_spec } => {
                let spec = if has_spec { ":{b}" } else { "" };
                self.evaluate(
                    1 + u32::from(has_spec),
                    &format!("return f'{{a{}{spec}}}'", conversion_sign(conversion)),
                )?;
            }

            Instr::Unpack(count) => self.unpack(count, None)?,
            Instr::UnpackStar { before, after } => self.unpack(before + 1 + after, Some(before))?,
            Instr::ListExtend(depth) => _ = self.add_to(depth, 1, "a += [*b]")?,
            Instr::SetAdd(depth) => _ = self.add_to(depth, 1, "a.add(b)")?,
            Instr::SetUpdate(depth) => _ = self.add_to(depth, 1, "a.update(b)")?,
            Instr::DictAdd(depth) => _ = self.add_to(depth, 2, "a[b] = c")?,
            Instr::DictUpdate { depth, unique: false } => _ = self.add_to(depth, 1, "a.update({**b})")?,
            Instr::DictUpdate { depth, unique: true } => return self.merge_keywords(depth),
            Instr::BuildSet(count) => self.consume_all(count, |frame, items| {
                frame.call(builtin!(py, "set"), &[PyTuple::new(py, items)?.into_any()])
            })?,
            Instr::BuildDict(count) => self.consume_all(2 * count, |frame, items| {
                let pairs = PyTuple::new(py, items.chunks(2).map(|pair| (&pair[0], &pair[1])))?;
                frame.call(builtin!(py, "dict"), &[pairs.into_any()])
            })?,

            Instr::Jump(target) => return Ok(Flow::Jump(target)),
            Instr::JumpIf(test, target) => {
                let value = self.pop()?;
                return Ok(if self.holds(test, &value)? { Flow::Jump(target) } else { Flow::Next });
            }
            Instr::JumpIfOrPop(truth, target) if self.holds(Test::True, &self.peek(1)?)? == truth => {
                return Ok(Flow::Jump(target));
            }
            Instr::JumpIfOrPop(..) => _ = self.pop()?,
            Instr::GetIter => self.consume_all(1, |frame, iterable| frame.call(builtin!(py, "iter"), iterable))?,
            Instr::ForIter(target) => return self.next_item(target),

            Instr::Call { args, keywords } => return self.call_with(args, keywords),
            Instr::CallUnpacked { has_keywords } => return self.call_with_unpacked(has_keywords),
            Instr::EnterWith => return self.enter_with(),
            Instr::Import(name) => return self.import(name),
            Instr::ImportFrom(name) => {
                let found =
                    self.call(builtin!(py, "getattr"), &[self.peek(1)?, self.name(name)?, self.state.code.clone()])?;
                return Ok(self.push_if_found(Some(found).filter(|found| !found.is(&self.state.code))));
            }
            _ => return Ok(Flow::NeedsCPython),
        }
        Ok(Flow::Next)
    }

    fn constant(&self, index: u32) -> PyResult<Obj<'py>> {
        self.state.code.getattr(intern!(self.py(), "co_consts"))?.get_item(index)
    }

    fn name(&self, index: u32) -> PyResult<Obj<'py>> {
        self.state.code.getattr(intern!(self.py(), "co_names"))?.get_item(index)
    }

    /// `None` also where a scope is no plain dict, or the name has yet to be imported.
    fn global(&self, name: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
        for scope in [intern!(self.py(), "__globals__"), intern!(self.py(), "__builtins__")] {
            let Ok(scope) = self.state.function.getattr(scope)?.cast_into_exact::<PyDict>() else { break };
            if let Some(found) = scope.get_item(name)? {
                // SAFETY: it is live.
                return Ok(Some(found).filter(|found| !unsafe { is_lazy_import(found.as_ptr()) }));
            }
        }
        Ok(None)
    }

    fn push_if_found(&mut self, value: Option<Obj<'py>>) -> Flow<'py> {
        value.map(|value| self.push(value)).map_or(Flow::NeedsCPython, |()| Flow::Next)
    }

    /// Pops this many entries, bottom first, without the nulls among them.
    fn take(&mut self, count: u32) -> PyResult<Vec<Obj<'py>>> {
        let start = self.position(count)?;
        Ok(self.state.stack.drain(start..).flatten().collect())
    }

    fn consume(&mut self, count: u32, body: &str) -> PyResult<Obj<'py>> {
        let operands = self.take(count)?;
        self.run(body, &operands.iter().collect::<Vec<_>>())
    }

    fn evaluate(&mut self, count: u32, body: &str) -> PyResult<()> {
        self.consume(count, body).map(|result| self.push(result))
    }

    fn consume_all(&mut self, count: u32, make: impl FnOnce(&Self, &[Obj<'py>]) -> PyResult<Obj<'py>>) -> PyResult<()> {
        let operands = self.take(count)?;
        make(self, &operands).map(|result| self.push(result))
    }

    /// Calls `getattr`, `setattr` or `delattr`. The object is on top, with any new value under it.
    fn attribute(&mut self, name: u32, operands: u32, function: &Obj<'py>) -> PyResult<Obj<'py>> {
        let mut args = self.take(operands)?;
        args.reverse();
        args.insert(1, self.name(name)?);
        self.call(function, &args)
    }

    /// Runs a snippet on the container at `depth` under the operands, and then those.
    fn add_to(&mut self, depth: u32, count: u32, body: &str) -> PyResult<Obj<'py>> {
        let (operands, container) = (self.take(count)?, self.peek(depth)?);
        self.run(body, &[&container].into_iter().chain(&operands).collect::<Vec<_>>())
    }

    /// Errors here name the callee, so CPython is left to raise them.
    fn merge_keywords(&mut self, depth: u32) -> PyResult<Flow<'py>> {
        let (keywords, mapping) = (self.peek(depth + 1)?, self.peek(1)?);
        if special(&mapping, intern!(self.py(), "keys"))?.is_none() {
            return Ok(Flow::NeedsCPython);
        }
        self.evaluate(1, "return {**a}")?;
        if !self.run("return a.keys().isdisjoint(b)", &[&keywords, &self.peek(1)?])?.is_truthy()? {
            return Ok(Flow::NeedsCPython);
        }
        self.add_to(depth, 1, "a.update(b)").map(|_| Flow::Next)
    }

    fn unpack(&mut self, count: u32, star: Option<u32>) -> PyResult<()> {
        let list = |star| (0..count).map(|at| format!("{}v{at},", if Some(at) == star { "*" } else { "" })).collect();
        let (targets, values): (String, String) = (list(star), list(None));
        let items = self.consume(1, &format!("[{targets}] = a; return ({values})"))?.cast_into::<PyTuple>()?;
        self.state.stack.extend(items.iter().rev().map(Some));
        Ok(())
    }

    fn holds(&self, test: Test, value: &Obj<'py>) -> PyResult<bool> {
        let truth = || match value.cast_exact::<PyBool>() {
            Ok(truth) => Ok(truth.is_true()),
            Err(_) => self.run("return not not a", &[value])?.is_truthy(),
        };
        Ok(match test {
            Test::True => truth()?,
            Test::False => !truth()?,
            Test::None => value.is_none(),
            Test::NotNone => !value.is_none(),
        })
    }

    fn next_item(&mut self, end: Label) -> PyResult<Flow<'py>> {
        // No iterator can yield this new object.
        let exhausted = PyDict::new(self.py()).into_any();
        let item = self.call(builtin!(self.py(), "next"), &[self.peek(1)?, exhausted.clone()])?;
        if item.is(&exhausted) {
            return self.pop().map(|_| Flow::Jump(end));
        }
        self.push(item);
        Ok(Flow::Next)
    }

    /// The two slots that hold what the current instruction calls, and its `self`. Empty if it is no call.
    pub fn callee(&self) -> &[Option<Obj<'py>>] {
        let operands = match self.current().instr {
            Instr::Call { args, .. } => args,
            Instr::CallUnpacked { has_keywords } => 1 + u32::from(has_keywords),
            _ => return &[],
        };
        self.position(operands + 2).map_or(&[], |start| &self.state.stack[start..start + 2])
    }

    /// Whether the callee in the two slots under this many operands looks at its caller's frame.
    fn calls_introspection(&self, operands: u32) -> PyResult<bool> {
        let mut slots = self.state.stack[self.position(operands + 2)?..].iter().flatten();
        let name = slots.next().and_then(native_name);
        let is_told_its_class = name.as_deref() == Some("builtins.super")
            && matches!(self.current().instr, Instr::Call { .. })
            && slots.count() == 2;
        Ok(!is_told_its_class && name.is_some_and(|name| NEED_A_REAL_FRAME.contains(&name.as_str())))
    }

    fn call_with(&mut self, args: u32, keywords: Option<u32>) -> PyResult<Flow<'py>> {
        if self.calls_introspection(args)? {
            return Ok(Flow::NeedsCPython);
        }
        let names = keywords.map(|names| self.constant(names)?.extract::<Vec<Obj>>()).transpose()?.unwrap_or_default();
        self.consume_all(args + 2, |frame, operands| {
            call_from(&frame.state.function, frame.current().line, &operands[0], &operands[1..], &names)
        })?;
        Ok(Flow::Next)
    }

    fn call_with_unpacked(&mut self, has_keywords: bool) -> PyResult<Flow<'py>> {
        let count = 1 + u32::from(has_keywords);
        if self.calls_introspection(count)? {
            return Ok(Flow::NeedsCPython);
        }
        // Such a call never has a `self`, so one of its two slots is null.
        self.consume_all(count + 2, |frame, operands| {
            let body = if operands.len() == 3 { "return a(*b, **c)" } else { "return a(*b)" };
            frame.run(body, &operands.iter().collect::<Vec<_>>())
        })?;
        Ok(Flow::Next)
    }

    fn enter_with(&mut self) -> PyResult<Flow<'py>> {
        let (py, manager) = (self.py(), self.peek(1)?);
        let methods = (special(&manager, intern!(py, "__enter__"))?, special(&manager, intern!(py, "__exit__"))?);
        let (Some(enter), Some(exit)) = methods else { return Ok(Flow::NeedsCPython) };
        self.pop()?;
        self.push(exit);
        self.call(&enter, &[]).map(|entered| self.push(entered))?;
        Ok(Flow::Next)
    }

    fn import(&mut self, name: u32) -> PyResult<Flow<'py>> {
        let py = self.py();
        let builtins = self.state.function.getattr(intern!(py, "__builtins__"))?;
        let Ok(import) = builtins.get_item(intern!(py, "__import__")) else { return Ok(Flow::NeedsCPython) };
        let (from, level) = (self.pop()?, self.pop()?);
        let globals = self.state.function.getattr(intern!(py, "__globals__"))?;
        let module = self.call(&import, &[self.name(name)?, globals, py.None().into_bound(py), from, level])?;
        self.push(module);
        Ok(Flow::Next)
    }
}

/// A method looked up on the class alone, and bound to the object.
fn special<'py>(object: &Obj<'py>, name: &Bound<'py, PyString>) -> PyResult<Option<Obj<'py>>> {
    let (py, class) = (object.py(), object.get_type());
    // SAFETY: all objects are live and owned here, and `__get__` gives a new reference.
    unsafe {
        let found = layout::class_attribute(class.as_type_ptr(), name.as_ptr());
        let Some(found) = Bound::from_borrowed_ptr_or_opt(py, found) else { return Ok(None) };
        match (*ffi::Py_TYPE(found.as_ptr())).tp_descr_get {
            Some(get) => {
                Bound::from_owned_ptr_or_err(py, get(found.as_ptr(), object.as_ptr(), class.as_ptr())).map(Some)
            }
            None => Ok(Some(found)),
        }
    }
}

fn unary_sign(op: UnaryOp) -> &'static str {
    match op {
        UnaryOp::Positive => "+",
        UnaryOp::Negative => "-",
        UnaryOp::Invert => "~",
        UnaryOp::Not => "not",
        UnaryOp::Truth => "not not",
    }
}

fn binary_sign(op: BinaryOp) -> &'static str {
    match op {
        BinaryOp::Add => "+",
        BinaryOp::And => "&",
        BinaryOp::FloorDivide => "//",
        BinaryOp::LeftShift => "<<",
        BinaryOp::MatrixMultiply => "@",
        BinaryOp::Multiply => "*",
        BinaryOp::Remainder => "%",
        BinaryOp::Or => "|",
        BinaryOp::Power => "**",
        BinaryOp::RightShift => ">>",
        BinaryOp::Subtract => "-",
        BinaryOp::TrueDivide => "/",
        BinaryOp::Xor => "^",
    }
}

fn comparison_sign(op: CompareOp) -> &'static str {
    match op {
        CompareOp::Lt => "<",
        CompareOp::Le => "<=",
        CompareOp::Eq => "==",
        CompareOp::Ne => "!=",
        CompareOp::Gt => ">",
        CompareOp::Ge => ">=",
    }
}

fn conversion_sign(conversion: Conversion) -> &'static str {
    match conversion {
        Conversion::None => "",
        Conversion::Str => "!s",
        Conversion::Repr => "!r",
        Conversion::Ascii => "!a",
    }
}
