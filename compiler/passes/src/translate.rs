//! From an ATen graph to primitives: decomposes what it can, and wraps the rest in calls.

mod writes;

use rustc_hash::FxHashSet;
use stoker_ir::graph::{Arg, Aten, Binds, Effect, Graph, Node, Op, Value, View};
use stoker_ir::{Size, TensorType};

use crate::attention;
use crate::decompose::decompose;
use crate::facts::Facts;
use crate::prim::{Builder, Call, Id, Kind, Prims, Strided, Tensor, is_dense, same_layout, span};
use crate::{Error, Options};

/// What a program returns.
#[derive(Clone, Copy)]
pub enum Returns<'g> {
    /// Each in memory of its own.
    Results(&'g [Value]),
    /// A value that comes twice is one tensor, and one of the `tangents` may be passed on.
    Gradients { gradients: &'g [Option<Value>], tangents: &'g [Value] },
}

pub fn translate(graph: &Graph, returns: Returns<'_>, facts: &Facts, options: &Options) -> Result<Prims, Error> {
    let builder = Builder::new(facts);
    let count = graph.types.len();
    let mut translator = Translator {
        graph,
        options,
        builder: &builder,
        tensors: vec![None; count],
        views: vec![None; count],
        returned: FxHashSet::default(),
        committed: false,
        written_early: FxHashSet::default(),
    };
    for (position, input) in graph.inputs.iter().enumerate() {
        translator.tensors[input.index()] = Some(builder.memory(Kind::Input(position), graph.ty(*input)));
    }
    let early = match returns {
        Returns::Results(results) => writes::early_writes(graph, results, facts),
        Returns::Gradients { .. } => FxHashSet::default(),
    };
    for (position, node) in graph.nodes.iter().enumerate() {
        builder.set_origin(Some(position));
        if early.contains(&position) {
            translator.define(node.results[0], translator.write_early(node));
            translator.written_early.insert(node.operands()[0]);
        } else {
            translator.node(node)?;
        }
    }
    builder.set_origin(None);
    let outputs = translator.outputs(returns);
    translator.write_late();
    Ok(builder.finish(outputs))
}

pub struct Translator<'b> {
    graph: &'b Graph,
    options: &'b Options,
    builder: &'b Builder<'b>,
    tensors: Vec<Option<Tensor<'b>>>,
    views: Vec<Option<(Value, &'b View)>>,
    /// Memory that an output has taken.
    returned: FxHashSet<Id>,
    committed: bool,
    /// The inputs that already have their final contents.
    written_early: FxHashSet<Value>,
}

/// Where a decomposition gets its operands.
pub trait Operands<'b> {
    fn tensor(&self, value: Value) -> Tensor<'b>;
    /// A window with any strides.
    fn in_memory(&self, value: Value) -> Tensor<'b>;
}

impl<'b> Operands<'b> for Translator<'b> {
    fn tensor(&self, value: Value) -> Tensor<'b> {
        self.tensors[value.index()].expect("the verifier has seen that operands are defined")
    }

    fn in_memory(&self, value: Value) -> Tensor<'b> {
        let tensor = self.tensor(value);
        if tensor.position().is_some() { tensor.stored_anyhow() } else { self.as_traced(value) }
    }
}

impl<'b> Translator<'b> {
    /// A window with the strides that eager has. A view shares its base's memory where it can.
    fn as_traced(&self, value: Value) -> Tensor<'b> {
        let stored = |value: Value| self.tensor(value).already_stored(&self.graph.ty(value).strides);
        let (mut chain, mut base) = (Vec::new(), value);
        while let (None, Some((source, view))) = (stored(base), self.views[base.index()]) {
            chain.push((base, view));
            base = source;
        }
        let mut window = self.tensor(base).stored(&self.graph.ty(base).strides);
        for (value, view) in chain.into_iter().rev() {
            let ty = self.graph.ty(value);
            window = apply(window, view, ty).stored_through(window, view, ty, self.options).stored(&ty.strides);
        }
        window
    }

    fn define(&mut self, value: Option<Value>, tensor: Tensor<'b>) {
        if let Some(value) = value {
            self.tensors[value.index()] = Some(tensor);
        }
    }

    fn node(&mut self, node: &'b Node) -> Result<(), Error> {
        let operands = node.operands();
        let result = node.results.first().copied().flatten();
        match (&node.op, result) {
            (Op::Aten(aten), _) => self.aten(node, aten),
            (Op::Attention(attention), _) => {
                let results = attention::step::decompose(self.builder, self.graph, node, attention, self);
                node.results.iter().zip(results).for_each(|(value, tensor)| self.define(*value, tensor));
            }
            (Op::Assert(cond), _) => self.builder.keep(self.builder.action(Kind::Assert(cond.clone()))),
            (_, None) => {}
            (Op::Constant(bytes), Some(value)) => {
                let ty = self.graph.ty(value);
                let ty = TensorType::contiguous(ty.dtype, ty.device, ty.sizes.clone());
                self.define(result, self.builder.memory(Kind::Constant(bytes.clone()), &ty));
            }
            (Op::View(view), Some(value)) => {
                let ty = self.graph.ty(value);
                let by_layout = matches!(view, View::AsStrided { .. }) || !self.options.fuses(ty);
                let source = if by_layout { self.as_traced(operands[0]) } else { self.tensor(operands[0]) };
                self.define(result, apply(source, view, ty).stored_through(source, view, ty, self.options));
                self.views[value.index()] = Some((operands[0], view));
            }
            (Op::Update(path), Some(value)) => {
                let updated = self.update(operands[0], operands[1], path, self.graph.ty(value))?;
                self.define(result, updated);
            }
        }
        Ok(())
    }

    fn update(
        &self,
        base: Value,
        source: Value,
        path: &[(View, TensorType)],
        ty: &TensorType,
    ) -> Result<Tensor<'b>, Error> {
        let strides = self.graph.ty(base).strides.clone();
        let ty = TensorType { strides, ..ty.clone() };
        let whole = self.builder.memory(Kind::Empty, &ty);
        let target = path.iter().fold(whole, |target, (view, ty)| apply(target, view, ty));
        let at = match (target.position(), path) {
            (Some(at), _) => at,
            (None, _) => traced_position(whole, path),
        };
        let fuses = self.options.fuses(&ty) && self.options.fuses(self.graph.ty(source));
        let operand = |value| if fuses { self.tensor(value) } else { self.in_memory(value) };
        let (base, source) = (operand(base), operand(source));
        if source.sizes().len() != at.strides.len() {
            return Err(Error::Malformed("an update's source does not have the rank of its last view".into()));
        }
        let covers_all = is_dense(&ty.sizes, &ty.strides)
            && is_dense(&source.sizes(), &at.strides)
            && (source.dtype(), source.numel(), &at.offset) == (ty.dtype, ty.numel(), &Size::ZERO);
        let mut pieces = vec![source.without_repeats(&at.strides).piece(at.strides, at.offset)];
        if !covers_all {
            pieces.insert(0, base.without_repeats(&ty.strides).piece(ty.strides.clone(), Size::ZERO));
        }
        Ok(self.builder.assemble(&ty, pieces, true))
    }

    fn aten(&mut self, node: &Node, aten: &Aten) {
        if let Some(results) = decompose(self.builder, self.graph, node, self, self.options) {
            for (value, tensor) in node.results.iter().zip(results) {
                tensor.into_iter().for_each(|tensor| self.define(*value, tensor));
            }
            return;
        }
        let mut targets = Vec::new();
        let argument = |(position, arg): (usize, &Arg<Value>)| {
            arg.map_tensors(&mut |value| {
                if !aten.mutated.contains(&position) {
                    return self.as_traced(*value).id;
                }
                let ty = self.graph.ty(*value);
                let target = self.tensor(*value).copied(&ty.strides);
                targets.push((target, ty));
                target.id
            })
        };
        let args = node.args.iter().enumerate().map(argument).collect();
        if aten.effect == Effect::Opaque {
            self.commit();
        }
        let mut op = aten.clone();
        for binds in &mut op.binds {
            if let Binds::Dim { result, .. } = binds {
                *result = result.saturating_sub(targets.len());
            }
        }
        let call = self.builder.action(Kind::Call(Box::new(Call { op, args, results: Vec::new() })));
        if aten.effect != Effect::Pure || !aten.binds.is_empty() {
            self.builder.keep(call);
        }
        let (written, returned) = node.results.split_at(targets.len().min(node.results.len()));
        for (value, (target, ty)) in written.iter().zip(targets) {
            self.define(*value, self.builder.memory(Kind::Reuse { memory: root(target), after: Some(call) }, ty));
        }
        let result = |value: &Option<Value>| {
            let tensor = self.builder.memory(Kind::Returned(call), self.graph.ty((*value)?));
            self.define(*value, tensor);
            Some(root(tensor))
        };
        let results = returned.iter().map(result).collect();
        self.builder.set_results(call, results);
    }

    fn commit(&mut self) {
        if !std::mem::replace(&mut self.committed, true) {
            self.builder.keep(self.builder.action(Kind::Commit));
        }
    }

    /// A window on the whole of some memory that the caller may keep.
    fn owned(&mut self, value: Value) -> Id {
        let (ty, window) = (self.graph.ty(value), self.as_traced(value));
        let memory = self.builder.tensor(root(window));
        let is_input = |id: Id| matches!(self.builder.tensor(id).node().kind, Kind::Input(_));
        let fits = {
            let node = memory.node();
            let strides = node.strides.as_ref().expect("a window's root is laid out");
            let same = node.sizes == ty.sizes && same_layout(&ty.sizes, strides, &ty.strides);
            let fills = same || (is_dense(&ty.sizes, &ty.strides) && span(&node.sizes, strides) == ty.numel());
            fills
                && node.dtype == ty.dtype
                && !matches!(node.kind, Kind::Reuse { memory, .. } if is_input(memory))
                && !matches!(node.kind, Kind::Input(_) | Kind::Constant(_))
        };
        let at_start = window.position().is_some_and(|at| at.offset == Size::ZERO);
        if fits && at_start && self.returned.insert(memory.id) {
            return window.id;
        }
        self.tensor(value).copied(&ty.strides).id
    }

    fn outputs(&mut self, returns: Returns<'_>) -> Vec<Option<Id>> {
        let (gradients, tangents) = match returns {
            Returns::Results(results) => return results.iter().map(|value| Some(self.owned(*value))).collect(),
            Returns::Gradients { gradients, tangents } => (gradients, tangents),
        };
        let mut made = vec![None; self.tensors.len()];
        tangents.iter().for_each(|tangent| made[tangent.index()] = Some(self.tensor(*tangent).id));
        let mut output = |value: Value| *made[value.index()].get_or_insert_with(|| self.owned(value));
        gradients.iter().map(|gradient| gradient.map(&mut output)).collect()
    }
}

fn root(window: Tensor<'_>) -> Id {
    window.position().expect("a window is in memory").root
}

/// Where views lead in memory that is laid out as traced, going by their traced strides.
fn traced_position(whole: Tensor<'_>, path: &[(View, TensorType)]) -> Strided {
    let mut window = whole;
    for (view, ty) in path {
        let offset = window.position().expect("a window is in memory").offset;
        let at = apply(window, view, ty).position();
        let at = at.unwrap_or(Strided { root: root(whole), strides: ty.strides.clone(), offset });
        window = whole.builder.window(at, ty.dtype, ty.sizes.clone());
    }
    window.position().expect("a window is in memory")
}

/// For [`View::AsStrided`], `source` is a window with its traced strides.
fn apply<'b>(source: Tensor<'b>, view: &View, ty: &TensorType) -> Tensor<'b> {
    let builder = source.builder;
    match view {
        View::Reshape => source.reshape(&ty.sizes),
        View::Permute(dims) => source.permute(dims),
        View::Expand => source.expand(&ty.sizes),
        View::Slice { dim, start, step } => source.slice(*dim, start, step, &ty.sizes[*dim]),
        View::Select { dim, index } => source.select(*dim, index),
        View::AsStrided { offset } => {
            let at = source.position().expect("the source is a window");
            let start = (at.offset * source.dtype().bytes() as i64).floor_div(&(ty.dtype.bytes() as i64).into());
            let at = Strided { root: at.root, strides: ty.strides.clone(), offset: start + offset };
            builder.window(at, ty.dtype, ty.sizes.clone())
        }
    }
}

impl<'b> Tensor<'b> {
    /// Without kernels a view must be a window, so a reshape that strides cannot express copies its source.
    fn stored_through(self, source: Tensor<'b>, view: &View, ty: &TensorType, options: &Options) -> Tensor<'b> {
        if options.fuses(ty) || self.position().is_some() {
            return self;
        }
        apply(source.stored_contiguously(), view, ty)
    }
}
