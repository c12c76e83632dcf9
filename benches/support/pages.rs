//! Sequences whose pages are scattered over a pool.

use std::ops::Range;

use turbo_fattn::{Buffer, Layout, Memory, Result, Sequences, Stream};

/// How a pool is laid out.
#[derive(Clone, Copy)]
pub struct Paging {
    pub page_size: usize,
    /// HND: a page holds one head after another. Otherwise it is NHD, one token after another.
    pub heads_first: bool,
}

impl Paging {
    pub fn pages_for(self, keys: usize) -> usize {
        keys.div_ceil(self.page_size)
    }

    /// A pool with the format, heads and head size of `cache`.
    pub fn pool(self, cache: Layout, pages: usize) -> Layout {
        let packed = Layout::packed(cache.format, [pages, self.page_size, cache.heads(), cache.dim()]);
        let [page, _, row] = packed.strides;
        let strides = [page, row, row.saturating_mul(self.page_size)];
        if self.heads_first { Layout { strides, ..packed } } else { packed }
    }
}

/// Lengths and a table that use each page of a pool once, in a random order.
pub struct PageTable {
    pub pool_pages: usize,
    page_size: usize,
    width: usize,
    entries: Vec<i32>,
    device_entries: Buffer,
    device_lengths: Buffer,
}

impl PageTable {
    /// The table has room for `most_keys` in each sequence.
    pub fn shuffled(stream: &Stream, paging: Paging, lengths: &[usize], most_keys: usize) -> Result<Self> {
        let pool_pages = lengths.iter().map(|&keys| paging.pages_for(keys)).sum();
        let width = paging.pages_for(most_keys);
        let mut pages = shuffled_pages(pool_pages).into_iter();
        let mut entries = Vec::new();
        for (sequence, &keys) in lengths.iter().enumerate() {
            entries.extend(pages.by_ref().take(paging.pages_for(keys)));
            entries.resize((sequence + 1) * width, -1);
        }
        let lengths: Vec<i32> = lengths.iter().map(|&keys| keys as i32).collect();
        Ok(Self {
            pool_pages,
            page_size: paging.page_size,
            width,
            device_entries: Buffer::from_slice(stream, &entries)?,
            device_lengths: Buffer::from_slice(stream, &lengths)?,
            entries,
        })
    }

    pub fn sequences(&self, chosen: Range<usize>) -> Sequences<'_> {
        let skipped = chosen.start * size_of::<i32>();
        Sequences::new(chosen.len(), Memory::from(&self.device_lengths).skip(skipped))
            .paged(Memory::from(&self.device_entries).skip(skipped * self.width), self.width)
    }

    /// A key's page, and its place in that.
    pub fn locate(&self, sequence: usize, key: usize) -> [usize; 2] {
        [self.entries[sequence * self.width + key / self.page_size] as usize, key % self.page_size]
    }
}

pub fn shuffled_pages(count: usize) -> Vec<i32> {
    let mut pages: Vec<i32> = (0..count as i32).collect();
    fastrand::Rng::with_seed(4).shuffle(&mut pages);
    pages
}
