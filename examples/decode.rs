//! Quantises keys and values into a cache of each turbo format, and decodes from it.
//!
//!     cargo run --release --example decode [FILE.safetensors]

mod support;

use std::{env, process::ExitCode, time::Duration};

use anyhow::{Result, bail, ensure};
use turbo_fattn::{Append, Attention, Buffer, Format, Layout, Path, Stream, Tensor, TensorMut, status};

use support::Inputs;
use support::reference::{Rows, error_limit};

const USAGE: &str = "\
usage: decode [FILE.safetensors]

The file holds floating-point q [queries, q heads, head size], and k and v [keys, kv heads, head size].
The queries are the last tokens, and attention is causal. Without a file, the inputs are random.";

const TIMED_CALLS: u32 = 20;

/// One layer's keys and values on the device.
struct Cache {
    k: Buffer,
    v: Buffer,
    k_layout: Layout,
    v_layout: Layout,
}

struct Decoded {
    out: Vec<f32>,
    path: Path,
    time: Duration,
}

fn fill_cache(stream: &Stream, inputs: &Inputs, format: Format) -> Result<Cache> {
    let new_k = Buffer::from_slice(stream, &inputs.k.values)?;
    let new_v = Buffer::from_slice(stream, &inputs.v.values)?;

    // Shapes are [batch, tokens, heads, head size]. This cache has room for exactly the new tokens.
    let k_layout = Layout::packed(format, inputs.k.layout.shape);
    let v_layout = Layout::packed(format, inputs.v.layout.shape);
    let mut k = Buffer::zeroed(stream, k_layout.bytes())?;
    let mut v = Buffer::zeroed(stream, v_layout.bytes())?;
    let mut flags = Buffer::zeroed(stream, size_of::<u32>())?;

    Append::at(0, Tensor::new(&new_k, inputs.k.layout), TensorMut::new(&mut k, k_layout))
        .values(Tensor::new(&new_v, inputs.v.layout), TensorMut::new(&mut v, v_layout))
        .status(&mut flags)
        .run(stream)?;
    if flags.to_vec::<u32>()?[0] & status::SATURATED != 0 {
        eprintln!("warning: some rows are too large for {format}, and were stored scaled down");
    }
    Ok(Cache { k, v, k_layout, v_layout })
}

fn decode(stream: &Stream, inputs: &Inputs, cache: &Cache) -> Result<Decoded> {
    let q = Buffer::from_slice(stream, &inputs.q.values)?;
    let attention = Attention::new(
        Tensor::new(&q, inputs.q.layout),
        Tensor::new(&cache.k, cache.k_layout),
        Tensor::new(&cache.v, cache.v_layout),
    )
    .scale(inputs.scale)
    .causal(true);

    // Operators never allocate: the plan says how much scratch memory this one needs.
    let out_layout = inputs.out_layout();
    let plan = attention.plan(stream.device(), out_layout)?;
    let mut workspace = Buffer::zeroed(stream, plan.workspace_bytes())?;
    let mut out = Buffer::zeroed(stream, out_layout.bytes())?;

    let mut run = || attention.run(stream, TensorMut::new(&mut out, out_layout), &mut workspace);
    // The first call loads the kernels, so it is not timed.
    run()?;
    let time = stream.time(|| (0..TIMED_CALLS).try_for_each(|_| run()))? / TIMED_CALLS;
    Ok(Decoded { out: out.to_vec()?, path: plan.path(), time })
}

fn report(stream: &Stream, inputs: &Inputs, format: Format) -> Result<()> {
    let cache = fill_cache(stream, inputs, format)?;
    let Decoded { out, path, time } = decode(stream, inputs, &cache)?;

    let stored_k = Rows { bytes: &cache.k.to_vec()?, layout: cache.k_layout };
    let stored_v = Rows { bytes: &cache.v.to_vec()?, layout: cache.v_layout };
    let error = inputs.error(&out, stored_k, stored_v);
    let loss = inputs.error(&out, inputs.k.rows(), inputs.v.rows());

    let bytes = (cache.k.len() + cache.v.len()) as f64;
    let f16_bytes = 2.0 * (inputs.k.values.len() + inputs.v.values.len()) as f64;
    let (megabytes, percent, us) = (bytes / 1e6, 100.0 * bytes / f16_bytes, time.as_secs_f64() * 1e6);
    println!("{format}  {path:>4}  {megabytes:8.2}  {percent:5.1}%  {us:9.1}  {error:7.1e}  {loss:5.3}");

    let limit = error_limit(path, format, format, Format::F32, cache.k_layout.tokens());
    ensure!(error <= limit, "{format}: the error of {error:.1e} passes the limit of {limit:.0e}");
    Ok(())
}

fn run() -> Result<()> {
    let inputs = match &env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => Inputs::random(1, 8192),
        [flag] if flag == "--help" || flag == "-h" => {
            println!("{USAGE}");
            return Ok(());
        }
        [file] => Inputs::read(file.as_ref())?,
        _ => bail!("there can be only one file\n{USAGE}"),
    };

    let stream = Stream::new(support::announce_device()?)?;
    let ([_, queries, q_heads, dim], [_, keys, kv_heads, _]) = (inputs.q.layout.shape, inputs.k.layout.shape);
    println!("queries: {queries}, keys: {keys}, heads: {q_heads} over {kv_heads}, head size: {dim}\n");

    println!("format  path  cache MB  of f16  us a call    error   loss");
    for format in [Format::Turbo4, Format::Turbo3, Format::Turbo2] {
        report(&stream, &inputs, format)?;
    }
    println!("\nerror: relative to attention in f64 over the stored bytes");
    println!("loss:  relative to attention in f64 over the unquantised inputs");
    Ok(())
}

fn main() -> ExitCode {
    support::exit_code("decode", run())
}
