//! A file's bytes: decompressed, kept within limits, hashed, and recognised by how they begin.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use tempfile::TempPath;
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Result};

const HEAD_BYTES: u64 = 4096;
/// Real traces shrink 10 to 60 times. This refuses a bomb long before the limit on size would.
const MAX_RATIO: u64 = 500;
const RATIO_HOLDS_FROM_BYTES: u64 = 128 << 20;

const OTHER_KINDS: [(&[u8], &str); 10] = [
    (b"NVIDIA Tegra Profiler Report", "an Nsight Systems report: export it with `nsys export --type sqlite`"),
    (b"PK\x03\x04", "a zip archive: unpack it first"),
    (b"\x1f\x8b", "compressed twice: unpack it first"),
    (b"\xfd7zXZ", "compressed with xz: unpack it first"),
    (b"BZh", "compressed with bzip2: unpack it first"),
    (b"PAR1", "a Parquet file"),
    (b"\x7fELF", "a program or library"),
    (b"version https://git-lfs", "a Git LFS pointer: fetch the file itself with `git lfs pull`"),
    (b"\xff\xfe\0\0", "UTF-32 text: save it as UTF-8"),
    (b"\0\0\xfe\xff", "UTF-32 text: save it as UTF-8"),
];

pub enum Content {
    /// With an encoding that no byte-order mark will tell.
    Json(Option<&'static Encoding>),
    Pickle,
    Sqlite,
}

pub struct Input<'a> {
    bytes: Box<dyn Read + 'a>,
    is_compressed: bool,
    /// Taken from the file, and given after decompression.
    taken: Rc<Cell<u64>>,
    given: u64,
    max_bytes: u64,
    hash: Xxh3,
    damage: Option<String>,
}

pub enum PlainFile {
    Own(PathBuf),
    Copy(TempPath),
}

impl PlainFile {
    pub fn path(&self) -> &Path {
        match self {
            Self::Own(path) => path,
            Self::Copy(path) => path,
        }
    }
}

struct Counted<'a>(File, Rc<Cell<u64>>, &'a dyn Fn(u64));

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, taken, progress) = self;
        let count = file.read(buffer)?;
        taken.set(taken.get() + count as u64);
        progress(count as u64);
        Ok(count)
    }
}

/// The first bytes, and a reader that still has them. It does not seek, so a pipe will do.
fn with_head<'a>(mut reader: impl Read + 'a) -> (Vec<u8>, io::Result<usize>, impl Read + 'a) {
    let mut head = Vec::new();
    let outcome = reader.by_ref().take(HEAD_BYTES).read_to_end(&mut head);
    (head.clone(), outcome, Cursor::new(head).chain(reader))
}

impl<'a> Input<'a> {
    pub fn open(path: &Path, max_bytes: u64, progress: &'a dyn Fn(u64)) -> Result<Self> {
        let (file, taken) = (File::open(path)?, Rc::new(Cell::new(0)));
        if file.metadata()?.len() > max_bytes {
            return Err(too_large(max_bytes));
        }
        let (head, outcome, file) = with_head(Counted(file, taken.clone(), progress));
        outcome?;
        let (bytes, is_compressed): (Box<dyn Read>, _) = match head[..] {
            [0x1f, 0x8b, ..] => (Box::new(flate2::read::MultiGzDecoder::new(file)), true),
            // The second is a skippable frame, with which pzstd begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                (Box::new(zstd::Decoder::new(file)?), true)
            }
            _ => (Box::new(file), false),
        };
        Ok(Self { bytes, is_compressed, taken, given: 0, max_bytes, hash: Xxh3::new(), damage: None })
    }

    pub fn content(&mut self) -> Result<Content> {
        let (head, outcome, bytes) = with_head(std::mem::replace(&mut self.bytes, Box::new(io::empty())));
        self.bytes = Box::new(bytes);
        if let Err(error) = outcome {
            let damage = format!("it cannot be decompressed past byte {}: {error}", head.len());
            if head.is_empty() {
                return Err(Error::Unreadable(damage));
            }
            self.bytes = Box::new(Cursor::new(head.clone()));
            self.damage = Some(damage);
        }
        recognise(&head)
    }

    /// As UTF-8, except that bytes which are none are passed on for the reader to repair.
    pub fn text(&mut self, encoding: Option<&'static Encoding>) -> Box<dyn Read + '_> {
        let mut decoder = DecodeReaderBytesBuilder::new();
        Box::new(decoder.encoding(encoding).utf8_passthru(true).strip_bom(true).build(self))
    }

    pub fn whole(&mut self, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.take(limit + 1).read_to_end(&mut bytes)?;
        match bytes.len() as u64 > limit {
            true => Err(Error::PastLimit(format!("a pickle may have at most {} MiB", limit >> 20))),
            false => Ok(bytes),
        }
    }

    pub fn as_plain_file(&mut self, path: &Path) -> Result<PlainFile> {
        if !self.is_compressed && path.is_file() {
            return Ok(PlainFile::Own(path.into()));
        }
        let mut copy = tempfile::NamedTempFile::new().map_err(Error::scratch)?;
        io::copy(&mut BufReader::with_capacity(1 << 20, self), &mut copy)?;
        Ok(PlainFile::Copy(copy.into_temp_path()))
    }

    /// The hash of the whole content, and why that ended early if it did.
    pub fn finish(mut self) -> Result<(u128, Option<String>)> {
        io::copy(&mut BufReader::with_capacity(64 << 10, &mut self), &mut io::sink())?;
        Ok((self.hash.digest128(), self.damage))
    }
}

fn too_large(max_bytes: u64) -> Error {
    Error::PastLimit(format!("it holds over {} MiB; --max-mib raises that limit", max_bytes >> 20))
}

/// Damaged compression reads as an early end, so that all before it is saved.
impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match self.bytes.read(buffer) {
            Err(error) if self.is_compressed && error.raw_os_error().is_none() => {
                self.damage = Some(format!("it cannot be decompressed past byte {}: {error}", self.given));
                self.bytes = Box::new(io::empty());
                0
            }
            outcome => outcome?,
        };
        self.hash.update(&buffer[..count]);
        self.given += count as u64;
        if self.given > self.max_bytes {
            return Err(io::Error::other(too_large(self.max_bytes)));
        }
        if self.given > RATIO_HOLDS_FROM_BYTES && self.given / MAX_RATIO > self.taken.get() {
            let cause = format!(
                "it decompresses to over {MAX_RATIO} times its size, which is the limit; unpack it first if it is a trace"
            );
            return Err(io::Error::other(Error::PastLimit(cause)));
        }
        Ok(count)
    }
}

fn recognise(head: &[u8]) -> Result<Content> {
    let other = |kind: &str| Err(Error::OtherKind(kind.into()));
    if let Some((_, kind)) = OTHER_KINDS.iter().find(|(magic, _)| head.starts_with(magic)) {
        return other(kind);
    }
    let unmarked = match head {
        [] => return other("empty"),
        [0x80, 2..=5, ..] => return Ok(Content::Pickle),
        _ if head.starts_with(b"SQLite format 3\0") => return Ok(Content::Sqlite),
        _ if head.get(257..262) == Some(b"ustar") => return other("a tar archive: unpack it first"),
        [1..0x80, 0, 1..=0xff, 0, ..] => Some(UTF_16LE),
        [0, 1..0x80, 0, 1..=0xff, ..] => Some(UTF_16BE),
        _ => None,
    };
    let (text, ..) = unmarked.unwrap_or(encoding_rs::UTF_8).decode(head);
    match text.trim_start().chars().next() {
        Some('{' | '[') | None => Ok(Content::Json(unmarked)),
        _ if text.contains(|c: char| c.is_control() && !c.is_whitespace()) => {
            other("binary data of no known kind")
        }
        _ => other("text, but not JSON"),
    }
}
