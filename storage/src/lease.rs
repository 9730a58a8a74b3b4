//! Leases, so that processes that start together build each kernel once.
//!
//! A lease is a locked file whose date its holder keeps moving. The lock ends with a holder that is killed. The
//! date gives away one that is stopped, or whose lock lives on in a forked child.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use crate::{Digest, Folder, hex};

/// Permission to build a kernel. Look in the cache again once you have it: the last holder may have just finished.
#[derive(Debug, Default)]
pub struct Lease {
    /// `None` where the folder cannot hold a lease, and everyone builds for themselves.
    held: Option<(File, PathBuf)>,
}

impl Lease {
    /// A holder must renew several times within this.
    pub const PATIENCE: Duration = Duration::from_secs(5);

    /// `None` while someone else holds it.
    pub(crate) fn take(folder: &Folder, key: &Digest) -> Option<Self> {
        let path = path_of(folder, key);
        let Ok(file) = folder.create(&path) else { return Some(Self::default()) };
        match file.try_lock() {
            Ok(()) => Some(Self { held: Some((file, path)) }),
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Error(_)) => {
                fs::remove_file(path).ok();
                Some(Self::default())
            }
        }
    }

    pub fn renew(&self) {
        if let Some((file, _)) = &self.held {
            file.set_modified(SystemTime::now()).ok();
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((file, path)) = &self.held {
            fs::remove_file(path).ok();
            // Closing is not enough: a forked child may share the open file.
            file.unlock().ok();
        }
    }
}

/// Follows a lease that someone else holds. It compares no clocks, since machines disagree about the time.
#[derive(Debug)]
pub struct LeaseWatch {
    path: PathBuf,
    date: Option<SystemTime>,
    since: Instant,
}

impl LeaseWatch {
    pub(crate) fn new(folder: &Folder, key: &Digest) -> Self {
        Self { path: path_of(folder, key), date: None, since: Instant::now() }
    }

    /// Whether the holder is still at work. A silent one loses the lease.
    pub fn is_held(&mut self) -> bool {
        let Ok(file) = File::open(&self.path) else { return false };
        if file.try_lock_shared().is_ok() {
            file.unlock().ok();
            return false;
        }
        let date = file.metadata().and_then(|about| about.modified()).ok();
        if date != self.date {
            (self.date, self.since) = (date, Instant::now());
        }
        if self.since.elapsed() < Lease::PATIENCE {
            return true;
        }
        // The next taker makes a new file, which the old lock does not cover.
        fs::remove_file(&self.path).ok();
        false
    }
}

fn path_of(folder: &Folder, key: &Digest) -> PathBuf {
    folder.join("leases").join(hex(key))
}
