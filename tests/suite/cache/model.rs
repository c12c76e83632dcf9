//! A cache beside a plain list of its tokens. After each change, its saved bytes are held against the list, which
//! then takes their values, so that attention can be judged by the usual limits.

use std::ops::Range;

use fastrand::Rng;
use turbo_fattn::{Buffer, Format, KvCache, KvCacheBuilder, Rope, RopeStyle};

use crate::harness::{Case, HostTensor, Outcome, Target, judge, noise};
use crate::reference::{self, Options, relative_error};
use crate::saved_cache::{self, Token};

const FIRST_TOKENS: usize = 4;
/// The window, and what may be rolled back.
const RECENT_TOKENS: usize = 128 + 32;
const RUN_TOKENS: usize = 128;
const F16_ERROR: f64 = 5e-4;

/// What encoding may lose of a token's values, or of its key less the mean.
fn format_error(format: Format) -> f64 {
    match format {
        Format::Turbo2 => 0.45,
        Format::Turbo3 => 0.25,
        Format::Turbo4 | Format::Q4_0 => 0.15,
        Format::Q8_0 => 0.01,
        Format::Bf16 => 4e-3,
        _ => 0.0,
    }
}

fn length(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

fn distance(a: &[Vec<f64>], b: &[Vec<f64>]) -> f64 {
    length(a.iter().flatten().zip(b.iter().flatten()).map(|(a, b)| a - b))
}

fn sink(head: usize) -> f32 {
    head as f32 % 5.0 - 1.0
}

/// A cache for a case's heads, formats and options, with room for its keys.
pub fn builder(target: &Target, case: &Case) -> KvCacheBuilder {
    let mut builder = KvCache::builder(case.kv_heads, case.key_dim)
        .value_dim(case.value_dim)
        .capacity(case.keys)
        .formats(case.k, case.v)
        .causal(case.causal)
        .softcap(case.softcap)
        .max_bias(case.max_bias)
        .settings(&target.settings(case));
    if let Some(window) = case.window {
        builder = builder.window(window);
    }
    if let Some(scale) = case.scale {
        builder = builder.scale(scale);
    }
    if case.sinks {
        builder.sinks(&(0..case.kv_heads * case.group).map(sink).collect::<Vec<_>>())
    } else {
        builder
    }
}

/// A causal case with room for `keys`.
pub fn case(pair: (Format, Format), keys: usize) -> Case {
    Case { keys, causal: true, ..Case::new(pair) }
}

/// One output row in f64, for a query at `position`.
pub fn expected_row(case: &Case, tokens: &[Token], q: &[f64], position: i64, head: usize) -> Vec<f64> {
    let options = Options {
        scale: case.scale.map_or((case.key_dim as f64).sqrt().recip(), f64::from),
        softcap: case.softcap.into(),
        slope: reference::alibi_slope(case.max_bias.into(), head, case.kv_heads * case.group),
        position,
        causal: case.causal,
        window: case.window,
        sink: case.sinks.then(|| sink(head).into()),
        mask: None,
    };
    let side = |side: usize| move |key: usize| &tokens[key].sides[side][head / case.group];
    reference::attend(q, tokens.len(), side(0), side(1), case.value_dim, &options)
}

pub fn expected(case: &Case, tokens: &[Token], q: &HostTensor) -> Vec<f64> {
    let first = tokens.len() as i64 - q.layout.tokens() as i64;
    let row = |index @ [_, query, head]: [usize; 3]| {
        expected_row(case, tokens, &q.rows().decode(index), first + query as i64, head)
    };
    q.indices().flat_map(row).collect()
}

/// The tokens of K and V as they were given.
pub fn tokens_of(sides: &[HostTensor; 2]) -> Vec<Token> {
    let [_, tokens, heads, _] = sides[0].layout.shape;
    let rows =
        |side: &HostTensor, token| (0..heads).map(|head| side.rows().decode([0, token, head])).collect();
    (0..tokens)
        .map(|token| Token { sides: sides.each_ref().map(|side| rows(side, token)), mean: None })
        .collect()
}

pub struct Model<'a> {
    pub target: &'a Target,
    pub case: Case,
    pub cache: KvCache,
    pub tokens: Vec<Token>,
    pub rng: Rng,
    /// What all keys of a head share.
    pub key_bias: Vec<Vec<f32>>,
    history: String,
}

impl<'a> Model<'a> {
    pub fn new(target: &'a Target, case: Case) -> Outcome<Self> {
        let (cache, mut rng) = (builder(target, &case).build(&target.stream)?, Rng::with_seed(case.seed));
        let key_bias = (0..case.kv_heads).map(|_| noise(&mut rng, case.key_dim, 1.5)).collect();
        Ok(Self { target, case, cache, tokens: Vec::new(), rng, key_bias, history: String::new() })
    }

    pub fn new_rows(&mut self, count: usize) -> [HostTensor; 2] {
        let case = &self.case;
        let blank = |dim, place| HostTensor::new(case.q, [1, count, case.kv_heads, dim], place);
        let (mut k, mut v) = (blank(case.key_dim, case.k_place), blank(case.value_dim, case.v_place));
        k.fill(|[.., head]| {
            noise(&mut self.rng, case.key_dim, 1.0)
                .iter()
                .zip(&self.key_bias[head])
                .map(|(own, shared)| own + shared)
                .collect()
        });
        v.fill(|_| noise(&mut self.rng, case.value_dim, 1.0));
        [k, v]
    }

    pub fn new_queries(&mut self, count: usize) -> HostTensor {
        let case = &self.case;
        let mut q =
            HostTensor::new(case.q, [1, count, case.kv_heads * case.group, case.key_dim], case.q_place);
        q.fill(|_| noise(&mut self.rng, case.key_dim, case.q_size));
        q
    }

    /// Gives the cache rows, and leaves the list alone.
    pub fn give(&mut self, [k, v]: &[HostTensor; 2]) -> Outcome {
        let stream = &self.target.stream;
        Ok(self.cache.append(k.upload(stream)?.tensor(), v.upload(stream)?.tensor())?)
    }

    pub fn append(&mut self, count: usize) -> Outcome {
        let rows = self.new_rows(count);
        self.give(&rows)?;
        self.tokens.extend(tokens_of(&rows));
        self.settle(format!("append {count}"), usize::MAX)
    }

    pub fn truncate(&mut self, tokens: usize) -> Outcome {
        self.cache.truncate(tokens)?;
        self.tokens.truncate(tokens);
        self.settle(format!("truncate {tokens}"), usize::MAX)
    }

    pub fn shift(&mut self, discarded: Range<usize>) -> Outcome {
        let (is_interleaved, pairs) = (self.rng.bool(), self.rng.usize(1..=self.case.key_dim / 2));
        let start = self.rng.usize(0..=self.case.key_dim - 2 * pairs);
        let frequencies: Vec<_> = (0..pairs).map(|pair| 1e-4f32.powf(pair as f32 / pairs as f32)).collect();
        let style = if is_interleaved { RopeStyle::Interleaved } else { RopeStyle::Neox };
        let on_device = Buffer::from_slice(&self.target.stream, &frequencies)?;
        self.cache.shift(discarded.clone(), Rope::new(style, 2 * pairs, &on_device).starting_at(start))?;
        self.tokens.drain(discarded.clone());
        for key in self.tokens[discarded.start..].iter_mut().flat_map(|token| &mut token.sides[0]) {
            *key = reference::rope(key, start, is_interleaved, &frequencies, -(discarded.len() as i64));
        }
        self.settle(
            format!("shift {discarded:?}"),
            if discarded.is_empty() { usize::MAX } else { discarded.start },
        )
    }

    /// Goes on with another cache, of another capacity, that has loaded this one's file.
    pub fn save_and_load(&mut self) -> Outcome {
        let (folder, q) = (tempfile::tempdir()?, self.new_queries(self.tokens.len().min(3)));
        let (path, before) = (folder.path().join("cache"), self.run(&q)?);
        self.cache.save(&path)?;
        self.cache = builder(self.target, &self.case)
            .capacity(self.cache.capacity() + 300)
            .build(&self.target.stream)?;
        let earlier = self.new_rows(300);
        self.give(&earlier)?;
        self.cache.load(&path)?;
        let same_bits = self.run(&q)? == before;
        self.target.expect(
            same_bits,
            format_args!("{}:{}: a loaded cache gives the same bits", self.case, self.history),
        );
        self.settle("load".into(), usize::MAX)
    }

    /// Checks what the cache stores after a change, in which the keys from `moved` on were turned.
    pub fn settle(&mut self, change: String, moved: usize) -> Outcome {
        self.history += &format!(" {change};");
        let stored = saved_cache::tokens(&saved_cache::file_of(&self.cache)?)?;
        let verdict = self.check(&stored, moved, self.cache.tokens()?);
        self.target
            .note(format_args!("{}:{}", self.case, self.history), verdict)
            .ok_or("the cache is wrong")?;
        self.tokens = stored;
        Ok(())
    }

    fn check(&self, stored: &[Token], moved: usize, reported: usize) -> Result<(), String> {
        let count = self.tokens.len();
        let exact = stored.iter().filter(|token| token.mean.is_none()).count();
        if [stored.len(), reported] != [count; 2] || exact >= FIRST_TOKENS + RECENT_TOKENS + RUN_TOKENS {
            return Err(format!(
                "{} tokens, {reported} reported and {exact} exact, for {count}",
                stored.len()
            ));
        }
        for (position, (given, stored)) in self.tokens.iter().zip(stored).enumerate() {
            let (was_compressed, is_compressed) = (given.mean.is_some(), stored.mean.is_some());
            let is_misplaced = match (was_compressed, is_compressed) {
                (false, true) => position + RECENT_TOKENS >= count,
                (true, false) => position >= FIRST_TOKENS,
                _ => false,
            };
            if is_misplaced {
                return Err(format!("token {position} is compressed: {is_compressed}"));
            }
            for (side, format) in [self.case.k, self.case.v].into_iter().enumerate() {
                let values = &given.sides[side];
                let size = length(values.iter().flatten().copied());
                let encoded = stored
                    .mean
                    .as_ref()
                    .map_or(0.0, |mean| if side == 0 { distance(values, mean) } else { size });
                let is_untouched = was_compressed && is_compressed && (side == 1 || position < moved);
                let allowed =
                    if is_untouched { 0.0 } else { F16_ERROR * size + format_error(format) * encoded };
                let error = distance(values, &stored.sides[side]);
                if error.is_nan() || error > allowed {
                    return Err(format!(
                        "side {side} of token {position} is off by {error:.2e}, not {allowed:.2e}"
                    ));
                }
            }
        }
        Ok(())
    }

    pub fn blank_output(&self, queries: usize) -> HostTensor {
        let case = &self.case;
        HostTensor::guarded(
            case.out,
            [1, queries, case.kv_heads * case.group, case.value_dim],
            case.out_place,
        )
    }

    /// Nothing if a forced kernel refuses the call, as it may.
    pub fn run(&mut self, q: &HostTensor) -> Outcome<Option<HostTensor>> {
        let stream = &self.target.stream;
        let mut out = self.blank_output(q.layout.tokens()).upload(stream)?;
        match self.cache.attend(q.upload(stream)?.tensor(), out.tensor_mut()) {
            Err(error)
                if error.kind() == turbo_fattn::ErrorKind::Unsupported
                    && self.target.may_refuse(&self.case) =>
            {
                Ok(None)
            }
            outcome => Ok(outcome.map(|()| out.download())?.map(Some)?),
        }
    }

    pub fn judge(&self, q: &HostTensor, out: &HostTensor) {
        let case = Case { queries: q.layout.tokens(), ..self.case.clone() };
        let verdict = match out.guards_are_intact() {
            true => judge(&case, self.target.path, &out.values(), &expected(&case, &self.tokens, q)),
            false => Err("bytes outside the output's rows were written".into()),
        };
        self.target.note(format_args!("{case}:{} attend", self.history), verdict);
    }

    pub fn attend(&mut self, queries: usize) -> Outcome {
        let q = self.new_queries(queries);
        if let Some(out) = self.run(&q)? {
            self.judge(&q, &out);
        }
        Ok(())
    }

    /// How far attention is from that over `given` tokens, with nothing quantised.
    pub fn loss(&mut self, q: &HostTensor, given: &[Token]) -> Outcome<f64> {
        let out = self.run(q)?.ok_or("the call was refused")?;
        Ok(relative_error(&out.values(), &expected(&self.case, given, q)))
    }
}
