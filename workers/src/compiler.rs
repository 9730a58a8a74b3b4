//! Runs the C compiler, or NVRTC for a GPU.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use stoker_config::Settings;
use stoker_ir::Digest;
use stoker_ir::loops::{Kernel, Target};
use stoker_process::Environment;

use crate::BuildError;
use crate::process::Group;

const SCRATCH_PREFIX: &str = "stoker-build-";
const TRIVIAL_SOURCE: &str = "int stoker_probe(void) { return 0; }\n";

/// Called often while a compiler runs. Returning false gives up the build.
pub type KeepGoing<'a> = &'a mut dyn FnMut() -> bool;

#[derive(Clone, Debug)]
pub struct Compiler {
    words: Vec<String>,
    limit: Duration,
    environment: Environment,
    scratch: PathBuf,
}

impl Compiler {
    pub fn new(settings: &Settings) -> Self {
        let (environment, scratch) = (Environment::copy(), std::env::temp_dir());
        Self { words: settings.cc.clone(), limit: settings.build_timeout, environment, scratch }
    }

    pub fn name(&self) -> String {
        self.words.join(" ")
    }

    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// Changes with the compiler, but not with where it is installed. `None` if there is no such program.
    ///
    /// It reads the program instead of asking for its version, so that a restart runs nothing that could hang.
    pub fn identity(&self) -> Option<Digest> {
        let contents = |word: &String| {
            let file = File::open(find_program(word, &self.environment)?).ok()?;
            let (length, mut start) = (file.metadata().ok()?.len(), Vec::new());
            file.take(1 << 18).read_to_end(&mut start).ok()?;
            Some(stoker_ir::digest(&(length, start)))
        };
        let (program, arguments) = self.words.split_first()?;
        // In `ccache gcc` an argument is a program too.
        let arguments: Vec<_> = arguments.iter().map(|word| contents(word).ok_or(word)).collect();
        Some(stoker_ir::digest(&(contents(program)?, arguments)))
    }

    /// Builds one shared object or cubin that holds all of these kernels.
    pub fn build(&self, kernels: &[&Kernel], target: Target, keep_going: KeepGoing) -> Result<Vec<u8>, BuildError> {
        if let Target::Cuda(gpu) = target {
            return crate::nvrtc::build(kernels, gpu, keep_going);
        }
        let source = stoker_codegen::render(kernels, target);
        match self.run(&source, target, keep_going) {
            Err(BuildError::Rejected { .. }) => self.probe(target, keep_going)?,
            built => return built,
        }
        // It may have been killed for want of memory, which is no fault of the kernel's.
        self.run(&source, target, keep_going)
    }

    /// Whether the compiler can build anything at all for a target.
    pub fn probe(&self, target: Target, keep_going: KeepGoing) -> Result<(), BuildError> {
        if let Target::Cuda(gpu) = target {
            return crate::nvrtc::probe(gpu).map(drop);
        }
        match self.run(TRIVIAL_SOURCE, target, keep_going) {
            Err(BuildError::Rejected { compiler, output }) => Err(BuildError::NoCompiler { compiler, cause: output }),
            other => other.map(drop),
        }
    }

    fn run(&self, source: &str, target: Target, keep_going: KeepGoing) -> Result<Vec<u8>, BuildError> {
        let no_scratch = |cause: io::Error| BuildError::NoScratch(format!("{}: {cause}", self.scratch.display()));
        let scratch = tempfile::Builder::new().prefix(SCRATCH_PREFIX).tempdir_in(&self.scratch).map_err(no_scratch)?;
        let folder = scratch.path();
        fs::write(folder.join("kernels.c"), source).map_err(no_scratch)?;
        // A file cannot fill up and block the compiler, as a pipe can.
        let log = File::create(folder.join("log")).map_err(no_scratch)?;

        let no_compiler = |cause: String| BuildError::NoCompiler { compiler: self.name(), cause };
        let program = find_program(&self.words[0], &self.environment);
        let mut command =
            self.environment.command(program.ok_or_else(|| no_compiler("there is no such program".into()))?);
        // A driver such as g++ would otherwise take it for C++.
        command
            .args(&self.words[1..])
            .args(["-x", "c", "kernels.c"])
            .args(stoker_codegen::flags(target))
            .args(["-o", "kernels.so"]);
        // With its own temporary files in here too, a killed compiler leaves nothing behind.
        command.current_dir(folder).env("TMPDIR", folder).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        let mut group = Group::start(&mut command).map_err(|cause| no_compiler(cause.to_string()))?;

        let deadline = Instant::now() + self.limit;
        let status = loop {
            match group.poll() {
                Ok(Some(status)) => break Some(status),
                // A program that ignores SIGCHLD gets no status. A linker that fails removes its output.
                Err(_) => break None,
                Ok(None) if !keep_going() => return Err(BuildError::Stopped),
                Ok(None) if Instant::now() < deadline => {}
                Ok(None) => return Err(BuildError::TimedOut { compiler: self.name(), limit: self.limit }),
            }
        };
        let failure = match (status, fs::read(folder.join("kernels.so"))) {
            (Some(status), _) if !status.success() => status.to_string(),
            (_, Ok(bytes)) if is_object_for(target, &bytes) => return Ok(bytes),
            _ => format!("it wrote no shared object for {target:?}"),
        };
        let output = first_error(&folder.join("log")).map_or(failure.clone(), |line| format!("{line} ({failure})"));
        Err(BuildError::Rejected { compiler: self.name(), output })
    }
}

/// Some targets need no flags, so a compiler for another architecture would build them without complaint.
fn is_object_for(target: Target, bytes: &[u8]) -> bool {
    let machine = match target {
        Target::Sse2 | Target::Avx2 | Target::Avx512 => libc::EM_X86_64,
        Target::Neon => libc::EM_AARCH64,
        Target::Cuda(_) => return false,
    };
    bytes.starts_with(b"\x7fELF") && bytes.get(18..20) == Some(&machine.to_le_bytes())
}

fn first_error(log: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(log).ok()?.take(1 << 16).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let line = text.lines().find(|line| line.contains("error")).or_else(|| text.lines().next())?;
    Some(line.chars().take(400).collect())
}

fn find_program(word: &str, environment: &Environment) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    if word.contains('/') {
        return Some(PathBuf::from(word)).filter(runs);
    }
    let folders = std::env::split_paths(environment.get("PATH").unwrap_or("/bin:/usr/bin".as_ref()));
    std::path::absolute(folders.map(|folder| folder.join(word)).find(runs)?).ok()
}

/// Removes the scratch folders of processes that were killed in the middle of a build.
pub fn sweep_scratch(folder: &Path) {
    // Twice the longest `build_timeout` that the settings allow.
    const ABANDONED: Duration = Duration::from_secs(2 * 3600);
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry.file_name().as_encoded_bytes().starts_with(SCRATCH_PREFIX.as_bytes()) && age() > Some(ABANDONED) {
            fs::remove_dir_all(entry.path()).ok();
        }
    }
}
