//! Pairs a kernel with the product or convolution that it reads.

use stoker_ir::program::{BufferId, Convolution, Convolved, Epilogue, Launch, Program, Step, Window};
use stoker_ir::{DType, Size};

use crate::facts::Facts;

/// A product is moved past at most this many unrelated kernels, such as the one that prepares a norm's scales.
const MOST_BETWEEN: usize = 4;
/// Feeding keeps more buffers alive, which pays only for an input that would not stay in cache.
const FEWEST_FED_FLOATS: i64 = 256 << 10;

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
    has_checks: bool,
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
    let in_step = |target: usize| runs[target] == runs[buffer] && written.len() == 1;
    // Whether it really does is settled once the later steps are known.
    let feeds_next = !has_checks && target.is_some_and(in_step);
    Some(Epilogue { buffer, elements_per_point, kept: true, target, feeds_next })
}

/// If the epilogue at this position can feed a depthwise convolution, makes that the next step. Gives the epilogue's
/// new position.
fn bring_up_depthwise(steps: &mut [Step], position: usize, fed: BufferId, facts: &Facts) -> Option<usize> {
    let between =
        steps[position + 1..].iter().take(MOST_BETWEEN + 1).position(|step| !matches!(step, Step::Kernel(_)))?;
    let (pair, next) = (position - 1..position + 1, position + 1 + between);
    let Step::Convolution(convolution) = &steps[next] else { return None };
    let Convolution { writes, sliding, input, weight, bias, .. } = &**convolution;

    let touched: Vec<BufferId> = steps[pair.clone()].iter().flat_map(Step::buffers).collect();
    let suits = *writes == Convolved::Output
        && input.sizes[1..3] == [Size::from(sliding.groups as i64), Size::ONE]
        && !matches!(&steps[pair.start], Step::Convolution(first) if first.sliding.groups > 1 || first.input.dtype != DType::F32)
        && !matches!(&steps[pair.start], Step::MatMul(first) if first.is_narrow())
        && (input.buffer, &input.offset) == (fed, &Size::ZERO)
        && bias.iter().chain([weight]).all(|window| window.buffer != fed)
        && facts.hint(&Size::product(&input.sizes)) >= FEWEST_FED_FLOATS
        && steps.get(next + 1).is_some_and(|step| step.epilogue().is_some())
        && !steps[pair.end..next].iter().flat_map(Step::buffers).any(|other| touched.contains(&other))
        && steps[next..].iter().take(2).flat_map(Step::buffers).all(|other| other == fed || !touched.contains(&other));
    suits.then(|| {
        steps[pair.start..next].rotate_left(pair.len());
        next - 1
    })
}

/// Marks the temporaries that only an epilogue reads, or only what it feeds, and says by buffer which they are.
pub fn drop_unread_results(program: &mut Program, temporaries: &[Option<Size>], facts: &Facts) -> Vec<bool> {
    let (mut uses, mut dropped) = (vec![0; program.buffers.len()], vec![false; program.buffers.len()]);
    program.steps.iter().flat_map(Step::buffers).for_each(|buffer| uses[buffer.index()] += 1);
    let has_one_reader = |buffer: BufferId| uses[buffer.index()] == 2 && temporaries[buffer.index()].is_some();
    let mut position = 0;
    while let Some(step) = program.steps.get(position) {
        if let Step::Kernel(Launch { epilogue: Some(epilogue), buffers, .. }) = step {
            let result = buffers[epilogue.buffer].0;
            let target = epilogue.target.filter(|_| epilogue.feeds_next).map(|target| buffers[target].0);
            let is_named_once = |buffer: &BufferId| buffers.iter().filter(|(other, _)| other == buffer).count() == 1;
            let fed = target.filter(is_named_once).filter(|fed| has_one_reader(*fed) && has_one_reader(result));
            let moved = fed.and_then(|fed| bring_up_depthwise(&mut program.steps, position, fed, facts));
            position = moved.unwrap_or(position);
            dropped[result.index()] = has_one_reader(result);
            if let Some(fed) = fed.filter(|_| moved.is_some()) {
                dropped[fed.index()] = true;
            }
            if let Step::Kernel(Launch { epilogue: Some(epilogue), .. }) = &mut program.steps[position] {
                (epilogue.kept, epilogue.feeds_next) = (!has_one_reader(result), moved.is_some());
            }
        }
        position += 1;
    }
    dropped
}
