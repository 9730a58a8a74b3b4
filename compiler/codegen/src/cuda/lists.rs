//! The arguments of many launches of one kernel, which so become one launch.
//!
//! The first word counts the entries. Each has the number of its first block, then its arguments but the workspace.

use super::Grid;
use super::forms::MOST_BLOCKS;

/// Every driver takes 4 KiB of parameters. The prelude's `List` has as many.
const WORDS: usize = 512;

pub struct List {
    words: [u64; WORDS],
    used: usize,
    pub blocks: u32,
}

impl List {
    pub fn of(grid: &Grid, arguments: &[u64]) -> List {
        let mut list = List { words: [0; WORDS], used: 1, blocks: 0 };
        assert!(list.push(grid, arguments), "the verifier has seen that one entry fits");
        list
    }

    /// Returns whether there was room.
    pub fn push(&mut self, grid: &Grid, arguments: &[u64]) -> bool {
        let end = self.used + 1 + arguments.len();
        if end > WORDS || i64::from(self.blocks) + i64::from(grid.blocks) > MOST_BLOCKS {
            return false;
        }
        self.words[self.used] = self.blocks.into();
        self.words[self.used + 1..end].copy_from_slice(arguments);
        (self.words[0], self.used, self.blocks) = (self.words[0] + 1, end, self.blocks + grid.blocks);
        true
    }

    /// The kernel's one parameter.
    pub fn words(&self) -> &[u64] {
        &self.words
    }
}
