//! Append, encode, decode and the rotations.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::decode::decode_run;
use super::encode::encode_run;
use super::memory::{row, row_mut, runs, slice, slice_mut};
use super::rotation::{rotate, unrotate};
use super::simd::Simd;
use super::threads::{for_each_task, threads};
use crate::ops::{CheckedWrite, Indices, Rotation, Rows, Transfer};
use crate::status::ROW_OUT_OF_RANGE;

/// Runs of 128 values that make a task worth having.
const TASK_RUNS: usize = 128;

/// # Safety
/// As for [`Queue::write`](crate::backend::Queue::write).
pub unsafe fn write<S: Simd>(simd: S, problem: &CheckedWrite) {
    let status = AtomicU32::new(0);
    for transfer in [Some(&problem.first), problem.second.as_ref()].into_iter().flatten() {
        let (source, destination) = (transfer.source.layout, transfer.destination.layout);
        let converts_only = transfer.rotation == Rotation::None && destination.format.is_plain();
        let nanoseconds = transfer.runs() * if converts_only { 30 } else { 200 };
        let worthwhile_tasks = transfer.runs().div_ceil(TASK_RUNS);
        let scatters = problem.indices().is_some();
        let tasks = if scatters { worthwhile_tasks.min(threads()) } else { worthwhile_tasks };
        let task_rows = source.rows().div_ceil(tasks);
        for_each_task(tasks, nanoseconds, &|task| {
            let share = if scatters {
                Share { source_rows: 0..source.rows(), owner: task, owners: tasks }
            } else {
                let source_rows = task * task_rows..source.rows().min((task + 1) * task_rows);
                Share { source_rows, owner: 0, owners: 1 }
            };
            let bits = simd.vectorize(
                #[inline(always)]
                // SAFETY: the operands are admitted, and no two shares have a destination row in common.
                || unsafe { write_share(simd, problem, transfer, &share) },
            );
            if bits != 0 {
                status.fetch_or(bits, Relaxed);
            }
        });
    }
    if let Some(word) = &problem.status {
        // SAFETY: it is an admitted, aligned word.
        unsafe { slice_mut::<u32>(word.address(), 1)[0] |= status.into_inner() };
    }
}

/// The rows that one task writes.
///
/// Indices may name a token twice, so a scatter is shared out by destination: each task looks at every
/// index, and writes the tokens that it owns.
struct Share {
    source_rows: Range<usize>,
    owner: usize,
    owners: usize,
}

impl Share {
    #[inline(always)]
    fn owns(&self, batch: usize, token: usize) -> bool {
        // Neighbours stay together, as they may share a cache line. The hash evens out strided indices.
        let hash = ((batch + token / 8) as u32).wrapping_mul(0x9e37_79b9);
        (u64::from(hash) * self.owners as u64) >> 32 == self.owner as u64
    }
}

/// # Safety
/// The operands must be admitted, and no other thread may write the share's destination rows.
#[inline(always)]
unsafe fn write_share<S: Simd>(simd: S, problem: &CheckedWrite, transfer: &Transfer, share: &Share) -> u32 {
    let Transfer { source, destination, .. } = transfer;
    let [_, tokens, heads, _] = source.layout.shape;
    let Range { start, end } = share.source_rows;
    let mut status = 0;
    for entry in start / heads..end.div_ceil(heads) {
        let (batch, token) = (entry / tokens, entry % tokens);
        // SAFETY: there is an aligned index for each token of each batch entry.
        let target = unsafe {
            match &problem.rows {
                Rows::From(first) => (first + token) as i64,
                Rows::Listed(Indices { view, index_bytes: 4 }) => {
                    slice::<i32>(view.address(), entry + 1)[entry].into()
                }
                Rows::Listed(Indices { view, .. }) => slice::<i64>(view.address(), entry + 1)[entry],
            }
        };
        if target >= destination.layout.tokens() as i64 {
            status |= ROW_OUT_OF_RANGE;
        } else if target >= 0 && share.owns(batch, target as usize) {
            for head in start.saturating_sub(entry * heads)..heads.min(end - entry * heads) {
                // SAFETY: both rows exist, and the second belongs to this share.
                let (from, to) = unsafe {
                    (row(source, [batch, token, head]), row_mut(destination, [batch, target as usize, head]))
                };
                status |= write_row(simd, transfer, problem.saturate, from, to);
            }
        }
    }
    status
}

#[inline(always)]
fn write_row<S: Simd>(simd: S, transfer: &Transfer, saturate: bool, from: &[u8], to: &mut [u8]) -> u32 {
    let (source, destination) = (&transfer.source.layout, &transfer.destination.layout);
    let mut status = 0;
    for (read, written) in runs(source.format, source.dim()).zip(runs(destination.format, destination.dim()))
    {
        let mut values = decode_run(simd, source.format, &from[read]);
        match transfer.rotation {
            Rotation::None => {}
            Rotation::Forward => rotate(&mut values),
            Rotation::Inverse => unrotate(&mut values),
        }
        status |= encode_run(destination.format, &mut values, saturate, &mut to[written]);
    }
    status
}
