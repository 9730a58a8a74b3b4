//! The memory that holds a running kernel's registers.

use std::cell::Cell;

use stoker_ir::DType;

/// How a register is held. Every integer is an `i64`, and so are the bits of a half.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Bool,
    Int,
    F32,
    F64,
}

impl Class {
    pub fn of(dtype: DType) -> Class {
        match dtype {
            DType::Bool => Class::Bool,
            DType::F32 => Class::F32,
            DType::F64 => Class::F64,
            _ => Class::Int,
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Class::Bool => 1,
            Class::F32 => 4,
            Class::Int | Class::F64 => 8,
        }
    }
}

/// A register's place in the frame.
#[derive(Clone, Copy)]
pub struct Slot {
    /// In words of eight bytes.
    pub offset: usize,
    pub dtype: DType,
    /// Whether it holds a tile rather than one value.
    pub wide: bool,
}

/// A type of at most eight bytes for which any bits are a value.
pub trait Lane: Copy + Default + PartialOrd {}
impl Lane for u8 {}
impl Lane for i64 {}
impl Lane for f32 {}
impl Lane for f64 {}

pub struct Frame(Vec<Cell<u64>>);

impl Frame {
    pub fn new(bytes: usize) -> Frame {
        Frame(vec![Cell::new(0); bytes.div_ceil(8)])
    }

    #[inline]
    pub fn lanes<T: Lane>(&self, slot: Slot, count: usize) -> &[Cell<T>] {
        let words = &self.0[slot.offset..][..(count * size_of::<T>()).div_ceil(8)];
        // SAFETY: the words cover `count` lanes and are aligned for them, any bits are a lane, and cells may alias.
        unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), count) }
    }
}
