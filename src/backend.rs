//! What the runtime asks of a back end.

use std::time::Duration;

use crate::ops::{
    CheckedAttention, CheckedCopy, CheckedLightning, CheckedMerge, CheckedShift, CheckedWrite, View,
};
use crate::{LightningPlan, Plan, Result};

/// An ordered queue of work on one device.
///
/// Every address given to an unsafe method must be memory of that device, of the stated size, that
/// stays valid until the queue has passed the call.
pub(crate) trait Queue: Send + Sync {
    /// `bytes` of zeros, aligned to at least 16 bytes. `bytes` is not zero.
    fn allocate(&self, bytes: usize) -> Result<usize>;

    /// Frees what `allocate` returned, once earlier work is done.
    unsafe fn free(&self, address: usize, bytes: usize);

    /// Copies from the host, and returns once `source` is no longer needed.
    unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()>;

    /// Copies to the host, and returns once `destination` is filled.
    unsafe fn download(&self, address: usize, destination: &mut [u8]) -> Result<()>;

    fn synchronize(&self) -> Result<()>;

    /// How long the device takes over what `enqueue` gives it.
    fn time(&self, enqueue: &mut dyn FnMut() -> Result<()>) -> Result<Duration>;

    /// Only reads the views, which are rows of 16-byte words: the least that an operator could do.
    unsafe fn read(&self, views: [&View; 2]) -> Result<()>;

    /// `workspace` has `plan.workspace_bytes()` bytes, aligned to 16. Q has at least one row.
    unsafe fn attend(&self, problem: &CheckedAttention, plan: &Plan, workspace: usize) -> Result<()>;

    /// `workspace` is as for `attend`. There is at least one sequence, and one head.
    unsafe fn lightning(
        &self,
        problem: &CheckedLightning,
        plan: &LightningPlan,
        workspace: usize,
    ) -> Result<()>;

    /// The sources have at least one row.
    unsafe fn write(&self, problem: &CheckedWrite) -> Result<()>;

    /// The output has at least one row.
    unsafe fn merge(&self, problem: &CheckedMerge) -> Result<()>;

    /// There is at least one key, and one head.
    unsafe fn shift(&self, problem: &CheckedShift) -> Result<()>;

    /// There is at least one batch entry to copy.
    unsafe fn copy(&self, problem: &CheckedCopy) -> Result<()>;
}

/// The GPU memory that an address points into.
pub(crate) struct Place {
    pub ordinal: usize,
    /// Managed memory is also reachable from the host and from other GPUs.
    pub managed: bool,
}
