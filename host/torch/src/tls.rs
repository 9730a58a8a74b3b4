//! torch's thread-local switches: dispatch keys, grad mode, autocast and `__torch_function__`.

use std::cell::Cell;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::null_mut;

use pyo3::intern;
use pyo3::prelude::*;

use crate::symbols::{Loaded, Symbols};
use crate::torch::{CPU, CUDA};
use crate::{Obj, Torch, UnknownTorch};

const LOCAL_KEYS: &CStr = c"_ZN3c104impl26raw_local_dispatch_key_setE";

/// Bits of `c10::AutogradState`.
pub(crate) const GRAD: u8 = 1;
pub(crate) const INFERENCE: u8 = 2;
/// `at::impl::TorchFunctionDisabledState::ALL_DISABLED`.
const NO_TORCH_FUNCTION: u32 = 2;

/// Sets of dispatch keys, as bits.
pub(crate) struct Keys {
    pub autograd: u64,
    pub view_tracking: u64,
    pub autocast_cpu: u64,
    pub autocast_cuda: u64,
    pub python: u64,
    /// Those that a dispatch mode switches on.
    pub modes: u64,
    /// Named tensors, in the releases that have them. A backward switches them off, and no plan takes one.
    pub named: u64,
    /// Those of a tensor that stands for another: subclasses, and the wrappers of `vmap` and `grad`.
    pub wrapper: u64,
    /// All that a dense tensor with no wrapper or lazy bit may have.
    pub plain: u64,
}

impl Keys {
    pub fn probe(torch: &Bound<'_, PyModule>) -> PyResult<Keys> {
        let native = torch.getattr("_C")?;
        let bits = |names: &[&str]| {
            names.iter().try_fold(0, |all, name| -> PyResult<u64> {
                let key = native.call_method1("_dispatch_key_parse", (name,))?;
                Ok(all | native.call_method1("DispatchKeySet", (key,))?.call_method0("raw_repr")?.extract::<u64>()?)
            })
        };
        let backends = bits(&["CPU", "CUDA", "Meta"])?;
        let dense_autograd = bits(&["AutogradCPU"])? & !backends;
        let (autocast_cpu, autocast_cuda) = (bits(&["AutocastCPU"])?, bits(&["AutocastCUDA"])?);
        let view_tracking = bits(&["ADInplaceOrView"])?;
        Ok(Keys {
            autograd: dense_autograd | bits(&["AutogradOther", "AutogradNestedTensor"])?,
            python: bits(&["Python"])?,
            modes: bits(&["Python", "PythonTLSSnapshot"])?,
            named: bits(&["Named"]).unwrap_or(0),
            wrapper: bits(&["Python", "Batched", "FuncTorchBatched", "FuncTorchGradWrapper", "Functionalize"])?,
            plain: backends | dense_autograd | view_tracking | autocast_cpu | autocast_cuda,
            view_tracking,
            autocast_cpu,
            autocast_cuda,
        })
    }
}

/// The switches that the runtime flips. Each key set is stored as its difference from torch's default.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Switches {
    pub included: u64,
    pub excluded: u64,
    pub autograd: u8,
    pub torch_function: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Autocast {
    pub cpu_dtype: u8,
    pub cuda_dtype: u8,
    pub cache: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Tls {
    library: Loaded,
    autograd_state: unsafe extern "C" fn() -> *mut u8,
    /// Where that state has its bits.
    autograd_bits: usize,
    function_state: unsafe extern "C" fn() -> u32,
    set_function_state: unsafe extern "C" fn(u32),
}

fn unknown_layout() -> UnknownTorch {
    UnknownTorch::new("its thread-local state has an unknown layout")
}

/// The bits come first, or in older releases after an optional Python object of three words.
fn find_autograd_bits(symbols: &Symbols) -> Option<usize> {
    // SAFETY: these touch only this thread's state, which is longer than a byte unless it starts with the bits.
    unsafe {
        let before = (symbols.grad_enabled)();
        let follows = |offset: usize, enabled: bool| {
            (symbols.set_grad_enabled)(enabled);
            *(symbols.autograd_state)().add(offset) & GRAD == u8::from(enabled)
        };
        let found = [0, 3 * size_of::<usize>()].into_iter().find(|&at| follows(at, true) && follows(at, false));
        (symbols.set_grad_enabled)(before);
        found
    }
}

impl Tls {
    pub fn find(library: Loaded, symbols: &Symbols) -> Result<Tls, UnknownTorch> {
        library.address(LOCAL_KEYS).ok_or_else(|| UnknownTorch::new("it does not export its local dispatch keys"))?;
        let Symbols { autograd_state, function_state, set_function_state, .. } = *symbols;
        let autograd_bits = find_autograd_bits(symbols).ok_or_else(unknown_layout)?;
        Ok(Tls { library, autograd_state, autograd_bits, function_state, set_function_state })
    }

    #[inline]
    fn autograd(&self) -> *mut u8 {
        // SAFETY: it only finds this thread's variable, which is known to reach that far.
        unsafe { (self.autograd_state)().add(self.autograd_bits) }
    }

    fn local_keys(&self) -> *mut [u64; 2] {
        thread_local!(static ADDRESS: Cell<*mut [u64; 2]> = const { Cell::new(null_mut()) });
        if ADDRESS.get().is_null() {
            ADDRESS.set(self.library.address(LOCAL_KEYS).expect("found at start-up").as_ptr().cast());
        }
        ADDRESS.get()
    }

    #[inline]
    pub fn read(&self) -> Switches {
        // SAFETY: both pointers lead to this thread's own variables.
        unsafe {
            let [included, excluded] = *self.local_keys();
            Switches { included, excluded, autograd: *self.autograd(), torch_function: (self.function_state)() }
        }
    }

    fn write(&self, switches: Switches) {
        // SAFETY: as in `read`.
        unsafe {
            *self.local_keys() = [switches.included, switches.excluded];
            *self.autograd() = switches.autograd;
            (self.set_function_state)(switches.torch_function);
        }
    }

    pub fn change(&self, change: impl FnOnce(Switches) -> Switches) -> Entered {
        let before = self.read();
        self.write(change(before));
        Entered { tls: *self, before, autocast: None, on_this_thread: PhantomData }
    }

    /// As a new thread has them, with every mode bypassed.
    pub fn pristine(&self) -> Entered {
        self.change(|now| Switches {
            included: 0,
            excluded: 0,
            autograd: now.autograd & !INFERENCE | GRAD,
            torch_function: NO_TORCH_FUNCTION,
        })
    }
}

/// Puts this thread's switches back when dropped.
#[must_use]
pub struct Entered {
    tls: Tls,
    before: Switches,
    pub(crate) autocast: Option<(&'static Torch, Autocast)>,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.tls.write(self.before);
        if let Some((torch, autocast)) = self.autocast {
            torch.set_autocast(autocast);
        }
    }
}

impl Torch {
    pub fn grad_enabled(&self) -> bool {
        self.tls.read().autograd & GRAD != 0
    }

    /// Whether the running backward was given its inputs, as by `torch.autograd.grad`, and so skips some nodes.
    pub fn backward_is_selective(&self) -> bool {
        // SAFETY: it gives null or a live `std::unordered_map`, whose fourth word is its length.
        unsafe { (self.symbols.chosen_nodes)().as_ref() }.is_some_and(|nodes| nodes[3] != 0)
    }

    /// Until the result is dropped, operators skip autograd, view tracking, autocast and every mode.
    pub fn below_autograd(&self) -> Entered {
        self.tls.change(|now| Switches {
            included: now.included & self.keys.view_tracking,
            excluded: self.without_autocast(now.excluded) | self.keys.autograd | self.keys.view_tracking,
            autograd: now.autograd & !GRAD,
            torch_function: NO_TORCH_FUNCTION,
        })
    }

    /// Until the result is dropped, grad mode is on, and inference mode, autocast and every mode are off.
    pub fn pristine(&self) -> Entered {
        self.tls.pristine()
    }

    /// Runs `work` with `mode` as the innermost dispatch mode, even where outer ones are being bypassed.
    pub fn under_mode<T>(&self, mode: &Obj<'_>, work: impl FnOnce() -> T) -> PyResult<T> {
        let py = mode.py();
        let native = self.module(py).getattr(intern!(py, "_C"))?;
        let _heard = self.tls.change(|now| Switches { included: now.included | self.keys.modes, ..now });
        native.call_method1(intern!(py, "_push_on_torch_dispatch_stack"), (mode,))?;
        let outcome = work();
        native.call_method1(intern!(py, "_pop_torch_dispatch_stack"), (py.None(),))?;
        Ok(outcome)
    }

    /// Until the result is dropped, new tensors are inference tensors, or are not.
    pub fn with_inference(&self, enabled: bool) -> Entered {
        self.tls
            .change(|now| Switches { autograd: now.autograd & !INFERENCE | if enabled { INFERENCE } else { 0 }, ..now })
    }

    /// Until the result is dropped, grad mode is as given, and operators skip autocast and `__torch_function__`.
    pub fn with_grad(&self, enabled: bool) -> Entered {
        self.tls.change(|now| Switches {
            excluded: self.without_autocast(now.excluded),
            autograd: now.autograd & !GRAD | u8::from(enabled),
            torch_function: NO_TORCH_FUNCTION,
            ..now
        })
    }

    /// Autocast is excluded by default, so its bits are set where it is on.
    fn without_autocast(&self, excluded: u64) -> u64 {
        excluded & !(self.keys.autocast_cpu | self.keys.autocast_cuda)
    }

    pub(crate) fn autocast(&self) -> Autocast {
        let Symbols { autocast_dtype, autocast_cache, .. } = self.symbols;
        // SAFETY: these read thread-local variables.
        unsafe {
            Autocast { cpu_dtype: autocast_dtype(CPU), cuda_dtype: autocast_dtype(CUDA), cache: autocast_cache() }
        }
    }

    pub(crate) fn set_autocast(&self, autocast: Autocast) {
        // SAFETY: these write thread-local variables, with values that torch gave us.
        unsafe {
            (self.symbols.set_autocast_dtype)(CPU, autocast.cpu_dtype);
            (self.symbols.set_autocast_dtype)(CUDA, autocast.cuda_dtype);
            (self.symbols.set_autocast_cache)(autocast.cache);
        }
    }
}

/// Flips each switch, and asks Python whether it moved.
pub(crate) fn cross_check(py: Python<'_>, torch: &Torch) -> Result<(), UnknownTorch> {
    let module = torch.module(py);
    for on in [false, true] {
        let _entered = torch.tls.change(|now| Switches {
            excluded: if on { torch.keys.autocast_cpu } else { 0 },
            autograd: now.autograd & !(GRAD | INFERENCE) | if on { GRAD } else { INFERENCE },
            ..now
        });
        let agrees = module.call_method0("is_grad_enabled")?.is_truthy()? == on
            && module.call_method0("is_inference_mode_enabled")?.is_truthy()? != on
            && module.call_method1("is_autocast_enabled", ("cpu",))?.is_truthy()? == on
            && module.getattr("_C")?.call_method0("_is_torch_function_all_disabled")?.is_truthy()?;
        if !agrees {
            return Err(unknown_layout());
        }
    }
    Ok(())
}
