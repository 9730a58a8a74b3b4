//! Matrix products whose operands are half types or bytes.

use stoker_ir::{DType, program};
use stoker_matmul::{Element, Kernels, Matrix, Narrow, Operand, Pool, Sums};

use crate::Memory;
use crate::halt::{Halt, malformed};
use crate::{Linker, Window};

/// Up to this many rows are faster as dot products.
const FEW_ROWS: usize = 8;

pub(crate) struct NarrowProduct {
    operands: [(Window, Element); 2],
    out: Window,
    sums: Sums,
    pub kernels: &'static Kernels,
}

fn element(stored: DType, precision: DType) -> Option<Element> {
    Some(match (stored, precision) {
        (DType::I8, _) => Element::I8,
        (_, DType::I8) => return None,
        (DType::U8, _) => Element::U8,
        (DType::F32, DType::F32) => Element::F32,
        (DType::F32, DType::BF16) => Element::F32AsBf16,
        (DType::BF16, DType::BF16 | DType::F32) => Element::Bf16,
        (DType::F16, DType::F16 | DType::F32) => Element::F16,
        _ => return None,
    })
}

fn operand(memory: &Memory<'_>, window: &Window, element: Element) -> Operand {
    let (batch, row, column) = match *memory.strides(window) {
        [row, column] => (0, row, column),
        [batch, row, column] => (batch, row, column),
        _ => unreachable!("ranks are checked when linking"),
    };
    Operand { data: memory.address(window), element, batch: batch as isize, row: row as isize, column: column as isize }
}

impl NarrowProduct {
    pub fn link(product: &program::MatMul, linker: &mut Linker<'_>) -> Result<NarrowProduct, Halt> {
        let program::MatMul { left, right, addend, out, precision, .. } = product;
        let mut link = || {
            let sums = match (precision, out.dtype) {
                (DType::BF16, DType::F32) => Sums::OfBf16,
                (DType::F32 | DType::F16, DType::F32) => Sums::Floats,
                (DType::I8, DType::I32) => Sums::Integers,
                _ => return None,
            };
            let rank = Some(out.sizes.len()).filter(|rank| (2..=3).contains(rank) && addend.is_none())?;
            let [left, right] = [left, right].map(|window| {
                element(window.dtype, *precision)
                    .filter(|_| window.sizes.len() == rank)
                    .map(|it| (linker.window(window), it))
            });
            Some(NarrowProduct {
                operands: [left?, right?],
                out: linker.window(out),
                sums,
                kernels: Kernels::for_sums(sums)?,
            })
        };
        link().ok_or_else(|| malformed("a matrix product has operands of the wrong rank or dtype"))
    }

    fn operands(&self, memory: &Memory<'_>) -> Narrow {
        let (sizes, last) = (memory.sizes(&self.out), memory.sizes(&self.out).len() - 1);
        let [left, right] = self.operands.each_ref().map(|(window, element)| operand(memory, window, *element));
        let Operand { data, batch, row, column, .. } = operand(memory, &self.out, Element::F32);
        Narrow {
            batches: if last == 2 { sizes[0] as usize } else { 1 },
            rows: sizes[last - 1] as usize,
            columns: sizes[last] as usize,
            depth: memory.sizes(&self.operands[0].0)[last] as usize,
            left,
            right,
            sums: self.sums,
            out: Matrix { data: data.cast(), batch, row, column },
        }
    }

    /// The same as a product of words, which can then have an epilogue or packed weights.
    pub fn in_pairs(&self, memory: &Memory<'_>) -> Option<stoker_matmul::Product> {
        let Narrow { batches, rows, columns, depth, left, right, out, .. } = self.operands(memory);
        Kernels::for_bf16_pairs().filter(|_| self.sums == Sums::OfBf16 && rows > FEW_ROWS && columns > 0)?;
        let pairs = |operand: Operand| operand.as_words(depth).filter(|_| operand.element == Element::Bf16);
        let (left, right) = (pairs(left)?, pairs(Operand { row: right.column, column: right.row, ..right })?);
        let right = Matrix { row: right.column, column: right.row, ..right };
        Some(stoker_matmul::Product { batches, rows, columns, depth: depth / 2, left, right, addend: None, out })
    }

    pub fn run(&self, memory: &Memory<'_>) {
        let pool = Pool { threads: memory.threads, run: &|tasks, task| memory.host.parallel(tasks, task) };
        // SAFETY: this is what `program::MatMul` promises, and the kernels were chosen for these sums.
        unsafe { self.kernels.multiply_narrow(&self.operands(memory), pool) };
    }
}
