//! The CPU back end.

mod attention;
mod cache;
mod copy;
mod cross_entropy;
mod decode;
mod encode;
mod lightning;
mod math;
mod memory;
mod merge;
mod read;
mod rotation;
mod search;
mod share;
mod shift;
mod simd;
mod status;
#[cfg(test)]
mod tests;
mod threads;
mod write;

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::{copy_nonoverlapping, with_exposed_provenance, with_exposed_provenance_mut};
use std::time::{Duration, Instant};

use crate::backend::Queue;
use crate::error::{Result, ensure, error};
use crate::ops::{
    CheckedAttention, CheckedCopy, CheckedCrossEntropy, CheckedLightning, CheckedMerge, CheckedShift,
    CheckedWrite, View,
};
use crate::{LightningPlan, LossPlan, Plan};
use simd::with_best_simd;
pub(crate) use threads::threads;

/// Runs each call to its end, on the calling thread and rayon's.
pub(crate) struct CpuQueue;

fn allocation(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes, 16).map_err(|_| error!(OutOfMemory, "{bytes} bytes cannot be allocated"))
}

impl Queue for CpuQueue {
    fn allocate(&self, bytes: usize, _zeroed: bool) -> Result<usize> {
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

    fn is_capturing(&self) -> Result<bool> {
        Ok(false)
    }

    fn time(&self, enqueue: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        enqueue().map(|()| start.elapsed())
    }

    unsafe fn read(&self, views: [&View; 2]) -> Result<()> {
        // SAFETY: the caller vouches for the views.
        unsafe { with_best_simd!(simd => read::read(simd, views)) };
        Ok(())
    }

    unsafe fn attend(&self, problem: &CheckedAttention, plan: &Plan, workspace: usize) -> Result<()> {
        // SAFETY: the caller vouches for the operands and the workspace.
        unsafe { with_best_simd!(simd => attention::attend(simd, problem, plan, workspace)) };
        Ok(())
    }

    unsafe fn cross_entropy(
        &self,
        problem: &CheckedCrossEntropy,
        plan: &LossPlan,
        workspace: View,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the operands and the workspace.
        unsafe { with_best_simd!(simd => cross_entropy::cross_entropy(simd, problem, plan, workspace)) }
    }

    unsafe fn lightning(&self, problem: &CheckedLightning, _: &LightningPlan, _: usize) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        unsafe { with_best_simd!(simd => lightning::run(simd, problem)) };
        Ok(())
    }

    unsafe fn write(&self, problem: &CheckedWrite) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        unsafe { with_best_simd!(simd => write::write(simd, problem)) };
        Ok(())
    }

    unsafe fn merge(&self, problem: &CheckedMerge) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        unsafe { with_best_simd!(simd => merge::merge(simd, problem)) };
        Ok(())
    }

    unsafe fn shift(&self, problem: &CheckedShift) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        unsafe { with_best_simd!(simd => shift::shift(simd, problem)) };
        Ok(())
    }

    unsafe fn copy(&self, problem: &CheckedCopy) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        unsafe { copy::copy(problem) };
        Ok(())
    }
}
