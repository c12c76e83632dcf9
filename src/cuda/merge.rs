//! Launches the kernel that merges the outputs of attention calls.

use super::kernels::{self, Launch};
use super::params::{divisor, optional_tensor, tensor};
use super::{ffi, queue::CudaQueue};
use crate::{Result, ops::CheckedMerge, spec::turbo::BLOCK};

const WARPS: usize = 4;

/// # Safety
/// As for `Queue::merge`, with the queue's GPU current.
pub(super) unsafe fn launch(queue: &CudaQueue, problem: &CheckedMerge) -> Result<()> {
    let out = problem.out.layout;
    let params = ffi::MergeParams {
        parts: tensor(&problem.parts),
        part_log_sum_exps: tensor(&problem.part_log_sum_exps),
        out: tensor(&problem.out),
        log_sum_exp: optional_tensor(problem.log_sum_exp.as_ref()),
        tokens: divisor(out.tokens()),
        heads: divisor(out.heads()),
        batch: out.batch() as i32,
        rows: out.rows() as i32,
        part_count: problem.part_count() as i32,
    };
    let blocks = [out.rows().div_ceil(WARPS), out.dim().div_ceil(BLOCK)];
    let launch = Launch { blocks, warps: WARPS, shared_bytes: 0, awaits_previous: true };
    // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
    unsafe { kernels::MERGE_OUTPUTS.launch(queue, launch, &params) }
}
