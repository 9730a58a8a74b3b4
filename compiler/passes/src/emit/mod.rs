//! Writes a group of stages as one kernel.

mod blocks;
mod canonical;
mod passes;

use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::loops::{Expr, Kernel, Loop, Memory, Reduce, Reg, Stmt};
use stoker_ir::{DType, Real, Size, Sym};

use self::blocks::Blocks;
use self::passes::Pass;
use crate::facts::Facts;
use crate::fuse::epilogue::elements_per_point;
use crate::fuse::rows::{Grid, row_length};
use crate::fuse::stage::{Op, ROW, Sink, Stage};
use crate::index::{axis, axis_number, axis_sym};
use crate::prim::{Id, Kind, Map, Prims, Scalar};

/// Axes of the kernel as a whole, far above those of any stage: its grid, and the row within a block of rows.
const OUTER: usize = 1 << 20;
const TILE: usize = OUTER + 1;
const IN_BLOCK: usize = OUTER + 2;
const FIRST_LOOKUP: usize = OUTER + 3;
const LONGEST_KEPT: i64 = 8192;

/// A kernel with what its launch needs.
pub struct Fused {
    pub kernel: Kernel,
    /// Nodes, each with an offset into its memory.
    pub buffers: Vec<(Id, Size)>,
    /// Positions in `buffers`, each with its number of elements if those are `F32`.
    pub written: Vec<(usize, Option<Size>)>,
    /// For each of `buffers` that it could read as an epilogue, the elements that each grid point reads. Likewise
    /// for those that it writes in order.
    pub runs: Vec<Option<Size>>,
    pub ints: Vec<Size>,
    pub reals: Vec<Real>,
    pub work: Size,
    /// That of its one loop, if it has one row and no other loop.
    pub length: Option<Size>,
    /// The nodes of the ATen graph that it computes, in order.
    pub origins: Vec<usize>,
}

/// Nodes that are not `stored` get only a row of scratch.
pub fn emit(members: &[&Stage], grid: &Grid, stored: &FxHashSet<Id>, prims: &Prims, facts: &Facts) -> Fused {
    let block = members.iter().find_map(|stage| match stage.sink {
        Sink::Partial { block, .. } => Some(block),
        _ => None,
    });
    let mut emitter = Emitter {
        prims,
        grid,
        stored,
        block,
        keeps_partials: facts.backend.lanes_are_threads,
        kept: if facts.backend.lanes_are_threads { worth_keeping(members, grid, stored, prims) } else { Vec::new() },
        blocks: Blocks::new(),
        kernel: Kernel::default(),
        memories: FxHashMap::default(),
        partials: FxHashMap::default(),
        buffers: Vec::new(),
        reals: Vec::new(),
        lookups: FxHashMap::default(),
        lookups_made: 0,
    };
    let passes = passes::arrange(members, &grid.rows, prims, facts);
    emitter.kernel.body = emitter.body(&passes);
    emitter.kernel.regs = emitter.blocks.regs;
    let points = block.map_or_else(|| grid.rows.clone(), |block| grid.rows.ceil_div(&block.into()));
    emitter.kernel.grid.push((axis_sym(OUTER), points));
    if let Some((length, tile)) = &grid.tiles {
        emitter.kernel.grid.push((axis_sym(TILE), length.ceil_div(&Size::Const(*tile))));
    }
    let mut origins: Vec<usize> = members.iter().flat_map(|stage| stage.origins.iter().copied()).collect();
    origins.sort_unstable();
    let (kernel, offsets, ints) = canonical::canonical(emitter.kernel, facts);
    let is_written = |(_, node): &(usize, &Id)| members.iter().any(|stage| stage.node == **node);
    let floats = |node: Id| (prims[node].dtype == DType::F32).then(|| Size::product(&prims[node].sizes));
    Fused {
        written: emitter.buffers.iter().enumerate().filter(is_written).map(|(at, node)| (at, floats(*node))).collect(),
        runs: emitter.buffers.iter().map(|node| elements_per_point(*node, members, grid, prims, facts)).collect(),
        kernel: Kernel { reals: emitter.reals.len() as u32, ..kernel },
        buffers: emitter.buffers.into_iter().zip(offsets).collect(),
        ints,
        reals: emitter.reals,
        work: members.iter().fold(Size::ZERO, |work, stage| work + stage.work()),
        length: match &passes[..] {
            [Pass { loops, .. }] if grid.rows == Size::ONE && loops.len() == 1 => Some(loops[0].clone()),
            _ => None,
        },
        origins,
    }
}

/// The stored nodes of which a later stage reads the row again, if that is short enough for a GPU's registers.
fn worth_keeping(members: &[&Stage], grid: &Grid, stored: &FxHashSet<Id>, prims: &Prims) -> Vec<Id> {
    let is_read = |node: &Id| members.iter().flat_map(|stage| stage.loads()).any(|(root, ..)| root == *node);
    let is_short = |node: &Id| matches!(row_length(prims, *node, &grid.rows), Some(Size::Const(2..=LONGEST_KEPT)));
    let is_plain = |node: &Id| matches!(prims[*node].kind, Kind::Map(..) | Kind::Copy(_)) && grid.tiles.is_none();
    let nodes = members.iter().map(|stage| stage.node);
    nodes.filter(|node| stored.contains(node) && is_plain(node) && is_read(node) && is_short(node)).collect()
}

/// How much of `length` the part with this number has, where each but the last has `part`.
fn part_length(length: &Size, part: i64, number: usize) -> Size {
    let even = length.modulo(&part.into()) == Size::ZERO;
    if even { part.into() } else { (length - axis(number) * part).minimum(&part.into()) }
}

struct Emitter<'a> {
    prims: &'a Prims,
    grid: &'a Grid,
    stored: &'a FxHashSet<Id>,
    /// The rows that one point of the grid does, if some stage accumulates them.
    block: Option<i64>,
    /// Whether they add up in scratch, which a GPU keeps in registers, and are stored only at the end.
    keeps_partials: bool,
    /// Stored nodes that go to scratch too, and are read from there.
    kept: Vec<Id>,
    blocks: Blocks,
    kernel: Kernel,
    /// By node, type, and whether it is a buffer.
    memories: FxHashMap<(Id, DType, bool), Memory>,
    partials: FxHashMap<Id, Memory>,
    buffers: Vec<Id>,
    reals: Vec<Real>,
    /// The symbols of the current stage's lookups, by their axes.
    lookups: FxHashMap<usize, Sym>,
    lookups_made: usize,
}

impl Emitter<'_> {
    fn body(&mut self, passes: &[Pass]) -> Vec<Stmt> {
        passes.iter().for_each(|pass| self.start_partials(pass));
        let mut body = self.blocks.take();
        passes.iter().for_each(|pass| self.pass(pass));
        let row = self.blocks.take();
        match self.block {
            None => body.extend(row),
            Some(block) => {
                let (var, extent) = (axis_sym(IN_BLOCK), part_length(&self.grid.rows, block, OUTER));
                body.push(Stmt::Loop(Loop { var, extent, vector: false, reductions: Vec::new(), body: row }));
            }
        }
        if self.keeps_partials {
            passes.iter().for_each(|pass| self.store_partials(pass));
        }
        [body, self.blocks.take()].concat()
    }

    /// A stage's index, over the kernel's own variables.
    fn index(&self, index: &Size) -> Size {
        index.substitute(&mut |sym| match (axis_number(sym), self.block, &self.grid.tiles) {
            (Some(ROW), Some(block), _) => axis(OUTER) * block + axis(IN_BLOCK),
            (Some(ROW), None, _) => axis(OUTER),
            (Some(1), _, Some((_, tile))) => axis(TILE) * *tile + axis(1),
            (Some(number), ..) => self.lookups.get(&number).copied().unwrap_or(sym).into(),
            (None, ..) => sym.into(),
        })
    }

    fn buffer(&mut self, node: Id, dtype: DType) -> Memory {
        // An input that is updated in place is one buffer, to read and to write.
        let node = if let Kind::Write { input, .. } = self.prims[node].kind { input } else { node };
        *self.memories.entry((node, dtype, true)).or_insert_with(|| {
            self.buffers.push(node);
            self.kernel.buffers.push(dtype);
            Memory::Buffer(self.buffers.len() as u32 - 1)
        })
    }

    fn locate(&mut self, node: Id, index: &Size, dtype: DType) -> (Memory, Size) {
        if self.stored.contains(&node) && !self.kept.contains(&node) {
            return (self.buffer(node, dtype), self.index(index));
        }
        let length = row_length(self.prims, node, &self.grid.rows).expect("a node that stays in its kernel has rows");
        let in_row = if self.grid.rows == Size::ONE { index.clone() } else { index - axis(ROW) * &length };
        let (length, index) = match self.grid.tiles {
            Some((_, tile)) => (tile.into(), self.index(&in_row) - axis(TILE) * tile),
            None => (length, self.index(&in_row)),
        };
        let memory = *self.memories.entry((node, dtype, false)).or_insert_with(|| {
            self.kernel.scratch.push((dtype, length));
            Memory::Scratch(self.kernel.scratch.len() as u32 - 1)
        });
        (memory, index)
    }

    fn enter(&mut self, pass: &Pass) {
        (1..=pass.loops.len()).for_each(|number| self.blocks.enter(axis_sym(number)));
    }

    fn leave(&mut self, pass: &Pass) {
        let depth = self.blocks.depth();
        let extent = match &self.grid.tiles {
            Some((length, tile)) if depth == 1 => part_length(length, *tile, TILE),
            _ => self.index(&pass.loops[depth - 1]),
        };
        self.blocks.leave(axis_sym(depth), extent, pass.vector == Some(depth - 1));
    }

    fn start_partials(&mut self, pass: &Pass) {
        for stage in &pass.stages {
            let Sink::Partial { op, stride, .. } = &stage.sink else { continue };
            self.enter(pass);
            let value = self.blocks.value(op.identity(stage.dtype()), stage.dtype());
            let (memory, index) = self.locate_partial(stage, stride);
            self.blocks.push(Stmt::Store { memory, index, value, add: false });
            pass.loops.iter().for_each(|_| self.leave(pass));
        }
    }

    fn store_partials(&mut self, pass: &Pass) {
        for stage in &pass.stages {
            let Sink::Partial { stride, .. } = &stage.sink else { continue };
            self.enter(pass);
            let (memory, index) = self.locate_partial(stage, stride);
            let value = self.blocks.reload(Expr::Load { memory, index, mask: None }, stage.dtype());
            let (memory, index) = self.locate(stage.node, &stage.index, stage.dtype());
            self.blocks.push(Stmt::Store { memory, index: index + axis(OUTER) * stride, value, add: false });
            pass.loops.iter().for_each(|_| self.leave(pass));
        }
    }

    /// Where a block's rows add up.
    fn locate_partial(&mut self, stage: &Stage, stride: &Size) -> (Memory, Size) {
        if !self.keeps_partials {
            let (memory, index) = self.locate(stage.node, &stage.index, stage.dtype());
            return (memory, index + axis(OUTER) * stride);
        }
        let memory = *self.partials.entry(stage.node).or_insert_with(|| {
            self.kernel.scratch.push((stage.dtype(), Size::product(&self.prims[stage.node].sizes[1..])));
            Memory::Scratch(self.kernel.scratch.len() as u32 - 1)
        });
        (memory, self.index(&stage.index))
    }

    fn pass(&mut self, pass: &Pass) {
        self.enter(pass);
        let mut folds = Vec::new();
        for stage in &pass.stages {
            let value = self.compute(stage);
            match &stage.sink {
                Sink::Store => self.store(stage, value),
                Sink::Check => self.blocks.push(Stmt::Check(value)),
                Sink::Partial { op, stride, .. } => self.accumulate(stage, *op, stride, value),
                Sink::Fold { op, .. } => {
                    let target = self.blocks.reduction(*op, stage.dtype(), stage.kept.len() + 1);
                    self.blocks.push(Stmt::Accumulate { target, value });
                    folds.push((stage, target));
                }
            }
        }
        for depth in (0..pass.loops.len()).rev() {
            self.leave(pass);
            for (stage, result) in folds.iter().filter(|(stage, _)| stage.kept.len() == depth) {
                self.store(stage, *result);
            }
        }
    }

    fn store(&mut self, stage: &Stage, value: Reg) {
        if self.kept.contains(&stage.node) {
            let (memory, index) = (self.buffer(stage.node, stage.dtype()), self.index(&stage.index));
            self.blocks.push(Stmt::Store { memory, index, value, add: false });
        }
        let (memory, index) = self.locate(stage.node, &stage.index, stage.dtype());
        if !self.prims[stage.node].kind.is_layered() {
            self.blocks.remember(Expr::Load { memory, index: index.clone(), mask: None }, value);
        }
        self.blocks.push(Stmt::Store { memory, index, value, add: false });
    }

    fn accumulate(&mut self, stage: &Stage, op: Reduce, stride: &Size, mut value: Reg) {
        let (memory, index) = self.locate_partial(stage, stride);
        if op != Reduce::Sum {
            let so_far = self.blocks.reload(Expr::Load { memory, index: index.clone(), mask: None }, stage.dtype());
            value = self.blocks.value(Expr::Binary(op.combine(), so_far, value), stage.dtype());
        }
        self.blocks.push(Stmt::Store { memory, index, value, add: op == Reduce::Sum });
    }

    fn compute(&mut self, stage: &Stage) -> Reg {
        let mut regs: Vec<Reg> = Vec::new();
        for (op, dtype) in &stage.ops {
            let expr = match op {
                Op::Load { root, index } => {
                    let (memory, index) = self.locate(*root, index, *dtype);
                    Expr::Load { memory, index, mask: None }
                }
                Op::Scalar(scalar) => self.scalar(scalar),
                Op::Index(index) => Expr::Index(self.index(index)),
                Op::Map(map, operands) => {
                    let operand = |position: usize| regs[operands[position]];
                    match *map {
                        Map::Cast => Expr::Cast(operand(0)),
                        Map::Unary(op) => Expr::Unary(op, operand(0)),
                        Map::Binary(op) => Expr::Binary(op, operand(0), operand(1)),
                        Map::Compare(op) => Expr::Compare(op, operand(0), operand(1)),
                        Map::Select => Expr::Select { cond: operand(0), then: operand(1), otherwise: operand(2) },
                    }
                }
                Op::Lookup { value, axis } => {
                    self.lookups_made += 1;
                    let fresh = axis_sym(FIRST_LOOKUP + self.lookups_made);
                    self.lookups.insert(*axis, self.blocks.lookup(regs[*value], stage.extents[*axis].clone(), fresh));
                    regs.push(regs[*value]);
                    continue;
                }
            };
            regs.push(self.blocks.value(expr, *dtype));
        }
        self.lookups.clear();
        regs[stage.value]
    }

    fn scalar(&mut self, scalar: &Scalar) -> Expr {
        match scalar {
            Scalar::Int(value) => Expr::Int(*value),
            Scalar::Real(Real::Const(value)) => Expr::Float(*value),
            Scalar::Real(real) => {
                let position = self.reals.iter().position(|known| known == real).unwrap_or_else(|| {
                    self.reals.push(real.clone());
                    self.reals.len() - 1
                });
                Expr::Param(position as u32)
            }
        }
    }
}
