//! Generated files are checked in, so that users need no generator. These tests keep them current;
//! `UPDATE_GENERATED=1 cargo test --test drift` rewrites them.

use std::{env, fs, path::Path};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn assert_current(file: &str, generated: &str) {
    let path = root().join(file);
    if env::var_os("UPDATE_GENERATED").is_some_and(|value| value == "1") {
        fs::write(&path, generated).unwrap();
    }
    // By lines, because a checkout may have changed the line endings.
    assert!(
        fs::read_to_string(&path).unwrap().lines().eq(generated.lines()),
        "{file} is out of date: run `UPDATE_GENERATED=1 cargo test --test drift`"
    );
}

#[test]
fn c_header_is_current() {
    let mut config = cbindgen::Config::from_file(root().join("cbindgen.toml")).unwrap();
    config.after_includes = Some(format!("\n#define TFA_VERSION {:?}", env!("CARGO_PKG_VERSION")));
    let builder = cbindgen::Builder::new().with_config(config).with_src(root().join("src/capi/mod.rs"));
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    assert_current("include/turbo_fattn.h", &String::from_utf8(header).unwrap());
}
