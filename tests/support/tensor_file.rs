//! Reads safetensors files. Tests, benchmarks and examples include it by `#[path]`.
#![allow(dead_code, reason = "each program that includes this file uses a part of it")]

use std::{collections::HashMap, error::Error, path::Path};

use half::{bf16, f16};
use safetensors::{Dtype, SafeTensors};
use turbo_fattn::Format;

/// One tensor of a file.
#[derive(Clone, Debug)]
pub struct FileTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl FileTensor {
    /// Its format, which must be f32, f16 or bf16.
    pub fn format(&self) -> Result<Format, String> {
        match self.dtype {
            Dtype::F32 => Ok(Format::F32),
            Dtype::F16 => Ok(Format::F16),
            Dtype::BF16 => Ok(Format::Bf16),
            other => Err(format!("the tensor must hold F32, F16 or BF16 values, not {other:?}")),
        }
    }

    /// Its values, which must be f32, f16 or bf16.
    pub fn values(&self) -> Result<Vec<f32>, String> {
        let format = self.format()?;
        let value = |bytes: &[u8]| match format {
            Format::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
            Format::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
            _ => bytemuck::pod_read_unaligned(bytes),
        };
        Ok(self.bytes.chunks_exact(format.block_bytes()).map(value).collect())
    }
}

/// The tensors and the metadata of a file.
#[derive(Clone, Debug)]
pub struct TensorFile {
    pub tensors: HashMap<String, FileTensor>,
    pub metadata: HashMap<String, String>,
}

impl TensorFile {
    /// Reads the whole file. An error names it.
    pub fn read(path: &Path) -> Result<Self, String> {
        Self::parse(path).map_err(|error| format!("cannot read {} as safetensors: {error}", path.display()))
    }

    fn parse(path: &Path) -> Result<Self, Box<dyn Error>> {
        let bytes = std::fs::read(path)?;
        let metadata = SafeTensors::read_metadata(&bytes)?.1.metadata().clone().unwrap_or_default();
        let tensors = SafeTensors::deserialize(&bytes)?.tensors().into_iter().map(|(name, view)| {
            (
                name,
                FileTensor { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() },
            )
        });
        Ok(Self { tensors: tensors.collect(), metadata })
    }

    /// A tensor that must be there.
    pub fn tensor(&self, name: &str) -> Result<&FileTensor, String> {
        self.tensors.get(name).ok_or_else(|| format!("the file has no tensor named {name:?}"))
    }

    /// A metadata entry, parsed, if it is there.
    pub fn setting<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>, String> {
        let parse =
            |text: &String| text.trim().parse().map_err(|_| format!("metadata {name} cannot be {text:?}"));
        self.metadata.get(name).map(parse).transpose()
    }
}
