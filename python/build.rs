//! Hashes every Rust source of the workspace, so that a cached plan never outlives the compiler that made it.

use std::path::Path;
use std::{fs, io};

const FOLDERS: [&str; 6] = ["../actors", "../compiler", "../host", "../runtime", "../storage", "src"];

fn hash_folder(folder: &Path, hasher: &mut blake3::Hasher) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths.iter().filter(|path| !path.ends_with("tests")) {
        if path.is_dir() {
            hash_folder(path, hasher)?;
        } else {
            hasher.update(blake3::hash(&fs::read(path)?).as_bytes());
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut hasher = blake3::Hasher::new();
    for folder in FOLDERS {
        hash_folder(Path::new(folder), &mut hasher)?;
        println!("cargo::rerun-if-changed={folder}");
    }
    println!("cargo::rustc-env=SOURCE_HASH={}", hasher.finalize().to_hex());
    Ok(())
}
