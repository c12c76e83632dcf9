//! Times attention over the batches of a serving engine, and the operators that maintain its cache.

mod batches;
#[path = "../support/mod.rs"]
mod support;
mod upkeep;
mod workload;

use anyhow::{Context, Result, bail, ensure};
use lexopt::prelude::*;
use turbo_fattn::{Device, Format, Settings};

use batches::{Batch, FORMATS, MODELS};
use support::operands::Sources;
use support::pages::Paging;
use support::reference::error_limit;
use support::timer::{Effort, Timer};
use upkeep::{Rig, Times, Upkeep};
use workload::{Call, Workload};

const USAGE: &str = "\
usage: serving [--hnd] [WORD...]

Runs the rows whose label has every WORD, over shuffled pages of 16 tokens. The exit status is 1 if a
result is past its error limit.

  skewed      64 sequences: one of 131,072 keys, and the rest of 100 to 4,000
  even        256 sequences of 1,000 keys, in a table that is just wide enough
  wide-table  the same, in a table with room for 32,768 keys
  ragged      512 queries over 8,192 keys, with 32 decoding sequences of 100 to 4,000
  merge, shift, copy, convert

  --hnd       lay pools out as [pages, heads, tokens], and not as [pages, tokens, heads]

single_pass_us has the splits forced to 1. separate_us is the chunk and the decoding as two calls.";

const COLUMNS: &str = "batch\tmodel\tk\tv\tus\tread_us\tlimit_us\tsingle_pass_us\tseparate_us\trel_err\tplan";

struct Options {
    paging: Paging,
    words: Vec<String>,
}

impl Options {
    fn parse() -> Result<Self> {
        let mut options = Self { paging: Paging { page_size: 16, heads_first: false }, words: Vec::new() };
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Value(word) => options.words.push(word.string()?),
                Long("hnd") => options.paging.heads_first = true,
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

    fn selects(&self, label: &str) -> bool {
        self.words.iter().all(|word| label.contains(word))
    }
}

#[derive(Default)]
struct Summary {
    rows: usize,
    with_limit: usize,
    slow: Vec<String>,
    wrong: Vec<String>,
}

fn main() -> Result<()> {
    let (options, device) = (Options::parse()?, Device::best()?);
    eprintln!("device: {}", device.name()?);
    let timer = Timer::new(device)?;
    let sources = Sources::new(&timer.stream)?;
    let mut summary = Summary::default();

    println!("{COLUMNS}");
    for batch in &Batch::all() {
        for (model, formats @ [k, v]) in
            MODELS.into_iter().flat_map(|model| FORMATS.map(|formats| (model, formats)))
        {
            let label = format!("{}\t{}\t{k}\t{v}", batch.name, model.name);
            if options.selects(&label) {
                let workload = Workload::new(&timer, &sources, batch, model, formats, options.paging)?;
                report_batch(workload, batch, formats, &label, &mut summary).context(label)?;
            }
        }
    }

    println!("\noperator\twork\tus\tread_us");
    let rig = Rig { timer: &timer, noise: &sources.k, paging: options.paging };
    for upkeep in Upkeep::ALL.into_iter().filter(|upkeep| options.selects(&upkeep.label())) {
        let Times { us, read_us } = rig.measure(upkeep).context(upkeep.label())?;
        println!("{}\t{us:.2}\t{read_us:.2}", upkeep.label());
        summary.rows += 1;
    }

    let Summary { rows, with_limit, slow, wrong } = summary;
    ensure!(rows > 0, "no row has the words {:?}\n{USAGE}", options.words);
    slow.iter().for_each(|line| eprintln!("slow: {line}"));
    eprintln!("{} of {with_limit} rows meet 1.5 x read + 10 us", with_limit - slow.len());
    ensure!(wrong.is_empty(), "results are wrong:\n{}", wrong.join("\n"));
    Ok(())
}

/// Prints a row of [`COLUMNS`].
fn report_batch(
    mut workload: Workload<'_>,
    batch: &Batch,
    [k, v]: [Format; 2],
    label: &str,
    summary: &mut Summary,
) -> Result<()> {
    let (settings, whole) = (Settings::from_env()?, [Call::whole(batch)]);
    let plan = workload.plan(&whole[0], settings)?;
    let (us, read_us) = (workload.attention_us(&whole, settings, Effort::FULL)?, workload.read_us()?);
    let comparisons = if batch.is_ragged() {
        format!("\t\t{:.2}", workload.attention_us(&Call::separate(batch), settings, Effort::FULL)?)
    } else {
        let limit = 1.5 * read_us + 10.0;
        summary.with_limit += 1;
        summary.slow.extend((us > limit).then(|| format!("{label}: {us:.2} us misses {limit:.2}")));
        let single_pass = Settings { splits: Some(1), ..settings.clone() };
        format!("{limit:.2}\t{:.2}\t", workload.attention_us(&whole, &single_pass, Effort::FULL)?)
    };
    let error = workload.error(settings)?;
    let limit = error_limit(plan.path(), k, v, Format::F32, batch.most_keys);
    summary.wrong.extend((error > limit).then(|| format!("{label}: rel_err {error:.1e} passes {limit:.0e}")));
    summary.rows += 1;
    println!("{label}\t{us:.2}\t{read_us:.2}\t{comparisons}\t{error:.1e}\t{plan}");
    Ok(())
}
