//! The object inside each `torch.SymInt`, `SymFloat` and `SymBool`. torch's C++ calls its methods by name.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt};
use stoker_ir::scalar::RealBinary;
use stoker_ir::{Cond, DType, Device, Real, Size, TensorType};

use super::arithmetic::{Overflow, apply, arithmetic};
use super::{Number, Symbols};
use crate::layout::{self, Format};
use crate::torch::Torch;
use crate::{Failure, Obj};

/// A plain or symbolic int, float or bool. `None` for anything else, and for an int beyond 64 bits.
pub fn from_python(symbols: &Symbols, object: &Obj<'_>) -> Option<Number> {
    if let Ok(value) = object.cast_exact::<PyBool>() {
        Some(Number::Bool(Cond::Const(value.is_true())))
    } else if object.is_instance_of::<PyInt>() {
        object.extract().ok().map(|value| Number::Int(Size::Const(value)))
    } else if let Ok(value) = object.cast::<PyFloat>() {
        Some(Number::Real(value.value().into()))
    } else if Torch::get(object.py()).ok()?.is_symbolic_number(object) {
        let node = object.getattr(intern!(object.py(), "node")).ok()?.cast_into::<Node>().ok()?;
        node.get().symbols.is_same(symbols).then(|| node.get().number.clone())
    } else {
        None
    }
}

/// A plain number if the value is known without a guard.
pub fn to_python<'py>(py: Python<'py>, symbols: &Symbols, number: &Number) -> PyResult<Obj<'py>> {
    let torch = Torch::get(py)?;
    let number = if number.is_const() { number.clone() } else { symbols.simplify(number) };
    let class = match &number {
        Number::Int(Size::Const(value)) => return Ok(PyInt::new(py, *value).into_any()),
        Number::Real(Real::Const(value)) => return Ok(PyFloat::new(py, value.get()).into_any()),
        Number::Int(_) => &torch.sym_int,
        Number::Real(_) => &torch.sym_float,
        Number::Bool(cond) => match symbols.prove(cond) {
            Some(value) => return Ok(PyBool::new(py, value).to_owned().into_any()),
            None => &torch.sym_bool,
        },
    };
    class.bind(py).call1((Node { symbols: symbols.clone(), number },))
}

#[pyclass(frozen, module = "stoker", name = "SymNode")]
pub struct Node {
    symbols: Symbols,
    number: Number,
}

impl Node {
    fn with(&self, number: Number) -> Node {
        Node { symbols: self.symbols.clone(), number }
    }

    fn apply(&self, name: &str, others: &[&Node]) -> PyResult<Node> {
        let operands: Vec<Number> = [self].iter().chain(others).map(|n| self.symbols.simplify(&n.number)).collect();
        if let Some(result) = apply(&self.symbols, name, &operands, Overflow::Ignored) {
            return Ok(self.with(result));
        }
        Python::attach(|py| {
            let objects = operands.iter().map(|n| to_python(py, &self.symbols, n)).collect::<PyResult<Vec<_>>>()?;
            let result = arithmetic(&self.symbols, name, &objects).map_err(|failure| self.symbols.raise(failure))?;
            let too_large = || self.symbols.raise(Failure::Unsupported("an int beyond 64 bits".into()));
            Ok(self.with(from_python(&self.symbols, &result).ok_or_else(too_large)?))
        })
    }

    fn specialised<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
        let number = self.symbols.specialise(&self.number).map_err(|failure| self.symbols.raise(failure))?;
        to_python(py, &self.symbols, &number)
    }

    fn test_layout(&self, sizes: &Nodes<'_>, strides: &Nodes<'_>, test: impl Fn(&TensorType) -> bool) -> Node {
        let ints = |nodes: &Nodes<'_>| {
            let int = |node: &Bound<'_, Node>| match &node.get().number {
                Number::Int(size) => Some(self.symbols.simplify(size)),
                _ => None,
            };
            nodes.iter().filter_map(int).collect()
        };
        let ty = TensorType { dtype: DType::U8, device: Device::Cpu, sizes: ints(sizes), strides: ints(strides) };
        self.wrap_bool(test(&ty))
    }
}

type Nodes<'py> = Vec<Bound<'py, Node>>;

/// Declares all the methods at once, since pyo3 takes only one block of them.
macro_rules! methods {
    (
        unary { $($unary:ident $unary_name:literal,)* }
        binary { $($binary:ident $binary_name:literal,)* }
        guards { $($guard:ident,)* }
        formats { $($format_test:ident $test:path, $rank:literal,)* }
        $($rest:tt)*
    ) => {
        #[pymethods]
        impl Node {
            $(fn $unary(&self) -> PyResult<Node> {
                self.apply($unary_name, &[])
            })*
            $(fn $binary(&self, other: &Bound<'_, Node>) -> PyResult<Node> {
                self.apply($binary_name, &[other.get()])
            })*
            $(fn $guard<'py>(&self, file: &Obj<'py>, _line: i64) -> PyResult<Obj<'py>> {
                self.specialised(file.py())
            })*
            $(fn $format_test(&self, sizes: Nodes<'_>, strides: Nodes<'_>) -> Node {
                let test = |ty: &TensorType| ty.sizes.len() == $rank && $test(&self.symbols, ty, Format::ChannelsLast);
                self.test_layout(&sizes, &strides, test)
            })*
            $($rest)*
        }
    };
}

methods! {
    unary {
        neg "neg", pos "pos", abs "abs", floor "floor", ceil "ceil", trunc "trunc", sym_int "int", sym_float "float",
        sym_not "not_", sym_sqrt "sqrt",
    }
    binary {
        add "add", sub "sub", mul "mul", r#mod "mod", floordiv "floordiv", int_floordiv "floordiv",
        int_truediv "truediv", float_truediv "truediv", pow "pow", float_pow "pow", pow_by_natural "pow", eq "eq",
        ne "ne", lt "lt", le "le", gt "gt", ge "ge", sym_min "min", sym_max "max", sym_and "and_", sym_or "or_",
    }
    guards { guard_int, guard_float, guard_bool, guard_size_oblivious, }
    formats {
        is_channels_last_contiguous_2d layout::is_in_format, 4,
        is_channels_last_contiguous_3d layout::is_in_format, 5,
        is_channels_last_strides_2d layout::suggests, 4,
        is_channels_last_strides_3d layout::suggests, 5,
    }

    fn is_contiguous(&self, sizes: Nodes<'_>, strides: Nodes<'_>) -> Node {
        self.test_layout(&sizes, &strides, |ty| layout::is_in_format(&self.symbols, ty, Format::Contiguous))
    }

    fn is_non_overlapping_and_dense(&self, sizes: Nodes<'_>, strides: Nodes<'_>) -> Node {
        self.test_layout(&sizes, &strides, |ty| layout::is_dense(&self.symbols, ty))
    }

    /// Only C++ calls this, which divides by zero without raising. A backward could not take back a check that fails.
    fn truediv(&self, other: &Bound<'_, Node>) -> PyResult<Node> {
        match (&self.number, &other.get().number) {
            (Number::Real(left), Number::Real(right)) => {
                Ok(self.with(Number::Real(Real::Binary(RealBinary::Div, left.clone().into(), right.clone().into()))))
            }
            _ => self.apply("truediv", &[other.get()]),
        }
    }

    fn wrap_int(&self, value: i64) -> Node {
        self.with(Number::Int(value.into()))
    }

    fn wrap_float(&self, value: f64) -> Node {
        self.with(Number::Real(value.into()))
    }

    fn wrap_bool(&self, value: bool) -> Node {
        self.with(Number::Bool(Cond::Const(value)))
    }

    #[pyo3(name = "clone")]
    fn copy(&self) -> Node {
        self.with(self.number.clone())
    }

    fn sym_ite(&self, then: &Bound<'_, Node>, otherwise: &Bound<'_, Node>) -> PyResult<Node> {
        Ok(if self.specialised(then.py())?.is_truthy()? { then } else { otherwise }.get().copy())
    }

    fn is_int(&self) -> bool {
        matches!(self.number, Number::Int(_))
    }

    fn is_float(&self) -> bool {
        matches!(self.number, Number::Real(_))
    }

    fn is_bool(&self) -> bool {
        matches!(self.number, Number::Bool(_))
    }

    fn is_nested_int(&self) -> bool {
        false
    }

    /// Python's operators on `SymInt` then always leave the work to this class.
    fn is_constant(&self) -> bool {
        false
    }

    fn has_hint(&self) -> bool {
        !self.symbols.is_late(&self.number)
    }

    #[getter]
    fn hint(&self) -> Option<i64> {
        let Number::Int(size) = &self.number else { return None };
        self.has_hint().then(|| self.symbols.hint(size))
    }

    fn maybe_as_int(&self) -> Option<i64> {
        let Number::Int(size) = &self.number else { return None };
        size.as_const().or_else(|| self.symbols.simplify(size).as_const())
    }

    fn int_<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
        self.specialised(py)
    }

    fn bool_(&self, py: Python<'_>) -> PyResult<bool> {
        self.specialised(py)?.is_truthy()
    }

    fn expect_true(&self, _file: &Obj<'_>, _line: i64) -> bool {
        self.symbols.expect(self.number.truth()).is_some()
    }

    fn guard_or_false(&self, _file: &Obj<'_>, _line: i64) -> bool {
        self.symbols.decide(&self.number.truth()).unwrap_or(false)
    }

    fn guard_or_true(&self, _file: &Obj<'_>, _line: i64) -> bool {
        self.symbols.decide(&self.number.truth()).unwrap_or(true)
    }

    fn statically_known_true(&self, _file: &Obj<'_>, _line: i64) -> bool {
        self.symbols.prove(&self.number.truth()) == Some(true)
    }

    fn str(&self) -> String {
        match &self.number {
            Number::Int(size) => size.to_string(),
            Number::Real(real) => format!("{real:?}"),
            Number::Bool(cond) => cond.to_string(),
        }
    }

    fn _graph_repr(&self) -> String {
        self.str()
    }
}
