//! Bernoulli draws from torch's default CPU generator, as dropout makes them: eager's numbers, in vector code.
//!
//! How torch draws differs between builds, so each dtype is first tried against ATen on a private generator.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use stoker_ir::{DType, Device};

use crate::symbols::Loaded;
use crate::torch::CPU;
use crate::twister::{Twister, WHOLE};
use crate::{Obj, Tensor, Torch};

/// The start of a `c10::GeneratorImpl`.
#[repr(C)]
struct Generator {
    _vtable: usize,
    _references: u64,
    mutex: libc::pthread_mutex_t,
    device: [i8; 2],
}

/// Fills tensors of one dtype from one generator.
#[derive(Clone, Copy)]
pub struct Bernoulli {
    generator: *mut Generator,
    engine: unsafe extern "C" fn(*mut Generator) -> Twister,
    set_engine: unsafe extern "C" fn(*mut Generator, Twister),
    dtype: DType,
}

// SAFETY: the default generator lives as long as the process, and is used under its own mutex.
unsafe impl Send for Bernoulli {}
// SAFETY: as above.
unsafe impl Sync for Bernoulli {}

impl Bernoulli {
    fn of(generator: &Obj<'_>, dtype: DType) -> Option<Bernoulli> {
        let library = Loaded::open().ok()?;
        let generator = generator.getattr("_cdata").ok()?.extract::<usize>().ok()? as *mut Generator;
        // SAFETY: a generator is larger than its start, and the names spell out the parameters.
        unsafe {
            ((*generator).device == [CPU, -1]).then_some(Bernoulli {
                generator,
                engine: library.function("_ZN2at16CPUGeneratorImpl6engineEv")?,
                set_engine: library.function("_ZN2at16CPUGeneratorImpl10set_engineENS_14mt19937_engineE")?,
                dtype,
            })
        }
    }

    fn with_twister<T>(&self, draw: impl FnOnce(&mut Twister) -> T) -> T {
        // SAFETY: the generator is alive, and this is the lock that torch's own draws take.
        unsafe {
            libc::pthread_mutex_lock(&raw mut (*self.generator).mutex);
            let mut twister = (self.engine)(self.generator);
            let drawn = draw(&mut twister);
            (self.set_engine)(self.generator, twister);
            libc::pthread_mutex_unlock(&raw mut (*self.generator).mutex);
            drawn
        }
    }

    /// Does what `bernoulli_(probability)` does to a dense tensor.
    ///
    /// # Safety
    /// `data` must be `count` writable elements of the dtype, with `count` above zero.
    pub unsafe fn fill(&self, data: *mut u8, count: usize, probability: f64) {
        use std::slice::from_raw_parts_mut as elements;
        // SAFETY: the caller vouches for the memory, and each integer type has the dtype's size.
        self.with_twister(|twister| unsafe {
            match self.dtype {
                DType::F64 => twister.bernoulli(elements(data.cast(), count), probability, 1f64.to_bits()),
                DType::F32 => twister.bernoulli(elements(data.cast(), count), probability, 1f32.to_bits()),
                DType::F16 => twister.bernoulli(elements(data.cast(), count), probability, 0x3c00u16),
                DType::BF16 => twister.bernoulli(elements(data.cast(), count), probability, 0x3f80u16),
                _ => twister.bernoulli(elements(data, count), probability, 1u8),
            }
        });
    }
}

/// Compares the draws, and the states that they leave, on small, large and transposed tensors.
fn agrees_with_aten(py: Python<'_>, torch: &'static Torch, dtype: DType) -> PyResult<bool> {
    let (_pristine, module) = (torch.pristine(), torch.module(py));
    let seeded = || module.call_method0("Generator")?.call_method1("manual_seed", (1,));
    let (theirs, ours) = (seeded()?, seeded()?);
    let Some(bernoulli) = Bernoulli::of(&ours, dtype) else { return Ok(false) };
    if !bernoulli.with_twister(|twister| twister.is_sound()) {
        return Ok(false);
    }
    let options = [("generator", &theirs)].into_py_dict(py)?;
    // The last two sit just at and just above the next draw, which pins down the comparison and its precision.
    for (rows, columns, above_next) in [(3, 5, None), (257, 263, None), (1, 1, Some(0)), (1, 1, Some(1))] {
        let next = bernoulli.with_twister(|twister| { *twister }.next_fraction());
        let probability = above_next.map_or(0.9, |above| (next + above) as f64 / WHOLE);
        let empty = || Tensor::empty(torch, dtype, Device::Cpu, &[rows, columns], &[1, rows]);
        let (Some(wanted), Some(found)) = (empty(), empty()) else { return Ok(false) };
        wanted.to_python(py)?.call_method("bernoulli_", (probability,), Some(&options))?;
        // SAFETY: the tensor is new and dense.
        unsafe { bernoulli.fill(found.get().data_ptr(), (rows * columns) as usize, probability) };
        let equal = |left: Obj<'_>, right: Obj<'_>| left.call_method1("equal", (right.unbind(),))?.is_truthy();
        if !equal(wanted.to_python(py)?, found.to_python(py)?)?
            || !equal(theirs.call_method0("get_state")?, ours.call_method0("get_state")?)?
        {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Torch {
    /// `None` where this build of torch draws in another way, so that ATen must do it.
    pub fn bernoulli(&'static self, py: Python<'_>, dtype: DType) -> PyResult<Option<Bernoulli>> {
        const DTYPES: [DType; 6] = [DType::Bool, DType::U8, DType::F16, DType::BF16, DType::F32, DType::F64];
        static AGREES: [OnceLock<bool>; DTYPES.len()] = [const { OnceLock::new() }; DTYPES.len()];
        let Some(known) = DTYPES.iter().position(|known| *known == dtype).map(|index| &AGREES[index]) else {
            return Ok(None);
        };
        if known.get().is_none() {
            _ = known.set(agrees_with_aten(py, self, dtype)?);
        }
        let generator = self.module(py).getattr("default_generator")?;
        Ok(Bernoulli::of(&generator, dtype).filter(|_| known.get() == Some(&true)))
    }
}
