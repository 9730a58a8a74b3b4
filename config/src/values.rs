//! The kinds of value that settings take, read from text.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

/// The choice that `word` most resembles.
pub fn nearest<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> &'a str {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let likeness = |choice: &str| strsim::jaro_winkler(&word, choice) + strsim::sorensen_dice(&word, choice);
    choices.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

fn not_one_of<'a>(word: &str, choices: impl Iterator<Item = &'a str>) -> String {
    let choices: Vec<_> = choices.collect();
    format!("{word:?} is not one of {}; did you mean {:?}?", choices.join(", "), nearest(word, choices))
}

fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    chosen.map(|(_, value)| *value).ok_or_else(|| not_one_of(word, choices.iter().map(|(name, _)| *name)))
}

pub fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "yes" | "on" => Ok(true),
        "0" | "no" | "off" => Ok(false),
        _ => choose(text, &[("true", true), ("false", false)]),
    }
}

pub fn whole<T: FromStr + PartialOrd + Display>(text: &str, range: RangeInclusive<T>) -> Result<T, String> {
    let number = text.strip_suffix(".0").unwrap_or(text).parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected a whole number from {} to {}, not {text:?}", range.start(), range.end()))
}

/// A number and its unit in lower case, with or without a space between them.
fn quantity(text: &str) -> Option<(f64, String)> {
    let number = text.trim_end_matches(char::is_alphabetic);
    Some((number.trim().parse().ok()?, text[number.len()..].to_ascii_lowercase()))
}

pub fn bytes(text: &str) -> Result<u64, String> {
    let read = |(number, unit): (f64, String)| {
        let prefix = unit.strip_suffix('b').unwrap_or(&unit);
        let (prefix, base) = prefix.strip_suffix('i').map_or((prefix, 1000_f64), |prefix| (prefix, 1024.0));
        let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)?;
        Some(number * base.powi(power as i32))
    };
    match quantity(text).and_then(read) {
        Some(bytes) if bytes >= 1000.0 => Ok(bytes as u64),
        _ => Err(format!("expected a size of 1 kB or more, such as \"500 MB\" or \"2 GiB\", not {text:?}")),
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let read = |(number, unit): (f64, String)| match unit.as_str() {
        "ms" => Some(number / 1000.0),
        "" | "s" | "sec" | "second" | "seconds" => Some(number),
        "m" | "min" | "minute" | "minutes" => Some(number * 60.0),
        "h" | "hour" | "hours" => Some(number * 3600.0),
        _ => None,
    };
    match quantity(text).and_then(read) {
        Some(seconds) if seconds > 0.0 && seconds <= 3600.0 => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(format!("expected a time of up to an hour, such as \"90 s\" or \"5 min\", not {text:?}")),
    }
}

/// What a call does when no installed or cached plan matches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnMiss {
    Compile,
    Eager,
    Raise,
}

impl FromStr for OnMiss {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        choose(text, &[("compile", Self::Compile), ("eager", Self::Eager), ("raise", Self::Raise)])
    }
}

/// The instruction sets that kernels are built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vectors {
    /// The widest that this processor has.
    Native,
    Sse2,
    Avx2,
    Avx512,
    Neon,
}

impl FromStr for Vectors {
    type Err = String;

    /// The C compiler builds only for its own architecture.
    fn from_str(text: &str) -> Result<Self, String> {
        if cfg!(target_arch = "aarch64") {
            return choose(text, &[("native", Self::Native), ("neon", Self::Neon)]);
        }
        choose(text, &[("native", Self::Native), ("sse2", Self::Sse2), ("avx2", Self::Avx2), ("avx512", Self::Avx512)])
    }
}

/// What is reported on standard error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Log {
    pub compiles: bool,
    pub breaks: bool,
    pub recompiles: bool,
    pub bytecode: bool,
    pub source: bool,
    pub graph: bool,
    pub guards: bool,
    pub kernels: bool,
}

impl FromStr for Log {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const INFO: &str = "compiles breaks recompiles";
        const DETAIL: &str = "bytecode source graph guards kernels";
        let mut log = Self::default();
        let mut words: Vec<_> = text.split([',', ' ']).collect();
        while let Some(word) = words.pop() {
            match word.to_ascii_lowercase().as_str() {
                "compiles" => log.compiles = true,
                "breaks" | "graph_breaks" => log.breaks = true,
                "recompiles" => log.recompiles = true,
                "bytecode" => log.bytecode = true,
                "source" => log.source = true,
                "graph" => log.graph = true,
                "guards" => log.guards = true,
                "kernels" => log.kernels = true,
                "info" | "1" | "true" | "on" => words.extend(INFO.split(' ')),
                "all" | "debug" => words.extend(INFO.split(' ').chain(DETAIL.split(' '))),
                // Warnings and errors are always shown.
                "" | "off" | "0" | "false" | "warn" | "warning" | "error" => {}
                _ => return Err(not_one_of(word, INFO.split(' ').chain(DETAIL.split(' ')).chain(["info", "all"]))),
            }
        }
        Ok(log)
    }
}

/// Text that must not reach a log, a span or an error.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    const SHORTEST_KEY: usize = 16;

    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    pub(crate) fn queue_url(text: &str) -> Result<Option<Self>, String> {
        match text.split_once("://") {
            Some(("redis" | "rediss" | "valkey" | "valkeys", _)) => Ok(Some(Self::new(text))),
            None if text.is_empty() => Ok(None),
            _ => Err("expected an address such as redis://host:6379, or rediss://host:6379 for TLS".to_owned()),
        }
    }

    pub(crate) fn signing_key(text: &str) -> Result<Option<Self>, String> {
        match text.len() {
            0 => Ok(None),
            Self::SHORTEST_KEY.. => Ok(Some(Self::new(text))),
            _ => Err(format!("use at least {} characters; `openssl rand -hex 32` makes some", Self::SHORTEST_KEY)),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}
