//! The arguments of the operator that merges attention over disjoint keys.

use super::View;
use super::outputs::check_log_sum_exp;
use crate::error::{Result, ensure};
use crate::limits::{DIM_STEP, MAX_ROWS, MAX_VALUE_DIM};
use crate::{Tensor, TensorMut};

/// Part `p` of the output's batch entry `b` is entry `p * batch + b` of `parts`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckedMerge {
    pub parts: View,
    pub part_log_sum_exps: View,
    pub out: View,
    pub log_sum_exp: Option<View>,
}

impl CheckedMerge {
    pub fn new(
        parts: Tensor<'_>,
        part_log_sum_exps: Tensor<'_>,
        out: &TensorMut<'_>,
        log_sum_exp: Option<&TensorMut<'_>>,
    ) -> Result<Self> {
        let (parts, out) = (View::plain("parts", parts)?, View::plain("out", out.as_tensor())?);
        let (stacked, shape) = (parts.layout.shape, out.layout.shape);
        ensure!(
            stacked[1..] == shape[1..] && stacked[0].is_multiple_of(shape[0]),
            Invalid,
            "parts: shape {stacked:?} must be a whole number of out's shape {shape:?} along the batch axis"
        );
        let dim = shape[3];
        ensure!(
            (1..=MAX_VALUE_DIM).contains(&dim) && dim.is_multiple_of(DIM_STEP),
            Unsupported,
            "out: the head size must be a positive multiple of {DIM_STEP} up to {MAX_VALUE_DIM}, not {dim}"
        );
        ensure!(
            out.layout.rows() <= MAX_ROWS,
            Unsupported,
            "out: shape {shape:?} passes the limit of {MAX_ROWS} rows"
        );
        Ok(Self {
            parts,
            part_log_sum_exps: check_log_sum_exp("part_log_sum_exps", part_log_sum_exps, parts.layout)?,
            out,
            log_sum_exp: log_sum_exp
                .map(|tensor| check_log_sum_exp("log_sum_exp", tensor.as_tensor(), out.layout))
                .transpose()?,
        })
    }

    pub fn part_count(&self) -> usize {
        self.parts.layout.batch().checked_div(self.out.layout.batch()).unwrap_or(0)
    }
}
