//! NVRTC, which needs neither a driver nor a GPU.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use crate::Error;
use crate::library::{Library, functions};

/// Where NVIDIA's wheels put it under `site-packages`, for CUDA 13 and for CUDA 12.
const WHEEL_FOLDERS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];
const NAMES: [&CStr; 2] = [c"libnvrtc.so.13", c"libnvrtc.so.12"];

functions! {
    nvrtcResult:
    nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    nvrtcGetNumSupportedArchs(count: *mut c_int);
    nvrtcGetSupportedArchs(architectures: *mut c_int);
    nvrtcCreateProgram(
        program: *mut nvrtcProgram, source: *const c_char, name: *const c_char, count: c_int,
        headers: *const *const c_char, names: *const *const c_char
    );
    nvrtcCompileProgram(program: nvrtcProgram, count: c_int, options: *const *const c_char);
    nvrtcGetProgramLogSize(program: nvrtcProgram, size: *mut usize);
    nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
    nvrtcGetCUBINSize(program: nvrtcProgram, size: *mut usize);
    nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut c_char);
    nvrtcDestroyProgram(program: *mut nvrtcProgram);
}

fn checked(call: &'static str, status: nvrtcResult) -> Result<(), Error> {
    crate::checked(call, status as i32)
}

#[derive(Clone, Copy)]
pub struct Nvrtc {
    functions: &'static Functions,
    version: (u8, u8),
}

pub struct Cubin {
    pub bytes: Vec<u8>,
    pub log: String,
}

impl Nvrtc {
    /// Loads the copy that was installed with torch, in the first of these folders of packages that has one.
    /// A process that has imported torch has it already.
    pub fn preload(site_packages: &[PathBuf]) {
        let libraries = |folder: PathBuf| {
            let is_wanted =
                |name: &[u8]| name.starts_with(b"libnvrtc.so.") || name.starts_with(b"libnvrtc-builtins.so.");
            let entries = folder.read_dir().into_iter().flatten().flatten();
            entries
                .filter(|entry| is_wanted(entry.file_name().as_bytes()))
                .map(|entry| entry.path())
                .collect::<Vec<_>>()
        };
        let folders = site_packages.iter().flat_map(|packages| WHEEL_FOLDERS.map(|folder| packages.join(folder)));
        folders
            .map(libraries)
            .find(|found| !found.is_empty())
            .into_iter()
            .flatten()
            .for_each(|path| _ = CString::new(path.as_os_str().as_bytes()).map(|path| Library::open(&path)));
    }

    /// That which the process has loaded, as torch does. Only a process with none looks further.
    pub fn get() -> Result<Nvrtc, Error> {
        static FOUND: OnceLock<Result<Nvrtc, Error>> = OnceLock::new();
        let find = || {
            let loaded = [Library::GLOBAL].into_iter().chain(NAMES.into_iter().filter_map(Library::already_loaded));
            let found = loaded.chain(NAMES.into_iter().filter_map(Library::open)).find_map(Functions::find);
            let functions: &Functions = Box::leak(Box::new(found.ok_or(Error::NoNvrtc)?));
            let (mut major, mut minor) = (0, 0);
            // SAFETY: it writes two integers.
            checked("nvrtcVersion", unsafe { functions.nvrtcVersion(&mut major, &mut minor) })?;
            Ok(Nvrtc { functions, version: (major as u8, minor as u8) })
        };
        FOUND.get_or_init(find).clone()
    }

    /// Major and minor.
    pub fn version(self) -> (u8, u8) {
        self.version
    }

    /// Those that it builds for, as the 90 of `sm_90`.
    pub fn architectures(self) -> Result<Vec<u16>, Error> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        checked("nvrtcGetNumSupportedArchs", unsafe { self.functions.nvrtcGetNumSupportedArchs(&mut count) })?;
        let mut architectures: Vec<c_int> = vec![0; count as usize];
        // SAFETY: there is room for as many as it has said.
        checked("nvrtcGetSupportedArchs", unsafe {
            self.functions.nvrtcGetSupportedArchs(architectures.as_mut_ptr())
        })?;
        Ok(architectures.into_iter().map(|architecture| architecture as u16).collect())
    }

    /// The options must name a real architecture, since a virtual one gives no cubin.
    pub fn build(self, source: &str, options: &[String]) -> Result<Cubin, Error> {
        let text = |text: &str| CString::new(text).map_err(|error| Error::Rejected { log: error.to_string() });
        // For a cache of its own, a newer NVRTC would initialise the driver, even in a worker.
        let options = options.iter().map(String::as_str).chain((self.version >= (12, 9)).then_some("--no-cache"));
        let (source, options) = (text(source)?, options.map(text).collect::<Result<Vec<_>, _>>()?);
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (functions, mut handle) = (self.functions, null_mut());
        // SAFETY: both texts end in a zero, and there are no headers.
        checked("nvrtcCreateProgram", unsafe {
            functions.nvrtcCreateProgram(&mut handle, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null())
        })?;
        let program = Program { functions, handle };
        // SAFETY: the program is alive, and so are the options.
        let status = unsafe { functions.nvrtcCompileProgram(handle, options.len() as c_int, options.as_ptr()) };
        let log =
            program.read("nvrtcGetProgramLog", Functions::nvrtcGetProgramLogSize, Functions::nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        if status != nvrtcResult::NVRTC_SUCCESS {
            return Err(Error::Rejected { log: format!("{log}({status:?})") });
        }
        Ok(Cubin { bytes: program.read("nvrtcGetCUBIN", Functions::nvrtcGetCUBINSize, Functions::nvrtcGetCUBIN)?, log })
    }
}

struct Program {
    functions: &'static Functions,
    handle: nvrtcProgram,
}

type Getter<T> = unsafe fn(&Functions, nvrtcProgram, *mut T) -> nvrtcResult;

impl Program {
    fn read(&self, call: &'static str, measure: Getter<usize>, fill: Getter<c_char>) -> Result<Vec<u8>, Error> {
        let mut size = 0;
        // SAFETY: it writes one integer.
        checked(call, unsafe { measure(self.functions, self.handle, &mut size) })?;
        let mut bytes = vec![0u8; size];
        // SAFETY: there is room for as much as it has said.
        checked(call, unsafe { fill(self.functions, self.handle, bytes.as_mut_ptr().cast()) }).map(|()| bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and is not used again.
        unsafe { self.functions.nvrtcDestroyProgram(&mut self.handle) };
    }
}
