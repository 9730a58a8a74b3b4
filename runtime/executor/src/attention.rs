//! Attention and its gradients, on our own kernels.

use stoker_ir::attention::{Attention, HEAD_DIMS, Pass, Softmax};
use stoker_ir::{DType, Real, Size, program};
use stoker_matmul::{Gradient, Kernels, PerHead, Pool};

use crate::Memory;
use crate::halt::{Halt, malformed};
use crate::{Linker, Window};

/// Also gives the multiplications in the forward.
pub(crate) fn link(
    step: &Attention<program::Window>,
    linker: &mut Linker<'_>,
) -> Result<(Attention<Window>, Size), Halt> {
    let rank = step.query.sizes.len();
    let flags = step.shown.iter().chain(step.kept.iter().map(|(kept, _)| kept));
    let floats = step.tensors().filter(|window| window.dtype == DType::F32).count();
    let fits = (2..=HEAD_DIMS + 2).contains(&rank)
        && step.tensors().all(|window| window.sizes.len() == rank)
        && flags.clone().all(|window| window.dtype == DType::Bool)
        && floats + flags.count() == step.tensors().count();
    if !fits {
        return Err(malformed("an attention has operands of the wrong rank or dtype"));
    }
    let work = Size::product(step.query.sizes.iter().chain([&step.key.sizes[rank - 2]])) * 2;
    Ok((step.map(|window| linker.window(window)), work))
}

/// The leading dims, filled up in front, and then the last two.
fn split(numbers: &[i64], filler: i64) -> ([i64; HEAD_DIMS], [i64; 2]) {
    let mut all = [filler; HEAD_DIMS + 2];
    all[HEAD_DIMS + 2 - numbers.len()..].copy_from_slice(numbers);
    let [heads @ .., rows, columns] = all;
    (heads, [rows, columns])
}

fn per_head<T>(memory: &Memory<'_>, window: &Window) -> PerHead<T> {
    let (heads, [row, column]) = split(memory.strides(window), 0);
    let heads = heads.map(|stride| stride as isize);
    PerHead { data: memory.address(window).cast(), heads, row: row as isize, column: column as isize }
}

pub(crate) fn run(step: &Attention<Window>, memory: &Memory<'_>) {
    let (heads, [queries, width]) = split(memory.sizes(&step.query), 1);
    let (_, [keys, value_width]) = split(memory.sizes(&step.value), 1);
    let (Pass::Forward(output) | Pass::Backward { upstream: output, .. }) = &step.pass;
    let number = |real: &Real| real.eval(memory.bindings) as f32;
    let attention = stoker_matmul::Attention {
        heads: heads.map(|size| size as usize),
        queries: queries as usize,
        keys: keys as usize,
        width: width as usize,
        value_width: value_width as usize,
        query: per_head(memory, &step.query),
        key: per_head(memory, &step.key),
        value: per_head(memory, &step.value),
        output: per_head(memory, output),
        scale: number(&step.scale),
        bias: step.bias.as_ref().map(|bias| per_head(memory, bias)),
        shown: step.shown.as_ref().map(|shown| per_head(memory, shown)),
        causal: step.causal,
        softmax: match step.softmax {
            Softmax::Plain => stoker_matmul::Softmax::Plain,
            Softmax::Safe => stoker_matmul::Softmax::Safe,
            Softmax::Flash => stoker_matmul::Softmax::Flash,
        },
        kept: step.kept.as_ref().map(|(kept, _)| per_head(memory, kept)),
        kept_scale: step.kept.as_ref().map_or(1.0, |(_, divisor)| 1.0 / number(divisor)),
    };
    let gradient = |gradient: &Option<(Window, Real)>| {
        gradient.as_ref().map(|(target, scale)| Gradient { target: per_head(memory, target), scale: number(scale) })
    };
    let pool = Pool { threads: memory.threads, run: &|tasks, task| memory.host.parallel(tasks, task) };
    // SAFETY: this is what the step promises.
    unsafe {
        match &step.pass {
            Pass::Forward(_) => Kernels::best().attend(&attention, pool),
            Pass::Backward { gradients, .. } => {
                Kernels::best().attend_backward(&attention, &gradients.each_ref().map(gradient), pool);
            }
        }
    }
}
