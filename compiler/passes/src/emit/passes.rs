//! Arranges a kernel's stages into *passes*: nests of loops that run one after another in each row.

use stoker_ir::Size;

use crate::facts::Facts;
use crate::fuse::rows::in_row;
use crate::fuse::stage::{Op, ROW, Sink, Stage};
use crate::index::axis;
use crate::prim::{Kind, Prims};

/// An innermost loop this short leaves the lanes to the one around it.
const SHORT: i64 = 4;

pub struct Pass {
    /// Outermost first. The loop at depth `d` is axis `d + 1` of every stage.
    pub loops: Vec<Size>,
    pub vector: Option<usize>,
    pub stages: Vec<Stage>,
}

pub fn arrange(members: &[&Stage], rows: &Size, prims: &Prims, facts: &Facts) -> Vec<Pass> {
    let mut passes: Vec<Pass> = Vec::new();
    for member in members {
        let mut stage = within_row(member, rows, facts);
        if facts.backend.lanes_are_threads {
            widen_vector_loop(&mut stage, facts);
        }
        let kept = stage.kept.iter().map(|number| stage.extents[*number].clone());
        let loops: Vec<Size> = kept.chain(stage.folded.iter().map(|(_, limit)| limit.clone())).collect();
        let vector = vector_loop(&stage, &loops, facts);
        let first = passes.iter().enumerate().filter_map(|(number, pass)| {
            let delay = pass.stages.iter().filter_map(|earlier| must_wait(&stage, earlier, prims)).max()?;
            Some(number + usize::from(delay))
        });
        let first = first.max().unwrap_or(0);
        match passes.iter_mut().skip(first).find(|pass| (&pass.loops, pass.vector) == (&loops, vector)) {
            Some(pass) => pass.stages.push(stage),
            None => passes.push(Pass { loops, vector, stages: vec![stage] }),
        }
    }
    passes
}

/// `None` if `stage` does not depend on `earlier`, and otherwise whether it needs all of its loops to be over.
fn must_wait(stage: &Stage, earlier: &Stage, prims: &Prims) -> Option<bool> {
    let kind = &prims[earlier.node].kind;
    if stage.node == earlier.node {
        return kind.is_layered().then_some(true);
    }
    if let Kind::Write { input, .. } = prims[stage.node].kind
        && earlier.loads().any(|(root, ..)| root == input)
    {
        return Some(false);
    }
    let at_once = earlier.sink == Sink::Store && !matches!(kind, Kind::Assemble { .. });
    let reads = stage.loads().filter(|(root, ..)| *root == earlier.node);
    reads.map(|(_, index, _)| !at_once || *index != earlier.index).max()
}

fn vector_loop(stage: &Stage, loops: &[Size], facts: &Facts) -> Option<usize> {
    let along_results = !stage.kept.is_empty() && !matches!(stage.sink, Sink::Fold { across: false, .. });
    let candidates = if along_results { &loops[..stage.kept.len()] } else { loops };
    match candidates {
        [] => None,
        [.., outer, Size::Const(..=SHORT)] if along_results && facts.hint(outer) > SHORT => Some(candidates.len() - 2),
        _ => Some(candidates.len() - 1),
    }
}

/// The stage over the row and its own loops, numbered by depth. The axes of lookups come last.
fn within_row(stage: &Stage, rows: &Size, facts: &Facts) -> Stage {
    let row = in_row(stage, rows, facts).expect("the rows suit every member");
    let lookups = stage.ops.iter().filter_map(|(op, _)| match op {
        Op::Lookup { axis, .. } => Some(*axis),
        _ => None,
    });
    let folded = stage.folded.iter().map(|(number, _)| *number);
    let order: Vec<usize> = [ROW].into_iter().chain(row.inner.iter().copied()).chain(folded).chain(lookups).collect();
    let mut renumbered = vec![ROW; row.extents.len()];
    order.iter().enumerate().for_each(|(new, old)| renumbered[*old] = new);

    let mut stage = Stage { extents: order.iter().map(|old| row.extents[*old].clone()).collect(), ..stage.clone() };
    let ranges = crate::index::Ranges { facts, extents: &stage.extents };
    let axes: Vec<Size> = row.axes.iter().map(|size| ranges.substitute(size, &|old| axis(renumbered[old]))).collect();
    stage.substitute(facts, &|old| axes[old].clone());
    stage.kept = (1..=row.inner.len()).collect();
    stage.folded.iter_mut().for_each(|(number, _)| *number = renumbered[*number]);
    for (op, _) in &mut stage.ops {
        if let Op::Lookup { axis, .. } = op {
            *axis = renumbered[*axis];
        }
    }
    stage
}

/// Joins the vector loop with those around it, since a GPU has hundreds of lanes to fill.
fn widen_vector_loop(stage: &mut Stage, facts: &Facts) {
    let along_results = !stage.kept.is_empty() && !matches!(stage.sink, Sink::Fold { across: false, .. });
    let ragged = stage.folded.iter().any(|(number, limit)| stage.extents[*number] != *limit);
    let kept = stage.kept.len();
    let (outermost, end) = if along_results { (1, 1 + kept) } else { (1 + kept, 1 + kept + stage.folded.len()) };
    // Dividing by a symbol for each element would cost more than the idle lanes do.
    let first = (outermost..end).rfind(|number| stage.extents[*number].as_const().is_none()).unwrap_or(outermost);
    if end - first < 2 || ragged {
        return;
    }
    let joined = Size::product(&stage.extents[first..end]);
    let sizes: Vec<Size> = stage.extents.splice(first..end, [joined.clone()]).collect();
    let parts = crate::index::Ranges { facts, extents: &stage.extents }.unflatten(&axis(first), &sizes);
    let renumbered = |old: usize| if old < end { old.min(first) } else { old + first + 1 - end };
    stage.substitute(facts, &|old| match old.checked_sub(first).and_then(|part| parts.get(part)) {
        Some(part) => part.clone(),
        None => axis(renumbered(old)),
    });
    stage.kept.retain(|number| *number <= first);
    stage.folded.retain(|(number, _)| !(first + 1..end).contains(number));
    for (number, limit) in &mut stage.folded {
        if *number == first {
            *limit = joined.clone();
        }
        *number = renumbered(*number);
    }
    for (op, _) in &mut stage.ops {
        if let Op::Lookup { axis, .. } = op {
            *axis = renumbered(*axis);
        }
    }
}
