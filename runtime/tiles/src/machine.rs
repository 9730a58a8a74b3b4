//! Runs a lowered kernel's steps.

use std::ffi::c_void;
use std::ops::Range;

use stoker_ir::{Size, Sym};

use crate::frame::{Frame, Slot};
use crate::lower::{Address, Program, Step};
use crate::memory::{Positions, Transfer};

/// A check in the kernel did not hold.
pub struct Failed;

pub struct Machine<'a> {
    program: &'a Program,
    frame: Frame,
    memories: Vec<*mut c_void>,
    symbols: Vec<i64>,
    reals: Vec<f64>,
}

impl<'a> Machine<'a> {
    pub fn new(program: &'a Program, memories: Vec<*mut c_void>, symbols: Vec<i64>, reals: Vec<f64>) -> Machine<'a> {
        Machine { program, frame: Frame::new(program.frame_bytes), memories, symbols, reals }
    }

    /// # Safety
    /// Every index that the kernel uses at these points must lie inside its memory.
    pub unsafe fn run_grid(&mut self, grid: &[(Sym, Size)], points: Range<i64>) -> Result<(), Failed> {
        let extents: Vec<i64> = grid.iter().map(|(_, extent)| extent.eval(&self.symbols).max(1)).collect();
        for point in points {
            let mut rest = point;
            for ((var, _), extent) in grid.iter().zip(&extents).rev() {
                self.symbols[var.index()] = rest % extent;
                rest /= extent;
            }
            // SAFETY: as the caller promises.
            unsafe { self.run_steps(&self.program.steps, 1)? };
        }
        Ok(())
    }

    /// `lanes` is the length of the current tile.
    unsafe fn run_steps(&mut self, steps: &[Step], lanes: usize) -> Result<(), Failed> {
        let count = |slot: &Slot| if slot.wide { lanes } else { 1 };
        for step in steps {
            match step {
                Step::Call(call) => call.run(&self.frame, lanes),
                Step::Ramp { out, first, stride } => {
                    let (first, stride) = (first.eval(&self.symbols), stride.eval(&self.symbols));
                    for (lane, index) in self.frame.lanes(*out, count(out)).iter().enumerate() {
                        index.set(first.wrapping_add(stride.wrapping_mul(lane as i64)));
                    }
                }
                Step::Float(out, value) => self.frame.lanes(*out, 1)[0].set(*value),
                Step::Param(out, position) => self.frame.lanes(*out, 1)[0].set(self.reals[*position]),
                Step::Transfer { register, memory, address, direction } => {
                    let (memory, count) = (self.memories[*memory], count(register));
                    let positions = self.positions(address, count);
                    let transfer = Transfer { frame: &self.frame, register: *register, memory, positions, count };
                    // SAFETY: the caller vouches for the kernel's indices, and a bad one from data has stopped it.
                    unsafe { transfer.run(*direction) };
                }
                Step::Check(holds) => {
                    if self.frame.lanes::<u8>(*holds, count(holds)).iter().any(|holds| holds.get() == 0) {
                        return Err(Failed);
                    }
                }
                Step::Bind(var, value) => self.symbols[var.index()] = self.frame.lanes(*value, 1)[0].get(),
                Step::Loop { var, extent, vector, body } => {
                    let extent = extent.eval(&self.symbols).max(0) as usize;
                    let stride = if *vector { self.program.tile } else { 1 };
                    for start in (0..extent).step_by(stride) {
                        self.symbols[var.index()] = start as i64;
                        // SAFETY: as the caller promises.
                        unsafe { self.run_steps(body, if *vector { stride.min(extent - start) } else { lanes })? };
                    }
                }
            }
        }
        Ok(())
    }

    fn positions(&self, address: &Address, count: usize) -> Positions<'_> {
        match address {
            Address::Strided { first, stride } => {
                Positions::Strided { first: first.eval(&self.symbols), stride: stride.eval(&self.symbols) }
            }
            Address::Listed(slot) => Positions::Listed(self.frame.lanes(*slot, count)),
        }
    }
}
