//! Convolutions over one or two dims, and their gradients.
//!
//! Their images are channels-last. What is computed from those keeps that order, so a whole network runs in it.

use stoker_ir::program::{Convolved, Sliding};
use stoker_ir::{DType, Device, Size, TensorType};

use super::Results;
use super::args::Args;
use crate::prim::{Kind, Tensor, is_dense};

/// Groups of fewer channels would leave most of each vector empty, unless each is a single channel.
const FEWEST_IN_GROUP: i64 = 8;

/// For sizes by image, channel and then any other dims.
pub fn channels_last(sizes: &[Size]) -> Vec<Size> {
    let (mut strides, mut stride) = (vec![Size::ONE; sizes.len()], sizes[1].clone());
    for dim in (2..sizes.len()).rev().chain([0]) {
        strides[dim] = stride.clone();
        stride = stride * &sizes[dim];
    }
    strides
}

/// A convolution over one dim is one over a single row.
fn with_rows<T: Clone>(mut dims: Vec<T>, filler: T) -> Vec<T> {
    if dims.len() == 3 {
        dims.insert(2, filler);
    }
    dims
}

struct Layer<'a, 'b> {
    args: &'a Args<'a, 'b>,
    sliding: Sliding,
    /// Its input and output are then the output and input of a plain convolution.
    transposed: bool,
    weight: usize,
}

impl<'a, 'b> Layer<'a, 'b> {
    /// The arguments from `stride` on follow the bias, or its sizes, which follow the weight.
    fn of(args: &'a Args<'a, 'b>, weight: usize) -> Option<Layer<'a, 'b>> {
        let sizes = &args.ty(weight)?.sizes;
        let suits = |ty: &TensorType| ty.dtype == DType::F32 && args.options.has_prebuilt(ty);
        let all_suit = args.node.operands().iter().all(|value| suits(args.graph.ty(*value)));
        if !all_suit || !(3..=4).contains(&sizes.len()) {
            return None;
        }
        for position in 0..=weight {
            let ty = args.ty(position).filter(|ty| ty.sizes.len() == sizes.len())?;
            ty.sizes.iter().for_each(|size| args.builder.require_positive(size));
        }
        let pair = |position, neutral: i64| {
            let pair = match (&args.ints(position)?[..], sizes.len()) {
                (&[columns], 3) => [neutral, columns],
                (&[both], 4) => [both, both],
                (&[rows, columns], 4) => [rows, columns],
                _ => return None,
            };
            pair.iter().all(|value| *value >= neutral).then(|| pair.map(|value| value as usize))
        };
        let groups = args.int(weight + 7).filter(|groups| *groups > 0)?;
        let [outputs, inputs] = [args.builder.facts.hint(&sizes[0]) / groups, args.builder.facts.hint(&sizes[1])];
        let fills_vectors = groups == 1 || (outputs, inputs) == (1, 1) || outputs.min(inputs) >= FEWEST_IN_GROUP;
        let (stride, padding, dilation) = (pair(weight + 2, 1)?, pair(weight + 3, 0)?, pair(weight + 4, 1)?);
        let sliding = Sliding { stride, padding, dilation, groups: groups as usize };
        fills_vectors.then_some(Layer { args, sliding, transposed: args.flag(weight + 5)?, weight })
    }

    fn four_dims(window: Tensor<'b>) -> Tensor<'b> {
        if window.rank() == 3 { window.unsqueeze(2).stored_anyhow() } else { window }
    }

    fn images(&self, position: usize) -> Option<Tensor<'b>> {
        let images = self.args.tensor(position)?;
        Some(Self::four_dims(images.stored(&channels_last(&images.sizes()))))
    }

    fn weights(&self) -> Option<Tensor<'b>> {
        Some(Self::four_dims(self.args.operands.in_memory(self.args.value(self.weight)?)))
    }

    fn step(
        &self,
        writes: Convolved,
        given: [Tensor<'b>; 2],
        bias: Option<Tensor<'b>>,
        like: &TensorType,
    ) -> Tensor<'b> {
        let sizes = with_rows(like.sizes.clone(), Size::ONE);
        sizes.iter().for_each(|size| self.args.builder.require_positive(size));
        let strides = match writes {
            Convolved::Input | Convolved::Output => channels_last(&sizes),
            Convolved::Weight if is_dense(&like.sizes, &like.strides) => with_rows(like.strides.clone(), Size::ONE),
            Convolved::Weight => stoker_ir::types::contiguous_strides(&sizes),
        };
        let (given, bias) = (given.map(|window| window.id), bias.map(|bias| bias.stored_contiguously().id));
        let kind = Kind::Convolution { writes, sliding: self.sliding, given, bias };
        let builder = self.args.builder;
        let result = builder
            .shared(builder.laid_out(kind, &TensorType { dtype: DType::F32, device: Device::Cpu, sizes, strides }));
        if like.sizes.len() == 3 { result.whole().select(2, &Size::ZERO) } else { result.whole() }
    }

    fn forward(&self) -> Option<Tensor<'b>> {
        let (input, weights, like) = (self.images(0)?, self.weights()?, self.args.result);
        let bias = self.args.optional_float(2)?;
        if bias.is_some_and(|bias| bias.sizes() != like.sizes[1..2]) {
            None
        } else if self.transposed {
            let output = self.step(Convolved::Input, [weights, input], None, like);
            Some(bias.map_or(output, |bias| output + bias.along(1, output.rank())))
        } else {
            Some(self.step(Convolved::Output, [input, weights], bias, like))
        }
    }

    fn backward(&self) -> Option<Results<'b>> {
        let (gradient, input, weights) = (self.images(0)?, self.images(1)?, self.weights()?);
        let [for_input, for_weight, for_bias] = self.args.node.results[..] else { return None };
        let ty = |value| self.args.graph.ty(value);
        let (writes, given) = match self.transposed {
            true => (Convolved::Output, [gradient, weights]),
            false => (Convolved::Input, [weights, gradient]),
        };
        let images = if self.transposed { [gradient, input] } else { [input, gradient] };
        Some(vec![
            for_input.map(|value| self.step(writes, given, None, ty(value))),
            for_weight.map(|value| self.step(Convolved::Weight, images, None, ty(value))),
            for_bias.map(|value| gradient.sum(&[0, 2, 3]).reshape(&ty(value).sizes)),
        ])
    }
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    match args.name {
        "convolution" => Some(vec![Some(Layer::of(args, 1)?.forward()?)]),
        "convolution_backward" => Layer::of(args, 2)?.backward(),
        _ => None,
    }
}
