//! Matrix products. Float32 runs on our own kernels. Doubles go to the host unless they are tiny.

use std::sync::atomic::{AtomicBool, Ordering};

use stoker_ir::{DType, program};
use stoker_matmul::{Kernels, Pool};

use crate::halt::{Halt, malformed};
use crate::{Host, Memory};
use crate::{Linker, Window};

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
pub struct Matrix {
    pub data: *mut u8,
    pub batch: i64,
    pub row: i64,
    pub column: i64,
}

#[derive(Clone, Copy)]
pub struct Operands {
    pub dtype: DType,
    pub batches: i64,
    pub rows: i64,
    pub columns: i64,
    pub depth: i64,
    pub left: Matrix,
    pub right: Matrix,
    pub addend: Option<Matrix>,
    pub out: Matrix,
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

    fn at(self, row: i64, column: i64) -> *mut f64 {
        self.data.cast::<f64>().wrapping_offset((row * self.row + column * self.column) as isize)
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

    unsafe fn directly(&self) {
        for (row, column) in (0..self.rows).flat_map(|row| (0..self.columns).map(move |column| (row, column))) {
            // SAFETY: every index is within its matrix.
            unsafe {
                let term = |step| *self.left.at(row, step) * *self.right.at(step, column);
                let sum = (0..self.depth).fold(0.0, |sum, step| sum + term(step));
                *self.out.at(row, column) = self.addend.map_or(sum, |addend| sum + *addend.at(row, column));
            }
        }
    }

    unsafe fn fill_with(&self, addend: Matrix) {
        for row in 0..self.rows {
            // SAFETY: every index is within its matrix, and the two do not overlap.
            unsafe {
                if addend.column == 1 {
                    self.out.at(row, 0).copy_from_nonoverlapping(addend.at(row, 0), self.columns as usize);
                } else {
                    (0..self.columns).for_each(|column| *self.out.at(row, column) = *addend.at(row, column));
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

    /// Multiplies the first item of a batch of doubles. `None` if the host ran out of memory.
    unsafe fn multiply_one(&self, host: &dyn Host, threads: usize) -> Option<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            if self.rows * self.columns * self.depth <= DIRECT {
                self.directly();
                return Some(());
            }
            if let Some(addend) = self.addend.filter(|addend| addend.data != self.out.data) {
                self.fill_with(addend);
            }
            host.multiply_doubles(self, threads)
        }
    }

    /// # Safety
    /// Each matrix must lie in live memory, and `out` may overlap only an `addend` that equals it.
    unsafe fn multiply(&self, host: &dyn Host, threads: usize, tuning: Option<u8>) -> Option<()> {
        if self.dtype == DType::F32 {
            let pool = Pool { threads, run: &|tasks, task| host.parallel(tasks, task) };
            // SAFETY: the caller promises the same.
            unsafe { Kernels::best().multiply(&self.as_float32(), pool, tuning) };
            return Some(());
        }
        let work = self.batches * self.rows * self.columns * self.depth;
        let threads = (work / WORK_PER_THREAD).clamp(1, threads as i64);
        // SAFETY: the caller vouches for every item.
        let multiply = |index, threads| unsafe { self.item(index).multiply_one(host, threads) };
        if threads == 1 || self.batches < threads {
            return (0..self.batches).try_for_each(|index| multiply(index, threads as usize));
        }
        let failed = AtomicBool::new(false);
        host.parallel(self.batches as usize, &|index| {
            if multiply(index as i64, 1).is_none() {
                failed.store(true, Ordering::Relaxed);
            }
        });
        (!failed.into_inner()).then_some(())
    }
}

impl Product {
    pub fn link(product: &program::MatMul, linker: &mut Linker<'_>) -> Result<Product, Halt> {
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
    pub fn run(&self, memory: &Memory<'_>) -> Result<(), Halt> {
        let Some(operands) = self.operands(memory) else { return Ok(()) };
        // SAFETY: this is what `program::MatMul` promises.
        unsafe { operands.multiply(memory.host, memory.threads, self.tuning) }.ok_or(Halt::OutOfMemory)
    }
}
