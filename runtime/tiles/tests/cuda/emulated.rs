//! Builds rendered CUDA C for the host, against the emulation of blocks and warps, and runs it.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use stoker_codegen::cuda::{self, Geometry, Grid};
use stoker_ir::DType;
use stoker_ir::loops::Kernel;

use crate::harness::{Case, Outcome, float_bytes, int_bytes};

const EMULATION: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/cuda/stand_in");
const DRIVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/driver.cpp");
/// A GPU faults on a misaligned access, and an overflow would mean that an index needed 64 bits.
const SANITIZERS: [&str; 2] = ["-fsanitize=address,alignment,signed-integer-overflow", "-fno-sanitize-recover=all"];

fn compile(folder: &Path, arguments: &[&str]) {
    let mut command = Command::new(std::env::var("CXX").unwrap_or("c++".to_owned()));
    command.args(["-std=c++17", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-I", EMULATION]);
    let result = command.args(arguments).current_dir(folder).output().expect("a C++ compiler");
    assert!(result.status.success(), "{:.3000}", String::from_utf8_lossy(&result.stderr));
}

fn launch(case: &Case) -> Vec<u8> {
    let Case { kernel, ints, reals, buffers } = case;
    let (geometry, points) = (Geometry::of(kernel), kernel.points(ints));
    let nothing = Grid { blocks: 0, workspace_bytes: 0 };
    let grid = if points > 0 { geometry.grid(points, kernel.scratch_bytes(ints)) } else { nothing };
    let blob = |bytes: &[u8]| [&bytes.len().to_le_bytes(), bytes].concat();
    let scalars = [int_bytes(DType::I64, ints.iter().copied()), float_bytes(DType::F64, reals.iter().copied())];
    let counts = [grid.blocks.into(), geometry.threads.into(), grid.workspace_bytes as i64, buffers.len() as i64];
    let mut message = [blob(stoker_codegen::symbol(kernel).as_bytes()), blob(&scalars.concat())].concat();
    message.extend(int_bytes(DType::I64, counts));
    for (dtype, buffer) in kernel.buffers.iter().zip(buffers) {
        message.extend(dtype.bytes().to_le_bytes().into_iter().chain(blob(buffer)));
    }
    message
}

/// Each case's outcome with its threads in order, and backwards. `Err` has what stopped the run.
pub fn run_source(source: &str, cases: &[Case]) -> Result<Vec<[Outcome; 2]>, String> {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let names: std::collections::BTreeSet<_> = cases.iter().map(|case| stoker_codegen::symbol(&case.kernel)).collect();
    let exports: String = names.iter().map(|name| format!("EXPORT({name})\n")).collect();
    fs::write(folder.join("kernels.cpp"), format!("#include \"emulation.h\"\n{source}{exports}")).unwrap();
    fs::write(folder.join("input"), cases.iter().flat_map(launch).collect::<Vec<_>>()).unwrap();
    compile(folder, &["-O1", "-c", &format!("{EMULATION}/emulation.cpp"), DRIVER]);
    compile(folder, &[&SANITIZERS[..], &["-rdynamic", "kernels.cpp", "emulation.o", "driver.o", "-o", "run"]].concat());

    let output = Command::new(folder.join("run")).stdin(File::open(folder.join("input")).unwrap()).output().unwrap();
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        let (started, complaints): (Vec<_>, Vec<_>) = log.lines().partition(|line| line.starts_with("kernel_"));
        let last = &cases[started.len().max(1) - 1];
        return Err(format!("{:.1500}\nwith ints {:?} in\n{}", complaints.join("\n"), last.ints, last.kernel));
    }
    let mut reply = output.stdout.as_slice();
    Ok(cases.iter().map(|case| [(); 2].map(|()| case.read_outcome(&mut reply))).collect())
}

pub fn source(cases: &[Case]) -> String {
    cuda::render(&cases.iter().map(|case| &case.kernel).collect::<Vec<&Kernel>>())
}
