//! Writes statements into a stack of open loops, each in the outermost loop where its operands are known.

use rustc_hash::FxHashMap;
use stoker_ir::loops::{Expr, Loop, Reduce, Reg, Stmt};
use stoker_ir::{DType, Size, Sym};

#[derive(Default)]
struct Block {
    stmts: Vec<Stmt>,
    values: FxHashMap<(Expr, DType), Reg>,
    lookups: FxHashMap<(Reg, Size), Sym>,
    reductions: Vec<(Reg, Reduce)>,
}

/// Depth zero is the row, outside all loops.
pub struct Blocks {
    open: Vec<Block>,
    pub regs: Vec<DType>,
    reg_depths: Vec<usize>,
    symbol_depths: FxHashMap<Sym, usize>,
}

impl Blocks {
    pub fn new() -> Blocks {
        Blocks {
            open: vec![Block::default()],
            regs: Vec::new(),
            reg_depths: Vec::new(),
            symbol_depths: FxHashMap::default(),
        }
    }

    pub fn depth(&self) -> usize {
        self.open.len() - 1
    }

    /// All that has been written. Nothing of it is visible to what follows.
    pub fn take(&mut self) -> Vec<Stmt> {
        std::mem::take(&mut self.open[0]).stmts
    }

    pub fn enter(&mut self, var: Sym) {
        self.symbol_depths.insert(var, self.open.len());
        self.open.push(Block::default());
    }

    pub fn leave(&mut self, var: Sym, extent: Size, vector: bool) {
        let block = self.open.pop().expect("a loop is open");
        self.push(Stmt::Loop(Loop { var, extent, vector, reductions: block.reductions, body: block.stmts }));
    }

    pub fn push(&mut self, stmt: Stmt) {
        let depth = self.depth();
        self.open[depth].stmts.push(stmt);
    }

    fn reg(&mut self, dtype: DType, depth: usize) -> Reg {
        self.regs.push(dtype);
        self.reg_depths.push(depth);
        Reg::new(self.regs.len() - 1)
    }

    /// A register that the loop around `depth` reduces into.
    pub fn reduction(&mut self, op: Reduce, dtype: DType, depth: usize) -> Reg {
        let reg = self.reg(dtype, depth - 1);
        self.open[depth].reductions.push((reg, op));
        reg
    }

    fn depth_of(&self, expr: &Expr) -> usize {
        let mut depth = expr.operands().iter().map(|reg| self.reg_depths[reg.index()]).max().unwrap_or(0);
        if let Expr::Index(index) | Expr::Load { index, .. } = expr {
            index.visit_symbols(&mut |sym| depth = depth.max(self.symbol_depths.get(&sym).copied().unwrap_or(0)));
        }
        depth
    }

    pub fn value(&mut self, expr: Expr, dtype: DType) -> Reg {
        let (depth, key) = (self.depth_of(&expr), (expr, dtype));
        if let Some(reg) = self.open[depth].values.get(&key) {
            return *reg;
        }
        let reg = self.reg(dtype, depth);
        self.open[depth].stmts.push(Stmt::Let(reg, key.0.clone()));
        self.open[depth].values.insert(key, reg);
        reg
    }

    /// A load of memory that changes, made here and now.
    pub fn reload(&mut self, load: Expr, dtype: DType) -> Reg {
        let reg = self.reg(dtype, self.depth());
        self.push(Stmt::Let(reg, load));
        reg
    }

    /// Answers this load with a register from here to the end of the current loop.
    pub fn remember(&mut self, load: Expr, value: Reg) {
        let depth = self.depth();
        self.open[depth].values.insert((load, self.regs[value.index()]), value);
    }

    /// The symbol that holds a checked value. It is `fresh`, unless the same check has been made.
    pub fn lookup(&mut self, value: Reg, bound: Size, fresh: Sym) -> Sym {
        let depth = self.reg_depths[value.index()];
        let block = &mut self.open[depth];
        *block.lookups.entry((value, bound.clone())).or_insert_with(|| {
            block.stmts.push(Stmt::Index { var: fresh, value, bound, mask: None });
            self.symbol_depths.insert(fresh, depth);
            fresh
        })
    }
}
