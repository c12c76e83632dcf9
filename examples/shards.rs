//! Shards one cache by its keys, attends to each shard on its own stream, and merges the results.
//!
//!     cargo run --release --example shards
//!
//! An engine would open each stream on its own GPU, and gather the states with NCCL. Here they all share a
//! device, and the states pass through the host.

mod support;

use std::{ops::Range, process::ExitCode};

use anyhow::{Result, ensure};
use turbo_fattn::{
    Append, Attention, Buffer, Device, Format, Layout, Outputs, Path, Stream, Tensor, TensorMut, merge,
};

use support::reference::{Rows, error_limit, relative_error, widen};
use support::{Inputs, Values};

const FORMAT: Format = Format::Turbo4;
const QUERIES: usize = 4;
const KEYS: usize = 8192;
/// The last shard comes after the first two queries, so its state is empty for them.
const SHARDS: [Range<usize>; 4] = [0..3000, 3000..5000, 5000..KEYS - 2, KEYS - 2..KEYS];

/// Attention over some keys: all that has to leave the GPU that holds them.
struct State {
    out: Buffer,
    log_sum_exp: Buffer,
}

impl State {
    /// Of `out` and of `log_sum_exp`, for this many states one after another.
    fn layouts(inputs: &Inputs, states: usize) -> [Layout; 2] {
        let [_, queries, heads, dim] = inputs.out_layout().shape;
        [dim, 1].map(|dim| Layout::packed(Format::F32, [states, queries, heads, dim]))
    }

    fn zeroed(stream: &Stream, inputs: &Inputs) -> Result<Self> {
        let [out, log_sum_exp] =
            Self::layouts(inputs, 1).map(|layout| Buffer::zeroed(stream, layout.bytes()));
        Ok(Self { out: out?, log_sum_exp: log_sum_exp? })
    }

    fn tensors(&mut self, inputs: &Inputs) -> (TensorMut<'_>, TensorMut<'_>) {
        let [out, log_sum_exp] = Self::layouts(inputs, 1);
        (TensorMut::new(&mut self.out, out), TensorMut::new(&mut self.log_sum_exp, log_sum_exp))
    }
}

/// Some of the keys and values, and a copy of the queries, on a stream of their own.
struct Shard {
    stream: Stream,
    first_key: usize,
    layout: Layout,
    q: Buffer,
    k: Buffer,
    v: Buffer,
}

impl Shard {
    fn new(device: Device, inputs: &Inputs, keys: Range<usize>) -> Result<Self> {
        let stream = Stream::new(device)?;
        let new_layout = inputs.k.layout.with_tokens(keys.len());
        let layout = Layout::packed(FORMAT, new_layout.shape);
        let store = |rows: &Values| -> Result<Buffer> {
            let new = Buffer::from_slice(&stream, rows.tokens(keys.clone()))?;
            let mut cache = Buffer::zeroed(&stream, layout.bytes())?;
            Append::at(0, Tensor::new(&new, new_layout), TensorMut::new(&mut cache, layout)).run(&stream)?;
            Ok(cache)
        };
        let (q, k, v) =
            (Buffer::from_slice(&stream, &inputs.q.values)?, store(&inputs.k)?, store(&inputs.v)?);
        Ok(Self { stream, first_key: keys.start, layout, q, k, v })
    }

    /// Queues the call, and does not wait for it.
    fn attend(&self, inputs: &Inputs) -> Result<(State, Path)> {
        let (k, v) = (Tensor::new(&self.k, self.layout), Tensor::new(&self.v, self.layout));
        let attention = Attention::new(Tensor::new(&self.q, inputs.q.layout), k, v)
            .causal(true)
            // Positions count from the shard's first key.
            .first_position((KEYS - QUERIES) as i64 - self.first_key as i64);
        let plan = attention.plan(self.stream.device(), inputs.out_layout())?;
        let mut workspace = Buffer::zeroed(&self.stream, plan.workspace_bytes())?;
        let mut state = State::zeroed(&self.stream, inputs)?;
        let (out, log_sum_exp) = state.tensors(inputs);
        attention.run(&self.stream, Outputs::new(out).log_sum_exp(log_sum_exp), &mut workspace)?;
        Ok((state, plan.path()))
    }
}

fn gather_and_merge(stream: &Stream, inputs: &Inputs, states: &[State]) -> Result<State> {
    let (mut outs, mut log_sum_exps) = (Vec::<f32>::new(), Vec::<f32>::new());
    for state in states {
        outs.append(&mut state.out.to_vec()?);
        log_sum_exps.append(&mut state.log_sum_exp.to_vec()?);
    }
    let (outs, log_sum_exps) =
        (Buffer::from_slice(stream, &outs)?, Buffer::from_slice(stream, &log_sum_exps)?);
    let [outs_layout, log_sum_exps_layout] = State::layouts(inputs, states.len());
    let mut merged = State::zeroed(stream, inputs)?;
    let (out, log_sum_exp) = merged.tensors(inputs);
    merge(
        stream,
        Tensor::new(&outs, outs_layout),
        Tensor::new(&log_sum_exps, log_sum_exps_layout),
        out,
        Some(log_sum_exp),
    )?;
    Ok(merged)
}

fn difference(actual: &Buffer, expected: &Buffer) -> Result<f64> {
    Ok(relative_error(&widen(&actual.to_vec::<f32>()?), &widen(&expected.to_vec::<f32>()?)))
}

fn run() -> Result<()> {
    let (device, inputs) = (support::announce_device()?, Inputs::random(QUERIES, KEYS));
    let shards: Vec<Shard> =
        SHARDS.into_iter().map(|keys| Shard::new(device, &inputs, keys)).collect::<Result<_>>()?;
    let states: Vec<State> =
        shards.iter().map(|shard| Ok(shard.attend(&inputs)?.0)).collect::<Result<_>>()?;
    let merged = gather_and_merge(&shards[0].stream, &inputs, &states)?;

    let whole = Shard::new(device, &inputs, 0..KEYS)?;
    let (expected, path) = whole.attend(&inputs)?;
    let (k, v) = (whole.k.to_vec()?, whole.v.to_vec()?);
    let stored = |bytes| Rows { bytes, layout: whole.layout };
    println!(
        "{QUERIES} queries over {KEYS} keys in {FORMAT}: {} bytes of cache in {} shards, \
         each with a state of {} bytes",
        k.len() + v.len(),
        shards.len(),
        merged.out.len() + merged.log_sum_exp.len()
    );

    let limit = error_limit(path, FORMAT, FORMAT, Format::F32, KEYS);
    for (name, error) in [
        ("output against one call", difference(&merged.out, &expected.out)?),
        ("log-sum-exp against one call", difference(&merged.log_sum_exp, &expected.log_sum_exp)?),
        ("output against f64", inputs.error(&merged.out.to_vec()?, stored(&k), stored(&v))),
    ] {
        println!("merged {name}: {error:.1e}");
        ensure!(error <= limit, "that error passes the limit of {limit:.0e}");
    }
    Ok(())
}

fn main() -> ExitCode {
    support::exit_code("shards", run())
}
