//! `exp` and `tanh` without branches or calls, so that loops over them vectorise. Both pass NaN through.

use std::f32::consts::LOG2_E;

use super::simd::Simd;

/// Adding this rounds a small number to a whole one, which lands in the low bits of the sum.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// `ln 2` in two parts. The first has so few bits that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// Below this, `exp` leaves the normal numbers.
const UNDERFLOW: f32 = -87.0;

/// `(power, excess)` with `exp(x) = power * (1 + excess)`, for `|x| <= 87`.
#[inline(always)]
fn exp_parts<S: Simd>(x: f32) -> (f32, f32) {
    let rounded = S::scalar_mul_add(x, LOG2_E, ROUNDER);
    let exponent = rounded - ROUNDER;
    let rest = S::scalar_mul_add(exponent, -LN_2_LOW, S::scalar_mul_add(exponent, -LN_2_HIGH, x));
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5] {
        series = S::scalar_mul_add(series, rest, coefficient);
    }
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    (power, S::scalar_mul_add(series * rest, rest, rest))
}

/// For `x <= 0`.
#[inline(always)]
pub fn exp<S: Simd>(x: f32) -> f32 {
    let (power, excess) = exp_parts::<S>(x);
    if x < UNDERFLOW { 0.0 } else { S::scalar_mul_add(power, excess, power) }
}

/// Keeps its relative accuracy near zero, where a soft cap magnifies it.
#[inline(always)]
pub fn tanh<S: Simd>(x: f32) -> f32 {
    let (power, excess) = exp_parts::<S>((2.0 * x).clamp(-40.0, 40.0));
    let exp_minus_one = S::scalar_mul_add(power, excess, power - 1.0);
    exp_minus_one / (exp_minus_one + 2.0)
}
