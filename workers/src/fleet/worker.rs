//! The worker's side: take a job, have it done, acknowledge it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use redis::streams::{
    StreamAutoClaimReply, StreamId, StreamInfoConsumersReply, StreamPendingCountReply, StreamReadReply,
};
use stoker_config::Settings;
use stoker_ir::loops::Target;
use stoker_storage::{Server, ServerError, Warnings};
use tracing::Dispatch;

use super::tasks::{Outcome, Task};
use super::{FIELD, GROUP, Lane, Work, failure_key};
use crate::compiler::sweep_scratch;
use crate::{BuildError, Compiler};

const TARGETS: [Target; 4] = [Target::Sse2, Target::Avx2, Target::Avx512, Target::Neon];
/// How often a worker shows that it is alive, and that it is still building its job.
pub const HEARTBEAT: Duration = Duration::from_millis(500);
const ALIVE_SECONDS: u64 = 5;
/// A job with no heartbeat for this long goes to another worker.
const ABANDONED_MS: u64 = 4000;
/// A consumer with no job that has been silent for this long belonged to a worker that was killed.
const FORGOTTEN_MS: usize = 3600 * 1000;
const FAILURE_SECONDS: u64 = 60;
const SET_ASIDE_KEPT: usize = 100;
/// The streams of a release that no longer runs go away after this.
const STREAM_SECONDS: u64 = 24 * 3600;

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error("a worker needs STOKER_QUEUE_URL, such as redis://host:6379, and STOKER_SECRET")]
    NoQueue,
    #[error(transparent)]
    Server(#[from] ServerError),
    #[error(transparent)]
    Compiler(#[from] BuildError),
}

/// What an operator may want in a log.
#[derive(Debug)]
pub enum Event {
    Lowered { graphs: usize },
    Built { kernels: usize, target: Target },
    SetAside { reason: String },
    Disconnected(ServerError),
    Reconnected,
}

pub struct Worker {
    server: Server,
    compiler: Compiler,
    lanes: Vec<Lane>,
    threads: usize,
    /// Unique in the fleet, although every container has the same process number.
    name: String,
    backlog: Arc<AtomicU64>,
}

impl Worker {
    /// Finds the targets that the compiler can build, and offers them to trainers.
    pub fn join(settings: &Settings, warnings: Warnings) -> Result<Self, WorkerError> {
        let server = Server::new(settings, warnings)?.ok_or(WorkerError::NoQueue)?;
        server.refuse_cluster()?;
        let compiler = Compiler::new(settings);
        let (mut lanes, mut refusal) = (Vec::new(), None);
        for target in TARGETS {
            match compiler.probe(target, &mut || true) {
                Ok(()) => lanes.push(Lane::new(&server, Work::Building(target))),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        if let Some(error) = refusal.filter(|_| lanes.is_empty()) {
            return Err(error.into());
        }
        lanes.extend(crate::nvrtc::targets().into_iter().map(|target| Lane::new(&server, Work::Building(target))));
        lanes.push(Lane::new(&server, Work::Lowering));
        sweep_scratch(&std::env::temp_dir());
        let name = format!("{}-{:x}", std::process::id(), UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
        let worker = Self { server, compiler, lanes, threads: settings.build_jobs, name, backlog: Arc::default() };
        worker.announce()?;
        worker.forget_the_dead()?;
        Ok(worker)
    }

    /// The server keeps a consumer until it is told otherwise.
    fn forget_the_dead(&self) -> Result<(), ServerError> {
        for lane in &self.lanes {
            let (known,): (StreamInfoConsumersReply,) =
                self.server.query(redis::pipe().cmd("XINFO").arg("CONSUMERS").arg(&lane.jobs).arg(GROUP))?;
            for dead in known.consumers.iter().filter(|consumer| consumer.pending == 0 && consumer.idle > FORGOTTEN_MS)
            {
                self.remove_consumer(lane, &dead.name)?;
            }
        }
        Ok(())
    }

    fn remove_consumer(&self, lane: &Lane, consumer: &str) -> Result<(), ServerError> {
        self.server.query(redis::pipe().cmd("XGROUP").arg("DELCONSUMER").arg(&lane.jobs).arg(GROUP).arg(consumer))
    }

    pub fn targets(&self) -> Vec<Target> {
        self.lanes
            .iter()
            .filter_map(|lane| if let Work::Building(target) = lane.work { Some(target) } else { None })
            .collect()
    }

    /// The jobs waiting or being built in this worker's streams, as of its last heartbeat.
    pub fn backlog(&self) -> Arc<AtomicU64> {
        self.backlog.clone()
    }

    /// Serves until `draining` is set, and then finishes the jobs that it has taken.
    pub fn serve(&self, draining: &AtomicBool, report: &(dyn Fn(Event) + Sync)) {
        // A server can take heartbeats and still refuse jobs or results, for want of memory or of a permission.
        let last_turn = &Mutex::new(Ok(()));
        let last_turn = || last_turn.lock().unwrap_or_else(PoisonError::into_inner);
        thread::scope(|scope| {
            for number in 0..self.threads {
                let (consumer, dispatch) = (format!("{}-{number}", self.name), Dispatch::default());
                let work = move || self.work(&consumer, draining, report, &|outcome| *last_turn() = outcome);
                let builder = thread::Builder::new().name(format!("stoker-build-{number}")).stack_size(16 << 20);
                let spawned = builder.spawn_scoped(scope, move || tracing::dispatcher::with_default(&dispatch, work));
                spawned.expect("a worker can start its threads");
            }
            let mut connected = true;
            while !draining.load(Ordering::Relaxed) {
                thread::sleep(HEARTBEAT);
                let outcome = self.announce().and_then(|()| last_turn().clone());
                if std::mem::replace(&mut connected, outcome.is_ok()) != connected {
                    report(outcome.map_or_else(Event::Disconnected, |()| Event::Reconnected));
                }
            }
        });
    }

    /// It also makes the groups again on a server that has restarted and forgotten them.
    fn announce(&self) -> Result<(), ServerError> {
        let (mut grouping, mut commands) = (redis::pipe(), redis::pipe());
        for lane in &self.lanes {
            grouping.cmd("XGROUP").arg("CREATE").arg(&lane.jobs).arg(GROUP).arg(0).arg("MKSTREAM");
            commands.cmd("XPENDING").arg(&lane.jobs).arg(GROUP).ignore();
            commands.cmd("EXPIRE").arg(&lane.jobs).arg(STREAM_SECONDS).ignore();
            self.server.set_signed(&mut commands, &lane.alive, &[], ALIVE_SECONDS);
            commands.cmd("XLEN").arg(&lane.jobs);
        }
        let lengths: Vec<u64> = self.server.query(&commands).or_else(|_| {
            // This fails for groups that exist. The second try shows whether they all do.
            self.server.query::<()>(&grouping).ok();
            self.server.query(&commands)
        })?;
        self.backlog.store(lengths.iter().sum(), Ordering::Relaxed);
        Ok(())
    }

    fn work(
        &self,
        consumer: &str,
        draining: &AtomicBool,
        report: &dyn Fn(Event),
        note: &dyn Fn(Result<(), ServerError>),
    ) {
        let mut next_reclaim = Instant::now();
        while !draining.load(Ordering::Relaxed) {
            let mut turn = || {
                let abandoned = if Instant::now() >= next_reclaim { self.reclaim(consumer)? } else { None };
                if abandoned.is_none() && Instant::now() >= next_reclaim {
                    next_reclaim = Instant::now() + HEARTBEAT;
                }
                let taken = abandoned.map_or_else(|| self.take_new(consumer), |delivery| Ok(vec![delivery]))?;
                (0..taken.len())
                    .try_for_each(|next| self.handle(&taken[next], &|| self.renew(&taken[next..], consumer), report))
            };
            let outcome = turn();
            note(outcome.clone());
            // A job that was not acknowledged will be reclaimed.
            if outcome.is_err() {
                thread::sleep(HEARTBEAT);
            }
        }
        self.leave(consumer).ok();
    }

    fn reclaim(&self, consumer: &str) -> Result<Option<Delivery<'_>>, ServerError> {
        for lane in &self.lanes {
            if let Some(entry) = self.claim_abandoned(lane, consumer)? {
                let mut counting = redis::pipe();
                counting.cmd("XPENDING").arg(&lane.jobs).arg(GROUP).arg(&entry.id).arg(&entry.id).arg(1);
                let (pending,): (StreamPendingCountReply,) = self.server.query(&counting)?;
                let count = pending.ids.first().map_or(1, |pending| pending.times_delivered);
                return Ok(Some(Delivery { lane, entry, count }));
            }
        }
        Ok(None)
    }

    /// XAUTOCLAIM looks at only ten jobs, and in a large fleet the oldest ten are still being built.
    fn claim_abandoned(&self, lane: &Lane, consumer: &str) -> Result<Option<StreamId>, ServerError> {
        let mut listing = redis::pipe();
        listing.cmd("XPENDING").arg(&lane.jobs).arg(GROUP).arg("IDLE").arg(ABANDONED_MS).arg("-").arg("+").arg(1);
        let (silent,): (StreamPendingCountReply,) = self.server.query(&listing)?;
        let Some(oldest) = silent.ids.first() else { return Ok(None) };
        let mut claiming = redis::pipe();
        claiming.cmd("XAUTOCLAIM").arg(&lane.jobs).arg(GROUP).arg(consumer).arg(ABANDONED_MS).arg(&oldest.id);
        let (reply,): (StreamAutoClaimReply,) = self.server.query(claiming.arg("COUNT").arg(1))?;
        Ok(reply.claimed.into_iter().next())
    }

    fn take_new(&self, consumer: &str) -> Result<Vec<Delivery<'_>>, ServerError> {
        let streams: Vec<_> = self.lanes.iter().map(|lane| &lane.jobs).collect();
        let mut reading = redis::pipe();
        reading.cmd("XREADGROUP").arg("GROUP").arg(GROUP).arg(consumer).arg("COUNT").arg(1);
        reading
            .arg("BLOCK")
            .arg(HEARTBEAT.as_millis() as u64)
            .arg("STREAMS")
            .arg(&streams)
            .arg(vec![">"; streams.len()]);
        let (reply,): (Option<StreamReadReply>,) = self.server.query(&reading)?;
        let mut deliveries = Vec::new();
        for stream in reply.into_iter().flat_map(|reply| reply.keys) {
            if let Some(lane) = self.lanes.iter().find(|lane| lane.jobs == stream.key) {
                deliveries.extend(stream.ids.into_iter().map(|entry| Delivery { lane, entry, count: 1 }));
            }
        }
        Ok(deliveries)
    }

    /// One read can bring a job from each stream, and those that wait their turn must not look abandoned.
    fn renew(&self, held: &[Delivery], consumer: &str) {
        let mut renewing = redis::pipe();
        for Delivery { lane, entry, .. } in held {
            // With JUSTID this restarts the job's idle time without counting as a delivery.
            renewing.cmd("XCLAIM").arg(&lane.jobs).arg(GROUP).arg(consumer).arg(0).arg(&entry.id).arg("JUSTID");
        }
        self.server.query::<()>(&renewing).ok();
    }

    fn handle(&self, delivery: &Delivery, renew: &dyn Fn(), report: &dyn Fn(Event)) -> Result<(), ServerError> {
        let Delivery { lane, entry, .. } = delivery;
        let signed: Vec<u8> = entry.get(FIELD).unwrap_or_default();
        let task = Task { server: &self.server, deliveries: delivery.count, age: delivery.age(), renew };
        let outcome = match (self.server.verify(&lane.jobs, &signed), lane.work) {
            (None, _) => Outcome::Nothing,
            (Some(job), Work::Lowering) => task.lower(job)?,
            (Some(job), Work::Building(target)) => task.build(job, &self.compiler, target)?,
        };
        let mut ending = redis::pipe();
        match outcome {
            Outcome::Nothing => {}
            Outcome::Done(event) => report(event),
            Outcome::Failed { ids, reason } => {
                for id in &ids {
                    self.server.set_signed(
                        &mut ending,
                        &failure_key(&self.server, id),
                        reason.as_bytes(),
                        FAILURE_SECONDS,
                    );
                }
                ending.cmd("XADD").arg(&lane.set_aside).arg("MAXLEN").arg(SET_ASIDE_KEPT).arg("*");
                ending.arg("reason").arg(&reason).arg(FIELD).arg(&signed);
                ending.cmd("EXPIRE").arg(&lane.set_aside).arg(STREAM_SECONDS);
                report(Event::SetAside { reason });
            }
        }
        ending.cmd("XACK").arg(&lane.jobs).arg(GROUP).arg(&entry.id).cmd("XDEL").arg(&lane.jobs).arg(&entry.id);
        self.server.query(&ending)
    }

    /// Removing a consumer drops its unacknowledged jobs, so one that has any stays for them to be reclaimed.
    fn leave(&self, consumer: &str) -> Result<(), ServerError> {
        for lane in &self.lanes {
            let mut listing = redis::pipe();
            listing.cmd("XPENDING").arg(&lane.jobs).arg(GROUP).arg("-").arg("+").arg(1).arg(consumer);
            let (pending,): (StreamPendingCountReply,) = self.server.query(&listing)?;
            if pending.ids.is_empty() {
                self.remove_consumer(lane, consumer)?;
            }
        }
        Ok(())
    }
}

struct Delivery<'a> {
    lane: &'a Lane,
    entry: StreamId,
    /// How many workers have been given this job, this one included.
    count: usize,
}

impl Delivery<'_> {
    /// An entry's id starts with the server's time, in milliseconds, when it was added.
    fn age(&self) -> Duration {
        let added = self.entry.id.split('-').next().and_then(|time| time.parse().ok());
        added.and_then(|added| (UNIX_EPOCH + Duration::from_millis(added)).elapsed().ok()).unwrap_or_default()
    }
}
