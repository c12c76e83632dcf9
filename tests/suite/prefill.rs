//! Many queries at once: tile edges, chunks, and workspaces too small for the whole call.

use turbo_fattn::Format::{F16, Q8_0, Turbo3, Turbo4};
use turbo_fattn::{MmaKernel, MmaLayout};

use crate::harness::{
    Case, GPU_PATHS, HostTensor, MMA, Mask, Outcome, PATHS, POISON, Problem, Suite, Target,
};

pub fn register(suite: &mut Suite) {
    tests!(suite, GPU_PATHS, [prompts_at_tile_edges, chunks_at_tile_edges, longest_packed_rows]);
    tests!(suite, PATHS, [chunks_agree_with_the_whole, one_row_repeated]);
    tests!(suite, MMA, [small_workspaces, large_sums_stay_accurate, large_remainders, large_narrow_parts]);
}

const EDGES: [usize; 9] = [63, 64, 65, 127, 128, 129, 255, 256, 257];

fn prompts_at_tile_edges(target: &Target) -> Outcome {
    for (pair, dim) in target.main_pairs().into_iter().zip([128, 256, 64]) {
        for tokens in EDGES {
            let case = Case { queries: tokens, keys: tokens, kv_heads: 1, group: 1, ..Case::new(pair) };
            target.check(&Case { causal: true, ..case }.dims(dim, dim));
        }
    }
    Ok(())
}

fn chunks_at_tile_edges(target: &Target) -> Outcome {
    for (pair, dim) in target.main_pairs().into_iter().zip([256, 64, 128]) {
        for (index, keys) in EDGES.into_iter().enumerate() {
            let case = Case { queries: 23, keys: 512 + keys, kv_heads: 1, group: 6, ..Case::new(pair) };
            let case = match index % 4 {
                0 => case,
                1 => Case { causal: true, ..case },
                2 => Case { causal: true, window: Some(keys), ..case },
                _ => Case { mask: Mask::Runs, ..case },
            };
            target.check(&case.dims(dim, dim));
        }
    }
    Ok(())
}

/// Each chunk sees the keys up to its own end, as when a prompt is read in, or decoded token by token.
fn chunks_agree_with_the_whole(target: &Target) -> Outcome {
    const TOKENS: usize = 150;
    let pair = target.main_pairs()[0];
    let whole = Case { queries: TOKENS, keys: TOKENS, kv_heads: 1, causal: true, ..Case::new(pair) };
    let problem = target.problem(&whole);
    let expected = problem.expected();
    let rows = |tensor: &HostTensor, first: usize, count: usize| {
        let layout = tensor.layout.with_tokens(count);
        let bytes = tensor.indices().filter(|[_, token, _]| (first..first + count).contains(token));
        HostTensor::packed(
            layout.format,
            layout.shape,
            &bytes.flat_map(|index| tensor.row(index).to_vec()).collect::<Vec<_>>(),
        )
    };
    for size in [TOKENS, 50, 1] {
        for (chunk, expected) in expected.chunks(expected.len() / TOKENS * size).enumerate() {
            let keys = (chunk + 1) * size;
            let part = Problem {
                case: Case { queries: size, keys, ..whole.clone() },
                settings: problem.settings.clone(),
                q: rows(&problem.q, chunk * size, size),
                k: rows(&problem.k, 0, keys),
                v: rows(&problem.v, 0, keys),
                mask: None,
                sinks: None,
            };
            target.compare(&part.case, target.run(&part), expected);
        }
    }
    Ok(())
}

/// A token stride of zero makes every key the first, so the output is that of the first key alone.
fn one_row_repeated(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        let problem = target.problem(&Case { keys: 1, queries: 20, ..Case::new(pair) });
        let staged = problem.stage(&target.stream)?;
        let [k, v] = [&staged.k, &staged.v].map(|cache| {
            let mut layout = cache.layout.with_tokens(300);
            layout.strides[1] = 0;
            cache.view(layout)
        });
        let run = target.run_call(&problem, staged.attention_over(staged.q.tensor(), k, v), POISON);
        target.compare(&problem.case, run, &problem.expected());
    }
    Ok(())
}

/// These limits cut a call by batch entries, heads, keys and queries.
fn small_workspaces(target: &Target) -> Outcome {
    for pair in [(Turbo4, Turbo3), (Q8_0, Turbo4), (F16, Turbo3)] {
        let base = Case { batch: 2, queries: 21, keys: 700, kv_heads: 3, group: 2, ..Case::new(pair) };
        let base = Case { mma_kernel: Some(MmaKernel::Slabs), sinks: true, ..base };
        for (index, kilobytes) in [2000, 1200, 600, 300, 210].into_iter().enumerate() {
            let case = Case { workspace_limit: Some(kilobytes << 10), ..base.clone() };
            let case = match index % 3 {
                0 => Case { causal: true, max_bias: 8.0, ..case },
                1 => Case { mask: Mask::Holes, mask_per_head: true, mask_per_stream: true, ..case },
                _ => Case { causal: true, window: Some(500), broadcast: [true, false], ..case },
            };
            let bytes = target.check(&case).map_or(0, |run| run.plan.workspace_bytes());
            target
                .expect(bytes <= kilobytes << 10, format_args!("{case}: {bytes} bytes are within the limit"));
        }
    }
    Ok(())
}

/// Equal weights and equal values make every rounding error of a sum point the same way.
fn large_sums_stay_accurate(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        let case = Case { keys: 131_072, kv_heads: 1, group: 1, splits: Some(1), ..Case::new(pair) };
        let mut problem = target.problem(&Case { mma_kernel: Some(MmaKernel::Slabs), ..case });
        problem.q.repeat(&[0.0; 128]);
        problem.v.repeat(&std::array::from_fn::<_, 128, _>(|index| 1.0 + index as f32 / 97.0));
        target.check_problem(&problem);
    }
    Ok(())
}

/// These leave the Hopper kernel the least room to stage rows in.
fn longest_packed_rows(target: &Target) -> Outcome {
    for queries in [9, 40] {
        let case = Case { queries, keys: 700, kv_heads: 1, causal: true, ..Case::new((Q8_0, Turbo4)) };
        target.check(&Case { splits: Some(2), ..case }.dims(256, 256));
    }
    Ok(())
}

/// A few queries past a block of columns get a pass of their own.
fn large_remainders(target: &Target) -> Outcome {
    for (queries, keys) in [(33, 4000), (39, 4000)] {
        let case = Case { queries, keys, kv_heads: 8, ..Case::new(target.main_pairs()[0]) };
        target.check(&Case { causal: true, sinks: true, max_bias: 2.0, ..case }.dims(64, 64));
    }
    Ok(())
}

/// The keys need two splits, and the workspace holds those of only a few queries.
fn large_narrow_parts(target: &Target) -> Outcome {
    let layout = MmaLayout { column_tiles: 1, column_groups: 1, heads: 2, teams: 1, slots: 2 };
    let case =
        Case { queries: 5, keys: 140_000, group: 2, causal: true, ..Case::new(target.main_pairs()[0]) };
    target.check(&Case { mma_layout: Some(layout), workspace_limit: Some(10_000), ..case }.dims(64, 64));
    Ok(())
}
