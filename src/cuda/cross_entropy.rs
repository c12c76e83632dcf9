//! Launches the steps of a cross-entropy call.

use super::cublas::Products;
use super::kernels::{Kernel, Launch};
use super::params::{divisor, optional_pointer, optional_tensor, pointer, tensor};
use super::{ffi, queue::CudaQueue};
use crate::ops::{CheckedCrossEntropy, View};
use crate::plan::{RowScale, RowsAt, Shared, Step, TOKEN_BYTES, TOTALS_BYTES};
use crate::{LossPlan, Reduction, Result, spec::turbo::BLOCK};

static COUNT_TARGETS: Kernel = Kernel::new(ffi::turbo_fattn_count_targets_kernel);
static SCORE: Kernel = Kernel::new(ffi::turbo_fattn_score_kernel);
static FINISH_TOKENS: Kernel = Kernel::new(ffi::turbo_fattn_finish_tokens_kernel);
static REDUCE_LOSS: Kernel = Kernel::new(ffi::turbo_fattn_reduce_loss_kernel);
static DIFFERENTIATE: Kernel = Kernel::new(ffi::turbo_fattn_differentiate_kernel);
static SUM_COLUMNS: Kernel = Kernel::new(ffi::turbo_fattn_sum_columns_kernel);
static SCALE_ROWS: Kernel = Kernel::new(ffi::turbo_fattn_scale_rows_kernel);

const _: () =
    assert!(size_of::<ffi::TokenState>() == TOKEN_BYTES && size_of::<ffi::LossTotals>() <= TOTALS_BYTES);

const WARPS: usize = 4;
/// What a multiprocessor has registers for, of the kernels that walk along logits.
const RESIDENT_WARPS: usize = 32;
/// For a kernel that has few blocks. `score` is compiled for no more.
const MANY_WARPS: usize = 16;
/// The values of a row that one block copies.
const COPY_VALUES: usize = 2048;

fn grid(blocks: [usize; 2], warps: usize) -> Launch {
    Launch { blocks, warps, shared_bytes: 0, awaits_previous: true }
}

/// A block for each row, of the size with which all of them can run at once.
fn row_grid(queue: &CudaQueue, logits: &View) -> Launch {
    let rows = logits.layout.rows();
    grid([rows, 1], (RESIDENT_WARPS * queue.gpu.multiprocessors / rows).clamp(2, MANY_WARPS))
}

/// # Safety
/// As for `Queue::cross_entropy`, with the queue's GPU current.
pub(super) unsafe fn launch(
    queue: &CudaQueue,
    problem: &CheckedCrossEntropy,
    plan: &LossPlan,
    workspace: View,
) -> Result<()> {
    let shared = plan.shared(problem, workspace);
    let (products, call) = (Products::new(queue, shared.library)?, call(problem, &shared));
    let tile = |[first_token, first_class]: [usize; 2], logits: Option<&View>, gradients: Option<&View>| {
        ffi::LossTileParams {
            call,
            logits: optional_tensor(logits),
            gradients: optional_tensor(gradients),
            first_token: first_token as i32,
            first_class: first_class as i32,
            ..Default::default()
        }
    };
    // SAFETY: each kernel gets its own parameters. The caller vouches for the addresses, and the plan for the
    // steps.
    plan.for_each_step(problem, workspace, &mut |step| unsafe {
        match step {
            Step::CountTargets => COUNT_TARGETS.launch(queue, grid([1, 1], MANY_WARPS), &call),
            Step::ReduceLoss => REDUCE_LOSS.launch(queue, grid([1, 1], MANY_WARPS), &call),
            Step::Multiply(product) => products.multiply(&product, shared.totals),
            Step::Score { logits, first, exponentials } => SCORE.launch(
                queue,
                row_grid(queue, &logits),
                &tile(first, Some(&logits), exponentials.as_ref()),
            ),
            Step::Differentiate { logits, first, gradients } => DIFFERENTIATE.launch(
                queue,
                row_grid(queue, &logits),
                &tile(first, Some(&logits), Some(&gradients)),
            ),
            Step::Finish { tokens, exponentials } => {
                let params = tile([tokens.start, 0], None, exponentials.as_ref());
                let params = ffi::LossTileParams { tokens: tokens.len() as i32, ..params };
                FINISH_TOKENS.launch(queue, grid([tokens.len().div_ceil(32 * WARPS), 1], WARPS), &params)
            }
            Step::SumColumns { gradients, first_token, sums, accumulates } => {
                let mut params = tile([first_token, 0], None, Some(&gradients));
                // The rows are padded, and the sums too.
                params.gradients.aligned_quads = 1;
                params.tokens = gradients.layout.rows() as i32;
                (params.column_sums, params.accumulates) = (pointer(sums.address()), accumulates.into());
                SUM_COLUMNS.launch(
                    queue,
                    grid([gradients.layout.dim().div_ceil(BLOCK), 1], MANY_WARPS),
                    &params,
                )
            }
            Step::CopyRows { source, destination, rows, scale } => {
                let state = |token| shared.states + token * TOKEN_BYTES;
                let (states, totals) = match scale {
                    RowScale::One => (0, 0),
                    RowScale::OfToken(first) => (state(first), 0),
                    RowScale::Relative(first) => (state(first), shared.totals),
                };
                let params = ffi::ScaleRowsParams {
                    source: source.map(row_range).unwrap_or_default(),
                    destination: row_range(destination),
                    states: pointer(states),
                    totals: pointer(totals),
                };
                let pieces = destination.0.layout.dim().div_ceil(COPY_VALUES).min(u16::MAX.into());
                SCALE_ROWS.launch(queue, grid([rows, pieces], WARPS), &params)
            }
        }
    })
}

fn row_range((view, first): RowsAt) -> ffi::RowRange {
    let (tokens, heads) = (divisor(view.layout.tokens()), divisor(view.layout.heads()));
    ffi::RowRange { tensor: tensor(&view), tokens, heads, first: first as i32 }
}

fn call(problem: &CheckedCrossEntropy, shared: &Shared) -> ffi::LossCall {
    let ([tokens, classes, _], options) = (problem.shape(), problem.options);
    ffi::LossCall {
        totals: pointer(shared.totals),
        states: pointer(shared.states),
        targets: pointer(problem.targets.address()),
        bias: optional_pointer(shared.bias.as_ref()),
        class_weights: optional_pointer(shared.class_weights.as_ref()),
        upstream: optional_pointer(problem.upstream.as_ref()),
        loss: pointer(problem.loss.address()),
        accuracy: optional_pointer(problem.accuracy.as_ref()),
        predictions: optional_pointer(problem.predictions.as_ref()),
        status: optional_pointer(problem.status.as_ref()),
        ignore_index: options.ignore_index,
        tokens: tokens as i32,
        classes: classes as i32,
        upstream_step: problem.upstream_step() as i32,
        is_mean: (options.reduction == Reduction::Mean).into(),
        is_reduced: (options.reduction != Reduction::None).into(),
        scales_by_probability: options.scales_by_probability.into(),
        smoothing: options.smoothing,
        softcap: options.softcap,
        z_loss: options.z_loss,
        gradient_scale: options.gradient_scale,
    }
}
