//! Sizes the workspace: one partial result for each query row and split, then a slab.
//!
//! The size comes from bounds and not from the plan, which is what keeps it monotonic in the shape.

use crate::Settings;
use crate::limits::MAX_SPLITS;
use crate::ops::CheckedAttention;

const DEFAULT_LIMIT: usize = 128 << 20;
/// No split is worth making for fewer keys.
const LEAST_SPLIT_KEYS: usize = 16;
/// Each region starts on a cache line.
pub(crate) const ALIGNMENT: usize = 128;

/// The most that a device's planner could use.
pub(super) struct Allowance {
    pub splits: usize,
    /// Query rows times splits.
    pub partial_rows: usize,
    /// The size of one partial result.
    pub row_bytes: usize,
    pub slab_bytes: usize,
}

pub(super) struct Room {
    /// Query rows times splits.
    pub partial_rows: usize,
    pub partial_bytes: usize,
    pub slab_bytes: usize,
}

impl Room {
    pub fn new(problem: &CheckedAttention, allowance: Allowance, settings: &Settings) -> Self {
        let (rows, limit) = (problem.q.layout.rows(), settings.workspace_limit.unwrap_or(DEFAULT_LIMIT));
        // A third is plenty for partial results, and leaves slabs of a useful size.
        let partial_limit = limit / 3;
        let most_rows =
            allowance.partial_rows.min(partial_limit.saturating_sub(2 * ALIGNMENT) / allowance.row_bytes);
        let splits = problem.keys.div_ceil(LEAST_SPLIT_KEYS).min(allowance.splits).min(MAX_SPLITS);
        let chosen_rows = if splits > 1 { (rows * splits).min(most_rows) } else { 0 };
        let forced_rows = settings.splits.filter(|&splits| splits > 1).map_or(0, |splits| rows * splits);
        let partial_rows = chosen_rows.max(forced_rows);
        let partial_bytes = match partial_rows {
            0 => 0,
            rows => (rows * allowance.row_bytes + ALIGNMENT).next_multiple_of(ALIGNMENT),
        };
        let slab_bytes = allowance.slab_bytes.min((limit - partial_limit) / ALIGNMENT * ALIGNMENT);
        Self { partial_rows, partial_bytes, slab_bytes }
    }

    /// The splits nearest to `wanted` that there is room for.
    pub fn clamp_splits(&self, problem: &CheckedAttention, wanted: usize) -> usize {
        wanted.min(self.partial_rows.checked_div(problem.q.layout.rows()).unwrap_or(0)).max(1)
    }

    pub fn bytes(&self) -> usize {
        self.partial_bytes + self.slab_bytes
    }
}
