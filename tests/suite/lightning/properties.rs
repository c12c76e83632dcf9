//! Random calls that mix every option. A failure prints its case, which follows from the seed.

use fastrand::Rng;
use turbo_fattn::Format;

use super::case::{Case, DIMS, States};
use super::judge::check;
use super::problem::Problem;
use crate::harness::{Outcome, Suite, Target, UNFORCED};
use crate::properties::{one_in, pick, random_placement};

pub fn register(suite: &mut Suite) {
    tests!(suite, UNFORCED, [random_calls, repeats_give_the_same_bits, neighbours_make_no_difference]);
}

fn random_case(seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let (count, longest) = (rng.usize(1..6), pick(rng, &[4, 40, 150, 400]));
    let lengths: Vec<_> = (0..count).map(|_| rng.usize(..longest)).collect();
    let mut case = Case {
        format: pick(rng, &[Format::F16, Format::Bf16]),
        dims: pick(rng, &DIMS),
        rates: (0..rng.usize(1..4)).map(|_| pick(rng, &[0.0, 0.01, 0.3, 8.0]) * rng.f32()).collect(),
        states: pick(rng, &States::ALL),
        scale: one_in(rng, 3).then(|| pick(rng, &[1.0, -0.01])),
        sizes: [1.0, 1.0, 1.0, pick(rng, &[0.1, 1.0, 20.0])],
        places: [(); 4].map(|()| random_placement(rng, 16)),
        pool_gaps: [(); 2].map(|()| pick(rng, &[0, 0, 16, 80])),
        seed,
        ..Case::batch(count, lengths[0])
    };
    if !one_in(rng, 3) {
        (case.lengths, case.padding) = (lengths, Some([(); 2].map(|()| pick(rng, &[0, 0, 1, 70]))));
    }
    if case.states != States::None && rng.bool() {
        let mut slots: Vec<_> = (-1..=count as i32).collect();
        rng.shuffle(&mut slots);
        case = case.in_slots(count + 1, &slots[..count]);
    }
    case.settings.splits = rng.bool().then(|| rng.usize(1..12));
    if case.padding.is_some() && rng.bool() { case.crowded() } else { case }
}

fn random_calls(target: &Target) -> Outcome {
    (0..150).for_each(|seed| check(target, &random_case(seed)));
    Ok(())
}

fn repeats_give_the_same_bits(target: &Target) -> Outcome {
    for case in (1000..1015).flat_map(|seed| random_case(seed).on_each_kernel(target)) {
        let problem = Problem::new(&case);
        let is_same = problem.check(target) == Some(problem.run(&target.stream)?.0);
        target.expect(is_same, format_args!("{case:?} repeats its bits"));
    }
    Ok(())
}

/// Chunks are copied whole, with the next sequence's first tokens in them.
fn neighbours_make_no_difference(target: &Target) -> Outcome {
    for case in Case::ragged(&[70, 30, 5]).on_each_kernel(target) {
        let mut problem = Problem::new(&case);
        let (clean, _) = problem.run(&target.stream)?;
        for input in &mut problem.inputs {
            (0..3)
                .flat_map(|head| case.rows(1, head))
                .for_each(|row| input.set_row(row, &[f32::NAN, f32::INFINITY]));
        }
        let (spoilt, _) = problem.run(&target.stream)?;
        for (sequence, head) in case.heads() {
            let is_same = case.rows(sequence, head).all(|row| spoilt.out.row(row) == clean.out.row(row))
                && (0..128).all(|row| {
                    spoilt.pool.row([sequence, head, row]) == clean.pool.row([sequence, head, row])
                });
            target
                .expect(is_same == (sequence != 1), format_args!("sequence {sequence} has only its own NaN"));
        }
    }
    Ok(())
}
