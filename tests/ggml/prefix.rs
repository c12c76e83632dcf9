//! Finds ggml in the prefix that `TURBO_FATTN_GGML` names.

use std::{env, ffi::OsString, path::PathBuf};

pub const HOW_TO_GET_IT: &str = "TURBO_FATTN_GGML must name a prefix with ggml: use scripts/with-ggml";

/// The compiler's flags for ggml's headers and its CPU back end.
pub fn flags() -> Option<Vec<OsString>> {
    let prefix = PathBuf::from(env::var_os("TURBO_FATTN_GGML")?);
    let (include, lib) = (prefix.join("include"), prefix.join("lib"));
    let paths = [("-isystem", &include), ("-L", &lib), ("-Wl,-rpath,", &lib)];
    let joined = paths.map(|(flag, path)| [flag.as_ref(), path.as_os_str()].join("".as_ref()));
    Some(joined.into_iter().chain(["-lggml-cpu", "-lggml-base"].map(OsString::from)).collect())
}
