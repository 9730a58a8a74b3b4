//! MKL's matrix products, which x86 builds of torch export.

use stoker_ir::DType;

use crate::symbols::Loaded;

/// The Fortran interface takes everything by address, so one type serves both precisions.
type Routine = unsafe extern "C" fn(
    *const u8,
    *const u8,
    *const i32,
    *const i32,
    *const i32,
    *const u8,
    *const u8,
    *const i32,
    *const u8,
    *const i32,
    *const u8,
    *mut u8,
    *const i32,
);

pub struct Blas {
    single: Routine,
    double: Routine,
    set_local_threads: unsafe extern "C" fn(i32) -> i32,
}

/// `out = left @ right`, plus `out` if `accumulate`. Matrices are row-major unless marked as transposed.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub dtype: DType,
    pub rows: i32,
    pub columns: i32,
    pub depth: i32,
    pub left: *const u8,
    pub left_pitch: i32,
    pub left_transposed: bool,
    pub right: *const u8,
    pub right_pitch: i32,
    pub right_transposed: bool,
    pub out: *mut u8,
    pub out_pitch: i32,
    pub accumulate: bool,
}

impl Blas {
    pub(crate) fn find(library: Loaded) -> Option<Blas> {
        // SAFETY: these are MKL's documented signatures, with 32-bit integers as torch links it.
        unsafe {
            Some(Blas {
                single: library.function("sgemm_")?,
                double: library.function("dgemm_")?,
                set_local_threads: library.function("MKL_Set_Num_Threads_Local")?,
            })
        }
    }

    /// Runs on at most `threads` threads.
    ///
    /// # Safety
    /// The dtype is `F32` or `F64`, each pitch is at least its row's length, and the memory covers the matrices.
    pub unsafe fn gemm(&self, gemm: &Gemm, threads: usize) {
        let letter = |transposed| if transposed { b'T' } else { b'N' };
        let (singles, doubles) = ([0f32, 1.0], [0f64, 1.0]);
        let (routine, factors): (_, [*const u8; 2]) = match gemm.dtype {
            DType::F64 => (self.double, doubles.each_ref().map(|factor| std::ptr::from_ref(factor).cast())),
            _ => (self.single, singles.each_ref().map(|factor| std::ptr::from_ref(factor).cast())),
        };
        // SAFETY: the caller vouches for the operands. BLAS is column-major, so it computes the transpose.
        unsafe {
            let before = (self.set_local_threads)(threads as i32);
            routine(
                &letter(gemm.right_transposed),
                &letter(gemm.left_transposed),
                &gemm.columns,
                &gemm.rows,
                &gemm.depth,
                factors[1],
                gemm.right,
                &gemm.right_pitch,
                gemm.left,
                &gemm.left_pitch,
                factors[usize::from(gemm.accumulate)],
                gemm.out,
                &gemm.out_pitch,
            );
            (self.set_local_threads)(before);
        }
    }
}
