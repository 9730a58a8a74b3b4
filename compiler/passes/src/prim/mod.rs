//! The primitive graph: a few kinds of node, to which ATen operators are decomposed.
//!
//! A computed node has no memory until something needs it there. Memory is only ever referred to through a
//! [`Kind::Window`].

mod build;
mod layout;
mod math;
mod reduce;
mod views;

use stoker_ir::attention::Attention;
use stoker_ir::graph::{Arg, Aten};
use stoker_ir::loops::{Binary, Reduce, Unary};
use stoker_ir::program::{Convolved, Sliding};
use stoker_ir::{Compare, Cond, DType, Device, Real, Size};

pub use build::{Builder, Tensor};
pub use layout::{Strided, dense_like, dim_order, is_dense, same_layout, span};

stoker_ir::index_type!(
    /// A node of the primitive graph. Operands have lower numbers than their users.
    Id, "n"
);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    Int(i64),
    Real(Real),
}

/// An elementwise operation. Its operands have the result's sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Map {
    Cast,
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    Select,
}

impl Map {
    /// Roughly the vector instructions that it takes.
    pub fn cost(self) -> i64 {
        match self {
            Map::Unary(Unary::Exp | Unary::Log) => 14,
            Map::Unary(Unary::Expm1 | Unary::Log1p | Unary::Tanh | Unary::Erf | Unary::Sin | Unary::Cos) => 20,
            Map::Binary(Binary::Pow | Binary::Rem) => 40,
            // Four neighbours share the rounds.
            Map::Binary(Binary::Philox) => 12,
            Map::Unary(Unary::Sqrt | Unary::Rsqrt) | Map::Binary(Binary::Div) => 8,
            Map::Cast | Map::Unary(_) | Map::Binary(_) | Map::Compare(_) | Map::Select => 1,
        }
    }
}

/// A tensor, and where in another's memory it goes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub source: Id,
    pub strides: Vec<Size>,
    pub offset: Size,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub op: Aten,
    /// The tensors are windows.
    pub args: Vec<Arg<Id>>,
    pub results: Vec<Option<Id>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Input(usize),
    Constant(Vec<u8>),
    /// Memory with nothing in it yet.
    Empty,
    Call(Box<Call>),
    /// A tensor that this call returns.
    Returned(Id),
    /// Takes over the memory of a node that nothing else reads, once `after` has changed it.
    Reuse {
        memory: Id,
        after: Option<Id>,
    },
    /// The operands are windows.
    MatMul {
        left: Id,
        right: Id,
        addend: Option<Id>,
        precision: DType,
    },
    /// `given` has windows on the two tensors that are read, in the order input, weight, output.
    Convolution {
        writes: Convolved,
        sliding: Sliding,
        given: [Id; 2],
        bias: Option<Id>,
    },
    /// The tensors are windows. What it writes is read through [`Kind::Reuse`].
    Attention(Box<Attention<Id>>),
    Window(Strided),
    Scalar(Scalar),
    /// An index over this node's own axes, as an integer.
    Index(Size),
    Map(Map, Vec<Id>),
    /// `source` at an index over this node's axes. The axes after its own are the values of `lookups`, which
    /// have its sizes and fail the run unless they lie below their bounds.
    View {
        source: Id,
        index: Vec<Size>,
        lookups: Vec<(Id, Size)>,
    },
    /// Reduces the dims that `source` has after this node's, each up to a limit that may depend on this node's axes.
    Fold {
        op: Reduce,
        source: Id,
        limits: Vec<Size>,
    },
    /// Reduces each block of this many rows. This node's first dim counts blocks, its others are `source`'s last,
    /// and the rest of `source`'s make up the rows.
    Partial {
        op: Reduce,
        source: Id,
        block: i64,
    },
    Copy(Id),
    /// Parts that between them fill this node, each with its first element's index. It becomes a
    /// [`Kind::Assemble`] once its users have had their say about its layout.
    Join(Vec<(Id, Vec<Size>)>),
    /// Pieces that between them fill this node. If they are `layered`, later ones cover earlier ones.
    Assemble {
        pieces: Vec<Piece>,
        layered: bool,
    },
    /// Stores into the memory of an input.
    Write {
        input: Id,
        pieces: Vec<Piece>,
    },
    /// Fails the run unless all of these bools are true.
    Check(Id),
    Assert(Cond),
    Commit,
}

impl Kind {
    /// Whether a kernel can be what fills its memory.
    pub fn has_loops(&self) -> bool {
        let computes = matches!(self, Kind::Map(..) | Kind::View { .. } | Kind::Fold { .. } | Kind::Partial { .. });
        computes || matches!(self, Kind::Copy(_) | Kind::Assemble { .. })
    }

    /// Whether its pieces may write over each other.
    pub fn is_layered(&self) -> bool {
        matches!(self, Kind::Assemble { layered: true, .. } | Kind::Write { .. })
    }

    pub fn operands(&self) -> Vec<Id> {
        let sources = |pieces: &[Piece]| pieces.iter().map(|piece| piece.source).collect::<Vec<_>>();
        match self {
            Kind::Input(_) | Kind::Constant(_) | Kind::Empty | Kind::Scalar(_) | Kind::Index(_) => Vec::new(),
            Kind::Assert(_) | Kind::Commit => Vec::new(),
            Kind::Call(call) => {
                let mut operands = Vec::new();
                call.args.iter().for_each(|arg| arg.visit_tensors(&mut |id| operands.push(*id)));
                operands
            }
            Kind::Returned(source) | Kind::Copy(source) | Kind::Check(source) => vec![*source],
            Kind::Fold { source, .. } | Kind::Partial { source, .. } => vec![*source],
            Kind::Reuse { memory, after } => [*memory].into_iter().chain(*after).collect(),
            Kind::MatMul { left, right, addend, .. } => [*left, *right].into_iter().chain(*addend).collect(),
            Kind::Convolution { given, bias, .. } => given.iter().chain(bias).copied().collect(),
            Kind::Attention(attention) => attention.tensors().copied().collect(),
            Kind::Window(window) => vec![window.root],
            Kind::Map(_, operands) => operands.clone(),
            Kind::View { source, lookups, .. } => [*source].into_iter().chain(lookups.iter().map(|l| l.0)).collect(),
            Kind::Join(parts) => parts.iter().map(|(part, _)| *part).collect(),
            Kind::Assemble { pieces, .. } => sources(pieces),
            Kind::Write { input, pieces } => [vec![*input], sources(pieces)].concat(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub kind: Kind,
    pub dtype: DType,
    pub device: Device,
    pub sizes: Vec<Size>,
    /// The strides of its memory, once they are settled.
    pub strides: Option<Vec<Size>>,
    /// Roughly how far a step along each dim moves in the memory that it is computed from.
    pub pace: Vec<i64>,
    /// The node of the ATen graph that it came from.
    pub origin: Option<usize>,
}

/// One program's worth of nodes.
pub struct Prims {
    pub nodes: Vec<Node>,
    /// Nodes that run even though nothing uses them.
    pub effects: Vec<Id>,
    /// Conditions on symbols that are known from the start.
    pub preconditions: Vec<Cond>,
    /// Windows.
    pub outputs: Vec<Option<Id>>,
}

impl std::ops::Index<Id> for Prims {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id.index()]
    }
}

impl Prims {
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = Id> + use<> {
        (0..self.nodes.len()).map(Id::new)
    }

    /// How often each node is used by live nodes, outputs and effects. Zero means dead.
    pub fn uses(&self) -> Vec<u32> {
        let mut uses = vec![0; self.nodes.len()];
        for id in self.effects.iter().chain(self.outputs.iter().flatten()) {
            uses[id.index()] += 1;
        }
        for id in self.ids().rev() {
            if uses[id.index()] > 0 {
                self[id].kind.operands().into_iter().for_each(|operand| uses[operand.index()] += 1);
            }
        }
        uses
    }

    /// The node that first had this node's memory.
    pub fn owner(&self, mut id: Id) -> Id {
        while let Kind::Reuse { memory, .. } | Kind::Write { input: memory, .. } = self[id].kind {
            id = memory;
        }
        id
    }
}
