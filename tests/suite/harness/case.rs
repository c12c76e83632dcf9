//! The description of one attention call, from which its inputs are generated.

use std::fmt;

use turbo_fattn::{Format, MmaKernel, MmaLayout, Path, Settings};

use super::Placement;

/// What a generated mask holds. Visible keys get small biases.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mask {
    None,
    /// No key is hidden.
    Biases,
    /// A third of the keys are hidden, at random.
    Holes,
    /// Long runs are hidden, whose ends differ a little from row to row.
    Runs,
}

#[derive(Clone, PartialEq)]
pub struct Case {
    pub k: Format,
    pub v: Format,
    pub key_dim: usize,
    pub value_dim: usize,
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub kv_heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub q: Format,
    pub out: Format,

    pub q_place: Placement,
    pub k_place: Placement,
    pub v_place: Placement,
    pub out_place: Placement,
    pub mask_place: Placement,
    /// Whether K and V have a batch of 1.
    pub broadcast: [bool; 2],
    pub v_views_k: bool,

    pub mask: Mask,
    pub mask_per_head: bool,
    pub mask_per_stream: bool,
    /// Poisoned queries and keys that the mask has beyond the call's.
    pub mask_spare: usize,
    pub causal: bool,
    pub window: Option<usize>,
    pub first_position: Option<i64>,
    pub scale: Option<f32>,
    pub softcap: f32,
    pub max_bias: f32,
    pub sinks: bool,
    pub query_rotated: bool,
    pub output_rotated: bool,

    pub splits: Option<usize>,
    pub shared_memory_limit: Option<usize>,
    pub workspace_limit: Option<usize>,
    pub mma_kernel: Option<MmaKernel>,
    pub mma_layout: Option<MmaLayout>,

    /// The typical size of a value of Q, and of K. At the default scale, their product is a score's.
    pub q_size: f32,
    pub k_size: f32,
    pub seed: u64,
}

impl Case {
    /// A small decode step.
    pub fn new((k, v): (Format, Format)) -> Self {
        Self {
            k,
            v,
            key_dim: 128,
            value_dim: 128,
            batch: 1,
            queries: 1,
            keys: 77,
            kv_heads: 2,
            group: 4,
            q: Format::F32,
            out: Format::F32,
            q_place: Placement::default(),
            k_place: Placement::default(),
            v_place: Placement::default(),
            out_place: Placement::default(),
            mask_place: Placement::default(),
            broadcast: [false; 2],
            v_views_k: false,
            mask: Mask::None,
            mask_per_head: false,
            mask_per_stream: false,
            mask_spare: 0,
            causal: false,
            window: None,
            first_position: None,
            scale: None,
            softcap: 0.0,
            max_bias: 0.0,
            sinks: false,
            query_rotated: false,
            output_rotated: false,
            splits: None,
            shared_memory_limit: None,
            workspace_limit: None,
            mma_kernel: None,
            mma_layout: None,
            q_size: 1.0,
            k_size: 1.0,
            seed: 0,
        }
    }

    pub fn dims(self, key_dim: usize, value_dim: usize) -> Self {
        Self { key_dim, value_dim, ..self }
    }

    /// Whether the formats can store heads of these sizes.
    pub fn is_storable(&self) -> bool {
        self.sides().iter().all(|&(format, dim)| format.is_turbo() || format.stored_dim(dim) == dim)
    }

    pub fn sides(&self) -> [(Format, usize); 2] {
        [(self.k, self.key_dim), (self.v, self.value_dim)]
    }

    pub fn q_heads(&self) -> usize {
        self.kv_heads * self.group
    }

    pub fn q_shape(&self) -> [usize; 4] {
        let dim = if self.query_rotated { self.k.stored_dim(self.key_dim) } else { self.key_dim };
        [self.batch, self.queries, self.q_heads(), dim]
    }

    pub fn out_shape(&self) -> [usize; 4] {
        let dim = if self.output_rotated { self.v.stored_dim(self.value_dim) } else { self.value_dim };
        [self.batch, self.queries, self.q_heads(), dim]
    }

    /// The shapes of K and V.
    pub fn cache_shapes(&self) -> [[usize; 4]; 2] {
        [0, 1].map(|side| {
            [
                if self.broadcast[side] { 1 } else { self.batch },
                self.keys,
                self.kv_heads,
                self.sides()[side].1,
            ]
        })
    }

    pub fn settings(&self, path: Path) -> Settings {
        let &Self { splits, shared_memory_limit, workspace_limit, mma_kernel, mma_layout, .. } = self;
        Settings {
            path: Some(path),
            splits,
            shared_memory_limit,
            workspace_limit,
            mma_kernel,
            mma_layout,
            ..Settings::default()
        }
    }
}

/// One line: the shape, and whatever else differs from [`Case::new`].
impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { k, v, key_dim, value_dim, batch, queries, keys, kv_heads, group, .. } = self;
        write!(formatter, "{k}/{v} d{key_dim}/{value_dim} b{batch} q{queries} n{keys} h{kv_heads}x{group}")?;
        let usual = Self::new((*k, *v));
        macro_rules! unusual {
            ($($field:ident)+) => {$(
                if self.$field != usual.$field {
                    write!(formatter, " {}={:?}", stringify!($field), self.$field)?;
                }
            )+};
        }
        unusual!(q out q_place k_place v_place out_place mask_place broadcast v_views_k);
        unusual!(mask mask_per_head mask_per_stream mask_spare causal window first_position scale softcap);
        unusual!(max_bias sinks query_rotated output_rotated splits shared_memory_limit mma_layout);
        unusual!(workspace_limit mma_kernel q_size k_size seed);
        Ok(())
    }
}
