//! Walks the messages of an Arrow IPC stream, and trusts none of their numbers.

use arrow_buffer::bit_chunk_iterator::UnalignedBitChunk;
use arrow_ipc::{Message, MetadataVersion};

const CONTINUES: [u8; 4] = [0xff; 4];
pub const END: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// The messages that are still to be read.
pub struct Messages<'a> {
    pub stream: &'a [u8],
    pub at: usize,
}

/// The columns of one message.
pub struct Body<'a> {
    stream: &'a [u8],
    start: usize,
    bytes: usize,
    pub batch: arrow_ipc::RecordBatch<'a>,
    next_buffer: usize,
}

pub fn size(number: i64) -> Option<usize> {
    usize::try_from(number).ok()
}

pub fn bit(bytes: &[u8], at: usize) -> bool {
    bytes[at / 8] >> (at % 8) & 1 == 1
}

#[inline(always)]
pub fn int32(bytes: &[u8], at: usize) -> i32 {
    i32::from_le_bytes(bytes.as_chunks().0[at])
}

/// Where the messages that a job's ranks have in common end: before the communicators' ids, or else the rows.
pub fn head_bytes(stream: &[u8]) -> Option<usize> {
    let mut messages = Messages { stream, at: 0 };
    let fields = messages.skip()?.0.header_as_schema()?.fields()?;
    for _ in
        fields.iter().take_while(|field| field.name() != Some("comm")).filter_map(|field| field.dictionary())
    {
        messages.skip()?;
    }
    Some(messages.at)
}

impl<'a> Messages<'a> {
    /// The next one, and where its body begins.
    fn skip(&mut self) -> Option<(Message<'a>, usize)> {
        let (length, rest) = self.stream.get(self.at..)?.strip_prefix(&CONTINUES)?.split_first_chunk()?;
        let length = u32::from_le_bytes(*length) as usize;
        let (message, start) = (arrow_ipc::root_as_message(rest.get(..length)?).ok()?, self.at + 8 + length);
        self.at = start.checked_add(size(message.bodyLength())?).filter(|&end| end <= self.stream.len())?;
        Some((message, start))
    }

    pub fn next(
        &mut self,
        batch_of: impl FnOnce(Message<'a>) -> Option<arrow_ipc::RecordBatch<'a>>,
    ) -> Option<Body<'a>> {
        let (message, start) = self.skip()?;
        let batch = batch_of(message).filter(|batch| {
            message.version() == MetadataVersion::V5
                && batch.compression().is_none()
                && batch.variadicBufferCounts().is_none_or(|counts| counts.is_empty())
        })?;
        Some(Body { stream: self.stream, start, bytes: self.at - start, batch, next_buffer: 0 })
    }
}

impl<'a> Body<'a> {
    /// The next one, with where it begins.
    pub fn buffer(&mut self, least_bytes: usize) -> Option<(u32, &'a [u8])> {
        let buffers = self.batch.buffers().filter(|buffers| self.next_buffer < buffers.len())?;
        let buffer = buffers.get(self.next_buffer);
        let (offset, length) = (size(buffer.offset())?, size(buffer.length())?);
        self.next_buffer += 1;
        let bytes = self.stream[self.start..][..self.bytes].get(offset..)?.get(..length)?;
        (length >= least_bytes).then_some(((self.start + offset).try_into().ok()?, bytes))
    }

    /// How many are null, and if any are, where the bits begin.
    pub fn validity(&mut self, column: usize, rows: usize) -> Option<(usize, Option<u32>)> {
        let node = self.batch.nodes().filter(|nodes| column < nodes.len())?.get(column);
        let nulls = size(node.null_count()).filter(|_| size(node.length()) == Some(rows))?;
        let (at, bits) = self.buffer(if nulls > 0 { rows.div_ceil(8) } else { 0 })?;
        let is_true = nulls == 0 || rows - UnalignedBitChunk::new(bits, 0, rows).count_ones() == nulls;
        is_true.then_some((nulls, (nulls > 0).then_some(at)))
    }
}
