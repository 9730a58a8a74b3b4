//! Lowers and builds on other machines, through Valkey or Redis Streams.
//!
//! There is a stream for each recipe, so a worker sees only jobs that it would do exactly as the trainer would. A job
//! carries graphs or loop IR, never source or flags. Its result goes into the shared cache tier, which is where
//! trainers look for it.

mod client;
pub mod jobs;
mod lowering;
mod tasks;
mod worker;

use bincode::{Decode, Encode};
pub(crate) use client::Request;
use jobs::Job;
pub(crate) use lowering::lower;
use stoker_ir::Digest;
use stoker_ir::loops::Target;
use stoker_storage::{Server, ServerError, encode, hex};
pub use worker::{Event, Worker, WorkerError};

const GROUP: &str = "workers";
/// The one field of a stream entry.
const FIELD: &str = "job";
const LONGEST_STREAM: usize = 10_000;

#[derive(Clone, Copy, Debug)]
enum Work {
    Lowering,
    Building(Target),
}

/// The keys that concern one kind of work.
#[derive(Clone, Debug)]
struct Lane {
    work: Work,
    jobs: String,
    /// Exists while a worker serves the lane.
    alive: String,
    /// Jobs that could not be done, kept for a person to look at.
    set_aside: String,
}

impl Lane {
    fn new(server: &Server, work: Work) -> Self {
        let name = match work {
            Work::Lowering => format!("lowering-{}", stoker_passes::VERSION),
            Work::Building(target) => format!("{target:?}-{}", &hex(&stoker_ir::digest(&crate::recipe(target)))[..16]),
        };
        let key = |kind| server.key(kind, &name);
        Self { work, jobs: key("jobs"), alive: key("alive"), set_aside: key("set-aside") }
    }

    fn has_worker(&self, server: &Server) -> Result<bool, ServerError> {
        Ok(server.get_signed(std::slice::from_ref(&self.alive), None)?.iter().any(Option::is_some))
    }

    /// False for work past the limits within which a worker reads a job.
    fn add<T: Encode + Decode<()>>(&self, server: &Server, work: T) -> Result<bool, ServerError> {
        let job = encode(&Job { work, traceparent: stoker_telemetry::traceparent(&tracing::Span::current()) });
        if jobs::decode::<Job<T>>(&job).is_none() {
            return Ok(false);
        }
        let mut adding = redis::pipe();
        adding.cmd("XADD").arg(&self.jobs).arg("MAXLEN").arg("~").arg(LONGEST_STREAM).arg("*");
        server.query::<()>(adding.arg(FIELD).arg(server.sign(&self.jobs, &job))).map(|()| true)
    }
}

fn lowering_id(job: &stoker_passes::Job) -> Digest {
    stoker_ir::digest(&(stoker_passes::VERSION, job))
}

fn lowered_key(server: &Server, id: &Digest) -> String {
    server.key("lowered", &hex(id))
}

/// Holds the reason why the job of a kernel, or of a lowering, was set aside.
fn failure_key(server: &Server, kernel: &Digest) -> String {
    server.key("failed", &hex(kernel))
}

/// Whether a worker with our secret and our release builds for this target.
pub fn has_worker(server: &Server, target: Target) -> Result<bool, ServerError> {
    let is_alive = Lane::new(server, Work::Building(target)).has_worker(server)?;
    if !is_alive {
        // A worker cannot show itself on a server that takes no writes, as a full one does. This gets its reason.
        server.query::<()>(redis::pipe().cmd("SET").arg(server.key("writable", "")).arg(1).arg("EX").arg(1))?;
    }
    Ok(is_alive)
}
