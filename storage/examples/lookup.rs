//! Measures a restart's lookup among 100 and among 10,000 plans, beside the cost of opening the index.
//!
//! `cargo run --release -p stoker-storage --example lookup`

use std::time::{Duration, Instant};

use stoker_config::Settings;
use stoker_storage::index::Index;
use stoker_storage::{Cache, Error, Folder, Warnings};

const PLAN_BYTES: usize = 20_000;

fn key(number: u32) -> [u8; 32] {
    blake3::hash(&number.to_le_bytes()).into()
}

fn median(runs: u32, work: impl Fn(u32)) -> Duration {
    let time = |run| {
        let start = Instant::now();
        work(run);
        start.elapsed()
    };
    let mut times: Vec<_> = (0..runs).map(time).collect();
    times.sort();
    times[times.len() / 2]
}

fn main() -> Result<(), Error> {
    println!("{:>8}{:>24}{:>24}", "plans", "open cache and look up", "open and close index");
    for plans in [100, 10_000] {
        let home = tempfile::tempdir().expect("a temporary folder");
        let settings = Settings::with_cache_dir(home.path());
        let open = || Cache::open(&settings, Vec::new(), Warnings::new(|text| panic!("{text}")));
        let (cache, folder) = (open(), Folder::open(&settings)?);
        (0..plans).for_each(|number| cache.store_plan(&key(number), "forward", &[0; PLAN_BYTES], Duration::ZERO));
        Index::open(&folder)?.close();

        let index = median(5, |_| Index::open(&folder).expect("an index").close());
        let lookup = median(100, |run| {
            let cache = open();
            cache.used(&cache.plans(&key(run * (plans / 100)))[0]);
        });
        println!("{plans:>8}{lookup:>24.2?}{index:>24.2?}");
    }
    Ok(())
}
