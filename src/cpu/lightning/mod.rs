//! Lightning attention. A task has some rows of one head's states, and takes its sequences in turn.

mod rows;

use std::ops::Range;

use super::memory::{row_address, slice_mut, words};
use super::simd::Simd;
use super::status::Status;
use super::threads::{for_each_task, threads};
use crate::ops::CheckedLightning;
use crate::status::{LENGTH_OUT_OF_RANGE, RATE_OUT_OF_RANGE, ROW_OUT_OF_RANGE};
use rows::{ROWS, StateRows};

/// Values of a state that take a nanosecond to advance by a token.
const VALUES_PER_NANOSECOND: usize = 8;
/// Reading and writing a state takes as long as this many tokens.
const STATE_TOKENS: usize = 4;

/// The part of a sequence that a task has.
struct Piece {
    batch: usize,
    tokens: Range<usize>,
    head: usize,
    first_row: usize,
}

/// # Safety
/// As for [`Queue::lightning`](crate::backend::Queue::lightning).
pub unsafe fn run<S: Simd>(simd: S, problem: &CheckedLightning) {
    // SAFETY: they are admitted inputs.
    let (starts, slots, rates) = unsafe {
        let list = |view| Option::map(view, |view| words::<i32>(view, 0));
        (list(problem.starts.as_ref()), list(problem.slots.as_ref()), words::<f32>(&problem.rates, 0))
    };
    let (heads, slices) = (problem.heads(), problem.v.layout.dim() / ROWS);
    // No two tasks may write one byte, whatever the lists hold. So sequences are shared out by slot, and only if
    // their tokens are apart.
    let are_apart = starts.is_none_or(<[i32]>::is_sorted);
    let owners = if are_apart { (8 * threads()).div_ceil(heads * slices).min(problem.sequences) } else { 1 };
    let steps = problem.q.layout.rows() + STATE_TOKENS * problem.sequences * heads;
    let status = Status::default();
    for_each_task(
        owners * heads * slices,
        steps * (problem.state_bytes() / 4 / VALUES_PER_NANOSECOND),
        &|task| {
            let (owner, head, first_row) =
                (task / slices / heads, task / slices % heads, task % slices * ROWS);
            for sequence in 0..problem.sequences {
                let slot = slots.map_or(sequence as i32, |slots| slots[sequence]);
                if slot.unsigned_abs() as usize % owners != owner {
                    continue;
                }
                let (batch, tokens, mut faults) = locate(problem, starts, sequence);
                let piece = Piece { batch, tokens, head, first_row };
                let slot =
                    usize::try_from(slot).ok().filter(|_| !piece.tokens.is_empty() || problem.moves_states());
                if let Some(slot) = slot {
                    faults |= if slot < problem.slot_count() { 0 } else { ROW_OUT_OF_RANGE };
                    faults |= if rates[head] >= 0.0 { 0 } else { RATE_OUT_OF_RANGE };
                }
                status.set(faults);
                // SAFETY: the operands are admitted, the piece and its slot lie in them, and no other task has either.
                unsafe {
                    match slot.filter(|_| faults == 0) {
                        Some(slot) => simd.vectorize(
                            #[inline(always)]
                            || StateRows::advance(simd, problem, &piece, slot, rates[head]),
                        ),
                        None => piece.decline(problem, faults),
                    }
                }
            }
        },
    );
    // SAFETY: it is an admitted output.
    unsafe { status.report(problem.status.as_ref()) };
}

/// A sequence's batch entry, those of its tokens that exist, and the fault if not all do.
fn locate(problem: &CheckedLightning, starts: Option<&[i32]>, sequence: usize) -> (usize, Range<usize>, u32) {
    let tokens = problem.q.layout.tokens();
    let Some(starts) = starts else { return (sequence, 0..tokens, 0) };
    let given = [starts[sequence], starts[sequence + 1]];
    let start = given[0].clamp(0, tokens as i32);
    let end = given[1].clamp(start, tokens as i32);
    (0, start as usize..end as usize, if [start, end] == given { 0 } else { LENGTH_OUT_OF_RANGE })
}

impl Piece {
    /// # Safety
    /// The output must be admitted and have this token, and nothing else may access the piece's part of it.
    #[inline(always)]
    unsafe fn output<'a>(&self, problem: &CheckedLightning, token: usize) -> &'a mut [u16] {
        let row = row_address(&problem.out, [self.batch, token, self.head]);
        // SAFETY: the caller vouches for it.
        unsafe { slice_mut(row + 2 * self.first_row, ROWS) }
    }

    /// Gives zeros, or NaN after a fault.
    ///
    /// # Safety
    /// As for [`output`](Self::output), for each of the piece's tokens.
    unsafe fn decline(&self, problem: &CheckedLightning, faults: u32) {
        const NAN_IN_BOTH_FORMATS: u16 = 0x7fff;
        for token in self.tokens.clone() {
            // SAFETY: the caller vouches for it.
            unsafe { self.output(problem, token) }.fill(if faults == 0 { 0 } else { NAN_IN_BOTH_FORMATS });
        }
    }
}
