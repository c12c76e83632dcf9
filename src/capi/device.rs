//! Where a call runs.

use std::ffi::c_void;

use super::failure::{Failure, Outcome, invalid};
use super::tensor::tfa_tensor;
use crate::{Device, Stream};

/// Device: the GPU that owns the tensors. A query without pointers is for the thread's current GPU.
pub const TFA_DEVICE_AUTO: i32 = 0;
/// Device: the host's cores. The stream must be null, and the call returns once it is done.
pub const TFA_DEVICE_CPU: i32 = -1;
/// Device: `TFA_DEVICE_GPU + ordinal` is the GPU with that CUDA ordinal.
pub const TFA_DEVICE_GPU: i32 = 256;

/// The device that the `device` field names. The operator checks each tensor against it.
pub(super) fn resolve(device: i32, tensors: &[(&str, &tfa_tensor)]) -> Outcome<Device> {
    match device {
        TFA_DEVICE_CPU => Ok(Device::Cpu),
        TFA_DEVICE_GPU.. => Ok(Device::Cuda((device - TFA_DEVICE_GPU) as usize)),
        TFA_DEVICE_AUTO => match tensors.iter().find(|(_, tensor)| tensor.has_memory()) {
            Some((name, tensor)) => owning_gpu(name, tensor.data),
            None => Ok(Device::current_gpu()?),
        },
        _ => Err(invalid!(
            "device: it must be TFA_DEVICE_AUTO, TFA_DEVICE_CPU or TFA_DEVICE_GPU + ordinal, not {device}"
        )),
    }
}

/// The value of the `device` field that names `device`.
pub(super) fn code(device: Device) -> i32 {
    match device {
        Device::Cpu => TFA_DEVICE_CPU,
        Device::Cuda(ordinal) => TFA_DEVICE_GPU + ordinal as i32,
    }
}

fn owning_gpu(name: &str, data: *const c_void) -> Outcome<Device> {
    let cause = match Device::of_pointer(data) {
        Ok(gpu @ Device::Cuda(_)) => return Ok(gpu),
        // Without a driver every pointer looks like the host's, and the driver is then the better cause.
        Ok(Device::Cpu) => {
            Device::current_gpu().map_or_else(Failure::from, |_| invalid!("it is in host memory"))
        }
        Err(error) => error.into(),
    };
    let message = format!(
        "{name}: TFA_DEVICE_AUTO needs GPU memory (TFA_DEVICE_CPU runs on the host): {}",
        cause.message
    );
    Err(Failure { message, ..cause })
}

/// The stream of a call.
///
/// # Safety
/// `stream` is null or a stream of the device, and outlives the result.
pub(super) unsafe fn borrow_stream(
    device: i32,
    stream: *mut c_void,
    tensors: &[(&str, &tfa_tensor)],
) -> Outcome<Stream> {
    match resolve(device, tensors)? {
        Device::Cpu if stream.is_null() => Ok(Stream::new(Device::Cpu)?),
        Device::Cpu => Err(invalid!("stream: it must be null with TFA_DEVICE_CPU")),
        // SAFETY: the caller vouches for the stream.
        Device::Cuda(ordinal) => Ok(unsafe { Stream::from_raw(ordinal, stream)? }),
    }
}
