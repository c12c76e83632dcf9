//! Launches the context shift.

use super::kernels::{self, Launch};
use super::params::{divisor, index_list, optional_pointer, pointer, tensor};
use super::{ffi, queue::CudaQueue, write::code_search};
use crate::spec::{kernels::WRITE_RUNS, turbo::BLOCK};
use crate::{Result, RopeStyle, ops::CheckedShift};

/// # Safety
/// As for `Queue::shift`, with the queue's GPU current.
pub(super) unsafe fn launch(queue: &CudaQueue, problem: &CheckedShift) -> Result<()> {
    let (cache, runs, bytes) = (problem.cache.layout, problem.runs(), problem.bytes());
    let (rows, block_rows) = (problem.keys * cache.heads(), WRITE_RUNS / runs.len());
    let run_bytes = cache.format.row_bytes(BLOCK);
    let params = ffi::ShiftParams {
        cache: tensor(&problem.cache),
        slots: index_list(problem.slots.as_ref()),
        offsets: pointer(problem.offsets.address()),
        frequencies: pointer(problem.frequencies.address()),
        status: optional_pointer(problem.status.as_ref()),
        capacity: (cache.batch() * cache.tokens()) as i64,
        tokens: cache.tokens() as u32,
        rows: rows as i32,
        block_rows: block_rows as i32,
        heads: divisor(cache.heads()),
        runs: divisor(runs.len()),
        first_run: runs.start as i32,
        start: problem.start as i32,
        pairs: (problem.size / 2) as i32,
        interleaved: (problem.style == RopeStyle::Interleaved).into(),
        run_bytes: run_bytes as i32,
        first_byte: bytes.start as i32,
        end_byte: bytes.end as i32,
        aligned_words: ((run_bytes | bytes.start | bytes.end).is_multiple_of(16)
            && problem.cache.is_aligned(16))
        .into(),
        search: code_search(problem.search),
    };
    let blocks = [rows.div_ceil(block_rows), 1];
    let launch = Launch { blocks, warps: WRITE_RUNS / 4, shared_bytes: 0, awaits_previous: true };
    let kernel = if params.search == ffi::kSearchNone { &kernels::SHIFT } else { &kernels::SEARCHING_SHIFT };
    // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
    unsafe { kernel.launch(queue, launch, &params) }
}
