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
    /// The weights of a layer that feeds another.
    Feeder,
    /// The partial sums of a convolution's weight gradient.
    Slices,
}

thread_local! {
    static SPARE: [Cell<Vec<Line>>; 6] = const { [const { Cell::new(Vec::new()) }; 6] };
}

/// Goes back to its thread when dropped.
pub struct Workspace {
    /// `None` if it does not go back.
    purpose: Option<Purpose>,
    lines: Vec<Line>,
}

impl Workspace {
    pub fn new(purpose: Purpose, floats: usize) -> Workspace {
        let mut lines = SPARE.with(|spare| spare[purpose as usize].take());
        lines.resize(lines.len().max(floats.div_ceil(16)), Line([0.0; 16]));
        Workspace { purpose: Some(purpose), lines }
    }

    /// Memory that belongs to no thread.
    pub fn lasting(floats: usize) -> Workspace {
        Workspace { purpose: None, lines: vec![Line([0.0; 16]); floats.div_ceil(16)] }
    }

    pub fn read(&self) -> *const f32 {
        self.lines.as_ptr().cast()
    }

    /// It holds whatever its last user left.
    pub fn floats(&mut self) -> *mut f32 {
        self.lines.as_mut_ptr().cast()
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if let Some(purpose) = self.purpose {
            SPARE.with(|spare| spare[purpose as usize].set(std::mem::take(&mut self.lines)));
        }
    }
}
