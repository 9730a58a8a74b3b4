//! Stages share a kernel by sharing *rows*.
//!
//! With `R` rows, each stage's results are cut into `R` equal runs. The kernel does all the stages for one row
//! before the next, so a row of one stage may read only the same row of another. What passes between them then
//! stays in the cache, however they index within the row.

use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::Size;

use super::stage::{ROW, Sink, Stage};
use crate::facts::Facts;
use crate::index::{Ranges, axis, axis_sym, exact_quotient};
use crate::prim::{Id, Prims, span};

/// Up to this much work is done on one thread anyway.
pub const SERIAL_WORK: i64 = 150_000;
/// A row with fewer lanes than this is mostly overhead.
const WIDE: i64 = 32;
/// A longer row of elementwise work is cut into tiles.
const LONG: i64 = 8192;
pub const TILE: i64 = 1024;

/// How a kernel's grid covers its stages.
pub struct Grid {
    pub rows: Size,
    /// The length of the one loop that all the stages have, and of the tiles into which it is cut.
    pub tiles: Option<(Size, i64)>,
}

/// A stage's axes, seen from one row.
pub struct InRow {
    /// What each axis becomes.
    pub axes: Vec<Size>,
    pub extents: Vec<Size>,
    /// The kept axes that are still loops.
    pub inner: Vec<usize>,
}

pub fn in_row(stage: &Stage, rows: &Size, facts: &Facts) -> Option<InRow> {
    if matches!(&stage.sink, Sink::Partial { rows: own, .. } if own != rows) {
        return None;
    }
    let mut extents = stage.extents.clone();
    extents[ROW] = rows.clone();
    let (mut left, mut outer, mut inner) = (rows.clone(), Vec::new(), Vec::new());
    for &number in &stage.kept {
        if left == Size::ONE {
            inner.push(number);
        } else if let Some(rest) = exact_quotient(&left, &extents[number]) {
            outer.push(extents[number].clone());
            left = rest;
        } else {
            extents[number] = exact_quotient(&extents[number], &left)?;
            outer.push(std::mem::replace(&mut left, Size::ONE));
            inner.push(number);
        }
    }
    if left != Size::ONE {
        return None;
    }
    let mut axes: Vec<Size> = (0..extents.len()).map(axis).collect();
    for (number, position) in stage.kept.iter().zip(Ranges { facts, extents: &extents }.unflatten(&axis(ROW), &outer)) {
        axes[*number] = if inner.contains(number) { position * &extents[*number] + axis(*number) } else { position };
    }
    Some(InRow { axes, extents, inner })
}

/// The elements of a node's memory that belong to one row.
pub fn row_length(prims: &Prims, id: Id, rows: &Size) -> Option<Size> {
    let node = &prims[prims.owner(id)];
    exact_quotient(&span(&node.sizes, node.strides.as_ref()?), rows)
}

/// The row counts that suit a stage on its own.
pub fn natural_rows(stage: &Stage) -> Vec<Size> {
    if let Sink::Partial { rows, .. } = &stage.sink {
        return vec![rows.clone()];
    }
    let mut counts = vec![Size::ONE];
    stage.kept.iter().for_each(|number| counts.push(&counts[counts.len() - 1] * &stage.extents[*number]));
    counts
}

/// Answers which row counts suit a set of stages, remembering what it has worked out.
pub struct Rows<'a> {
    pub prims: &'a Prims,
    pub stages: &'a [Stage],
    pub facts: &'a Facts,
    /// By stage and row count: the nodes that it reads or writes outside its own row. `None` if it has no such rows.
    strays: FxHashMap<(usize, Size), Option<Vec<Id>>>,
}

impl<'a> Rows<'a> {
    pub fn new(prims: &'a Prims, stages: &'a [Stage], facts: &'a Facts) -> Rows<'a> {
        Rows { prims, stages, facts, strays: FxHashMap::default() }
    }

    /// The nodes that one of these stages writes, and another then reads or writes over.
    pub fn shared_nodes(&self, members: &[usize]) -> FxHashSet<Id> {
        let (mut written, mut shared) = (FxHashSet::default(), FxHashSet::default());
        for stage in members.iter().map(|member| &self.stages[*member]) {
            shared.extend(stage.loads().map(|(root, ..)| root).filter(|root| written.contains(root)));
            if !written.insert(stage.node) && self.prims[stage.node].kind.is_layered() {
                shared.insert(stage.node);
            }
        }
        shared
    }

    pub fn suit(&mut self, members: &[usize], shared: &FxHashSet<Id>, rows: &Size) -> bool {
        let (prims, stages, facts) = (self.prims, self.stages, self.facts);
        members.iter().all(|member| {
            let find = || strays(&stages[*member], rows, prims, facts);
            let strays = self.strays.entry((*member, rows.clone())).or_insert_with(find);
            strays.as_ref().is_some_and(|strays| !strays.iter().any(|node| shared.contains(node)))
        })
    }

    /// Picks among row counts that all suit.
    pub fn grid(&mut self, members: &[usize], counts: &[Size], work: i64) -> Grid {
        let (facts, stages) = (self.facts, self.stages);
        let heaviest = members.iter().map(|member| &stages[*member]).max_by_key(|stage| facts.hint(&stage.work()));
        let lanes = heaviest.map_or(1, |stage| match stage.sink {
            Sink::Fold { across: true, .. } => facts.hint(&stage.results()),
            _ => facts.hint(&stage.iterations()),
        });
        let width = |rows: &Size| lanes / facts.hint(rows).max(1);
        let mut counts = counts.to_vec();
        counts.sort_by_key(|rows| facts.hint(rows));
        let whole = |rows: &Size| Grid { rows: rows.clone(), tiles: None };
        let wide = counts.iter().rfind(|rows| width(rows) >= WIDE).unwrap_or(&counts[0]);
        let enough = facts.hint(wide) >= facts.backend.breadth.rows;
        if let Some(length) = self.common_loop(members, wide, &counts[counts.len() - 1]) {
            let limit = if enough || work <= SERIAL_WORK { LONG } else { TILE };
            if length.as_const().map_or(!enough || facts.hint(&length) > LONG, |length| length > limit) {
                return Grid { rows: wide.clone(), tiles: Some((length, TILE)) };
            }
        }
        if enough || work <= SERIAL_WORK {
            return whole(wide);
        }
        // Rows are either few or narrow, so try taking several narrow ones as one.
        let shared = self.shared_nodes(members);
        let many = || counts.iter().filter(|rows| facts.hint(rows) >= facts.backend.breadth.rows);
        let together = |rows: &Size| {
            (1..=8).rev().filter_map(|bits| exact_quotient(rows, &Size::Const(1 << bits))).collect::<Vec<_>>()
        };
        let mut coarser = many()
            .flat_map(together)
            .filter(|rows| facts.hint(rows) >= facts.backend.breadth.rows && width(rows) >= WIDE);
        match coarser.find(|rows| self.suit(members, &shared, rows)) {
            Some(rows) => whole(&rows),
            None => whole(counts.iter().rfind(|rows| width(rows) > 1).unwrap_or(wide)),
        }
    }

    /// The extent of the stages' only loop in a row, if they all have the same and each element stands alone.
    fn common_loop(&self, members: &[usize], rows: &Size, finest: &Size) -> Option<Size> {
        let length = exact_quotient(finest, rows)?;
        let has_it = |member: &usize| {
            let stage = &self.stages[*member];
            let elementwise = matches!(stage.sink, Sink::Store | Sink::Check | Sink::Fold { across: true, .. });
            let single = |row: InRow| matches!(row.inner[..], [only] if row.extents[only] == length);
            elementwise && in_row(stage, rows, self.facts).is_some_and(single)
        };
        let one_each = |node: &Id| row_length(self.prims, *node, finest) == Some(Size::ONE);
        (members.iter().all(has_it) && self.shared_nodes(members).iter().all(one_each)).then_some(length)
    }
}

fn strays(stage: &Stage, rows: &Size, prims: &Prims, facts: &Facts) -> Option<Vec<Id>> {
    let row = in_row(stage, rows, facts)?;
    let ranges = Ranges { facts, extents: &row.extents };
    // An index that is in bounds in every row, and moves by one row's length with the row, stays inside its row.
    let is_local = |node: Id, index: &Size| {
        let within = |length| ranges.substitute(index, &|number| row.axes[number].clone()) - axis(ROW) * length;
        *rows == Size::ONE
            || row_length(prims, node, rows).is_some_and(|length| !within(length).mentions(axis_sym(ROW)))
    };
    let computed_here = |(root, ..): &(Id, &Size, _)| prims[*root].kind.has_loops();
    let reads = stage.loads().filter(computed_here).map(|(root, index, _)| (root, index));
    let accesses = reads.chain([(stage.node, &stage.index)]).filter(|(node, index)| {
        matches!(prims[*node].kind, crate::prim::Kind::Partial { .. }) || !is_local(*node, index)
    });
    Some(accesses.map(|(node, _)| node).collect())
}
