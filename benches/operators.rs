//! Criterion benchmarks of uncaptured calls on the best device. Each reuses one cache, so unlike in the
//! sweep, a small one stays in the L2.

mod support;

use std::time::{Duration, Instant};

use criterion::{Bencher, BenchmarkId, Criterion, Throughput};
use turbo_fattn::{Append, Attention, Buffer, Device, Format, Layout, Result, Stream};

use support::pool::{Noise, Pool};

const Q_HEADS: usize = 32;
const KV_HEADS: usize = 8;
const DIM: usize = 128;
const FORMATS: [Format; 5] = [Format::Turbo4, Format::Turbo3, Format::Turbo2, Format::Q8_0, Format::F16];

/// Few enough that the driver's queue never fills and makes the host wait.
const CALLS_IN_FLIGHT: u64 = 128;

fn kv_layout(format: Format, tokens: usize) -> Layout {
    Layout::packed(format, [1, tokens, KV_HEADS, DIM])
}

/// One step of decoding, ready to be called many times.
fn decode_step(
    stream: &Stream,
    noise: &[Noise; 3],
    cache: Layout,
) -> Result<impl FnMut() -> Result<()> + use<>> {
    let layout = Layout::packed(Format::F32, [1, 1, Q_HEADS, DIM]);
    let (q, mut out) = (Pool::random(stream, layout, 1, &noise[0])?, Pool::zeroed(stream, layout, 1)?);
    let (k, v) = (Pool::random(stream, cache, 1, &noise[1])?, Pool::random(stream, cache, 1, &noise[2])?);
    let plan = Attention::new(q.tensor(0), k.tensor(0), v.tensor(0)).plan(stream.device(), layout)?;
    let (mut workspace, stream) = (Buffer::zeroed(stream, plan.workspace_bytes())?, stream.clone());
    Ok(move || {
        Attention::new(q.tensor(0), k.tensor(0), v.tensor(0)).run(&stream, out.tensor_mut(0), &mut workspace)
    })
}

fn time_on_device(bencher: &mut Bencher<'_>, stream: &Stream, mut call: impl FnMut() -> Result<()>) {
    bencher.iter_custom(|calls| stream.time(|| (0..calls).try_for_each(|_| call())).expect("the calls run"));
}

fn attention(criterion: &mut Criterion, stream: &Stream, noise: &[Noise; 3]) -> Result<()> {
    let mut group = criterion.benchmark_group("attention");
    for keys in [2048, 32_768] {
        for format in FORMATS {
            let cache = kv_layout(format, keys);
            let mut step = decode_step(stream, noise, cache)?;
            group.throughput(Throughput::Bytes(2 * cache.bytes() as u64));
            group.bench_function(BenchmarkId::new(format.name(), keys), |bencher| {
                time_on_device(bencher, stream, &mut step);
            });
        }
    }
    Ok(())
}

fn append(criterion: &mut Criterion, stream: &Stream, noise: &[Noise; 3]) -> Result<()> {
    let mut group = criterion.benchmark_group("append");
    for tokens in [1, 512] {
        let input = kv_layout(Format::F32, tokens);
        let (k, v) = (Pool::random(stream, input, 1, &noise[1])?, Pool::random(stream, input, 1, &noise[2])?);
        group.throughput(Throughput::Bytes(2 * input.bytes() as u64));
        for format in FORMATS {
            let cache = || Pool::zeroed(stream, kv_layout(format, tokens), 1);
            let (mut k_cache, mut v_cache) = (cache()?, cache()?);
            group.bench_function(BenchmarkId::new(format.name(), tokens), |bencher| {
                time_on_device(bencher, stream, || {
                    Append::at(0, k.tensor(0), k_cache.tensor_mut(0))
                        .values(v.tensor(0), v_cache.tensor_mut(0))
                        .run(stream)
                });
            });
        }
    }
    Ok(())
}

/// How long the caller's thread spends in a call: checks, planning and launch. On the CPU that includes
/// the work, so there is only one key.
fn host_overhead(criterion: &mut Criterion, stream: &Stream, noise: &[Noise; 3]) -> Result<()> {
    let keys = if stream.device() == Device::Cpu { 1 } else { 2048 };
    let mut step = decode_step(stream, noise, kv_layout(Format::Turbo4, keys))?;
    let mut time_on_host = |calls: u64| -> Result<Duration> {
        stream.synchronize()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| step())?;
        Ok(start.elapsed())
    };
    criterion.bench_function("host_overhead/attention", |bencher| {
        bencher.iter_custom(|calls| {
            let bursts = (0..calls).step_by(CALLS_IN_FLIGHT as usize);
            bursts.map(|done| time_on_host(CALLS_IN_FLIGHT.min(calls - done)).expect("the calls run")).sum()
        });
    });
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let stream = Stream::new(Device::best()?)?;
    eprintln!("device: {}", stream.device().name()?);
    let noise = [Noise::new(&stream, 1)?, Noise::new(&stream, 2)?, Noise::new(&stream, 3)?];
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .nresamples(10_000)
        .configure_from_args();
    for benchmarks in [attention, append, host_overhead] {
        benchmarks(&mut criterion, &stream, &noise)?;
    }
    criterion.final_summary();
    Ok(())
}
