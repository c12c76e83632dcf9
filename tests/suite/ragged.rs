//! Batches in which each sequence has its own number of queries.

use crate::harness::{Batch, Case, Outcome, PATHS, Pages, Suite, Target};
use crate::sequences::{addressings, small_case};

pub fn register(suite: &mut Suite) {
    tests!(suite, PATHS, [decode_and_prefill_mixed, group_sizes, one_query_each, no_queries_at_all]);
    tests!(suite, PATHS, [most_queries_is_only_a_hint, many_sequences]);
}

fn decode_and_prefill_mixed(target: &Target) -> Outcome {
    let sequences =
        [(0, 0), (1, 300), (200, 329), (1, 17), (0, 50), (0, 0), (65, 65), (2, 0), (5, 3), (0, 8)];
    for (turn, pages) in addressings().into_iter().enumerate() {
        let dim = [128, 128, 256, 64][turn];
        let batch = Batch::ragged(&small_case(target, turn).dims(dim, dim), &sequences);
        target.check_batch(&batch.padding([[0, 0], [3, 0], [0, 70], [67, 1]][turn]).paged(pages));
    }
    Ok(())
}

/// A sequence's columns then end at any place in a tile.
fn group_sizes(target: &Target) -> Outcome {
    for (turn, group) in [1, 3, 4, 7, 8, 16].into_iter().enumerate() {
        let case = Case { kv_heads: 1 + turn % 3, group, ..small_case(target, turn) };
        for sequences in [[(1, 70), (2, 17), (1, 1), (2, 64)], [(9, 40), (1, 129), (17, 17), (8, 15)]] {
            target.check_batch(&Batch::ragged(&case, &sequences).paged(Pages::of(16)));
        }
    }
    Ok(())
}

fn one_query_each(target: &Target) -> Outcome {
    for (turn, pages) in addressings().into_iter().enumerate() {
        let batch = Batch::ragged(&small_case(target, turn), &[(1, 63), (1, 550), (0, 20), (1, 0), (1, 128)]);
        target.check_batch(&Batch { reports: turn % 2 == 0, ..batch }.padding([0, turn]).paged(pages));
    }
    Ok(())
}

fn no_queries_at_all(target: &Target) -> Outcome {
    for splits in [None, Some(2)] {
        let batch = Batch::ragged(&Case { splits, ..small_case(target, 0) }, &[(0, 40), (0, 0)]);
        target.check_batch(&batch.padding([2, 3]).paged(Pages::of(16)));
    }
    Ok(())
}

fn most_queries_is_only_a_hint(target: &Target) -> Outcome {
    for (turn, most_queries) in [1, 4, 40, 1000].into_iter().enumerate() {
        for splits in [None, Some(2)] {
            let case = Case { splits, ..small_case(target, turn) };
            let batch = Batch::ragged(&case, &[(1, 100), (90, 140), (3, 20)]);
            target.check_batch(&batch.most_queries(most_queries).paged(Pages::of(16)));
        }
    }
    Ok(())
}

fn many_sequences(target: &Target) -> Outcome {
    let mut sequences: Vec<_> = (0..1100).map(|sequence| (sequence % 3, sequence * 5 % 7)).collect();
    sequences[1050] = (20, 300);
    let batch = Batch::ragged(&small_case(target, 0).dims(64, 64), &sequences);
    target.check_batch(&batch.padding([1, 1]).paged(Pages::of(8)));
    Ok(())
}
