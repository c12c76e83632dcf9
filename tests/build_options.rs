//! How the build script reads `CUDAARCHS`, `CUDA_COMPUTE_CAP` and `TURBO_FATTN_MMA_PAIRS`.

#[path = "../src/build/options.rs"]
mod options;
#[path = "../src/spec/mod.rs"]
#[allow(dead_code, reason = "the library uses the rest")]
mod spec;

use options::{Architecture, DEFAULT_ARCHITECTURE, architectures, mma_pairs};

fn code_for(list: &str) -> Vec<String> {
    architectures(list).unwrap().iter().map(Architecture::to_string).collect()
}

fn pairs_for(list: &str) -> Vec<String> {
    let mut pairs: Vec<_> =
        mma_pairs(list).unwrap().iter().map(|(key, value)| format!("{key}/{value}")).collect();
    pairs.sort();
    pairs
}

#[test]
fn architectures_take_the_spellings_of_cmake_nvcc_and_pytorch() {
    for (spellings, code) in [
        (&["86", "8.6", "8.6+PTX"][..], "sm_86,compute_86"),
        (&["90a-real", "sm_90a", "SM_90A", "9.0a-real"], "sm_90a"),
        (&["75-virtual", "compute_75"], "compute_75"),
        (&["120", "12.0"], "sm_120,compute_120"),
        (&["100f"], "sm_100f,compute_100f"),
    ] {
        for spelling in spellings {
            assert_eq!(code_for(spelling), [code], "{spelling}");
        }
    }
}

#[test]
fn a_list_of_architectures_ignores_separators_order_and_repeats() {
    // The last is how nvidia-smi lists three cards.
    for list in ["80;89", "89,80", " 80 ; 89; ", "89 80 89", "8.9\r\n8.0\r\n8.9\r\n"] {
        assert_eq!(code_for(list), ["sm_80,compute_80", "sm_89,compute_89"], "{list:?}");
    }
}

#[test]
fn the_default_architecture_has_machine_code_and_ptx() {
    let flags: Vec<_> =
        architectures(DEFAULT_ARCHITECTURE).unwrap().iter().flat_map(Architecture::nvcc_flags).collect();
    assert_eq!(flags, ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_80,code=compute_80"]);
}

#[test]
fn hopper_gets_all_its_instructions() {
    let flags: Vec<_> = architectures("9.0").unwrap().iter().flat_map(Architecture::nvcc_flags).collect();
    assert_eq!(flags, ["-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_90,code=compute_90"]);
}

#[test]
fn a_bad_architecture_is_named() {
    for item in ["70", "6.1", "sm_", "hopper", "90b", "86-rael", "-86"] {
        let message = architectures(&format!("80;{item}")).unwrap_err().to_string();
        assert!(message.contains(&format!("{item:?} is not an architecture from 75 on")), "{message}");
    }
    assert!(architectures(" ; ").unwrap_err().to_string().contains("names no architecture"));
}

#[test]
fn the_default_pairs_are_the_documented_ones() {
    let expected = "bf16/bf16 f16/f16 f16/turbo2 f16/turbo3 f16/turbo4 q4_0/q4_0 \
        q8_0/q8_0 q8_0/turbo2 q8_0/turbo3 q8_0/turbo4 \
        turbo2/turbo2 turbo3/turbo2 turbo3/turbo3 turbo4/turbo2 turbo4/turbo3 turbo4/turbo4";
    assert_eq!(pairs_for("default").join(" "), expected);
}

#[test]
fn pairs_can_be_narrowed_and_widened() {
    assert!(pairs_for("none").is_empty());
    assert_eq!(pairs_for(" Q8_0/Turbo3; turbo4:turbo4,q8_0/turbo3\r\n"), ["q8_0/turbo3", "turbo4/turbo4"]);

    let default = pairs_for("default");
    let mut added = pairs_for("default,turbo2/turbo4,f16/f16");
    assert_eq!(added.len(), default.len() + 1);
    added.retain(|pair| !default.contains(pair));
    assert_eq!(added, ["turbo2/turbo4"]);

    let all = pairs_for("all");
    assert_eq!(all.len(), 7 * 7);
    assert!(all.iter().all(|pair| !pair.contains("f32")));
}

#[test]
fn the_order_of_pairs_does_not_change_the_build() {
    assert_eq!(mma_pairs("f16/f16,q4_0/q8_0").unwrap(), mma_pairs("q4_0/q8_0,f16/f16").unwrap());
}

#[test]
fn a_bad_pair_is_named() {
    for (list, cause) in [
        ("turbo4", "\"turbo4\" is not default, all, none or a pair"),
        ("default,q8_0/turbo5", "\"turbo5\" is not a format"),
        ("f16/", "\"\" is not a format"),
        ("f32/f16", "f32/f16 cannot be on the MMA path"),
    ] {
        let message = mma_pairs(list).unwrap_err().to_string();
        assert!(message.contains(cause), "{list}: {message}");
    }
}
