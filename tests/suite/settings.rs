//! Settings from variables, from the real environment and from code.

use turbo_fattn::{Attention, Device, ErrorKind, Format, Path, Settings};

use crate::harness::child::Child;
use crate::harness::{Case, DEVICES, HOST, MMA, Outcome, PATHS, POISON, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(suite, MMA, [environment_chooses_the_path, forced_path_beats_the_off_switch]);
    tests!(suite, HOST, [variables_are_parsed, bad_variables_are_named, log_prints_each_plan_once]);
    tests!(suite, HOST, [bad_environment_fails_the_call]);
    tests!(suite, PATHS, [splits_are_obeyed]);
    tests!(suite, DEVICES, [path_of_another_device_is_refused]);
}

fn parse(variables: &[(&str, &str)]) -> turbo_fattn::Result<Settings> {
    Settings::from_variables(|name| {
        variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
    })
}

fn variables_are_parsed(target: &Target) -> Outcome {
    let default = Settings::default;
    target.expect(parse(&[])? == default(), "no variables give the defaults");
    for (name, value, expected) in [
        ("TURBO_FATTN_PATH", "auto", default()),
        ("TURBO_FATTN_PATH", "", default()),
        ("TURBO_FATTN_PATH", "mma", Settings { path: Some(Path::Mma), ..default() }),
        ("TURBO_FATTN_PATH", " \"VEC\"\r\n", Settings { path: Some(Path::Vec), ..default() }),
        ("GGML_TURBO_MMA_FUSED", "0", Settings { avoid_mma: true, ..default() }),
        ("GGML_TURBO_MMA_FUSED", "1", default()),
        ("TURBO_FATTN_SPLITS", "auto", default()),
        ("TURBO_FATTN_SPLITS", "1", Settings { splits: Some(1), ..default() }),
        ("TURBO_FATTN_SPLITS", "1024 ", Settings { splits: Some(1024), ..default() }),
        (
            "TURBO_FATTN_SHARED_MEMORY_KB",
            "99",
            Settings { shared_memory_limit: Some(99 * 1024), ..default() },
        ),
        ("TURBO_FATTN_LOG", "1", Settings { log: true, ..default() }),
        ("TURBO_FATTN_LOG", "Off", default()),
    ] {
        let parsed = parse(&[(name, value)]);
        target.expect(
            parsed.as_ref() == Ok(&expected),
            format_args!("{name}={value:?}: {parsed:?} is {expected:?}"),
        );
    }
    Ok(())
}

fn bad_variables_are_named(target: &Target) -> Outcome {
    for (name, values) in [
        ("TURBO_FATTN_PATH", ["tensor", "cpu", "1"].as_slice()),
        ("GGML_TURBO_MMA_FUSED", &["2", "maybe"]),
        ("TURBO_FATTN_SPLITS", &["0", "-1", "1025", "2.5", "99999999999999999999999"]),
        ("TURBO_FATTN_SHARED_MEMORY_KB", &["0", "64k"]),
        ("TURBO_FATTN_LOG", &["verbose"]),
    ] {
        for value in values {
            target.expect_error(parse(&[(name, value)]), ErrorKind::Invalid, &[name, value]);
        }
    }
    Ok(())
}

pub const FROM_ENVIRONMENT: Child = Child { name: "from-environment", main: run_without_settings };

/// Runs one shape twice and another once, and prints the path and splits of each call.
fn run_without_settings(arguments: &[String]) -> Outcome {
    let [device, k, v] = arguments else { return Err("the arguments are a device and two formats".into()) };
    let target = Target::new(if device == "cpu" { Path::Cpu } else { Path::Vec })?;
    let pair = (k.parse()?, v.parse()?);
    target.conclude(|target| {
        for queries in [1, 1, 2] {
            let mut problem = target.problem(&Case { queries, ..Case::new(pair) });
            problem.settings.path = None;
            let staged = problem.stage(&target.stream)?;
            let call = Attention::new(staged.q.tensor(), staged.k.tensor(), staged.v.tensor());
            if let Some(run) =
                target.compare(&problem.case, target.run_call(&problem, call, POISON), &problem.expected())
            {
                println!("{} {}", run.plan.path(), run.plan.splits());
            }
        }
        Ok(())
    })
}

const ON_THE_CPU: [&str; 3] = ["cpu", "turbo4", "turbo3"];

fn log_prints_each_plan_once(target: &Target) -> Outcome {
    let quiet = FROM_ENVIRONMENT.spawn(&ON_THE_CPU, &[])?.stderr;
    target.expect(quiet.is_empty(), format_args!("nothing is printed by default: {quiet:?}"));

    let printed =
        FROM_ENVIRONMENT.spawn(&ON_THE_CPU, &[("TURBO_FATTN_LOG", "1"), ("TURBO_FATTN_SPLITS", "3")])?;
    let lines: Vec<_> = printed.stderr.lines().collect();
    let describes =
        |line: &&str| ["turbo4", "turbo3", "cpu", "3 splits"].iter().all(|word| line.contains(word));
    target
        .expect(lines.len() == 2 && lines.iter().all(describes), format_args!("{lines:?} are the two plans"));
    target.expect(printed.stdout.lines().eq(["cpu 3"; 3]), format_args!("{:?} has 3 splits", printed.stdout));
    Ok(())
}

fn bad_environment_fails_the_call(target: &Target) -> Outcome {
    for (variable, word) in
        [(("TURBO_FATTN_SPLITS", "many"), "must be auto or"), (("TURBO_FATTN_PATH", "mma"), "forced")]
    {
        let message = FROM_ENVIRONMENT.spawn(&ON_THE_CPU, &[variable]).err().map(|error| error.to_string());
        let is_explained = message.as_ref().is_some_and(|message| message.contains(word));
        target.expect(is_explained, format_args!("{variable:?} fails with {word:?}: {message:?}"));
    }
    Ok(())
}

fn environment_chooses_the_path(target: &Target) -> Outcome {
    let (k, v) = target.main_pairs()[0];
    for (variable, path) in [(("GGML_TURBO_MMA_FUSED", "0"), "vec"), (("TURBO_FATTN_PATH", "mma"), "mma")] {
        let printed = FROM_ENVIRONMENT.spawn(&["gpu", k.name(), v.name()], &[variable])?.stdout;
        let calls = printed.lines().filter(|line| line.starts_with(path)).count();
        target.expect(calls == 3, format_args!("{variable:?} selects {path}: {printed:?}"));
    }
    Ok(())
}

fn forced_path_beats_the_off_switch(target: &Target) -> Outcome {
    let mut problem = target.problem(&Case { keys: 2048, queries: 4, ..Case::new(target.main_pairs()[0]) });
    for (path, avoid_mma, expected) in
        [(None, false, Path::Mma), (None, true, Path::Vec), (Some(Path::Mma), true, Path::Mma)]
    {
        problem.settings = Settings { path, avoid_mma, ..Settings::default() };
        let chosen = target.run(&problem)?.plan.path();
        target.expect(chosen == expected, format_args!("{:?}: {chosen} is {expected}", problem.settings));
    }
    Ok(())
}

fn splits_are_obeyed(target: &Target) -> Outcome {
    let plan = |splits| {
        target.plan(&Case { keys: 100_000, splits: Some(splits), ..Case::new(target.main_pairs()[0]) })
    };
    for splits in [1, 2, 7, 1024] {
        let plan = plan(splits)?;
        target.expect(plan.splits() == splits, format_args!("[{plan}] has {splits} splits"));
    }
    for splits in [0, 1025] {
        target.expect_error(plan(splits), ErrorKind::Invalid, &["splits"]);
    }
    Ok(())
}

fn path_of_another_device_is_refused(target: &Target) -> Outcome {
    let mut problem = target.problem(&Case::new((Format::Turbo4, Format::Turbo4)));
    let paths =
        if target.stream.device() == Device::Cpu { [Path::Vec, Path::Mma].as_slice() } else { &[Path::Cpu] };
    for &path in paths {
        problem.settings.path = Some(path);
        target.note(path, target.check_refusal(&problem));
    }
    Ok(())
}
