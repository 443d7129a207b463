//! A text column's dictionary, where it lies in a stream.

use super::MAX_ROWS;
use super::messages::{Messages, int32, size};
use crate::ipc::MAX_TEXT_BYTES;

/// Where its buffers begin. They have been checked.
#[derive(Clone, Copy, Debug)]
pub struct Texts {
    offsets: u32,
    bytes: u32,
    pub count: u32,
}

impl Texts {
    pub fn next(messages: &mut Messages<'_>, id: usize) -> Option<Self> {
        let mut body = messages.next(|message| {
            message
                .header_as_dictionary_batch()
                .filter(|one| size(one.id()) == Some(id) && !one.isDelta())?
                .data()
        })?;
        let count = size(body.batch.length()).filter(|&count| count <= MAX_ROWS)?;
        body.validity(0, count).filter(|&(nulls, _)| nulls == 0)?;
        let ((offsets_at, offsets), (text_at, text)) = (body.buffer(4 * count + 4)?, body.buffer(0)?);
        let (text, mut start) = (str::from_utf8(text).ok()?, 0);
        for end in (0..=count).map(|at| int32(offsets, at) as usize) {
            text.get(start..end).filter(|value| value.len() <= MAX_TEXT_BYTES)?;
            start = end;
        }
        Some(Self { offsets: offsets_at, bytes: text_at, count: count as u32 })
    }

    pub fn get(self, stream: &[u8], key: usize) -> &[u8] {
        let [start, end] = [key, key + 1].map(|at| int32(&stream[self.offsets as usize..], at) as usize);
        &stream[self.bytes as usize..][start..end]
    }
}
