//! What a [`KvCache`](crate::KvCache) asks of a back end, and where it keeps each token.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{CheckedAttention, View};
use crate::Encoder;
use crate::spec::cache::{FIRST_TOKENS, RECENT_TOKENS, RING_TOKENS, RUN_TOKENS};

/// It lives on the device, so that a replayed graph can advance it. `csrc/cache/length.cuh` has the same rules.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub(crate) struct CacheLength {
    tokens: u32,
    recent_start: u32,
    refused: u32,
}

impl CacheLength {
    pub fn new(tokens: usize, compressed: usize) -> Self {
        Self { tokens: tokens as u32, recent_start: (FIRST_TOKENS + compressed) as u32, refused: 0 }
    }

    pub fn tokens(self) -> usize {
        self.tokens as usize
    }

    /// The positions of the compressed tokens.
    pub fn compressed(self) -> Range<usize> {
        FIRST_TOKENS..self.recent_start as usize
    }

    /// Those of the first tokens, and of the recent ones.
    pub fn exact(self) -> [Range<usize>; 2] {
        [0..self.tokens().min(FIRST_TOKENS), self.compressed().end.min(self.tokens())..self.tokens()]
    }

    /// Whether a replayed append found the cache full, and nothing has changed it since.
    pub fn is_refused(self) -> bool {
        self.refused != 0
    }

    /// With `compresses_all`, none of the new tokens stays exact.
    pub fn appended(self, count: usize, compresses_all: bool) -> Self {
        let tokens = self.tokens() + count;
        let later = tokens.saturating_sub(FIRST_TOKENS);
        let aged = later.saturating_sub(RECENT_TOKENS) / RUN_TOKENS * RUN_TOKENS;
        Self::new(tokens, self.compressed().len().max(if compresses_all { later } else { aged }))
    }

    pub fn truncated(self, tokens: usize) -> Self {
        Self::new(self.tokens().min(tokens), self.compressed().len().min(tokens.saturating_sub(FIRST_TOKENS)))
    }
}

/// The row that holds a token while it is exact: the first tokens, and then a ring.
#[inline(always)]
pub(crate) fn exact_row(position: usize) -> usize {
    position.checked_sub(FIRST_TOKENS).map_or(position, |later| FIRST_TOKENS + later % RING_TOKENS)
}

/// K or V of a cache, with the rows to append.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheSide {
    pub source: View,
    pub exact: View,
    pub compressed: View,
    /// An f16 row for each run of tokens.
    pub means: Option<View>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheAppend {
    pub keys: CacheSide,
    /// Without them, the keys follow the last compressed one, and are all compressed.
    pub values: Option<CacheSide>,
    /// The [`CacheLength`], and room for another.
    pub lengths: View,
    pub status: View,
    pub capacity: usize,
    pub encoder: Encoder,
}

impl CacheAppend {
    pub fn tokens(&self) -> usize {
        self.keys.source.layout.tokens()
    }

    pub fn sides(&self) -> impl Iterator<Item = &CacheSide> {
        [&self.keys].into_iter().chain(&self.values)
    }
}

/// Attention over a cache, as two calls with the same Q and output.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheAttention {
    /// It has the sinks, and room for `joined` results and for the scores with the `means`.
    pub compressed: CheckedAttention,
    /// Its K and V are the exact rows, but its positions are those in the cache.
    pub exact: CheckedAttention,
    pub means: Option<View>,
    pub length: View,
}
