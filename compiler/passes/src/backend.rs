//! One description of each back end. The passes ask it what they need to know, and never which device it is.

use bincode::{Decode, Encode};
use stoker_ir::{DType, Device};

#[derive(Clone, Copy, Debug)]
pub struct Backend {
    /// Kernels compute only tensors on this device. ATen computes the others.
    pub device: Device,
    /// Whether products, convolutions and attention have kernels of ours, which take epilogues. If not, ATen does them.
    pub has_prebuilt: bool,
    pub processor: Processor,
    pub arena: Arena,
    /// Whether the lanes of a vector loop are threads, all of which also run what lies outside that loop.
    pub lanes_are_threads: bool,
    /// Whether launches that do the same to each of many tensors can be one launch.
    pub takes_lists: bool,
    /// Whether kernels work out the masks of `native_dropout`. That takes a step on the host for each.
    pub draws_dropout: bool,
    /// Repeating this many instructions, once or twice, costs no more than keeping their result.
    pub cheap_instructions: i64,
    /// Tiny stages that have nothing to do with each other share a launch, up to so many.
    pub most_tiny_stages: usize,
    pub breadth: Breadth,
    pub eager: Eager,
}

/// Which temporaries share the slots of one block. Each of the others comes from torch's allocator.
#[derive(Clone, Copy, Debug)]
pub struct Arena {
    /// In bytes. A larger one can take the memory of an input that has been released.
    pub largest: i64,
    /// Whether ATen may be given them. On a GPU, a tensor over foreign memory costs more than a new one.
    pub serves_aten: bool,
}

/// What a CPU has for types narrower than float32.
#[derive(Clone, Copy, Debug, Default, Encode, Decode)]
pub struct Processor {
    pub multiplies_bf16_pairs: bool,
    pub multiplies_bytes: bool,
    /// Intel's AMX, which only ATen uses.
    pub has_tiles: bool,
}

/// How many independent pieces of work keep a device busy.
#[derive(Clone, Copy, Debug)]
pub struct Breadth {
    /// With this many rows every thread, or every multiprocessor, has work.
    pub rows: i64,
    /// A sum over columns is cut into about this many blocks of rows.
    pub blocks: i64,
    /// The most rows of such a block.
    pub longest_block: i64,
}

/// Where eager's own kernels differ between devices.
#[derive(Clone, Copy, Debug)]
pub struct Eager {
    /// Outside training, a batch norm returns its running statistics, and not empty tensors.
    pub returns_running_statistics: bool,
    /// Dividing integers by zero raises. If not, the result is the hardware's.
    pub checks_divisors: bool,
    /// A standard deviation's squares are taken in float64.
    pub squares_in_double: bool,
    /// `index_add_` adds its rows in order.
    pub adds_rows_in_order: bool,
    /// `bernoulli_` draws the same mask whatever the tensor's type.
    pub draws_masks_alike: bool,
}

impl Backend {
    pub fn of(device: Device, processor: Processor) -> Backend {
        match device {
            Device::Cpu | Device::Meta => Backend {
                device,
                has_prebuilt: true,
                processor,
                arena: Arena { largest: 32 << 20, serves_aten: true },
                lanes_are_threads: false,
                takes_lists: false,
                draws_dropout: false,
                cheap_instructions: 3,
                most_tiny_stages: usize::MAX,
                breadth: Breadth { rows: 16, blocks: 32, longest_block: 128 },
                eager: Eager {
                    returns_running_statistics: false,
                    checks_divisors: true,
                    squares_in_double: true,
                    adds_rows_in_order: true,
                    draws_masks_alike: true,
                },
            },
            Device::Cuda(_) => Backend {
                device,
                has_prebuilt: false,
                processor: Processor::default(),
                arena: Arena { largest: 8 << 20, serves_aten: false },
                lanes_are_threads: true,
                takes_lists: true,
                draws_dropout: true,
                // A large GPU does about ten instructions in the time that it moves one byte.
                cheap_instructions: 24,
                // The assembler starts all their loads at once, and with more it runs out of registers.
                most_tiny_stages: 16,
                breadth: Breadth { rows: 128, blocks: 512, longest_block: 32 },
                eager: Eager {
                    returns_running_statistics: true,
                    checks_divisors: false,
                    squares_in_double: false,
                    adds_rows_in_order: false,
                    draws_masks_alike: false,
                },
            },
        }
    }
}

impl Default for Backend {
    fn default() -> Backend {
        Backend::of(Device::Cpu, Processor::default())
    }
}

impl Processor {
    /// Whether ATen is the faster at multiplying so many rows of this type. Few rows only wait for memory.
    pub fn leaves_to_aten(&self, dtype: DType, rows: i64) -> bool {
        self.has_tiles && matches!(dtype, DType::BF16 | DType::I8) && rows > 16
    }
}
