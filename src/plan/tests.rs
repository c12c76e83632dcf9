//! Plans calls for made-up GPUs, so that each card's limits are checked without the card.

use std::{ffi::OsString, sync::LazyLock};

use super::{Gpu, Kernel, Pass, Plan, Target};
use crate::Format::{self, Bf16, F16, F32, Q4_0, Q8_0, Turbo2, Turbo3, Turbo4};
use crate::limits::{MAX_EXTENT, MAX_ROWS, MAX_SPLITS};
use crate::ops::CheckedAttention;
use crate::spec::kernels::{LIST_ITEM_BYTES, PARTIAL_STATE_BYTES, has_fragment_decoder};
use crate::spec::turbo::BLOCK;
use crate::{Attention, ErrorKind, Layout, MemoryMut, Path, Result, Sequences, Settings, Tensor};

const KB: usize = 1024;
const MOST_WARPS: usize = 32;
const TURBO: [Format; 3] = [Turbo2, Turbo3, Turbo4];

fn pairs_of(formats: &[Format]) -> Vec<(Format, Format)> {
    formats.iter().flat_map(|&key| formats.iter().map(move |&value| (key, value))).collect()
}

pub(super) fn cards() -> [Gpu; 9] {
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

pub(super) fn card(name: &str) -> Gpu {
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
    /// Zero for a contiguous cache.
    page: usize,
    /// It needs pages.
    ragged: bool,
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
    page: 0,
    ragged: false,
};

impl Call {
    fn problem(&self) -> CheckedAttention {
        let tensor = |format, shape| Tensor::placeholder(Layout::packed(format, shape));
        let is_ragged = self.ragged && self.page > 0;
        let [batch, tokens] =
            if is_ragged { [1, self.batch * self.queries] } else { [self.batch, self.queries] };
        let rows = |dim| tensor(F32, [batch, tokens, self.kv_heads * self.group, dim]);
        let [entries, keys] = if self.page > 0 { [1000, self.page] } else { [self.batch, self.keys] };
        let cache = |format, dim| tensor(format, [entries, keys, self.kv_heads, dim]);
        let (k, v) = (cache(self.formats.0, self.dims.0), cache(self.formats.1, self.dims.1));
        let mut attention = Attention::new(rows(self.dims.0), k, v).causal(!self.masked);
        if self.masked {
            attention = attention.mask(tensor(F16, [batch, tokens, 1, self.keys]));
        }
        if self.page > 0 {
            let none = MemoryMut::none;
            let paged = Sequences::new(self.batch, none()).paged(none(), self.keys.div_ceil(self.page));
            let sequences = if is_ragged { paged.ragged(none(), self.queries) } else { paged };
            attention = attention.sequences(sequences.most_keys(self.keys));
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
                page: pick(&[0, 0, 0, 8, 16, 256]),
                ragged: pick(&[0, 1]) == 1,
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
fn for_each_pass(check: impl Fn(&Gpu, &Settings, &Call, &Plan, &Pass) -> bool) {
    let calls = calls_of_every_kind(8);
    for settings in [
        Settings::default(),
        forcing(Path::Vec),
        Settings { splits: Some(7), ..Settings::default() },
        Settings { shared_memory_limit: Some(48 * KB), ..Settings::default() },
        Settings { workspace_limit: Some(100 * KB), ..Settings::default() },
    ] {
        for gpu in cards() {
            for call in &calls {
                let plan = call.plan(&gpu, &settings);
                for pass in plan.passes() {
                    assert!(
                        check(&gpu, &settings, call, &plan, pass),
                        "{}: {call:?} with {settings:?} gets {plan}: {pass:?}",
                        gpu.name
                    );
                }
            }
        }
    }
}

#[test]
fn blocks_stay_within_the_card() {
    for_each_pass(|gpu, settings, call, _, pass @ Pass { grid, .. }| {
        grid.shared_bytes <= gpu.shared_bytes_per_block
            && settings.shared_memory_limit.is_none_or(|limit| grid.shared_bytes <= limit)
            && (1..=MOST_WARPS).contains(&grid.warps)
            && (1..=i32::MAX as usize).contains(&pass.blocks(pass.part, call.group))
    });
}

#[test]
fn partial_results_and_lists_fit_the_workspace() {
    for_each_pass(|_, settings, call, plan, Pass { kernel, grid, part, listing, .. }| {
        // The parts of a call run in turn, and reuse the same partial results.
        let unlisted =
            if grid.splits > 1 { part.iter().product::<usize>() * call.group * grid.splits } else { 0 };
        let runs = listing.map_or(unlisted, |listing| listing.partial_columns * part[2])
            * call.dims.1.div_ceil(BLOCK);
        let states = (runs * PARTIAL_STATE_BYTES).next_multiple_of(128);
        let values = runs * if *kernel == Kernel::Vec { F32 } else { F16 }.row_bytes(BLOCK);
        let list = listing.map_or(0, |listing| (listing.items + listing.merges) * LIST_ITEM_BYTES);
        settings.splits.is_none_or(|forced| grid.splits == forced && plan.splits() == forced)
            && (1..=MAX_SPLITS).contains(&grid.splits)
            && states + values <= plan.scratch_offset
            && plan.scratch_offset + list <= plan.workspace_bytes()
            && (*settings != Settings::default() || plan.workspace_bytes() <= 128 * KB * KB)
    });
}

#[test]
fn a_list_has_room_for_the_blocks_of_equal_sequences() {
    for_each_pass(|_, settings, call, _, Pass { grid, part: [batch, tokens, _], listing, .. }| {
        listing.is_none_or(|listing| {
            let queries = call.queries.min(*tokens);
            let is_served = (listing.queries.least..=listing.queries.most).contains(&call.queries);
            let blocks = batch * tokens / queries * (queries * call.group).div_ceil(grid.block_columns);
            !is_served || blocks * settings.splits.unwrap_or(1) <= listing.items
        })
    });
}

#[test]
fn turbo_heads_up_to_256_get_the_mma_path_on_every_card() {
    let calls = calls(&TURBO, &[(64, 64), (128, 128), (256, 256)], 200);
    for gpu in cards() {
        for call in &calls {
            let reason = || call.try_plan(&gpu, &forcing(Path::Mma)).err();
            let plan = call.plan(&gpu, &Settings::default());
            let is_mma = plan.passes().all(|pass| pass.kernel != Kernel::Vec);
            assert!(is_mma, "{}: {call:?}: {:?}", gpu.name, reason());
        }
    }
}

#[test]
fn passes_serve_each_query_once() {
    let (gpu, settings) = (card("H100"), Settings::default());
    let tokens = |queries| {
        Call { queries, ..DECODE }.plan(&gpu, &settings).passes().map(|pass| pass.tokens).collect::<Vec<_>>()
    };
    assert_eq!(tokens(512), [[0, 512]]);
    assert_eq!(tokens(33), [[32, 33], [0, 32]]);

    let counts = |queries| {
        let plan = Call { queries, batch: 8, page: 16, ragged: true, ..DECODE }.plan(&gpu, &settings);
        let served = plan.passes().filter_map(|pass| pass.listing).map(|listing| listing.queries);
        served.map(|queries| [queries.least, queries.most]).collect::<Vec<_>>()
    };
    assert_eq!(counts(8), [[1, usize::MAX]]);
    assert_eq!(counts(512), [[1, 2], [3, 8], [9, usize::MAX]]);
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
    let mut calls = calls_of_every_kind(1);
    calls.retain(|call| call.batch * call.queries * call.kv_heads * call.group <= MAX_ROWS / 128);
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
            let pass = *DECODE.plan(&gpu, &forcing(path)).passes().last().unwrap();
            assert!(
                2 * pass.blocks(pass.part, DECODE.group) > gpu.multiprocessors,
                "{}: {path}: {pass:?}",
                gpu.name
            );
        }
    }
}

#[test]
fn a_few_queries_keep_enough_warps_busy_on_consumer_cards() {
    for gpu in ["T4", "RTX 3090", "RTX 4090", "RTX 5090"].map(card) {
        for (format, queries) in
            TURBO.into_iter().flat_map(|format| [1, 2, 4, 8, 16].map(|count| (format, count)))
        {
            let plan = Call { formats: (format, format), queries, ..DECODE }.plan(&gpu, &Settings::default());
            assert!(
                plan.passes().all(|pass| pass.grid.warps >= 8),
                "{}: {queries} queries get {plan}",
                gpu.name
            );
        }
    }
}

#[test]
fn a_long_quantised_cache_is_copied_without_gaps() {
    for (dim, kv_heads) in [(128, 8), (256, 3), (256, 8)] {
        let call = Call { formats: (Q8_0, Turbo3), dims: (dim, dim), kv_heads, keys: 1 << 17, ..DECODE };
        let pass = *call.plan(&card("H100"), &Settings::default()).passes().last().unwrap();
        assert_eq!(pass.grid.block_heads, kv_heads, "{pass:?}");
    }
}

#[test]
fn only_sequences_that_may_be_long_are_listed() {
    for (keys, is_listed) in [(500, false), (32_768, true)] {
        let plan = Call { batch: 4, page: 16, keys, ..DECODE }.plan(&card("H100"), &Settings::default());
        assert!(plan.passes().all(|pass| pass.listing.is_some() == is_listed), "{keys} keys get {plan}");
    }
}

#[test]
fn a_plan_does_not_depend_on_earlier_calls() {
    let changes: [fn(&mut Call); 8] = [
        |call| call.keys /= 9,
        |call| call.batch += 7,
        |call| call.queries += 3,
        |call| call.group += 5,
        |call| call.masked ^= true,
        |call| call.window = Some(300),
        |call| call.page = 8,
        |call| call.formats.1 = Turbo2,
    ];
    for start in calls(&TURBO, &[(128, 128), (256, 256)], 3) {
        for (gpu, change) in cards().iter().flat_map(|gpu| changes.map(|change| (gpu, change))) {
            let (mut call, settings) = (start, Settings::default());
            call.plan(gpu, &settings);
            change(&mut call);
            let first = std::thread::scope(|scope| scope.spawn(|| call.plan(gpu, &settings)).join().unwrap());
            assert_eq!(call.plan(gpu, &settings), first, "{}: {call:?} after {start:?}", gpu.name);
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

#[test]
fn a_small_workspace_does_not_shred_a_prompt() {
    let prompt = Call { queries: 512, keys: 131_072, ..DECODE };
    for gpu in cards() {
        for megabytes in [1, 4, 16, 128] {
            let plan = prompt
                .plan(&gpu, &Settings { workspace_limit: Some(megabytes * KB * KB), ..Settings::default() });
            let Pass { kernel, part: [_, queries, heads], .. } = *plan.passes().last().unwrap();
            let slab_keys = if let Kernel::Wide(wide) = kernel { wide.slab_keys } else { None };
            let launches = prompt.queries.div_ceil(queries)
                * prompt.kv_heads.div_ceil(heads)
                * prompt.keys.div_ceil(slab_keys.unwrap_or(prompt.keys));
            assert!(
                launches <= 400 && (megabytes < 128 || slab_keys.is_some()),
                "{}: {megabytes} MB: {launches} of {plan}",
                gpu.name
            );
        }
    }
}

#[test]
fn prompts_get_tensor_cores_without_a_narrow_kernel() {
    for gpu in cards().map(|gpu| Gpu { mma_pairs: &[], ..gpu }) {
        let prompt = Call { formats: (Q8_0, Q4_0), queries: 41, group: 1, ..DECODE };
        assert_eq!(prompt.plan(&gpu, &Settings::default()).path(), Path::Mma, "{}", gpu.name);
    }
}

#[test]
fn prompts_get_tensor_cores_over_caches_that_the_narrow_kernel_refuses() {
    let misaligned_pages = Call { formats: (Turbo3, Turbo3), kv_heads: 4, page: 1, ..DECODE };
    let odd_heads = Call { formats: (F16, Turbo4), dims: (72, 72), ..DECODE };
    for gpu in cards().into_iter().filter(|gpu| !gpu.has_warpgroups) {
        for (call, group) in [(misaligned_pages, 1), (misaligned_pages, 4), (odd_heads, 1), (odd_heads, 4)] {
            let prompt = Call { queries: 64, group, ..call };
            assert_eq!(prompt.plan(&gpu, &Settings::default()).path(), Path::Mma, "{}: {prompt:?}", gpu.name);
        }
    }
}

#[test]
fn a_long_sum_without_a_workspace_finds_the_one_number_of_teams_that_serves() {
    let call = Call { formats: (Q8_0, F16), dims: (256, 256), kv_heads: 10, keys: 300_000, ..DECODE };
    let settings = Settings { workspace_limit: Some(0), ..forcing(Path::Mma) };
    assert_eq!(call.plan(&card("RTX 3090"), &settings).passes().map(|pass| pass.grid.warps).max(), Some(3));
}

#[test]
fn the_vec_path_splits_long_sequences_however_many_there_are() {
    for page in [0, 16] {
        let call = Call { formats: (F32, F32), batch: 2048, keys: 1 << 20, page, ..DECODE };
        let pass = *call.plan(&card("H100"), &Settings::default()).passes().last().unwrap();
        assert!(
            pass.grid.splits >= 8 && pass.listing.is_none_or(|listing| listing.pace.longest_split <= 1 << 17),
            "{pass:?}"
        );
    }
}

#[test]
fn empty_calls_and_tiny_limits_are_planned() {
    let gpu = card("H100");
    for call in [
        Call { queries: 0, ..DECODE },
        Call { batch: 0, ..DECODE },
        Call { batch: 1 << 30, queries: 0, keys: 9, ..DECODE },
    ] {
        call.plan(&gpu, &Settings { splits: Some(7), ..Settings::default() });
    }
    let settings = Settings { workspace_limit: Some(1000), ..Settings::default() };
    assert!(Call { batch: 4, page: 16, ..DECODE }.plan(&gpu, &settings).workspace_bytes() <= 1000);
}
