//! Parses the build's settings: the GPU architectures and the MMA format pairs.

use std::fmt;

use anyhow::{Context, Error, Result, bail, ensure};

use crate::spec::Format;
use crate::spec::kernels::has_fragment_decoder;

/// Machine code that runs on every Ampere and Ada card, and PTX for the later ones.
pub const DEFAULT_ARCHITECTURE: &str = "80";

const OLDEST_ARCHITECTURE: u32 = 75;

/// Code for one architecture: machine code, PTX that a driver compiles on first use, or both.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Architecture {
    /// Such as `86` or `90a`.
    name: String,
    machine_code: bool,
    ptx: bool,
}

impl Architecture {
    /// Takes CMake's spellings (`86`, `90a-real`, `80-virtual`), nvcc's (`sm_86`, `compute_80`) and `8.6`.
    fn parse(item: &str) -> Option<Self> {
        let item = item.to_lowercase();
        let real = item.strip_suffix("-real").or(item.strip_prefix("sm_"));
        let ptx = item.strip_suffix("-virtual").or(item.strip_prefix("compute_"));
        let name = real.or(ptx).unwrap_or(item.trim_end_matches("+ptx")).replace('.', "");
        let number: u32 = name.strip_suffix(['a', 'f']).unwrap_or(&name).parse().ok()?;
        (number >= OLDEST_ARCHITECTURE).then_some(Self {
            name,
            machine_code: ptx.is_none(),
            ptx: real.is_none(),
        })
    }

    pub fn nvcc_flags(&self) -> impl Iterator<Item = String> {
        // Machine code for sm_90 runs only on Hopper, so it may as well use all of Hopper's instructions.
        let real = if self.name == "90" { "90a" } else { &self.name };
        let machine_code = self.machine_code.then(|| format!("-gencode=arch=compute_{real},code=sm_{real}"));
        let ptx = self.ptx.then(|| format!("-gencode=arch=compute_{0},code=compute_{0}", self.name));
        machine_code.into_iter().chain(ptx)
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [("sm", self.machine_code), ("compute", self.ptx)];
        let codes: Vec<_> = kinds
            .iter()
            .filter(|(_, built)| *built)
            .map(|(kind, _)| format!("{kind}_{}", self.name))
            .collect();
        formatter.write_str(&codes.join(","))
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split([';', ',']).flat_map(str::split_whitespace)
}

pub fn architectures(list: &str) -> Result<Vec<Architecture>> {
    let parse = |item| {
        Architecture::parse(item).with_context(|| {
            format!(
                "{item:?} is not an architecture from {OLDEST_ARCHITECTURE} on, such as 86, 90a-real or 80-virtual"
            )
        })
    };
    let mut architectures = items(list).map(parse).collect::<Result<Vec<_>>>()?;
    ensure!(!architectures.is_empty(), "{list:?} names no architecture");
    architectures.sort();
    architectures.dedup();
    Ok(architectures)
}

/// The K and V formats that people run: V no finer than K when it is turbo, or one format on both sides.
fn is_default_pair(key: Format, value: Format) -> bool {
    match (key.codebook(), value.codebook()) {
        (Some(key), Some(value)) => value.bits <= key.bits,
        (None, Some(_)) => matches!(key, Format::Q8_0 | Format::F16),
        _ => key == value,
    }
}

/// A list of `default`, `all`, `none` and pairs such as `q8_0/turbo4`.
pub fn mma_pairs(list: &str) -> Result<Vec<(Format, Format)>> {
    let formats = || Format::ALL.into_iter().filter(|&format| has_fragment_decoder(format));
    let all: Vec<_> = formats().flat_map(|key| formats().map(move |value| (key, value))).collect();
    let mut chosen = Vec::new();
    for item in items(&list.to_lowercase()) {
        match (item, item.split_once(['/', ':'])) {
            ("none", _) => {}
            ("all", _) => chosen.extend(&all),
            ("default", _) => chosen.extend(all.iter().filter(|&&(key, value)| is_default_pair(key, value))),
            (_, Some((key, value))) => {
                let pair = (key.parse().map_err(Error::msg)?, value.parse().map_err(Error::msg)?);
                ensure!(all.contains(&pair), "{item} cannot be on the MMA path, which does not take f32");
                chosen.push(pair);
            }
            _ => bail!("{item:?} is not default, all, none or a pair of formats such as q8_0/turbo4"),
        }
    }
    Ok(all.into_iter().filter(|pair| chosen.contains(pair)).collect())
}
