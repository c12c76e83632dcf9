//! Expands a slab of a cache to f16 for the wide kernels.

use super::params::{page_mask, sequence_tables};
use super::{queue::CudaQueue, write};
use crate::ops::{CheckedAttention, CheckedWrite, CodeSearch, Rotation, Rows, Transfer, View};
use crate::plan::expanded_sides;
use crate::tensor::Region;
use crate::{Format, Layout, Result};

/// Fits a format's values to f16. Turbo's centroids are below a quarter, so 4 keeps small norms precise and
/// cannot overflow. The others can hold values past f16's range, and give up precision below 1e-4 for some.
fn slab_gain(format: Format) -> f32 {
    if format.is_turbo() { 4.0 } else { 0.125 }
}

/// Decodes the sides that need it into f16 at `address`, in the basis that they are stored in, and points the
/// problem there. Returns what a 1 stands for on each side.
///
/// # Safety
/// As for `Queue::attend`, with the queue's GPU current and the slab's room at `address`.
pub(super) unsafe fn expand(
    queue: &CudaQueue,
    problem: &mut CheckedAttention,
    mut address: usize,
) -> Result<[f32; 2]> {
    let expanded = expanded_sides(problem);
    let formats = [problem.k.layout.format, problem.v.layout.format];
    let units = [0, 1].map(|side| if expanded[side] { slab_gain(formats[side]).recip() } else { 1.0 });
    let whole = *problem;
    let mut transfers =
        [&mut problem.k, &mut problem.v].into_iter().zip(expanded).filter_map(|(view, expanded)| {
            if !expanded {
                return None;
            }
            let (mut source, Layout { format, shape: [batch, _, heads, dim], .. }) = (*view, view.layout);
            // Sequences that share a cache may differ in length.
            let batch = whole.sequences.map_or(batch, |sequences| sequences.count());
            let layout = Layout::packed(Format::F16, [batch, whole.keys, heads, format.stored_dim(dim)]);
            let region = Region { address, len: layout.bytes(), ..source.region };
            *view = View { layout, region, is_pool: false, ..source };
            address += layout.bytes();
            let page_mask = page_mask(&source);
            source.layout.shape = [batch, whole.keys, heads, dim];
            Some((
                Transfer { source, destination: *view, rotation: Rotation::None, search: CodeSearch::None },
                page_mask,
            ))
        });
    let (first, second) = (transfers.next(), transfers.next());
    if let Some((first, page_mask)) = first.filter(|(first, _)| first.runs() > 0) {
        let second = second.map(|(second, _)| second);
        let problem = CheckedWrite { first, second, rows: Rows::From(0), saturate: false, status: None };
        let mut params = write::scaled_params(&problem, slab_gain, page_mask);
        params.sequences = sequence_tables(&whole);
        let reach = whole.sequences.zip(whole.window.filter(|_| whole.queries_are_last));
        params.reach = reach.map_or(i32::MAX, |(sequences, window)| (window + sequences.call_tokens) as i32);
        // SAFETY: the caller vouches for both sides.
        unsafe { write::launch(queue, &params, second.is_some())? };
    }
    Ok(units)
}
