//! The `stoker` command, except for `stoker run`, which needs Python.

mod cache;
mod doctor;
mod worker;

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};

use clap::{CommandFactory, Parser, Subcommand};
pub use doctor::{Check, Health};
use stoker_config::Settings;

#[derive(Parser)]
#[command(
    name = "stoker",
    version,
    about = "A drop-in replacement for torch.compile",
    no_binary_name = true,
    bin_name = "stoker"
)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Answer in JSON (doctor and cache)
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a script, or -m MODULE, with torch.compile routed to stoker
    Run {
        #[arg(allow_hyphen_values = true, value_name = "SCRIPT [ARGS]")]
        _arguments: Vec<OsString>,
    },
    /// Check this machine, and say how to fix what is wrong
    Doctor,
    /// Lower graphs and build kernels for the trainers on STOKER_QUEUE_URL
    Worker,
    /// List, check, trim, export or import the cache
    #[command(subcommand)]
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
    let Arguments { command, json: as_json } = match Arguments::try_parse_from(arguments) {
        Ok(Arguments { command: Some(Command::Run { .. }), .. }) => {
            log("`stoker run` comes with the Python package, and this program has no Python");
            return 2;
        }
        Ok(arguments) => arguments,
        Err(problem) => {
            problem.print().ok();
            return if problem.use_stderr() { 2 } else { 0 };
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

fn execute(command: Option<Command>, host_checks: &dyn Fn() -> Vec<Check>) -> Outcome {
    let plain = |text: &str| Ok(Report { text: text.to_owned(), json: text.into(), succeeded: true });
    match command {
        None | Some(Command::Run { .. }) => plain(Arguments::command().render_help().to_string().trim_end()),
        Some(Command::Doctor) => Ok(doctor::examine(host_checks())),
        Some(Command::Worker) => worker::serve(&Settings::load()?).and_then(|()| plain("")),
        Some(Command::Cache(action)) => action.run(&Settings::load()?),
    }
}

fn log(message: &str) {
    writeln!(io::stderr(), "stoker: {message}").ok();
}

/// As "1 plan" or "3 plans".
fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
