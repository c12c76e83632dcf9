//! The device memory of one batch, and the attention calls that are timed on it.

use std::ops::Range;

use turbo_fattn::{
    Attention, Buffer, Format, Layout, Memory, MemoryMut, Plan, Result, Settings, Tensor, TensorMut,
};

use crate::batches::{Batch, Model};
use crate::support::accuracy::{Sample, sampled_error};
use crate::support::operands::{Operands, Sources};
use crate::support::pages::{PageTable, Paging};
use crate::support::timer::{Effort, Timer};

/// One call over some of a batch's sequences.
pub struct Call {
    sequences: Range<usize>,
    most_keys: usize,
}

impl Call {
    pub fn whole(batch: &Batch) -> Self {
        Self { sequences: 0..batch.lengths.len(), most_keys: batch.most_keys }
    }

    /// The chunk, then the decoding sequences. Neither call is ragged.
    pub fn separate(batch: &Batch) -> [Self; 2] {
        [0..1, 1..batch.lengths.len()].map(|sequences| Self {
            most_keys: batch.lengths[sequences.clone()].iter().copied().fold(0, usize::max),
            sequences,
        })
    }
}

pub struct Workload<'a> {
    timer: &'a Timer,
    batch: &'a Batch,
    operands: Operands,
    table: PageTable,
    query_starts: Buffer,
}

impl<'a> Workload<'a> {
    pub fn new(
        timer: &'a Timer,
        sources: &Sources,
        batch: &'a Batch,
        model: Model,
        formats: [Format; 2],
        paging: Paging,
    ) -> Result<Self> {
        let (stream, count) = (&timer.stream, batch.lengths.len());
        let table = PageTable::shuffled(stream, paging, &batch.lengths, batch.most_keys)?;
        let q = Layout::packed(Format::F32, [1, batch.query_start(count), model.q_heads, model.dim]);
        let [k, v] = formats.map(|format| {
            paging.pool(Layout::packed(format, [1, 1, model.kv_heads, model.dim]), table.pool_pages)
        });
        let starts: Vec<i32> = (0..=count).map(|sequence| batch.query_start(sequence) as i32).collect();
        Ok(Self {
            operands: Operands::new(stream, sources, [q, k, v, q], batch.lengths.iter().sum())?,
            query_starts: Buffer::from_slice(stream, &starts)?,
            timer,
            batch,
            table,
        })
    }

    pub fn plan(&self, call: &Call, settings: &Settings) -> Result<Plan> {
        let (attention, _, layout) = self.attention(call, 0);
        attention.settings(settings).plan(self.timer.stream.device(), layout)
    }

    /// The time of `calls`, one after another.
    pub fn attention_us(&self, calls: &[Call], settings: &Settings, effort: Effort) -> Result<f64> {
        let (mut out, mut workspace) = (self.new_output()?, self.workspace(calls, settings)?);
        let attend = |copy| {
            calls.iter().try_for_each(|call| self.attend(call, copy, settings, &mut out, &mut workspace))
        };
        // SAFETY: `attend` runs only operators, over buffers that outlive the timing.
        unsafe { self.timer.microseconds(self.operands.rotation, effort, attend) }
    }

    pub fn read_us(&self) -> Result<f64> {
        self.operands.read_us(self.timer)
    }

    /// The largest relative error in the first query of the first two sequences and of the last.
    pub fn error(&mut self, settings: &Settings) -> Result<f64> {
        let (batch, calls, mut out) = (self.batch, [Call::whole(self.batch)], self.new_output()?);
        self.attend(&calls[0], 0, settings, &mut out, &mut self.workspace(&calls, settings)?)?;
        self.operands.out.buffer = out;
        let heads = self.operands.q.layout.heads();
        let samples =
            [(0, 0), (1, heads / 2), (batch.lengths.len() - 1, heads - 1)].map(|(sequence, head)| {
                let start = batch.query_start(sequence);
                let later_queries = batch.query_start(sequence + 1) - start - 1;
                let keys =
                    (0..batch.lengths[sequence] - later_queries).map(|key| self.table.locate(sequence, key));
                Sample { row: [0, start, head], keys: keys.collect() }
            });
        sampled_error(&self.operands, &samples)
    }

    fn new_output(&self) -> Result<Buffer> {
        Buffer::zeroed(&self.timer.stream, self.operands.out.layout.bytes())
    }

    fn workspace(&self, calls: &[Call], settings: &Settings) -> Result<Buffer> {
        let larger =
            |bytes: usize, call| self.plan(call, settings).map(|plan| bytes.max(plan.workspace_bytes()));
        Buffer::zeroed(&self.timer.stream, calls.iter().try_fold(0, larger)?)
    }

    fn attend(
        &self,
        call: &Call,
        copy: usize,
        settings: &Settings,
        out: &mut Buffer,
        workspace: &mut Buffer,
    ) -> Result<()> {
        let (attention, offset, layout) = self.attention(call, copy);
        let out = TensorMut::new(MemoryMut::from(out).skip(offset), layout);
        attention.settings(settings).run(&self.timer.stream, out, workspace)
    }

    /// Also gives the byte offset and the layout of the call's rows, in Q and in the output alike.
    fn attention(&self, call: &Call, copy: usize) -> (Attention<'_>, usize, Layout) {
        let (Operands { q, k, v, .. }, count) = (&self.operands, call.sequences.len());
        let tokens = self.batch.query_start(call.sequences.start)..self.batch.query_start(call.sequences.end);
        let mut sequences = self.table.sequences(call.sequences.clone()).most_keys(call.most_keys);
        let mut shape = [count, tokens.len() / count, q.layout.heads(), q.layout.dim()];
        if self.batch.is_ragged() && count == self.batch.lengths.len() {
            sequences = sequences.ragged(&self.query_starts, self.batch.chunk);
            shape = q.layout.shape;
        }
        let (offset, layout) = (tokens.start * q.layout.strides[1], Layout::packed(q.layout.format, shape));
        let q = Tensor::new(Memory::from(&q.buffer).skip(offset), layout);
        (Attention::new(q, k.tensor(copy), v.tensor(copy)).sequences(sequences).causal(true), offset, layout)
    }
}
