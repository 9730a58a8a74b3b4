//! Composite operators whose C++ reads data or memory addresses, written out in operators that a graph can hold.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyInt, PyTuple};
use stoker_ir::{DType, Device};

use super::Invocation;
use crate::arguments::{Operand, category};
use crate::numbers::{Number, eq, from_python, ge, gt, to_python};
use crate::session::Session;
use crate::{Failure, Obj, unsupported};

impl<'py> Invocation<'_, 'py> {
    fn given(&self, position: usize, keyword: &str) -> Option<Obj<'py>> {
        self.argument(position, keyword).filter(|argument| !argument.is_none())
    }

    /// An explicit offset counts from the start of the real storage, and the graph's from an input's first element.
    pub(super) fn at_storage_offset(
        &self,
        name: &str,
        object: &Obj<'py>,
        input: &Operand,
    ) -> Result<Option<Obj<'py>>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        let (symbols, first) = (&session.symbols, if name == "as_strided_scatter" { 2 } else { 1 });
        let Some(offset) = self.given(first + 2, "storage_offset") else { return Ok(None) };
        let (Some(size), Some(stride), Some(Number::Int(offset)), None) = (
            self.given(first, "size"),
            self.given(first + 1, "stride"),
            from_python(symbols, &offset),
            self.given(usize::MAX, "out"),
        ) else {
            return unsupported(format!("{name} with these arguments"));
        };
        let Some(start) = session.tape().guard_storage_offset(input.id, input.ty.dtype) else {
            return unsupported("an offset into the storage of a tensor that an earlier graph made");
        };
        if name == "as_strided_scatter" {
            // Its derivative uses the same offset in the gradient, so that cannot be shifted.
            return if start == 0 { Ok(None) } else { unsupported("as_strided_scatter into a part of a storage") };
        }
        let offset = offset - start;
        if symbols.expect(ge(&offset, 0)).is_none() {
            return unsupported("as_strided beyond the tensor that its argument is a view of");
        }
        let window = (size, stride, to_python(py, symbols, &Number::Int(offset))?);

        Session::record(self.this, || match name {
            "as_strided_copy" => self.contiguous_copy(&object.call_method1("as_strided", window)?),
            _ => object.call_method1(name, window),
        })
        .map(Some)
    }

    /// On a GPU eager may choose cuDNN's operator, which computes the same but cannot be fused.
    pub(super) fn batch_norm(&self, input: &Operand) -> Result<Option<Obj<'py>>, Failure> {
        let session = self.this.get();
        let is_usual = self.args.len() == 9 && self.given(1, "").is_some() && self.given(2, "").is_some();
        let has_statistics = || self.given(3, "").is_some() && self.given(4, "").is_some();
        let trains = || self.given(5, "").is_some_and(|training| training.is_truthy().unwrap_or(false));
        if !matches!(input.ty.device, Device::Cuda(_))
            || !(is_usual && (has_statistics() || trains()))
            || session.symbols.expect(gt(input.ty.numel(), 0)).is_none()
        {
            return self.handing_on(6, "momentum");
        }
        let (py, mut args) = (self.this.py(), self.args.as_slice()[..8].to_vec());
        let momentum = Vec::from_iter(self.symbolic_float(&args[6]).map(|real| ("momentum", real)));
        let normalised = self.with_hints(&momentum, |hints| {
            hints.into_iter().for_each(|hint| args[6] = hint);
            session.torch.module(py).call_method1("native_batch_norm", PyTuple::new(py, args)?)?.get_item(0)
        });
        normalised.map(Some)
    }

    /// A count of sections in a tensor would decide how many results there are, so only a row of indices will do.
    pub(super) fn split_at_tensor(&self) -> Result<Option<Obj<'py>>, Failure> {
        let is_row = |ty: &stoker_ir::TensorType| {
            (ty.dtype, ty.device, ty.sizes.len()) == (DType::I64, Device::Cpu, 1)
                && self.this.get().symbols.hint(&ty.sizes[0]) <= super::LONGEST_LIST
        };
        let mut args: Vec<Obj<'py>> = self.args.iter().collect();
        match self.tensor(1, "") {
            Some((indices, operand)) if is_row(&operand.ty) => args[1] = self.list(&indices)?,
            _ => return Ok(None),
        }
        self.call_with(args)
    }

    /// `one_hot` with as many columns as the largest class needs.
    pub(super) fn one_hot_of_any_width(
        &self,
        classes: &Obj<'py>,
        input: &Operand,
    ) -> Result<Option<Obj<'py>>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        if input.ty.dtype != DType::I64 || session.symbols.expect(gt(input.ty.numel(), 0)).is_none() {
            return Ok(None);
        }
        let torch = session.torch.module(py);
        let width = self.list(&Session::record(self.this, || {
            torch.call_method1("_assert_async", (classes.call_method1("ge", (0,))?.call_method0("all")?,))?;
            classes.call_method0("max")?.add(1)
        })?)?;
        Session::record(self.this, || {
            let options = [("device", classes.getattr("device")?)].into_py_dict(py)?;
            let columns = torch.call_method("arange", (width,), Some(&options))?;
            let hot = classes.call_method1("unsqueeze", (-1,))?.call_method1("eq", (columns,))?;
            self.contiguous_copy(&hot.call_method0("long")?).map(Some)
        })
    }

    /// `cov` and `corrcoef` of real numbers. Eager branches on the degrees of freedom, to warn when there are none.
    pub(super) fn covariance(
        &self,
        name: &str,
        object: &Obj<'py>,
        input: &Operand,
    ) -> Result<Option<Obj<'py>>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        let (symbols, keywords) = (&session.symbols, ["correction", "fweights", "aweights"]);
        let [correction, frequencies, importances] = keywords.map(|keyword| self.given(usize::MAX, keyword));
        let known = [&correction, &frequencies, &importances].into_iter().flatten().count();
        let is_known_form = self.args.len() == 1
            && self
                .kwargs
                .is_none_or(|kwargs| kwargs.keys().iter().all(|key| keywords.contains(&key.to_string().as_str())))
            && (name == "cov" || known == 0);
        let correction = match correction {
            Some(given) if given.is_exact_instance_of::<PyInt>() => given.extract::<i32>().ok(),
            Some(_) => None,
            None => Some(1),
        };
        let ([count] | [_, count], Some(correction), true) = (&input.ty.sizes[..], correction, is_known_form) else {
            return Ok(None);
        };
        let suits = |keyword, wanted| {
            self.given(usize::MAX, keyword).is_none()
                || self.tensor(usize::MAX, keyword).is_some_and(|(_, Operand { ty, .. })| {
                    category(ty.dtype) == wanted && ty.sizes.len() == 1 && symbols.holds(eq(&ty.sizes[0], count))
                })
        };
        if !matches!(category(input.ty.dtype), 1 | 2)
            || !suits("fweights", 1)
            || !suits("aweights", 2)
            || !symbols.holds(gt(count, i64::from(correction.max(0))))
        {
            return Ok(None);
        }
        let count = to_python(py, symbols, &Number::Int(count.clone()))?;
        let weights = Weights { frequencies, importances };
        Session::record(self.this, || {
            let rows = if input.ty.sizes.len() == 1 { object.call_method1("unsqueeze", (0,))? } else { object.clone() };
            let matrix = weights.covariance(session.torch.module(py), &rows, count, correction)?;
            if name == "cov" { Ok(matrix) } else { correlation(&matrix) }
        })
        .map(Some)
    }
}

struct Weights<'py> {
    frequencies: Option<Obj<'py>>,
    importances: Option<Obj<'py>>,
}

impl<'py> Weights<'py> {
    fn covariance(&self, torch: &Obj<'py>, rows: &Obj<'py>, count: Obj<'py>, correction: i32) -> PyResult<Obj<'py>> {
        let demand = |truths: Obj<'py>| torch.call_method1("_assert_async", (truths.call_method0("all")?,));
        let mut weights: Option<Obj<'py>> = None;
        for factor in self.frequencies.iter().chain(&self.importances) {
            demand(factor.call_method1("ge", (0,))?)?;
            weights = Some(weights.map_or(Ok(factor.clone()), |weights| weights.mul(factor))?);
        }
        let (total, degrees) = match &weights {
            None => (count.clone(), count.sub(correction)?),
            Some(weights) => {
                let total = weights.call_method0("sum")?;
                demand(total.call_method1("ne", (0,))?)?;
                let degrees = match self.importances.as_ref().filter(|_| correction != 0) {
                    Some(own) => total.sub(weights.mul(own)?.call_method0("sum")?.mul(correction)?.div(&total)?)?,
                    None => total.sub(correction)?,
                };
                (total, degrees.call_method1("clamp_min", (0,))?)
            }
        };
        let weighted = |rows: &Obj<'py>| weights.as_ref().map_or(Ok(rows.clone()), |weights| rows.mul(weights));
        let centred = rows.sub(weighted(rows)?.call_method1("sum", (1, true))?.div(total)?)?;
        let products = centred.call_method1("mm", (weighted(&centred)?.call_method0("t")?,))?;
        products.div(degrees)?.call_method0("squeeze")
    }
}

fn correlation<'py>(covariance: &Obj<'py>) -> PyResult<Obj<'py>> {
    if covariance.call_method0("dim")?.extract::<usize>()? == 0 {
        return covariance.div(covariance);
    }
    let spread = covariance.call_method0("diagonal")?.call_method0("sqrt")?;
    covariance.div(spread.call_method1("unsqueeze", (1,))?)?.div(spread)?.call_method1("clamp", (-1, 1))
}
