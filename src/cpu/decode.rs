//! Expands stored bytes to f32. Turbo values stay in the rotated basis.

use bytemuck::{cast, cast_slice_mut};

use super::rotation::Block;
use super::simd::{LANES, Simd};
use crate::Format;
use crate::spec::turbo::BLOCK;

/// Expands whole blocks into the start of `values`.
#[inline(always)]
pub fn decode<S: Simd>(simd: S, format: Format, bytes: &[u8], values: &mut [f32]) {
    match format {
        Format::F32 => cast_slice_mut(values)[..bytes.len()].copy_from_slice(bytes),
        Format::F16 => decode_f16(simd, bytes, values),
        Format::Bf16 => {
            for (value, &half) in values.iter_mut().zip(bytes.as_chunks().0) {
                *value = f32::from_bits(u32::from(u16::from_le_bytes(half)) << 16);
            }
        }
        Format::Q8_0 => {
            for (block, values) in blocks::<{ Format::Q8_0.block_bytes() }, 32>(bytes, values) {
                scale_integers(simd, array(block, 0), &array(block, 2), values);
            }
        }
        Format::Q4_0 => {
            for (block, values) in blocks::<{ Format::Q4_0.block_bytes() }, 32>(bytes, values) {
                let mut integers = [0; 32];
                for (index, byte) in block[2..].iter().enumerate() {
                    integers[index] = (byte & 15).wrapping_sub(8);
                    integers[index + 16] = (byte >> 4).wrapping_sub(8);
                }
                scale_integers(simd, array(block, 0), &integers, values);
            }
        }
        Format::Turbo2 => {
            for (block, values) in blocks::<{ Format::Turbo2.block_bytes() }, BLOCK>(bytes, values) {
                let table = scale_table(simd, const { table(Format::Turbo2) }, block);
                for (index, lanes) in values.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let low = u16::from_le_bytes(array(block, 2 + 2 * index));
                    *lanes = cast(simd.look_up_pairs(table, low, None));
                }
            }
        }
        Format::Turbo3 => {
            for (block, values) in blocks::<{ Format::Turbo3.block_bytes() }, BLOCK>(bytes, values) {
                let table = scale_table(simd, const { table(Format::Turbo3) }, block);
                for (index, lanes) in values.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let low = u16::from_le_bytes(array(block, 2 + 2 * index));
                    *lanes = cast(simd.look_up_pairs(table, low, Some(block[2 + BLOCK / 4 + index])));
                }
            }
        }
        Format::Turbo4 => {
            for (block, values) in blocks::<{ Format::Turbo4.block_bytes() }, BLOCK>(bytes, values) {
                let table = scale_table(simd, const { table(Format::Turbo4) }, block);
                for (index, lanes) in values.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let codes = u32::from_le_bytes(array(block, 2 + 4 * index));
                    *lanes = cast(simd.look_up_nibbles(table, codes));
                }
            }
        }
    }
}

/// A run of at most 128 values, with zeros past its end.
#[inline(always)]
pub fn decode_run<S: Simd>(simd: S, format: Format, bytes: &[u8]) -> Block {
    let mut values = [0.0; BLOCK];
    decode(simd, format, bytes, &mut values);
    values
}

#[inline(always)]
fn blocks<'a, const BYTES: usize, const VALUES: usize>(
    bytes: &'a [u8],
    values: &'a mut [f32],
) -> impl Iterator<Item = (&'a [u8; BYTES], &'a mut [f32; VALUES])> {
    bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0)
}

#[inline(always)]
fn array<const LEN: usize>(bytes: &[u8], start: usize) -> [u8; LEN] {
    bytes[start..start + LEN].as_chunks().0[0]
}

#[inline(always)]
fn decode_f16<S: Simd>(simd: S, bytes: &[u8], values: &mut [f32]) {
    for (&halves, lanes) in blocks::<{ 2 * LANES }, LANES>(bytes, values) {
        *lanes = cast(simd.widen_f16(halves));
    }
    let (whole, rest) = bytes.as_chunks::<{ 2 * LANES }>();
    for (index, &half) in rest.as_chunks().0.iter().enumerate() {
        values[whole.len() * LANES + index] = cast::<_, [f32; LANES]>(simd.splat_f16(half))[0];
    }
}

#[inline(always)]
fn scale_integers<S: Simd>(simd: S, scale: [u8; 2], integers: &[u8; 32], values: &mut [f32; 32]) {
    let scale = simd.splat_f16(scale);
    for (&integers, lanes) in blocks::<LANES, LANES>(integers, values) {
        *lanes = cast(simd.mul(simd.widen_i8(integers), scale));
    }
}

/// A format's centroids, laid out for [`Simd::look_up_pairs`] or [`Simd::look_up_nibbles`].
const fn table(format: Format) -> [f32; 2 * LANES] {
    let codebook = format.codebook().expect("a turbo format");
    let mut table = [0.0; 2 * LANES];
    let mut entry = 0;
    while entry < table.len() {
        let code = if codebook.bits == 4 { entry } else { entry / LANES * 4 + entry % 4 };
        table[entry] = codebook.centroid(code % codebook.levels());
        entry += 1;
    }
    table
}

#[inline(always)]
fn scale_table<S: Simd>(simd: S, table: [f32; 2 * LANES], block: &[u8]) -> [S::Vector; 2] {
    let ([lower, upper], norm): ([S::Vector; 2], _) = (cast(table), simd.splat_f16(array(block, 0)));
    [simd.mul(lower, norm), simd.mul(upper, norm)]
}
