//! Plans calls for made-up GPUs.

use super::{Chunked, LightningPlan};
use crate::Format::{self, Bf16, F16};
use crate::limits::MAX_ROWS;
use crate::plan::tests::{card, cards};
use crate::plan::{Gpu, Target};
use crate::{Layout, Lightning, MemoryMut, Path, Settings, Tensor};

/// A ragged call if it has a `count`.
fn plan(
    gpu: &Gpu,
    format: Format,
    shape: [usize; 4],
    count: Option<usize>,
    settings: &Settings,
) -> LightningPlan {
    let rows = Tensor::placeholder(Layout::packed(format, shape));
    let call = Lightning::new(rows, rows, rows, MemoryMut::none());
    let call = count.into_iter().fold(call, |call, count| call.ragged(count, MemoryMut::none(), usize::MAX));
    LightningPlan::new(&call.check(rows).unwrap(), Target::Gpu(gpu), settings).unwrap()
}

fn blocks(shape: [usize; 4], plan: &LightningPlan) -> usize {
    shape[0] * shape[2] * plan.splits() * (shape[3] / 64 / plan.chunked.unwrap().panels)
}

#[test]
fn each_card_prefills_on_tensor_cores_within_its_shared_memory() {
    for gpu in cards() {
        for (format, dim) in [(F16, 64), (F16, 128), (Bf16, 64), (Bf16, 128)] {
            let plan = |tokens| plan(&gpu, format, [8, tokens, 64, dim], None, &Settings::default());
            assert_eq!(plan(8).path(), Path::Vec, "{}", gpu.name);
            match plan(9).chunked {
                Some(Chunked { kernel, memory, .. }) => {
                    assert!(memory.bytes <= gpu.shared_bytes_per_block, "{}", gpu.name);
                    assert_eq!(kernel.hopper, gpu.has_warpgroups, "{}", gpu.name);
                    assert_ne!((gpu.architecture, format), (75, Bf16));
                }
                None => assert_eq!((gpu.architecture, format), (75, Bf16)),
            }
        }
    }
}

#[test]
fn a_long_prompt_with_few_heads_fills_the_gpu_once() {
    for gpu in cards() {
        for heads in [1, 2, 4, 8] {
            let shape = [1, 65_536, heads, 128];
            let blocks = blocks(shape, &plan(&gpu, F16, shape, None, &Settings::default()));
            assert!(
                (gpu.multiprocessors * 3 / 4..=gpu.multiprocessors).contains(&blocks),
                "{}: {blocks}",
                gpu.name
            );
        }
    }
}

#[test]
fn the_workspace_holds_the_cuts_and_never_shrinks() {
    let limited = Settings { workspace_limit: Some(1 << 20), ..Settings::default() };
    let forced = Settings { splits: Some(7), ..Settings::default() };
    for gpu in [card("T4"), card("H100"), card("RTX 5090")] {
        for settings in [&Settings::default(), &limited, &forced] {
            for (heads, is_ragged) in
                [1, 3, 8, 40, 64, 200].into_iter().flat_map(|heads| [(heads, false), (heads, true)])
            {
                let bytes = |count: usize, tokens: usize| {
                    let shape = [if is_ragged { 1 } else { count }, tokens, heads, 128];
                    let plan = plan(&gpu, F16, shape, is_ragged.then_some(count), settings);
                    let cuts = plan.chunked.and_then(|chunked| chunked.cuts).map_or(0, |cuts| cuts.count);
                    assert!(2 * cuts * heads * 65_536 <= plan.workspace_bytes(), "{shape:?}: {plan}");
                    assert!(plan.workspace_bytes() <= settings.workspace_limit.unwrap_or(usize::MAX));
                    plan.workspace_bytes()
                };
                let (counts, lengths) = ([1, 2, 3, 9], [0, 1, 8, 9, 500, 1024, 1025, 1300, 4097, 100_000]);
                assert!(counts.iter().all(|&count| lengths.map(|tokens| bytes(count, tokens)).is_sorted()));
                assert!(lengths.iter().all(|&tokens| counts.map(|count| bytes(count, tokens)).is_sorted()));
            }
        }
    }
}

#[test]
fn decoding_the_most_sequences_fits_in_a_grid() {
    for (count, heads) in [(MAX_ROWS, 1), (MAX_ROWS - 1, 1), (MAX_ROWS / 64, 64)] {
        let plan = plan(&card("H100"), F16, [1, 1, heads, 128], Some(count), &Settings::default());
        assert!(i32::try_from(count * heads * (128 / plan.recurrent_rows)).is_ok(), "{count} x {heads}");
    }
}
