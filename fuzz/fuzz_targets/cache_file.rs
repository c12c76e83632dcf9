//! Loads a file that is written as `docs/cache.md` says but for a few changes, and then uses the cache.

#![no_main]

use std::fs;

use serde_json::{Map, json};
use turbo_fattn_fuzz::c::*;
use turbo_fattn_fuzz::{Cache, Caller};

const FORMATS: [&str; 9] = ["", "f32", "f16", "bf16", "q8_0", "q4_0", "turbo2", "turbo3", "turbo4"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let c = &mut Caller::new(bytes);
    let Some(cache) = Cache::create(c) else { return };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cache");
    cache.step(c, &path);
    c.begin_call();
    fs::write(&path, file(c, &cache)).unwrap();
    if cache.load(c, &path) {
        cache.live(c, 3, &path);
    }
});

fn word(c: &mut Caller, valid: &'static str) -> &'static str {
    let others = ["", "U8", "F16", "F32", "F4", "BOOL", "I64", "keys", "key_means", "turbo4", "\0"];
    c.change().map_or(valid, |how| others[usize::from(how) % others.len()])
}

fn file(c: &mut Caller, cache: &Cache) -> Vec<u8> {
    let (heads, [keys, values]) = (c.int(cache.heads), cache.sides);
    let (exact, compressed) = (c.size(0..=270), c.one_of(&[0, 1, 127, 128, 129, 256, 300]));
    // SAFETY: it takes any numbers.
    let row_bytes = |(format, dim)| unsafe { tfa_row_bytes(format, dim) } as i64;
    let mut tensors = vec![
        ("exact_keys", "F16", exact, keys.1),
        ("exact_values", "F16", exact, values.1),
        ("keys", "U8", compressed, row_bytes(keys)),
        ("values", "U8", compressed, row_bytes(values)),
    ];
    if (keys.0 > TFA_FORMAT_BF16) != c.change().is_some() {
        tensors.push(("key_means", "F16", compressed.saturating_add(127) / 128, keys.1));
    }

    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, dtype, rows, width) in tensors {
        let shape = [rows, heads, width].map(|extent| c.int(extent));
        let bytes = shape.into_iter().fold(if dtype == "F16" { 2 } else { 1 }, i64::saturating_mul);
        let start = data.len() as i64;
        let offsets = [start, start.saturating_add(bytes)].map(|offset| c.int(offset) as u64);
        data.extend(c.filler(if (0..1 << 20).contains(&bytes) { bytes as usize } else { 0 }));
        let shape = &shape.map(|extent| extent as u64)[..c.int(3).clamp(0, 3) as usize];
        let tensor = json!({"dtype": word(c, dtype), "shape": shape, "data_offsets": offsets});
        header.insert(word(c, name).into(), tensor);
    }
    let fields = json!({
        word(c, "kind"): word(c, "turbo-fattn KvCache"),
        word(c, "version"): c.int(1).to_string(),
        word(c, "key_format"): word(c, FORMATS[keys.0 as usize]),
        word(c, "value_format"): word(c, FORMATS[values.0 as usize]),
        word(c, "crc32"): format!("{:08x}", c.int(crc32fast::hash(&data).into())),
    });
    header.insert(word(c, "__metadata__").into(), fields);

    let mut text = serde_json::to_vec(&header).unwrap();
    for _ in 0..c.pick(&[0, 0, 0, 0, 1, 4]) {
        let place = c.within(0..=text.len() as i64 - 1) as usize;
        let removed = usize::from(c.flag());
        text.splice(place..place + removed, [c.byte()]);
    }
    let mut file = [&c.int(text.len() as i64).to_le_bytes()[..], &text, &data].concat();
    file.resize(c.int(file.len() as i64).clamp(0, file.len() as i64 + 8) as usize, 0);
    file
}
