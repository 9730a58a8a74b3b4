//! Strides, and how tensors come to lie in memory.

use stoker_ir::types::contiguous_strides;
use stoker_ir::{DType, Size, TensorType};

use super::{Builder, Id, Kind, Node, Piece, Tensor};
use crate::facts::Facts;

/// A position in the memory of `root`, in elements of the node that holds it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strided {
    pub root: Id,
    pub strides: Vec<Size>,
    pub offset: Size,
}

/// Dims from the outermost to the innermost. A dim that does not move stays in its place.
pub fn dim_order(pace: &[i64]) -> Vec<usize> {
    let mut moving: Vec<usize> = (0..pace.len()).filter(|dim| pace[*dim] != 0).collect();
    moving.sort_by_key(|dim| pace[*dim].abs());
    moving.chunk_by_mut(|a, b| pace[*a].abs() == pace[*b].abs()).for_each(<[usize]>::reverse);
    (0..pace.len()).map(|dim| if pace[dim] == 0 { dim } else { moving.pop().unwrap_or(dim) }).collect()
}

/// Strides without gaps, for dims in the order that `pace` gives.
pub fn dense_like(sizes: &[Size], pace: &[i64]) -> Vec<Size> {
    let mut strides = vec![Size::ONE; sizes.len()];
    let mut stride = Size::ONE;
    for dim in dim_order(pace).into_iter().rev() {
        strides[dim] = stride.clone();
        stride = stride * &sizes[dim];
    }
    strides
}

pub fn pace_of(facts: &Facts, sizes: &[Size], strides: &[Size]) -> Vec<i64> {
    sizes
        .iter()
        .zip(strides)
        .map(|(size, stride)| if *size == Size::ONE { 0 } else { facts.hint(stride).saturating_abs() })
        .collect()
}

pub fn dense_pace(facts: &Facts, sizes: &[Size], like: &[i64]) -> Vec<i64> {
    let mut pace = vec![0; sizes.len()];
    let mut stride: i64 = 1;
    for dim in dim_order(like).into_iter().rev().filter(|dim| sizes[*dim] != Size::ONE) {
        pace[dim] = stride;
        stride = stride.saturating_mul(facts.hint(&sizes[dim]).max(2));
    }
    pace
}

/// The pace of the first of the tensors that move along the most dims.
pub fn leading_pace<'b>(tensors: impl DoubleEndedIterator<Item = Tensor<'b>>) -> Vec<i64> {
    let moving_dims = |pace: &Vec<i64>| pace.iter().filter(|step| **step != 0).count();
    tensors.rev().map(Tensor::pace).max_by_key(moving_dims).unwrap_or_default()
}

pub fn settle_joins(nodes: &mut [Node]) {
    for node in nodes {
        let Kind::Join(parts) = &node.kind else { continue };
        let strides = node.strides.get_or_insert_with(|| dense_like(&node.sizes, &node.pace));
        let piece = |(source, corner): &(Id, Vec<Size>)| Piece {
            source: *source,
            strides: strides.clone(),
            offset: crate::index::dot(corner, strides),
        };
        node.kind = Kind::Assemble { pieces: parts.iter().map(piece).collect(), layered: false };
    }
}

pub fn same_layout(sizes: &[Size], a: &[Size], b: &[Size]) -> bool {
    sizes.contains(&Size::ZERO) || sizes.iter().zip(a.iter().zip(b)).all(|(size, (a, b))| a == b || *size == Size::ONE)
}

/// Whether the form proves that there are no gaps and no overlaps.
pub fn is_dense(sizes: &[Size], strides: &[Size]) -> bool {
    let mut left: Vec<usize> = (0..sizes.len()).filter(|dim| sizes[*dim] != Size::ONE).collect();
    let mut stride = Size::ONE;
    while let Some(next) = left.iter().position(|dim| strides[*dim] == stride) {
        stride = stride * &sizes[left.swap_remove(next)];
    }
    left.is_empty() || sizes.contains(&Size::ZERO)
}

/// The elements from the first to the last.
pub fn span(sizes: &[Size], strides: &[Size]) -> Size {
    if is_dense(sizes, strides) {
        return Size::product(sizes);
    }
    sizes.iter().zip(strides).fold(Size::ONE, |span, (size, stride)| span + (size - 1) * stride).maximum(&Size::ZERO)
}

impl<'b> Builder<'b> {
    /// Describes a node whose layout is settled from the start.
    pub fn laid_out(&self, kind: Kind, ty: &TensorType) -> Node {
        let pace = pace_of(self.facts, &ty.sizes, &ty.strides);
        let (sizes, strides) = (ty.sizes.clone(), Some(ty.strides.clone()));
        Node { kind, dtype: ty.dtype, device: ty.device, sizes, strides, pace, origin: None }
    }

    /// The whole of some new memory.
    pub fn memory(&'b self, kind: Kind, ty: &TensorType) -> Tensor<'b> {
        self.unique(self.laid_out(kind, ty)).whole()
    }

    pub fn window(&'b self, at: Strided, dtype: DType, sizes: Vec<Size>) -> Tensor<'b> {
        let device = self.tensor(at.root).node().device;
        let pace = pace_of(self.facts, &sizes, &at.strides);
        self.shared(Node { kind: Kind::Window(at), dtype, device, sizes, strides: None, pace, origin: None })
    }

    /// Unless a user asks otherwise, its dims will lie in the same order as those of its first part that has data.
    pub fn join(&'b self, sizes: &[Size], parts: Vec<(Tensor<'b>, Vec<Size>)>) -> Tensor<'b> {
        let pace = self.dense_pace(sizes, &leading_pace(parts.iter().map(|(part, _)| *part)));
        let dtype = parts[0].0.dtype();
        let parts = parts.into_iter().map(|(part, corner)| (part.id, corner)).collect();
        self.computed(Kind::Join(parts), dtype, sizes.to_vec(), pace)
    }

    pub fn assemble(&'b self, ty: &TensorType, pieces: Vec<Piece>, layered: bool) -> Tensor<'b> {
        self.shared(self.laid_out(Kind::Assemble { pieces, layered }, ty)).whole()
    }
}

impl<'b> Tensor<'b> {
    /// A window on all of a node whose layout is settled.
    pub fn whole(self) -> Tensor<'b> {
        let strides = self.node().strides.clone().expect("the layout is settled");
        self.builder.window(Strided { root: self.id, strides, offset: Size::ZERO }, self.dtype(), self.sizes())
    }

    /// Where this lies, if it is in memory already.
    pub fn position(self) -> Option<Strided> {
        let node = self.node();
        match (&node.kind, &node.strides) {
            (Kind::Window(at), _) => Some(at.clone()),
            (_, Some(strides)) => Some(Strided { root: self.id, strides: strides.clone(), offset: Size::ZERO }),
            (Kind::View { source, index, lookups }, _) if lookups.is_empty() => {
                self.builder.tensor(*source).position_of(index, &node.sizes)
            }
            _ => None,
        }
    }

    /// Where a view of this lies, if this is in memory and strides can express the view.
    pub fn position_of(self, index: &[Size], sizes: &[Size]) -> Option<Strided> {
        let at = self.position()?;
        let flat = self.builder.ranges(sizes).tidy(crate::index::dot(index, &at.strides) + at.offset);
        let (strides, offset) = crate::index::linear(&flat, sizes.len())?;
        Some(Strided { root: at.root, strides, offset })
    }

    /// A window with these strides, if that needs no new memory.
    pub fn already_stored(self, strides: &[Size]) -> Option<Tensor<'b>> {
        let at = self.position().filter(|at| same_layout(&self.sizes(), &at.strides, strides))?;
        Some(self.builder.window(Strided { strides: strides.to_vec(), ..at }, self.dtype(), self.sizes()))
    }

    /// A window with these strides.
    pub fn stored(self, strides: &[Size]) -> Tensor<'b> {
        if let Some(window) = self.already_stored(strides) {
            return window;
        }
        let unsettled = self.node().strides.is_none();
        let has_own_loop = match &self.node().kind {
            Kind::View { lookups, .. } => !lookups.is_empty(),
            kind => matches!(kind, Kind::Map(..) | Kind::Fold { .. } | Kind::Partial { .. } | Kind::Join(_)),
        };
        if unsettled && has_own_loop && is_dense(&self.sizes(), strides) {
            self.builder.prims.borrow_mut().nodes[self.id.index()].strides = Some(strides.to_vec());
            return self.whole();
        }
        if let Some((source, own)) = self.rearranged_source(strides).filter(|_| is_dense(&self.sizes(), strides)) {
            source.stored(&own);
        }
        self.already_stored(strides).unwrap_or_else(|| self.copy_with(strides, Builder::shared))
    }

    /// If this only reorders the dims of a reduction, that reduction and the strides that would suit it.
    fn rearranged_source(self, strides: &[Size]) -> Option<(Tensor<'b>, Vec<Size>)> {
        let Kind::View { source, index, lookups } = self.kind() else { return None };
        let source = self.builder.tensor(source);
        let is_open = matches!(*source.node(), Node { kind: Kind::Fold { .. }, strides: None, .. });
        let stride = |position: &Size| match position.as_sym().and_then(crate::index::axis_number) {
            Some(dim) => strides.get(dim).cloned(),
            None => (*position == Size::ZERO).then_some(Size::ONE),
        };
        let own = index.iter().map(stride).collect::<Option<Vec<Size>>>()?;
        (is_open && lookups.is_empty() && source.numel() == self.numel()).then_some((source, own))
    }

    /// A window with any strides that torch allows.
    pub fn stored_anyhow(self) -> Tensor<'b> {
        let forwards = |at: &Strided| at.strides.iter().all(|stride| self.builder.facts.hint(stride) >= 0);
        let strides =
            self.position().filter(forwards).map_or_else(|| dense_like(&self.sizes(), &self.pace()), |at| at.strides);
        self.stored(&strides)
    }

    pub fn stored_contiguously(self) -> Tensor<'b> {
        self.stored(&contiguous_strides(&self.sizes()))
    }

    /// A window on memory that nothing else refers to.
    pub fn copied(self, strides: &[Size]) -> Tensor<'b> {
        self.copy_with(strides, Builder::unique)
    }

    fn copy_with(self, strides: &[Size], add: fn(&'b Builder<'b>, Node) -> Tensor<'b>) -> Tensor<'b> {
        let distinct = self.without_repeats(strides);
        let device = self.node().device;
        let ty = TensorType { dtype: self.dtype(), device, sizes: distinct.sizes(), strides: strides.to_vec() };
        let copy = add(self.builder, self.builder.laid_out(Kind::Copy(distinct.id), &ty));
        let at = Strided { root: copy.id, strides: ty.strides, offset: Size::ZERO };
        self.builder.window(at, self.dtype(), self.sizes())
    }

    /// Along a dim with stride zero there is only one element to write.
    pub fn without_repeats(self, strides: &[Size]) -> Tensor<'b> {
        let sizes = self.sizes();
        let repeated = (0..sizes.len()).filter(|dim| strides[*dim] == Size::ZERO && !sizes.contains(&Size::ZERO));
        repeated.fold(self, |tensor, dim| tensor.slice(dim, &Size::ZERO, &Size::ONE, &Size::ONE))
    }

    pub fn piece(self, strides: Vec<Size>, offset: Size) -> Piece {
        Piece { source: self.id, strides, offset }
    }
}
