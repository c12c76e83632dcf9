//! Encoding, decoding and the rotations.

use fastrand::Rng;
use turbo_fattn::Format::{self, Bf16, F16, F32};
use turbo_fattn::status::{NON_FINITE, SATURATED};
use turbo_fattn::{Encoder, Path, Stream, Tensor, TensorMut};

use crate::harness::{DEVICES, GPU, HostTensor, Outcome, Placement, Suite, Target, noise};
use crate::properties::random_placement;
use crate::reference;

pub fn register(suite: &mut Suite) {
    tests!(suite, DEVICES, [encode, decode, rotations, extreme_rows, non_finite_rows]);
    tests!(suite, GPU, [encode_matches_the_cpu, decode_and_rotations_match_the_cpu]);
}

const PLAIN: [Format; 3] = [F32, F16, Bf16];

pub type Operator = fn(&Stream, Tensor<'_>, TensorMut<'_>) -> turbo_fattn::Result<()>;

/// Runs an operator into a poisoned tensor with this format and head size, and checks its guards.
pub fn transform(
    target: &Target,
    operator: Operator,
    source: &HostTensor,
    format: Format,
    dim: usize,
    place: Placement,
) -> Outcome<HostTensor> {
    let [batch, tokens, heads, _] = source.layout.shape;
    let mut destination =
        HostTensor::guarded(format, [batch, tokens, heads, dim], place).upload(&target.stream)?;
    operator(&target.stream, source.upload(&target.stream)?.tensor(), destination.tensor_mut())?;
    let destination = destination.download()?;
    target.expect(
        destination.guards_are_intact(),
        format_args!("only the rows of {:?} are written", destination.layout),
    );
    Ok(destination)
}

pub fn random_rows(rng: &mut Rng, format: Format, shape: [usize; 4]) -> HostTensor {
    let mut rows = HostTensor::new(format, shape, random_placement(rng, format.alignment()));
    rows.fill(|_| {
        let size = 10f32.powf(4.0 * rng.f32() - 2.0);
        noise(rng, shape[3], size)
    });
    rows
}

/// Each format with head sizes that it can store, and each plain format to go with it.
fn combinations() -> impl Iterator<Item = (Format, usize, Format)> {
    let sized = Format::ALL
        .into_iter()
        .flat_map(|format| [61, 64, 80, 96, 128, 192, 256, 576].map(|dim| (format, dim)));
    sized
        .filter(|&(format, dim)| format.is_turbo() || format.stored_dim(dim) == dim)
        .flat_map(|(format, dim)| PLAIN.map(|plain| (format, dim, plain)))
}

/// The error of f32 arithmetic and one rounding to `format`.
fn rounding_limit(format: Format) -> f64 {
    match format {
        F16 => 2f64.powi(-11),
        Bf16 => 2f64.powi(-8),
        _ => 1e-6,
    }
}

fn encode(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(1);
    for (format, dim, plain) in combinations() {
        let source = random_rows(rng, plain, [2, 5, 3, dim]);
        let (encoded, status) = target.encode_with(
            Encoder::Nearest,
            &source,
            format,
            random_placement(rng, format.alignment()),
        )?;
        let differing_bytes = |index| {
            let values: Vec<_> = source.rows().decode(index).iter().map(|&value| value as f32).collect();
            reference::encode(format, &values).iter().zip(encoded.row(index)).filter(|(a, b)| a != b).count()
        };
        let differing: usize = source.indices().map(differing_bytes).sum();
        // Turbo's reference works in f64, so a value on a threshold may change its code and the norm.
        let allowed = if format.is_turbo() { 4 } else { 0 };
        target.expect(
            differing <= allowed && status == 0 && encoded.guards_are_intact(),
            format_args!(
                "{plain} to {:?} is clean ({differing} bytes differ, status {status})",
                encoded.layout
            ),
        );
    }
    Ok(())
}

fn decode(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(2);
    for (format, dim, plain) in combinations() {
        let (stored, place) =
            (random_rows(rng, format, [2, 5, 3, dim]), random_placement(rng, plain.alignment()));
        let decoded = transform(target, turbo_fattn::decode, &stored, plain, dim, place)?;
        let what = format!("{:?} to {plain}", stored.layout);
        target.expect_close(&decoded.values(), &stored.values(), rounding_limit(plain), what);
    }
    Ok(())
}

fn rotations(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(3);
    for (from, dim, to) in combinations().filter(|(format, ..)| format.is_plain()) {
        let (padded, place) = (dim.next_multiple_of(128), random_placement(rng, to.alignment()));
        let by_row = |rows: &HostTensor, apply: fn(&[f64]) -> Vec<f64>, dim: usize| -> Vec<f64> {
            rows.indices().flat_map(|index| apply(&rows.rows().decode(index)).into_iter().take(dim)).collect()
        };
        for (name, operator, expected, from_dim, to_dim) in [
            (
                "rotate",
                turbo_fattn::rotate as Operator,
                reference::rotate as fn(&[f64]) -> Vec<f64>,
                dim,
                padded,
            ),
            ("unrotate", turbo_fattn::unrotate, reference::unrotate, padded, dim),
        ] {
            let source = random_rows(rng, from, [2, 3, 3, from_dim]);
            let actual = transform(target, operator, &source, to, to_dim, place)?.values();
            let what = format!("{name} {:?} to {to} x{to_dim}", source.layout);
            target.expect_close(&actual, &by_row(&source, expected, to_dim), rounding_limit(to), what);
        }
    }
    Ok(())
}

/// Each format with a whole block, and with the half that gets turbo's pair encoder.
fn formats_and_heads() -> impl Iterator<Item = (Format, usize)> {
    Format::ALL.into_iter().flat_map(|format| [(format, 128), (format, 64)])
}

fn one_row(values: &[f32]) -> HostTensor {
    HostTensor::packed(F32, [1, 1, 1, values.len()], bytemuck::cast_slice(values))
}

fn spike(value: f32) -> [f32; 128] {
    std::array::from_fn(|i| if i == 37 { value } else { 0.5 })
}

fn extreme_rows(target: &Target) -> Outcome {
    for (format, dim) in formats_and_heads() {
        // The largest value that the format's f16 can stand for.
        let reach = match format {
            F32 | Bf16 => f32::INFINITY,
            Format::Q8_0 => 127.0 * 65_504.0,
            Format::Q4_0 => 8.0 * 65_504.0,
            _ => 65_504.0,
        };
        let spikes = [20_000.0, 125_000.0, -125_000.0, 1e7, 1e30].map(spike);
        for values in spikes.into_iter().chain([0.0, 1e-9, 1e-20, 1e-42].map(|value| [value; 128])) {
            let (encoded, status) = target.encode(&one_row(&values[..dim]), format, Placement::default())?;
            let (decoded, peak) = (encoded.values(), values[37]);
            // Paired codes can hold a longer row, as their norm is smaller.
            let is_paired =
                format.is_turbo() && dim == 64 && (decoded[37] / f64::from(peak) - 1.0).abs() < 1e-3;
            let wanted = if peak.abs() > reach && !is_paired { SATURATED } else { 0 };
            let keeps_shape = if peak.abs() < 1.0 {
                decoded.iter().all(|value| value.abs() <= 2.0 * f64::from(peak))
            } else {
                decoded[37] / f64::from(peak.clamp(-reach, reach)) > 0.3
            };
            target.expect(
                status == wanted && keeps_shape && decoded.iter().all(|value| value.is_finite()),
                format_args!(
                    "{format} x{dim} stores {peak:e} finitely with status {wanted} (got {:e}, {status})",
                    decoded[37]
                ),
            );
        }
    }
    Ok(())
}

fn non_finite_rows(target: &Target) -> Outcome {
    for (format, dim) in formats_and_heads() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let (encoded, status) =
                target.encode(&one_row(&spike(bad)[..dim]), format, Placement::default())?;
            let stored = encoded.values()[37];
            target.expect(
                status == NON_FINITE && !stored.is_finite(),
                format_args!("{format} x{dim} keeps and reports {bad} (got {stored}, status {status})"),
            );
        }
    }
    Ok(())
}

/// The first row in which two tensors differ. NaNs of a plain format are alike, whatever their payloads.
pub fn first_difference(gpu: &HostTensor, cpu: &HostTensor) -> Result<(), String> {
    let format = cpu.layout.format;
    let is_nan = |bytes| format.is_plain() && reference::decode(format, bytes, 1)[0].is_nan();
    for index in cpu.indices() {
        let mut blocks =
            gpu.row(index).chunks(format.block_bytes()).zip(cpu.row(index).chunks(format.block_bytes()));
        if let Some((gpu, cpu)) = blocks.find(|&(gpu, cpu)| gpu != cpu && !(is_nan(gpu) && is_nan(cpu))) {
            let byte = gpu.iter().zip(cpu).position(|(gpu, cpu)| gpu != cpu).unwrap_or(0);
            return Err(format!(
                "row {index:?}, byte {byte} of a block: {:#x} for the CPU's {:#x}",
                gpu[byte], cpu[byte]
            ));
        }
    }
    Ok(())
}

fn encode_matches_the_cpu(target: &Target) -> Outcome {
    let (cpu, rng) = (Target::new(Path::Cpu)?, &mut Rng::with_seed(4));
    let mut sources: Vec<_> = combinations()
        .map(|(format, dim, plain)| (format, random_rows(rng, plain, [1, 9, 3, dim])))
        .collect();
    for (format, dim) in formats_and_heads() {
        sources.push((format, random_rows(rng, F32, [1, 300, 4, dim])));
        let spikes = [0.5, -0.5, 125_000.0, 1e7, 1e30, f32::MAX, f32::NAN, f32::INFINITY].map(spike);
        let constants = [0.0, -0.0, 1e-6, 1e-9, 1e-12, 1e-42].map(|value| [value; 128]);
        let ties = std::array::from_fn(|i| if i % 2 == 0 { -3.0 } else { 3.0 });
        sources.extend(
            spikes.iter().chain(&constants).chain([&ties]).map(|values| (format, one_row(&values[..dim]))),
        );
    }
    for (&(format, ref source), encoder) in
        sources.iter().flat_map(|source| [(source, Encoder::Search), (source, Encoder::Nearest)])
    {
        let (on_gpu, gpu_status) = target.encode_with(encoder, source, format, Placement::default())?;
        let (on_cpu, cpu_status) = cpu.encode_with(encoder, source, format, Placement::default())?;
        let what = format!(
            "{} {:?} with {:e} to {format} by {encoder:?}",
            source.layout.format,
            source.layout.shape,
            source.rows().decode([0; 3])[37]
        );
        target.note(&what, first_difference(&on_gpu, &on_cpu));
        target.expect(
            gpu_status == cpu_status,
            format_args!("{what}: status {gpu_status} is the CPU's {cpu_status}"),
        );
    }
    Ok(())
}

fn decode_and_rotations_match_the_cpu(target: &Target) -> Outcome {
    let (cpu, rng) = (Target::new(Path::Cpu)?, &mut Rng::with_seed(5));
    for (format, dim, plain) in combinations() {
        let padded = dim.next_multiple_of(128);
        let mut operators = vec![("decode", turbo_fattn::decode as Operator, dim, dim)];
        if format.is_plain() {
            operators.push(("rotate", turbo_fattn::rotate, dim, padded));
            operators.push(("unrotate", turbo_fattn::unrotate, padded, dim));
        }
        for (name, operator, from_dim, to_dim) in operators {
            let source = random_rows(rng, format, [1, 3, 3, from_dim]);
            let run = |target| transform(target, operator, &source, plain, to_dim, Placement::default());
            target.note(
                format_args!("{name} {format} x{from_dim} to {plain}"),
                first_difference(&run(target)?, &run(&cpu)?),
            );
        }
    }
    Ok(())
}
