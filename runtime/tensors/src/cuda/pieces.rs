//! Cuts a program into pieces, so that a step which cannot be recorded keeps only itself out of CUDA graphs.
//!
//! Each piece is a program whose inputs are the whole's, followed by one for each of the whole's buffers. Its outputs
//! are the buffers that it makes for later pieces. The last piece is never recorded, and gives the whole's outputs.

use std::sync::Arc;

use pyo3::prelude::*;
use stoker_executor::Kernels;
use stoker_ir::graph::Effect;
use stoker_ir::program::{BufferId, Place, Program, Step, Window};
use stoker_ir::{Bindings, Device, Size};
use stoker_torch::Obj;

use super::capturable::{is_recordable, is_worth_a_graph};
use super::graphs::{Graphs, Results};
use super::pool::Pools;
use crate::{Failure, Inputs, Schedule};

pub(crate) struct Pieces {
    all: Vec<Piece>,
    /// How many inputs each takes.
    inputs: usize,
}

struct Piece {
    schedule: Schedule,
    /// By output, the input of later pieces that it becomes.
    hands_on: Vec<usize>,
    /// The inputs that no later piece needs.
    uses_up: Vec<usize>,
}

/// Runs of steps, of which those at odd positions are to be recorded. The last is at an even one.
fn cut(program: &Program, device: u8) -> Vec<Vec<Step>> {
    let (mut runs, mut recorded) = (vec![Vec::new()], Vec::new());
    let close = |runs: &mut Vec<Vec<Step>>, mut recorded: Vec<Step>| match runs.last_mut() {
        Some(last) if !is_worth_a_graph(&recorded) => last.append(&mut recorded),
        _ => runs.extend([recorded, Vec::new()]),
    };
    for step in program.steps.iter().filter(|step| !matches!(step, Step::Release(_))) {
        if is_recordable(step, program, device) {
            recorded.push(step.clone());
            continue;
        }
        // What touches only the host, as an optimizer's counters do, goes ahead of the GPU's steps around it.
        let is_on_host = step.buffers().iter().all(|id| program.buffers[id.index()].device == Device::Cpu);
        if !is_on_host || matches!(step, Step::Aten { op, .. } if op.effect == Effect::Opaque) {
            close(&mut runs, std::mem::take(&mut recorded));
        }
        runs.last_mut().expect("it starts with one").push(step.clone());
    }
    close(&mut runs, recorded);
    runs
}

/// Gives a buffer a tensor of its own, and returns all of that.
fn whole(program: &mut Program, id: BufferId) -> Option<Window> {
    let buffer = &mut program.buffers[id.index()];
    if let Place::Arena(slot) = buffer.place {
        let length = program.arena[slot].bytes.ceil_div(&Size::from(buffer.dtype.bytes() as i64));
        buffer.place = Place::Fresh { sizes: vec![length], strides: vec![Size::ONE] };
    }
    if let Place::Fresh { sizes, strides } = buffer.place.clone() {
        return Some(Window { buffer: id, dtype: buffer.dtype, sizes, strides, offset: Size::ZERO });
    }
    let results =
        program.steps.iter().flat_map(|it| if let Step::Aten { results, .. } = it { &results[..] } else { &[] });
    results.flatten().find(|window| window.buffer == id).cloned()
}

impl Pieces {
    /// `None` if no run of steps is worth a graph.
    pub fn link(
        py: Python<'_>,
        (program, kernels): (&Program, Kernels<'_>),
        device: u8,
        results: Results,
        pools: &Arc<Pools>,
    ) -> PyResult<Option<Pieces>> {
        let runs = cut(program, device);
        if runs.len() == 1 {
            return Ok(None);
        }
        let input = |place: &Place| if let Place::Input(position) = place { position + 1 } else { 0 };
        let inputs = program.buffers.iter().map(|buffer| input(&buffer.place)).max().unwrap_or(0);
        // By buffer that the program makes, the first and the last piece that use it.
        let mut spans: Vec<Option<(usize, usize)>> = vec![None; program.buffers.len()];
        let of_steps =
            runs.iter().enumerate().flat_map(|(at, run)| run.iter().flat_map(Step::buffers).map(move |id| (at, id)));
        let (last, outputs) = (runs.len() - 1, || program.outputs.iter().flatten().map(|window| window.buffer));
        for (at, id) in of_steps.chain(outputs().map(|id| (last, id))) {
            if !matches!(program.buffers[id.index()].place, Place::Input(_) | Place::Constant(_)) {
                spans[id.index()].get_or_insert((at, at)).1 = at;
            }
        }
        let visible: Vec<_> =
            program.outputs.iter().take(results.count).flatten().map(|window| window.buffer).collect();

        let mut all = Vec::new();
        for (at, steps) in runs.into_iter().enumerate().filter(|(at, steps)| !steps.is_empty() || *at == last) {
            let (buffers, arena) = (program.buffers.clone(), program.arena.clone());
            let mut own = Program { buffers, arena, steps, ..Program::default() };
            let (mut made, mut uses_up) = (Vec::new(), Vec::new());
            for (index, (first, end)) in spans.iter().enumerate().filter_map(|(index, span)| Some((index, (*span)?))) {
                if first < at {
                    own.buffers[index].place = Place::Input(inputs + index);
                    uses_up.extend((end == at).then_some(inputs + index));
                } else if first == at && end > at {
                    made.push(BufferId::new(index));
                }
            }
            made.sort_by_key(|id| !visible.contains(id));
            own.outputs =
                if at == last { program.outputs.clone() } else { made.iter().map(|id| whole(&mut own, *id)).collect() };
            let schedule = Schedule::link(py, &own, kernels)?;
            let results = Results { count: made.iter().filter(|id| visible.contains(id)).count(), ..results };
            if let Some(graphs) = Graphs::of(&own, kernels.kernels, device, results, pools).filter(|_| at % 2 == 1) {
                schedule.replay_with(super::Replays::Whole(graphs));
            }
            all.push(Piece { schedule, hands_on: made.iter().map(|id| inputs + id.index()).collect(), uses_up });
        }
        Ok(Some(Pieces { all, inputs: inputs + program.buffers.len() }))
    }

    /// `inputs` are the whole's.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        mut inputs: Vec<Obj<'py>>,
        objects: &[Obj<'py>],
        bindings: &mut Bindings,
        committed: &mut bool,
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        let (none, mut outputs) = (py.None().into_bound(py), Vec::new());
        inputs.resize(self.inputs, none.clone());
        for Piece { schedule, hands_on, uses_up } in &self.all {
            outputs = schedule.run(py, Inputs::Borrowed(&inputs), objects, bindings, committed)?;
            for (position, output) in hands_on.iter().zip(&mut outputs) {
                inputs[*position] = output.take().ok_or_else(|| Failure::fault("a piece did not make its buffer"))?;
            }
            uses_up.iter().for_each(|position| inputs[*position] = none.clone());
        }
        Ok(outputs)
    }
}
