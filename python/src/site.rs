//! A site: one place where compiled code is entered, with the plans that are known for it.
//!
//! Callables with the same code share a site, so equal blocks and repeated wrapping share plans.

use std::collections::BTreeMap;
use std::mem::Discriminant;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};

use pyo3::prelude::*;
use stoker_actors::Ledger;
use stoker_guards::Linked;
use stoker_ir::Digest;
use stoker_ir::plan::{Entry, Sightings};

use crate::Obj;
use crate::eager::Eager;
use crate::gil::GilCell;
use crate::options::Options;
use crate::site_plan::SitePlan;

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
    plans: GilCell<Arc<[Arc<SitePlan>]>>,
    pub ledger: GilCell<Ledger>,
    pub state: GilCell<SiteState>,
    /// How many backwards had begun by its last eager forward under unknown saved-tensor hooks. -1 before the first.
    pub last_eager_under_hooks: AtomicI64,
    /// Shared with each such forward whose saved tensors are still there.
    pub eager_forwards: Arc<()>,
}

pub struct Place {
    pub function: String,
    pub file: String,
    pub line: u32,
    pub code: Option<Py<PyAny>>,
}

#[derive(Default)]
pub struct SiteState {
    /// Plans seen in the cache, by a hash of their bytes. `None` until the first lookup.
    pub stored: Option<BTreeMap<Digest, Arc<StoredGuards>>>,
    /// The last reason that the log gave for an eager call, which it does not repeat.
    pub logged_eager: Option<Discriminant<Eager>>,
}

/// As much of a cached plan as it takes to select it.
pub struct StoredGuards {
    pub guards: Linked,
    pub sightings: Sightings,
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
        let lowering = (kernels, freezing, autotune, cuda_graphs);
        let key = stoker_ir::digest(&(code.map(stoker_cpython::code_hash), classes, entry, dynamic, lowering));
        let site = Arc::new(Self {
            last_eager_under_hooks: AtomicI64::new(-1),
            eager_forwards: Arc::default(),
            key,
            entry: entry.clone(),
            dynamic,
            kernels,
            freezing,
            autotune,
            cuda_graphs,
            verify,
            place: Place::of(code, classes, entry, options)?,
            plans: GilCell::default(),
            ledger: GilCell::default(),
            state: GilCell::default(),
        });
        Ok(SITES.with(py, |sites| sites.entry((key, (verify, cuda_graphs))).or_insert_with(|| site.clone()).clone()))
    }

    pub fn plans(&self, py: Python<'_>) -> Arc<[Arc<SitePlan>]> {
        self.plans.with(py, |site_plans| site_plans.clone())
    }

    /// Plans with fewer symbols are faster, so they come first. Among equals the newest does.
    pub fn add(&self, py: Python<'_>, site_plan: Arc<SitePlan>) {
        let mut site_plans = self.plans(py).to_vec();
        site_plans.insert(site_plans.partition_point(|other| other.symbols < site_plan.symbols), site_plan);
        self.publish(py, site_plans);
    }

    pub fn retain(&self, py: Python<'_>, keep: impl Fn(&Arc<SitePlan>) -> bool) {
        self.publish(py, self.plans(py).iter().filter(|site_plan| keep(site_plan)).cloned().collect());
    }

    fn publish(&self, py: Python<'_>, site_plans: Vec<Arc<SitePlan>>) {
        drop(self.plans.with(py, |current| std::mem::replace(current, site_plans.into())));
    }

    pub fn stored(&self, py: Python<'_>) -> Option<BTreeMap<Digest, Arc<StoredGuards>>> {
        self.state.with(py, |state| state.stored.clone())
    }

    /// The sizes and numbers that this site's plans have seen, here or in the cache.
    pub fn sightings(&self, py: Python<'_>) -> Sightings {
        let (stored, site_plans) = (self.stored(py).unwrap_or_default(), self.plans(py));
        let of_plans = stored
            .values()
            .map(|stored| &stored.sightings)
            .chain(site_plans.iter().map(|site_plan| &site_plan.sightings));
        self.ledger.with(py, |ledger| ledger.sightings(of_plans))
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
        std::mem::forget(site.plans(py));
        site.ledger.with(py, Ledger::abandon_miss);
        site.retain(py, |site_plan| !site_plan.life(py).is_building());
    }
}
