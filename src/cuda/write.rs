//! Launches the kernel behind append, encode, decode and the rotations.

use super::kernels::{self, Launch};
use super::params::{divisor, optional_pointer, tensor};
use super::{ffi, queue::CudaQueue};
use crate::ops::{CheckedWrite, Rotation, Rows, Transfer};
use crate::spec::{kernels::WRITE_RUNS, turbo::BLOCK};
use crate::{Format, Result};

/// Values are multiplied by the `gain` for their source's format.
///
/// # Safety
/// As for `Queue::write`, with the queue's GPU current.
pub(super) unsafe fn launch(
    queue: &CudaQueue,
    problem: &CheckedWrite,
    gain: fn(Format) -> f32,
) -> Result<()> {
    let transfers = [problem.first, problem.second.unwrap_or(problem.first)];
    let (index_bytes, first_row) = match problem.rows {
        Rows::From(row) => (0, row as i32),
        Rows::I32(_) => (4, 0),
        Rows::I64(_) => (8, 0),
    };
    let params = ffi::WriteParams {
        sides: transfers.each_ref().map(|transfer| side(transfer, gain(transfer.source.layout.format))),
        tokens: divisor(problem.first.source.layout.tokens()),
        indices: optional_pointer(problem.indices()),
        index_bytes,
        first_row,
        saturate: problem.saturate.into(),
        status: optional_pointer(problem.status.as_ref()),
    };
    let runs = transfers[0].runs().max(transfers[1].runs());
    let blocks = [runs.div_ceil(WRITE_RUNS), 1 + usize::from(problem.second.is_some())];
    let launch = Launch { blocks, warps: WRITE_RUNS / 4, shared_bytes: 0, awaits_previous: true };
    // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
    unsafe { kernels::WRITE.launch(queue, launch, &params) }
}

fn side(transfer: &Transfer, gain: f32) -> ffi::WriteSide {
    let stored = transfer.destination.layout;
    let (run_bytes, row_bytes) = (stored.format.row_bytes(BLOCK), stored.row_bytes());
    ffi::WriteSide {
        source: tensor(&transfer.source),
        destination: tensor(&transfer.destination),
        runs_per_row: divisor(transfer.runs_per_row()),
        heads: divisor(transfer.source.layout.heads()),
        runs: transfer.runs() as i32,
        capacity: stored.tokens() as i32,
        run_bytes: run_bytes as i32,
        row_bytes: row_bytes as i32,
        aligned_runs: ((run_bytes | row_bytes).is_multiple_of(16) && transfer.destination.is_aligned(16))
            .into(),
        gain,
        rotation: match transfer.rotation {
            Rotation::None => ffi::kRotateNone,
            Rotation::Forward => ffi::kRotateForward,
            Rotation::Inverse => ffi::kRotateInverse,
        },
    }
}
