//! The `stoker` command, except for `stoker run`, which needs Python.

mod cache;
mod doctor;
mod worker;

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

pub use doctor::{Check, Health};
use stoker_config::{Settings, nearest};

const USAGE: &str = "\
usage: stoker COMMAND

  run SCRIPT [ARGS]    run a script, or -m MODULE, with torch.compile routed to stoker
  doctor               check this machine, and say how to fix what is wrong
  worker               build kernels for the trainers on STOKER_QUEUE_URL

  cache ls             list the cached plans and libraries, most recently used first
  cache stats          show the cache's folder, contents and size
  cache verify         check every record, and exit with 1 if any is damaged
  cache gc             remove what is damaged, and what exceeds the size limit
  cache clear          remove everything
  cache export FILE    write the cache to a bundle
  cache import FILE    add a bundle to the cache; it holds machine code, so import only what you trust

  --json               answer in JSON (doctor and cache)
  --version, --help";

enum Command {
    Help,
    Version,
    Doctor,
    Worker,
    Cache(cache::Action),
}

/// What a command has to say, for people and for programs.
struct Report {
    text: String,
    json: serde_json::Value,
    succeeded: bool,
}

type Outcome = Result<Report, Box<dyn Error>>;

/// Gives the exit status: 1 if the command failed, and 2 if it was not understood.
///
/// `host_checks` are those of `stoker doctor` that need Python.
pub fn run(arguments: &[OsString], host_checks: &dyn Fn() -> Vec<Check>) -> u8 {
    let as_json = arguments.iter().any(|argument| argument == "--json");
    let words: Vec<_> = arguments.iter().filter(|argument| *argument != "--json").collect();
    let command = match parse(&words) {
        Ok(command) => command,
        Err(problem) => {
            log(&format!("{problem}\n\n{USAGE}"));
            return 2;
        }
    };
    match execute(command, host_checks) {
        Ok(Report { text, json, succeeded }) => {
            let output = if as_json { format!("{json:#}") } else { text };
            if !output.is_empty() {
                // The reader may have gone, as `head` does.
                writeln!(io::stdout(), "{output}").ok();
            }
            u8::from(!succeeded)
        }
        Err(error) => {
            log(&error.to_string());
            1
        }
    }
}

fn execute(command: Command, host_checks: &dyn Fn() -> Vec<Check>) -> Outcome {
    let plain = |text: &str| Ok(Report { text: text.to_owned(), json: text.into(), succeeded: true });
    match command {
        Command::Help => plain(USAGE),
        Command::Version => plain(concat!("stoker ", env!("CARGO_PKG_VERSION"))),
        Command::Doctor => Ok(doctor::examine(host_checks())),
        Command::Worker => worker::serve(&Settings::load()?).and_then(|()| plain("")),
        Command::Cache(action) => action.run(&Settings::load()?),
    }
}

fn parse(arguments: &[&OsString]) -> Result<Command, String> {
    use cache::Action;
    const COMMANDS: [&str; 4] = ["run", "doctor", "worker", "cache"];
    const ACTIONS: [&str; 7] = ["ls", "stats", "verify", "gc", "clear", "export", "import"];

    let words: Vec<_> = arguments.iter().map(|argument| argument.to_string_lossy()).collect();
    let words: Vec<_> = words.iter().map(AsRef::as_ref).collect();
    if words.iter().any(|word| ["-h", "--help"].contains(word)) {
        return Ok(Command::Help);
    }
    Ok(match words[..] {
        [] | ["help", ..] => Command::Help,
        ["--version" | "-V"] => Command::Version,
        ["run", ..] => return Err("`stoker run` comes with the Python package, and this program has no Python".into()),
        ["doctor"] => Command::Doctor,
        ["worker"] => Command::Worker,
        ["cache", "ls"] => Command::Cache(Action::List),
        ["cache", "stats"] => Command::Cache(Action::Stats),
        ["cache", "verify"] => Command::Cache(Action::Verify),
        ["cache", "gc"] => Command::Cache(Action::Collect),
        ["cache", "clear"] => Command::Cache(Action::Clear),
        ["cache", "index"] => Command::Cache(Action::Index),
        ["cache", "export" | "import", option, ..] if option.starts_with('-') => {
            return Err(format!("there is no option {option:?}"));
        }
        ["cache", "export", _] => Command::Cache(Action::Export(PathBuf::from(arguments[2]))),
        ["cache", "import", _] => Command::Cache(Action::Import(PathBuf::from(arguments[2]))),
        ["cache", action @ ("export" | "import"), ..] => return Err(format!("`cache {action}` takes one file")),
        ["cache"] => return Err(format!("`cache` takes one of {}", ACTIONS.join(", "))),
        ["cache", action, ..] if !ACTIONS.contains(&action) => {
            return Err(format!("there is no `cache {action}`; did you mean `cache {}`?", nearest(action, ACTIONS)));
        }
        ["cache", _, extra, ..] | ["doctor" | "worker", extra, ..] => return Err(format!("unexpected {extra:?}")),
        [command, ..] => {
            return Err(format!("there is no command {command:?}; did you mean {:?}?", nearest(command, COMMANDS)));
        }
    })
}

fn log(message: &str) {
    writeln!(io::stderr(), "stoker: {message}").ok();
}

/// As "1 plan" or "3 plans".
fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
