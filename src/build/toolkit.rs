//! Finds the CUDA toolkit and the local GPUs.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

use super::setting;

/// The first release with every instruction that the kernels use.
const OLDEST_RELEASE: (u32, u32) = (12, 8);

const ADVICE: &str = "Install the CUDA toolkit (12.8 or later) and put nvcc on PATH or set CUDA_HOME, or run \
    the command through scripts/with-toolkit, or build for the CPU alone with --no-default-features";

pub struct Toolkit {
    pub nvcc: PathBuf,
    /// What `nvcc --version` prints.
    pub version: String,
}

fn output(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok().filter(|text| !text.trim().is_empty())
}

/// The compute capabilities of this machine's GPUs, one a line.
pub fn local_gpus() -> Option<String> {
    output(Command::new("nvidia-smi").args(["--query-gpu=compute_cap", "--format=csv,noheader"]))
}

impl Toolkit {
    pub fn find() -> Result<Self> {
        let in_root = |name| setting(name).map(|root| PathBuf::from(root).join("bin/nvcc"));
        let named = [setting("NVCC").map(PathBuf::from), in_root("CUDA_HOME"), in_root("CUDA_PATH")];
        let nvcc = match named.into_iter().flatten().next() {
            Some(path) => which::which(&path).with_context(|| {
                format!(
                    "NVCC, CUDA_HOME or CUDA_PATH leads to {}, which is not there. {ADVICE}",
                    path.display()
                )
            })?,
            None => which::which("nvcc")
                .or_else(|_| which::which("/usr/local/cuda/bin/nvcc"))
                .with_context(|| format!("nvcc was not found. {ADVICE}"))?,
        };
        let version = output(Command::new(&nvcc).arg("--version")).unwrap_or_default();
        let release = version.split_once("release ").and_then(|(_, rest)| {
            let (major, minor) = rest.split(',').next()?.split_once('.')?;
            Some((major.parse().ok()?, minor.parse().ok()?))
        });
        ensure!(release >= Some(OLDEST_RELEASE), "{} is too old or does not run. {ADVICE}", nvcc.display());
        Ok(Self { nvcc, version })
    }

    /// Links the static runtime, so that a program needs only the driver and starts without one.
    pub fn link_runtime(&self) -> Result<()> {
        let nvcc = self.nvcc.canonicalize()?;
        let root = nvcc.ancestors().nth(2).context("nvcc is not in a toolkit's bin folder")?;
        let machine = env::var("CARGO_CFG_TARGET_ARCH")?;
        // NVIDIA's installer, its PyPI packages, conda and Debian each have their own place.
        let folders =
            ["lib64", "lib", &format!("targets/{machine}-linux/lib"), &format!("lib/{machine}-linux-gnu")]
                .map(|folder| root.join(folder));
        let folder = folders
            .iter()
            .find(|folder| folder.join("libcudart_static.a").exists())
            .with_context(|| format!("libcudart_static.a is not under {}. {ADVICE}", root.display()))?;
        println!("cargo::rustc-link-search=native={}", folder.display());
        println!("cargo::rustc-link-lib=static=cudart_static");
        Ok(())
    }
}
