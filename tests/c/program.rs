//! Builds C and C++ programs against the library that cargo built for the running test or benchmark.

use std::path::{Path, PathBuf};
use std::{env, ffi::OsString, process::Command, sync::LazyLock};

use serde_json::Value;

/// The shared library's folder. Only cargo knows it, and finds everything already built.
static LIBRARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["test", "--no-run", "--message-format=json", "--test", env!("CARGO_CRATE_NAME")]);
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    cargo.args((!cfg!(feature = "cuda")).then_some("--no-default-features"));
    let messages = output_of(cargo.current_dir(env!("CARGO_MANIFEST_DIR")));
    let folder = messages.lines().find_map(|line| {
        let message: Value = serde_json::from_str(line).ok()?;
        let mut files = message["filenames"].as_array()?.iter().filter_map(Value::as_str);
        files.find_map(|file| file.strip_suffix("/libturbo_fattn.so")).map(PathBuf::from)
    });
    folder.expect("cargo names the shared library")
});

#[derive(Clone, Copy, Debug)]
pub enum Language {
    C11,
    Cxx17,
}

/// Compiles `source`, a path in the repository, and returns the command that runs it. `extra` goes to the
/// compiler after the source.
pub fn build(source: &str, language: Language, extra: &[OsString]) -> Command {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let executable = env::current_exe().unwrap();
    let name =
        format!("{}-{language:?}-{}", source.replace('/', "-"), executable.file_name().unwrap().display());
    let program = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    let (variable, default, dialect) = match language {
        Language::C11 => ("CC", "cc", ["-std=c11", "-xc"]),
        Language::Cxx17 => ("CXX", "c++", ["-std=c++17", "-xc++"]),
    };
    // Split, because the variable may hold a wrapper or flags too.
    let compiler = env::var(variable).unwrap_or(default.into());
    let mut words = compiler.split_whitespace();
    let mut compile = Command::new(words.next().unwrap_or(default));
    compile.args(words).args(dialect).args(["-O1", "-Wall", "-Wextra", "-Werror", "-pedantic"]);
    compile.arg("-I").arg(root.join("include")).arg(root.join(source)).arg("-o").arg(&program);
    compile.arg("-L").arg(&*LIBRARIES).args(["-lturbo_fattn", "-lm"]).args(extra);
    output_of(&mut compile);

    let mut run = Command::new(program);
    run.env("LD_LIBRARY_PATH", &*LIBRARIES);
    run
}

/// Runs a command that must succeed, and returns what it printed.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}
