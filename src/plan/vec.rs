//! Plans for the VEC path.

use super::Kernel;
use super::gpu::{Grid, Request};
use crate::error::{Result, error};
use crate::spec::kernels::{VEC_COLUMNS, VEC_WARP_EXTRA_BYTES};
use crate::spec::turbo::BLOCK;

/// Warps that a multiprocessor has registers for.
const RESIDENT_WARPS: usize = 16;
const TILE_KEYS: usize = 32 / VEC_COLUMNS;
/// A split adds up no more keys than this if there is room, which bounds its rounding error.
const LONGEST_SPLIT: usize = 16_384;

pub(super) fn plan(request: &Request<'_>) -> Result<(Kernel, Grid)> {
    let problem = request.problem;
    let rows_bytes = |dim: usize| VEC_COLUMNS * dim.next_multiple_of(BLOCK) * size_of::<f32>();
    let shared_bytes = |warps: usize| {
        rows_bytes(problem.k.layout.dim())
            + warps * (rows_bytes(problem.v.layout.dim()) + VEC_WARP_EXTRA_BYTES)
    };
    let warps = [8, 4, 2, 1].into_iter().find(|&warps| shared_bytes(warps) <= request.shared_bytes);
    let warps = warps.ok_or_else(|| {
        error!(
            Unsupported,
            "settings: the vec path needs {} bytes of shared memory, but has {}",
            shared_bytes(1),
            request.shared_bytes
        )
    })?;
    let mut grid = Grid {
        column_blocks: problem.columns().div_ceil(VEC_COLUMNS),
        head_blocks: problem.k.layout.heads(),
        splits: 1,
        warps,
        shared_bytes: shared_bytes(warps),
    };
    let resident = request.gpu.multiprocessors * RESIDENT_WARPS / warps;
    let to_fill = (resident / grid.blocks(problem).max(1)).min(request.keys().div_ceil(warps * TILE_KEYS));
    grid.splits = request.clamp_splits(to_fill.max(request.keys().div_ceil(LONGEST_SPLIT)));
    Ok((Kernel::Vec, grid))
}
