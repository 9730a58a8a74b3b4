//! Where scratch lives. An array goes in registers if each thread meets only its own elements of it.

use stoker_ir::Size;
use stoker_ir::loops::{Expr, Kernel, Loop, Memory, Stmt, visit_stmts};

use super::accesses::{place_of, vector_loops};
use super::indices::Indices;
use super::packets::{Packets, is_fixed_for_a_point};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// With the elements that each thread holds.
    Registers(i64),
    /// With the most elements that it can have.
    Shared(i64),
    Workspace,
}

/// The turns in which a team does all the packets of a loop, if its extent has a bound.
pub fn turns(the_loop: &Loop, packets: &Packets, team: i64, indices: &Indices) -> Option<i64> {
    let extent = indices.upper_bound(&the_loop.extent)?.max(1);
    Some((extent as u64).div_ceil((team * packets.lanes) as u64) as i64)
}

pub fn edge_turns(packets: &Packets, team: i64) -> i64 {
    if packets.has_edges { (2 * (packets.lanes as u64 - 1)).div_ceil(team as u64) as i64 } else { 0 }
}

/// The elements of an array that each thread would hold, if it can lie in registers.
pub fn share(array: Memory, kernel: &Kernel, loops: &[Packets], team: i64, indices: &Indices) -> Option<i64> {
    let offsets = |body: &[Stmt], start: &Size| {
        let mut offsets = Vec::new();
        visit_stmts(body, &mut |stmt| {
            let is_masked = matches!(stmt, Stmt::Let(_, Expr::Load { mask: Some(_), .. }));
            let index = place_of(stmt).filter(|(memory, _)| *memory == array);
            offsets.extend(index.map(|(_, index)| (index - start).as_const().filter(|_| !is_masked)));
        });
        offsets
    };
    let mut accesses = Vec::new();
    for (inner, packets) in vector_loops(&kernel.body).into_iter().zip(loops) {
        accesses.extend(offsets(&inner.body, &inner.var.into()).into_iter().map(|offset| (inner, packets, offset)));
    }
    let &(first, like, _) = accesses.first().filter(|_| accesses.len() == offsets(&kernel.body, &Size::ZERO).len())?;
    let has_edges = accesses.iter().any(|(_, packets, _)| packets.has_edges);
    let is_fixed = is_fixed_for_a_point(&like.phase, kernel) && is_fixed_for_a_point(&first.extent, kernel);
    let held = |&(inner, packets, offset): &(&Loop, &Packets, Option<i64>)| {
        let offset = offset.filter(|offset| *offset >= 0 && offset % (team * packets.lanes) == 0)?;
        let is_alike = is_fixed && (offset, &packets.phase, &inner.extent) == (0, &like.phase, &first.extent);
        let is_own = !packets.is_serial && packets.lanes == like.lanes && (is_alike || !has_edges);
        let in_packets = turns(inner, packets, team, indices)? * packets.lanes;
        is_own.then(|| offset / team + in_packets + edge_turns(packets, team))
    };
    accesses.iter().try_fold(0, |most: i64, access| Some(most.max(held(access)?)))
}
