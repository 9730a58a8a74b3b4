//! Gathers launches that do the same to each of many tensors, as an optimizer's do, so that they can be one launch.

use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::graph::Effect;
use stoker_ir::loops::{Expr, Kernel, Loop, Stmt};
use stoker_ir::program::{BufferId, Place, Program, Step};
use stoker_ir::{Size, Sym};

/// Fewer launches are left as they are, each built for its own length.
const FEWEST: usize = 4;
const TILE: i64 = 2048;
const LENGTH: Sym = Sym(0);
const POINT: Sym = Sym(1);
const WITHIN: Sym = Sym(2);

/// For a kernel that is one elementwise loop over whole buffers, that for any length.
pub fn for_any_length(kernel: &Kernel) -> Option<Kernel> {
    let (Stmt::Loop(inner), before) = kernel.body.split_last()? else { return None };
    let flat = match &kernel.grid[..] {
        [(_, Size::Const(1))] => Size::from(inner.var),
        [(_, Size::Const(1)), (tile, _)] => Size::from(*tile) * crate::fuse::rows::TILE + inner.var,
        _ => return None,
    };
    let moved = |stmts: &[Stmt], from: &Size, to: &Size| {
        let mut stmts = stmts.to_vec();
        for stmt in &mut stmts {
            match stmt {
                Stmt::Let(_, Expr::Load { index, .. }) | Stmt::Store { index, add: false, .. } if index == from => {
                    *index = to.clone()
                }
                Stmt::Let(_, Expr::Load { .. } | Expr::Index(_)) => return None,
                Stmt::Let(..) => {}
                Stmt::Store { .. } | Stmt::Index { .. } | Stmt::Check(_) | Stmt::Accumulate { .. } | Stmt::Loop(_) => {
                    return None;
                }
            }
        }
        Some(stmts)
    };
    let mut body = moved(before, &Size::ZERO, &Size::ZERO)?;
    let is_plain = inner.vector && kernel.scratch.is_empty() && body.iter().all(|stmt| matches!(stmt, Stmt::Let(..)));
    let (start, length) = (Size::from(POINT) * TILE, Size::from(LENGTH));
    let (extent, stmts) = ((&length - &start).minimum(&TILE.into()), moved(&inner.body, &flat, &(start + WITHIN))?);
    body.push(Stmt::Loop(Loop { var: WITHIN, extent, vector: true, reductions: Vec::new(), body: stmts }));
    let grid = vec![(POINT, length.ceil_div(&TILE.into()))];
    let listed = Kernel { ints: 1, symbols: 3, grid, body, is_listed: true, ..kernel.clone() };
    (is_plain && listed.fits_a_list()).then_some(listed)
}

/// Launches that may run as one, in the place of the first.
struct List {
    members: Vec<usize>,
    /// What its members, and the steps since the first of them, use and write.
    used: FxHashSet<BufferId>,
    written: FxHashSet<BufferId>,
    /// Whether those steps are all kernels.
    is_unbroken: bool,
    /// Whether one of them gives a symbol its value.
    binds: bool,
}

/// `listed` has, by step, the kernel for any length and the launch's own length. Launches refer to `kernels`.
pub fn gather(program: &mut Program, kernels: &mut Vec<Kernel>, listed: &FxHashMap<usize, (Kernel, Size)>) {
    let outputs: FxHashSet<BufferId> = program.outputs.iter().flatten().map(|window| window.buffer).collect();
    let lasts = |id: &BufferId| outputs.contains(id) || matches!(program.buffers[id.index()].place, Place::Input(_));
    let (mut open, mut closed) = (Vec::<(&Kernel, List)>::new(), Vec::new());
    for (position, step) in program.steps.iter().enumerate().take_while(|_| listed.len() >= FEWEST) {
        let is_barrier = match step {
            Step::Aten { op, .. } => op.effect == Effect::Opaque,
            other => matches!(other, Step::Assert(_) | Step::Commit),
        };
        if is_barrier {
            closed.extend(open.drain(..).map(|(_, list)| list.members));
            continue;
        }
        let (used, written) = (step.buffers(), step.written(kernels));
        if let (Some((kernel, length)), Step::Kernel(launch)) = (listed.get(&position), step) {
            let mut sizes = launch.buffers.iter().map(|(_, offset)| offset).chain([length]);
            let is_fixed = launch.reals.is_empty() && sizes.all(|size| size.as_const().is_some());
            let known = open.iter().position(|(other, _)| *other == kernel);
            let joins = |list: &List| {
                // A temporary that is made long before its use would take memory meanwhile.
                (list.is_unbroken || written.iter().all(lasts))
                    && (is_fixed || !list.binds)
                    && !used.iter().any(|id| list.written.contains(id))
                    && !written.iter().any(|id| list.used.contains(id))
            };
            match known.filter(|known| joins(&open[*known].1)) {
                Some(known) => open[known].1.members.push(position),
                None => {
                    closed.extend(known.map(|known| open.remove(known).1.members));
                    let (used, written) = Default::default();
                    open.push((
                        kernel,
                        List { members: vec![position], used, written, is_unbroken: true, binds: false },
                    ));
                }
            }
        }
        for (_, list) in &mut open {
            list.used.extend(&used);
            list.written.extend(&written);
            list.binds |= matches!(step, Step::Aten { op, .. } if !op.binds.is_empty());
            list.is_unbroken &= matches!(step, Step::Kernel(_));
        }
    }
    closed.extend(open.into_iter().map(|(_, list)| list.members));

    let mut places: Vec<usize> = (0..program.steps.len()).collect();
    for members in closed.into_iter().filter(|members| members.len() >= FEWEST) {
        kernels.push(listed[&members[0]].0.clone());
        for &member in &members {
            let Step::Kernel(launch) = &mut program.steps[member] else { unreachable!("only kernels are listed") };
            (launch.kernel, launch.ints) = (kernels.len() - 1, vec![listed[&member].1.clone()]);
            (launch.joins_previous, places[member]) = (member != members[0], members[0]);
        }
    }
    let mut placed: Vec<(usize, Step)> = places.into_iter().zip(std::mem::take(&mut program.steps)).collect();
    placed.sort_by_key(|(place, _)| *place);
    program.steps = placed.into_iter().map(|(_, step)| step).collect();
}
