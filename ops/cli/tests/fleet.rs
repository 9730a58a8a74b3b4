//! Trainers, workers and a real queue. Run them with `--include-ignored` and `valkey-server` on PATH.

mod common;

use std::process::Output;
use std::thread;
use std::time::Duration;

use common::builds::{Trainer, compiler, eventually, kernel};
use common::{Fleet, PASSWORD, SECRET, free_port, stoker};
use redis::streams::StreamPendingCountReply;
use stoker_config::{Secret, Settings};
use stoker_ir::loops::Target;

/// Given a kernel, it leaves a mark and waits for `go`, or for the test to end.
const WAITS: &str = r#"grep -q kernel_ kernels.c || exec cc "$@"
touch "$home/building"
while [ ! -e "$home/go" ]; do [ -e "$home" ] || exit 1; sleep 0.1; done
exec cc "$@""#;

fn await_build(fleet: &Fleet) {
    eventually("a worker builds", || fleet.home.path().join("building").exists().then_some(()));
}

#[test]
#[ignore = "needs valkey-server"]
fn what_one_machine_made_serves_every_other() {
    let fleet = Fleet::start();
    let _worker = fleet.worker("cc");
    let (first, second) = (fleet.trainer(), fleet.trainer());
    assert_eq!(first.counts(0..6), [0, 0, 6]);
    assert_eq!(second.counts(4..7), [2, 0, 1]);

    first.cache.store_plan(&[1; 32], "forward", b"plan", Duration::ZERO);
    assert!(first.cache.shared_plans(&[1; 32]).is_empty(), "it has that one already");
    second.cache.used(&second.cache.shared_plans(&[1; 32])[0]);
    assert_eq!(second.cache.plans(&[1; 32])[0].bytes, b"plan");

    assert!(first.warnings().is_empty() && second.warnings().is_empty());
    eventually("the stream is empty", || (fleet.entries("jobs") == 0).then_some(()));
    for key in fleet.keys("*") {
        assert_ne!(fleet.ask::<i64>(redis::cmd("TTL").arg(&key)), -1, "{key} would live for ever");
    }
}

#[test]
#[ignore = "needs valkey-server"]
fn with_no_worker_builds_are_local_and_still_shared_but_only_under_one_secret() {
    let fleet = Fleet::start();
    let alone = fleet.trainer();
    assert_eq!([alone.counts([1]), alone.counts([2])], [[0, 1, 0]; 2]);
    alone.assert_warned_once("no worker");
    assert_eq!(fleet.trainer().counts([1, 2]), [2, 0, 0]);

    let _worker = fleet.worker("cc");
    let stranger = Trainer::new(&Settings { secret: Some(Secret::new("another secret")), ..fleet.settings() });
    assert_eq!(stranger.counts([1, 2]), [0, 2, 0]);
}

#[test]
#[ignore = "needs valkey-server"]
fn changed_and_swapped_entries_are_ignored_and_made_again() {
    let fleet = Fleet::start();
    let _worker = fleet.worker("cc");
    assert_eq!(fleet.trainer().counts([1, 2]), [0, 0, 2]);
    let swap = |keys: Vec<String>| {
        let values: Vec<Vec<u8>> = fleet.ask(redis::cmd("MGET").arg(&keys));
        fleet.ask(redis::cmd("MSET").arg(&keys[0]).arg(&values[1]).arg(&keys[1]).arg(&values[0]))
    };
    let change = |keys: Vec<String>| keys.iter().for_each(|key| fleet.ask(redis::cmd("APPEND").arg(key).arg("x")));
    for (spoil, kind) in [(&swap as &dyn Fn(_), "kernel"), (&change, "record")] {
        spoil(fleet.keys(kind));
        fleet.ask::<()>(redis::cmd("DEL").arg(fleet.keys("claim")));
        let trainer = fleet.trainer();
        assert_eq!(trainer.counts([1, 2]), [0, 0, 2]);
        trainer.assert_warned_once("wrong signature");
    }

    fleet.ask::<()>(redis::cmd("XADD").arg(&fleet.keys("jobs")[0]).arg("*").arg("job").arg("unsigned"));
    eventually("the worker drops the job", || (fleet.entries("jobs") == 0).then_some(()));
    assert_eq!(fleet.finished_jobs().len(), 6);
}

#[test]
#[ignore = "needs valkey-server"]
fn a_killed_workers_job_goes_to_another() {
    let fleet = Fleet::start();
    let doomed = fleet.worker(&compiler(fleet.home.path(), "waits", WAITS));
    thread::scope(|scope| {
        let training = scope.spawn(|| fleet.trainer().counts([1]));
        await_build(&fleet);
        let _heir = fleet.worker("cc");
        drop(doomed);
        assert_eq!(training.join().unwrap(), [0, 0, 1]);
    });
}

#[test]
#[ignore = "needs valkey-server"]
fn an_abandoned_job_is_found_behind_many_that_are_being_built() {
    let fleet = Fleet::start();
    drop(fleet.worker("cc"));
    let stream = fleet.keys("jobs").remove(0);
    let add = |_| fleet.ask(redis::cmd("XADD").arg(&stream).arg(&["*", "job", "unsigned"]));
    let jobs: Vec<String> = (0..30).map(add).collect();
    fleet.ask::<()>(redis::cmd("XREADGROUP").arg(&["GROUP", "workers", "other", "STREAMS", &stream, ">"]));
    let mark = |jobs: &[String], idle: u64| {
        fleet.ask::<()>(redis::cmd("XCLAIM").arg(&[&stream, "workers", "other", "0"]).arg(jobs).arg("IDLE").arg(idle));
    };
    mark(&jobs[29..], 60_000);
    let _heir = fleet.worker("cc");
    eventually("the last job is taken and dropped", || {
        mark(&jobs[..29], 0);
        let left: Vec<redis::Value> = fleet.ask(redis::cmd("XRANGE").arg(&[&stream, &jobs[29], "+"]));
        left.is_empty().then_some(())
    });
}

#[test]
#[ignore = "needs valkey-server"]
fn a_worker_finishes_its_job_on_sigterm() {
    let fleet = Fleet::start();
    let mut worker = fleet.worker(&compiler(fleet.home.path(), "waits", WAITS));
    thread::scope(|scope| {
        let training = scope.spawn(|| fleet.trainer().counts([1]));
        await_build(&fleet);
        worker.signal("TERM");
        std::fs::write(fleet.home.path().join("go"), "").unwrap();
        assert_eq!(training.join().unwrap(), [0, 0, 1]);
    });
    assert!(worker.0.wait().unwrap().success());
}

#[test]
#[ignore = "needs valkey-server"]
fn a_job_that_fails_is_set_aside_and_built_locally() {
    let fleet = Fleet::start();
    let picky = r#"grep -q kernel_ kernels.c || exec cc "$@"; echo 'error: not today' >&2; exit 1"#;
    let _worker = fleet.worker(&compiler(fleet.home.path(), "picky", picky));
    let trainer = fleet.trainer();
    assert_eq!(trainer.counts([1]), [0, 1, 0]);
    trainer.assert_warned_once("not today");
    assert_eq!((fleet.entries("jobs"), fleet.entries("set-aside")), (0, 1));
}

#[test]
#[ignore = "needs valkey-server"]
fn a_queue_that_dies_costs_one_warning_and_is_used_again_when_it_returns() {
    let mut fleet = Fleet::start();
    let _worker = fleet.worker(&compiler(fleet.home.path(), "waits", WAITS));
    let trainer = fleet.trainer();
    thread::scope(|scope| {
        let training = scope.spawn(|| trainer.counts([0]));
        await_build(&fleet);
        fleet.server = None;
        assert_eq!(training.join().unwrap(), [0, 1, 0]);
    });
    std::fs::write(fleet.home.path().join("go"), "").unwrap();
    fleet.start_server(&[]);
    let mut numbers = 1..;
    eventually("a worker builds again", || {
        thread::sleep(std::time::Duration::from_millis(500));
        (trainer.counts(numbers.next()) == [0, 0, 1]).then_some(())
    });
    trainer.assert_warned_once("cannot be used");
    assert!(!trainer.warnings()[0].contains(PASSWORD) && !fleet.log().contains(PASSWORD));
}

#[test]
#[ignore = "needs valkey-server"]
fn a_frozen_queue_or_a_wrong_password_means_local_builds() {
    let fleet = Fleet::start();
    let wrong = Secret::new(fleet.url().replace(PASSWORD, "not-the-password"));
    let refused = Trainer::new(&Settings { queue_url: Some(wrong), ..fleet.settings() });
    assert_eq!(refused.counts([1]), [0, 1, 0]);
    refused.assert_warned_once("cannot be used");
    assert!(!refused.warnings()[0].contains("not-the-password"));

    let trainer = fleet.trainer();
    assert!(trainer.cache.shared_plans(&[1; 32]).is_empty());
    fleet.server.as_ref().unwrap().signal("STOP");
    assert_eq!(trainer.counts([1]), [0, 1, 0]);
    trainer.assert_warned_once("cannot be used");
}

#[test]
#[ignore = "needs valkey-server"]
fn a_job_that_the_server_evicts_is_queued_again() {
    let fleet = Fleet::start();
    let _worker = fleet.worker(&compiler(fleet.home.path(), "waits", WAITS));
    let (first, second) = (fleet.trainer(), fleet.trainer());
    thread::scope(|scope| {
        scope.spawn(|| first.counts([1]));
        await_build(&fleet);
        let training = scope.spawn(|| second.counts([2]));
        eventually("the second job waits", || (fleet.entries("jobs") == 2).then_some(()));
        fleet.ask::<()>(redis::cmd("DEL").arg(fleet.keys("jobs")));
        std::fs::write(fleet.home.path().join("go"), "").unwrap();
        assert_eq!(training.join().unwrap(), [0, 0, 1]);
    });
    assert!(second.warnings().is_empty());
}

#[test]
#[ignore = "needs valkey-server"]
#[cfg(target_arch = "x86_64")]
fn a_worker_keeps_every_job_of_one_read_from_looking_abandoned() {
    let fleet = Fleet::start();
    let worker = fleet.worker(&compiler(fleet.home.path(), "waits", WAITS));
    let trainer = fleet.trainer();
    let mut streams = fleet.keys("jobs");
    // The worker is kept busy until both streams hold a job.
    thread::scope(|scope| {
        scope.spawn(|| trainer.counts([1]));
        await_build(&fleet);
        for target in [Target::Sse2, Target::Avx2] {
            let builder = &trainer.builder;
            scope.spawn(move || builder.build(&[&kernel(2)], target).is_ok());
        }
        eventually("both jobs wait", || (fleet.entries("jobs") == 3).then_some(()));
        compiler(fleet.home.path(), "next", &WAITS.replace("/go", "/go-on"));
        std::fs::rename(fleet.home.path().join("next"), fleet.home.path().join("waits")).unwrap();
        std::fs::write(fleet.home.path().join("go"), "").unwrap();
        eventually("the first job ends", || (fleet.entries("jobs") == 2).then_some(()));

        streams.retain(|stream| fleet.ask::<usize>(redis::cmd("XLEN").arg(stream)) == 1);
        assert_eq!(streams.len(), 2);
        for stream in &streams {
            let pending = || {
                let listing = redis::cmd("XPENDING").arg(&[stream, "workers", "-", "+", "1"]).clone();
                fleet.ask::<StreamPendingCountReply>(&listing).ids.pop()
            };
            let job = eventually("the job is taken", pending);
            let marking = [stream, "workers", &job.consumer, "0", &job.id, "IDLE", "600000", "JUSTID"];
            fleet.ask::<()>(redis::cmd("XCLAIM").arg(&marking));
            eventually("it is renewed", || pending().filter(|job| job.last_delivered_ms < 600_000));
        }
        std::fs::write(fleet.home.path().join("go-on"), "").unwrap();
    });
    drop(worker);
}

#[test]
#[ignore = "needs valkey-server"]
fn a_worker_that_may_not_read_jobs_says_so() {
    let fleet = Fleet::start();
    fleet.ask::<()>(redis::cmd("ACL").arg(&["SETUSER", "default", "-xreadgroup"]));
    let _worker = fleet.worker("cc");
    eventually("it logs the refusal", || fleet.log().contains("xreadgroup").then_some(()));
}

#[test]
#[ignore = "needs valkey-server"]
fn a_cluster_is_refused_by_name() {
    let mut fleet = Fleet::start();
    fleet.server = None;
    fleet.start_server(&["--cluster-enabled", "yes", "--cluster-port", &free_port().to_string()]);
    for command in ["doctor", "worker"] {
        let mut stoker = stoker(fleet.home.path());
        let ended = stoker.arg(command).env("STOKER_QUEUE_URL", fleet.url()).env("STOKER_SECRET", SECRET).output();
        let Output { status, stdout, stderr } = ended.unwrap();
        let said = String::from_utf8([stdout, stderr].concat()).unwrap();
        assert!(!status.success() && said.contains("cluster mode"), "{said}");
    }
}
