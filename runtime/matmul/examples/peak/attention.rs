//! Attention's share of the peak. Only what a causal mask leaves is counted, and not what the backward repeats.

use stoker_matmul::{Attention, Gradient, Kernels, PerHead, Pool, Softmax};

use crate::{aligned, best_time, share};

/// Heads, queries, keys and the width of a head, then whether it is causal.
const SHAPES: &[([usize; 4], bool)] = &[
    ([12, 50, 50, 64], false),
    ([12, 64, 64, 64], false),
    ([16, 64, 64, 32], false),
    ([6, 128, 128, 64], true),
    ([8, 72, 72, 32], true),
    ([8, 160, 160, 32], true),
    ([6, 197, 197, 64], false),
    ([4, 256, 256, 80], false),
    ([4, 256, 256, 128], true),
    ([2, 1024, 1024, 64], false),
    ([1, 4096, 4096, 64], true),
    ([1, 2048, 2048, 128], true),
    ([8, 1, 40, 32], false),
    ([8, 1, 1024, 128], false),
];

pub fn time(kernels: &Kernels, peak: f64, values: &[f32]) {
    for &(sizes @ [heads, queries, keys, width], causal) in SHAPES {
        let mut tensors = [queries, keys, keys, queries, queries, keys, keys]
            .map(|rows| values[..rows * heads * width + 16].to_vec());
        // Heads lie inside positions, as a projection leaves them.
        let [query, key, value, output, gradients @ ..] = tensors.each_mut().map(|tensor| PerHead {
            data: aligned(tensor),
            heads: [0, 0, 0, width as isize],
            row: (heads * width) as isize,
            column: 1,
        });
        let scale = (width as f32).powf(-0.5);
        let attention = Attention {
            heads: [1, 1, 1, heads],
            queries,
            keys,
            width,
            value_width: width,
            query,
            key,
            value,
            output,
            scale,
            bias: None,
            shown: None,
            causal,
            softmax: Softmax::Safe,
            kept: None,
            kept_scale: 1.0,
        };
        let gradients = gradients.map(|target| Some(Gradient { target, scale }));
        let flops = 4 * heads * width * if causal { queries * (queries + 1) / 2 } else { queries * keys };
        let calls = (20_000_000 / flops).clamp(1, 1000);
        // SAFETY: each tensor lies within its own vector.
        let [forward, backward] = unsafe {
            [
                best_time(calls, || kernels.attend(&attention, Pool::SERIAL)),
                best_time(calls, || kernels.attend_backward(&attention, &gradients, Pool::SERIAL)),
            ]
        };
        let (forward, backward) = (share(flops, forward, peak), share(2 * flops, backward, peak));
        let name = format!("{sizes:?}{}", if causal { " causal" } else { "" });
        println!("attention {name:28}  forward {forward}  backward {backward}");
    }
}
