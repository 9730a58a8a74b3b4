//! Kernels and stand-in compilers, for the tests of local and remote builds.
#![allow(dead_code, reason = "each test file uses a part")]

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use stoker_config::Settings;
use stoker_ir::loops::{Expr, Kernel, Memory, Reg, Stmt};
use stoker_ir::{DType, Size};
use stoker_storage::{Cache, Warnings};
use stoker_workers::{BuildError, Builder, Built};

/// Stores its number.
pub fn kernel(number: i64) -> Kernel {
    let store = Stmt::Store { memory: Memory::Buffer(0), index: Size::from(0), value: Reg(0), add: false };
    let body = vec![Stmt::Let(Reg(0), Expr::Int(number)), store];
    Kernel { buffers: vec![DType::I64], regs: vec![DType::I64], body, ..Kernel::default() }
}

/// Writes a compiler that runs `script`, and gives its path.
pub fn compiler(folder: &Path, name: &str, script: &str) -> String {
    let path = folder.join(name);
    // A file that this process has open for writing cannot be run, and other threads' children inherit it for a moment.
    let source = path.with_extension("source");
    fs::write(&source, format!("#!/bin/sh\nhome='{}'\n{script}\n", folder.display())).unwrap();
    assert!(std::process::Command::new("cp").args([&source, &path]).status().unwrap().success());
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path.to_str().unwrap().to_owned()
}

/// Given a kernel, it starts a child as `cc` does, writes the child's number and its own folder to `stuck`, and hangs.
pub const HANGS: &str = r#"grep -q kernel_ kernels.c || exec cc "$@"
sleep 60 & echo "$! $PWD" > "$home/stuck.new"; mv "$home/stuck.new" "$home/stuck"; wait"#;

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Stands for one training process.
pub struct Trainer {
    pub cache: Arc<Cache>,
    pub builder: Builder,
    heard: Arc<Mutex<Vec<String>>>,
}

impl Trainer {
    pub fn new(settings: &Settings) -> Self {
        let heard = Arc::<Mutex<Vec<String>>>::default();
        let sink = heard.clone();
        let warnings = Warnings::new(move |text| sink.lock().unwrap().push(text.to_owned()));
        let cache = Cache::open(settings, Vec::new(), warnings);
        Self { builder: Builder::new(settings, cache.clone()), cache, heard }
    }

    /// Also checks that each kernel's library has its symbol.
    pub fn build(&self, numbers: impl IntoIterator<Item = i64>) -> Result<Built, BuildError> {
        let kernels: Vec<_> = numbers.into_iter().map(kernel).collect();
        let built = self.builder.build(&kernels.iter().collect::<Vec<_>>(), stoker_codegen::host_target())?;
        assert_eq!(built.kernels.len(), kernels.len());
        for (kernel, location) in kernels.iter().zip(&built.kernels) {
            let symbol = stoker_codegen::symbol(kernel);
            assert_eq!(location.symbol, symbol);
            assert!(built.libraries[location.library].windows(symbol.len()).any(|bytes| bytes == symbol.as_bytes()));
        }
        Ok(built)
    }

    /// The kernels that were cached, built here, and built by workers.
    pub fn counts(&self, numbers: impl IntoIterator<Item = i64>) -> [usize; 3] {
        let built = self.build(numbers).unwrap();
        [built.cached, built.local_builds, built.remote_builds]
    }

    pub fn warnings(&self) -> Vec<String> {
        self.heard.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn assert_warned_once(&self, of: &str) {
        assert!(matches!(&self.warnings()[..], [only] if only.contains(of)), "{:?}", self.warnings());
    }
}
