//! Kernels for sizes that are multiples of a power of two, in whose indices that shows.

use stoker_ir::loops::{Expr, Kernel, Stmt};
use stoker_ir::{Size, Sym};

use super::accesses::vector_loops;
use super::indices::Indices;
use super::packets::{MOST_LANES, Packets};

pub fn change_sizes(body: &mut [Stmt], change: &mut dyn FnMut(&mut Size)) {
    for stmt in body {
        match stmt {
            Stmt::Let(_, Expr::Index(size) | Expr::Load { index: size, .. }) => change(size),
            Stmt::Store { index: size, .. } | Stmt::Index { bound: size, .. } => change(size),
            Stmt::Loop(inner) => {
                change(&mut inner.extent);
                change_sizes(&mut inner.body, change);
            }
            Stmt::Let(..) | Stmt::Check(_) | Stmt::Accumulate { .. } => {}
        }
    }
}

/// The kernel that takes each integer parameter divided by its divisor.
pub fn divided(kernel: &Kernel, divisors: &[i64]) -> Kernel {
    let mut whole = |sym: Sym| Size::from(sym) * divisors.get(sym.index()).copied().unwrap_or(1);
    let mut change = |size: &mut Size| *size = size.substitute(&mut whole);
    let mut kernel = kernel.clone();
    kernel.grid.iter_mut().for_each(|(_, extent)| change(extent));
    kernel.scratch.iter_mut().for_each(|(_, length)| change(length));
    change_sizes(&mut kernel.body, &mut change);
    kernel
}

/// What ragged sizes cost: accesses that are not packed, rows that cannot stay in registers, and work that lanes do
/// not share.
fn misfits(kernel: &Kernel) -> isize {
    let of = |packets: &Packets| {
        let lost = packets.unpacked + usize::from(!packets.is_same_throughout_a_point(kernel));
        lost as isize - packets.fourfold.len() as isize
    };
    Packets::of_each_loop(kernel, &Indices::of(kernel)).iter().map(of).sum()
}

/// The kernel under the weakest assumption that removes all the misfits that any does, with its divisors.
pub fn for_packets(kernel: &Kernel) -> Option<(Kernel, Vec<i64>)> {
    let count = Some(kernel.ints as usize).filter(|count| *count > 0)?;
    // Twice the lanes serve a row that is cut in halves.
    let with_all = |divisor: i64| (misfits(&divided(kernel, &vec![divisor; count])), divisor);
    let (fewest, divisor) = with_all(MOST_LANES).min(with_all(2 * MOST_LANES));
    if fewest >= misfits(kernel) {
        return None;
    }
    // A row's length is likelier to be round than a count of rows, so it is the last to be let off.
    let loops = vector_loops(&kernel.body);
    let mut order: Vec<usize> = (0..count).collect();
    order.sort_by_key(|int| loops.iter().any(|inner| inner.extent.mentions(Sym::new(*int))));
    let mut divisors = vec![divisor; count];
    for int in order {
        divisors[int] = 1;
        if misfits(&divided(kernel, &divisors)) > fewest {
            divisors[int] = divisor;
        }
    }
    Some((divided(kernel, &divisors), divisors))
}
