//! Times the MMA path's block layouts against each other, for tuning the planner.

use turbo_fattn::{ErrorKind, MmaLayout, Path, Result, Settings};

use crate::cases::Case;
use crate::support::timer::Effort;
use crate::workload::{Rig, Workload};

pub const COLUMNS: [&str; 8] =
    ["column_tiles", "column_groups", "heads", "teams", "slots", "splits", "us", "plan"];

const TILE_COLUMNS: usize = 8;

/// A row of [`COLUMNS`] for the planner's own choice, then one for each layout that it accepts.
pub fn measure(rig: &Rig, case: &Case, settings: &Settings) -> Result<Vec<Vec<String>>> {
    let settings = Settings { path: Some(Path::Mma), ..settings.clone() };
    rig.plan(case, &settings)?;
    let mut workload = Workload::new(rig, case)?;
    let mut rows = Vec::new();
    for mma_layout in [None].into_iter().chain(candidates(case).into_iter().map(Some)) {
        let settings = Settings { mma_layout, ..settings.clone() };
        let plan = match rig.plan(case, &settings) {
            Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Unsupported) => continue,
            plan => plan?,
        };
        let us = workload.attention_us(&settings, Effort::BRIEF)?;
        let fields = match mma_layout {
            None => ["auto"; 5].map(String::from),
            Some(MmaLayout { column_tiles, column_groups, heads, teams, slots }) => {
                [column_tiles, column_groups, heads, teams, slots].map(|field| field.to_string())
            }
        };
        rows.push([&fields[..], &[plan.splits().to_string(), format!("{us:.2}"), plan.to_string()]].concat());
    }
    Ok(rows)
}

fn candidates(case: &Case) -> Vec<MmaLayout> {
    let up_to = |most: usize| [1, 2, 4, 8, 16].into_iter().filter(move |&count| count <= most);
    let tiles = (case.q.tokens() * case.q.heads() / case.k.heads()).div_ceil(TILE_COLUMNS);
    let mut layouts = Vec::new();
    for column_tiles in up_to(tiles.min(2)) {
        for column_groups in up_to(tiles.div_ceil(column_tiles).next_power_of_two().min(8)) {
            for heads in up_to(case.k.heads()) {
                let team_warps = heads * column_groups;
                for warps in [4, 8, 12, 16].into_iter().filter(|warps| warps % team_warps == 0) {
                    let teams = warps / team_warps;
                    let layout = |slots| MmaLayout { column_tiles, column_groups, heads, teams, slots };
                    layouts.extend([2, 3, 4, 6].map(layout));
                }
            }
        }
    }
    layouts
}
