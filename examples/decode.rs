//! Quantises keys and values into a `KvCache` of each of several formats, and decodes from it.
//!
//!     cargo run --release --example decode [FILE.safetensors]

mod support;

use std::{env, process::ExitCode, time::Duration};

use anyhow::{Error, Result, bail, ensure};
use turbo_fattn::{Buffer, Format, KvCache, KvCacheBuilder, Stream, Tensor, TensorMut, status};

use support::reference::error_limit;
use support::{Inputs, Values, saved_cache};

const USAGE: &str = "\
usage: decode [FILE.safetensors]

The file holds floating-point q [queries, q heads, head size], and k and v [keys, kv heads, head size].
The queries are the last tokens, and attention is causal. Without a file, the inputs are random.";

const TIMED_CALLS: u32 = 20;

fn fill_cache(
    stream: &Stream,
    Inputs { k, v, scale, .. }: &Inputs,
    [keys, values]: [Format; 2],
) -> Result<KvCache> {
    // Shapes are [batch, tokens, heads, head size].
    let [_, tokens, heads, dim] = k.layout.shape;
    let builder = KvCache::builder(heads, dim).value_dim(v.layout.dim()).capacity(tokens).scale(*scale);
    let mut cache = builder.formats(keys, values).build(stream)?;

    let (new_k, new_v) = (Buffer::from_slice(stream, &k.values)?, Buffer::from_slice(stream, &v.values)?);
    cache.append(Tensor::new(&new_k, k.layout), Tensor::new(&new_v, v.layout))?;
    if cache.status()? & status::SATURATED != 0 {
        eprintln!("warning: some values are too large for {keys}/{values}, and were stored smaller");
    }
    Ok(cache)
}

/// Returns the output, and the time of a call.
fn decode(stream: &Stream, inputs: &Inputs, cache: &mut KvCache) -> Result<(Vec<f32>, Duration)> {
    let (q, out_layout) = (Buffer::from_slice(stream, &inputs.q.values)?, inputs.out_layout());
    let mut out = Buffer::zeroed(stream, out_layout.bytes())?;
    let mut attend = || cache.attend(Tensor::new(&q, inputs.q.layout), TensorMut::new(&mut out, out_layout));
    // The first call loads the kernels, so it is not timed.
    attend()?;
    let time = stream.time(|| (0..TIMED_CALLS).try_for_each(|_| attend()))? / TIMED_CALLS;
    Ok((out.to_vec()?, time))
}

/// The keys and values that the cache's bytes stand for, read from its saved file.
fn stored_values(inputs: &Inputs, cache: &KvCache) -> Result<[Values; 2]> {
    let file = saved_cache::file_of(cache).map_err(Error::from_boxed)?;
    let tokens = saved_cache::tokens(&file).map_err(Error::msg)?;
    Ok([0, 1].map(|side| Values {
        values: tokens
            .iter()
            .flat_map(|token| token.sides[side].iter().flatten())
            .map(|&value| value as f32)
            .collect(),
        layout: [&inputs.k, &inputs.v][side].layout,
    }))
}

fn report(stream: &Stream, inputs: &Inputs, formats @ [keys, values]: [Format; 2]) -> Result<()> {
    let mut cache = fill_cache(stream, inputs, formats)?;
    let (out, time) = decode(stream, inputs, &mut cache)?;

    let [stored_k, stored_v] = stored_values(inputs, &cache)?;
    let error = inputs.error(&out, stored_k.rows(), stored_v.rows());
    let loss = inputs.error(&out, inputs.k.rows(), inputs.v.rows());

    let (path, bytes) = (cache.path(inputs.q.layout)?, cache.bytes() as f64);
    let f16_bytes = 2.0 * (inputs.k.values.len() + inputs.v.values.len()) as f64;
    let (megabytes, percent, us) = (bytes / 1e6, 100.0 * bytes / f16_bytes, time.as_secs_f64() * 1e6);
    println!(
        "{keys:6}  {values}  {path:>4}  {megabytes:8.2}  {percent:5.1}%  {us:9.1}  {error:7.1e}  {loss:5.3}"
    );

    let limit = error_limit(path, keys, values, Format::F32, cache.capacity());
    ensure!(error <= limit, "{keys}/{values}: the error of {error:.1e} passes the limit of {limit:.0e}");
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

    println!("keys    values  path  cache MB  of f16  us a call    error   loss");
    let turbo = [Format::Turbo4, Format::Turbo3, Format::Turbo2].map(|format| [format; 2]);
    // q8_0 has no padding, so it takes only whole blocks.
    let default = dim.is_multiple_of(Format::Q8_0.block_values()).then_some(KvCacheBuilder::DEFAULT_FORMATS);
    for formats in default.into_iter().chain(turbo) {
        report(&stream, &inputs, formats)?;
    }
    println!("\nerror: relative to attention in f64 over the stored bytes");
    println!("loss:  relative to attention in f64 over the unquantised inputs");
    Ok(())
}

fn main() -> ExitCode {
    support::exit_code("decode", run())
}
