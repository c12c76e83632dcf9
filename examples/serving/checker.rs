//! Holds sampled outputs against attention in f64, and the cache against the tokens that were put in it.

use anyhow::{Result, ensure};
use rayon::prelude::*;
use turbo_fattn::{Buffer, Format, Layout};

use crate::engine::{Engine, POOL};
use crate::model::{DIM, K, KV_HEADS, Model, Q, V};
use crate::pass::Phase;
use crate::scheduler::{Sequence, Work};
use crate::support::reference::{Rows, error_limit, relative_error};
use crate::support::{Inputs, Values, default_scale};

/// One call in this many of each phase is checked.
const INTERVAL: usize = 50;
/// Quantising a row loses about 0.1 of it. The row of another token is off by more than 1.
const ROW_LOSS_LIMIT: f64 = 0.3;

pub struct Checker {
    pub checked: usize,
    pub worst_error: f64,
    calls: [usize; 2],
    random: fastrand::Rng,
}

impl Checker {
    pub fn new() -> Self {
        Self { checked: 0, worst_error: 0.0, calls: [0; 2], random: fastrand::Rng::with_seed(3) }
    }

    /// Now and then checks one token of the call that has just run.
    pub fn sample(&mut self, engine: &Engine, model: &Model, phase: Phase, work: &[Work<'_>]) -> Result<()> {
        let calls = &mut self.calls[phase as usize];
        *calls += 1;
        if *calls % INTERVAL != 1 {
            return Ok(());
        }
        let Work { lane, sequence, positions } = &work[self.random.usize(..work.len())];
        let position = self.random.usize(positions.clone());
        let out = engine.output(phase.starts(work)[*lane] + position - positions.start)?;

        let seen = &sequence.tokens[..=position];
        let inputs = Inputs {
            q: model.project(Q, &seen[position..]),
            k: model.project(K, seen),
            v: model.project(V, seen),
            scale: default_scale(DIM),
        };
        let (k, v) = (gather(&engine.k_pool, sequence)?, gather(&engine.v_pool, sequence)?);
        let stored = |bytes| Rows { bytes, layout: Layout::packed(POOL.format, inputs.k.layout.shape) };
        ensure!(
            holds(stored(&k), &inputs.k) && holds(stored(&v), &inputs.v),
            "the pages of lane {lane} do not hold its tokens"
        );
        let error = inputs.error(&out, stored(&k), stored(&v));
        let limit = error_limit(engine.plan(phase).path(), POOL.format, POOL.format, Format::F32, seen.len());
        ensure!(
            error <= limit,
            "lane {lane}, position {position}: the error of {error:.1e} passes {limit:.0e}"
        );
        self.checked += 1;
        self.worst_error = self.worst_error.max(error);
        Ok(())
    }
}

/// A sequence's pages one after another, which makes a contiguous cache.
fn gather(pool: &Buffer, sequence: &Sequence) -> Result<Vec<u8>> {
    let (pool, page_bytes) = (pool.to_vec::<u8>()?, POOL.strides[0]);
    Ok(sequence.pages.iter().flat_map(|page| &pool[page * page_bytes..][..page_bytes]).copied().collect())
}

fn holds(stored: Rows<'_>, given: &Values) -> bool {
    (0..given.layout.rows()).into_par_iter().all(|row| {
        let index = [0, row / KV_HEADS, row % KV_HEADS];
        relative_error(&stored.decode(index), &given.rows().decode(index)) <= ROW_LOSS_LIMIT
    })
}
