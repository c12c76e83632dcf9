//! The batches that a serving engine runs, and the models and formats that they are timed in.

use turbo_fattn::Format::{self, F16, Q8_0, Turbo3, Turbo4};

#[derive(Clone, Copy)]
pub struct Model {
    pub name: &'static str,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
}

pub const LLAMA: Model = Model { name: "llama", q_heads: 32, kv_heads: 8, dim: 128 };
pub const MODELS: [Model; 2] = [LLAMA, Model { name: "qwen", q_heads: 16, kv_heads: 2, dim: 256 }];

/// Of K and of V.
pub const FORMATS: [[Format; 2]; 4] = [[Turbo4, Turbo4], [Turbo3, Turbo3], [Q8_0, Turbo4], [F16, F16]];

pub struct Batch {
    pub name: &'static str,
    pub lengths: Vec<usize>,
    /// The keys that the table has room for in each sequence.
    pub most_keys: usize,
    /// The queries of the first sequence. The others have one each.
    pub chunk: usize,
}

impl Batch {
    pub fn all() -> [Self; 4] {
        [
            Self { name: "skewed", lengths: one_long(131_072, 63), most_keys: 131_072, chunk: 1 },
            Self { name: "even", lengths: vec![1000; 256], most_keys: 1000, chunk: 1 },
            Self { name: "wide-table", lengths: vec![1000; 256], most_keys: 32_768, chunk: 1 },
            Self { name: "ragged", lengths: one_long(8192, 32), most_keys: 8192, chunk: 512 },
        ]
    }

    pub fn is_ragged(&self) -> bool {
        self.chunk > 1
    }

    /// Where a sequence's queries start among all of them.
    pub fn query_start(&self, sequence: usize) -> usize {
        if sequence == 0 { 0 } else { self.chunk + sequence - 1 }
    }
}

fn one_long(keys: usize, others: usize) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(5);
    [keys].into_iter().chain((0..others).map(|_| random.usize(100..=4000))).collect()
}
