//! Plans for the CPU back end.

use super::Allowance;
use crate::ops::CheckedAttention;

pub(super) fn allowance(threads: usize) -> Allowance {
    Allowance { splits: threads, partial_rows: 256 * threads }
}

/// Splits the keys only when the KV heads alone cannot keep every thread busy.
pub(super) fn splits(problem: &CheckedAttention, threads: usize) -> usize {
    let heads = problem.q.layout.batch() * problem.k.layout.heads();
    threads.div_ceil(heads.max(1)).min(problem.k.layout.tokens() / 256)
}
