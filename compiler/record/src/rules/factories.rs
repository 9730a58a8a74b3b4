//! Operators that make a tensor from sizes and options.

use stoker_ir::Operator;
use stoker_ir::graph::Arg;
use stoker_ir::operators::parameters::*;
use stoker_ir::operators::{Parameter, Shape, Trait};
use stoker_ir::{Bindings, Compare, Cond, DType, Device, Real, Size, TensorType};

use super::Dtypes::Ruled;
use super::{Call, Table, Types, one, require};
use crate::arguments::{Operand, category};
use crate::layout;
use crate::numbers::{ge, le, lt};

pub const RULES: Table = &[
    (Shape::Sized, Ruled, |call| {
        let ty = made(call, call.lengths(SIZE)?)?;
        require(*call.arg(MEMORY_FORMAT) != Arg::Named("preserve_format".into()))?;
        one(call.in_asked_format(&ty)?)
    }),
    (Shape::Strided, Ruled, |call| {
        let (sizes, strides) = (call.lengths(SIZE)?, call.lengths(STRIDE)?);
        require(sizes.len() == strides.len())?;
        one(TensorType { strides, ..made(call, sizes)? })
    }),
    (Shape::SizedLike, Ruled, |call| {
        let model = call.tensor(SELF)?;
        let TensorType { dtype, device, .. } = made(call, Vec::new())?;
        require(call.operator.id != Operator::ToCopy || model.device != Device::Meta || device == Device::Meta)?;
        one(TensorType { dtype, device, ..call.in_asked_format(model)? })
    }),
    (Shape::ScalarTensor, Ruled, |call| one(made(call, Vec::new())?)),
    (Shape::Randperm, Ruled, |call| {
        one(made(call, call.lengths(N)?)
            .filter(|ty| matches!(ty.dtype, DType::I32 | DType::I64 | DType::F32 | DType::F64))?)
    }),
    (Shape::Linspace, Ruled, |call| one(made(call, call.lengths(STEPS)?).filter(|ty| ty.dtype.is_float())?)),
    (Shape::Eye, Ruled, |call| {
        let columns = call.lengths(if call.has(M) { M } else { N })?;
        one(made(call, [call.lengths(N)?, columns].concat())?)
    }),
    (Shape::Arange, Ruled, arange),
];

/// A contiguous tensor with the call's dtype and device.
fn made(call: &Call<'_>, sizes: Vec<Size>) -> Option<TensorType> {
    let (model, id) = (call.tensor(SELF), call.operator.id);
    let value = if id == Operator::ScalarTensor { call.arg(S) } else { call.arg(FILL_VALUE) };
    let dtype = match (call.arg(DTYPE), model, value) {
        (Arg::DType(dtype), ..) => *dtype,
        (_, Some(model), _) => model.dtype,
        (_, _, Arg::Bool(_)) if id == Operator::Full => DType::Bool,
        (_, _, Arg::Int(_)) if id == Operator::Full => DType::I64,
        _ if id.has(Trait::DrawsInts) => return None,
        _ => call.default_dtype,
    };
    let device = match call.arg(DEVICE) {
        Arg::Device(device) => *device,
        _ => model.map_or(Device::Cpu, |model| model.device),
    };
    require(dtype.fits_kernels() || !call.operator.is_random || dtype.is_complex())?;
    require(!id.has(Trait::DrawsFloats) || category(dtype) >= 2)?;
    require(!matches!(call.arg(START), Arg::Complex(..)) && !matches!(call.arg(END), Arg::Complex(..)))?;
    if let Some(high) = call.size(HIGH) {
        call.expect(lt(call.size(LOW).unwrap_or(Size::ZERO), high))?;
    }
    fits(call, value, dtype)?;
    Some(TensorType::contiguous(dtype, device, sizes))
}

/// A sample shows what eager does with the traced value only, so a number that changes must be kept in range.
pub fn changing_fill_fits(call: &Call<'_>) -> Option<()> {
    let fills = call.operator.id.has(Trait::Fills);
    match call.arg(VALUE) {
        Arg::Int(Size::Const(_)) | Arg::Real(Real::Const(_)) => Some(()),
        value @ (Arg::Int(_) | Arg::Real(_)) if fills => fits(call, value, call.first()?.dtype),
        _ => Some(()),
    }
}

/// Whether a number surely converts without an overflow error.
pub fn fits(call: &Call<'_>, value: &Arg<Operand>, dtype: DType) -> Option<()> {
    let (low, high) = match dtype {
        DType::Bool | DType::F64 | DType::C128 => (f64::NEG_INFINITY, f64::INFINITY),
        DType::F32 | DType::C64 => (f32::MIN.into(), f32::MAX.into()),
        DType::BF16 => (-3.389_531_389_251_535_5e38, 3.389_531_389_251_535_5e38),
        DType::F16 => (-65504.0, 65504.0),
        DType::I64 => (-(2f64.powi(63)), 2f64.powi(63) - 1024.0),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        DType::I16 => (i16::MIN.into(), i16::MAX.into()),
        DType::U8 => (0.0, 255.0),
        DType::I8 => (-128.0, 127.0),
        _ => (0.0, 127.0),
    };
    match value {
        Arg::Int(size) if high < 1e18 => {
            call.expect(ge(size, low as i64)).and_then(|()| call.expect(le(size, high as i64)))
        }
        Arg::Real(real) if high.is_finite() => {
            let is = |compare, bound: f64| Cond::Reals(compare, real.clone(), bound.into());
            let mut ways = vec![Cond::All(vec![is(Compare::Ge, low), is(Compare::Le, high)])];
            if category(dtype) >= 2 {
                let is_nan = Cond::Reals(Compare::Ne, real.clone(), real.clone());
                ways.extend([is(Compare::Eq, f64::INFINITY), is(Compare::Eq, f64::NEG_INFINITY), is_nan]);
            }
            let fits = Cond::Any(ways);
            if matches!(real, Real::Const(_)) { require(fits.eval(&Bindings::default())) } else { call.expect(fits) }
        }
        Arg::Complex(..) => None,
        _ => Some(()),
    }
}

fn arange(call: &Call<'_>) -> Option<Types> {
    let whole = |name: Parameter, default: i64| match call.arg(name) {
        Arg::None => Some(Size::Const(default)),
        Arg::Int(size) => Some(size.clone()),
        Arg::Real(Real::Const(value)) if value.get().fract() == 0.0 && value.get().abs() < 1e9 => {
            Some(Size::Const(value.get() as i64))
        }
        Arg::Real(Real::FromInt(size)) => Some(size.clone()),
        _ => None,
    };
    let (start, end, step) = (whole(START, 0)?, whole(END, 0)?, call.symbols.fix(&whole(STEP, 1)?)?);
    let distance = (end - start) * step.signum();
    require(step != 0)?;
    call.expect(ge(&distance, 0))?;
    let ty = made(call, vec![distance.ceil_div(&step.checked_abs()?.into())])?;
    let all_ints = [START, END, STEP].iter().all(|name| !matches!(call.arg(*name), Arg::Real(_)));
    let dtype = if all_ints && !call.has(DTYPE) { DType::I64 } else { ty.dtype };
    require(dtype.fits_kernels() && dtype != DType::Bool)?;
    one(layout::contiguous(&TensorType { dtype, ..ty.clone() }, ty.sizes))
}
