//! Times the operators around attention, each beside a kernel that only reads its input.

use turbo_fattn::Format::{self, F16, F32, Q8_0, Turbo3, Turbo4};
use turbo_fattn::{Buffer, CopyPages, Layout, MemoryMut, Result, Rope, RopeStyle, Shift, convert, merge};

use crate::batches::LLAMA;
use crate::support::pages::{Paging, shuffled_pages};
use crate::support::pool::{Noise, Pool};
use crate::support::timer::{Effort, Rotation, Timer};

const KEYS: usize = 32_768;
const PARTS: usize = 8;

#[derive(Clone, Copy)]
pub enum Upkeep {
    Merge { queries: usize },
    Shift { format: Format },
    CopyPages { format: Format, pages: usize },
    Convert { from: Format, to: Format },
}

impl Upkeep {
    pub const ALL: [Self; 14] = [
        Self::Merge { queries: 1 },
        Self::Merge { queries: 64 },
        Self::Merge { queries: 512 },
        Self::Shift { format: Turbo4 },
        Self::Shift { format: Turbo3 },
        Self::Shift { format: Q8_0 },
        Self::Shift { format: F16 },
        Self::CopyPages { format: Turbo4, pages: 1 },
        Self::CopyPages { format: Turbo4, pages: 1024 },
        Self::CopyPages { format: F16, pages: 1024 },
        Self::Convert { from: F16, to: Turbo4 },
        Self::Convert { from: Turbo4, to: F16 },
        Self::Convert { from: Q8_0, to: Turbo3 },
        Self::Convert { from: Turbo4, to: Turbo4 },
    ];

    pub fn label(self) -> String {
        match self {
            Self::Merge { queries } => format!("merge\t{PARTS} parts of {queries} queries"),
            Self::Shift { format } => format!("shift\t{KEYS} keys in {format}"),
            Self::CopyPages { format, pages } => format!("copy\t{pages} pages in {format}"),
            Self::Convert { from, to } => format!("convert\t{KEYS} keys from {from} to {to}"),
        }
    }
}

pub struct Times {
    pub us: f64,
    pub read_us: f64,
}

/// Everything has the heads of [`LLAMA`], and caches are of K alone.
pub struct Rig<'a> {
    pub timer: &'a Timer,
    pub noise: &'a Noise,
    pub paging: Paging,
}

impl Rig<'_> {
    pub fn measure(&self, upkeep: Upkeep) -> Result<Times> {
        match upkeep {
            Upkeep::Merge { queries } => self.merge(queries),
            Upkeep::Shift { format } => self.shift(format),
            Upkeep::CopyPages { format, pages } => self.copy_pages(format, pages),
            Upkeep::Convert { from, to } => self.convert(from, to),
        }
    }

    fn merge(&self, queries: usize) -> Result<Times> {
        let stream = &self.timer.stream;
        let rows = |parts, dim| Layout::packed(F32, [parts, queries, LLAMA.q_heads, dim]);
        let (parts, log_sum_exps) = (rows(PARTS, LLAMA.dim), rows(PARTS, 1));
        let log_sum_exps = Pool::random(stream, log_sum_exps, 1, self.noise)?;
        let mut out = Pool::zeroed(stream, rows(1, LLAMA.dim), 1)?;
        self.time(parts, parts.bytes(), |parts, copy| {
            merge(stream, parts.tensor(copy), log_sum_exps.tensor(0), out.tensor_mut(0), None)
        })
    }

    fn shift(&self, format: Format) -> Result<Times> {
        let (stream, pool, pairs) = (&self.timer.stream, self.pool(format, KEYS), LLAMA.dim / 2);
        let frequencies: Vec<f32> =
            (0..pairs).map(|pair| 5e5_f32.powf(-(pair as f32) / pairs as f32)).collect();
        let frequencies = Buffer::from_slice(stream, &frequencies)?;
        let offsets = Buffer::from_slice(stream, &vec![-1000_i32; KEYS])?;
        let rope = Rope::new(RopeStyle::Neox, LLAMA.dim, &frequencies);
        self.time(pool, pool.bytes(), |pool, copy| {
            Shift::new(pool.tensor_mut(copy), &offsets, rope).run(stream)
        })
    }

    fn copy_pages(&self, format: Format, pages: usize) -> Result<Times> {
        let (stream, pool) = (&self.timer.stream, self.pool(format, 2 * pages * self.paging.page_size));
        let pairs = Buffer::from_slice(stream, &shuffled_pages(2 * pages))?;
        self.time(pool, pool.bytes() / 2, |pool, copy| {
            CopyPages::new(pages, &pairs, pool.tensor_mut(copy)).run(stream)
        })
    }

    fn convert(&self, from: Format, to: Format) -> Result<Times> {
        let (stream, source) = (&self.timer.stream, self.pool(from, KEYS));
        // One destination would stay in the L2.
        let copies = Rotation::new(source.bytes(), source.bytes()).copies;
        let mut destination = Pool::zeroed(stream, self.pool(to, KEYS), copies)?;
        self.time(source, source.bytes(), |source, copy| {
            convert(stream, source.tensor(copy), destination.tensor_mut(copy), None)
        })
    }

    fn pool(&self, format: Format, keys: usize) -> Layout {
        let cache = Layout::packed(format, [1, keys, LLAMA.kv_heads, LLAMA.dim]);
        self.paging.pool(cache, self.paging.pages_for(keys))
    }

    /// `operator` is one of the four above, and reads `read_bytes` of a copy of `input`.
    fn time(
        &self,
        input: Layout,
        read_bytes: usize,
        mut operator: impl FnMut(&mut Pool, usize) -> Result<()>,
    ) -> Result<Times> {
        let (timer, rotation) = (self.timer, Rotation::new(read_bytes, input.bytes()));
        let mut input = Pool::random(&timer.stream, input, rotation.copies, self.noise)?;
        let read = |copy| timer.stream.read_through(input.tail(copy, read_bytes), MemoryMut::none());
        // SAFETY: each closure runs one operator, over buffers that outlive the timing.
        unsafe {
            let read_us = timer.microseconds(rotation, Effort::FULL, read)?;
            let us = timer.microseconds(rotation, Effort::FULL, |copy| operator(&mut input, copy))?;
            Ok(Times { us, read_us })
        }
    }
}
