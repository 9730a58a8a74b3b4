//! Each thread's memory for packed operands, kept between products so that none faults in fresh pages.

use std::cell::Cell;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; 16]);

#[derive(Clone, Copy)]
pub enum Purpose {
    Left,
    Right,
    Out,
    /// A convolution's operand on its way to or from a product.
    Staging,
}

thread_local! {
    static SPARE: [Cell<Vec<Line>>; 4] = const { [const { Cell::new(Vec::new()) }; 4] };
}

/// Goes back to its thread when dropped. An epilogue that multiplies meanwhile gets memory of its own.
pub struct Workspace {
    purpose: Purpose,
    lines: Vec<Line>,
}

impl Workspace {
    pub fn new(purpose: Purpose, floats: usize) -> Workspace {
        let mut lines = SPARE.with(|spare| spare[purpose as usize].take());
        lines.resize(lines.len().max(floats.div_ceil(16)), Line([0.0; 16]));
        Workspace { purpose, lines }
    }

    /// It holds whatever its last user left.
    pub fn floats(&mut self) -> *mut f32 {
        self.lines.as_mut_ptr().cast()
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        SPARE.with(|spare| spare[self.purpose as usize].set(std::mem::take(&mut self.lines)));
    }
}
