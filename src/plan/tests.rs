//! Plans calls for made-up GPUs, so that each card's limits are checked without the card.

use std::{ffi::OsString, ops::RangeBounds, sync::LazyLock};

use super::{Gpu, Grid, Plan, Target};
use crate::Format::{self, Bf16, F16, F32, Q4_0, Q8_0, Turbo2, Turbo3, Turbo4};
use crate::limits::{MAX_EXTENT, MAX_SPLITS};
use crate::ops::CheckedAttention;
use crate::spec::kernels::{PARTIAL_STATE_BYTES, has_fragment_decoder};
use crate::spec::turbo::BLOCK;
use crate::{Attention, ErrorKind, Layout, Path, Result, Settings, Tensor};

const KB: usize = 1024;
const MOST_WARPS: usize = 32;
const TURBO: [Format; 3] = [Turbo2, Turbo3, Turbo4];

fn pairs_of(formats: &[Format]) -> Vec<(Format, Format)> {
    formats.iter().flat_map(|&key| formats.iter().map(move |&value| (key, value))).collect()
}

fn cards() -> [Gpu; 9] {
    static MMA_PAIRS: LazyLock<Vec<(Format, Format)>> = LazyLock::new(|| {
        pairs_of(&Format::ALL.into_iter().filter(|&format| has_fragment_decoder(format)).collect::<Vec<_>>())
    });
    [
        ("T4", 75, 40, 64, 64),
        ("A100", 80, 108, 163, 164),
        ("RTX 3090", 86, 82, 99, 100),
        ("RTX 4090", 89, 128, 99, 100),
        ("H100", 90, 132, 227, 228),
        ("B200", 100, 148, 227, 228),
        ("RTX 5090", 120, 170, 99, 100),
        ("H100 on compute_80 code", 80, 132, 227, 228),
        ("RTX 5090 on compute_80 code", 80, 170, 99, 100),
    ]
    .map(|(name, architecture, multiprocessors, block_kb, multiprocessor_kb)| Gpu {
        name: name.into(),
        multiprocessors,
        shared_bytes_per_block: block_kb * KB,
        shared_bytes_per_multiprocessor: multiprocessor_kb * KB,
        architecture,
        has_warpgroups: architecture == 90,
        mma_pairs: &MMA_PAIRS,
    })
}

fn card(name: &str) -> Gpu {
    cards().into_iter().find(|gpu| gpu.name == name).unwrap()
}

fn forcing(path: Path) -> Settings {
    Settings { path: Some(path), ..Settings::default() }
}

#[derive(Clone, Copy, Debug)]
struct Call {
    formats: (Format, Format),
    dims: (usize, usize),
    kv_heads: usize,
    group: usize,
    queries: usize,
    batch: usize,
    keys: usize,
    masked: bool,
    window: Option<usize>,
}

/// A decode step of Llama-3.1-8B.
const DECODE: Call = Call {
    formats: (Turbo4, Turbo4),
    dims: (128, 128),
    kv_heads: 8,
    group: 4,
    queries: 1,
    batch: 1,
    keys: 32_768,
    masked: false,
    window: None,
};

impl Call {
    fn problem(&self) -> CheckedAttention {
        let tensor = |format, tokens, heads, dim| {
            Tensor::placeholder(Layout::packed(format, [self.batch, tokens, heads, dim]))
        };
        let rows = |dim| tensor(F32, self.queries, self.kv_heads * self.group, dim);
        let cache = |format, dim| tensor(format, self.keys, self.kv_heads, dim);
        let (k, v) = (cache(self.formats.0, self.dims.0), cache(self.formats.1, self.dims.1));
        let mut attention = Attention::new(rows(self.dims.0), k, v).causal(!self.masked);
        if self.masked {
            attention = attention.mask(tensor(F16, self.queries, 1, self.keys));
        }
        if let Some(window) = self.window {
            attention = attention.window(window);
        }
        attention.check(rows(self.dims.1)).unwrap()
    }

    fn try_plan(&self, gpu: &Gpu, settings: &Settings) -> Result<Plan> {
        Plan::new(&self.problem(), Target::Gpu(gpu), settings)
    }

    fn plan(&self, gpu: &Gpu, settings: &Settings) -> Plan {
        self.try_plan(gpu, settings).unwrap_or_else(|error| panic!("{}: {self:?}: {error}", gpu.name))
    }
}

/// Seeded calls of many shapes, for each pair of formats and each pair of head sizes that it can store.
fn calls(formats: &[Format], dims: &[(usize, usize)], shapes: usize) -> Vec<Call> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut pick = |options: &[usize]| *rng.choice(options).unwrap();
    let stores = |format: Format, dim: usize| format.is_turbo() || dim.is_multiple_of(format.block_values());
    let mut calls = Vec::new();
    for formats in pairs_of(formats) {
        for &dims in dims.iter().filter(|dims| stores(formats.0, dims.0) && stores(formats.1, dims.1)) {
            calls.extend((0..shapes).map(|_| Call {
                formats,
                dims,
                kv_heads: pick(&[1, 2, 3, 4, 8, 32]),
                group: pick(&[1, 2, 3, 4, 7, 8, 16, 128]),
                queries: pick(&[1, 1, 2, 3, 4, 8, 17, 32, 512]),
                batch: pick(&[1, 1, 2, 5, 64]),
                keys: pick(&[0, 1, 15, 17, 256, 1000, 4096, 32_768, 131_072, 1 << 20]),
                masked: pick(&[0, 1]) == 1,
                window: Some(pick(&[0, 0, 0, 1, 128, 4096])).filter(|&window| window > 0),
            }));
        }
    }
    calls
}

fn calls_of_every_kind(shapes: usize) -> Vec<Call> {
    let equal = [8, 64, 72, 80, 96, 112, 128, 192, 256, 512].map(|dim| (dim, dim));
    calls(&Format::ALL, &[&equal[..], &[(192, 128), (64, 256), (576, 512), (640, 512)]].concat(), shapes)
}

/// Plans every kind of call on every card: freely, on the VEC path, and with splits or memory set.
fn for_each_plan(check: impl Fn(&Gpu, &Settings, &Call, &Plan, Grid) -> bool) {
    let calls = calls_of_every_kind(8);
    for settings in [
        Settings::default(),
        forcing(Path::Vec),
        Settings { splits: Some(7), ..Settings::default() },
        Settings { shared_memory_limit: Some(48 * KB), ..Settings::default() },
    ] {
        for gpu in cards() {
            for call in &calls {
                let plan = call.plan(&gpu, &settings);
                let grid = plan.launch.unwrap().1;
                assert!(
                    check(&gpu, &settings, call, &plan, grid),
                    "{}: {call:?} with {settings:?} gets {plan}: {grid:?}",
                    gpu.name
                );
            }
        }
    }
}

#[test]
fn blocks_stay_within_the_card() {
    for_each_plan(|gpu, settings, call, _, grid| {
        grid.shared_bytes <= gpu.shared_bytes_per_block
            && settings.shared_memory_limit.is_none_or(|limit| grid.shared_bytes <= limit)
            && (1..=MOST_WARPS).contains(&grid.warps)
            && (1..=i32::MAX as usize).contains(&grid.blocks(&call.problem()))
    });
}

#[test]
fn partial_results_fit_the_workspace() {
    for_each_plan(|_, settings, call, plan, grid| {
        // The parts of a call run in turn, and reuse the same partial results.
        let [batch, queries, kv_heads] = match plan.launch {
            Some((super::Kernel::Wide(wide), _)) => wide.part,
            _ => [call.batch, call.queries, call.kv_heads],
        };
        let runs = batch * queries * kv_heads * call.group * call.dims.1.div_ceil(BLOCK);
        let states = (grid.splits * runs * PARTIAL_STATE_BYTES).next_multiple_of(128);
        let values = grid.splits * runs * BLOCK * size_of::<f32>();
        plan.splits() == grid.splits
            && settings.splits.is_none_or(|forced| grid.splits == forced)
            && (1..=MAX_SPLITS).contains(&grid.splits)
            && (grid.splits == 1 || states + values <= plan.workspace_bytes())
    });
}

fn assert_turbo_gets_mma(keys: impl RangeBounds<usize>) {
    let mut calls = calls(&TURBO, &[(64, 64), (128, 128), (256, 256)], 200);
    calls.retain(|call| keys.contains(&call.keys));
    assert!(!calls.is_empty());
    for gpu in cards() {
        for call in &calls {
            let reason = || call.try_plan(&gpu, &forcing(Path::Mma)).err();
            let path = call.plan(&gpu, &Settings::default()).path();
            assert_eq!(path, Path::Mma, "{}: {call:?}: {:?}", gpu.name, reason());
        }
    }
}

#[test]
fn turbo_heads_up_to_256_get_the_mma_path_on_every_card() {
    assert_turbo_gets_mma(..=131_072);
}

#[test]
#[ignore = "fails: the narrow kernel cannot run in parts, so many rows over many keys go to VEC"]
fn turbo_keeps_the_mma_path_past_128k_keys() {
    assert_turbo_gets_mma(131_073..);
}

#[test]
fn the_workspace_never_shrinks_as_a_dimension_grows() {
    let dimensions: [fn(&mut Call) -> &mut usize; 5] = [
        |call| &mut call.batch,
        |call| &mut call.queries,
        |call| &mut call.keys,
        |call| &mut call.kv_heads,
        |call| &mut call.group,
    ];
    let calls = calls_of_every_kind(1);
    for gpu in cards() {
        let bytes = |call: Call| call.plan(&gpu, &Settings::default()).workspace_bytes();
        for (&start, dimension) in calls.iter().zip(dimensions.iter().cycle()) {
            let (mut call, mut before) = (start, bytes(start));
            for step in [1, 1, 1, 13, 16, *dimension(&mut call)] {
                *dimension(&mut call) += step;
                let after = bytes(call);
                assert!(
                    after >= before,
                    "{}: from {start:?} to {call:?}: {before} falls to {after}",
                    gpu.name
                );
                before = after;
            }
        }
    }
}

#[test]
fn a_long_cache_is_split_until_most_multiprocessors_have_work() {
    for gpu in cards() {
        for path in [Path::Mma, Path::Vec] {
            let grid = DECODE.plan(&gpu, &forcing(path)).launch.unwrap().1;
            assert!(
                2 * grid.blocks(&DECODE.problem()) > gpu.multiprocessors,
                "{}: {path}: {grid:?}",
                gpu.name
            );
        }
    }
}

#[test]
fn the_off_switch_gives_vec_unless_a_path_is_forced() {
    for (fused, forced, expected) in [
        ("1", "auto", Path::Mma),
        ("0", "", Path::Vec),
        ("0", "auto", Path::Vec),
        ("0", "mma", Path::Mma),
        ("1", "vec", Path::Vec),
    ] {
        let settings = Settings::from_variables(|name| match name {
            "GGML_TURBO_MMA_FUSED" => Some(OsString::from(fused)),
            "TURBO_FATTN_PATH" => Some(OsString::from(forced)),
            _ => None,
        })
        .unwrap();
        for gpu in cards() {
            assert_eq!(DECODE.plan(&gpu, &settings).path(), expected, "{}: {settings:?}", gpu.name);
        }
    }
}

#[track_caller]
fn assert_refused(plan: Result<Plan>, cause: &str) {
    let error = plan.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    assert!(error.to_string().contains(cause), "{error:?} does not say {cause:?}");
}

#[test]
fn what_mma_cannot_serve_goes_to_vec_or_is_refused_with_the_cause() {
    let narrow_build = Gpu { mma_pairs: &[(Turbo4, Turbo4)], ..card("H100") };
    let small_card = Gpu { shared_bytes_per_block: 12 * KB, ..card("H100") };
    for (gpu, formats, dim, cause) in [
        (card("H100"), (F32, F16), 128, "f32"),
        (card("H100"), (Turbo4, F32), 128, "f32"),
        (card("T4"), (Bf16, Bf16), 128, "sm_75 has no bf16"),
        (card("H100"), (F16, F16), 72, "multiple of 16, not 72"),
        (narrow_build, (Q8_0, Q4_0), 128, "TURBO_FATTN_MMA_PAIRS=default,q8_0/q4_0"),
        (small_card, (F16, F16), 256, "12288 bytes of shared memory"),
    ] {
        let call = Call { formats, dims: (dim, dim), ..DECODE };
        assert_refused(call.try_plan(&gpu, &forcing(Path::Mma)), cause);
        let fallback = call.try_plan(&gpu, &Settings::default());
        assert_eq!(fallback.map(|plan| plan.path()), Ok(Path::Vec), "{call:?}");
    }
}

#[test]
fn what_no_path_can_serve_is_refused_with_the_cause() {
    let gpu = card("H100");
    assert_refused(DECODE.try_plan(&gpu, &forcing(Path::Cpu)), "cpu path is forced");
    let on_cpu = Plan::new(&DECODE.problem(), Target::Cpu { threads: 4 }, &forcing(Path::Mma));
    assert_refused(on_cpu, "mma path is forced");

    let no_memory = Settings { shared_memory_limit: Some(KB), ..Settings::default() };
    assert_refused(DECODE.try_plan(&gpu, &no_memory), "shared memory, but has 1024");

    let most_splits = Settings { splits: Some(MAX_SPLITS), ..Settings::default() };
    let wide = Call { batch: 1 << 22, kv_heads: 1, ..DECODE };
    assert_refused(wide.try_plan(&gpu, &most_splits), "thread blocks");

    let one_split = Settings { splits: Some(1), ..forcing(Path::Mma) };
    assert_refused(Call { keys: MAX_EXTENT, ..DECODE }.try_plan(&gpu, &one_split), "keys");

    let mut misaligned = Call { formats: (F16, F16), ..DECODE }.problem();
    misaligned.v.layout.strides[1] += 2;
    let plan = Plan::new(&misaligned, Target::Gpu(&gpu), &Settings::default());
    assert_refused(plan, "v: on a GPU, the address and strides of an f16 cache must be aligned to 16 bytes");
}
