//! Which locals the rest of a frame can still read.

use crate::instr::{Decoded, Instr, Label};

/// By slot: whether its value at `at` may be read from there on, through handlers too.
pub fn live_slots(decoded: &Decoded, at: Label) -> Vec<bool> {
    let is_live = |(slot, always): (u32, &bool)| *always || is_read_before_written(decoded, at, slot);
    (0..).zip(&decoded.always_live).map(is_live).collect()
}

fn is_read_before_written(decoded: &Decoded, at: Label, slot: u32) -> bool {
    let mut seen = vec![false; decoded.instrs.len()];
    let mut pending = vec![at];
    while let Some(label) = pending.pop() {
        let Some(located) = decoded.instrs.get(label as usize) else { continue };
        if std::mem::replace(&mut seen[label as usize], true) {
            continue;
        }
        match located.instr {
            // Deleting reads too: it raises if the local is unbound.
            Instr::LoadLocal(used) | Instr::TakeLocal(used) | Instr::DeleteLocal(used) if used == slot => return true,
            Instr::StoreLocal(used) if used == slot => {}
            Instr::Return | Instr::Raise(_) | Instr::Reraise | Instr::Jump(_) => {}
            _ => pending.push(label + 1),
        }
        pending.extend(located.instr.target());
        pending.extend(located.handler.map(|handler| handler.target));
    }
    false
}
