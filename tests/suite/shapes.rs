//! Counts of keys, queries, heads and splits, on each side of every tile boundary.

use turbo_fattn::limits::MAX_SPLITS;

use crate::harness::{Case, Mask, Outcome, PATHS, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        PATHS,
        [key_counts, query_counts, group_sizes, head_counts, batches, forced_splits, empty_calls]
    );
}

fn key_counts(target: &Target) -> Outcome {
    let boundaries = [1, 8, 16, 32, 64, 128, 256, 512].into_iter().flat_map(|keys| keys - 1..=keys + 1);
    for keys in boundaries {
        for pair in target.main_pairs() {
            target.check(&Case { keys, ..Case::new(pair) });
            target.check(&Case { keys, kv_heads: 1, splits: Some(1), mask: Mask::Biases, ..Case::new(pair) });
        }
    }
    Ok(())
}

fn query_counts(target: &Target) -> Outcome {
    let pairs = target.sample_pairs();
    for queries in (1..=33).chain([63, 64, 65, 130]) {
        let case = Case { queries, kv_heads: 1, causal: true, ..Case::new(pairs[0]) };
        let dim = [64, 128, 256][queries % 3];
        let other = Case::new(pairs[queries % pairs.len()]).dims(dim, dim);
        target.check(&case);
        target.check(&Case { queries, group: 1 + queries % 4, keys: 50, mask: Mask::Holes, ..other });
    }
    Ok(())
}

fn group_sizes(target: &Target) -> Outcome {
    for (turn, group) in [1, 2, 3, 5, 6, 7, 8, 9, 12, 16, 17, 32, 71, 128].into_iter().enumerate() {
        let pairs = target.main_pairs();
        for (queries, dim) in [(1, 128), (3, 128), (1, 256)] {
            let case =
                Case { group, queries, keys: 35, causal: true, ..Case::new(pairs[turn % pairs.len()]) };
            target.check(&case.dims(dim, dim));
        }
    }
    Ok(())
}

fn head_counts(target: &Target) -> Outcome {
    for kv_heads in [1, 3, 4, 5, 8, 10, 17, 32] {
        for pair in target.main_pairs() {
            target.check(&Case { kv_heads, group: 2, ..Case::new(pair) });
        }
    }
    Ok(())
}

fn batches(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        for (batch, keys) in [(2, 77), (7, 33), (150, 5)] {
            target.check(&Case { batch, keys, group: 2, ..Case::new(pair) });
        }
    }
    Ok(())
}

/// Some of these leave splits with no keys.
fn forced_splits(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        for splits in [1, 2, 3, 7, 32, 33, 100] {
            for keys in [0, 5, 600] {
                target.check(&Case { keys, batch: 2, kv_heads: 1, splits: Some(splits), ..Case::new(pair) });
            }
        }
        target.check(&Case { keys: 1100, kv_heads: 1, splits: Some(MAX_SPLITS), ..Case::new(pair) });
        target.check(&Case { keys: 200, queries: 5, splits: Some(5), ..Case::new(pair) }.dims(256, 256));
    }
    Ok(())
}

fn empty_calls(target: &Target) -> Outcome {
    let base = Case::new(target.main_pairs()[0]);
    target.check(&Case { queries: 0, ..base.clone() });
    target.check(&Case { batch: 0, ..base.clone() });
    target.check(&Case { keys: 0, queries: 3, sinks: true, causal: true, ..base });
    Ok(())
}
