//! Launches the kernel that copies rows as they are.

use super::kernels::{self, Launch};
use super::params::{divisor, optional_pointer, tensor};
use super::{ffi, queue::CudaQueue};
use crate::ops::{CheckedCopy, RowCopy};
use crate::{Result, spec::kernels::COPY_PIECE_BYTES};

const WARPS: usize = 8;

/// # Safety
/// As for `Queue::copy`, with the queue's GPU current.
pub(super) unsafe fn launch(queue: &CudaQueue, problem: &CheckedCopy) -> Result<()> {
    let sides =
        [problem.first, problem.second.unwrap_or(problem.first)].map(|copy| side(copy, problem.count));
    let params = ffi::CopyParams {
        sides,
        pairs: optional_pointer(problem.pairs.as_ref()),
        pages: problem.first.source.layout.batch() as i32,
        status: optional_pointer(problem.status.as_ref()),
    };
    let pieces = sides[0].pieces.max(sides[1].pieces) as usize;
    let blocks = [pieces.div_ceil(WARPS), 1 + usize::from(problem.second.is_some())];
    let launch = Launch { blocks, warps: WARPS, shared_bytes: 0, awaits_previous: true };
    // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
    unsafe { kernels::COPY.launch(queue, launch, &params) }
}

fn side(RowCopy { mut source, mut destination }: RowCopy, count: usize) -> ffi::CopySide {
    // Rows that follow each other on both sides are copied as one, which makes most pages whole words.
    let (mut shape, mut row_bytes) = (source.layout.shape, source.layout.row_bytes());
    for axis in [2, 1, 2] {
        if [source, destination].iter().all(|view| view.layout.strides[axis] == row_bytes) {
            row_bytes *= std::mem::replace(&mut shape[axis], 1);
            (source.layout.strides[axis], destination.layout.strides[axis]) = (0, 0);
        }
    }
    let [_, tokens, heads, _] = shape;
    let row_pieces = row_bytes.div_ceil(COPY_PIECE_BYTES);
    ffi::CopySide {
        source: tensor(&source),
        destination: tensor(&destination),
        row_bytes: row_bytes as i64,
        row_pieces: divisor(row_pieces),
        heads: divisor(heads),
        tokens: divisor(tokens),
        pieces: (count * tokens * heads * row_pieces) as i32,
        aligned_words: (row_bytes.is_multiple_of(16) && source.is_aligned(16) && destination.is_aligned(16))
            .into(),
    }
}
