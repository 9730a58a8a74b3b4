//! Tensors that share memory in eager, and of which the graph holds a copy: lazily conjugated or negated views, and
//! the insides of a wrapper that needs a gradient.
//!
//! That is right while nothing can tell. If a write or a result could, the trace starts again and makes no such copy,
//! so that the graph breaks where the view is taken.

use rustc_hash::FxHashSet;

use crate::tape::{StorageId, Tape};
use crate::{Failure, TensorId, unsupported};

#[derive(Default)]
pub struct Copies {
    /// Each with what it was copied from, or `None` for one of the caller's tensors that has no stand-in.
    made: Vec<(StorageId, Option<StorageId>)>,
    pub are_refused: bool,
    pub have_shown: bool,
}

impl Tape {
    pub fn note_copy(&mut self, copy: StorageId, source: Option<StorageId>) -> Result<(), Failure> {
        if self.copies.are_refused && !self.in_backward {
            return unsupported("a conjugated, negated or unwrapped view that is written or kept");
        }
        // A copy of a copy shares memory with the first source too.
        let family = source.map(|source| self.storage(source).family);
        let earlier = self.copies.made.iter().filter(|(earlier, _)| Some(self.storage(*earlier).family) == family);
        let sources: Vec<_> = earlier.map(|(_, source)| *source).chain([source]).collect();
        self.copies.made.extend(sources.into_iter().map(|source| (copy, source)));
        Ok(())
    }

    /// Whether this is such a copy, or the source of one.
    pub fn is_copied(&self, storage: StorageId) -> bool {
        let is_same = |other: StorageId| self.storage(other).family == self.storage(storage).family;
        self.copies.made.iter().any(|(copy, source)| is_same(*copy) || source.is_some_and(is_same))
    }

    pub fn check_write_for_copies(&mut self, storage: StorageId) -> Result<(), Failure> {
        let is_input = self.storage(storage).input.is_some();
        if self.is_copied(storage) || is_input && self.copies.made.iter().any(|(_, source)| source.is_none()) {
            self.copies.have_shown |= !self.in_backward;
            return unsupported("a write to a tensor whose conjugated, negated or unwrapped view is held as a copy");
        }
        Ok(())
    }

    /// Whether the program can reach both a copy and its source, given all the tensors that it can.
    pub fn shows_a_copy(&self, exported: &FxHashSet<TensorId>, callers: impl Iterator<Item = TensorId>) -> bool {
        let reached: FxHashSet<_> = exported.iter().copied().chain(callers).map(|it| self.family_of(it)).collect();
        let is_reached = |storage: StorageId| reached.contains(&self.storage(storage).family);
        self.copies.have_shown
            || self.copies.made.iter().any(|(copy, source)| is_reached(*copy) && source.is_none_or(is_reached))
    }
}
