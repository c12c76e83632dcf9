//! Shares independent tasks among rayon's threads.

use rayon::prelude::*;

/// Waking the pool costs tens of microseconds, so a call shorter than this stays on its own thread.
const LEAST_SHARED_NANOSECONDS: usize = 100_000;

pub(crate) fn threads() -> usize {
    rayon::current_num_threads()
}

/// Runs `task` for each index. `nanoseconds` is a rough guess at the time of them all on one core.
pub(super) fn for_each_task(tasks: usize, nanoseconds: usize, task: &(dyn Fn(usize) + Sync)) {
    if tasks <= 1 || nanoseconds < LEAST_SHARED_NANOSECONDS || threads() == 1 {
        (0..tasks).for_each(task);
    } else {
        // Masks make tasks uneven, so pieces stay small enough for an idle thread to steal.
        (0..tasks).into_par_iter().with_max_len(tasks.div_ceil(32 * threads())).for_each(task);
    }
}
