//! Random calls that mix every option. A failure prints its seed, from which the whole case follows.

use fastrand::Rng;
use turbo_fattn::Format;

use crate::harness::{Case, Mask, Need, Outcome, PATHS, Placement, Suite, Target};

const CASES_IN_A_TEST: u64 = 50;

pub fn register(suite: &mut Suite) {
    for first in (0..4).map(|test| test * CASES_IN_A_TEST) {
        let name = format!("random_calls_from_seed_{first}");
        suite.add(PATHS, Need::Nothing, module_path!(), &name, move |target| random_calls(target, first));
    }
    tests!(suite, PATHS, [repeats_give_the_same_bits]);
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn one_in(rng: &mut Rng, odds: usize) -> bool {
    rng.usize(..odds) == 0
}

pub fn random_placement(rng: &mut Rng, unit: usize) -> Placement {
    if !one_in(rng, 3) {
        return Placement::default();
    }
    let gaps = [(); 3].map(|()| pick(rng, &[0, 0, 1, 3, 8]));
    Placement { offset: rng.usize(..8), gaps, head_major: one_in(rng, 3) }.times(unit)
}

pub fn random_case(target: &Target, pairs: &[(Format, Format)], seed: u64) -> Case {
    const PLAIN: [Format; 4] = [Format::F32, Format::F32, Format::F16, Format::Bf16];
    const DIMS: [usize; 12] = [32, 64, 80, 96, 112, 128, 128, 128, 128, 192, 256, 512];
    let rng = &mut Rng::with_seed(seed);
    let (k, v) = pick(rng, pairs);
    let key_dim = pick(rng, &DIMS);
    let value_dim = if one_in(rng, 4) { pick(rng, &DIMS) } else { key_dim };
    let storable = |format: Format, dim| if format.is_turbo() { dim } else { format.stored_dim(dim) };
    let (q, out) = (pick(rng, &PLAIN), pick(rng, &PLAIN));
    let (batch, queries) = (pick(rng, &[1, 1, 2, 3]), pick(rng, &[1, 1, 1, 2, 3, 4, 5, 9]));
    let most_keys = pick(rng, &[20, 100, 100, 400]);
    let keys = rng.usize(1..most_keys);
    let mask = pick(rng, &[Mask::None, Mask::None, Mask::Biases, Mask::Holes, Mask::Runs]);
    let has_mask = mask != Mask::None;
    Case {
        key_dim: storable(k, key_dim),
        value_dim: storable(v, value_dim),
        batch,
        queries,
        keys,
        kv_heads: pick(rng, &[1, 1, 2, 2, 3, 4, 5]),
        group: pick(rng, &[1, 1, 2, 3, 4, 6, 7, 8]),
        q,
        out,
        q_place: random_placement(rng, q.alignment()),
        k_place: random_placement(rng, target.cache_alignment(k)),
        v_place: random_placement(rng, target.cache_alignment(v)),
        out_place: random_placement(rng, out.alignment()),
        mask_place: if has_mask { random_placement(rng, 2) } else { Placement::default() },
        broadcast: [(); 2].map(|()| batch > 1 && one_in(rng, 4)),
        mask,
        mask_per_head: has_mask && one_in(rng, 3),
        mask_per_stream: has_mask && rng.bool(),
        mask_spare: if has_mask { pick(rng, &[0, 0, 1, 7]) } else { 0 },
        causal: one_in(rng, 3),
        window: one_in(rng, 4).then(|| rng.usize(1..keys + 3)),
        first_position: one_in(rng, 4).then(|| rng.i64(-3..keys as i64 + 3)),
        scale: one_in(rng, 4).then(|| 0.01 + 0.04 * rng.f32()),
        softcap: pick(rng, &[0.0, 0.0, 0.0, 1.5, 30.0]),
        max_bias: pick(rng, &[0.0, 0.0, 0.0, 8.0]),
        sinks: one_in(rng, 4),
        query_rotated: one_in(rng, 4),
        output_rotated: one_in(rng, 4),
        splits: rng.bool().then(|| rng.usize(1..10)),
        seed,
        ..Case::new((k, v))
    }
}

fn random_calls(target: &Target, first_seed: u64) -> Outcome {
    let pairs = target.pairs();
    for seed in first_seed..first_seed + CASES_IN_A_TEST {
        target.check(&random_case(target, &pairs, seed));
    }
    Ok(())
}

fn repeats_give_the_same_bits(target: &Target) -> Outcome {
    let pairs = target.pairs();
    let random = (1000..1020).map(|seed| random_case(target, &pairs, seed));
    let long = target.main_pairs().into_iter().map(|pair| Case { keys: 1500, ..Case::new(pair) });
    for case in random.chain(long) {
        let problem = target.problem(&case);
        let Some(first) = target.check_problem(&problem) else { continue };
        for _ in 0..2 {
            let is_same = target.run(&problem)?.out == first.out;
            target.expect(is_same, format_args!("{case} [{}] repeats its bits", first.plan));
        }
    }
    Ok(())
}
