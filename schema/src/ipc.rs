//! A table's rows on the wire: an Arrow IPC stream of one record batch, in one or two zstd frames.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{Array, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::{ArrowError, Schema};
use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::{find_frame_compressed_size, get_frame_content_size};

use crate::small::{Head, head_bytes};
use crate::{SmallRows, Table, byte_split};

/// With this key in its metadata, a batch's 64-bit columns are laid out as `byte_split` says.
const BYTE_SPLIT: &str = "byte_split";

/// The most that a batch's tables may hold together, once decompressed.
pub const MAX_DECODED_BYTES: usize = 64 << 20;

pub const MAX_TEXT_BYTES: usize = 64 << 10;

/// A dictionary lets a small batch stand for a vast amount of text, which Parquet has to hash.
const MAX_EXPANDED_TEXT_BYTES: usize = 1 << 30;

const FEW_BYTES: usize = 8 << 10;

#[derive(Debug, thiserror::Error)]
pub enum IpcError {
    #[error("not a zstd frame that states its size")]
    NotZstd,
    #[error("decompresses to {0} bytes; the limit is {MAX_DECODED_BYTES}")]
    TooLarge(u64),
    #[error("bad zstd data: {0}")]
    Zstd(#[from] std::io::Error),
    #[error("bad Arrow IPC data: {0}")]
    Arrow(#[from] ArrowError),
    #[error("bad Arrow IPC data: {0}")]
    Shape(&'static str),
    #[error("its columns differ from the table's: {0}")]
    Columns(String),
    #[error("column `{0}` holds too much text; the limits are 64 KiB a value and 1 GiB a column")]
    Text(String),
}

pub(crate) fn split_schema(schema: &Schema) -> Schema {
    schema.clone().with_metadata([(BYTE_SPLIT.to_string(), String::new())])
}

pub fn encode(batch: &RecordBatch) -> Result<Vec<u8>, IpcError> {
    let batch = &RecordBatch::try_new(split_schema(batch.schema_ref()).into(), byte_split::split(batch))?;
    let capacity = batch.get_array_memory_size() + 4096;
    let mut writer = StreamWriter::try_new(Vec::with_capacity(capacity), batch.schema_ref())?;
    writer.write(batch)?;
    compress(&writer.into_inner()?)
}

/// What repeats gets a frame of its own, which a server can know by its bytes.
pub fn compress(stream: &[u8]) -> Result<Vec<u8>, IpcError> {
    let (head, rows) = stream.split_at(head_bytes(stream).unwrap_or(0));
    let mut zstd = Compressor::new(1)?;
    let head = zstd.compress(head)?;
    // Huffman's tables would cost the server more than these few rows do, and save little.
    zstd.set_compression_level(if rows.len() < FEW_BYTES { -1 } else { 1 })?;
    // Copied, not shrunk in place: frames may be kept for long, and would split a large free block.
    Ok([head, zstd.compress(rows)?].concat())
}

fn stated_size(frame: &[u8]) -> Result<u64, IpcError> {
    get_frame_content_size(frame).ok().flatten().ok_or(IpcError::NotZstd)
}

/// A table that is still compressed, and states a size within the limit.
pub struct Frames<B> {
    bytes: B,
    /// Where the rows' frame begins, which is 0 if there is no other.
    cut: usize,
    decoded_bytes: usize,
}

impl<B: AsRef<[u8]>> Frames<B> {
    pub fn of(bytes: B) -> Result<Self, IpcError> {
        let all = bytes.as_ref();
        let cut = find_frame_compressed_size(all).ok().filter(|&size| size < all.len()).unwrap_or(0);
        let head_size = if cut > 0 { stated_size(all)? } else { 0 };
        match head_size.saturating_add(stated_size(&all[cut..])?) {
            size if size <= MAX_DECODED_BYTES as u64 => Ok(Self { bytes, cut, decoded_bytes: size as usize }),
            size => Err(IpcError::TooLarge(size)),
        }
    }

    pub fn compressed_bytes(&self) -> usize {
        self.bytes.as_ref().len()
    }

    /// The memory that decoding will need.
    pub fn decoded_bytes(&self) -> usize {
        self.decoded_bytes
    }

    /// `decode`, for a server. It keeps state that is not safe across a fork.
    pub fn receive(&self, table: Table) -> Result<Received, IpcError> {
        thread_local!(static ZSTD: RefCell<Decompressor<'static>> = RefCell::default());
        let decompress = |frame: &[u8]| -> Result<_, IpcError> {
            let size = stated_size(frame)? as usize;
            Ok(ZSTD.with_borrow_mut(|zstd| zstd.decompress(frame, size))?)
        };
        let (head, rows) = self.bytes.as_ref().split_at(self.cut);
        let mut rows = decompress(rows)?;
        let head = if head.is_empty() {
            let head = Vec::from_iter(rows.drain(..head_bytes(&rows).unwrap_or(0)));
            rows.shrink_to_fit();
            Head::new(table, head)
        } else {
            Head::of(table, head, decompress)?
        };
        match SmallRows::of(table, &head, rows) {
            Ok(rows) => Ok(Received::Small(rows.into())),
            Err(rows) => {
                decode_stream(table, &mut [head.stream.clone(), Buffer::from_vec(rows)]).map(Received::Batch)
            }
        }
    }
}

/// Decodes and validates bytes that came from the network.
pub fn decode(table: Table, bytes: &[u8]) -> Result<RecordBatch, IpcError> {
    let stream = zstd::bulk::decompress(bytes, Frames::of(bytes)?.decoded_bytes)?;
    decode_stream(table, &mut [Buffer::from_vec(stream)])
}

/// Sound rows of one table.
#[derive(Clone, Debug)]
pub enum Received {
    Small(Arc<SmallRows>),
    Batch(RecordBatch),
}

impl Received {
    pub fn count(&self) -> usize {
        match self {
            Self::Small(rows) => rows.count(),
            Self::Batch(rows) => rows.num_rows(),
        }
    }

    pub fn to_batch(&self, table: Table) -> RecordBatch {
        match self {
            Self::Small(rows) => rows.to_batch(table),
            Self::Batch(rows) => rows.clone(),
        }
    }
}

fn decode_stream(table: Table, pieces: &mut [Buffer]) -> Result<RecordBatch, IpcError> {
    // Arrow checks array contents, but panics on some inconsistent offsets in the metadata.
    let batch = catch_unwind(AssertUnwindSafe(|| only_batch(pieces)))
        .unwrap_or(Err(IpcError::Shape("its metadata contradicts its body")))?;
    check_columns(table, &batch)?;
    check_text(&batch)?;
    let is_split = batch.schema_ref().metadata().contains_key(BYTE_SPLIT);
    Ok(RecordBatch::try_new(
        table.wire_schema(),
        if is_split { byte_split::join(&batch) } else { batch.columns().to_vec() },
    )?)
}

fn only_batch(pieces: &mut [Buffer]) -> Result<RecordBatch, IpcError> {
    let (mut decoder, mut found) = (StreamDecoder::new(), None);
    for piece in pieces {
        while let Some(batch) = decoder.decode(piece)? {
            if found.replace(batch).is_some() {
                return Err(IpcError::Shape("more than one record batch"));
            }
        }
    }
    let batch = found.ok_or(IpcError::Shape("no record batch"))?;
    decoder.finish()?;
    Ok(batch)
}

fn check_columns(table: Table, batch: &RecordBatch) -> Result<(), IpcError> {
    let (expected, found) = (table.columns(), batch.schema_ref().fields());
    if expected.len() != found.len() {
        return Err(IpcError::Columns(format!("expected {} and found {}", expected.len(), found.len())));
    }
    for (column, field) in expected.iter().zip(found) {
        if field.name() != column.name || *field.data_type() != column.kind.arrow() {
            return Err(IpcError::Columns(format!("expected `{}` as {}", column.name, column.kind.arrow())));
        }
    }
    Ok(())
}

fn check_text(batch: &RecordBatch) -> Result<(), IpcError> {
    for (field, array) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let Some(dictionary) = array.as_dictionary_opt::<Int32Type>() else { continue };
        let values = dictionary.values().as_string::<i32>();
        if values.null_count() > 0 && dictionary.logical_null_count() > dictionary.null_count() {
            return Err(IpcError::Shape("a dictionary holds a null"));
        }
        let longest = values.offsets().lengths().max().unwrap_or(0);
        let expanded = || -> usize {
            dictionary.keys().iter().flatten().map(|key| values.value_length(key as usize) as usize).sum()
        };
        if longest > MAX_TEXT_BYTES
            || (longest * array.len() > MAX_EXPANDED_TEXT_BYTES && expanded() > MAX_EXPANDED_TEXT_BYTES)
        {
            return Err(IpcError::Text(field.name().clone()));
        }
    }
    Ok(())
}
