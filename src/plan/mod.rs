//! Chooses the path, the splits and the workspace. It is a pure function of the checked problem, the
//! device's facts and the settings, so it is tested without a GPU.

mod cpu;
mod gpu;
mod mma;
mod narrow;
mod shared_memory;
#[cfg(test)]
mod tests;
mod vec;
mod wide;
mod workspace;

pub(crate) use gpu::{Gpu, Grid};
pub(crate) use narrow::NarrowPlan;
pub(crate) use shared_memory::{Side, TileLists};
pub(crate) use wide::{WidePlan, expanded_sides};
pub(crate) use workspace::ALIGNMENT as WORKSPACE_ALIGNMENT;

use std::{collections::BTreeSet, fmt, io::Write, sync::Mutex};

use crate::error::{Result, ensure};
use crate::ops::CheckedAttention;
use crate::{Path, Settings};
use workspace::Room;

/// The GPU kernel that serves a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "planning must not allocate")]
pub(crate) enum Kernel {
    Vec,
    Narrow(NarrowPlan),
    Wide(WidePlan),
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
                let room = Room::new(problem, cpu::allowance(problem, threads), settings);
                let splits =
                    settings.splits.unwrap_or(room.clamp_splits(problem, cpu::splits(problem, threads)));
                Ok(Self { launch: None, splits, workspace_bytes: room.bytes() })
            }
            Target::Gpu(gpu) => {
                let room = Room::new(problem, gpu.allowance(problem, settings), settings);
                let (kernel, grid) = gpu.choose(problem, settings, &room)?;
                Ok(Self { launch: Some((kernel, grid)), splits: grid.splits, workspace_bytes: room.bytes() })
            }
        }
    }

    /// The code that serves the call.
    pub fn path(&self) -> Path {
        match self.launch {
            None => Path::Cpu,
            Some((Kernel::Vec, _)) => Path::Vec,
            Some(_) => Path::Mma,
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
            Some((Kernel::Narrow(NarrowPlan { layout, .. }), _)) => write!(formatter, ", narrow, {layout:?}"),
            Some((Kernel::Wide(WidePlan { layout, slab_keys, .. }), _)) => {
                write!(formatter, ", {}, {layout:?}", if slab_keys.is_some() { "slabs" } else { "wide" })
            }
            _ => Ok(()),
        }
    }
}
