//! Drives the actors with stages that only take notes, stall or panic.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, bounded};
use stoker_actors::{Caller, Fault, Full, Lookup, Milestone, Pipeline, Request, Stages, Start, Ticket};
use tracing::Dispatch;

const CAPACITY: usize = 4;
const FOREVER: Duration = Duration::from_secs(60);
const STAGES: [&str; 7] = ["lookup", "trace", "guards", "codegen", "build", "install", "store"];

#[derive(Default)]
struct Job {
    cached: bool,
    panic_in: &'static str,
    /// The stage says that it has arrived, and waits for the other channel to close.
    stall_in: Option<(&'static str, Sender<()>, Receiver<()>)>,
    visited: Mutex<Vec<String>>,
}

impl Job {
    fn visit(&self, stage: &str) -> Result<(), Fault> {
        assert!(stoker_actors::on_actor_thread());
        self.visited.lock().unwrap().push(stage.into());
        if let Some((_, arrived, release)) = self.stall_in.as_ref().filter(|stall| stall.0 == stage) {
            arrived.send(()).unwrap();
            release.recv().unwrap_err();
        }
        assert!(stage != self.panic_in, "broken {stage}");
        Ok(())
    }

    fn visited(&self) -> Vec<String> {
        self.visited.lock().unwrap().clone()
    }
}

struct Notes;

impl Stages for Notes {
    type Job = Arc<Job>;
    type Capture = ();
    type Plan = ();
    type Code = ();

    fn lookup(&self, job: &Arc<Job>) -> Result<Lookup<(), ()>, Fault> {
        job.visit("lookup").map(|()| if job.cached { Lookup::Hit((), ()) } else { Lookup::Miss })
    }

    fn trace(&self, job: &Arc<Job>) -> Result<Option<()>, Fault> {
        job.visit("trace").map(Some)
    }

    fn guards(&self, job: &Arc<Job>, (): ()) -> Result<(), Fault> {
        job.visit("guards")
    }

    fn codegen(&self, job: &Arc<Job>, (): ()) -> Result<(), Fault> {
        job.visit("codegen")
    }

    fn build(&self, job: &Arc<Job>, (): &()) -> Result<(), Fault> {
        job.visit("build")
    }

    fn install(&self, job: &Arc<Job>, (): &(), (): ()) -> Result<bool, Fault> {
        job.visit("install").map(|()| !job.cached)
    }

    fn store(&self, job: &Arc<Job>, (): &()) -> Result<(), Fault> {
        job.visit("store")
    }

    fn failed(&self, job: &Arc<Job>, fault: Fault) {
        job.visited.lock().unwrap().push(fault);
    }
}

fn start() -> Pipeline<Notes> {
    Pipeline::start(Notes, CAPACITY, Dispatch::none()).unwrap()
}

fn submit(pipeline: &Pipeline<Notes>, job: Job) -> Result<(Arc<Job>, Ticket), Full> {
    let job = Arc::new(job);
    let request = Request {
        job: job.clone(),
        start: Start::Lookup,
        cancel: Arc::default(),
        function: "f".into(),
        file: "f.py".into(),
        line: 1,
        recompile_reason: None,
    };
    Ok((job, pipeline.submit(request)?))
}

fn finish(pipeline: &Pipeline<Notes>, job: Job) -> Vec<String> {
    let (job, ticket) = submit(pipeline, job).ok().unwrap();
    assert!(ticket.wait(Milestone::Finished, FOREVER));
    job.visited()
}

/// Submits a job and waits until it is stuck in `stage`. Dropping the sender lets it go on.
fn stall(pipeline: &Pipeline<Notes>, stage: &'static str) -> (Arc<Job>, Ticket, Sender<()>) {
    let ((arrived, arrival), (release, released)) = (bounded(1), bounded(0));
    let (job, ticket) =
        submit(pipeline, Job { stall_in: Some((stage, arrived, released)), ..Job::default() }).ok().unwrap();
    arrival.recv_timeout(FOREVER).unwrap();
    (job, ticket, release)
}

#[test]
fn a_miss_visits_every_stage_and_a_hit_is_only_installed() {
    let pipeline = start();
    assert_eq!(finish(&pipeline, Job::default()), STAGES);
    assert_eq!(finish(&pipeline, Job { cached: true, ..Job::default() }), ["lookup", "install"]);
}

#[test]
fn a_panic_fails_that_compile_alone_and_is_reported_once() {
    let pipeline = start();
    for (index, stage) in STAGES.into_iter().enumerate() {
        let mut visited = finish(&pipeline, Job { panic_in: stage, ..Job::default() });
        let fault = visited.pop().unwrap();
        assert!(fault.contains("pipeline.rs") && fault.ends_with(&format!("broken {stage}")), "{fault}");
        assert_eq!(visited, STAGES[..=index]);
        assert_eq!(finish(&pipeline, Job::default()), STAGES);
    }
}

#[test]
fn a_backlog_at_any_actor_refuses_new_compiles_and_loses_none() {
    for stage in STAGES.into_iter().filter(|stage| *stage != "build") {
        let pipeline = start();
        let (first, _, release) = stall(&pipeline, stage);
        let queued: Vec<_> = (0..100).filter_map(|_| submit(&pipeline, Job::default()).ok()).collect();
        assert_eq!(queued.len(), CAPACITY - 1, "behind {stage}");
        assert!(!pipeline.wait(Duration::ZERO));
        drop(release);
        assert!(pipeline.wait(FOREVER));
        for job in queued.iter().map(|(job, _)| job).chain([&first]) {
            assert_eq!(job.visited(), STAGES);
        }
        assert_eq!(finish(&pipeline, Job::default()), STAGES);
    }
}

#[test]
fn a_hung_build_holds_up_no_other_compile() {
    let pipeline = start();
    let (_, hung, _release) = stall(&pipeline, "build");
    assert_eq!(finish(&pipeline, Job::default()), STAGES);
    assert!(hung.has_passed(Milestone::Guarded) && !hung.has_passed(Milestone::Installed));
}

#[test]
fn cancelling_ends_a_compile_after_its_stage_but_lets_an_installed_plan_be_stored() {
    let pipeline = start();
    for (stage, last) in [("trace", "trace"), ("codegen", "codegen"), ("build", "build"), ("install", "store")] {
        let (job, ticket, release) = stall(&pipeline, stage);
        ticket.cancel();
        drop(release);
        assert!(ticket.wait(Milestone::Finished, FOREVER));
        assert_eq!(job.visited().last().unwrap(), last);
    }
}

#[test]
fn errands_run_on_a_parked_caller_and_otherwise_where_they_arose() {
    let pipeline = start();
    let (_, ticket, release) = stall(&pipeline, "trace");
    let (caller, parked) = Caller::new();
    let whose_thread = || caller.borrow_thread(|| thread::current().id()).unwrap();
    thread::scope(|scope| {
        // The channel holds nothing, so all of these are blocked on a full one.
        let stages: Vec<_> = (0..3).map(|_| scope.spawn(|| (whose_thread(), thread::current().id()))).collect();
        assert!(!parked.wait(&ticket, Milestone::Guarded, FOREVER) && caller.is_parked());
        drop(parked);
        let threads: Vec<_> = stages.into_iter().map(|stage| stage.join().unwrap()).collect();
        assert_eq!(threads.iter().filter(|(ran_on, _)| *ran_on == thread::current().id()).count(), 1);
        assert_eq!(threads.iter().filter(|(ran_on, own)| ran_on == own).count(), 2);
    });
    assert!(!caller.is_parked());
    drop(release);
}
