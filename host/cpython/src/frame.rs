//! The head of CPython's interpreter frame, which is private and moves from version to version.

use crate::layout::Ptr;

/// A pointer to an object, or null. From 3.14 on, its low bits say how it is counted.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Reference(Ptr);

impl Reference {
    pub fn object(self) -> Ptr {
        self.0.map_addr(|address| address & !3)
    }
}

#[repr(C)]
pub(crate) struct RawFrame {
    #[cfg(Py_3_12)]
    pub code: Reference,
    #[cfg(Py_3_12)]
    previous: *mut RawFrame,
    pub function: Reference,
    globals: Ptr,
    builtins: Ptr,
    locals: Ptr,
    #[cfg(not(Py_3_12))]
    pub code: Reference,
    frame_object: Ptr,
    #[cfg(not(Py_3_12))]
    previous: *mut RawFrame,
    instruction: *mut u16,
    #[cfg(not(Py_3_14))]
    stack_top: std::ffi::c_int,
    #[cfg(Py_3_14)]
    stack_top: *const Reference,
    #[cfg(not(Py_3_12))]
    is_entry: bool,
    #[cfg(Py_3_12)]
    return_offset: u16,
    /// Zero if the thread owns it, and not a generator.
    owner: u8,
    slots: [Reference; 0],
}

impl RawFrame {
    /// Whether a live frame that is about to run starts from its beginning.
    pub unsafe fn is_new(frame: *const RawFrame) -> bool {
        // SAFETY: the caller's frame is live.
        unsafe { (*frame).owner == 0 }
    }

    /// The locals, cells and free variables of a new frame.
    pub unsafe fn slots<'a>(frame: *const RawFrame) -> &'a [Reference] {
        // SAFETY: the caller's frame is live. Its stack, which is still empty, starts where the slots end.
        unsafe {
            let first = (&raw const (*frame).slots).cast::<Reference>();
            #[cfg(not(Py_3_14))]
            let count = (*frame).stack_top;
            #[cfg(Py_3_14)]
            let count = (*frame).stack_top.offset_from(first);
            std::slice::from_raw_parts(first, count as usize)
        }
    }
}
