//! Flat schedules: what the passes make of a graph, and what the runtime runs.

mod prune;
mod verify;

use bincode::{Decode, Encode};

use crate::attention::Attention;
use crate::graph::{Arg, Aten, Graph, Value};
use crate::loops::Kernel;
use crate::{Cond, DType, Device, Real, Size};

crate::index_type!(
    /// A block of memory in a program.
    BufferId, "b"
);

/// Where a buffer's memory comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Place {
    /// The program's input at this position. The buffer starts at that tensor's first element.
    Input(usize),
    /// A temporary in this slot of [`Program::arena`]. Never returned, saved or shown to an opaque operator.
    Arena(usize),
    /// A torch tensor, allocated before the first step that uses it.
    Fresh { sizes: Vec<Size>, strides: Vec<Size> },
    /// A tensor that a [`Step::Aten`] returns.
    Returned,
    /// Read-only bytes.
    Constant(Vec<u8>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Buffer {
    pub dtype: DType,
    pub device: Device,
    pub place: Place,
}

/// A strided window on a buffer, counted in elements of `dtype`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Window {
    pub buffer: BufferId,
    pub dtype: DType,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
    pub offset: Size,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Launch {
    /// By position in [`Lowered::kernels`].
    pub kernel: usize,
    /// Each buffer with an offset in elements of the kernel's type for it.
    pub buffers: Vec<(BufferId, Size)>,
    pub ints: Vec<Size>,
    pub reals: Vec<Real>,
    /// Roughly the scalar operations in all, which decides whether other threads are worth waking.
    pub work: Size,
    /// The operators fused here, for people to read.
    pub label: String,
    /// What eager raises where one of its checks fails.
    pub raises: Raises,
    /// The values of the graph that it computes, by which `explain` finds its source lines.
    pub values: Vec<Value>,
    /// Set if the kernel may run on each part of the previous step's result as soon as that part is done.
    pub epilogue: Option<Epilogue>,
    /// It is one of a list: launches of one listed kernel, of which none writes what another uses.
    pub joins_previous: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Raises {
    IndexError,
    RuntimeError,
}

/// How a kernel reads the product or convolution just before it. The two steps share no other written memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Epilogue {
    /// The result, which fills its buffer row by row, by position in [`Launch::buffers`].
    pub buffer: usize,
    /// Each grid point reads only its own run of this many elements.
    pub elements_per_point: Size,
    /// Whether anything else reads the result. If not, it need never exist whole.
    pub kept: bool,
    /// A buffer of the result's size that the kernel writes, and that is worth fetching while the result is computed.
    pub target: Option<usize>,
    /// The next step is a depthwise convolution, and the only one to read `target`, which so need never exist whole.
    /// The kernel checks nothing and writes nothing else, and each point writes the run that it reads.
    pub feeds_next: bool,
}

/// A way to multiply float32 matrices that was timed and found faster than the rules' choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Tuning(pub u8);

/// `out = left @ right + addend` on the CPU. `out` is `F32`, `F64` or `I32`.
///
/// All are matrices, or all have one leading batch dim. Operands have any strides, zero included, and any
/// size may be zero. `out` has unit stride along its rows, and overlaps no operand, except that it may be `addend`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct MatMul {
    pub left: Window,
    pub right: Window,
    pub addend: Option<Window>,
    pub out: Window,
    /// The type to which each element of `left` and `right` is cast as it is read.
    pub precision: DType,
    pub tuning: Option<Tuning>,
}

impl MatMul {
    /// Whether some operand is read in another type than the sums have. Such a product has no addend.
    pub fn is_narrow(&self) -> bool {
        [self.left.dtype, self.right.dtype, self.precision] != [self.out.dtype; 3]
    }
}

/// Which of a convolution's three tensors a step writes. It reads the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Convolved {
    Output,
    /// The input's gradient, from the output's.
    Input,
    /// The weight's gradient, from the output's.
    Weight,
}

/// How a filter slides over planes, rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Sliding {
    pub stride: [usize; 3],
    pub padding: [usize; 3],
    pub dilation: [usize; 3],
    pub groups: usize,
}

/// A convolution over three dims, or one of its gradients, in `F32` on the CPU.
///
/// Dims are in torch's order, and no size is zero. `input` and `output` are dense and channels-last, `bias` is
/// dense, and `weight` has any strides. On a processor that multiplies pairs of `BF16`, a forward one may have an
/// `input` and a `weight` of that type, both channels-last with an even number of channels in each group.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Convolution {
    pub writes: Convolved,
    pub sliding: Sliding,
    pub input: Window,
    pub weight: Window,
    pub output: Window,
    pub bias: Option<Window>,
}

impl Convolution {
    pub fn windows(&self) -> impl Iterator<Item = &Window> {
        [&self.input, &self.weight, &self.output].into_iter().chain(&self.bias)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Step {
    Kernel(Launch),
    MatMul(MatMul),
    Convolution(Box<Convolution>),
    Attention(Box<Attention<Window>>),
    /// Calls the operator, which really writes its mutated arguments. `results` has the other tensors that it
    /// returns, lists flattened, each the whole of a [`Place::Returned`] buffer, or `None` if it is not needed.
    /// A result that comes back with other strides is copied; other sizes or another dtype are a fault.
    /// [`crate::graph::Binds::Dim`] counts results from here.
    Aten {
        op: Aten,
        args: Vec<Arg<Window>>,
        results: Vec<Option<Window>>,
    },
    Assert(Cond),
    /// Later steps cannot be undone, so a failure after this may not be retried eagerly.
    Commit,
    /// No later step or output uses this buffer.
    Release(BufferId),
}

impl Step {
    pub fn epilogue(&self) -> Option<&Epilogue> {
        if let Step::Kernel(launch) = self { launch.epilogue.as_ref() } else { None }
    }

    pub fn joins_previous(&self) -> bool {
        matches!(self, Step::Kernel(launch) if launch.joins_previous)
    }

    /// An epilogue runs as one with its producer and with what it feeds, and so do the launches of a list.
    fn runs_as_one_with(&self, next: &Step) -> bool {
        next.joins_previous()
            || next.epilogue().is_some()
            || self.epilogue().is_some_and(|epilogue| epilogue.feeds_next)
    }

    /// Each buffer that it reads or writes, once.
    pub fn buffers(&self) -> Vec<BufferId> {
        let mut buffers = Vec::new();
        match self {
            Step::Kernel(launch) => buffers.extend(launch.buffers.iter().map(|(buffer, _)| *buffer)),
            Step::MatMul(product) => {
                let windows = [&product.left, &product.right, &product.out].into_iter().chain(&product.addend);
                buffers.extend(windows.map(|window| window.buffer));
            }
            Step::Convolution(convolution) => buffers.extend(convolution.windows().map(|window| window.buffer)),
            Step::Attention(attention) => buffers.extend(attention.tensors().map(|window| window.buffer)),
            Step::Aten { args, results, .. } => {
                args.iter().for_each(|arg| arg.visit_tensors(&mut |window| buffers.push(window.buffer)));
                buffers.extend(results.iter().flatten().map(|window| window.buffer));
            }
            Step::Assert(_) | Step::Commit | Step::Release(_) => {}
        }
        buffers.sort_unstable();
        buffers.dedup();
        buffers
    }
}

/// One stretch of the arena, shared by temporaries that are never live together.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Slot {
    pub device: Device,
    /// Depends only on symbols that are known when the program starts.
    pub bytes: Size,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Program {
    pub buffers: Vec<Buffer>,
    pub arena: Vec<Slot>,
    pub steps: Vec<Step>,
    pub outputs: Vec<Option<Window>>,
    /// By buffer: the value of the graph for which it was made, for `explain`. It may stop short.
    pub made_for: Vec<Option<Value>>,
    /// The positions of inputs whose contents are the same at each run, so that they can be packed once.
    pub constant_inputs: Vec<usize>,
}

impl Program {
    /// By step, the buffers that must exist while it runs.
    pub fn buffers_in_use(&self) -> Vec<Vec<BufferId>> {
        let for_each_step = |steps: &[Step]| {
            let mut all: Vec<BufferId> = steps.iter().flat_map(Step::buffers).collect();
            all.sort_unstable();
            all.dedup();
            vec![all; steps.len()]
        };
        self.steps.chunk_by(Step::runs_as_one_with).flat_map(for_each_step).collect()
    }
}

/// A tensor that the backward needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Saved {
    /// An input of the graph, by position, as the forward leaves it.
    Input(usize),
    /// An output of the forward program, by position: a result, or one of the extra outputs that follow them.
    Output(usize),
}

/// A [`crate::history::Part`] made ready to run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct LoweredPart {
    pub saved: Vec<Saved>,
    /// By formula. Each takes the saved tensors, then a tangent for each outlet, and has an output for each edge.
    pub programs: Vec<Program>,
    /// Takes the saved tensors, and gives `restored`: what eager's nodes saved, or what `reruns` take to make that.
    pub restore: Graph,
    pub restored: Vec<Value>,
    pub reruns: Vec<Rerun>,
}

/// Makes what the members under one checkpoint saved, from its weights as they are by then.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Rerun {
    pub members: Vec<usize>,
    /// What the joint graph calls its inputs and its results.
    pub takes: Vec<Value>,
    pub gives: Vec<Value>,
    pub graph: Graph,
}

/// What is worked out once from inputs that are taken to be constant.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Frozen {
    /// Those inputs, by position.
    pub inputs: Vec<usize>,
    /// Takes the graph's inputs. Its outputs are further inputs of the forward.
    pub fold: Program,
}

/// A graph made ready to run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Lowered {
    /// Where its kernels run.
    pub device: Device,
    /// Distinct kernels, shared by all the programs.
    pub kernels: Vec<Kernel>,
    /// Takes the graph's inputs. Its outputs are the graph's results, then what else the backward saves.
    pub forward: Program,
    /// By [`crate::history::Backward::parts`].
    pub parts: Vec<LoweredPart>,
    pub frozen: Option<Frozen>,
}

impl Lowered {
    /// Whether it runs only on a processor that multiplies pairs of `BF16`.
    pub fn needs_bf16_pairs(&self) -> bool {
        let mut steps = self.programs().flat_map(|program| &program.steps);
        steps.any(|step| matches!(step, Step::Convolution(it) if it.input.dtype == DType::BF16))
    }

    /// The forward, then each backward.
    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        [&self.forward].into_iter().chain(self.parts.iter().flat_map(|part| &part.programs))
    }
}
