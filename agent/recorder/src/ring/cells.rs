//! A value that is replaced whole. Versions alternate between two halves, so a writer that dies
//! halfway leaves the one before intact.

use super::atomic::AtomicU64;
use super::atomic::Ordering::{Acquire, Release};

use super::words::{WORD, load_bytes, store_bytes};

/// Each half starts with its version plus one, and its checksum and length.
const PREFIX_WORDS: usize = 2;

pub struct Cell<'a>(pub(super) &'a [AtomicU64]);

impl Cell<'_> {
    fn half(&self, version: u64) -> &[AtomicU64] {
        let words = self.0.len() / 2;
        &self.0[(version % 2) as usize * words..][..words]
    }

    pub fn fits(&self, bytes: usize) -> bool {
        bytes.div_ceil(WORD) + PREFIX_WORDS <= self.half(0).len()
    }

    /// A value that does not fit leaves that version unreadable.
    pub fn write(&self, version: u64, bytes: &[u8]) {
        let [stamp, check, body @ ..] = self.half(version) else { return };
        stamp.store(0, Release);
        if self.fits(bytes.len()) {
            store_bytes(body, bytes);
            check.store(u64::from(crc32fast::hash(bytes)) << 32 | bytes.len() as u64, Release);
            stamp.store(version + 1, Release);
        }
    }

    pub fn read(&self, version: u64) -> Option<Vec<u8>> {
        let [stamp, check, body @ ..] = self.half(version) else { return None };
        let (stamp, check) = (stamp.load(Acquire), check.load(Acquire));
        let bytes =
            load_bytes(body, check as u32 as usize).filter(|_| stamp.checked_sub(1) == Some(version))?;
        (crc32fast::hash(&bytes) == (check >> 32) as u32).then_some(bytes)
    }

    pub fn read_newest(&self) -> Option<Vec<u8>> {
        let mut versions = [0, 1].map(|half| self.half(half).first()?.load(Acquire).checked_sub(1));
        versions.sort();
        versions.into_iter().rev().find_map(|version| self.read(version?))
    }
}

#[test]
fn a_torn_version_gives_way_to_the_one_before() {
    let words: Vec<_> = (0..10).map(|_| AtomicU64::new(0)).collect();
    let cell = Cell(&words);
    assert_eq!(cell.read_newest(), None);
    cell.write(4, b"the fourth");
    cell.write(5, b"the fifth");
    assert_eq!((cell.read_newest().unwrap(), cell.read(3)), (b"the fifth".into(), None));
    words[7].store(1, Release);
    assert_eq!(cell.read_newest().unwrap(), b"the fourth");
}
