//! Bytes in the ring's words.

use super::atomic::AtomicU64;
use super::atomic::Ordering::Relaxed;

pub const WORD: usize = size_of::<u64>();

/// The bytes after the last whole word, of which there are some. Overlapping loads avoid a loop.
#[inline]
pub fn last_word(bytes: &[u8]) -> u64 {
    let length = bytes.len() % WORD;
    match (bytes.last_chunk(), bytes.first_chunk().zip(bytes.last_chunk())) {
        (Some(last), _) => u64::from_le_bytes(*last) >> (8 * (WORD - length)),
        (_, Some((low, high))) => {
            u64::from(u32::from_le_bytes(*low)) | u64::from(u32::from_le_bytes(*high)) << (8 * (length - 4))
        }
        _ => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// As many as fit. The last word is padded with zeros.
#[inline(always)]
pub fn store_bytes(place: &[AtomicU64], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    place.iter().zip(whole).for_each(|(place, word)| place.store(u64::from_le_bytes(*word), Relaxed));
    if let Some(place) = place.get(whole.len()).filter(|_| !rest.is_empty()) {
        place.store(last_word(bytes), Relaxed);
    }
}

pub fn load_bytes(place: &[AtomicU64], length: usize) -> Option<Vec<u8>> {
    let words = place.get(..length.div_ceil(WORD))?;
    let mut bytes: Vec<u8> = words.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect();
    bytes.truncate(length);
    Some(bytes)
}
