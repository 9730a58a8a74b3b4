//! Finds what a kernel reads or writes in order, a run of elements for each grid point.

use stoker_ir::{DType, Size};

use super::rows::{Grid, in_row, row_length};
use super::stage::{ROW, Sink, Stage};
use crate::facts::Facts;
use crate::index::{Ranges, axis, axis_sym};
use crate::prim::{Id, Kind, Prims};

/// The length of each point's run in `node`, if the point touches nothing else of it. Only a product, a convolution
/// or one of the kernel's own results has one.
pub fn elements_per_point(node: Id, members: &[&Stage], grid: &Grid, prims: &Prims, facts: &Facts) -> Option<Size> {
    let writers = || members.iter().filter(|stage| stage.node == node);
    if !matches!(prims[node].kind, Kind::MatMul { .. } | Kind::Convolution { .. }) && writers().next().is_none() {
        return None;
    }
    let block = members.iter().find_map(|stage| match stage.sink {
        Sink::Partial { block, .. } => Some(block),
        _ => None,
    });
    let (rows, rows_per_point) = match &grid.tiles {
        None if grid.rows == Size::ONE => return None,
        None => (grid.rows.clone(), block.unwrap_or(1)),
        Some((length, tile)) => {
            let tiles_are_even = grid.rows == Size::ONE || length.modulo(&Size::Const(*tile)) == Size::ZERO;
            tiles_are_even.then(|| (&grid.rows * length, *tile))?
        }
    };
    let length = row_length(prims, node, &rows)?;
    let stays_in_its_row = |stage: &Stage, index: &Size| {
        let row = in_row(stage, &rows, facts)?;
        let index = Ranges { facts, extents: &row.extents }.substitute(index, &|number| row.axes[number].clone());
        (!(index - axis(ROW) * &length).mentions(axis_sym(ROW))).then_some(())
    };
    for stage in members {
        for (_, index, dtype) in stage.loads().filter(|(root, ..)| *root == node) {
            stays_in_its_row(stage, index).filter(|()| dtype == DType::F32)?;
        }
    }
    for stage in writers() {
        stays_in_its_row(stage, &stage.index).filter(|()| matches!(stage.sink, Sink::Store))?;
    }
    Some(length * rows_per_point)
}
