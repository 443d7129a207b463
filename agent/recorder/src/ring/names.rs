//! Interned text: an append-only arena in the ring, and a lock-free index in private memory.
//!
//! An entry is a word for its length, then its bytes and a zero. Its id is the index of its first word of bytes.
//! Nothing is ever removed; once the arena is full, records carry their text themselves.

use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::hash::{BuildHasher, Hasher};
use std::num::NonZeroU32;

use foldhash::fast::FixedState;

use super::words::{WORD, last_word, load_bytes, store_bytes};

pub type NameId = NonZeroU32;

/// Entries are charged at least this, which keeps the index at most half full.
const LEAST_WORDS: usize = 8;

pub struct Interner {
    index: Box<[AtomicU32]>,
    used_words: AtomicUsize,
}

impl Interner {
    pub fn new(arena: &[AtomicU64]) -> Self {
        let entries = (2 * arena.len() / LEAST_WORDS).next_power_of_two();
        Self { index: (0..entries).map(|_| AtomicU32::new(0)).collect(), used_words: 0.into() }
    }

    /// A name that a record could also carry itself. These may fill seven eighths of the arena.
    #[inline]
    pub fn name(&self, arena: &[AtomicU64], text: &[u8]) -> Option<NameId> {
        self.intern(arena, text, arena.len() - arena.len() / 8)
    }

    /// A word of a small vocabulary, such as a domain or a function, which has no other way in.
    pub fn term(&self, arena: &[AtomicU64], text: &[u8]) -> Option<NameId> {
        self.intern(arena, text, arena.len())
    }

    #[inline]
    fn intern(&self, arena: &[AtomicU64], text: &[u8], limit: usize) -> Option<NameId> {
        let mut hasher = FixedState::default().build_hasher();
        hasher.write(text);
        let mut at = hasher.finish() as usize;
        let mut own = None;
        loop {
            let entry = &self.index[at & (self.index.len() - 1)];
            match NameId::new(entry.load(Acquire)) {
                Some(id) if holds(arena, id, text) => return Some(id),
                Some(_) => at = at.wrapping_add(1),
                None => {
                    let id = own.or_else(|| self.append(arena, text, limit))?;
                    own = Some(id);
                    if entry.compare_exchange(0, id.get(), Release, Relaxed).is_ok() {
                        return own;
                    }
                }
            }
        }
    }

    #[cold]
    fn append(&self, arena: &[AtomicU64], text: &[u8], limit: usize) -> Option<NameId> {
        let words = (1 + (text.len() + 1).div_ceil(WORD)).max(LEAST_WORDS);
        let grow = |used| Some(used + words).filter(|&end| end <= limit);
        let start = self.used_words.fetch_update(Relaxed, Relaxed, grow).ok()?;
        arena[start].store(text.len() as u64, Relaxed);
        store_bytes(&arena[start + 1..], text);
        NameId::new(start as u32 + 1)
    }
}

#[inline(always)]
pub fn holds(arena: &[AtomicU64], id: NameId, text: &[u8]) -> bool {
    let (length, stored) = (&arena[id.get() as usize - 1], &arena[id.get() as usize..]);
    let (whole, rest) = text.as_chunks();
    length.load(Relaxed) == text.len() as u64
        && whole.iter().zip(stored).all(|(word, stored)| u64::from_le_bytes(*word) == stored.load(Relaxed))
        && (rest.is_empty() || last_word(text) == stored[whole.len()].load(Relaxed))
}

/// One comparison, where `holds` needs the length first.
///
/// # Safety
/// `text` is a C string, and `id` came from this arena's interner.
#[inline(always)]
pub unsafe fn holds_c_string(arena: &[AtomicU64], id: NameId, text: *const std::ffi::c_char) -> bool {
    // SAFETY: an entry ends in a zero inside the arena, and never changes once it has an id.
    unsafe { libc::strcmp(arena.as_ptr().add(id.get() as usize).cast(), text) == 0 }
}

pub fn read(arena: &[AtomicU64], id: NameId) -> Option<Vec<u8>> {
    let (length, bytes) = arena.get(id.get() as usize - 1..)?.split_first()?;
    load_bytes(bytes, length.load(Relaxed).try_into().ok()?)
}

#[test]
fn names_keep_their_ids_and_terms_still_fit_when_names_do_not() {
    let arena: Vec<_> = (0..1024).map(|_| AtomicU64::new(0)).collect();
    let interner = Interner::new(&arena);
    let text = |length| (0..length as u8).rev().collect::<Vec<_>>();
    let ids: Vec<_> = (0..).map_while(|length| interner.name(&arena, &text(length))).collect();
    assert!(ids.len() > 50);
    for (length, &id) in ids.iter().enumerate() {
        assert_eq!((interner.name(&arena, &text(length)), read(&arena, id)), (Some(id), Some(text(length))));
    }
    assert!(interner.term(&arena, b"domain").is_some());
}
