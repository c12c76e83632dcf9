//! Shapes, rates and magnitudes, against the f64 recurrence.

use turbo_fattn::limits::MAX_ROWS;
use turbo_fattn::{Format, Layout, Lightning, MemoryMut, Tensor, TensorMut};

use super::PLANNED;
use super::case::{Case, DIMS, States, refuses_bf16};
use super::judge::check;
use super::problem::Problem;
use crate::harness::{HOST, Outcome, Placement, Suite, Target, UNFORCED};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        UNFORCED,
        [lengths_either_side_of_each_chunk, rates_from_0_to_8_and_beyond, nan_after_the_last_token]
    );
    tests!(
        suite,
        UNFORCED,
        [cut_sequences, sums_outside_the_range_of_f16, strided_and_broadcast_rows, empty_calls]
    );
    tests!(suite, PLANNED, [planned_calls, more_tokens_than_planned_for]);
    tests!(suite, HOST, [sequences_without_tokens_are_not_visited]);
}

/// Tokens are staged in eights, and chunks have 16, 32 or 64. Hopper's ring comes round after 256.
fn lengths_either_side_of_each_chunk(target: &Target) -> Outcome {
    let lengths: Vec<_> =
        [1, 8, 16, 32, 64, 128, 256, 320].into_iter().flat_map(|edge| edge - 1..=edge + 1).collect();
    for dims in DIMS {
        for case in (Case { dims, ..Case::ragged(&lengths) }).in_both_formats() {
            check(target, &case);
            check(target, &case.crowded());
        }
    }
    for tokens in [1, 31, 63, 64, 65, 129] {
        check(target, &Case::batch(2, tokens));
    }
    Ok(())
}

fn rates_from_0_to_8_and_beyond(target: &Target) -> Outcome {
    let rates =
        vec![0.0, -0.0, 1e-6, 0.004, 0.1, 0.49, 0.51, 1.4, 1.5, 3.0, 8.0, 90.0, f32::MAX, f32::INFINITY];
    for states in [States::Final, States::InPlace] {
        for case in (Case { rates: rates.clone(), states, ..Case::ragged(&[1, 200, 2]) }).in_both_formats() {
            check(target, &case);
        }
    }
    Ok(())
}

/// The state shows whether the last chunk decayed by its true length.
fn nan_after_the_last_token(target: &Target) -> Outcome {
    let case = Case { padding: Some([3, 60]), rates: vec![0.0, 0.02, 8.0], ..Case::ragged(&[100]) };
    for case in case.in_both_formats() {
        check(target, &case);
        check(target, &case.split(2));
    }
    Ok(())
}

fn cut_sequences(target: &Target) -> Outcome {
    let case = Case {
        rates: vec![0.0, 0.004, 1.0],
        dims: DIMS[1],
        ..Case::ragged(&[700, 0, 5, 129, 128, 127, 1, 449])
    };
    for splits in [2, 3, 13, 1024] {
        check(target, &case.clone().split(splits));
        check(target, &Case { dims: DIMS[0], ..case.clone() }.split(splits).crowded());
    }
    for (states, dims) in States::ALL.into_iter().zip(DIMS.into_iter().cycle()) {
        check(target, &Case { states, dims, padding: Some([70, 9]), ..case.clone() }.split(13));
        check(target, &Case { states, dims, ..Case::batch(3, 200) }.split(3));
    }
    Ok(())
}

/// Each output fits f16, but the states or the scores on the way to it do not.
fn sums_outside_the_range_of_f16(target: &Target) -> Outcome {
    for (sizes, scale) in [
        ([1e-3, 300.0, 300.0, 1e6], 1e-3),
        ([300.0, 300.0, 1e-2, 1.0], 1e-4),
        ([1e3, 1e-3, 1e-3, 1e-7], 1e2),
        ([1e-3, 1e-3, 1e3, 1e-3], 1e2),
        ([1.0, 0.0, 1.0, 1e9], 1e-9),
    ] {
        let case = Case { sizes, scale: Some(scale), rates: vec![0.0, 0.01], ..Case::batch(1, 150) };
        case.in_both_formats().iter().for_each(|case| check(target, case));
    }
    // Only bf16 holds these inputs.
    if !refuses_bf16(target) {
        check(target, &Case { sizes: [1e8, 1e8, 1e8, 1e16], ..Case::batch(1, 150) });
        check(target, &Case { sizes: [1e-6, 1e-6, 1e-6, 1e-12], ..Case::batch(1, 150) });
    }
    Ok(())
}

fn strided_and_broadcast_rows(target: &Target) -> Outcome {
    let apart = Placement { offset: 16, gaps: [48, 32, 16], head_major: false };
    let by_head = Placement { head_major: true, ..Placement::default() };
    for places in [[apart, by_head, apart, by_head], [by_head, apart, by_head, apart]] {
        check(target, &Case { places, pool_gaps: [32, 16], ..Case::batch(2, 70) }.split(2));
    }
    for axis in 0..3 {
        for case in (Case { format: Format::F16, ..Case::batch(2, 70) }).on_each_kernel(target) {
            let mut problem = Problem::new(&case);
            problem.inputs[1].layout.strides[axis] = 0;
            problem.check(target);
        }
    }
    Ok(())
}

fn empty_calls(target: &Target) -> Outcome {
    let no_heads = Case { rates: vec![], ..Case::batch(2, 20) };
    for case in [Case::batch(0, 0), Case::batch(2, 0), Case::ragged(&[]), Case::ragged(&[0, 0]), no_heads] {
        for states in States::ALL {
            check(target, &Case { states, ..case.clone() });
            check(target, &Case { states, ..case.clone() }.split(2));
        }
    }
    Ok(())
}

/// Visiting them would take seconds a call, so that this test would not end.
fn sequences_without_tokens_are_not_visited(target: &Target) -> Outcome {
    let layout = Layout::packed(Format::F16, [MAX_ROWS, 0, 1, 64]);
    let (rows, rates) = (Tensor::placeholder(layout), [0.1f32]);
    for _ in 0..10_000 {
        let out = TensorMut::new(MemoryMut::none(), layout);
        let call = Lightning::new(rows, rows, rows, &rates[..]);
        target.note("an empty call", call.run(&target.stream, out, MemoryMut::none()));
    }
    Ok(())
}

/// Decode, prefill with a block for each head or two, and long sequences that the planner cuts.
fn planned_calls(target: &Target) -> Outcome {
    let many = Case { rates: vec![0.01; 20], ..Case::batch(9, 20) };
    let uneven = Case { rates: vec![0.0, 0.002], ..Case::ragged(&[3, 2500, 1, 900, 1700]) };
    for case in (1..=9).map(|tokens| Case::batch(2, tokens)).chain([many, Case::batch(1, 2100), uneven]) {
        for case in case.in_both_formats() {
            Problem::new(&case).check(target);
        }
    }
    Ok(())
}

fn more_tokens_than_planned_for(target: &Target) -> Outcome {
    for most_tokens in [1, 20, 1500] {
        Problem::new(&Case { most_tokens, dims: DIMS[1], ..Case::ragged(&[1, 3000, 9]) }).check(target);
    }
    Ok(())
}
