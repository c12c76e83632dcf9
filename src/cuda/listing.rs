//! Launches the kernel that lists a part's blocks.

use super::kernels::{self, Launch};
use super::params::{divisor, optional_pointer, pointer, sequence_tables};
use super::{ffi, queue::CudaQueue};
use crate::Result;
use crate::ops::CheckedAttention;
use crate::plan::{Grid, Listing};
use crate::spec::kernels::{LIST_ITEM_BYTES, LIST_WARPS};

const _: () = assert!(size_of::<ffi::WorkItem>() == LIST_ITEM_BYTES);

/// The addresses of the items, and of the tokens to merge, in a list that starts at `address`.
pub(super) fn addresses(listing: &Listing, address: usize) -> [usize; 2] {
    [address, address + listing.items * LIST_ITEM_BYTES]
}

/// # Safety
/// As for `Queue::attend`, with the queue's GPU current and the list's room at `address`.
pub(super) unsafe fn launch(
    queue: &CudaQueue,
    part: &CheckedAttention,
    grid: &Grid,
    listing: &Listing,
    address: usize,
) -> Result<()> {
    let sequences = part.sequences.as_ref().expect("only a call with sequences is listed");
    let (kv_heads, [items, merges]) = (part.k.layout.heads(), addresses(listing, address).map(pointer));
    let bounded = |count: usize| count.min(i32::MAX as usize) as i32;
    let params = ffi::ListParams {
        sequences: sequence_tables(part),
        query_starts: optional_pointer(sequences.query_starts.as_ref()),
        items,
        merges,
        count: sequences.count() as i32,
        item_room: listing.items as i32,
        merge_room: listing.merges as i32,
        partial_room: bounded(listing.partial_columns),
        column_runs: (kv_heads * part.value_runs()) as i32,
        call_tokens: sequences.call_tokens as i32,
        earlier_tokens: sequences.earlier_tokens as i32,
        tokens: part.q.layout.tokens() as i32,
        least_queries: bounded(listing.queries.least),
        most_queries: bounded(listing.queries.most),
        first_position: part.first_position as i32,
        window: bounded(part.closed_window().unwrap_or(usize::MAX)),
        group: divisor(part.group()),
        block_columns: divisor(grid.block_columns),
        head_blocks: kv_heads.div_ceil(grid.block_heads) as i32,
        resident_blocks: listing.pace.resident_blocks as i32,
        shortest_split: listing.pace.round_keys as i32,
        longest_split: bounded(listing.pace.longest_split),
        overhead_keys: listing.pace.overhead_keys() as i32,
        forced_splits: listing.forced_splits.unwrap_or(0) as i32,
    };
    let launch = Launch { blocks: [1, 1], warps: LIST_WARPS, shared_bytes: 0, awaits_previous: true };
    // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
    unsafe { kernels::LIST.launch(queue, launch, &params) }
}
