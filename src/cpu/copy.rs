//! Copies pages within a pool, or one tensor to another of the same format.

use std::ptr::{self, with_exposed_provenance, with_exposed_provenance_mut};

use super::memory::{row_address, words};
use super::share::Work;
use super::status::Status;
use crate::ops::{CheckedCopy, RowCopy};
use crate::spec::turbo::BLOCK;
use crate::status::PAGE_OUT_OF_RANGE;

const RUN_NANOSECONDS: usize = 15;

/// # Safety
/// As for [`Queue::copy`](crate::backend::Queue::copy).
pub unsafe fn copy(problem: &CheckedCopy) {
    let status = Status::default();
    // SAFETY: the pairs are admitted.
    let pairs = problem.pairs.as_ref().map(|pairs| unsafe { words::<i32>(pairs, 0) }.as_chunks::<2>().0);
    for side in [Some(&problem.first), problem.second.as_ref()].into_iter().flatten() {
        let (layout, entry_rows) = (side.source.layout, side.entry_rows());
        let rows = problem.count * entry_rows;
        let work = Work {
            // Pairs may have pages in common, so a task takes the same rows of every page.
            items: if pairs.is_some() { entry_rows } else { rows },
            runs: rows.saturating_mul(layout.dim().div_ceil(BLOCK)),
            run_nanoseconds: RUN_NANOSECONDS,
            scatters: false,
        };
        work.share_out(&status, &|share| {
            let Some(pairs) = pairs else {
                for row in share.items.clone() {
                    // SAFETY: both views have the row, and it is in no other share.
                    unsafe { copy_row(side, [row / entry_rows; 2], row % entry_rows) };
                }
                return 0;
            };
            let mut bits = 0;
            for pair in pairs.iter().filter(|pair| pair.iter().all(|&page| page >= 0)) {
                let pages = pair.map(|page| page as usize);
                if pages.iter().any(|&page| page >= layout.batch()) {
                    bits |= PAGE_OUT_OF_RANGE;
                    continue;
                }
                // SAFETY: both pages exist, and no other share has these rows of any page.
                share.items.clone().for_each(|row| unsafe { copy_row(side, pages, row) });
            }
            bits
        });
    }
    // SAFETY: the operands are admitted.
    unsafe { status.report(problem.status.as_ref()) };
}

/// Copies one row of a batch entry to the same place in another, or in itself.
///
/// # Safety
/// The views must be admitted and have those rows, which no other thread may access.
unsafe fn copy_row(side: &RowCopy, [from, to]: [usize; 2], row: usize) {
    let layout = &side.source.layout;
    let (token, head) = (row / layout.heads(), row % layout.heads());
    let source = with_exposed_provenance::<u8>(row_address(&side.source, [from, token, head]));
    let destination = with_exposed_provenance_mut(row_address(&side.destination, [to, token, head]));
    // SAFETY: the caller vouches for it.
    unsafe { ptr::copy(source, destination, layout.row_bytes()) }
}
