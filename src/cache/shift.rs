//! The context shift of a cache: cut it at the gap, and append what followed with its keys turned back.

use std::ops::Range;

use super::KvCache;
use super::store::{Rows, exact_rows};
use crate::error::{Result, ensure};
use crate::ops::View;
use crate::spec::cache::{FIRST_TOKENS, RING_TOKENS, RUN_TOKENS};
use crate::{Buffer, Format, Layout, Rope, Shift};

/// Compressed tokens that move at a time.
const MOVED_TOKENS: usize = 32 * RUN_TOKENS;

/// Where tokens wait between their old place and their new one.
struct Staging<'a> {
    /// K and V in f32, and V's bytes.
    decoded: [Rows; 2],
    values: Rows,
    offsets: Buffer,
    rope: Rope<'a>,
}

impl KvCache {
    /// Drops the tokens at the `discarded` positions, and moves the later ones back to close the gap.
    ///
    /// Their keys are turned to their new positions by `rope`, which encodes the compressed ones again. Values keep
    /// their bytes.
    pub fn shift(&mut self, discarded: Range<usize>, rope: Rope<'_>) -> Result<()> {
        self.require_no_capture("shift")?;
        let before = self.read_length()?;
        let (tokens, compressed) = (before.tokens(), before.compressed());
        ensure!(
            discarded.start <= discarded.end && discarded.end <= tokens,
            Invalid,
            "discarded: {discarded:?} must be a range within the cache's {tokens} tokens"
        );
        // All that can be refused is tried before anything changes.
        let mut staging = self.staging(tokens - discarded.end, discarded.len(), rope)?;
        self.turn(&mut staging, 0)?;
        if discarded.is_empty() {
            return Ok(());
        }

        self.truncate(discarded.start)?;
        let mut start = discarded.end;
        while start < tokens {
            let end = match (start - discarded.len()).checked_sub(FIRST_TOKENS) {
                // A piece ends with a run, whose new mean then replaces none that is still needed.
                Some(row) if compressed.contains(&start) => {
                    let end = compressed.end.min(start + MOVED_TOKENS - row % RUN_TOKENS);
                    self.move_compressed(&mut staging, start - FIRST_TOKENS..end - FIRST_TOKENS, row)?;
                    end
                }
                _ => {
                    let end = if start < compressed.end { start + 1 } else { tokens };
                    self.append_again(&mut staging, start..end, compressed.contains(&start))?;
                    end
                }
            };
            start = end;
        }
        Ok(())
    }

    fn staging<'a>(&self, moved: usize, distance: usize, rope: Rope<'a>) -> Result<Staging<'a>> {
        let tokens = moved.min(MOVED_TOKENS);
        let [keys, values] = self.store.compressed.each_ref().map(|rows| rows.layout);
        let rows = |format, side: Layout, tokens| {
            Rows::new(&self.stream, "staging", Layout::packed(format, side.with_tokens(tokens).shape))
        };
        Ok(Staging {
            decoded: [rows(Format::F32, keys, tokens)?, rows(Format::F32, values, tokens.min(RING_TOKENS))?],
            values: rows(values.format, values, tokens)?,
            offsets: Buffer::from_slice(&self.stream, &vec![-(distance as i32); tokens.max(1)])?,
            rope,
        })
    }

    /// Turns the first staged keys, and returns them.
    fn turn(&self, staging: &mut Staging<'_>, count: usize) -> Result<View> {
        let keys = &mut staging.decoded[0];
        Shift::new(keys.tensor_mut(0..count), &staging.offsets, staging.rope)
            .encoder(self.encoder)
            .run(&self.stream)?;
        Ok(keys.view().slice(1, &(0..count)))
    }

    fn decode(&self, side: usize, rows: Range<usize>, decoded: &mut Rows) -> Result<()> {
        let (first, count) = (rows.start, rows.len());
        crate::decode(&self.stream, self.store.compressed[side].tensor(rows), decoded.tensor_mut(0..count))?;
        let Some(means) = self.store.means.as_ref().filter(|_| side == 0) else { return Ok(()) };
        // SAFETY: both are the cache's own, and each of those keys has a mean.
        unsafe { self.stream.queue.add_means(&decoded.view().slice(1, &(0..count)), &means.view(), first) }
    }

    /// Moves compressed `rows` to the cache's end, which is row `destination`.
    fn move_compressed(
        &mut self,
        staging: &mut Staging<'_>,
        rows: Range<usize>,
        destination: usize,
    ) -> Result<()> {
        let (count, values) = (rows.len(), &mut self.store.compressed[1]);
        let copy = |from: &Rows, rows, to: &mut Rows, first| {
            self.encoder.convert(&self.stream, from.tensor(rows), to.tensor_mut(first..first + count), None)
        };
        copy(values, rows.clone(), &mut staging.values, 0)?;
        copy(&staging.values, 0..count, values, destination)?;
        self.decode(0, rows, &mut staging.decoded[0])?;
        let keys = self.turn(staging, count)?;
        // SAFETY: the keys are staged on this stream, and had room before.
        unsafe { self.append_checked(keys, None) }
    }

    /// Appends the tokens that were at `positions` as if they were new.
    fn append_again(
        &mut self,
        staging: &mut Staging<'_>,
        positions: Range<usize>,
        are_compressed: bool,
    ) -> Result<()> {
        for (side, decoded) in staging.decoded.iter_mut().enumerate() {
            if are_compressed {
                self.decode(side, positions.start - FIRST_TOKENS..positions.end - FIRST_TOKENS, decoded)?;
                continue;
            }
            let mut done = 0;
            for rows in exact_rows(&positions) {
                let staged = decoded.tensor_mut(done..done + rows.len());
                done += rows.len();
                crate::decode(&self.stream, self.store.exact[side].tensor(rows), staged)?;
            }
        }
        let (keys, values) = (self.turn(staging, positions.len())?, staging.decoded[1].view());
        // SAFETY: both are staged on this stream, and had room before.
        unsafe { self.append_checked(keys, Some(values.slice(1, &(0..positions.len())))) }
    }
}
