//! Times attention on each row of a table of cases, beside a kernel that only reads the same cache.

mod accuracy;
mod cases;
mod layouts;
#[path = "../../tests/support/reference.rs"]
mod reference;
mod summary;
#[path = "../support/mod.rs"]
mod support;
mod workload;

use std::{fs, io, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, bail, ensure};
use lexopt::prelude::*;
use turbo_fattn::{Device, Error, ErrorKind, Settings};

use cases::{Case, Table};
use summary::{Measurement, Summary};
use support::timer::{Effort, Timer};
use workload::{Masking, Rig, Workload};

const USAGE: &str = "\
usage: sweep [OPTION...] [CASES.tsv...]

A table has the columns name k v dk dv hq hkv nq batch kv, separated by tabs. Without one, the cases
of benches/cases/decode.tsv run. The exit status is 1 if a result is past its error limit.

  --causal            use the causal option in place of the mask tensor
  --visible FRACTION  hide all but this latest part of the keys; read_us then covers that part
  --layouts           time each block layout of the MMA path, briefly";

const COLUMNS: [&str; 5] = ["us", "read_us", "rel_err", "path", "workspace_bytes"];

#[derive(Default)]
struct Options {
    files: Vec<PathBuf>,
    masking: Masking,
    layouts: bool,
}

impl Options {
    fn parse() -> Result<Self> {
        let (mut options, mut parser) = (Self::default(), lexopt::Parser::from_env());
        while let Some(argument) = parser.next()? {
            match argument {
                Value(file) => options.files.push(file.into()),
                Long("causal") => options.masking.by_options = true,
                Long("layouts") => options.layouts = true,
                Long("visible") => {
                    let fraction: f64 = parser.value()?.parse().context("--visible")?;
                    ensure!(fraction > 0.0 && fraction <= 1.0, "--visible must be above 0 and at most 1");
                    options.masking.visible_fraction = Some(fraction);
                }
                // `cargo bench` passes it.
                Long("bench") => {}
                Long("help") | Short('h') => {
                    println!("{USAGE}");
                    std::process::exit(0);
                }
                _ => bail!("{}\n{USAGE}", argument.unexpected()),
            }
        }
        Ok(options)
    }

    fn tables(&self, replaced: &[&str]) -> Result<Vec<Table>> {
        if self.files.is_empty() {
            return Ok(vec![Table::parse(include_bytes!("../cases/decode.tsv"), replaced)?]);
        }
        let read = |file: &PathBuf| Table::parse(&fs::read(file)?, replaced);
        self.files.iter().map(|file| read(file).with_context(|| file.display().to_string())).collect()
    }
}

fn main() -> ExitCode {
    sweep().unwrap_or_else(|error| {
        eprintln!("sweep: {error:#}");
        ExitCode::from(2)
    })
}

fn sweep() -> Result<ExitCode> {
    let options = Options::parse()?;
    let added: &[&str] = if options.layouts { &layouts::COLUMNS } else { &COLUMNS };
    let tables = options.tables(added)?;
    let (settings, device) = (Settings::from_env()?, Device::best()?);
    eprintln!("device: {}", device.name()?);
    let rig = Rig::new(Timer::new(device)?, options.masking)?;

    let mut output = csv::WriterBuilder::new().delimiter(b'\t').flexible(true).from_writer(io::stdout());
    let (mut summary, mut header) = (Summary::default(), Vec::new());
    for Table { columns, rows } in tables {
        if header != columns {
            header = columns;
            output.write_record(header.iter().map(String::as_str).chain(added.iter().copied()))?;
        }
        for row in rows {
            let outcome = row.case.and_then(|case| {
                Ok(if options.layouts {
                    layouts::measure(&rig, &case, settings)?
                } else {
                    vec![measure(&rig, &case, settings, &row.label, &mut summary)?]
                })
            });
            let results = match outcome {
                Ok(results) => results,
                // A fault leaves the GPU unusable for the rows that follow.
                Err(error) if error.downcast_ref().map(Error::kind) == Some(ErrorKind::Cuda) => {
                    return Err(error.context(row.label));
                }
                Err(error) => {
                    summary.refuse(&row.label, &format!("{error:#}"));
                    let cell = |&column| match column {
                        "path" | "plan" => format!("refused: {error:#}"),
                        _ => String::new(),
                    };
                    vec![added.iter().map(cell).collect()]
                }
            };
            results.iter().try_for_each(|cells| output.write_record(row.cells.iter().chain(cells)))?;
            output.flush()?;
        }
    }
    eprint!("{summary}");
    Ok(if summary.is_accurate() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The cells of [`COLUMNS`].
fn measure(
    rig: &Rig,
    case: &Case,
    settings: &Settings,
    label: &str,
    summary: &mut Summary,
) -> Result<Vec<String>> {
    let plan = rig.plan(case, settings)?;
    let mut workload = Workload::new(rig, case)?;
    let (us, read_us) = (workload.attention_us(settings, Effort::FULL)?, workload.read_us()?);
    workload.attend_once(settings)?;
    let error = accuracy::sampled_error(&workload)?;
    let Case { k, v, out, .. } = case;
    let error_limit = reference::error_limit(plan.path(), k.format, v.format, out.format, k.tokens());
    summary.add(label, case, rig.masking, &Measurement { us, read_us, error, error_limit });
    Ok(vec![
        format!("{us:.2}"),
        format!("{read_us:.2}"),
        format!("{error:.1e}"),
        plan.path().to_string(),
        plan.workspace_bytes().to_string(),
    ])
}
