//! Nearest-neighbour upsampling by whole factors, which only repeats elements.

use stoker_ir::Size;

use super::args::Args;
use crate::index::{exact_quotient, identity};
use crate::prim::Tensor;

pub fn decompose<'b>(args: &Args<'_, 'b>) -> Option<Tensor<'b>> {
    let form = args.name.strip_prefix("upsample_nearest").or(args.name.strip_prefix("_upsample_nearest_exact"))?;
    let (x, sizes) = (args.float(0)?, &args.result.sizes);
    if x.rank() != sizes.len() || x.rank() < 3 {
        return None;
    }
    match form {
        "1d" | "2d" | "3d" => {
            let factors = factors(args, &x.sizes(), sizes, 2)?;
            let repeated = (2..x.rank()).rev().fold(x, |x, dim| x.unsqueeze(dim + 1));
            Some(repeated.expand(&split(&x.sizes(), &factors)).reshape(sizes))
        }
        // Half types would be rounded after each addition in eager.
        "1d_backward" | "2d_backward" | "3d_backward" if x.dtype() == args.result.dtype => {
            let factors = factors(args, sizes, &x.sizes(), 3)?;
            let dims: Vec<usize> = (0..factors.len()).map(|dim| 3 + 2 * dim).collect();
            let mut index = identity(sizes);
            dims.iter().for_each(|dim| index.insert(*dim, Size::ZERO));
            Some(x.reshape(&split(sizes, &factors)).sum(&dims).view(sizes.clone(), index))
        }
        _ => None,
    }
}

/// Eager finds each source by a float multiplication, which is exact only for powers of two. The scales that it
/// multiplies by, if given, are the arguments from `first_scale` on.
fn factors(args: &Args<'_, '_>, small: &[Size], large: &[Size], first_scale: usize) -> Option<Vec<Size>> {
    let factor = |dim: usize| {
        let factor = exact_quotient(&large[dim], &small[dim])?.as_const().filter(|it| [1, 2, 4, 8].contains(it))?;
        let scale = first_scale + dim - 2;
        (args.is_none(scale) || args.number(scale)? == factor as f64).then_some(factor.into())
    };
    (2..small.len()).map(factor).collect()
}

/// The small sizes, with each factor after its own.
fn split(small: &[Size], factors: &[Size]) -> Vec<Size> {
    let pairs = small[2..].iter().zip(factors).flat_map(|(size, factor)| [size, factor]);
    small[..2].iter().chain(pairs).cloned().collect()
}
