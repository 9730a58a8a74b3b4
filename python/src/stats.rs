//! The numbers behind `stoker.stats()`.

use std::collections::{BTreeMap, BTreeSet};

use pyo3::prelude::*;
use stoker_actors::counters::{ALL, GRAPHS, KERNELS};
use stoker_ir::Digest;

use crate::gil::GilCell;

/// Names the graphs and kernels of a plan by their content.
#[derive(Default)]
pub struct Contents {
    pub graphs: Vec<Digest>,
    pub kernels: Vec<Digest>,
}

static INSTALLED: GilCell<BTreeSet<Digest>> = GilCell::new(BTreeSet::new());

pub fn count_installed(py: Python<'_>, contents: &Contents) {
    INSTALLED.with(py, |seen| {
        GRAPHS.add(contents.graphs.iter().filter(|graph| seen.insert(**graph)).count());
        KERNELS.add(contents.kernels.iter().filter(|kernel| seen.insert(**kernel)).count());
    });
}

pub fn forget_installed(py: Python<'_>) {
    INSTALLED.with(py, BTreeSet::clear);
}

#[pyfunction]
pub fn counters() -> BTreeMap<&'static str, u64> {
    ALL.iter().map(|counter| (counter.name, counter.get())).collect()
}
