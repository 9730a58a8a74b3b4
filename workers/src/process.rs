//! Child processes that can be given up on.
#![allow(unsafe_code, reason = "std can neither signal a process group nor lower a thread's priority")]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

/// A compiler that shares a core with training then gets a third of it. At 10 it would get a tenth.
const NICENESS: libc::c_int = 3;

/// On Linux a priority belongs to a thread, and the programs that it starts inherit it. That needs no code between
/// `fork` and `exec`, so starting a compiler does not copy the page tables of a large process.
pub fn lower_this_threads_priority() {
    // SAFETY: it takes a plain integer. If it fails, builds run at the usual priority.
    unsafe { libc::nice(NICENESS) };
}

/// A program in a process group of its own. Dropping it kills the group, so `cc1` and `ld` go with their driver.
pub struct Group {
    leader: Child,
    reaped: bool,
}

impl Group {
    pub fn start(command: &mut Command) -> io::Result<Self> {
        Ok(Self { leader: command.process_group(0).spawn()?, reaped: false })
    }

    /// Gives `None` after a short pause if the program is still running.
    pub fn poll(&mut self) -> io::Result<Option<ExitStatus>> {
        let status = self.leader.try_wait();
        self.reaped = !matches!(status, Ok(None));
        if !self.reaped {
            stoker_process::forks::resting(|| std::thread::sleep(Duration::from_millis(2)));
        }
        status
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if !self.reaped {
            // SAFETY: it takes plain integers. The leader has not been reaped, so its number is still its group's.
            unsafe { libc::killpg(self.leader.id() as libc::pid_t, libc::SIGKILL) };
            self.leader.wait().ok();
        }
    }
}
