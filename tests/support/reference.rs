//! The formats and attention in f64, written to be obvious. It shares no code or constants with the
//! product. Tests, benchmarks and examples include it by `#[path]`.
#![allow(dead_code, reason = "each program that includes this file uses a part of it")]

use half::{bf16, f16};
use turbo_fattn::{Format, Layout, Path};

const BLOCK: usize = 128;
const S1: [u8; 16] =
    [0x59, 0x03, 0x6a, 0xe4, 0x49, 0x59, 0xf8, 0x42, 0xbb, 0x3b, 0xc6, 0xa4, 0xa9, 0x50, 0xf2, 0x49];
const S2: [u8; 16] =
    [0x90, 0xee, 0xac, 0x16, 0xdc, 0x8f, 0x62, 0x3f, 0x7a, 0x35, 0xa5, 0xb7, 0x62, 0x65, 0xa5, 0xbe];

/// The positive centroids and thresholds of a turbo format.
fn levels(format: Format) -> Option<(&'static [f64], &'static [f64])> {
    match format {
        Format::Turbo2 => Some((&[0.039994, 0.133462], &[0.086728])),
        Format::Turbo3 => Some((&[0.021663, 0.066822, 0.118786, 0.190207], &[0.044243, 0.092804, 0.154496])),
        Format::Turbo4 => Some((
            &[0.011349, 0.034299, 0.058050, 0.083292, 0.111036, 0.143016, 0.182877, 0.241529],
            &[0.022824, 0.046174, 0.070671, 0.097164, 0.127026, 0.162947, 0.212203],
        )),
        _ => None,
    }
}

fn mirrored(positive: &[f64], middle: Option<f64>) -> Vec<f64> {
    positive.iter().rev().map(|level| -level).chain(middle).chain(positive.iter().copied()).collect()
}

/// Values and bytes in a block.
fn block_size(format: Format) -> (usize, usize) {
    match format {
        Format::F32 => (1, 4),
        Format::F16 | Format::Bf16 => (1, 2),
        Format::Q8_0 => (32, 34),
        Format::Q4_0 => (32, 18),
        Format::Turbo2 => (BLOCK, 34),
        Format::Turbo3 => (BLOCK, 50),
        Format::Turbo4 => (BLOCK, 66),
        _ => panic!("the reference does not know {format}"),
    }
}

fn transform(values: &[f64], before: &[u8; 16], after: &[u8; 16]) -> Vec<f64> {
    let sign = |signs: &[u8; 16], i: usize| if signs[i / 8] >> (i % 8) & 1 == 1 { -1.0 } else { 1.0 };
    let mut values = values.to_vec();
    values.resize(values.len().next_multiple_of(BLOCK), 0.0);
    for block in values.chunks_mut(BLOCK) {
        (0..BLOCK).for_each(|i| block[i] *= sign(before, i));
        for span in [1, 2, 4, 8, 16, 32, 64] {
            for i in (0..BLOCK).filter(|i| i & span == 0) {
                (block[i], block[i + span]) = (block[i] + block[i + span], block[i] - block[i + span]);
            }
        }
        (0..BLOCK).for_each(|i| block[i] *= sign(after, i) / (BLOCK as f64).sqrt());
    }
    values
}

/// Pads a row with zeros to whole blocks of 128, and rotates each.
pub fn rotate(values: &[f64]) -> Vec<f64> {
    transform(values, &S1, &S2)
}

/// Undoes [`rotate`], and keeps the padding.
pub fn unrotate(values: &[f64]) -> Vec<f64> {
    transform(values, &S2, &S1)
}

fn turbo_code(format: Format, codes: &[u8], i: usize) -> usize {
    let low = || codes[i / 4] >> (2 * (i % 4)) & 3;
    usize::from(match format {
        Format::Turbo2 => low(),
        Format::Turbo3 => low() + ((codes[32 + i / 8] >> (i % 8) & 1) << 2),
        _ => codes[i / 2] >> (4 * (i % 2)) & 15,
    })
}

/// The head of `dim` values that starts at `bytes`, as it is stored: turbo stays rotated and padded.
pub fn decode_stored(format: Format, bytes: &[u8], dim: usize) -> Vec<f64> {
    let (block_values, block_bytes) = block_size(format);
    let centroids = levels(format).map(|(centroids, _)| mirrored(centroids, None)).unwrap_or_default();
    let mut values = Vec::with_capacity(dim.next_multiple_of(block_values));
    for block in bytes[..dim.div_ceil(block_values) * block_bytes].chunks(block_bytes) {
        let (first, codes) = ([block[0], block[1]], &block[2..]);
        let scale = f16::from_le_bytes(first).to_f64();
        match format {
            Format::F32 => values.push(f32::from_le_bytes([first[0], first[1], codes[0], codes[1]]).into()),
            Format::F16 => values.push(scale),
            Format::Bf16 => values.push(bf16::from_le_bytes(first).to_f64()),
            Format::Q8_0 => values.extend(codes.iter().map(|&code| scale * f64::from(code as i8))),
            Format::Q4_0 => {
                values.extend((0..32).map(|i| scale * (f64::from(codes[i % 16] >> (i / 16 * 4) & 15) - 8.0)))
            }
            _ => values.extend((0..BLOCK).map(|i| scale * centroids[turbo_code(format, codes, i)])),
        }
    }
    values
}

/// The `dim` values that the head starting at `bytes` stands for, with turbo's rotation undone.
pub fn decode(format: Format, bytes: &[u8], dim: usize) -> Vec<f64> {
    let stored = decode_stored(format, bytes, dim);
    if levels(format).is_some() { unrotate(&stored)[..dim].to_vec() } else { stored }
}

/// The bytes of one head. A turbo code may differ from an f32 encoder's where a value sits on a threshold.
pub fn encode(format: Format, values: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for block in values.chunks(block_size(format).0) {
        match format {
            Format::F32 => bytes.extend(block[0].to_le_bytes()),
            Format::F16 => bytes.extend(f16::from_f32(block[0]).to_le_bytes()),
            Format::Bf16 => bytes.extend(bf16::from_f32(block[0]).to_le_bytes()),
            Format::Q8_0 | Format::Q4_0 => bytes.extend(encode_ggml(format, block)),
            _ => bytes.extend(encode_turbo(format, block, 1.0)),
        }
    }
    bytes
}

/// These two formats are defined by their f32 arithmetic.
fn encode_ggml(format: Format, block: &[f32]) -> Vec<u8> {
    let largest = block.iter().fold(0.0f32, |best, &x| if x.abs() > best.abs() { x } else { best });
    let scale = if format == Format::Q8_0 { largest.abs() / 127.0 } else { largest / -8.0 };
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let mut bytes = f16::from_f32(scale).to_le_bytes().to_vec();
    if format == Format::Q8_0 {
        bytes.extend(block.iter().map(|x| (x * inverse).round() as i8 as u8));
    } else {
        let nibble = |i: usize| ((block[i] * inverse + 8.5) as u8).min(15);
        bytes.extend((0..16).map(|i| nibble(i) | nibble(i + 16) << 4));
    }
    bytes
}

/// The nearest codes for the rotated unit vector times `gain`.
pub fn encode_turbo(format: Format, block: &[f32], gain: f64) -> Vec<u8> {
    let (centroids, thresholds) = levels(format).expect("a turbo format");
    let (centroids, thresholds) = (mirrored(centroids, None), mirrored(thresholds, Some(0.0)));
    let values = widen(block);
    let size = length(values.iter().copied());
    let unit: Vec<f64> = values.iter().map(|x| if size > 1e-10 { gain * x / size } else { 0.0 }).collect();
    let codes: Vec<u8> =
        rotate(&unit).iter().map(|u| thresholds.iter().filter(|&limit| limit <= u).count() as u8).collect();
    let norm = size / length(codes.iter().map(|&code| centroids[usize::from(code)]));

    let mut bytes = f16::from_f64(norm).to_le_bytes().to_vec();
    bytes.resize(block_size(format).1, 0);
    for (i, code) in codes.into_iter().enumerate() {
        if format == Format::Turbo4 {
            bytes[2 + i / 2] |= code << (4 * (i % 2));
        } else {
            bytes[2 + i / 4] |= (code & 3) << (2 * (i % 4));
        }
        if format == Format::Turbo3 {
            bytes[34 + i / 8] |= (code >> 2) << (i % 8);
        }
    }
    bytes
}

/// The same values in f64.
pub fn widen<T: Copy + Into<f64>>(values: &[T]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn length(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

/// Everything but Q, K and V that decides one output row. `scale` has no useful default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options<'a> {
    pub scale: f64,
    /// Zero means no cap.
    pub softcap: f64,
    /// This head's [`alibi_slope`], when ALiBi is on.
    pub slope: Option<f64>,
    /// This query's row of the mask.
    pub mask: Option<&'a [f64]>,
    /// This query's place among the keys.
    pub position: i64,
    pub causal: bool,
    pub window: Option<usize>,
    pub sink: Option<f64>,
}

impl Options<'_> {
    /// What is added to the score of `key`, unless it is hidden.
    pub fn bias(&self, key: usize) -> Option<f64> {
        let behind = i128::from(self.position) - key as i128;
        let bias = match (self.mask, self.slope) {
            (Some(mask), slope) => slope.unwrap_or(1.0) * mask[key],
            (None, Some(slope)) => -slope * behind.abs() as f64,
            (None, None) => 0.0,
        };
        let hidden = (self.causal && behind < 0) || self.window.is_some_and(|width| behind >= width as i128);
        (!hidden && bias != f64::NEG_INFINITY).then_some(bias)
    }
}

/// The ALiBi slope of query head `head` out of `heads`; none when `max_bias` is zero.
pub fn alibi_slope(max_bias: f64, head: usize, heads: usize) -> Option<f64> {
    let (h, n) = (head as f64, f64::from(1u32 << heads.ilog2()));
    let exponent = if h < n { (h + 1.0) / n } else { (2.0 * (h - n) + 1.0) / (2.0 * n) };
    (max_bias > 0.0).then(|| (-max_bias * exponent).exp2())
}

/// One output row of `value_dim` values. `key(j)` and `value(j)` are asked only for visible keys.
pub fn attend<K: AsRef<[f64]>, V: AsRef<[f64]>>(
    q: &[f64],
    keys: usize,
    key: impl Fn(usize) -> K,
    value: impl Fn(usize) -> V,
    value_dim: usize,
    options: &Options<'_>,
) -> Vec<f64> {
    attend_with_log_sum_exp(q, keys, key, value, value_dim, options).0
}

/// The same, and the row's log-sum-exp.
pub fn attend_with_log_sum_exp<K: AsRef<[f64]>, V: AsRef<[f64]>>(
    q: &[f64],
    keys: usize,
    key: impl Fn(usize) -> K,
    value: impl Fn(usize) -> V,
    value_dim: usize,
    options: &Options<'_>,
) -> (Vec<f64>, f64) {
    let score = |j: usize| {
        let x = options.scale * q.iter().zip(key(j).as_ref()).map(|(q, k)| q * k).sum::<f64>();
        if options.softcap == 0.0 { x } else { options.softcap * (x / options.softcap).tanh() }
    };
    let scores: Vec<_> = (0..keys).filter_map(|j| options.bias(j).map(|bias| (j, score(j) + bias))).collect();
    let sink = options.sink.unwrap_or(f64::NEG_INFINITY);
    let highest = scores.iter().fold(sink, |highest, &(_, x)| highest.max(x));
    let total = scores.iter().map(|(_, x)| (x - highest).exp()).sum::<f64>() + (sink - highest).exp();
    let mut out = vec![0.0; value_dim];
    for (j, x) in scores {
        let weight = (x - highest).exp() / total;
        out.iter_mut().zip(value(j).as_ref()).for_each(|(out, v)| *out += weight * v);
    }
    (out, if highest == f64::NEG_INFINITY { highest } else { highest + total.ln() })
}

/// Combines rows and their log-sum-exps, which is attention with those as the scores.
pub fn merge(parts: &[(Vec<f64>, f64)], value_dim: usize) -> (Vec<f64>, f64) {
    if parts.iter().any(|(_, log_sum_exp)| log_sum_exp.is_nan()) {
        return (vec![f64::NAN; value_dim], f64::NAN);
    }
    let scores: Vec<_> = parts.iter().map(|&(_, log_sum_exp)| log_sum_exp).collect();
    let options = Options { mask: Some(&scores), ..Options::default() };
    attend_with_log_sum_exp(&[], parts.len(), |_| [], |part| &parts[part].0, value_dim, &options)
}

/// Turns the pairs of a head, from value `start` on, by `positions` times their frequencies.
pub fn rope(head: &[f64], start: usize, interleaved: bool, frequencies: &[f32], positions: i64) -> Vec<f64> {
    let mut turned = head.to_vec();
    for (pair, &frequency) in frequencies.iter().enumerate() {
        let (i, j) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + frequencies.len()) };
        let (a, b, angle) = (head[start + i], head[start + j], positions as f64 * f64::from(frequency));
        turned[start + i] = a * angle.cos() - b * angle.sin();
        turned[start + j] = a * angle.sin() + b * angle.cos();
    }
    turned
}

/// A tensor's bytes on the host.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    pub bytes: &'a [u8],
    pub layout: Layout,
}

impl<'a> Rows<'a> {
    /// The bytes from row `[batch, token, head]` on. An axis of one entry serves every index.
    pub fn at(&self, index: [usize; 3]) -> &'a [u8] {
        let Layout { shape, strides, .. } = self.layout;
        let offset = |axis: usize| if shape[axis] == 1 { 0 } else { index[axis] * strides[axis] };
        &self.bytes[offset(0) + offset(1) + offset(2)..]
    }

    /// [`decode`] of that row.
    pub fn decode(&self, index: [usize; 3]) -> Vec<f64> {
        decode(self.layout.format, self.at(index), self.layout.shape[3])
    }

    /// [`decode_stored`] of that row.
    pub fn decode_stored(&self, index: [usize; 3]) -> Vec<f64> {
        decode_stored(self.layout.format, self.at(index), self.layout.shape[3])
    }
}

/// One output row over KV head `kv_head` of a stored cache; neither `q` nor the result is rotated. To be
/// quick on long caches, it rotates `q` and un-rotates the result instead of un-rotating every row.
pub fn attend_cache(
    q: &[f64],
    k: Rows<'_>,
    v: Rows<'_>,
    batch: usize,
    kv_head: usize,
    options: &Options<'_>,
) -> Vec<f64> {
    let [_, keys, _, value_dim] = v.layout.shape;
    let q = if levels(k.layout.format).is_some() { rotate(q) } else { q.to_vec() };
    let (key, value) = (|j| k.decode_stored([batch, j, kv_head]), |j| v.decode_stored([batch, j, kv_head]));
    let out =
        attend(&q, keys, key, value, value_dim.next_multiple_of(block_size(v.layout.format).0), options);
    if levels(v.layout.format).is_some() { unrotate(&out)[..value_dim].to_vec() } else { out }
}

/// Relative L2 error. It is infinite, and so fails every limit, if either side is not finite, or if zeros
/// were expected and did not come.
pub fn relative_error(actual: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(actual.len(), expected.len(), "the two sides differ in length");
    let difference = length(actual.iter().zip(expected).map(|(actual, expected)| actual - expected));
    let error = if difference == 0.0 { 0.0 } else { difference / length(expected.iter().copied()) };
    if error.is_nan() { f64::INFINITY } else { error }
}

/// Whether the sums differ by a relative error of at most `limit`, besides a few roundings of their logarithm
/// to f32.
pub fn log_sum_exps_agree(actual: f64, expected: f64, limit: f64) -> bool {
    actual == expected || (expected.is_finite() && (actual - expected).abs() <= limit + 1e-6 * expected.abs())
}

/// The most [`relative_error`] that attention may have.
pub fn error_limit(path: Path, k: Format, v: Format, out: Format, keys: usize) -> f64 {
    if out == Format::Bf16 || (path == Path::Mma && [k, v].contains(&Format::Bf16)) {
        6e-3
    } else if out == Format::F32 && (path == Path::Cpu || [k, v] == [Format::F32; 2]) {
        if keys > 32_768 { 1e-4 } else { 1e-5 }
    } else {
        2e-3
    }
}
