//! 200 trainers and 8 workers, which are killed at random. With `--nocapture` it prints what the fleet did.

mod common;

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use common::Fleet;
use common::builds::Trainer;
use stoker_config::Settings;

const TRAINERS: i64 = 200;
const WORKERS: usize = 8;
const MODELS: i64 = 40;
const KILL_EVERY: Duration = Duration::from_millis(700);
const KILLS: usize = 12;

/// Five trainers run each model. It has kernels of its own, and some that every model has.
fn kernels_of(trainer: i64) -> impl Iterator<Item = i64> {
    let own = 100 * (1 + trainer % MODELS);
    (0..8).chain(own..own + 16)
}

fn server_statistic(fleet: &Fleet, name: &str) -> f64 {
    fleet.ask::<redis::InfoDict>(&redis::cmd("INFO")).get::<String>(name).unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs valkey-server"]
fn every_kernel_is_built_about_once_while_workers_die() {
    let fleet = Fleet::start();
    let mut workers: Vec<_> = (0..WORKERS).map(|_| fleet.worker("cc")).collect();
    let (start, mut kills) = (Instant::now(), 0);
    let train = |number| {
        // With no compiler of its own, a trainer finishes only if the fleet does all its work.
        let trainer = Trainer::new(&Settings { cc: vec!["/nonexistent".to_owned()], ..fleet.settings() });
        assert!(trainer.build(kernels_of(number)).is_ok(), "{:?}", trainer.warnings());
        start.elapsed()
    };
    let elapsed = thread::scope(|scope| {
        let trainers: Vec<_> = (0..TRAINERS).map(|number| scope.spawn(move || train(number))).collect();
        let mut chance = fastrand::Rng::with_seed(0);
        while kills < KILLS && !trainers.iter().all(|trainer| trainer.is_finished()) {
            workers[chance.usize(..WORKERS)] = fleet.worker("cc");
            kills += 1;
            thread::sleep(KILL_EVERY);
        }
        trainers.into_iter().map(|trainer| trainer.join().unwrap()).max().unwrap().as_secs_f64()
    });

    let distinct = (0..TRAINERS).flat_map(kernels_of).collect::<BTreeSet<_>>().len();
    let (jobs, built) = (fleet.finished_jobs().len(), fleet.finished_jobs().iter().sum::<usize>());
    let server_seconds = server_statistic(&fleet, "used_cpu_sys") + server_statistic(&fleet, "used_cpu_user");
    println!("{distinct} distinct kernels, {built} built, {jobs} jobs, {kills} workers killed");
    println!("{elapsed:.1} s, {:.1} jobs a second", jobs as f64 / elapsed);
    println!("server: {} commands, {server_seconds:.2} s of CPU", server_statistic(&fleet, "total_commands_processed"));
    assert!(built <= distinct + distinct / 10, "{built} builds of {distinct} kernels");
}
