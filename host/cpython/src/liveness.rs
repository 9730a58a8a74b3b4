//! Which locals the rest of a frame can still read.

use crate::instr::{Decoded, Instr, Label};

/// By slot: whether its value at `at` may be read from there on, through handlers too.
pub fn live_slots(decoded: &Decoded, at: Label) -> Vec<bool> {
    let is_live = |(slot, always): (u32, &bool)| *always || is_read_before_written(decoded, at, slot);
    (0..).zip(&decoded.always_live).map(is_live).collect()
}

fn is_read_before_written(decoded: &Decoded, at: Label, slot: u32) -> bool {
    let mut is_read = false;
    walk(decoded, at, |instr| {
        // Deleting reads too: it raises if the local is unbound.
        is_read |=
            matches!(instr, Instr::LoadLocal(used) | Instr::TakeLocal(used) | Instr::DeleteLocal(used) if used == slot);
        !is_read && !matches!(instr, Instr::StoreLocal(used) if used == slot)
    });
    is_read
}

/// The slots of the cells that the code from `at` on may rebind.
pub fn rebound_cells(decoded: &Decoded, at: Label) -> Vec<u32> {
    let mut slots = Vec::new();
    walk(decoded, at, |instr| {
        if let Instr::StoreCell(slot) | Instr::DeleteCell(slot) = instr {
            slots.push(slot);
        }
        true
    });
    slots
}

/// Visits each instruction that can follow `at`, once. `visit` says whether the way goes on to the next.
fn walk(decoded: &Decoded, at: Label, mut visit: impl FnMut(Instr) -> bool) {
    let mut seen = vec![false; decoded.instrs.len()];
    let mut pending = vec![at];
    while let Some(label) = pending.pop() {
        let Some(located) = decoded.instrs.get(label as usize) else { continue };
        if std::mem::replace(&mut seen[label as usize], true) {
            continue;
        }
        let leaves = matches!(located.instr, Instr::Return | Instr::Raise(_) | Instr::Reraise | Instr::Jump(_));
        pending.extend((visit(located.instr) && !leaves).then_some(label + 1));
        pending.extend(located.instr.target());
        pending.extend(located.handler.map(|handler| handler.target));
    }
}
