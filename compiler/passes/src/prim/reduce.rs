//! Turns a reduction over any dims into folds that read memory in order.
//!
//! How a reduction is split depends on sizes alone, so its result is the same on any number of threads.

use stoker_ir::loops::Reduce;
use stoker_ir::{DType, Size};

use super::layout::dim_order;
use super::{Kind, Tensor};
use crate::index::axis;

/// Reductions over at most this many elements are written out as elementwise operations.
const UNROLLED: i64 = 4;
/// A GPU moves neighbours together only in a loop that has no other inside it.
const UNROLLED_COLUMN: i64 = 8;
/// Below this many elements a reduction is not worth sharing between threads.
const SMALL: i64 = 16 * 1024;
const LONG_COLUMN: i64 = 128;
/// The length into which a longer row is cut.
const CHUNK: i64 = 4096;

impl<'b> Tensor<'b> {
    pub fn sum(self, dims: &[usize]) -> Tensor<'b> {
        self.reduce(Reduce::Sum, dims)
    }

    pub fn mean(self, dims: &[usize]) -> Tensor<'b> {
        self.sum(dims) / &self.count(dims)
    }

    /// A mean that is exact for equal values, as eager's running mean is. Their sum rounds, and a norm magnifies that.
    pub fn centre(self, dims: &[usize]) -> Tensor<'b> {
        let largest = self.reduce(Reduce::Max, dims);
        (largest - self.reduce(Reduce::Min, dims)).equals(0.0).choose(largest, self.mean(dims))
    }

    pub fn count(self, dims: &[usize]) -> Size {
        dims.iter().fold(Size::ONE, |count, dim| count * self.size(*dim))
    }

    pub fn all_dims(self) -> Vec<usize> {
        (0..self.rank()).collect()
    }

    /// The reduced dims stay, with size one.
    pub fn reduce(self, op: Reduce, dims: &[usize]) -> Tensor<'b> {
        let dtype = self.dtype();
        if dtype != dtype.computed_as() || (dtype == DType::Bool && matches!(op, Reduce::Sum | Reduce::Product)) {
            self.builder.refuse();
        }
        if matches!(op, Reduce::Min | Reduce::Max) {
            self.builder.require_positive(&self.count(dims));
        }
        let order = dim_order(&self.pace());
        let mut left: Vec<usize> = dims.iter().copied().filter(|dim| self.size(*dim) != Size::ONE).collect();
        left.sort_by_key(|dim| order.iter().position(|other| other == dim));
        let mut tensor = self;
        while !left.is_empty() {
            let (reduced, done) = tensor.reduce_some(op, &order, &left);
            tensor = reduced;
            left.truncate(left.len() - done);
        }
        tensor
    }

    /// Reduces the last few of `dims`, which are in memory order, and says how many.
    fn reduce_some(self, op: Reduce, order: &[usize], dims: &[usize]) -> (Tensor<'b>, usize) {
        let hint = |dims: &[usize]| self.builder.facts.hint(&self.count(dims));
        let is_columns =
            order.iter().rfind(|dim| self.size(**dim) != Size::ONE).is_some_and(|last| !dims.contains(last));
        let most = if is_columns && self.builder.facts.backend.lanes_are_threads { UNROLLED_COLUMN } else { UNROLLED };
        if let Some(count) = self.count(dims).as_const().filter(|count| (1..=most).contains(count)) {
            return (self.unrolled(op, dims, count), dims.len());
        }
        let order: Vec<usize> = order.iter().copied().filter(|dim| self.size(*dim) != Size::ONE).collect();
        let kept: Vec<usize> = order.iter().copied().filter(|dim| !dims.contains(dim)).collect();
        let trailing = order.iter().rev().take_while(|dim| dims.contains(dim)).count();
        let leading = order.iter().take_while(|dim| dims.contains(dim)).count();
        // One GPU thread would walk down a whole column, however few the columns are.
        let long_columns = self.builder.facts.backend.lanes_are_threads && trailing == 0 && hint(dims) > LONG_COLUMN;
        if hint(&order) <= SMALL && !long_columns {
            return (self.fold(op, &kept, dims), dims.len());
        }
        if trailing == 0 {
            let in_blocks = leading == dims.len()
                && hint(dims) >= 64
                && (long_columns || !self.builder.facts.backend.lanes_are_threads);
            return (if in_blocks { self.in_blocks(op, &kept, dims) } else { self.fold(op, &kept, dims) }, dims.len());
        }
        let enough_results = self.builder.facts.backend.breadth.rows;
        // Rows come first: they fuse with the work around them, and what they leave is small.
        let outer = |count: usize| &order[..order.len() - count];
        let inner = |count: usize| &order[order.len() - count..];
        let whole = trailing == dims.len() && hint(&kept) >= enough_results;
        let long_enough = (1..trailing).find(|count| hint(inner(*count)) >= 256);
        let count = if whole { trailing } else { long_enough.unwrap_or(trailing) };
        if hint(outer(count)) < enough_results && hint(inner(count)) > 2 * CHUNK {
            return (self.in_chunks(op, outer(count), inner(count)), count);
        }
        (self.fold(op, outer(count), inner(count)), count)
    }

    fn unrolled(self, op: Reduce, dims: &[usize], count: i64) -> Tensor<'b> {
        let extents: Vec<Size> = dims.iter().map(|dim| self.size(*dim)).collect();
        let element = |position: i64| {
            let index = self.builder.ranges(&[]).unflatten(&position.into(), &extents);
            dims.iter().zip(index).fold(self, |part, (dim, start)| part.slice(*dim, &start, &Size::ONE, &Size::ONE))
        };
        (1..count).fold(element(0), |total, position| total.binary(op.combine(), element(position)))
    }

    /// This with only the listed dims, in that order. The others have size one.
    fn arranged(self, dims: &[usize]) -> Tensor<'b> {
        let mut index = vec![Size::ZERO; self.rank()];
        dims.iter().enumerate().for_each(|(new, old)| index[*old] = axis(new));
        self.view(dims.iter().map(|dim| self.size(*dim)).collect(), index)
    }

    /// Undoes [`Tensor::arranged`].
    fn restored(self, dims: &[usize], rank: usize) -> Tensor<'b> {
        let mut sizes = vec![Size::ONE; rank];
        dims.iter().enumerate().for_each(|(new, old)| sizes[*old] = self.size(new));
        self.view(sizes, dims.iter().copied().map(axis).collect())
    }

    /// Reduces the last dims, each up to its limit, and drops them.
    pub fn fold_last(self, op: Reduce, limits: Vec<Size>) -> Tensor<'b> {
        let sizes = self.sizes()[..self.rank() - limits.len()].to_vec();
        let pace = self.builder.dense_pace(&sizes, &self.pace()[..sizes.len()]);
        self.builder.computed(Kind::Fold { op, source: self.id, limits }, self.dtype(), sizes, pace)
    }

    fn fold(self, op: Reduce, kept: &[usize], dims: &[usize]) -> Tensor<'b> {
        let limits = dims.iter().map(|dim| self.size(*dim)).collect();
        self.arranged(&[kept, dims].concat()).fold_last(op, limits).restored(kept, self.rank())
    }

    /// Few long rows: reduces chunks of each, then the chunks' results.
    fn in_chunks(self, op: Reduce, kept: &[usize], dims: &[usize]) -> Tensor<'b> {
        let (length, rank, chunk) = (self.count(dims), kept.len(), Size::Const(CHUNK));
        let outer: Vec<Size> = kept.iter().map(|dim| self.size(*dim)).collect();
        let rows = self.arranged(&[kept, dims].concat()).reshape(&[outer.clone(), vec![length.clone()]].concat());
        let sizes = [outer, vec![length.ceil_div(&chunk), chunk.clone()]].concat();
        let index = (0..rank).map(axis).chain([axis(rank) * CHUNK + axis(rank + 1)]).collect();
        let even = length.modulo(&chunk) == Size::ZERO;
        let limit = if even { chunk } else { (length - axis(rank) * CHUNK).minimum(&chunk) };
        let results = rows.view(sizes, index).fold_last(op, vec![limit]);
        results.reduce(op, &[rank]).select(rank, &Size::ZERO).restored(kept, self.rank())
    }

    /// Columns: reduces blocks of rows as they come, then the blocks' results.
    fn in_blocks(self, op: Reduce, kept: &[usize], dims: &[usize]) -> Tensor<'b> {
        let rows = self.count(dims);
        let breadth = self.builder.facts.backend.breadth;
        // The blocks' own results are few, so one more launch should leave no more than a thread can walk down.
        let is_ending =
            matches!(self.node().kind, Kind::Partial { .. }) && self.builder.facts.backend.lanes_are_threads;
        let block = match self.builder.facts.hint(&rows) {
            rows if is_ending => ((rows - 1) / LONG_COLUMN + 1).clamp(8, LONG_COLUMN),
            rows => (rows / breadth.blocks).clamp(8, breadth.longest_block),
        };
        let source = self.arranged(&[dims, kept].concat());
        let sizes = [&[rows.ceil_div(&block.into())], &source.sizes()[dims.len()..]].concat();
        let pace = self.builder.dense_pace(&sizes, &vec![0; sizes.len()]);
        let results = self.builder.computed(Kind::Partial { op, source: source.id, block }, self.dtype(), sizes, pace);
        results.reduce(op, &[0]).select(0, &Size::ZERO).restored(kept, self.rank())
    }
}
