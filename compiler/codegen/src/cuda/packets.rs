//! Vectorised memory: a thread takes several neighbouring iterations, and moves their elements as one *packet*.
//!
//! Packets are loaded before those iterations and stored after them, so that must change nothing. Each is whole and
//! aligned. The iterations before the first and after the last are the loop's *edges*, and are done one at a time.

use stoker_ir::Size;
use stoker_ir::loops::{Expr, Kernel, Loop, Memory, Stmt, visit_stmts};
use stoker_ir::size::{Atom, Term};

use super::accesses::{Accesses, looked_up, place_of, vector_loops};
use super::function::{has_atomic_add, lanes_may_share};
use super::indices::Indices;
use crate::index::Lanes;

/// The widest access.
pub const PACKET_BYTES: usize = 16;
/// That many bytes of a half type. Sixteen lanes of bools would take too many registers for the floats beside them.
pub const MOST_LANES: i64 = 8;
pub const FEWEST_LANES: i64 = 4;
/// A shorter loop needs all of its iterations to have threads enough.
const SHORTEST: i64 = 32;

/// How a team shares out one vector loop.
#[derive(Clone)]
pub struct Packets {
    /// The neighbouring iterations that a thread takes.
    pub lanes: i64,
    /// How far the first iteration's elements lie past the start of a packet, give or take whole packets.
    pub phase: Size,
    pub has_edges: bool,
    /// Whether one thread must do the whole loop.
    pub is_serial: bool,
    /// Positions in the loop's body.
    pub packed: Vec<usize>,
    /// The positions of loads that give all lanes the same.
    pub steady: Vec<usize>,
    /// The positions of indices that each four lanes share.
    pub fourfold: Vec<usize>,
    /// How many accesses to neighbours in buffers are not packed, or for a half type only four at a time.
    pub unpacked: usize,
}

/// What is left of an index at the start of a packet, without the terms that are multiples of the lanes.
fn residue(index: &Size, lanes: &Lanes) -> Size {
    let left = index.terms().into_iter().filter(|term| !lanes.aligns(&Size::from_terms([term.clone()])));
    Size::from_terms(left.map(|term| Term { coefficient: term.coefficient.rem_euclid(lanes.count), ..term }))
}

/// Unlike [`Lanes::step`], this knows that parameters are positive, as they are in each form that has packets.
fn is_same_in_all(index: &Size, lanes: &Lanes, kernel: &Kernel) -> bool {
    let is_parameter = |atom: &Atom| matches!(atom, Atom::Sym(sym) if sym.0 < kernel.ints);
    let is_period = |size: &Size| match &size.terms()[..] {
        [only] => only.coefficient > 0 && only.factors.iter().all(is_parameter) && lanes.aligns(size),
        _ => false,
    };
    index.terms().iter().flat_map(|term| &term.factors).all(|atom| match atom {
        Atom::Sym(sym) => *sym != lanes.var && !lanes.gathered.contains(sym),
        Atom::FloorDiv(a, b) if is_period(b) && lanes.aligns(a) && lanes.step(a) == Some(Size::ONE) => true,
        Atom::FloorDiv(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
            is_same_in_all(a, lanes, kernel) && is_same_in_all(b, lanes, kernel)
        }
    })
}

impl Packets {
    /// A thread takes one iteration at a time.
    pub fn single(the_loop: &Loop, kernel: &Kernel) -> Packets {
        let (lanes, mut is_serial) =
            (Lanes { var: the_loop.var, count: 1, gathered: looked_up(&the_loop.body) }, false);
        visit_stmts(&the_loop.body, &mut |stmt| {
            if let Stmt::Store { memory, index, add: true, .. } = stmt {
                is_serial |= lanes_may_share(&lanes, index) && !has_atomic_add(kernel.dtype_of(*memory));
            }
        });
        let (packed, steady) = (Vec::new(), Vec::new());
        Packets {
            lanes: 1,
            phase: Size::ZERO,
            has_edges: false,
            is_serial,
            packed,
            steady,
            fourfold: Vec::new(),
            unpacked: 0,
        }
    }

    /// By vector loop. They have the same number of lanes, so that a thread meets the same elements in each.
    pub fn of_each_loop(kernel: &Kernel, indices: &Indices) -> Vec<Packets> {
        let loops = vector_loops(&kernel.body);
        let with = |lanes| loops.iter().map(|inner| Packets::of(inner, lanes, kernel, indices)).collect::<Vec<_>>();
        let in_buffers = |all: &[Packets]| {
            let places = loops.iter().zip(all).flat_map(|(inner, packets)| packets.places(inner));
            places.filter(|memory| matches!(memory, Memory::Buffer(_))).collect::<Vec<_>>()
        };
        let (wide, narrow) = (with(MOST_LANES), with(FEWEST_LANES));
        let (of_wide, of_narrow) = (in_buffers(&wide), in_buffers(&narrow));
        let gains = of_wide.iter().any(|memory| kernel.dtype_of(*memory).bytes() < 4);
        if gains && of_wide.len() >= of_narrow.len() { wide } else { narrow }
    }

    fn of(the_loop: &Loop, count: i64, kernel: &Kernel, indices: &Indices) -> Packets {
        let (Loop { var, extent, body, .. }, single) = (the_loop, Packets::single(the_loop, kernel));
        let is_short = indices.upper_bound(extent).is_some_and(|extent| extent < SHORTEST);
        if is_short || single.is_serial || body.iter().any(|stmt| matches!(stmt, Stmt::Loop(_))) {
            return single;
        }
        let lanes = Lanes { var: *var, count, gathered: looked_up(body) };
        let has_step = |index: &Size, step: i64| lanes.step(index) == Some(step.into());
        let is_linear = |index: &Size| has_step(index, 1) && !(index - *var).mentions(*var);
        let in_buffers = || body.iter().filter_map(place_of).filter(|(memory, _)| matches!(memory, Memory::Buffer(_)));
        let dense: Vec<&Size> = in_buffers().map(|(_, index)| index).filter(|index| has_step(index, 1)).collect();
        let fits = |index: &Size, phase: &Size| {
            (if *phase == Size::ZERO { has_step(index, 1) } else { is_linear(index) })
                && residue(index, &lanes) == *phase
        };
        // What all rows share stays in the cache, and so counts for less.
        let worth =
            |index: &&Size| if index.symbols().iter().any(|it| it.0 >= kernel.ints && it != var) { 4 } else { 1 };
        let phases = dense.iter().map(|index| residue(index, &lanes)).chain([Size::ZERO]);
        let phase = phases.max_by_key(|phase| dense.iter().filter(|index| fits(index, phase)).map(worth).sum::<i32>());
        let phase = phase.expect("zero is among them");

        let stores_to = |memory: Memory| {
            body.iter().filter(move |stmt| matches!(stmt, Stmt::Store { memory: own, .. } if *own == memory))
        };
        let stored_before = |position: usize, memory| Accesses::of(&body[..position]).stores(memory);
        let is_read_back = |memory: Memory| {
            let loads = |stmt: &Stmt| matches!(stmt, Stmt::Let(_, Expr::Load { memory: own, .. }) if *own == memory);
            body.iter().rposition(loads).is_some_and(|last| stored_before(last, memory))
        };
        let early_load = |position: usize| match &body[position] {
            Stmt::Let(_, Expr::Load { memory, index, mask: None }) if !stored_before(position, *memory) => Some(index),
            _ => None,
        };
        let suits = |position: &usize| match &body[*position] {
            Stmt::Store { memory, .. } => {
                let alone = stores_to(*memory).count() == 1;
                let may_wait = |stmt| matches!(stmt, &Stmt::Store { ref index, add, .. } if fits(index, &phase) && (alone || !add));
                stores_to(*memory).all(may_wait) && !is_read_back(*memory)
            }
            _ => early_load(*position).is_some_and(|index| fits(index, &phase)),
        };
        let packed: Vec<usize> = (0..body.len()).filter(suits).collect();
        if packed.is_empty() {
            return Packets { unpacked: dense.len(), ..single };
        }
        let is_steady = |at: &usize| phase == Size::ZERO && early_load(*at).is_some_and(|index| has_step(index, 0));
        let (steady, has_edges) =
            ((0..body.len()).filter(is_steady).collect(), phase != Size::ZERO || !lanes.aligns(extent));
        let four = Lanes { count: FEWEST_LANES, ..lanes.clone() };
        let is_shared =
            |stmt| matches!(stmt, &Stmt::Let(_, Expr::Index(ref index)) if is_same_in_all(index, &four, kernel));
        let fourfold = (0..body.len()).filter(|at| phase == Size::ZERO && is_shared(&body[*at])).collect();
        let packets = Packets { lanes: count, phase, has_edges, packed, steady, fourfold, ..single };
        let is_whole = |memory: &Memory| count == MOST_LANES || kernel.dtype_of(*memory).bytes() != 2;
        let in_buffers = packets.places(the_loop).filter(|memory| matches!(memory, Memory::Buffer(_)));
        let moved_whole = in_buffers.filter(is_whole).count();
        Packets { unpacked: dense.len() - moved_whole, ..packets }
    }

    /// The memory of each packed access.
    pub fn places<'a>(&'a self, the_loop: &'a Loop) -> impl Iterator<Item = Memory> + 'a {
        self.packed.iter().filter_map(|position| Some(place_of(&the_loop.body[*position])?.0))
    }

    /// Whether a thread gets the same iterations each time that one point runs the loop, where that matters.
    pub fn is_same_throughout_a_point(&self, kernel: &Kernel) -> bool {
        kernel.scratch.is_empty() || is_fixed_for_a_point(&self.phase, kernel)
    }
}

pub fn is_fixed_for_a_point(size: &Size, kernel: &Kernel) -> bool {
    size.symbols().iter().all(|sym| sym.0 < kernel.ints || kernel.grid.iter().any(|(var, _)| var == sym))
}
