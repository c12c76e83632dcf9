//! Reads the tokens of a saved `KvCache` as `docs/cache.md` describes them. Tests and examples include it by
//! `#[path]`, beside the reference and the file reader.
#![allow(dead_code, reason = "each program that includes this file uses a part of it")]

use std::{error::Error, ops::Range};

use turbo_fattn::{Format, KvCache};

use super::reference;
use super::tensor_file::TensorFile;

const FIRST_TOKENS: usize = 4;
const RUN_TOKENS: usize = 128;

/// What one token's bytes stand for. Each side has a row for each head.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub sides: [Vec<Vec<f64>>; 2],
    /// The mean key of its run, if it is compressed; zeros if keys have none.
    pub mean: Option<Vec<Vec<f64>>>,
}

/// Saves the cache, and reads the file.
pub fn file_of(cache: &KvCache) -> Result<TensorFile, Box<dyn Error + Send + Sync>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("cache.safetensors");
    cache.save(&path)?;
    Ok(TensorFile::read(&path)?)
}

/// The positions of a file's compressed tokens, and how many tokens it has.
pub fn extent(file: &TensorFile) -> Result<(Range<usize>, usize), String> {
    let (compressed, exact) = (file.tensor("keys")?.shape[0], file.tensor("exact_keys")?.shape[0]);
    Ok((FIRST_TOKENS..FIRST_TOKENS + compressed, compressed + exact))
}

pub fn tokens(file: &TensorFile) -> Result<Vec<Token>, String> {
    let (compressed, count) = extent(file)?;
    let rows = |name: &str, format: Format, dim: usize, token: usize| -> Result<Vec<Vec<f64>>, String> {
        let (tensor, bytes) = (file.tensor(name)?, format.row_bytes(dim));
        let heads = tensor.bytes.chunks(bytes).skip(token * tensor.shape[1]).take(tensor.shape[1]);
        Ok(heads.map(|row| reference::decode(format, row, dim)).collect())
    };
    let format = |name| file.setting::<Format>(name)?.ok_or(format!("the file has no {name}"));
    let (key_format, value_format) = (format("key_format")?, format("value_format")?);
    let (key_dim, value_dim) = (file.tensor("exact_keys")?.shape[2], file.tensor("exact_values")?.shape[2]);
    let token = |position: usize| {
        if !compressed.contains(&position) {
            let row = if position < FIRST_TOKENS { position } else { position - compressed.len() };
            let sides = [
                rows("exact_keys", Format::F16, key_dim, row)?,
                rows("exact_values", Format::F16, value_dim, row)?,
            ];
            return Ok(Token { sides, mean: None });
        }
        let row = position - FIRST_TOKENS;
        let mut keys = rows("keys", key_format, key_dim, row)?;
        let mean = match key_format.is_plain() {
            true => vec![vec![0.0; key_dim]; keys.len()],
            false => rows("key_means", Format::F16, key_dim, row / RUN_TOKENS)?,
        };
        keys.iter_mut().flatten().zip(mean.iter().flatten()).for_each(|(value, mean)| *value += mean);
        Ok(Token { sides: [keys, rows("values", value_format, value_dim, row)?], mean: Some(mean) })
    };
    (0..count).map(token).collect()
}
