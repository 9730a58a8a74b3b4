//! The `stoker` command, and how the cache starts it to keep its index.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use stoker_cli::Check;
use stoker_cuda::{Driver, Nvrtc};
use stoker_torch::Torch;

/// Loads this extension from its path, so the helper depends on neither `sys.path` nor the rest of the package.
const RUN_COMMAND: &str = "\
import sys
from _imp import create_dynamic, exec_dynamic
from importlib.machinery import ModuleSpec
native = create_dynamic(ModuleSpec('stoker._native', None, origin=sys.argv[1]))
exec_dynamic(native)
sys.exit(native.command(sys.argv[2:]))";

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(command, module)?)
}

/// A command line that runs `stoker`. It is empty where Python is embedded, and `sys.executable` is another program.
pub fn indexer(py: Python<'_>) -> PyResult<Vec<OsString>> {
    let executable: Option<PathBuf> = py.import("sys")?.getattr("executable")?.extract()?;
    let is_python =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"));
    let Some(python) = executable.filter(is_python) else { return Ok(Vec::new()) };
    let extension: PathBuf = py.import("stoker._native")?.getattr("__file__")?.extract()?;
    let options = ["-S", "-P", "-B", "-c", RUN_COMMAND].map(OsString::from);
    Ok([python.into()].into_iter().chain(options).chain([extension.into()]).collect())
}

#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
    // A worker has no other use for torch, which is slow to import.
    if arguments.iter().any(|argument| argument == "worker") {
        Nvrtc::preload(&py.import("sys")?.getattr("path")?.extract::<Vec<PathBuf>>()?);
    }
    Ok(py.detach(|| stoker_cli::run(&arguments, &|| Python::attach(|py| vec![check_torch(py), check_cuda(py)]))))
}

fn check_cuda(py: Python<'_>) -> Check {
    let toolkit = py.import("torch.version").and_then(|version| version.getattr("cuda"));
    if toolkit.map_or(true, |toolkit| toolkit.is_none()) {
        return Check::off("cuda", "this torch was built without CUDA, so only the CPU is used");
    }
    let nvrtc = Nvrtc::get();
    let builder =
        nvrtc.as_ref().map_or_else(ToString::to_string, |it| format!("NVRTC {}.{}", it.version().0, it.version().1));
    let gpus = Driver::get().and_then(|driver| driver.initialise().and_then(|()| driver.architectures()));
    let architectures = match gpus {
        Ok(architectures) => architectures,
        Err(error) => return Check::off("cuda", format!("no GPU can be used: {error} ({builder})")),
    };
    let names: Vec<_> = architectures.iter().map(|architecture| format!("sm_{architecture}")).collect();
    let (names, supported) = (names.join(", "), nvrtc.and_then(Nvrtc::architectures).unwrap_or_default());
    if architectures.iter().all(|architecture| supported.contains(architecture)) {
        Check::good("cuda", format!("{builder} builds for {names}"))
    } else {
        let fix = "Install a build of torch whose CUDA supports these GPUs. Until then their calls run eagerly.";
        Check::bad("cuda", format!("nothing builds for {names} ({builder})"), fix)
    }
}

fn check_torch(py: Python<'_>) -> Check {
    let version = match py.import("torch").and_then(|torch| torch.getattr("__version__")) {
        Ok(version) => version,
        Err(error) => return Check::bad("torch", error, "Install it into this environment: pip install torch."),
    };
    let python = py.version_info();
    match Torch::get(py) {
        Ok(_) => Check::good("torch", format!("{version} on Python {}.{}", python.major, python.minor)),
        Err(unknown) => Check::bad("torch", unknown, "Install a supported torch. Until then all runs eagerly."),
    }
}
