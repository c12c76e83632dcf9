//! Plans for the kernel that takes a cache's exact rows and mean keys, ahead of the main attention.

use super::Gpu;
use crate::ops::CheckedAttention;
use crate::spec::kernels::{CACHE_COLUMNS, CACHE_WARPS, CHUNK_ROWS, CHUNK_VALUE_BYTES, CHUNK_WEIGHT_BYTES};
use crate::spec::turbo::BLOCK;

/// Offsets and sizes in shared memory are in bytes. The queries' scales come first.
pub(crate) struct ExactPlan {
    pub blocks: [usize; 2],
    /// Runs of 128 values in a row of Q.
    pub key_runs: usize,
    pub query_pitch: usize,
    pub queries: usize,
    pub peaks: usize,
    pub weights: usize,
    pub values: usize,
    pub shared_bytes: usize,
}

impl ExactPlan {
    /// For exact rows that are cut into `splits`, and this many `means`.
    pub fn new(exact: &CheckedAttention, splits: usize, means: usize, gpu: &Gpu) -> Self {
        let (columns, key_runs) = (exact.columns(), exact.q.layout.dim().div_ceil(BLOCK));
        // Two f16 for each value. The padding puts neighbouring rows in different banks.
        let query_pitch = 4 * BLOCK * key_runs + 64;
        let queries = size_of::<f32>() * CACHE_COLUMNS * key_runs;
        let peaks = queries + columns.min(CACHE_COLUMNS) * query_pitch;
        let weights = peaks + size_of::<f32>() * CACHE_COLUMNS * CACHE_WARPS;
        let values = weights + CHUNK_WEIGHT_BYTES;

        // Each block stages its queries, so the means are shared out only as far as that fills the GPU.
        let column_blocks = columns.div_ceil(CACHE_COLUMNS) * exact.k.layout.heads();
        let mean_shares = means.div_ceil(CHUNK_ROWS).min(gpu.multiprocessors.div_ceil(column_blocks));
        let blocks = [column_blocks, splits * exact.value_runs() + mean_shares];
        let shared_bytes = values + CHUNK_VALUE_BYTES;
        Self { blocks, key_runs, query_pitch, queries, peaks, weights, values, shared_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::ExactPlan;
    use crate::Format::F16;
    use crate::limits::{MAX_KEY_DIM, MAX_VALUE_DIM};
    use crate::plan::tests::cards;
    use crate::{Attention, Layout, Tensor};

    #[test]
    fn the_largest_heads_fit_every_card() {
        let rows = |dim| Tensor::placeholder(Layout::packed(F16, [1, 64, 8, dim]));
        let (keys, values) = (rows(MAX_KEY_DIM), rows(MAX_VALUE_DIM));
        let exact = Attention::new(keys, keys, values).check(values).unwrap();
        for gpu in cards() {
            let plan = ExactPlan::new(&exact, 3, 1000, &gpu);
            assert!(plan.shared_bytes <= gpu.shared_bytes_per_block, "{}", gpu.name);
        }
    }
}
