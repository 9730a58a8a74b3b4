//! The bytes that a step reads and writes. One that it touches twice counts once, as a cache would have it.

use std::collections::{BTreeMap, BTreeSet};

use stoker_ir::loops::{Expr, Kernel, Memory, Stmt};
use stoker_ir::program::{Step, Window};
use stoker_ir::{Size, Sym};

struct Counter<'a> {
    /// By symbol. Variables are zero.
    firsts: &'a [i64],
    /// The variables in scope, each with its extent and whether it is looked up.
    variables: Vec<(Sym, i64, bool)>,
    seen: BTreeSet<(u32, bool, &'a Size)>,
    /// By buffer and whether it is written: the elements counted, and the highest index.
    touched: BTreeMap<(u32, bool), (i64, i64)>,
}

impl<'a> Counter<'a> {
    fn access(&mut self, memory: Memory, is_written: bool, index: &'a Size) {
        let Memory::Buffer(buffer) = memory else { return };
        let is_gather = self.variables.iter().any(|(var, _, is_looked_up)| *is_looked_up && index.mentions(*var));
        let moving =
            self.variables.iter().filter(|(var, _, looked_up)| !looked_up && (is_gather || index.mentions(*var)));
        let (count, mut lasts) = (moving.map(|(_, extent, _)| extent).product::<i64>(), self.firsts.to_vec());
        self.variables.iter().for_each(|(var, extent, _)| lasts[var.index()] = extent - 1);
        let is_read_back = !is_written && self.touched.contains_key(&(buffer, true));
        if !is_read_back && self.seen.insert((buffer, is_written, index)) {
            let (elements, highest) = self.touched.entry((buffer, is_written)).or_default();
            (*elements, *highest) = (*elements + count, index.eval(&lasts).max(index.eval(self.firsts)).max(*highest));
        }
    }

    fn block(&mut self, body: &'a [Stmt]) {
        let outside = self.variables.len();
        for stmt in body {
            match stmt {
                Stmt::Let(_, Expr::Load { memory, index, .. }) => self.access(*memory, false, index),
                Stmt::Store { memory, index, .. } => self.access(*memory, true, index),
                Stmt::Index { var, bound, .. } => self.variables.push((*var, bound.eval(self.firsts), true)),
                Stmt::Loop(inner) => {
                    self.variables.push((inner.var, inner.extent.eval(self.firsts), false));
                    self.block(&inner.body);
                    self.variables.pop();
                }
                Stmt::Let(..) | Stmt::Check(_) | Stmt::Accumulate { .. } => {}
            }
        }
        self.variables.truncate(outside);
    }
}

pub fn of_kernel(kernel: &Kernel, ints: &[i64]) -> i64 {
    let mut firsts = ints.to_vec();
    firsts.resize(kernel.symbols as usize, 0);
    let variables = kernel.grid.iter().map(|(var, extent)| (*var, extent.eval(ints), false)).collect();
    let mut counter = Counter { firsts: &firsts, variables, seen: BTreeSet::new(), touched: BTreeMap::new() };
    counter.block(&kernel.body);
    let bytes = |((buffer, _), (elements, highest)): ((u32, bool), (i64, i64))| {
        elements.min(highest + 1) * kernel.buffers[buffer as usize].bytes() as i64
    };
    counter.touched.into_iter().map(bytes).sum()
}

/// ATen is taken to read each argument and to write each result once.
pub fn of_call(step: &Step, symbols: &[i64]) -> i64 {
    let (Step::Aten { op, args, results }, mut total) = (step, 0) else { return 0 };
    // Ours run on the host.
    if !op.operator.is_aten() {
        return 0;
    }
    let mut count = |window: &Window| {
        let dims = window.sizes.iter().zip(&window.strides).filter(|(_, stride)| **stride != Size::ZERO);
        total += dims.map(|(size, _)| size.eval(symbols)).product::<i64>() * window.dtype.bytes() as i64;
    };
    args.iter().for_each(|arg| arg.visit_tensors(&mut count));
    results.iter().flatten().for_each(count);
    total
}
