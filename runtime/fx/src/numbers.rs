//! Sizes, floats and conditions, as constants or as Python arithmetic in the graph.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use stoker_ir::Operator;
use stoker_ir::scalar::{RealBinary, RealUnary};
use stoker_ir::size::{Atom, Term};
use stoker_ir::{Bindings, Cond, Real, RealSym, Size, Sym};
use stoker_torch::Obj;

use crate::Builder;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Symbol {
    Int(Sym),
    Real(RealSym),
}

impl Symbol {
    pub fn get<'py>(self, py: Python<'py>, bindings: &Bindings) -> PyResult<Obj<'py>> {
        match self {
            Symbol::Int(sym) => bindings.ints[sym.index()].into_bound_py_any(py),
            Symbol::Real(sym) => bindings.reals[sym.index()].into_bound_py_any(py),
        }
    }

    pub fn set(self, number: &Obj<'_>, bindings: &mut Bindings) -> PyResult<()> {
        match self {
            Symbol::Int(sym) => bindings.ints[sym.index()] = number.extract()?,
            Symbol::Real(sym) => bindings.reals[sym.index()] = number.extract()?,
        }
        Ok(())
    }
}

impl<'py> Builder<'_, 'py> {
    pub(crate) fn bind(&mut self, symbol: Symbol, node: Obj<'py>) {
        self.symbols.insert(symbol, node);
        self.binds.push(symbol);
    }

    fn symbol(&mut self, symbol: Symbol) -> PyResult<Obj<'py>> {
        if let Some(node) = self.symbols.get(&symbol) {
            return Ok(node.clone());
        }
        let is_it = |size: &Size| size.as_sym().map(Symbol::Int) == Some(symbol);
        let mut inputs = self.graph.inputs.iter().zip(&self.inputs);
        let node =
            match inputs.find_map(|(value, node)| Some((node, self.graph.ty(*value).sizes.iter().position(is_it)?))) {
                Some(tensor_and_dim) => self.aten(Operator::SymSizeInt, tensor_and_dim)?,
                None => {
                    self.takes.push(symbol);
                    self.placeholder(&format!("number_{}", self.takes.len() - 1))?
                }
            };
        self.symbols.insert(symbol, node.clone());
        Ok(node)
    }

    /// Joins the operands from the left with one of `operator`'s functions.
    fn fold(&self, function: &str, operands: Vec<Obj<'py>>, neutral: impl IntoPyObject<'py>) -> PyResult<Obj<'py>> {
        let mut operands = operands.into_iter();
        let Some(first) = operands.next() else { return neutral.into_bound_py_any(self.py) };
        operands.try_fold(first, |left, right| self.python("operator", function, (left, right)))
    }

    pub(crate) fn sizes(&mut self, sizes: &[Size]) -> PyResult<Vec<Obj<'py>>> {
        sizes.iter().map(|size| self.size(size)).collect()
    }

    pub(crate) fn size(&mut self, size: &Size) -> PyResult<Obj<'py>> {
        let terms = size.terms().iter().map(|term| self.term(term)).collect::<PyResult<_>>()?;
        self.fold("add", terms, 0)
    }

    fn term(&mut self, term: &Term) -> PyResult<Obj<'py>> {
        let mut factors = term.factors.iter().map(|atom| self.atom(atom)).collect::<PyResult<Vec<_>>>()?;
        if term.coefficient != 1 {
            factors.push(term.coefficient.into_bound_py_any(self.py)?);
        }
        self.fold("mul", factors, 1)
    }

    fn atom(&mut self, atom: &Atom) -> PyResult<Obj<'py>> {
        let (module, function, left, right) = match atom {
            Atom::Sym(sym) => return self.symbol(Symbol::Int(*sym)),
            Atom::FloorDiv(left, right) => ("operator", "floordiv", left, right),
            Atom::Mod(left, right) => ("operator", "mod", left, right),
            Atom::Min(left, right) => ("torch", "sym_min", left, right),
            Atom::Max(left, right) => ("torch", "sym_max", left, right),
        };
        let operands = (self.size(left)?, self.size(right)?);
        self.python(module, function, operands)
    }

    pub(crate) fn real(&mut self, real: &Real) -> PyResult<Obj<'py>> {
        match real {
            Real::Const(value) => value.get().into_bound_py_any(self.py),
            Real::Sym(sym) => self.symbol(Symbol::Real(*sym)),
            Real::FromInt(size) => {
                let whole = self.size(size)?;
                self.python("torch", "sym_float", (whole,))
            }
            Real::Unary(op, operand) => {
                let (module, function) = match op {
                    RealUnary::Neg => ("operator", "neg"),
                    RealUnary::Abs => ("operator", "abs"),
                    RealUnary::Sqrt => ("math", "sqrt"),
                    RealUnary::Exp => ("math", "exp"),
                    RealUnary::Log => ("math", "log"),
                    RealUnary::Sin => ("math", "sin"),
                    RealUnary::Cos => ("math", "cos"),
                    RealUnary::Floor => ("math", "floor"),
                    RealUnary::Ceil => ("math", "ceil"),
                    RealUnary::Round => ("builtins", "round"),
                    RealUnary::Log2 => ("math", "log2"),
                    RealUnary::Log10 => ("math", "log10"),
                    RealUnary::Log1p => ("math", "log1p"),
                    RealUnary::Expm1 => ("math", "expm1"),
                    RealUnary::Tan => ("math", "tan"),
                    RealUnary::Tanh => ("math", "tanh"),
                    RealUnary::Atan => ("math", "atan"),
                };
                let operand = self.real(operand)?;
                let result = self.python(module, function, (operand,))?;
                let gives_int = matches!(op, RealUnary::Floor | RealUnary::Ceil | RealUnary::Round);
                if gives_int { self.python("torch", "sym_float", (result,)) } else { Ok(result) }
            }
            Real::Binary(op, left, right) => {
                let (module, function) = match op {
                    RealBinary::Add => ("operator", "add"),
                    RealBinary::Sub => ("operator", "sub"),
                    RealBinary::Mul => ("operator", "mul"),
                    RealBinary::Div => ("operator", "truediv"),
                    RealBinary::Pow => ("operator", "pow"),
                    RealBinary::Min => ("torch", "sym_min"),
                    RealBinary::Max => ("torch", "sym_max"),
                };
                let operands = (self.real(left)?, self.real(right)?);
                self.python(module, function, operands)
            }
        }
    }

    pub(crate) fn condition(&mut self, cond: &Cond) -> PyResult<Obj<'py>> {
        let (compare, operands) = match cond {
            Cond::Const(value) => return value.into_bound_py_any(self.py),
            Cond::Ints(compare, left, right) => (compare, (self.size(left)?, self.size(right)?)),
            Cond::Reals(compare, left, right) => (compare, (self.real(left)?, self.real(right)?)),
            Cond::Not(cond) => {
                let holds = self.condition(cond)?;
                return self.python("torch", "sym_not", (holds,));
            }
            Cond::All(conds) | Cond::Any(conds) => {
                let (parts, all) = (conds.iter().map(|cond| self.condition(cond)), matches!(cond, Cond::All(_)));
                let parts = parts.collect::<PyResult<_>>()?;
                return self.fold(if all { "and_" } else { "or_" }, parts, all);
            }
        };
        self.python("operator", compare.name(), operands)
    }
}
