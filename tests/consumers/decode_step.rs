//! A user's program: scripts/check-rust-consumers builds it against the packaged crate and a git URL.

use turbo_fattn::{Append, Attention, Buffer, Device, Format, Layout, Stream, Tensor, TensorMut};

const KEYS: usize = 300;
const DIM: usize = 128;
const WANTED: usize = 217;

fn main() -> turbo_fattn::Result<()> {
    let device = Device::best()?;
    let stream = Stream::new(device)?;
    let wave = |step: f32| (0..KEYS * DIM).map(|i| (step * (i * i % 9973) as f32).sin()).collect::<Vec<_>>();
    let (k, v) = (wave(1.0), wave(2.0));

    let rows = Layout::packed(Format::F32, [1, KEYS, 1, DIM]);
    let cache = Layout::packed(Format::Turbo4, rows.shape);
    let (new_k, new_v) = (Buffer::from_slice(&stream, &k)?, Buffer::from_slice(&stream, &v)?);
    let mut k_cache = Buffer::zeroed(&stream, cache.bytes())?;
    let mut v_cache = Buffer::zeroed(&stream, cache.bytes())?;
    Append::at(0, Tensor::new(&new_k, rows), TensorMut::new(&mut k_cache, cache))
        .values(Tensor::new(&new_v, rows), TensorMut::new(&mut v_cache, cache))
        .run(&stream)?;

    // A query that equals one key gets that key's value, less what quantising loses.
    let one = rows.with_tokens(1);
    let q = Buffer::from_slice(&stream, &k[WANTED * DIM..][..DIM])?;
    let (keys, values) = (Tensor::new(&k_cache, cache), Tensor::new(&v_cache, cache));
    let attention = Attention::new(Tensor::new(&q, one), keys, values).scale(1.0);
    let mut workspace = Buffer::zeroed(&stream, attention.plan(device, one)?.workspace_bytes())?;
    let mut out = Buffer::zeroed(&stream, one.bytes())?;
    attention.run(&stream, TensorMut::new(&mut out, one), &mut workspace)?;

    let (actual, expected) = (out.to_vec::<f32>()?, &v[WANTED * DIM..][..DIM]);
    let squared_error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (squared_error / expected.iter().map(|b| b * b).sum::<f32>()).sqrt();
    assert!(error < 0.15, "the error is {error}");
    println!("decoded on {device} with an error of {error:.3}");
    Ok(())
}
