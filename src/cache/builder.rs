//! Describes a cache, and allocates it.

use super::attend::{self, AttentionOptions};
use super::{KvCache, store::Store};
use crate::error::{Result, ensure, error};
use crate::limits::{MAX_CACHE_HEADS, MAX_EXTENT};
use crate::ops::CacheLength;
use crate::{Buffer, Device, Encoder, Format, Layout, Settings, Stream, Tensor};

/// The shape and formats of a [`KvCache`], and how its layer attends. Only the capacity has no default.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `build` is called"]
pub struct KvCacheBuilder {
    heads: usize,
    dims: [usize; 2],
    capacity: Option<usize>,
    formats: [Format; 2],
    encoder: Option<Encoder>,
    scale: Option<f32>,
    softcap: f32,
    max_bias: f32,
    causal: bool,
    window: Option<usize>,
    sinks: Option<Vec<f32>>,
    settings: Option<Settings>,
}

impl KvCacheBuilder {
    /// The formats of keys and values, unless others are chosen.
    pub const DEFAULT_FORMATS: [Format; 2] = [Format::Q8_0, Format::Turbo4];

    pub(super) fn new(heads: usize, dim: usize) -> Self {
        Self {
            heads,
            dims: [dim; 2],
            capacity: None,
            formats: Self::DEFAULT_FORMATS,
            encoder: None,
            scale: None,
            softcap: 0.0,
            max_bias: 0.0,
            causal: true,
            window: None,
            sinks: None,
            settings: None,
        }
    }

    /// The most tokens that it holds. Memory for all of them is taken at once.
    pub fn capacity(self, tokens: usize) -> Self {
        Self { capacity: Some(tokens), ..self }
    }

    /// The formats of older keys and values. The default is q8_0 and turbo4. Neither can be f32.
    pub fn formats(self, keys: Format, values: Format) -> Self {
        Self { formats: [keys, values], ..self }
    }

    /// Gives values another head size than keys.
    pub fn value_dim(self, dim: usize) -> Self {
        Self { dims: [self.dims[0], dim], ..self }
    }

    /// Uses this encoder in place of [the environment's](Encoder::from_env).
    pub fn encoder(self, encoder: Encoder) -> Self {
        Self { encoder: Some(encoder), ..self }
    }

    /// As [`Attention::causal`](crate::Attention::causal), but it is on by default.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// As [`Attention::scale`](crate::Attention::scale).
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// As [`Attention::softcap`](crate::Attention::softcap).
    pub fn softcap(self, cap: f32) -> Self {
        Self { softcap: cap, ..self }
    }

    /// As [`Attention::max_bias`](crate::Attention::max_bias).
    pub fn max_bias(self, max_bias: f32) -> Self {
        Self { max_bias, ..self }
    }

    /// As [`Attention::window`](crate::Attention::window). Hidden tokens still take room.
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// As [`Attention::sinks`](crate::Attention::sinks), from the host's memory.
    pub fn sinks(self, sinks: &[f32]) -> Self {
        Self { sinks: Some(sinks.to_vec()), ..self }
    }

    /// Uses these settings in place of [the environment's](Settings::from_env).
    pub fn settings(self, settings: &Settings) -> Self {
        Self { settings: Some(settings.clone()), ..self }
    }

    /// Allocates an empty cache on the stream's device, for use on that stream.
    pub fn build(self, stream: &Stream) -> Result<KvCache> {
        let Self { heads, scale, softcap, max_bias, causal, window, .. } = self;
        let capacity = (self.capacity.filter(|&tokens| tokens > 0))
            .ok_or_else(|| error!(Invalid, "capacity: a cache needs one of at least 1 token"))?;
        ensure!(
            capacity <= MAX_EXTENT,
            Unsupported,
            "capacity: {capacity} tokens pass the limit of {MAX_EXTENT}"
        );
        ensure!(
            heads <= MAX_CACHE_HEADS,
            Unsupported,
            "kv_heads: {heads} pass the limit of {MAX_CACHE_HEADS}"
        );
        ensure!(
            !stream.queue.is_capturing()?,
            Unsupported,
            "stream: a cache cannot be built during a capture"
        );
        ensure!(
            !self.formats.contains(&Format::F32),
            Unsupported,
            "formats: a cache rounds every value to f16, so use that in place of f32"
        );
        let sides =
            [0, 1].map(|side| Layout::packed(self.formats[side], [1, capacity, heads, self.dims[side]]));
        let options = AttentionOptions {
            scale,
            softcap,
            max_bias,
            causal,
            window,
            sinks: self.sinks.as_ref().map(|sinks| Buffer::from_slice(stream, sinks)).transpose()?,
            settings: Settings::given_or_from_env(self.settings.as_ref())?.clone(),
        };
        // Attention refuses what it could not serve later.
        let [q, out] = self.dims.map(|dim| Layout::packed(Format::F32, [1, 1, heads, dim]));
        options.call(Tensor::placeholder(q), sides).check(Tensor::placeholder(out))?;
        if let Some(count) = self.sinks.as_ref().map(Vec::len) {
            ensure!(
                count > 0 && count.is_multiple_of(heads),
                Invalid,
                "sinks: there is one for each query head, so {count} cannot serve {heads} KV heads"
            );
        }
        // Attention would notice this only once a token had been compressed.
        options.settings.check_path(stream.device() == Device::Cpu, stream.device())?;
        Ok(KvCache {
            stream: stream.clone(),
            capacity,
            encoder: Encoder::or_from_env(self.encoder)?,
            options,
            store: Store::new(stream, sides)?,
            workspace: Buffer::zeroed(stream, attend::step_workspace_bytes(sides))?,
            length: Some(CacheLength::new(0, 0)),
        })
    }
}
