#![allow(dead_code, reason = "each test file uses a part")]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use stoker_config::Settings;
use stoker_storage::{Cache, Digest, Folder, Library, Warnings};
use tempfile::TempDir;

/// A cache folder of its own, with the warnings that it has caused.
pub struct Lab {
    pub home: TempDir,
    pub settings: Settings,
    heard: Arc<Mutex<Vec<String>>>,
}

impl Lab {
    pub fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        Self { settings: Settings::with_cache_dir(home.path().join("cache")), home, heard: Arc::default() }
    }

    /// Stands for a new process.
    pub fn cache(&self) -> Arc<Cache> {
        let heard = self.heard.clone();
        Cache::open(&self.settings, Vec::new(), Warnings::new(move |text| heard.lock().unwrap().push(text.to_owned())))
    }

    pub fn folder(&self) -> Folder {
        Folder::open(&self.settings).unwrap()
    }

    pub fn path(&self, part: &str) -> PathBuf {
        self.settings.cache_dir.join("v1").join(part)
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.heard.lock().unwrap())
    }
}

pub fn key(number: u8) -> Digest {
    [number; 32]
}

pub fn library(kernels: &[u8]) -> Library {
    Library { kernels: kernels.iter().copied().map(key).collect(), bytes: [b"code of ", kernels].concat() }
}

pub fn plans(cache: &Cache, number: u8) -> Vec<String> {
    cache.plans(&key(number)).into_iter().map(|plan| String::from_utf8(plan.bytes).unwrap()).collect()
}

pub fn code(cache: &Cache, kernel: u8) -> Option<Library> {
    cache.library(&cache.locate(&key(kernel), None)?)
}

pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        children.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// Every way to cut a file short, and every byte of it changed.
pub fn damaged_copies(intact: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..intact.len()).flat_map(|position| {
        let mut flipped = intact.to_vec();
        flipped[position] ^= 0x10;
        [intact[..position].to_vec(), flipped]
    })
}
