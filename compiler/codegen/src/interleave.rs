//! Runs several vectors through a loop's body side by side.
//!
//! An elementary function is one long chain of dependent instructions, and a processor cannot look far enough
//! ahead to overlap many iterations of it by itself. Other loops wait for memory, and are not worth the build time.

use stoker_ir::DType;
use stoker_ir::loops::{Expr, Loop, Reg, Stmt, Target, Unary, visit_stmts};

use crate::function::{Function, VectorLoop};
use crate::index::Lanes;
use crate::loops::weight;
use crate::values::{Shape, Value};

/// Heavier bodies have parallel work of their own, and would take long to build.
const HEAVIEST: i64 = 96;
/// Each chain is inlined once for each vector, so a kernel of many small loops would take seconds to build.
const MOST_CHAINS: usize = 8;

/// Whether `c/math.c` has it for `f32` as straight-line code.
fn is_long_chain(op: Unary) -> bool {
    matches!(op, Unary::Exp | Unary::Expm1 | Unary::Log | Unary::Log1p | Unary::Tanh | Unary::Erf)
}

impl Function<'_> {
    fn lanes(&mut self) -> &mut VectorLoop {
        self.vector.as_mut().expect("inside a vector loop")
    }

    /// The operation and operand, if the statement is a long chain on a vector.
    fn long_chain(&self, stmt: &Stmt) -> Option<(Reg, Unary, Reg)> {
        let Stmt::Let(reg, Expr::Unary(op, operand)) = *stmt else { return None };
        let varies = self.vector.as_ref()?.varying.reg(operand);
        (is_long_chain(op) && varies && self.kernel.regs[reg.index()] == DType::F32).then_some((reg, op, operand))
    }

    /// Writes a loop over whole groups of vectors, if that pays. Returns whether it leaves nothing before `stop`.
    pub fn write_interleaved(&mut self, the_loop: &Loop, trips: i64, stop: &str) -> bool {
        let Loop { var, body, .. } = the_loop;
        let copies = match self.target {
            Target::Cuda(_) => unreachable!("a GPU gets no vector C"),
            Target::Avx512 | Target::Neon => 4,
            Target::Avx2 | Target::Sse2 => 2,
        };
        let straight = !body.iter().any(|stmt| matches!(stmt, Stmt::Loop(_) | Stmt::Index { .. }));
        let waits = body.iter().any(|stmt| self.long_chain(stmt).is_some());
        if !the_loop.vector || !straight || !waits || trips < copies as i64 || weight(body) > HEAVIEST {
            return false;
        }
        let mut chains = 0;
        visit_stmts(&self.kernel.body, &mut |stmt| {
            chains += usize::from(matches!(stmt, Stmt::Let(_, Expr::Unary(op, _)) if is_long_chain(*op)));
        });
        if chains > MOST_CHAINS {
            return false;
        }
        let group = copies as i64 * self.ops.lanes;
        let ragged = std::mem::take(&mut self.lanes().ragged);
        self.open(&format!("for (; {var} + {group} <= {stop}; {var} += {group})"));
        for stmt in body {
            match self.long_chain(stmt) {
                Some((reg, op, operand)) if self.reg(operand).shape == Shape::Vector => {
                    self.write_chains(reg, op, operand, copies)
                }
                _ => self.for_each_copy(copies, |this| this.block(std::slice::from_ref(stmt))),
            }
        }
        self.close();
        self.lanes().ragged = ragged;
        Lanes { count: group, ..self.lanes().lanes.clone() }.aligns(&the_loop.extent)
    }

    fn for_each_copy(&mut self, copies: usize, mut write: impl FnMut(&mut Self)) {
        for copy in 0..copies {
            self.lanes().copy = copy;
            write(self);
        }
        self.lanes().copy = 0;
    }

    fn write_chains(&mut self, reg: Reg, op: Unary, operand: Reg, copies: usize) {
        let (kind, results) = (self.ops.c_type(DType::F32, true), self.fresh_name("results"));
        let mut arguments = Vec::new();
        self.for_each_copy(copies, |this| {
            arguments.push(format!("{}, {results} + {}", this.reg(operand).code, this.copy()))
        });
        self.line(format!("{kind} {results}[{copies}];"));
        self.line(format!("{}_by{copies}_{kind}({});", op.name(), arguments.join(", ")));
        self.for_each_copy(copies, |this| {
            this.define(reg, Value::new(format!("{results}[{}]", this.copy()), DType::F32, true))
        });
    }
}
