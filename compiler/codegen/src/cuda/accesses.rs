//! What statements do to memory, which decides where a team must wait for all its threads.

use std::collections::BTreeSet;

use stoker_ir::loops::{Expr, Kernel, Loop, Memory, Stmt, visit_stmts};
use stoker_ir::{Size, Sym};

#[derive(Clone, Default)]
pub struct Accesses {
    loaded: Vec<Memory>,
    stored: Vec<Memory>,
}

impl Accesses {
    pub fn of(body: &[Stmt]) -> Accesses {
        let mut accesses = Accesses::default();
        visit_stmts(body, &mut |stmt| match stmt {
            Stmt::Let(_, Expr::Load { memory, .. }) => accesses.loaded.push(*memory),
            Stmt::Store { memory, .. } => accesses.stored.push(*memory),
            _ => {}
        });
        accesses
    }

    pub fn stores(&self, memory: Memory) -> bool {
        self.stored.contains(&memory)
    }

    pub fn reads_what_it_stores(&self) -> bool {
        self.loaded.iter().any(|memory| self.stores(*memory))
    }

    pub fn without(mut self, ignored: &[Memory]) -> Accesses {
        self.loaded.retain(|memory| !ignored.contains(memory));
        self.stored.retain(|memory| !ignored.contains(memory));
        self
    }

    /// Whether the result could depend on which of the two comes first.
    pub fn conflict_with(&self, other: &Accesses) -> bool {
        let overwrites = |a: &Accesses, b: &Accesses| b.loaded.iter().chain(&b.stored).any(|memory| a.stores(*memory));
        overwrites(self, other) || overwrites(other, self)
    }

    pub fn extend(&mut self, other: Accesses) {
        self.loaded.extend(other.loaded);
        self.stored.extend(other.stored);
    }
}

pub fn place_of(stmt: &Stmt) -> Option<(Memory, &Size)> {
    match stmt {
        Stmt::Let(_, Expr::Load { memory, index, .. }) | Stmt::Store { memory, index, .. } => Some((*memory, index)),
        _ => None,
    }
}

pub fn vector_loops(body: &[Stmt]) -> Vec<&Loop> {
    let mut loops = Vec::new();
    visit_stmts(body, &mut |stmt| match stmt {
        Stmt::Loop(inner) if inner.vector => loops.push(inner),
        _ => {}
    });
    loops
}

/// The buffers that a loop over rows fills, a row at each turn, and that nothing else touches. They need no barrier.
pub fn filled_row_by_row(kernel: &Kernel) -> Vec<Memory> {
    let (all, mut filled) = (Accesses::of(&kernel.body), Vec::new());
    let is_alone = |memory: Memory| all.loaded.iter().chain(&all.stored).filter(|other| **other == memory).count() == 1;
    for stmt in &kernel.body {
        let Stmt::Loop(rows @ Loop { vector: false, .. }) = stmt else { continue };
        for stmt in &rows.body {
            match stmt {
                // One thread makes all of these stores.
                Stmt::Store { memory, .. } => filled.push(*memory),
                Stmt::Loop(row @ Loop { vector: true, extent, .. }) if !extent.mentions(rows.var) => {
                    let own = looked_up(&rows.body);
                    let is_rows_own = |(_, index): &(Memory, &Size)| {
                        let moving = |sym: &Sym| own.contains(sym) || [rows.var, row.var].contains(sym);
                        !(*index - extent * rows.var - row.var).symbols().iter().chain(&extent.symbols()).any(moving)
                    };
                    filled.extend(row.body.iter().filter_map(place_of).filter(is_rows_own).map(|(memory, _)| memory));
                }
                _ => {}
            }
        }
    }
    filled.retain(|memory| matches!(memory, Memory::Buffer(_)) && is_alone(*memory));
    filled
}

/// The symbols that these statements take from data.
pub fn looked_up(body: &[Stmt]) -> BTreeSet<Sym> {
    let mut symbols = BTreeSet::new();
    visit_stmts(body, &mut |stmt| {
        if let Stmt::Index { var, .. } = stmt {
            symbols.insert(*var);
        }
    });
    symbols
}
