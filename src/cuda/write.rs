//! Launches the kernel behind append, the conversions and the rotations.

use super::kernels::{self, Launch};
use super::params::{divisor, index_list, optional_pointer, page_mask, tensor};
use super::{ffi, queue::CudaQueue};
use crate::ops::{CheckedWrite, CodeSearch, Rotation, Rows, Transfer, View};
use crate::spec::{kernels::WRITE_RUNS, turbo::BLOCK};
use crate::{Format, Result};

/// # Safety
/// As for `Queue::write`, with the queue's GPU current.
pub(super) unsafe fn launch(queue: &CudaQueue, params: &ffi::WriteParams, has_second: bool) -> Result<()> {
    let runs = params.sides[0].runs.max(params.sides[1].runs) as usize;
    let blocks = [runs.div_ceil(WRITE_RUNS), 1 + usize::from(has_second)];
    let launch = Launch { blocks, warps: WRITE_RUNS / 4, shared_bytes: 0, awaits_previous: true };
    let searches = params.sides.iter().any(|side| side.search != ffi::kSearchNone);
    let kernel = if searches { &kernels::SEARCHING_WRITE } else { &kernels::WRITE };
    // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
    unsafe { kernel.launch(queue, launch, params) }
}

pub(super) fn params(problem: &CheckedWrite) -> ffi::WriteParams {
    scaled_params(problem, |_| 1.0, page_mask(&problem.first.source))
}

/// For sources that are multiplied by a gain for their format, and whose pages need not show in their shape.
pub(super) fn scaled_params(
    problem: &CheckedWrite,
    gain: fn(Format) -> f32,
    page_mask: i32,
) -> ffi::WriteParams {
    let side = |transfer: &Transfer| side(transfer, gain(transfer.source.layout.format), page_mask);
    let (indices, first_row) = match &problem.rows {
        Rows::From(row) => (None, *row as i32),
        Rows::Listed(indices) => (Some(indices), 0),
    };
    ffi::WriteParams {
        sides: [side(&problem.first), side(problem.second.as_ref().unwrap_or(&problem.first))],
        tokens: divisor(problem.first.source.layout.tokens()),
        indices: index_list(indices),
        first_row,
        saturate: problem.saturate.into(),
        status: optional_pointer(problem.status.as_ref()),
        ..Default::default()
    }
}

fn side(transfer: &Transfer, gain: f32, page_mask: i32) -> ffi::WriteSide {
    let stored = transfer.destination.layout;
    let (run_bytes, row_bytes) = (stored.format.row_bytes(BLOCK), stored.row_bytes());
    ffi::WriteSide {
        source: ffi::RowTensor { page_mask, ..tensor(&transfer.source) },
        destination: tensor(&transfer.destination),
        runs_per_row: divisor(transfer.runs_per_row()),
        heads: divisor(transfer.source.layout.heads()),
        runs: transfer.runs() as i32,
        capacity: (stored.tokens() * if transfer.destination.is_pool { stored.batch() } else { 1 }) as i64,
        run_bytes: run_bytes as i32,
        row_bytes: row_bytes as i32,
        aligned_runs: has_aligned_runs(&transfer.destination).into(),
        gain,
        search: code_search(transfer.search),
        rotation: match transfer.rotation {
            Rotation::None => ffi::kRotateNone,
            Rotation::Forward => ffi::kRotateForward,
            Rotation::Inverse => ffi::kRotateInverse,
        },
    }
}

/// Whether each run of 128 values is whole 16-byte words.
pub(super) fn has_aligned_runs(rows: &View) -> bool {
    (rows.layout.format.row_bytes(BLOCK) | rows.layout.row_bytes()).is_multiple_of(16) && rows.is_aligned(16)
}

pub(super) fn code_search(search: CodeSearch) -> ffi::CodeSearch {
    match search {
        CodeSearch::None => ffi::kSearchNone,
        CodeSearch::Gains => ffi::kSearchGains,
        CodeSearch::Pairs => ffi::kSearchPairs,
    }
}
