//! Append, the conversions and the rotations.

use std::ops::Range;

use super::decode::decode_run;
use super::encode::encode_run;
use super::memory::{listed_index, locate_slot, row, row_mut, runs};
use super::rotation::{rotate, unrotate_head};
use super::share::{Share, Work};
use super::simd::Simd;
use super::status::Status;
use crate::ops::{CheckedWrite, Rotation, Rows, Transfer};
use crate::spec::turbo::BLOCK;
use crate::status::ROW_OUT_OF_RANGE;

/// # Safety
/// As for [`Queue::write`](crate::backend::Queue::write).
pub unsafe fn write<S: Simd>(simd: S, problem: &CheckedWrite) {
    let status = Status::default();
    for transfer in [Some(&problem.first), problem.second.as_ref()].into_iter().flatten() {
        let converts_only =
            transfer.rotation == Rotation::None && transfer.destination.layout.format.is_plain();
        let work = Work {
            items: transfer.source.layout.rows(),
            runs: transfer.runs(),
            run_nanoseconds: if converts_only { 30 } else { 200 },
            scatters: problem.indices().is_some(),
        };
        work.share_out(&status, &|share| {
            simd.vectorize(
                #[inline(always)]
                // SAFETY: the operands are admitted, and no two shares have a destination row in common.
                || unsafe { write_share(simd, problem, transfer, share) },
            )
        });
    }
    // SAFETY: the operands are admitted.
    unsafe { status.report(problem.status.as_ref()) };
}

/// The share's items are source rows.
///
/// # Safety
/// The operands must be admitted, and no other thread may write the share's destination rows.
#[inline(always)]
unsafe fn write_share<S: Simd>(simd: S, problem: &CheckedWrite, transfer: &Transfer, share: &Share) -> u32 {
    let Transfer { source, destination, .. } = transfer;
    let [_, tokens, heads, _] = source.layout.shape;
    let Range { start, end } = share.items;
    let mut status = 0;
    for entry in start / heads..end.div_ceil(heads) {
        let (batch, token) = (entry / tokens, entry % tokens);
        let target = match &problem.rows {
            Rows::From(first) => Some((first + token) as u64),
            // SAFETY: there is an index for each token of each batch entry.
            Rows::Listed(indices) => unsafe { listed_index(indices, entry) },
        };
        let Some(target) = target else { continue };
        let place = if destination.is_pool {
            locate_slot(&destination.layout, target)
        } else {
            (target < destination.layout.tokens() as u64).then_some([batch, target as usize])
        };
        let Some(place) = place else {
            status |= ROW_OUT_OF_RANGE;
            continue;
        };
        if share.owns(place) {
            for head in start.saturating_sub(entry * heads)..heads.min(end - entry * heads) {
                // SAFETY: both rows exist, and the second belongs to this share.
                let (from, to) = unsafe {
                    (row(source, [batch, token, head]), row_mut(destination, [place[0], place[1], head]))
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
    let both_runs = runs(source.format, source.dim()).zip(runs(destination.format, destination.dim()));
    let mut status = 0;
    for (run, (read, written)) in both_runs.enumerate() {
        let mut values = decode_run(simd, source.format, &from[read]);
        match transfer.rotation {
            Rotation::None => {}
            Rotation::Forward => rotate(&mut values),
            Rotation::Inverse => unrotate_head(&mut values, destination.dim() - run * BLOCK),
        }
        status |= encode_run(destination.format, &mut values, saturate, transfer.search, &mut to[written]);
    }
    status
}
