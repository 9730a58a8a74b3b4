//! Loops, and the reductions that run through them.
//!
//! Each loop keeps its own partial result for every reduction that it feeds, and hands it outwards when it
//! ends. So a sum is a tree as deep as its loops, and a long loop adds two more levels of its own. The tree is the
//! same whether an extent is a constant or a symbol, so that a resumed run, whose sizes are static again, repeats.
//!
//! A vector loop needs no second body for its end. Where its extent may not fill the last vector, the mask `tail` guards it.

use std::collections::BTreeSet;

use stoker_ir::loops::{Binary, Expr, Loop, Reduce, Reg, Stmt, Unary, Varying, visit_stmts};

use crate::function::{Function, VectorLoop};
use crate::index::{Lanes, upper_bound};
use crate::target::register_bits;
use crate::values::{Ops, Value};

/// How many values one level of a long sum takes in before it passes them on.
const CASCADE: i64 = 64;
/// A loop of up to this many iterations uses one accumulator.
const FEW_TRIPS: i64 = 15;
/// A serial loop is unrolled if that gives no more than this many operations.
const UNROLLED_WEIGHT: i64 = 96;

#[derive(Clone)]
pub struct Partial {
    target: Reg,
    op: Reduce,
    /// Taken in turn, so that one iteration need not wait for the last. Values go into the first.
    accumulators: Vec<Value>,
    /// The two upper levels of a long sum.
    levels: Option<[Value; 2]>,
}

/// Roughly the instructions in one pass through the statements.
pub fn weight(body: &[Stmt]) -> i64 {
    let of = |stmt: &Stmt| match stmt {
        Stmt::Let(_, Expr::Int(_) | Expr::Float(_) | Expr::Param(_)) => 0,
        Stmt::Let(_, Expr::Unary(Unary::Neg | Unary::Abs | Unary::Not, _)) => 1,
        Stmt::Let(_, Expr::Unary(..) | Expr::Binary(Binary::Pow | Binary::Rem | Binary::Philox, ..)) => 16,
        Stmt::Loop(inner) => weight(&inner.body).saturating_mul(inner.extent.as_const().unwrap_or(i64::MAX).max(1)),
        _ => 1,
    };
    body.iter().map(of).fold(0, i64::saturating_add)
}

impl Function<'_> {
    pub fn write_loop(&mut self, the_loop: &Loop) {
        if !the_loop.vector {
            return self.write_iterations(the_loop);
        }
        let (start, full_width) = (self.text.len(), register_bits(self.target) as i64 / 32);
        for count in [full_width, full_width / 2] {
            self.text.truncate(start);
            self.ops = Ops::new(count);
            let lanes = Lanes { var: the_loop.var, count, gathered: BTreeSet::new() };
            let ragged = !lanes.aligns(&the_loop.extent);
            self.vector = Some(VectorLoop {
                lanes,
                varying: Varying::of(the_loop),
                ragged,
                depth: self.partials.len() + 1,
                copy: 0,
            });
            self.write_iterations(the_loop);
            if !self.ops.used_64_bits.get() {
                break;
            }
        }
        self.vector = None;
    }

    pub fn accumulate(&mut self, target: Reg, value: &Value) {
        let partials = self.partials.last().expect("a loop encloses each accumulation");
        let partial = partials.iter().find(|partial| partial.target == target).expect("found when the loop began");
        let (op, accumulator) = (partial.op, partial.accumulators[0].clone());
        // Deeper loops keep their lanes apart, so only the vector loop itself need drop those past the end.
        let in_vector_loop = self.vector.as_ref().is_some_and(|vector| vector.depth == self.partials.len());
        let value = match self.active(None).filter(|_| in_vector_loop) {
            Some(tail) => self.ops.select(&tail, value, &self.identity(op, target)),
            None => value.clone(),
        };
        self.assign(&accumulator, &self.ops.binary(op.combine(), &accumulator, &value));
    }

    fn identity(&self, op: Reduce, target: Reg) -> Value {
        let dtype = self.kernel.regs[target.index()];
        match op.identity(dtype) {
            Expr::Float(value) => self.ops.float(value.get(), dtype),
            Expr::Int(value) => Value::int(value, dtype),
            _ => unreachable!("an identity is a constant"),
        }
    }

    /// The reductions that the loop owns or feeds, each with whether it has a partial result in every lane.
    fn reductions_through(&self, the_loop: &Loop) -> Vec<(Reg, Reduce, bool)> {
        let mut fed = BTreeSet::new();
        visit_stmts(&the_loop.body, &mut |stmt| {
            if let Stmt::Accumulate { target, .. } = stmt {
                fed.insert(*target);
            }
        });
        let varies = |reg| self.vector.as_ref().is_some_and(|vector| vector.varying.reg(reg));
        let owned = the_loop.reductions.iter().map(|&(reg, op)| (reg, op, varies(reg)));
        let outer = self.partials.last().into_iter().flatten().filter(|partial| fed.contains(&partial.target));
        let inherited = outer.map(|partial| (partial.target, partial.op, partial.accumulators[0].varies()));
        owned.chain(inherited).map(|(reg, op, varies)| (reg, op, varies || the_loop.vector)).collect()
    }

    fn start_partials(&mut self, the_loop: &Loop, trips: i64) -> Vec<Partial> {
        let independent_chains = match weight(&the_loop.body) {
            _ if trips <= FEW_TRIPS => 1,
            ..=3 => 4,
            4..=12 => 2,
            _ => 1,
        };
        let mut partials = Vec::new();
        for (target, op, vector) in self.reductions_through(the_loop) {
            let identity = self.identity(op, target);
            let is_float = identity.dtype.is_float();
            let chains = if is_float { independent_chains } else { 1 };
            let accumulators = (0..chains).map(|_| self.temporary("partial", &identity, vector)).collect();
            let cascades = is_float && op == Reduce::Sum && trips > CASCADE;
            let levels = cascades.then(|| ["block", "total"].map(|name| self.temporary(name, &identity, vector)));
            partials.push(Partial { target, op, accumulators, levels });
        }
        partials
    }

    fn combined(&self, op: Reduce, values: &[Value]) -> Value {
        match values.split_at(values.len() / 2) {
            ([], [only]) => only.clone(),
            (front, back) => self.ops.binary(op.combine(), &self.combined(op, front), &self.combined(op, back)),
        }
    }

    /// Adds `sources` into `sum`, and clears them.
    fn pass_on(&mut self, sources: &[Value], sum: &Value) {
        self.assign(sum, &self.ops.binary(Binary::Add, sum, &self.combined(Reduce::Sum, sources)));
        for source in sources {
            self.assign(source, &self.ops.constant(0, source.dtype));
        }
    }

    /// Moving the accumulators along costs next to nothing, and saves unrolling the body.
    fn rotate(&mut self, accumulators: &[Value]) {
        let [first, .., last] = accumulators else { return };
        let newest = self.temporary("newest", first, first.varies());
        for pair in accumulators.windows(2) {
            self.assign(&pair[0], &pair[1]);
        }
        self.assign(last, &newest);
    }

    fn write_iterations(&mut self, the_loop: &Loop) {
        let (var, step) = (the_loop.var, if the_loop.vector { self.ops.lanes } else { 1 });
        let trips = upper_bound(&the_loop.extent).map_or(i64::MAX, |bound| bound.saturating_add(step - 1) / step);
        let partials = self.start_partials(the_loop, trips);
        let extent = self.fresh_name("extent");
        self.line(format!("const i64 {extent} = {};", self.index(&the_loop.extent)));

        let cascades = partials.iter().any(|partial| partial.levels.is_some());
        self.open("");
        self.line(format!("i64 {var} = 0;"));
        let stop = if cascades { self.fresh_name("stop") } else { extent.clone() };
        if cascades {
            self.open(&format!("while ({var} < {extent})"));
            self.line(format!("const i64 {stop} = min_i64({var} + {}, {extent});", CASCADE * step));
        }
        self.partials.push(partials.clone());
        if !self.write_interleaved(the_loop, trips, &stop) {
            let short = the_loop.extent.as_const().is_some() && (2..=9).contains(&trips);
            if !the_loop.vector && short && weight(&the_loop.body) <= UNROLLED_WEIGHT / trips {
                self.line(format!("#pragma GCC unroll {trips}"));
            }
            self.open(&format!("for (; {var} < {stop}; {var} += {step})"));
            if the_loop.vector && self.active(None).is_some() {
                self.line(format!("const i32 whole = {extent} - {var} >= {step};"));
                self.line(format!("const maskx{step} tail = first_maskx{step}({extent} - {var});"));
            }
            self.block(&the_loop.body);
            if partials.iter().any(|partial| partial.accumulators.len() > 1) {
                self.open(&format!("if (__builtin_expect({extent} > {}, 1))", FEW_TRIPS * step));
                partials.iter().for_each(|partial| self.rotate(&partial.accumulators));
                self.close();
            }
            self.close();
        }
        self.partials.pop();

        if cascades {
            let long_sums = || partials.iter().filter_map(|partial| Some((partial, partial.levels.as_ref()?)));
            long_sums().for_each(|(partial, [block, _])| self.pass_on(&partial.accumulators, block));
            self.open(&format!("if ({var} % {} == 0)", CASCADE * CASCADE * step));
            long_sums().for_each(|(_, [block, total])| self.pass_on(std::slice::from_ref(block), total));
            self.close();
            self.close();
        }
        self.close();
        partials.iter().for_each(|partial| self.finish(the_loop, partial));
    }

    fn finish(&mut self, the_loop: &Loop, partial: &Partial) {
        let parts = partial.levels.as_ref().map_or(partial.accumulators.as_slice(), |levels| levels);
        let total = self.combined(partial.op, parts);
        let total = if the_loop.vector { self.ops.fold(partial.op, &total) } else { total };
        if the_loop.reductions.iter().any(|(reg, _)| *reg == partial.target) {
            self.define(partial.target, total);
        } else {
            self.accumulate(partial.target, &total);
        }
    }
}
