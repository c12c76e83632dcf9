//! Chooses the path, the splits and the workspace. It is a pure function of the checked problem, the
//! device's facts and the settings, so it is tested without a GPU.

mod cpu;
mod gpu;
mod mma;
#[cfg(test)]
mod tests;
mod vec;

pub(crate) use gpu::{Gpu, Grid};
pub(crate) use mma::{MmaPlan, Side};

use std::{collections::BTreeSet, fmt, io::Write, sync::Mutex};

use crate::error::{Result, ensure};
use crate::limits::MAX_SPLITS;
use crate::ops::CheckedAttention;
use crate::{Path, Settings};

/// The GPU kernel that serves a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "planning must not allocate")]
pub(crate) enum Kernel {
    Vec,
    Mma(MmaPlan),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    Cpu { threads: usize },
    Gpu(&'a Gpu),
}

/// How an attention call will run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) launch: Option<(Kernel, Grid)>,
    splits: usize,
    workspace_bytes: usize,
}

impl Plan {
    pub(crate) fn new(problem: &CheckedAttention, target: Target<'_>, settings: &Settings) -> Result<Self> {
        match target {
            Target::Cpu { threads } => {
                let path = settings.path.unwrap_or(Path::Cpu);
                ensure!(
                    path == Path::Cpu,
                    Unsupported,
                    "settings: the {path} path is forced, but cannot run on the CPU"
                );
                let room = PartialRoom::new(problem, cpu::allowance(problem, threads), settings);
                let splits =
                    settings.splits.unwrap_or_else(|| cpu::splits(problem, threads).clamp(1, room.splits));
                Ok(Self { launch: None, splits, workspace_bytes: room.bytes })
            }
            Target::Gpu(gpu) => {
                let room = PartialRoom::new(problem, gpu.allowance(problem), settings);
                let (kernel, grid) = gpu.choose(problem, settings, room.splits)?;
                Ok(Self { launch: Some((kernel, grid)), splits: grid.splits, workspace_bytes: room.bytes })
            }
        }
    }

    /// The code that serves the call.
    pub fn path(&self) -> Path {
        match self.launch {
            None => Path::Cpu,
            Some((Kernel::Vec, _)) => Path::Vec,
            Some((Kernel::Mma(_), _)) => Path::Mma,
        }
    }

    /// The parts that the keys are split into.
    pub fn splits(&self) -> usize {
        self.splits
    }

    /// The scratch memory that the call needs. It never shrinks as the batch, the queries or the keys
    /// grow, so the size for the largest shape serves all smaller ones.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    pub(crate) fn log_once(&self, problem: &CheckedAttention) {
        static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let (q, k, v) = (problem.q.layout, problem.k.layout, problem.v.layout);
        // The key count is left out, or every step of a generation would print a line.
        let line = format!(
            "turbo-fattn: q {} {:?}, k {} x{}, v {} x{}, {} kv heads: {self}",
            q.format,
            q.shape,
            k.format,
            k.dim(),
            v.format,
            v.dim(),
            k.heads()
        );
        if LOGGED.lock().is_ok_and(|mut logged| logged.insert(line.clone())) {
            // A closed standard error is no reason to fail the call.
            let _ = writeln!(std::io::stderr(), "{line}");
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} path, {} splits", self.path(), self.splits)?;
        match self.launch {
            Some((Kernel::Mma(MmaPlan { layout, .. }), _)) => write!(formatter, ", {layout:?}"),
            _ => Ok(()),
        }
    }
}

/// The most that a device's planner may ask for.
struct Allowance {
    splits: usize,
    /// Query rows times splits.
    partial_rows: usize,
    /// The size of one partial result.
    row_bytes: usize,
}

/// The workspace holds one partial result for each query row and split: a row of values and its
/// softmax state. Its size comes from a bound on the splits and not from the plan, which is
/// what keeps it monotonic in the shape.
struct PartialRoom {
    splits: usize,
    bytes: usize,
}

impl PartialRoom {
    /// No split is worth making for fewer keys.
    const LEAST_KEYS: usize = 16;
    /// Room to start the values on a cache line after the states.
    const ALIGNMENT: usize = 128;

    fn new(problem: &CheckedAttention, allowance: Allowance, settings: &Settings) -> Self {
        let rows = problem.q.layout.rows();
        let by_keys = problem.k.layout.tokens().div_ceil(Self::LEAST_KEYS);
        let (splits, most_rows) = match settings.splits {
            Some(splits) => (splits, usize::MAX),
            None => (by_keys.min(allowance.splits).min(MAX_SPLITS), allowance.partial_rows),
        };
        let partial_rows = if splits > 1 { (rows * splits).min(most_rows) } else { 0 };
        Self {
            splits: partial_rows.checked_div(rows).unwrap_or(0).max(1),
            bytes: if partial_rows == 0 { 0 } else { partial_rows * allowance.row_bytes + Self::ALIGNMENT },
        }
    }
}
