//! The build script's work: generate the instances, compile them, and tell cargo how to link.

mod generate;
mod objects;
mod options;
mod toolkit;

use std::{env, path::PathBuf};

use anyhow::{Context, Result};

use options::Architecture;
use toolkit::Toolkit;

/// The sources that are not generated.
const SOURCES: &[&str] = &[
    "cache/update.cu",
    "cache/attend.cu",
    "kv/write.cu",
    "kv/shift.cu",
    "kv/copy.cu",
    "attention/listing.cu",
    "attention/merge.cu",
    "attention/merge_outputs.cu",
    "cross_entropy/score.cu",
    "cross_entropy/gradient.cu",
    "cross_entropy/tokens.cu",
    "cross_entropy/rows.cu",
    "lightning/carry.cu",
    "lightning/hopper.cu",
    "lightning/portable.cu",
    "lightning/recurrent.cu",
    "read.cu",
    "runtime.cu",
];

/// A build setting, without the spaces and quotes that `.env` files leave. Empty means unset.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    let value = env::var(name).ok()?;
    Some(value.trim().trim_matches(['"', '\'']).to_owned()).filter(|value| !value.is_empty())
}

fn architectures() -> Result<Vec<Architecture>> {
    let named = ["CUDAARCHS", "CUDA_COMPUTE_CAP"].map(|name| setting(name).map(|list| (name, list)));
    match named.into_iter().flatten().next() {
        Some((name, list)) if !list.eq_ignore_ascii_case("native") => {
            options::architectures(&list).context(name)
        }
        Some((name, _)) => {
            let local =
                toolkit::local_gpus().with_context(|| format!("{name} is `native`, but no GPU was found"))?;
            options::architectures(&local)
        }
        None => {
            options::architectures(&toolkit::local_gpus().unwrap_or(options::DEFAULT_ARCHITECTURE.into()))
        }
    }
}

pub fn run() -> Result<()> {
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let csrc = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("csrc");
    println!("cargo::rerun-if-changed=csrc");

    let pairs = setting("TURBO_FATTN_MMA_PAIRS");
    let pairs = options::mma_pairs(pairs.as_deref().unwrap_or("default")).context("TURBO_FATTN_MMA_PAIRS")?;
    let architectures = architectures()?;
    let generated = out_dir.join("generated");
    let mut sources = generate::write_all(&generated, &pairs, &architectures)?;
    if setting("DOCS_RS").is_some() {
        return Ok(());
    }

    let toolkit = Toolkit::find()?;
    sources.extend(SOURCES.iter().map(|source| csrc.join(source)));
    let cache = setting("TURBO_FATTN_BUILD_CACHE").map_or(out_dir.join("cache"), PathBuf::from);
    let compiler = objects::Compiler::new(&toolkit, &architectures, vec![csrc, generated], cache)?;
    let objects = compiler.compile_all(&sources)?;
    cc::Build::new().cpp(true).objects(objects).try_compile("turbo_fattn_kernels")?;
    toolkit.link_runtime()
}
