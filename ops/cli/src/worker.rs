//! `stoker worker`.

use std::error::Error;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use stoker_config::Settings;
use stoker_storage::Warnings;
use stoker_telemetry::Telemetry;
use stoker_workers::fleet::{Event, Worker};
use tracing::Dispatch;

use crate::{count, log};

const LAST_EXPORT: Duration = Duration::from_secs(2);

pub fn serve(settings: &Settings) -> Result<(), Box<dyn Error>> {
    let draining = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register(signal, draining.clone())?;
    }
    let worker = Worker::join(settings, Warnings::new(log))?;
    let telemetry = Telemetry::start("stoker-worker", log);
    let counter = |name, description| {
        let total = Arc::new(AtomicU64::new(0));
        if let Some(telemetry) = &telemetry {
            let total = total.clone();
            telemetry.observe_counter(name, description, move || total.load(Ordering::Relaxed));
        }
        total
    };
    let built = counter("stoker.worker.kernels", "Kernels built");
    let set_aside = counter("stoker.worker.set_aside", "Jobs that could not be built");
    if let Some(telemetry) = &telemetry {
        let backlog = worker.backlog();
        let read = move || backlog.load(Ordering::Relaxed);
        telemetry.observe_gauge("stoker.worker.backlog", "Jobs waiting or being built in the whole fleet", read);
    }

    let report = |event| match event {
        Event::Lowered { graphs } if settings.log.compiles => {
            log(&format!("lowered {}", count(graphs as u64, "graph")))
        }
        Event::Lowered { .. } => {}
        Event::Built { kernels, target } => {
            built.fetch_add(kernels as u64, Ordering::Relaxed);
            if settings.log.compiles {
                log(&format!("built {} for {target:?}", count(kernels as u64, "kernel")));
            }
        }
        Event::SetAside { reason } => {
            set_aside.fetch_add(1, Ordering::Relaxed);
            log(&format!("set a job aside: {reason}"));
        }
        Event::Disconnected(error) => log(&format!("{error}; still trying")),
        Event::Reconnected => log("the queue is back"),
    };
    let threads = count(settings.build_jobs as u64, "thread");
    writeln!(io::stdout(), "ready: building for {:?} on {threads}", worker.targets())?;
    let dispatch = telemetry.as_ref().map_or_else(Dispatch::none, Telemetry::dispatch);
    tracing::dispatcher::with_default(&dispatch, || worker.serve(&draining, &report));
    if let Some(telemetry) = telemetry {
        telemetry.shutdown(LAST_EXPORT);
    }
    Ok(())
}
