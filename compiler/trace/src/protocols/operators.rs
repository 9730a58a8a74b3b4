//! Operators, truth, length and subscripts.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString, PyType};
use stoker_cpython::instr::{BinaryOp, CompareOp, UnaryOp};
use stoker_record::{Failure, Symbolic};

use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

/// Each operator with the stem of its method names, and how Python writes it.
const BINARY: [(BinaryOp, &str, &str); 13] = [
    (BinaryOp::Add, "add", "+"),
    (BinaryOp::And, "and", "&"),
    (BinaryOp::FloorDivide, "floordiv", "//"),
    (BinaryOp::LeftShift, "lshift", "<<"),
    (BinaryOp::MatrixMultiply, "matmul", "@"),
    (BinaryOp::Multiply, "mul", "*"),
    (BinaryOp::Remainder, "mod", "%"),
    (BinaryOp::Or, "or", "|"),
    (BinaryOp::Power, "pow", "** or pow()"),
    (BinaryOp::RightShift, "rshift", ">>"),
    (BinaryOp::Subtract, "sub", "-"),
    (BinaryOp::TrueDivide, "truediv", "/"),
    (BinaryOp::Xor, "xor", "^"),
];

/// The operator behind a function of the `operator` module, and whether it works in place.
pub fn binary_named(name: &str) -> Option<(BinaryOp, bool)> {
    let wanted = name.trim_start_matches('i').trim_end_matches('_');
    BINARY.iter().find(|(_, stem, _)| *stem == wanted).map(|(op, ..)| (*op, name.starts_with('i')))
}

/// The stems of the comparison and of its reflection, and how Python writes it.
fn comparison_names(op: CompareOp) -> (&'static str, &'static str, &'static str) {
    match op {
        CompareOp::Lt => ("lt", "gt", "<"),
        CompareOp::Le => ("le", "ge", "<="),
        CompareOp::Eq => ("eq", "eq", "=="),
        CompareOp::Ne => ("ne", "ne", "!="),
        CompareOp::Gt => ("gt", "lt", ">"),
        CompareOp::Ge => ("ge", "le", ">="),
    }
}

/// A method to try: its receiver, its name and its argument.
type Candidate<'a, 'py> = (&'a Obj<'py>, String, &'a Obj<'py>);

impl<'py> Tracer<'_, 'py> {
    pub fn is_symbolic_number(&self, value: &Obj<'py>) -> bool {
        self.recorder.symbolic(value).is_some_and(|symbolic| !matches!(symbolic, Symbolic::Tensor(_)))
    }

    /// Whether these are all numbers, of which at least one is a symbol.
    pub fn is_symbolic_arithmetic(&self, operands: &[Obj<'py>]) -> bool {
        let exact = |value: &Obj<'py>| {
            value.is_exact_instance_of::<PyInt>()
                || value.is_exact_instance_of::<PyFloat>()
                || value.is_exact_instance_of::<PyBool>()
        };
        !operands.iter().all(exact) && operands.iter().all(|value| exact(value) || self.is_symbolic_number(value))
    }

    /// The recorder's arithmetic. What it raises is Python's own error, which the traced code may catch.
    pub fn arithmetic(&self, name: &str, operands: &[Obj<'py>]) -> PyResult<Obj<'py>> {
        operands.iter().try_for_each(|operand| self.pin_if_id(operand))?;
        match self.recorder.arithmetic(name, operands) {
            Err(Failure::Raised(error)) => Err(error),
            result => self.recorded(result),
        }
    }

    /// A symbolic number's present value, under a guard. Anything else is returned as it is.
    pub fn concrete(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        if self.is_symbolic_number(value) { self.recorded(self.recorder.specialise(value)) } else { Ok(value.clone()) }
    }

    pub fn truth(&self, value: &Obj<'py>) -> PyResult<bool> {
        self.concrete(&self.condition(value)?)?.is_truthy()
    }

    /// `bool(value)`, which stays a symbol if it depends on one.
    pub fn condition(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let is_simple = value.is_exact_instance_of::<PyBool>()
            || value.is_exact_instance_of::<PyInt>()
            || value.is_exact_instance_of::<PyString>();
        if value.is_none() || is_simple {
            return Ok(self.boolean(value.is_truthy()?));
        }
        if self.is_symbolic_number(value) {
            return self.arithmetic("bool", std::slice::from_ref(value));
        }
        let Some(method) = self.special(value, "__bool__")? else {
            let has_length = self.special(value, "__len__")?.is_some();
            return if has_length { self.condition(&self.len(value)?) } else { Ok(self.boolean(true)) };
        };
        let truth = self.call(&method, Args::default())?;
        if !self.type_of(&truth)?.is(self.py.get_type::<PyBool>()) {
            return Err(PyTypeError::new_err("__bool__ should return bool"));
        }
        Ok(truth)
    }

    fn negation(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let condition = self.condition(value)?;
        if self.is_symbolic_number(&condition) {
            self.arithmetic("not_", &[condition])
        } else {
            Ok(self.boolean(!condition.is_truthy()?))
        }
    }

    pub fn len(&self, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let no_length = || PyTypeError::new_err(format!("object of type '{}' has no len()", self.class_name(value)));
        let length = self.call(&self.special(value, "__len__")?.ok_or_else(no_length)?, Args::default())?;
        let is_count =
            length.is_exact_instance_of::<PyInt>() && length.extract::<isize>().is_ok_and(|length| length >= 0);
        if is_count || matches!(self.recorder.symbolic(&length), Some(Symbolic::Int(_))) {
            return Ok(length);
        }
        Err(self.unsupported(
            breaks::OPAQUE_VALUE,
            format!("__len__ gives a {} that is no count", self.class_name(&length)),
        ))
    }

    /// Python's `is`. A symbol has no identity, so its value decides, as it does for bools and small ints.
    pub fn is_same(&self, left: &Obj<'py>, right: &Obj<'py>) -> PyResult<bool> {
        let operands = [left.clone(), right.clone()];
        if left.is(right) || !self.is_symbolic_arithmetic(&operands) {
            return Ok(self.identical(left, right));
        }
        Ok(self.type_of(left)?.is(self.type_of(right)?) && self.truth(&self.arithmetic("eq", &operands)?)?)
    }

    pub fn unary(&self, op: UnaryOp, operand: &Obj<'py>) -> PyResult<Obj<'py>> {
        let stem = match op {
            UnaryOp::Positive => "pos",
            UnaryOp::Negative => "neg",
            UnaryOp::Invert => "invert",
            UnaryOp::Not => return self.negation(operand),
            UnaryOp::Truth => return self.condition(operand),
        };
        if self.is_symbolic_number(operand) {
            return self.arithmetic(stem, std::slice::from_ref(operand));
        }
        self.call_special(operand, &format!("__{stem}__"), Args::default())
    }

    fn first_answer(&self, candidates: &[Candidate<'_, 'py>]) -> PyResult<Option<Obj<'py>>> {
        for (receiver, name, argument) in candidates {
            if let Some(method) = self.special(receiver, name)? {
                let answer = self.call(&method, Args::of(&[argument]))?;
                if !answer.is(self.py.NotImplemented()) {
                    return Ok(Some(answer));
                }
            }
        }
        Ok(None)
    }

    /// Whether the left operand's method would only decline, after needlessly fixing a symbol's value.
    fn is_symbol_before_tensor(&self, left: &Obj<'py>, right: &Obj<'py>) -> bool {
        self.is_symbolic_number(left) && self.is_tensor(right)
    }

    pub fn binary(&self, op: BinaryOp, in_place: bool, left: &Obj<'py>, right: &Obj<'py>) -> PyResult<Obj<'py>> {
        let (_, stem, symbol) = BINARY.iter().find(|(listed, ..)| *listed == op).expect("every operator is listed");
        let operands = [left.clone(), right.clone()];
        if self.is_symbolic_arithmetic(&operands) {
            let keyword = matches!(op, BinaryOp::And | BinaryOp::Or);
            return self.arithmetic(&format!("{stem}{}", if keyword { "_" } else { "" }), &operands);
        }
        let (left_class, right_class) = (self.type_of(left)?, self.type_of(right)?);
        let reflected = format!("__r{stem}__");
        let mut candidates = vec![(left, format!("__{stem}__"), right)];
        if in_place {
            candidates.insert(0, (left, format!("__i{stem}__"), right));
        }
        // `*=` turns to a sequence on its right only if the class on its left could have no methods of one.
        let is_repetition_barred = in_place
            && op == BinaryOp::Multiply
            && self.native_name(&left_class).is_none()
            && self.is_builtin_sequence_operator(op, &right_class)?
            && self.class_attr(&right_class, &reflected)?.is_some_and(|method| self.native_name(&method).is_some());
        if !left_class.is(&right_class) && !is_repetition_barred {
            let yields =
                self.is_builtin_sequence_operator(op, &left_class)? && self.native_name(&right_class).is_none();
            let position = if yields || self.is_symbol_before_tensor(left, right) {
                0
            } else if self.is_subclass(&right_class, &left_class)?
                && self.overrides(&right_class, &left_class, &reflected)?
            {
                candidates.len() - 1
            } else {
                candidates.len()
            };
            candidates.insert(position, (right, reflected, left));
        }
        self.first_answer(&candidates)?.ok_or_else(|| {
            let (left, right) = (self.class_name(left), self.class_name(right));
            PyTypeError::new_err(format!("unsupported operand type(s) for {symbol}: '{left}' and '{right}'"))
        })
    }

    /// Concatenation and repetition are tried only after both operands' numeric methods.
    fn is_builtin_sequence_operator(&self, op: BinaryOp, class: &Obj<'py>) -> PyResult<bool> {
        let name = match op {
            BinaryOp::Add => "__add__",
            BinaryOp::Multiply => "__mul__",
            _ => return Ok(false),
        };
        let method = self.class_attr(class, name)?.and_then(|method| self.native_name(&method));
        let sequences = ["builtins.list.", "builtins.tuple.", "builtins.str.", "builtins.bytes.", "collections.deque."];
        Ok(method.is_some_and(|method| sequences.iter().any(|owner| method.starts_with(owner))))
    }

    fn overrides(&self, class: &Obj<'py>, base: &Obj<'py>, name: &str) -> PyResult<bool> {
        Ok(match (self.class_attr(class, name)?, self.class_attr(base, name)?) {
            (Some(own), Some(inherited)) => !self.identical(&own, &inherited),
            (own, _) => own.is_some(),
        })
    }

    pub fn compare(&self, op: CompareOp, left: &Obj<'py>, right: &Obj<'py>) -> PyResult<Obj<'py>> {
        let (stem, reflected, symbol) = comparison_names(op);
        let operands = [left.clone(), right.clone()];
        if self.is_symbolic_arithmetic(&operands) {
            return self.arithmetic(stem, &operands);
        }
        let equality = matches!(op, CompareOp::Eq | CompareOp::Ne);
        let is_never_a_number = |value: &Obj<'py>| value.is_none() || value.is_exact_instance_of::<PyString>();
        if equality
            && operands.iter().any(is_never_a_number)
            && operands.iter().any(|value| self.is_symbolic_number(value))
        {
            return Ok(self.boolean(op == CompareOp::Ne));
        }
        // Two ids are equal exactly when their objects are one, wherever those lie.
        if equality
            && let (Some(a), Some(b)) = (self.note(left), self.note(right))
            && let (Note::IdOf(a), Note::IdOf(b)) = (&*a, &*b)
        {
            return Ok(self.boolean(self.identical(a, b) == (op == CompareOp::Eq)));
        }
        let (left_class, right_class) = (self.type_of(left)?, self.type_of(right)?);
        let mut candidates = [(left, format!("__{stem}__"), right), (right, format!("__{reflected}__"), left)];
        if self.is_symbol_before_tensor(left, right)
            || (!left_class.is(&right_class) && self.is_subclass(&right_class, &left_class)?)
        {
            candidates.reverse();
        }
        match self.first_answer(&candidates)? {
            Some(answer) => Ok(answer),
            None if equality => Ok(self.boolean(self.identical(left, right) == (op == CompareOp::Eq))),
            None => {
                let (left, right) = (self.class_name(left), self.class_name(right));
                Err(PyTypeError::new_err(format!(
                    "'{symbol}' not supported between instances of '{left}' and '{right}'"
                )))
            }
        }
    }

    pub fn contains(&self, container: &Obj<'py>, item: &Obj<'py>) -> PyResult<bool> {
        self.truth(&match self.special(container, "__contains__")? {
            Some(method) => self.call(&method, Args::of(&[item]))?,
            None => self.call_model("search", &[container, item])?,
        })
    }

    pub fn get_item(&self, container: &Obj<'py>, key: &Obj<'py>) -> PyResult<Obj<'py>> {
        let mut method = self.special(container, "__getitem__")?;
        if method.is_none() && container.is_instance_of::<PyType>() {
            method = self.find_attr(container, "__class_getitem__")?;
        }
        let no_items = || PyTypeError::new_err(format!("'{}' object is not subscriptable", self.class_name(container)));
        self.call(&method.ok_or_else(no_items)?, Args::of(&[key]))
    }

    /// Sets an item, or deletes it if `value` is `None`.
    pub fn set_item(&self, container: &Obj<'py>, key: &Obj<'py>, value: Option<&Obj<'py>>) -> PyResult<()> {
        let (name, action) = if value.is_some() { ("__setitem__", "assignment") } else { ("__delitem__", "deletion") };
        let refused =
            || PyTypeError::new_err(format!("'{}' object does not support item {action}", self.class_name(container)));
        let mut args = Args::of(&[key]);
        args.positional.extend(value.cloned());
        match self.special(container, name)? {
            Some(method) => self.call(&method, args).map(drop),
            // CPython may ask for an index before it finds that there are no items.
            None if !key.is_instance_of::<PyInt>() && self.special(key, "__index__")?.is_some() => {
                Err(self.opaque(key))
            }
            None => Err(refused()),
        }
    }
}
