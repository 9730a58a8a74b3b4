//! A call's arguments, as rules read them. Each reader gives `None` for an argument of another kind.

use stoker_ir::Operator;
use stoker_ir::graph::Arg;
use stoker_ir::operators::parameters::{MEMORY_FORMAT, OUTPUT_MASK};
use stoker_ir::operators::{Parameter, Trait};
use stoker_ir::{Cond, DType, Device, Size, TensorType};

use super::{Types, require};
use crate::arguments::{Operand, operands};
use crate::layout::{self, Format};
use crate::numbers::{Symbols, eq, ge};
use crate::schema::{Returned, Schema};
use crate::session::Session;

pub struct Call<'a> {
    pub operator: &'a Schema,
    pub args: &'a [Arg<Operand>],
    pub symbols: &'a Symbols,
    pub default_dtype: DType,
    pub grad_enabled: bool,
}

impl<'a> Call<'a> {
    pub fn new(session: &'a Session, operator: &'a Schema, args: &'a [Arg<Operand>]) -> Call<'a> {
        let (default_dtype, grad_enabled) = (session.default_dtype, session.torch.grad_enabled());
        Call { operator, args, symbols: &session.symbols, default_dtype, grad_enabled }
    }

    pub fn is(&self, operators: &[Operator]) -> bool {
        operators.contains(&self.operator.id)
    }

    /// `Arg::None` if the operator has no such parameter.
    pub fn arg(&self, name: Parameter) -> &'a Arg<Operand> {
        self.operator.position(name).map_or(&Arg::None, |position| &self.args[position])
    }

    pub fn has(&self, name: Parameter) -> bool {
        *self.arg(name) != Arg::None
    }

    pub fn tensor(&self, name: Parameter) -> Option<&'a TensorType> {
        match self.arg(name) {
            Arg::Tensor(operand) => Some(&operand.ty),
            _ => None,
        }
    }

    /// The first tensor among the arguments.
    pub fn first(&self) -> Option<&'a TensorType> {
        self.tensors().first().copied()
    }

    pub fn tensors(&self) -> Vec<&'a TensorType> {
        operands(self.args).into_iter().map(|operand| &operand.ty).collect()
    }

    pub fn list(&self, name: Parameter) -> Option<&'a [Arg<Operand>]> {
        match self.arg(name) {
            Arg::List(items) => Some(items),
            _ => None,
        }
    }

    pub fn size(&self, name: Parameter) -> Option<Size> {
        size_of(self.arg(name))
    }

    /// A list of ints, or one by itself.
    pub fn sizes(&self, name: Parameter) -> Option<Vec<Size>> {
        self.list(name).unwrap_or(std::slice::from_ref(self.arg(name))).iter().map(size_of).collect()
    }

    /// Sizes for a new tensor, so none is negative.
    pub fn lengths(&self, name: Parameter) -> Option<Vec<Size>> {
        self.sizes(name)?.into_iter().map(|size| self.expect(ge(&size, 0)).map(|()| size)).collect()
    }

    /// Specialises it.
    pub fn int(&self, name: Parameter) -> Option<i64> {
        self.symbols.fix(&self.size(name)?)
    }

    pub fn ints(&self, name: Parameter) -> Option<Vec<i64>> {
        self.sizes(name)?.iter().map(|size| self.symbols.fix(size)).collect()
    }

    pub fn flag(&self, name: Parameter) -> bool {
        *self.arg(name) == Arg::Bool(true)
    }

    /// Whether a backward is asked for its result at this position.
    pub fn wants(&self, position: usize) -> bool {
        self.list(OUTPUT_MASK).and_then(|mask| mask.get(position)) == Some(&Arg::Bool(true))
    }

    pub fn dim(&self, name: Parameter, rank: usize) -> Option<usize> {
        wrap_dim(self.int(name)?, rank)
    }

    /// Distinct dims. A tensor with none takes 0 and -1.
    pub fn dims(&self, name: Parameter, rank: usize) -> Option<Vec<usize>> {
        let dims = self.ints(name)?.into_iter().map(|dim| wrap_dim(dim, rank.max(1))).collect::<Option<Vec<_>>>()?;
        require((1..dims.len()).all(|count| !dims[..count].contains(&dims[count])))?;
        Some(dims)
    }

    pub fn expect(&self, cond: Cond) -> Option<()> {
        self.symbols.expect(cond)
    }

    pub fn same(&self, left: &[Size], right: &[Size]) -> Option<()> {
        require(left.len() == right.len())?;
        left.iter().zip(right).try_for_each(|(left, right)| self.expect(eq(left, right)))
    }

    /// Passes broadcast only a literal 1, so a size that is 1 must become one.
    pub fn is_one(&self, size: &Size) -> bool {
        self.symbols.holds(eq(size, 1)) && self.symbols.fix(size).is_some()
    }

    pub fn broadcast(&self, left: &[Size], right: &[Size]) -> Option<Vec<Size>> {
        let (longer, shorter) = if left.len() >= right.len() { (left, right) } else { (right, left) };
        let mut sizes = longer.to_vec();
        for (size, other) in sizes.iter_mut().rev().zip(shorter.iter().rev()) {
            // Sizes that are equal now are taken as equal, which also covers their both being 1.
            let differ = || self.symbols.hint(size) != self.symbols.hint(other);
            if size == other || *other == Size::ONE || differ() && self.is_one(other) {
                continue;
            }
            if *size == Size::ONE || differ() && self.is_one(size) {
                *size = other.clone();
            } else {
                self.expect(eq(&*size, other))?;
            }
        }
        Some(self.symbols.simplify(&sizes))
    }

    pub fn broadcasts_to(&self, sizes: &[Size], target: &[Size]) -> Option<()> {
        self.same(&self.broadcast(sizes, target)?, target)
    }

    /// Where results go. A zero-dimensional tensor on the CPU may join tensors on any device.
    pub fn device(&self) -> Device {
        self.tensors().iter().map(|ty| ty.device).find(|device| *device != Device::Cpu).unwrap_or(Device::Cpu)
    }

    pub fn devices_agree(&self) -> bool {
        let device = self.device();
        let agrees = |ty: &&TensorType| ty.device == device || ty.device == Device::Cpu && ty.sizes.is_empty();
        self.operator.id.has(Trait::MixesDevices) || self.tensors().iter().all(agrees)
    }

    /// All tensors have one floating dtype.
    pub fn uniform_floats(&self) -> Option<()> {
        let dtype = self.first().map(|ty| ty.dtype).filter(|dtype| dtype.is_float() && dtype.fits_kernels())?;
        require(self.tensors().iter().all(|ty| ty.dtype == dtype))
    }

    /// One of this type for each new tensor that the operator returns.
    pub fn each(&self, ty: TensorType) -> Option<Types> {
        let count = self.operator.returns.iter().filter(|returned| **returned == Returned::Tensor).count();
        Some(vec![Some(TensorType { device: self.device(), ..ty }); count])
    }

    pub fn like(&self, ty: &TensorType) -> TensorType {
        layout::like(self.symbols, ty)
    }

    /// Channels last if `model` looks so, and otherwise contiguous.
    pub fn in_format_of(&self, model: &TensorType, sizes: Vec<Size>) -> TensorType {
        let same_rank = sizes.len() == model.sizes.len();
        let format = if same_rank { layout::suggested_format(self.symbols, model) } else { Format::Contiguous };
        layout::formatted(model, sizes, format)
    }

    /// `model` in the call's `memory_format`, which by default preserves its layout.
    pub fn in_asked_format(&self, model: &TensorType) -> Option<TensorType> {
        let format = match (self.arg(MEMORY_FORMAT), model.sizes.len()) {
            (Arg::None, _) => return Some(self.like(model)),
            (Arg::Named(name), rank) => match (name.as_str(), rank) {
                ("preserve_format", _) => return Some(self.like(model)),
                ("contiguous_format", _) => Format::Contiguous,
                ("channels_last", 4) | ("channels_last_3d", 5) => Format::ChannelsLast,
                _ => return None,
            },
            _ => return None,
        };
        Some(layout::formatted(model, model.sizes.clone(), format))
    }
}

fn size_of(arg: &Arg<Operand>) -> Option<Size> {
    match arg {
        Arg::Int(size) => Some(size.clone()),
        _ => None,
    }
}

pub fn wrap_dim(dim: i64, rank: usize) -> Option<usize> {
    usize::try_from(if dim < 0 { dim + rank as i64 } else { dim }).ok().filter(|dim| *dim < rank)
}
