//! Hashes the source of a crate and of the IR, so that what the crate made never outlives a change to either.
//! Keys are made from the IR's encoding, and only its source says what those bytes mean. The passes use this too.

use std::fs;
use std::io;
use std::path::Path;

fn hash_folder(folder: &Path, hasher: &mut blake3::Hasher) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash_folder(&path, hasher)?;
        } else {
            hasher.update(&fs::read(path)?);
        }
    }
    Ok(())
}

pub fn main() -> io::Result<()> {
    let mut hasher = blake3::Hasher::new();
    for folder in ["src", "../ir/src"] {
        hash_folder(Path::new(folder), &mut hasher)?;
        println!("cargo::rerun-if-changed={folder}");
    }
    println!("cargo::rustc-env=SOURCE_HASH={}", &hasher.finalize().to_hex()[..16]);
    Ok(())
}
