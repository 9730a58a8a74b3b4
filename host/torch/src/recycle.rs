//! Routes the large CPU tensors that a plan makes, its ATen calls' included, to the [`Heap`].
//!
//! torch's CPU allocator is wrapped once. On a thread that is not running a plan, the wrapper only forwards.
//! The tensors are ordinary ones: they can be resized, shared and sent to other threads.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::OnceLock;

use crate::Torch;
use crate::layout::DataPtr;
use crate::torch::CPU;
use stoker_process::heap::{Heap, SMALLEST};

/// Positions in the vtable of a `c10::Allocator`. The two destructors come first.
const ALLOCATE: usize = 2;
const RAW_DELETER: usize = 4;
/// More entries than any supported torch has.
const ENTRIES: usize = 12;
/// The offset to the top of the object, and its type information, lie before a vtable's first entry.
const PREFIX: usize = 2;

type Deleter = unsafe extern "C" fn(*mut u8);
/// It throws when memory runs out.
type Allocate = unsafe extern "C-unwind" fn(*const c_void, usize) -> DataPtr;

struct Original {
    allocator: usize,
    allocate: Allocate,
    deleter: Deleter,
}

static ORIGINAL: OnceLock<Option<Original>> = OnceLock::new();

thread_local!(static ACTIVE: Cell<bool> = const { Cell::new(false) });

fn original() -> &'static Original {
    ORIGINAL.wait().as_ref().expect("the wrapper is installed only around an allocator")
}

unsafe extern "C-unwind" fn allocate(_this: *const c_void, bytes: usize) -> DataPtr {
    if bytes >= SMALLEST
        && ACTIVE.get()
        // The original reports to the profiler.
        && !crate::profiler::watches_memory()
        && let Some(data) = Heap::existing().and_then(|heap| heap.allocate(bytes))
    {
        return DataPtr { data: data.as_ptr(), deleter: Some(delete), context: data.as_ptr(), device: [CPU, -1] };
    }
    let original = original();
    // SAFETY: this is the call that torch meant to make.
    unsafe { (original.allocate)(original.allocator as *const c_void, bytes) }
}

unsafe extern "C" fn delete(data: *mut u8) {
    match Heap::existing().filter(|heap| heap.holds(data)) {
        Some(heap) => heap.free(data),
        // SAFETY: any other block came from the original allocator.
        None => unsafe { (original().deleter)(data) },
    }
}

extern "C" fn raw_deleter(_this: *const c_void) -> Deleter {
    delete
}

/// Leaves alone an allocator that someone else installed, or that does not behave as expected.
fn install(torch: &Torch) -> Option<Original> {
    Heap::get()?;
    // SAFETY: the default allocator has no fields, so a copy of its vtable makes another one. The two entries
    // that are replaced are tried first. Entries past the vtable's end are neighbouring constants, never called.
    unsafe {
        let allocator = (torch.symbols.default_cpu_allocator)();
        if (torch.symbols.cpu_allocator)() != allocator {
            return None;
        }
        let mut vtable = (*allocator.cast::<*const usize>()).sub(PREFIX).cast::<[usize; PREFIX + ENTRIES]>().read();
        let entries = &mut vtable[PREFIX..];
        let original = std::mem::transmute::<usize, Allocate>(entries[ALLOCATE]);
        let deleter =
            std::mem::transmute::<usize, extern "C" fn(*const c_void) -> usize>(entries[RAW_DELETER])(allocator);
        let sample = original(allocator, 1);
        let sample_deleter =
            sample.deleter.filter(|found| *found as usize == deleter && sample.context == sample.data)?;
        sample_deleter(sample.context);

        entries[ALLOCATE] = allocate as *const () as usize;
        entries[RAW_DELETER] = raw_deleter as *const () as usize;
        let wrapper: &'static *const usize = Box::leak(Box::new(Box::leak(Box::new(vtable))[PREFIX..].as_ptr()));
        (torch.symbols.set_allocator)(CPU, std::ptr::from_ref(wrapper).cast(), 0);
        Some(Original { allocator: allocator as usize, allocate: original, deleter: sample_deleter })
    }
}

/// While this lives, the calling thread's large CPU tensors reuse memory.
#[must_use]
pub struct Recycling {
    before: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl Torch {
    pub fn recycling(&self) -> Recycling {
        ORIGINAL.get_or_init(|| install(self));
        Recycling { before: ACTIVE.replace(true), on_this_thread: PhantomData }
    }
}

impl Drop for Recycling {
    fn drop(&mut self) {
        ACTIVE.set(self.before);
    }
}

/// Hands the memory that is kept for reuse back to the kernel.
pub fn release_memory() {
    if let Some(heap) = Heap::existing() {
        heap.release_idle();
    }
}
