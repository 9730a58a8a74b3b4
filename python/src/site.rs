//! A site: one place where compiled code is entered, with the plans that are known for it.
//!
//! Callables with the same code share a site, so equal blocks and repeated wrapping share plans.

use std::collections::BTreeMap;
use std::mem::Discriminant;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pyo3::prelude::*;
use stoker_actors::{Milestone, Ticket};
use stoker_guards::Linked;
use stoker_ir::Digest;
use stoker_ir::plan::{Entry, History};

use crate::Obj;
use crate::gil::GilCell;
use crate::miss::Eager;
use crate::options::Options;
use crate::variant::Variant;

/// The calls to verify, and whether to use CUDA graphs. They change how a plan is linked, but not the plan.
type Linking = (Option<u32>, bool);

static SITES: GilCell<BTreeMap<(Digest, Linking), Arc<Site>>> = GilCell::new(BTreeMap::new());

/// Counts the calls of `stoker.reset`, so that callables can tell when their sites are gone.
static EPOCH: AtomicU64 = AtomicU64::new(0);

pub struct Site {
    /// Everything that selects plans before their guards do, except for versions.
    pub key: Digest,
    pub entry: Entry,
    pub dynamic: Option<bool>,
    pub kernels: bool,
    pub freezing: bool,
    pub autotune: bool,
    pub cuda_graphs: bool,
    pub verify: Option<u32>,
    pub place: Place,
    /// An immutable snapshot, in the order in which calls try them.
    variants: GilCell<Arc<[Arc<Variant>]>>,
    pub state: GilCell<SiteState>,
}

pub struct Place {
    pub function: String,
    pub file: String,
    pub line: u32,
    pub code: Option<Py<PyAny>>,
}

#[derive(Default)]
pub struct SiteState {
    /// The latest miss. Until its guards are known, nobody can tell which other calls it will serve.
    /// It comes with the sizes and numbers that its trace takes as fixed.
    latest_miss: Option<(Ticket, History)>,
    /// Plans seen in the cache, by a hash of their bytes. `None` until the first lookup.
    pub stored: Option<BTreeMap<Digest, Arc<StoredGuards>>>,
    /// What was seen by compiles that were given up as out of date, and by the calls that showed it.
    pub given_up: History,
    /// Traces that ran beside their callers and failed.
    pub lost_races: usize,
    /// The tracer failed here, and would again.
    pub fault: Option<String>,
    /// The last reason that the log gave for an eager call, which it does not repeat.
    pub logged_eager: Option<Discriminant<Eager>>,
}

/// As much of a cached plan as it takes to select it.
pub struct StoredGuards {
    pub guards: Linked,
    pub history: History,
    pub symbols: u32,
}

impl Site {
    /// `classes` tells apart callables that share `code`.
    pub fn get(
        py: Python<'_>,
        code: Option<&Obj>,
        classes: &str,
        entry: &Entry,
        options: &Options,
    ) -> PyResult<Arc<Self>> {
        let Options { dynamic, kernels, freezing, autotune, cuda_graphs, verify, .. } = *options;
        let lowering = (kernels, freezing, autotune);
        let key = stoker_ir::digest(&(code.map(stoker_cpython::code_hash), classes, entry, dynamic, lowering));
        let site = Arc::new(Self {
            key,
            entry: entry.clone(),
            dynamic,
            kernels,
            freezing,
            autotune,
            cuda_graphs,
            verify,
            place: Place::of(code, classes, entry, options)?,
            variants: GilCell::default(),
            state: GilCell::default(),
        });
        Ok(SITES.with(py, |sites| sites.entry((key, (verify, cuda_graphs))).or_insert_with(|| site.clone()).clone()))
    }

    pub fn variants(&self, py: Python<'_>) -> Arc<[Arc<Variant>]> {
        self.variants.with(py, |variants| variants.clone())
    }

    /// Plans with fewer symbols are faster, so they come first. Among equals the newest does.
    pub fn add(&self, py: Python<'_>, variant: Arc<Variant>) {
        let mut variants = self.variants(py).to_vec();
        variants.insert(variants.partition_point(|other| other.symbols < variant.symbols), variant);
        self.publish(py, variants);
    }

    pub fn retain(&self, py: Python<'_>, keep: impl Fn(&Arc<Variant>) -> bool) {
        self.publish(py, self.variants(py).iter().filter(|variant| keep(variant)).cloned().collect());
    }

    fn publish(&self, py: Python<'_>, variants: Vec<Arc<Variant>>) {
        drop(self.variants.with(py, |current| std::mem::replace(current, variants.into())));
    }

    pub fn undecided_miss(&self, py: Python<'_>) -> Option<(Ticket, History)> {
        let is_undecided = |(ticket, _): &&(Ticket, History)| !ticket.has_passed(Milestone::Guarded);
        self.state.with(py, |state| state.latest_miss.as_ref().filter(is_undecided).cloned())
    }

    pub fn note_miss(&self, py: Python<'_>, ticket: Ticket, arguments: &History) {
        let mut fixed = self.history(py);
        stoker_trace::merge_history(&mut fixed, arguments);
        fixed.retain(|place, _| arguments.contains_key(place));
        self.state.with(py, |state| state.latest_miss = Some((ticket, fixed)));
    }

    /// Cancels a compile that was planned with `planned`, so that the next is for `now` as well.
    pub fn give_up(&self, py: Python<'_>, ticket: &Ticket, planned: &History, now: &History) {
        ticket.cancel();
        self.state.with(py, |state| {
            state.latest_miss = None;
            [planned, now].into_iter().for_each(|seen| stoker_trace::merge_history(&mut state.given_up, seen));
        });
    }

    pub fn stored(&self, py: Python<'_>) -> Option<BTreeMap<Digest, Arc<StoredGuards>>> {
        self.state.with(py, |state| state.stored.clone())
    }

    /// The sizes and numbers that this site's plans have seen, here or in the cache.
    pub fn history(&self, py: Python<'_>) -> History {
        let mut history = self.state.with(py, |state| state.given_up.clone());
        for stored in self.stored(py).unwrap_or_default().values() {
            stoker_trace::merge_history(&mut history, &stored.history);
        }
        for variant in self.variants(py).iter() {
            stoker_trace::merge_history(&mut history, &variant.history);
        }
        history
    }
}

impl Place {
    fn of(code: Option<&Obj>, classes: &str, entry: &Entry, options: &Options) -> PyResult<Self> {
        let Some(code) = code else {
            let function = options.name.as_deref().unwrap_or(classes).into();
            return Ok(Self { function, file: String::new(), line: 0, code: None });
        };
        let text = |name: &str| Ok::<_, PyErr>(code.getattr(name)?.str()?.to_string_lossy().into_owned());
        let function = match entry {
            Entry::Call { .. } => options.name.clone().map_or_else(|| text("co_qualname"), Ok)?,
            Entry::Resume { .. } => format!("the rest of {}", text("co_qualname")?),
        };
        let line = code.getattr("co_firstlineno")?.extract()?;
        Ok(Self { function, file: text("co_filename")?, line, code: Some(code.clone().unbind()) })
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.code {
            Some(_) => write!(f, "{} ({}:{})", self.function, self.file, self.line),
            None => f.write_str(&self.function),
        }
    }
}

pub fn epoch() -> u64 {
    EPOCH.load(Ordering::Relaxed)
}

pub fn all(py: Python<'_>) -> Vec<Arc<Site>> {
    SITES.with(py, |sites| sites.values().cloned().collect())
}

pub fn forget_all(py: Python<'_>) {
    EPOCH.fetch_add(1, Ordering::Relaxed);
    for site in SITES.with(py, std::mem::take).into_values() {
        site.publish(py, Vec::new());
    }
}

/// In a forked child, installed plans go on working, but nobody will finish the others.
pub fn abandon_compiles(py: Python<'_>) {
    for site in SITES.with(py, |sites| sites.clone()).into_values() {
        // Dropping a ticket takes its channels' locks, which a thread that no longer exists may hold.
        std::mem::forget((site.variants(py), site.state.with(py, |state| state.latest_miss.take())));
        site.retain(py, |variant| variant.is_settled());
    }
}
