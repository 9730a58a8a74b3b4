//! The source line behind each value, which is kept only for a trace that asks.

use pyo3::intern;
use pyo3::prelude::*;
use stoker_ir::plan::Location;

use crate::Recorder;

#[derive(Default)]
pub struct Lines {
    current: Option<Location>,
    has_seen_users_code: bool,
    /// The number of the autograd node whose formula is being recorded.
    pub running: Option<u64>,
    /// Each line, with the number of the first autograd node that it could have made.
    by_sequence: Vec<(u64, Location)>,
}

impl Lines {
    /// In the backward, that is the line whose autograd node is running.
    pub fn now(&self) -> Option<Location> {
        let Some(number) = self.running else { return self.current.clone() };
        let earlier = self.by_sequence.partition_point(|(first, _)| *first <= number);
        self.by_sequence[..earlier].last().map(|(_, line)| line.clone())
    }
}

impl Recorder {
    /// What is recorded from now on comes from this line. A library's line counts only until one of the user's has.
    pub fn enter_line(&self, py: Python<'_>, file: &str, line: u32, function: &str, in_library: bool) -> PyResult<()> {
        let lines = &mut self.session.get().tape().lines;
        let is_current = lines.current.as_ref().is_some_and(|at| at.line == line && at.file == file);
        if is_current || (in_library && lines.has_seen_users_code) {
            return Ok(());
        }
        let location = Location { file: file.into(), line, function: function.into() };
        let next = py.import(intern!(py, "torch._C._autograd"))?.call_method0(intern!(py, "_get_sequence_nr"))?;
        let next = next.extract()?;
        lines.by_sequence.pop_if(|(first, _)| *first == next);
        lines.by_sequence.push((next, location.clone()));
        lines.has_seen_users_code |= !in_library;
        lines.current = Some(location);
        Ok(())
    }
}
