//! The cache as a training process sees it: nothing fails, and trouble is one warning.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use stoker_config::Settings;

use crate::envelope::Envelope;
use crate::folder::{At, remove_file};
use crate::index::Helper;
use crate::notes::News;
use crate::record::{Artifact, PlanRecord};
use crate::{Digest, Error, Folder, Lease, LeaseWatch, Library, Name, Server, ServerError, Tuning, Warnings};

/// Each candidate costs its caller a decode and a run of its guards.
const MOST_CANDIDATES: usize = 64;

/// A candidate for a call. Its guards decide whether it serves.
#[derive(Clone, Debug)]
pub struct StoredPlan {
    pub bytes: Vec<u8>,
    name: Name,
    /// The record, if it came from the fleet and is not on this machine yet.
    download: Option<Envelope>,
}

pub struct Cache {
    /// `None` if it cannot be used at all.
    folder: Option<Folder>,
    server: Option<Server>,
    helper: Helper,
    warnings: Warnings,
}

impl Cache {
    /// `indexer` is a command line that runs the `stoker` command. If it is empty, the index and the size limit wait
    /// for the next process that has one.
    pub fn open(settings: &Settings, indexer: Vec<OsString>, warnings: Warnings) -> Arc<Self> {
        let folder = Folder::open(settings)
            .inspect_err(|error| warnings.once("folder", &format!("running without a cache: {error}")))
            .ok();
        let server = Server::new(settings, warnings.clone()).inspect_err(|error| warn_of_queue(&warnings, error));
        let server = server.ok().flatten();
        Arc::new(Self { folder, server, helper: Helper::new(settings, indexer, warnings.clone()), warnings })
    }

    pub fn warnings(&self) -> &Warnings {
        &self.warnings
    }

    /// The plans stored under a key on this machine, most recently used first.
    pub fn plans(&self, key: &Digest) -> Vec<StoredPlan> {
        let names = self.folder.iter().flat_map(|folder| folder.plans_for(key));
        let read = |name| match self.read(&name)? {
            Artifact::Plan(plan) => Some(StoredPlan { bytes: plan.bytes, name, download: None }),
            Artifact::Library(_) => None,
        };
        names.filter_map(read).take(MOST_CANDIDATES).collect()
    }

    /// The plans that other machines have stored under a key. It may wait a few seconds for a server that is down.
    pub fn shared_plans(&self, key: &Digest) -> Vec<StoredPlan> {
        let is_local = |name: &Name| self.folder.as_ref().is_some_and(|folder| folder.path(name).exists());
        let plans = self.with_server(|server| server.plans(key, is_local)).into_iter().flatten();
        plans.map(|(name, envelope, plan)| StoredPlan { bytes: plan.bytes, name, download: Some(envelope) }).collect()
    }

    /// Records that a plan's guards matched, which keeps it from eviction. One from the fleet is stored here.
    pub fn used(&self, plan: &StoredPlan) {
        if let Some(envelope) = &plan.download {
            self.write(|folder| folder.write(&plan.name, envelope, None));
        }
        self.count_hit(&plan.name);
    }

    /// `cost` is how long it took to trace and lower.
    pub fn store_plan(&self, key: &Digest, label: &str, bytes: &[u8], cost: Duration) {
        match Envelope::seal(&PlanRecord { key: *key, label: label.to_owned(), bytes: bytes.to_owned() }) {
            Ok(envelope) => {
                self.write(|folder| folder.write(&Name::Plan { key: *key, id: envelope.id() }, &envelope, Some(cost)));
                self.with_server(|server| server.store_plan(key, &envelope));
            }
            Err(damage) => self.warnings.once("size", &format!("the plan of {label} is not cached: {damage}")),
        }
    }

    /// `None` if no queue is set, or if the request failed, which the user hears of once.
    pub fn with_server<T>(&self, request: impl FnOnce(&Server) -> Result<T, ServerError>) -> Option<T> {
        request(self.server.as_ref()?).inspect_err(|error| warn_of_queue(&self.warnings, error)).ok()
    }

    /// The library that holds a kernel. Given a `compiler`, what another local compiler built does not count.
    pub fn locate(&self, kernel: &Digest, compiler: Option<&Digest>) -> Option<Digest> {
        let record = self.folder.as_ref()?.read_kernel(kernel).unwrap_or_else(|error| self.heal(&error))?;
        let is_stale = record.compiler.as_ref().zip(compiler).is_some_and(|(built_by, ours)| built_by != ours);
        (!is_stale).then_some(record.library)
    }

    /// Reads and checks a library, and records that it was used.
    pub fn library(&self, id: &Digest) -> Option<Library> {
        let name = Name::Library { id: *id };
        let Artifact::Library(library) = self.read(&name)? else { return None };
        self.count_hit(&name);
        Some(library)
    }

    /// `compiler` identifies the local compiler that built it, if one did.
    pub fn store_library(&self, library: &Library, compiler: Option<Digest>, cost: Duration) {
        self.write(|folder| {
            let envelope = Envelope::seal(library).at(folder.root())?;
            folder.write(&Name::Library { id: envelope.id() }, &envelope, Some(cost))?;
            folder.point_to(envelope.id(), library, compiler)
        });
    }

    /// All that have been found on this machine, by key.
    pub fn tunings(&self) -> BTreeMap<Digest, Tuning> {
        let Some(folder) = &self.folder else { return BTreeMap::new() };
        let noted: Vec<_> = folder.noted_tunings().collect();
        let mut tunings = folder.read_tunings().unwrap_or_else(|error| self.heal(&error).unwrap_or_default());
        tunings.extend(noted);
        tunings
    }

    pub fn store_tuning(&self, key: &Digest, tuning: Tuning) {
        self.write(|folder| folder.note_tuning(key, tuning));
    }

    /// `None` while someone else is building this kernel.
    pub fn lease(&self, kernel: &Digest) -> Option<Lease> {
        self.folder.as_ref().map_or_else(|| Some(Lease::default()), |folder| Lease::take(folder, kernel))
    }

    pub fn watch_lease(&self, kernel: &Digest) -> Option<LeaseWatch> {
        Some(LeaseWatch::new(self.folder.as_ref()?, kernel))
    }

    /// Gives the index this long to take in what was stored. What is left waits in the journal.
    pub fn close(&self, timeout: Duration) {
        self.helper.close(timeout);
    }

    fn read(&self, name: &Name) -> Option<Artifact> {
        let folder = self.folder.as_ref()?;
        let found = folder.read(name).unwrap_or_else(|error| {
            let nothing = self.heal(&error);
            folder.note(name, None).ok();
            nothing
        });
        found.map(|(_, artifact)| artifact)
    }

    fn heal<T>(&self, error: &Error) -> Option<T> {
        if let Error::Damaged { path, .. } = error {
            remove_file(path).ok();
            self.warnings
                .once("damage", &format!("the cache is damaged, and what it lost will be made again: {error}"));
        } else {
            self.warnings.once("folder", &format!("cannot read from the cache: {error}"));
        }
        None
    }

    /// A read-only cache serves its hits in silence.
    fn count_hit(&self, name: &Name) {
        if let Some(folder) = &self.folder {
            folder.touch(name, Some(News::Hit)).ok();
        }
    }

    fn write(&self, write: impl FnOnce(&Folder) -> Result<(), Error>) {
        match self.folder.as_ref().map(write) {
            Some(Ok(())) => self.helper.wake(),
            Some(Err(error)) => self.warnings.once("folder", &format!("new plans will not be cached: {error}")),
            None => {}
        }
    }
}

fn warn_of_queue(warnings: &Warnings, error: &ServerError) {
    warnings.once("queue", &format!("compiling on this machine alone: {error}"));
}
