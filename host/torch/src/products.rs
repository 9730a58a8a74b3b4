//! Matrix products on a GPU through torch's stable C ABI, which skips Python and the dispatcher.

use std::sync::OnceLock;

use crate::Tensor;
use crate::symbols::{Handle, Loaded};

type OfTwo = unsafe extern "C" fn(Handle, Handle, Handle) -> i32;
type WithAddend = unsafe extern "C" fn(Handle, Handle, Handle, Handle, f64, f64) -> i32;

pub struct GpuProducts {
    matrices: OfTwo,
    batches: OfTwo,
    with_addend: WithAddend,
}

impl GpuProducts {
    /// `None` in a build without CUDA.
    pub fn get() -> Option<&'static GpuProducts> {
        static FOUND: OnceLock<Option<GpuProducts>> = OnceLock::new();
        // SAFETY: these are their signatures in torch's stable C ABI.
        let find = || unsafe {
            let library = Loaded::open().ok()?;
            Some(GpuProducts {
                matrices: library.interposable("aoti_torch_cuda_mm_out")?,
                batches: library.interposable("aoti_torch_cuda_bmm_out")?,
                with_addend: library.interposable("aoti_torch_cuda_addmm_out")?,
            })
        };
        FOUND.get_or_init(find).as_ref()
    }

    /// Queues `mm`, `bmm` or `addmm` on its operands, all on `out`'s GPU. Returns false if torch refuses.
    pub fn multiply(&self, out: &Tensor, operands: &[Tensor]) -> bool {
        let handle = |tensor: &Tensor| tensor.get().handle();
        let of_two = if out.get().sizes().len() == 2 { self.matrices } else { self.batches };
        // SAFETY: all are live tensors. The functions check their sizes, and catch their exceptions.
        unsafe {
            match operands {
                [left, right] => of_two(handle(out), handle(left), handle(right)) == 0,
                [addend, left, right] => {
                    (self.with_addend)(handle(out), handle(addend), handle(left), handle(right), 1.0, 1.0) == 0
                }
                _ => false,
            }
        }
    }
}
