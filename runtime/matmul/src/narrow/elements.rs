//! The types in which operands lie in memory.

use crate::Matrix;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    /// A float32 that is rounded to bfloat16 as it is read, which is autocast's cast.
    F32AsBf16,
    Bf16,
    F16,
    I8,
    U8,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Element::F32 | Element::F32AsBf16 => 4,
            Element::Bf16 | Element::F16 => 2,
            Element::I8 | Element::U8 => 1,
        }
    }
}

/// A [`Matrix`] of any element.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub data: *const u8,
    pub element: Element,
    pub batch: isize,
    pub row: isize,
    pub column: isize,
}

impl Operand {
    pub(crate) fn floats(Matrix { data, batch, row, column }: Matrix) -> Operand {
        Operand { data: data.cast(), element: Element::F32, batch, row, column }
    }

    fn moved(self, elements: isize) -> Operand {
        Operand { data: self.data.wrapping_offset(elements * self.element.bytes() as isize), ..self }
    }

    pub(crate) fn from(self, row: usize, column: usize) -> Operand {
        self.moved(row as isize * self.row + column as isize * self.column)
    }

    pub(crate) fn item(self, item: usize) -> Operand {
        self.moved(item as isize * self.batch)
    }

    pub(crate) fn transposed(self) -> Operand {
        Operand { row: self.column, column: self.row, ..self }
    }

    /// The same memory as words of four bytes, if `columns` elements of each row make whole, aligned words.
    pub fn as_words(self, columns: usize) -> Option<Matrix> {
        let per_word = (4 / self.element.bytes()) as isize;
        let Operand { data, batch, row, column, .. } = self;
        let are_whole = [batch, row, columns as isize].iter().all(|elements| elements % per_word == 0);
        let fits = per_word == 1 || (column == 1 && are_whole && data.addr().is_multiple_of(4));
        fits.then_some(Matrix { data: data.cast(), batch: batch / per_word, row: row / per_word, column })
    }
}

/// An [`Element`] that is known when the code is built. Loops over these are left for the compiler to vectorise.
pub trait Stored: Copy + Default {
    const IS_F16: bool = false;

    fn widened(self) -> f32;
}

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct F32AsBf16(f32);

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Bf16(u16);

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct F16(u16);

impl Stored for f32 {
    #[inline(always)]
    fn widened(self) -> f32 {
        self
    }
}

impl Stored for F32AsBf16 {
    /// To the nearest, and of two to the even one.
    #[inline(always)]
    fn widened(self) -> f32 {
        let bits = self.0.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
        if self.0.is_nan() { f32::NAN } else { f32::from_bits(rounded) }
    }
}

impl Stored for Bf16 {
    #[inline(always)]
    fn widened(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }
}

impl Stored for F16 {
    const IS_F16: bool = true;

    #[inline(always)]
    fn widened(self) -> f32 {
        const REBIAS: u32 = (127 - 15) << 23;
        let (sign, rest) = (u32::from(self.0 & 0x8000) << 16, u32::from(self.0 & 0x7fff));
        let magnitude = match rest {
            ..0x0400 => (rest as i32 as f32 / 16_777_216.0).to_bits(),
            0x7c00.. => (rest << 13) + 2 * REBIAS,
            _ => (rest << 13) + REBIAS,
        };
        f32::from_bits(sign | magnitude)
    }
}

macro_rules! integers {
    ($($integer:ty)*) => {$(
        impl Stored for $integer {
            #[inline(always)]
            fn widened(self) -> f32 {
                f32::from(self)
            }
        }
    )*};
}
integers!(i8 u8);

/// Evaluates `$body` with `$stored` as the type of an [`Element`].
macro_rules! with_stored {
    ($element:expr, $stored:ident => $body:expr) => {
        with_stored!($element, $stored => $body,
            F32: f32, F32AsBf16: $crate::narrow::elements::F32AsBf16, Bf16: $crate::narrow::elements::Bf16,
            F16: $crate::narrow::elements::F16, I8: i8, U8: u8)
    };
    ($element:expr, $stored:ident => $body:expr, $($name:ident: $ty:ty),*) => {
        match $element {$(
            $crate::Element::$name => {
                type $stored = $ty;
                $body
            }
        )*}
    };
}
pub(crate) use with_stored;
