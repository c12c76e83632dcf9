//! Saving and loading.

use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::{fs, path::Path, process::Command};

use safetensors::tensor::TensorView;
use turbo_fattn::Format::{Q8_0, Turbo3, Turbo4};
use turbo_fattn::{ErrorKind, Path as CodePath};

use super::model::{Model, builder, case};
use crate::harness::{Case, DEVICES, GPU, HOST, Outcome, Suite, Target};
use crate::saved_cache::{self, extent, file_of};
use crate::tensor_file::TensorFile;

/// 310 tokens with the default formats, in one head of 32 keys and 8 values.
const VERSION_1: &[u8] = include_bytes!("../../fixtures/cache-version-1.safetensors");

pub fn register(suite: &mut Suite) {
    tests!(suite, DEVICES, [a_version_1_file_loads, a_bad_file_is_refused_and_changes_nothing]);
    tests!(suite, GPU, [both_devices_store_the_same_bytes_and_load_each_others]);
    tests!(
        suite,
        HOST,
        [a_failed_save_leaves_the_earlier_file, a_pipe_is_refused_and_left_alone, any_name_will_do]
    );
}

fn fixture_case() -> Case {
    Case { kv_heads: 1, key_dim: 32, value_dim: 8, ..case((Q8_0, Turbo4), 600) }
}

fn a_version_1_file_loads(target: &Target) -> Outcome {
    let (folder, mut model) = (tempfile::tempdir()?, Model::new(target, fixture_case())?);
    let path = folder.path().join("cache");
    fs::write(&path, VERSION_1)?;
    model.cache.load(&path)?;
    let file = TensorFile::read(&path)?;
    target.expect(extent(&file)? == (4..132, 310), "it has the tokens that were saved");
    model.tokens = saved_cache::tokens(&file)?;
    model.settle("load".into(), usize::MAX)?;
    model.attend(4)?;
    model.append(200)?;
    model.attend(4)
}

fn both_devices_store_the_same_bytes_and_load_each_others(gpu: &Target) -> Outcome {
    let (cpu, folder) = (Target::new(CodePath::Cpu)?, tempfile::tempdir()?);
    for (pair, dim) in [((Q8_0, Turbo4), 128), ((Turbo4, Turbo3), 64), ((Turbo3, Q8_0), 192)] {
        let case = Case { key_dim: dim, value_dim: dim, ..case(pair, 700) };
        let (mut on_gpu, mut on_cpu) = (Model::new(gpu, case.clone())?, Model::new(&cpu, case)?);
        let (rows, path) = (on_gpu.new_rows(700), folder.path().join("cache"));
        on_gpu.give(&rows)?;
        on_cpu.give(&rows)?;
        let checksum = |model: &Model<'_>| file_of(&model.cache).map(|file| file.metadata["crc32"].clone());
        gpu.expect(checksum(&on_gpu)? == checksum(&on_cpu)?, "the bytes are the same");

        on_gpu.cache.truncate(650)?;
        on_gpu.cache.save(&path)?;
        on_cpu.cache.load(&path)?;
        on_cpu.cache.truncate(333)?;
        on_cpu.cache.save(&path)?;
        on_gpu.cache.load(&path)?;
        on_gpu.tokens = saved_cache::tokens(&file_of(&on_cpu.cache)?)?;
        gpu.expect(on_gpu.tokens.len() == 333, "the tokens went both ways");
        on_gpu.attend(2)?;
    }
    Ok(())
}

/// The fixture after a change, with a right checksum.
fn rewritten(path: &Path, change: impl FnOnce(&mut TensorFile)) -> Outcome<Vec<u8>> {
    fs::write(path, VERSION_1)?;
    let mut file = TensorFile::read(path)?;
    change(&mut file);
    let names = ["exact_keys", "exact_values", "keys", "values", "key_means"];
    let data: Vec<u8> = names
        .iter()
        .filter_map(|name| file.tensors.get(*name))
        .flat_map(|tensor| tensor.bytes.clone())
        .collect();
    file.metadata.insert("crc32".into(), format!("{:08x}", crc32fast::hash(&data)));
    let views = (file.tensors.iter())
        .map(|(name, tensor)| Ok((name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes)?)))
        .collect::<Outcome<Vec<_>>>()?;
    Ok(safetensors::serialize(views, Some(file.metadata.clone()))?)
}

fn a_bad_file_is_refused_and_changes_nothing(target: &Target) -> Outcome {
    use ErrorKind::{Invalid, Io, Unsupported};
    let (folder, mut model) = (tempfile::tempdir()?, Model::new(target, fixture_case())?);
    let path = folder.path().join("bad");
    model.append(400)?;
    let with_field = |name: &str, value: &str| {
        rewritten(&path, |file| drop(file.metadata.insert(name.into(), value.into())))
    };
    let with_tokens = |name: &str, tokens: usize| {
        rewritten(&path, |file| {
            let tensor = file.tensors.get_mut(name).expect("the fixture has it");
            tensor.bytes.resize(tensor.bytes.len() / tensor.shape[0] * tokens, 0);
            tensor.shape[0] = tokens;
        })
    };
    let flipped =
        |byte: usize| [&VERSION_1[..byte], &[VERSION_1[byte] ^ 0x10], &VERSION_1[byte + 1..]].concat();
    let end = VERSION_1.len();
    let not_finite =
        |file: &mut TensorFile| file.tensors.get_mut("exact_values").expect("it is there").bytes[1] = 0x7c;
    let extra =
        |file: &mut TensorFile| drop(file.tensors.insert("other".into(), file.tensors["keys"].clone()));
    let files = [
        (Vec::new(), Invalid, "truncated"),
        (VERSION_1[..100].to_vec(), Invalid, "truncated"),
        (VERSION_1[..end - 1].to_vec(), Invalid, "truncated"),
        ([VERSION_1, &[0]].concat(), Invalid, "too long"),
        (b"not a cache, but some text".to_vec(), Invalid, "not a saved cache"),
        (flipped(8), Invalid, "corrupt"),
        (flipped(end / 2), Invalid, "checksum"),
        (flipped(end - 1), Invalid, "checksum"),
        (with_field("version", "2")?, Unsupported, "newer format version 2"),
        (with_field("version", "one")?, Invalid, "corrupt"),
        (with_field("kind", "weights")?, Invalid, "not a saved cache"),
        (with_field("value_format", "turbo3")?, Invalid, "value_format"),
        (with_tokens("keys", 1000)?, Invalid, "capacity of 600"),
        (with_tokens("exact_keys", 3)?, Invalid, "no cache has"),
        (with_tokens("exact_keys", 292)?, Invalid, "no cache has"),
        (with_tokens("key_means", 2)?, Invalid, "key_means"),
        (rewritten(&path, |file| drop(file.tensors.remove("values")))?, Invalid, "lacks the tensor values"),
        (rewritten(&path, extra)?, Invalid, "other tensors"),
        (rewritten(&path, not_finite)?, Invalid, "not finite"),
    ];
    for (bytes, kind, cause) in files {
        fs::write(&path, bytes)?;
        target.expect_error(model.cache.load(&path), kind, &["bad", cause]);
    }
    // It is sparse, and would take minutes to read.
    fs::write(&path, VERSION_1)?;
    fs::File::options().write(true).open(&path)?.set_len(1 << 40)?;
    target.expect_error(model.cache.load(&path), Invalid, &["too long"]);
    target.expect_error(model.cache.load(folder.path().join("absent")), Io, &["absent"]);
    target.expect_error(model.cache.load(folder.path()), Io, &["directory"]);
    model.settle("bad files".into(), usize::MAX)?;

    fs::write(&path, VERSION_1)?;
    let mut other = builder(target, &Case { value_dim: 16, ..fixture_case() }).build(&target.stream)?;
    target.expect_error(other.load(&path), Invalid, &["exact_values", "16"]);
    Ok(())
}

fn a_failed_save_leaves_the_earlier_file(target: &Target) -> Outcome {
    let (folder, mut model) = (tempfile::tempdir()?, Model::new(target, fixture_case())?);
    let path = folder.path().join("cache");
    model.append(300)?;
    fs::write(&path, VERSION_1)?;
    // A reader of the earlier file keeps it whole, so the new one was never written over it.
    fs::hard_link(&path, folder.path().join("earlier"))?;
    model.cache.save(&path)?;
    target.expect(fs::read(folder.path().join("earlier"))? == VERSION_1, "the earlier file is untouched");
    target.expect(extent(&TensorFile::read(&path)?)?.1 == 300, "the new one has its place");
    target.expect(path.metadata()?.mode() & 0o077 == 0, "only its owner can read it");

    fs::create_dir(folder.path().join("folder"))?;
    target.expect_error(model.cache.save(folder.path().join("folder")), ErrorKind::Io, &["folder"]);
    target.expect_error(model.cache.save(folder.path().join("absent/cache")), ErrorKind::Io, &["absent"]);
    target.expect(fs::read_dir(folder.path())?.count() == 3, "no unfinished file is left");
    Ok(())
}

fn a_pipe_is_refused_and_left_alone(target: &Target) -> Outcome {
    let (folder, mut model) = (tempfile::tempdir()?, Model::new(target, fixture_case())?);
    let pipe = folder.path().join("pipe");
    target.expect(Command::new("mkfifo").arg(&pipe).status()?.success(), "the pipe is made");
    target.expect_error(model.cache.save(&pipe), ErrorKind::Io, &["not a regular file"]);
    target.expect(pipe.metadata()?.file_type().is_fifo(), "it is still a pipe");
    target.expect_error(model.cache.load(&pipe), ErrorKind::Io, &["not a regular file"]);
    Ok(())
}

fn any_name_will_do(target: &Target) -> Outcome {
    let (folder, mut model) = (tempfile::tempdir()?, Model::new(target, fixture_case())?);
    let (path, link) = (folder.path().join("my cache – $1 'é'.SAFETENSORS"), folder.path().join("latest"));
    symlink(path.strip_prefix(&folder)?, &link)?;
    // The first save makes the link's file, and the second replaces it.
    model.cache.save(&link)?;
    model.append(7)?;
    model.cache.save(&link)?;
    model.cache.clear()?;
    model.cache.load(&path)?;
    target.expect(link.is_symlink(), "a link stays one");
    model.settle("load".into(), usize::MAX)
}
