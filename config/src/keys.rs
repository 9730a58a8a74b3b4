//! Every setting, declared once for both the file and the environment.

use std::path::{Path, PathBuf};

use crate::Settings;
use crate::values::{self, Secret};

/// A value as text, with what a path in it is relative to.
#[derive(Clone, Copy)]
pub struct Given<'a> {
    pub text: &'a str,
    pub folder: &'a Path,
    pub home: Option<&'a Path>,
}

pub struct Key {
    pub name: &'static str,
    pub variable: &'static str,
    pub set: fn(&mut Settings, Given) -> Result<(), String>,
}

macro_rules! keys {
    ($($field:ident, $variable:literal, |$given:ident| $value:expr;)*) => {
        pub const KEYS: &[Key] = &[$(Key {
            name: stringify!($field),
            variable: $variable,
            set: |settings, $given| {
                settings.$field = $value;
                Ok(())
            },
        }),*];
    };
}

keys! {
    background, "STOKER_BACKGROUND", |given| Some(values::switch(given.text)?);
    stall_ms, "STOKER_STALL_MS", |given| values::whole(given.text, 0..=3_600_000)?;
    on_miss, "STOKER_ON_MISS", |given| given.text.parse()?;
    recompile_limit, "STOKER_RECOMPILE_LIMIT", |given| values::whole(given.text, 1..=10_000)?;
    log, "STOKER_LOG", |given| given.text.parse()?;
    cache_dir, "STOKER_CACHE_DIR", |given| given.path(given.text)?;
    cache_size, "STOKER_CACHE_SIZE", |given| values::bytes(given.text)?;
    cache_shared, "STOKER_CACHE_SHARED", |given| values::switch(given.text)?;
    cc, "CC", |given| given.command()?;
    target, "STOKER_TARGET", |given| given.text.parse()?;
    build_jobs, "STOKER_BUILD_JOBS", |given| values::whole(given.text, 1..=256)?;
    build_timeout, "STOKER_BUILD_TIMEOUT", |given| values::duration(given.text)?;
    queue_url, "STOKER_QUEUE_URL", |given| Secret::queue_url(given.text)?;
    queue_certificate, "STOKER_QUEUE_CERTIFICATE", |given| Some(given.path(given.text)?);
    queue_key, "STOKER_QUEUE_KEY", |given| Some(given.path(given.text)?);
    secret, "STOKER_SECRET", |given| Secret::signing_key(given.text)?;
}

impl Given<'_> {
    /// The result is absolute, so that a later `chdir` does not move it.
    fn path(self, text: &str) -> Result<PathBuf, String> {
        if text.is_empty() {
            return Err("expected a path, but the value is empty".to_owned());
        }
        if text.starts_with('$') {
            return Err(format!("variables are not expanded in {text:?}; write the full path, or start it with ~/"));
        }
        match Path::new(text).strip_prefix("~") {
            Ok(rest) => Ok(self.home.ok_or("the path starts with ~, but HOME is not set")?.join(rest)),
            Err(_) => Ok(self.folder.join(text)),
        }
    }

    fn command(self) -> Result<Vec<String>, String> {
        let is_one_path = self.text.contains('/') && self.path(self.text)?.is_file();
        let words = if is_one_path { Some(vec![self.text.to_owned()]) } else { shlex::split(self.text) };
        let mut words = words.ok_or_else(|| format!("{:?} has a quote that is never closed", self.text))?;
        let program = words.first_mut().ok_or("expected a C compiler, such as \"cc\", but the value is empty")?;
        if program.contains('/') {
            *program = self.path(program)?.to_string_lossy().into_owned();
        }
        Ok(words)
    }
}
