//! A kernel is built in several *forms*, and a launch takes the first whose assumptions hold.
//!
//! All but the last assume aligned buffers, and sizes that are positive and fit in 32 bits. Some also assume that rows
//! are no longer than a limit, or that sizes are multiples of a power of two. So no thread tests any of that.

use stoker_ir::Size;
use stoker_ir::loops::Kernel;

use super::accesses::vector_loops;
use super::geometry::Geometry;
use super::indices::{Indices, LARGEST_NARROW};
use super::{multiples, squares};

/// Limits on rows of symbolic length. Each fixes a size of team, and how much of a row a thread keeps.
const KEPT_ROWS: [i64; 4] = [256, 1024, 4096, 16384];
const STREAMED_ROWS: [i64; 3] = [128, 1024, LARGEST_NARROW];
/// Scratch in global memory takes no more than this, unless the GPU would then have too few blocks.
const WORKSPACE_BYTES: usize = 32 << 20;
const ENOUGH_BLOCKS: usize = 256;
pub const MOST_BLOCKS: i64 = i32::MAX as i64;

pub struct Form {
    /// Its integer parameters are the launch's, divided by `divisors`.
    pub kernel: Kernel,
    pub divisors: Vec<i64>,
    /// Sizes, each with the most that it may be. `None` in the form that assumes nothing.
    limits: Option<Vec<(Size, i64)>>,
    pub indices: Indices,
    pub geometry: Geometry,
    /// By buffer, in bytes.
    alignments: Vec<usize>,
}

pub struct Forms {
    pub(super) all: Vec<Form>,
}

/// One launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub form: usize,
    /// Whether the form takes its arguments in a [`super::List`].
    pub takes_list: bool,
    pub blocks: u32,
    pub threads: u32,
    pub workspace_bytes: usize,
}

/// The lengths of rows that are known only at the launch.
fn symbolic_lengths(kernel: &Kernel) -> Vec<Size> {
    let extents = vector_loops(&kernel.body).into_iter().map(|inner| &inner.extent);
    let of_parameters = |size: &&Size| size.symbols().last().is_some_and(|last| last.0 < kernel.ints);
    extents.chain(kernel.scratch.iter().map(|(_, length)| length)).filter(of_parameters).cloned().collect()
}

impl Form {
    fn assuming(kernel: Kernel, divisors: Vec<i64>, longest_row: i64) -> Form {
        let extents = || kernel.grid.iter().map(|(_, extent)| extent);
        let counts = extents().cloned().chain([Size::product(extents())]).filter(|count| count.as_const().is_none());
        let rows = symbolic_lengths(&kernel).into_iter().map(|length| (length, longest_row));
        let mut limits: Vec<_> = rows.chain(counts.map(|count| (count, LARGEST_NARROW))).collect();
        limits.sort();
        limits.dedup_by(|later, earlier| later.0 == earlier.0);
        let indices = Indices::narrow(&kernel, limits.clone());
        let geometry = Geometry::with_packets(&kernel, &indices);
        Form { alignments: geometry.alignments(&kernel), kernel, divisors, limits: Some(limits), indices, geometry }
    }

    fn general(kernel: &Kernel) -> Form {
        let (kernel, indices) = (Kernel { is_listed: false, ..kernel.clone() }, Indices::of(kernel));
        let (geometry, divisors) = (Geometry::plain(&kernel, &indices), vec![1; kernel.ints as usize]);
        Form { kernel, divisors, limits: None, indices, geometry, alignments: Vec::new() }
    }

    pub fn is_narrow(&self) -> bool {
        self.limits.is_some()
    }

    /// Its own integer parameters, if its assumptions hold.
    fn admit(&self, addresses: &[u64], ints: &[i64]) -> Option<Vec<i64>> {
        let Some(limits) = &self.limits else { return Some(ints.to_vec()) };
        let is_aligned = addresses.iter().zip(&self.alignments).all(|(at, bytes)| at.is_multiple_of(*bytes as u64));
        let fits = |(int, divisor): (&i64, &i64)| (1..=LARGEST_NARROW).contains(int) && int % divisor == 0;
        if !is_aligned || !ints.iter().zip(&self.divisors).all(fits) {
            return None;
        }
        let own: Vec<i64> = ints.iter().zip(&self.divisors).map(|(int, divisor)| int / divisor).collect();
        limits.iter().all(|(size, most)| size.eval(&own) <= *most).then_some(own)
    }
}

impl Forms {
    pub fn of(kernel: &Kernel) -> Forms {
        let limits: &[i64] = match () {
            _ if symbolic_lengths(kernel).is_empty() => &[LARGEST_NARROW],
            _ if kernel.scratch.is_empty() => &STREAMED_ROWS,
            _ => &KEPT_ROWS,
        };
        let mut all = Vec::new();
        if let Some((tiled, divisors)) = squares::tiled(kernel) {
            all.push(Form::assuming(tiled, divisors, LARGEST_NARROW));
        }
        if let Some((even, divisors)) = multiples::for_packets(kernel).filter(|_| all.is_empty()) {
            all.extend(limits.iter().map(|limit| Form::assuming(even.clone(), divisors.clone(), *limit)));
        }
        // Sizes that miss those forms are the rarer, and get fewer.
        let step = if all.is_empty() { 1 } else { 2 };
        if all.is_empty() || kernel.ints > 0 {
            let ragged = |limit: &i64| Form::assuming(kernel.clone(), vec![1; kernel.ints as usize], *limit);
            all.extend(limits.iter().rev().step_by(step).rev().map(ragged));
        }
        if kernel.ints > 0 || all[0].alignments.iter().any(|bytes| *bytes > 1) {
            all.push(Form::general(kernel));
        }
        Forms { all }
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// `None` if the grid has no points.
    pub fn grid(&self, addresses: &[u64], ints: &[i64]) -> Option<Grid> {
        let admitted = |(number, form): (usize, &Form)| Some((number, form.admit(addresses, ints)?));
        let (form, ints) = self.all.iter().enumerate().find_map(admitted).expect("the last form takes any launch");
        let Form { kernel, geometry, .. } = &self.all[form];
        let teams = geometry.teams() as usize;
        let blocks = (kernel.points(&ints) as usize).div_ceil(teams).min(MOST_BLOCKS as usize);
        let per_block = if geometry.uses_workspace() { kernel.scratch_bytes(&ints) * teams } else { 0 };
        let blocks = WORKSPACE_BYTES.checked_div(per_block).map_or(blocks, |fit| blocks.min(fit.max(ENOUGH_BLOCKS)));
        let (takes_list, threads, workspace_bytes) = (kernel.is_listed, geometry.threads, blocks * per_block);
        (blocks > 0).then_some(Grid { form, takes_list, blocks: blocks as u32, threads, workspace_bytes })
    }

    /// How many of a form's accesses to neighbouring elements of buffers move them one at a time.
    pub fn unpacked_accesses(&self, form: usize) -> usize {
        self.all[form].geometry.loops.iter().map(|packets| packets.unpacked).sum()
    }
}
