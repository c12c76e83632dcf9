//! A continuous-batching loop over a paged cache. Each step admits or forks a sequence, decodes by replaying
//! one graph, prefills a ragged chunk, and retires what is finished.
//!
//!     cargo run --release --example serving [STEPS]

mod checker;
mod engine;
mod model;
mod pass;
mod scheduler;
#[path = "../support/mod.rs"]
mod support;

use std::{env, num::NonZero, process::ExitCode, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::CudaContext;
use turbo_fattn::Device;

use checker::Checker;
use engine::Engine;
use model::Model;
use pass::Phase;
use scheduler::{Counts, PAGES, Scheduler};

const USAGE: &str = "usage: serving [STEPS]\n\nRuns 10000 steps by default.";
const REPORTS: usize = 10;

fn step(scheduler: &mut Scheduler, engine: &mut Engine, model: &Model, checker: &mut Checker) -> Result<()> {
    if let Some(pair) = scheduler.admit() {
        engine.copy_page(pair)?;
    }
    for phase in [Phase::Decode, Phase::Prefill] {
        let work = if phase == Phase::Decode { scheduler.decode() } else { scheduler.prefill() };
        if !work.is_empty() {
            engine.run(phase, model, &work)?;
            checker.sample(engine, model, phase, &work)?;
        }
    }
    scheduler.retire();
    Ok(())
}

fn serve(steps: usize) -> Result<()> {
    let (device, model) = (support::announce_device()?, Model::random());
    let context = match device {
        Device::Cpu => {
            println!(
                "The CPU has no graphs, so decode calls are made afresh, and no device memory to watch."
            );
            None
        }
        Device::Cuda(ordinal) => Some(CudaContext::new(ordinal)?),
    };
    let (mut scheduler, mut engine, mut checker) =
        (Scheduler::new(), Engine::new(device, &model)?, Checker::new());
    println!("decode:  {}\nprefill: {}\n", engine.plan(Phase::Decode), engine.plan(Phase::Prefill));

    println!(" step  admitted  forked  retired  pages taken  checked  worst error  free device bytes");
    let (start, mut free_bytes) = (Instant::now(), Vec::new());
    for number in 1..=steps {
        step(&mut scheduler, &mut engine, &model, &mut checker).with_context(|| format!("step {number}"))?;
        if number.is_multiple_of(steps.div_ceil(REPORTS)) || number == steps {
            let status = engine.status()?;
            ensure!(status == 0, "the status word is {status:#x} by step {number}");
            let free =
                context.as_ref().map(|context| context.mem_get_info()).transpose()?.map(|(free, _)| free);
            free_bytes.extend(free);
            let Counts { admitted, forked, retired, pages_taken } = scheduler.counts;
            println!(
                "{number:5}  {admitted:8}  {forked:6}  {retired:7}  {pages_taken:11}  {:7}  {:11.1e}  {:>17}",
                checker.checked,
                checker.worst_error,
                free.map_or("-".into(), |bytes| bytes.to_string())
            );
        }
    }
    println!("\n{steps} steps over a pool of {PAGES} pages took {:.1} s", start.elapsed().as_secs_f64());
    ensure!(free_bytes.iter().all(|&free| free >= free_bytes[0]), "the device's free memory fell");
    Ok(())
}

fn run() -> Result<()> {
    match &env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => serve(10_000),
        [flag] if flag == "--help" || flag == "-h" => {
            println!("{USAGE}");
            Ok(())
        }
        [steps] => serve(steps.to_string_lossy().parse::<NonZero<usize>>().context("STEPS")?.get()),
        _ => bail!("there can be only one argument\n{USAGE}"),
    }
}

fn main() -> ExitCode {
    support::exit_code("serving", run())
}
