//! How one form of a kernel is laid over blocks and threads.

use stoker_ir::loops::{Kernel, Memory, Stmt, visit_stmts};
use stoker_ir::{DType, Size};

use super::accesses::vector_loops;
use super::homes::{Home, share};
use super::indices::Indices;
use super::packets::{PACKET_BYTES, Packets};

const WARP: i64 = 32;
/// A block of this many threads may use every register, so nothing need spill.
const LARGE_TEAM: i64 = 256;
/// For rows that a smaller team could not keep.
const LARGEST_TEAM: i64 = 512;
/// For a loop of unknown length, in the form that assumes nothing.
const LIKELY_TEAM: i64 = 128;
/// The block in which teams of a warp or less sit side by side.
const SHARED_BLOCK: i64 = 128;
/// With fewer threads than this in all, a GPU has some to spare.
const ENOUGH_THREADS: i64 = 1 << 16;
/// Of the 48 KiB that a block may declare, some is left for reductions.
const SHARED_BYTES: usize = 44 << 10;
/// The registers in which a thread keeps rows: those that leave room for many threads, and the most.
const FEW_REGISTERS: i64 = 16;
const MOST_REGISTERS: i64 = 72;
/// Those of a multiprocessor, which leaves each 64 registers.
const HALF_OF_ALL_THREADS: u32 = 1024;
const FEW_BUFFERS: usize = 8;
/// Each of so many has a multiprocessor to itself.
const FEW_POINTS: i64 = 128;

pub struct Geometry {
    /// The threads that share a point: a power of two.
    pub team: u32,
    /// The threads of a block.
    pub threads: u32,
    /// By vector loop, in order.
    pub loops: Vec<Packets>,
    /// By scratch array.
    pub homes: Vec<Home>,
}

/// Whether it adds rows up in scratch.
pub fn sums_columns(kernel: &Kernel) -> bool {
    let mut found = false;
    visit_stmts(&kernel.body, &mut |stmt| {
        found |= matches!(stmt, Stmt::Store { memory: Memory::Scratch(_), add: true, .. });
    });
    found
}

fn power_of_two(least: i64) -> i64 {
    (least.max(1) as u64).next_power_of_two() as i64
}

/// The most threads that any loop has work for.
fn busy_threads(kernel: &Kernel, loops: &[Packets], indices: &Indices) -> i64 {
    let busy = vector_loops(&kernel.body).into_iter().zip(loops).map(|(inner, packets)| {
        indices.upper_bound(&inner.extent).map_or(LIKELY_TEAM, |extent| (extent + packets.lanes - 1) / packets.lanes)
    });
    power_of_two(busy.max().unwrap_or(1))
}

impl Geometry {
    /// One element at a time, and nothing kept in registers.
    pub fn plain(kernel: &Kernel, indices: &Indices) -> Geometry {
        let loops: Vec<_> = vector_loops(&kernel.body).iter().map(|inner| Packets::single(inner, kernel)).collect();
        let team = busy_threads(kernel, &loops, indices).min(LARGE_TEAM);
        Geometry::new(kernel, indices, loops, team, vec![None; kernel.scratch.len()])
    }

    pub fn with_packets(kernel: &Kernel, indices: &Indices) -> Geometry {
        let (loops, mut reduces) = (Packets::of_each_loop(kernel, indices), false);
        visit_stmts(&kernel.body, &mut |stmt| reduces |= matches!(stmt, Stmt::Accumulate { .. }));
        let busy = busy_threads(kernel, &loops, indices);
        // Several turns for each thread keep more loads in flight, and a single warp reduces with no barrier.
        let mut team = (busy / if reduces { 4 } else { 2 }).max(busy.min(WARP)).min(LARGE_TEAM);
        let points = Size::product(kernel.grid.iter().map(|(_, extent)| extent)).as_const().unwrap_or(ENOUGH_THREADS);
        while team < busy.min(LARGE_TEAM) && points.saturating_mul(team) < ENOUGH_THREADS {
            team *= 2;
        }

        let shares = |team: i64| {
            let arrays = (0..kernel.scratch.len() as u32).map(Memory::Scratch);
            arrays.map(|array| share(array, kernel, &loops, team, indices)).collect::<Vec<_>>()
        };
        let registers = |team: i64| {
            let words = kernel.scratch.iter().map(|(dtype, _)| dtype.bytes().div_ceil(4) as i64);
            words.zip(shares(team)).map(|(words, share)| words * share.unwrap_or(0)).sum::<i64>()
        };
        let is_crowded =
            |team: i64| registers(team) > if team < LARGE_TEAM { FEW_REGISTERS } else { 2 * FEW_REGISTERS };
        while team < busy.min(LARGEST_TEAM) && is_crowded(team) {
            team *= 2;
        }
        let shares = if registers(team) <= MOST_REGISTERS { shares(team) } else { vec![None; kernel.scratch.len()] };
        Geometry::new(kernel, indices, loops, team, shares)
    }

    fn new(kernel: &Kernel, indices: &Indices, loops: Vec<Packets>, team: i64, shares: Vec<Option<i64>>) -> Geometry {
        let (threads, mut room) = (if team > WARP { team } else { SHARED_BLOCK }, SHARED_BYTES);
        let home = |((dtype, length), share): (&(DType, Size), Option<i64>)| {
            let shared = || {
                let length = indices.upper_bound(length)?.max(1);
                let bytes = (length as usize * dtype.bytes()).next_multiple_of(PACKET_BYTES);
                room = room.checked_sub(bytes * (threads / team) as usize)?;
                Some(Home::Shared(length))
            };
            share.map(Home::Registers).or_else(shared).unwrap_or(Home::Workspace)
        };
        let homes = kernel.scratch.iter().zip(shares).map(home).collect();
        Geometry { team: team as u32, threads: threads as u32, loops, homes }
    }

    /// How many blocks the assembler must fit on a multiprocessor. It spills to do that, so a heavy kernel lets it choose.
    pub fn least_blocks(&self, kernel: &Kernel) -> Option<u32> {
        let kept: i64 = self.homes.iter().map(|home| if let Home::Registers(count) = home { *count } else { 0 }).sum();
        let points = Size::product(kernel.grid.iter().map(|(_, extent)| extent)).as_const();
        let is_light = kept <= 2 * FEW_REGISTERS
            && kernel.buffers.len() <= FEW_BUFFERS
            && !kernel.buffers.contains(&DType::F64)
            && self.loops.iter().any(|packets| packets.lanes > 1)
            && !sums_columns(kernel);
        let is_large = points.is_none_or(|points| points > FEW_POINTS);
        if is_large { is_light.then_some(HALF_OF_ALL_THREADS / self.threads) } else { Some(1) }
    }

    pub fn teams(&self) -> u32 {
        self.threads / self.team
    }

    pub fn uses_workspace(&self) -> bool {
        self.homes.contains(&Home::Workspace)
    }

    pub fn is_in_registers(&self, memory: Memory) -> bool {
        matches!(memory, Memory::Scratch(array) if matches!(self.homes[array as usize], Home::Registers(_)))
    }

    /// By buffer, the bytes that its address must be a multiple of.
    pub fn alignments(&self, kernel: &Kernel) -> Vec<usize> {
        let mut alignments = vec![1; kernel.buffers.len()];
        for (inner, packets) in vector_loops(&kernel.body).into_iter().zip(&self.loops) {
            for memory in packets.places(inner) {
                if let Memory::Buffer(position) = memory {
                    let bytes = kernel.dtype_of(memory).bytes() * packets.lanes as usize;
                    alignments[position as usize] = bytes.min(PACKET_BYTES);
                }
            }
        }
        alignments
    }
}
