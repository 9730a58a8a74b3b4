//! A cache in one file: a manifest, then each record exactly as it lies in the cache.

use std::fs::{File, Permissions};
use std::io::{BufRead, BufReader, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::envelope::Envelope;
use crate::folder::At;
use crate::record::{Artifact, Manifest};
use crate::{Damage, Error, Folder, Name};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    pub plans: u64,
    pub kernels: u64,
}

impl Contents {
    fn count(&mut self, artifact: &Artifact) {
        match artifact {
            Artifact::Plan(_) => self.plans += 1,
            Artifact::Library(library) => self.kernels += library.kernels.len() as u64,
        }
    }
}

/// Writes every intact record to `path`, which is replaced only once the bundle is whole.
pub fn export(folder: &Folder, path: &Path) -> Result<Contents, Error> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // The manifest comes first, but a record can be evicted while we work, so the records are set aside until then.
    let mut records = tempfile::tempfile_in(parent).at(path)?;
    let (mut names, mut contents) = (Vec::new(), Contents::default());
    let mut candidates = folder.names();
    candidates.sort_unstable();
    for name in candidates {
        let (envelope, artifact) = match folder.read(&name) {
            Ok(Some(found)) => found,
            Ok(None) | Err(Error::Damaged { .. }) => continue,
            Err(error) => return Err(error),
        };
        records.write_all(envelope.bytes()).at(path)?;
        contents.count(&artifact);
        names.push(name);
    }
    let mut bundle =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(parent).at(path)?;
    bundle.write_all(Envelope::seal(&Manifest { names }).at(path)?.bytes()).at(path)?;
    records.rewind().and_then(|()| std::io::copy(&mut records, &mut bundle)).at(path)?;
    bundle.persist(path).map_err(|failure| failure.error).at(path)?;
    Ok(contents)
}

/// Checks all of a bundle, and only then adds its records to the cache.
pub fn import(folder: &Folder, path: &Path) -> Result<Contents, Error> {
    let mut source = BufReader::new(File::open(path).at(path)?);
    let mut contents = Contents::default();
    each_record(&mut source, path, |_, _, artifact| {
        contents.count(artifact);
        Ok(())
    })?;
    source.rewind().at(path)?;
    each_record(&mut source, path, |name, envelope, artifact| {
        folder.write(name, envelope, None)?;
        match artifact {
            Artifact::Library(library) => folder.point_to(envelope.id(), library, None),
            Artifact::Plan(_) => Ok(()),
        }
    })?;
    Ok(contents)
}

fn each_record(
    source: &mut impl BufRead,
    path: &Path,
    mut visit: impl FnMut(&Name, &Envelope, &Artifact) -> Result<(), Error>,
) -> Result<(), Error> {
    let manifest: Manifest = Envelope::read(source).at(path)?.and_then(|envelope| envelope.open()).at(path)?;
    for name in &manifest.names {
        let envelope = Envelope::read(source).at(path)?.at(path)?;
        visit(name, &envelope, &name.open(&envelope).at(path)?)?;
    }
    match source.fill_buf().at(path)? {
        [] => Ok(()),
        _ => Err(Damage::Undecodable("there are bytes after its last record".to_owned())).at(path),
    }
}
