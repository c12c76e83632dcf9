//! Writes what follows from `spec`: a header of constants, the kernel instances, and Rust's table of them.

use std::fmt::{Debug, Write};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use half::f16;

use super::options::Architecture;
use crate::spec::kernels::{self, NARROW_SHAPES, NarrowShape, WIDE_SHAPES, WideShape};
use crate::spec::turbo::{self, Codebook};
use crate::spec::{Format, cache, status};

/// One compiled kernel: the C function that returns it, and its template arguments.
struct Instance {
    symbol: String,
    kernel: String,
}

/// Returns the CUDA sources, the slowest to compile first.
pub fn write_all(
    folder: &Path,
    pairs: &[(Format, Format)],
    architectures: &[Architecture],
) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join("spec.cuh"), spec_header()?)?;

    let mut sources = Vec::new();
    let mut declarations = String::new();
    let mut write_source = |name: String, header: &str, instances: &[Instance]| -> Result<String> {
        let mut text = format!("#include \"{header}\"\nusing namespace turbo_fattn;\n");
        for Instance { symbol, kernel } in instances {
            writeln!(text, "extern \"C\" const void* {symbol}() {{ return (const void*){kernel}; }}")?;
            writeln!(declarations, "    safe fn {symbol}() -> *const c_void;")?;
        }
        let path = folder.join(name);
        fs::write(&path, text)?;
        sources.push(path);
        Ok(instances.iter().map(|instance| format!("Kernel::new({}), ", instance.symbol)).collect())
    };

    let (mut narrow, mut vec, mut pair_list) = (String::new(), String::new(), String::new());
    let mut wide = String::new();
    for [key, value] in kernels::WIDE_FORMATS {
        let mut row = String::new();
        for shapes in WIDE_SHAPES.chunk_by(|a, b| a.hopper == b.hopper) {
            let kind = if shapes[0].hopper { "hopper" } else { "portable" };
            let instances: Vec<_> =
                shapes.iter().map(|&shape| wide_instance(kind, key, value, shape)).collect();
            row += &write_source(
                format!("{kind}_{key}_{value}.cu"),
                &format!("attention/wide/{kind}.cuh"),
                &instances,
            )?;
        }
        writeln!(wide, "    [{row}],")?;
    }
    for &(key, value) in pairs {
        let instances = NARROW_SHAPES.map(|shape| narrow_instance(key, value, shape));
        let row =
            write_source(format!("narrow_{key}_{value}.cu"), "attention/narrow/kernel.cuh", &instances)?;
        writeln!(narrow, "    [{row}],")?;
        write!(pair_list, "(Format::{key:?}, Format::{value:?}), ")?;
    }
    for key in Format::ALL {
        let instances = Format::ALL.map(|value| Instance {
            symbol: format!("turbo_fattn_vec_{key}_{value}"),
            kernel: format!("attend_vec<k{key:?}, k{value:?}>"),
        });
        writeln!(vec, "    [{}],", write_source(format!("vec_{key}.cu"), "attention/vec.cuh", &instances)?)?;
    }

    let built_for = architectures.iter().map(Architecture::to_string).collect::<Vec<_>>().join(",");
    let (pairs, shapes, formats) = (pairs.len(), NARROW_SHAPES.len(), Format::ALL.len());
    let (wide_shapes, wide_formats) = (WIDE_SHAPES.len(), kernels::WIDE_FORMATS.len());
    let table = format!(
        "unsafe extern \"C\" {{\n{declarations}}}\n\
         pub(super) const BUILT_FOR: &str = {built_for:?};\n\
         pub(super) const MMA_PAIRS: [(Format, Format); {pairs}] = [{pair_list}];\n\
         static NARROW: [[Kernel; {shapes}]; {pairs}] = [\n{narrow}];\n\
         static WIDE: [[Kernel; {wide_shapes}]; {wide_formats}] = [\n{wide}];\n\
         static VEC: [[Kernel; {formats}]; {formats}] = [\n{vec}];\n"
    );
    fs::write(folder.join("instances.rs"), table)?;
    Ok(sources)
}

fn narrow_instance(key: Format, value: Format, shape: NarrowShape) -> Instance {
    let NarrowShape {
        key_dim,
        value_dim,
        slack,
        column_tiles,
        holds_queries,
        registers: [registers, portable_registers],
    } = shape;
    Instance {
        symbol: format!("turbo_fattn_narrow_{key}_{value}_{key_dim}_{value_dim}_{column_tiles}"),
        kernel: format!(
            "attend_narrow<k{key:?}, k{value:?}, {key_dim}, {value_dim}, {slack}, {column_tiles}, {holds_queries}, {registers}, {portable_registers}>"
        ),
    }
}

fn wide_instance(kind: &str, key: Format, value: Format, shape: WideShape) -> Instance {
    let WideShape { dim, tile_keys, warp_rows, hopper } = shape;
    let groups = if hopper { String::new() } else { format!(", {}", warp_rows / 16) };
    Instance {
        symbol: format!("turbo_fattn_{kind}_{key}_{value}_{dim}_{tile_keys}"),
        kernel: format!("attend_{kind}<k{key:?}, k{value:?}, {dim}, {tile_keys}{groups}>"),
    }
}

fn spec_header() -> Result<String> {
    let mut text = String::from("#pragma once\n#include <cstdint>\nnamespace turbo_fattn {\n");
    for (name, value) in [
        ("Run", turbo::BLOCK),
        ("PairBins", turbo::PAIR_BINS),
        ("PairReaches", turbo::PAIR_REACHES),
        ("TileKeys", kernels::TILE_KEYS),
        ("TableEntryBytes", kernels::TABLE_ENTRY_BYTES),
        ("CopyTableBytes", kernels::COPY_TABLE_BYTES),
        ("HopperWarps", kernels::HOPPER_WARPS),
        ("VecColumns", kernels::VEC_COLUMNS),
        ("VecKeys", kernels::VEC_KEYS),
        ("PackedSidesBytes", kernels::PACKED_SIDES_BYTES),
        ("ChunkRows", kernels::CHUNK_ROWS),
        ("VecWarpExtraBytes", kernels::VEC_WARP_EXTRA_BYTES),
        ("MergeWarps", kernels::MERGE_WARPS),
        ("WriteRuns", kernels::WRITE_RUNS),
        ("MergeBatch", kernels::MERGE_BATCH),
        ("ListWarps", kernels::LIST_WARPS),
        ("ListWaves", kernels::LIST_WAVES),
        ("CopyPieceBytes", kernels::COPY_PIECE_BYTES),
        ("FirstTokens", cache::FIRST_TOKENS),
        ("RunTokens", cache::RUN_TOKENS),
        ("RecentTokens", cache::RECENT_TOKENS),
        ("RingTokens", cache::RING_TOKENS),
        ("CacheWarps", kernels::CACHE_WARPS),
        ("CacheColumns", kernels::CACHE_COLUMNS),
        ("CompressBytes", kernels::COMPRESS_BYTES),
        ("ChunkValueBytes", kernels::CHUNK_VALUE_BYTES),
        ("ChunkWeightBytes", kernels::CHUNK_WEIGHT_BYTES),
        ("MostJoinedEntries", kernels::MOST_JOINED_ENTRIES),
    ] {
        writeln!(text, "constexpr int k{name} = {value};")?;
    }
    for (name, value) in [
        ("Saturated", status::SATURATED),
        ("NonFinite", status::NON_FINITE),
        ("RowOutOfRange", status::ROW_OUT_OF_RANGE),
        ("PageOutOfRange", status::PAGE_OUT_OF_RANGE),
        ("RateOutOfRange", status::RATE_OUT_OF_RANGE),
        ("LengthOutOfRange", status::LENGTH_OUT_OF_RANGE),
    ] {
        writeln!(text, "constexpr uint32_t kStatus{name} = {value};")?;
    }
    for (name, value) in [
        ("HadamardScale", turbo::HADAMARD_SCALE),
        ("ZeroLength", turbo::ZERO_LENGTH),
        ("LargestSearchedNorm", turbo::LARGEST_SEARCHED_NORM),
    ] {
        writeln!(text, "constexpr float k{name} = {value:?}f;")?;
    }
    for (name, gains) in [("lower_gain", turbo::LOWER_GAINS), ("higher_gain", turbo::HIGHER_GAINS)] {
        writeln!(text, "inline {}", table_function("constexpr", "float", name, &gains))?;
    }
    for (name, signs) in [("Before", turbo::SIGNS_BEFORE), ("After", turbo::SIGNS_AFTER)] {
        let (low, high) = (signs as u64, (signs >> 64) as u64);
        writeln!(text, "constexpr uint64_t kSigns{name}Low = {low:#x}, kSigns{name}High = {high:#x};")?;
    }
    let names = Format::ALL.map(|format| format!("k{format:?} = {}", format as i32));
    writeln!(text, "enum Format {{ {} }};\ntemplate <Format> struct FormatSpec;", names.join(", "))?;
    for format in Format::ALL {
        let (values, bytes) = (format.block_values(), format.block_bytes());
        writeln!(text, "template <> struct FormatSpec<k{format:?}> {{")?;
        writeln!(text, "  static constexpr int kBlockValues = {values}, kBlockBytes = {bytes};")?;
        if let Some(codebook) = format.codebook() {
            write_codebook(&mut text, codebook)?;
        }
        writeln!(text, "}};")?;
    }
    writeln!(text, "template <Format, Format> constexpr int kTableCodes = 0;")?;
    for (format, other) in Format::ALL.into_iter().flat_map(|format| Format::ALL.map(|other| (format, other)))
    {
        let codes = kernels::table_codes(format, other);
        writeln!(text, "template <> inline constexpr int kTableCodes<k{format:?}, k{other:?}> = {codes};")?;
    }
    Ok(text + "}\n")
}

fn write_codebook(text: &mut String, codebook: &Codebook) -> Result<()> {
    writeln!(text, "  static constexpr int kBits = {};", codebook.bits)?;
    writeln!(text, "  static constexpr float kHalfGain = {:?}f;", half_gain(codebook))?;
    let centroids: Vec<_> = (0..codebook.levels()).map(|code| codebook.centroid(code)).collect();
    let thresholds: Vec<_> = (0..codebook.levels() - 1).map(|code| codebook.threshold(code)).collect();
    let pairs = codebook.pair_table();
    for function in [
        table_function("constexpr", "float", "centroid", &centroids),
        table_function("constexpr", "float", "threshold", &thresholds),
        table_function("constexpr", "float", "pair_reach", &pairs.reaches),
        // These two are indexed at run time, so they must be in memory.
        table_function("static const", "float", "pair_mean", &pairs.means),
        table_function("static const", "uint8_t", "pair_code", pairs.codes.as_flattened()),
    ] {
        writeln!(text, "  static {function}")?;
    }
    Ok(())
}

/// A device function that returns one of `values`.
fn table_function(storage: &str, element: &str, name: &str, values: &[impl Debug]) -> String {
    let suffix = if element == "float" { "f" } else { "" };
    let list: String = values.iter().map(|value| format!("{value:?}{suffix}, ")).collect();
    let specifier = if storage == "constexpr" { "constexpr " } else { "" };
    format!(
        "{specifier}__device__ {element} {name}(int index) {{ {storage} {element} all[] = {{{list}}}; return all[index]; }}"
    )
}

/// The factor under which the centroids lose least by rounding to f16. Dividing it out again is free. It
/// is as large as keeps every centroid below 1, so that a product with a small norm keeps its precision.
fn half_gain(codebook: &Codebook) -> f32 {
    let loss = |gain: f32| -> f32 {
        let centroids = (0..codebook.levels()).map(|code| codebook.centroid(code));
        centroids.map(|centroid| (f16::from_f32(centroid * gain).to_f32() / gain - centroid).powi(2)).sum()
    };
    let gains = (0..1 << 14).map(|step| 2.0 + step as f32 / 8192.0);
    gains.min_by(|&a, &b| loss(a).total_cmp(&loss(b))).unwrap_or(1.0)
}
