//! Convolutions over one to three dims, and their gradients. Half types are summed in `F32`.
//!
//! Their images are channels-last. What is computed from those keeps that order, so a whole network runs in it.

use stoker_ir::Operator::*;
use stoker_ir::operators::Parameter;
use stoker_ir::operators::parameters::*;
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

/// A convolution over fewer dims is one over a single plane, or a single row.
fn with_three_dims<T: Clone>(mut dims: Vec<T>, filler: T) -> Vec<T> {
    dims.splice(2..2, vec![filler; 5 - dims.len()]);
    dims
}

struct Layer<'a, 'b> {
    args: &'a Args<'a, 'b>,
    sliding: Sliding,
    /// Its input and output are then the output and input of a plain convolution.
    transposed: bool,
}

impl<'a, 'b> Layer<'a, 'b> {
    fn of(args: &'a Args<'a, 'b>) -> Option<Layer<'a, 'b>> {
        let sizes = &args.ty(WEIGHT)?.sizes;
        let dtype = args.result.dtype;
        let suits = |ty: &TensorType| ty.dtype == dtype && args.options.has_prebuilt(ty);
        let all_suit = args.node.operands().iter().all(|value| suits(args.graph.ty(*value)));
        let is_ours =
            dtype.computed_as() == DType::F32 && !args.options.backend.processor.leaves_to_aten(dtype, i64::MAX);
        if !is_ours || !all_suit || !(3..=5).contains(&sizes.len()) {
            return None;
        }
        for parameter in [GRAD_OUTPUT, INPUT, WEIGHT].into_iter().filter(|parameter| args.is_given(*parameter)) {
            let ty = args.ty(parameter).filter(|ty| ty.sizes.len() == sizes.len())?;
            ty.sizes.iter().for_each(|size| args.builder.require_positive(size));
        }
        let triple = |parameter, neutral: i64| {
            let given = match &args.ints(parameter)?[..] {
                &[all] => vec![all; sizes.len() - 2],
                each => Some(each.to_vec()).filter(|each| each.len() == sizes.len() - 2)?,
            };
            let triple: [i64; 3] = [vec![neutral; 3 - given.len()], given].concat().try_into().ok()?;
            triple.iter().all(|value| *value >= neutral).then(|| triple.map(|value| value as usize))
        };
        let groups = args.int(GROUPS).filter(|groups| *groups > 0)?;
        let [outputs, inputs] = [args.builder.facts.hint(&sizes[0]) / groups, args.builder.facts.hint(&sizes[1])];
        let is_depthwise = (outputs, inputs) == (1, 1) && sizes.len() < 5;
        let fills_vectors = groups == 1 || is_depthwise || outputs.min(inputs) >= FEWEST_IN_GROUP;
        let (stride, padding, dilation) = (triple(STRIDE, 1)?, triple(PADDING, 0)?, triple(DILATION, 1)?);
        let sliding = Sliding { stride, padding, dilation, groups: groups as usize };
        fills_vectors.then_some(Layer { args, sliding, transposed: args.flag(TRANSPOSED)? })
    }

    fn five_dims(window: Tensor<'b>) -> Tensor<'b> {
        (window.rank()..5).fold(window, |window, _| window.unsqueeze(2)).stored_anyhow()
    }

    fn channels_last(tensor: Tensor<'b>) -> Tensor<'b> {
        Self::five_dims(tensor.stored(&channels_last(&tensor.sizes())))
    }

    fn images(&self, parameter: Parameter) -> Option<Tensor<'b>> {
        Some(Self::channels_last(self.args.float(parameter)?))
    }

    fn weights(&self) -> Option<Tensor<'b>> {
        Some(Self::five_dims(match self.args.result.dtype {
            DType::F32 => self.args.operands.in_memory(self.args.value(WEIGHT)?),
            _ => self.args.float(WEIGHT)?.stored_anyhow(),
        }))
    }

    /// The input and the weights of a forward convolution, if they can stay `BF16`.
    fn in_pairs(&self) -> Option<[Tensor<'b>; 2]> {
        let channels = self.args.ty(WEIGHT)?.sizes[1].as_const()?;
        let fits = self.args.result.dtype == DType::BF16 && channels % 2 == 0 && channels >= FEWEST_IN_GROUP;
        let [input, weights] = [self.args.tensor(INPUT)?, self.args.tensor(WEIGHT)?];
        // Pairs must start at an even element, which only memory of our own is known to do.
        let aligned = |tensor: Tensor<'b>| {
            let (window, strides) = (tensor.stored(&channels_last(&tensor.sizes())), channels_last(&tensor.sizes()));
            let is_at_start = window.position().is_some_and(|at| {
                at.offset == Size::ZERO && !matches!(tensor.builder.tensor(at.root).kind(), Kind::Input(_))
            });
            Self::five_dims(if is_at_start { window } else { tensor.copied(&strides) })
        };
        (fits && self.args.options.backend.processor.multiplies_bf16_pairs).then(|| [input, weights].map(aligned))
    }

    fn step(
        &self,
        writes: Convolved,
        given: [Tensor<'b>; 2],
        bias: Option<Tensor<'b>>,
        like: &TensorType,
    ) -> Tensor<'b> {
        let sizes = with_three_dims(like.sizes.clone(), Size::ONE);
        sizes.iter().for_each(|size| self.args.builder.require_positive(size));
        let strides = match writes {
            Convolved::Input | Convolved::Output => channels_last(&sizes),
            Convolved::Weight if is_dense(&like.sizes, &like.strides) => {
                with_three_dims(like.strides.clone(), Size::ONE)
            }
            Convolved::Weight => stoker_ir::types::contiguous_strides(&sizes),
        };
        let (given, bias) = (given.map(|window| window.id), bias.map(|bias| bias.stored_contiguously().id));
        let kind = Kind::Convolution { writes, sliding: self.sliding, given, bias };
        let builder = self.args.builder;
        let result = builder
            .shared(builder.laid_out(kind, &TensorType { dtype: DType::F32, device: Device::Cpu, sizes, strides }));
        (like.sizes.len()..5).fold(result.whole(), |result, _| result.select(2, &Size::ZERO))
    }

    fn forward(&self) -> Option<Tensor<'b>> {
        let (bias, like) = (self.args.optional_float(BIAS)?, self.args.result);
        let widened = || Some([self.images(INPUT)?, self.weights()?]);
        let [input, weights] = (!self.transposed).then(|| self.in_pairs()).flatten().or_else(widened)?;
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
        let (gradient, input, weights) = (self.images(GRAD_OUTPUT)?, self.images(INPUT)?, self.weights()?);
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
            for_bias.map(|value| gradient.sum(&[0, 2, 3, 4]).reshape(&ty(value).sizes)),
        ])
    }
}

pub fn decompose_several<'b>(args: &Args<'_, 'b>) -> Option<Results<'b>> {
    match args.operator {
        Convolution => Some(vec![Some(Layer::of(args)?.forward()?)]),
        ConvolutionBackward => Layer::of(args)?.backward(),
        _ => None,
    }
}
