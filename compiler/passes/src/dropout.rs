//! Dropout on a GPU, with eager's very numbers worked out inside kernels, and again in the backward.
//!
//! `native_dropout` becomes two operators of ours, which `python/stoker/_dropout.py` defines and explains. The first
//! runs on the host, and takes the generator's next numbers. The second makes the mask from them, and has no effect.

use stoker_ir::graph::{Arg, Aten, Binds, Effect, Graph, Node, Op, Value, View};
use stoker_ir::loops::Binary;
use stoker_ir::operators::parameters::{INPUT, P, TRAIN};
use stoker_ir::types::contiguous_strides;
use stoker_ir::{Bindings, DType, Operator, Real, RealSym, Size, Sym, TensorType};

use crate::Options;
use crate::facts::Facts;
use crate::index::{axis, dot, identity};
use crate::prim::{Builder, Tensor, same_layout};
use crate::rewrite::Edits;

const DRAW: &str = "stoker.draw_dropout.default";
const MASK: &str = "stoker.dropout_mask.default";
/// One of eager's threads takes so many bytes of neighbours at a time.
const GROUP_BYTES: i64 = 16;

/// How many of the 32-bit words give a number below `kept`, as eager rounds them.
fn words_below(kept: f32) -> i64 {
    let (mut low, mut high) = (0, 1_i64 << 32);
    while low < high {
        let middle = (low + high) / 2;
        let number = middle as f32 * 2_f32.powi(-32) + 2_f32.powi(-33);
        (low, high) = if number < kept { (middle + 1, high) } else { (low, middle) };
    }
    low
}

struct Fuser<'g> {
    graph: &'g Graph,
    facts: Facts,
    edits: Edits,
    /// By value, the node that makes it.
    makers: Vec<Option<&'g Node>>,
    /// How many symbols of each kind are taken.
    ints: usize,
    reals: usize,
}

/// Gives the nodes that it has taken out.
pub fn draw_in_kernels(graph: &mut Graph, hints: &Bindings, options: &Options) -> Vec<Node> {
    if !options.backend.draws_dropout || !graph.nodes.iter().any(|node| node.calls(Operator::Dropout)) {
        return Vec::new();
    }
    let (facts, edits, makers) = (Facts::of(graph, hints), Edits::for_graph(graph), vec![None; graph.types.len()]);
    let mut fuser = Fuser { graph, facts, edits, makers, ints: hints.ints.len(), reals: hints.reals.len() };
    for node in &graph.nodes {
        node.results.iter().flatten().for_each(|value| fuser.makers[value.index()] = Some(node));
    }
    for (position, node) in graph.forward_nodes().iter().enumerate() {
        if let Some(nodes) = node.calls(Operator::Dropout).then(|| fuser.replace(node, options)).flatten() {
            fuser.edits.added.insert(position, nodes);
            fuser.edits.removed[position] = true;
        }
    }
    fuser.edits.apply(graph)
}

impl Fuser<'_> {
    fn int(&mut self) -> Sym {
        self.ints += 1;
        Sym::new(self.ints - 1)
    }

    fn real(&mut self) -> RealSym {
        self.reals += 1;
        RealSym::new(self.reals - 1)
    }

    /// Eager's numbers depend on a tensor's alignment. This gives the tensor, if it lies in the caller's memory, and
    /// `None` if it may start in the middle of ours.
    fn to_check(&self, x: Value) -> Option<Arg<Value>> {
        let (mut base, mut is_at_start) = (x, true);
        while let Some(Node { op: Op::View(view), args, .. }) = self.makers[base.index()] {
            let [Arg::Tensor(source)] = args[..] else { return None };
            (base, is_at_start) = (source, is_at_start && matches!(view, View::Reshape | View::Permute(_)));
        }
        match self.makers[base.index()] {
            None => Some(Arg::Tensor(x)),
            // An input that has been written to is still where it was.
            Some(_) if self.graph.writes.iter().any(|write| self.has_sizes_of_input(base, write.input())) => None,
            Some(_) => is_at_start.then_some(Arg::None),
        }
    }

    fn has_sizes_of_input(&self, value: Value, input: usize) -> bool {
        self.graph.ty(value).sizes == self.graph.ty(self.graph.inputs[input]).sizes
    }

    fn replace(&mut self, node: &Node, options: &Options) -> Option<Vec<Node>> {
        let (x, &[Some(result), Some(mask)]) = (node.tensor(INPUT)?, &node.results[..]) else { return None };
        let (Arg::Real(Real::Const(rate)), Arg::Bool(true) | Arg::None) = (node.arg(P)?, node.arg(TRAIN)?) else {
            return None;
        };
        let (ty, kept) = (self.graph.ty(x), (1.0 - rate.get()) as f32);
        let (count, width) = (ty.numel(), GROUP_BYTES / ty.dtype.bytes() as i64);
        let suits = options.fuses(ty)
            && matches!(ty.dtype, DType::F16 | DType::BF16 | DType::F32)
            && same_layout(&ty.sizes, &ty.strides, &contiguous_strides(&ty.sizes))
            && ty.sizes.last().is_some_and(|row| self.facts.hint(row) % width == 0)
            && (0.0 < kept && kept < 1.0);
        let source = self.to_check(x).filter(|_| suits)?;

        let (threads, length, state) = (self.int(), self.int(), [(); 3].map(|()| self.real()));
        let stored = Value::new(self.edits.types.len());
        self.edits.types.push(TensorType::contiguous(DType::Bool, ty.device, vec![length.into()]));
        let binds = [Binds::Dim { result: 0, dim: 0, sym: length }, Binds::Int(threads)];
        let binds = binds.into_iter().chain(state.map(Binds::Real)).collect();
        let draw = Aten { effect: Effect::Random, binds, ..Aten::pure(Operator::named(DRAW)) };
        let wanted =
            vec![source, Arg::Int(count), Arg::DType(ty.dtype), Arg::Device(ty.device), Arg::Real(rate.get().into())];

        let sizes = Arg::List(ty.sizes.iter().cloned().map(Arg::Int).collect());
        let mut drawn = vec![Arg::Tensor(stored), Arg::Int(threads.into())];
        drawn.extend(state.map(|real| Arg::Real(Real::Sym(real))));
        drawn.extend([sizes, Arg::Int(width.into()), Arg::Int(words_below(kept).into())]);
        let scaled = vec![Arg::Tensor(x), Arg::Tensor(mask), Arg::Real((1.0 / f64::from(kept)).into())];
        Some(vec![
            Node { op: Op::Aten(draw), args: wanted, results: vec![Some(stored)] },
            Node { op: Op::pure(Operator::named(MASK)), args: drawn, results: vec![Some(mask)] },
            Node { op: Op::pure(Operator::DropoutBackward), args: scaled, results: vec![Some(result)] },
        ])
    }
}

pub fn is_mask(operator: Operator) -> bool {
    matches!(operator, Operator::Other(MASK))
}

/// `stored` is the node's first argument.
pub fn mask<'b>(
    builder: &'b Builder<'b>,
    args: &[Arg<Value>],
    stored: Tensor<'b>,
    sizes: &[Size],
) -> Option<Tensor<'b>> {
    let [_, Arg::Int(threads), Arg::Real(low), Arg::Real(high), Arg::Real(first), _, Arg::Int(width), Arg::Int(below)] =
        args
    else {
        return None;
    };
    let (whole, int) = (
        |real: &Real| builder.real(real.clone(), DType::F64).cast(DType::I64),
        |size: &Size| builder.int(size, DType::I64),
    );
    let (count, four) = (Size::product(sizes), Size::Const(4));
    let position = dot(&identity(sizes), &contiguous_strides(sizes));
    let at = |index: Size| builder.index(index, vec![count.clone()]).view(sizes.to_vec(), vec![position.clone()]);
    let (group, member) = (axis(0).floor_div(width), axis(0).modulo(width));
    let call = group.floor_div(threads) * width.floor_div(&four) + member.floor_div(&four);
    let calls = whole(first) * int(&(1 << 22).into()) + at(call * (1 << 22) + group.modulo(threads));
    let key = whole(high) * int(&(1 << 32).into()) + whole(low);
    // `calls` drops out of the product. Without it, all masks of one size would share that node, and it would be stored.
    let choice = (calls * int(&four) + at(axis(0).modulo(&four))) * int(&(1 << 62).into());
    // With the top bits seen to be clear, a compiler knows which word each lane takes.
    let place = (calls & int(&((1 << 62) - 1).into())) | choice;
    let word = key.binary(Binary::Philox, place);
    let by_eager = stored.view(sizes.to_vec(), vec![position.minimum(&(stored.size(0) - 1))]);
    Some(int(threads).equals(int(&Size::ONE)).choose(by_eager, word.lt(int(below))))
}
