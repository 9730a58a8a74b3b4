//! Vectorised memory: a thread takes four neighbouring iterations, and moves their elements as one *packet*.
//!
//! Packets are loaded before the four iterations and stored after them, so that must change nothing.

use stoker_ir::Size;
use stoker_ir::loops::{Expr, Loop, Memory, Stmt};

use super::accesses::{Accesses, looked_up};
use super::indices::Indices;
use crate::index::Lanes;

pub const LANES: i64 = 4;

pub struct Packets {
    /// Positions in the loop's body.
    pub packed: Vec<usize>,
    /// Whether every packet is full.
    pub even: bool,
}

impl Packets {
    /// `None` where a thread should take one iteration at a time.
    pub fn of(vector_loop: &Loop, indices: &Indices) -> Option<Packets> {
        let Loop { var, extent, body, .. } = vector_loop;
        let is_short = indices.upper_bound(extent).is_some_and(|extent| extent < 8 * LANES);
        if is_short || body.iter().any(|stmt| matches!(stmt, Stmt::Loop(_))) {
            return None;
        }
        let lanes = Lanes { var: *var, count: LANES, gathered: looked_up(body) };
        let is_dense = |index: &Size| lanes.step(index) == Some(Size::ONE);
        let stores_to = |memory: Memory| {
            body.iter().filter(move |stmt| matches!(stmt, Stmt::Store { memory: own, .. } if *own == memory))
        };
        let stored_before = |position: usize, memory| Accesses::of(&body[..position]).stores(memory);
        let is_read_back = |memory: Memory| {
            let loads = |stmt: &Stmt| matches!(stmt, Stmt::Let(_, Expr::Load { memory: own, .. }) if *own == memory);
            body.iter().rposition(loads).is_some_and(|last| stored_before(last, memory))
        };
        let suits = |position: &usize| match &body[*position] {
            Stmt::Let(_, Expr::Load { memory, index, mask: None }) => {
                is_dense(index) && !stored_before(*position, *memory)
            }
            Stmt::Store { memory, .. } => {
                let alone = stores_to(*memory).count() == 1;
                let may_wait =
                    |stmt| matches!(stmt, &Stmt::Store { ref index, add, .. } if is_dense(index) && (alone || !add));
                stores_to(*memory).all(may_wait) && !is_read_back(*memory)
            }
            _ => false,
        };
        let packed: Vec<usize> = (0..body.len()).filter(suits).collect();
        (!packed.is_empty()).then(|| Packets { packed, even: lanes.aligns(extent) })
    }
}
