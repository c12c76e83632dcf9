//! An ordered queue of work on one device.

use std::{ffi::c_void, fmt, sync::Arc, time::Duration};

use crate::backend::Queue;
use crate::error::{Result, ensure, error};
use crate::ops::{Operands, View};
use crate::tensor::Owner;
use crate::{Device, Memory, cpu, cuda};

/// Runs operators in order. On a GPU they return once queued; on the CPU, once done.
///
/// Clones are the same stream.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    raw: usize,
    pub(crate) queue: Arc<dyn Queue>,
}

impl Stream {
    /// A new stream. On a GPU it does not wait for the default stream.
    pub fn new(device: Device) -> Result<Self> {
        let (raw, queue) = match device {
            Device::Cpu => (0, Arc::new(cpu::CpuQueue) as Arc<dyn Queue>),
            Device::Cuda(ordinal) => cuda::create_stream(ordinal)?,
        };
        Ok(Self { device, raw, queue })
    }

    /// Borrows a `cudaStream_t` or `CUstream` of the GPU with this ordinal. Null is the default stream.
    ///
    /// # Safety
    /// `stream` must belong to that GPU's primary context, and outlive the result, its clones and their
    /// buffers. `cudaStreamPerThread` must be used from one thread only.
    pub unsafe fn from_raw(ordinal: usize, stream: *mut c_void) -> Result<Self> {
        let raw = stream.expose_provenance();
        Ok(Self { device: Device::Cuda(ordinal), raw, queue: cuda::borrow_stream(ordinal, raw)? })
    }

    /// Its `cudaStream_t`; null on the CPU.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.raw)
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Waits for everything queued so far.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }

    /// How long the device takes over the work that `enqueue` puts on this stream. It waits for that work.
    pub fn time(&self, mut enqueue: impl FnMut() -> Result<()>) -> Result<Duration> {
        self.queue.time(&mut enqueue)
    }

    /// Reads the whole 16-byte words of `k` and `v` once and does nothing else. Its time is the limit for
    /// attention over those bytes.
    pub fn read_through<'a>(&self, k: impl Into<Memory<'a>>, v: impl Into<Memory<'a>>) -> Result<()> {
        let words = |name, memory: Memory<'_>| {
            let view = View::words(name, memory, memory.region.len / 16 * 4)?;
            view.require_alignment(16).map(|()| view)
        };
        let (k, v) = (words("k", k.into())?, words("v", v.into())?);
        self.admit(&Operands { inputs: &[Some(&k), Some(&v)], outputs: &[] })?;
        // SAFETY: both views were admitted.
        unsafe { self.queue.read([&k, &v]) }
    }

    /// Who vouches for the buffers of this stream.
    pub(super) fn owner(&self) -> Owner {
        match self.device {
            Device::Cpu => Owner::Host,
            Device::Cuda(_) => Owner::Stream(Arc::as_ptr(&self.queue).addr()),
        }
    }

    /// Checks that the operands are sound, and that their memory lasts until this stream has used it.
    pub(crate) fn admit(&self, operands: &Operands<'_>) -> Result<()> {
        operands.check()?;
        operands.all().try_for_each(|view| self.check_place(view))
    }

    fn check_place(&self, view: &View) -> Result<()> {
        let (name, device) = (view.name, self.device);
        let ordinal = match view.region.owner {
            owner if owner == self.owner() => return Ok(()),
            Owner::Stream(_) => {
                return Err(error!(Invalid, "{name}: a GPU buffer must be used on the stream that made it"));
            }
            Owner::Host => None,
            Owner::Foreign => match cuda::locate(view.address())? {
                Some(place) if place.managed => return Ok(()),
                place => place.map(|place| place.ordinal),
            },
        };
        ensure!(
            ordinal.map_or(Device::Cpu, Device::Cuda) == device,
            Invalid,
            "{name}: it is in {}, but the call runs on {device}",
            ordinal.map_or("host memory".into(), |ordinal| format!("the memory of GPU {ordinal}"))
        );
        Ok(())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Stream({:#x} on {})", self.raw, self.device)
    }
}
