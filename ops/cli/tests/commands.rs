//! The `stoker` program, and the helper that keeps a trainer's cache within its limit.

mod common;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use common::{Fleet, SECRET, free_port, stoker};
use serde_json::{Value, json};
use stoker_config::Settings;
use stoker_storage::{Cache, Library, Warnings};
use tempfile::{TempDir, tempdir};

/// The exit status, and all that was printed.
fn run(home: &Path, arguments: &str, variables: &[(&str, &str)]) -> (i32, String) {
    let output = stoker(home).args(arguments.split(' ')).envs(variables.iter().copied()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn json(home: &Path, arguments: &str) -> Value {
    let (status, output) = run(home, &format!("{arguments} --json"), &[]);
    assert_eq!(status, 0, "{output}");
    serde_json::from_str(&output).unwrap()
}

fn open(settings: &Settings) -> std::sync::Arc<Cache> {
    Cache::open(settings, vec![env!("CARGO_BIN_EXE_stoker").into()], Warnings::new(|text| panic!("{text}")))
}

fn filled() -> TempDir {
    let home = tempdir().unwrap();
    let cache = open(&Settings::with_cache_dir(home.path().join("cache")));
    cache.store_library(&Library { kernels: vec![[2; 32], [3; 32]], bytes: vec![0; 100] }, None, Duration::ZERO);
    cache.store_plan(&[1; 32], "Model.forward\x1b[2J", b"plan", Duration::ZERO);
    cache.close(Duration::from_secs(60));
    home
}

#[test]
fn a_cache_is_listed_moved_and_cleared() {
    let (home, elsewhere) = (filled(), tempdir().unwrap());
    let listing = json(home.path(), "cache ls");
    assert_eq!((&listing[0]["function"], &listing[1]["kernels"]), (&json!("Model.forward\x1b[2J"), &json!(2)));
    assert!(run(home.path(), "cache ls", &[]).1.contains("just now    Model.forward?[2J\n"));

    assert_eq!(json(home.path(), "cache export plans.bundle"), json!({"plans": 1, "kernels": 2}));
    fs::rename(home.path().join("plans.bundle"), elsewhere.path().join("plans.bundle")).unwrap();
    assert_eq!(run(elsewhere.path(), "cache import plans.bundle", &[]), (0, "Imported 1 plan and 2 kernels.\n".into()));
    assert_eq!(json(elsewhere.path(), "cache stats")["bytes"], json(home.path(), "cache stats")["bytes"]);

    assert_eq!(json(home.path(), "cache clear")["removed"], 2);
    assert_eq!(json(home.path(), "cache ls"), json!([]));
}

#[test]
fn verify_reports_damage_and_gc_removes_it() {
    let home = filled();
    assert_eq!(json(home.path(), "cache verify"), json!({"checked": 4, "problems": []}));
    let library = fs::read_dir(home.path().join("cache/v1/libraries")).unwrap().next().unwrap().unwrap().path();
    fs::write(&library, "junk").unwrap();
    let (status, output) = run(home.path(), "cache verify", &[]);
    assert!(status == 1 && output.contains(library.to_str().unwrap()), "{output}");
    assert_eq!(json(home.path(), "cache gc")["removed"], 1);
    assert_eq!(json(home.path(), "cache verify"), json!({"checked": 1, "problems": []}));
}

#[test]
fn a_trainer_leaves_its_cache_within_the_limit() {
    let home = tempdir().unwrap();
    let cache = open(&Settings { cache_size: 3500, ..Settings::with_cache_dir(home.path().join("cache")) });
    for number in 0..10 {
        cache.store_plan(&[number; 32], "forward", &[0; 1000], Duration::ZERO);
    }
    cache.close(Duration::from_secs(60));
    assert_eq!((0..10).filter(|number| !cache.plans(&[*number; 32]).is_empty()).collect::<Vec<_>>(), [7, 8, 9]);
}

#[test]
fn an_index_that_was_closed_is_reused() {
    let home = filled();
    let database = fs::File::open(home.path().join("cache/v1/index/db")).unwrap();
    for _ in 0..3 {
        assert_eq!(json(home.path(), "cache stats")["plans"], 1);
    }
    assert_eq!(database.metadata().unwrap().nlink(), 1);
}

#[test]
fn mistakes_are_named() {
    let home = tempdir().unwrap();
    fs::write(home.path().join("notes.txt"), "These are not the plans you are looking for.").unwrap();
    for (arguments, variables, wanted_status, message) in [
        ("cahce ls", &[][..], 2, "similar subcommand exists: 'cache'"),
        ("cache stat", &[], 2, "similar subcommand exists: 'stats'"),
        ("cache clear now", &[], 2, "unexpected argument 'now'"),
        ("cache export", &[], 2, "<FILE>"),
        ("cache import notes.txt", &[], 1, "nothing was imported: notes.txt: it was not written by stoker"),
        ("cache import gone.bundle", &[], 1, "gone.bundle: No such file"),
        ("cache ls", &[("STOKER_CACHE_SIZE", "big")], 1, "STOKER_CACHE_SIZE: expected a size"),
        ("worker", &[], 1, "needs STOKER_QUEUE_URL"),
        ("worker", &[("STOKER_QUEUE_URL", "redis://127.0.0.1:1")], 1, "needs STOKER_SECRET"),
        ("worker", &[("STOKER_QUEUE_URL", "redis://:a/b@127.0.0.1:1"), ("STOKER_SECRET", SECRET)], 1, "%2F"),
    ] {
        let (status, output) = run(home.path(), arguments, variables);
        assert!(status == wanted_status && output.contains(message), "{arguments}: {status} {output}");
    }
}

#[test]
fn doctor_says_how_to_fix_each_part_and_shows_no_secret() {
    let home = tempdir().unwrap();
    let statuses = |checks: &Value| checks.as_array().unwrap().iter().map(|check| check["status"].clone()).collect();
    let healthy: Vec<_> = statuses(&json(home.path(), "doctor"));
    assert_eq!(healthy, ["ok", "ok", "ok", "off", "off"]);

    let nowhere = format!("user:hunter2@127.0.0.1:{}", free_port());
    let (queue, collector) = (format!("redis://{nowhere}"), format!("http://{nowhere}"));
    let variables = [
        ("CC", "/nonexistent"),
        ("STOKER_CACHE_DIR", "/dev/null/cache"),
        ("STOKER_QUEUE_URL", &queue),
        ("STOKER_SECRET", SECRET),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &collector),
    ];
    let (status, output) = run(home.path(), "doctor --json", &variables);
    assert_eq!(statuses(&serde_json::from_str(&output).unwrap()), ["ok", "problem", "problem", "problem", "problem"]);
    assert!(status == 1 && !output.contains("hunter2") && !output.contains(SECRET), "{output}");
}

#[test]
fn doctor_does_not_blame_the_compiler_for_a_temporary_folder() {
    let (status, output) = run(tempdir().unwrap().path(), "doctor", &[("TMPDIR", "/dev/null/nowhere")]);
    assert!(status == 1 && output.contains("Set TMPDIR") && !output.contains("gcc"), "{output}");
}

#[test]
fn doctor_reads_what_a_collector_answers() {
    let partial = b"\x0a\x0b\x08\x02\x12\x07too old";
    for (kind, body, finding) in [
        ("text/html; charset=utf-8", &b"<!doctype html>"[..], "answers with a web page"),
        ("application/x-protobuf", partial, "rejected 2 of what it was sent: too old"),
        ("application/x-protobuf", b"", "takes spans"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let collector = std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {}\r\n\r\n", body.len())
                .unwrap();
            stream.write_all(body).unwrap();
        });
        let (_, output) = run(tempdir().unwrap().path(), "doctor", &[("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint)]);
        assert!(output.contains(finding), "{output}");
        collector.join().unwrap();
    }
}

#[test]
#[ignore = "needs valkey-server"]
fn a_full_server_is_not_taken_for_one_with_no_worker() {
    let mut fleet = Fleet::start();
    fleet.server = None;
    fleet.start_server(&["--maxmemory", "1", "--maxmemory-policy", "noeviction"]);
    let (_, output) =
        run(fleet.home.path(), "doctor", &[("STOKER_QUEUE_URL", &fleet.url()), ("STOKER_SECRET", SECRET)]);
    assert!(output.contains("maxmemory") && !output.contains("no worker"), "{output}");
}
