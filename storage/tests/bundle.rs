//! Bundles, and the promise that format 1 stays readable.

mod common;

use std::fs;
use std::path::Path;
use std::time::Duration;

use common::{Lab, code, damaged_copies, files_in, key, library, plans};
use stoker_storage::bundle::{Contents, export, import};

/// Written by the first release, and never to be written again.
const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

fn assert_holds_the_sample(lab: &Lab) {
    let cache = lab.cache();
    assert_eq!(plans(&cache, 1), ["a plan"]);
    assert_eq!(code(&cache, 3), Some(library(&[2, 3])));
    assert!(lab.take_warnings().is_empty());
}

#[test]
fn a_bundle_carries_a_cache_to_a_machine_with_another_compiler() {
    let (here, there) = (Lab::new(), Lab::new());
    here.cache().store_plan(&key(1), "forward", b"a plan", Duration::ZERO);
    here.cache().store_library(&library(&[2, 3]), Some(key(100)), Duration::ZERO);
    let bundle = here.home.path().join("plans.bundle");
    assert_eq!(export(&here.folder(), &bundle).unwrap(), Contents { plans: 1, kernels: 2 });
    assert_eq!(import(&there.folder(), &bundle).unwrap(), Contents { plans: 1, kernels: 2 });
    assert_holds_the_sample(&there);
    assert!(there.cache().locate(&key(2), Some(&key(101))).is_some());
}

#[test]
fn a_bundle_and_a_folder_of_format_1_open() {
    let (from_bundle, mut from_folder) = (Lab::new(), Lab::new());
    import(&from_bundle.folder(), &Path::new(FORMAT_1).with_extension("bundle")).unwrap();
    assert_holds_the_sample(&from_bundle);

    // A checkout's owner and permissions are not ours to choose.
    from_folder.settings.cache_shared = true;
    for file in files_in(Path::new(FORMAT_1)) {
        let copy = from_folder.settings.cache_dir.join(file.strip_prefix(FORMAT_1).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(&file, copy).unwrap();
    }
    assert_holds_the_sample(&from_folder);
}

#[test]
fn a_bad_bundle_is_refused_by_name_and_changes_nothing() {
    let lab = Lab::new();
    let intact = fs::read(Path::new(FORMAT_1).with_extension("bundle")).unwrap();
    let path = lab.home.path().join("bad.bundle");
    let refusal = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        import(&lab.folder(), &path).unwrap_err().to_string()
    };
    for damaged in damaged_copies(&intact).chain([[&intact[..], b"\n"].concat()]) {
        assert!(refusal(&damaged).contains("bad.bundle"));
    }
    let with_byte = |position: usize, byte| [&intact[..position], &[byte], &intact[position + 1..]].concat();
    assert!(refusal(&with_byte(8, 2)).ends_with("it has format 2, and this release reads format 1"));
    assert!(refusal(&with_byte(15, 0xff)).ends_with("more than 256 MiB, which is the limit"));
    assert!(files_in(&lab.settings.cache_dir).is_empty());
}
