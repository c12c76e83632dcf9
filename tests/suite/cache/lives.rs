//! Sequences of calls against the model.

use fastrand::Rng;
use turbo_fattn::Format::{self, Bf16, F16, F32, Q8_0, Turbo3, Turbo4};

use super::model::{Model, case, expected_row, tokens_of};
use crate::harness::{Case, DEVICES, GPU_PATHS, MMA, Outcome, PATHS, Placement, Suite, Target, UNFORCED};
use crate::saved_cache;

pub fn register(suite: &mut Suite) {
    tests!(suite, UNFORCED, [large_prompts_run_in_parts]);
    tests!(suite, MMA, [large_prompts_see_every_run]);
    tests!(suite, PATHS, [random_calls, each_format_pair, queries_around_each_tile]);
    tests!(
        suite,
        DEVICES,
        [lengths_around_each_boundary, shifts_from_and_to_each_part, a_large_shift_moves_in_pieces]
    );
    tests!(suite, GPU_PATHS, [barriers]);
}

fn without_f32(pairs: Vec<(Format, Format)>) -> Vec<(Format, Format)> {
    pairs.into_iter().filter(|&(k, v)| k != F32 && v != F32).collect()
}

fn random_case(target: &Target, seed: u64) -> Case {
    let (mut rng, pairs) = (Rng::with_seed(seed), without_f32(target.sample_pairs()));
    let dims = [[128, 128], [64, 64], [256, 256], [96, 32], [192, 128], [576, 512]];
    let [key_dim, value_dim] = dims[seed as usize % dims.len()];
    let [q, out] = [0; 2].map(|_| [F32, F32, F16, Bf16][rng.usize(..4)]);
    let mut place = || {
        Placement {
            offset: rng.usize(..3),
            gaps: [0, rng.usize(..3), rng.usize(..3)],
            head_major: rng.bool(),
        }
        .times(4)
    };
    Case {
        key_dim,
        value_dim,
        q,
        out,
        q_place: place(),
        k_place: place(),
        v_place: place(),
        out_place: place(),
        kv_heads: rng.usize(1..=if key_dim > 128 { 2 } else { 3 }),
        group: [1, 2, 3, 4, 6][rng.usize(..5)],
        causal: rng.u8(..4) > 0,
        window: (rng.u8(..4) == 0).then(|| rng.usize(1..600)),
        scale: rng.bool().then(|| [0.03, -0.05][rng.usize(..2)]),
        softcap: if rng.u8(..4) == 0 { 4.0 } else { 0.0 },
        max_bias: if rng.u8(..4) == 0 { 8.0 } else { 0.0 },
        sinks: rng.u8(..3) == 0,
        seed,
        ..case(pairs[rng.usize(..pairs.len())], 900)
    }
}

fn random_calls(target: &Target) -> Outcome {
    for seed in 0..12 {
        let mut model = Model::new(target, random_case(target, seed))?;
        for _ in 0..16 {
            let (tokens, rng) = (model.tokens.len(), &mut model.rng);
            let (room, [few, many]) = (model.case.keys - tokens, [rng.usize(..40), rng.usize(..700)]);
            let (start, queries) =
                (rng.usize(..=tokens), [1, rng.usize(1..6), rng.usize(1..50)][rng.usize(..3)]);
            match rng.u8(..12) {
                0..3 => model.append(few.min(room))?,
                3..7 => model.append(many.min(room))?,
                7 => model.truncate(tokens.saturating_sub(few))?,
                8 => model.truncate(many)?,
                9 => model.shift(start..tokens.min(start + many / 3))?,
                10 => model.shift(tokens.min(few / 6)..tokens.min(few / 6 + many / 3))?,
                _ => model.save_and_load()?,
            }
            model.attend(queries.min(model.tokens.len()))?;
        }
    }
    Ok(())
}

fn each_format_pair(target: &Target) -> Outcome {
    for pair in without_f32(target.pairs()) {
        let mut model = Model::new(target, Case { kv_heads: 1, ..case(pair, 430) })?;
        model.append(430)?;
        model.attend(3)?;
    }
    Ok(())
}

fn queries_around_each_tile(target: &Target) -> Outcome {
    for (pair, dim) in target.main_pairs().into_iter().zip([128, 256, 64]) {
        let mut model =
            Model::new(target, Case { key_dim: dim, value_dim: dim, kv_heads: 1, ..case(pair, 560) })?;
        model.append(560)?;
        [1, 2, 3, 4, 5, 8, 9, 32, 33, 171, 172, 173, 557, 560]
            .into_iter()
            .try_for_each(|queries| model.attend(queries))?;
    }
    Ok(())
}

fn lengths_around_each_boundary(target: &Target) -> Outcome {
    for capacity in [1, 4, 5, 292, 293, 550] {
        let mut model = Model::new(target, case((Q8_0, Turbo4), capacity))?;
        for tokens in [1, 3, 4, 5, 16, 17, 291, 292, 293, 419, 420, 421, 547, 548, 549] {
            if tokens <= capacity {
                model.append(tokens - model.tokens.len())?;
                model.attend(tokens.min(5))?;
            }
        }
    }
    Ok(())
}

fn shifts_from_and_to_each_part(target: &Target) -> Outcome {
    // Of 600 tokens, 4 to 388 are compressed.
    let ends = [0, 2, 4, 5, 132, 300, 388, 389, 590, 600];
    for discarded in
        ends.into_iter().flat_map(|start| ends.map(|end| start..end)).filter(|range| range.start <= range.end)
    {
        let mut model = Model::new(target, Case { kv_heads: 1, ..case((Turbo4, Turbo3), 600) })?;
        model.append(600)?;
        model.shift(discarded.clone())?;
        model.append(discarded.len().min(200))?;
        model.attend(2)?;
    }
    Ok(())
}

fn a_large_shift_moves_in_pieces(target: &Target) -> Outcome {
    let mut model =
        Model::new(target, Case { kv_heads: 1, key_dim: 64, value_dim: 64, ..case((Q8_0, Turbo4), 9000) })?;
    model.append(9000)?;
    model.shift(50..57)?;
    model.attend(1)
}

/// The scores of all these queries with the mean keys pass what one part may have.
fn check_long_prompt(target: &Target, window: Option<usize>, max_bias: f32) -> Outcome {
    let (tokens, queries) = (66_000, 2100);
    let case = Case { key_dim: 32, value_dim: 32, group: 8, window, max_bias, ..case((Q8_0, Q8_0), tokens) };
    let mut model = Model::new(target, case.clone())?;
    let (rows, q) = (model.new_rows(tokens), model.new_queries(queries));
    model.give(&rows)?;
    let stored = saved_cache::tokens(&saved_cache::file_of(&model.cache)?)?;
    target.expect(stored.len() == tokens_of(&rows).len(), "every token is stored");
    let out = model.run(&q)?.ok_or("the call was refused")?;
    let (mut actual, mut expected) = (Vec::new(), Vec::new());
    for index @ [_, query, head] in q.indices().step_by(499).chain([[0, queries - 1, 15]]) {
        actual.extend(out.rows().decode(index));
        expected.extend(expected_row(
            &case,
            &stored,
            &q.rows().decode(index),
            (tokens - queries + query) as i64,
            head,
        ));
    }
    let limit = crate::reference::error_limit(target.path, case.k, case.v, case.out, tokens);
    target.expect_close(&actual, &expected, limit, "sampled rows");
    Ok(())
}

fn large_prompts_run_in_parts(target: &Target) -> Outcome {
    check_long_prompt(target, Some(700), 8.0)
}

fn large_prompts_see_every_run(target: &Target) -> Outcome {
    check_long_prompt(target, None, 0.0)
}

/// Reaches each kernel of the cache in few launches, for racecheck.
fn barriers(target: &Target) -> Outcome {
    let mut model =
        Model::new(target, Case { key_dim: 256, value_dim: 256, ..case(target.main_pairs()[0], 440) })?;
    model.append(440)?;
    model.shift(100..110)?;
    model.attend(5)
}
