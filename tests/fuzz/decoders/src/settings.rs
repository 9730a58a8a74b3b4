//! Settings from a file and from the environment. They are only read: nothing that they name is opened or run.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use stoker_config::{Environment, Settings};

pub const FILES: [&str; 3] = [
    "background = true\nstall_ms = 250\non_miss = \"eager\"\nrecompile_limit = 8\nlog = [\"breaks\", \"guards\"]\n",
    "[tool.stoker]\ncache-dir = \"~/plans\"\ncache-size = \"1.5 GB\"\ncc = [\"cc\", \"-O2\"]\nbuild-timeout = \"2 min\"\n",
    "queue_url = 'redis://:pw@queue.invalid:6379/0'\nsecret = '0123456789abcdef'\n[build]\njobs = 0x10\ntimeout = 1.5\n",
];

pub const VARIABLES: [&str; 7] = [
    "STOKER_CACHE_SIZE=10 GiB",
    "STOKER_BUILD_TIMEOUT=1.5 min",
    "STOKER_STALL_MS=250",
    "STOKER_LOG=breaks,recompiles",
    "STOKER_CACHE_DIR=~/plans",
    "STOKER_QUEUE_URL=redis://user:pw@queue.invalid:6379",
    "CC=ccache 'my cc' -O2",
];

pub fn file(input: &[u8]) -> bool {
    let in_file = |name: &str| {
        std::fs::write(name, input).unwrap();
        loads(&|variable| (variable == "STOKER_CONFIG").then(|| name.into()))
    };
    in_file("given.toml") | in_file("pyproject.toml")
}

/// The input is `NAME=value`.
pub fn variable(input: &[u8]) -> bool {
    std::fs::write("pyproject.toml", "[tool.stoker]").unwrap();
    loads(&|name| input.strip_prefix(format!("{name}=").as_bytes()).map(|value| OsString::from_vec(value.to_vec())))
}

/// A refusal names its place and its reason.
fn loads(environment: Environment) -> bool {
    match Settings::load_from(&std::env::current_dir().unwrap(), environment) {
        Ok(settings) => assert!(!settings.cc.is_empty() && settings.build_jobs > 0),
        Err(error) => {
            assert!(!error.place.is_empty() && !error.problem.is_empty());
            return false;
        }
    }
    true
}
