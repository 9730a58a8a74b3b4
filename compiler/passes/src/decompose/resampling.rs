//! Nearest-neighbour upsampling by whole factors, which only repeats elements.

use stoker_ir::Size;
use stoker_ir::operators::parameters::*;

use super::args::Args;
use crate::index::{exact_quotient, identity};
use crate::prim::Tensor;

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let is_backward = args.is_given(GRAD_OUTPUT);
    let (x, sizes) = (args.float(if is_backward { GRAD_OUTPUT } else { SELF })?, &args.result.sizes);
    if x.rank() != sizes.len() || x.rank() < 3 {
        return None;
    }
    match is_backward {
        false => {
            let factors = factors(args, &x.sizes(), sizes)?;
            let repeated = (2..x.rank()).rev().fold(x, |x, dim| x.unsqueeze(dim + 1));
            Some(repeated.expand(&split(&x.sizes(), &factors)).reshape(sizes))
        }
        // Half types would be rounded after each addition in eager.
        true if x.dtype() == args.result.dtype => {
            let factors = factors(args, sizes, &x.sizes())?;
            let dims: Vec<usize> = (0..factors.len()).map(|dim| 3 + 2 * dim).collect();
            let mut index = identity(sizes);
            dims.iter().for_each(|dim| index.insert(*dim, Size::ZERO));
            Some(x.reshape(&split(sizes, &factors)).sum(&dims).view(sizes.clone(), index))
        }
        true => None,
    }
}

/// Eager finds each source by a float multiplication, which is exact only for powers of two. The scales that it
/// multiplies by, if given, are its last arguments.
fn factors(args: &Args<'_, '_>, small: &[Size], large: &[Size]) -> Option<Vec<Size>> {
    let factor = |dim: usize| {
        let factor = exact_quotient(&large[dim], &small[dim])?.as_const().filter(|it| [1, 2, 4, 8].contains(it))?;
        let scale = *args.operator.parameters().iter().nth_back(small.len() - 1 - dim)?;
        (args.is_none(scale) || args.number(scale)? == factor as f64).then_some(factor.into())
    };
    (2..small.len()).map(factor).collect()
}

/// The small sizes, with each factor after its own.
fn split(small: &[Size], factors: &[Size]) -> Vec<Size> {
    let pairs = small[2..].iter().zip(factors).flat_map(|(size, factor)| [size, factor]);
    small[..2].iter().chain(pairs).cloned().collect()
}
