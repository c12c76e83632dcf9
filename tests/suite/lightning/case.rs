//! The description of a call, from which its data follows.

use turbo_fattn::{Format, Layout, Lightning, Path, Settings, Tensor};

use crate::harness::{Placement, Target};

/// What sm_75 has, and too little for the Hopper kernel.
const PORTABLE_SHARED_BYTES: usize = 64 << 10;

pub const DIMS: [[usize; 2]; 4] = [[128, 128], [64, 64], [128, 64], [64, 128]];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum States {
    None,
    Initial,
    Final,
    InPlace,
    Apart,
}

impl States {
    pub const ALL: [Self; 5] = [Self::None, Self::Initial, Self::Final, Self::InPlace, Self::Apart];

    pub fn are_read(self) -> bool {
        !matches!(self, Self::None | Self::Final)
    }

    pub fn are_written(self) -> bool {
        !matches!(self, Self::None | Self::Initial)
    }
}

#[derive(Clone, Debug)]
pub struct Case {
    pub format: Format,
    /// K and V.
    pub dims: [usize; 2],
    /// One for each head.
    pub rates: Vec<f32>,
    pub lengths: Vec<usize>,
    /// Makes the batch ragged, with this many tokens of NaN before and after its sequences.
    pub padding: Option<[usize; 2]>,
    pub most_tokens: usize,
    pub states: States,
    /// The size of the pool, and each sequence's slot.
    pub slots: Option<(usize, Vec<i32>)>,
    pub scale: Option<f32>,
    /// The spread of Q, K, V and the initial states, and the mean of all four in those units.
    pub sizes: [f32; 4],
    pub mean: f32,
    /// Of Q, K, V and the output.
    pub places: [Placement; 4],
    /// Bytes after each slot and each head of the pools.
    pub pool_gaps: [usize; 2],
    pub settings: Settings,
    pub seed: u64,
}

impl Case {
    /// A batch of equal sequences, for the planner's choice of kernel.
    pub fn batch(count: usize, tokens: usize) -> Self {
        Self { padding: None, ..Self::ragged(&vec![tokens; count]) }
    }

    pub fn ragged(lengths: &[usize]) -> Self {
        Self {
            format: Format::Bf16,
            dims: DIMS[0],
            rates: vec![0.0, 0.03, 8.0],
            lengths: lengths.to_vec(),
            padding: Some([0, 0]),
            most_tokens: usize::MAX,
            states: States::InPlace,
            slots: None,
            scale: None,
            sizes: [1.0; 4],
            mean: 0.0,
            places: Default::default(),
            pool_gaps: [0; 2],
            settings: Settings::default(),
            seed: 1,
        }
    }

    pub fn in_slots(self, pool: usize, slots: &[i32]) -> Self {
        Self { slots: Some((pool, slots.to_vec())), ..self }
    }

    pub fn split(mut self, splits: usize) -> Self {
        self.settings.splits = Some(splits);
        self
    }

    /// Adds so many empty sequences to a ragged batch that the GPU seems full. A block then takes all of a head's
    /// V, where it would have taken half.
    pub fn crowded(mut self) -> Self {
        const COUNT: usize = 500;
        let mut slots: Vec<_> = (0..self.lengths.len()).map(|sequence| self.slot(sequence)).collect();
        slots.resize(COUNT, -1);
        self.slots = (self.states != States::None).then(|| (self.pool_shape()[0], slots));
        self.lengths.resize(COUNT, 0);
        self
    }

    pub fn in_both_formats(self) -> [Self; 2] {
        [Format::F16, Format::Bf16].map(|format| Self { format, ..self.clone() })
    }

    /// The same call forced onto each kernel of the target's path. Where that is sm_75 code's chunked kernel, it
    /// takes f16 for bf16.
    pub fn on_each_kernel(&self, target: &Target) -> Vec<Self> {
        let format = if refuses_bf16(target) { Format::F16 } else { self.format };
        let limits =
            if target.path == Path::Mma { &[None, Some(PORTABLE_SHARED_BYTES)][..] } else { &[None] };
        let settings = |shared_memory_limit| Settings {
            path: Some(target.path),
            shared_memory_limit,
            ..self.settings.clone()
        };
        limits.iter().map(|&limit| Self { format, settings: settings(limit), ..self.clone() }).collect()
    }

    pub fn shape(&self, dim: usize) -> [usize; 4] {
        match self.padding {
            Some(padding) => [1, self.lengths.iter().chain(&padding).sum(), self.rates.len(), dim],
            None => [self.lengths.len(), self.lengths.first().copied().unwrap_or(0), self.rates.len(), dim],
        }
    }

    pub fn pool_shape(&self) -> [usize; 4] {
        let slots = self.slots.as_ref().map_or(self.lengths.len(), |&(pool, _)| pool);
        [slots, self.rates.len(), self.dims[1], self.dims[0]]
    }

    pub fn slot(&self, sequence: usize) -> i32 {
        self.slots.as_ref().map_or(sequence as i32, |(_, slots)| slots[sequence])
    }

    pub fn starts(&self) -> Vec<i32> {
        let mut starts = vec![self.padding.map_or(0, |[before, _]| before as i32)];
        for (sequence, &length) in self.lengths.iter().enumerate() {
            starts.push(starts[sequence] + length as i32);
        }
        starts
    }

    /// The `[batch, token, head]` of each row of one head of a sequence.
    pub fn rows(&self, sequence: usize, head: usize) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [batch, first] = self.padding.map_or([sequence, 0], |[before, _]| {
            [0, before + self.lengths[..sequence].iter().sum::<usize>()]
        });
        (first..first + self.lengths[sequence]).map(move |token| [batch, token, head])
    }

    /// Each sequence with each head.
    pub fn heads(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let heads = self.rates.len();
        (0..self.lengths.len() * heads).map(move |index| (index / heads, index % heads))
    }
}

pub fn refuses_bf16(target: &Target) -> bool {
    let settings = Settings { path: Some(target.path), ..Settings::default() };
    let layout = Layout::packed(Format::Bf16, [1, 100, 1, 64]);
    let rows = Tensor::placeholder(layout);
    let plan = Lightning::new(rows, rows, rows, &[0.0_f32][..])
        .settings(&settings)
        .plan(target.stream.device(), layout);
    plan.is_err_and(|error| error.to_string().contains("sm_75"))
}
