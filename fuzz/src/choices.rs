//! Turns the fuzzer's bytes into the fields of a call.

use std::ops::RangeInclusive;

use crate::c::*;

/// About as many as the largest call has.
const FIELDS: u8 = 128;
/// A call starts with the sizes that its operands share. They change most often, since the operands then still agree.
const SHARED_FIELDS: u8 = 8;
const EDGES: [i64; 10] = [128, 256, 512, 640, 1024, 1 << 28, 1 << 30, 1 << 31, 1 << 32, 1 << 62];
const FLOATS: [f32; 9] =
    [0.0, -1.0, 1e-45, 1e-30, 1e30, f32::MAX, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];

pub struct Choices<'a> {
    bytes: &'a [u8],
    /// Which fields of the present call change, and how.
    changes: Vec<[u8; 2]>,
    field: u8,
}

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, changes: Vec::new(), field: 0 }
    }

    /// Chooses up to three of the fields that follow to be changed.
    pub fn begin_call(&mut self) {
        let field = |byte| if byte < FIELDS { byte } else { byte % SHARED_FIELDS };
        self.changes = (0..self.byte() % 4).map(|_| [field(self.byte()), self.byte()]).collect();
        self.field = 0;
    }

    /// Counts a field, and says how it changes, if it does.
    pub fn change(&mut self) -> Option<u8> {
        self.field = self.field.saturating_add(1);
        self.changes.iter().find(|[field, _]| field + 1 == self.field).map(|&[_, how]| how)
    }

    pub fn is_spent(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.bytes.split_off_first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[usize::from(self.byte()) % options.len()]
    }

    pub fn within(&mut self, range: RangeInclusive<i64>) -> i64 {
        let count = range.end() - range.start() + 1;
        let high = if count > 256 { self.byte() } else { 0 };
        range.start() + i64::from(u16::from_be_bytes([high, self.byte()])) % count
    }

    /// A field that is usually `valid`.
    pub fn int(&mut self, valid: i64) -> i64 {
        let near = [1, -1, 2, 8, -8, valid, valid / -2].map(|step| valid.wrapping_add(step));
        match self.change().map(usize::from) {
            None => valid,
            Some(how @ ..48) => [0, 0, -1, i64::MAX, i64::MIN, -(1 << 30)][how % 6],
            Some(how @ ..112) => near[how % near.len()],
            Some(how @ ..176) => how as i64 - 112,
            Some(how) => EDGES[how % EDGES.len()] + [0, -1, 1][how % 3],
        }
    }

    pub fn size(&mut self, valid: RangeInclusive<i64>) -> i64 {
        let valid = self.within(valid);
        self.int(valid)
    }

    pub fn one_of(&mut self, valid: &[i64]) -> i64 {
        let valid = self.pick(valid);
        self.int(valid)
    }

    pub fn code(&mut self, valid: RangeInclusive<i32>) -> i32 {
        self.size((*valid.start()).into()..=(*valid.end()).into()) as i32
    }

    pub fn float(&mut self, valid: &[f32]) -> f32 {
        let valid = self.pick(valid);
        self.change().map_or(valid, |how| FLOATS[usize::from(how) % FLOATS.len()])
    }

    pub fn device(&mut self) -> i32 {
        self.int(TFA_DEVICE_CPU.into()) as i32
    }

    pub fn encoder(&mut self) -> i32 {
        self.code(TFA_ENCODER_DEFAULT..=TFA_ENCODER_NEAREST)
    }

    pub fn plain_format(&mut self) -> i32 {
        self.code(TFA_FORMAT_F32..=TFA_FORMAT_BF16)
    }

    /// Any format, and a head size that it holds.
    pub fn stored(&mut self) -> (i32, i64) {
        let format = self.code(TFA_FORMAT_F32..=TFA_FORMAT_TURBO4);
        let step = if [TFA_FORMAT_Q8_0, TFA_FORMAT_Q4_0].contains(&format) { 32 } else { 8 };
        (format, self.one_of(&[step, 3 * step, 5 * step, 64, 128, 160, 256]))
    }

    /// The start and the size of the rotary values in a head.
    pub fn rotary(&mut self, dim: i64) -> [i64; 2] {
        let dim = dim.clamp(2, 1024);
        let size = 2 * self.within(1..=dim / 2);
        [self.size(0..=dim - size), self.int(size)]
    }
}
