//! Builds on this machine, with the real C compiler and with ones that misbehave.

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use common::{HANGS, Trainer, compiler, eventually};
use stoker_config::Settings;
use stoker_workers::BuildError;
use tempfile::TempDir;

fn home() -> (TempDir, Settings) {
    let home = tempfile::tempdir().unwrap();
    let settings = Settings { build_jobs: 2, ..Settings::with_cache_dir(home.path().join("cache")) };
    (home, settings)
}

fn with_cc(settings: &Settings, cc: String) -> Settings {
    Settings { cc: vec![cc], ..settings.clone() }
}

#[test]
fn kernels_are_batched_at_low_priority_yet_cached_one_by_one() {
    let (home, settings) = home();
    let settings = with_cc(&settings, compiler(home.path(), "cc-nice", r#"nice >> "$home/runs"; exec cc "$@""#));
    // While a caller waits, every builder is used.
    let counts = stoker_process::pace::awaiting(|| Trainer::new(&settings).counts([1, 2, 3, 4, 5, 6, 1, 1]));
    assert_eq!(counts, [0, 6, 0]);
    let runs = fs::read_to_string(home.path().join("runs")).unwrap();
    let nicer = Command::new("nice").args(["-n", "3", "nice"]).output().unwrap().stdout;
    assert_eq!(runs.as_bytes(), nicer.repeat(2));
    assert_eq!(Trainer::new(&settings).counts([6, 7, 2]), [2, 1, 0]);
    assert_eq!(Trainer::new(&settings).counts([]), [0, 0, 0]);
}

#[test]
fn trainers_that_start_together_build_each_kernel_once() {
    let (_home, settings) = home();
    let built: usize = thread::scope(|scope| {
        let trainers: Vec<_> = (0..6).map(|_| scope.spawn(|| Trainer::new(&settings).counts(0..10)[1])).collect();
        trainers.into_iter().map(|trainer| trainer.join().unwrap()).sum()
    });
    assert_eq!(built, 10);
}

#[test]
fn a_stopped_holder_blocks_nobody_for_good() {
    let (_home, settings) = home();
    let key = stoker_workers::kernel_key(&common::kernel(1), stoker_codegen::host_target());
    let _never_renewed = Trainer::new(&settings).cache.lease(&key).unwrap();
    assert_eq!(Trainer::new(&settings).counts([1, 2]), [0, 2, 0]);
}

#[test]
fn another_compiler_builds_again_but_a_moved_or_missing_one_does_not() {
    let (home, settings) = home();
    let [first, moved] = ["first", "moved"].map(|name| compiler(home.path(), name, r#"exec cc "$@""#));
    assert_eq!(Trainer::new(&with_cc(&settings, first)).counts([1]), [0, 1, 0]);
    for same in [moved, "/nonexistent".to_owned(), compiler(home.path(), "broken", "exit 1")] {
        assert_eq!(Trainer::new(&with_cc(&settings, same)).counts([1]), [1, 0, 0]);
    }
    let trainer = Trainer::new(&settings);
    assert_eq!([trainer.counts([1]), trainer.counts([1])], [[0, 1, 0], [1, 0, 0]]);
}

#[test]
fn a_compiler_that_builds_nothing_is_named_once() {
    let (home, settings) = home();
    let broken = ["exit 1", "exit 0", "kill -9 $$", "echo text > kernels.so"].into_iter().enumerate();
    let broken = broken.map(|(number, script)| compiler(home.path(), &format!("broken-{number}"), script));
    for cc in broken.chain(["/nonexistent".to_owned()]) {
        let trainer = Trainer::new(&with_cc(&settings, cc.clone()));
        for _ in 0..2 {
            assert!(matches!(trainer.build(0..4), Err(BuildError::NoCompiler { .. })));
        }
        trainer.assert_warned_once(&cc);
    }
}

#[test]
fn a_compiler_that_is_killed_once_gets_another_try() {
    let (home, settings) = home();
    let unlucky = compiler(home.path(), "unlucky", r#"mkdir "$home/died" && kill -9 $$; exec cc "$@""#);
    assert_eq!(Trainer::new(&with_cc(&settings, unlucky)).counts([1]), [0, 1, 0]);
}

#[test]
fn a_compiler_that_refuses_only_our_source_is_our_fault() {
    let (home, settings) = home();
    let picky = r#"grep -q kernel_ kernels.c || exec cc "$@"; echo 'kernels.c:1: error: no' >&2; exit 1"#;
    let error = Trainer::new(&with_cc(&settings, compiler(home.path(), "picky", picky))).build([1]).unwrap_err();
    assert!(matches!(&error, BuildError::Rejected { output, .. } if output.starts_with("kernels.c:1: error: no")));
}

fn assert_nothing_is_left(home: &Path) {
    let stuck = fs::read_to_string(home.join("stuck")).unwrap();
    let (child, folder) = stuck.trim().split_once(' ').unwrap();
    assert!(!Path::new(folder).exists());
    let is_gone = || !fs::read_to_string(format!("/proc/{child}/stat")).is_ok_and(|state| !state.contains(") Z"));
    eventually("the compiler's child is gone", || is_gone().then_some(()));
    assert_eq!(fs::read_dir(home.join("cache/v1/leases")).unwrap().count(), 0);
}

#[test]
fn a_hung_compiler_ends_at_the_time_limit() {
    let (home, settings) = home();
    let settings = with_cc(&settings, compiler(home.path(), "hangs", HANGS));
    let trainer = Trainer::new(&Settings { build_timeout: Duration::from_secs(2), ..settings });
    assert!(matches!(trainer.build([1]), Err(BuildError::TimedOut { .. })));
    trainer.assert_warned_once("build_timeout");
    assert_nothing_is_left(home.path());
}

#[test]
fn stopping_ends_running_and_queued_builds_in_silence() {
    let (home, settings) = home();
    let trainer =
        Trainer::new(&Settings { build_jobs: 1, ..with_cc(&settings, compiler(home.path(), "hangs", HANGS)) });
    thread::scope(|scope| {
        let building = scope.spawn(|| trainer.build(0..40));
        eventually("the compiler runs", || home.path().join("stuck").exists().then_some(()));
        trainer.builder.stop();
        assert_nothing_is_left(home.path());
        assert!(matches!(building.join().unwrap(), Err(BuildError::Stopped)));
    });
    assert!(trainer.warnings().is_empty());
}
