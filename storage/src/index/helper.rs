//! Runs `stoker cache index` a moment after this process has stored something.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded};
use stoker_config::Settings;
use stoker_process::{Environment, forks};

use crate::Warnings;

/// Stores come in bursts, and one run serves a whole burst.
const SETTLE: Duration = Duration::from_secs(2);
const LONGEST_RUN: Duration = Duration::from_secs(300);

pub struct Helper {
    state: Mutex<State>,
    /// Set on closing: when a run that is still going gets killed.
    deadline: Arc<OnceLock<Instant>>,
    warnings: Warnings,
}

enum State {
    Idle(Command),
    Running { wake: Sender<()>, thread: JoinHandle<()> },
    Off,
}

impl Helper {
    pub fn new(settings: &Settings, stoker: Vec<OsString>, warnings: Warnings) -> Self {
        let state = stoker.split_first().map_or(State::Off, |(program, arguments)| {
            let mut command = Environment::copy().command(program);
            command.args(arguments).args(["cache", "index"]);
            // The helper must see these settings, even if the folder or the environment changes later.
            command.env("STOKER_CONFIG", "/dev/null").env("STOKER_CACHE_DIR", &settings.cache_dir);
            command.env("STOKER_CACHE_SIZE", settings.cache_size.to_string());
            command.env("STOKER_CACHE_SHARED", settings.cache_shared.to_string());
            // A group of its own keeps Ctrl-C from it.
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0);
            State::Idle(command)
        });
        Self { state: Mutex::new(state), deadline: Arc::default(), warnings }
    }

    pub fn wake(&self) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        *state = match std::mem::replace(&mut *state, State::Off) {
            State::Idle(command) => self.start(command),
            other => other,
        };
        if let State::Running { wake, .. } = &*state {
            // If the channel is full, a run is already due.
            wake.try_send(()).ok();
        }
    }

    fn start(&self, command: Command) -> State {
        let (wake, woken) = bounded(1);
        let (deadline, warnings) = (self.deadline.clone(), self.warnings.clone());
        let serve = move || serve(command, &woken, &deadline, &warnings);
        let spawned = thread::Builder::new().name("stoker-index".to_owned()).spawn(serve);
        spawned.map_or(State::Off, |thread| State::Running { wake, thread })
    }

    pub fn close(&self, timeout: Duration) {
        self.deadline.get_or_init(|| Instant::now() + timeout.min(LONGEST_RUN));
        let state = std::mem::replace(&mut *self.state.lock().unwrap_or_else(PoisonError::into_inner), State::Off);
        if let State::Running { wake, thread } = state {
            drop(wake);
            thread.join().ok();
        }
    }
}

fn serve(mut command: Command, woken: &Receiver<()>, deadline: &OnceLock<Instant>, warnings: &Warnings) {
    while woken.recv().is_ok() {
        let due = Instant::now() + SETTLE;
        while Instant::now() < due && woken.recv_deadline(due).is_ok() {}
        if let Err(cause) = command.spawn().map_err(|cause| cause.to_string()).and_then(|run| finish(run, deadline)) {
            let _busy = forks::busy();
            warnings.once("folder", &format!("the cache's size limit could not be applied: {cause}"));
        }
    }
}

fn finish(mut run: Child, deadline: &OnceLock<Instant>) -> Result<(), String> {
    let limit = Instant::now() + LONGEST_RUN;
    let status = loop {
        match run.try_wait() {
            Ok(Some(status)) => break status,
            // The program reaps its own children, so the status is lost.
            Err(_) => return Ok(()),
            Ok(None) if Instant::now() < *deadline.get().unwrap_or(&limit) => thread::sleep(Duration::from_millis(5)),
            Ok(None) => {
                run.kill().and_then(|()| run.wait()).ok();
                return Ok(());
            }
        }
    };
    if status.success() {
        return Ok(());
    }
    let mut message = [0; 1024];
    let length = run.stderr.and_then(|mut pipe| pipe.read(&mut message).ok()).unwrap_or(0);
    let message = String::from_utf8_lossy(&message[..length]);
    Err(message.lines().last().map_or(status.to_string(), |line| line.trim_start_matches("stoker: ").to_owned()))
}
