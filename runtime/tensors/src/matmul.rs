//! Matrix products. Float32 runs on our own kernels. Doubles go directly when tiny, to MKL
//! where it takes the layout, and otherwise to ATen.

use std::ops::{Add, Mul};
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use stoker_ir::{DType, Device, program};
use stoker_matmul::{Kernels, Pool};
use stoker_torch::{Gemm, Tensor, Torch};

use crate::failure::Failure;
use crate::frame::Memory;
use crate::schedule::{Linker, Window, malformed};

/// Up to this many multiplications, calling a library costs more than doing them.
const DIRECT: i64 = 512;
/// Multiplications that pay for waking a thread.
const WORK_PER_THREAD: i64 = 256 << 10;

pub(crate) struct Product {
    left: Window,
    right: Window,
    addend: Option<Window>,
    out: Window,
    tuning: Option<u8>,
}

/// Strides count elements.
#[derive(Clone, Copy, PartialEq)]
struct Matrix {
    data: *mut u8,
    batch: i64,
    row: i64,
    column: i64,
}

#[derive(Clone, Copy)]
struct Operands {
    dtype: DType,
    batches: i64,
    rows: i64,
    columns: i64,
    depth: i64,
    left: Matrix,
    right: Matrix,
    addend: Option<Matrix>,
    out: Matrix,
}

// SAFETY: each task writes the matrices of its own batch items.
unsafe impl Sync for Operands {}

impl Matrix {
    fn of(memory: &Memory<'_>, window: &Window) -> Matrix {
        let data = memory.address(window);
        match *memory.strides(window) {
            [row, column] => Matrix { data, batch: 0, row, column },
            [batch, row, column] => Matrix { data, batch, row, column },
            _ => unreachable!("ranks are checked when linking"),
        }
    }

    fn at<T>(self, row: i64, column: i64) -> *mut T {
        self.data.cast::<T>().wrapping_offset((row * self.row + column * self.column) as isize)
    }

    /// Its pitch, and whether it is transposed, if BLAS can address it.
    fn pitch(self, rows: i64, columns: i64) -> Option<(i32, bool)> {
        let along = |(count, pitch): (i64, i64), (length, stride): (i64, i64)| {
            let pitch = if count == 1 { length } else { pitch };
            ((stride == 1 || length == 1) && pitch >= length).then(|| i32::try_from(pitch).ok())?
        };
        let (down, across) = ((rows, self.row), (columns, self.column));
        along(down, across).map(|pitch| (pitch, false)).or_else(|| along(across, down).map(|pitch| (pitch, true)))
    }
}

impl Operands {
    fn item(&self, index: i64) -> Operands {
        let step = |matrix: Matrix| {
            let offset = index * matrix.batch * self.dtype.bytes() as i64;
            Matrix { data: matrix.data.wrapping_offset(offset as isize), ..matrix }
        };
        let (left, right, out) = (step(self.left), step(self.right), step(self.out));
        Operands { batches: 1, left, right, addend: self.addend.map(step), out, ..*self }
    }

    unsafe fn directly<T: Copy + Default + Add<Output = T> + Mul<Output = T>>(&self) {
        for (row, column) in (0..self.rows).flat_map(|row| (0..self.columns).map(move |column| (row, column))) {
            // SAFETY: every index is within its matrix.
            unsafe {
                let term = |step| *self.left.at::<T>(row, step) * *self.right.at::<T>(step, column);
                let sum = (0..self.depth).fold(T::default(), |sum, step| sum + term(step));
                *self.out.at(row, column) = self.addend.map_or(sum, |addend| sum + *addend.at::<T>(row, column));
            }
        }
    }

    unsafe fn fill_with<T: Copy>(&self, addend: Matrix) {
        for row in 0..self.rows {
            // SAFETY: every index is within its matrix, and the two do not overlap.
            unsafe {
                if addend.column == 1 {
                    self.out.at::<T>(row, 0).copy_from_nonoverlapping(addend.at(row, 0), self.columns as usize);
                } else {
                    (0..self.columns).for_each(|column| *self.out.at::<T>(row, column) = *addend.at(row, column));
                }
            }
        }
    }

    fn as_float32(&self) -> stoker_matmul::Product {
        let matrix = |Matrix { data, batch, row, column }| stoker_matmul::Matrix {
            data: data.cast(),
            batch: batch as isize,
            row: row as isize,
            column: column as isize,
        };
        stoker_matmul::Product {
            batches: self.batches as usize,
            rows: self.rows as usize,
            columns: self.columns as usize,
            depth: self.depth as usize,
            left: matrix(self.left),
            right: matrix(self.right),
            addend: self.addend.map(matrix),
            out: matrix(self.out),
        }
    }

    fn as_gemm(&self) -> Option<Gemm> {
        let (left_pitch, left_transposed) = self.left.pitch(self.rows, self.depth)?;
        let (right_pitch, right_transposed) = self.right.pitch(self.depth, self.columns)?;
        Some(Gemm {
            dtype: self.dtype,
            rows: self.rows.try_into().ok()?,
            columns: self.columns.try_into().ok()?,
            depth: self.depth.try_into().ok()?,
            left: self.left.data,
            left_pitch,
            left_transposed,
            right: self.right.data,
            right_pitch,
            right_transposed,
            out: self.out.data,
            out_pitch: self.out.pitch(self.rows, self.columns).filter(|(_, transposed)| !transposed)?.0,
            accumulate: self.addend.is_some(),
        })
    }

    unsafe fn in_aten(&self, torch: &'static Torch) -> Option<()> {
        // SAFETY: the tensors do not outlive this call.
        let tensor = |matrix: Matrix, sizes: [i64; 2]| unsafe {
            Tensor::borrowing(torch, matrix.data, self.dtype, Device::Cpu, &sizes, &[matrix.row, matrix.column])
        };
        let (left, right) =
            (tensor(self.left, [self.rows, self.depth])?, tensor(self.right, [self.depth, self.columns])?);
        tensor(self.out, [self.rows, self.columns])?.set_to_product(&left, &right, self.addend.is_some())
    }

    /// Multiplies the first item of the batch. `None` if ATen ran out of memory.
    unsafe fn multiply_one(&self, torch: &'static Torch, threads: usize) -> Option<()> {
        let double = self.dtype == DType::F64;
        // SAFETY: the caller vouches for the memory, and the element type is the dtype's.
        unsafe {
            if self.rows * self.columns * self.depth <= DIRECT {
                if double {
                    self.directly::<f64>()
                } else {
                    self.directly::<f32>()
                }
                return Some(());
            }
            if let Some(addend) = self.addend.filter(|addend| addend.data != self.out.data) {
                if double { self.fill_with::<f64>(addend) } else { self.fill_with::<f32>(addend) }
            }
            match torch.blas().zip(self.as_gemm()) {
                Some((blas, gemm)) => blas.gemm(&gemm, threads),
                None => self.in_aten(torch)?,
            }
        }
        Some(())
    }

    /// # Safety
    /// Each matrix must lie in live memory, and `out` may overlap only an `addend` that equals it.
    unsafe fn multiply(&self, torch: &'static Torch, threads: usize, tuning: Option<u8>) -> Option<()> {
        if self.dtype == DType::F32 {
            let pool = Pool { threads, run: &|tasks, task| torch.parallel(tasks, task) };
            // SAFETY: the caller promises the same.
            unsafe { Kernels::best().multiply(&self.as_float32(), pool, tuning) };
            return Some(());
        }
        let work = self.batches * self.rows * self.columns * self.depth;
        let threads = (work / WORK_PER_THREAD).clamp(1, threads as i64);
        // SAFETY: the caller vouches for every item.
        let multiply = |index, threads| unsafe { self.item(index).multiply_one(torch, threads) };
        if threads == 1 || self.batches < threads {
            return (0..self.batches).try_for_each(|index| multiply(index, threads as usize));
        }
        let failed = AtomicBool::new(false);
        torch.parallel(self.batches as usize, &|index| {
            if multiply(index as i64, 1).is_none() {
                failed.store(true, Ordering::Relaxed);
            }
        });
        (!failed.into_inner()).then_some(())
    }
}

impl Product {
    pub fn link(product: &program::MatMul, linker: &mut Linker<'_>) -> PyResult<Product> {
        let program::MatMul { left, right, addend, out, tuning, .. } = product;
        let fits = |window: &program::Window| window.sizes.len() == out.sizes.len() && window.dtype == out.dtype;
        let supported = matches!((out.dtype, out.sizes.len()), (DType::F32 | DType::F64, 2 | 3));
        if !supported || ![left, right].into_iter().chain(addend).all(fits) {
            return Err(malformed("a matrix product has operands of the wrong rank or dtype"));
        }
        let addend = addend.as_ref().map(|addend| linker.window(addend));
        let [left, right, out] = [left, right, out].map(|window| linker.window(window));
        Ok(Product { left, right, addend, out, tuning: tuning.map(|tuning| tuning.0) })
    }

    /// `None` if its result is empty.
    #[inline]
    fn operands(&self, memory: &Memory<'_>) -> Option<Operands> {
        let (sizes, matrix) = (memory.sizes(&self.out), |window| Matrix::of(memory, window));
        if sizes.contains(&0) {
            return None;
        }
        let last = sizes.len() - 1;
        Some(Operands {
            dtype: self.out.dtype,
            batches: if last == 2 { sizes[0] } else { 1 },
            rows: sizes[last - 1],
            columns: sizes[last],
            depth: memory.sizes(&self.left)[last],
            left: matrix(&self.left),
            right: matrix(&self.right),
            addend: self.addend.as_ref().map(matrix),
            out: matrix(&self.out),
        })
    }

    /// `None` also if it has been tuned to another method than a layer's.
    pub fn in_float32(&self, memory: &Memory<'_>) -> Option<stoker_matmul::Product> {
        let operands =
            self.operands(memory).filter(|operands| operands.dtype == DType::F32 && self.tuning.is_none())?;
        Some(operands.as_float32())
    }

    #[inline]
    pub fn run(&self, memory: &Memory<'_>) -> Result<(), Failure> {
        let Some(operands) = self.operands(memory) else { return Ok(()) };
        // SAFETY: this is what `program::MatMul` promises.
        unsafe { operands.multiply(memory.torch, memory.threads, self.tuning) }.ok_or(Failure::OutOfMemory)
    }
}
