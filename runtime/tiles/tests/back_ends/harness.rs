//! Runs cases on each back end.

use std::ffi::c_void;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use half::{bf16, f16};
use stoker_ir::DType;
use stoker_ir::loops::{Kernel, Target};
use stoker_tiles::Prepared;

const CROSS_COMPILER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: &str = "qemu-aarch64";

#[derive(Clone)]
pub struct Case {
    pub kernel: Kernel,
    pub ints: Vec<i64>,
    pub reals: Vec<f64>,
    pub buffers: Vec<Vec<u8>>,
}

/// The buffers afterwards, unless the kernel failed.
pub type Outcome = Option<Vec<Vec<u8>>>;

impl Case {
    pub fn new(text: &str, ints: &[i64], buffers: Vec<Vec<u8>>) -> Case {
        let kernel: Kernel = text.parse().unwrap_or_else(|error| panic!("{error} in\n{text}"));
        kernel.verify().unwrap_or_else(|error| panic!("{error} in\n{text}"));
        Case { kernel, ints: ints.to_vec(), reals: Vec::new(), buffers }
    }

    #[allow(unsafe_code, reason = "the interpreter has the interface of machine code")]
    pub fn interpret(&self) -> Outcome {
        let mut buffers = self.buffers.clone();
        let pointers: Vec<*mut c_void> = buffers.iter_mut().map(|buffer| buffer.as_mut_ptr().cast()).collect();
        let mut scratch = vec![0_u64; self.kernel.scratch_bytes(&self.ints) / 8];
        let (prepared, points) = (Prepared::new(&self.kernel), self.kernel.points(&self.ints));
        // SAFETY: each case has buffers that cover its indices, and malloc aligns them for any element.
        let status = unsafe {
            prepared.run(
                pointers.as_ptr(),
                self.ints.as_ptr(),
                self.reals.as_ptr(),
                0,
                points,
                scratch.as_mut_ptr().cast(),
            )
        };
        (status == 0).then_some(buffers)
    }

    fn for_driver(&self) -> Vec<u8> {
        let blob = |bytes: &[u8]| [&bytes.len().to_le_bytes(), bytes].concat();
        let counts =
            [self.kernel.points(&self.ints), self.kernel.scratch_bytes(&self.ints) as i64, self.buffers.len() as i64];
        let mut message = blob(stoker_codegen::symbol(&self.kernel).as_bytes());
        message.extend(blob(&int_bytes(DType::I64, self.ints.iter().copied())));
        message.extend(blob(&float_bytes(DType::F64, self.reals.iter().copied())));
        message.extend(int_bytes(DType::I64, counts));
        self.buffers.iter().for_each(|buffer| message.extend(blob(buffer)));
        message
    }

    pub fn read_outcome(&self, reply: &mut &[u8]) -> Outcome {
        let failed = *reply.split_off_first().unwrap() != 0;
        let buffers = self.buffers.iter().map(|buffer| reply.split_off(..buffer.len()).unwrap().to_vec()).collect();
        (!failed).then_some(buffers)
    }
}

pub fn int_bytes(dtype: DType, values: impl IntoIterator<Item = i64>) -> Vec<u8> {
    values.into_iter().flat_map(|value| value.to_le_bytes().into_iter().take(dtype.bytes())).collect()
}

pub fn float_bytes(dtype: DType, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    let bits = |value: f64| match dtype {
        DType::F16 => f16::from_f64(value).to_bits().into(),
        DType::BF16 => bf16::from_f64(value).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits() as i64,
    };
    int_bytes(dtype, values.into_iter().map(bits))
}

pub fn floats(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    let value = |bytes: &[u8]| match dtype {
        DType::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).into(),
        DType::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
        DType::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
        _ => f64::from_le_bytes(bytes.try_into().unwrap()),
    };
    bytes.chunks(dtype.bytes()).map(value).collect()
}

pub fn targets() -> Vec<Target> {
    let mut targets = match stoker_codegen::host_target() {
        Target::Neon => return vec![Target::Neon],
        Target::Cuda(_) => unreachable!("the host is a CPU"),
        Target::Sse2 => vec![Target::Sse2],
        Target::Avx2 => vec![Target::Avx2, Target::Sse2],
        Target::Avx512 => vec![Target::Avx512, Target::Avx2, Target::Sse2],
    };
    if [CROSS_COMPILER, EMULATOR].iter().all(|tool| Command::new(tool).arg("--version").output().is_ok()) {
        targets.push(Target::Neon);
    }
    targets
}

fn compile(compiler: &str, flags: &[&str], source: &str, output: &Path) {
    let path = output.with_extension("c");
    fs::write(&path, source).unwrap();
    let result = Command::new(compiler).args(flags).arg(&path).arg("-o").arg(output).output().unwrap();
    let complaints = String::from_utf8_lossy(&result.stderr);
    assert!(result.status.success() && complaints.is_empty(), "{compiler} {flags:?}:\n{complaints:.3000}");
}

/// The outcome of each case as built C. Touching memory outside a buffer fails the test.
pub fn run_built(cases: &[Case], target: Target) -> Vec<Outcome> {
    let folder = tempfile::tempdir().unwrap();
    let [library, driver, input] = ["kernels.so", "driver", "input"].map(|name| folder.path().join(name));
    let emulated = target == Target::Neon && !cfg!(target_arch = "aarch64");
    let compiler = if emulated { CROSS_COMPILER.to_owned() } else { std::env::var("CC").unwrap_or("cc".to_owned()) };
    let kernels: Vec<&Kernel> = cases.iter().map(|case| &case.kernel).collect();
    compile(&compiler, &stoker_codegen::flags(target), &stoker_codegen::render(&kernels, target), &library);
    // Kernels take libm from the process that loads them.
    compile(&compiler, &["-Wl,--no-as-needed", "-lm"], include_str!("driver.c"), &driver);
    fs::write(&input, cases.iter().map(Case::for_driver).collect::<Vec<_>>().concat()).unwrap();

    let mut command = Command::new(if emulated { Path::new(EMULATOR) } else { &driver });
    if emulated {
        command.args(["-L", "/usr/aarch64-linux-gnu"]).arg(&driver);
    }
    let output = command.arg(&library).current_dir(&folder).stdin(File::open(&input).unwrap()).output().unwrap();
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        let started = log.lines().filter(|line| line.starts_with("kernel_")).count();
        let last = &cases[started.max(1) - 1];
        panic!("{target:?}: {} {:?} with ints {:?} in\n{}", output.status, log.lines().last(), last.ints, last.kernel);
    }
    let mut reply = output.stdout.as_slice();
    let outcome = |case: &Case| {
        let (whole, in_two_parts) = (case.read_outcome(&mut reply), case.read_outcome(&mut reply));
        assert!(whole == in_two_parts, "{target:?}: cutting the grid changed the result of\n{}", case.kernel);
        whole
    };
    cases.iter().map(outcome).collect()
}

/// The outcomes on each back end, by its name.
pub fn run_everywhere(cases: &[Case]) -> impl Iterator<Item = (String, Vec<Outcome>)> {
    let interpreted = ("interpreter".to_owned(), cases.iter().map(Case::interpret).collect());
    std::iter::once(interpreted)
        .chain(targets().into_iter().map(|target| (format!("{target:?}"), run_built(cases, target))))
}
