//! What statements do to memory, which decides where a team must wait for all its threads.

use std::collections::BTreeSet;

use stoker_ir::Sym;
use stoker_ir::loops::{Expr, Memory, Stmt, visit_stmts};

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
