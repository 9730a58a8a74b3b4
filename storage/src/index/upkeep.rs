//! Evicting, sweeping, checking and clearing.

use std::time::Duration;

use super::{Entry, Index};
use crate::folder::{entries, remove_file, remove_folder};
use crate::{Error, Folder, Name};

/// No live writer keeps a temporary file, or leaves a lease unrenewed, for this long.
const ABANDONED: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Removed {
    pub records: u64,
    pub bytes: u64,
}

impl Index {
    /// Removes the least recently used records until the rest fit, and what killed writers left behind.
    pub fn evict(&self, limit: u64) -> Result<Removed, Error> {
        let (total, mut removed) = (self.totals()?.bytes, Removed::default());
        for oldest in self.by_age() {
            if total.saturating_sub(removed.bytes) <= limit {
                break;
            }
            let (name, entry) = oldest?;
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
