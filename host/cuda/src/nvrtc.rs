//! NVRTC, which needs neither a driver nor a GPU.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cudarc::nvrtc::{result, sys};

use crate::Error;

/// Where NVIDIA's wheels put it under `site-packages`, for CUDA 13 and for CUDA 12.
const WHEEL_FOLDERS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];

/// Proof that the library is loaded.
#[derive(Clone, Copy)]
pub struct Nvrtc {
    version: (u8, u8),
}

pub struct Cubin {
    pub bytes: Vec<u8>,
    pub log: String,
}

fn checked(call: &'static str, result: sys::nvrtcResult) -> Result<(), Error> {
    result.result().map_err(|error| Error::Call { call, code: format!("{:?}", error.0) })
}

fn load_for_good(path: &Path) {
    if let Ok(path) = CString::new(path.as_os_str().as_bytes()) {
        // SAFETY: the name ends in a zero. If this fails, NVRTC is reported as missing.
        unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) };
    }
}

impl Nvrtc {
    /// Loads the copy that was installed with torch, in the first of these folders of packages that has one. cudarc
    /// then finds it by name. A process that has imported torch has it already.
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
            .for_each(|path| load_for_good(&path));
    }

    pub fn get() -> Result<Nvrtc, Error> {
        static FOUND: OnceLock<Result<Nvrtc, Error>> = OnceLock::new();
        let find = || {
            // SAFETY: loading NVRTC has no effect on the program.
            if !unsafe { sys::is_culib_present() } {
                return Err(Error::NoNvrtc);
            }
            let (mut major, mut minor) = (0, 0);
            // SAFETY: it writes two integers.
            checked("nvrtcVersion", unsafe { sys::nvrtcVersion(&mut major, &mut minor) })?;
            Ok(Nvrtc { version: (major as u8, minor as u8) })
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
        checked("nvrtcGetNumSupportedArchs", unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) })?;
        let mut architectures: Vec<c_int> = vec![0; count as usize];
        // SAFETY: there is room for as many as it has said.
        checked("nvrtcGetSupportedArchs", unsafe { sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr()) })?;
        Ok(architectures.into_iter().map(|architecture| architecture as u16).collect())
    }

    /// The options must name a real architecture, since a virtual one gives no cubin.
    pub fn build(self, source: &str, options: &[String]) -> Result<Cubin, Error> {
        let source = CString::new(source).map_err(|error| Error::Rejected { log: error.to_string() })?;
        // For a cache of its own, a newer NVRTC would initialise the driver, even in a worker.
        let options = &[options, (self.version >= (12, 9)).then(|| "--no-cache".to_owned()).as_slice()].concat();
        let created = result::create_program(&source, Some(c"kernels.cu"));
        let program =
            Program(created.map_err(|error| Error::Call { call: "nvrtcCreateProgram", code: error.to_string() })?);
        // SAFETY: the program is alive, and so is its source.
        let (compiled, log) =
            unsafe { (result::compile_program(program.0, options), result::get_program_log(program.0)) };
        let log: Vec<u8> =
            log.unwrap_or_default().into_iter().map(|letter| letter as u8).take_while(|letter| *letter != 0).collect();
        let log = String::from_utf8_lossy(&log).into_owned();
        if let Err(error) = compiled {
            return Err(Error::Rejected { log: format!("{log}({:?})", error.0) });
        }
        let mut size = 0;
        // SAFETY: it writes one integer.
        checked("nvrtcGetCUBINSize", unsafe { sys::nvrtcGetCUBINSize(program.0, &mut size) })?;
        let mut bytes = vec![0_u8; size];
        // SAFETY: there is room for as much as it has said.
        checked("nvrtcGetCUBIN", unsafe { sys::nvrtcGetCUBIN(program.0, bytes.as_mut_ptr().cast()) })?;
        Ok(Cubin { bytes, log })
    }
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and is not used again. cudarc's wrapper would let NVRTC write to a constant.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}
