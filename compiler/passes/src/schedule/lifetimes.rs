//! Shares arena slots between temporaries, and releases other buffers after their last use.

use stoker_ir::Size;
use stoker_ir::program::{BufferId, Place, Program, Slot, Step};

use crate::facts::Facts;

/// How many of the slots that fell free last are considered. They are the ones still in the cache.
const RECENT_SLOTS: usize = 32;

/// `temporaries` has, by buffer, the bytes of those that belong in the arena. Those that are `seldom_touched` share
/// slots only with each other, which leaves the rest fewer pages to keep in cache.
pub fn plan(program: &mut Program, mut temporaries: Vec<Option<Size>>, seldom_touched: &[bool], facts: &Facts) {
    let used = program.buffers_in_use();
    let mut last_use = vec![None; program.buffers.len()];
    for (position, buffers) in used.iter().enumerate() {
        buffers.iter().for_each(|buffer| last_use[buffer.index()] = Some(position));
    }
    program.outputs.iter().flatten().for_each(|window| last_use[window.buffer.index()] = None);
    for step in
        program.steps.iter().filter(|step| !facts.backend.arena.serves_aten && matches!(step, Step::Aten { .. }))
    {
        step.buffers().iter().for_each(|buffer| temporaries[buffer.index()] = None);
    }

    let mut free = [Vec::new(), Vec::new()];
    let kind = |buffer: &BufferId| usize::from(seldom_touched[buffer.index()]);
    for (position, (step, buffers)) in std::mem::take(&mut program.steps).into_iter().zip(used).enumerate() {
        for buffer in &buffers {
            let belongs =
                |bytes: &Size| seldom_touched[buffer.index()] || facts.hint(bytes) <= facts.backend.arena.largest;
            if let Some(bytes) = temporaries[buffer.index()].take().filter(belongs) {
                program.buffers[buffer.index()].place =
                    Place::Arena(lease(&mut program.arena, &mut free[kind(buffer)], bytes, facts));
            }
        }
        program.steps.push(step);
        for buffer in buffers.into_iter().filter(|buffer| last_use[buffer.index()] == Some(position)) {
            match program.buffers[buffer.index()].place {
                Place::Arena(slot) => free[kind(&buffer)].push(slot),
                Place::Fresh { .. } | Place::Returned => program.steps.push(Step::Release(buffer)),
                Place::Input(_) | Place::Constant(_) => {}
            }
        }
    }
}

fn lease(arena: &mut Vec<Slot>, free: &mut Vec<usize>, bytes: Size, facts: &Facts) -> usize {
    let misfit = |position: usize| {
        let room = &arena[free[position]].bytes;
        // Sizes that differ only in their constant factor can be compared whatever the symbols are.
        let comparable = facts.never_negative(&(room - &bytes)) || facts.never_negative(&(&bytes - room));
        let (room, wanted) = (facts.hint(room), facts.hint(&bytes));
        (comparable && room / 8 <= wanted).then_some((room.abs_diff(wanted), position))
    };
    let best = (0..free.len()).rev().take(RECENT_SLOTS).filter_map(misfit).min_by_key(|(misfit, _)| *misfit);
    let Some((_, position)) = best else {
        arena.push(Slot { device: facts.backend.device, bytes });
        return arena.len() - 1;
    };
    let slot = free.remove(position);
    if facts.never_negative(&(&bytes - &arena[slot].bytes)) {
        arena[slot].bytes = bytes;
    }
    slot
}
