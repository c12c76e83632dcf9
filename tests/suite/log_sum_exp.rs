//! The log-sum-exp of calls without sequences. The tests of those check it in every call.

use crate::harness::{Batch, BatchProblem, Case, Mask, Outcome, PATHS, Placement, Suite, Target};
use crate::sequences::small_case;

pub fn register(suite: &mut Suite) {
    tests!(suite, PATHS, [formats_and_splits, options, extreme_sinks, strides, in_parts]);
}

fn check(target: &Target, case: &Case) {
    target.check_batch(&Batch::without_sequences(case));
}

fn formats_and_splits(target: &Target) -> Outcome {
    for (turn, pair) in target.sample_pairs().into_iter().enumerate() {
        let (dim, queries) = ([128, 256, 64][turn % 3], [1, 3, 20, 1][turn % 4]);
        for splits in [Some(1), [None, Some(7)][turn % 2]] {
            check(
                target,
                &Case { batch: 2, queries, keys: 140, group: 2, splits, ..Case::new(pair) }.dims(dim, dim),
            );
        }
    }
    Ok(())
}

fn options(target: &Target) -> Outcome {
    for splits in [1, 3] {
        let base =
            |turn| Case { queries: 5, group: 4, splits: Some(splits), ..small_case(target, turn + splits) };
        check(target, &Case { softcap: 2.0, q_size: 3.0, sinks: true, ..base(0) });
        check(target, &Case { mask: Mask::Holes, max_bias: 8.0, ..base(1) });
        check(target, &Case { scale: Some(-0.1), window: Some(20), ..base(2) });
        for (turn, sinks) in [false, true].into_iter().enumerate() {
            check(target, &Case { first_position: Some(-3), sinks, ..base(turn) });
            check(target, &Case { keys: 0, sinks, ..base(turn) });
            for position in [130, 1 << 25, -(1 << 25)] {
                let first_position = Some(position);
                check(target, &Case { max_bias: 8.0, causal: false, first_position, sinks, ..base(turn) });
            }
        }
    }
    Ok(())
}

/// The mask hides every key from the first query.
fn extreme_sinks(target: &Target) -> Outcome {
    for splits in [1, 3] {
        let case = Case { queries: 2, group: 8, mask: Mask::Biases, sinks: true, ..small_case(target, 0) };
        let mut source =
            BatchProblem::new(target, &Batch::without_sequences(&Case { splits: Some(splits), ..case }));
        source.problem.sinks = Some(vec![f32::NEG_INFINITY, -1000.0, -20.0, 0.0, 5.0, 12.0, 20.0, 1000.0]);
        source.problem.show_only(|[_, query, _], _| query > 0);
        target.check_batch_problem(" with sinks from -inf to 1000", &source);
    }
    Ok(())
}

fn strides(target: &Target) -> Outcome {
    for (turn, (gaps, head_major)) in
        [([0; 3], true), ([5, 1, 2], false), ([1, 3, 0], true)].into_iter().enumerate()
    {
        let log_sum_exp_place = Placement { offset: 1, gaps, head_major }.times(4);
        let remark = format!(" with the log-sum-exp at {log_sum_exp_place:?}");
        for splits in [1, 2] {
            let case =
                Case { batch: 2, queries: 3, kv_heads: 2, splits: Some(splits), ..small_case(target, turn) };
            let batch = Batch { log_sum_exp_place, ..Batch::without_sequences(&case) };
            target.check_batch_problem(&remark, &BatchProblem::new(target, &batch));
        }
    }
    Ok(())
}

fn in_parts(target: &Target) -> Outcome {
    for kilobytes in [1200, 300] {
        let case = Case { batch: 2, queries: 21, keys: 700, kv_heads: 2, ..small_case(target, 0) };
        check(target, &Case { max_bias: 8.0, sinks: true, workspace_limit: Some(kilobytes << 10), ..case });
    }
    Ok(())
}
