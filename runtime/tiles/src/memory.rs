//! Moves tiles between tensors and the frame.

use std::cell::Cell;
use std::ffi::c_void;

use half::{bf16, f16};
use stoker_ir::DType;

use crate::frame::{Frame, Lane, Slot};

/// A type in a tensor, and how the frame holds it.
trait Element: Copy {
    type Held: Lane;
    fn hold(self) -> Self::Held;
    fn release(held: Self::Held) -> Self;
    fn plus(self, other: Self) -> Self;
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Flag(u8);

macro_rules! elements {
    ($($element:ty as $held:ty: $hold:expr, $release:expr, $plus:expr;)*) => {$(
        impl Element for $element {
            type Held = $held;
            fn hold(self) -> $held {
                $hold(self)
            }
            fn release(held: $held) -> Self {
                $release(held)
            }
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
        }
    )*};
}

elements! {
    Flag as u8: |x: Flag| u8::from(x.0 != 0), Flag, |a: Flag, b: Flag| Flag(a.hold() | b.0);
    u8 as i64: i64::from, |x| x as u8, u8::wrapping_add;
    i8 as i64: i64::from, |x| x as i8, i8::wrapping_add;
    i16 as i64: i64::from, |x| x as i16, i16::wrapping_add;
    i32 as i64: i64::from, |x| x as i32, i32::wrapping_add;
    i64 as i64: i64::from, i64::from, i64::wrapping_add;
    f16 as i64: |x: f16| x.to_bits().into(), |x| f16::from_bits(x as u16), std::ops::Add::add;
    bf16 as i64: |x: bf16| x.to_bits().into(), |x| bf16::from_bits(x as u16), std::ops::Add::add;
    f32 as f32: f32::from, f32::from, std::ops::Add::add;
    f64 as f64: f64::from, f64::from, std::ops::Add::add;
}

/// Which element each lane means.
#[derive(Clone, Copy)]
pub enum Positions<'a> {
    Strided { first: i64, stride: i64 },
    Listed(&'a [Cell<i64>]),
}

#[derive(Clone, Copy)]
pub enum Direction {
    Load { mask: Option<Slot> },
    Store { add: bool },
}

pub struct Transfer<'a> {
    pub frame: &'a Frame,
    pub register: Slot,
    pub memory: *mut c_void,
    pub positions: Positions<'a>,
    pub count: usize,
}

impl Transfer<'_> {
    /// # Safety
    /// The memory must hold the register's type at the position of each lane that is not masked off.
    pub unsafe fn run(&self, direction: Direction) {
        let typed = match self.register.dtype {
            DType::Bool => Self::run_as::<Flag>,
            DType::U8 => Self::run_as::<u8>,
            DType::I8 => Self::run_as::<i8>,
            DType::I16 => Self::run_as::<i16>,
            DType::I32 => Self::run_as::<i32>,
            DType::I64 => Self::run_as::<i64>,
            DType::F16 => Self::run_as::<f16>,
            DType::BF16 => Self::run_as::<bf16>,
            DType::F32 => Self::run_as::<f32>,
            DType::F64 => Self::run_as::<f64>,
            other => unreachable!("kernels cannot hold {}", other.name()),
        };
        // SAFETY: as the caller promises.
        unsafe { typed(self, direction) }
    }

    unsafe fn run_as<E: Element>(&self, direction: Direction) {
        let lanes = self.frame.lanes::<E::Held>(self.register, self.count).iter().enumerate();
        let element = |position: i64| self.memory.cast::<E>().wrapping_offset(position as isize);
        let address = |lane: usize| match self.positions {
            Positions::Strided { first, stride } => element(first.wrapping_add(stride.wrapping_mul(lane as i64))),
            Positions::Listed(positions) => element(positions[lane].get()),
        };
        // SAFETY: only the positions that the caller vouches for are touched.
        unsafe {
            match (direction, self.positions) {
                (Direction::Load { mask: None }, Positions::Strided { first, stride: 1 }) => {
                    lanes.for_each(|(lane, held)| held.set(element(first).wrapping_add(lane).read().hold()));
                }
                (Direction::Store { add: false }, Positions::Strided { first, stride: 1 }) => {
                    lanes.for_each(|(lane, held)| *element(first).wrapping_add(lane) = E::release(held.get()));
                }
                (Direction::Load { mask }, _) => {
                    let mask = mask.map(|mask| self.frame.lanes::<u8>(mask, self.count));
                    for (lane, held) in lanes {
                        let on = mask.is_none_or(|mask| mask[lane].get() != 0);
                        held.set(if on { address(lane).read().hold() } else { E::Held::default() });
                    }
                }
                (Direction::Store { add }, _) => {
                    for (lane, held) in lanes {
                        let (place, value) = (address(lane), E::release(held.get()));
                        *place = if add { place.read().plus(value) } else { value };
                    }
                }
            }
        }
    }
}
