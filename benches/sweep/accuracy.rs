//! Checks a sample of the output against attention in f64 over the stored bytes.

use turbo_fattn::{Layout, Result};

use crate::reference::{Options, Rows, attend_cache, relative_error, widen};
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
    let (k, v) = (k?, v?);
    let rows = |bytes, cache: Layout| Rows {
        bytes,
        layout: Layout::packed(cache.format, [1, keys.len(), 1, cache.dim()]),
    };
    let options = Options { scale: (case.k.dim() as f64).sqrt().recip(), ..Options::default() };
    let q = download_row(&workload.q, index)?;
    let expected = attend_cache(&q, rows(&k, case.k), rows(&v, case.v), 0, 0, &options);
    // A cache that was never filled gives zeros on both sides, which proves nothing.
    if !keys.is_empty() && expected.iter().all(|&value| value == 0.0) {
        return Ok(f64::INFINITY);
    }
    Ok(relative_error(&download_row(&workload.out, index)?, &expected))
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
