//! `stoker doctor`. It contacts only the queue and the collector that the settings name.

use std::time::Duration;

use serde_json::json;
use stoker_config::Settings;
use stoker_storage::{Folder, Server, Warnings};
use stoker_workers::{Compiler, fleet};

use crate::Report;

const COMPILER_LIMIT: Duration = Duration::from_secs(20);
const COLLECTOR_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Good,
    /// An optional part that is not set up.
    Off,
    Bad {
        fix: String,
    },
}

#[derive(Clone, Debug)]
pub struct Check {
    pub subject: &'static str,
    pub finding: String,
    pub health: Health,
}

impl Check {
    pub fn good(subject: &'static str, finding: impl ToString) -> Self {
        Self { subject, finding: finding.to_string(), health: Health::Good }
    }

    pub fn off(subject: &'static str, finding: impl ToString) -> Self {
        Self { subject, finding: finding.to_string(), health: Health::Off }
    }

    pub fn bad(subject: &'static str, finding: impl ToString, fix: &str) -> Self {
        Self { subject, finding: finding.to_string(), health: Health::Bad { fix: fix.to_owned() } }
    }
}

pub(crate) fn examine(mut checks: Vec<Check>) -> Report {
    match Settings::load() {
        Ok(settings) => checks.extend([source(&settings), compiler(&settings), cache(&settings), queue(&settings)]),
        Err(error) => checks.push(Check::bad("settings", error, "Correct it, and the other checks can run.")),
    }
    checks.push(collector());

    let (mut lines, mut objects, mut succeeded) = (Vec::new(), Vec::new(), true);
    for Check { subject, finding, health } in checks {
        let (status, fix) = match health {
            Health::Good => ("ok", None),
            Health::Off => ("off", None),
            Health::Bad { fix } => ("problem", Some(fix)),
        };
        succeeded &= fix.is_none();
        lines.push(format!("{status:<9}{subject:<11}{finding}"));
        lines.extend(fix.iter().map(|fix| format!("{:20}{fix}", "")));
        objects.push(json!({"subject": subject, "status": status, "finding": finding, "fix": fix}));
    }
    Report { text: lines.join("\n"), json: objects.into(), succeeded }
}

fn source(settings: &Settings) -> Check {
    match &settings.file {
        Some(file) => Check::good("settings", format!("{} and the environment", file.display())),
        None => Check::good("settings", "the defaults and the environment"),
    }
}

fn compiler(settings: &Settings) -> Check {
    let build_timeout = settings.build_timeout.min(COMPILER_LIMIT);
    let compiler = Compiler::new(&Settings { build_timeout, ..settings.clone() });
    let target = stoker_workers::target_of(settings);
    match compiler.probe(target, &mut || true) {
        Ok(()) => Check::good("compiler", format!("`{}` builds for {target:?}", compiler.name())),
        Err(error) => {
            Check::bad("compiler", &error, &format!("{}. Until then kernels are interpreted.", error.advice()))
        }
    }
}

fn cache(settings: &Settings) -> Check {
    let fix = "Set STOKER_CACHE_DIR to a folder of your own that has room.";
    match Folder::open(settings).map(|folder| folder.check_writable()) {
        Ok(Ok(())) => Check::good("cache", settings.cache_dir.display()),
        Ok(Err(error)) => Check::bad("cache", format!("it serves what it holds, but takes nothing new: {error}"), fix),
        Err(error) => Check::bad("cache", error, fix),
    }
}

fn queue(settings: &Settings) -> Check {
    let fix = "Check STOKER_QUEUE_URL and STOKER_SECRET, and that the server is running.";
    let server = match Server::new(settings, Warnings::new(crate::log)) {
        Ok(Some(server)) => server,
        Ok(None) => return Check::off("queue", "STOKER_QUEUE_URL is not set, so kernels are built on this machine"),
        Err(error) => return Check::bad("queue", error, fix),
    };
    let (address, target) = (server.address(), stoker_workers::target_of(settings));
    match server.refuse_cluster().and_then(|()| fleet::has_worker(&server, target)) {
        Ok(true) => Check::good("queue", format!("{address} has a worker for {target:?}")),
        Ok(false) => Check::bad(
            "queue",
            format!("{address} shares plans, but has no worker for {target:?}"),
            "Start `stoker worker` with the same release and STOKER_SECRET.",
        ),
        Err(error) => Check::bad("queue", error, fix),
    }
}

fn collector() -> Check {
    let fix = "Check the OTEL_* variables, and that an OTLP/HTTP collector is running, as at http://host:4318.";
    match stoker_telemetry::probe(COLLECTOR_LIMIT) {
        Ok(Some(origin)) => Check::good("collector", format!("{origin} takes spans")),
        Ok(None) => Check::off("collector", "OTEL_EXPORTER_OTLP_ENDPOINT is not set, or spans are turned off"),
        Err(problem) => Check::bad("collector", problem, fix),
    }
}
