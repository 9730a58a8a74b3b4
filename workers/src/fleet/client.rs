//! The trainer's side: ask once for each kernel, wait while there is hope, and leave the rest to the local pool.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use stoker_ir::Digest;
use stoker_ir::loops::Target;
use stoker_storage::{Cache, Server, ServerError, hex};

use super::jobs::LARGEST_JOB;
use super::{Lane, Work, failure_key, has_worker};
use crate::builder::split;
use crate::found::{Found, Origin};

/// How many workers a small request is spread over.
const SPREAD: usize = 4;
/// A claim says that some trainer has queued a kernel. It lapses soon after that trainer does.
pub const CLAIM_SECONDS: u64 = 10;
pub const REVIEW_EVERY: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub struct Request<'a> {
    pub cache: &'a Cache,
    pub target: Target,
    /// How long to go on with no kernel arriving.
    pub patience: Duration,
    pub keep_going: &'a dyn Fn() -> bool,
}

impl Request<'_> {
    /// Adds to `found` all that the fleet has or will build.
    pub fn gather(&self, server: &Server, found: &mut Found) -> Result<(), ServerError> {
        self.collect(server, found, Origin::Cache)?;
        if found.is_complete() {
            return Ok(());
        }
        let _waiting = tracing::info_span!("queue", kernels = found.missing().len() as i64).entered();
        let mut claimed = HashSet::new();
        let (mut progressed, mut next_review) = (Instant::now(), Instant::now());
        while !found.is_complete() && (self.keep_going)() {
            if Instant::now() >= next_review {
                let obstacle = match self.obstacle(server, found, progressed)? {
                    None => self.submit(server, found, &mut claimed)?,
                    obstacle => obstacle,
                };
                if let Some(obstacle) = obstacle {
                    let text = format!("building on this machine: on the queue at {}, {obstacle}", server.address());
                    self.cache.warnings().once("queue", &text);
                    break;
                }
                next_review = Instant::now() + REVIEW_EVERY;
            }
            pause_since(progressed);
            if self.collect(server, found, Origin::Remote)? {
                progressed = Instant::now();
            }
        }
        Ok(())
    }

    /// Whether anything came.
    fn collect(&self, server: &Server, found: &mut Found, origin: Origin) -> Result<bool, ServerError> {
        let missing = missing_keys(found);
        for library in server.libraries(&missing)? {
            self.cache.store_library(&library, None, Duration::ZERO);
            found.add(library, origin);
        }
        Ok(found.missing().len() < missing.len())
    }

    fn obstacle(&self, server: &Server, found: &Found, progressed: Instant) -> Result<Option<String>, ServerError> {
        if !has_worker(server, self.target)? {
            return Ok(Some(format!("no worker with this secret and release builds for {:?}", self.target)));
        }
        if progressed.elapsed() > self.patience {
            return Ok(Some(format!("nothing was built for {:?}, which is the build_timeout", self.patience)));
        }
        let failures: Vec<_> = missing_keys(found).iter().map(|kernel| failure_key(server, kernel)).collect();
        let reason = server.get_signed(&failures, None)?.into_iter().flatten().next();
        Ok(reason.map(|reason| format!("a job was set aside: {}", String::from_utf8_lossy(&reason))))
    }

    /// Renews our claims, and queues the kernels that nobody has claimed. Gives the obstacle, if it meets one.
    fn submit(
        &self,
        server: &Server,
        found: &Found,
        claimed: &mut HashSet<Digest>,
    ) -> Result<Option<String>, ServerError> {
        let lane = Lane::new(server, Work::Building(self.target));
        // A job stays on the stream until its result is stored. So with none there, a full server has evicted our jobs
        // or their results, and our claims must lapse for them to be queued again.
        if !claimed.is_empty() && server.query::<(u64,)>(redis::pipe().cmd("XLEN").arg(&lane.jobs))? == (0,) {
            claimed.clear();
        }
        let missing = found.missing();
        let mut claiming = redis::pipe();
        for (kernel, _) in &missing {
            let claim = server.key("claim", &hex(kernel));
            // One of ours is won again only if the server has lost it, and with it the job.
            claiming.cmd("SET").arg(&claim).arg(1).arg("NX").arg("EX").arg(CLAIM_SECONDS);
            if claimed.contains(kernel) {
                claiming.cmd("EXPIRE").arg(&claim).arg(CLAIM_SECONDS).ignore();
            }
        }
        let outcomes: Vec<Option<String>> = server.query(&claiming)?;
        let won: Vec<_> = missing.into_iter().zip(outcomes).filter_map(|(kernel, won)| won.map(|_| kernel)).collect();
        claimed.extend(won.iter().map(|(key, _)| *key));

        for batch in split(won, SPREAD) {
            if !lane.add(server, batch.into_iter().map(|(_, kernel)| kernel).collect::<Vec<_>>())? {
                return Ok(Some(format!("a job may not exceed {} MiB, or be deeply nested", LARGEST_JOB >> 20)));
            }
        }
        Ok(None)
    }
}

/// The longer nothing has come, the less often it is looked for.
pub fn pause_since(progressed: Instant) {
    let pause = (progressed.elapsed() / 8).clamp(Duration::from_millis(10), LONGEST_PAUSE);
    stoker_process::forks::resting(|| std::thread::sleep(pause));
}

fn missing_keys(found: &Found) -> Vec<Digest> {
    found.missing().into_iter().map(|(key, _)| key).collect()
}
