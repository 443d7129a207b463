//! Domains and registered strings. A handle is the address of its text, which is never freed.
//!
//! Handles are made before the recorder starts and stay valid across `fork`, so they live apart from
//! the ring, in lists that need no lock.

use std::hash::BuildHasher;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use foldhash::fast::FixedState;

const BUCKETS: usize = 8192;
const MAX_BYTES: usize = 16 << 20;
/// What an entry costs besides its text.
const ENTRY_BYTES: usize = 64;

pub struct Text {
    bytes: &'static [u8],
    next: Option<&'static Text>,
}

static LISTS: [AtomicPtr<Text>; BUCKETS] = [const { AtomicPtr::new(ptr::null_mut()) }; BUCKETS];
static USED_BYTES: AtomicUsize = AtomicUsize::new(0);
static OVERFLOW: Text = Text { bytes: b"(registered past the 16 MiB limit)", next: None };

impl Text {
    #[inline]
    pub fn bytes(&'static self) -> &'static [u8] {
        self.bytes
    }
}

/// Equal texts get one handle, so a domain is the same in every library that creates it.
pub fn register(bytes: &[u8]) -> &'static Text {
    let list = &LISTS[FixedState::default().hash_one(bytes) as usize % BUCKETS];
    loop {
        let head = list.load(Acquire);
        // SAFETY: a list holds only leaked entries, which never change once they are in it.
        let next = unsafe { head.as_ref() };
        if let Some(found) = std::iter::successors(next, |text| text.next).find(|text| text.bytes == bytes) {
            return found;
        }
        if USED_BYTES.fetch_add(bytes.len() + ENTRY_BYTES, Relaxed) > MAX_BYTES {
            return &OVERFLOW;
        }
        let text: &'static Text = Box::leak(Box::new(Text { bytes: bytes.to_vec().leak(), next }));
        if list.compare_exchange(head, ptr::from_ref(text).cast_mut(), Release, Relaxed).is_ok() {
            return text;
        }
    }
}
