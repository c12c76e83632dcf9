//! Times our CPU back end beside ggml's: `scripts/with-ggml cargo bench --bench ggml`.
//! `RAYON_NUM_THREADS` sets the threads of both.

#[path = "../../tests/ggml/prefix.rs"]
mod prefix;
#[expect(dead_code, reason = "the benchmark is in one of its languages")]
#[path = "../../tests/c/program.rs"]
mod program;

use program::{Language, build, output_of};

fn main() {
    let Some(flags) = prefix::flags() else {
        return println!("ggml: ignored. {}", prefix::HOW_TO_GET_IT);
    };
    let mut benchmark = build("benches/ggml/cpu.cpp", Language::Cxx17, &flags);
    print!("{}", output_of(benchmark.arg(rayon::current_num_threads().to_string())));
}
