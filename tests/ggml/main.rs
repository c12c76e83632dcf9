//! Runs ggml's nodes through the adapter: `scripts/with-ggml cargo test --test ggml -- --ignored`.

mod prefix;
#[path = "../c/program.rs"]
mod program;

use program::{Language, build, output_of};

fn passes(file: &str, language: Language) {
    let flags = prefix::flags().expect(prefix::HOW_TO_GET_IT);
    let output = output_of(&mut build(&format!("tests/ggml/{file}"), language, &flags));
    assert!(output.starts_with("passed"), "{output}");
    print!("{file}: {output}");
}

#[test]
#[ignore = "needs ggml"]
fn attention_matches_ggml() {
    passes("attention.cpp", Language::Cxx17);
}

#[test]
#[ignore = "needs ggml"]
fn set_rows_matches_ggml() {
    passes("set_rows.cpp", Language::Cxx17);
}

#[test]
#[ignore = "needs ggml"]
fn turbo_types_follow_the_forks() {
    passes("fork.c", Language::C11);
}
