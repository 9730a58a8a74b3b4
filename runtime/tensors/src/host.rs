//! torch, as the executor sees it.

use stoker_executor::{Draw, Host, Matrix, Operands, Owners};
use stoker_ir::{DType, Device};
use stoker_torch::{Bernoulli, Gemm, Tensor, Torch};

pub(crate) struct Libtorch(pub &'static Torch);

impl Host for Libtorch {
    fn threads(&self) -> usize {
        self.0.threads()
    }

    fn parallel(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        self.0.parallel(tasks, task);
    }

    /// On MKL where it takes the layout, and otherwise on ATen.
    unsafe fn multiply_doubles(&self, operands: &Operands, threads: usize) -> Option<()> {
        if let Some((blas, gemm)) = self.0.blas().zip(as_gemm(operands)) {
            // SAFETY: the caller vouches for the memory, and the pitches have been checked.
            unsafe { blas.gemm(&gemm, threads) };
            return Some(());
        }
        let Operands { dtype, rows, columns, depth, left, right, addend, out, .. } = *operands;
        // SAFETY: the tensors do not outlive this call.
        let tensor = |matrix: Matrix, sizes: [i64; 2]| unsafe {
            Tensor::borrowing(self.0, matrix.data, dtype, Device::Cpu, &sizes, &[matrix.row, matrix.column])
        };
        let (left, right) = (tensor(left, [rows, depth])?, tensor(right, [depth, columns])?);
        tensor(out, [rows, columns])?.set_to_product(&left, &right, addend.is_some())
    }

    fn cuda_stream(&self, device: u8) -> Option<usize> {
        self.0.cuda_stream(device)
    }
}

/// A matrix's pitch, and whether it is transposed, if BLAS can address it.
fn pitch(matrix: Matrix, rows: i64, columns: i64) -> Option<(i32, bool)> {
    let along = |(count, pitch): (i64, i64), (length, stride): (i64, i64)| {
        let pitch = if count == 1 { length } else { pitch };
        ((stride == 1 || length == 1) && pitch >= length).then(|| i32::try_from(pitch).ok())?
    };
    let (down, across) = ((rows, matrix.row), (columns, matrix.column));
    along(down, across).map(|pitch| (pitch, false)).or_else(|| along(across, down).map(|pitch| (pitch, true)))
}

fn as_gemm(operands: &Operands) -> Option<Gemm> {
    let (left_pitch, left_transposed) = pitch(operands.left, operands.rows, operands.depth)?;
    let (right_pitch, right_transposed) = pitch(operands.right, operands.depth, operands.columns)?;
    Some(Gemm {
        dtype: operands.dtype,
        rows: operands.rows.try_into().ok()?,
        columns: operands.columns.try_into().ok()?,
        depth: operands.depth.try_into().ok()?,
        left: operands.left.data,
        left_pitch,
        left_transposed,
        right: operands.right.data,
        right_pitch,
        right_transposed,
        out: operands.out.data,
        out_pitch: pitch(operands.out, operands.rows, operands.columns).filter(|(_, transposed)| !transposed)?.0,
        accumulate: operands.addend.is_some(),
    })
}

/// By buffer: the tensor that owns it, unless that is a borrowed input or there is none.
pub(crate) struct Tensors {
    pub torch: &'static Torch,
    pub held: Vec<Option<Tensor>>,
}

// SAFETY: releasing the GIL keeps the work on this thread.
unsafe impl Send for Tensors {}

impl Owners for Tensors {
    fn allocate(
        &mut self,
        buffer: usize,
        dtype: DType,
        device: Device,
        sizes: &[i64],
        strides: &[i64],
    ) -> Option<*mut u8> {
        Some(self.held[buffer].insert(Tensor::empty(self.torch, dtype, device, sizes, strides)?).get().data_ptr())
    }

    fn release(&mut self, buffer: usize) {
        self.held[buffer] = None;
    }
}

pub(crate) struct DefaultGenerator(pub Bernoulli);

impl Draw for DefaultGenerator {
    unsafe fn fill(&self, data: *mut u8, count: usize, probability: f64) {
        // SAFETY: the caller promises the same.
        unsafe { self.0.fill(data, count, probability) }
    }
}
