//! Functions of torch that read memory or demand plain numbers, done again in terms that a trace can follow.

mod composites;
mod floats;
mod products;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyFloat, PyList, PyTuple};
use stoker_ir::Operator;
use stoker_ir::{Cond, DType, Device, Size};

use crate::arguments::{Operand, category, generator_position, requires_grad};
use crate::dispatch::item;
use crate::numbers::{Number, arithmetic, eq, from_python, ge, lt, to_python};
use crate::session::Session;
use crate::{Failure, Obj, unsupported};

/// Each element of `tolist` is a node of the graph.
const LONGEST_LIST: i64 = 1024;
/// torch's own limit on the dims of nested sequences.
const DEEPEST_DATA: usize = 128;

pub struct Invocation<'a, 'py> {
    pub this: &'a Bound<'py, Session>,
    pub callable: &'a Obj<'py>,
    pub args: &'a Bound<'py, PyTuple>,
    pub kwargs: Option<&'a Bound<'py, PyDict>>,
}

impl<'py> Invocation<'_, 'py> {
    pub fn run(&self, name: &str) -> Result<Obj<'py>, Failure> {
        if self.argument(usize::MAX, "requires_grad").is_some_and(|wanted| wanted.is_truthy().unwrap_or(true))
            && name != "requires_grad_"
        {
            return unsupported("making a tensor that requires grad");
        }
        for argument in self.args.iter().chain(self.kwargs.iter().flat_map(|keywords| keywords.values())) {
            generator_position(self.this.get(), &argument)?;
        }
        match self.replacement(name)? {
            Some(result) => Ok(result),
            None => Session::record(self.this, || self.callable.call(self.args, self.kwargs)),
        }
    }

    fn argument(&self, position: usize, keyword: &str) -> Option<Obj<'py>> {
        if position < self.args.len() {
            return self.args.get_item(position).ok();
        }
        self.kwargs?.get_item(keyword).ok().flatten()
    }

    fn tensor(&self, position: usize, keyword: &str) -> Option<(Obj<'py>, Operand)> {
        let object = self.argument(position, keyword)?;
        let tape = self.this.get().tape();
        tape.find(&object).map(|tensor| (object, Operand::of(&tape, tensor)))
    }

    /// `None` where the real function will do, if only to raise its error.
    fn replacement(&self, name: &str) -> Result<Option<Obj<'py>>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        match name {
            "tensor" | "as_tensor" | "asarray" => return self.with_symbolic_data(0),
            "new_tensor" => return self.with_symbolic_data(1),
            _ => {}
        }
        let Some((object, tensor)) = self.tensor(0, "input") else {
            // These would answer for the stand-in inside a transform's wrapper.
            return match name {
                "storage_offset" | "is_conj" | "is_neg" => unsupported(format!("{name} inside a torch.func transform")),
                _ => Ok(None),
            };
        };
        let is_single = || session.symbols.expect(eq(tensor.ty.numel(), 1)).is_some();
        let converted = |conversion| arithmetic(&session.symbols, conversion, &[item(session, py, &tensor)?]);
        let is_input = || {
            let tape = session.tape();
            tape.storage(tape.storage_of(tensor.id)).input.is_some()
        };
        let is_copied = || {
            let tape = session.tape();
            tape.is_copied(tape.storage_of(tensor.id))
        };
        let is_integral = !tensor.ty.dtype.is_float() && !tensor.ty.dtype.is_complex();
        Ok(Some(match name {
            "item" if is_single() => item(session, py, &tensor)?,
            "__bool__" | "__nonzero__" | "is_nonzero" if is_single() => converted("bool")?,
            "__float__" if is_single() => converted("float")?,
            "__int__" | "__long__" if is_single() => converted("int")?,
            "__index__" if is_integral && is_single() => converted("int")?,
            "__len__" if !tensor.ty.sizes.is_empty() => {
                to_python(py, &session.symbols, &Number::Int(tensor.ty.sizes[0].clone()))?
            }
            "tolist" if session.symbols.hint(&tensor.ty.numel()) > LONGEST_LIST => {
                return unsupported(format!("tolist of more than {LONGEST_LIST} elements"));
            }
            "tolist" => self.list(&object)?,
            "equal" | "allclose" => return self.all_alike(name, &object, &tensor),
            "masked_select" if self.args.len() == 2 && self.kwargs.is_none_or(|kwargs| kwargs.is_empty()) => {
                return self.masked_select(&object, &tensor);
            }
            "storage_offset" => {
                let Some(start) = session.tape().guard_storage_offset(tensor.id, tensor.ty.dtype) else {
                    return unsupported("the storage offset of a tensor that an earlier graph made");
                };
                to_python(py, &session.symbols, &Number::Int(&tensor.offset + start))?
            }
            "is_conj" | "is_neg" if is_copied() => return unsupported(format!("{name} near a lazy view")),
            "one_hot"
                if self
                    .argument(1, "num_classes")
                    .is_none_or(|count| count.extract::<i64>().is_ok_and(|count| count == -1)) =>
            {
                return self.one_hot_of_any_width(&object, &tensor);
            }
            "one_hot" => return self.checked_one_hot(&object).map(Some),
            "narrow" if self.args.len() == 4 => return self.narrow_at_tensor(&tensor),
            _ if name.contains("upsample_") && !name.ends_with("backward") => return self.upsample(&tensor),
            "requires_grad_" => {
                let wanted = self.argument(1, "requires_grad").map_or(Ok(true), |wanted| wanted.is_truthy())?;
                return set_requires_grad(&object, wanted).map(|()| Some(object));
            }
            "detach_" if is_input() && requires_grad(&object)? => return unsupported("detach_ on an input"),
            "as_strided" | "as_strided_" | "as_strided_copy" | "as_strided_scatter" => {
                return self.at_storage_offset(name, &object, &tensor);
            }
            "matmul" | "__matmul__" | "linalg_matmul" | "linear"
                if session.torch.minor_version() < products::SYMBOLIC_MATMUL =>
            {
                return self.batched_product(name, &object, &tensor);
            }
            // With data and no gradients, eager has a kernel of its own, whose result is no view.
            "max_pool1d" if tensor.ty.device == Device::Cpu && !session.is_tracked(&object) => {
                Session::record(self.this, || self.contiguous_copy(&self.callable.call(self.args, self.kwargs)?))?
            }
            "batch_norm" => return self.batch_norm(&tensor),
            "dropout" | "dropout_" => return self.dropout(name, &object, &tensor),
            "cross_entropy_loss" => return self.smoothed_loss(),
            "scaled_dot_product_attention" => return self.handing_on(usize::MAX, "scale"),
            "tensor_split" => return self.split_at_tensor(),
            "cov" | "corrcoef" => return self.covariance(name, &object, &tensor),
            _ => return Ok(None),
        }))
    }

    fn call_with(&self, args: Vec<Obj<'py>>) -> Result<Option<Obj<'py>>, Failure> {
        let args = PyTuple::new(self.this.py(), args)?;
        Session::record(self.this, || self.callable.call(args, self.kwargs)).map(Some)
    }

    /// Unlike `contiguous`, this also sets the strides of dims of length 1.
    fn contiguous_copy(&self, tensor: &Obj<'py>) -> PyResult<Obj<'py>> {
        let format = self.this.get().torch.module(tensor.py()).getattr("contiguous_format")?;
        tensor.call_method("clone", (), Some(&[("memory_format", format)].into_py_dict(tensor.py())?))
    }

    /// torch skips the check of the classes for a tensor that has no data, and gives its result other strides.
    fn checked_one_hot(&self, classes: &Obj<'py>) -> Result<Obj<'py>, Failure> {
        let torch = self.this.get().torch.module(classes.py());
        Session::record(self.this, || {
            let result = self.contiguous_copy(&self.callable.call(self.args, self.kwargs)?)?;
            let below = classes.call_method1("lt", (result.call_method1("size", (-1,))?,))?;
            let valid = classes.call_method1("ge", (0,))?.call_method1("logical_and", (below,))?;
            torch.call_method1("_assert_async", (valid.call_method0("all")?,))?;
            Ok(result)
        })
    }

    /// As indexing, whose derivative does not specialise the sizes.
    fn masked_select(&self, object: &Obj<'py>, input: &Operand) -> Result<Option<Obj<'py>>, Failure> {
        let mask = self.tensor(1, "mask").filter(|(_, mask)| mask.ty.dtype == DType::Bool);
        let Some((mask, _)) = mask.filter(|_| input.ty.numel().as_const().is_none()) else { return Ok(None) };
        let broadcast = self.this.get().torch.operator(object.py(), Operator::BroadcastTensors)?;
        Session::record(self.this, || {
            let both = broadcast.call1((vec![object, &mask],))?;
            both.get_item(0)?.get_item(both.get_item(1)?).map(Some)
        })
    }

    fn narrow_at_tensor(&self, input: &Operand) -> Result<Option<Obj<'py>>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        let start =
            self.tensor(2, "start").filter(|(_, start)| start.ty.sizes.is_empty() && category(start.ty.dtype) == 1);
        let Some((_, start)) = start else { return Ok(None) };
        let mut args: Vec<Obj<'py>> = self.args.iter().collect();
        let rank = input.ty.sizes.len();
        let dim = args[1].extract().ok().and_then(|dim| crate::rules::wrap_dim(dim, rank));
        let (Some(dim), Some(Number::Int(start))) = (dim, from_python(&session.symbols, &item(session, py, &start)?))
        else {
            return Ok(None);
        };
        let size = &input.ty.sizes[dim];
        if session.symbols.expect(Cond::All(vec![ge(&start, -size), lt(&start, size)])).is_none() {
            return Ok(None);
        }
        args[2] = to_python(py, &session.symbols, &Number::Int(start.modulo(size)))?;
        self.call_with(args)
    }

    /// The form that `F.interpolate` calls would specialise every size, only to work out the ones that it passes on.
    fn upsample(&self, input: &Operand) -> Result<Option<Obj<'py>>, Failure> {
        let (py, symbols) = (self.this.py(), &self.this.get().symbols);
        let (mut args, spatial): (Vec<Obj<'py>>, _) =
            (self.args.iter().collect(), input.ty.sizes.get(2..).unwrap_or(&[]));
        let is_static = input.ty.sizes.iter().all(|size| size.as_const().is_some());
        let Some(last) = args.pop().filter(|_| args.len() >= 2 && self.kwargs.is_none_or(|kwargs| kwargs.is_empty()))
        else {
            return Ok(None);
        };
        let scales: Vec<Obj<'py>> = last.extract().unwrap_or_default();
        let changing: Vec<_> = scales.iter().filter_map(|scale| self.symbolic_float(scale)).collect();
        let is_plain = scales.iter().all(|scale| scale.is_instance_of::<PyFloat>());
        let needs_sizes = if is_plain { !is_static } else { changing.len() == scales.len() };
        if last.is_none() && !args[1].is_none() {
            return self.call_with(args);
        }
        if !(needs_sizes && args[1].is_none() && scales.len() == spatial.len()) {
            return Ok(None);
        }
        let mut sizes = Vec::new();
        for (size, scale) in spatial.iter().zip(&scales) {
            let size = to_python(py, symbols, &Number::Int(size.clone()))?;
            sizes.push(arithmetic(symbols, "int", &[arithmetic(symbols, "mul", &[size, scale.clone()])?])?);
        }
        args[1] = PyList::new(py, sizes)?.into_any();
        if !is_plain {
            let names: &[&str] = if scales.len() == 1 { &["scales"] } else { &["scales_d", "scales_h", "scales_w"] };
            let floats: Vec<_> =
                names[names.len().saturating_sub(scales.len())..].iter().copied().zip(changing).collect();
            let call = |hints| self.callable.call1(PyTuple::new(py, [args, hints].concat())?);
            return self.with_hints(&floats, call).map(Some);
        }
        args.extend(scales);
        self.call_with(args)
    }

    fn list(&self, tensor: &Obj<'py>) -> Result<Obj<'py>, Failure> {
        let session = self.this.get();
        let id = session.tape().find(tensor).ok_or_else(|| Failure::Fault("a row is not a stand-in".into()))?;
        let operand = Operand::of(&session.tape(), id);
        if operand.ty.sizes.is_empty() {
            return item(session, tensor.py(), &operand);
        }
        let rows: Vec<Obj<'py>> = Session::record(self.this, || tensor.call_method0("unbind")?.extract())?;
        let rows = rows.iter().map(|row| self.list(row)).collect::<Result<Vec<_>, _>>()?;
        Ok(PyList::new(tensor.py(), rows)?.into_any())
    }

    fn all_alike(&self, name: &str, object: &Obj<'py>, tensor: &Operand) -> Result<Option<Obj<'py>>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        let Some((other_object, other)) = self.tensor(1, "other") else { return Ok(None) };
        let pairs = || tensor.ty.sizes.iter().zip(&other.ty.sizes).map(|(a, b): (&Size, &Size)| eq(a, b)).collect();
        if name == "equal"
            && (tensor.ty.sizes.len() != other.ty.sizes.len()
                || !session.symbols.decide(&Cond::All(pairs())).ok_or_else(Failure::needs_value)?)
        {
            return Ok(Some(to_python(py, &session.symbols, &Number::Bool(Cond::Const(false)))?));
        }
        let all = Session::record(self.this, || {
            let each = match name {
                "equal" => object.call_method1("eq", (other_object,))?,
                _ => session.torch.module(py).getattr("isclose")?.call(self.args, self.kwargs)?,
            };
            each.call_method0("all")
        })?;
        self.list(&all).map(Some)
    }

    /// `torch.tensor` on nested sequences with symbolic leaves: makes the rest as a constant, then fills those in.
    fn with_symbolic_data(&self, position: usize) -> Result<Option<Obj<'py>>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        let Ok(data) = self.args.get_item(position) else { return Ok(None) };
        if session.torch.is_stand_in(&data) {
            return Ok(None);
        }
        let mut holes = Vec::new();
        let data = self.without_holes(&data, &mut Vec::new(), &mut holes)?;
        if holes.is_empty() {
            return Ok(None);
        }
        let mut args: Vec<Obj<'py>> = self.args.iter().collect();
        args[position] = data;
        let args = PyTuple::new(py, args)?;
        let _untracked = session.torch.with_grad(false);
        Session::record(self.this, || {
            let tensor = self.callable.call(args, self.kwargs)?;
            for (index, leaf) in holes {
                let element =
                    index.into_iter().try_fold(tensor.clone(), |rows, row| rows.call_method1("select", (0, row)))?;
                let leaf = if session.torch.is_stand_in(&leaf) { leaf.call_method1("reshape", ((),))? } else { leaf };
                element.call_method1("fill_", (leaf,))?;
            }
            Ok(Some(tensor))
        })
    }

    fn without_holes(
        &self,
        data: &Obj<'py>,
        index: &mut Vec<usize>,
        holes: &mut Vec<(Vec<usize>, Obj<'py>)>,
    ) -> Result<Obj<'py>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        if (data.is_instance_of::<PyList>() || data.is_instance_of::<PyTuple>()) && index.len() < DEEPEST_DATA {
            let mut items = Vec::new();
            for (position, item) in data.try_iter()?.enumerate() {
                index.push(position);
                items.push(self.without_holes(&item?, index, holes)?);
                index.pop();
            }
            return Ok(PyList::new(py, items)?.into_any());
        }
        let tensor = session.tape().find(data);
        let filler = match (tensor, from_python(&session.symbols, data)) {
            (Some(tensor), _) => {
                let ty = Operand::of(&session.tape(), tensor).ty;
                if ty.numel() != Size::ONE {
                    return unsupported("torch.tensor on a sequence of tensors with several elements");
                }
                return session.torch.filled(py, &session.symbols, &ty, 0).map_err(Failure::from).inspect(|_| {
                    holes.push((index.clone(), data.clone()));
                });
            }
            (None, Some(Number::Int(size))) if size.as_const().is_none() => Number::Int(Size::ZERO),
            (None, Some(number)) if !number.is_const() => match number {
                Number::Real(_) => Number::Real(0.0.into()),
                _ => return Ok(to_python(py, &session.symbols, &session.symbols.specialise(&number)?)?),
            },
            (None, Some(number)) if session.torch.is_symbolic_number(data) => {
                return Ok(to_python(py, &session.symbols, &number)?);
            }
            _ => return Ok(data.clone()),
        };
        holes.push((index.clone(), data.clone()));
        Ok(to_python(py, &session.symbols, &filler)?)
    }
}

/// A new leaf would need a `grad` of its own, which a graph cannot give it.
pub fn set_requires_grad(tensor: &Obj<'_>, wanted: bool) -> Result<(), Failure> {
    if requires_grad(tensor)? == wanted { Ok(()) } else { unsupported("changing whether a tensor requires grad") }
}
