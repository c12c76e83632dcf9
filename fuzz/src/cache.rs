//! A cache and its calls.

use std::ffi::CString;
use std::path::Path;
use std::ptr;

use crate::Access::{Read, Write};
use crate::Caller;
use crate::c::*;

pub struct Cache {
    handle: *mut tfa_cache,
    pub heads: i64,
    query_heads: i64,
    /// The format and head size of keys and of values.
    pub sides: [(i32, i64); 2],
}

impl Cache {
    pub fn create(c: &mut Caller) -> Option<Self> {
        c.begin_call();
        let (heads, sides) = (c.size(1..=2), [c.stored(), c.stored()]);
        let query_heads = heads.saturating_mul(c.within(1..=3));
        let sinks = c.maybe(|c| c.words(Read, query_heads));
        let params = tfa_cache_params {
            device: c.device(),
            encoder: c.encoder(),
            kv_heads: heads,
            head_dim: sides[0].1,
            value_dim: sides[1].1,
            capacity: c.one_of(&[700, 1, 4, 5, 132, 260, 300]),
            key_format: sides[0].0,
            value_format: sides[1].0,
            scale: c.float(&[0.0, 0.5]),
            softcap: c.float(&[0.0, 30.0]),
            max_bias: c.float(&[0.0, 8.0]),
            window: c.maybe(|c| c.code(0..=300)),
            non_causal: c.code(0..=1),
            sink_count: (sinks.bytes / 4) as i32,
            sinks: sinks.data.cast(),
            settings: c.settings(),
            ..Default::default()
        };
        let (params, mut handle) = (c.sized(Read, params), ptr::null_mut());
        // SAFETY: the caller is honest about its memory.
        let created = c.succeeds(|| unsafe { tfa_cache_create(params, &mut handle) });
        assert_eq!(created, !handle.is_null());
        // Zero stands for a default.
        let or = |given, default| if given == 0 { default } else { given };
        let [(key_format, key_dim), (value_format, value_dim)] = sides;
        let sides = [
            (or(key_format.into(), TFA_FORMAT_Q8_0.into()) as i32, key_dim),
            (or(value_format.into(), TFA_FORMAT_TURBO4.into()) as i32, or(value_dim, key_dim)),
        ];
        created.then(|| Self { handle, heads, query_heads, sides })
    }

    /// Makes up to `most` calls, while the input lasts.
    pub fn live(&self, c: &mut Caller, most: usize, file: &Path) {
        for _ in 0..most {
            self.step(c, file);
            if c.is_spent() {
                break;
            }
        }
    }

    /// Makes any one call. It may save to `file` or load from it.
    pub fn step(&self, c: &mut Caller, file: &Path) {
        c.begin_call();
        let ([(_, key_dim), (_, value_dim)], tokens) = (self.sides, self.tokens());
        // SAFETY: the handle is live or null, and the caller is honest about its memory.
        unsafe {
            match c.byte() % 12 {
                0..4 => {
                    let count = c.one_of(&[1, 3, 33, 127, 130, 260]);
                    let [k, v] = [key_dim, value_dim].map(|dim| c.plain(Read, [1, count, self.heads, dim]));
                    self.call(c, |cache| tfa_cache_append(cache, &k, &v))
                }
                4 | 5 => {
                    let count = c.one_of(&[1, 2, 5, 33]);
                    let [q, out] = [(Read, key_dim), (Write, value_dim)]
                        .map(|(access, dim)| c.plain(access, [1, count, self.query_heads, dim]));
                    self.call(c, |cache| tfa_cache_attend(cache, &q, &out))
                }
                6 => {
                    let kept = c.size(0..=tokens);
                    self.call(c, |cache| tfa_cache_truncate(cache, kept))
                }
                7 | 8 => {
                    let (keep, [rope_start, rope_size]) = (c.within(0..=tokens), c.rotary(key_dim));
                    let params = tfa_cache_shift_params {
                        keep: c.int(keep),
                        discard: c.size(0..=tokens - keep),
                        frequencies: c.words(Read, rope_size / 2),
                        rope_style: c.code(TFA_ROPE_NEOX..=TFA_ROPE_INTERLEAVED),
                        reserved: c.int(0) as u32,
                        rope_start,
                        rope_size,
                        ..Default::default()
                    };
                    let params = c.sized(Read, params);
                    self.call(c, |cache| tfa_cache_shift(cache, params))
                }
                9 if c.flag() => self.call(c, |cache| tfa_cache_clear(cache)),
                9 => {
                    let info = c.sized(Write, tfa_cache_info::default());
                    self.call(c, |cache| tfa_cache_get_info(cache, info))
                }
                10 => {
                    if self.call(c, |cache| tfa_cache_save(cache, c_path(file).as_ptr())) {
                        assert_eq!(tfa_cache_load(self.handle, c_path(file).as_ptr()), TFA_OK);
                        assert_eq!(self.tokens(), tokens);
                    }
                    true
                }
                _ => self.load(c, file),
            }
        };
    }

    pub fn load(&self, c: &mut Caller, file: &Path) -> bool {
        // SAFETY: the handle is live or null.
        self.call(c, |cache| unsafe { tfa_cache_load(cache, c_path(file).as_ptr()) })
    }

    /// A call that fails must leave the cache as it was.
    fn call(&self, c: &mut Caller, call: impl FnOnce(*mut tfa_cache) -> i32) -> bool {
        let (before, handle) =
            (self.state(), if c.change().is_some() { ptr::null_mut() } else { self.handle });
        let succeeded = c.succeeds(|| call(handle));
        assert!(succeeded || self.state() == before, "a refused call changed the cache");
        succeeded
    }

    fn tokens(&self) -> i64 {
        let mut info = tfa_cache_info { struct_size: size_of::<tfa_cache_info>(), ..Default::default() };
        // SAFETY: the handle is live.
        assert_eq!(unsafe { tfa_cache_get_info(self.handle, &mut info) }, TFA_OK);
        info.tokens
    }

    /// Its length, its status word, and the status and bits of one query's attention.
    fn state(&self) -> (i64, u32, i32, Vec<u32>) {
        let mut rows = self.sides.map(|(_, dim)| vec![0.1f32.to_bits(); (self.query_heads * dim) as usize]);
        let [q, out] = rows.each_mut().map(|rows| tfa_tensor {
            data: rows.as_mut_ptr().cast(),
            bytes: 4 * rows.len(),
            format: TFA_FORMAT_F32.into(),
            shape: [1, 1, self.query_heads, rows.len() as i64 / self.query_heads],
            strides: [0; 3],
        });
        let mut word = 0;
        // SAFETY: the handle is live, and the tensors have their bytes.
        let status = unsafe {
            assert_eq!(tfa_cache_get_status_word(self.handle, &mut word), TFA_OK);
            tfa_cache_attend(self.handle, &q, &out)
        };
        let [_, out] = rows;
        (self.tokens(), word, status, out)
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again.
        unsafe { tfa_cache_destroy(self.handle) }
    }
}

fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_encoded_bytes()).unwrap()
}
