//! The inputs of a [`Batch`], and what the reference demands of a call on them.

use std::ops::Range;

use fastrand::Rng;
use turbo_fattn::status::{LENGTH_OUT_OF_RANGE, PAGE_OUT_OF_RANGE};

use super::problem::Expected;
use super::{Batch, Case, POISON, Pages, Problem, Target};
use crate::reference::Options;

/// What the rows of one token of Q must hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Demand {
    Right,
    Unwritten,
    Nan,
    NanOrRight,
}

pub struct Demands {
    pub expected: Expected,
    /// For each token of each batch entry.
    pub tokens: Vec<Demand>,
    pub status: u32,
}

/// Tests may spoil the arrays before they run it, and the demands follow.
#[derive(Clone)]
pub struct BatchProblem {
    pub batch: Batch,
    /// K and V are the pools, and its case has the most keys that a sequence may have.
    pub problem: Problem,
    pub lengths: Vec<i32>,
    pub table: Vec<Vec<i32>>,
    pub starts: Vec<i32>,
}

impl BatchProblem {
    /// Cells and table entries that must have no effect hold poison and garbage.
    pub fn new(target: &Target, batch: &Batch) -> Self {
        let count = batch.lengths.len();
        let mut case = Case { batch: count, keys: batch.room, ..batch.case.clone() };
        let mut shapes = case.cache_shapes();
        let mut table = Vec::new();
        if let Some(pages) = batch.pages {
            let pool_pages;
            (table, pool_pages) = shuffled_table(batch, pages);
            shapes = shapes.map(|[.., heads, dim]| [pool_pages, pages.size, heads, dim]);
            [case.k_place, case.v_place] = pages.placements(&case);
            case.keys = batch.room.next_multiple_of(pages.size);
        }
        case.keys = batch.most_keys.unwrap_or(case.keys);
        let mut starts = Vec::new();
        if let Some(ragged) = &batch.ragged {
            starts.push(ragged.padding[0] as i32);
            ragged.counts.iter().for_each(|&count| starts.push(starts[starts.len() - 1] + count as i32));
            (case.batch, case.queries) = (1, starts[count] as usize + ragged.padding[1]);
        }
        let problem =
            Problem { settings: target.settings(&case), ..Problem::over(&case, target.path, shapes) };
        let lengths = batch.lengths.iter().map(|&length| length as i32).collect();
        let mut this = Self { batch: batch.clone(), problem, lengths, table, starts };
        this.spoil_entries_before_windows();
        this.fill_unused_cells(POISON);
        this
    }

    /// A sequence's batch entry and tokens in Q.
    fn queries(&self, sequence: usize) -> (usize, Range<usize>) {
        match self.batch.ragged {
            Some(_) => (0, self.starts[sequence] as usize..self.starts[sequence + 1] as usize),
            None => (sequence, 0..self.problem.case.queries),
        }
    }

    /// Whether a query of a sequence, counted from its first, would see a key but for the mask.
    fn is_visible(&self, sequence: usize, query: usize, key: usize) -> bool {
        let (case, queries) = (&self.problem.case, self.queries(sequence).1.len() as i64);
        let position =
            case.first_position.unwrap_or(i64::from(self.lengths[sequence]) - queries) + query as i64;
        Options { position, causal: case.causal, window: case.window, ..Options::default() }
            .bias(key)
            .is_some()
    }

    /// The `[batch, token]` of each key in K and V, unless its page is outside the pool.
    fn cells(&self, sequence: usize) -> Vec<Option<[usize; 2]>> {
        let [pool_pages, page_size, ..] = self.problem.k.layout.shape;
        let cell = |key: usize| match self.table.get(sequence) {
            None => Some([sequence, key]),
            Some(pages) => {
                let page = usize::try_from(pages[key / page_size]).ok()?;
                (page < pool_pages).then_some([page, key % page_size])
            }
        };
        (0..self.lengths[sequence] as usize).map(cell).collect()
    }

    fn spoil_entries_before_windows(&mut self) {
        let case = &self.problem.case;
        let (Some(pages), Some(window)) = (self.batch.pages, case.window) else { return };
        for sequence in 0..self.table.len() {
            let last_tokens = i64::from(self.lengths[sequence]) - self.queries(sequence).1.len() as i64;
            let hidden = (case.first_position.unwrap_or(last_tokens) + 1 - window as i64).max(0) as usize;
            for (entry, page) in self.table[sequence].iter_mut().enumerate().take(hidden / pages.size) {
                *page = [i32::MAX, -1][entry % 2];
            }
        }
    }

    pub fn fill_unused_cells(&mut self, byte: u8) {
        let used: Vec<_> =
            (0..self.lengths.len()).flat_map(|sequence| self.cells(sequence)).flatten().collect();
        for cache in [&mut self.problem.k, &mut self.problem.v] {
            let [entries, tokens, ..] = cache.layout.shape;
            let mut is_used = vec![false; entries * tokens];
            used.iter().for_each(|[entry, token]| is_used[entry % entries * tokens + token] = true);
            for index in cache.indices().filter(|[entry, token, _]| !is_used[entry * tokens + token]) {
                cache.row_mut(index).fill(byte);
            }
        }
    }

    pub fn demands(&self) -> Demands {
        let case = &self.problem.case;
        let tokens = vec![Demand::Unwritten; case.batch * case.queries];
        let mut demands = Demands { expected: Expected::zeros(case), tokens, status: 0 };
        if !self.starts.is_sorted()
            || self.starts.iter().any(|&start| start < 0 || start > case.queries as i32)
        {
            demands.tokens.fill(Demand::Nan);
            return Demands { status: LENGTH_OUT_OF_RANGE, ..demands };
        }
        for (sequence, &length) in self.lengths.iter().enumerate() {
            let (batch, tokens) = self.queries(sequence);
            let own = &mut demands.tokens[batch * case.queries..][tokens.clone()];
            if length < 0 || length > case.keys as i32 {
                own.fill(Demand::Nan);
                demands.status |= LENGTH_OUT_OF_RANGE;
                continue;
            }
            let cells = self.cells(sequence);
            let lost: Vec<_> = (0..cells.len()).filter(|&key| cells[key].is_none()).collect();
            let sees_lost = |query| lost.iter().any(|&key| self.is_visible(sequence, query, key));
            let is_faulty = (0..own.len()).any(sees_lost);
            for (query, demand) in own.iter_mut().enumerate() {
                *demand = match (sees_lost(query), is_faulty) {
                    (true, _) => Demand::Nan,
                    (false, true) => Demand::NanOrRight,
                    (false, false) => Demand::Right,
                };
            }
            demands.status |= if is_faulty { PAGE_OUT_OF_RANGE } else { 0 };
            let cells: Vec<_> = cells.into_iter().map(Option::unwrap_or_default).collect();
            self.problem.expect_sequence(batch, tokens, &cells, &mut demands.expected);
        }
        demands
    }
}

/// Also returns the pages in the pool, at least one of which no sequence has.
fn shuffled_table(batch: &Batch, pages: Pages) -> (Vec<Vec<i32>>, usize) {
    let needed = |length: &usize| length.div_ceil(pages.size);
    let own: usize = batch.lengths.iter().map(|length| needed(length).saturating_sub(pages.shared)).sum();
    let pool_pages = (pages.shared + own + 1).max(pages.least_in_pool).max(2);
    let mut free: Vec<_> = (0..pool_pages as i32).collect();
    Rng::with_seed(batch.case.seed + own as u64).shuffle(&mut free);
    let garbage = [free[pool_pages - 1], -1, i32::MAX, pool_pages as i32, i32::MIN];
    let (shared, mut free) = (&free[..pages.shared], free[pages.shared..].iter().copied());
    let row = |(sequence, length)| {
        let used = shared.iter().copied().chain(&mut free).take(needed(length));
        used.chain(garbage.into_iter().cycle().skip(sequence % garbage.len()))
            .take(needed(&batch.room))
            .collect()
    };
    (batch.lengths.iter().enumerate().map(row).collect(), pool_pages)
}
