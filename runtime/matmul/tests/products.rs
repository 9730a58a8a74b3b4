//! Random products of every layout, on each instruction set that this processor has, against sums in `f64`.
#![allow(unsafe_code, reason = "products take raw pointers")]

use std::sync::Mutex;

use fastrand::Rng;
use stoker_matmul::{Block, Kernels, Matrix, Pool, Product};

const PAGE: usize = 64 << 10;

/// A batch of matrices that ends at a page that may not be touched. Gaps between its elements hold NaN.
struct Fenced {
    mapping: *mut libc::c_void,
    mapped_bytes: usize,
    length: usize,
    sizes: [usize; 3],
    matrix: Matrix,
}

impl Fenced {
    fn new(rng: &mut Rng, sizes: [usize; 3], strides: [usize; 3]) -> Fenced {
        let span = || 1 + sizes.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>();
        let length = if sizes.contains(&0) { 0 } else { span() };
        let usable = (4 * length).next_multiple_of(PAGE);
        let [batch, row, column] = strides.map(|stride| stride as isize);
        // SAFETY: the mapping is new, and all that is written lies before its last page.
        unsafe {
            let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let mapping = libc::mmap(std::ptr::null_mut(), usable + PAGE, access, kind, -1, 0);
            assert_eq!(libc::mprotect(mapping.byte_add(usable), PAGE, libc::PROT_NONE), 0);
            let data = mapping.byte_add(usable).cast::<f32>().sub(length);
            std::slice::from_raw_parts_mut(data, length).fill(f32::NAN);
            let fenced = Fenced {
                mapping,
                mapped_bytes: usable + PAGE,
                length,
                sizes,
                matrix: Matrix { data, batch, row, column },
            };
            positions(sizes).for_each(|at| *data.add(fenced.offset(at)) = 2.0 * rng.f32() - 1.0);
            fenced
        }
    }

    fn any_layout(rng: &mut Rng, sizes: [usize; 3]) -> Fenced {
        let ([_, rows, columns], gap) = (sizes, rng.usize(..2) * rng.usize(..20));
        let (row, column) = match rng.u8(..12) {
            0 => (0, 1),
            1 => (1, 0),
            2 => (2 * columns + gap, 2),
            3..8 => (1, rows + gap),
            _ => (columns + gap, 1),
        };
        let batch = if rng.u8(..4) == 0 { 0 } else { rows * row + columns * column };
        Fenced::new(rng, sizes, [batch, row, column])
    }

    fn offset(&self, [item, row, column]: [usize; 3]) -> usize {
        item * self.matrix.batch as usize + row * self.matrix.row as usize + column * self.matrix.column as usize
    }

    fn all(&self) -> &[f32] {
        // SAFETY: these floats were written in `new`.
        unsafe { std::slice::from_raw_parts(self.matrix.data, self.length) }
    }

    fn get(&self, at: [usize; 3]) -> f64 {
        self.all()[self.offset(at)].into()
    }

    fn duplicate(&self) -> Fenced {
        let strides = [self.matrix.batch, self.matrix.row, self.matrix.column].map(|stride| stride as usize);
        let copy = Fenced::new(&mut Rng::with_seed(0), self.sizes, strides);
        // SAFETY: the two have one length.
        unsafe { copy.matrix.data.cast_mut().copy_from(self.matrix.data, self.length) };
        copy
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: nothing uses the mapping any more.
        unsafe { libc::munmap(self.mapping, self.mapped_bytes) };
    }
}

fn positions([items, rows, columns]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..items).flat_map(move |item| (0..rows).flat_map(move |row| (0..columns).map(move |column| [item, row, column])))
}

fn check(rng: &mut Rng, [batches, rows, columns, depth]: [usize; 4]) {
    let (sizes, pitch) = ([batches, rows, columns], columns + rng.usize(..2) * 3);
    let (left, right) =
        (Fenced::any_layout(rng, [batches, rows, depth]), Fenced::any_layout(rng, [batches, depth, columns]));
    let (before, separate) = (Fenced::new(rng, sizes, [rows * pitch, pitch, 1]), Fenced::any_layout(rng, sizes));
    let (has_addend, in_place) = (rng.u8(..3) > 0, rng.u8(..3) == 0);
    let addend = if in_place { &before } else { &separate };
    // Each with the textbook bound on its rounding error. No chain of additions is as long as 600.
    let exact = |at @ [item, row, column]: [usize; 3]| {
        let terms = (0..depth).map(|step| left.get([item, row, step]) * right.get([item, step, column]));
        let terms = terms.chain(has_addend.then(|| addend.get(at)));
        let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
        (sum, size * 6e-8 * (depth + 2).min(600) as f64)
    };
    let wanted: Vec<(f64, f64)> = positions(sizes).map(exact).collect();

    for kernels in Kernels::available() {
        let results = [1, 3, 16].map(|threads| {
            let out = before.duplicate();
            let addend = has_addend.then_some(if in_place { out.matrix } else { separate.matrix });
            let product = Product {
                batches,
                rows,
                columns,
                depth,
                left: left.matrix,
                right: right.matrix,
                addend,
                out: out.matrix,
            };
            let (seen, product) = (Mutex::new(Vec::new()), &product);
            let epilogue = |block: Block| {
                let part = [1, block.rows.len(), block.columns.len()];
                for [_, row, column] in positions(part) {
                    let at = [block.item, block.rows.start + row, block.columns.start + column];
                    let offset = (at[0] * rows + at[1]) * pitch + at[2];
                    // SAFETY: a block lies within the output.
                    seen.lock().unwrap().push((at, unsafe { *product.out.data.add(offset) }));
                }
            };
            let pool = Pool { threads, run: &|tasks, task| (0..tasks).rev().for_each(task) };
            // SAFETY: each matrix has its own mapping, which covers it.
            unsafe { kernels.multiply(product, pool, Some(&epilogue)) };

            let context = format!("{} on {threads} threads: {product:?}", kernels.name);
            for (at, (wanted, bound)) in positions(sizes).zip(&wanted) {
                assert!((out.get(at) - wanted).abs() <= *bound, "{at:?}, {context}");
            }
            assert_eq!(out.all().iter().filter(|value| !value.is_nan()).count(), wanted.len(), "gaps, {context}");
            let mut seen = seen.into_inner().unwrap();
            seen.sort_by_key(|(at, _)| *at);
            assert!(seen.into_iter().eq(positions(sizes).map(|at| (at, out.get(at) as f32))), "epilogue, {context}");
            positions(sizes).map(|at| out.get(at)).collect::<Vec<_>>()
        });
        assert!(results[0] == results[1] && results[0] == results[2], "threads changed the result of {sizes:?}");
    }
}

#[test]
fn small_and_empty_products() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..1500 {
        let mut size = || rng.choice([0, 1, 1, 2, 3, 4, 6, 7, 8, 13, 16, 17, 32, 49, 64, 70]).unwrap();
        let sizes = [size() % 3 + 1, size(), size(), size()];
        check(&mut rng, sizes);
    }
}

#[test]
fn products_of_many_blocks() {
    let mut rng = Rng::with_seed(2);
    let shapes = [
        [1, 101, 403, 530],
        [1, 1, 1100, 700],
        [1, 5, 900, 300],
        [1, 1300, 1, 600],
        [1, 700, 3, 400],
        [1, 2, 7, 9000],
        [1, 30, 500, 600],
        [1, 64, 2100, 260],
        [7, 48, 200, 200],
    ];
    for sizes in shapes {
        (0..6).for_each(|_| check(&mut rng, sizes));
    }
}
