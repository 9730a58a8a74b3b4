//! Cache records and bundles. Damage may lose a record, but never changes what is read.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use stoker_config::Settings;
use stoker_storage::bundle::{export, import};
use stoker_storage::{Cache, Digest, Folder, Library, Warnings, decode, hex};
use tempfile::TempDir;

const PLAN_KEY: Digest = [1; 32];
const KERNEL_KEY: Digest = [2; 32];
const PLAN: &[u8] = b"a plan";
const MOST_PLANS: usize = 40;
/// The fields of an envelope, as docs/cache.md gives them.
const LENGTH: Range<usize> = 12..16;
const CHECKSUM: Range<usize> = 16..48;

fn library() -> Library {
    Library { kernels: vec![KERNEL_KEY], bytes: b"machine code".to_vec() }
}

struct Scratch {
    home: TempDir,
    settings: Settings,
}

impl Scratch {
    fn empty() -> Self {
        let home = tempfile::tempdir_in(".").unwrap();
        Self { settings: Settings::with_cache_dir(home.path().join("cache")), home }
    }

    fn filled() -> Self {
        let scratch = Self::empty();
        scratch.cache().store_plan(&PLAN_KEY, "forward", PLAN, Duration::ZERO);
        scratch.cache().store_library(&library(), None, Duration::ZERO);
        scratch
    }

    fn cache(&self) -> Arc<Cache> {
        Cache::open(&self.settings, Vec::new(), Warnings::new(|_| ()))
    }

    fn folder(&self) -> Folder {
        Folder::open(&self.settings).unwrap()
    }

    fn records(&self) -> Vec<PathBuf> {
        let kinds = ["plans", "libraries", "kernels"];
        kinds.iter().flat_map(|kind| files_in(&self.settings.cache_dir.join("v1").join(kind))).collect()
    }

    fn read(&self) -> (Vec<Vec<u8>>, Option<Library>) {
        let cache = self.cache();
        let code = cache.locate(&KERNEL_KEY, None).and_then(|id| cache.library(&id));
        (cache.plans(&PLAN_KEY).into_iter().map(|plan| plan.bytes).collect(), code)
    }

    fn bundle(&self) -> Vec<u8> {
        let path = self.home.path().join("exported");
        export(&self.folder(), &path).unwrap();
        fs::read(path).unwrap()
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    children.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// The encoded plans in a cache folder.
pub fn plans_in(cache: &Path) -> Vec<Vec<u8>> {
    let plan = |path: &PathBuf| decode::<(Digest, String, Vec<u8>)>(fs::read(path).ok()?.get(CHECKSUM.end..)?).ok();
    files_in(&cache.join("v1/plans")).iter().filter_map(plan).map(|(.., bytes)| bytes).take(MOST_PLANS).collect()
}

/// One record of each kind, and a bundle.
pub fn samples() -> (Vec<Vec<u8>>, Vec<u8>) {
    let scratch = Scratch::filled();
    (scratch.records().iter().map(|path| fs::read(path).unwrap()).collect(), scratch.bundle())
}

/// Puts the input in the place of each record in turn.
pub fn record(input: &[u8]) -> bool {
    let is_whole = |position: usize| {
        let scratch = Scratch::filled();
        fs::write(&scratch.records()[position], input).unwrap();
        let (plans, code) = scratch.read();
        assert!(plans.iter().all(|plan| plan == PLAN) && code.iter().all(|code| *code == library()));
        !plans.is_empty() && code.is_some()
    };
    (0..3).any(is_whole)
}

/// Gives the input a right length, checksum and address, so that its payload reaches the decoder.
pub fn sealed_record(input: &[u8]) -> bool {
    let Some((header, payload)) = input.split_at_checked(CHECKSUM.end) else { return false };
    let prefix = [&header[..LENGTH.start], &(payload.len() as u32).to_le_bytes()].concat();
    let id: Digest = blake3::Hasher::new().update(&prefix).update(payload).finalize().into();
    let scratch = Scratch::filled();
    let [plan, code, kernel] = scratch.records().try_into().unwrap();
    for path in [plan.with_file_name(hex(&id)), code.with_file_name(hex(&id)), kernel] {
        fs::write(path, [&prefix[..], &id, payload].concat()).unwrap();
    }
    scratch.bundle();
    let (plans, code) = scratch.read();
    plans.len() > 1 || code.is_some() || scratch.cache().library(&id).is_some()
}

/// All of a bundle arrives, or none of it.
pub fn bundle(input: &[u8]) -> bool {
    let scratch = Scratch::empty();
    let path = scratch.home.path().join("given");
    fs::write(&path, input).unwrap();
    let is_imported = import(&scratch.folder(), &path).is_ok();
    assert_eq!(scratch.read(), if is_imported { (vec![PLAN.to_vec()], Some(library())) } else { (Vec::new(), None) });
    is_imported
}
