//! Finds functions in libraries that are opened at run time.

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

/// Declares `Functions`, a table of C functions that each return a status, and which is found whole or not at all.
macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case, reason = "the names are NVIDIA's")]
        pub(crate) struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> std::ffi::c_int,)*
        }

        impl Functions {
            fn find(library: crate::library::Library) -> Option<Functions> {
                Some(Functions {$(
                    // SAFETY: the signature is that of NVIDIA's header, in every CUDA from 12.0 on.
                    $name: unsafe {
                        std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C" fn($($parameter),*) -> _>(
                            library.address(concat!(stringify!($name), "\0"))?,
                        )
                    },
                )*})
            }
        }
    };
}
pub(crate) use functions;
