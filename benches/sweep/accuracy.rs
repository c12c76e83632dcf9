//! Checks a sample of the output against attention in f64 over the stored bytes.

use rayon::prelude::*;
use turbo_fattn::{Layout, Result};

use crate::cases::Case;
use crate::reference::{decode_stored, relative_error, rotate, unrotate, widen};
use crate::support::pool::Pool;
use crate::workload::Workload;

/// A cache passes through the host in pieces of this size, as only one head of it is kept.
const DOWNLOAD_BYTES: usize = 4 << 20;

/// The larger relative error of the first and last output rows, after [`Workload::attend_once`].
pub fn sampled_error(workload: &Workload<'_>) -> Result<f64> {
    let [batch, queries, heads, _] = workload.case.q.shape;
    let (first, last) = rayon::join(
        || row_error(workload, [0, 0, 0]),
        || row_error(workload, [batch - 1, queries - 1, heads - 1]),
    );
    Ok(first?.max(last?))
}

fn row_error(workload: &Workload<'_>, index: [usize; 3]) -> Result<f64> {
    let (case, [batch, query, head]) = (workload.case, index);
    let kv_head = head / (case.q.heads() / case.k.heads());
    let keys = workload.rig.masking.visible_keys(case, query);
    let download = |cache| download_head(cache, [batch, keys.start, kv_head], keys.len());
    let (k, v) = rayon::join(|| download(&workload.k), || download(&workload.v));
    let expected = expected_row(case, download_row(&workload.q, index)?, &k?, &v?);
    // A cache that was never filled gives zeros on both sides, which proves nothing.
    if !keys.is_empty() && expected.iter().all(|&value| value == 0.0) {
        return Ok(f64::INFINITY);
    }
    Ok(relative_error(&download_row(&workload.out, index)?, &expected))
}

/// Attention over packed rows of one head. The reference's own loop has one thread, and takes longer than
/// all the timing on a long cache. Random scores are small, so their exponentials need no shift.
fn expected_row(case: &Case, q: Vec<f64>, k: &[u8], v: &[u8]) -> Vec<f64> {
    let scale = (case.k.dim() as f64).sqrt().recip();
    let q = if case.k.format.is_turbo() { rotate(&q) } else { q };
    let values = |cache: Layout, row: &[u8]| decode_stored(cache.format, row, cache.dim());
    let weigh = |key| (scale * values(case.k, key).iter().zip(&q).map(|(k, q)| k * q).sum::<f64>()).exp();
    let weights: Vec<f64> = k.par_chunks(case.k.row_bytes()).map(weigh).collect();
    let total: f64 = weights.iter().sum();

    let zeros = || vec![0.0; case.v.format.stored_dim(case.v.dim())];
    let add = |mut sum: Vec<f64>, row: Vec<f64>, weight: f64| {
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
        sum
    };
    let out = (v.par_chunks(case.v.row_bytes()).zip(weights))
        .fold(zeros, |sum, (row, weight)| add(sum, values(case.v, row), weight / total))
        .reduce(zeros, |sum, part| add(sum, part, 1.0));
    if case.v.format.is_turbo() { unrotate(&out)[..case.v.dim()].to_vec() } else { out }
}

fn offset(layout: Layout, index: [usize; 3]) -> usize {
    index.iter().zip(layout.strides).map(|(index, stride)| index * stride).sum()
}

fn download_row(pool: &Pool, index: [usize; 3]) -> Result<Vec<f64>> {
    let mut row = vec![0.0_f32; pool.layout.dim()];
    pool.buffer.read(offset(pool.layout, index), &mut row)?;
    Ok(widen(&row))
}

/// The packed rows of one head, for `tokens` tokens from `start` on.
fn download_head(cache: &Pool, start: [usize; 3], tokens: usize) -> Result<Vec<u8>> {
    let (layout, [batch, first, head]) = (cache.layout, start);
    let (token_bytes, row_bytes) = (layout.strides[1], layout.row_bytes());
    let step = DOWNLOAD_BYTES.div_ceil(token_bytes);
    let (mut rows, mut piece) = (Vec::with_capacity(tokens * row_bytes), Vec::new());
    for done in (0..tokens).step_by(step) {
        piece.resize(step.min(tokens - done) * token_bytes, 0_u8);
        cache.buffer.read(offset(layout, [batch, first + done, 0]), &mut piece)?;
        for token in piece.chunks(token_bytes) {
            rows.extend_from_slice(&token[head * row_bytes..][..row_bytes]);
        }
    }
    Ok(rows)
}
