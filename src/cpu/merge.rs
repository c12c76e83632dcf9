//! Merges attention over disjoint keys, by weighing each part with its log-sum-exp.

use super::decode::decode_run;
use super::encode::encode_plain;
use super::memory::{row, row_address, row_index, row_mut, runs, slice, store_word};
use super::simd::Simd;
use super::threads::for_each_task;
use crate::ops::CheckedMerge;
use crate::spec::turbo::BLOCK;

const VALUES_PER_NANOSECOND: usize = 4;

/// # Safety
/// As for [`Queue::merge`](crate::backend::Queue::merge).
pub unsafe fn merge<S: Simd>(simd: S, problem: &CheckedMerge) {
    let out = &problem.out.layout;
    let values = (out.rows() * out.dim()).saturating_mul(problem.part_count() + 1);
    for_each_task(out.rows(), values / VALUES_PER_NANOSECOND, &|row| {
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the operands are admitted, and no other task has this row.
            || unsafe { merge_row(simd, problem, row_index(out, row)) },
        );
    });
}

/// # Safety
/// The operands must be admitted, and no other thread may write the row at `index`.
#[inline(always)]
unsafe fn merge_row<S: Simd>(simd: S, problem: &CheckedMerge, index: [usize; 3]) {
    let (parts, out) = (&problem.parts, &problem.out.layout);
    let filled_parts = (0..problem.part_count()).filter_map(|part| {
        let index = [part * out.batch() + index[0], index[1], index[2]];
        // SAFETY: each row of each part has an aligned log-sum-exp.
        let log_sum_exp = unsafe { slice::<f32>(row_address(&problem.part_log_sum_exps, index), 1)[0] };
        (log_sum_exp != f32::NEG_INFINITY).then_some((index, f64::from(log_sum_exp)))
    });
    let max = filled_parts.clone().fold(f64::NEG_INFINITY, |max, (_, log_sum_exp)| max.max(log_sum_exp));
    let sum = filled_parts.clone().fold(0.0, |sum, (_, log_sum_exp)| sum + (log_sum_exp - max).exp());

    // SAFETY: the caller vouches for it.
    let merged = unsafe { row_mut(&problem.out, index) };
    for (read, written) in runs(parts.layout.format, out.dim()).zip(runs(out.format, out.dim())) {
        let mut totals = [0.0; BLOCK];
        for (index, log_sum_exp) in filled_parts.clone() {
            let weight = (log_sum_exp - max).exp() / sum;
            // SAFETY: each part has this row.
            let values = decode_run(simd, parts.layout.format, &unsafe { row(parts, index) }[read.clone()]);
            for (total, value) in totals.iter_mut().zip(values) {
                *total += weight * f64::from(value);
            }
        }
        encode_plain(out.format, &mut totals.map(|total| total as f32), false, &mut merged[written]);
    }
    if let Some(log_sum_exp) = &problem.log_sum_exp {
        // SAFETY: the caller vouches for it.
        unsafe { store_word(log_sum_exp, index, (max + sum.ln()) as f32) };
    }
}
