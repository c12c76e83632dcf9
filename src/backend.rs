//! What the runtime asks of a back end.

use std::time::Duration;

use crate::ops::{
    CacheAppend, CacheAttention, CheckedAttention, CheckedCopy, CheckedCrossEntropy, CheckedLightning,
    CheckedMerge, CheckedShift, CheckedWrite, View,
};
use crate::{LightningPlan, LossPlan, Plan, Result};

/// An ordered queue of work on one device.
///
/// Every address given to an unsafe method must be memory of that device, of the stated size, that
/// stays valid until the queue has passed the call.
pub(crate) trait Queue: CacheQueue + Send + Sync {
    /// `bytes`, which are not none, aligned to at least 16. Unless `zeroed`, they may hold anything.
    fn allocate(&self, bytes: usize, zeroed: bool) -> Result<usize>;

    /// Frees what `allocate` returned, once earlier work is done.
    unsafe fn free(&self, address: usize, bytes: usize);

    /// Copies from the host, and returns once `source` is no longer needed.
    unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()>;

    /// Copies to the host, and returns once `destination` is filled.
    unsafe fn download(&self, address: usize, destination: &mut [u8]) -> Result<()>;

    fn synchronize(&self) -> Result<()>;

    /// Whether work is being recorded in a graph, and not run.
    fn is_capturing(&self) -> Result<bool>;

    /// How long the device takes over what `enqueue` gives it.
    fn time(&self, enqueue: &mut dyn FnMut() -> Result<()>) -> Result<Duration>;

    /// Only reads the views, which are rows of 16-byte words: the least that an operator could do.
    unsafe fn read(&self, views: [&View; 2]) -> Result<()>;

    /// `workspace` has `plan.workspace_bytes()` bytes, aligned to 16. Q has at least one row.
    unsafe fn attend(&self, problem: &CheckedAttention, plan: &Plan, workspace: usize) -> Result<()>;

    /// `workspace` has `plan.workspace_bytes()` bytes, aligned to 16.
    unsafe fn cross_entropy(
        &self,
        problem: &CheckedCrossEntropy,
        plan: &LossPlan,
        workspace: View,
    ) -> Result<()>;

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

/// The steps of a [`KvCache`](crate::KvCache) that no operator has. The rules of [`Queue`] hold.
pub(crate) trait CacheQueue {
    /// There is at least one token. On the CPU they fit; a GPU refuses them otherwise.
    unsafe fn append_to_cache(&self, append: &CacheAppend) -> Result<()>;

    unsafe fn truncate_cache(&self, length: &View, tokens: usize) -> Result<()>;

    /// Adds their runs' means to some f32 keys, which were compressed rows from `first_key` on.
    unsafe fn add_means(&self, keys: &View, means: &View, first_key: usize) -> Result<()>;

    /// The plan and the workspace are those of the call over the compressed rows. Q has at least one row.
    unsafe fn attend_cache(&self, call: &CacheAttention, plan: &Plan, workspace: usize) -> Result<()>;
}

/// The GPU memory that an address points into.
pub(crate) struct Place {
    pub ordinal: usize,
    /// Managed memory is also reachable from the host and from other GPUs.
    pub managed: bool,
}
