//! Attention and its gradients, for one block of queries at a time.
//!
//! A block's scores against all the keys stay in its thread's cache. Each row is whole there, so the softmax needs no
//! rescaling, and the backward computes it again from the operands alone.

mod backward;
mod bands;
mod forward;
mod lanes;
pub(crate) mod routines;
mod scoring;

use std::ops::Range;

use crate::{Kernels, Matrix, Pool};

/// Heads are counted along this many dims, such as batch, key head and the query heads that share it.
pub const HEAD_DIMS: usize = 4;
/// The most queries in a block.
const BLOCK_ROWS: usize = 96;
/// Multiplications that pay for waking a thread.
const WORK_PER_THREAD: usize = 256 << 10;

/// A matrix for each head. Strides count elements.
#[derive(Clone, Copy, Debug)]
pub struct PerHead<T> {
    pub data: *mut T,
    pub heads: [isize; HEAD_DIMS],
    pub row: isize,
    pub column: isize,
}

type Head = [usize; HEAD_DIMS];

impl<T> PerHead<T> {
    fn at(&self, head: Head, row: usize, column: usize) -> *mut T {
        let start: isize = head.iter().zip(self.heads).map(|(position, stride)| *position as isize * stride).sum();
        self.data.wrapping_offset(start + row as isize * self.row + column as isize * self.column)
    }
}

impl PerHead<f32> {
    fn matrix(&self, head: Head, row: usize) -> Matrix {
        Matrix { data: self.at(head, row, 0), batch: 0, row: self.row, column: self.column }
    }
}

/// Which of torch's softmaxes to follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Softmax {
    /// A row whose scores are all `-inf` gives NaN.
    Plain,
    /// Such a row gives zeros.
    Safe,
    /// As `Safe`, but the backward's weights are `exp(score - logsumexp)`, where a huge mask swallows the sum.
    Flash,
}

/// `output = dropout(softmax(scale * query @ key.T + bias)) @ value`, for each head. Any size may be zero.
///
/// The masks have a row for each query and a column for each key. They, and all that is written, have unit column
/// stride. Other strides may be anything.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub heads: [usize; HEAD_DIMS],
    pub queries: usize,
    pub keys: usize,
    /// Of each query and key.
    pub width: usize,
    pub value_width: usize,
    pub query: PerHead<f32>,
    pub key: PerHead<f32>,
    pub value: PerHead<f32>,
    /// The forward writes it. For the backward it holds the output's gradient.
    pub output: PerHead<f32>,
    pub scale: f32,
    pub bias: Option<PerHead<f32>>,
    /// Where this is zero the score is the bias alone, and passes no gradient back.
    pub shown: Option<PerHead<u8>>,
    /// Each query sees only the keys up to its own position.
    pub causal: bool,
    pub softmax: Softmax,
    /// Dropout multiplies a weight by zero where this is zero, and elsewhere by `kept_scale`.
    pub kept: Option<PerHead<u8>>,
    pub kept_scale: f32,
}

/// Where a gradient goes. Each head has its own, even if heads share the operand.
#[derive(Clone, Copy, Debug)]
pub struct Gradient {
    pub target: PerHead<f32>,
    /// The true gradient has the attention's `scale` here for queries and keys, and one for values.
    pub scale: f32,
}

// SAFETY: it is only addresses. Each thread writes its own rows or heads.
unsafe impl<T> Sync for PerHead<T> {}

impl Attention {
    fn head_count(&self) -> usize {
        self.heads.iter().product()
    }

    fn head(&self, mut number: usize) -> Head {
        let mut head = [0; HEAD_DIMS];
        for dim in (0..HEAD_DIMS).rev().filter(|dim| self.heads[*dim] > 1) {
            (head[dim], number) = (number % self.heads[dim], number / self.heads[dim]);
        }
        head
    }

    fn block_rows(&self) -> usize {
        crate::even_length(self.queries, BLOCK_ROWS, routines::GRAIN).min(self.queries.max(1))
    }

    fn block_count(&self) -> usize {
        self.queries.div_ceil(self.block_rows())
    }

    /// Parts take blocks in turn, since later ones cost more under a causal mask.
    fn blocks(&self, part: usize, parts: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        crate::pieces(self.queries, self.block_rows()).skip(part).step_by(parts)
    }

    fn threads(&self, pool: Pool<'_>) -> usize {
        /// With few queries the time goes on reading keys and values.
        const FEWEST_ROWS: usize = 6;
        let scores = self.head_count().saturating_mul(self.queries.max(FEWEST_ROWS) * self.keys);
        pool.threads.min(scores.saturating_mul(self.width + self.value_width) / WORK_PER_THREAD).max(1)
    }
}

/// Gives each thread a run of the tasks.
fn share(pool: Pool<'_>, threads: usize, tasks: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
    match threads.min(tasks) {
        0 => {}
        1 => work(0..tasks),
        threads => (pool.run)(threads, &|thread| work(tasks * thread / threads..tasks * (thread + 1) / threads)),
    }
}

impl Kernels {
    /// # Safety
    /// Every element of each tensor must be valid, and the output must overlap neither itself nor the others.
    pub unsafe fn attend(&self, attention: &Attention, pool: Pool<'_>) {
        // SAFETY: the caller's promises are passed on.
        unsafe { forward::run(self, attention, pool) }
    }

    /// Writes the gradients of the query, the key and the value.
    ///
    /// # Safety
    /// Every element of each tensor must be valid, and a gradient must overlap neither itself nor the others.
    pub unsafe fn attend_backward(&self, attention: &Attention, gradients: &[Option<Gradient>; 3], pool: Pool<'_>) {
        // SAFETY: the caller's promises are passed on.
        unsafe { backward::run(self, attention, gradients, pool) }
    }
}
