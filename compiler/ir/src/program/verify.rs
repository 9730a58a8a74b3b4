//! Checks that a program is well formed:
//!
//! - each step refers to buffers, slots and kernels that exist, and gives a kernel the arguments that it takes;
//! - what ATen returns is returned once, before any use, and no constant is written;
//! - nothing is used after its release, and no output is released or lies in the arena;
//! - temporaries that share a slot are never live together;
//! - an epilogue follows a product or a convolution;
//! - the launches of a list have one kernel, and none writes what another uses.

use std::collections::BTreeSet;

use crate::loops::Kernel;
use crate::program::{Lowered, Place, Program, Step};

impl Lowered {
    /// Checks its kernels and all of its programs.
    pub fn verify(&self) -> Result<(), String> {
        for kernel in &self.kernels {
            kernel.verify().map_err(|invalid| format!("{invalid}, in\n{kernel}"))?;
        }
        let fold = self.frozen.iter().map(|frozen| &frozen.fold);
        self.programs().chain(fold).try_for_each(|program| program.verify(&self.kernels))
    }
}

impl Program {
    pub fn verify(&self, kernels: &[Kernel]) -> Result<(), String> {
        let at = |position: usize| move |complaint: &str| format!("step {position} {complaint}");
        for (position, step) in self.steps.iter().enumerate() {
            self.check_references(step, kernels).map_err(at(position))?;
            let follows = |wanted: fn(&Step) -> bool| self.steps[..position].last().is_some_and(wanted);
            if step.epilogue().is_some() && !follows(|step| matches!(step, Step::MatMul(_) | Step::Convolution(_))) {
                return Err(at(position)("is an epilogue of nothing"));
            }
        }
        let mut is_live: Vec<bool> = self.buffers.iter().map(|buffer| buffer.place != Place::Returned).collect();
        for (position, step) in self.steps.iter().enumerate() {
            self.follow(step, kernels, &mut is_live).map_err(at(position))?;
        }
        for window in self.outputs.iter().flatten() {
            let place = self.buffers.get(window.buffer.index()).map(|buffer| &buffer.place);
            if matches!(place, None | Some(Place::Arena(_))) || !is_live[window.buffer.index()] {
                return Err(format!("the output {} does not outlast the program", window.buffer));
            }
        }
        self.check_lists(kernels).and_then(|()| self.check_slots())
    }

    fn check_lists(&self, kernels: &[Kernel]) -> Result<(), String> {
        let kernel = |step: &Step| if let Step::Kernel(launch) = step { Some(launch.kernel) } else { None };
        for list in self.steps.chunk_by(|_, next| next.joins_previous()).filter(|list| list.len() > 1) {
            let (mut used, mut written) = (BTreeSet::new(), BTreeSet::new());
            for step in list {
                let (uses, writes) = (step.buffers(), step.written(kernels));
                let clashes = uses.iter().any(|id| written.contains(id)) || writes.iter().any(|id| used.contains(id));
                if clashes || kernel(step) != kernel(&list[0]) {
                    return Err("the launches of a list cannot run as one".to_owned());
                }
                used.extend(uses);
                written.extend(writes);
            }
        }
        Ok(())
    }

    fn check_references(&self, step: &Step, kernels: &[Kernel]) -> Result<(), &'static str> {
        let released = if let Step::Release(buffer) = step { Some(*buffer) } else { None };
        for id in step.buffers().into_iter().chain(released) {
            match self.buffers.get(id.index()).map(|buffer| &buffer.place) {
                None => return Err("names a buffer that does not exist"),
                Some(Place::Arena(slot)) if *slot >= self.arena.len() => {
                    return Err("names a slot that does not exist");
                }
                Some(_) => {}
            }
        }
        let Step::Kernel(launch) = step else { return Ok(()) };
        let kernel = kernels.get(launch.kernel).ok_or("launches a kernel that does not exist")?;
        let given = (launch.buffers.len(), launch.ints.len(), launch.reals.len());
        let taken = (kernel.buffers.len(), kernel.ints as usize, kernel.reals as usize);
        if given == taken { Ok(()) } else { Err("gives its kernel the wrong number of arguments") }
    }

    /// `is_live` goes by buffer, and is brought up to date.
    fn follow(&self, step: &Step, kernels: &[Kernel], is_live: &mut [bool]) -> Result<(), &'static str> {
        match step {
            Step::Aten { results, .. } => {
                for window in results.iter().flatten() {
                    if std::mem::replace(&mut is_live[window.buffer.index()], true) {
                        return Err("returns a buffer that exists already");
                    }
                }
            }
            Step::Release(buffer) => is_live[buffer.index()] = false,
            _ => {}
        }
        if step.buffers().iter().any(|buffer| !is_live[buffer.index()]) {
            return Err("uses a buffer before it is made, or after its release");
        }
        let is_constant = |id: &crate::program::BufferId| matches!(self.buffers[id.index()].place, Place::Constant(_));
        if step.written(kernels).iter().any(is_constant) { Err("writes a constant") } else { Ok(()) }
    }

    /// A slot passes from one buffer to the next, and never back.
    fn check_slots(&self) -> Result<(), String> {
        let (mut holders, mut has_left) = (vec![None; self.arena.len()], vec![false; self.buffers.len()]);
        for (position, buffers) in self.buffers_in_use().iter().enumerate() {
            for buffer in buffers {
                if let Place::Arena(slot) = self.buffers[buffer.index()].place
                    && let Some(earlier) = holders[slot].replace(*buffer).filter(|earlier| earlier != buffer)
                {
                    has_left[earlier.index()] = true;
                }
            }
            if let Some(buffer) = buffers.iter().find(|buffer| has_left[buffer.index()]) {
                return Err(format!("step {position} uses {buffer}, whose slot another buffer has taken"));
            }
        }
        Ok(())
    }
}
