//! The arguments of lightning attention.

use super::View;
use crate::error::{Result, ensure};
use crate::limits::MAX_ROWS;
use crate::{Format, Layout, Memory, MemoryMut, Settings, Tensor, TensorMut};

const DIMS: [usize; 2] = [64, 128];

/// Linear attention that decays. Each head of each sequence has a state `S` of V x K values, and for each token
///
/// ```text
/// S = exp(-rate) * S + v k'
/// out = scale * S q
/// ```
///
/// One call serves prefill or decode, and the state that either leaves is the input of both:
///
/// ```
/// use turbo_fattn::{Buffer, Device, Format, Layout, Lightning, Stream, Tensor, TensorMut, f16};
///
/// let (stream, heads) = (Stream::new(Device::best()?)?, 2);
/// let rates = Buffer::from_slice(&stream, &[0.0_f32, 0.5])?;
/// let pool = Layout::packed(Format::F32, [1, heads, 64, 64]);
/// let mut states = Buffer::zeroed(&stream, pool.bytes())?;
/// for (tokens, sum) in [(99, 99.0), (1, 100.0)] {
///     let rows = Layout::packed(Format::F16, [1, tokens, heads, 64]);
///     let ones = Buffer::from_slice(&stream, &vec![f16::ONE; rows.rows() * 64])?;
///     let (x, mut out) = (Tensor::new(&ones, rows), Buffer::zeroed(&stream, rows.bytes())?);
///     let call = Lightning::new(x, x, x, &rates).state(TensorMut::new(&mut states, pool));
///     let mut workspace = Buffer::zeroed(&stream, call.plan(stream.device(), rows)?.workspace_bytes())?;
///     call.run(&stream, TensorMut::new(&mut out, rows), &mut workspace)?;
///     assert_eq!(states.to_vec::<f32>()?[0], sum);
/// }
/// # Ok::<(), turbo_fattn::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing happens until `run` is called"]
pub struct Lightning<'a> {
    q: Tensor<'a>,
    k: Tensor<'a>,
    v: Tensor<'a>,
    rates: Memory<'a>,
    scale: Option<f32>,
    ragged: Option<Ragged<'a>>,
    state: Option<TensorMut<'a>>,
    initial_state: Option<Tensor<'a>>,
    final_state: Option<TensorMut<'a>>,
    slots: Option<Memory<'a>>,
    status: Option<MemoryMut<'a>>,
    settings: Option<&'a Settings>,
}

#[derive(Clone, Copy, Debug)]
struct Ragged<'a> {
    count: usize,
    starts: Memory<'a>,
    most_tokens: usize,
}

impl<'a> Lightning<'a> {
    /// `q` and `k` are `[batch, tokens, heads, K]` and `v` is `[batch, tokens, heads, V]`, all in f16 or all in
    /// bf16. K and V are 64 or 128. `rates` is beside them, and has an f32 for each head that is not negative.
    ///
    /// Each batch entry is a sequence, which starts from a state of zeros unless it is given one.
    pub fn new(q: Tensor<'a>, k: Tensor<'a>, v: Tensor<'a>, rates: impl Into<Memory<'a>>) -> Self {
        Self {
            q,
            k,
            v,
            rates: rates.into(),
            scale: None,
            ragged: None,
            state: None,
            initial_state: None,
            final_state: None,
            slots: None,
            status: None,
            settings: None,
        }
    }

    /// Multiplies the output. The default is `1 / sqrt(K)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Shares a batch of 1 among `count` sequences. `starts` is `i32` `[count + 1]`, often called `cu_seqlens`,
    /// and sequence `s` has the tokens from `starts[s]` up to `starts[s + 1]`. Other tokens are not written.
    ///
    /// The kernels are chosen for at most `most_tokens` a sequence. More give right results, but slowly.
    pub fn ragged(self, count: usize, starts: impl Into<Memory<'a>>, most_tokens: usize) -> Self {
        Self { ragged: Some(Ragged { count, starts: starts.into(), most_tokens }), ..self }
    }

    /// Reads each sequence's state from `pool`, and overwrites it with the one after its last token.
    ///
    /// `pool` is f32 `[slots, heads, V, K]`. Each V x K matrix is packed, with K contiguous.
    pub fn state(self, pool: TensorMut<'a>) -> Self {
        Self { state: Some(pool), ..self }
    }

    /// Only reads states from `pool`, which is laid out as for [`state`](Self::state).
    pub fn initial_state(self, pool: Tensor<'a>) -> Self {
        Self { initial_state: Some(pool), ..self }
    }

    /// Only writes states to `pool`, which is laid out as for [`state`](Self::state).
    pub fn final_state(self, pool: TensorMut<'a>) -> Self {
        Self { final_state: Some(pool), ..self }
    }

    /// An `i32` for each sequence, which names its slot in the pools. Without it, sequence `s` has slot `s`.
    ///
    /// A negative slot touches no state and gives zeros. One past the pool's end gives NaN, and sets
    /// [`ROW_OUT_OF_RANGE`](crate::status::ROW_OUT_OF_RANGE). Sequences that write the same slot get
    /// unspecified results.
    pub fn slots(self, slots: impl Into<Memory<'a>>) -> Self {
        Self { slots: Some(slots.into()), ..self }
    }

    /// A `u32` beside the tensors, in which the call sets [`status`](crate::status) bits.
    pub fn status(self, status: impl Into<MemoryMut<'a>>) -> Self {
        Self { status: Some(status.into()), ..self }
    }

    /// Replaces the settings from the environment.
    pub fn settings(self, settings: &'a Settings) -> Self {
        Self { settings: Some(settings), ..self }
    }

    pub(crate) fn checked_settings(&self) -> Result<&'a Settings> {
        Settings::given_or_from_env(self.settings)
    }

    pub(crate) fn check(&self, out: Tensor<'_>) -> Result<CheckedLightning> {
        let [q, k, v, out] = check_rows([self.q, self.k, self.v, out])?;
        let [batch, tokens, heads, key_dim] = q.layout.shape;
        let scale = self.scale.unwrap_or(1.0 / (key_dim as f32).sqrt());
        ensure!(scale.is_finite(), Invalid, "scale: it must be finite, not {scale}");
        if let Some(Ragged { most_tokens, .. }) = self.ragged {
            ensure!(batch == 1, Invalid, "q: ragged sequences must have a batch of 1, not {batch}");
            ensure!(most_tokens > 0, Invalid, "most_tokens: it must be at least 1");
        }
        let sequences = self.ragged.map_or(batch, |ragged| ragged.count);
        ensure!(
            sequences.saturating_mul(heads.max(1)) <= MAX_ROWS,
            Unsupported,
            "sequences: {sequences} sequences of {heads} heads pass the limit of {MAX_ROWS} states"
        );
        let [initial_state, final_state] = self.check_pools([sequences, heads, v.layout.dim(), key_dim])?;
        Ok(CheckedLightning {
            q,
            k,
            v,
            out,
            rates: View::words("rates", self.rates, heads)?,
            scale,
            sequences,
            most_tokens: self.ragged.map_or(tokens, |ragged| ragged.most_tokens.min(tokens)),
            starts: self
                .ragged
                .map(|ragged| View::words("starts", ragged.starts, sequences + 1))
                .transpose()?,
            initial_state,
            final_state,
            is_in_place: self.state.is_some(),
            slots: self.slots.map(|slots| View::words("slots", slots, sequences)).transpose()?,
            status: View::status(&self.status)?,
        })
    }

    /// `shape` is that of a pool with a slot for each sequence.
    fn check_pools(&self, mut shape: [usize; 4]) -> Result<[Option<View>; 2]> {
        let mut pools = [
            self.initial_state.map(|pool| ("initial_state", pool)),
            self.final_state.as_ref().map(|pool| ("final_state", pool.as_tensor())),
        ];
        if let Some(pool) = &self.state {
            ensure!(
                pools.iter().all(Option::is_none),
                Invalid,
                "state: it excludes initial_state and final_state"
            );
            pools = [Some(("state", pool.as_tensor())); 2];
        }
        if self.slots.is_some() {
            let first = pools.iter().flatten().next();
            ensure!(first.is_some(), Invalid, "slots: there is no state for them to index");
            shape[0] = first.map_or(0, |(_, pool)| pool.layout.batch());
        }
        let [initial, last] = pools.map(|pool| pool.map(|(name, pool)| check_pool(name, pool, shape)));
        Ok([initial.transpose()?, last.transpose()?])
    }
}

/// Q, K, V and the output.
fn check_rows([q, k, v, out]: [Tensor<'_>; 4]) -> Result<[View; 4]> {
    let Layout { format, shape: [batch, tokens, heads, key_dim], .. } = q.layout;
    ensure!(
        matches!(format, Format::F16 | Format::Bf16),
        Unsupported,
        "q: lightning attention takes f16 or bf16, not {format}"
    );
    let check = |name, tensor: Tensor<'_>, dim| {
        let (given, shape) = (tensor.layout, [batch, tokens, heads, dim]);
        ensure!(
            given.format == format,
            Unsupported,
            "{name}: it must be {format} like q, not {}",
            given.format
        );
        ensure!(given.shape == shape, Invalid, "{name}: the shape must be {shape:?}, not {:?}", given.shape);
        ensure!(DIMS.contains(&dim), Unsupported, "{name}: the head size must be 64 or 128, not {dim}");
        ensure!(
            given.rows() <= MAX_ROWS,
            Unsupported,
            "{name}: shape {shape:?} passes the limit of {MAX_ROWS} rows"
        );
        View::new(name, tensor)
    };
    let value_dim = v.layout.dim();
    Ok([
        check("q", q, key_dim)?,
        check("k", k, key_dim)?,
        check("v", v, value_dim)?,
        check("out", out, value_dim)?,
    ])
}

fn check_pool(name: &'static str, pool: Tensor<'_>, expected: [usize; 4]) -> Result<View> {
    let Layout { format, shape, strides } = pool.layout;
    ensure!(format == Format::F32, Invalid, "{name}: the format must be f32, not {format}");
    ensure!(
        shape == expected,
        Invalid,
        "{name}: the shape must be [slots, heads, V, K] = {expected:?}, not {shape:?}"
    );
    // A layout has no stride for K, so this is what tells a transposed or strided view from a right one.
    ensure!(
        strides[2] == pool.layout.row_bytes(),
        Invalid,
        "{name}: K must be contiguous in packed V x K matrices, so V's stride must be {} bytes, not {}; a \
         transposed view cannot be used",
        pool.layout.row_bytes(),
        strides[2]
    );
    View::new(name, pool)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckedLightning {
    pub q: View,
    pub k: View,
    pub v: View,
    pub out: View,
    pub rates: View,
    pub scale: f32,
    pub sequences: usize,
    /// What to plan for; the device may hold a longer sequence.
    pub most_tokens: usize,
    pub starts: Option<View>,
    /// Their axes are slots, heads and rows.
    pub initial_state: Option<View>,
    pub final_state: Option<View>,
    /// Whether those two are one.
    pub is_in_place: bool,
    pub slots: Option<View>,
    pub status: Option<View>,
}

impl CheckedLightning {
    pub fn heads(&self) -> usize {
        self.q.layout.heads()
    }

    pub fn slot_count(&self) -> usize {
        self.initial_state.or(self.final_state).map_or(self.sequences, |pool| pool.layout.batch())
    }

    /// Of one head.
    pub fn state_bytes(&self) -> usize {
        size_of::<f32>() * self.v.layout.dim() * self.k.layout.dim()
    }

    /// Whether even an empty sequence has work: its state goes from one pool to the other.
    pub fn moves_states(&self) -> bool {
        self.initial_state.is_some() && self.final_state.is_some() && !self.is_in_place
    }
}
