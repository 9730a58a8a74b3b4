//! The index: totals, eviction and recovery.

mod common;

use std::fs;
use std::time::{Duration, SystemTime};

use common::{Lab, code, files_in, key, library, plans};
use stoker_storage::index::{Index, Totals, verify};

fn with_index<T>(lab: &Lab, work: impl FnOnce(&Index) -> T) -> T {
    let index = Index::open(&lab.folder()).unwrap();
    let result = work(&index);
    index.close();
    result
}

fn totals(lab: &Lab) -> Totals {
    with_index(lab, |index| index.totals().unwrap())
}

fn filled() -> Lab {
    let lab = Lab::new();
    let cache = lab.cache();
    cache.store_library(&library(&[8, 9]), None, Duration::ZERO);
    for number in 1..=4 {
        cache.store_plan(&key(number), "forward", &[b'x'; 1000], Duration::ZERO);
    }
    lab
}

#[test]
fn the_least_recently_used_go_first() {
    let lab = filled();
    let before = totals(&lab);
    assert_eq!((before.plans, before.libraries, before.kernels), (4, 1, 2));
    let cache = lab.cache();
    cache.used(&cache.plans(&key(1))[0]);

    let removed = with_index(&lab, |index| index.evict(2500).unwrap());
    assert_eq!([1, 2, 3, 4].map(|number| plans(&cache, number).len()), [1, 0, 0, 1]);
    assert!(code(&cache, 8).is_none() && files_in(&lab.path("kernels")).is_empty());
    let on_disk: u64 = files_in(&lab.path("plans")).iter().map(|file| file.metadata().unwrap().len()).sum();
    assert_eq!((removed.records, before.bytes - removed.bytes, totals(&lab).bytes), (3, on_disk, on_disk));
}

#[test]
fn evicting_a_library_spares_a_kernel_that_was_built_again() {
    let lab = Lab::new();
    let cache = lab.cache();
    cache.store_library(&library(&[1, 2]), None, Duration::ZERO);
    cache.store_library(&library(&[2]), None, Duration::ZERO);
    with_index(&lab, |index| index.evict(index.totals().unwrap().bytes - 1).unwrap());
    assert_eq!((code(&cache, 1), code(&cache, 2)), (None, Some(library(&[2]))));
}

#[test]
fn a_damaged_or_unclosed_index_is_rebuilt_in_the_same_order() {
    let lab = filled();
    let listing = || with_index(&lab, |index| index.by_age().map(Result::unwrap).collect::<Vec<_>>());
    let intact = listing();
    assert_eq!(intact.len(), 5);
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.iter_mut().step_by(97).for_each(|byte| *byte ^= 0x10),
        |bytes| bytes.clear(),
    ];
    for damage in damages {
        for file in files_in(&lab.path("index")) {
            let mut bytes = fs::read(&file).unwrap();
            damage(&mut bytes);
            fs::write(&file, bytes).unwrap();
        }
        assert_eq!(listing(), intact);
    }
    drop(Index::open(&lab.folder()).unwrap());
    assert_eq!(listing(), intact);
}

#[test]
fn two_indexes_that_are_open_at_once_lose_no_record() {
    let lab = filled();
    let first = Index::open(&lab.folder()).unwrap();
    // The next one locks another file, which is as good as a lock that does nothing.
    fs::remove_file(lab.path("index.lock")).unwrap();
    lab.cache().store_plan(&key(5), "forward", b"only the second index hears of it", Duration::ZERO);
    let second = Index::open(&lab.folder()).unwrap();
    first.close();
    second.close();
    assert_eq!(totals(&lab).plans, 5);
    assert!(files_in(&lab.path("tmp")).is_empty());
}

#[test]
fn collecting_removes_damage_and_finds_what_the_journal_missed() {
    let lab = filled();
    totals(&lab);
    lab.cache().store_plan(&key(5), "forward", b"its writer was killed before the note", Duration::ZERO);
    fs::remove_dir_all(lab.path("journal")).unwrap();
    fs::write(&files_in(&lab.path("libraries"))[0], "junk").unwrap();
    assert_eq!(verify(&lab.folder()).problems.len(), 1);

    assert_eq!(with_index(&lab, |index| index.remove_damaged().unwrap()).records, 1);
    let (after, verdict) = (totals(&lab), verify(&lab.folder()));
    assert_eq!((after.plans, after.libraries, verdict.checked, verdict.problems.len()), (5, 0, 5, 0));
}

#[test]
fn a_folder_that_takes_no_writes_can_still_be_counted_and_emptied() {
    let lab = filled();
    fs::remove_dir_all(lab.path("tmp")).unwrap();
    fs::write(lab.path("tmp"), "a file in the way of a folder stops even root").unwrap();
    assert_eq!(totals(&lab).plans, 4);
    assert_eq!(with_index(&lab, |index| index.evict(0).unwrap()).records, 5);
    assert!(files_in(&lab.path("plans")).is_empty() && !lab.path("index").exists());
}

#[test]
fn clearing_leaves_other_files_alone() {
    let lab = filled();
    let notes = lab.settings.cache_dir.join("notes.txt");
    fs::write(&notes, "mine").unwrap();
    assert_eq!(Index::open(&lab.folder()).unwrap().clear().unwrap().records, 5);
    assert_eq!(files_in(&lab.settings.cache_dir), [notes, lab.path("index.lock")]);
}

#[test]
fn what_is_dear_or_often_used_outlasts_what_is_newer() {
    let lab = Lab::new();
    let cache = lab.cache();
    for (number, seconds) in [(1, 600), (2, 1), (3, 1), (4, 1)] {
        cache.store_plan(&key(number), "forward", &[b'x'; 1000], Duration::from_secs(seconds));
    }
    (0..20).for_each(|_| cache.used(&cache.plans(&key(2))[0]));
    for (number, hours) in [(1, 9), (2, 8), (3, 2), (4, 1)] {
        let file = files_in(&lab.path("plans").join(stoker_storage::hex(&key(number)))).remove(0);
        fs::File::open(file).unwrap().set_modified(SystemTime::now() - Duration::from_secs(hours * 3600)).unwrap();
    }
    with_index(&lab, |index| index.evict(2500).unwrap());
    assert_eq!([1, 2, 3, 4].map(|number| plans(&cache, number).len()), [1, 1, 0, 0]);

    with_index(&lab, |index| index.evict(0).unwrap());
    let savings = with_index(&lab, |index| index.savings().unwrap());
    assert_eq!((savings.plan_hits, savings.time), (20, Duration::from_secs(20)));
}

#[test]
fn tunings_are_known_before_and_after_the_index_takes_them_and_outlive_its_loss() {
    let lab = Lab::new();
    let known = || lab.cache().tunings().into_iter().collect::<Vec<_>>();
    lab.cache().store_tuning(&key(1), Some(3));
    assert_eq!(known(), [(key(1), Some(3))]);
    assert_eq!(with_index(&lab, |index| index.tunings().unwrap()), 1);
    fs::remove_dir_all(lab.path("index")).unwrap();
    lab.cache().store_tuning(&key(2), None);
    totals(&lab);
    assert!(files_in(&lab.path("journal")).is_empty());
    assert_eq!(known(), [(key(1), Some(3)), (key(2), None)]);
}
