//! Which programs may be recorded as a CUDA graph.

use stoker_ir::graph::{Arg, Aten};
use stoker_ir::loops::{Kernel, Memory, Stmt, visit_stmts};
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

impl Capturable {
    pub fn of(program: &Program, kernels: &[Kernel]) -> Option<Capturable> {
        let outputs = program.outputs.iter().flatten().map(|window| window.buffer);
        let mut devices =
            program.steps.iter().flat_map(Step::buffers).chain(outputs).map(|id| program.buffers[id.index()].device);
        let Device::Cuda(device) = devices.next()? else { return None };
        if devices.any(|other| other != Device::Cuda(device)) {
            return None;
        }
        let (mut written, mut launches) = (Vec::new(), 0);
        for step in &program.steps {
            match step {
                Step::Kernel(launch) => visit_stmts(&kernels.get(launch.kernel)?.body, &mut |stmt| {
                    if let Stmt::Store { memory: Memory::Buffer(position), .. } = stmt {
                        written.push(launch.buffers[*position as usize].0);
                    }
                }),
                Step::Aten { op, args, .. } if is_safe(op, args) => {
                    op.mutated.iter().for_each(|at| args[*at].visit_tensors(&mut |window| written.push(window.buffer)));
                }
                Step::Assert(_) | Step::Commit | Step::Release(_) => continue,
                _ => return None,
            }
            launches += usize::from(!step.joins_previous());
        }
        let input = |buffer: BufferId| match program.buffers[buffer.index()].place {
            Place::Input(position) => Some(position),
            _ => None,
        };
        // A replay, with its copies in and out, is three launches itself.
        (launches > 3).then(|| Capturable {
            device,
            written: written.into_iter().filter_map(input).collect(),
            output_inputs: program.outputs.iter().map(|output| input(output.as_ref()?.buffer)).collect(),
            depends_on_reals: program.steps.iter().any(depends_on_reals),
            commits: program.steps.contains(&Step::Commit),
        })
    }
}
