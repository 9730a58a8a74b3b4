//! Builds rendered CUDA C for the host, against the emulation of blocks and warps, and runs it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use stoker_codegen::cuda::{self, Forms, Grid};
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

/// Each case runs in these ways: whether its threads go backwards, and whether buffers are aligned only to elements.
const WAYS: [(bool, bool); 3] = [(false, false), (true, false), (true, true)];

fn shifts(case: &Case, is_shifted: bool) -> Vec<u64> {
    case.kernel.buffers.iter().map(|dtype| if is_shifted { dtype.bytes() as u64 } else { 0 }).collect()
}

/// With the name of its function.
fn grid(case: &Case, is_shifted: bool) -> Option<(String, Grid)> {
    let grid = Forms::of(&case.kernel).grid(&shifts(case, is_shifted), &case.ints)?;
    Some((cuda::function_name(&stoker_codegen::symbol(&case.kernel), grid.form), grid))
}

fn functions(cases: &[Case]) -> BTreeSet<String> {
    cases.iter().flat_map(|case| [false, true].map(|is_shifted| Some(grid(case, is_shifted)?.0))).flatten().collect()
}

fn launch(case: &Case, (is_backwards, is_shifted): (bool, bool)) -> Vec<u8> {
    let Case { ints, reals, buffers, .. } = case;
    let sizes =
        |(name, grid): (_, Grid)| (name, [grid.blocks.into(), grid.threads.into(), grid.workspace_bytes as i64]);
    let (name, sizes): (String, _) = grid(case, is_shifted).map(sizes).unwrap_or_default();
    let blob = |bytes: &[u8]| [&bytes.len().to_le_bytes(), bytes].concat();
    let scalars = [int_bytes(DType::I64, ints.iter().copied()), float_bytes(DType::F64, reals.iter().copied())];
    let reals_at = int_bytes(DType::I64, (case.kernel.reals > 0).then_some(0));
    let mut message = [blob(name.as_bytes()), blob(&[scalars.concat(), reals_at].concat())].concat();
    message.extend(int_bytes(DType::I64, sizes.into_iter().chain([is_backwards.into(), buffers.len() as i64])));
    for (shift, buffer) in shifts(case, is_shifted).into_iter().zip(buffers) {
        message.extend(shift.to_le_bytes().into_iter().chain(blob(buffer)));
    }
    message
}

/// Each case's outcome in each way. `Err` has what stopped the run.
pub fn run_source(source: &str, cases: &[Case]) -> Result<Vec<[Outcome; 3]>, String> {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let exports: String = functions(cases).iter().map(|name| format!("EXPORT({name})\n")).collect();
    fs::write(folder.join("kernels.cpp"), format!("#include \"emulation.h\"\n{source}{exports}")).unwrap();
    fs::write(
        folder.join("input"),
        cases.iter().flat_map(|case| WAYS.map(|way| launch(case, way))).flatten().collect::<Vec<_>>(),
    )
    .unwrap();
    compile(folder, &["-O1", "-c", &format!("{EMULATION}/emulation.cpp"), DRIVER]);
    compile(folder, &[&SANITIZERS[..], &["-rdynamic", "kernels.cpp", "emulation.o", "driver.o", "-o", "run"]].concat());

    let output = Command::new(folder.join("run")).stdin(File::open(folder.join("input")).unwrap()).output().unwrap();
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        let (started, complaints): (Vec<_>, Vec<_>) = log.lines().partition(|line| line.starts_with("started"));
        let last = &cases[(started.len().max(1) - 1) / WAYS.len()];
        return Err(format!("{:.1500}\nwith ints {:?} in\n{}", complaints.join("\n"), last.ints, last.kernel));
    }
    let mut reply = output.stdout.as_slice();
    Ok(cases.iter().map(|case| WAYS.map(|_| case.read_outcome(&mut reply))).collect())
}

/// Only the forms that the cases launch.
pub fn source(cases: &[Case]) -> String {
    let launched = functions(cases);
    cuda::render_only(&cases.iter().map(|case| &case.kernel).collect::<Vec<&Kernel>>(), |name| launched.contains(name))
}
