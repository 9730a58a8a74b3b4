//! The device that a graph's kernels are for, and what that changes in how work is cut up.

use stoker_ir::graph::Graph;
use stoker_ir::{DType, Device};

/// The GPU that holds most of a graph's values, or the CPU if none holds any.
pub fn kernel_device(graph: &Graph) -> Device {
    let mut values = [0_usize; 256];
    for ty in &graph.types {
        if let Device::Cuda(index) = ty.device {
            values[usize::from(index)] += 1;
        }
    }
    let busiest = (0..=u8::MAX).rev().max_by_key(|index| values[usize::from(*index)]);
    busiest.filter(|index| values[usize::from(*index)] > 0).map_or(Device::Cpu, Device::Cuda)
}

/// What a CPU has for types narrower than float32.
#[derive(Clone, Copy, Debug, Default)]
pub struct Processor {
    pub multiplies_bf16_pairs: bool,
    pub multiplies_bytes: bool,
    /// Intel's AMX, which only ATen uses.
    pub has_tiles: bool,
}

impl Processor {
    /// Whether ATen is the faster at multiplying so many rows of this type. Few rows only wait for memory.
    pub fn leaves_to_aten(&self, dtype: DType, rows: i64) -> bool {
        self.has_tiles && matches!(dtype, DType::BF16 | DType::I8) && rows > 16
    }
}

/// How many independent pieces of work keep a device busy.
#[derive(Clone, Copy)]
pub struct Breadth {
    /// With this many rows every thread, or every multiprocessor, has work.
    pub rows: i64,
    /// A sum over columns is cut into about this many blocks of rows.
    pub blocks: i64,
}

impl Breadth {
    pub fn of(device: Device) -> Breadth {
        match device {
            Device::Cuda(_) => Breadth { rows: 128, blocks: 512 },
            Device::Cpu | Device::Meta => Breadth { rows: 16, blocks: 32 },
        }
    }
}
