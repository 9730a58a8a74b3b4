//! Each instruction set's vector type, and the table of microkernels that is built from it.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod sse2;

use std::sync::LazyLock;

use crate::Matrix;
use crate::ahead::Ahead;
use crate::convolution::{Depthwise, Filter, Patches};
use crate::dots::{Dots, STREAMS};
use crate::microkernels::{ROWS, Tile};
use crate::narrow::words::{Conversion, Format};
use crate::packing::Panels;

/// A register of floats. Every method needs its instruction set, and pointers to the lanes that it touches.
pub trait Vector: Copy {
    const LANES: usize;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// At least one. The other lanes are zero.
    unsafe fn load_first(from: *const f32, lanes: usize) -> Self;
    unsafe fn store_first(self, to: *mut f32, lanes: usize);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Lanes of the two in turn: their first halves, and their second halves.
    unsafe fn interleave(self, other: Self) -> (Self, Self);
    /// The first lanes get the sum of each vector's lanes, each added in the same order.
    unsafe fn sum_each(vectors: [Self; STREAMS]) -> Self;

    /// `None` where the instruction set cannot widen float16.
    #[inline(always)]
    unsafe fn load_f16(_from: *const u16) -> Option<Self> {
        None
    }

    /// `N` is the number of lanes.
    #[inline(always)]
    unsafe fn transpose<const N: usize>(square: &mut [Self; N]) {
        // Each round rotates the bits of an element's position by one, so these swap its row and column.
        for _ in 0..N.ilog2() {
            let before = *square;
            for pair in 0..N / 2 {
                // SAFETY: the caller has the instruction set.
                (square[2 * pair], square[2 * pair + 1]) = unsafe { before[pair].interleave(before[pair + N / 2]) };
            }
        }
    }
}

type Outer = unsafe fn(&Tile, &mut [Ahead; 2]);

/// The microkernels of one instruction set that this processor has.
pub struct Kernels {
    pub name: &'static str,
    pub(crate) lanes: usize,
    /// What `outer` multiplies.
    pub(crate) format: Format,
    /// The most depth and the most floats in a packed block of `right`.
    pub(crate) block_depth: usize,
    pub(crate) block_floats: usize,
    /// By vectors and then rows, each less one.
    pub(crate) outer: &'static [[Outer; ROWS]],
    pub(crate) attention: &'static crate::attention::routines::Routines,
    pub(crate) pack: unsafe fn(Matrix, usize, Panels),
    pub(crate) transpose: unsafe fn(Matrix, Matrix, usize, usize, Option<Matrix>),
    pub(crate) convert: unsafe fn(&Conversion),
    pub(crate) dots: unsafe fn(&Dots),
    pub(crate) gather_patches: unsafe fn(&Patches<'_>),
    pub(crate) scatter_patches: unsafe fn(&Patches<'_>),
    pub(crate) depthwise: unsafe fn(&Depthwise<'_>),
    pub(crate) filter: unsafe fn(&Filter<'_>),
}

impl Kernels {
    /// The fastest first.
    pub fn available() -> Vec<&'static Kernels> {
        #[cfg(target_arch = "x86_64")]
        let known = [
            (&avx512::KERNELS, is_x86_feature_detected!("avx512f")),
            (&avx2::KERNELS, avx2::is_present()),
            (&sse2::KERNELS, true),
        ];
        #[cfg(target_arch = "aarch64")]
        let known = [(&neon::KERNELS, true)];
        known.into_iter().filter_map(|(kernels, present)| present.then_some(kernels)).collect()
    }

    /// Every set of kernels for words that can run here, emulated ones included.
    #[cfg(feature = "emulation")]
    pub fn for_words() -> Vec<(&'static Kernels, crate::Sums)> {
        let (mut pairs, mut bytes) = (Vec::from_iter(bf16_pairs()), integers());
        #[cfg(target_arch = "x86_64")]
        if avx2::is_present() {
            pairs.push(&avx2::emulated::BF16_PAIRS);
            bytes.push(&avx2::emulated::I8_QUADS);
        }
        let pairs = pairs.into_iter().map(|kernels| (kernels, crate::Sums::OfBf16));
        pairs.chain(bytes.into_iter().map(|kernels| (kernels, crate::Sums::Integers))).collect()
    }

    pub fn best() -> &'static Kernels {
        static BEST: LazyLock<&Kernels> = LazyLock::new(|| Kernels::available()[0]);
        &BEST
    }

    /// Columns in a full tile.
    pub(crate) fn panel_width(&self) -> usize {
        self.outer.len() * self.lanes
    }

    /// A single narrow panel is packed without gaps.
    pub(crate) fn width_for(&self, columns: usize) -> usize {
        self.panel_width().min(columns.max(1).next_multiple_of(self.lanes))
    }
}

/// The kernels for pairs of bfloat16 that this processor runs faster than those for floats.
pub fn bf16_pairs() -> Option<&'static Kernels> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a") {
        // Only AMD's processors have SSE4a.
        return Some(&avx512::BF16_PAIRS);
    }
    None
}

/// The kernels for bytes that this processor has, the fastest first.
pub fn integers() -> Vec<&'static Kernels> {
    #[cfg(target_arch = "x86_64")]
    let known = [(&avx512::I8_QUADS, is_x86_feature_detected!("avx512vnni")), (&avx2::I16_PAIRS, avx2::is_present())];
    #[cfg(target_arch = "aarch64")]
    let known: [(&Kernels, bool); 0] = [];
    known.into_iter().filter_map(|(kernels, present)| present.then_some(kernels)).collect()
}

/// Whether the processor has Intel's tiles for bfloat16 and bytes, which only the library's kernels use.
pub fn has_amx() -> bool {
    let flags = || std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    static HAS_AMX: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *HAS_AMX.get_or_init(|| flags().contains(" amx_bf16"))
}

/// Into the second-level cache. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Defines `KERNELS`, compiling each generic microkernel for one instruction set.
macro_rules! kernels {
    ($name:literal, $features:literal, $vector:ty, vectors $($vectors:literal)+,
     block depth $block_depth:expr, block bytes $block_bytes:expr) => {
        use $crate::convolution::{Depthwise, Filter, Patches};
        use $crate::microkernels::{self, Tile};
        use $crate::packing::{self, Panels};
        use $crate::{Kernels, Matrix};

        const LANES: usize = <$vector>::LANES;

        #[target_feature(enable = $features)]
        unsafe fn outer<const R: usize, const W: usize>(tile: &Tile, ahead: &mut [$crate::ahead::Ahead; 2]) {
            // SAFETY: the caller's promises are passed on.
            unsafe { microkernels::outer::<$vector, R, W>(tile, ahead) }
        }

        #[target_feature(enable = $features)]
        unsafe fn pack(source: Matrix, columns: usize, panels: Panels) {
            // SAFETY: the caller's promises are passed on.
            unsafe { packing::pack::<$vector, LANES>(source, columns, panels) }
        }

        #[target_feature(enable = $features)]
        unsafe fn transpose(source: Matrix, target: Matrix, rows: usize, columns: usize, addend: Option<Matrix>) {
            // SAFETY: the caller's promises are passed on.
            unsafe { packing::transpose::<$vector, LANES>(source, target, rows, columns, false, addend) }
        }

        #[target_feature(enable = $features)]
        unsafe fn convert(block: &$crate::narrow::words::Conversion) {
            // SAFETY: the caller's promises are passed on.
            unsafe { block.run::<$vector>() }
        }

        #[target_feature(enable = $features)]
        unsafe fn dots(dots: &$crate::dots::Dots) {
            // SAFETY: the caller's promises are passed on.
            unsafe { dots.run::<$vector>() }
        }

        #[target_feature(enable = $features)]
        unsafe fn move_patches<const SCATTER: bool>(patches: &Patches<'_>) {
            // SAFETY: the caller's promises are passed on.
            unsafe { patches.run::<$vector, SCATTER>() }
        }

        #[target_feature(enable = $features)]
        unsafe fn depthwise(part: &Depthwise<'_>) {
            // SAFETY: the caller's promises are passed on.
            unsafe { part.run::<$vector>() }
        }

        #[target_feature(enable = $features)]
        unsafe fn filter(part: &Filter<'_>) {
            // SAFETY: the caller's promises are passed on.
            unsafe { part.run::<$vector>() }
        }

        pub static KERNELS: Kernels = Kernels {
            name: $name,
            lanes: LANES,
            format: $crate::narrow::words::Format::Float,
            block_depth: $block_depth,
            block_floats: $block_bytes / size_of::<f32>(),
            outer: &[$([
                outer::<1, $vectors>, outer::<2, $vectors>, outer::<3, $vectors>,
                outer::<4, $vectors>, outer::<5, $vectors>, outer::<6, $vectors>,
            ]),+],
            attention: &$crate::attention::routines::routines!($features, $vector, [$($vectors),+].len()),
            pack,
            transpose,
            convert,
            dots,
            gather_patches: move_patches::<false>,
            scatter_patches: move_patches::<true>,
            depthwise,
            filter,
        };
    };
}
use kernels;
