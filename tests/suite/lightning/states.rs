//! The state pool: which slots a call touches, what bad values on the device do, and prefill into decode.

use turbo_fattn::status::LENGTH_OUT_OF_RANGE;

use super::PLANNED;
use super::case::{Case, DIMS, States};
use super::judge::check;
use super::problem::Problem;
use crate::harness::{Outcome, Suite, Target, UNFORCED};

pub fn register(suite: &mut Suite) {
    tests!(suite, PLANNED, [prefill_hands_its_state_to_decode, large_numbers_of_decode_steps_do_not_drift]);
    tests!(suite, UNFORCED, [only_the_named_slots_change, slots_out_of_range, negative_rates]);
    tests!(suite, UNFORCED, [starts_out_of_range, padded_starts, shared_slots_stay_inside_the_pool]);
}

/// Runs `whole` in calls that each take the next tokens of each sequence. The pool stays on the device, and
/// nothing else touches it. The results are judged as those of one call.
fn check_in_steps(target: &Target, whole: &Case, steps: &[Vec<usize>]) -> Outcome {
    let (stream, problem) = (&target.stream, Problem::new(whole));
    let mut results = problem.before();
    let (mut pool, mut done) = (results.pool.upload(stream)?, vec![0; whole.lengths.len()]);
    let mut paths = Vec::new();
    for (index, lengths) in steps.iter().enumerate() {
        let states = if index == 0 { whole.states } else { States::InPlace };
        let most_tokens = lengths.iter().copied().fold(1, usize::max);
        let mut step = Problem::new(&Case { lengths: lengths.clone(), most_tokens, states, ..whole.clone() });
        let pair = |(sequence, head)| {
            step.case.rows(sequence, head).zip(whole.rows(sequence, head).skip(done[sequence]))
        };
        let rows: Vec<_> = whole.heads().flat_map(pair).collect();
        for (part, all) in step.inputs.iter_mut().zip(&problem.inputs) {
            rows.iter().for_each(|&(near, far)| part.row_mut(near).copy_from_slice(all.row(far)));
        }
        let mut staged = step.stage(stream)?;
        staged.pool = pool;
        staged.launch(stream)?;
        let out = staged.out.download()?;
        rows.iter().for_each(|&(near, far)| results.out.row_mut(far).copy_from_slice(out.row(near)));
        done.iter_mut().zip(lengths).for_each(|(done, length)| *done += length);
        results.status |= staged.status.bits()?;
        paths.push(staged.plan.path());
        pool = staged.pool;
    }
    results.pool = pool.download()?;
    target.note(format_args!("{whole:?}"), problem.judge(&results, paths[0]));
    Ok(())
}

fn prefill_hands_its_state_to_decode(target: &Target) -> Outcome {
    let mut steps = vec![vec![1500, 100, 63]];
    steps.extend((1..=8).map(|tokens| vec![tokens, 1, 8 - tokens]));
    steps.extend([vec![1, 70, 0], vec![1, 1, 1]]);
    let lengths = [0, 1, 2].map(|sequence| steps.iter().map(|step| step[sequence]).sum());
    for dims in DIMS {
        let whole = Case { dims, states: States::Final, ..Case::ragged(&lengths) }.in_slots(5, &[4, 0, 2]);
        whole.in_both_formats().iter().try_for_each(|whole| check_in_steps(target, whole, &steps))?;
    }
    Ok(())
}

/// These factors lie half way between two f32 values.
fn large_numbers_of_decode_steps_do_not_drift(target: &Target) -> Outcome {
    const STEPS: usize = 2400;
    let whole = Case { dims: DIMS[1], rates: vec![9.84e-7, 5.99e-6], ..Case::ragged(&[STEPS]) };
    check_in_steps(target, &Case { sizes: [1.0, 1.0, 1.0, 30.0], ..whole }, &vec![vec![1]; STEPS])
}

fn only_the_named_slots_change(target: &Target) -> Outcome {
    for states in &States::ALL[1..] {
        for case in [
            Case::batch(4, 3).in_slots(6, &[2, 0, 5, 1]),
            Case::batch(2, 70).in_slots(5, &[-1, 3]),
            Case::ragged(&[0, 150, 150, 0, 2]).in_slots(4, &[1, i32::MIN, 3, -1, 0]).split(4),
        ] {
            check(target, &Case { states: *states, ..case });
        }
    }
    // A shared prefix is read by many.
    check(target, &Case { states: States::Initial, ..Case::batch(3, 20) }.in_slots(2, &[1, 1, 1]));
    Ok(())
}

fn slots_out_of_range(target: &Target) -> Outcome {
    for states in [States::Initial, States::Final, States::InPlace] {
        let case = Case { states, dims: DIMS[3], ..Case::ragged(&[150, 5, 150]) };
        check(target, &case.clone().in_slots(3, &[3, 1, i32::MAX]).split(4));
        check(target, &case.in_slots(0, &[0, -1, 0]));
    }
    // An empty sequence's slot is not looked at.
    check(target, &Case::ragged(&[0, 5]).in_slots(1, &[99, 0]));
    Ok(())
}

/// Other libraries take the rate's negative, which must not pass for a slow growth.
fn negative_rates(target: &Target) -> Outcome {
    check(target, &Case { rates: vec![-1e-3, 0.5, f32::NAN], ..Case::ragged(&[150, 2]) }.split(3));
    Ok(())
}

fn starts_out_of_range(target: &Target) -> Outcome {
    let case = Case { dims: DIMS[1], ..Case::ragged(&[100, 200, 100]) }.split(6);
    for case in case.on_each_kernel(target) {
        // The sequences at either end leave Q, which has the effects of slots that leave the pool.
        let mut problem = Problem::new(&case);
        problem.starts = vec![-1, 100, 300, 401];
        let (mut results, plan) = problem.run(&target.stream)?;
        target.expect(results.status == LENGTH_OUT_OF_RANGE, "starts outside Q are reported");
        results.status = turbo_fattn::status::ROW_OUT_OF_RANGE;
        let like = Problem { case: case.clone().in_slots(3, &[3, 1, 3]), ..problem.clone() };
        target.note("starts outside Q", like.judge(&results, plan.path()));

        for starts in [[0, 300, 100, 400], [400, 0, 400, 0], [i32::MAX, i32::MIN, 0, i32::MAX]] {
            problem.starts = starts.to_vec();
            let (results, _) = problem.run(&target.stream)?;
            let is_contained = results.status == LENGTH_OUT_OF_RANGE && results.out.guards_are_intact();
            target.expect(is_contained, format_args!("starts {starts:?} are reported and contained"));
        }
    }
    Ok(())
}

/// A graph has room for more sequences than are live, and the rest of `starts` is not kept in order.
fn padded_starts(target: &Target) -> Outcome {
    for count in [8, 70] {
        let mut lengths = vec![150, 400];
        lengths.resize(count, 0);
        for case in (Case { dims: DIMS[1], ..Case::ragged(&lengths) }).split(6).on_each_kernel(target) {
            for (first, padding) in [(3, 0), (3, -1), (count / 2, 0)] {
                let mut problem = Problem::new(&case);
                problem.starts[first..].fill(padding);
                let (mut results, plan) = problem.run(&target.stream)?;
                let status = std::mem::take(&mut results.status);
                target.expect(status == LENGTH_OUT_OF_RANGE, "starts that descend are reported");
                target.note(format_args!("{:?}", problem.starts), problem.judge(&results, plan.path()));
            }
        }
    }
    Ok(())
}

fn shared_slots_stay_inside_the_pool(target: &Target) -> Outcome {
    for case in Case::batch(6, 40).in_slots(3, &[1; 6]).on_each_kernel(target) {
        let problem = Problem::new(&case);
        let (results, _) = problem.run(&target.stream)?;
        let mut others = problem.initial.indices().filter(|index| index[0] != 1);
        target.expect(
            others.all(|row| results.pool.row(row) == problem.initial.row(row)),
            "other slots are untouched",
        );
    }
    Ok(())
}
