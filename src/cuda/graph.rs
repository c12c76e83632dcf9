//! Captures and replays CUDA graphs.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::{ffi::c_void, ptr};

use super::device::on_device;
use super::params::pointer;
use super::{check, ffi};
use crate::Result;

#[derive(Debug)]
pub(crate) struct Graph {
    ordinal: usize,
    executable: usize,
}

impl Graph {
    /// # Safety
    /// `stream` is a live stream of this GPU.
    pub unsafe fn capture(
        ordinal: usize,
        stream: *mut c_void,
        record: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        on_device(ordinal, || {
            // SAFETY: the stream is alive.
            check(unsafe { ffi::turbo_fattn_capture_begin(stream) }, "starting a capture")
        })?;
        // The capture must end whatever happens, or the stream would stay unusable.
        let recorded = catch_unwind(AssertUnwindSafe(record));
        let graph = on_device(ordinal, || {
            let mut executable = ptr::null_mut();
            // SAFETY: the stream is being captured, and `executable` is valid for writes.
            check(unsafe { ffi::turbo_fattn_capture_end(stream, &mut executable) }, "ending a capture")?;
            Ok(Self { ordinal, executable: executable.expose_provenance() })
        });
        recorded.unwrap_or_else(|panic| resume_unwind(panic)).and(graph)
    }

    /// # Safety
    /// `stream` and the memory that the graph uses are alive.
    pub unsafe fn launch(&mut self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the graph is alive, and the caller vouches for the rest.
        let launch = || unsafe { ffi::turbo_fattn_graph_launch(pointer(self.executable), stream) };
        on_device(self.ordinal, || check(launch(), "launching a graph"))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the runtime defers this until its launches are done.
        let _ =
            check(unsafe { ffi::turbo_fattn_graph_destroy(pointer(self.executable)) }, "destroying a graph");
    }
}
