//! Formats, strides and alignments of every argument. All the gaps hold NaN.

use turbo_fattn::Format::{self, Bf16, F16, F32};
use turbo_fattn::{Memory, Tensor};

use crate::harness::{Case, GPU_PATHS, HostTensor, Mask, Outcome, PATHS, POISON, Placement, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        PATHS,
        [query_and_output_formats, query_output_and_mask_strides, cache_offsets, cache_strides]
    );
    tests!(suite, PATHS, [broadcast_caches, interleaved_caches, many_heads_one_after_another]);
    tests!(suite, GPU_PATHS, [unaligned_plain_caches_are_refused]);
}

/// In units of the least alignment.
const PLACEMENTS: [Placement; 6] = [
    Placement { offset: 1, gaps: [0, 0, 0], head_major: false },
    Placement { offset: 0, gaps: [0, 0, 1], head_major: false },
    Placement { offset: 0, gaps: [0, 1, 0], head_major: false },
    Placement { offset: 3, gaps: [5, 40, 0], head_major: false },
    Placement { offset: 0, gaps: [0, 0, 0], head_major: true },
    Placement { offset: 7, gaps: [1, 3, 5], head_major: true },
];

fn query_and_output_formats(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        for (q, out) in [F32, F16, Bf16].into_iter().flat_map(|q| [F32, F16, Bf16].map(|out| (q, out))) {
            for splits in [1, 3] {
                target.check(&Case { q, out, queries: 2, splits: Some(splits), ..Case::new(pair) });
            }
        }
    }
    Ok(())
}

fn query_output_and_mask_strides(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        for (turn, place) in PLACEMENTS.into_iter().enumerate() {
            for (format, splits) in [(F32, 1 + turn % 2), (F16, 2 - turn % 2), (Bf16, 1 + turn % 2)] {
                let least = place.times(format.alignment());
                target.check(&Case {
                    batch: 2,
                    queries: 3,
                    keys: 40,
                    q: format,
                    out: format,
                    q_place: least,
                    out_place: least,
                    mask: Mask::Holes,
                    mask_place: place.times(2),
                    mask_per_head: true,
                    mask_per_stream: true,
                    splits: Some(splits),
                    ..Case::new(pair)
                });
            }
        }
    }
    Ok(())
}

fn placed(target: &Target, case: Case, k_place: Placement, v_place: Placement) -> Case {
    let [k_unit, v_unit] = [case.k, case.v].map(|format| target.cache_alignment(format));
    Case { k_place: k_place.times(k_unit), v_place: v_place.times(v_unit), ..case }
}

/// An odd number of blocks in a token puts successive tokens at every alignment.
fn cache_offsets(target: &Target) -> Outcome {
    let at = |offset| Placement { offset, ..Placement::default() };
    for pair in target.sample_pairs() {
        for offset in 0..8 {
            let (kv_heads, dim) = [(1, 128), (3, 96), (8, 128), (1, 384)][offset % 4];
            let case = Case { kv_heads, group: 2, keys: 45, ..Case::new(pair) }.dims(dim, dim);
            target.check(&placed(target, case, at(offset), at((3 * offset + 1) % 8)));
        }
    }
    Ok(())
}

fn cache_strides(target: &Target) -> Outcome {
    for pair in target.sample_pairs() {
        for (turn, place) in PLACEMENTS.into_iter().enumerate() {
            let case = Case { batch: 2, kv_heads: 3, group: 2, keys: 37, ..Case::new(pair) };
            target.check(&placed(target, case.clone(), place, place));
            target.check(&placed(
                target,
                case.dims(256, 256),
                place,
                PLACEMENTS[(turn + 2) % PLACEMENTS.len()],
            ));
        }
    }
    Ok(())
}

fn broadcast_caches(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        for broadcast in [[true, true], [true, false], [false, true]] {
            target.check(&Case {
                batch: 3,
                broadcast,
                mask: Mask::Holes,
                mask_per_stream: true,
                ..Case::new(pair)
            });
        }
    }
    Ok(())
}

/// One pool in which each token's V follows its K.
fn interleaved_caches(target: &Target) -> Outcome {
    for pair in target.main_pairs() {
        let case = Case { kv_heads: 8, group: 1, ..Case::new(pair) };
        let [k_bytes, v_bytes] = case.sides().map(|(format, dim)| case.kv_heads * format.row_bytes(dim));
        let place = |offset, gap| Placement { offset, gaps: [0, gap, 0], head_major: false };
        let problem =
            target.problem(&Case { k_place: place(0, v_bytes), v_place: place(k_bytes, k_bytes), ..case });
        let mut pool = HostTensor { offset: 0, layout: problem.k.layout, ..problem.v.clone() };
        pool.indices().for_each(|index| pool.row_mut(index).copy_from_slice(problem.k.row(index)));

        let (staged, pool) = (problem.stage(&target.stream)?, pool.upload(&target.stream)?);
        let v = Memory::from(&pool.buffer).skip(k_bytes);
        let v = Tensor::new(v, problem.v.layout);
        let call = staged.attention_over(staged.q.tensor(), pool.tensor(), v);
        target.compare(&problem.case, target.run_call(&problem, call, POISON), &problem.expected());
    }
    Ok(())
}

fn unaligned_plain_caches_are_refused(target: &Target) -> Outcome {
    for format in Format::ALL.into_iter().filter(|format| format.is_plain()) {
        for place in PLACEMENTS[..3].iter().map(|place| place.times(8)) {
            let base = Case::new((format, format));
            for case in [Case { k_place: place, ..base.clone() }, Case { v_place: place, ..base }] {
                target.note(&case, target.check_refusal(&target.problem(&case)));
            }
        }
    }
    Ok(())
}

/// A block then copies each head's rows on their own, or all at once if a head has just one tile.
fn many_heads_one_after_another(target: &Target) -> Outcome {
    let place = Placement { head_major: true, ..Placement::default() };
    for pair in target.main_pairs() {
        for (keys, kv_heads, queries) in [(16, 8, 1), (301, 8, 1), (301, 6, 3), (2050, 12, 1)] {
            let case = Case { keys, kv_heads, queries, ..Case::new(pair) };
            target.check(&Case { k_place: place, v_place: place, ..case.clone() });
            target.check(&placed(target, case, PLACEMENTS[5], Placement { offset: 3, ..place }));
        }
    }
    Ok(())
}
