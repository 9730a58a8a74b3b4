//! Functions that take a plain float, called with one that changes. See [`crate::changing`].

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyTuple};
use stoker_ir::{Compare, Cond, Device, Real};

use super::Invocation;
use crate::arguments::{Operand, category};
use crate::changing::{self, Changing};
use crate::numbers::{Number, arithmetic, from_python, gt};
use crate::session::Session;
use crate::{Failure, Obj};

impl<'py> Invocation<'_, 'py> {
    pub(super) fn symbolic_float(&self, object: &Obj<'py>) -> Option<Real> {
        let symbols = &self.this.get().symbols;
        match symbols.simplify(&from_python(symbols, object)?) {
            Number::Real(real) if !matches!(real, Real::Const(_)) => Some(real),
            _ => None,
        }
    }

    /// Runs torch, which `run` gives the hints of these floats.
    pub(super) fn with_hints(
        &self,
        floats: &[(&str, Real)],
        run: impl FnOnce(Vec<Obj<'py>>) -> PyResult<Obj<'py>>,
    ) -> Result<Obj<'py>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        let hints =
            floats.iter().map(|(_, real)| PyFloat::new(py, session.symbols.real_hint(real)).into_any()).collect();
        session.tape().changing = floats.iter().map(|(name, real)| Changing::new(name, real.clone())).collect();
        let result = Session::record(self.this, || run(hints));
        changing::settle(session).and(result)
    }

    /// The same call with another value for one argument.
    fn call_replacing(&self, position: usize, keyword: &str, value: &Obj<'py>) -> PyResult<Obj<'py>> {
        let (py, mut args) = (self.this.py(), self.args.as_slice().to_vec());
        let kwargs = self.kwargs.map_or_else(|| Ok(PyDict::new(py)), |kwargs| kwargs.copy())?;
        match args.get_mut(position) {
            Some(arg) => *arg = value.clone(),
            None => kwargs.set_item(keyword, value)?,
        }
        self.callable.call(PyTuple::new(py, args)?, Some(&kwargs))
    }

    /// For a float that the function only hands to its operator.
    pub(super) fn handing_on(&self, position: usize, keyword: &str) -> Result<Option<Obj<'py>>, Failure> {
        let Some(real) = self.argument(position, keyword).and_then(|it| self.symbolic_float(&it)) else {
            return Ok(None);
        };
        self.with_hints(&[(keyword, real)], |hints| self.call_replacing(position, keyword, &hints[0])).map(Some)
    }

    fn lies_between_0_and_1(&self, real: &Real) -> bool {
        let bounds = [(Compare::Gt, 0.0), (Compare::Lt, 1.0)];
        bounds
            .into_iter()
            .all(|(compare, bound)| self.this.get().symbols.holds(Cond::Reals(compare, real.clone(), bound.into())))
    }

    /// Off a GPU, torch computes with the rate, so its three operators are spelt out here.
    pub(super) fn dropout(&self, name: &str, object: &Obj<'py>, input: &Operand) -> Result<Option<Obj<'py>>, Failure> {
        let (py, session) = (self.this.py(), self.this.get());
        let Some((rate, real)) = self.argument(1, "p").and_then(|it| Some((it.clone(), self.symbolic_float(&it)?)))
        else {
            return Ok(None);
        };
        let trains = self.argument(2, "train").is_some_and(|trains| trains.is_truthy().unwrap_or(false));
        if !self.lies_between_0_and_1(&real)
            || category(input.ty.dtype) != 2
            || !session.symbols.holds(gt(input.ty.numel(), 0))
        {
            return Ok(None);
        }
        if !trains {
            return Ok(Some(object.clone()));
        }
        if name == "dropout" && matches!(input.ty.device, Device::Cuda(_)) {
            return self.handing_on(1, "p");
        }
        let kept = arithmetic(&session.symbols, "sub", &[PyFloat::new(py, 1.0).into_any(), rate])?;
        let Some(share) = self.symbolic_float(&kept) else { return Ok(None) };
        let dropped = self.with_hints(&[("p", share)], |hints| {
            let noise = session.torch.module(py).call_method1("empty_like", (object,))?;
            let noise = noise.call_method1("bernoulli_", (&hints[0],))?.call_method1("div_", (kept,))?;
            object.call_method1(if name == "dropout" { "mul" } else { "mul_" }, (noise,))
        });
        dropped.map(Some)
    }

    /// The loss is linear in its smoothing, so it lies between those with two fixed ones. With none or all, an
    /// infinite term would meet a weight of zero.
    pub(super) fn smoothed_loss(&self) -> Result<Option<Obj<'py>>, Failure> {
        const LEAST: f64 = 1e-6;
        const MOST: f64 = 0.99;
        let (py, (position, keyword)) = (self.this.py(), (5, "label_smoothing"));
        let Some(smoothing) = self.argument(position, keyword).filter(|it| self.symbolic_float(it).is_some()) else {
            return Ok(None);
        };
        let (symbols, float) = (&self.this.get().symbols, |number: f64| PyFloat::new(py, number).into_any());
        let above = arithmetic(symbols, "sub", &[smoothing, float(LEAST)])?;
        let share = arithmetic(symbols, "mul", &[above, float(1.0 / (MOST - LEAST))])?;
        if !self.symbolic_float(&share).is_some_and(|share| self.lies_between_0_and_1(&share)) {
            return Ok(None);
        }
        let rest = arithmetic(symbols, "sub", &[float(1.0), share.clone()])?;
        Session::record(self.this, || {
            let at = |smoothing| self.call_replacing(position, keyword, &float(smoothing));
            at(LEAST)?.mul(rest)?.add(at(MOST)?.mul(share)?).map(Some)
        })
    }
}
