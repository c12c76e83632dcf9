//! Stores f32 values in each format.
//!
//! The GPU gives the same bits, so the order of the arithmetic is fixed and none of it is fused.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::rotation::{Block, rotate};
use super::search::{Levels, largest_magnitude, length};
use crate::Format;
use crate::ops::CodeSearch;
use crate::spec::turbo::{BLOCK, ZERO_LENGTH};
use crate::status::{NON_FINITE, SATURATED};

/// The scale of a block that held a NaN or an infinity.
const NAN_SCALE: u16 = 0x7fff;

/// A turbo block with a value above the first is shrunk to the second, lest its squares overflow.
const HUGE: f32 = (1u64 << 40) as f32;
const SHRUNK: f32 = (1u64 << 30) as f32;

/// Fills `bytes` from the start of `values`, which it may change, and returns status bits.
#[inline(always)]
pub fn encode_run(
    format: Format,
    values: &mut Block,
    saturate: bool,
    search: CodeSearch,
    bytes: &mut [u8],
) -> u32 {
    match format {
        Format::F32 | Format::F16 | Format::Bf16 => encode_plain(format, values, saturate, bytes),
        Format::Q8_0 | Format::Q4_0 => {
            let mut status = 0;
            for (block, values) in bytes.chunks_exact_mut(format.block_bytes()).zip(values.as_chunks().0) {
                status |= encode_ggml(format, values, block);
            }
            status
        }
        Format::Turbo2 => encode_turbo(const { &Levels::<2>::new(Format::Turbo2) }, search, values, bytes),
        Format::Turbo3 => encode_turbo(const { &Levels::<4>::new(Format::Turbo3) }, search, values, bytes),
        Format::Turbo4 => encode_turbo(const { &Levels::<8>::new(Format::Turbo4) }, search, values, bytes),
    }
}

#[inline(always)]
pub fn encode_plain(format: Format, values: &mut Block, saturate: bool, bytes: &mut [u8]) -> u32 {
    let (limit, values) = match format {
        Format::F16 => (f16::MAX.to_f32_const(), &mut values[..bytes.len() / 2]),
        Format::Bf16 => (bf16::MAX.to_f32_const(), &mut values[..bytes.len() / 2]),
        _ => (f32::MAX, &mut values[..bytes.len() / 4]),
    };
    let (mut status, largest) = (0, largest_magnitude(values));
    if largest.is_nan() || largest > limit {
        for value in values.iter_mut() {
            if !value.is_finite() {
                status |= NON_FINITE;
            } else if saturate && value.abs() > limit {
                *value = limit.copysign(*value);
                status |= SATURATED;
            }
        }
    }
    match format {
        Format::F16 => cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(values),
        Format::Bf16 => cast_slice_mut::<_, bf16>(bytes).convert_from_f32_slice(values),
        _ => bytes.copy_from_slice(cast_slice(values)),
    }
    status
}

#[cold]
fn mark_non_finite(block: &mut [u8]) -> u32 {
    block.fill(0);
    block[..2].copy_from_slice(&NAN_SCALE.to_le_bytes());
    NON_FINITE
}

#[inline(always)]
fn store_scale(scale: f32, block: &mut [u8]) -> u32 {
    let limit = f16::MAX.to_f32_const();
    block[..2].copy_from_slice(&f16::from_f32(scale.clamp(-limit, limit)).to_le_bytes());
    if scale.abs() > limit { SATURATED } else { 0 }
}

/// The low byte of a small whole number. Unlike a saturating cast, this vectorises.
#[inline(always)]
fn low_byte(whole: f32) -> u8 {
    (whole + super::math::ROUNDER).to_bits() as u8
}

#[inline(always)]
fn encode_ggml(format: Format, values: &[f32; 32], block: &mut [u8]) -> u32 {
    let largest = largest_magnitude(values);
    if !largest.is_finite() {
        return mark_non_finite(block);
    }
    let reciprocal = |scale: f32| if (1.0 / scale).is_finite() { 1.0 / scale } else { 0.0 };
    let mut codes = [0; 32];
    if format == Format::Q8_0 {
        let scale = largest / 127.0;
        let inverse = reciprocal(scale);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = low_byte((value * inverse).round());
        }
        block[2..].copy_from_slice(&codes);
        return store_scale(scale, block);
    }
    // As in ggml, a block of zeros takes +0 whatever their signs.
    let extreme = values.iter().find(|&&value| value != 0.0 && value.abs() == largest);
    let scale = extreme.unwrap_or(&0.0) / -8.0;
    let inverse = reciprocal(scale);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = low_byte((value * inverse + 8.5).trunc()).min(15);
    }
    for (index, byte) in block[2..][..16].iter_mut().enumerate() {
        *byte = codes[index] | codes[index + 16] << 4;
    }
    store_scale(scale, block)
}

#[inline(always)]
fn multiply(values: &mut Block, factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[inline(always)]
fn encode_turbo<const HALF: usize>(
    levels: &Levels<HALF>,
    search: CodeSearch,
    values: &mut Block,
    block: &mut [u8],
) -> u32 {
    let largest = largest_magnitude(values);
    if !largest.is_finite() {
        return mark_non_finite(block);
    }
    if largest > HUGE {
        multiply(values, SHRUNK / largest);
    }
    let source_length = length(values);
    multiply(values, if source_length > ZERO_LENGTH { 1.0 / source_length } else { 0.0 });
    rotate(values);

    let mut codes = [0; BLOCK];
    let paired_length = match search {
        CodeSearch::None => None,
        CodeSearch::Gains => {
            multiply(values, levels.best_gain(values, source_length));
            None
        }
        CodeSearch::Pairs => levels.choose_pairs(values, source_length, &mut codes),
    };
    let coded_length = if let Some(length) = paired_length {
        length
    } else {
        for (code, value) in codes.iter_mut().zip(values.iter_mut()) {
            (*code, *value) = levels.nearest(*value);
        }
        length(values)
    };
    match 2 * HALF {
        4 => pack::<2>(&codes, 0, &mut block[2..]),
        8 => {
            pack::<2>(&codes, 0, &mut block[2..]);
            pack::<1>(&codes, 2, &mut block[2 + BLOCK / 4..]);
        }
        _ => pack::<4>(&codes, 0, &mut block[2..]),
    }
    store_scale(source_length / coded_length, block)
}

/// Packs `BITS` bits of each code, from bit `shift` up, into the start of `bytes`.
#[inline(always)]
fn pack<const BITS: usize>(codes: &[u8; BLOCK], shift: usize, bytes: &mut [u8]) {
    for (byte, codes) in bytes[..BLOCK * BITS / 8].iter_mut().zip(codes.chunks_exact(8 / BITS)) {
        let mut packed = 0;
        for (place, code) in codes.iter().enumerate() {
            packed |= (code >> shift & ((1 << BITS) - 1)) << (place * BITS);
        }
        *byte = packed;
    }
}
