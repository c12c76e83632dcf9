//! Shares independent tasks between the calling thread and rayon's.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Waking the pool costs microseconds, so a call shorter than this stays on its own thread.
const LEAST_SHARED_NANOSECONDS: usize = 30_000;

pub(crate) fn threads() -> usize {
    rayon::current_num_threads()
}

/// Runs `task` for each index. `nanoseconds` is a rough guess at the time of them all on one core.
pub(super) fn for_each_task(tasks: usize, nanoseconds: usize, task: &(dyn Fn(usize) + Sync)) {
    if tasks <= 1 || nanoseconds < LEAST_SHARED_NANOSECONDS || threads() == 1 {
        return (0..tasks).for_each(task);
    }
    // Masks make tasks uneven, so pieces stay small.
    let (piece, next) = (tasks.div_ceil(32 * threads()), AtomicUsize::new(0));
    let work = || {
        let firsts = std::iter::repeat_with(|| next.fetch_add(piece, Ordering::Relaxed));
        firsts
            .take_while(|&first| first < tasks)
            .flat_map(|first| first..tasks.min(first + piece))
            .for_each(task);
    };
    // The caller takes part, so the work is under way while the others wake.
    rayon::in_place_scope(|scope| {
        for _ in 1..threads().min(tasks) {
            scope.spawn(|_| work());
        }
        work();
    });
}
