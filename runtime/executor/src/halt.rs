//! Why steps could not be linked, or stopped.

use stoker_ir::Device;
use stoker_ir::program::Raises;

#[derive(Debug)]
pub enum Halt {
    /// A kernel met a bad value. It holds the kernel's label.
    Check(Raises, String),
    Assert,
    /// Some earlier kernel has failed on the GPU, and every call from now on says so.
    DeviceAssert,
    OutOfMemory,
    OutOfGpuMemory,
    /// Our own bug.
    Fault(String),
}

impl Halt {
    pub fn no_room_on(device: Device) -> Halt {
        if matches!(device, Device::Cuda(_)) { Halt::OutOfGpuMemory } else { Halt::OutOfMemory }
    }
}

pub(crate) fn malformed(what: &str) -> Halt {
    Halt::Fault(format!("cannot link a program: {what}"))
}

impl From<stoker_cuda::Error> for Halt {
    fn from(error: stoker_cuda::Error) -> Halt {
        match &error {
            stoker_cuda::Error::Call { code, .. } if *code == stoker_cuda::OUT_OF_MEMORY => Halt::OutOfGpuMemory,
            stoker_cuda::Error::Call { code, .. } if *code == stoker_cuda::ASSERT => Halt::DeviceAssert,
            _ => Halt::Fault(error.to_string()),
        }
    }
}
