//! Compiles the programs in this folder against the C header, and runs them on the CPU.

mod program;

use std::process::Command;

use program::{Language, output_of};

/// The program, without the settings that the person running the tests may have in the environment.
fn build(name: &str, language: Language) -> Command {
    let mut command = program::build(&format!("tests/c/{name}.c"), language, &[]);
    command.env_remove("TURBO_FATTN_PATH").env_remove("TURBO_FATTN_SPLITS");
    command
}

fn passes_in_both_languages(name: &str) {
    for language in [Language::C11, Language::Cxx17] {
        assert_eq!(output_of(&mut build(name, language)), format!("{name}: passed\n"));
    }
}

#[test]
fn operators_give_the_right_values() {
    passes_in_both_languages("operators");
}

#[test]
fn serving_operators_give_the_right_values() {
    passes_in_both_languages("serving");
}

#[test]
fn a_cache_keeps_its_tokens() {
    passes_in_both_languages("cache");
}

#[test]
fn cross_entropy_gives_the_right_values() {
    passes_in_both_languages("cross_entropy");
}

#[test]
fn lightning_gives_the_right_values() {
    passes_in_both_languages("lightning");
}

#[test]
fn the_readme_sample_compiles() {
    let (_, rest) = include_str!("../../README.md").split_once("```c").unwrap();
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/readme.c");
    std::fs::write(path, format!("{}int main(void) {{ return 0; }}\n", rest.split_once("```").unwrap().0))
        .unwrap();
    assert_eq!(output_of(&mut program::build(path, Language::C11, &[])), "");
}

#[test]
fn bad_input_is_refused() {
    passes_in_both_languages("errors");
}

#[test]
fn settings_come_from_the_environment() {
    let mut program = build("environment", Language::C11);
    assert_eq!(output_of(program.env("TURBO_FATTN_SPLITS", "7")), "status 0, 7 splits: \n");
    let refusal = output_of(program.env("TURBO_FATTN_SPLITS", "many"));
    assert!(refusal.starts_with("status 1, 0 splits: TURBO_FATTN_SPLITS is \"many\""), "{refusal}");
}
