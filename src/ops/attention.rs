//! The arguments of attention. `docs/operators.md` gives the mathematics.

use super::outputs::check_log_sum_exp;
use super::{CheckedAttention, Outputs, Sequences, View};
use crate::error::{Result, ensure};
use crate::limits::{DIM_STEP, MAX_EXTENT, MAX_KEY_DIM, MAX_ROWS, MAX_VALUE_DIM};
use crate::{Format, Memory, Settings, Tensor};

/// One attention call: `softmax(scale * q . k + mask) . v`, read straight from the cache.
///
/// Query head `h` reads KV head `h / (q heads / kv heads)`. A query that sees no key gives zeros.
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run` is called"]
pub struct Attention<'a> {
    q: Tensor<'a>,
    k: Tensor<'a>,
    v: Tensor<'a>,
    mask: Option<Tensor<'a>>,
    sinks: Option<Memory<'a>>,
    sequences: Option<Sequences<'a>>,
    scale: Option<f32>,
    softcap: f32,
    max_bias: f32,
    causal: bool,
    window: Option<usize>,
    first_position: Option<i64>,
    query_rotated: bool,
    output_rotated: bool,
    settings: Option<&'a Settings>,
}

impl<'a> Attention<'a> {
    /// `q` is `[batch, queries, q heads, dk]` in f32, f16 or bf16. `k` is `[batch, keys, kv heads, dk]`
    /// and `v` is `[batch, keys, kv heads, dv]`, each in any format; a batch of 1 serves every entry.
    pub fn new(q: Tensor<'a>, k: Tensor<'a>, v: Tensor<'a>) -> Self {
        Self {
            q,
            k,
            v,
            mask: None,
            sinks: None,
            sequences: None,
            scale: None,
            softcap: 0.0,
            max_bias: 0.0,
            causal: false,
            window: None,
            first_position: None,
            query_rotated: false,
            output_rotated: false,
            settings: None,
        }
    }

    /// Reads each sequence's length, and if need be its pages and its queries, from memory when the call runs.
    pub fn sequences(self, sequences: Sequences<'a>) -> Self {
        Self { sequences: Some(sequences), ..self }
    }

    /// Adds an f16 mask `[batch or 1, queries, q heads or 1, keys]` to the scores. Minus infinity hides
    /// a key. The mask may have more queries and keys than the call.
    pub fn mask(self, mask: Tensor<'a>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Hides the keys after each query's position.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Hides the keys that are `window` or more places before each query's position.
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// The first query's position among the keys. By default the queries are the last tokens.
    pub fn first_position(self, position: i64) -> Self {
        Self { first_position: Some(position), ..self }
    }

    /// Multiplies `q . k`. The default is `1 / sqrt(dk)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Replaces each score `x` by `cap * tanh(x / cap)` before the mask is added. Zero means no cap.
    pub fn softcap(self, cap: f32) -> Self {
        Self { softcap: cap, ..self }
    }

    /// ALiBi: multiplies the mask, or else minus the distance to the key, by a slope for each head.
    /// Zero turns it off.
    pub fn max_bias(self, max_bias: f32) -> Self {
        Self { max_bias, ..self }
    }

    /// One f32 logit for each query head, which takes a share of the softmax and adds no value.
    pub fn sinks(self, sinks: impl Into<Memory<'a>>) -> Self {
        Self { sinks: Some(sinks.into()), ..self }
    }

    /// Says that the host has already [rotated](crate::rotate) Q, which then has the padded head size.
    /// It matters only when K is turbo.
    pub fn query_rotated(self, rotated: bool) -> Self {
        Self { query_rotated: rotated, ..self }
    }

    /// Leaves the output, at the padded head size, for the host to [un-rotate](crate::unrotate). It
    /// matters only when V is turbo.
    pub fn output_rotated(self, rotated: bool) -> Self {
        Self { output_rotated: rotated, ..self }
    }

    /// Uses these settings in place of [the environment's](Settings::from_env).
    pub fn settings(self, settings: &'a Settings) -> Self {
        Self { settings: Some(settings), ..self }
    }

    pub(crate) fn checked_settings(&self) -> Result<&'a Settings> {
        Settings::given_or_from_env(self.settings)
    }

    pub(crate) fn check_outputs(&self, outputs: &Outputs<'_>) -> Result<CheckedAttention> {
        let problem = self.check(outputs.out.as_tensor())?;
        let log_sum_exp = (outputs.log_sum_exp.as_ref())
            .map(|tensor| check_log_sum_exp("log_sum_exp", tensor.as_tensor(), problem.out.layout))
            .transpose()?;
        Ok(CheckedAttention { log_sum_exp, status: View::status(&outputs.status)?, ..problem })
    }

    pub(crate) fn check(&self, out: Tensor<'_>) -> Result<CheckedAttention> {
        let cache = if self.is_paged() { View::pool } else { View::new };
        let (q, k, v) = (View::plain("q", self.q)?, cache("k", self.k)?, cache("v", self.v)?);
        let out = View::plain("out", out)?;
        self.check_shapes(out.layout.shape)?;
        let [_, queries, q_heads, _] = q.layout.shape;
        let [_, keys, _, key_dim] = k.layout.shape;
        let sequences = self.sequences.map(|sequences| sequences.check(q.layout, k.layout)).transpose()?;
        let keys = sequences.map_or(keys, |(_, most_keys)| most_keys);

        let scale = self.scale.unwrap_or(1.0 / (key_dim as f32).sqrt());
        ensure!(scale.is_finite(), Invalid, "scale: it must be finite, not {scale}");
        for (name, value) in [("softcap", self.softcap), ("max_bias", self.max_bias)] {
            ensure!(
                value == 0.0 || (value.is_normal() && value > 0.0),
                Invalid,
                "{name}: it must be zero, or finite and positive, not {value}"
            );
        }
        ensure!(self.window != Some(0), Invalid, "window: it must be at least 1");
        let first_position = self.first_position.unwrap_or(keys as i64 - queries as i64);
        ensure!(
            first_position.unsigned_abs() <= MAX_EXTENT as u64,
            Unsupported,
            "first_position: {first_position} is further from zero than the limit of {MAX_EXTENT}"
        );
        Ok(CheckedAttention {
            q,
            k,
            v,
            out,
            mask: self.mask.map(|mask| self.check_mask(mask, keys)).transpose()?,
            sinks: self.sinks.map(|sinks| View::words("sinks", sinks, q_heads)).transpose()?,
            log_sum_exp: None,
            status: None,
            sequences: sequences.map(|(sequences, _)| sequences),
            keys,
            scale,
            softcap: self.softcap,
            max_bias: self.max_bias,
            causal: self.causal,
            // A window that reaches the first key from the last query hides nothing.
            window: self.window.filter(|&window| (window as i128) < (first_position + queries as i64).into()),
            first_position,
            queries_are_last: self.first_position.is_none(),
            call_keys: keys,
            earlier_keys: 0,
            earlier_heads: 0,
            slope_heads: 1 << q_heads.ilog2(),
            rotate_query: k.layout.format.is_turbo() && !self.query_rotated,
            unrotate_output: v.layout.format.is_turbo() && !self.output_rotated,
            run_scores: None,
            joined: None,
        })
    }

    fn is_paged(&self) -> bool {
        self.sequences.is_some_and(|sequences| sequences.is_paged())
    }

    fn check_shapes(&self, out_shape: [usize; 4]) -> Result<()> {
        let (q, k, v) = (self.q.layout, self.k.layout, self.v.layout);
        let [batch, queries, q_heads, q_dim] = q.shape;
        let caches = self.sequences.map_or(batch, |sequences| sequences.count());
        for (name, cache, most) in [("k", k, MAX_KEY_DIM), ("v", v, MAX_VALUE_DIM)] {
            let dim = cache.dim();
            ensure!(dim > 0 && cache.heads() > 0, Invalid, "{name}: shape {:?} has no values", cache.shape);
            ensure!(
                dim <= most && dim.is_multiple_of(DIM_STEP),
                Unsupported,
                "{name}: the head size must be a multiple of {DIM_STEP} up to {most}, not {dim}"
            );
            ensure!(
                cache.batch() == caches || cache.batch() == 1 || self.is_paged(),
                Invalid,
                "{name}: its batch must be 1 or the call's {caches}, not {}",
                cache.batch()
            );
        }
        ensure!(
            v.shape[1..3] == k.shape[1..3],
            Invalid,
            "v: shape {:?} must have the tokens and heads of k's shape {:?}",
            v.shape,
            k.shape
        );
        ensure!(
            !self.is_paged() || v.batch() == k.batch(),
            Invalid,
            "v: shape {:?} must have the pages of k's shape {:?}",
            v.shape,
            k.shape
        );
        ensure!(
            q_heads > 0 && q_heads.is_multiple_of(k.heads()),
            Invalid,
            "q: its {q_heads} heads must be a positive multiple of k's {}",
            k.heads()
        );
        ensure!(
            q.rows() <= MAX_ROWS,
            Unsupported,
            "q: shape {:?} passes the limit of {MAX_ROWS} rows",
            q.shape
        );

        let key_dim = if self.query_rotated { k.format.stored_dim(k.dim()) } else { k.dim() };
        ensure!(q_dim == key_dim, Invalid, "q: the head size must be {key_dim} to match k, not {q_dim}");
        let value_dim = if self.output_rotated { v.format.stored_dim(v.dim()) } else { v.dim() };
        let expected = [batch, queries, q_heads, value_dim];
        ensure!(out_shape == expected, Invalid, "out: the shape must be {expected:?}, not {out_shape:?}");
        Ok(())
    }

    fn check_mask(&self, mut mask: Tensor<'_>, keys: usize) -> Result<View> {
        let [batch, queries, heads, _] = self.q.layout.shape;
        let (format, shape) = (mask.layout.format, mask.layout.shape);
        ensure!(format == Format::F16, Invalid, "mask: the format must be f16, not {format}");
        ensure!(
            [1, batch].contains(&shape[0])
                && shape[1] >= queries
                && [1, heads].contains(&shape[2])
                && shape[3] >= keys,
            Invalid,
            "mask: the shape must be [{batch} or 1, at least {queries}, {heads} or 1, at least {keys}], \
             not {shape:?}"
        );
        mask.layout.shape = [shape[0], queries, shape[2], keys];
        View::new("mask", mask)
    }
}
