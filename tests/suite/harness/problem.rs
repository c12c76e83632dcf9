//! The inputs of a [`Case`], and the output that the reference gives for them.

use std::{cell::OnceCell, ops::Range};

use fastrand::Rng;
use turbo_fattn::{Attention, Buffer, Format, Layout, Path, Settings, Stream, Tensor};

use super::{Case, DeviceTensor, HostTensor, Mask, Outcome, Placement};
use crate::reference::{self, Options};

/// Bell-shaped values of about this size. Each run of 128 has its own spread, so that a kernel that takes
/// the wrong block's scale is found out.
pub fn noise(rng: &mut Rng, count: usize, size: f32) -> Vec<f32> {
    let mut values = vec![0.0; count];
    for run in values.chunks_mut(128) {
        let spread = size * (0.6 + 0.8 * rng.f32());
        run.fill_with(|| 2.0 * spread * (rng.f32() + rng.f32() + rng.f32() - 1.5));
    }
    values
}

fn random_cache(rng: &mut Rng, format: Format, shape: [usize; 4], place: Placement, size: f32) -> HostTensor {
    // Encoding is slow, so a long cache draws its rows from a pool.
    const POOL: usize = 400;
    let mut cache = HostTensor::new(format, shape, place);
    let pool: Vec<_> = (0..cache.layout.rows().min(POOL))
        .map(|_| reference::encode(format, &noise(rng, shape[3], size)))
        .collect();
    for (row, index) in cache.indices().enumerate() {
        cache.row_mut(index).copy_from_slice(&pool[if row < POOL { row } else { rng.usize(..POOL) }]);
    }
    cache
}

fn random_mask(rng: &mut Rng, case: &Case) -> HostTensor {
    let streams = if case.mask_per_stream { case.batch } else { 1 };
    let heads = if case.mask_per_head { case.q_heads() } else { 1 };
    let shape = [streams, case.queries + case.mask_spare, heads, case.keys + case.mask_spare];
    let mut mask = HostTensor::new(Format::F16, shape, case.mask_place);
    let run = case.keys / 5 + 1;
    for index @ [stream, query, head] in mask.indices().filter(|index| index[1] < case.queries) {
        let entry = |key: usize| {
            let hidden = match case.mask {
                Mask::Holes => rng.usize(..3) == 0,
                Mask::Runs => ((key + query + head) / run + stream).is_multiple_of(2),
                Mask::None | Mask::Biases => false,
            };
            if hidden { f32::NEG_INFINITY } else { 1.0 - 3.0 * rng.f32() }
        };
        mask.set_row(index, &(0..case.keys).map(entry).collect::<Vec<_>>());
    }
    mask
}

/// What the reference gives for each row of Q, packed.
pub struct Expected {
    pub out: Vec<f64>,
    pub log_sum_exps: Vec<f64>,
}

impl Expected {
    pub fn zeros(case: &Case) -> Self {
        let rows = case.batch * case.queries * case.q_heads();
        Self { out: vec![0.0; rows * case.out_shape()[3]], log_sum_exps: vec![0.0; rows] }
    }
}

/// Tests may change the tensors before they run it.
#[derive(Clone)]
pub struct Problem {
    pub case: Case,
    pub settings: Settings,
    pub q: HostTensor,
    pub k: HostTensor,
    pub v: HostTensor,
    pub mask: Option<HostTensor>,
    pub sinks: Option<Vec<f32>>,
}

impl Problem {
    pub fn new(case: &Case, path: Path) -> Self {
        Self::over(case, path, case.cache_shapes())
    }

    /// With K and V of other shapes than the case's, such as pools.
    pub fn over(case: &Case, path: Path, [k_shape, v_shape]: [[usize; 4]; 2]) -> Self {
        let rng = &mut Rng::with_seed(case.seed);
        let mut q = HostTensor::new(case.q, case.q_shape(), case.q_place);
        q.fill(|_| {
            let row = noise(rng, case.key_dim, case.q_size);
            if case.query_rotated && case.k.is_turbo() {
                reference::rotate(&reference::widen(&row)).iter().map(|&value| value as f32).collect()
            } else {
                row
            }
        });
        let k = random_cache(rng, case.k, k_shape, case.k_place, case.k_size);
        let v = if case.v_views_k {
            HostTensor { layout: Layout { shape: v_shape, ..k.layout }, ..k.clone() }
        } else {
            random_cache(rng, case.v, v_shape, case.v_place, 1.0)
        };
        let mask = (case.mask != Mask::None).then(|| random_mask(rng, case));
        let sinks = case.sinks.then(|| (0..case.q_heads()).map(|_| 6.0 * rng.f32() - 2.0).collect());
        Self { case: case.clone(), settings: case.settings(path), q, k, v, mask, sinks }
    }

    /// Replaces the mask by one of zeros and minus infinities, given `[stream, query, head]` and the key.
    pub fn show_only(&mut self, visible: impl Fn([usize; 3], usize) -> bool) {
        let keys = self.case.keys;
        self.mask.as_mut().expect("the case has a mask").fill(|index| {
            (0..keys).map(|key| if visible(index, key) { 0.0 } else { f32::NEG_INFINITY }).collect()
        });
    }

    /// The whole output, packed.
    pub fn expected(&self) -> Vec<f64> {
        let (case, mut expected) = (&self.case, Expected::zeros(&self.case));
        for batch in 0..case.batch {
            let cells: Vec<_> = (0..case.keys).map(|key| [batch, key]).collect();
            self.expect_sequence(batch, 0..case.queries, &cells, &mut expected);
        }
        expected.out
    }

    /// Fills in the rows of some tokens of Q. `cells` has the `[batch, token]` in K and V of each key.
    pub fn expect_sequence(
        &self,
        batch: usize,
        tokens: Range<usize>,
        cells: &[[usize; 2]],
        expected: &mut Expected,
    ) {
        let (case, out_dim) = (&self.case, self.case.out_shape()[3]);
        let first_position = case.first_position.unwrap_or(cells.len() as i64 - tokens.len() as i64);
        for kv_head in 0..case.kv_heads {
            // A row is decoded once, and only if some query sees it.
            let decoded = vec![[OnceCell::new(), OnceCell::new()]; cells.len()];
            let row = |side: usize, key: usize| {
                let (cache, [entry, token]) = ([&self.k, &self.v][side], cells[key]);
                decoded[key][side].get_or_init(|| cache.rows().decode_stored([entry, token, kv_head]))
            };
            for (token, position) in tokens.clone().zip(first_position..) {
                for head in kv_head * case.group..(kv_head + 1) * case.group {
                    let (out, log_sum_exp) =
                        self.expected_row([batch, token, head], position, cells.len(), row);
                    let place = (batch * case.queries + token) * case.q_heads() + head;
                    expected.out[place * out_dim..][..out_dim].copy_from_slice(&out[..out_dim]);
                    expected.log_sum_exps[place] = log_sum_exp;
                }
            }
        }
    }

    fn expected_row<'a>(
        &self,
        index: [usize; 3],
        position: i64,
        keys: usize,
        row: impl Fn(usize, usize) -> &'a Vec<f64>,
    ) -> (Vec<f64>, f64) {
        let (case, head) = (&self.case, index[2]);
        let mask = self.mask.as_ref().filter(|_| keys > 0).map(|mask| mask.rows().decode(index));
        let options = Options {
            scale: case.scale.map_or(1.0 / (case.key_dim as f64).sqrt(), f64::from),
            softcap: case.softcap.into(),
            slope: reference::alibi_slope(case.max_bias.into(), head, case.q_heads()),
            mask: mask.as_deref(),
            position,
            causal: case.causal,
            window: case.window,
            sink: self.sinks.as_ref().map(|sinks| sinks[head].into()),
        };
        let q = self.q.rows().decode(index);
        let q = if case.k.is_turbo() && !case.query_rotated { reference::rotate(&q) } else { q };
        let stored_dim = case.v.stored_dim(case.value_dim);
        let (out, log_sum_exp) =
            reference::attend_with_log_sum_exp(&q, keys, |j| row(0, j), |j| row(1, j), stored_dim, &options);
        (if case.v.is_turbo() && !case.output_rotated { reference::unrotate(&out) } else { out }, log_sum_exp)
    }

    pub fn stage(&self, stream: &Stream) -> Outcome<Staged<'_>> {
        Ok(Staged {
            problem: self,
            q: self.q.upload(stream)?,
            k: self.k.upload(stream)?,
            v: self.v.upload(stream)?,
            mask: self.mask.as_ref().map(|mask| mask.upload(stream)).transpose()?,
            sinks: self.sinks.as_ref().map(|sinks| Buffer::from_slice(stream, sinks)).transpose()?,
        })
    }

    /// A poisoned output with guards.
    pub fn blank_output(&self, stream: &Stream) -> Outcome<DeviceTensor> {
        HostTensor::guarded(self.case.out, self.case.out_shape(), self.case.out_place).upload(stream)
    }
}

/// A problem's inputs on a device.
pub struct Staged<'a> {
    pub problem: &'a Problem,
    pub q: DeviceTensor,
    pub k: DeviceTensor,
    pub v: DeviceTensor,
    pub mask: Option<DeviceTensor>,
    pub sinks: Option<Buffer>,
}

impl Staged<'_> {
    pub fn attention(&self) -> Attention<'_> {
        let v = if self.problem.case.v_views_k { self.k.view(self.v.layout) } else { self.v.tensor() };
        self.attention_over(self.q.tensor(), self.k.tensor(), v)
    }

    /// The problem's options on other tensors.
    pub fn attention_over<'a>(&'a self, q: Tensor<'a>, k: Tensor<'a>, v: Tensor<'a>) -> Attention<'a> {
        let case = &self.problem.case;
        let mut call = Attention::new(q, k, v)
            .causal(case.causal)
            .softcap(case.softcap)
            .max_bias(case.max_bias)
            .query_rotated(case.query_rotated)
            .output_rotated(case.output_rotated)
            .settings(&self.problem.settings);
        call = case.scale.map_or(call, |scale| call.scale(scale));
        call = case.window.map_or(call, |window| call.window(window));
        call = case.first_position.map_or(call, |position| call.first_position(position));
        call = self.mask.as_ref().map_or(call, |mask| call.mask(mask.tensor()));
        self.sinks.as_ref().map_or(call, |sinks| call.sinks(sinks))
    }
}
