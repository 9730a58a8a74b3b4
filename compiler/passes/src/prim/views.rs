//! Views, as index expressions.

use stoker_ir::types::contiguous_strides;
use stoker_ir::{DType, Size};

use super::{Builder, Kind, Strided, Tensor, same_layout};
use crate::index::{Ranges, axis, axis_number, dot, identity};

impl<'b> Builder<'b> {
    pub fn ranges<'a>(&'a self, extents: &'a [Size]) -> Ranges<'a> {
        Ranges { facts: self.facts, extents }
    }

    /// The value of an index over the axes of these sizes.
    pub fn index(&'b self, value: Size, sizes: Vec<Size>) -> Tensor<'b> {
        let pace = vec![0; sizes.len()];
        self.computed(Kind::Index(value), DType::I64, sizes, pace)
    }
}

impl<'b> Tensor<'b> {
    /// This tensor at `index`, which is over the axes of `sizes`.
    pub fn view(self, sizes: Vec<Size>, index: Vec<Size>) -> Tensor<'b> {
        let builder = self.builder;
        let own_axes = identity(&sizes);
        let ranges = builder.ranges(&sizes);
        let index: Vec<Size> = index.iter().map(|size| ranges.substitute(size, &|dim| own_axes[dim].clone())).collect();
        if sizes == self.sizes() && index == own_axes {
            return self;
        }
        let through = |size: &Size| ranges.substitute(size, &|dim| index[dim].clone());
        match self.kind() {
            Kind::Scalar(scalar) => return builder.filled(scalar, self.dtype(), sizes),
            Kind::Index(value) => return builder.index(through(&value), sizes.clone()),
            Kind::View { source, index: inner, lookups } if lookups.is_empty() => {
                return builder.tensor(source).view(sizes.clone(), inner.iter().map(through).collect());
            }
            Kind::Window(_) => {
                if let Some(at) = self.position_of(&index, &sizes) {
                    return builder.window(at, self.dtype(), sizes);
                }
            }
            _ => {}
        }
        let pace = self.pace_through(&index, &sizes);
        builder.computed(Kind::View { source: self.id, index, lookups: Vec::new() }, self.dtype(), sizes, pace)
    }

    /// As [`Tensor::view`], where the axes after those of `sizes` take checked values from other tensors.
    pub fn gather(self, sizes: Vec<Size>, index: Vec<Size>, lookups: &[(Tensor<'b>, Size)]) -> Tensor<'b> {
        let pace = self.builder.dense_pace(&sizes, &vec![0; sizes.len()]);
        let lookup = |(values, bound): &(Tensor<'b>, Size)| {
            self.builder.require_positive(bound);
            (values.cast(DType::I64).expand(&sizes).id, bound.clone())
        };
        let lookups = lookups.iter().map(lookup).collect();
        self.builder.computed(Kind::View { source: self.id, index, lookups }, self.dtype(), sizes, pace)
    }

    fn pace_through(self, index: &[Size], sizes: &[Size]) -> Vec<i64> {
        let pace: Vec<Size> = self.pace().into_iter().map(Size::Const).collect();
        let flat = dot(index, &pace);
        let after_step = |dim: Option<usize>| {
            let mut place = |sym| axis_number(sym).map_or(Size::from(sym), |n| i64::from(Some(n) == dim).into());
            self.builder.facts.hint(&flat.substitute(&mut place))
        };
        let start = after_step(None);
        (0..sizes.len()).map(|dim| after_step(Some(dim)).wrapping_sub(start).saturating_abs()).collect()
    }

    pub fn reshape(self, sizes: &[Size]) -> Tensor<'b> {
        let own = self.sizes();
        if own == sizes {
            return self;
        }
        if let Kind::Window(at) = self.kind()
            && (same_layout(&own, &at.strides, &contiguous_strides(&own)) || sizes.contains(&Size::ZERO))
        {
            let at = Strided { strides: contiguous_strides(sizes), ..at };
            return self.builder.window(at, self.dtype(), sizes.to_vec());
        }
        // Runs of dims that hold the same elements on both sides are independent of each other.
        let (ranges, axes) = (self.builder.ranges(sizes), identity(sizes));
        let (mut index, mut first) = (Vec::new(), 0);
        while index.len() < own.len() {
            let (old, new) = (&own[index.len()..], &sizes[first..]);
            let matching = |count| Some((count, (0..=new.len()).find(|n| same_product(&old[..count], &new[..*n]))?));
            let (old_count, new_count) = (1..old.len()).find_map(matching).unwrap_or((old.len(), new.len()));
            let position = dot(&axes[first..first + new_count], &contiguous_strides(&new[..new_count]));
            index.extend(ranges.unflatten(&position, &old[..old_count]));
            first += new_count;
        }
        self.view(sizes.to_vec(), index)
    }

    /// Result dim `i` is dim `dims[i]` of this.
    pub fn permute(self, dims: &[usize]) -> Tensor<'b> {
        let mut index = vec![Size::ZERO; dims.len()];
        dims.iter().enumerate().for_each(|(new, old)| index[*old] = axis(new));
        self.view(dims.iter().map(|dim| self.size(*dim)).collect(), index)
    }

    /// Broadcasts. Only a literal one repeats: the trace has guarded that other sizes which meet are equal.
    pub fn expand(self, sizes: &[Size]) -> Tensor<'b> {
        let own = self.sizes();
        if own == sizes {
            return self;
        }
        let Some(added) = sizes.len().checked_sub(own.len()) else {
            self.builder.refuse();
            return self.view(sizes.to_vec(), vec![Size::ZERO; own.len()]);
        };
        let along = |(dim, size): (usize, &Size)| {
            if *size == Size::ONE {
                return Size::ZERO;
            }
            if (size - &sizes[added + dim]).as_const().is_some_and(|excess| excess != 0) {
                self.builder.refuse();
            }
            axis(added + dim)
        };
        self.view(sizes.to_vec(), own.iter().enumerate().map(along).collect())
    }

    pub fn slice(self, dim: usize, start: &Size, step: &Size, length: &Size) -> Tensor<'b> {
        let mut sizes = self.sizes();
        let mut index: Vec<Size> = (0..sizes.len()).map(axis).collect();
        sizes[dim] = length.clone();
        index[dim] = axis(dim) * step + start;
        self.view(sizes, index)
    }

    pub fn select(self, dim: usize, position: &Size) -> Tensor<'b> {
        let mut sizes = self.sizes();
        sizes.remove(dim);
        let mut index: Vec<Size> = (0..sizes.len()).map(axis).collect();
        index.insert(dim, position.clone());
        self.view(sizes, index)
    }

    pub fn unsqueeze(self, dim: usize) -> Tensor<'b> {
        let mut sizes = self.sizes();
        sizes.insert(dim, Size::ONE);
        let index = (0..sizes.len()).filter(|other| *other != dim).map(axis).collect();
        self.view(sizes, index)
    }

    /// A vector as a tensor of this rank that lies along one dim.
    pub fn along(self, dim: usize, rank: usize) -> Tensor<'b> {
        let mut sizes = vec![Size::ONE; rank];
        sizes[dim] = self.numel();
        self.reshape(&sizes)
    }

    /// Each element's position along a dim.
    pub fn positions(self, dim: usize) -> Tensor<'b> {
        self.builder.index(identity(&self.sizes()).swap_remove(dim), self.sizes())
    }
}

fn same_product(a: &[Size], b: &[Size]) -> bool {
    Size::product(a) == Size::product(b)
}
