//! Compiles the CUDA kernels into a static library. `docs/building.md` lists the settings.

#[cfg(feature = "cuda")]
#[path = "src/build/mod.rs"]
mod build;
#[cfg(feature = "cuda")]
#[path = "src/spec/mod.rs"]
#[allow(dead_code, reason = "the library uses the rest")]
mod spec;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    if let Err(error) = build::run() {
        eprintln!("error: {error:#}");
        std::process::exit(1);
    }
}
