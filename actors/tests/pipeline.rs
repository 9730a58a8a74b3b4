//! Drives the actors, with a real cache and real pools, for a host that only takes notes, stalls or panics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, bounded};
use stoker_actors::{Caller, Fault, Finished, Full, Host, Milestone, Origin, Pipeline, Recipe, Request, Start, Ticket};
use stoker_config::Settings;
use stoker_ir::Digest;
use stoker_ir::graph::Graph;
use stoker_ir::plan::{Capture, Entry, Plan};
use stoker_ir::script::{Ending, Script};
use stoker_storage::{Cache, Warnings};
use tempfile::TempDir;
use tracing::Dispatch;

const CAPACITY: usize = 4;
const FOREVER: Duration = Duration::from_secs(60);
const MISS: [&str; 3] = ["trace", "publish", "install"];
const HIT: [&str; 3] = ["choose", "publish", "install"];

#[derive(Default)]
struct Call {
    /// Calls at one site share their plans. Zero is a site of the call's own.
    site: u8,
    panic_in: &'static str,
    /// The stage says that it has arrived, and waits for the other channel to close.
    stall_in: Option<(&'static str, Sender<()>, Receiver<()>)>,
    visited: Mutex<Vec<String>>,
}

impl Call {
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

impl Host for Notes {
    type Call = Arc<Call>;

    fn known_plans(&self, _: &Arc<Call>) -> Result<BTreeSet<Digest>, Fault> {
        Ok(BTreeSet::new())
    }

    fn choose(
        &self,
        call: &Arc<Call>,
        _: Vec<Digest>,
        fresh: BTreeMap<Digest, Arc<Plan>>,
    ) -> Result<Option<Digest>, Fault> {
        call.visit("choose").map(|()| fresh.into_keys().next().filter(|_| call.site != 0))
    }

    fn leave(&self, call: &Arc<Call>) -> Result<(), Fault> {
        call.visit("leave")
    }

    fn trace(&self, call: &Arc<Call>) -> Result<Option<Capture>, Fault> {
        call.visit("trace")?;
        Ok(Some(Capture {
            entry: Entry::Call { positional: 0, keywords: Vec::new() },
            guards: Default::default(),
            script: Script { vars: 0, actions: Vec::new(), ending: Ending::Eager },
            graphs: vec![Graph::default()],
            hints: Default::default(),
            stop: None,
            sightings: Default::default(),
            gpus: None,
        }))
    }

    fn publish(&self, call: &Arc<Call>, _: &Capture, _: Origin) -> Result<(), Fault> {
        call.visit("publish")
    }

    fn install(&self, call: &Arc<Call>, finished: Finished) -> Result<bool, Fault> {
        assert_eq!(finished.plan.lowered.len(), 1);
        call.visit("install").map(|()| call.site != 0)
    }

    fn failed(&self, call: &Arc<Call>, fault: Fault) {
        call.visited.lock().unwrap().push(fault);
    }
}

fn start() -> (Pipeline<Notes>, TempDir) {
    let home = tempfile::tempdir().unwrap();
    let settings = Settings::with_cache_dir(home.path().join("cache"));
    let stores = Cache::open(&settings, Vec::new(), Warnings::new(|text| panic!("{text}")));
    (Pipeline::start((Notes, "a version"), &settings, stores, CAPACITY, Dispatch::none()).unwrap(), home)
}

fn submit(pipeline: &Pipeline<Notes>, call: Call) -> Result<(Arc<Call>, Ticket), Full> {
    let request = Request::<Notes> {
        recipe: Recipe { key: [call.site; 32], may_trace: call.site != u8::MAX, kernels: true, ..Recipe::default() },
        call: Arc::new(call),
        start: Start::Lookup,
        cancel: Arc::default(),
        file: "f.py".into(),
        line: 1,
        recompile_reason: None,
    };
    Ok((request.call.clone(), pipeline.submit(request)?))
}

fn finish(pipeline: &Pipeline<Notes>, call: Call) -> Vec<String> {
    let (call, ticket) = submit(pipeline, call).ok().unwrap();
    assert!(ticket.wait(Milestone::Finished, FOREVER));
    call.visited()
}

fn at(site: u8) -> Call {
    Call { site, ..Call::default() }
}

/// Submits a call and waits until it is stuck in `stage`. Dropping the sender lets it go on.
fn stall(pipeline: &Pipeline<Notes>, site: u8, stage: &'static str) -> (Arc<Call>, Ticket, Sender<()>) {
    let ((arrived, arrival), (release, released)) = (bounded(1), bounded(0));
    let (call, ticket) =
        submit(pipeline, Call { stall_in: Some((stage, arrived, released)), ..at(site) }).ok().unwrap();
    arrival.recv_timeout(FOREVER).unwrap();
    (call, ticket, release)
}

#[test]
fn a_miss_is_traced_and_stored_and_the_next_is_a_hit() {
    let (pipeline, _home) = start();
    assert_eq!([finish(&pipeline, at(1)), finish(&pipeline, at(1))], [MISS, HIT]);
    assert_eq!(finish(&pipeline, at(u8::MAX)), ["leave"]);
}

#[test]
fn a_panic_fails_that_compile_alone_and_is_reported_once() {
    let (pipeline, _home) = start();
    for (index, stage) in MISS.into_iter().enumerate() {
        let mut visited = finish(&pipeline, Call { panic_in: stage, ..Call::default() });
        let fault = visited.pop().unwrap();
        assert!(fault.contains("pipeline.rs") && fault.ends_with(&format!("broken {stage}")), "{fault}");
        assert_eq!(visited, MISS[..=index]);
        assert_eq!(finish(&pipeline, Call::default()), MISS);
    }
}

#[test]
fn a_backlog_at_any_actor_refuses_new_compiles_and_loses_none() {
    for stage in MISS {
        let (pipeline, _home) = start();
        let (first, _, release) = stall(&pipeline, 0, stage);
        let queued: Vec<_> = (0..100).filter_map(|_| submit(&pipeline, Call::default()).ok()).collect();
        assert_eq!(queued.len(), CAPACITY - 1, "behind {stage}");
        assert!(!pipeline.wait(Duration::ZERO));
        drop(release);
        assert!(pipeline.wait(FOREVER));
        for call in queued.iter().map(|(call, _)| call).chain([&first]) {
            assert_eq!(call.visited(), MISS);
        }
        assert_eq!(finish(&pipeline, Call::default()), MISS);
    }
}

#[test]
fn a_slow_lookup_holds_up_no_other_compile() {
    let (pipeline, _home) = start();
    finish(&pipeline, at(1));
    let (_, slow, release) = stall(&pipeline, 1, "choose");
    assert_eq!([finish(&pipeline, at(2)), finish(&pipeline, at(1))], [MISS, HIT]);
    assert!(!slow.has_passed(Milestone::Guarded));
    drop(release);
    assert!(pipeline.wait(FOREVER));
}

#[test]
fn cancelling_ends_a_compile_after_its_stage_but_lets_an_installed_plan_be_stored() {
    let (pipeline, _home) = start();
    for (site, stage, next) in [(1, "trace", MISS), (2, "publish", MISS), (3, "install", HIT)] {
        let (call, ticket, release) = stall(&pipeline, site, stage);
        ticket.cancel();
        drop(release);
        assert!(ticket.wait(Milestone::Finished, FOREVER));
        assert_eq!(call.visited().last().unwrap(), stage);
        assert_eq!(finish(&pipeline, at(site)), next);
    }
}

#[test]
fn errands_run_on_a_parked_caller_and_otherwise_where_they_arose() {
    let (pipeline, _home) = start();
    let (_, ticket, release) = stall(&pipeline, 0, "trace");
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
