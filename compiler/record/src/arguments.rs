//! An operator's arguments, between Python and the graph.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Op, Value};
use stoker_ir::{Cond, DType, Device, Size, TensorType};
use stoker_torch::TensorRef;

use crate::numbers::{Number, Symbols, from_python, to_python};
use crate::schema::Schema;
use crate::session::Session;
use crate::tape::Tape;
use crate::torch::Torch;
use crate::wrappers::ObjectAt;
use crate::{Failure, Obj, TensorId, layout, unsupported};

/// A larger tensor that the code writes out would bloat every copy of the plan.
const LARGEST_CONSTANT_BYTES: i64 = 1 << 22;

/// A tensor argument.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    pub id: TensorId,
    pub ty: TensorType,
    /// From its storage's first element.
    pub offset: Size,
}

impl Operand {
    pub fn of(tape: &Tape, id: TensorId) -> Operand {
        let (ty, offset) = tape.geometry(tape.window_of(id));
        Operand { id, ty, offset }
    }
}

pub fn operands<'a>(args: impl IntoIterator<Item = &'a Arg<Operand>>) -> Vec<&'a Operand> {
    let mut found = Vec::new();
    args.into_iter().for_each(|arg| arg.visit_tensors(&mut |operand| found.push(operand)));
    found
}

pub fn read_all(tape: &mut Tape, args: &[Arg<Operand>]) -> Vec<Arg<Value>> {
    args.iter().map(|arg| arg.map_tensors(&mut |operand| tape.read_tensor(operand.id))).collect()
}

/// Converts constants and sequences, and leaves everything else to `other`.
pub fn plain_argument<'py>(
    torch: &Torch,
    object: &Obj<'py>,
    other: &mut dyn FnMut(&Obj<'py>) -> Option<Arg<Operand>>,
) -> Option<Arg<Operand>> {
    Some(if torch.is_stand_in(object) {
        other(object)?
    } else if object.is_none() {
        Arg::None
    } else if let Ok(value) = object.cast::<PyBool>() {
        Arg::Bool(value.is_true())
    } else if object.is_instance_of::<PyInt>() {
        Arg::Int(Size::Const(object.extract().ok()?))
    } else if let Ok(value) = object.cast::<PyFloat>() {
        Arg::Real(value.value().into())
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        Arg::List(object.try_iter().ok()?.map(|item| plain_argument(torch, &item.ok()?, other)).collect::<Option<_>>()?)
    } else if let Ok(value) = object.cast::<PyComplex>() {
        Arg::Complex(value.real().into(), value.imag().into())
    } else if let Ok(text) = object.cast::<PyString>() {
        Arg::Str(text.to_string())
    } else if let Some(dtype) = torch.dtype_of(object) {
        Arg::DType(dtype)
    } else if let Some((_, name)) = torch.named.iter().find(|(known, _)| object.is(known)) {
        Arg::Named((*name).into())
    } else if let Some(device) = torch.device_meant_by(object) {
        Arg::Device(device)
    } else {
        other(object)?
    })
}

/// Every argument of the schema, in order.
pub fn parse<'py>(
    session: &Session,
    operator: &Schema,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Result<Vec<Arg<Operand>>, Failure> {
    let kwargs = kwargs.filter(|kwargs| !kwargs.is_empty());
    let mut parsed = Vec::with_capacity(operator.parameters.len());
    for (position, parameter) in operator.parameters.iter().enumerate() {
        let given = match kwargs {
            _ if position < args.len() => Some(args.get_item(position)?),
            Some(kwargs) => kwargs.get_item(&parameter.name)?,
            None => None,
        };
        let mut failure = None;
        let arg = match &given {
            Some(object) => plain_argument(session.torch, object, &mut |object| {
                traced_argument(session, object).unwrap_or_else(|error| failure.replace(error).and(None))
            }),
            None => parameter.default.clone(),
        };
        let refusal = || Failure::Unsupported(format!("this value of `{}` for {}", parameter.name, operator.id));
        let arg = arg.ok_or_else(|| failure.unwrap_or_else(refusal))?;
        // These ask for sparse gradients, or for memory that a graph's results do not have.
        if arg == Arg::Bool(true) && matches!(parameter.name.as_str(), "sparse" | "sparse_grad" | "pin_memory") {
            return Err(refusal());
        }
        parsed.push(arg);
    }
    if !operator.takes_numbers {
        wrap_numbers(session, args.py(), operator, &mut parsed)?;
    }
    Ok(parsed)
}

fn traced_argument(session: &Session, object: &Obj<'_>) -> Result<Option<Arg<Operand>>, Failure> {
    let known = session.tape().find(object);
    let tensor = match (known, from_python(&session.symbols, object)) {
        (Some(tensor), _) if session.tape().is_current(tensor) => tensor,
        // Only a wrapper, or what it saved, can bring one here.
        (Some(_), _) => return unsupported("a torch.func transform or a tensor subclass that spans several graphs"),
        (None, Some(number)) => {
            return Ok(Some(match session.symbols.simplify(&number) {
                Number::Int(size) => Arg::Int(size),
                Number::Real(real) => Arg::Real(real),
                Number::Bool(cond) => Arg::Bool(session.symbols.decide(&cond).ok_or_else(Failure::needs_value)?),
            }));
        }
        _ if object.is_exact_instance_of::<ObjectAt>() => {
            return Ok(object.cast::<ObjectAt>().ok().map(|at| Arg::Object(at.get().0)));
        }
        _ if TensorRef::of(object).is_some() => constant(session, object)?,
        _ => return Ok(generator_position(session, object)?.map(Arg::Object)),
    };
    Ok(Some(Arg::Tensor(Operand::of(&session.tape(), tensor))))
}

/// A generator's place among the graph's objects. Older releases of torch hand the dispatch mode a new Python object
/// for it, so the program's own must have been seen here first.
pub fn generator_position(session: &Session, object: &Obj<'_>) -> PyResult<Option<u32>> {
    let py = object.py();
    if !object.is_instance(&session.torch.native.bind(py).getattr(pyo3::intern!(py, "Generator"))?)? {
        return Ok(None);
    }
    let address = |generator: &Obj<'_>| generator.getattr("_cdata").and_then(|inner| inner.extract::<usize>()).ok();
    let mut tape = session.tape();
    let objects = &mut tape.draft().objects;
    let position = objects.iter().position(|known| address(known.bind(py)) == address(object)).unwrap_or_else(|| {
        objects.push(object.clone().unbind());
        objects.len() - 1
    });
    Ok(Some(position as u32))
}

/// The sizes and strides of a real tensor that a graph can hold.
pub fn type_of(real: &Obj<'_>) -> Option<TensorType> {
    let tensor = TensorRef::of(real).filter(|tensor| tensor.is_plain())?;
    let sizes = |sizes: &[i64]| sizes.iter().copied().map(Size::Const).collect();
    Some(TensorType {
        dtype: tensor.dtype()?,
        device: tensor.device()?,
        sizes: sizes(tensor.sizes()),
        strides: sizes(tensor.strides()),
    })
}

/// No real tensor is let into a recorded call, so one that reaches an operator was made from Python's numbers.
fn constant(session: &Session, real: &Obj<'_>) -> Result<TensorId, Failure> {
    let py = real.py();
    let Some(ty) = type_of(real).filter(|ty| ty.device != Device::Meta) else {
        return unsupported("a constant tensor that is not dense");
    };
    if session.symbols.hint(&ty.numel()) * ty.dtype.bytes() as i64 > LARGEST_CONSTANT_BYTES {
        return unsupported(format!("a constant tensor of more than {LARGEST_CONSTANT_BYTES} bytes"));
    }
    let _below = session.torch.below_autograd();
    let flat = session.torch.filled(py, &session.symbols, &layout::contiguous(&ty, vec![ty.numel()]), 0)?;
    flat.call_method1("copy_", (real.call_method1("reshape", (-1,))?,))?;
    let bytes = flat.call_method1("view", (session.torch.dtype_to_python(py, DType::U8),))?;
    let bytes = bytes.call_method0("tolist")?.extract()?;
    let value = session.tape().emit_one(Op::Constant(bytes), Vec::new(), layout::like(&session.symbols, &ty));
    let (_, tensor) = session.holding(py, value)?;
    let mut tape = session.tape();
    let storage = tape.storage_of(tensor);
    tape.storage_mut(storage).constant = Some(flat.unbind());
    Ok(tensor)
}

/// Bool, int, float, complex: promotion never goes down this order.
pub fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float()) + 2 * u8::from(dtype.is_complex())
}

/// C++ can pass a number for any tensor, but the runtime calls through Python, which mostly cannot.
fn wrap_numbers(session: &Session, py: Python<'_>, operator: &Schema, args: &mut [Arg<Operand>]) -> PyResult<()> {
    for position in (0..args.len()).filter(|&position| operator.parameters[position].is_tensor()) {
        let (own, widest) = match &args[position] {
            Arg::Bool(_) => (DType::Bool, DType::Bool),
            Arg::Int(_) => (DType::I64, DType::I64),
            Arg::Real(_) => (session.default_dtype, DType::F64),
            Arg::Complex(..) => (DType::C64, DType::C128),
            _ => continue,
        };
        // A number yields to any tensor of its category, and so does a zero-dimensional tensor to one with dims.
        let peers = operands(args.iter()).into_iter().filter(|peer| category(peer.ty.dtype) >= category(own));
        let dtype = match peers.max_by_key(|peer| peer.ty.sizes.len()) {
            Some(peer) if peer.ty.sizes.is_empty() => peer.ty.dtype,
            Some(_) => widest,
            None => own,
        };
        let options = [Arg::DType(dtype), Arg::Named("strided".into()), Arg::Device(Device::Cpu), Arg::None];
        let mut tape = session.tape();
        let scalar = read_all(&mut tape, &args[position..=position]).into_iter().chain(options).collect();
        let value =
            tape.emit_one(Op::pure(Operator::ScalarTensor), scalar, TensorType::contiguous(dtype, Device::Cpu, vec![]));
        drop(tape);
        let (_, tensor) = session.holding(py, value)?;
        args[position] = Arg::Tensor(Operand::of(&session.tape(), tensor));
    }
    Ok(())
}

/// `other` makes the tensors and the objects.
pub fn to_object<'py, T>(
    py: Python<'py>,
    symbols: &Symbols,
    arg: &Arg<T>,
    other: &mut dyn FnMut(Option<&T>) -> PyResult<Obj<'py>>,
) -> PyResult<Obj<'py>> {
    let torch = Torch::get(py)?;
    match arg {
        Arg::Tensor(tensor) => other(Some(tensor)),
        Arg::Object(_) => other(None),
        Arg::None => Ok(py.None().into_bound(py)),
        Arg::Bool(value) => to_python(py, symbols, &Number::Bool(Cond::Const(*value))),
        Arg::Int(size) => to_python(py, symbols, &Number::Int(size.clone())),
        Arg::Real(real) => to_python(py, symbols, &Number::Real(real.clone())),
        Arg::Complex(real, imaginary) => Ok(PyComplex::from_doubles(py, real.get(), imaginary.get()).into_any()),
        Arg::Str(text) => Ok(PyString::new(py, text).into_any()),
        Arg::DType(dtype) => Ok(torch.dtype_to_python(py, *dtype)),
        Arg::Device(device) => torch.device(py, *device),
        Arg::Named(name) => torch.module(py).getattr(name),
        Arg::List(items) => {
            let items = items.iter().map(|item| to_object(py, symbols, item, other)).collect::<PyResult<Vec<_>>>()?;
            Ok(PyList::new(py, items)?.into_any())
        }
    }
}

/// Calls `function` with one object for each of the operator's parameters.
pub fn call_as<'py>(function: &Obj<'py>, operator: &Schema, objects: Vec<Obj<'py>>) -> PyResult<Obj<'py>> {
    let (mut args, kwargs) = (Vec::new(), PyDict::new(function.py()));
    for (parameter, object) in operator.parameters.iter().zip(objects) {
        if parameter.keyword_only {
            kwargs.set_item(&parameter.name, object)?;
        } else {
            args.push(object);
        }
    }
    function.call(PyTuple::new(function.py(), args)?, Some(&kwargs))
}

pub fn requires_grad(tensor: &Obj<'_>) -> PyResult<bool> {
    tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy()
}
