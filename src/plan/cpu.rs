//! Plans for the CPU back end.

use super::workspace::Allowance;
use crate::ops::CheckedAttention;

/// With several tasks each, threads finish together even if one is slowed or a mask hides its keys.
const TASKS_PER_THREAD: usize = 4;

/// The most query rows that one task serves.
const TASK_COLUMNS: usize = 64;

/// Fewer keys do not repay a task's set-up and its merge.
const LEAST_SPLIT_KEYS: usize = 256;

fn wanted_tasks(threads: usize) -> usize {
    if threads > 1 { TASKS_PER_THREAD * threads } else { 1 }
}

/// The splits that keep every thread busy with a single query.
fn lone_sequence_splits(problem: &CheckedAttention, threads: usize) -> usize {
    wanted_tasks(threads).div_ceil(problem.k.layout.heads())
}

pub(super) fn allowance(problem: &CheckedAttention, threads: usize) -> Allowance {
    let tasks = wanted_tasks(threads);
    let (splits, partial_rows) = if problem.sequences.is_some() {
        // Any row may belong to a long sequence.
        (lone_sequence_splits(problem, threads), usize::MAX)
    } else {
        // Rounding the splits up can nearly double the tasks.
        (tasks, 2 * tasks * TASK_COLUMNS)
    };
    Allowance {
        splits,
        partial_rows,
        row_bytes: (problem.stored_value_dim() + 2) * size_of::<f32>(),
        slab_bytes: 0,
        list_items: [0; 2],
    }
}

/// Splits the keys only when the KV heads and the queries cannot keep every thread busy. With
/// `sequences` it is the most that one gets: one of them may have nearly all the keys.
pub(super) fn splits(problem: &CheckedAttention, threads: usize) -> usize {
    if problem.sequences.is_some() {
        return lone_sequence_splits(problem, threads).min(problem.keys / LEAST_SPLIT_KEYS);
    }
    let q = problem.q.layout;
    let tasks = q.batch() * problem.k.layout.heads() * problem.columns().div_ceil(TASK_COLUMNS);
    let keys = problem.visible_keys(q.tokens().saturating_sub(1)).len();
    wanted_tasks(threads).div_ceil(tasks.max(1)).min(keys / LEAST_SPLIT_KEYS)
}
