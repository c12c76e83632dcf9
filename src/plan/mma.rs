//! The choice among the kernels of the MMA path, and what their plans share.

use super::gpu::{Gpu, Grid, Request};
use super::{Kernel, narrow, wide};
use crate::Result;
use crate::ops::CheckedAttention;
use crate::spec::kernels::has_fragment_decoder;
use crate::{Format, MmaKernel, Path, Settings};

/// Tensor cores truncate as they accumulate, so a sum's error grows with its keys. This many keep it under
/// half of the limit.
pub(super) const LONGEST_SUM: usize = 131_072;

/// Up to this many queries, the cache is never copied.
const MOST_DECODE_QUERIES: usize = 40;

/// Starting and ending a block takes about as long as this many rounds of tiles.
const BLOCK_OVERHEAD: usize = 4;

/// The splits that finish soonest, when `blocks` blocks each have `rounds` rounds of tiles to get through.
pub(super) fn balanced_splits(blocks: usize, rounds: usize, multiprocessors: usize) -> usize {
    let blocks = blocks.max(1);
    let fewest_waves = blocks.div_ceil(multiprocessors);
    (fewest_waves..fewest_waves + 4)
        .map(|waves| (waves, (waves * multiprocessors / blocks).min(rounds).max(1)))
        .min_by_key(|&(waves, splits)| waves * (rounds.div_ceil(splits) + BLOCK_OVERHEAD))
        .map_or(1, |(_, splits)| splits)
}

/// The kernel that is fastest for the problem's columns. Once it is `Slabs`, it stays so as they grow.
fn preferred_kernel(problem: &CheckedAttention, gpu: &Gpu, settings: &Settings) -> MmaKernel {
    let is_plain = wide::expanded_bytes(problem) == 0;
    let is_prompt = problem.q.layout.tokens() > MOST_DECODE_QUERIES;
    let (most_narrow, most_wide) = match (wide::can_decode(problem, gpu), is_plain) {
        (_, true) => (32, usize::MAX),
        (true, false) => (32, if is_prompt { 512 } else { usize::MAX }),
        (false, false) if is_prompt => (128, 128),
        (false, false) => (usize::MAX, usize::MAX),
    };
    let forced = settings.mma_layout.map(|_| MmaKernel::Narrow).or(settings.mma_kernel);
    forced.unwrap_or(match problem.columns() {
        columns if columns <= most_narrow => MmaKernel::Narrow,
        columns if columns <= most_wide => MmaKernel::Wide,
        _ => MmaKernel::Slabs,
    })
}

/// Whether the call may run in slabs. It does not depend on the strides, and stays so as the shape grows.
pub(super) fn may_expand(problem: &CheckedAttention, gpu: &Gpu, settings: &Settings) -> bool {
    settings.path.map_or(!settings.avoid_mma, |path| path == Path::Mma)
        && [problem.k, problem.v].iter().all(|view| has_fragment_decoder(view.layout.format))
        && wide::tile_dim(problem).is_some()
        && preferred_kernel(problem, gpu, settings) == MmaKernel::Slabs
}

pub(super) fn plan(request: &Request<'_>, settings: &Settings) -> Result<(Kernel, Grid)> {
    for format in [request.problem.k.layout.format, request.problem.v.layout.format] {
        if !has_fragment_decoder(format) {
            return request.refuse(format_args!("tensor cores do not give {format} accuracy"));
        }
        if format == Format::Bf16 && request.gpu.architecture < 80 {
            return request.refuse(format_args!("code for sm_75 has no bf16 tensor cores"));
        }
    }
    let plan = |kernel| match kernel {
        MmaKernel::Narrow => narrow::plan(request, settings.mma_layout),
        MmaKernel::Wide => wide::plan(request, false),
        MmaKernel::Slabs => wide::plan(request, true),
    };
    let kernel = preferred_kernel(request.problem, request.gpu, settings);
    if settings.mma_kernel.is_some() || kernel == MmaKernel::Narrow {
        return plan(kernel);
    }
    plan(kernel).or_else(|_| plan(MmaKernel::Wide)).or_else(|_| plan(MmaKernel::Narrow))
}
