//! Makes a program of primitives: its steps in order, and the memory that they work on.

mod epilogues;
mod lifetimes;
mod lists;
mod reuse;

use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::Operator;
use stoker_ir::Size;
use stoker_ir::graph::{Arg, Aten, Effect, Graph, Op};
use stoker_ir::loops::{Kernel, Stmt, visit_stmts};
use stoker_ir::operators::Trait;
use stoker_ir::program::{
    Buffer, BufferId, Convolution, Convolved, Launch, MatMul, Place, Program, Raises, Step, Window,
};

use crate::Options;
use crate::emit::Fused;
use crate::facts::Facts;
use crate::fuse::{self, Task};
use crate::prim::{Call, Id, Kind, Prims, span};

/// The distinct kernels of a graph's programs.
#[derive(Default)]
pub struct Kernels(FxHashMap<Kernel, usize>);

impl Kernels {
    fn number(&mut self, kernel: &Kernel) -> usize {
        let next = self.0.len();
        self.0.get(kernel).copied().unwrap_or_else(|| *self.0.entry(kernel.clone()).or_insert(next))
    }

    pub fn into_list(self) -> Vec<Kernel> {
        let mut numbered: Vec<(Kernel, usize)> = self.0.into_iter().collect();
        numbered.sort_by_key(|(_, number)| *number);
        numbered.into_iter().map(|(kernel, _)| kernel).collect()
    }
}

pub fn schedule(mut prims: Prims, graph: &Graph, facts: &Facts, options: &Options, kernels: &mut Kernels) -> Program {
    reuse::reuse_memory(&mut prims);
    let tasks = fuse::plan(&mut prims, facts, options);
    let uses = prims.uses();
    let mut scheduler = Scheduler {
        prims: &prims,
        facts,
        options,
        running_sums: reuse::running_sums(&prims, &uses),
        uses,
        escaping: escaping(&prims),
        program: Program::default(),
        buffers: FxHashMap::default(),
        temporaries: Vec::new(),
        kernels: Vec::new(),
        listed: FxHashMap::default(),
    };
    scheduler.program.steps.extend(prims.preconditions.iter().cloned().map(Step::Assert));
    for task in tasks {
        match task {
            Task::Node(id) => scheduler.node(id),
            Task::Kernel(fused) => scheduler.launch(*fused, graph),
        }
    }
    let outputs = prims.outputs.iter().map(|output| output.map(|id| scheduler.window(id))).collect();
    let mut made_for = vec![None; scheduler.program.buffers.len()];
    for (id, buffer) in &scheduler.buffers {
        made_for[buffer.index()] = prims[*id].origin.and_then(|origin| computed_by(graph, origin));
    }
    let mut program = Program { outputs, made_for, ..scheduler.program };
    lists::gather(&mut program, &mut scheduler.kernels, &scheduler.listed);
    for step in &mut program.steps {
        if let Step::Kernel(launch) = step {
            launch.kernel = kernels.number(&scheduler.kernels[launch.kernel]);
        }
    }
    let dropped = epilogues::drop_unread_results(&mut program, &scheduler.temporaries, facts);
    lifetimes::plan(&mut program, scheduler.temporaries, &dropped, facts);
    program
}

/// A view computes nothing, and is recorded where it is first read rather than where it was taken.
fn computed_by(graph: &Graph, node: usize) -> Option<stoker_ir::graph::Value> {
    let node = &graph.nodes[node];
    node.results.iter().flatten().next().copied().filter(|_| !matches!(node.op, Op::View(_)))
}

/// The memory that others get to see, each with the window through which they see it.
fn escaping(prims: &Prims) -> FxHashMap<Id, Option<Id>> {
    let owner = |window: Id| prims[window].kind.operands().first().map(|root| prims.owner(*root));
    let opaque = |id: &&Id| matches!(&prims[**id].kind, Kind::Call(call) if call.op.effect == Effect::Opaque);
    let shown = prims.effects.iter().filter(opaque).flat_map(|call| prims[*call].kind.operands());
    let returned = prims.outputs.iter().flatten().filter_map(|window| Some((owner(*window)?, Some(*window))));
    shown.filter_map(|window| Some((owner(window)?, None))).chain(returned).collect()
}

struct Scheduler<'a> {
    prims: &'a Prims,
    facts: &'a Facts,
    options: &'a Options,
    uses: Vec<u32>,
    running_sums: FxHashMap<Id, Id>,
    escaping: FxHashMap<Id, Option<Id>>,
    program: Program,
    buffers: FxHashMap<Id, BufferId>,
    temporaries: Vec<Option<Size>>,
    /// One for each launch, until the program is whole.
    kernels: Vec<Kernel>,
    /// By step, for the launches that could be in a list: the kernel for any length, and the length.
    listed: FxHashMap<usize, (Kernel, Size)>,
}

impl Scheduler<'_> {
    fn buffer(&mut self, id: Id) -> BufferId {
        let owner = self.prims.owner(id);
        let owner = self.running_sums.get(&owner).copied().unwrap_or(owner);
        if let Some(buffer) = self.buffers.get(&owner) {
            return *buffer;
        }
        let node = &self.prims[owner];
        let (sizes, strides) = match self.escaping.get(&owner).copied().flatten().map(|window| &self.prims[window]) {
            Some(crate::prim::Node { kind: Kind::Window(at), sizes, .. }) => (sizes.clone(), at.strides.clone()),
            _ => (node.sizes.clone(), node.strides.clone().expect("memory is laid out")),
        };
        let bytes = span(&sizes, &strides) * node.dtype.bytes() as i64;
        let place = match &node.kind {
            Kind::Input(position) => Place::Input(*position),
            Kind::Constant(bytes) => Place::Constant(bytes.clone()),
            Kind::Returned(_) => Place::Returned,
            _ => Place::Fresh { sizes, strides },
        };
        let temporary = matches!(place, Place::Fresh { .. })
            && self.options.kernels
            && node.device == self.options.backend.device
            && !self.escaping.contains_key(&owner)
            && !self.facts.is_late(&bytes)
            && bytes != Size::ZERO;
        self.temporaries.push(temporary.then_some(bytes));
        self.program.buffers.push(Buffer { dtype: node.dtype, device: node.device, place });
        let buffer = BufferId::new(self.program.buffers.len() - 1);
        self.buffers.insert(owner, buffer);
        buffer
    }

    /// A window node, or all of a node that has memory.
    fn window(&mut self, id: Id) -> Window {
        let node = &self.prims[id];
        let (root, strides, offset) = match &node.kind {
            Kind::Window(at) => (at.root, at.strides.clone(), at.offset.clone()),
            _ => (id, node.strides.clone().expect("memory is laid out"), Size::ZERO),
        };
        Window { buffer: self.buffer(root), dtype: node.dtype, sizes: node.sizes.clone(), strides, offset }
    }

    fn node(&mut self, id: Id) {
        let step = match &self.prims[id].kind {
            Kind::Call(call) => self.call(call),
            Kind::MatMul { left, right, addend, precision } => Step::MatMul(MatMul {
                left: self.window(*left),
                right: self.window(*right),
                addend: addend.map(|addend| self.window(addend)),
                out: self.window(id),
                precision: *precision,
                tuning: None,
            }),
            &Kind::Convolution { writes, sliding, given: [first, second], bias } => {
                let tensors = match writes {
                    Convolved::Input => [id, first, second],
                    Convolved::Weight => [first, id, second],
                    Convolved::Output => [first, second, id],
                };
                let ([input, weight, output], bias) =
                    (tensors.map(|id| self.window(id)), bias.map(|id| self.window(id)));
                Step::Convolution(Box::new(Convolution { writes, sliding, input, weight, output, bias }))
            }
            Kind::Attention(attention) => Step::Attention(Box::new(attention.map(|id| self.window(*id)))),
            Kind::Assert(cond) => Step::Assert(cond.clone()),
            Kind::Commit => Step::Commit,
            Kind::Copy(source) => {
                let target = self.window(id);
                return self.copy(target, *source);
            }
            Kind::Assemble { pieces, .. } | Kind::Write { pieces, .. } => {
                for piece in pieces {
                    let (source, buffer) = (&self.prims[piece.source], self.buffer(id));
                    let (sizes, strides) = (source.sizes.clone(), piece.strides.clone());
                    let target = Window { buffer, dtype: source.dtype, sizes, strides, offset: piece.offset.clone() };
                    self.copy(target, piece.source);
                }
                return;
            }
            other => unreachable!("{other:?} is not a step"),
        };
        self.program.steps.push(step);
    }

    fn call(&mut self, call: &Call) -> Step {
        let args = call.args.iter().map(|arg| arg.map_tensors(&mut |id| self.window(*id))).collect();
        let mut results = Vec::new();
        for result in &call.results {
            let needed = result.filter(|id| self.uses[id.index()] > 0 || !call.op.binds.is_empty());
            results.push(needed.map(|id| self.window(id)));
        }
        Step::Aten { op: call.op.clone(), args, results }
    }

    fn copy(&mut self, target: Window, source: Id) {
        let op = Aten::in_place(Operator::CopyInPlace);
        let args = vec![Arg::Tensor(target), Arg::Tensor(self.window(source)), Arg::Bool(false)];
        self.program.steps.push(Step::Aten { op, args, results: Vec::new() });
    }

    fn launch(&mut self, fused: Fused, graph: &Graph) {
        let mut seen = FxHashSet::default();
        let operator = |position: &usize| match &graph.nodes[*position].op {
            Op::Aten(aten) => Some(aten.operator.base()),
            Op::Update(_) => Some("update"),
            Op::Attention(_) | Op::View(_) | Op::Constant(_) | Op::Assert(_) => None,
        };
        let names: Vec<&str> = fused.origins.iter().filter_map(operator).filter(|name| seen.insert(*name)).collect();
        let mut has_checks = false;
        visit_stmts(&fused.kernel.body, &mut |stmt| has_checks |= matches!(stmt, Stmt::Check(_)));
        let mut operators = fused.origins.iter().filter_map(|origin| graph.nodes[*origin].operator());
        let indexes = operators.any(|operator| operator.has(Trait::RaisesIndexError));
        if let Some(length) = fused.length.filter(|_| self.options.backend.takes_lists) {
            self.listed.extend(lists::for_any_length(&fused.kernel).map(|it| (self.program.steps.len(), (it, length))));
        }
        self.kernels.push(fused.kernel);
        let launch = Launch {
            raises: if indexes { Raises::IndexError } else { Raises::RuntimeError },
            buffers: fused.buffers.into_iter().map(|(id, offset)| (self.buffer(id), offset)).collect(),
            kernel: self.kernels.len() - 1,
            ints: fused.ints,
            reals: fused.reals,
            work: fused.work,
            label: if names.is_empty() { "copy".into() } else { names.join(" ") },
            values: fused.origins.iter().filter_map(|origin| computed_by(graph, *origin)).collect(),
            epilogue: None,
            joins_previous: false,
        };
        let epilogue = epilogues::pair(&mut self.program.steps, &launch, &fused.runs, &fused.written, has_checks);
        self.program.steps.push(Step::Kernel(Launch { epilogue, ..launch }));
    }
}
