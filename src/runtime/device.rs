//! Where work runs.

use std::{ffi::c_void, fmt};

use crate::plan::Target;
use crate::{ErrorKind, Result, cuda};

/// The CPU or one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    /// The host's cores.
    Cpu,
    /// The GPU with this CUDA ordinal.
    Cuda(usize),
}

impl Device {
    /// The first GPU, else the CPU. A GPU that this build cannot use is an error.
    pub fn best() -> Result<Self> {
        match cuda::gpu(0) {
            Ok(_) => Ok(Self::Cuda(0)),
            Err(error) if error.kind() == ErrorKind::NoDevice => Ok(Self::Cpu),
            Err(error) => Err(error),
        }
    }

    /// The calling thread's current CUDA device.
    pub fn current_gpu() -> Result<Self> {
        cuda::current_device().map(Self::Cuda)
    }

    /// The device whose memory `pointer` points into. Managed memory belongs to its GPU.
    pub fn of_pointer(pointer: *const c_void) -> Result<Self> {
        Ok(cuda::locate(pointer.addr())?.map_or(Self::Cpu, |place| Self::Cuda(place.ordinal)))
    }

    /// The product name of a GPU, or `CPU`. It is an error if this build cannot use the device.
    pub fn name(self) -> Result<&'static str> {
        Ok(match self.target()? {
            Target::Cpu { .. } => "CPU",
            Target::Gpu(gpu) => &gpu.name,
        })
    }

    pub(crate) fn target(self) -> Result<Target<'static>> {
        match self {
            Self::Cpu => Ok(Target::Cpu { threads: crate::cpu::threads() }),
            Self::Cuda(ordinal) => cuda::gpu(ordinal).map(Target::Gpu),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => formatter.write_str("the CPU"),
            Self::Cuda(ordinal) => write!(formatter, "GPU {ordinal}"),
        }
    }
}
