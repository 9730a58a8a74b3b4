//! Builds cubins with NVRTC.

use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use stoker_codegen::cuda;
use stoker_cuda::{Error, Nvrtc};
use stoker_ir::Digest;
use stoker_ir::loops::{Gpu, Kernel, Target};

use crate::BuildError;
use crate::compiler::KeepGoing;

/// Changes with NVRTC's version. `None` if there is no NVRTC.
pub fn identity() -> Option<&'static Digest> {
    static IDENTITY: OnceLock<Option<Digest>> = OnceLock::new();
    IDENTITY.get_or_init(|| Some(stoker_ir::digest(&("nvrtc", Nvrtc::get().ok()?.version())))).as_ref()
}

/// All that this machine's NVRTC builds for.
pub fn targets() -> Vec<Target> {
    let Ok(nvrtc) = Nvrtc::get() else { return Vec::new() };
    let target = |architecture| Target::Cuda(Gpu { architecture, toolkit: nvrtc.version().0 });
    nvrtc.architectures().unwrap_or_default().into_iter().map(target).collect()
}

pub fn probe(gpu: Gpu) -> Result<Nvrtc, BuildError> {
    let unable = |cause: String| BuildError::NoNvrtc { gpu, cause };
    let nvrtc = Nvrtc::get().map_err(|error| unable(error.to_string()))?;
    let (major, minor) = nvrtc.version();
    targets()
        .contains(&Target::Cuda(gpu))
        .then_some(nvrtc)
        .ok_or_else(|| unable(format!("NVRTC {major}.{minor} does not build for it")))
}

/// One cubin that holds all of these kernels.
///
/// NVRTC cannot be interrupted, so `keep_going` only gets its turns to renew leases.
pub fn build(kernels: &[&Kernel], gpu: Gpu, keep_going: KeepGoing) -> Result<Vec<u8>, BuildError> {
    let (nvrtc, source) = (probe(gpu)?, cuda::render(kernels));
    let built = thread::scope(|scope| {
        let builder = thread::Builder::new().name("stoker-nvrtc".to_owned()).stack_size(16 << 20);
        let building = builder.spawn_scoped(scope, || nvrtc.build(&source, &cuda::options(gpu)));
        let building = building.map_err(|cause| BuildError::Io(format!("no thread could be started: {cause}")))?;
        while !building.is_finished() && keep_going() {
            thread::sleep(Duration::from_millis(5));
        }
        Ok(building.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    match built? {
        Ok(cubin) => Ok(cubin.bytes),
        Err(Error::Rejected { log }) => {
            let line = log.lines().find(|line| line.contains("error")).unwrap_or(&log);
            Err(BuildError::Rejected { compiler: "NVRTC".to_owned(), output: line.chars().take(400).collect() })
        }
        Err(error) => Err(BuildError::NoNvrtc { gpu, cause: error.to_string() }),
    }
}
