//! Lowers a cache's plans for a GPU, builds their kernels with NVRTC, and prints what they cost as JSON.
//!
//! ```text
//! cuda-survey <cache> <folder for cubins> <folder of Python's packages> <architecture>...
//! ```

mod plans;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use stoker_codegen::cuda;
use stoker_cuda::Nvrtc;
use stoker_ir::loops::{Gpu, Kernel};

/// NVRTC's time grows faster than its source does.
const KERNELS_PER_BUILD: usize = 48;

/// The log has what the assembler says of each function's registers and memory.
fn build(kernels: &[&Kernel], architecture: u16, cubin: &Path) -> Value {
    let (nvrtc, source) = (Nvrtc::get().unwrap(), cuda::render(kernels));
    let mut options = cuda::options(Gpu { architecture, toolkit: nvrtc.version().0 });
    options.push("--ptxas-options=--verbose".to_owned());
    std::fs::write(cubin.with_extension("cu"), &source).unwrap();
    let built = nvrtc.build(&source, &options).unwrap_or_else(|error| panic!("{error}"));
    std::fs::write(cubin, built.bytes).unwrap();
    json!({ "architecture": architecture, "cubin": cubin, "log": built.log })
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [cache, folder, packages, architectures @ ..] = &arguments[..] else { panic!("too few arguments") };
    Nvrtc::preload(&[PathBuf::from(packages)]);
    let plans = plans::lowered_for_gpu(Path::new(cache));
    let all = plans.iter().flat_map(|plan| &plan.lowered).flat_map(|lowered| &lowered.kernels);
    let by_symbol: BTreeMap<String, &Kernel> = all.map(|kernel| (stoker_codegen::symbol(kernel), kernel)).collect();
    let kernels: Vec<&Kernel> = by_symbol.values().copied().collect();
    let mut builds = Vec::new();
    for architecture in architectures {
        for (number, batch) in kernels.chunks(KERNELS_PER_BUILD).enumerate() {
            let cubin = Path::new(folder).join(format!("sm_{architecture}-{number}.cubin"));
            builds.push(build(batch, architecture.parse().unwrap(), &cubin));
        }
    }
    let texts: BTreeMap<_, _> = by_symbol.iter().map(|(symbol, kernel)| (symbol, kernel.to_string())).collect();
    println!("{}", json!({ "kernels": texts, "builds": builds }));
}
