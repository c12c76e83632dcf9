//! The CPU back end.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::{copy_nonoverlapping, with_exposed_provenance, with_exposed_provenance_mut};
use std::time::{Duration, Instant};

use crate::Plan;
use crate::backend::Queue;
use crate::error::{Result, ensure, error};
use crate::ops::{CheckedAttention, CheckedWrite, View};

pub(crate) fn threads() -> usize {
    rayon::current_num_threads()
}

/// Runs each call to its end on rayon's threads.
pub(crate) struct CpuQueue;

fn allocation(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes, 16).map_err(|_| error!(OutOfMemory, "{bytes} bytes cannot be allocated"))
}

impl Queue for CpuQueue {
    fn allocate(&self, bytes: usize) -> Result<usize> {
        // SAFETY: `bytes` is not zero.
        let pointer = unsafe { alloc_zeroed(allocation(bytes)?) };
        ensure!(!pointer.is_null(), OutOfMemory, "the host is out of memory for {bytes} bytes");
        Ok(pointer.expose_provenance())
    }

    unsafe fn free(&self, address: usize, bytes: usize) {
        if let Ok(layout) = allocation(bytes) {
            // SAFETY: `allocate` made it with this layout.
            unsafe { dealloc(with_exposed_provenance_mut(address), layout) }
        }
    }

    unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `address`.
        unsafe { copy_nonoverlapping(source.as_ptr(), with_exposed_provenance_mut(address), source.len()) };
        Ok(())
    }

    unsafe fn download(&self, address: usize, destination: &mut [u8]) -> Result<()> {
        let len = destination.len();
        // SAFETY: the caller vouches for `address`.
        unsafe { copy_nonoverlapping(with_exposed_provenance(address), destination.as_mut_ptr(), len) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn time(&self, enqueue: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        enqueue().map(|()| start.elapsed())
    }

    unsafe fn read(&self, _views: [&View; 2]) -> Result<()> {
        Err(error!(Unsupported, "the CPU back end has no kernels"))
    }

    unsafe fn attend(&self, _problem: &CheckedAttention, _plan: &Plan, _workspace: usize) -> Result<()> {
        Err(error!(Unsupported, "the CPU back end has no kernels"))
    }

    unsafe fn write(&self, _problem: &CheckedWrite) -> Result<()> {
        Err(error!(Unsupported, "the CPU back end has no kernels"))
    }
}
