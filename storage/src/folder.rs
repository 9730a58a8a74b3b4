//! The files of a cache: where each lies, and how it is read and published.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use stoker_config::Settings;

use crate::envelope::Envelope;
use crate::notes::News;
use crate::record::{Artifact, KernelRecord, TuningsRecord};
use crate::trust::User;
use crate::{Damage, Digest, FORMAT, Library, Name, from_hex, hex};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{}: {damage}", path.display())]
    Damaged { path: PathBuf, damage: Damage },
    #[error(
        "{} {exposure}, and the cache holds machine code. Use a folder of your own (STOKER_CACHE_DIR), or set \
         STOKER_CACHE_SHARED=1 if you trust them",
        path.display()
    )]
    Untrusted { path: PathBuf, exposure: &'static str },
    #[error("the cache's index failed: {0}")]
    Index(#[from] sled::Error),
    #[error("another process has held {} for too long; is it stopped?", .0.display())]
    Busy(PathBuf),
}

/// Adds the path that an error is about.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T, Error>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { path: path.to_owned(), cause })
    }
}

impl<T> At<T> for Result<T, Damage> {
    fn at(self, path: &Path) -> Result<T, Error> {
        self.map_err(|damage| Error::Damaged { path: path.to_owned(), damage })
    }
}

#[derive(Clone, Debug)]
pub struct Folder {
    root: PathBuf,
    /// Each format has a folder of its own, so releases can share a cache.
    base: PathBuf,
    /// `None` when the settings trust other users.
    only_user: Option<User>,
}

impl Folder {
    /// Creates the folder if it is missing. One that cannot be written to can still be read.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let root = settings.cache_dir.clone();
        let base = root.join(format!("v{FORMAT}"));
        let folder = Self { root, base, only_user: (!settings.cache_shared).then(User::current) };
        folder.make_folder(&folder.root)?;
        for path in [&folder.root, &folder.base] {
            if let Ok(about) = path.metadata() {
                folder.check_trust(path, &about)?;
            }
        }
        Ok(folder)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.only_user.is_none()
    }

    pub(crate) fn join(&self, part: &str) -> PathBuf {
        self.base.join(part)
    }

    pub fn path(&self, name: &Name) -> PathBuf {
        match name {
            Name::Plan { key, id } => self.join("plans").join(hex(key)).join(hex(id)),
            Name::Library { id } => self.join("libraries").join(hex(id)),
        }
    }

    pub(crate) fn kernel_path(&self, key: &Digest) -> PathBuf {
        self.join("kernels").join(hex(key))
    }

    /// Most recently used first. The cost does not depend on how many other keys there are.
    pub(crate) fn plans_for(&self, key: &Digest) -> Vec<Name> {
        let ids = digests_in(&self.join("plans").join(hex(key)));
        let mut names: Vec<_> = ids.map(|id| Name::Plan { key: *key, id }).collect();
        names.sort_by_cached_key(|name| std::cmp::Reverse(self.path(name).metadata().and_then(|m| m.modified()).ok()));
        names
    }

    pub(crate) fn names(&self) -> Vec<Name> {
        let ids_of =
            |key: Digest| digests_in(&self.join("plans").join(hex(&key))).map(move |id| Name::Plan { key, id });
        let libraries = digests_in(&self.join("libraries")).map(|id| Name::Library { id });
        digests_in(&self.join("plans")).flat_map(ids_of).chain(libraries).collect()
    }

    pub(crate) fn kernel_keys(&self) -> Vec<Digest> {
        digests_in(&self.join("kernels")).collect()
    }

    pub(crate) fn read(&self, name: &Name) -> Result<Option<(Envelope, Artifact)>, Error> {
        let path = self.path(name);
        let Some(envelope) = self.read_file(&path)? else { return Ok(None) };
        let artifact = name.open(&envelope).at(&path)?;
        Ok(Some((envelope, artifact)))
    }

    pub(crate) fn read_kernel(&self, key: &Digest) -> Result<Option<KernelRecord>, Error> {
        let path = self.kernel_path(key);
        let Some(envelope) = self.read_file(&path)? else { return Ok(None) };
        let record: KernelRecord = envelope.open().at(&path)?;
        if record.key == *key { Ok(Some(record)) } else { Err(Damage::Misplaced).at(&path) }
    }

    /// As the index last published them.
    pub(crate) fn read_tunings(&self) -> Result<TuningsRecord, Error> {
        let path = self.join("tunings");
        self.read_file(&path)?.map_or(Ok(TuningsRecord::new()), |envelope| envelope.open().at(&path))
    }

    fn read_file(&self, path: &Path) -> Result<Option<Envelope>, Error> {
        let mut file = match File::open(path) {
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
            opened => opened.at(path)?,
        };
        // Asking the open file leaves no moment in which another could be put in its place.
        self.check_trust(path, &file.metadata().at(path)?)?;
        Envelope::read(&mut file).at(path)?.at(path).map(Some)
    }

    fn check_trust(&self, path: &Path, about: &Metadata) -> Result<(), Error> {
        match self.only_user.and_then(|user| user.exposure(about)) {
            Some(exposure) => Err(Error::Untrusted { path: path.to_owned(), exposure }),
            None => Ok(()),
        }
    }

    pub(crate) fn write(&self, name: &Name, envelope: &Envelope, cost: Option<Duration>) -> Result<(), Error> {
        self.publish(&self.path(name), envelope.bytes())?;
        self.touch(name, cost.map(News::Cost))
    }

    /// Makes a library that was just written the one that serves its kernels.
    pub(crate) fn point_to(&self, id: Digest, library: &Library, compiler: Option<Digest>) -> Result<(), Error> {
        library.kernels.iter().try_for_each(|key| {
            let path = self.kernel_path(key);
            self.publish(&path, Envelope::seal(&KernelRecord { key: *key, library: id, compiler }).at(&path)?.bytes())
        })
    }

    /// There is no `fsync`: after a power cut the checksum exposes a torn file, and it is made again.
    pub(crate) fn publish(&self, path: &Path, bytes: &[u8]) -> Result<(), Error> {
        let staging = self.join("tmp");
        self.make_folder(&staging)?;
        let permissions = Permissions::from_mode(self.mode(0o666));
        let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(&staging).at(&staging)?;
        file.as_file_mut().write_all(bytes).at(path)?;
        self.make_folder(path.parent().unwrap_or(&self.base))?;
        file.persist(path).map(drop).map_err(|failure| failure.error).at(path)
    }

    /// Marks a record as used now. Its date keeps that, so that a rebuilt index has the same order.
    pub(crate) fn touch(&self, name: &Name, news: Option<News>) -> Result<(), Error> {
        let path = self.path(name);
        File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).at(&path)?;
        self.note(name, news)
    }

    /// Opens a file for appending, and makes it and its folder if they are missing.
    pub(crate) fn create(&self, path: &Path) -> Result<File, Error> {
        self.make_folder(path.parent().unwrap_or(&self.base))?;
        OpenOptions::new().append(true).create(true).mode(self.mode(0o666)).open(path).at(path)
    }

    pub(crate) fn remove(&self, name: &Name) -> Result<(), Error> {
        let path = self.path(name);
        remove_file(&path)?;
        if let (Name::Plan { .. }, Some(folder)) = (name, path.parent()) {
            // This fails, as it should, while the key has other plans.
            fs::remove_dir(folder).ok();
        }
        Ok(())
    }

    /// Says why nothing can be stored here, if that is so.
    pub fn check_writable(&self) -> Result<(), Error> {
        let probe = self.join("tmp").join(format!("probe-{}", std::process::id()));
        self.publish(&probe, b"probe")?;
        remove_file(&probe)
    }

    fn make_folder(&self, path: &Path) -> Result<(), Error> {
        DirBuilder::new().recursive(true).mode(self.mode(0o777)).create(path).at(path)
    }

    /// A loose umask must not make files that we would then refuse.
    fn mode(&self, widest: u32) -> u32 {
        if self.is_shared() { widest } else { widest & !0o022 }
    }
}

/// The entries of a folder, or none if it cannot be listed.
pub(crate) fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn digests_in(folder: &Path) -> impl Iterator<Item = Digest> + use<> {
    entries(folder).filter_map(|entry| from_hex(entry.file_name().to_str()?))
}

pub(crate) fn remove_file(path: &Path) -> Result<(), Error> {
    allow_missing(fs::remove_file(path)).at(path)
}

pub(crate) fn remove_folder(path: &Path) -> Result<(), Error> {
    allow_missing(fs::remove_dir_all(path)).at(path)
}

fn allow_missing(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}
