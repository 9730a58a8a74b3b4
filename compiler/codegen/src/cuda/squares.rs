//! Elementwise kernels that read a transposed operand work on squares, and turn that operand in shared memory.

use std::collections::BTreeSet;

use stoker_ir::loops::{Expr, Kernel, Loop, Memory, Reg, Stmt};
use stoker_ir::size::{Atom, Term};
use stoker_ir::{Size, Sym};

use super::accesses::Accesses;
use super::multiples::{change_sizes, divided};
use super::packets::MOST_LANES;
use crate::index::Lanes;

const SIDE: i64 = 64;
/// More squares would not fit in a block's shared memory.
const MOST_BYTES_PER_ELEMENT: usize = 8;
/// A smaller tensor stays in the cache, where strides cost little.
const FEWEST_ELEMENTS: i64 = 1 << 16;

/// Statements that stand alone for each row and column.
struct Plane {
    rows: (Sym, Size),
    columns: (Sym, Size),
    body: Vec<Stmt>,
}

/// The length that is cut into tiles with this extent, and that of a whole tile.
fn untiled(extent: &Size, (tile, tiles): &(Sym, Size)) -> Option<(Size, i64)> {
    if let Some(whole) = extent.as_const() {
        return Some((tiles * whole, whole));
    }
    let [Term { factors, coefficient: 1 }] = &extent.terms()[..] else { return None };
    let [Atom::Min(Size::Const(whole), left)] = &factors[..] else { return None };
    let length = left + Size::from(*tile) * *whole;
    (length.ceil_div(&Size::Const(*whole)) == *tiles).then_some((length, *whole))
}

impl Plane {
    fn of(kernel: &Kernel) -> Option<Plane> {
        let (Stmt::Loop(inner), before) = kernel.body.split_last()? else { return None };
        let is_let = |stmt: &Stmt| matches!(stmt, Stmt::Let(..));
        let stands_alone = |stmt: &Stmt| is_let(stmt) || matches!(stmt, Stmt::Store { add: false, .. });
        let is_plain = inner.vector && inner.reductions.is_empty() && kernel.scratch.is_empty() && !kernel.is_listed;
        if !is_plain || !before.iter().all(is_let) || !inner.body.iter().all(stands_alone) {
            return None;
        }
        let (mut body, mut fits) = ([before, &inner.body].concat(), true);
        let (rows, length) = match &kernel.grid[..] {
            [rows] => (rows, inner.extent.clone()),
            [rows, tiles] => {
                let (length, whole) = untiled(&inner.extent, tiles)?;
                let column = Size::from(tiles.0) * whole + inner.var;
                change_sizes(&mut body, &mut |size| {
                    let joined = size.substitute(&mut |sym| if sym == tiles.0 { Size::ZERO } else { sym.into() });
                    let cut = joined.substitute(&mut |sym| if sym == inner.var { column.clone() } else { sym.into() });
                    fits &= cut == std::mem::replace(size, joined);
                });
                (rows, length)
            }
            _ => return None,
        };
        fits &= length.symbols().iter().all(|sym| sym.0 < kernel.ints) && !Accesses::of(&body).reads_what_it_stores();
        fits.then(|| Plane { rows: rows.clone(), columns: (inner.var, length), body })
    }

    /// The positions of the loads whose neighbours in memory are in the next row.
    fn transposed(&self, kernel: &Kernel) -> Vec<usize> {
        let step = |var: Sym, index: &Size| Lanes { var, count: MOST_LANES, gathered: BTreeSet::new() }.step(index);
        let mut bytes = 0;
        let mut is_transposed = |stmt: &Stmt| {
            let Stmt::Let(_, Expr::Load { memory, index, mask: None }) = stmt else { return false };
            let is_strided = !matches!(step(self.columns.0, index), None | Some(Size::Const(-1..=1)));
            is_strided && step(self.rows.0, index) == Some(Size::ONE) && {
                bytes += kernel.dtype_of(*memory).bytes();
                bytes <= MOST_BYTES_PER_ELEMENT
            }
        };
        (0..self.body.len()).filter(|position| is_transposed(&self.body[*position])).collect()
    }
}

/// The kernel over squares, with the divisors that its parameters must have.
pub fn tiled(kernel: &Kernel) -> Option<(Kernel, Vec<i64>)> {
    let plane = Plane::of(kernel).filter(|plane| !plane.transposed(kernel).is_empty())?;
    let is_side = |int: u32| plane.rows.1.mentions(Sym(int)) || plane.columns.1.mentions(Sym(int));
    let divisors: Vec<i64> = (0..kernel.ints).map(|int| if is_side(int) { SIDE } else { 1 }).collect();
    let mut kernel = divided(kernel, &divisors);
    let (plane, side) = (Plane::of(&kernel)?, Size::Const(SIDE));
    let transposed = plane.transposed(&kernel);
    let Plane { rows: (row, rows), columns: (column, columns), mut body } = plane;
    let is_small = (&rows * &columns).as_const().is_some_and(|elements| elements < FEWEST_ELEMENTS);
    if is_small || rows.modulo(&side) != Size::ZERO || columns.modulo(&side) != Size::ZERO {
        return None;
    }

    let (across, within) = (Sym(kernel.symbols), Size::from(column));
    let (slow, fast) = (within.floor_div(&side), within.modulo(&side));
    let placed = |size: &Size, down: &Size, along: &Size| {
        size.substitute(&mut |sym| match sym {
            _ if sym == row => Size::from(row) * SIDE + down,
            _ if sym == column => Size::from(across) * SIDE + along,
            _ => sym.into(),
        })
    };
    let (original, mut filling) = (body.clone(), Vec::new());
    change_sizes(&mut body, &mut |size| *size = placed(size, &slow, &fast));
    for position in transposed {
        let Stmt::Let(reg, Expr::Load { memory, index, .. }) = &original[position] else {
            unreachable!("it is a load")
        };
        let (dtype, value) = (kernel.dtype_of(*memory), Reg::new(kernel.regs.len()));
        // One more word in each line spreads a column over the banks.
        let (square, pitch) = (Memory::Scratch(kernel.scratch.len() as u32), SIDE + (4 / dtype.bytes() as i64).max(1));
        kernel.regs.push(dtype);
        kernel.scratch.push((dtype, (pitch * SIDE).into()));
        filling.push(Stmt::Let(value, Expr::Load { memory: *memory, index: placed(index, &fast, &slow), mask: None }));
        filling.push(Stmt::Store { memory: square, index: &slow * pitch + &fast, value, add: false });
        body[position] = Stmt::Let(*reg, Expr::Load { memory: square, index: &fast * pitch + &slow, mask: None });
    }
    let over_square =
        |body| Stmt::Loop(Loop { var: column, extent: (SIDE * SIDE).into(), vector: true, reductions: vec![], body });
    let grid = vec![(row, rows.floor_div(&side)), (across, columns.floor_div(&side))];
    let body = vec![over_square(filling), over_square(body)];
    Some((Kernel { symbols: kernel.symbols + 1, grid, body, ..kernel }, divisors))
}
