//! Lengths that are read on the device, with pages and without, under each option and setting.

use turbo_fattn::{MmaKernel, Path};

use crate::harness::{
    Batch, BatchProblem, Case, Mask, Outcome, PATHS, POISON, Pages, Placement, StagedBatch, Suite, Target,
    Workspace,
};

pub fn register(suite: &mut Suite) {
    tests!(suite, PATHS, [lengths_at_tile_edges, one_sequence, many_sequences, prompts_over_a_prefix]);
    tests!(suite, PATHS, [lengths_far_below_the_room, one_cache_for_all, options, forced_splits]);
    tests!(
        suite,
        PATHS,
        [small_workspaces, one_workspace_serves_smaller_batches, repeats_give_the_same_bits]
    );
}

/// No pages, and pages smaller than, as large as and larger than a tile.
pub fn addressings() -> [Option<Pages>; 4] {
    [None, Some(Pages::of(16)), Some(Pages::of(1)), Some(Pages { head_major: true, ..Pages::of(128) })]
}

/// Causal, with one KV head and two query heads, on the main pairs in turn.
pub fn small_case(target: &Target, turn: usize) -> Case {
    let pairs = target.main_pairs();
    Case { kv_heads: 1, group: 2, causal: true, ..Case::new(pairs[turn % pairs.len()]) }
}

/// The first have fewer keys than queries.
fn lengths_at_tile_edges(target: &Target) -> Outcome {
    let lengths = [0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129];
    for (turn, pages) in addressings().into_iter().enumerate() {
        for (step, queries) in [1, 4, 19].into_iter().enumerate() {
            let case = Case { queries, causal: queries != 4, ..small_case(target, turn + step) };
            target.check_batch(&Batch::new(&case, &lengths).paged(pages));
        }
    }
    Ok(())
}

fn one_sequence(target: &Target) -> Outcome {
    for (turn, pages) in addressings().into_iter().enumerate() {
        for (step, length) in [0, 1, 590].into_iter().enumerate() {
            let case = Case { kv_heads: 2, ..small_case(target, turn + step) };
            target.check_batch(&Batch { room: 600, ..Batch::new(&case, &[length]) }.paged(pages));
        }
    }
    Ok(())
}

/// More than a thread block has threads to count them with, and one long one among them.
fn many_sequences(target: &Target) -> Outcome {
    for (turn, count, pages) in [(0, 1100, Some(Pages::of(4))), (1, 70, Some(Pages::of(16))), (2, 70, None)] {
        let mut lengths: Vec<_> = (0..count).map(|sequence| sequence * 7 % 6).collect();
        lengths[count - 9] = 520;
        target.check_batch(&Batch::new(&small_case(target, turn).dims(64, 64), &lengths).paged(pages));
    }
    Ok(())
}

fn prompts_over_a_prefix(target: &Target) -> Outcome {
    for (turn, pages) in addressings().into_iter().enumerate() {
        let dim = [128, 128, 64, 256][turn];
        let case = Case { queries: 270, group: [2, 1][turn % 2], ..small_case(target, turn) }.dims(dim, dim);
        target.check_batch(&Batch::new(&case, &[270 + 129, 270]).paged(pages));
    }
    Ok(())
}

fn lengths_far_below_the_room(target: &Target) -> Outcome {
    for (turn, (room, most_keys, pages)) in [
        (3000, None, None),
        (3000, Some(130), None),
        (20_000, None, Some(Pages::of(16))),
        (20_000, Some(130), Some(Pages::of(16))),
        (20_000, Some(1001), Some(Pages::of(1))),
    ]
    .into_iter()
    .enumerate()
    {
        for queries in [1, 40] {
            let batch = Batch::new(&Case { queries, ..small_case(target, turn) }, &[130, 41]);
            target.check_batch(&Batch { room, most_keys, ..batch }.paged(pages));
        }
    }
    Ok(())
}

fn one_cache_for_all(target: &Target) -> Outcome {
    for (turn, broadcast) in [[true, true], [true, false], [false, true]].into_iter().enumerate() {
        let case = Case { broadcast, queries: 2, ..small_case(target, turn) };
        target.check_batch(&Batch::new(&case, &[30, 77, 0]));
        target.check_batch(&Batch::ragged(&case, &[(2, 30), (1, 77), (5, 9)]));
    }
    Ok(())
}

/// Each option alone, then all of them.
fn option_cases(target: &Target) -> Vec<Case> {
    let changes: [fn(Case) -> Case; 15] = [
        |case| Case { causal: false, ..case },
        |case| Case { window: Some(1), ..case },
        |case| Case { window: Some(40), ..case },
        |case| Case { window: Some(70), causal: false, ..case },
        |case| Case { first_position: Some(20), ..case },
        |case| Case { first_position: Some(-2), max_bias: 8.0, ..case },
        |case| Case { first_position: Some(100), window: Some(30), ..case },
        |case| Case { max_bias: 8.0, group: 3, ..case },
        |case| Case { max_bias: 8.0, causal: false, first_position: Some(1 << 25), ..case },
        |case| Case { sinks: true, ..case },
        |case| Case { softcap: 2.0, scale: Some(0.2), ..case },
        |case| Case { query_rotated: true, output_rotated: true, ..case },
        |case| Case { mask: Mask::Holes, mask_spare: 5, causal: false, ..case },
        |case| Case { mask: Mask::Runs, mask_per_stream: true, mask_per_head: true, ..case },
        |case| {
            let case = Case { mask: Mask::Holes, mask_per_stream: true, window: Some(90), ..case };
            let q_place = Placement { offset: 4, gaps: [4, 8, 12], head_major: true };
            Case { softcap: 3.0, max_bias: 4.0, sinks: true, splits: Some(2), q_place, ..case }
        },
    ];
    let base = |turn| Case { kv_heads: 2, ..small_case(target, turn) };
    changes.into_iter().enumerate().map(|(turn, change)| change(base(turn))).collect()
}

fn options(target: &Target) -> Outcome {
    for (turn, case) in option_cases(target).into_iter().enumerate() {
        let pages = |step: usize| addressings()[(turn + step) % 4];
        target.check_batch(&Batch::new(&case, &[150, 0, 33]).paged(pages(0)));
        target.check_batch(&Batch::new(&Case { queries: 21, ..case.clone() }, &[19, 210]).paged(pages(1)));
        let ragged = Batch::ragged(&case, &[(1, 150), (2, 0), (0, 9), (18, 140), (3, 3)]);
        target.check_batch(&ragged.padding([1, 2]).paged(pages(2)));
    }
    Ok(())
}

/// Some sequences have fewer keys than there are splits. The sink must count once in each.
fn forced_splits(target: &Target) -> Outcome {
    for (step, splits) in [1, 2, 7].into_iter().enumerate() {
        for (turn, pages) in addressings().into_iter().take(3).enumerate() {
            let case = Case { splits: Some(splits), sinks: turn != 1, ..small_case(target, turn + step) };
            target.check_batch(&Batch::new(&case, &[3, 590, 0, 100]).paged(pages));
            let ragged = Batch::ragged(&case, &[(2, 3), (1, 590), (1, 0), (20, 100)]);
            target.check_batch(&ragged.padding([2, 1]).paged(pages));
        }
    }
    Ok(())
}

/// These limits cut a call by sequences, heads, keys and queries.
fn small_workspaces(target: &Target) -> Outcome {
    let check = |batch: Batch, kilobytes: usize| -> Outcome {
        let case = Case { workspace_limit: Some(kilobytes << 10), ..batch.case.clone() };
        let source = BatchProblem::new(target, &Batch { case, ..batch });
        let staged = StagedBatch::new(&target.stream, &source)?;
        target.check_staged_batch("", &staged);
        let bytes = staged.plan(&target.stream).map_or(0, |plan| plan.workspace_bytes());
        target.expect(
            bytes <= kilobytes << 10,
            format_args!("{}: {bytes} bytes are within the limit", source.batch),
        );
        Ok(())
    };
    for (step, kilobytes) in [1200, 600, 300].into_iter().enumerate() {
        for (turn, pages) in addressings().into_iter().enumerate() {
            let case = Case { queries: 21, kv_heads: 2, sinks: true, ..small_case(target, turn % 2) };
            let case = match (step + turn) % 3 {
                0 => Case { max_bias: 8.0, ..case },
                1 => Case { mask: Mask::Holes, mask_per_head: true, mask_per_stream: true, ..case },
                _ => Case { window: Some(400), ..case },
            };
            check(Batch::new(&case, &[130, 700, 0]).paged(pages), kilobytes)?;
        }
    }
    // So much room forces the wide kernel to split, and then to take some of the tokens at a time. The other
    // MMA kernels need more workspace for it.
    if target.path != Path::Mma || target.kernel == Some(MmaKernel::Wide) {
        let case = Case { kv_heads: 2, max_bias: 8.0, ..small_case(target, 0) };
        let batch = Batch::ragged(&case, &[(1, 200), (70, 90), (0, 5), (40, 300)]).padding([3, 2]);
        check(Batch { room: 140_000, ..batch }.paged(Pages::of(256)), 300)?;
    }
    Ok(())
}

fn one_workspace_serves_smaller_batches(target: &Target) -> Outcome {
    let (stream, case) = (&target.stream, small_case(target, 0));
    let even = |queries, lengths: &[usize]| Batch::new(&Case { queries, ..case.clone() }, lengths);
    let ragged = |sequences: &[(usize, usize)]| Batch::ragged(&case, sequences);
    for batches in [
        [even(45, &[600, 50, 50, 50]), even(1, &[600, 3, 0, 90]), even(1, &[599]), even(45, &[45, 100])],
        [
            ragged(&[(45, 600), (45, 50), (1, 9), (1, 9)]),
            ragged(&[(1, 600), (1, 3), (1, 0), (1, 90)]),
            ragged(&[(1, 599)]),
            ragged(&[(20, 45), (3, 300)]),
        ],
    ] {
        let mut workspace = None;
        for batch in batches {
            let source = BatchProblem::new(target, &batch.paged(Pages::of(16)));
            let staged = StagedBatch::new(stream, &source)?;
            let Some(plan) = target.plan_batch(&source.batch, &staged) else { break };
            let workspace = match &mut workspace {
                Some(of_the_largest) => of_the_largest,
                none => none.insert(Workspace::new(stream, plan.workspace_bytes(), POISON)?),
            };
            let verdict =
                staged.observe(stream, workspace).and_then(|seen| Ok(seen.judge(&source, plan.path())?));
            target.note(format_args!("{} [{plan}]", source.batch), verdict);
        }
    }
    Ok(())
}

fn repeats_give_the_same_bits(target: &Target) -> Outcome {
    for turn in 0..2 {
        let case = Case { kv_heads: 2, ..small_case(target, turn) };
        for batch in [Batch::new(&case, &[40, 1500, 7]), Batch::ragged(&case, &[(1, 900), (30, 70), (1, 7)])]
        {
            let source = BatchProblem::new(target, &batch.paged(Pages::of(16)));
            let first = target.check_batch_problem("", &source);
            for _ in 0..2 {
                let is_same = target.check_batch_problem(" again", &source) == first;
                target.expect(is_same, format_args!("{} repeats its bits", source.batch));
            }
        }
    }
    Ok(())
}
