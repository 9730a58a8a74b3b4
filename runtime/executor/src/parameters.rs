//! What a launch gives its kernel, on any device, as numbers that each run works out.

use stoker_ir::loops::Kernel;
use stoker_ir::{Real, Size, program};

use crate::numbers::{Number, Numbers, Span};

pub(crate) struct Parameters {
    /// Each with its offset in bytes.
    pub buffers: Vec<(usize, Number)>,
    pub ints: Span,
    pub reals: Vec<Real>,
    /// Of the grid.
    pub points: Number,
    /// For each point.
    pub scratch_bytes: Number,
}

impl Parameters {
    pub fn link(launch: &program::Launch, kernel: &Kernel, numbers: &mut Numbers) -> Parameters {
        let length = |size: &Size| size.substitute(&mut |sym| launch.ints[sym.index()].clone()).maximum(&Size::ZERO);
        let points = kernel.grid.iter().fold(Size::ONE, |points, (_, extent)| points * length(extent));
        let scratch_bytes = kernel.scratch.iter().fold(Size::ZERO, |total, (dtype, elements)| {
            total + (length(elements) * dtype.bytes() as i64).ceil_div(&64.into()) * 64
        });
        let buffers = launch.buffers.iter().zip(&kernel.buffers);
        Parameters {
            buffers: buffers.map(|((id, at), dtype)| (id.index(), numbers.add(&(at * dtype.bytes() as i64)))).collect(),
            ints: numbers.add_all(&launch.ints),
            reals: launch.reals.clone(),
            points: numbers.add(&points),
            scratch_bytes: numbers.add(&scratch_bytes),
        }
    }

    pub fn addresses(&self, data: &[*mut u8], numbers: &[i64]) -> impl Iterator<Item = *mut u8> {
        self.buffers.iter().map(|&(buffer, offset)| data[buffer].wrapping_offset(numbers[offset] as isize))
    }
}
