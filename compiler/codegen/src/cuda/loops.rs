//! Loops, and the reductions that run through them.

use stoker_ir::Size;
use stoker_ir::loops::{Expr, Loop, Reg, Stmt, visit_stmts};

use super::accesses::{Accesses, looked_up};
use super::function::{Function, Open, c_type, element_type, has_atomic_add, lanes_may_share};
use super::packets::{LANES, Packets};
use crate::index::Lanes;
use crate::loops::weight;

/// A loop is unrolled up to about this many instructions, which keeps several of its loads in flight.
const UNROLLED_WEIGHT: i64 = 64;
const MOST_COPIES: i64 = 8;

/// Whether a vector loop among these statements accumulates into the register.
fn is_fed_by_lanes(body: &[Stmt], reg: Reg, in_vector: bool) -> bool {
    body.iter().any(|stmt| match stmt {
        Stmt::Accumulate { target, .. } => in_vector && *target == reg,
        Stmt::Loop(inner) => is_fed_by_lanes(&inner.body, reg, in_vector || inner.vector),
        _ => false,
    })
}

impl Function<'_> {
    pub fn write_loop(&mut self, the_loop: &Loop) {
        for &(reg, op) in &the_loop.reductions {
            let dtype = self.kernel.regs[reg.index()];
            let is_spread = self.vector.is_none() && is_fed_by_lanes(&the_loop.body, reg, the_loop.vector);
            self.reductions.insert(reg, Open { op, is_spread });
            self.line(format!("{} {reg} = {};", c_type(dtype), self.expr(&op.identity(dtype), dtype)));
        }
        if the_loop.vector {
            self.write_vector_loop(the_loop);
        } else {
            self.write_serial_loop(the_loop);
        }
        for (reg, op) in &the_loop.reductions {
            if self.reductions[reg].is_spread {
                let (kind, op) = (c_type(self.kernel.regs[reg.index()]), op.combine().name());
                self.line(format!("{reg} = team::reduce<{kind}, op_{op}<{kind}>>({reg});"));
            }
        }
    }

    /// Each turn does `each` iterations.
    fn open_loop(&mut self, the_loop: &Loop, counter: &str, start: &str, step: i64, each: i64) {
        let is_innermost = !the_loop.body.iter().any(|stmt| matches!(stmt, Stmt::Loop(_)));
        let copies = if is_innermost { UNROLLED_WEIGHT / weight(&the_loop.body).max(1) / each } else { 1 };
        // Each packet is several loads in flight already, and much code.
        let most = if each > 1 { 2 } else { MOST_COPIES };
        self.line(format!("#pragma unroll {}", 1 << copies.clamp(1, most).ilog2()));
        let (kind, extent) = (self.indices.c_type(&the_loop.var.into()), self.indices.code(&the_loop.extent));
        self.open(format!("for ({kind} {counter} = {start}; {counter} < {extent}; {counter} += {step})"));
    }

    fn write_serial_loop(&mut self, the_loop: &Loop) {
        // An iteration may follow any other, and so may what comes after the loop.
        self.pending.extend(Accesses::of(&the_loop.body));
        let throughout = self.pending.clone();
        self.open_loop(the_loop, &the_loop.var.to_string(), "0", 1, 1);
        self.block(&the_loop.body);
        self.close();
        self.pending = throughout;
    }

    fn write_vector_loop(&mut self, the_loop: &Loop) {
        let (var, team) = (the_loop.var.to_string(), i64::from(self.geometry.team));
        let lanes = Lanes { var: the_loop.var, count: 1, gathered: looked_up(&the_loop.body) };
        let mut needs_one_thread = false;
        visit_stmts(&the_loop.body, &mut |stmt| {
            if let Stmt::Store { memory, index, add: true, .. } = stmt {
                needs_one_thread |= lanes_may_share(&lanes, index) && !has_atomic_add(self.kernel.dtype_of(*memory));
            }
        });
        self.vector = Some(lanes);
        match Packets::of(the_loop, &self.indices) {
            _ if needs_one_thread => {
                self.open("if (rank == 0)");
                self.open_loop(the_loop, &var, "0", 1, 1);
                self.block(&the_loop.body);
                self.close();
            }
            Some(packets) => {
                self.open_loop(the_loop, "start", &format!("{LANES} * rank"), LANES * team, LANES);
                self.write_packet_turn(the_loop, &packets);
            }
            None => {
                self.open_loop(the_loop, &var, "rank", team, 1);
                self.block(&the_loop.body);
            }
        }
        self.close();
        self.vector = None;
    }

    fn write_packet_turn(&mut self, the_loop: &Loop, packets: &Packets) {
        let (var, body) = (the_loop.var, &the_loop.body);
        let (kind, extent) = (self.indices.c_type(&Size::from(var)), self.indices.code(&the_loop.extent));
        let count = if packets.even { LANES.to_string() } else { format!("op_min<{kind}>({extent} - start, {LANES})") };
        self.line(format!("const i32 count = {count};"));
        self.line(format!("{kind} {var} = start;"));
        let mut stores = Vec::new();
        for position in &packets.packed {
            let (Stmt::Let(_, Expr::Load { memory, index, .. }) | Stmt::Store { memory, index, .. }) = &body[*position]
            else {
                unreachable!("only loads and stores are packed")
            };
            let at = format!("{memory} + {}", self.indices.code(index));
            let is_read = !matches!(body[*position], Stmt::Store { add: false, .. });
            let contents = if is_read { format!("load_packet({at}, count)") } else { "{}".to_owned() };
            self.line(format!("Packet<{}> p{position} = {contents};", element_type(self.kernel.dtype_of(*memory))));
            if matches!(body[*position], Stmt::Store { .. }) {
                stores.push(format!("store_packet({at}, count, p{position});"));
            }
        }
        self.line("#pragma unroll");
        self.open(format!("for (i32 lane = 0; lane < {LANES}; lane++)"));
        self.line("if (lane >= count) continue;");
        self.line(format!("{var} = start + lane;"));
        for (position, stmt) in body.iter().enumerate() {
            let element = format!("p{position}.lanes[lane]");
            match stmt {
                Stmt::Let(reg, _) if packets.packed.contains(&position) => self.define(*reg, &element),
                Stmt::Store { value, add, .. } if packets.packed.contains(&position) => {
                    self.line(self.assignment(&element, *value, *add));
                }
                _ => self.stmt(stmt),
            }
        }
        self.close();
        self.line(format!("{var} = start;"));
        stores.into_iter().for_each(|store| self.line(store));
    }
}
