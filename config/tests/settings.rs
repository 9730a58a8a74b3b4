//! Settings as people write them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use stoker_config::{Log, OnMiss, Settings};

fn load(folder: &Path, variables: &[(&str, &str)]) -> Result<Settings, String> {
    let variables = [variables, &[("HOME", "/home/user")]].concat();
    let environment = |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into());
    let place = format!("{}/", folder.display());
    Settings::load_from(folder, &environment).map_err(|error| error.to_string().replace(&place, ""))
}

fn from_file(name: &str, contents: impl AsRef<[u8]>) -> Result<Settings, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), contents).unwrap();
    load(folder.path(), &[]).map(|settings| Settings { file: None, ..settings })
}

fn from_variable(name: &str, value: &str) -> Result<Settings, String> {
    load(tempfile::tempdir().unwrap().path(), &[(name, value)])
}

fn defaults() -> Settings {
    Settings::with_cache_dir("/home/user/.cache/stoker")
}

#[test]
fn the_example_states_the_defaults_and_every_line_of_it_is_valid() {
    let example = include_str!("../stoker.toml");
    assert_eq!(from_file("stoker.toml", example), Ok(defaults()));
    let uncommented = example.replace("\n# ", "\n## ").replace("\n#", "\n");
    let settings = from_file("stoker.toml", uncommented).unwrap();
    assert_eq!((settings.background, settings.build_jobs), (Some(true), 4));
    assert_eq!(settings.cache_dir, defaults().cache_dir);
}

#[test]
fn every_way_of_saving_and_spelling_reads_the_same() {
    let wanted = Settings { stall_ms: 1000, cache_size: 500_000_000, background: Some(false), ..defaults() };
    for text in [
        "stall_ms = 1000\ncache_size = \"500 MB\"\nbackground = false\n",
        "\u{feff}stall_ms = 1000\r\ncache_size = \"500 MB\"\r\nbackground = false",
        "\t stall-ms=1_000 # a second\n\n\"cache-size\" = '0.5gb'\nbackground = 0\n",
        "[tool.stoker]\nstall_ms = \"1000\"\ncache_size = 500_000_000\nbackground = \"No\"\n",
        "stall_ms = 1000.0\nbackground = \"off\"\n[cache]\nsize = \"500M\"\n",
    ] {
        assert_eq!(from_file("stoker.toml", text).as_ref(), Ok(&wanted), "{text:?}");
    }
}

#[test]
fn a_mistake_names_the_file_the_line_and_the_nearest_choice() {
    for (text, message) in [
        ("\r\n\r\ncach_dir = 'x'", r#"stoker.toml:3: there is no setting "cach_dir"; did you mean "cache_dir"?"#),
        ("timeout = 5", r#"stoker.toml:1: there is no setting "timeout"; did you mean "build_timeout"?"#),
        ("[cache]\nsise = 1", r#"stoker.toml:2: there is no setting "cache_sise"; did you mean "cache_size"?"#),
        ("on_miss = 'eagre'", r#"on_miss: "eagre" is not one of compile, eager, raise; did you mean "eager"?"#),
        ("log = ['guards', 'recompile']", r#"did you mean "recompiles"?"#),
        ("stall_ms = -1", r#"stoker.toml:1: stall_ms: expected a whole number from 0 to 3600000, not "-1""#),
        ("cache_size = '1,5 GB'", "expected a size of 1 kB or more"),
        ("cache_size = 2", "expected a size of 1 kB or more"),
        ("build_timeout = nan", "expected a time"),
        ("cache_dir = ['a']", "found a TOML array"),
        ("cache_dir = '$SCRATCH/x'", "variables are not expanded"),
        ("stall_ms =\u{a0}1", "no-break space"),
        ("cc = “gcc”", "curly quotes"),
        ("stall_ms = 1\nbackground = True", "stoker.toml:2: this is not valid TOML"),
    ] {
        let error = from_file("stoker.toml", text).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
    let utf16: Vec<u8> = "\u{feff}stall_ms = 1".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(from_file("stoker.toml", utf16).unwrap_err().contains("save it as UTF-8"));
    assert!(from_file("stoker.toml", "#".repeat(2 << 20)).unwrap_err().contains("larger than 1 MiB"));
}

#[test]
fn pyproject_is_read_only_for_our_table() {
    let ours = from_file("pyproject.toml", "[project]\nname = 'x'\n[tool.stoker]\non-miss = 'raise'\n");
    assert_eq!(ours.unwrap().on_miss, OnMiss::Raise);
    assert_eq!(from_file("pyproject.toml", "[project]\nstall_ms = 1\n"), Ok(defaults()));
    assert_eq!(from_file("pyproject.toml", "not toml"), Ok(defaults()));
    assert!(from_file("pyproject.toml", "[tool.stoker]\nx\n").unwrap_err().starts_with("pyproject.toml:2:"));
    assert!(from_file("pyproject.toml", b"# caf\xe9\n[tool.stoker]\n").unwrap_err().contains("save it as UTF-8"));
}

#[test]
fn the_environment_beats_the_nearest_file_and_paths_start_where_they_were_written() {
    let root = tempfile::tempdir().unwrap();
    let below = root.path().join("experiments");
    fs::create_dir(&below).unwrap();
    fs::write(root.path().join("stoker.toml"), "stall_ms = 1\nrecompile_limit = 2\ncache_dir = 'cache'").unwrap();

    let settings = load(&below, &[("STOKER_STALL_MS", " 7 "), ("STOKER_RECOMPILE_LIMIT", "")]).unwrap();
    assert_eq!((settings.stall_ms, settings.recompile_limit), (7, 2));
    assert_eq!(settings.cache_dir, root.path().join("cache"));
    assert_eq!(load(&below, &[("STOKER_CACHE_DIR", "here")]).unwrap().cache_dir, below.join("here"));
    assert!(load(&below, &[("STOKER_CONFIG", "gone.toml")]).unwrap_err().starts_with("gone.toml: cannot read it"));

    fs::set_permissions(root.path(), fs::Permissions::from_mode(0o1777)).unwrap();
    assert_eq!(load(&below, &[]), Ok(defaults()), "anyone could have put that file there");
}

#[test]
fn values_from_the_environment() {
    assert_eq!(from_variable("CC", "ccache 'my gcc' -m64").unwrap().cc, ["ccache", "my gcc", "-m64"]);
    assert_eq!(from_variable("STOKER_CACHE_SIZE", "2GiB").unwrap().cache_size, 2 << 30);
    assert_eq!(from_variable("STOKER_BUILD_TIMEOUT", "1.5 min").unwrap().build_timeout, Duration::from_secs(90));
    assert_eq!(from_variable("XDG_CACHE_HOME", "/caches").unwrap().cache_dir, Path::new("/caches/stoker"));
    assert_eq!(from_variable("XDG_CACHE_HOME", "relative"), Ok(defaults()));
    let log = Log { breaks: true, graph: true, ..Log::default() };
    assert_eq!(from_variable("STOKER_LOG", "graph_breaks, Graph").unwrap().log, log);
    let error = from_variable("STOKER_BACKGROUND", "flase").unwrap_err();
    assert_eq!(error, r#"STOKER_BACKGROUND: "flase" is not one of true, false; did you mean "false"?"#);
}

#[test]
fn secrets_are_never_shown() {
    for shown in [
        from_variable("STOKER_SECRET", "hunter2").unwrap_err(),
        from_variable("STOKER_QUEUE_URL", "http://:hunter2@queue").unwrap_err(),
        from_file("stoker.toml", "secret = hunter2").unwrap_err(),
        format!("{:?}", from_variable("STOKER_QUEUE_URL", "redis://:hunter2@queue").unwrap()),
    ] {
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}
