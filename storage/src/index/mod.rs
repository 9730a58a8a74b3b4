//! The sled index: what the cache holds, how large it is, what each record is worth, and what to evict next.
//!
//! sled's threads do not survive `fork`, a child inherits its lock, and it trusts the bytes that it reads. So only
//! a short-lived process opens it, and only if its files are exactly as the last one left them. Otherwise it is
//! rebuilt from the records. It works on them in a folder of its own, so that where locks do nothing, two
//! processes still never write the same file.

mod helper;
mod tables;
mod upkeep;

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

pub(crate) use helper::Helper;
use tables::Tables;
pub use tables::{Entry, Savings, Totals, Worth};
use tempfile::TempDir;
pub use upkeep::{Removed, Verdict, verify};

use crate::envelope::Envelope;
use crate::folder::{At, entries, remove_file, remove_folder};
use crate::notes::Note;
use crate::{Error, Folder, Name};

const LOCK_WAIT: Duration = Duration::from_secs(20);

pub struct Index {
    folder: Folder,
    tables: Tables,
    /// `None` for a temporary index.
    kept: Option<Kept>,
}

struct Kept {
    /// Holds the index's files while they are open.
    workspace: TempDir,
    _lock: File,
}

impl Index {
    /// Opens the index and brings it up to date with the journal. Unless it is closed, the next open rebuilds it.
    ///
    /// A folder that is read-only or full cannot keep one. It gets a temporary index of its records,
    /// so that they can still be listed and evicted.
    pub fn open(folder: &Folder) -> Result<Self, Error> {
        match Self::open_kept(folder) {
            Err(Error::Io { .. } | Error::Index(_)) => {
                let tables = Tables::open(sled::Config::new().temporary(true))?;
                let index = Self { folder: folder.clone(), tables, kept: None };
                index.reconcile()?;
                index.read_journal().ok();
                Ok(index)
            }
            opened => opened,
        }
    }

    fn open_kept(folder: &Folder) -> Result<Self, Error> {
        folder.check_writable()?;
        let lock = lock(folder)?;
        let workspace = tempfile::tempdir_in(folder.join("tmp")).at(&folder.join("tmp"))?;
        let (files, seal) = (workspace.path().join("index"), folder.join("index.seal"));
        let is_intact = fs::rename(folder.join("index"), &files).is_ok()
            && fs::read(&seal).is_ok_and(|sealed| fingerprint(&files).is_ok_and(|now| sealed == now));
        remove_file(&seal)?;
        if !is_intact {
            remove_folder(&files).or_else(|_| remove_file(&files))?;
        }
        let tables = Tables::open(sled::Config::new().path(files))?;
        let index = Self { folder: folder.clone(), tables, kept: Some(Kept { workspace, _lock: lock }) };
        if !is_intact {
            index.reconcile()?;
        }
        index.read_journal()?;
        Ok(index)
    }

    /// If this fails, the index stays unsealed and nothing else is lost.
    pub fn close(self) {
        let (Ok(()), Some(kept)) = (self.tables.close(), self.kept) else { return };
        let (files, seal) = (kept.workspace.path().join("index"), self.folder.join("index.seal"));
        let sealed = fingerprint(&files).and_then(|hash| self.folder.publish(&seal, &hash));
        // An index in its place was open at the same time, so each has missed the notes that the other took.
        if sealed.is_ok() && fs::rename(files, self.folder.join("index")).is_err() {
            remove_file(&seal).ok();
        }
    }

    pub fn totals(&self) -> Result<Totals, Error> {
        self.tables.totals()
    }

    pub fn worth(&self, name: &Name) -> Result<Worth, Error> {
        self.tables.worth(name)
    }

    pub fn savings(&self) -> Result<Savings, Error> {
        self.tables.savings()
    }

    pub fn tunings(&self) -> Result<usize, Error> {
        Ok(self.tables.tunings()?.len())
    }

    /// Least recently used first.
    pub fn by_age(&self) -> impl DoubleEndedIterator<Item = Result<(Name, Entry), Error>> {
        self.tables.by_age()
    }

    /// Finds what the journal missed: a writer killed before its note, or files changed by hand.
    pub fn reconcile(&self) -> Result<(), Error> {
        let mut names = self.folder.names();
        for known in self.by_age() {
            names.push(known?.0);
        }
        names.sort_unstable();
        names.dedup();
        for (key, tuning) in self.folder.read_tunings().unwrap_or_default() {
            self.tables.set_tuning(&key, tuning)?;
        }
        names.iter().try_for_each(|name| self.refresh(name))
    }

    fn read_journal(&self) -> Result<(), Error> {
        let mut has_new_tunings = false;
        self.folder.take_notes(|note| match note {
            Note::Record(name, news) => self.refresh(&name).and_then(|()| self.tables.hear(&name, &news)),
            Note::Tuning(key, tuning) => {
                has_new_tunings = true;
                self.tables.set_tuning(&key, tuning)
            }
        })?;
        if has_new_tunings {
            let path = self.folder.join("tunings");
            self.folder.publish(&path, Envelope::seal(&self.tables.tunings()?).at(&path)?.bytes())?;
        }
        Ok(())
    }

    fn refresh(&self, name: &Name) -> Result<(), Error> {
        let Ok(about) = self.folder.path(name).metadata() else { return self.tables.set(name, None) };
        let entry = match self.tables.get(name)? {
            Some(known) => known.redated(&about),
            None => Entry::describe(&self.folder, name, &about),
        };
        self.tables.set(name, Some(&entry))
    }
}

fn lock(folder: &Folder) -> Result<File, Error> {
    let path = folder.join("index.lock");
    let (file, start) = (folder.create(&path)?, Instant::now());
    // Where locks are not supported, the workspace is what protects the index.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if start.elapsed() > LOCK_WAIT {
            return Err(Error::Busy(path));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(file)
}

/// A hash of all that is in a folder.
fn fingerprint(folder: &Path) -> Result<[u8; 32], Error> {
    let mut children: Vec<_> = entries(folder).collect();
    children.sort_by_key(fs::DirEntry::file_name);
    let mut hasher = blake3::Hasher::new();
    for child in children {
        let path = child.path();
        hasher.update(child.file_name().as_encoded_bytes());
        if path.is_dir() {
            hasher.update(&fingerprint(&path)?);
        } else {
            File::open(&path).and_then(|file| hasher.update_reader(file).map(drop)).at(&path)?;
        }
    }
    Ok(hasher.finalize().into())
}
