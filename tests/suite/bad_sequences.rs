//! A length, page or query start that is out of range in device memory gives NaN and a status bit.

use crate::harness::{Batch, BatchProblem, Case, Outcome, PATHS, Pages, Suite, Target};
use crate::sequences::{addressings, small_case};

pub fn register(suite: &mut Suite) {
    tests!(suite, PATHS, [lengths, pages, pages_at_the_edge_of_a_window, starts, without_a_status]);
}

/// Decode, split decode, prefill and a ragged mix, whose second sequence has 150 keys.
fn batches(target: &Target, turn: usize) -> [Batch; 4] {
    let (case, lengths) = (Case { sinks: turn % 2 == 1, ..small_case(target, turn) }, [40, 150, 77]);
    [
        Batch::new(&case, &lengths),
        Batch::new(&Case { splits: Some(3), queries: 2, ..case.clone() }, &lengths),
        Batch::new(&Case { queries: 40, ..case.clone() }, &lengths),
        Batch::ragged(&case, &[(1, 40), (20, 150), (2, 77)]).padding([1, 1]),
    ]
}

fn lengths(target: &Target) -> Outcome {
    for (turn, bad) in [-1, 161, i32::MAX, i32::MIN].into_iter().enumerate() {
        for (step, batch) in batches(target, turn).into_iter().enumerate() {
            // The cache has room for a length that is one too many.
            let batch =
                Batch { room: 200, most_keys: Some(160), ..batch }.paged(addressings()[(turn + step) % 4]);
            let mut source = BatchProblem::new(target, &batch);
            source.lengths[1] = bad;
            target.check_batch_problem(format_args!(" with length 1 set to {bad}"), &source);
        }
    }
    for pages in [None, Some(Pages::of(16))] {
        let mut source =
            BatchProblem::new(target, &Batch::new(&small_case(target, 0), &[9, 32]).paged(pages));
        source.lengths[1] = 33;
        target.check_batch_problem(" with the last length past the room", &source);
    }
    Ok(())
}

/// Replaces the page of one key of the second sequence, by default with the first past the pool.
fn check_page(target: &Target, batch: &Batch, key: usize, bad: Option<i32>) {
    let mut source = BatchProblem::new(target, batch);
    let [pool_pages, page_size, ..] = source.problem.k.layout.shape;
    let bad = bad.unwrap_or(pool_pages as i32);
    source.table[1][key / page_size] = bad;
    target.check_batch_problem(format_args!(" with key {key} of sequence 1 in page {bad}"), &source);
}

fn pages(target: &Target) -> Outcome {
    for (turn, (key, bad)) in
        [(0, None), (149, Some(-1)), (70, Some(i32::MAX)), (135, Some(i32::MIN))].into_iter().enumerate()
    {
        for (step, batch) in batches(target, turn).into_iter().enumerate() {
            check_page(target, &batch.paged(Pages::of([16, 1, 64, 4][(turn + step) % 4])), key, bad);
        }
    }
    Ok(())
}

/// Key 100 is the first that any query sees, and key 102 the last.
fn pages_at_the_edge_of_a_window(target: &Target) -> Outcome {
    for (turn, key) in [99, 100, 102, 103].into_iter().enumerate() {
        let case =
            Case { queries: 2, window: Some(2), first_position: Some(101), ..small_case(target, turn) };
        check_page(target, &Batch::new(&case, &[120, 150]).paged(Pages::of(1)), key, None);
    }
    Ok(())
}

fn starts(target: &Target) -> Outcome {
    let spoilt =
        [[-1, 2, 22, 24], [1, 22, 2, 24], [1, 2, 22, 26], [1, 2, 22, 21], [1, i32::MAX, i32::MIN, 24]];
    for (turn, starts) in spoilt.into_iter().enumerate() {
        for (most_queries, splits) in [(1, Some(2)), (20, None)] {
            let [.., batch] = batches(target, turn);
            let batch =
                Batch { case: Case { splits, ..batch.case.clone() }, ..batch }.most_queries(most_queries);
            let mut source = BatchProblem::new(target, &batch.paged(addressings()[turn % 2]));
            source.starts = starts.to_vec();
            target.check_batch_problem(format_args!(" with starts {starts:?}"), &source);
        }
    }
    Ok(())
}

fn without_a_status(target: &Target) -> Outcome {
    for batch in batches(target, 0) {
        let mut source = BatchProblem::new(target, &Batch { reports: false, ..batch }.paged(Pages::of(16)));
        (source.lengths[0], source.table[1][2]) = (-5, 1 << 20);
        target.check_batch_problem(" with a bad length 0 and a bad page in sequence 1", &source);
    }
    Ok(())
}
