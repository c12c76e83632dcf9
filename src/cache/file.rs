//! Saves and loads a cache's tokens as safetensors. `docs/cache.md` gives the format.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::f16;
use safetensors::tensor::{Dtype, Metadata, TensorView};

use super::KvCache;
use super::store::{Rows, Store, exact_rows};
use crate::error::{Error, Result, ensure, error};
use crate::ops::CacheLength;
use crate::spec::cache::RUN_TOKENS;

const KIND: &str = "turbo-fattn KvCache";
const VERSION: u64 = 1;
const FORMAT_FIELDS: [&str; 2] = ["key_format", "value_format"];
/// Far more than any header of ours.
const MOST_HEADER_BYTES: u64 = 1 << 16;

/// One tensor of a file, and the rows of the store that it holds.
struct Section<RowsRef> {
    name: &'static str,
    dtype: Dtype,
    shape: Vec<usize>,
    rows: RowsRef,
    /// In bytes.
    pieces: Vec<Range<usize>>,
}

impl<RowsRef: std::borrow::Borrow<Rows>> Section<RowsRef> {
    fn new(rows: RowsRef, dtype: Dtype, tokens: impl IntoIterator<Item = Range<usize>>) -> Self {
        let stored = rows.borrow();
        let tokens: Vec<_> = tokens.into_iter().collect();
        let width = stored.layout.row_bytes() / (dtype.bitsize() / 8);
        let shape = vec![tokens.iter().map(Range::len).sum(), stored.layout.heads(), width];
        let pieces =
            tokens.iter().map(|tokens| stored.offset(tokens.start)..stored.offset(tokens.end)).collect();
        Self { name: stored.view().name, dtype, shape, rows, pieces }
    }

    fn bytes(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }
}

/// In the order of the checksum.
fn sections<RowsRef: std::borrow::Borrow<Rows>>(
    (exact, compressed, means): ([RowsRef; 2], [RowsRef; 2], Option<RowsRef>),
    length: CacheLength,
) -> Vec<Section<RowsRef>> {
    let count = length.compressed().len();
    let exact_tokens = || length.exact().into_iter().flat_map(|positions| exact_rows(&positions));
    (exact.into_iter().map(|rows| Section::new(rows, Dtype::F16, exact_tokens())))
        .chain(compressed.map(|rows| Section::new(rows, Dtype::U8, Some(0..count))))
        .chain(means.map(|rows| Section::new(rows, Dtype::F16, Some(0..count.div_ceil(RUN_TOKENS)))))
        .collect()
}

fn checksum<'a>(tensors: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hasher = crc32fast::Hasher::new();
    tensors.into_iter().for_each(|bytes| hasher.update(bytes));
    format!("{:08x}", hasher.finalize())
}

fn io_error(cause: impl Display) -> Error {
    error!(Io, "{cause}")
}

fn corrupt(cause: impl Display) -> Error {
    error!(Invalid, "the file is corrupt: {cause}")
}

fn naming<T>(path: &Path, result: Result<T>) -> Result<T> {
    result.map_err(|error| Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// Opening a pipe would wait for its other end, and renaming over a device would destroy it.
fn refuse_special_file(path: &Path) -> Result<()> {
    let is_special = path.metadata().is_ok_and(|metadata| !metadata.is_file());
    ensure!(!is_special, Io, "it is not a regular file, but a directory, a pipe, a socket or a device");
    Ok(())
}

/// Where a save goes. A link keeps pointing at the file, even if that is yet to be made.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|cause| match (cause.kind(), path.read_link()) {
        (io::ErrorKind::NotFound, Ok(target)) => follow_links(&path.with_file_name(target)),
        (io::ErrorKind::NotFound, Err(_)) => std::path::absolute(path),
        _ => Err(cause),
    })
}

impl KvCache {
    /// Writes its tokens to a safetensors file that only the user can read. An earlier file is replaced only once
    /// the new one is whole on the disk. It waits for the stream.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.require_no_capture("save")?;
        naming(path.as_ref(), self.write_file(path.as_ref()))
    }

    /// Replaces its tokens by those in a file that [`save`](Self::save) wrote, on any device.
    ///
    /// The cache must have the file's heads and formats, and room for its tokens. After an error in the file, it is
    /// as it was.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.require_no_capture("load")?;
        naming(path.as_ref(), self.read_file(path.as_ref()))
    }

    fn write_file(&self, path: &Path) -> Result<()> {
        refuse_special_file(path)?;
        let Store { exact, compressed, means, .. } = &self.store;
        let sections =
            sections((exact.each_ref(), compressed.each_ref(), means.as_ref()), self.read_length()?);
        let download = |section: &Section<&Rows>| {
            let mut bytes = vec![0; section.bytes()];
            let mut rest = bytes.as_mut_slice();
            for piece in &section.pieces {
                section
                    .rows
                    .buffer
                    .read(piece.start, rest.split_off_mut(..piece.len()).unwrap_or_default())?;
            }
            Ok(bytes)
        };
        let data = sections.iter().map(download).collect::<Result<Vec<Vec<u8>>>>()?;
        let fields = [("kind", KIND.into()), ("version", VERSION.to_string())]
            .into_iter()
            .chain(FORMAT_FIELDS.into_iter().zip(self.formats().map(|format| format.to_string())))
            .chain([("crc32", checksum(data.iter().map(Vec::as_slice)))]);
        let fields: HashMap<_, _> = fields.map(|(name, value)| (name.to_owned(), value)).collect();
        let tensors = sections.into_iter().zip(&data).map(|(Section { name, dtype, shape, .. }, bytes)| {
            (name, TensorView::new(dtype, shape, bytes).expect("the pieces have the shape's bytes"))
        });

        let path = follow_links(path).map_err(io_error)?;
        // The library puts a new file in a path's place without syncing it, so it gets a spare path.
        let folder = path.parent().unwrap_or(&path);
        let unfinished = tempfile::NamedTempFile::new_in(folder).map_err(io_error)?.into_temp_path();
        safetensors::serialize_to_file(tensors, Some(fields), &unfinished).map_err(io_error)?;
        File::open(&unfinished).and_then(|file| file.sync_all()).map_err(io_error)?;
        unfinished.persist(path).map(drop).map_err(|failure| io_error(failure.error))
    }

    fn read_file(&mut self, path: &Path) -> Result<()> {
        refuse_special_file(path)?;
        let mut file = File::open(path).map_err(io_error)?;
        let (header, data_bytes) = read_header(&mut file)?;
        let length = self.check_header(&header)?;
        let Store { exact, compressed, means, lengths, .. } = &mut self.store;
        let mut sections = sections((exact.each_mut(), compressed.each_mut(), means.as_mut()), length);
        let places = sections.iter().map(|section| locate(&header, section)).collect::<Result<Vec<_>>>()?;
        let needed = sections.iter().map(Section::bytes).sum::<usize>();
        if header.data_len() != needed {
            return Err(corrupt("it has other tensors than a cache's"));
        }
        let cause = if data_bytes < needed as u64 { "truncated" } else { "too long" };
        ensure!(
            data_bytes == needed as u64,
            Invalid,
            "the file is {cause}: its tensors have {needed} bytes, but {data_bytes} follow its header"
        );

        let mut data = vec![0; needed];
        file.read_exact(&mut data).map_err(io_error)?;
        if checksum(places.iter().map(|place| &data[place.clone()])) != field(&header, "crc32")? {
            return Err(corrupt("its checksum is wrong"));
        }
        if !data[places[1].clone()].as_chunks().0.iter().all(|&bytes| f16::from_le_bytes(bytes).is_finite()) {
            return Err(corrupt("an exact value is not finite"));
        }
        for (section, place) in sections.iter_mut().zip(places) {
            let mut rest = &data[place];
            for piece in &section.pieces {
                section.rows.buffer.write(piece.start, rest.split_off(..piece.len()).unwrap_or_default())?;
            }
        }
        lengths.buffer.write(0, &[length])?;
        self.length = self.length.and(Some(length));
        Ok(())
    }

    /// Returns the length that the file has.
    fn check_header(&self, header: &Metadata) -> Result<CacheLength> {
        ensure!(field(header, "kind") == Ok(KIND), Invalid, "it is safetensors, but not a saved cache");
        let version = field(header, "version")?;
        let version = (version.parse().ok().filter(|&version| version > 0))
            .ok_or_else(|| corrupt(format_args!("its version is {version:?}")))?;
        ensure!(
            VERSION >= version,
            Unsupported,
            "the file has the newer format version {version}, and this library reads up to {VERSION}"
        );
        for (name, format) in FORMAT_FIELDS.into_iter().zip(self.formats()) {
            let saved = field(header, name)?;
            ensure!(saved == format.name(), Invalid, "its {name} is {saved:?}, but this cache's is {format}");
        }
        let count = |rows: &Rows| {
            let name = rows.view().name;
            let count = header.info(name).and_then(|tensor| tensor.shape.first().copied());
            count.ok_or_else(|| corrupt(format_args!("it lacks the tensor {name}")))
        };
        let (compressed, capacity) = (count(&self.store.compressed[0])?, self.capacity);
        let tokens = compressed.saturating_add(count(&self.store.exact[0])?);
        ensure!(
            tokens <= capacity,
            Invalid,
            "its {tokens} tokens do not fit in this cache's capacity of {capacity}"
        );
        let length = CacheLength::new(tokens, compressed);
        if length.truncated(tokens).appended(0, false) != length {
            return Err(corrupt(format_args!("no cache has {compressed} compressed tokens among {tokens}")));
        }
        Ok(length)
    }
}

/// Also returns the bytes that follow it, without reading them.
fn read_header(file: &mut File) -> Result<(Metadata, u64)> {
    let mut read = |bytes: &mut [u8]| {
        file.read_exact(bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                error!(Invalid, "the file is truncated: it ends within its header")
            }
            _ => io_error(cause),
        })
    };
    let mut size = [0; 8];
    read(&mut size)?;
    let size = u64::from_le_bytes(size);
    ensure!(
        size <= MOST_HEADER_BYTES,
        Invalid,
        "it is not a saved cache: its header would have {size} bytes"
    );
    let mut text = vec![0; size as usize];
    read(&mut text)?;
    let header =
        serde_json::from_slice(&text).map_err(|cause| corrupt(format_args!("in its header, {cause}")))?;
    Ok((header, file.metadata().map_err(io_error)?.len().saturating_sub(8 + size)))
}

fn field<'a>(header: &'a Metadata, name: &str) -> Result<&'a str> {
    let value = header.metadata().as_ref().and_then(|fields| fields.get(name));
    value.map(String::as_str).ok_or_else(|| corrupt(format_args!("its header lacks {name}")))
}

/// Where a section's bytes are in the file's data.
fn locate(header: &Metadata, section: &Section<&mut Rows>) -> Result<Range<usize>> {
    let Section { name, dtype, shape, .. } = section;
    let tensor = header.info(name).ok_or_else(|| corrupt(format_args!("it lacks the tensor {name}")))?;
    ensure!(
        (&tensor.dtype, &tensor.shape) == (dtype, shape),
        Invalid,
        "its {name} are {} {:?}, but this cache's heads need {dtype} {shape:?}",
        tensor.dtype,
        tensor.shape
    );
    Ok(tensor.data_offsets.0..tensor.data_offsets.1)
}
