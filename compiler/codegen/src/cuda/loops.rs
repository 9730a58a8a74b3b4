//! Loops, and the reductions that run through them.

use stoker_ir::Size;
use stoker_ir::loops::{Expr, Loop, Memory, Reg, Stmt, visit_stmts};

use super::accesses::{looked_up, place_of, vector_loops};
use super::function::{Function, Open, c_type, element_type};
use super::homes::{edge_turns, turns};
use super::packets::{FEWEST_LANES, Packets};
use crate::index::Lanes;
use crate::loops::weight;

/// A loop is unrolled up to about this many instructions, which keeps several of its loads in flight.
const UNROLLED_WEIGHT: i64 = 64;
const MOST_COPIES: i64 = 8;
/// A thread loads several turns' packets before it uses any, up to so many turns, bytes and instructions.
const MOST_TURNS_AT_ONCE: i64 = 4;
const MOST_BYTES_AT_ONCE: i64 = 64;
const MOST_WEIGHT_AT_ONCE: i64 = 768;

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

    fn open_loop(&mut self, the_loop: &Loop, start: &str, step: u32) {
        let inner = vector_loops(&the_loop.body);
        let is_innermost = !the_loop.body.iter().any(|stmt| matches!(stmt, Stmt::Loop(_)));
        let copies = match inner[..] {
            _ if is_innermost => UNROLLED_WEIGHT / weight(&the_loop.body).max(1),
            // Each row is only a load or two, as in a sum over columns.
            [row] if self.is_one_packet_each(row) => {
                (UNROLLED_WEIGHT / weight(&row.body).max(1)).min(MOST_TURNS_AT_ONCE)
            }
            _ => 1,
        };
        self.line(format!("#pragma unroll {}", 1 << copies.clamp(1, MOST_COPIES).ilog2()));
        let (var, extent) = (the_loop.var, self.indices.code(&the_loop.extent));
        let kind = self.indices.c_type(&var.into());
        self.open(format!("for ({kind} {var} = {start}; {var} < {extent}; {var} += {step})"));
    }

    /// Of the vector loop that is written next.
    fn is_one_packet_each(&self, row: &Loop) -> bool {
        let packets = &self.geometry.loops[self.loops_written];
        let is_one_turn = turns(row, packets, self.geometry.team.into(), self.indices) == Some(1);
        is_one_turn && packets.lanes > 1 && row.reductions.is_empty()
    }

    /// An index into registers must be a constant, so such a loop is unrolled whole.
    fn open_unrolled(&mut self, counter: &str, count: i64) {
        self.line("#pragma unroll");
        self.open(format!("for (i32 {counter} = 0; {counter} < {count}; {counter}++)"));
    }

    fn write_serial_loop(&mut self, the_loop: &Loop) {
        // An iteration may follow any other, and so may what comes after the loop.
        self.pending.extend(self.shared_accesses(&the_loop.body));
        let throughout = self.pending.clone();
        self.open_loop(the_loop, "0", 1);
        self.block(&the_loop.body);
        self.close();
        self.pending = throughout;
    }

    fn write_vector_loop(&mut self, the_loop: &Loop) {
        let (var, geometry, mut uses_registers) = (the_loop.var, self.geometry, false);
        let (packets, team) = (&geometry.loops[self.loops_written], geometry.team);
        visit_stmts(&the_loop.body, &mut |stmt| {
            uses_registers |= place_of(stmt).is_some_and(|(memory, _)| geometry.is_in_registers(memory));
        });
        self.loops_written += 1;
        self.vector = Some(Lanes { var, count: 1, gathered: looked_up(&the_loop.body) });
        let turns = turns(the_loop, packets, team.into(), self.indices);
        self.open(if packets.is_serial { "if (rank == 0)" } else { "" });
        if packets.lanes > 1 {
            self.write_packets(the_loop, packets, turns, uses_registers);
        } else {
            match turns.filter(|_| uses_registers) {
                Some(turns) => {
                    self.open_unrolled("slot", turns);
                    self.line(format!("const {} {var} = rank + slot * {team};", self.indices.c_type(&var.into())));
                    self.line(format!("if ({var} >= {}) continue;", self.indices.code(&the_loop.extent)));
                }
                None if packets.is_serial => self.open_loop(the_loop, "0", 1),
                None => self.open_loop(the_loop, "rank", team),
            }
            self.block(&the_loop.body);
            self.close();
        }
        self.close();
        self.vector = None;
    }

    fn write_packets(&mut self, the_loop: &Loop, packets: &Packets, turns: Option<i64>, uses_registers: bool) {
        let (Loop { var, extent, body, .. }, lanes, team) = (the_loop, packets.lanes, i64::from(self.geometry.team));
        let (kind, length) = (self.indices.c_type(&Size::from(*var)), self.indices.code(&extent.maximum(&Size::ZERO)));
        let head = match &packets.phase {
            Size::Const(0) => "0".to_owned(),
            phase => format!("op_min<{kind}>(-(u32){} % {lanes}, length)", self.indices.code(phase)),
        };
        self.line(format!("const {kind} length = {length}, head = {head}, packets = (length - head) / {lanes};"));

        let in_memory =
            |at: &usize| place_of(&body[*at]).is_some_and(|(memory, _)| !self.geometry.is_in_registers(memory));
        let moved = Packets { packed: packets.packed.iter().copied().filter(in_memory).collect(), ..packets.clone() };
        let loaded = moved.packed.iter().filter(|at| is_read(&body[**at])).filter_map(|at| place_of(&body[*at]));
        let bytes: i64 = loaded.map(|(memory, _)| self.kernel.dtype_of(memory).bytes() as i64 * lanes).sum();
        let most = (MOST_BYTES_AT_ONCE / bytes.max(1)).min(MOST_WEIGHT_AT_ONCE / (weight(body) * lanes).max(1));
        // Rows that start anywhere take more registers for each turn.
        let most = if packets.has_edges { most.min(MOST_TURNS_AT_ONCE / 2) } else { most };
        let is_long = |all: i64| !uses_registers && all > 4 * MOST_TURNS_AT_ONCE;
        let suits = |at_once: &i64| turns.is_none_or(|all| all % at_once == 0 || is_long(all));
        let at_once = (1..=most.clamp(1, MOST_TURNS_AT_ONCE)).rfind(suits).expect("one turn always suits");
        match turns.filter(|turns| uses_registers || *turns == at_once) {
            Some(turns) => self.open_unrolled("round", turns / at_once),
            None => {
                self.line("#pragma unroll 1");
                self.open(format!("for ({kind} round = 0; round * {} < packets; round++)", at_once * team));
            }
        }
        self.load_packets(the_loop, &moved, at_once);
        self.use_packets(the_loop, &moved, at_once);
        self.close();

        if packets.has_edges {
            self.open_unrolled("turn", edge_turns(packets, team));
            let in_packets = turns.filter(|_| uses_registers).map_or(0, |turns| turns * lanes);
            self.line(format!("const i32 edge = rank + turn * {team}, slot = {in_packets} + turn;"));
            self.line(format!("const {kind} {var} = edge < head ? edge : edge + packets * {lanes};"));
            self.line(format!("if ({var} >= length) continue;"));
            self.block(body);
            self.close();
        }
    }

    /// The loop's variable is then that of the packet's first lane.
    fn open_turns(&mut self, the_loop: &Loop, packets: &Packets, at_once: i64) {
        let (var, kind) = (the_loop.var, self.indices.c_type(&the_loop.var.into()));
        self.open_unrolled("turn", at_once);
        self.line(format!("const {kind} packet = (round * {at_once} + turn) * {} + rank;", self.geometry.team));
        self.line("if (packet >= packets) continue;");
        self.line(format!("const {kind} start = head + packet * {};", packets.lanes));
        self.line(format!("{kind} {var} = start;"));
    }

    /// Its type, and where it lies.
    fn packet(&self, stmt: &Stmt, lanes: i64) -> (String, String) {
        let (memory, index) = place_of(stmt).expect("only loads and stores are packed");
        let kind = format!("Packet<{}, {lanes}>", element_type(self.kernel.dtype_of(memory)));
        (kind, format!("{memory} + {}", self.indices.code(index)))
    }

    fn load_packets(&mut self, the_loop: &Loop, packets: &Packets, at_once: i64) {
        let mut loads = Vec::new();
        for &position in &packets.packed {
            let (kind, at) = self.packet(&the_loop.body[position], packets.lanes);
            self.line(format!("{kind} p{position}[{at_once}];"));
            loads.extend(is_read(&the_loop.body[position]).then(|| format!("p{position}[turn].load({at});")));
        }
        self.open_turns(the_loop, packets, at_once);
        loads.into_iter().for_each(|load| self.line(load));
        self.close();
    }

    fn use_packets(&mut self, the_loop: &Loop, packets: &Packets, at_once: i64) {
        let (Loop { var, body, .. }, lanes) = (the_loop, packets.lanes);
        self.open_turns(the_loop, packets, at_once);
        packets.steady.iter().for_each(|position| self.stmt(&body[*position]));
        self.open_unrolled("lane", lanes);
        self.line(format!("const i32 slot = (round * {at_once} + turn) * {lanes} + lane;"));
        self.line(format!("{var} = start + lane;"));
        for (position, stmt) in body.iter().enumerate().filter(|(position, _)| !packets.steady.contains(position)) {
            let element = format!("p{position}[turn].lanes[lane]");
            match stmt {
                Stmt::Let(reg, _) if packets.packed.contains(&position) => self.define(*reg, &element),
                Stmt::Store { value, add, .. } if packets.packed.contains(&position) => {
                    self.line(self.assignment(&element, *value, *add));
                }
                // Worked out for the first of the four, it is plainly the same for all, and so is what follows from it.
                _ if packets.fourfold.contains(&position) => {
                    self.line(format!("{var} = start + lane / {FEWEST_LANES} * {FEWEST_LANES};"));
                    self.stmt(stmt);
                    self.line(format!("{var} = start + lane;"));
                }
                _ => self.stmt(stmt),
            }
        }
        self.close();
        self.line(format!("{var} = start;"));
        for &position in &packets.packed {
            let Stmt::Store { memory, .. } = body[position] else { continue };
            let store = if matches!(memory, Memory::Buffer(_)) { "store_in_buffer" } else { "store" };
            self.line(format!("p{position}[turn].{store}({});", self.packet(&body[position], lanes).1));
        }
        self.close();
    }
}

fn is_read(stmt: &Stmt) -> bool {
    matches!(stmt, Stmt::Let(_, Expr::Load { .. }) | Stmt::Store { add: true, .. })
}
