//! Attention over pools of pages, in every arrangement.

use turbo_fattn::Format::{Bf16, F16, F32, Q8_0, Turbo3, Turbo4};

use crate::harness::{Batch, BatchProblem, Case, GPU, Outcome, PATHS, Pages, Placement, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(suite, PATHS, [page_sizes, prompts_at_each_page_size, unpadded_pools, every_pair, head_sizes]);
    tests!(suite, PATHS, [latent_attention, interleaved_pools, shared_pages, unused_cells_have_no_effect]);
    tests!(suite, GPU, [unpadded_pools_run_unforced]);
}

const PAGE_SIZES: [usize; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];

fn page_sizes(target: &Target) -> Outcome {
    for (turn, pair) in target.main_pairs().into_iter().enumerate() {
        for (step, size) in PAGE_SIZES.into_iter().enumerate() {
            for head_major in [false, true] {
                let case = Case { queries: 1 + (turn + step) % 3, group: 2, causal: true, ..Case::new(pair) };
                let lengths = [size + 1, (2 * size).max(70) - 1, size];
                target
                    .check_batch(&Batch::new(&case, &lengths).paged(Pages { head_major, ..Pages::of(size) }));
            }
        }
    }
    Ok(())
}

fn prompts_at_each_page_size(target: &Target) -> Outcome {
    let pairs = target.main_pairs();
    for (step, size) in PAGE_SIZES.into_iter().enumerate() {
        for turn in 0..2 {
            let case = Case::new(pairs[(step + 2 * turn) % pairs.len()]);
            let case = Case { queries: 35, group: 2, causal: true, ..case };
            target.check_batch(
                &Batch::new(&case, &[301]).paged(Pages { head_major: turn == 1, ..Pages::of(size) }),
            );
        }
    }
    Ok(())
}

/// Quantised rows are not whole 16-byte words, so these have pages at every alignment.
fn unpadded_batches(target: &Target) -> Vec<Batch> {
    let mut batches = Vec::new();
    for (turn, pair) in target.main_pairs().into_iter().take(2).enumerate() {
        for (size, kv_heads) in [(1, 1), (1, 8), (2, 3), (2, 4), (4, 1), (4, 2), (8, 1), (16, 3)] {
            let case = Case { queries: 2, kv_heads, group: 1, ..Case::new(pair) };
            let pages = Pages { head_major: turn == 1, padded: false, ..Pages::of(size) };
            batches.push(Batch::new(&case, &[37, 18]).paged(pages));
        }
    }
    batches
}

fn unpadded_pools(target: &Target) -> Outcome {
    for batch in unpadded_batches(target) {
        target.check_batch(&batch);
    }
    Ok(())
}

fn unpadded_pools_run_unforced(target: &Target) -> Outcome {
    for batch in unpadded_batches(target) {
        let mut source = BatchProblem::new(target, &batch);
        source.problem.settings.path = None;
        target.check_batch_problem(" with no forced path", &source);
    }
    Ok(())
}

fn every_pair(target: &Target) -> Outcome {
    let plain = [F32, F16, Bf16];
    for (turn, pair) in target.pairs().into_iter().enumerate() {
        let case = Case { queries: 2, kv_heads: 1, group: 3, causal: true, ..Case::new(pair) };
        let case = Case { q: plain[turn / 2 % 3], out: plain[turn / 5 % 3], ..case };
        let batch = Batch::new(&case, &[45, 7]).paged(Pages::of([16, 1, 4][turn % 3]));
        target.check_batch(&Batch { reports: turn % 4 != 3, ..batch });
    }
    Ok(())
}

fn head_sizes(target: &Target) -> Outcome {
    for (turn, pair) in target.sample_pairs().into_iter().enumerate() {
        for (step, (key_dim, value_dim)) in
            [(64, 64), (80, 80), (192, 128), (256, 256)].into_iter().enumerate()
        {
            let case = Case { queries: [1, 9][(turn + step) % 2], group: 2, causal: true, ..Case::new(pair) };
            let case = Case { q: if pair.0 == Bf16 { Bf16 } else { F32 }, ..case }.dims(key_dim, value_dim);
            let pages = Pages { head_major: turn % 2 == 1, ..Pages::of([16, 2, 32][(turn + step) % 3]) };
            if case.is_storable() {
                target.check_batch(&Batch::new(&case, &[70, 13]).paged(pages));
            }
        }
    }
    Ok(())
}

fn latent_attention(target: &Target) -> Outcome {
    for format in [Turbo4, Turbo3, Q8_0, F16] {
        let case =
            Case { kv_heads: 1, group: 8, v_views_k: true, causal: true, ..Case::new((format, format)) };
        let case = case.dims(576, 512);
        target.check_batch(&Batch::new(&case, &[70, 5]).paged(Pages::of(64)));
        target.check_batch(&Batch::ragged(&case, &[(1, 33), (3, 20)]).paged(Pages::of(1)));
    }
    Ok(())
}

fn interleaved_pools(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        for (size, head_major, queries) in [(16, false, 1), (16, true, 20), (1, false, 3), (4, true, 1)] {
            let case = Case { queries, group: 2, causal: true, ..Case::new(pair) };
            let case = Case { out_place: Placement { offset: 4, gaps: [8, 4, 12], head_major }, ..case };
            let pages = Pages { head_major, interleaved: true, ..Pages::of(size) };
            target.check_batch(&Batch::new(&case, &[90, 33]).paged(pages));
        }
    }
    Ok(())
}

/// One sequence ends inside the common pages, where the others have more keys.
fn shared_pages(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        for (size, shared) in [(16, 4), (1, 50)] {
            let batch = Batch::new(&Case { kv_heads: 1, ..Case::new(pair) }, &[100, 64, 41, 77]);
            target.check_batch(&batch.paged(Pages { shared, ..Pages::of(size) }));
        }
    }
    Ok(())
}

fn unused_cells_have_no_effect(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        for pages in [None, Some(Pages::of(32))] {
            let batch = Batch::new(&Case { queries: 2, kv_heads: 1, ..Case::new(pair) }, &[13, 0, 65]);
            let mut source = BatchProblem::new(target, &Batch { room: 200, ..batch }.paged(pages));
            let poisoned = target.check_batch_problem("", &source);
            source.fill_unused_cells(0);
            let is_same = target.check_batch_problem(" with zeros", &source) == poisoned;
            target.expect(
                is_same,
                format_args!("{} has the same bits with zeros in unused cells", source.batch),
            );
        }
    }
    Ok(())
}
