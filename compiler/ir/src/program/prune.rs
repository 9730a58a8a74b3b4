//! Leaves out the steps that only unwanted outputs need.

use crate::graph::Effect;
use crate::loops::{Kernel, Memory, Stmt, visit_stmts};
use crate::program::{BufferId, Convolved, Program, Step};

impl Step {
    /// The buffers that it writes. `kernels` are those that launches refer to.
    pub fn written(&self, kernels: &[Kernel]) -> Vec<BufferId> {
        let mut buffers = Vec::new();
        match self {
            Step::Kernel(launch) => visit_stmts(&kernels[launch.kernel].body, &mut |stmt| {
                if let Stmt::Store { memory: Memory::Buffer(position), .. } = stmt {
                    buffers.push(launch.buffers[*position as usize].0);
                }
            }),
            Step::MatMul(product) => buffers.push(product.out.buffer),
            Step::Convolution(convolution) => buffers.push(match convolution.writes {
                Convolved::Output => convolution.output.buffer,
                Convolved::Input => convolution.input.buffer,
                Convolved::Weight => convolution.weight.buffer,
            }),
            Step::Attention(attention) => buffers.extend(attention.written().iter().map(|window| window.buffer)),
            Step::Aten { op, args, results } => {
                op.mutated.iter().for_each(|at| args[*at].visit_tensors(&mut |window| buffers.push(window.buffer)));
                buffers.extend(results.iter().flatten().map(|window| window.buffer));
            }
            Step::Assert(_) | Step::Commit | Step::Release(_) => {}
        }
        buffers
    }

    fn has_effect(&self) -> bool {
        match self {
            Step::Aten { op, .. } => op.effect != Effect::Pure || !op.binds.is_empty(),
            Step::Assert(_) | Step::Commit => true,
            Step::Kernel(_) | Step::MatMul(_) | Step::Convolution(_) | Step::Attention(_) | Step::Release(_) => false,
        }
    }
}

impl Program {
    /// The same kernels for only some outputs, so nothing has to be built. Each step that stays keeps its position.
    pub fn for_outputs(&self, wanted: &[bool], kernels: &[Kernel]) -> Program {
        let outputs = self.outputs.iter().zip(wanted).map(|(output, wanted)| output.clone().filter(|_| *wanted));
        let mut pruned = Program { outputs: outputs.collect(), ..self.clone() };
        let mut needed = vec![false; self.buffers.len()];
        pruned.outputs.iter().flatten().for_each(|window| needed[window.buffer.index()] = true);
        for steps in pruned.steps.chunk_by_mut(Step::runs_as_one_with).rev() {
            let matters = |step: &Step| step.has_effect() || step.written(kernels).iter().any(|id| needed[id.index()]);
            if steps.iter().any(matters) {
                steps.iter().flat_map(Step::buffers).for_each(|id| needed[id.index()] = true);
            } else if let Some(&unused) = steps[0].buffers().first() {
                steps.fill(Step::Release(unused));
            }
        }
        pruned
    }
}
