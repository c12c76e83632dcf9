//! Graphs, and calls that follow one another on a stream without a wait.

use turbo_fattn::{Graph, Path};

use super::case::{Case, DIMS};
use super::problem::{Problem, Staged};
use crate::harness::child::Child;
use crate::harness::{Outcome, Suite, Target, UNFORCED};

pub fn register(suite: &mut Suite) {
    tests!(suite, &UNFORCED[1..], [first_call_inside_a_capture, replay_with_other_sequences]);
    tests!(suite, UNFORCED, [queued_calls_see_each_others_states]);
}

pub const FIRST_CALL: Child = Child { name: "first-lightning-call", main: capture_first_call };

fn capture(target: &Target, staged: &mut Staged) -> Outcome<Graph> {
    // SAFETY: only an operator is recorded, and each caller keeps `staged` for longer than the graph.
    Ok(unsafe { Graph::capture(&target.stream, || staged.launch(&target.stream))? })
}

fn first_call_inside_a_capture(target: &Target) -> Outcome {
    target.note("a fresh process", FIRST_CALL.spawn(&[&target.path.to_string()], &[]));
    Ok(())
}

fn capture_first_call(arguments: &[String]) -> Outcome {
    let target = Target::new(if arguments == ["mma"] { Path::Mma } else { Path::Vec })?;
    let problem = Problem::new(&Case::batch(1, 200).split(2).on_each_kernel(&target)[0]);
    let mut staged = problem.stage(&target.stream)?;
    let mut graph = capture(&target, &mut staged)?;
    if staged.results()? != problem.before() {
        return Err("the recorded call ran before the graph was launched".into());
    }
    graph.launch()?;
    Ok(problem.judge(&staged.results()?, target.path)?)
}

fn replay_with_other_sequences(target: &Target) -> Outcome {
    const TOKENS: usize = 2600;
    let steps = [([1, 1, 1], [0, 1, 2]), ([300, 0, 2200], [3, 0, 1]), ([2500, 9, 64], [2, -1, 0])];
    let case = Case { dims: DIMS[1], ..Case::ragged(&[]) };
    for case in case.on_each_kernel(target) {
        let problems = steps.map(|(lengths, slots)| {
            let padding = Some([0, TOKENS - lengths.iter().sum::<usize>()]);
            Problem::new(&Case { lengths: lengths.to_vec(), padding, ..case.clone() }.in_slots(4, &slots))
        });
        let mut staged = problems[0].stage(&target.stream)?;
        let mut graph = capture(target, &mut staged)?;
        for (problem, (lengths, slots)) in problems.iter().zip(steps) {
            for (device, host) in staged.inputs.rows.iter_mut().zip(&problem.inputs) {
                device.buffer.write(0, &host.bytes)?;
            }
            staged.inputs.starts.write(0, &problem.starts)?;
            staged.inputs.slots.write(0, &slots)?;
            staged.out.buffer.write(0, &problem.before().out.bytes)?;
            staged.pool.buffer.write(0, &problem.initial.bytes)?;
            graph.launch()?;
            let is_same = problem.check(target) == Some(staged.results()?);
            target.expect(is_same, format_args!("the replay at {lengths:?} has the bits of a direct call"));
        }
    }
    Ok(())
}

/// A kernel may start before the last has ended, and they all share a pool and a workspace.
fn queued_calls_see_each_others_states(target: &Target) -> Outcome {
    for case in
        [Case::batch(2, 1), Case::batch(1, 300).split(4)].iter().flat_map(|case| case.on_each_kernel(target))
    {
        let run = |waits: bool| -> Outcome<_> {
            let mut staged = Problem::new(&case).stage(&target.stream)?;
            for _ in 0..20 {
                staged.launch(&target.stream)?;
                if waits {
                    target.stream.synchronize()?;
                }
            }
            staged.results()
        };
        target.expect(run(false)? == run(true)?, format_args!("{case:?} gives the same bits without waits"));
    }
    Ok(())
}
