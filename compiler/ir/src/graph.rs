//! The joint forward and backward graph, as the recorder hands it to the passes.
//!
//! Every value is pure: nodes never change one, and only [`Graph::writes`] touches the caller's memory.
//! A value's traced strides bind only results, gradients, [`View::AsStrided`], and the arguments of
//! ATen calls whose answer depends on layout, as random fills do.

mod verify;
mod writes;

use std::ops::Range;

use bincode::{Decode, Encode};

use crate::attention::Attention;
use crate::history::Backward;
use crate::operators::Parameter;
use crate::{Cond, DType, Device, Float, Operator, Real, RealSym, Size, Sym, TensorType};

crate::index_type!(
    /// A tensor in a graph.
    Value, "v"
);

/// An argument of an ATen operator. `T` stands for a tensor. A Python number may fill a tensor's place.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Arg<T> {
    Tensor(T),
    None,
    Bool(bool),
    Int(Size),
    Real(Real),
    Complex(Float, Float),
    Str(String),
    DType(DType),
    Device(Device),
    /// A layout or memory format, by its attribute of `torch`: `strided`, `channels_last`.
    Named(String),
    /// One of the objects passed beside the input tensors, such as a generator.
    Object(u32),
    List(Vec<Arg<T>>),
}

impl<T> Arg<T> {
    pub fn visit_tensors<'a>(&'a self, visit: &mut dyn FnMut(&'a T)) {
        match self {
            Arg::Tensor(tensor) => visit(tensor),
            Arg::List(items) => items.iter().for_each(|item| item.visit_tensors(visit)),
            _ => {}
        }
    }

    pub fn map_tensors<U>(&self, map: &mut dyn FnMut(&T) -> U) -> Arg<U> {
        match self {
            Arg::Tensor(tensor) => Arg::Tensor(map(tensor)),
            Arg::None => Arg::None,
            Arg::Bool(value) => Arg::Bool(*value),
            Arg::Int(value) => Arg::Int(value.clone()),
            Arg::Real(value) => Arg::Real(value.clone()),
            Arg::Complex(real, imaginary) => Arg::Complex(*real, *imaginary),
            Arg::Str(text) => Arg::Str(text.clone()),
            Arg::DType(dtype) => Arg::DType(*dtype),
            Arg::Device(device) => Arg::Device(*device),
            Arg::Named(name) => Arg::Named(name.clone()),
            Arg::Object(index) => Arg::Object(*index),
            Arg::List(items) => Arg::List(items.iter().map(|item| item.map_tensors(map)).collect()),
        }
    }
}

/// Another way to index one tensor. The result's type gives the new sizes. Dims and bounds are in range.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum View {
    /// The same elements in row-major order. Also squeeze, unsqueeze and alias.
    Reshape,
    /// Result dim `i` is source dim `dims[i]`.
    Permute(Vec<usize>),
    /// Broadcasts, aligned at the last dim.
    Expand,
    Slice {
        dim: usize,
        start: Size,
        step: Size,
    },
    Select {
        dim: usize,
        index: Size,
    },
    /// The result's strides and this offset, over the source laid out as traced. Counted in the result's
    /// elements from the source's first, so a change of dtype reinterprets bytes.
    AsStrided {
        offset: Size,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Effect {
    Pure,
    /// Draws random numbers: never dropped, repeated, or moved past another effect.
    Random,
    /// May raise for its values, so it is kept even when unused.
    Checks,
    /// Visible outside, as custom operators and collectives are. It is also a commit point.
    Opaque,
}

/// A number that an ATen call gives a value to.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Binds {
    /// The call returns an int or a bool.
    Int(Sym),
    /// The call returns a float.
    Real(RealSym),
    /// The size of one dim of one of the node's results.
    Dim { result: usize, dim: usize, sym: Sym },
}

/// An operator of torch's dispatcher. It comes with every argument of its schema, in order, defaults filled in.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Aten {
    pub operator: Operator,
    /// Positions of the arguments that it writes. In a graph it writes copies of them, which are the node's
    /// first results. The returned tensors that are not those arguments follow, with lists flattened.
    pub mutated: Vec<usize>,
    pub effect: Effect,
    pub binds: Vec<Binds>,
}

impl Aten {
    pub fn pure(operator: Operator) -> Aten {
        Aten { operator, mutated: Vec::new(), effect: Effect::Pure, binds: Vec::new() }
    }

    /// A call that writes its first argument.
    pub fn in_place(operator: Operator) -> Aten {
        Aten { mutated: vec![0], ..Aten::pure(operator) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Op {
    Aten(Aten),
    /// Its arguments are the tensors that it reads, and its results those that it writes. Only the passes make one.
    Attention(Box<Attention<()>>),
    /// One argument.
    View(View),
    /// Arguments `base, source`. A copy of `base` in which the elements that these views select, applied in
    /// order and each with its result's type, are `source`'s. `source` has the last view's sizes and dtype.
    Update(Vec<(View, TensorType)>),
    /// A tensor written out in the user's code: its elements in row-major order.
    Constant(Vec<u8>),
    /// Fails the run unless this holds. For symbols that get their value while the graph runs.
    Assert(Cond),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Node {
    pub op: Op,
    pub args: Vec<Arg<Value>>,
    /// `None` where the operator returned an undefined tensor.
    pub results: Vec<Option<Value>>,
}

impl Op {
    pub fn pure(operator: Operator) -> Op {
        Op::Aten(Aten::pure(operator))
    }
}

impl Node {
    pub fn operator(&self) -> Option<Operator> {
        if let Op::Aten(aten) = &self.op { Some(aten.operator) } else { None }
    }

    pub fn calls(&self, operator: Operator) -> bool {
        self.operator() == Some(operator)
    }

    pub fn arg(&self, parameter: Parameter) -> Option<&Arg<Value>> {
        self.args.get(self.operator()?.position(parameter)?)
    }

    pub fn tensor(&self, parameter: Parameter) -> Option<Value> {
        if let Arg::Tensor(value) = self.arg(parameter)? { Some(*value) } else { None }
    }

    /// The first.
    pub fn result(&self) -> Option<Value> {
        *self.results.first()?
    }

    pub fn operands(&self) -> Vec<Value> {
        let mut operands = Vec::new();
        self.args.iter().for_each(|arg| arg.visit_tensors(&mut |value| operands.push(*value)));
        operands
    }

    /// Whether it must run even if nothing reads its results. `checks` says whether one that may raise must.
    pub fn has_effect(&self, checks: bool) -> bool {
        match &self.op {
            Op::Aten(aten) => match aten.effect {
                Effect::Pure => !aten.binds.is_empty(),
                Effect::Checks => checks || !aten.binds.is_empty(),
                Effect::Random | Effect::Opaque => true,
            },
            Op::Assert(_) => true,
            Op::Attention(_) | Op::View(_) | Op::Update(_) | Op::Constant(_) => false,
        }
    }
}

/// A tensor that already exists when outputs are put together, by its position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub enum Base {
    Input(usize),
    Result(usize),
}

/// A tensor handed to the caller.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Output {
    Is(Base),
    /// Shares `base`'s memory. The offset is from `base`'s first element. `tracked` says whether gradients flow
    /// through it to `base`, in which case it is also among [`Backward::views`].
    Alias {
        base: Base,
        ty: TensorType,
        offset: Size,
        tracked: bool,
        /// It was taken under `no_grad`, so it requires grad as its base does, though no gradient flows.
        claims_grad: bool,
        /// It came from `.data`, so a write to it does not count as one to its base.
        counts_apart: bool,
        root: Root,
        maker: ViewMaker,
        /// A write followed it. Only such a view joins the history of a root that is later made to require grad.
        precedes_write: bool,
    },
}

/// How a view came about. Autograd lets only an ordinary one get a new history from a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum ViewMaker {
    Ordinary,
    CustomFunction,
    /// An operator that gives several views, such as `split`.
    Several,
    NoGrad,
    Inference,
}

/// What autograd takes an alias to be a view of. A later write with gradients gives a history to all that have one root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Root {
    /// That of its base.
    Shared,
    /// It is no view to autograd, like a result of `detach`.
    Itself,
    /// A detached tensor that the caller does not get.
    Hidden,
    /// That of an earlier output. The alias's offset is then from that output's first element.
    Output(usize),
}

/// The final contents of an input that the code wrote to.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Write {
    /// Autograd did not see the write. The forward program makes it, after its last check. `counted` says
    /// that it raises the input's version, which one through `.data` does not.
    Direct { input: usize, value: Value, counted: bool },
    /// The write is part of the input's history. The input gets this result's contents and history.
    Tracked { input: usize, result: usize },
}

impl Write {
    pub fn input(&self) -> usize {
        let (Write::Direct { input, .. } | Write::Tracked { input, .. }) = self;
        *input
    }
}

/// A write to a tensor that requires grad, which left its history as it was, as one under `no_grad` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct UnseenWrite {
    /// The last of the nodes that make it.
    pub node: usize,
    pub before: Value,
    pub after: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Graph {
    /// By value. An input's strides are guarded; its storage offset is free.
    pub types: Vec<TensorType>,
    pub inputs: Vec<Value>,
    /// In the order that eager ran them.
    pub nodes: Vec<Node>,
    /// Each gets memory of its own with its traced strides, even if it is also an input or another result.
    pub results: Vec<Value>,
    pub outputs: Vec<Output>,
    pub writes: Vec<Write>,
    pub backward: Option<Backward>,
    /// Ranges of forward nodes that the code ran under `checkpoint`. A backward should recompute their results
    /// rather than have them saved.
    pub recompute: Vec<Range<usize>>,
    /// Ranges of forward nodes that are a backward which the code itself ran.
    pub inner_backwards: Vec<Range<usize>>,
    /// The forward's uses of a value through which eager let no gradient flow, by node, in order. An FX module, which
    /// autograd differentiates for itself, must detach the value there.
    pub untracked: Vec<(usize, Value)>,
    /// In order. Such a module must give each new value the history of the old one.
    pub unseen_writes: Vec<UnseenWrite>,
    /// The results that were made in another inference mode than the caller's, each with that mode.
    pub inference: Vec<(usize, bool)>,
    /// By value: the source line that made it. Empty in a plan, which outlives edits that only move lines.
    pub lines: Vec<Option<crate::plan::Location>>,
}

impl Graph {
    pub fn unseen_writes_at(&self, node: usize) -> impl Iterator<Item = &UnseenWrite> {
        let first = self.unseen_writes.partition_point(|write| write.node < node);
        self.unseen_writes[first..].iter().take_while(move |write| write.node == node)
    }

    pub fn forward_nodes(&self) -> &[Node] {
        &self.nodes[..self.backward.as_ref().map_or(self.nodes.len(), |backward| backward.first_node)]
    }

    /// For when each node has been replaced by any number of others. `moved_to` has an entry for the end too.
    pub fn move_ranges(&mut self, moved_to: &[usize]) {
        let moved = |range: &mut Range<usize>| *range = moved_to[range.start]..moved_to[range.end];
        self.recompute.iter_mut().chain(&mut self.inner_backwards).for_each(moved);
        if let Some(backward) = &mut self.backward {
            backward.first_node = moved_to[backward.first_node];
            let formulas = backward.parts.iter_mut().flat_map(|part| part.formulas_mut());
            formulas.for_each(|formula| moved(&mut formula.nodes));
        }
    }

    pub fn ty(&self, value: Value) -> &TensorType {
        &self.types[value.index()]
    }

    pub fn add_value(&mut self, ty: TensorType) -> Value {
        self.types.push(ty);
        Value::new(self.types.len() - 1)
    }
}

impl Graph {
    /// Where its kernels run: the GPU that holds most of its values, or the CPU if none holds any.
    pub fn device(&self) -> Device {
        let mut values = [0_usize; 256];
        for ty in &self.types {
            if let Device::Cuda(index) = ty.device {
                values[usize::from(index)] += 1;
            }
        }
        let busiest = (0..=u8::MAX).rev().max_by_key(|index| values[usize::from(*index)]);
        busiest.filter(|index| values[usize::from(*index)] > 0).map_or(Device::Cpu, Device::Cuda)
    }
}
