//! Random tensors that cannot be overrun unnoticed.

use fastrand::Rng;
use stoker_matmul::Matrix;

const PAGE: usize = 64 << 10;

/// A batch of matrices that ends at a page that may not be touched. Gaps between its elements hold NaN.
pub struct Fenced {
    mapping: *mut libc::c_void,
    mapped_bytes: usize,
    length: usize,
    sizes: [usize; 3],
    pub matrix: Matrix,
}

impl Fenced {
    pub fn new(rng: &mut Rng, sizes: [usize; 3], strides: [usize; 3]) -> Fenced {
        let span = || 1 + sizes.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>();
        let length = if sizes.contains(&0) { 0 } else { span() };
        let usable = (4 * length).next_multiple_of(PAGE);
        let [batch, row, column] = strides.map(|stride| stride as isize);
        // SAFETY: the mapping is new, and all that is written lies before its last page.
        unsafe {
            let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let mapping = libc::mmap(std::ptr::null_mut(), usable + PAGE, access, kind, -1, 0);
            assert_eq!(libc::mprotect(mapping.byte_add(usable), PAGE, libc::PROT_NONE), 0);
            let data = mapping.byte_add(usable).cast::<f32>().sub(length);
            std::slice::from_raw_parts_mut(data, length).fill(f32::NAN);
            let fenced = Fenced {
                mapping,
                mapped_bytes: usable + PAGE,
                length,
                sizes,
                matrix: Matrix { data, batch, row, column },
            };
            positions(sizes).for_each(|at| *data.add(fenced.offset(at)) = 2.0 * rng.f32() - 1.0);
            fenced
        }
    }

    pub fn any_layout(rng: &mut Rng, sizes: [usize; 3]) -> Fenced {
        let ([_, rows, columns], gap) = (sizes, rng.usize(..2) * rng.usize(..20));
        let (row, column) = match rng.u8(..12) {
            0 => (0, 1),
            1 => (1, 0),
            2 => (2 * columns + gap, 2),
            3..8 => (1, rows + gap),
            _ => (columns + gap, 1),
        };
        let batch = if rng.u8(..4) == 0 { 0 } else { rows * row + columns * column };
        Fenced::new(rng, sizes, [batch, row, column])
    }

    fn offset(&self, [item, row, column]: [usize; 3]) -> usize {
        item * self.matrix.batch as usize + row * self.matrix.row as usize + column * self.matrix.column as usize
    }

    pub fn all(&self) -> &[f32] {
        // SAFETY: these floats were written in `new`.
        unsafe { std::slice::from_raw_parts(self.matrix.data, self.length) }
    }

    pub fn get(&self, at: [usize; 3]) -> f64 {
        self.all()[self.offset(at)].into()
    }

    pub fn duplicate(&self) -> Fenced {
        let strides = [self.matrix.batch, self.matrix.row, self.matrix.column].map(|stride| stride as usize);
        let copy = Fenced::new(&mut Rng::with_seed(0), self.sizes, strides);
        // SAFETY: the two have one length.
        unsafe { copy.matrix.data.cast_mut().copy_from(self.matrix.data, self.length) };
        copy
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: nothing uses the mapping any more.
        unsafe { libc::munmap(self.mapping, self.mapped_bytes) };
    }
}

pub fn positions([items, rows, columns]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..items).flat_map(move |item| (0..rows).flat_map(move |row| (0..columns).map(move |column| [item, row, column])))
}
