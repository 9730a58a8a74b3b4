//! How a kernel's grid is laid over blocks and threads. The renderer and the launch both go by this.

use stoker_ir::loops::{Kernel, Stmt, visit_stmts};

use super::indices::Indices;
use super::packets::{LANES, Packets};

const WARP: u32 = 32;
/// A block of this many threads may use every register, so nothing need spill.
const LARGEST_TEAM: u32 = 256;
/// For a loop whose length is known only at the launch.
const LIKELY_TEAM: u32 = 64;
/// The block in which teams of a warp or less sit side by side.
const SHARED_BLOCK: u32 = 128;
/// Of the 48 KiB that a block may declare, some is left for reductions.
const SHARED_BYTES: usize = 44 << 10;
/// Scratch in global memory takes no more than this, unless the GPU would then have too few blocks.
const WORKSPACE_BYTES: usize = 32 << 20;
const ENOUGH_BLOCKS: usize = 256;
pub const MOST_BLOCKS: i64 = i32::MAX as i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The threads that share a point: a power of two.
    pub(super) team: u32,
    /// The threads of a block.
    pub threads: u32,
    /// Whether scratch lies in the workspace, and not in shared memory.
    pub(super) uses_workspace: bool,
}

/// One launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub blocks: u32,
    pub workspace_bytes: usize,
}

impl Geometry {
    pub fn of(kernel: &Kernel) -> Geometry {
        let (indices, mut team) = (Indices::of(kernel), 1);
        visit_stmts(&kernel.body, &mut |stmt| match stmt {
            Stmt::Loop(inner) if inner.vector => {
                let each = if Packets::of(inner, &indices).is_some() { LANES as u32 } else { 1 };
                let busy = indices.upper_bound(&inner.extent).map(|extent| (extent.max(1) as u32).div_ceil(each));
                team = team.max(busy.unwrap_or(LIKELY_TEAM).min(LARGEST_TEAM).next_power_of_two());
            }
            _ => {}
        });
        let threads = if team > WARP { team } else { SHARED_BLOCK };
        let is_fixed = kernel.scratch.iter().all(|(_, length)| length.as_const().is_some());
        let fits = is_fixed && kernel.scratch_bytes(&[]) * (threads / team) as usize <= SHARED_BYTES;
        Geometry { team, threads, uses_workspace: !fits }
    }

    pub(super) fn teams(self) -> u32 {
        self.threads / self.team
    }

    /// For [`Kernel::points`], which must be positive, and [`Kernel::scratch_bytes`].
    pub fn grid(self, points: i64, scratch_bytes: usize) -> Grid {
        let blocks = (points as usize).div_ceil(self.teams() as usize).min(MOST_BLOCKS as usize);
        let per_block = if self.uses_workspace { scratch_bytes * self.teams() as usize } else { 0 };
        let blocks = WORKSPACE_BYTES.checked_div(per_block).map_or(blocks, |fit| blocks.min(fit.max(ENOUGH_BLOCKS)));
        Grid { blocks: blocks as u32, workspace_bytes: blocks * per_block }
    }
}
