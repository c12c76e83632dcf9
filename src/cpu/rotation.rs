//! TurboQuant's rotation of one block.

use crate::spec::turbo::{BLOCK, HADAMARD_SCALE, SIGNS_AFTER, SIGNS_BEFORE};

pub type Block = [f32; BLOCK];

const BEFORE: Block = signs(SIGNS_BEFORE);
pub const AFTER: Block = signs(SIGNS_AFTER);

const fn signs(bits: u128) -> Block {
    let mut signs = [1.0; BLOCK];
    let mut index = 0;
    while index < BLOCK {
        if bits >> index & 1 == 1 {
            signs[index] = -1.0;
        }
        index += 1;
    }
    signs
}

#[inline(always)]
pub fn rotate(block: &mut Block) {
    transform(block, &BEFORE, &AFTER);
}

#[inline(always)]
pub fn unrotate(block: &mut Block) {
    transform(block, &AFTER, &BEFORE);
}

/// For a block with only `values` left in its head. The padding after them would hold quantisation noise.
#[inline(always)]
pub fn unrotate_head(block: &mut Block, values: usize) {
    unrotate(block);
    block[values.min(BLOCK)..].fill(0.0);
}

#[inline(always)]
fn transform(block: &mut Block, first_signs: &Block, last_signs: &Block) {
    for (value, sign) in block.iter_mut().zip(first_signs) {
        *value *= sign;
    }
    let mut other = [0.0; BLOCK];
    for _ in 0..BLOCK.ilog2() / 2 {
        butterflies(block, &mut other);
        butterflies(&other, block);
    }
    butterflies(block, &mut other);
    for index in 0..BLOCK {
        block[index] = other[index] * HADAMARD_SCALE * last_signs[index];
    }
}

/// Pairs neighbours, and moves the lowest bit of each index to the top. Seven passes do the same sums as
/// butterflies of stride 1, 2, ... 64 and restore the order, but each is the same vector loop.
#[inline(always)]
fn butterflies(from: &Block, to: &mut Block) {
    for pair in 0..BLOCK / 2 {
        let (a, b) = (from[2 * pair], from[2 * pair + 1]);
        (to[pair], to[pair + BLOCK / 2]) = (a + b, a - b);
    }
}
