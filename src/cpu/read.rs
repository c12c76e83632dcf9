//! Reads memory and does nothing else, to measure the limit for attention.

use std::hint::black_box;

use super::memory::row;
use super::simd::Simd;
use super::threads::for_each_task;
use crate::ops::View;

const TASK_BYTES: usize = 1 << 18;
const BYTES_PER_NANOSECOND: usize = 32;

/// # Safety
/// As for [`Queue::read`](crate::backend::Queue::read).
pub unsafe fn read<S: Simd>(simd: S, views: [&View; 2]) {
    // SAFETY: a view that has any bytes is one admitted row.
    let [k, v] = views.map(|view| if view.layout.bytes() == 0 { &[] } else { unsafe { row(view, [0; 3]) } });
    let tasks = k.len().max(v.len()).div_ceil(TASK_BYTES);
    for_each_task(tasks, (k.len() + v.len()) / BYTES_PER_NANOSECOND, &|task| {
        for bytes in [k, v].into_iter().filter_map(|bytes| bytes.chunks(TASK_BYTES).nth(task)) {
            black_box(simd.vectorize(
                #[inline(always)]
                || bytes.iter().fold(0, |folded, byte| folded ^ byte),
            ));
        }
    });
}
