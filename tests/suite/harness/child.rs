//! Runs a function in a fresh process of this binary, for what happens only once in a process.

use std::env;
use std::process::{Command, ExitCode};

use super::Outcome;

const FLAG: &str = "--child";

pub struct Child {
    pub name: &'static str,
    pub main: fn(&[String]) -> Outcome,
}

/// What a child that succeeded printed.
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Child {
    /// Runs it with `variables` as the only settings in its environment.
    pub fn spawn(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Outcome<Printed> {
        let is_setting = |name: &str| name.starts_with("TURBO_FATTN_") || name.starts_with("GGML_");
        let output = Command::new(env::current_exe()?)
            .args([FLAG, self.name])
            .args(arguments)
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| !is_setting(&name.to_string_lossy())))
            .envs(variables.iter().copied())
            .output()?;
        let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
        if !output.status.success() {
            return Err(format!("child with {variables:?}: {}: {stderr}", output.status).into());
        }
        Ok(Printed { stdout, stderr })
    }
}

/// If this process is one of `children`, runs it.
pub fn serve(children: &[Child]) -> Option<ExitCode> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [flag, name, rest @ ..] = &arguments[..] else { return None };
    let child = children.iter().find(|child| flag == FLAG && child.name == name)?;
    Some(
        (child.main)(rest)
            .inspect_err(|error| eprintln!("{error}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
    )
}
