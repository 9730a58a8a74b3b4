//! Evicting, sweeping, checking and clearing.

use std::time::{Duration, UNIX_EPOCH};

use super::{Entry, Index, Worth};
use crate::folder::{entries, remove_file, remove_folder};
use crate::{Error, Folder, Name};

/// No live writer keeps a temporary file, or leaves a lease unrenewed, for this long.
const ABANDONED: Duration = Duration::from_secs(600);
/// Making anything again takes a miss, so no record counts as cheaper than this.
const LEAST_COST: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Removed {
    pub records: u64,
    pub bytes: u64,
}

impl Index {
    /// Removes the records that are least worth keeping until the rest fit, and what killed writers left behind.
    pub fn evict(&self, limit: u64) -> Result<Removed, Error> {
        let (total, mut removed) = (self.totals()?.bytes, Removed::default());
        for (name, entry) in if total > limit { self.by_merit()? } else { Vec::new() } {
            if total.saturating_sub(removed.bytes) <= limit {
                break;
            }
            self.remove(&name, &entry)?;
            removed.records += 1;
            removed.bytes += entry.bytes;
        }
        for leftover in entries(&self.folder.join("tmp")).chain(entries(&self.folder.join("leases"))) {
            let age = leftover.metadata().and_then(|about| about.modified()).ok().and_then(|date| date.elapsed().ok());
            if age.is_some_and(|age| age > ABANDONED) {
                remove_file(&leftover.path()).or_else(|_| remove_folder(&leftover.path()))?;
            }
        }
        Ok(removed)
    }

    /// A record's merit is its cost times its uses, over the time since the last. So one that was twice as dear, or
    /// is used twice as often, may lie idle twice as long. The least come first.
    fn by_merit(&self) -> Result<Vec<(Name, Entry)>, Error> {
        let (now, mut records) = (UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64, Vec::new());
        for record in self.by_age() {
            let (name, entry) = record?;
            let (Worth { hits, cost }, idle) = (self.worth(&name)?, now.saturating_sub(entry.last_used).max(1));
            records.push((cost.max(LEAST_COST).as_secs_f64() * (hits + 1) as f64 / idle as f64, name, entry));
        }
        records.sort_by(|left, right| left.0.total_cmp(&right.0));
        Ok(records.into_iter().map(|(_, name, entry)| (name, entry)).collect())
    }

    fn remove(&self, name: &Name, entry: &Entry) -> Result<(), Error> {
        for key in &entry.kernels {
            // A newer library may have taken the kernel over.
            if !matches!(self.folder.read_kernel(key), Ok(Some(record)) if record.library != *name.id()) {
                remove_file(&self.folder.kernel_path(key))?;
            }
        }
        self.folder.remove(name)?;
        self.tables.set(name, None)
    }

    /// Reads every record, and removes those that are damaged or lead nowhere.
    pub fn remove_damaged(&self) -> Result<Removed, Error> {
        let mut removed = Removed::default();
        for problem in verify(&self.folder).problems {
            if let Error::Damaged { path, .. } = problem {
                removed.records += 1;
                removed.bytes += path.metadata().map_or(0, |about| about.len());
                remove_file(&path)?;
            }
        }
        for key in self.folder.kernel_keys() {
            if let Ok(Some(record)) = self.folder.read_kernel(&key)
                && !self.folder.path(&Name::Library { id: record.library }).exists()
            {
                remove_file(&self.folder.kernel_path(&key))?;
            }
        }
        self.reconcile()?;
        Ok(removed)
    }

    /// Removes all that stoker stored. Other files in the cache's folder stay.
    pub fn clear(self) -> Result<Removed, Error> {
        let totals = self.totals()?;
        drop(self.tables);
        for part in ["plans", "kernels", "libraries", "journal", "tmp", "index"] {
            remove_folder(&self.folder.join(part))?;
        }
        remove_file(&self.folder.join("tunings"))?;
        Ok(Removed { records: totals.plans + totals.libraries, bytes: totals.bytes })
    }
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub checked: u64,
    pub problems: Vec<Error>,
}

/// Reads every record and changes nothing.
pub fn verify(folder: &Folder) -> Verdict {
    let artifacts = folder.names().into_iter().map(|name| folder.read(&name).err());
    let kernels = folder.kernel_keys().into_iter().map(|key| folder.read_kernel(&key).err());
    let mut verdict = Verdict::default();
    for problem in artifacts.chain(kernels) {
        verdict.checked += 1;
        verdict.problems.extend(problem);
    }
    verdict
}
