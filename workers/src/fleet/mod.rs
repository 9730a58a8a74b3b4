//! Builds on other machines, through Valkey or Redis Streams.
//!
//! There is a stream for each recipe, so a worker sees only jobs that it would render and build exactly as the
//! trainer would. A job carries loop IR, never source or flags. Its result goes into the shared cache tier, which is
//! where trainers look for it.

mod client;
mod worker;

use bincode::{Decode, Encode};
pub(crate) use client::Request;
use stoker_ir::Digest;
use stoker_ir::loops::{Kernel, Target};
use stoker_storage::{Server, ServerError, hex};
pub use worker::{Event, Worker, WorkerError};

const GROUP: &str = "workers";
/// The one field of a stream entry.
const FIELD: &str = "job";
const LARGEST_JOB: usize = 16 << 20;
const LONGEST_STREAM: usize = 10_000;

#[derive(Encode, Decode)]
struct Job {
    kernels: Vec<Kernel>,
    traceparent: Option<String>,
}

/// The keys that concern one target.
#[derive(Clone, Debug)]
struct Lane {
    target: Target,
    jobs: String,
    /// Exists while a worker serves the lane.
    alive: String,
    /// Jobs that could not be built, kept for a person to look at.
    set_aside: String,
}

impl Lane {
    fn new(server: &Server, target: Target) -> Self {
        let name = format!("{target:?}-{}", &hex(&stoker_ir::digest(&crate::recipe(target)))[..16]);
        let key = |kind| server.key(kind, &name);
        Self { target, jobs: key("jobs"), alive: key("alive"), set_aside: key("set-aside") }
    }
}

/// Holds the reason why a kernel's job was set aside.
fn failure_key(server: &Server, kernel: &Digest) -> String {
    server.key("failed", &hex(kernel))
}

/// Whether a worker with our secret and our release builds for this target.
pub fn has_worker(server: &Server, target: Target) -> Result<bool, ServerError> {
    let is_alive = server.get_signed(&[Lane::new(server, target).alive], None)?.iter().any(Option::is_some);
    if !is_alive {
        // A worker cannot show itself on a server that takes no writes, as a full one does. This gets its reason.
        server.query::<()>(redis::pipe().cmd("SET").arg(server.key("writable", "")).arg(1).arg("EX").arg(1))?;
    }
    Ok(is_alive)
}
