//! A checked attention call, and the parts that it can be cut into.

use std::ops::Range;

use super::{CheckedSequences, View};
use crate::spec::{cache::RUN_TOKENS, kernels::PARTIAL_STATE_BYTES, turbo::BLOCK};

/// An empty range has one chunk.
pub(crate) fn chunks(range: Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let Range { start, end } = range;
    (start..end.max(start + 1)).step_by(size).map(move |first| first..(first + size).min(end))
}

/// An attention call whose shapes and options are consistent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckedAttention {
    pub q: View,
    pub k: View,
    pub v: View,
    pub out: View,
    pub mask: Option<View>,
    pub sinks: Option<View>,
    pub log_sum_exp: Option<View>,
    pub status: Option<View>,
    pub sequences: Option<CheckedSequences>,
    /// With `sequences`, the most that one may have.
    pub keys: usize,
    pub scale: f32,
    pub softcap: f32,
    pub max_bias: f32,
    pub causal: bool,
    pub window: Option<usize>,
    /// With `sequences`, it holds for one that has all the call's keys and queries.
    pub first_position: i64,
    /// Whether each sequence's queries are its last tokens, wherever its length puts them.
    pub queries_are_last: bool,
    /// The keys of the whole call, and those before this part of it.
    pub call_keys: usize,
    pub earlier_keys: usize,
    /// For ALiBi: the query heads before these, and the largest power of two within all of them.
    pub earlier_heads: usize,
    pub slope_heads: usize,
    pub rotate_query: bool,
    pub unrotate_output: bool,
    /// f32 `[1, queries, q heads, runs]`: the scores in base 2 with the mean keys that a cache has subtracted.
    pub run_scores: Option<View>,
    /// f32 `[1, queries, q heads, ..]`: where a cache's two results meet. On a GPU it has those over the exact
    /// rows, which the merge adds. The CPU leaves this call's log-sum-exp there.
    pub joined: Option<View>,
}

impl CheckedAttention {
    /// Query heads that share one KV head.
    pub fn group(&self) -> usize {
        self.q.layout.heads() / self.k.layout.heads()
    }

    /// Query rows that share one KV head of one batch entry.
    pub fn columns(&self) -> usize {
        self.q.layout.tokens() * self.group()
    }

    /// Values in a row of V as stored, and so in a partial result.
    pub fn stored_value_dim(&self) -> usize {
        self.v.layout.format.stored_dim(self.v.layout.dim())
    }

    /// Runs of 128 values in a row of V.
    pub fn value_runs(&self) -> usize {
        self.v.layout.dim().div_ceil(BLOCK)
    }

    /// The f32 words of one joined partial result.
    pub fn joined_words(&self) -> usize {
        self.value_runs() * (BLOCK + PARTIAL_STATE_BYTES / size_of::<f32>())
    }

    /// Whether Q's tokens are shared out among the sequences.
    pub fn is_ragged(&self) -> bool {
        self.sequences.is_some_and(|sequences| sequences.query_starts.is_some())
    }

    /// The window, if nothing is visible past the last query. A sequence then sees at most that many keys
    /// more than it has queries.
    pub fn closed_window(&self) -> Option<usize> {
        self.window.filter(|_| self.causal || self.queries_are_last)
    }

    /// The keys from the first that any query may see to the last.
    pub fn key_span(&self) -> Range<usize> {
        if self.sequences.is_some() {
            return 0..self.keys;
        }
        // A slab starts a run, so that no tile spans two.
        let step = self.run_scores.map_or(1, |_| RUN_TOKENS);
        let start = self.visible_keys(0).start;
        let end = self.visible_keys(self.q.layout.tokens().saturating_sub(1)).end;
        if end <= start { start..start } else { start / step * step..end }
    }

    /// The call for some batch entries, queries and KV heads.
    pub fn part(&self, [batch, queries, kv_heads]: [Range<usize>; 3]) -> Self {
        let q_heads = kv_heads.start * self.group()..kv_heads.end * self.group();
        let rows = |view: View| view.slice(0, &batch).slice(1, &queries).slice(2, &q_heads);
        let whole_batch = |view: View| view.is_pool || self.is_ragged();
        let cache =
            |view: View| if whole_batch(view) { view } else { view.slice(0, &batch) }.slice(2, &kv_heads);
        Self {
            q: rows(self.q),
            k: cache(self.k),
            v: cache(self.v),
            out: rows(self.out),
            mask: self.mask.map(rows),
            sinks: self.sinks.map(|sinks| sinks.slice(3, &q_heads)),
            log_sum_exp: self.log_sum_exp.map(rows),
            run_scores: self.run_scores.map(rows),
            joined: self.joined.map(rows),
            sequences: self.sequences.map(|sequences| sequences.part(&batch, &queries)),
            first_position: self.first_position + queries.start as i64,
            earlier_heads: self.earlier_heads + q_heads.start,
            ..*self
        }
    }

    /// The call over some of the keys. In a pool, they must start a page.
    pub fn with_keys(&self, keys: &Range<usize>) -> Self {
        let cache = |view: View| if view.is_pool { view } else { view.slice(1, keys) };
        Self {
            k: cache(self.k),
            v: cache(self.v),
            keys: keys.len(),
            mask: self.mask.map(|mask| mask.slice(3, keys)),
            run_scores: (self.run_scores)
                .map(|scores| scores.slice(3, &(keys.start / RUN_TOKENS..scores.layout.dim()))),
            first_position: self.first_position - keys.start as i64,
            earlier_keys: self.earlier_keys + keys.start,
            ..*self
        }
    }

    /// The keys that `causal` and `window` leave visible to a query, in a call without `sequences`.
    pub fn visible_keys(&self, query: usize) -> Range<usize> {
        let keys = self.keys;
        let after = self.first_position + query as i64 + 1;
        let clamp = |key: i64| key.clamp(0, keys as i64) as usize;
        let start = self.window.map_or(0, |window| clamp(after - window as i64));
        start..if self.causal { clamp(after) } else { keys }
    }
}
