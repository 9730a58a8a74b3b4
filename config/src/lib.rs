//! Typed settings. The environment beats `stoker.toml`, and callers let their keywords beat both.

mod file;
mod keys;
mod values;

use std::ffi::OsString;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keys::KEYS;
pub use values::{Log, OnMiss, Secret, Vectors, nearest};

/// A setting that cannot be used. It never holds a secret's value.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ConfigError {
    /// A file with its line, or an environment variable.
    pub place: String,
    pub problem: String,
}

/// `config/stoker.toml` says what each one does.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `None` leaves the choice to the caller, which knows whether torch is in deterministic mode.
    pub background: Option<bool>,
    pub stall_ms: u64,
    pub on_miss: OnMiss,
    pub recompile_limit: u32,
    pub log: Log,
    pub cache_dir: PathBuf,
    /// In bytes.
    pub cache_size: u64,
    pub cache_shared: bool,
    /// A program and its first arguments. Never empty.
    pub cc: Vec<String>,
    pub target: Vectors,
    pub build_jobs: usize,
    pub build_timeout: Duration,
    /// Kept as a secret because it may hold a password.
    pub queue_url: Option<Secret>,
    /// PEM files with which to answer a queue that asks who we are.
    pub queue_certificate: Option<PathBuf>,
    pub queue_key: Option<PathBuf>,
    pub secret: Option<Secret>,
    /// The file that was read.
    pub file: Option<PathBuf>,
}

/// Looks up an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<OsString>;

impl Settings {
    /// The defaults, around a cache in this folder.
    pub fn with_cache_dir(cache_dir: impl Into<PathBuf>) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            background: None,
            stall_ms: 250,
            on_miss: OnMiss::Compile,
            recompile_limit: 8,
            log: Log::default(),
            cache_dir: cache_dir.into(),
            cache_size: 2_000_000_000,
            cache_shared: false,
            cc: vec!["cc".to_owned()],
            target: Vectors::Native,
            build_jobs: cores.min(8),
            build_timeout: Duration::from_secs(120),
            queue_url: None,
            queue_certificate: None,
            queue_key: None,
            secret: None,
            file: None,
        }
    }

    /// Reads this process's environment, and the file nearest to its working folder.
    pub fn load() -> Result<Self, ConfigError> {
        Self::load_from(&std::env::current_dir().unwrap_or_default(), &|name| std::env::var_os(name))
    }

    pub fn load_from(folder: &Path, environment: Environment) -> Result<Self, ConfigError> {
        // Job scripts often export a variable with nothing in it, and mean that it is not set.
        let variable = |name: &str| environment(name).filter(|value| !value.is_empty());
        let home = variable("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        // XDG has a relative path ignored, and here it would move with each `chdir`.
        let caches = variable("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let caches = caches.or_else(|| Some(home.as_ref()?.join(".cache")));
        let mut settings = Self::with_cache_dir(caches.unwrap_or_else(std::env::temp_dir).join("stoker"));

        let found = match variable("STOKER_CONFIG") {
            Some(path) => Some(file::read(&folder.join(path))?),
            None => file::find(folder)?,
        };
        if let Some(found) = found {
            found.apply(&mut settings, home.as_deref())?;
            settings.file = Some(found.path);
        }

        for key in KEYS {
            let Some(value) = variable(key.variable) else { continue };
            let error = |problem| ConfigError { place: key.variable.to_owned(), problem };
            let text = value.to_str().ok_or_else(|| error("the value is not UTF-8".to_owned()))?;
            (key.set)(&mut settings, keys::Given { text: text.trim(), folder, home: home.as_deref() })
                .map_err(error)?;
        }
        Ok(settings)
    }
}
