//! The steps of a plan as `stoker.explain` shows them: what each computes, from where, and how long it took.

use std::collections::BTreeSet;

use pyo3::prelude::*;
use stoker_ir::graph::Graph;
use stoker_ir::program::{BufferId, Lowered, Place, Program, Step};

/// What `stoker._report.steps.Step` is made from.
#[derive(IntoPyObject)]
pub struct Shown {
    name: String,
    kind: &'static str,
    /// A kernel's loop IR.
    loops: String,
    text: String,
    /// Each a file, a line and a function.
    lines: BTreeSet<(String, u32, String)>,
    /// The positions of the shown steps whose results it uses.
    after: BTreeSet<usize>,
    seconds: Option<f64>,
}

/// `located` is the program's graph with its lines, if they are known. `seconds` takes a step's position.
pub fn show(
    lowered: &Lowered,
    program: &Program,
    located: Option<&Graph>,
    seconds: impl Fn(usize) -> Option<f64>,
) -> Vec<Shown> {
    let mut writers: Vec<Option<usize>> = vec![None; program.buffers.len()];
    let mut shown: Vec<Shown> = Vec::new();
    for (position, step) in program.steps.iter().enumerate() {
        let Some(name) = step.title() else { continue };
        // An epilogue runs inside the step before it, so the two have one time and are shown as one.
        let host = matches!(step, Step::Kernel(launch) if launch.epilogue.is_some()).then(|| shown.pop()).flatten();
        let buffers = step.buffers();
        let after = buffers.iter().filter_map(|buffer| writers[buffer.index()]).collect();
        let is_new = |buffer: &BufferId| {
            let is_given = matches!(program.buffers[buffer.index()].place, Place::Input(_) | Place::Constant(_));
            !is_given && writers[buffer.index()].is_none()
        };
        let written: Vec<_> = buffers.into_iter().filter(is_new).chain(step.written(&lowered.kernels)).collect();
        written.iter().for_each(|buffer| writers[buffer.index()] = Some(shown.len()));

        let (values, kernel) = match step {
            Step::Kernel(launch) => (launch.values.clone(), Some(launch.kernel)),
            _ => (written.iter().filter_map(|buffer| *program.made_for.get(buffer.index())?).collect(), None),
        };
        let lines = values.iter().filter_map(|value| located?.lines.get(value.index())?.clone());
        let mut own = Shown {
            name: name.into(),
            kind: match step {
                Step::Kernel(_) => "kernel",
                Step::Aten { .. } => "aten",
                _ => "prebuilt",
            },
            loops: kernel.map(|kernel| lowered.kernels[kernel].to_string()).unwrap_or_default(),
            text: step.to_string(),
            lines: lines.map(|at| (at.file, at.line, at.function)).collect(),
            after,
            seconds: seconds(position),
        };
        if let Some(host) = host {
            (own.name, own.text) = (format!("{} + {name}", host.name), format!("{}\n{}", host.text, own.text));
            own.seconds = host.seconds;
            own.lines.extend(host.lines);
            own.after.extend(host.after);
            own.after.remove(&shown.len());
        }
        shown.push(own);
    }
    shown
}
