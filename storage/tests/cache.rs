//! The cache as a training process uses it.

mod common;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use common::{Lab, code, damaged_copies, files_in, key, library, plans};

#[test]
fn a_new_process_finds_plans_in_order_of_use() {
    let lab = Lab::new();
    for text in ["first", "second", "first", "third"] {
        lab.cache().store_plan(&key(1), "forward", text.as_bytes(), Duration::ZERO);
    }
    let cache = lab.cache();
    assert_eq!(plans(&cache, 1), ["third", "first", "second"]);
    cache.used(&cache.plans(&key(1))[2]);
    assert_eq!(plans(&cache, 1), ["second", "third", "first"]);
    assert!(plans(&cache, 2).is_empty() && lab.take_warnings().is_empty());
}

#[test]
fn code_from_another_local_compiler_is_stale() {
    let (lab, gcc, clang) = (Lab::new(), key(100), key(101));
    let cache = lab.cache();
    cache.store_library(&library(&[1, 2]), Some(gcc), Duration::ZERO);
    cache.store_library(&library(&[3]), None, Duration::ZERO);
    assert!(cache.locate(&key(2), Some(&gcc)).is_some() && cache.locate(&key(2), Some(&clang)).is_none());
    assert!(cache.locate(&key(3), Some(&clang)).is_some());
    assert_eq!(code(&cache, 2), Some(library(&[1, 2])));
}

#[test]
fn any_damage_to_any_record_is_a_miss_with_one_warning_and_then_heals() {
    let lab = Lab::new();
    let fill = || {
        lab.cache().store_plan(&key(1), "forward", b"plan", Duration::ZERO);
        lab.cache().store_library(&library(&[2]), None, Duration::ZERO);
    };
    let hits = || usize::from(plans(&lab.cache(), 1) == ["plan"]) + usize::from(code(&lab.cache(), 2).is_some());
    fill();
    for part in ["plans", "kernels", "libraries"] {
        let [file] = &files_in(&lab.path(part))[..] else { panic!("one record in {part}") };
        for damaged in damaged_copies(&fs::read(file).unwrap()) {
            fs::write(file, damaged).unwrap();
            assert_eq!((hits(), hits()), (1, 1));
            let [warning] = &lab.take_warnings()[..] else { panic!("one warning") };
            assert!(warning.contains("damaged") && warning.contains(part), "{warning}");
            fill();
            assert_eq!(hits(), 2);
        }
    }
}

#[test]
fn an_intact_record_under_another_name_is_not_used() {
    let lab = Lab::new();
    let cache = lab.cache();
    cache.store_library(&library(&[1]), None, Duration::ZERO);
    cache.store_library(&library(&[2]), None, Duration::ZERO);
    cache.store_plan(&key(1), "forward", b"plan", Duration::ZERO);
    let kernels = files_in(&lab.path("kernels"));
    fs::copy(&kernels[0], &kernels[1]).unwrap();
    fs::rename(lab.path("plans").join("01".repeat(32)), lab.path("plans").join("02".repeat(32))).unwrap();
    assert!(code(&cache, 2).is_none() && plans(&cache, 2).is_empty());
}

#[test]
fn an_unusable_folder_costs_one_warning_that_names_it() {
    let lab = Lab::new();
    fs::write(&lab.settings.cache_dir, "").unwrap();
    let cache = lab.cache();
    cache.store_plan(&key(1), "forward", b"plan", Duration::ZERO);
    assert!(plans(&cache, 1).is_empty() && cache.lease(&key(1)).is_some());
    let [warning] = &lab.take_warnings()[..] else { panic!("one warning") };
    assert!(warning.contains(lab.settings.cache_dir.to_str().unwrap()), "{warning}");
}

#[test]
fn a_folder_that_takes_no_writes_still_serves() {
    let lab = Lab::new();
    lab.cache().store_plan(&key(1), "forward", b"plan", Duration::ZERO);
    // Permissions do not stop root, but a file in the way of a folder does.
    for part in ["tmp", "journal"] {
        fs::remove_dir_all(lab.path(part)).unwrap();
        fs::write(lab.path(part), "").unwrap();
    }
    let cache = lab.cache();
    cache.used(&cache.plans(&key(1))[0]);
    assert!(lab.take_warnings().is_empty());
    cache.store_plan(&key(1), "forward", b"another", Duration::ZERO);
    cache.store_library(&library(&[2]), None, Duration::ZERO);
    assert_eq!(plans(&cache, 1), ["plan"]);
    assert_eq!(lab.take_warnings().len(), 1);
}

#[test]
fn what_others_can_write_is_refused_unless_allowed() {
    let mut lab = Lab::new();
    lab.cache().store_library(&library(&[1]), None, Duration::ZERO);
    for path in [lab.settings.cache_dir.clone(), files_in(&lab.path("libraries")).remove(0)] {
        fs::set_permissions(&path, Permissions::from_mode(0o777)).unwrap();
        lab.settings.cache_shared = false;
        assert_eq!(code(&lab.cache(), 1), None);
        assert!(lab.take_warnings()[0].contains("can be written by every user"));
        lab.settings.cache_shared = true;
        assert_eq!(code(&lab.cache(), 1), Some(library(&[1])));
        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    }
}

#[test]
fn writers_that_take_no_locks_never_show_a_reader_half_a_record() {
    let lab = Lab::new();
    let plan = "x".repeat(200_000);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for number in 0..20 {
                    let cache = lab.cache();
                    cache.store_plan(&key(number), "forward", plan.as_bytes(), Duration::ZERO);
                    assert_eq!(plans(&cache, number), [&*plan]);
                }
            });
        }
    });
    assert!(lab.take_warnings().is_empty() && files_in(&lab.path("tmp")).is_empty());
}

#[test]
fn a_lease_has_one_holder_and_leaves_no_file() {
    let lab = Lab::new();
    let (ours, theirs) = (lab.cache(), lab.cache());
    let lease = ours.lease(&key(1)).unwrap();
    let mut watch = theirs.watch_lease(&key(1)).unwrap();
    assert!(theirs.lease(&key(1)).is_none() && theirs.lease(&key(2)).is_some() && watch.is_held());
    drop(lease);
    assert!(!watch.is_held() && theirs.lease(&key(1)).is_some());
    assert!(files_in(&lab.path("leases")).is_empty());
}

#[test]
fn a_silent_holder_loses_its_lease_and_a_busy_one_keeps_it() {
    let lab = Lab::new();
    let cache = lab.cache();
    let (_stopped, busy) = (cache.lease(&key(1)).unwrap(), cache.lease(&key(2)).unwrap());
    let (mut of_stopped, mut of_busy) = (cache.watch_lease(&key(1)).unwrap(), cache.watch_lease(&key(2)).unwrap());
    while of_busy.is_held() && of_stopped.is_held() {
        std::thread::sleep(std::time::Duration::from_millis(100));
        busy.renew();
    }
    assert!(cache.lease(&key(1)).is_some() && cache.lease(&key(2)).is_none());
}
