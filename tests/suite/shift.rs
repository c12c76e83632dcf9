//! A shifted key is as near the turned one as its format allows, and no other byte changes.

use fastrand::Rng;
use turbo_fattn::Format::{self, F16, F32, Q8_0, Turbo2, Turbo3, Turbo4};
use turbo_fattn::RopeStyle::{self, Interleaved, Neox};
use turbo_fattn::status::{NON_FINITE, ROW_OUT_OF_RANGE, SATURATED};
use turbo_fattn::{Buffer, Encoder, Rope, RowIndices, Shift};

use crate::harness::{DEVICES, HostTensor, Outcome, Placement, StatusWord, Suite, Target, noise};
use crate::properties::random_placement;
use crate::reference::{self, relative_error};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        DEVICES,
        [formats_and_rotary_sizes, many_keys, slots, slots_out_of_range, slot_named_twice]
    );
    tests!(suite, DEVICES, [status_bits, key_reaches_its_new_position, drift_over_twenty_shifts]);
    tests!(suite, DEVICES, [encodes_as_it_is_told]);
}

/// What f32 arithmetic may add to the error of a format.
const ARITHMETIC_ERROR: f64 = 1e-6;

#[derive(Clone, Copy, Debug)]
struct Rotary {
    style: RopeStyle,
    start: usize,
    size: usize,
}

const WHOLE_HEAD: Rotary = Rotary { style: Neox, start: 0, size: 128 };

impl Rotary {
    fn frequencies(self) -> Vec<f32> {
        (0..self.size / 2).map(|pair| 10_000f32.powf(-2.0 * pair as f32 / self.size as f32)).collect()
    }

    fn turn(self, head: &[f64], offset: i32) -> Vec<f64> {
        reference::rope(head, self.start, self.style == Interleaved, &self.frequencies(), offset.into())
    }
}

#[derive(Debug)]
enum Slots {
    All,
    I32(Vec<i32>),
    I64(Vec<i64>),
}

fn random_keys(rng: &mut Rng, format: Format, shape: [usize; 4]) -> HostTensor {
    let mut keys = HostTensor::guarded(format, shape, random_placement(rng, format.alignment()));
    keys.fill(|_| noise(rng, shape[3], 1.0));
    keys
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

/// What the reference's encoder makes of a head.
fn stored(format: Format, head: &[f64]) -> Vec<f64> {
    reference::decode(format, &reference::encode(format, &narrow(head)), head.len())
}

fn shifted(
    target: &Target,
    keys: &HostTensor,
    rotary: Rotary,
    offsets: &[i32],
    slots: &Slots,
) -> Outcome<(HostTensor, u32)> {
    shifted_with(Encoder::Search, target, keys, rotary, offsets, slots)
}

fn shifted_with(
    encoder: Encoder,
    target: &Target,
    keys: &HostTensor,
    rotary: Rotary,
    offsets: &[i32],
    slots: &Slots,
) -> Outcome<(HostTensor, u32)> {
    let stream = &target.stream;
    let (mut cache, mut status) = (keys.upload(stream)?, StatusWord::new(stream)?);
    let (count, offsets) = (offsets.len(), Buffer::from_slice(stream, offsets)?);
    let frequencies = Buffer::from_slice(stream, &rotary.frequencies())?;
    let listed = match slots {
        Slots::All => Buffer::zeroed(stream, 0)?,
        Slots::I32(slots) => Buffer::from_slice(stream, slots)?,
        Slots::I64(slots) => Buffer::from_slice(stream, slots)?,
    };
    let rope = Rope::new(rotary.style, rotary.size, &frequencies).starting_at(rotary.start);
    let shift = Shift::new(cache.tensor_mut(), &offsets, rope).encoder(encoder).status(&mut status.0);
    match slots {
        Slots::All => shift,
        Slots::I32(_) => shift.slots(count, RowIndices::I32((&listed).into())),
        Slots::I64(_) => shift.slots(count, RowIndices::I64((&listed).into())),
    }
    .run(stream)?;
    Ok((cache.download()?, status.bits()?))
}

fn check(
    target: &Target,
    keys: &HostTensor,
    rotary: Rotary,
    offsets: &[i32],
    slots: &Slots,
    wanted_status: u32,
) -> Outcome {
    let (after, status) = shifted(target, keys, rotary, offsets, slots)?;
    let (format, [_, tokens, _, dim]) = (keys.layout.format, keys.layout.shape);
    let blocks =
        rotary.start / format.block_values()..(rotary.start + rotary.size).div_ceil(format.block_values());
    let bytes = blocks.start * format.block_bytes()..blocks.end * format.block_bytes();
    let values = blocks.start * format.block_values()..dim.min(blocks.end * format.block_values());
    let (mut expected, mut misses) = (keys.clone(), Vec::new());
    for index @ [batch, token, _] in keys.indices() {
        let slot = batch * tokens + token;
        let entry = match slots {
            Slots::All => Some(slot),
            Slots::I32(slots) => slots.iter().position(|&listed| listed == slot as i32),
            Slots::I64(slots) => slots.iter().position(|&listed| listed == slot as i64),
        };
        let Some(offset) = entry.map(|entry| offsets[entry]).filter(|&offset| offset != 0) else { continue };
        expected.row_mut(index)[bytes.clone()].copy_from_slice(&after.row(index)[bytes.clone()]);
        let turned = &rotary.turn(&keys.rows().decode(index), offset)[values.clone()];
        let error = relative_error(&after.rows().decode(index)[values.clone()], turned);
        let limit = 1.25 * relative_error(&stored(format, turned), turned) + ARITHMETIC_ERROR;
        if error > limit {
            misses
                .push(format!("row {index:?} at offset {offset} is off by {error:.2e} (limit {limit:.2e})"));
        }
    }
    let what = format!("{:?} {rotary:?} slots {slots:?}", keys.layout);
    target
        .note(&what, misses.first().map_or(Ok(()), |first| Err(format!("{} wrong; {first}", misses.len()))));
    target.expect(after == expected, format_args!("{what}: only rotary blocks of moved keys change"));
    target.expect(status == wanted_status, format_args!("{what}: status {status:#x} is {wanted_status:#x}"));
    Ok(())
}

fn formats_and_rotary_sizes(target: &Target) -> Outcome {
    let (rng, offsets) = (&mut Rng::with_seed(1), [-50, 0, 1, 1, 1_000_000, -999_999, 0, 4097, -1, 77]);
    for format in Format::ALL {
        for (dim, start, size) in [
            (128, 0, 128),
            (64, 0, 64),
            (128, 0, 32),
            (96, 0, 24),
            (80, 0, 20),
            (256, 0, 256),
            (256, 0, 64),
            (192, 128, 64),
            (576, 512, 64),
            (384, 101, 70),
            (640, 0, 640),
        ] {
            if format.is_turbo() || format.stored_dim(dim) == dim {
                for style in [Neox, Interleaved] {
                    let keys = random_keys(rng, format, [2, 5, 2, dim]);
                    check(target, &keys, Rotary { style, start, size }, &offsets, &Slots::All, 0)?;
                }
            }
        }
    }
    Ok(())
}

fn many_keys(target: &Target) -> Outcome {
    let rng = &mut Rng::with_seed(2);
    let offsets: Vec<_> = (0..320).map(|key| key / 7 - 9).collect();
    let keys = random_keys(rng, Turbo3, [20, 16, 3, 128]);
    check(target, &keys, WHOLE_HEAD, &offsets, &Slots::All, 0)?;
    check(target, &keys, WHOLE_HEAD, &offsets, &Slots::I32((0..320).map(|key| key * 7 % 320).collect()), 0)
}

fn slots(target: &Target) -> Outcome {
    let (rng, offsets) = (&mut Rng::with_seed(3), [-50, 9, 3, 0, 700, 5]);
    for format in Format::ALL {
        let keys = random_keys(rng, format, [4, 3, 2, 128]);
        check(target, &keys, WHOLE_HEAD, &offsets, &Slots::I32(vec![11, -1, 0, 4, 7, i32::MIN]), 0)?;
        // The low word of a skipped slot is a valid one.
        check(target, &keys, WHOLE_HEAD, &offsets, &Slots::I64(vec![3, 1 - (1 << 32), 11, 4, 6, -1]), 0)?;
        check(target, &keys, WHOLE_HEAD, &[], &Slots::I32(Vec::new()), 0)?;
    }
    Ok(())
}

fn slots_out_of_range(target: &Target) -> Outcome {
    let keys = random_keys(&mut Rng::with_seed(4), Turbo4, [3, 4, 2, 128]);
    let narrow = [12, i32::MAX].map(|bad| Slots::I32(vec![bad, 5]));
    for slots in narrow.into_iter().chain([12, 1 << 32, i64::MAX].map(|bad| Slots::I64(vec![5, bad]))) {
        check(target, &keys, WHOLE_HEAD, &[7, -7], &slots, ROW_OUT_OF_RANGE)?;
    }
    Ok(())
}

/// Only that key's bytes are unspecified.
fn slot_named_twice(target: &Target) -> Outcome {
    let keys = random_keys(&mut Rng::with_seed(5), Q8_0, [1, 4, 1, 128]);
    let (mut after, _) = shifted(target, &keys, WHOLE_HEAD, &[3; 400], &Slots::I32(vec![2; 400]))?;
    after.row_mut([0, 2, 0]).copy_from_slice(keys.row([0, 2, 0]));
    target.expect(after == keys, "the other keys keep their bytes");
    Ok(())
}

/// The first pair turns by one radian, which takes two equal values to 1.38 times their size.
fn status_bits(target: &Target) -> Outcome {
    for (format, value, offset, wanted) in [
        (F16, 60_000.0, 1, SATURATED),
        (F16, f32::NAN, 1, NON_FINITE),
        (Turbo4, f32::NAN, 1, NON_FINITE),
        (F32, f32::NAN, 0, 0),
    ] {
        let mut keys = random_keys(&mut Rng::with_seed(6), format, [1, 2, 1, 128]);
        keys.set_row([0, 1, 0], &[value; 128]);
        let (after, status) = shifted(target, &keys, WHOLE_HEAD, &[5, offset], &Slots::All)?;
        let is_finite = after.values().iter().all(|value| value.is_finite());
        let claim =
            format!("{value} in {format}: status {status:#x} is {wanted:#x}, and only a NaN gives NaN");
        target.expect(status == wanted && is_finite == value.is_finite(), claim);
    }
    Ok(())
}

/// A head of 64 starts with the pair encoder's noise in its padding, which must not be passed on.
fn encodes_as_it_is_told(target: &Target) -> Outcome {
    let (rng, place) = (&mut Rng::with_seed(8), Placement::default());
    for (format, dim) in [Turbo2, Turbo3, Turbo4].into_iter().flat_map(|format| [(format, 64), (format, 128)])
    {
        let (rotary, shape) = (Rotary { size: dim, ..WHOLE_HEAD }, [1, 100, 2, dim]);
        let (keys, _) = target.encode_with(Encoder::Search, &random_keys(rng, F32, shape), format, place)?;
        let mut turned = HostTensor::new(F32, shape, place);
        turned.fill(|index| narrow(&rotary.turn(&keys.rows().decode(index), -50)));
        for encoder in [Encoder::Search, Encoder::Nearest] {
            let (after, _) = shifted_with(encoder, target, &keys, rotary, &[-50; 100], &Slots::All)?;
            let (expected, _) = target.encode_with(encoder, &turned, format, place)?;
            // The turn is rounded otherwise here, which can change a code or a norm.
            let differing = keys.indices().filter(|&index| after.row(index) != expected.row(index)).count();
            target
                .expect(differing <= 4, format_args!("{encoder:?} {format} x{dim}: {differing} rows differ"));
        }
    }
    Ok(())
}

/// Relative errors against the exact keys at their last position.
struct Drift {
    error: f64,
    /// If the reference does the same shifts, and if it writes the keys straight at that position.
    of_the_reference: f64,
    of_the_format: f64,
}

impl Drift {
    /// Writes keys at `position`, and shifts them by -50 some times.
    fn measure(target: &Target, format: Format, position: i32, shifts: i32) -> Outcome<Self> {
        const KEYS: usize = 256;
        let rng = &mut Rng::with_seed(7);
        let heads: Vec<_> = (0..KEYS).map(|_| reference::widen(&noise(rng, 128, 1.0))).collect();
        let mut keys = HostTensor::new(format, [1, KEYS, 1, 128], Placement::default());
        keys.fill(|[_, key, _]| narrow(&WHOLE_HEAD.turn(&heads[key], position)));
        let mut by_reference = keys.values();
        for _ in 0..shifts {
            (keys, _) = shifted(target, &keys, WHOLE_HEAD, &[-50; KEYS], &Slots::All)?;
            by_reference = by_reference
                .chunks(128)
                .flat_map(|head| stored(format, &WHOLE_HEAD.turn(head, -50)))
                .collect();
        }
        let exact: Vec<_> =
            heads.iter().flat_map(|head| WHOLE_HEAD.turn(head, position - 50 * shifts)).collect();
        let [error, of_the_reference, of_the_format] = [keys.values(), by_reference, stored(format, &exact)]
            .map(|values| relative_error(&values, &exact));
        Ok(Self { error, of_the_reference, of_the_format })
    }
}

/// The key is rounded twice, and the two errors add in squares.
fn key_reaches_its_new_position(target: &Target) -> Outcome {
    for format in Format::ALL {
        let Drift { error, of_the_format, .. } = Drift::measure(target, format, 100, 1)?;
        let limit = 1.5 * of_the_format + ARITHMETIC_ERROR;
        target.expect(error <= limit, format_args!("{format}: error {error:.2e} is within {limit:.2e}"));
    }
    Ok(())
}

/// These errors are not independent: a slow pair's turn can be rounded away every time. So the bound is the
/// drift that the format has with exact arithmetic.
fn drift_over_twenty_shifts(target: &Target) -> Outcome {
    for format in Format::ALL {
        let Drift { error, of_the_reference, .. } = Drift::measure(target, format, 1100, 20)?;
        let limit = 1.05 * of_the_reference + 20.0 * ARITHMETIC_ERROR;
        target.expect(error <= limit, format_args!("{format}: error {error:.2e} is within {limit:.2e}"));
    }
    Ok(())
}
