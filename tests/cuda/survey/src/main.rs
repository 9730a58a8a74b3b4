//! Lowers a cache's plans for a GPU, builds their kernels with NVRTC, and prints what they cost as JSON.
//!
//! ```text
//! cuda-survey <cache> <folder for cubins> <folder of Python's packages> <architecture>... [--launched]
//! ```
//!
//! With `--launched`, only the forms that the traced sizes would launch are built.

mod plans;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use stoker_codegen::cuda::{self, Forms};
use stoker_cuda::Nvrtc;
use stoker_ir::loops::{Gpu, Kernel};
use stoker_ir::program::Step;

/// NVRTC's time grows faster than its source does.
const KERNELS_PER_BUILD: usize = 48;
const LATE_HINT: i64 = 256;

/// The log has what the assembler says of each function's registers and memory.
fn build(source: &str, architecture: u16, cubin: &Path) -> Value {
    let nvrtc = Nvrtc::get().unwrap();
    let mut options = cuda::options(Gpu { architecture, toolkit: nvrtc.version().0 });
    options.push("--ptxas-options=--verbose".to_owned());
    std::fs::write(cubin.with_extension("cu"), source).unwrap();
    let built = nvrtc.build(source, &options).unwrap_or_else(|error| panic!("{error}"));
    std::fs::write(cubin, built.bytes).unwrap();
    json!({ "architecture": architecture, "cubin": cubin, "log": built.log })
}

/// What a step does at the traced sizes, with every buffer aligned as torch's allocator leaves it.
fn describe(step: &Step, kernels: &[Kernel], symbols: &[i64]) -> Option<Value> {
    let Step::Kernel(launch) = step else {
        return Some(json!({ "title": step.title()?, "bytes": traffic::of_call(step, symbols) }));
    };
    let kernel = &kernels[launch.kernel];
    let (forms, ints) = (Forms::of(kernel), launch.ints.iter().map(|int| int.eval(symbols)).collect::<Vec<_>>());
    let offsets = launch.buffers.iter().zip(&kernel.buffers);
    let addresses: Vec<u64> = offsets.map(|((_, at), dtype)| at.eval(symbols) as u64 * dtype.bytes() as u64).collect();
    let grid = forms.grid(&addresses, &ints)?;
    Some(json!({
        "title": launch.label,
        "bytes": traffic::of_kernel(kernel, &ints),
        "function": cuda::function_name(&stoker_codegen::symbol(kernel), grid.form),
        "blocks": grid.blocks,
        "threads": grid.threads,
        "sums_columns": cuda::sums_columns(kernel),
        "workspace": grid.workspace_bytes,
        "unpacked": forms.unpacked_accesses(grid.form),
    }))
}

fn main() {
    let (flags, arguments): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word == "--launched");
    let [cache, folder, packages, architectures @ ..] = &arguments[..] else { panic!("too few arguments") };
    Nvrtc::preload(&[PathBuf::from(packages)]);
    let plans = plans::lowered_for_gpu(Path::new(cache));
    let all = plans.iter().flat_map(|plan| &plan.lowered).flat_map(|lowered| &lowered.kernels);
    let by_symbol: BTreeMap<String, &Kernel> = all.map(|kernel| (stoker_codegen::symbol(kernel), kernel)).collect();
    let kernels: Vec<&Kernel> = by_symbol.values().copied().collect();
    let mut steps = Vec::new();
    for plan in &plans {
        // A number that is known only while the graph runs has no hint.
        let symbols = [plan.capture.hints.ints.clone(), vec![LATE_HINT; 4096]].concat();
        for lowered in &plan.lowered {
            let all = lowered.programs().flat_map(|program| &program.steps);
            steps.extend(all.filter_map(|step| describe(step, &lowered.kernels, &symbols)));
        }
    }
    let launched: BTreeSet<&str> = steps.iter().filter_map(|step| step["function"].as_str()).collect();
    let mut builds = Vec::new();
    for (number, batch) in kernels.chunks(KERNELS_PER_BUILD).enumerate() {
        let source = cuda::render_only(batch, |name| flags.is_empty() || launched.contains(name));
        for architecture in architectures {
            let cubin = Path::new(folder).join(format!("sm_{architecture}-{number}.cubin"));
            builds.push(build(&source, architecture.parse().unwrap(), &cubin));
        }
    }
    let texts: BTreeMap<_, _> = by_symbol.iter().map(|(symbol, kernel)| (symbol, kernel.to_string())).collect();
    println!("{}", json!({ "kernels": texts, "steps": steps, "builds": builds }));
}
