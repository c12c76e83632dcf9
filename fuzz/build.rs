//! Binds the C header, so that the fuzzers call the library as a C program does.

use std::{env, error::Error, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    bindgen::builder()
        .header("../include/turbo_fattn.h")
        .allowlist_item("(tfa|TFA)_.*")
        .default_macro_constant_type(bindgen::MacroTypeVariation::Signed)
        .derive_default(true)
        .generate_comments(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?
        .write_to_file(Path::new(&env::var("OUT_DIR")?).join("c.rs"))?;
    Ok(())
}
