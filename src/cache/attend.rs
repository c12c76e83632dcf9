//! Attention over a cache: score the mean keys, attend over the compressed rows, and join in the exact ones.

use super::KvCache;
use crate::error::{Result, ensure};
use crate::ops::{CacheLength, CheckedAttention, CheckedSequences, ExactAttention, Operands, View, chunks};
use crate::plan::WORKSPACE_ALIGNMENT;
use crate::spec::cache::{FIRST_TOKENS, RUN_TOKENS};
use crate::{Attention, Buffer, Format, Layout, Memory, Path, Plan, Settings, Tensor, TensorMut};

/// A call of up to this many queries keeps its partial results in this many bytes.
const STEP_QUERIES: usize = 32;
const STEP_PARTIAL_BYTES: usize = 4 << 20;
/// The columns of a KV head whose scores with the mean keys always fit the cache's own workspace.
const STEP_COLUMNS: usize = 32;
/// A call whose scores with the mean keys would take more runs in parts.
const MOST_SCORE_BYTES: usize = 32 << 20;

pub(super) fn step_workspace_bytes(capacity: usize, heads: usize) -> usize {
    // What is left over goes to alignment, to the log-sum-exps, and to a list of blocks.
    STEP_PARTIAL_BYTES + (128 << 10) + capacity.div_ceil(RUN_TOKENS) * heads * STEP_COLUMNS * size_of::<f32>()
}

#[derive(Debug)]
pub(super) struct AttentionOptions {
    pub scale: Option<f32>,
    pub softcap: f32,
    pub max_bias: f32,
    pub causal: bool,
    pub window: Option<usize>,
    pub sinks: Option<Buffer>,
    pub settings: Settings,
}

impl AttentionOptions {
    /// The call as if every token were compressed, and so in `sides`.
    pub fn call<'a>(&'a self, q: Tensor<'a>, sides: [Layout; 2]) -> Attention<'a> {
        let [k, v] = sides.map(Tensor::placeholder);
        let mut call =
            Attention::new(q, k, v).causal(self.causal).softcap(self.softcap).max_bias(self.max_bias);
        call = self.scale.map_or(call, |scale| call.scale(scale));
        call = self.window.map_or(call, |window| call.window(window));
        self.sinks.as_ref().map_or(call, |sinks| call.sinks(sinks))
    }
}

impl KvCache {
    /// Attention of the latest tokens, which must have been appended, over the cache.
    ///
    /// `q` is `[1, queries, q heads, head size]` and `out` likewise, each in f32, f16 or bf16.
    pub fn attend(&mut self, q: Tensor<'_>, out: TensorMut<'_>) -> Result<()> {
        let length = self.length_unless_capturing()?;
        let whole = self.check_attention(q, &out, length)?;
        if whole.q.layout.rows() == 0 {
            return Ok(());
        }
        let Some(compressed) = self.compressed_call(&whole, length) else {
            // SAFETY: the operands were admitted, and the rest is the cache's own.
            return unsafe { self.stream.queue.attend_exact(&self.exact_call(whole, None)) };
        };

        let mut settings = self.options.settings.clone();
        let (queries, heads) = (whole.q.layout.tokens(), whole.k.layout.heads());
        if queries <= STEP_QUERIES {
            settings.workspace_limit.get_or_insert(3 * STEP_PARTIAL_BYTES);
        }
        let runs = self.store.means.as_ref().map_or(0, |_| compressed.keys.div_ceil(RUN_TOKENS));
        // Heads are cut first, because each part of the queries expands its keys again.
        let room = (MOST_SCORE_BYTES / size_of::<f32>() / (runs + 1) / whole.group()).max(1);
        let (part_queries, part_heads) = (queries.min(room), (room / queries).clamp(1, heads));
        let mut borrowed: Option<Buffer> = None;
        for heads in chunks(0..heads, part_heads) {
            for queries in chunks(0..queries, part_queries) {
                let ranges = [0..1, queries, heads.clone()];
                let mut part = compressed.part(ranges.clone());
                let [_, queries, q_heads, _] = part.q.layout.shape;
                let table = |width| Layout::packed(Format::F32, [1, queries, q_heads, width]);
                let [log_sum_exp, scores] = [1, runs].map(table);
                part.run_scores =
                    (runs > 0).then(|| View::new("scores", Tensor::placeholder(scores))).transpose()?;
                let plan = Plan::new(&part, self.stream.device().target()?, &settings)?;
                if settings.log {
                    plan.log_once(&part);
                }

                let scores_start = plan.workspace_bytes().next_multiple_of(WORKSPACE_ALIGNMENT);
                let bytes = scores_start + scores.bytes() + log_sum_exp.bytes();
                if bytes > borrowed.as_ref().unwrap_or(&self.workspace).len() {
                    borrowed = Some(Buffer::uninitialised(&self.stream, bytes)?);
                }
                let workspace = Memory::from(borrowed.as_ref().unwrap_or(&self.workspace));
                let place =
                    |start, layout| View::new("workspace", Tensor::new(workspace.skip(start), layout));
                part.run_scores = (runs > 0).then(|| place(scores_start, scores)).transpose()?;
                part.log_sum_exp = Some(place(scores_start + scores.bytes(), log_sum_exp)?);

                let exact = self.exact_call(whole, part.log_sum_exp);
                let exact = ExactAttention { call: exact.call.part(ranges), ..exact };
                let queue = &self.stream.queue;
                // SAFETY: Q and the output were admitted, the plan is this part's, and the rest is the cache's own.
                unsafe {
                    if let Some(means) = &self.store.means {
                        let means = means.view().slice(1, &(0..runs)).slice(2, &heads);
                        queue.dot_means(&part, &means, &exact.length)?;
                    }
                    queue.attend(&part, &plan, workspace.region.address)?;
                    queue.attend_exact(&exact)?;
                }
            }
        }
        Ok(())
    }

    /// The code that would serve its compressed tokens when it is full, for a Q of this layout.
    pub fn path(&self, q: Layout) -> Result<Path> {
        let sides = self.store.compressed.each_ref().map(|rows| rows.layout.with_tokens(self.capacity));
        let out = Layout::packed(Format::F32, [q.batch(), q.tokens(), q.heads(), sides[1].dim()]);
        let call = self.options.call(Tensor::placeholder(q), sides).settings(&self.options.settings);
        Ok(call.plan(self.stream.device(), out)?.path())
    }

    /// Without a `length`, the call reads the device's when it runs.
    fn check_attention(
        &self,
        q: Tensor<'_>,
        out: &TensorMut<'_>,
        length: Option<CacheLength>,
    ) -> Result<CheckedAttention> {
        let ([batch, queries, q_heads, _], options) = (q.layout.shape, &self.options);
        let tokens = length.map_or(self.capacity, CacheLength::tokens);
        ensure!(batch == 1, Invalid, "q: a cache holds one sequence, so the batch must be 1, not {batch}");
        let sides = self.store.compressed.each_ref().map(|rows| rows.layout.with_tokens(tokens));
        let mut whole = options.call(q, sides).check(out.as_tensor())?;
        self.stream.admit(&Operands { inputs: &[Some(&whole.q)], outputs: &[Some(&whole.out)] })?;
        let sinks = options.sinks.as_ref().map_or(q_heads, |sinks| sinks.len() / size_of::<f32>());
        ensure!(sinks == q_heads, Invalid, "q: it has {q_heads} heads, but the cache has sinks for {sinks}");
        ensure!(
            !length.is_some_and(CacheLength::is_refused),
            Invalid,
            "cache: it lacks its latest tokens, because a replayed append found it full"
        );
        ensure!(
            queries <= tokens || !options.causal,
            Invalid,
            "q: its {queries} queries must be the latest tokens, but the cache has {tokens}; append them first"
        );
        if length.is_none() {
            whole.sequences =
                Some(CheckedSequences::single(self.store.lengths.view().slice(3, &(0..1)), queries));
        }
        Ok(whole)
    }

    /// Nothing if no query can see a compressed key.
    fn compressed_call(
        &self,
        whole: &CheckedAttention,
        length: Option<CacheLength>,
    ) -> Option<CheckedAttention> {
        let positions = length.map_or(FIRST_TOKENS..self.capacity, CacheLength::compressed);
        let [k, v] = self.store.compressed.each_ref().map(|rows| rows.view().slice(1, &(0..positions.len())));
        let stored_end = self.store.lengths.view().slice(3, &(1..2));
        let sequences =
            whole.sequences.map(|sequences| CheckedSequences { stored_end: Some(stored_end), ..sequences });
        let call = CheckedAttention { k, v, sequences, sinks: None, ..whole.with_keys(&positions) };
        (!call.key_span().is_empty()).then_some(call)
    }

    fn exact_call(&self, whole: CheckedAttention, earlier_log_sum_exp: Option<View>) -> ExactAttention {
        let [k, v] = self.store.exact.each_ref().map(|rows| rows.view());
        let call = CheckedAttention { k, v, rotate_query: false, unrotate_output: false, ..whole };
        ExactAttention { call, length: self.store.lengths.view(), earlier_log_sum_exp }
    }
}
