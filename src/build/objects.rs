//! Compiles CUDA sources in parallel, and keeps each object under a hash of all that went into it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{collections::BTreeSet, env, fs, process, thread};

use anyhow::{Context, Result, ensure};

use super::{options::Architecture, toolkit::Toolkit};

const FLAGS: [&str; 5] =
    ["-std=c++17", "-O3", "--compress-mode=size", "-Xcompiler=-fPIC", "-Xcompiler=-fvisibility=hidden"];

pub struct Compiler<'a> {
    toolkit: &'a Toolkit,
    flags: Vec<String>,
    include_folders: Vec<PathBuf>,
    cache: PathBuf,
}

impl<'a> Compiler<'a> {
    pub fn new(
        toolkit: &'a Toolkit,
        architectures: &[Architecture],
        include_folders: Vec<PathBuf>,
        cache: PathBuf,
    ) -> Result<Self> {
        fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
        let host_compiler = cc::Build::new().cpp(true).try_get_compiler()?;
        let mut flags = FLAGS.map(String::from).to_vec();
        flags.push(format!("-ccbin={}", host_compiler.path().display()));
        flags.extend(architectures.iter().flat_map(Architecture::nvcc_flags));
        Ok(Self { toolkit, flags, include_folders, cache })
    }

    /// Returns the objects, in the order of the sources.
    pub fn compile_all(&self, sources: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let objects = sources.iter().map(|source| self.object_for(source)).collect::<Result<Vec<_>>>()?;
        let queue = Mutex::new(sources.iter().zip(&objects).filter(|(_, object)| !object.exists()));
        let next = || queue.lock().ok()?.next();
        let work = || std::iter::from_fn(next).try_for_each(|(source, object)| self.compile(source, object));
        let jobs: usize = env::var("NUM_JOBS")?.parse()?;
        thread::scope(|scope| {
            let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
            workers.into_iter().try_for_each(|worker| worker.join().expect("a compile job panicked"))
        })?;
        Ok(objects)
    }

    fn object_for(&self, source: &Path) -> Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        // nvcc reads these two by itself.
        let extra_flags = ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"].map(super::setting);
        (&self.toolkit.version, &self.flags, extra_flags).hash(&mut hasher);
        self.hash_with_headers(source, &mut BTreeSet::new(), &mut hasher)?;
        let stem = source.file_stem().unwrap_or_default().to_string_lossy();
        Ok(self.cache.join(format!("{stem}-{:016x}.o", hasher.finish())))
    }

    fn hash_with_headers(
        &self,
        file: &Path,
        seen: &mut BTreeSet<String>,
        hasher: &mut impl Hasher,
    ) -> Result<()> {
        let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
        text.hash(hasher);
        for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next()) {
            if seen.insert(name.to_owned()) {
                let header =
                    self.include_folders.iter().map(|folder| folder.join(name)).find(|path| path.exists());
                let header = header
                    .with_context(|| format!("{} includes {name}, which is missing", file.display()))?;
                self.hash_with_headers(&header, seen, hasher)?;
            }
        }
        Ok(())
    }

    fn compile(&self, source: &Path, object: &Path) -> Result<()> {
        // An interrupted or concurrent build must never leave half an object under the final name.
        let unfinished = object.with_extension(format!("{}.o", process::id()));
        let mut command = process::Command::new(&self.toolkit.nvcc);
        for folder in &self.include_folders {
            command.arg("-I").arg(folder);
        }
        let status = command.args(&self.flags).arg("-c").arg(source).arg("-o").arg(&unfinished).status()?;
        ensure!(status.success(), "nvcc failed on {}", source.display());
        Ok(fs::rename(unfinished, object)?)
    }
}
