//! Calls any function of the C header.

#![no_main]

use std::ffi::{CStr, CString};

use turbo_fattn_fuzz::Access::{Read, Write};
use turbo_fattn_fuzz::c::*;
use turbo_fattn_fuzz::{Cache, Caller};

const ABSENT: tfa_memory = tfa_memory { data: std::ptr::null_mut(), bytes: 0 };

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let c = &mut Caller::new(bytes);
    let calls = [attention, append, conversion, merge, shift, copy, lightning, cross_entropy, cache, formats];
    let call = c.pick(&calls);
    c.begin_call();
    call(c);
});

fn run<P>(c: &mut Caller, function: unsafe extern "C" fn(*const P) -> i32, params: P) {
    let params = c.sized(Read, params);
    // SAFETY: the caller is honest about its memory.
    c.succeeds(|| unsafe { function(params) });
}

/// The workspace that the call's plan asks for.
fn workspace<P, Plan: Default>(
    c: &mut Caller,
    function: unsafe extern "C" fn(*const P, *mut Plan) -> i32,
    params: P,
) -> tfa_memory {
    let (params, plan) = (c.sized(Read, params), c.sized(Write, Plan::default()));
    // SAFETY: the caller is honest about its memory. Each plan starts with its own size, and then the workspace's.
    let bytes = unsafe {
        let words = plan.cast::<usize>();
        if c.succeeds(|| function(params, plan)) && *words >= 16 { *words.add(1) } else { 0 }
    };
    c.memory(Write, bytes)
}

fn padded(dim: i64) -> i64 {
    dim.saturating_add(127) / 128 * 128
}

/// An index type, and a list of it unless it is none.
fn indices(c: &mut Caller, count: i64, end: i64) -> (i32, tfa_memory) {
    let (index_type, list) = match c.pick(&[TFA_INDEX_NONE, TFA_INDEX_I32, TFA_INDEX_I64]) {
        TFA_INDEX_NONE => (TFA_INDEX_NONE, ABSENT),
        TFA_INDEX_I32 => (TFA_INDEX_I32, c.indices(4, count, end)),
        _ => (TFA_INDEX_I64, c.indices(8, count, end)),
    };
    (c.int(index_type.into()) as i32, list)
}

fn attention(c: &mut Caller) {
    let (count, queries, heads) = (c.size(1..=3), c.one_of(&[1, 2, 5, 17, 70]), c.size(1..=2));
    let (q_heads, flags) = (heads.saturating_mul(c.size(1..=3)), c.code(0..=31));
    let ((k_format, k_dim), (v_format, v_dim)) = (c.stored(), c.stored());
    let (has_sequences, is_paged, is_ragged) = c.pick(&[
        (false, false, false),
        (true, false, false),
        (true, true, false),
        (true, false, true),
        (true, true, true),
    ]);
    let (entries, tokens, table_width) = match is_paged {
        true => (c.size(1..=5), c.one_of(&[1, 2, 16, 64, 256]), c.size(1..=5)),
        false => (c.pick(&[count, 1]), c.one_of(&[0, 1, 7, 33, 64, 130, 520]), 0),
    };
    let keys = tokens.saturating_mul(table_width.max(1));
    let sequences = has_sequences.then(|| {
        let sequences = tfa_sequences {
            count: c.int(count),
            lengths: c.indices(4, count, keys.saturating_add(1)),
            most_keys: c.one_of(&[0, keys, keys / 2]),
            page_table: if is_paged {
                c.indices(4, count.saturating_mul(table_width), entries)
            } else {
                ABSENT
            },
            table_width: c.int(table_width),
            query_starts: if is_ragged { c.starts(count, queries) } else { ABSENT },
            most_queries: c.one_of(&[0, is_ragged.into()]),
            ..Default::default()
        };
        c.sized(Read, sequences).cast_const()
    });
    let batch = if is_ragged { 1 } else { count };
    let rows = |dim| [batch, queries, q_heads, dim];
    let rotated =
        |flag, format, dim| if flags & flag != 0 && format >= TFA_FORMAT_TURBO2 { padded(dim) } else { dim };
    let mask_shape = [c.pick(&[1, batch]), queries, c.pick(&[1, q_heads]), keys];
    let mut params = tfa_attention_params {
        device: c.device(),
        flags: flags as u32,
        q: c.plain(Read, rows(rotated(TFA_QUERY_ROTATED, k_format, k_dim))),
        k: c.tensor(Read, k_format, [entries, tokens, heads, k_dim]),
        v: c.tensor(Read, v_format, [entries, tokens, heads, v_dim]),
        out: c.plain(Write, rows(rotated(TFA_OUTPUT_ROTATED, v_format, v_dim))),
        mask: c.maybe(|c| c.tensor(Read, TFA_FORMAT_F16, mask_shape)),
        sinks: c.maybe(|c| c.words(Read, q_heads)),
        scale: c.float(&[0.0, 0.5]),
        softcap: c.float(&[0.0, 30.0]),
        max_bias: c.float(&[0.0, 8.0]),
        window: c.maybe(|c| c.code(0..=200)),
        first_position: if flags & TFA_HAS_FIRST_POSITION != 0 { c.size(-80..=600) } else { c.int(0) },
        settings: c.settings(),
        sequences: sequences.unwrap_or_default(),
        log_sum_exp: c.maybe(|c| c.tensor(Write, TFA_FORMAT_F32, rows(1))),
        status_word: c.status_word(),
        ..Default::default()
    };
    params.workspace = workspace(c, tfa_attention_plan, params);
    run(c, tfa_attention, params);
}

fn append(c: &mut Caller) {
    let (batch, tokens, heads, room) = (c.size(1..=3), c.size(0..=9), c.size(1..=3), c.one_of(&[16, 1, 32]));
    let is_paged = c.flag();
    let entries = if is_paged { c.size(1..=4) } else { batch };
    let side = |c: &mut Caller| {
        let (format, dim) = c.stored();
        (c.plain(Read, [batch, tokens, heads, dim]), c.tensor(Write, format, [entries, room, heads, dim]))
    };
    let ((k, k_cache), (v, v_cache)) = (side(c), c.maybe(side));
    let end = room.saturating_mul(if is_paged { entries } else { 1 });
    let (index_type, list) = indices(c, batch.saturating_mul(tokens), end);
    let (rows, slots) = if is_paged { (ABSENT, list) } else { (list, ABSENT) };
    let params = tfa_append_params {
        device: c.device(),
        index_type,
        k,
        k_cache,
        v,
        v_cache,
        first_row: c.one_of(&[0, room.saturating_sub(tokens)]),
        rows,
        status_word: c.status_word(),
        slots,
        encoder: c.encoder(),
        reserved: c.int(0) as u32,
        ..Default::default()
    };
    run(c, tfa_append, params);
}

fn conversion(c: &mut Caller) {
    let (batch, tokens, heads) = (c.size(1..=2), c.size(0..=9), c.size(1..=3));
    let ((stored, dim), (other, _), plain) = (c.stored(), c.stored(), c.plain_format());
    let (dim, second_plain) = (if c.flag() { c.size(1..=700) } else { dim }, c.plain_format());
    let (function, from, to) = c.pick::<(unsafe extern "C" fn(_) -> _, _, _)>(&[
        (tfa_encode, (plain, dim), (stored, dim)),
        (tfa_decode, (stored, dim), (plain, dim)),
        (tfa_convert, (stored, dim), (other, dim)),
        (tfa_rotate, (plain, dim), (second_plain, padded(dim))),
        (tfa_unrotate, (plain, padded(dim)), (second_plain, dim)),
    ]);
    let params = tfa_convert_params {
        device: c.device(),
        encoder: c.encoder(),
        source: c.tensor(Read, from.0, [batch, tokens, heads, from.1]),
        destination: c.tensor(Write, to.0, [batch, tokens, heads, to.1]),
        status_word: c.status_word(),
        ..Default::default()
    };
    run(c, function, params);
}

fn merge(c: &mut Caller) {
    let (batch, queries, heads, dim) = (c.size(1..=2), c.size(0..=5), c.size(1..=3), c.one_of(&[8, 72, 512]));
    let stacked = batch.saturating_mul(c.size(0..=5));
    let params = tfa_merge_params {
        device: c.device(),
        reserved: c.int(0) as u32,
        parts: c.plain(Read, [stacked, queries, heads, dim]),
        part_log_sum_exps: c.tensor(Read, TFA_FORMAT_F32, [stacked, queries, heads, 1]),
        out: c.plain(Write, [batch, queries, heads, dim]),
        log_sum_exp: c.maybe(|c| c.tensor(Write, TFA_FORMAT_F32, [batch, queries, heads, 1])),
        ..Default::default()
    };
    run(c, tfa_merge, params);
}

fn shift(c: &mut Caller) {
    let (batch, tokens, heads, (format, dim)) = (c.size(1..=3), c.size(0..=9), c.size(1..=3), c.stored());
    let (keys, listed, [rope_start, rope_size]) =
        (batch.saturating_mul(tokens), c.size(0..=9), c.rotary(dim));
    let (index_type, slots) = indices(c, listed, keys);
    let is_listed = index_type != TFA_INDEX_NONE;
    let params = tfa_shift_params {
        device: c.device(),
        index_type,
        k_cache: c.tensor(Write, format, [batch, tokens, heads, dim]),
        offsets: c.indices(4, if is_listed { listed } else { keys }, 4),
        frequencies: c.words(Read, rope_size / 2),
        rope_style: c.code(TFA_ROPE_NEOX..=TFA_ROPE_INTERLEAVED),
        encoder: c.encoder(),
        rope_start,
        rope_size,
        count: c.int(if is_listed { listed } else { 0 }),
        slots,
        status_word: c.status_word(),
        ..Default::default()
    };
    run(c, tfa_shift, params);
}

fn copy(c: &mut Caller) {
    let (pages, page_size, heads, count) = (c.size(1..=5), c.size(1..=17), c.size(1..=3), c.size(0..=4));
    let pool = |c: &mut Caller| {
        let (format, dim) = c.stored();
        c.tensor(Write, format, [pages, page_size, heads, dim])
    };
    let params = tfa_copy_pages_params {
        device: c.device(),
        reserved: c.int(0) as u32,
        k_pool: pool(c),
        v_pool: c.maybe(pool),
        count: c.int(count),
        pairs: c.indices(4, count.saturating_mul(2), pages),
        status_word: c.status_word(),
        ..Default::default()
    };
    run(c, tfa_copy_pages, params);
}

fn lightning(c: &mut Caller) {
    let (count, tokens, heads) = (c.size(1..=3), c.one_of(&[1, 0, 2, 5, 17, 70]), c.size(1..=2));
    let (k_dim, v_dim) = (c.one_of(&[64, 128]), c.one_of(&[64, 128]));
    let (format, is_ragged, has_slots) = (c.code(TFA_FORMAT_F16..=TFA_FORMAT_BF16), c.flag(), c.flag());
    let rows = |dim| [if is_ragged { 1 } else { count }, tokens, heads, dim];
    let pool = [if has_slots { c.size(1..=3) } else { count }, heads, v_dim, k_dim];
    let state = |c: &mut Caller, access| c.maybe(|c| c.tensor(access, TFA_FORMAT_F32, pool));
    let final_state = state(c, Write);
    let mut params = tfa_lightning_params {
        device: c.device(),
        flags: c.one_of(&[0, TFA_HAS_SCALE.into()]) as u32,
        q: c.tensor(Read, format, rows(k_dim)),
        k: c.tensor(Read, format, rows(k_dim)),
        v: c.tensor(Read, format, rows(v_dim)),
        out: c.tensor(Write, format, rows(v_dim)),
        rates: c.list(4, heads, |c, _| c.float(&[0.1, 0.0, 50.0]).to_bits().into()),
        initial_state: if c.flag() { final_state } else { state(c, Read) },
        final_state,
        slots: if has_slots { c.indices(4, count, pool[0]) } else { ABSENT },
        starts: if is_ragged { c.starts(count, tokens) } else { ABSENT },
        count: c.int(if is_ragged { count } else { 0 }),
        most_tokens: c.one_of(&[0, is_ragged.into()]),
        scale: c.float(&[0.0, 0.5]),
        reserved: c.int(0) as u32,
        settings: c.settings(),
        status_word: c.status_word(),
        ..Default::default()
    };
    params.workspace = workspace(c, tfa_lightning_plan, params);
    run(c, tfa_lightning, params);
}

fn cross_entropy(c: &mut Caller) {
    let (batch, length, classes) = (c.size(1..=2), c.one_of(&[1, 0, 3, 17, 140]), c.size(1..=300));
    let (hidden, format, flags) = (c.size(1..=40), c.plain_format(), c.code(0..=31));
    let (x, w, vector) = ([batch, length, 1, hidden], [1, classes, 1, hidden], [1, 1, 1, classes]);
    let (tokens, reduction) = (batch.saturating_mul(length), c.code(TFA_REDUCTION_MEAN..=TFA_REDUCTION_NONE));
    let count_if = |is_per_token| if is_per_token { tokens } else { 1 };
    let (results, dw_format) = (count_if(reduction == TFA_REDUCTION_NONE), c.pick(&[format, TFA_FORMAT_F32]));
    let mut params = tfa_cross_entropy_params {
        device: c.device(),
        flags: flags as u32,
        x: c.tensor(Read, format, x),
        w: c.tensor(Read, format, w),
        targets: c.indices(8, tokens, classes),
        bias: c.maybe(|c| c.plain(Read, vector)),
        class_weights: c.maybe(|c| c.words(Read, classes)),
        upstream: c.maybe(|c| c.words(Read, count_if(flags & TFA_LOSS_UPSTREAM_PER_TOKEN != 0))),
        ignore_index: if flags & TFA_LOSS_HAS_IGNORE_INDEX != 0 { c.size(-1..=2) } else { c.int(0) },
        reduction,
        label_smoothing: c.float(&[0.0, 0.1, 1.0]),
        softcap: c.float(&[0.0, 30.0]),
        z_loss: c.float(&[0.0, 0.01]),
        gradient_scale: c.float(&[0.0, 2.0]),
        reserved: c.int(0) as u32,
        loss: c.words(Write, results),
        dx: c.maybe(|c| c.plain(Write, x)),
        dw: c.maybe(|c| c.tensor(Write, dw_format, w)),
        db: c.maybe(|c| c.plain(Write, vector)),
        predictions: c.maybe(|c| c.words(Write, tokens.saturating_mul(2))),
        accuracy: c.maybe(|c| c.words(Write, results)),
        status_word: c.status_word(),
        workspace_limit: c.maybe(|c| c.size(0..=1023).saturating_mul(256)) as usize,
        ..Default::default()
    };
    params.workspace = workspace(c, tfa_cross_entropy_plan, params);
    run(c, tfa_cross_entropy, params);
}

fn cache(c: &mut Caller) {
    if let Some(cache) = Cache::create(c) {
        cache.live(c, 8, &tempfile::tempdir().unwrap().path().join("cache"));
    }
}

fn formats(c: &mut Caller) {
    let (format, dim) = c.stored();
    let name: Vec<_> = (0..8).map(|_| c.byte()).take_while(|&byte| byte != 0).collect();
    // SAFETY: the name is a C string, as is the version.
    unsafe {
        assert!(tfa_row_bytes(format, dim) == 0 || tfa_block_values(format) > 0);
        let named = tfa_format_from_name(CString::new(name).unwrap().as_ptr());
        assert_eq!(named == TFA_FORMAT_NONE, tfa_block_values(named) == 0);
        assert_eq!(CStr::from_ptr(tfa_version()).to_bytes_with_nul(), TFA_VERSION);
    }
}
