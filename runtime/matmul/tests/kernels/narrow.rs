//! Products of half types and bytes. The numbers are whole, or nearly so, which makes every sum exact.

use fastrand::Rng;
use stoker_matmul::{Axis, Convolution, Element, Kernels, Matrix, Narrow, Operand, Pool, Sums, Wanted};

use crate::fenced::{Fenced, positions};

/// Random elements that end at a fence, with their values.
struct Stored {
    _memory: Fenced,
    operand: Operand,
    values: Vec<i32>,
}

fn encoded(value: i32, element: Element) -> Vec<u8> {
    let bits = (value as f32).to_bits();
    match element {
        Element::F32 => bits.to_le_bytes().to_vec(),
        Element::F32AsBf16 => (value as f32 * 0.999).to_le_bytes().to_vec(),
        Element::Bf16 => bits.to_le_bytes()[2..].to_vec(),
        Element::F16 => {
            let magnitude = ((bits & 0x7fff_ffff) >> 13).saturating_sub((127 - 15) << 10);
            ((bits >> 16 & 0x8000 | magnitude) as u16).to_le_bytes().to_vec()
        }
        Element::I8 | Element::U8 => vec![value as u8],
    }
}

impl Stored {
    fn new(rng: &mut Rng, element: Element, sizes: [usize; 3], strides: [usize; 3], largest: i32) -> Stored {
        let length = 1 + (0..3).map(|dim| (sizes[dim] - 1) * strides[dim]).sum::<usize>();
        let least = if element == Element::U8 { 0 } else { -largest - 1 };
        let values: Vec<i32> = (0..length).map(|_| rng.i32(least..=largest)).collect();
        let bytes: Vec<u8> = values.iter().flat_map(|value| encoded(*value, element)).collect();
        let memory = Fenced::new(rng, [1, 1, bytes.len().div_ceil(4)], [0, 0, 1]);
        let data = memory.matrix.data.cast::<u8>().wrapping_add(bytes.len().next_multiple_of(4) - bytes.len());
        // SAFETY: the mapping has room for them.
        unsafe { data.cast_mut().copy_from(bytes.as_ptr(), bytes.len()) };
        let [batch, row, column] = strides.map(|stride| stride as isize);
        Stored { _memory: memory, operand: Operand { data, element, batch, row, column }, values }
    }

    fn matrices(rng: &mut Rng, element: Element, sizes @ [_, rows, columns]: [usize; 3], largest: i32) -> Stored {
        let gap = rng.choice([0, 0, 1, 4]).unwrap();
        let strides = match rng.u8(..9) {
            0..4 => [rows * (columns + gap), columns + gap, 1],
            4..8 => [columns * (rows + gap), 1, rows + gap],
            _ => [0, 2 * columns, 2],
        };
        Stored::new(rng, element, sizes, strides, largest)
    }

    fn at(&self, item: usize, row: usize, column: usize) -> i32 {
        let Operand { batch, row: down, column: across, .. } = self.operand;
        self.values[item * batch as usize + row * down as usize + column * across as usize]
    }
}

fn check(rng: &mut Rng, [batches, rows, columns, depth]: [usize; 4]) {
    let floats = Kernels::available().into_iter().map(|kernels| (kernels, Sums::Floats));
    for (kernels, sums) in floats.chain(Kernels::for_words()) {
        let all =
            [Element::I8, Element::U8, Element::Bf16, Element::Bf16, Element::F32AsBf16, Element::F16, Element::F32];
        let (elements, largest) = match sums {
            Sums::Integers => (&all[..1], 127),
            Sums::OfBf16 => (&all[..5], 30),
            Sums::Floats => (&all[..], 30),
        };
        let [left, right] = [[batches, rows, depth], [batches, depth, columns]].map(|sizes| {
            let element = *rng.choice(elements).unwrap();
            Stored::matrices(rng, element, sizes, largest)
        });
        let sum = |[item, row, column]: [usize; 3]| {
            let sum: i32 = (0..depth).map(|step| left.at(item, row, step) * right.at(item, step, column)).sum();
            if sums == Sums::Integers { sum as u32 } else { (sum as f32).to_bits() }
        };
        let wanted: Vec<u32> = positions([batches, rows, columns]).map(sum).collect();
        for threads in [1, 5] {
            let out = Fenced::new(rng, [batches, rows, columns], [rows * columns, columns, 1]);
            let (left, right) = (left.operand, right.operand);
            let product = Narrow { batches, rows, columns, depth, left, right, sums, out: out.matrix };
            // SAFETY: each matrix has its own mapping, which covers it.
            unsafe {
                kernels.multiply_narrow(&product, Pool { threads, run: &|tasks, task| (0..tasks).for_each(task) })
            };
            let bits = |sum: &f32| if sums == Sums::Integers || *sum != 0.0 { sum.to_bits() } else { 0 };
            assert!(out.all().iter().map(bits).eq(wanted.iter().copied()), "on {}: {product:?}", kernels.name);
        }
    }
}

#[test]
fn small_narrow_products() {
    let mut rng = Rng::with_seed(11);
    for _ in 0..400 {
        let mut size = || rng.choice([1, 2, 3, 6, 8, 13, 16, 32, 37, 64, 70]).unwrap();
        let sizes = [size() % 2 + 1, size(), size(), size()];
        check(&mut rng, sizes);
    }
}

#[test]
fn narrow_products_of_many_blocks() {
    let mut rng = Rng::with_seed(12);
    for sizes in [[1, 1, 70, 9001], [1, 5, 3300, 70], [1, 16, 150, 2100], [1, 53, 270, 1604], [1, 100, 1, 300]] {
        (0..4).for_each(|_| check(&mut rng, sizes));
    }
}

#[test]
fn convolutions_in_pairs_of_channels() {
    let mut rng = Rng::with_seed(13);
    let kinds = Kernels::for_words().into_iter().filter(|(_, sums)| *sums == Sums::OfBf16);
    for ((kernels, _), taps) in kinds.flat_map(|kind| [(kind, 1), (kind, 3)]) {
        let (side, inputs, outputs) = (6, 20, 19);
        let axis = Axis { input: side, output: side + 1 - taps, taps, stride: 1, padding: 0, dilation: 1 };
        let input = Stored::new(&mut rng, Element::Bf16, [side, side, inputs], [side * inputs, inputs, 1], 3);
        let patch = taps * taps * inputs;
        let weight = Stored::new(&mut rng, Element::Bf16, [outputs, taps * taps, inputs], [patch, inputs, 1], 3);
        let out = Fenced::new(&mut rng, [1, 1, axis.output * axis.output * outputs], [0, 0, 1]);
        let Matrix { data: output, .. } = out.matrix;
        let convolution = Convolution {
            images: 1,
            groups: 1,
            inputs: inputs / 2,
            outputs,
            axes: [axis; 2],
            deep: Axis::FLAT,
            deep_stride: 0,
            input: input.operand.data.cast_mut().cast(),
            output: output.cast_mut(),
            weight: weight.operand.data.cast_mut().cast(),
            weight_strides: [patch / 2, 1, taps * inputs / 2, inputs / 2].map(|stride| stride as isize),
            bias: None,
        };
        // SAFETY: each tensor has its own mapping, which covers it.
        unsafe { kernels.convolve(&convolution, Wanted::Output, Pool::SERIAL) };
        let sum = |[y, x, channel]: [usize; 3]| {
            let term = |[down, across, at]: [usize; 3]| {
                input.at(y + down, x + across, at) * weight.at(channel, down * taps + across, at)
            };
            positions([taps, taps, inputs]).map(term).sum::<i32>() as f32
        };
        assert_eq!(out.all(), positions([axis.output, axis.output, outputs]).map(sum).collect::<Vec<_>>());
    }
}
