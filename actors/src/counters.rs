//! What has been counted in this process.

use std::sync::atomic::{AtomicU64, Ordering};

pub struct Counter {
    pub name: &'static str,
    pub description: &'static str,
    value: AtomicU64,
}

impl Counter {
    pub fn add(&self, count: usize) {
        self.value.fetch_add(count as u64, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.value.load(Ordering::Relaxed)
    }
}

macro_rules! counters {
    ($($counter:ident $name:literal $description:literal,)*) => {
        $(pub static $counter: Counter = Counter { name: $name, description: $description, value: AtomicU64::new(0) };)*
        pub static ALL: &[&Counter] = &[$(&$counter),*];
    };
}

counters! {
    CALLS_COMPILED "calls_compiled" "Calls whose work a plan did",
    CALLS_EAGER "calls_eager" "Calls that ran eagerly",
    TRACES "traces" "Runs of the tracer",
    GRAPH_BREAKS "graph_breaks" "Traces that ended in a graph break",
    RECOMPILES "recompiles" "Traces made because no earlier plan served",
    GRAPHS "graphs" "Distinct graphs installed",
    KERNELS "kernels" "Distinct kernels installed",
    CACHE_HITS "cache_hits" "Lookups that found a plan",
    CACHE_MISSES "cache_misses" "Lookups that found no plan",
    LOCAL_BUILDS "local_builds" "Kernels built on this machine",
    REMOTE_BUILDS "remote_builds" "Kernels built by a worker",
    FAILURES "failures" "Faults of the compiler, hidden by running eagerly",
}
