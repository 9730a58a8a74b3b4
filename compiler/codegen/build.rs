//! Hashes the source of the renderer and of the IR, so that cached machine code never outlives a change to either.
//! A kernel's key is made from its encoding, and only the IR's source says what those bytes mean.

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

fn main() -> io::Result<()> {
    let mut hasher = blake3::Hasher::new();
    for folder in ["src", "../ir/src"] {
        hash_folder(Path::new(folder), &mut hasher)?;
        println!("cargo::rerun-if-changed={folder}");
    }
    println!("cargo::rustc-env=SOURCE_HASH={}", &hasher.finalize().to_hex()[..16]);
    Ok(())
}
