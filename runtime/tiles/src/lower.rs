//! Turns a kernel into steps on slots of a frame.

use std::collections::{BTreeMap, BTreeSet};

use stoker_ir::loops::{Binary, Expr, Kernel, Loop, Memory, Reduce, Reg, Stmt, Unary, Varying, wrap_int};
use stoker_ir::size::{Atom, Term};
use stoker_ir::{Compare, DType, Size, Sym};

use crate::frame::{Class, Slot};
use crate::memory::Direction;
use crate::primitives::{Call, Primitive};

/// An index in each lane. Sizes are evaluated with the vector loop's variable at the tile's start.
pub enum Address {
    Strided { first: Size, stride: Size },
    Listed(Slot),
}

pub enum Step {
    Call(Call),
    Ramp {
        out: Slot,
        first: Size,
        stride: Size,
    },
    Float(Slot, f64),
    Param(Slot, usize),
    /// `memory` counts buffers, then scratch arrays.
    Transfer {
        register: Slot,
        memory: usize,
        address: Address,
        direction: Direction,
    },
    Check(Slot),
    Bind(Sym, Slot),
    Loop {
        var: Sym,
        extent: Size,
        vector: bool,
        body: Vec<Step>,
    },
}

pub struct Program {
    pub steps: Vec<Step>,
    pub tile: usize,
    pub frame_bytes: usize,
}

struct Lowering<'a> {
    kernel: &'a Kernel,
    program: Program,
    regs: BTreeMap<Reg, Slot>,
    /// The accumulator of each open reduction.
    reductions: BTreeMap<Reg, (Reduce, Slot)>,
    /// Reductions of loops inside a vector loop, whose lanes stay apart.
    per_lane: BTreeSet<Reg>,
    vector_var: Option<Sym>,
    varying: Varying,
    /// Symbols that were bound to a tile.
    listed: BTreeMap<Sym, Slot>,
}

impl Program {
    pub fn new(kernel: &Kernel, tile: usize) -> Program {
        let mut lowering = Lowering {
            kernel,
            program: Program { steps: Vec::new(), tile, frame_bytes: 0 },
            regs: BTreeMap::new(),
            reductions: BTreeMap::new(),
            per_lane: BTreeSet::new(),
            vector_var: None,
            varying: Varying::default(),
            listed: BTreeMap::new(),
        };
        kernel.body.iter().for_each(|stmt| lowering.stmt(stmt));
        lowering.program
    }
}

impl Lowering<'_> {
    fn push(&mut self, step: Step) {
        self.program.steps.push(step);
    }

    fn slot(&mut self, dtype: DType, wide: bool) -> Slot {
        let offset = self.program.frame_bytes / 8;
        self.program.frame_bytes += if wide { self.program.tile * Class::of(dtype).bytes() } else { 8 };
        Slot { offset, dtype, wide }
    }

    fn call_into(&mut self, out: Slot, primitive: Primitive, operands: &[Slot]) -> Slot {
        let operands = std::array::from_fn(|position| *operands.get(position).unwrap_or(&operands[0]));
        self.push(Step::Call(Call { primitive, out, operands }));
        out
    }

    fn shaped(&mut self, slot: Slot, wide: bool) -> Slot {
        if slot.wide || !wide {
            return slot;
        }
        let out = self.slot(slot.dtype, true);
        self.call_into(out, Primitive::Broadcast, &[slot])
    }

    fn call(&mut self, primitive: Primitive, operands: &[Slot], dtype: DType) -> Slot {
        let wide = operands.iter().any(|operand| operand.wide);
        let operands: Vec<Slot> = operands.iter().map(|operand| self.shaped(*operand, wide)).collect();
        let out = self.slot(dtype, wide);
        self.call_into(out, primitive, &operands)
    }

    fn arithmetic(&mut self, primitive: Primitive, operands: &[Slot], dtype: DType) -> Slot {
        let exact = self.call(primitive, operands, dtype);
        let wraps = matches!(dtype, DType::U8 | DType::I8 | DType::I16 | DType::I32);
        if wraps { self.call_into(exact, Primitive::Cast, &[exact]) } else { exact }
    }

    fn binary(&mut self, op: Binary, a: Slot, b: Slot) -> Slot {
        self.arithmetic(Primitive::Binary(op), &[a, b], a.dtype)
    }

    fn compare(&mut self, op: Compare, a: Slot, b: Slot) -> Slot {
        match op {
            Compare::Gt => self.compare(Compare::Lt, b, a),
            Compare::Ge => self.compare(Compare::Le, b, a),
            _ => self.call(Primitive::Compare(op), &[a, b], DType::Bool),
        }
    }

    fn cast(&mut self, value: Slot, to: DType) -> Slot {
        let pair = [value.dtype, to];
        if value.dtype == to {
            value
        } else if pair.iter().any(|dtype| matches!(dtype, DType::F16 | DType::BF16)) && !pair.contains(&DType::F32) {
            let single = self.cast(value, DType::F32);
            self.cast(single, to)
        } else {
            self.call(Primitive::Cast, &[value], to)
        }
    }

    fn is_listed(&self, size: &Size) -> bool {
        self.listed.keys().any(|symbol| size.mentions(*symbol))
    }

    fn strided(&self, index: &Size) -> Option<Address> {
        let mut stride = Size::ZERO;
        if let Some(var) = self.vector_var {
            let unit = Term { factors: vec![Atom::Sym(var)], coefficient: 1 };
            stride = Size::from_terms(index.terms().iter().filter_map(|term| term.divided_by(&unit)));
            if stride.mentions(var) || (index - &stride * var).mentions(var) || self.is_listed(index) {
                return None;
            }
        }
        Some(Address::Strided { first: index.clone(), stride })
    }

    fn index(&mut self, index: &Size) -> Slot {
        if let Some(Address::Strided { first, stride }) = self.strided(index) {
            let out = self.slot(DType::I64, stride != Size::ZERO);
            self.push(Step::Ramp { out, first, stride });
            return out;
        }
        let (plain, others): (Vec<Term>, Vec<Term>) =
            index.terms().into_iter().partition(|term| self.strided(&Size::from_terms([term.clone()])).is_some());
        let mut sum = self.index(&Size::from_terms(plain));
        for term in others {
            let mut product = self.index(&Size::Const(term.coefficient));
            for factor in &term.factors {
                let factor = self.atom(factor);
                product = self.binary(Binary::Mul, product, factor);
            }
            sum = self.binary(Binary::Add, sum, product);
        }
        sum
    }

    fn atom(&mut self, atom: &Atom) -> Slot {
        let (primitive, a, b) = match atom {
            Atom::Sym(symbol) => {
                return self.listed.get(symbol).copied().unwrap_or_else(|| self.index(&(*symbol).into()));
            }
            Atom::FloorDiv(a, b) => (Primitive::FloorDiv, a, b),
            Atom::Mod(a, b) => (Primitive::Modulo, a, b),
            Atom::Min(a, b) => (Primitive::Binary(Binary::Min), a, b),
            Atom::Max(a, b) => (Primitive::Binary(Binary::Max), a, b),
        };
        let operands = [self.index(a), self.index(b)];
        self.call(primitive, &operands, DType::I64)
    }

    fn transfer(&mut self, register: Slot, memory: Memory, index: &Size, direction: Direction) {
        let address = self.strided(index).unwrap_or_else(|| Address::Listed(self.index(index)));
        let memory = match memory {
            Memory::Buffer(position) => position as usize,
            Memory::Scratch(position) => self.kernel.buffers.len() + position as usize,
        };
        self.push(Step::Transfer { register, memory, address, direction });
    }

    fn expr(&mut self, expr: &Expr, dtype: DType) -> Slot {
        let operands: Vec<Slot> = expr.operands().iter().map(|reg| self.regs[reg]).collect();
        match expr {
            Expr::Int(value) => {
                let constant = self.index(&Size::Const(wrap_int(dtype, *value)));
                self.cast(constant, dtype)
            }
            Expr::Float(value) => self.real(|out| Step::Float(out, value.get()), dtype),
            Expr::Param(position) => self.real(|out| Step::Param(out, *position as usize), dtype),
            Expr::Index(index) => self.index(index),
            Expr::Load { memory, index, .. } => {
                let moves = self.vector_var.is_some_and(|var| index.mentions(var)) || self.is_listed(index);
                let out = self.slot(dtype, moves || operands.iter().any(|mask| mask.wide));
                let mask = operands.first().map(|mask| self.shaped(*mask, out.wide));
                self.transfer(out, *memory, index, Direction::Load { mask });
                out
            }
            Expr::Cast(_) => self.cast(operands[0], dtype),
            Expr::Unary(op, _) => self.arithmetic(Primitive::Unary(*op), &operands, dtype),
            Expr::Binary(op, ..) => self.binary(*op, operands[0], operands[1]),
            Expr::Compare(op, ..) => self.compare(*op, operands[0], operands[1]),
            Expr::Select { .. } => self.call(Primitive::Select, &operands, dtype),
        }
    }

    fn real(&mut self, step: impl FnOnce(Slot) -> Step, dtype: DType) -> Slot {
        let out = self.slot(DType::F64, false);
        self.push(step(out));
        self.cast(out, dtype)
    }

    fn bind(&mut self, var: Sym, mut value: Slot, bound: &Size, mask: Option<Slot>) {
        let (zero, bound) = (self.index(&Size::ZERO), self.index(bound));
        let (from_zero, below) = (self.compare(Compare::Le, zero, value), self.compare(Compare::Lt, value, bound));
        let mut allowed = self.binary(Binary::And, from_zero, below);
        if let Some(mask) = mask {
            let off = self.call(Primitive::Unary(Unary::Not), &[mask], DType::Bool);
            allowed = self.binary(Binary::Or, allowed, off);
            value = self.call(Primitive::Select, &[mask, value, zero], DType::I64);
        }
        self.push(Step::Check(allowed));
        if value.wide {
            self.listed.insert(var, value);
        } else {
            self.push(Step::Bind(var, value));
        }
    }

    fn accumulate(&mut self, target: Reg, value: Slot) {
        let (op, accumulator) = self.reductions[&target];
        let mut value = self.cast(value, accumulator.dtype);
        if self.vector_var.is_some() && !self.per_lane.contains(&target) {
            let (tile, out) = (self.shaped(value, true), self.slot(value.dtype, false));
            value = self.call_into(out, Primitive::Fold(op.combine()), &[tile]);
        }
        let next = self.binary(op.combine(), accumulator, value);
        self.call_into(accumulator, Primitive::Copy, &[next]);
    }

    fn write_loop(&mut self, the_loop: &Loop) {
        for &(reg, op) in &the_loop.reductions {
            let dtype = self.kernel.regs[reg.index()];
            let held = if op == Reduce::Sum && dtype == DType::F32 { DType::F64 } else { dtype };
            let identity = self.expr(&op.identity(dtype), held);
            let accumulator = self.shaped(identity, self.varying.reg(reg));
            self.reductions.insert(reg, (op, accumulator));
            if self.vector_var.is_some() {
                self.per_lane.insert(reg);
            }
        }
        let outside =
            (std::mem::take(&mut self.program.steps), self.vector_var, self.varying.clone(), self.listed.clone());
        if the_loop.vector {
            (self.vector_var, self.varying) = (Some(the_loop.var), Varying::of(the_loop));
        }
        the_loop.body.iter().for_each(|stmt| self.stmt(stmt));
        let body = std::mem::take(&mut self.program.steps);
        (self.program.steps, self.vector_var, self.varying, self.listed) = outside;
        self.push(Step::Loop { var: the_loop.var, extent: the_loop.extent.clone(), vector: the_loop.vector, body });
        for (reg, _) in &the_loop.reductions {
            let result = self.cast(self.reductions[reg].1, self.kernel.regs[reg.index()]);
            self.regs.insert(*reg, result);
        }
    }

    fn stmt(&mut self, stmt: &Stmt) {
        match stmt {
            Stmt::Let(reg, expr) => {
                let slot = self.expr(expr, self.kernel.regs[reg.index()]);
                self.regs.insert(*reg, slot);
            }
            Stmt::Index { var, value, bound, mask } => {
                self.bind(*var, self.regs[value], bound, mask.map(|mask| self.regs[&mask]));
            }
            Stmt::Check(reg) => self.push(Step::Check(self.regs[reg])),
            Stmt::Store { memory, index, value, add } => {
                let value = self.shaped(self.regs[value], self.vector_var.is_some());
                self.transfer(value, *memory, index, Direction::Store { add: *add });
            }
            Stmt::Accumulate { target, value } => self.accumulate(*target, self.regs[value]),
            Stmt::Loop(inner) => self.write_loop(inner),
        }
    }
}
