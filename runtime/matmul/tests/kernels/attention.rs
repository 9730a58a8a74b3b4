//! Random attention of every layout and mask, forward and backward.

use fastrand::Rng;
use stoker_matmul::{Attention, Gradient, Kernels, PerHead, Pool, Softmax};

use crate::fenced::{Fenced, positions};

const KEPT_SCALE: f64 = 1.25;

/// Bytes that end at a page that may not be touched, the same for each head.
struct Flags {
    _memory: Fenced,
    tensor: PerHead<u8>,
}

impl Flags {
    fn new(rng: &mut Rng, rows: usize, columns: usize) -> Flags {
        let memory = Fenced::new(rng, [1, 1, (rows * columns).div_ceil(4)], [0, 0, 1]);
        let data = memory.all().as_ptr_range().end.cast::<u8>().cast_mut().wrapping_sub(rows * columns);
        // SAFETY: these are the last bytes of the memory.
        unsafe { std::slice::from_raw_parts_mut(data, rows * columns) }.fill_with(|| u8::from(rng.u8(..5) > 0));
        Flags { _memory: memory, tensor: PerHead { data, heads: [0; 4], row: columns as isize, column: 1 } }
    }

    fn get(&self, row: usize, column: usize) -> bool {
        // SAFETY: the tests ask only for what exists.
        unsafe { *self.tensor.data.add(row * self.tensor.row as usize + column) != 0 }
    }
}

fn set(tensor: &Fenced, [item, row, column]: [usize; 3], value: f32) {
    let matrix = tensor.matrix;
    let offset = item as isize * matrix.batch + row as isize * matrix.row + column as isize * matrix.column;
    // SAFETY: the tests set only what exists.
    unsafe { *matrix.data.cast_mut().offset(offset) = value };
}

struct Case {
    /// Key heads, query heads for each, queries, keys, and the two widths.
    sizes: [usize; 6],
    /// Query, key, value, and the output's gradient.
    operands: [Fenced; 4],
    bias: Option<Fenced>,
    shown: Option<Flags>,
    kept: Option<Flags>,
    causal: bool,
    softmax: Softmax,
}

impl Case {
    fn new(rng: &mut Rng, sizes @ [key_heads, group, queries, keys, width, value_width]: [usize; 6]) -> Case {
        let heads = key_heads * group;
        let shapes = [
            [heads, queries, width],
            [key_heads, keys, width],
            [key_heads, keys, value_width],
            [heads, queries, value_width],
        ];
        let plain = rng.bool();
        let operands = shapes.map(|sizes @ [items, _, columns]| match plain {
            true => Fenced::new(rng, sizes, [columns, items * columns, 1]),
            false => Fenced::any_layout(rng, sizes),
        });
        let bias = (rng.u8(..3) > 0).then(|| {
            let (row, hidden) = (keys * rng.usize(..4).min(1), [f32::NEG_INFINITY, f32::MIN, -1e9][rng.usize(..3)]);
            let strides = [queries * keys * rng.usize(..2), row, 1];
            let (bias, lead) = (Fenced::new(rng, [heads, queries, keys], strides), rng.usize(..=keys / 2));
            let is_hidden = |&[item, query, key]: &[usize; 3]| key > lead + item + query * row.min(1);
            positions([heads, queries, keys]).filter(is_hidden).for_each(|at| set(&bias, at, hidden));
            bias
        });
        let [shown, kept] = [(); 2].map(|()| (rng.u8(..3) == 0).then(|| Flags::new(rng, queries, keys)));
        let softmax = [Softmax::Plain, Softmax::Safe, Softmax::Flash][rng.usize(..3)];
        Case { sizes, operands, bias, shown, kept, causal: rng.u8(..3) == 0, softmax }
    }

    fn scale(&self) -> f32 {
        3.0 / (self.sizes[4].max(1) as f32).sqrt()
    }

    /// Of the output and the three gradients.
    fn result_sizes(&self) -> [[usize; 3]; 4] {
        let [key_heads, group, queries, keys, width, value_width] = self.sizes;
        [[queries, value_width], [queries, width], [keys, width], [keys, value_width]]
            .map(|[rows, columns]| [key_heads * group, rows, columns])
    }

    /// The textbook formulas, which skip nothing.
    fn exact(&self) -> [Vec<f64>; 4] {
        let [key_heads, group, queries, keys, width, value_width] = self.sizes;
        let dense = |which: usize, sizes| positions(sizes).map(|at| self.operands[which].get(at)).collect::<Vec<_>>();
        let (query, upstream) = (dense(0, self.result_sizes()[1]), dense(3, self.result_sizes()[0]));
        let (key, value) = (dense(1, [key_heads, keys, width]), dense(2, [key_heads, keys, value_width]));
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let add =
            |sum: &mut [f64], factor: f64, row: &[f64]| sum.iter_mut().zip(row).for_each(|(s, r)| *s += factor * r);
        let mut results = self.result_sizes().map(|sizes| vec![0.0; sizes.iter().product()]);
        for [head, i, _] in positions([key_heads * group, queries, 1]) {
            let (row, first_key) = (head * queries + i, head / group * keys);
            let (query, upstream) = (&query[row * width..][..width], &upstream[row * value_width..][..value_width]);
            let key = |j: usize| &key[(first_key + j) * width..][..width];
            let value = |j: usize| &value[(first_key + j) * value_width..][..value_width];
            let shown = |j| self.shown.as_ref().is_none_or(|shown| shown.get(i, j));
            let noise = |j| self.kept.as_ref().map_or(1.0, |kept| if kept.get(i, j) { KEPT_SCALE } else { 0.0 });
            let score = |j| {
                let product = if shown(j) { dot(query, key(j)) * f64::from(self.scale()) } else { 0.0 };
                let bias = self.bias.as_ref().map_or(0.0, |bias| bias.get([head, i, j]));
                if self.causal && j > i { f64::NEG_INFINITY } else { product + bias }
            };
            let scores: Vec<f64> = (0..keys).map(score).collect();
            let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
            let is_zero = self.softmax != Softmax::Plain && scores.iter().all(|score| *score == f64::NEG_INFINITY);
            let weight = |j: usize| if is_zero { 0.0 } else { (scores[j] - peak).exp() / total };
            let slopes: Vec<f64> = (0..keys).map(|j| dot(upstream, value(j)) * noise(j)).collect();
            let mean: f64 = (0..keys).map(|j| weight(j) * slopes[j]).sum();
            for (j, slope) in slopes.iter().enumerate() {
                let slope = if shown(j) { weight(j) * (slope - mean) * f64::from(self.scale()) } else { 0.0 };
                add(&mut results[0][row * value_width..], weight(j) * noise(j), value(j));
                add(&mut results[1][row * width..], slope, key(j));
                add(&mut results[2][(head * keys + j) * width..], slope, query);
                add(&mut results[3][(head * keys + j) * value_width..], weight(j) * noise(j), upstream);
            }
        }
        results
    }

    fn run(&self, rng: &mut Rng, kernels: &Kernels, threads: usize, wanted: [bool; 3]) -> [Option<Vec<f32>>; 4] {
        let [key_heads, group, queries, keys, width, value_width] = self.sizes;
        let per_head = |tensor: &Fenced, shared: bool| {
            let matrix = tensor.matrix;
            let heads =
                if shared { [0, matrix.batch, 0, 0] } else { [0, matrix.batch * group as isize, 0, matrix.batch] };
            PerHead { data: matrix.data.cast_mut(), heads, row: matrix.row, column: matrix.column }
        };
        let results = self
            .result_sizes()
            .map(|sizes @ [heads, _, columns]| Fenced::new(rng, sizes, [columns + 1, heads * (columns + 1), 1]));
        let forward = Attention {
            heads: [1, key_heads, 1, group],
            queries,
            keys,
            width,
            value_width,
            query: per_head(&self.operands[0], false),
            key: per_head(&self.operands[1], true),
            value: per_head(&self.operands[2], true),
            output: per_head(&results[0], false),
            scale: self.scale(),
            bias: self.bias.as_ref().map(|bias| per_head(bias, false)),
            shown: self.shown.as_ref().map(|flags| flags.tensor),
            causal: self.causal,
            softmax: self.softmax,
            kept: self.kept.as_ref().map(|flags| flags.tensor),
            kept_scale: KEPT_SCALE as f32,
        };
        let backward = Attention { output: per_head(&self.operands[3], false), ..forward };
        let gradients = [(0, self.scale()), (1, self.scale()), (2, 1.0)].map(|(which, scale)| {
            wanted[which].then(|| Gradient { target: per_head(&results[which + 1], false), scale })
        });
        let pool = Pool { threads, run: &|tasks, task| (0..tasks).rev().for_each(task) };
        // SAFETY: each tensor has its own mapping, which covers it.
        unsafe {
            kernels.attend(&forward, pool);
            kernels.attend_backward(&backward, &gradients, pool);
        }
        std::array::from_fn(|which| {
            let (result, sizes) = (&results[which], self.result_sizes()[which]);
            let mut gaps = result.all().iter().skip(sizes[2]).step_by(sizes[2] + 1);
            assert!(gaps.all(|gap| gap.is_nan()), "a gap was written");
            (which == 0 || wanted[which - 1]).then(|| positions(sizes).map(|at| result.get(at) as f32).collect())
        })
    }

    fn check(&self, rng: &mut Rng) {
        let (exact, wanted) = (self.exact(), [(); 3].map(|()| rng.u8(..8) > 0));
        // A score's rounding error, which grows with the largest that it can be, is a weight's relative error.
        let relative = f64::from(f32::EPSILON * (8.0 + 2.0 * self.scale() * self.sizes[4] as f32));
        // Later cases must not depend on how many instruction sets there are.
        let rng = &mut rng.fork();
        for kernels in Kernels::available() {
            let context = format!("{} on {:?}", kernels.name, self.sizes);
            let [alone, others @ ..] = [1, 3, 16].map(|threads| self.run(rng, kernels, threads, wanted));
            for (which, (found, exact)) in alone.iter().zip(&exact).enumerate() {
                let bound = relative * exact.iter().filter(|x| x.is_finite()).fold(1.0, |most, x| x.abs().max(most));
                for (at, (found, exact)) in found.iter().flatten().zip(exact).enumerate() {
                    let agrees = (f64::from(*found) - exact).abs() <= bound || found.is_nan() && exact.is_nan();
                    assert!(agrees, "result {which} at {at}: {found} for {exact}, {context}");
                }
            }
            let bits = |results: &[Option<Vec<f32>>; 4]| -> Vec<Option<u32>> {
                results.iter().flatten().flatten().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect()
            };
            assert!(others.iter().all(|other| bits(other) == bits(&alone)), "threads matter, {context}");
        }
    }
}

#[test]
fn small_and_odd_sizes() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..150 {
        let [queries, keys] = [(); 2].map(|()| if rng.bool() { rng.usize(..12) } else { rng.usize(..140) });
        let [width, value_width] = [(); 2].map(|()| if rng.bool() { 16 * rng.usize(1..7) } else { rng.usize(..40) });
        let sizes = [rng.usize(1..3), rng.usize(1..3), queries, keys, width, value_width];
        Case::new(&mut rng, sizes).check(&mut rng);
    }
}

#[test]
fn long_heads_are_cut_into_parts() {
    let mut rng = Rng::with_seed(2);
    for sizes in [[1, 1, 790, 450, 8, 12], [1, 2, 1170, 130, 16, 5], [7, 3, 100, 128, 32, 32]] {
        Case::new(&mut rng, sizes).check(&mut rng);
    }
}

#[test]
fn one_query_for_each_head() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..20 {
        let (width, value_width) = (16 * rng.usize(1..6), 16 * rng.usize(1..6));
        let sizes = [rng.usize(1..6), rng.usize(1..10), 1, rng.usize(1..400), width, value_width];
        Case::new(&mut rng, sizes).check(&mut rng);
    }
}

#[test]
fn nan_spreads_through_hidden_keys() {
    let mut rng = Rng::with_seed(4);
    for turn in 0..60 {
        let case = Case::new(&mut rng, [1, 1, 40, 90, 8, 8]);
        match (case.operands.get(turn % 5), &case.bias) {
            (Some(operand), _) => set(operand, [0, if matches!(turn % 5, 1 | 2) { 89 } else { 3 }, 2], f32::NAN),
            (None, Some(bias)) => set(bias, [0, 3, [0, 89][turn % 2]], f32::NAN),
            (None, None) => continue,
        }
        case.check(&mut rng);
    }
}

#[test]
fn rows_that_see_no_key() {
    let mut rng = Rng::with_seed(5);
    for _ in 0..20 {
        let case = Case::new(&mut rng, [1, 1, 40, 90, 8, 8]);
        let Some(bias) = &case.bias else { continue };
        (0..90).for_each(|key| set(bias, [0, 20, key], f32::NEG_INFINITY));
        case.check(&mut rng);
    }
}
