//! Pairs a kernel with the product or convolution that it reads.

use stoker_ir::program::{Convolved, Epilogue, Launch, Program, Step, Window};
use stoker_ir::{DType, Size};

/// A product is moved past at most this many unrelated kernels, such as the one that prepares a norm's scales.
const MOST_BETWEEN: usize = 4;

fn result_of(step: &Step) -> Option<&Window> {
    match step {
        Step::MatMul(product) => Some(&product.out).filter(|out| out.sizes.len() == 2 && out.dtype == DType::F32),
        Step::Convolution(convolution) => (convolution.writes == Convolved::Output).then_some(&convolution.output),
        _ => None,
    }
}

/// If the launch that comes after these steps can be an epilogue, makes its producer the last of them.
///
/// `runs` goes by the launch's buffers, and has the elements that each point reads of those that it reads in order.
/// `written` has positions among them, each with its number of elements if those are floats.
pub fn pair(
    steps: &mut [Step],
    launch: &Launch,
    runs: &[Option<Size>],
    written: &[(usize, Option<Size>)],
) -> Option<Epilogue> {
    let between = steps.iter().rev().take(MOST_BETWEEN + 1).position(|step| !matches!(step, Step::Kernel(_)))?;
    let first = steps.len() - 1 - between;
    let (window, touched) = (result_of(&steps[first])?, steps[first].buffers());
    let (result, floats) = (window.buffer, Some(Size::product(&window.sizes)));
    let target = written.iter().find(|(_, own)| *own == floats).map(|(position, _)| *position);
    let mut positions = (0..runs.len()).filter(|position| launch.buffers[*position].0 == result);
    let buffer = positions.next().filter(|_| positions.next().is_none())?;
    let mut others = steps[first + 1..]
        .iter()
        .flat_map(Step::buffers)
        .chain(written.iter().map(|(position, _)| launch.buffers[*position].0));
    let elements_per_point = runs[buffer].clone().filter(|_| !others.any(|other| touched.contains(&other)))?;
    steps[first..].rotate_left(1);
    Some(Epilogue { buffer, elements_per_point, kept: true, target })
}

/// Marks the temporaries that only an epilogue reads, and says by buffer which they are.
pub fn drop_unread_results(program: &mut Program, temporaries: &[Option<Size>]) -> Vec<bool> {
    let (mut uses, mut dropped) = (vec![0; program.buffers.len()], vec![false; program.buffers.len()]);
    program.steps.iter().flat_map(Step::buffers).for_each(|buffer| uses[buffer.index()] += 1);
    for step in &mut program.steps {
        if let Step::Kernel(Launch { epilogue: Some(epilogue), buffers, .. }) = step {
            let result = buffers[epilogue.buffer].0.index();
            dropped[result] = uses[result] == 2 && temporaries[result].is_some();
            epilogue.kept = !dropped[result];
        }
    }
    dropped
}
