//! Functions that torch's libraries export, found by name in the copies that are already loaded.

use std::ffi::{CStr, CString, c_void};
use std::ptr::NonNull;

use pyo3::ffi::PyObject;

use crate::UnknownTorch;
use crate::history::RawEdge;

/// A pointer to an `at::Tensor`, which is itself one pointer to a `TensorImpl`.
pub(crate) type Handle = *mut *mut u8;
pub(crate) type Task = unsafe extern "C" fn(i64, i64, *mut c_void);

/// `libtorch_python.so`. A search in it covers the libraries that it depends on.
#[derive(Clone, Copy)]
pub(crate) struct Loaded(NonNull<c_void>);

// SAFETY: a `dlopen` handle that is never closed may be used from any thread.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Loaded {
    pub fn open() -> Result<Loaded, UnknownTorch> {
        // SAFETY: with RTLD_NOLOAD nothing is loaded and no constructor runs.
        let handle = unsafe { libc::dlopen(c"libtorch_python.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        NonNull::new(handle).map(Loaded).ok_or_else(|| UnknownTorch::new("libtorch_python.so is not loaded"))
    }

    /// For a thread-local variable, this is the calling thread's copy.
    pub fn address(self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open and the name ends in a zero.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }

    /// # Safety
    /// `F` must be a function pointer with the symbol's signature.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        let address = self.address(&CString::new(name).ok()?)?;
        // SAFETY: the sizes are equal, and the caller vouches for the type.
        Some(unsafe { std::mem::transmute_copy(&address) })
    }

    /// As [`Loaded::function`], but a preloaded library comes first, as it does for code that is linked to torch.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn interposable<F: Copy>(self, name: &str) -> Option<F> {
        // SAFETY: with no name, this only gives the handle of the process's own global symbols.
        let global = NonNull::new(unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) }).map(Loaded);
        // SAFETY: the caller vouches for the type.
        global.into_iter().chain([self]).find_map(|library| unsafe { library.function(name) })
    }
}

macro_rules! symbols {
    ($($field:ident = $name:literal: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Symbols {
            $(pub $field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Symbols {
            pub fn find(library: Loaded) -> Result<Symbols, UnknownTorch> {
                Ok(Symbols {$(
                    // SAFETY: a C++ name spells out its parameters, and the C ABI is stable.
                    $field: unsafe { library.function($name) }
                        .ok_or_else(|| UnknownTorch::new(concat!("it does not export ", $name)))?,
                )*})
            }
        }
    };
}

// The C functions catch exceptions and return non-zero. The C++ ones do not throw for the arguments that we pass.
symbols! {
    get_sizes = "aoti_torch_get_sizes": fn(Handle, *mut *const i64) -> i32;
    get_data_ptr = "aoti_torch_get_data_ptr": fn(Handle, *mut *mut u8) -> i32;
    empty_strided = "aoti_torch_empty_strided": fn(i64, *const i64, *const i64, i32, i32, i32, *mut Handle) -> i32;
    from_blob = "aoti_torch_create_tensor_from_blob":
        fn(*mut u8, i64, *const i64, *const i64, i64, i32, i32, i32, *mut Handle) -> i32;
    reinterpret = "aoti_torch__reinterpret_tensor": fn(Handle, i64, *const i64, *const i64, i64, *mut Handle) -> i32;
    new_handle = "aoti_torch_new_tensor_handle": fn(Handle, *mut Handle) -> i32;
    delete_handle = "aoti_torch_delete_tensor_object": fn(Handle) -> i32;
    addmm = "aoti_torch_cpu_addmm_out": fn(Handle, Handle, Handle, Handle, f64, f64) -> i32;
    parallel_for = "torch_parallel_for": fn(i64, i64, i64, Task, *mut c_void) -> i32;
    wrap = "_Z16THPVariable_WrapRKN2at10TensorBaseE": fn(Handle) -> *mut PyObject;
    requires_grad = "_ZNK3c1010TensorImpl13requires_gradEv": fn(*mut u8) -> bool;
    bump_version = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE": fn(Handle);
    present_node = "_ZN5torch8autograd4impl14grad_fn_unsafeERKN2at6TensorE": fn(Handle) -> *const c_void;
    gradient_edge = "_ZN5torch8autograd4impl13gradient_edgeERKN2at6TensorE": fn(Handle) -> RawEdge;
    set_gradient_edge = "_ZN5torch8autograd4impl17set_gradient_edgeERKN2at6TensorENS0_4EdgeE": fn(Handle, *mut RawEdge);
    threads = "_ZN2at15get_num_threadsEv": fn() -> i32;
    context = "_ZN2at13globalContextEv": fn() -> *const c_void;
    default_dtype = "_ZN3c1031get_default_dtype_as_scalartypeEv": fn() -> u8;
    autograd_state = "_ZN3c1013AutogradState13get_tls_stateEv": fn() -> *mut u8;
    grad_enabled = "_ZN3c108GradMode10is_enabledEv": fn() -> bool;
    set_grad_enabled = "_ZN3c108GradMode11set_enabledEb": fn(bool);
    dispatch_modes = "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv": fn() -> i64;
    function_modes = "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv": fn() -> i64;
    function_state = "_ZN2at4impl22PythonTorchFunctionTLS18get_disabled_stateEv": fn() -> u32;
    set_function_state =
        "_ZN2at4impl22PythonTorchFunctionTLS18set_disabled_stateENS0_26TorchFunctionDisabledStateE": fn(u32);
    autocast_dtype = "_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE": fn(i8) -> u8;
    set_autocast_dtype = "_ZN2at8autocast18set_autocast_dtypeEN3c1010DeviceTypeENS1_10ScalarTypeE": fn(i8, u8);
    autocast_cache = "_ZN2at8autocast25is_autocast_cache_enabledEv": fn() -> bool;
    set_autocast_cache = "_ZN2at8autocast26set_autocast_cache_enabledEb": fn(bool);
    chosen_nodes = "_ZN5torch8autograd32get_current_graph_task_exec_infoEv": fn() -> *const [usize; 4];
    cpu_allocator = "_ZN3c1015GetCPUAllocatorEv": fn() -> *const c_void;
    default_cpu_allocator = "_ZN3c1022GetDefaultCPUAllocatorEv": fn() -> *const c_void;
    set_allocator = "_ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh": fn(i8, *const c_void, u8);
}
