//! Sees to it that calls reach the very libraries that torch uses.
//!
//! Calls go through cudarc, which looks for `libcuda.so` and `libnvrtc.so` first. Those may be a toolkit's stub, or
//! another release than torch's. Then its bindings are called on torch's library instead.

use std::ffi::{CStr, c_int, c_void};

/// It is never closed.
#[derive(Clone, Copy)]
pub(crate) struct Library(*mut c_void);

impl Library {
    /// All that the process has made visible to all.
    pub const GLOBAL: Library = Library(libc::RTLD_DEFAULT);

    fn with_flags(name: &CStr, flags: c_int) -> Option<Library> {
        // SAFETY: the name ends in a zero, and loading NVIDIA's libraries has no effect on the program.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL | flags) };
        (!handle.is_null()).then_some(Library(handle))
    }

    pub fn open(name: &CStr) -> Option<Library> {
        Library::with_flags(name, 0)
    }

    pub fn already_loaded(name: &CStr) -> Option<Library> {
        Library::with_flags(name, libc::RTLD_NOLOAD)
    }

    /// `name` ends in a zero.
    pub fn address(self, name: &str) -> Option<*mut c_void> {
        let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
        // SAFETY: the library is open, and the name ends in a zero.
        Some(unsafe { libc::dlsym(self.0, name.as_ptr()) }).filter(|address| !address.is_null())
    }
}

/// Declares `Functions`, with these of cudarc's `sys`, which must be in scope. The first identifies the library.
macro_rules! functions {
    ($status:ty: $($name:ident($($parameter:ident: $ty:ty),*);)*) => {
        #[allow(non_snake_case, reason = "the names are NVIDIA's")]
        pub(crate) struct Functions {
            /// Whether cudarc has found this library by itself.
            is_cudarcs: bool,
            $($name: unsafe extern "C" fn($($ty),*) -> $status,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments, reason = "the signatures are NVIDIA's")]
        impl Functions {
            /// `None` unless the library has them all.
            fn find(library: crate::library::Library) -> Option<Functions> {
                let first = [$(concat!(stringify!($name), "\0")),*][0];
                let wanted = library.address(first)?;
                // SAFETY: loading NVIDIA's libraries has no effect on the program, and the symbol is only compared.
                let is_cudarcs = unsafe {
                    sys::is_culib_present()
                        && sys::culib().get::<*mut std::ffi::c_void>(first.as_bytes()).is_ok_and(|its| *its == wanted)
                };
                Some(Functions { is_cudarcs, $(
                    // SAFETY: the signature is that of cudarc's binding, in every CUDA from 12.0 on.
                    $name: unsafe {
                        std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C" fn($($ty),*) -> $status>(
                            library.address(concat!(stringify!($name), "\0"))?,
                        )
                    },
                )*})
            }

            $(pub unsafe fn $name(&self, $($parameter: $ty),*) -> $status {
                // SAFETY: the caller keeps the function's own contract.
                unsafe { if self.is_cudarcs { sys::$name($($parameter),*) } else { (self.$name)($($parameter),*) } }
            })*
        }
    };
}
pub(crate) use functions;
