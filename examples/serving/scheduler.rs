//! The host's side of the loop: which sequences run, and which pages they hold.

use std::ops::Range;

use crate::model::VOCABULARY;

pub const PAGE_SIZE: usize = 16;
/// Sequences that run at once. Each keeps its lane, which is its row in the page table.
pub const LANES: usize = 16;
pub const MOST_KEYS: usize = 512;
pub const TABLE_WIDTH: usize = MOST_KEYS / PAGE_SIZE;
/// Enough for every lane at full length, so that no sequence has to be preempted.
pub const PAGES: usize = LANES * TABLE_WIDTH;
/// The most prompt tokens in one step, over all sequences.
pub const CHUNK: usize = 64;

const MOST_PROMPT: usize = 300;
const FORK_CHANCE: f32 = 0.2;

#[derive(Clone)]
pub struct Sequence {
    /// Those that are in the cache, or that the current step puts there.
    pub tokens: Vec<usize>,
    pub pages: Vec<usize>,
    prompt_length: usize,
    final_length: usize,
}

impl Sequence {
    pub fn slot(&self, position: usize) -> usize {
        self.pages[position / PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
    }

    fn prompt_left(&self) -> usize {
        self.prompt_length.saturating_sub(self.tokens.len())
    }
}

/// A lane's part in one call.
pub struct Work<'a> {
    pub lane: usize,
    pub sequence: &'a Sequence,
    /// Its last tokens, which the call appends and attends for.
    pub positions: Range<usize>,
}

#[derive(Default)]
pub struct Counts {
    pub admitted: usize,
    pub forked: usize,
    pub retired: usize,
    pub pages_taken: usize,
}

pub struct Scheduler {
    pub counts: Counts,
    lanes: [Option<Sequence>; LANES],
    /// How many sequences hold each page.
    holders: [usize; PAGES],
    free_pages: Vec<usize>,
    random: fastrand::Rng,
}

impl Scheduler {
    pub fn new() -> Self {
        Self {
            counts: Counts::default(),
            lanes: Default::default(),
            holders: [0; PAGES],
            free_pages: (0..PAGES).collect(),
            random: fastrand::Rng::with_seed(2),
        }
    }

    /// Fills one free lane with a new sequence or a fork. A fork may need a page copied: a source, then its
    /// destination.
    pub fn admit(&mut self) -> Option<[usize; 2]> {
        let lane = self.lanes.iter().position(Option::is_none)?;
        let parent =
            self.lanes[self.random.usize(..LANES)].as_ref().filter(|parent| parent.prompt_left() == 0);
        if let Some(parent) = parent.filter(|_| self.random.f32() < FORK_CHANCE) {
            return self.fork(parent.clone(), lane);
        }
        let prompt_length = self.random.usize(1..=MOST_PROMPT);
        let final_length = prompt_length + self.random.usize(1..=MOST_KEYS - MOST_PROMPT);
        self.lanes[lane] =
            Some(Sequence { tokens: Vec::new(), pages: Vec::new(), prompt_length, final_length });
        self.counts.admitted += 1;
        None
    }

    /// Gives one more token to each sequence that is past its prompt.
    pub fn decode(&mut self) -> Vec<Work<'_>> {
        self.grow(|sequence| usize::from(sequence.prompt_left() == 0))
    }

    /// Shares out a chunk among the unfinished prompts.
    pub fn prefill(&mut self) -> Vec<Work<'_>> {
        let mut budget = CHUNK;
        self.grow(|sequence| {
            let tokens = sequence.prompt_left().min(budget);
            budget -= tokens;
            tokens
        })
    }

    pub fn retire(&mut self) {
        for lane in &mut self.lanes {
            let Some(done) = lane.take_if(|sequence| sequence.tokens.len() == sequence.final_length) else {
                continue;
            };
            self.counts.retired += 1;
            for page in done.pages {
                self.holders[page] -= 1;
                if self.holders[page] == 0 {
                    self.free_pages.push(page);
                }
            }
        }
    }

    /// Full pages are never written again, so only an unfinished one cannot be shared.
    fn fork(&mut self, mut child: Sequence, lane: usize) -> Option<[usize; 2]> {
        let unfinished = child.pages.pop_if(|_| !child.tokens.len().is_multiple_of(PAGE_SIZE));
        child.pages.iter().for_each(|&page| self.holders[page] += 1);
        let copy = unfinished.map(|source| [source, self.take_page()]);
        child.pages.extend(copy.map(|[_, destination]| destination));
        self.lanes[lane] = Some(child);
        self.counts.forked += 1;
        copy
    }

    fn grow(&mut self, mut new_tokens: impl FnMut(&Sequence) -> usize) -> Vec<Work<'_>> {
        let mut added = [0; LANES];
        for (lane, added) in added.iter_mut().enumerate() {
            let Some(mut sequence) = self.lanes[lane].take() else { continue };
            *added = new_tokens(&sequence);
            sequence.tokens.extend((0..*added).map(|_| self.random.usize(..VOCABULARY)));
            sequence.pages.resize_with(sequence.tokens.len().div_ceil(PAGE_SIZE), || self.take_page());
            self.lanes[lane] = Some(sequence);
        }
        let work = |lane: usize| {
            let sequence = self.lanes[lane].as_ref().filter(|_| added[lane] > 0)?;
            Some(Work {
                lane,
                sequence,
                positions: sequence.tokens.len() - added[lane]..sequence.tokens.len(),
            })
        };
        (0..LANES).filter_map(work).collect()
    }

    fn take_page(&mut self) -> usize {
        let page = self.free_pages.pop().expect("the pool has room for every lane");
        self.holders[page] = 1;
        self.counts.pages_taken += 1;
        page
    }
}
