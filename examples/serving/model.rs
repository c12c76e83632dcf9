//! The shape of one attention layer, and random rows in place of its projections.

use crate::support::Values;

pub const Q_HEADS: usize = 8;
pub const KV_HEADS: usize = 2;
pub const DIM: usize = 128;

/// A token's Q, K and V lie side by side, as a fused projection leaves them.
pub const FUSED_HEADS: usize = Q_HEADS + 2 * KV_HEADS;
pub const VOCABULARY: usize = 4096;

#[derive(Clone, Copy)]
pub struct Projection {
    pub first_head: usize,
    pub heads: usize,
}

pub const Q: Projection = Projection { first_head: 0, heads: Q_HEADS };
pub const K: Projection = Projection { first_head: Q_HEADS, heads: KV_HEADS };
pub const V: Projection = Projection { first_head: Q_HEADS + KV_HEADS, heads: KV_HEADS };

pub struct Model(Values);

impl Model {
    pub fn random() -> Self {
        Self(Values::random(VOCABULARY, FUSED_HEADS, DIM, &mut fastrand::Rng::with_seed(1)))
    }

    pub fn fused(&self, token: usize) -> &[f32] {
        self.0.tokens(token..token + 1)
    }

    pub fn project(&self, projection: Projection, tokens: &[usize]) -> Values {
        let rows = |&token| &self.fused(token)[projection.first_head * DIM..][..projection.heads * DIM];
        Values::new(tokens.iter().flat_map(rows).copied().collect(), [tokens.len(), projection.heads, DIM])
    }
}
