//! Builds C and C++ programs against the library that cargo built for the running test or benchmark.

use std::path::{Path, PathBuf};
use std::{env, ffi::OsString, process::Command};

#[derive(Clone, Copy, Debug)]
pub enum Language {
    C11,
    Cxx17,
}

/// Compiles `source`, a path in the repository, and returns the command that runs it. `extra` goes to the
/// compiler after the source.
pub fn build(source: &str, language: Language, extra: &[OsString]) -> Command {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    // Cargo leaves the shared library beside the test's executable.
    let executable = env::current_exe().unwrap();
    let libraries = executable.parent().unwrap();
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
    compile.arg("-L").arg(libraries).args(["-lturbo_fattn", "-lm"]).args(extra);
    output_of(&mut compile);

    let mut run = Command::new(program);
    run.env("LD_LIBRARY_PATH", libraries);
    run
}

/// Runs a command that must succeed, and returns what it printed.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}
