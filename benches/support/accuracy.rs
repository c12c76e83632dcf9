//! Checks a sample of the output against attention in f64 over the stored bytes.

use rayon::prelude::*;
use turbo_fattn::{Layout, Result};

use super::operands::Operands;
use super::pool::Pool;
use super::reference::{decode_stored, relative_error, rotate, unrotate, widen};

/// A cache passes through the host in pieces of about this size, as only one head of it is kept.
const DOWNLOAD_BYTES: usize = 4 << 20;
/// Downloading a gap of this size takes about as long as starting another download.
const MOST_GAP_BYTES: usize = 128 << 10;

/// One row of the output.
pub struct Sample {
    pub row: [usize; 3],
    /// The batch entry or page, and the token in it, of each key that the row sees.
    pub keys: Vec<[usize; 2]>,
}

/// The largest relative error of the samples, once `out` holds attention over the first cache.
pub fn sampled_error(operands: &Operands, samples: &[Sample]) -> Result<f64> {
    samples.par_iter().map(|sample| row_error(operands, sample)).try_reduce(|| 0.0, |a, b| Ok(a.max(b)))
}

fn row_error(operands: &Operands, sample: &Sample) -> Result<f64> {
    let Operands { q, k, v, out, .. } = operands;
    let kv_head = sample.row[2] / (q.layout.heads() / k.layout.heads());
    let download = |cache| download_head(cache, &sample.keys, kv_head);
    let (keys, values) = rayon::join(|| download(k), || download(v));
    let expected = expected_row(download_row(q, sample.row)?, (k.layout, &keys?), (v.layout, &values?));
    // A cache that was never filled gives zeros on both sides, which proves nothing.
    if !sample.keys.is_empty() && expected.iter().all(|&value| value == 0.0) {
        return Ok(f64::INFINITY);
    }
    Ok(relative_error(&download_row(out, sample.row)?, &expected))
}

/// Attention over packed rows of one head. The reference's own loop has one thread, and takes longer than
/// all the timing on a long cache. Random scores are small, so their exponentials need no shift.
fn expected_row(q: Vec<f64>, (k, keys): (Layout, &[u8]), (v, values): (Layout, &[u8])) -> Vec<f64> {
    let scale = (k.dim() as f64).sqrt().recip();
    let q = if k.format.is_turbo() { rotate(&q) } else { q };
    let decode = |cache: Layout, row: &[u8]| decode_stored(cache.format, row, cache.dim());
    let weigh = |key| (scale * decode(k, key).iter().zip(&q).map(|(k, q)| k * q).sum::<f64>()).exp();
    let weights: Vec<f64> = keys.par_chunks(k.row_bytes()).map(weigh).collect();
    let total: f64 = weights.iter().sum();

    let zeros = || vec![0.0; v.format.stored_dim(v.dim())];
    let add = |mut sum: Vec<f64>, row: Vec<f64>, weight: f64| {
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
        sum
    };
    let out = (values.par_chunks(v.row_bytes()).zip(weights))
        .fold(zeros, |sum, (row, weight)| add(sum, decode(v, row), weight / total))
        .reduce(zeros, |sum, part| add(sum, part, 1.0));
    if v.format.is_turbo() { unrotate(&out)[..v.dim()].to_vec() } else { out }
}

fn offset(layout: Layout, index: [usize; 3]) -> usize {
    index.iter().zip(layout.strides).map(|(index, stride)| index * stride).sum()
}

fn download_row(pool: &Pool, index: [usize; 3]) -> Result<Vec<f64>> {
    let mut row = vec![0.0_f32; pool.layout.dim()];
    pool.buffer.read(offset(pool.layout, index), &mut row)?;
    Ok(widen(&row))
}

/// The packed rows of one head. They are fetched in address order, since a download for each page would be slow.
fn download_head(cache: &Pool, keys: &[[usize; 2]], head: usize) -> Result<Vec<u8>> {
    let row_bytes = cache.layout.row_bytes();
    let mut rows = vec![0; keys.len() * row_bytes];
    let offsets = keys.iter().map(|&[entry, token]| offset(cache.layout, [entry, token, head]));
    let mut wanted: Vec<(usize, &mut [u8])> = offsets.zip(rows.chunks_mut(row_bytes)).collect();
    wanted.sort_unstable_by_key(|&(offset, _)| offset);
    let mut piece = Vec::new();
    let share_a_piece =
        |a: usize, b: usize| b - a <= MOST_GAP_BYTES && a / DOWNLOAD_BYTES == b / DOWNLOAD_BYTES;
    for near in wanted.chunk_by_mut(|a, b| share_a_piece(a.0, b.0)) {
        let (first, last) = (near[0].0, near[near.len() - 1].0);
        piece.resize(last - first + row_bytes, 0_u8);
        cache.buffer.read(first, &mut piece)?;
        for (offset, row) in near {
            row.copy_from_slice(&piece[*offset - first..][..row_bytes]);
        }
    }
    Ok(rows)
}
