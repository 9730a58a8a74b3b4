//! Packed weights and epilogues, on layers that the other tests make.

use std::ops::Range;
use std::sync::Mutex;

use fastrand::Rng;
use stoker_matmul::{Epilogue, Kernels, Layer, Pool};

use crate::fenced::Fenced;

/// `out` is the layer's output. `plain` has the bits that it gets without packed weights.
pub fn check_layer(
    rng: &mut Rng,
    kernels: &Kernels,
    layer: &Layer<'_>,
    out: &Fenced,
    is_right: &dyn Fn(&[f32]) -> bool,
    plain: Option<&[f32]>,
) {
    let length = out.all().len();
    // SAFETY: the output has this many floats.
    let clear = || unsafe { out.matrix.data.cast_mut().write_bytes(0xff, length) };
    let pool = |threads| Pool { threads, run: &|tasks, task| (0..tasks).rev().for_each(task) };
    // SAFETY: the caller's tensors cover the layer, here and below.
    let packed = unsafe { kernels.pack_weights(layer) };
    let frozen = [1, 3, 16].map(|threads| {
        clear();
        // SAFETY: as above.
        unsafe { kernels.run_packed(layer, &packed, pool(threads)) };
        out.all().to_vec()
    });
    assert!(is_right(&frozen[0]), "{}: {layer:?}", kernels.name);
    assert!(frozen[0] == frozen[1] && frozen[0] == frozen[2], "threads changed the result of {layer:?}");

    for (packed, wanted) in [(Some(&packed), Some(&frozen[0][..])), (None, plain)] {
        let Some(wanted) = wanted else { continue };
        for threads in [1, 3] {
            let (elements_per_point, kept) = (rng.choice([1, 24, 72, 100, 1024]).unwrap(), rng.bool());
            let seen = Mutex::new(vec![None; length]);
            let run = |points: Range<usize>, start: *const f32| {
                let mut seen = seen.lock().unwrap();
                for element in points.start * elements_per_point..length.min(points.end * elements_per_point) {
                    // SAFETY: these points' elements are what an epilogue is given.
                    assert!(seen[element].replace(unsafe { *start.wrapping_add(element) }).is_none());
                }
            };
            let points = length.div_ceil(elements_per_point);
            let epilogue = Epilogue { points, elements_per_point, kept, target: Some(64), cost: 0, run: &run };
            clear();
            // SAFETY: as above.
            let ran = unsafe { kernels.run_with_epilogue(layer, packed, pool(threads), &epilogue, None) };
            let seen = seen.into_inner().unwrap();
            assert!(seen.into_iter().eq(wanted.iter().map(|value| ran.then_some(*value))), "{layer:?}");
            assert!(if ran && kept { out.all() == wanted } else { out.all().iter().all(|value| value.is_nan()) });
        }
    }
}
