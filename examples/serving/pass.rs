//! The inputs of a decode or prefill call. Their addresses and shapes never change, so a graph can replay them.

use turbo_fattn::{Attention, Buffer, Format, Layout, Memory, Result, RowIndices, Sequences, Stream, Tensor};

use crate::model::{DIM, FUSED_HEADS, Model, Projection, Q, Q_HEADS};
use crate::scheduler::{CHUNK, LANES, TABLE_WIDTH, Work};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// One token for each lane, idle or not.
    Decode,
    /// A ragged chunk: the lanes' tokens one after another, then unused ones.
    Prefill,
}

impl Phase {
    pub fn out_layout(self) -> Layout {
        self.layout(Q_HEADS)
    }

    /// Where each lane's tokens start among the call's, and where the last lane's end.
    pub fn starts(self, work: &[Work<'_>]) -> [usize; LANES + 1] {
        std::array::from_fn(|lane| match self {
            Self::Decode => lane,
            Self::Prefill => {
                work.iter().filter(|work| work.lane < lane).map(|work| work.positions.len()).sum()
            }
        })
    }

    fn tokens(self) -> usize {
        self.layout(1).rows()
    }

    fn layout(self, heads: usize) -> Layout {
        let shape = match self {
            Self::Decode => [LANES, 1, heads, DIM],
            Self::Prefill => [1, CHUNK, heads, DIM],
        };
        Layout::packed(Format::F32, shape)
    }
}

pub struct Pass {
    phase: Phase,
    fused: Buffer,
    slots: Buffer,
    lengths: Buffer,
    table: Buffer,
    starts: Buffer,
}

impl Pass {
    pub fn new(stream: &Stream, phase: Phase) -> Result<Self> {
        let words = |count: usize| Buffer::zeroed(stream, count * size_of::<i32>());
        Ok(Self {
            phase,
            fused: Buffer::zeroed(stream, phase.layout(FUSED_HEADS).bytes())?,
            slots: words(phase.tokens())?,
            lengths: words(LANES)?,
            table: words(LANES * TABLE_WIDTH)?,
            starts: words(LANES + 1)?,
        })
    }

    pub fn load(&mut self, model: &Model, work: &[Work<'_>]) -> Result<()> {
        const WIDTH: usize = FUSED_HEADS * DIM;
        let starts = self.phase.starts(work);
        let mut fused = vec![0.0_f32; starts[LANES] * WIDTH];
        // An idle lane appends nothing, has no keys, and so reads no entry of the table.
        let (mut slots, mut lengths) = (vec![-1_i32; self.phase.tokens()], [0_i32; LANES]);
        let mut table = [-1_i32; LANES * TABLE_WIDTH];
        for &Work { lane, sequence, ref positions } in work {
            for (token, position) in (starts[lane]..).zip(positions.clone()) {
                fused[token * WIDTH..][..WIDTH].copy_from_slice(model.fused(sequence.tokens[position]));
                slots[token] = sequence.slot(position) as i32;
            }
            lengths[lane] = positions.end as i32;
            for (entry, &page) in table[lane * TABLE_WIDTH..].iter_mut().zip(&sequence.pages) {
                *entry = page as i32;
            }
        }
        if self.phase == Phase::Prefill {
            self.starts.write(0, &starts.map(|start| start as i32))?;
        }
        self.fused.write(0, &fused)?;
        self.slots.write(0, &slots)?;
        self.lengths.write(0, &lengths)?;
        self.table.write(0, &table)
    }

    pub fn slots(&self) -> RowIndices<'_> {
        RowIndices::I32((&self.slots).into())
    }

    pub fn rows(&self, projection: Projection) -> Tensor<'_> {
        let strides = self.phase.layout(FUSED_HEADS).strides;
        let memory = Memory::from(&self.fused).skip(projection.first_head * strides[2]);
        Tensor::new(memory, Layout { strides, ..self.phase.layout(projection.heads) })
    }

    pub fn attention<'a>(&'a self, k_pool: Tensor<'a>, v_pool: Tensor<'a>) -> Attention<'a> {
        let mut sequences = Sequences::new(LANES, &self.lengths).paged(&self.table, TABLE_WIDTH);
        if self.phase == Phase::Prefill {
            sequences = sequences.ragged(&self.starts, CHUNK);
        }
        Attention::new(self.rows(Q), k_pool, v_pool).sequences(sequences).causal(true)
    }
}
