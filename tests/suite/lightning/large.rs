//! Offsets past 32 bits, more blocks than a grid's second axis holds, and long sums.

use turbo_fattn::{Buffer, Format, Layout};

use super::case::{Case, DIMS, States};
use super::judge::check;
use super::problem::Problem;
use crate::harness::{DeviceTensor, Outcome, Suite, Target, UNFORCED};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        UNFORCED,
        [slot_4096_with_32_heads, rows_past_4_gib, more_than_65535_heads, long_sums_do_not_drift]
    );
}

/// That slot starts at value 2^31.
fn slot_4096_with_32_heads(target: &Target) -> Outcome {
    let case = Case { rates: vec![0.02; 32], ..Case::batch(1, 70) }.in_slots(1, &[0]).split(2);
    let layout = Layout::packed(Format::F32, [4097, 32, 128, 128]);
    let (stream, offset) = (&target.stream, 4096 * layout.strides[0]);
    for case in case.on_each_kernel(target) {
        let problem = Problem::new(&case);
        let (mut staged, mut results) = (problem.stage(stream)?, problem.before());
        staged.pool = DeviceTensor { buffer: Buffer::zeroed(stream, layout.bytes())?, offset: 0, layout };
        staged.pool.buffer.write(offset, &problem.initial.bytes)?;
        staged.inputs.slots.write(0, &[4096])?;
        staged.launch(stream)?;
        staged.pool.buffer.read(offset, &mut results.pool.bytes)?;
        (results.out, results.status) = (staged.out.download()?, staged.status.bits()?);
        target.note(&staged.plan, problem.judge(&results, target.path));
    }
    Ok(())
}

/// The tokens of V and of the output are far apart.
fn rows_past_4_gib(target: &Target) -> Outcome {
    const TOKENS: usize = 70;
    const STRIDE: usize = 64 << 20;
    let stream = &target.stream;
    for case in (Case { rates: vec![0.02], ..Case::batch(1, TOKENS) }).on_each_kernel(target) {
        let problem = Problem::new(&case);
        let (mut staged, mut results) = (problem.stage(stream)?, problem.before());
        let layout = Layout { strides: [0, STRIDE, 0], ..staged.out.layout };
        let wide = || {
            Buffer::zeroed(stream, layout.bytes()).map(|buffer| DeviceTensor { buffer, offset: 0, layout })
        };
        (staged.inputs.rows[2], staged.out) = (wide()?, wide()?);
        for token in 0..TOKENS {
            staged.inputs.rows[2].buffer.write(token * STRIDE, problem.inputs[2].row([0, token, 0]))?;
        }
        staged.launch(stream)?;
        for token in 0..TOKENS {
            staged.out.buffer.read(token * STRIDE, results.out.row_mut([0, token, 0]))?;
        }
        results.pool = staged.pool.download()?;
        target.note(&staged.plan, problem.judge(&results, target.path));
    }
    Ok(())
}

fn more_than_65535_heads(target: &Target) -> Outcome {
    const SEQUENCES: usize = 2100;
    let case = Case { dims: DIMS[1], rates: vec![0.1; 32], ..Case::batch(SEQUENCES, 1) };
    let shared: Vec<_> = (0..SEQUENCES as i32).map(|sequence| sequence % 3).collect();
    check(target, &Case { states: States::Initial, ..case.clone() }.in_slots(3, &shared));
    let last_three: Vec<_> = (0..SEQUENCES as i32).map(|sequence| sequence + 3 - SEQUENCES as i32).collect();
    check(target, &case.in_slots(3, &last_three));
    Ok(())
}

/// With a mean, every term has the same sign, so roundings towards zero would add up. The state passes f16's range.
fn long_sums_do_not_drift(target: &Target) -> Outcome {
    let case = Case { format: Format::F16, dims: DIMS[1], rates: vec![0.0], ..Case::batch(1, 100_000) };
    check(target, &Case { mean: 1.0, scale: Some(1e-4), ..case }.split(1));
    Ok(())
}
