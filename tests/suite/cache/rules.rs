//! What the cache promises about its window, its size, and unusual values.

use turbo_fattn::Format::{self, F32, Q8_0, Turbo2, Turbo4};
use turbo_fattn::{KvCache, Layout, status};

use super::model::{Model, case, expected, tokens_of};
use crate::harness::{Case, DEVICES, Outcome, PATHS, Suite, Target, noise};
use crate::reference::relative_error;
use crate::saved_cache::{self, extent, file_of};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        DEVICES,
        [
            a_shared_bias_costs_at_most_twice_the_error,
            the_window_survives_a_rollback,
            bytes_do_not_depend_on_the_chunks,
            a_run_stores_its_mean_key,
            it_takes_a_tenth_more_than_its_blocks,
            huge_values_saturate,
            huge_tied_scores_share_the_weight,
        ]
    );
    tests!(suite, PATHS, [a_large_bias_is_restored_exactly, a_bad_token_reaches_only_its_queries]);
}

/// Like Qwen2.5's, most of its length is in a few values.
fn bias(model: &mut Model<'_>, length: f32) -> Vec<Vec<f32>> {
    let mut head = || {
        let values: Vec<_> = noise(&mut model.rng, 128, 1.0).iter().map(|value| value.powi(5)).collect();
        let size = values.iter().map(|value| value * value).sum::<f32>().sqrt();
        values.iter().map(|value| value * length / size).collect()
    };
    vec![head(), head()]
}

fn a_shared_bias_costs_at_most_twice_the_error(target: &Target) -> Outcome {
    for q_size in [1.0, 3.0] {
        let loss = |length| -> Outcome<f64> {
            let mut model = Model::new(target, Case { q_size, ..case((Q8_0, Turbo4), 2048) })?;
            model.cache = KvCache::builder(2, 128).capacity(2048).build(&target.stream)?;
            model.key_bias = bias(&mut model, length);
            let (rows, q) = (model.new_rows(2048), model.new_queries(8));
            model.give(&rows)?;
            model.loss(&q, &tokens_of(&rows))
        };
        let (plain, biased) = (loss(0.0)?, loss(900.0)?);
        target.expect(
            plain < 0.15 && biased <= 2.0 * plain,
            format_args!("{biased:.3} is within twice {plain:.3}"),
        );
    }
    Ok(())
}

/// Rounding Q to f16 would move the scores by about 0.02.
fn a_large_bias_is_restored_exactly(target: &Target) -> Outcome {
    for pair in target.main_pairs().into_iter().filter(|(keys, _)| !keys.is_plain()) {
        let mut model = Model::new(target, case(pair, 700))?;
        model.key_bias = bias(&mut model, 900.0);
        model.append(700)?;
        let q = model.new_queries(5);
        let out = model.run(&q)?.ok_or("the call was refused")?;
        target.expect_close(&out.values(), &expected(&model.case, &model.tokens, &q), 2e-3, &model.case);
    }
    target.expect(!target.main_pairs().is_empty(), "the path has a pair");
    Ok(())
}

fn the_window_survives_a_rollback(target: &Target) -> Outcome {
    let mut model = Model::new(target, Case { kv_heads: 1, ..case((Turbo4, Turbo4), 600) })?;
    for tokens in [291, 292, 293, 323, 324, 420] {
        model.append(tokens - model.tokens.len())?;
        model.truncate(tokens - 32)?;
        target.expect(
            model.tokens[tokens - 160..].iter().all(|token| token.mean.is_none()),
            "the window is exact",
        );
    }
    model.truncate(200)?;
    target.expect(
        extent(&file_of(&model.cache)?)? == (4..200, 200),
        "a deep rollback leaves tokens compressed",
    );
    model.append(400)?;
    model.attend(3)
}

fn bytes_do_not_depend_on_the_chunks(target: &Target) -> Outcome {
    let checksum = |chunk: usize| -> Outcome<String> {
        let mut model = Model::new(target, case((Turbo4, Turbo2), 700))?;
        let [k, v] = model.new_rows(700).map(|rows| rows.upload(&target.stream));
        let (mut k, mut v) = (k?, v?);
        for first in (0..700).step_by(chunk) {
            (k.offset, v.offset) = (first * k.layout.strides[1], first * v.layout.strides[1]);
            let layout = k.layout.with_tokens(chunk.min(700 - first));
            model.cache.append(k.view(layout), v.view(layout))?;
        }
        Ok(file_of(&model.cache)?.metadata["crc32"].clone())
    };
    for chunk in [7, 128, 300] {
        target.expect(
            checksum(chunk)? == checksum(700)?,
            format_args!("chunks of {chunk} give the same bytes"),
        );
    }
    Ok(())
}

fn a_run_stores_its_mean_key(target: &Target) -> Outcome {
    let mut model = Model::new(target, case((Turbo4, Turbo4), 500))?;
    let rows = model.new_rows(500);
    model.give(&rows)?;
    let (given, stored) = (tokens_of(&rows), saved_cache::tokens(&file_of(&model.cache)?)?);
    for start in [4, 132] {
        let mean = |value: usize| {
            given[start..start + 128].iter().map(|token| token.sides[0][1][value]).sum::<f64>() / 128.0
        };
        let stored = stored[start + 127].mean.as_ref().ok_or("the run is not compressed")?;
        target.expect_close(&stored[1], &(0..128).map(mean).collect::<Vec<_>>(), 5e-4, "the mean");
    }
    Ok(())
}

fn it_takes_a_tenth_more_than_its_blocks(target: &Target) -> Outcome {
    for (format, dim) in Format::ALL
        .into_iter()
        .filter(|&format| format != F32)
        .flat_map(|format| [(format, 128), (format, 256)])
    {
        let cache =
            KvCache::builder(2, dim).capacity(32_768).formats(format, format).build(&target.stream)?;
        let (bytes, blocks) = (cache.bytes(), 2 * Layout::packed(format, [1, 32_768, 2, dim]).bytes());
        target.expect(
            (blocks..=blocks + blocks / 10).contains(&bytes),
            format_args!("{format}: {bytes} for {blocks}"),
        );
    }
    Ok(())
}

/// Powers of two keep every score exact, and so tied.
fn huge_tied_scores_share_the_weight(target: &Target) -> Outcome {
    let mut model = Model::new(target, case((Q8_0, Q8_0), 1000))?;
    let (mut rows, mut q) = (model.new_rows(1000), model.new_queries(1));
    rows[0].repeat(&[1.0; 128]);
    q.repeat(&[(1u32 << 30) as f32; 128]);
    model.give(&rows)?;
    model.tokens = saved_cache::tokens(&file_of(&model.cache)?)?;
    let out = model.run(&q)?.ok_or("the call was refused")?;
    model.judge(&q, &out);
    Ok(())
}

fn huge_values_saturate(target: &Target) -> Outcome {
    for token in [2, 50, 399] {
        let mut model = Model::new(target, Case { q: F32, ..case((Q8_0, Turbo4), 400) })?;
        let (mut rows, q) = (model.new_rows(400), model.new_queries(2));
        rows[1].set_row([0, token, 1], &[125_000.0]);
        model.give(&rows)?;
        let out = model.run(&q)?.ok_or("the call was refused")?;
        target.expect(model.cache.status()? == status::SATURATED, "the status tells of it");
        target.expect(out.values().iter().all(|value| value.is_finite()), "the output is finite");
        model.cache.clear()?;
        target.expect((model.cache.status()?, model.cache.tokens()?) == (0, 0), "a cleared cache is as new");
    }
    Ok(())
}

fn a_bad_token_reaches_only_its_queries(target: &Target) -> Outcome {
    let (tokens, pair) = (450, target.main_pairs()[0]);
    for (token, side, value) in [
        (2, 0, f32::NAN),
        (200, 0, f32::INFINITY),
        (200, 1, f32::NAN),
        (440, 1, f32::INFINITY),
        (440, 0, -f32::INFINITY),
    ] {
        let mut model = Model::new(target, Case { group: 1, window: Some(300), ..case(pair, 800) })?;
        let (mut rows, q) = (model.new_rows(tokens), model.new_queries(tokens));
        let given = tokens_of(&rows);
        rows[side].set_row([0, token, 1], &[1.0, value]);
        model.give(&rows)?;
        let Some(out) = model.run(&q)? else { continue };
        let sees = |[_, query, head]: [usize; 3]| head == 1 && (token..token + 300).contains(&query);
        let clean = expected(&model.case, &given, &q);
        let is_right = |(index, clean): ([usize; 3], &[f64])| {
            let row = out.rows().decode(index);
            if sees(index) {
                row.iter().any(|value| value.is_nan())
            } else {
                relative_error(&row, clean) < 1.0
            }
        };
        target.expect(
            out.indices().zip(clean.chunks(128)).all(is_right),
            format_args!("token {token}, side {side}"),
        );
        target.expect(model.cache.status()? == status::NON_FINITE, "the status tells of it");

        // Nothing is left of it after a rollback.
        model.cache.truncate(token)?;
        model.tokens = saved_cache::tokens(&file_of(&model.cache)?)?;
        model.attend(1)?;
        model.append(300)?;
        model.attend(2)?;
    }
    Ok(())
}
