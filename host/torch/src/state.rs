//! The settings outside a call's arguments that decide what its operators do.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use pyo3::intern;
use pyo3::prelude::*;

use crate::symbols::Loaded;
use crate::tls::{Autocast, GRAD, INFERENCE, Switches};
use crate::{Entered, Torch};

/// Getters of `at::Context` that return a bool or a small enum. A torch that lacks one lacks the setting.
const CONTEXT_FLAGS: [(&str, &str); 17] = [
    ("deterministicAlgorithms", "deterministic algorithms"),
    ("deterministicAlgorithmsWarnOnly", "warn_only of deterministic algorithms"),
    ("deterministicFillUninitializedMemory", "fill_uninitialized_memory"),
    ("userEnabledMkldnn", "oneDNN"),
    ("deterministicMkldnn", "deterministic oneDNN"),
    ("userEnabledNNPACK", "NNPACK"),
    ("userEnabledCuDNN", "cuDNN"),
    ("deterministicCuDNN", "deterministic cuDNN"),
    ("userEnabledFlashSDP", "flash attention"),
    ("userEnabledFA3SDP", "flash attention 3"),
    ("userEnabledFA4SDP", "flash attention 4"),
    ("userEnabledMemEfficientSDP", "memory-efficient attention"),
    ("userEnabledMathSDP", "math attention"),
    ("userEnabledCuDNNSDP", "cuDNN attention"),
    ("userEnabledOverrideableSDP", "overrideable attention"),
    ("allowFP16BF16ReductionMathSDP", "half-precision reduction in math attention"),
    ("allowFP16ReductionCPU", "float16 reduction on the CPU"),
];

/// `at::Float32Backend` and `at::Float32Op`.
const PRECISIONS: [(i32, i32, &str); 4] = [
    (1, 1, "float32 precision of CUDA convolutions"),
    (1, 3, "float32 precision of CUDA matrix products"),
    (2, 1, "float32 precision of oneDNN convolutions"),
    (2, 3, "float32 precision of oneDNN matrix products"),
];

const ATTENTION_BACKENDS: usize = 5;

const LEADING: [&str; 12] = [
    "grad mode",
    "inference mode",
    "autograd dispatch",
    "view tracking",
    "autocast on the CPU",
    "autocast on CUDA",
    "the default dtype",
    "__torch_function__ handling",
    "the number of torch function modes",
    "the autocast cache",
    "a dispatch mode or transform",
    "the current CUDA device",
];

const KEY_BYTES: usize = LEADING.len() + CONTEXT_FLAGS.len() + PRECISIONS.len() + ATTENTION_BACKENDS;

/// Roomier than torch's array, which is returned through memory too.
#[repr(C)]
struct AttentionOrder([MaybeUninit<i32>; 16]);

pub(crate) struct Flags {
    getters: [Option<unsafe extern "C" fn(*const c_void) -> u8>; CONTEXT_FLAGS.len()],
    precision: Option<unsafe extern "C" fn(*const c_void, i32, i32) -> u8>,
    attention_order: Option<unsafe extern "C" fn(*const c_void) -> AttentionOrder>,
}

impl Flags {
    pub fn find(library: Loaded) -> Flags {
        // SAFETY: the names spell out the parameters, and the low byte of each result is all of its value.
        unsafe {
            Flags {
                getters: CONTEXT_FLAGS
                    .map(|(name, _)| library.function(&format!("_ZNK2at7Context{}{name}Ev", name.len()))),
                precision: library.function("_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE"),
                attention_order: library.function("_ZN2at7Context16sDPPriorityOrderEv"),
            }
        }
    }

    fn read(&self, torch: &Torch, bytes: &mut [u8]) {
        let (flags, rest) = bytes.split_at_mut(CONTEXT_FLAGS.len());
        let (precisions, order) = rest.split_at_mut(PRECISIONS.len());
        // SAFETY: these only read the global context. Every supported torch has five attention back ends.
        unsafe {
            let context = (torch.symbols.context)();
            for (byte, getter) in flags.iter_mut().zip(&self.getters) {
                *byte = getter.map_or(0, |getter| getter(context));
            }
            for (byte, (backend, op, _)) in precisions.iter_mut().zip(PRECISIONS) {
                *byte = self.precision.map_or(0, |precision| precision(context, backend, op));
            }
            if let Some(attention_order) = self.attention_order {
                for (byte, backend) in order.iter_mut().zip(attention_order(context).0) {
                    *byte = backend.assume_init() as u8;
                }
            }
        }
    }
}

/// A snapshot of one thread's settings, and of the process's.
#[derive(Clone, Debug)]
pub struct State {
    key: [u8; KEY_BYTES],
    switches: Switches,
    autocast: Autocast,
    function_modes: usize,
    allows_plans: bool,
    gpu: u8,
    default_dtype: u8,
}

impl State {
    pub fn capture(py: Python<'_>) -> PyResult<State> {
        let torch = Torch::get(py)?;
        let (keys, symbols) = (&torch.keys, &torch.symbols);
        let (switches, autocast) = (torch.tls.read(), torch.autocast());
        // SAFETY: these only read.
        let (dispatch_modes, function_modes, default_dtype) =
            unsafe { ((symbols.dispatch_modes)(), (symbols.function_modes)(), (symbols.default_dtype)()) };
        let dual_level = torch.forward_ad.bind(py).get_item(intern!(py, "_current_level"))?;
        let understood = keys.autograd | keys.view_tracking | keys.autocast_cpu | keys.autocast_cuda | keys.named;
        let allows_plans = dispatch_modes == 0
            && switches.included & !keys.view_tracking == 0
            && switches.excluded & !understood == 0
            && dual_level.is_none_or(|level| level.extract::<i64>().is_ok_and(|level| level < 0));

        let gpu = torch.current_gpu(py);
        let flipped = |bits: u64| switches.excluded & bits != 0;
        let leading: [u8; LEADING.len()] = [
            u8::from(switches.autograd & GRAD != 0),
            u8::from(switches.autograd & INFERENCE != 0),
            u8::from(!flipped(keys.autograd)),
            u8::from(!flipped(keys.view_tracking)),
            // The dtype and the cache count while autocast is off too: `torch.autocast` takes its defaults from them.
            autocast.cpu_dtype << 1 | u8::from(flipped(keys.autocast_cpu)),
            autocast.cuda_dtype << 1 | u8::from(flipped(keys.autocast_cuda)),
            default_dtype,
            switches.torch_function as u8,
            function_modes.min(255) as u8,
            u8::from(autocast.cache),
            u8::from(!allows_plans),
            gpu,
        ];
        let mut key = [0; KEY_BYTES];
        key[..LEADING.len()].copy_from_slice(&leading);
        torch.flags.read(torch, &mut key[LEADING.len()..]);
        let function_modes = function_modes as usize;
        Ok(State { key, switches, autocast, function_modes, gpu, allows_plans, default_dtype })
    }

    /// Whether the settings that all threads share, and that [`State::enter`] must leave alone, are still these.
    pub fn process_is_unchanged(&self, torch: &Torch) -> bool {
        let mut flags = [0; KEY_BYTES - LEADING.len()];
        torch.flags.read(torch, &mut flags);
        // SAFETY: it only reads.
        flags == self.key[LEADING.len()..] && unsafe { (torch.symbols.default_dtype)() } == self.default_dtype
    }

    /// Equal for two states in which the same trace is right, under one version of torch.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Whether this is inference mode, and would have that key if it were `no_grad`.
    pub fn is_inference_for(&self, key: &[u8]) -> bool {
        // Grad mode, inference mode and autograd dispatch.
        self.key.starts_with(&[0, 1, 0]) && key.strip_prefix(&[0, 0, 1]) == Some(&self.key[3..])
    }

    pub fn has_autocast_of(&self, other: &State) -> bool {
        self.key[4..6] == other.key[4..6]
    }

    /// False under dispatch modes, functorch transforms, forward-mode differentiation and jit tracing.
    pub fn allows_plans(&self) -> bool {
        self.allows_plans
    }

    pub fn grad_enabled(&self) -> bool {
        self.switches.autograd & GRAD != 0
    }

    pub fn inference_mode(&self) -> bool {
        self.switches.autograd & INFERENCE != 0
    }

    /// The length of the torch function mode stack.
    pub fn function_modes(&self) -> usize {
        self.function_modes
    }

    /// Gives the calling thread this state's thread-local parts, until the result is dropped. Pushes no modes.
    /// The current GPU is not changed back: the thread is the caller's, or else the tracer's own.
    pub fn enter(&self, py: Python<'_>) -> PyResult<Entered> {
        let torch = Torch::get(py)?;
        torch.set_current_gpu(py, self.gpu)?;
        let mut entered = torch.tls.change(|_| self.switches);
        entered.autocast = Some((torch, torch.autocast()));
        torch.set_autocast(self.autocast);
        Ok(entered)
    }

    /// Says in words the first way in which this state differs from an earlier key.
    pub fn difference(&self, earlier: &[u8]) -> Option<String> {
        let names = LEADING.into_iter().chain(CONTEXT_FLAGS.map(|flag| flag.1)).chain(PRECISIONS.map(|flag| flag.2));
        let names = names.chain(["the priority of attention back ends"; ATTENTION_BACKENDS]);
        let (name, (old, new)) = names.zip(earlier.iter().zip(&self.key)).find(|(_, (old, new))| old != new)?;
        let word = |value: u8| if value == 0 { "off" } else { "on" };
        Some(if name.starts_with("autocast") && (old ^ new) & 1 != 0 {
            format!("{name} was {}, and is now {}", word(old & 1), word(new & 1))
        } else if old | new == 1 && !name.starts_with("the ") && !name.starts_with("__") {
            format!("{name} was {}, and is now {}", word(*old), word(*new))
        } else {
            format!("{name} changed")
        })
    }
}
