//! Random products of every layout.

use fastrand::Rng;
use stoker_matmul::{Kernels, Pool, Product};

use crate::fenced::{Fenced, positions};
use crate::layers::check_layer;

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
        // Some of these suit no product, and some not this one.
        let tuning = rng.bool().then(|| rng.u8(..12));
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
            let product = &product;
            let pool = Pool { threads, run: &|tasks, task| (0..tasks).rev().for_each(task) };
            // SAFETY: each matrix has its own mapping, which covers it.
            unsafe { kernels.multiply(product, pool, tuning) };

            let context = format!("{} on {threads} threads: {product:?}", kernels.name);
            for (at, (wanted, bound)) in positions(sizes).zip(&wanted) {
                assert!((out.get(at) - wanted).abs() <= *bound, "{at:?}, {context}");
            }
            assert_eq!(out.all().iter().filter(|value| !value.is_nan()).count(), wanted.len(), "gaps, {context}");
            if let Some(layer) = kernels.product_layer(product).filter(|_| threads == 1 && pitch == columns) {
                let copy = out.duplicate();
                let close = |found: &[f32]| {
                    found
                        .iter()
                        .zip(&wanted)
                        .all(|(found, (wanted, bound))| (f64::from(*found) - wanted).abs() <= *bound)
                };
                check_layer(rng, kernels, &layer, &out, &close, tuning.is_none().then_some(copy.all()));
                return positions(sizes).map(|at| copy.get(at)).collect();
            }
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
        [1, 1900, 24, 16],
        [1, 700, 77, 530],
    ];
    for sizes in shapes {
        (0..6).for_each(|_| check(&mut rng, sizes));
    }
}
