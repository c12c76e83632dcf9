//! Sizes the workspace: one partial result for each query row and split, then a slab or a list of blocks.
//!
//! The size comes from bounds and not from the plan, which is what keeps it monotonic in the shape.

use crate::Settings;
use crate::limits::MAX_SPLITS;
use crate::ops::CheckedAttention;
use crate::spec::kernels::LIST_ITEM_BYTES;

pub(super) const DEFAULT_LIMIT: usize = 128 << 20;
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
    /// What a list cannot do without, and what it could use.
    pub list_items: [usize; 2],
}

pub(super) struct Room {
    /// The bytes of the partial results themselves, and of their region.
    result_bytes: usize,
    pub partial_bytes: usize,
    pub slab_bytes: usize,
    pub list_items: usize,
}

impl Room {
    pub fn new(problem: &CheckedAttention, allowance: &Allowance, settings: &Settings) -> Self {
        let (rows, limit) = (problem.q.layout.rows(), settings.workspace_limit.unwrap_or(DEFAULT_LIMIT));
        // A third is plenty for partial results, and leaves slabs of a useful size.
        let partial_limit = limit / 3;
        let most_rows =
            allowance.partial_rows.min(partial_limit.saturating_sub(2 * ALIGNMENT) / allowance.row_bytes);
        let splits = problem.keys.div_ceil(LEAST_SPLIT_KEYS).min(allowance.splits).min(MAX_SPLITS);
        let chosen_rows =
            if splits > 1 || problem.joined.is_some() { (rows * splits.max(1)).min(most_rows) } else { 0 };
        let forced_rows = settings.splits.filter(|&splits| splits > 1).map_or(0, |splits| rows * splits);
        let result_bytes = chosen_rows.max(forced_rows) * allowance.row_bytes;
        let partial_bytes = match result_bytes {
            0 => 0,
            bytes => (bytes + ALIGNMENT).next_multiple_of(ALIGNMENT),
        };
        let rest = (limit - partial_limit) / ALIGNMENT * ALIGNMENT;
        let list_items = (rest / LIST_ITEM_BYTES).clamp(allowance.list_items[0], allowance.list_items[1]);
        Self { result_bytes, partial_bytes, slab_bytes: allowance.slab_bytes.min(rest), list_items }
    }

    /// Query rows times splits that fit, at `row_bytes` each.
    pub fn partial_rows(&self, row_bytes: usize) -> usize {
        self.result_bytes / row_bytes
    }

    pub fn bytes(&self) -> usize {
        self.partial_bytes + self.slab_bytes.max(self.list_items * LIST_ITEM_BYTES)
    }
}
