//! Which steps and programs may be recorded as a CUDA graph.

use stoker_ir::graph::{Arg, Aten};
use stoker_ir::loops::Kernel;
use stoker_ir::operators::Trait;
use stoker_ir::program::{BufferId, Place, Program, Step};
use stoker_ir::{Cond, Device, Real};

/// A program that keeps to one GPU, and whose sizes are all known at its start.
pub struct Capturable {
    pub device: u8,
    /// The positions of the inputs that it writes.
    pub written: Vec<usize>,
    /// For each output, the position of the input that it lies in, if any.
    pub output_inputs: Vec<Option<usize>>,
    pub commits: bool,
    /// Whether a changing float goes anywhere but to a kernel. A recording then serves only one value of it.
    pub depends_on_reals: bool,
}

/// A failed capture can leave torch's generators unusable, so none is tried that may fail.
fn is_safe<T>(op: &Aten, args: &[Arg<T>]) -> bool {
    let takes_generator = args.iter().any(|arg| matches!(arg, Arg::Object(_)));
    op.operator.has(Trait::Capturable) && op.binds.is_empty() && !takes_generator
}

fn has_changing_real<T>(arg: &Arg<T>) -> bool {
    match arg {
        Arg::Real(real) => !matches!(real, Real::Const(_)),
        Arg::List(items) => items.iter().any(has_changing_real),
        _ => false,
    }
}

fn depends_on_reals(step: &Step) -> bool {
    match step {
        Step::Aten { args, .. } => args.iter().any(has_changing_real),
        Step::Assert(cond) => !matches!(cond, Cond::Ints(..)),
        _ => false,
    }
}

fn is_on(device: u8, program: &Program, buffer: BufferId) -> bool {
    program.buffers[buffer.index()].device == Device::Cuda(device)
}

/// Whether it only queues work on this GPU.
pub fn is_recordable(step: &Step, program: &Program, device: u8) -> bool {
    let only_queues =
        matches!(step, Step::Kernel(_)) || matches!(step, Step::Aten { op, args, .. } if is_safe(op, args));
    only_queues && step.buffers().into_iter().all(|buffer| is_on(device, program, buffer))
}

fn does_no_work(step: &Step) -> bool {
    matches!(step, Step::Assert(_) | Step::Commit | Step::Release(_))
}

/// A replay, with its copies in and out, is three launches itself.
pub fn is_worth_a_graph(steps: &[Step]) -> bool {
    steps.iter().filter(|step| !does_no_work(step) && !step.joins_previous()).count() > 3
}

impl Capturable {
    pub fn of(program: &Program, kernels: &[Kernel], device: u8) -> Option<Capturable> {
        let suits = is_worth_a_graph(&program.steps)
            && program.steps.iter().all(|step| does_no_work(step) || is_recordable(step, program, device))
            && program.outputs.iter().flatten().all(|window| is_on(device, program, window.buffer));
        let input = |buffer: BufferId| match program.buffers[buffer.index()].place {
            Place::Input(position) => Some(position),
            _ => None,
        };
        suits.then(|| Capturable {
            device,
            written: program.steps.iter().flat_map(|step| step.written(kernels)).filter_map(input).collect(),
            output_inputs: program.outputs.iter().map(|output| input(output.as_ref()?.buffer)).collect(),
            depends_on_reals: program.steps.iter().any(depends_on_reals),
            commits: program.steps.contains(&Step::Commit),
        })
    }
}
