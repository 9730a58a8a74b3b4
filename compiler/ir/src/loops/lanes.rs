//! Which values differ between the lanes of a vector loop.

use std::collections::BTreeSet;

use super::{Expr, Loop, Reg, Stmt, visit_stmts};
use crate::{Size, Sym};

/// The registers and symbols that depend on a vector loop's variable. The default, outside any, has none.
#[derive(Clone, Debug, Default)]
pub struct Varying {
    regs: BTreeSet<Reg>,
    symbols: BTreeSet<Sym>,
}

impl Varying {
    pub fn of(vector_loop: &Loop) -> Varying {
        let mut varying = Varying { regs: BTreeSet::new(), symbols: BTreeSet::from([vector_loop.var]) };
        let mut per_lane_reductions = BTreeSet::new();
        visit_stmts(&vector_loop.body, &mut |stmt| match stmt {
            Stmt::Let(reg, expr) => {
                let indexed = matches!(expr, Expr::Index(index) | Expr::Load { index, .. } if varying.size(index));
                if indexed || expr.operands().into_iter().any(|operand| varying.reg(operand)) {
                    varying.regs.insert(*reg);
                }
            }
            Stmt::Index { var, value, bound, mask } => {
                if varying.reg(*value) || varying.size(bound) || mask.is_some_and(|mask| varying.reg(mask)) {
                    varying.symbols.insert(*var);
                }
            }
            Stmt::Accumulate { target, value } => {
                if per_lane_reductions.contains(target) && varying.reg(*value) {
                    varying.regs.insert(*target);
                }
            }
            Stmt::Loop(inner) => per_lane_reductions.extend(inner.reductions.iter().map(|(reg, _)| *reg)),
            Stmt::Check(_) | Stmt::Store { .. } => {}
        });
        varying
    }

    pub fn reg(&self, reg: Reg) -> bool {
        self.regs.contains(&reg)
    }

    pub fn symbol(&self, symbol: Sym) -> bool {
        self.symbols.contains(&symbol)
    }

    pub fn size(&self, size: &Size) -> bool {
        self.symbols.iter().any(|symbol| size.mentions(*symbol))
    }
}
