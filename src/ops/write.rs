//! The arguments of the operators that rewrite rows one by one: append, the conversions and the rotations.

use super::{CodeSearch, Encoder, Indices, RowIndices, View};
use crate::error::{Result, ensure};
use crate::limits::{MAX_ROW_VALUES, MAX_ROWS};
use crate::spec::turbo::BLOCK;
use crate::{Format, MemoryMut, Tensor, TensorMut};

/// Quantises new rows into a cache: K and V in one launch, or one of them alone.
#[derive(Debug)]
#[must_use = "nothing happens until `run` is called"]
pub struct Append<'a> {
    keys: (Tensor<'a>, TensorMut<'a>),
    values: Option<(Tensor<'a>, TensorMut<'a>)>,
    first_row: usize,
    indices: Option<RowIndices<'a>>,
    is_paged: bool,
    encoder: Option<Encoder>,
    status: Option<MemoryMut<'a>>,
}

impl<'a> Append<'a> {
    /// Writes `k`, `[batch, tokens, heads, dim]` in f32, f16 or bf16, into `k_cache`,
    /// `[batch, capacity, heads, dim]` in any format, from row `first_row` on.
    pub fn at(first_row: usize, k: Tensor<'a>, k_cache: TensorMut<'a>) -> Self {
        Self {
            keys: (k, k_cache),
            values: None,
            first_row,
            indices: None,
            is_paged: false,
            encoder: None,
            status: None,
        }
    }

    /// The same, into `[batch, tokens]` rows that are read from memory when the operator runs, as a replayed
    /// graph needs.
    pub fn scatter(rows: RowIndices<'a>, k: Tensor<'a>, k_cache: TensorMut<'a>) -> Self {
        Self { indices: Some(rows), ..Self::at(0, k, k_cache) }
    }

    /// The same, into a pool `[pages, page size, heads, dim]`. A token's slot is `page * page size + place`.
    pub fn paged(slots: RowIndices<'a>, k: Tensor<'a>, k_pool: TensorMut<'a>) -> Self {
        Self { is_paged: true, ..Self::scatter(slots, k, k_pool) }
    }

    /// Also writes `v` into the same rows of `v_cache`.
    pub fn values(self, v: Tensor<'a>, v_cache: TensorMut<'a>) -> Self {
        Self { values: Some((v, v_cache)), ..self }
    }

    /// Chooses how turbo codes are found, whatever the environment says.
    pub fn encoder(self, encoder: Encoder) -> Self {
        Self { encoder: Some(encoder), ..self }
    }

    /// A `u32` beside the cache, in which the operator sets [`status`](crate::status) bits.
    pub fn status(self, status: impl Into<MemoryMut<'a>>) -> Self {
        Self { status: Some(status.into()), ..self }
    }

    pub(crate) fn check(&self) -> Result<CheckedWrite> {
        let first = self.check_side(["k", "k_cache"], &self.keys)?;
        let second = self.values.as_ref().map(|side| self.check_side(["v", "v_cache"], side)).transpose()?;
        let [batch, tokens, ..] = first.source.layout.shape;
        if let Some(Transfer { source, destination, .. }) = second {
            let shape = source.layout.shape;
            ensure!(
                shape[..2] == [batch, tokens],
                Invalid,
                "v: shape {shape:?} must have k's batch of {batch} and its {tokens} tokens"
            );
            let (pool, k_pool) = (destination.layout.shape, first.destination.layout.shape);
            ensure!(
                !self.is_paged || pool[..2] == k_pool[..2],
                Invalid,
                "v_cache: shape {pool:?} must have the pages and page size of k_cache's shape {k_pool:?}"
            );
        }
        let name = if self.is_paged { "slots" } else { "rows" };
        let indices = self.indices.map(|indices| indices.check(name, batch * tokens)).transpose()?;
        let rows = indices.map_or(Rows::From(self.first_row), Rows::Listed);
        Ok(CheckedWrite { first, second, rows, saturate: true, status: View::status(&self.status)? })
    }

    fn check_side(&self, names: [&'static str; 2], side: &(Tensor<'_>, TensorMut<'_>)) -> Result<Transfer> {
        let ([name, cache_name], (new, cache)) = (names, side);
        let check_cache = if self.is_paged { View::pool } else { View::new };
        let transfer = Transfer::new(
            View::plain(name, *new)?,
            check_cache(cache_name, cache.as_tensor())?,
            Rotation::None,
            Encoder::or_from_env(self.encoder)?,
        )?;
        let (new, cache, first_row) = (new.layout, transfer.destination.layout, self.first_row);
        ensure!(
            new.shape[2..] == cache.shape[2..] && (self.is_paged || new.batch() == cache.batch()),
            Invalid,
            "{name}: shape {:?} must have the {}heads and head size of {cache_name}'s shape {:?}",
            new.shape,
            if self.is_paged { "" } else { "batch, " },
            cache.shape
        );
        ensure!(
            self.indices.is_some() || first_row.saturating_add(new.tokens()) <= cache.tokens(),
            Invalid,
            "{cache_name}: {} tokens from row {first_row} do not fit in its {} rows",
            new.tokens(),
            cache.tokens()
        );
        Ok(transfer)
    }
}

/// An operator that rewrites each row of a tensor into the same place in another.
pub(crate) enum Transform<'a> {
    Encode { encoder: Encoder, status: Option<MemoryMut<'a>> },
    Decode,
    Convert { encoder: Encoder, status: Option<MemoryMut<'a>> },
    Rotate,
    Unrotate,
}

impl Transform<'_> {
    pub fn check(&self, source: Tensor<'_>, destination: &TensorMut<'_>) -> Result<CheckedWrite> {
        let decodes = matches!(self, Self::Decode | Self::Convert { .. });
        let (encoder, status) = match self {
            Self::Encode { encoder, status } | Self::Convert { encoder, status } => {
                (Some(*encoder), View::status(status)?)
            }
            _ => (None, None),
        };
        let encodes = encoder.is_some();
        let check_source = if decodes { View::new } else { View::plain };
        let check_destination = if encodes { View::new } else { View::plain };
        let source = check_source("source", source)?;
        let destination = check_destination("destination", destination.as_tensor())?;

        let padded = |view: View| Format::Turbo4.stored_dim(view.layout.dim());
        let (mut from, mut to) = (source.layout.shape, destination.layout.shape);
        let (rotation, rule) = match self {
            Self::Rotate => {
                from[3] = padded(source);
                (Rotation::Forward, ", with the head padded to a multiple of 128")
            }
            Self::Unrotate => {
                to[3] = padded(destination);
                (Rotation::Inverse, " once its head is padded to a multiple of 128")
            }
            _ if source.layout.format.is_turbo() => (Rotation::Inverse, ""),
            _ => (Rotation::None, ""),
        };
        ensure!(
            from == to,
            Invalid,
            "destination: shape {:?} must be the source's shape {:?}{rule}",
            destination.layout.shape,
            source.layout.shape
        );
        Ok(CheckedWrite {
            first: Transfer::new(source, destination, rotation, encoder.unwrap_or_default())?,
            second: None,
            rows: Rows::From(0),
            saturate: encodes,
            status,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rotation {
    None,
    Forward,
    Inverse,
}

/// Takes each run of 128 values of a source row as stored (zeros past its end), applies `rotation`, and
/// encodes the destination's head size of values. A turbo encoder pads them with zeros, and does its own
/// rotation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub source: View,
    pub destination: View,
    pub rotation: Rotation,
    pub search: CodeSearch,
}

impl Transfer {
    fn new(source: View, destination: View, rotation: Rotation, encoder: Encoder) -> Result<Self> {
        let transfer = Self { source, destination, rotation, search: encoder.search(&destination.layout) };
        let (name, shape) = (source.name, source.layout.shape);
        ensure!(shape[2] > 0 && shape[3] > 0, Invalid, "{name}: shape {shape:?} has no values in a token");
        ensure!(
            shape[3] <= MAX_ROW_VALUES,
            Unsupported,
            "{name}: shape {shape:?} passes the limit of {MAX_ROW_VALUES} values in a row"
        );
        ensure!(
            transfer.runs() <= MAX_ROWS,
            Unsupported,
            "{name}: shape {shape:?} passes the limit of {MAX_ROWS} runs of {BLOCK} values"
        );
        Ok(transfer)
    }

    pub fn runs_per_row(&self) -> usize {
        self.source.layout.dim().div_ceil(BLOCK)
    }

    pub fn runs(&self) -> usize {
        self.source.layout.rows().saturating_mul(self.runs_per_row())
    }
}

/// Which destination token each source token goes to. In a pool, tokens are counted through all the pages.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rows {
    From(usize),
    Listed(Indices),
}

/// One or two transfers with the same batch and tokens, whose shapes are consistent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckedWrite {
    pub first: Transfer,
    pub second: Option<Transfer>,
    pub rows: Rows,
    /// Whether a finite value past f16's range is stored as the largest f16, as a cache needs, and not as
    /// an infinity.
    pub saturate: bool,
    pub status: Option<View>,
}

impl CheckedWrite {
    pub fn indices(&self) -> Option<&View> {
        match &self.rows {
            Rows::From(_) => None,
            Rows::Listed(indices) => Some(&indices.view),
        }
    }
}
