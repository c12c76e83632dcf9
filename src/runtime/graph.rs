//! Recorded GPU work.

use crate::error::{Result, error};
use crate::{Device, Stream, cuda};

/// A CUDA graph: operator calls that are recorded once and replayed at the cost of one launch.
#[derive(Debug)]
pub struct Graph {
    executable: cuda::Graph,
    stream: Stream,
}

impl Graph {
    /// Records the operators that `record` runs on `stream`. They do not run until [`launch`](Self::launch).
    ///
    /// # Safety
    /// `record` may only run operators and the calls of a [`KvCache`](crate::KvCache), and no other thread
    /// may use `stream` meanwhile. The memory and the caches that they were given must outlive every launch.
    pub unsafe fn capture(stream: &Stream, record: impl FnOnce() -> Result<()>) -> Result<Self> {
        let Device::Cuda(ordinal) = stream.device() else {
            return Err(error!(Unsupported, "stream: only work on a GPU can be captured in a graph"));
        };
        // SAFETY: the caller keeps everything but operators off the stream.
        let executable = unsafe { cuda::Graph::capture(ordinal, stream.as_raw(), record)? };
        Ok(Self { executable, stream: stream.clone() })
    }

    /// Queues the recorded work on the stream that it was recorded on.
    pub fn launch(&mut self) -> Result<()> {
        // SAFETY: the stream is alive, and the caller of `capture` vouched for the memory.
        unsafe { self.executable.launch(self.stream.as_raw()) }
    }
}
