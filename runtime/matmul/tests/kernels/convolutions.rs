//! Random convolutions and their gradients.

use fastrand::Rng;
use stoker_matmul::{Axis, Convolution, Kernels, Pool, Wanted};

use crate::fenced::{Fenced, positions};
use crate::layers::check_layer;

fn random_axis(rng: &mut Rng, longest: usize, pointwise: bool) -> Axis {
    let taps = rng.choice([1, 2, 3, 3, 5, 7]).unwrap();
    let stride = rng.choice([1, 1, 1, 2, 3]).unwrap();
    let (taps, stride, padding) = if pointwise { (1, 1, 0) } else { (taps, stride, rng.usize(..4)) };
    let dilation = rng.choice([1, 1, 2]).unwrap();
    let reach: usize = (taps - 1) * dilation + 1;
    let input = rng.usize(1..=longest).max(reach.saturating_sub(2 * padding));
    Axis { input, output: (input + 2 * padding - reach) / stride + 1, taps, stride, padding, dilation }
}

/// Calls `term` with the offsets in the input, output and weight of each multiplication.
fn each_term(convolution: &Convolution, mut term: impl FnMut([usize; 3])) {
    let Convolution { images, groups, inputs, outputs, axes: [down, across], deep, deep_stride, .. } = *convolution;
    let strides = convolution.weight_strides.map(|stride| stride as usize);
    let source = |axis: Axis, at: usize, tap: usize| {
        (at * axis.stride + tap * axis.dilation).checked_sub(axis.padding).filter(|source| *source < axis.input)
    };
    for (pixel, [plane, y, x]) in positions([images * deep.output, down.output, across.output]).enumerate() {
        for [layer, row, column] in positions([groups * deep.taps, down.taps, across.taps]) {
            let (group, layer) = (layer / deep.taps, layer % deep.taps);
            let Some(from_z) = source(deep, plane % deep.output, layer) else { continue };
            let (Some(from_y), Some(from_x)) = (source(down, y, row), source(across, x, column)) else { continue };
            let from_plane = plane / deep.output * deep.input + from_z;
            let from = ((from_plane * down.input + from_y) * across.input + from_x) * groups + group;
            for output in group * outputs..(group + 1) * outputs {
                for input in 0..inputs {
                    let weight = output * strides[0] + input * strides[1] + row * strides[2] + column * strides[3];
                    term([
                        from * inputs + input,
                        pixel * groups * outputs + output,
                        weight + layer * deep_stride as usize,
                    ]);
                }
            }
        }
    }
}

fn check(rng: &mut Rng, [images, groups, inputs, outputs]: [usize; 4], longest: usize) {
    let pointwise = rng.u8(..6) == 0;
    let axes @ [down, across] = [(); 2].map(|()| random_axis(rng, longest, pointwise));
    let is_volume = inputs * outputs < 1000 && longest < 10 && rng.u8(..4) == 0;
    let deep = if is_volume { random_axis(rng, 4, pointwise) } else { Axis::FLAT };
    let (flat, taps) = (down.taps * across.taps, deep.taps * down.taps * across.taps);
    let (weight_strides, deep_stride) = match rng.u8(..4) {
        0 => ([inputs * taps, 1, across.taps * inputs, inputs], (flat * inputs) as isize),
        1 => ([taps, groups * outputs * taps, 1, down.taps], flat as isize),
        _ => ([inputs * taps, taps, across.taps, 1], flat as isize),
    };
    let lengths = [
        images * deep.input * down.input * across.input * inputs,
        images * deep.output * down.output * across.output * outputs,
        outputs * inputs * taps,
        outputs,
    ];
    let tensors = lengths.map(|length| Fenced::new(rng, [1, 1, length * groups], [0, 0, 1]));
    let [input, output, weight, bias] = tensors.each_ref().map(|tensor| tensor.matrix.data.cast_mut());
    let (weight_strides, bias) =
        (weight_strides.map(|stride| stride as isize), rng.bool().then_some(bias.cast_const()));
    let given = Convolution {
        images,
        groups,
        inputs,
        outputs,
        axes,
        deep,
        deep_stride,
        input,
        output,
        weight,
        weight_strides,
        bias,
    };

    for (role, wanted) in [Wanted::Input, Wanted::Output, Wanted::Weight].into_iter().enumerate() {
        // Each element's sum, and the sum of its terms' sizes.
        let mut exact = vec![(0.0, 0.0); lengths[role] * groups];
        if wanted == Wanted::Output && bias.is_some() {
            let biases = tensors[3].all().iter().cycle().map(|bias| f64::from(*bias));
            exact.iter_mut().zip(biases).for_each(|(element, bias)| *element = (bias, bias.abs()));
        }
        let others = [(role + 1) % 3, (role + 2) % 3];
        each_term(&given, |offsets| {
            let [a, b] = others.map(|other| f64::from(tensors[other].all()[offsets[other]]));
            let (sum, size) = &mut exact[offsets[role]];
            (*sum, *size) = (*sum + a * b, *size + (a * b).abs());
        });
        for kernels in Kernels::available() {
            let results = [1, 3, 16].map(|threads| {
                let (result, mut convolution) = (tensors[role].duplicate(), given);
                *[&mut convolution.input, &mut convolution.output, &mut convolution.weight][role] =
                    result.matrix.data.cast_mut();
                let pool = Pool { threads, run: &|tasks, task| (0..tasks).rev().for_each(task) };
                // SAFETY: each tensor has its own mapping, which covers it.
                unsafe { kernels.convolve(&convolution, wanted, pool) };
                let plain = result.all().to_vec();
                if let Some(layer) =
                    kernels.convolution_layer(&convolution).filter(|_| threads == 1 && wanted == Wanted::Output)
                {
                    let close = |found: &[f32]| {
                        found
                            .iter()
                            .zip(&exact)
                            .all(|(found, (sum, size))| (f64::from(*found) - sum).abs() <= 1e-6 * size)
                    };
                    check_layer(rng, kernels, &layer, &result, &close, Some(&plain));
                }
                plain
            });
            let context = format!("{wanted:?} on {}: {given:?}", kernels.name);
            for (at, (found, (sum, size))) in results[0].iter().zip(&exact).enumerate() {
                assert!(
                    (f64::from(*found) - sum).abs() <= 1e-6 * size,
                    "element {at} is {found}, not {sum}. {context}"
                );
            }
            assert!(results[0] == results[1] && results[0] == results[2], "threads changed the result. {context}");
        }
    }
}

#[test]
fn small_convolutions() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..250 {
        let [inputs, outputs] = [(); 2].map(|()| rng.choice([1, 2, 3, 8, 16, 21]).unwrap());
        let sizes = [rng.usize(..3), rng.usize(1..3), inputs, outputs];
        check(&mut rng, sizes, 7);
    }
}

#[test]
fn convolutions_of_many_blocks() {
    let mut rng = Rng::with_seed(4);
    for (sizes, longest) in [
        ([2, 1, 150, 210], 4),
        ([3, 1, 3, 40], 30),
        ([3, 2, 64, 32], 10),
        ([1, 1, 700, 20], 6),
        ([4, 1, 3, 24], 60),
        ([4, 72, 1, 1], 40),
    ] {
        (0..6).for_each(|_| check(&mut rng, sizes, longest));
    }
}

#[test]
fn gradients_of_few_weights_over_many_pixels() {
    let mut rng = Rng::with_seed(6);
    for _ in 0..24 {
        let sizes = [150, rng.choice([1, 1, 1, 2]).unwrap(), rng.usize(16..19), rng.usize(1..4)];
        check(&mut rng, sizes, 6);
    }
}

#[test]
fn depthwise_convolutions() {
    let mut rng = Rng::with_seed(5);
    for _ in 0..120 {
        let sizes = [rng.usize(..4), rng.choice([1, 3, 8, 16, 37, 72, 150]).unwrap(), 1, 1];
        check(&mut rng, sizes, 24);
    }
}
