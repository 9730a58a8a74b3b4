//! Words of four bytes that hold one, two or four steps along the depth.
//!
//! An instruction such as `vdpbf16ps` multiplies the parts of two words and adds them all to a sum. So the float32
//! microkernels, packing and convolutions serve these types unchanged, with another `mul_add` and a shorter depth.

use std::marker::PhantomData;

use super::elements::{Element, Operand, Stored, with_stored};
use crate::Matrix;
use crate::dots::STREAMS;
use crate::simd::Vector;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Float,
    Bf16Pair,
    I16Pair,
    /// The left operand of `vpdpbusd`.
    I8Quad,
    /// Its right operand, which must be unsigned: each element plus 128.
    RaisedQuad,
}

impl Format {
    pub fn per_word(self) -> usize {
        match self {
            Format::Float => 1,
            Format::Bf16Pair | Format::I16Pair => 2,
            Format::I8Quad | Format::RaisedQuad => 4,
        }
    }

    pub fn of_right(self) -> Format {
        if self == Format::I8Quad { Format::RaisedQuad } else { self }
    }

    /// Rows that run along the depth, if they are in this format already.
    pub fn in_place(self, operand: Operand, depth: usize) -> Option<Matrix> {
        let formats = (operand.element, self);
        let is_native = matches!(
            formats,
            (Element::F32, Format::Float) | (Element::Bf16, Format::Bf16Pair) | (Element::I8, Format::I8Quad)
        );
        operand.as_words(depth).filter(|_| is_native)
    }
}

/// Turns a block whose rows run along the depth into words. The last of each row is filled with zeros.
pub struct Conversion {
    pub source: Operand,
    pub rows: usize,
    pub depth: usize,
    pub format: Format,
    /// It lies the same way round as the source, so that both are walked in order.
    pub target: Matrix,
}

impl Conversion {
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&self) {
        let bf16 = |value: f32| (value.to_bits() >> 16) as u16;
        // SAFETY: the caller's source and target cover the block.
        unsafe {
            match self.format {
                Format::Float => with_stored!(self.source.element, S => self.widen::<V, S>()),
                Format::Bf16Pair => {
                    with_stored!(self.source.element, S => self.walk::<S, _, 2>(|it| bf16(it.widened())))
                }
                Format::I16Pair => self.walk::<i8, _, 2>(i16::from),
                Format::I8Quad => self.walk::<i8, _, 4>(|it| it),
                Format::RaisedQuad => self.walk::<i8, _, 4>(|it| it ^ i8::MIN),
            }
        }
    }

    #[inline(always)]
    unsafe fn widen<V: Vector, S: Stored>(&self) {
        let (source, target, runs, length) = match self.source {
            Operand { column: 1, .. } => (self.source, self.target, self.rows, self.depth),
            Operand { row: 1, .. } => (self.source.transposed(), self.target.transposed(), self.depth, self.rows),
            // SAFETY: as the caller promises.
            _ => return unsafe { self.walk::<S, _, 1>(S::widened) },
        };
        let whole = length - length % V::LANES;
        for run in 0..runs {
            let (from, to) = (source.from(run, 0).data.cast::<S>(), target.from(run, 0).data.cast_mut());
            // SAFETY: both runs have this length.
            unsafe {
                for first in (0..whole).step_by(V::LANES) {
                    load::<V, S>(from.add(first)).store(to.add(first));
                }
                (whole..length).for_each(|at| *to.add(at) = (*from.add(at)).widened());
            }
        }
    }

    /// `N` parts make a word.
    #[inline(always)]
    unsafe fn walk<S: Stored, Part: Copy + Default, const N: usize>(&self, convert: impl Fn(S) -> Part) {
        let Conversion { source, rows, depth, target, .. } = *self;
        let element = |row, step| source.from(row, step).data.cast::<S>();
        let word = |row, word| target.from(row, word).data.cast_mut().cast::<[Part; N]>();
        // SAFETY: every row and step lies within the block.
        unsafe {
            let done = if source.column == 1 {
                for row in 0..rows {
                    let parts = std::slice::from_raw_parts_mut(word(row, 0).cast::<Part>(), depth);
                    let elements = std::slice::from_raw_parts(element(row, 0), depth);
                    parts.iter_mut().zip(elements).for_each(|(part, element)| *part = convert(*element));
                }
                depth / N
            } else if source.row == 1 {
                for at in 0..depth / N {
                    let steps: [*const S; N] = std::array::from_fn(|part| element(0, at * N + part));
                    for (row, word) in std::slice::from_raw_parts_mut(word(0, at), rows).iter_mut().enumerate() {
                        *word = steps.map(|step| convert(*step.add(row)));
                    }
                }
                depth / N
            } else {
                0
            };
            for (at, row) in (done..depth.div_ceil(N)).flat_map(|at| (0..rows).map(move |row| (at, row))) {
                let part = |step| if step < depth { convert(*element(row, step)) } else { Part::default() };
                *word(row, at) = std::array::from_fn(|offset| part(at * N + offset));
            }
        }
    }
}

/// A whole vector of elements.
#[inline(always)]
pub unsafe fn load<V: Vector, S: Stored>(from: *const S) -> V {
    // SAFETY: the caller's memory covers a vector, and no instruction set has more lanes than this.
    unsafe {
        if S::IS_F16
            && let Some(vector) = V::load_f16(from.cast())
        {
            return vector;
        }
        let mut lanes = [0.0; 16];
        (0..V::LANES).for_each(|lane| lanes[lane] = (*from.add(lane)).widened());
        V::load(lanes.as_ptr())
    }
}

/// How words are multiplied, and how their sums are added.
pub trait Arithmetic<V>: Copy {
    unsafe fn add(left: V, right: V) -> V;
    unsafe fn mul_add(left: V, right: V, sums: V) -> V;
}

#[derive(Clone, Copy)]
pub struct Words<V, A>(V, PhantomData<A>);

impl<V, A> Words<V, A> {
    #[inline(always)]
    fn new(vector: V) -> Self {
        Words(vector, PhantomData)
    }
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each method only forwards, under the trait's conditions")]
impl<V: Vector, A: Arithmetic<V>> Vector for Words<V, A> {
    const LANES: usize = V::LANES;

    #[inline(always)]
    unsafe fn splat(word: f32) -> Self {
        Words::new(V::splat(word))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Words::new(V::load(from))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        self.0.store(to);
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, lanes: usize) -> Self {
        Words::new(V::load_first(from, lanes))
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, lanes: usize) {
        self.0.store_first(to, lanes);
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Words::new(A::add(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Words::new(A::mul_add(self.0, factor.0, addend.0))
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> (Self, Self) {
        let (low, high) = self.0.interleave(other.0);
        (Words::new(low), Words::new(high))
    }

    /// Only for sums that are floats.
    #[inline(always)]
    unsafe fn sum_each([a, b, c, d]: [Self; STREAMS]) -> Self {
        Words::new(V::sum_each([a.0, b.0, c.0, d.0]))
    }
}

/// Defines a static [`crate::Kernels`] that is `KERNELS` but for its arithmetic. Patches move with that of `$mover`,
/// since adding a float zero could change a word.
macro_rules! word_kernels {
    ($static:ident, $name:literal, $features:literal, $vector:ty, $arithmetic:ty, $mover:ty, $format:ident,
     vectors $($vectors:literal)+) => {
        pub static $static: Kernels = {
            use $crate::narrow::words::{Format, Words};

            #[target_feature(enable = $features)]
            unsafe fn outer<const R: usize, const W: usize>(tile: &Tile, ahead: &mut [$crate::ahead::Ahead; 2]) {
                // SAFETY: the caller's promises are passed on.
                unsafe { microkernels::outer::<Words<$vector, $arithmetic>, R, W>(tile, ahead) }
            }

            #[target_feature(enable = $features)]
            unsafe fn gather_patches(patches: &Patches<'_>) {
                // SAFETY: the caller's promises are passed on.
                unsafe { patches.run::<Words<$vector, $mover>, false>() }
            }

            Kernels {
                name: $name,
                format: Format::$format,
                outer: &[$([
                    outer::<1, $vectors>, outer::<2, $vectors>, outer::<3, $vectors>,
                    outer::<4, $vectors>, outer::<5, $vectors>, outer::<6, $vectors>,
                ]),+],
                gather_patches,
                ..KERNELS
            }
        };
    };
}
pub(crate) use word_kernels;
