//! The ring: shared memory that application threads append to and that outlives a killed process.
//!
//! ```text
//! header | manifest x2 | checkpoint x2 | names | slots | chunks
//! ```
//!
//! - The *manifest* says whose ring it is; the *checkpoint* says how much of it is in the spool.
//! - *Names* holds interned text, *slots* the spans that are open, *chunks* the finished records.
//!
//! Every word is accessed as an atomic, and every change becomes valid by one store. So a process may
//! die at any instruction, and a reader trusts no length or offset. Any change to the layout or to a
//! record needs a new `MAGIC`.

mod bodies;
mod cells;
pub mod chunks;
pub mod file;
pub mod fuzz;
pub mod names;
pub mod note;
pub mod record;
pub mod slots;
mod words;

use std::io;
// The parts take their atomics from here, and in `agent/model` from loom.
use std::{hint, sync::atomic};

use atomic::AtomicU64;
use atomic::Ordering::{Acquire, Relaxed, Release};
pub use cells::Cell;
use words::WORD;

use crate::loss::{Loss, Source};
use crate::sys::Mapping;

const MAGIC: u64 = u64::from_le_bytes(*b"gtring06");
const CHUNK_WORDS: usize = 1024;
const HEADER_WORDS: usize = 512;
const MANIFEST_WORDS: usize = 4096;

// Header words. The layout's four numbers follow the magic. Busy ones have a cache line each.
const STEP: usize = 8;
const SEALED: usize = 16;
const ALIVE_TICKS: usize = 17;
const EXIT: usize = 18;
const SUPERSEDED: usize = 19;
const PAUSE_CHANGES: usize = 20;
const LOSSES: usize = 24;
const LOSSES_PER_SOURCE: usize = 16;
const _: () = assert!(LOSSES + Source::ALL.len() * LOSSES_PER_SOURCE <= HEADER_WORDS);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    checkpoint_words: usize,
    name_words: usize,
    slots: usize,
    chunks: usize,
}

impl Layout {
    pub const SMALLEST_EVENT_BYTES: usize = 1 << 20;
    /// A whole ring must fit one batch.
    pub const LARGEST_EVENT_BYTES: usize = 16 << 20;

    /// The other parts grow with the room for events, up to that of the usual 4 MiB.
    pub fn for_events(bytes: usize) -> Self {
        let scale = (bytes >> 20).clamp(1, 4).next_power_of_two();
        Self {
            checkpoint_words: scale * (8 << 10),
            name_words: scale * (32 << 10),
            slots: scale * 1024,
            chunks: bytes / (CHUNK_WORDS * WORD),
        }
    }

    /// The words of each part, in order.
    fn parts(&self) -> [usize; 6] {
        [
            HEADER_WORDS,
            2 * MANIFEST_WORDS,
            2 * self.checkpoint_words,
            self.name_words,
            self.slots * slots::SLOT_WORDS,
            self.chunks * CHUNK_WORDS,
        ]
    }

    pub fn bytes(&self) -> usize {
        self.parts().iter().sum::<usize>() * WORD
    }
}

/// The step under way.
#[derive(Clone, Copy)]
pub struct StepWord<'a>(&'a AtomicU64);

impl StepWord<'_> {
    #[inline]
    pub fn get(self) -> Option<i64> {
        self.0.load(Relaxed).checked_sub(1).map(|step| step as i64)
    }
}

pub struct Ring {
    mapping: Mapping,
    starts: [usize; 7],
}

impl Ring {
    /// `mapping` is zeroed and has the layout's size.
    pub fn format(mapping: Mapping, layout: Layout) -> Self {
        let Layout { checkpoint_words, name_words, slots, chunks } = layout;
        for (word, value) in mapping.words()[1..].iter().zip([checkpoint_words, name_words, slots, chunks]) {
            word.store(value as u64, Relaxed);
        }
        mapping.words()[0].store(MAGIC, Release);
        Self::with_layout(mapping, layout)
    }

    pub fn anonymous(layout: Layout) -> io::Result<Self> {
        Ok(Self::format(Mapping::anonymous(layout.bytes())?, layout))
    }

    pub fn existing(mapping: Mapping) -> io::Result<Self> {
        let word = |at: usize| mapping.words().get(at).map_or(0, |word| word.load(Acquire));
        let size = |at| word(at).min(u32::MAX.into()) as usize;
        let layout =
            Layout { checkpoint_words: size(1), name_words: size(2), slots: size(3), chunks: size(4) };
        if word(0) != MAGIC || layout.bytes() != mapping.words().len() * WORD {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "damaged, or from another version of gputrace",
            ));
        }
        Ok(Self::with_layout(mapping, layout))
    }

    fn with_layout(mapping: Mapping, layout: Layout) -> Self {
        let mut starts = [0; 7];
        for (at, words) in layout.parts().into_iter().enumerate() {
            starts[at + 1] = starts[at] + words;
        }
        Self { mapping, starts }
    }

    fn part(&self, at: usize) -> &[AtomicU64] {
        &self.mapping.words()[self.starts[at]..self.starts[at + 1]]
    }

    #[inline]
    fn header(&self, at: usize) -> &AtomicU64 {
        &self.mapping.words()[at]
    }

    pub fn manifest(&self) -> Cell<'_> {
        Cell(self.part(1))
    }

    pub fn checkpoint(&self) -> Cell<'_> {
        Cell(self.part(2))
    }

    pub fn names(&self) -> &[AtomicU64] {
        self.part(3)
    }

    pub fn slots(&self) -> slots::Slots<'_> {
        slots::Slots(self.part(4).as_chunks().0)
    }

    pub fn chunks(&self) -> &[chunks::Chunk] {
        self.part(5).as_chunks().0
    }

    pub fn step_word(&self) -> StepWord<'_> {
        StepWord(self.header(STEP))
    }

    pub fn step(&self) -> Option<i64> {
        self.step_word().get()
    }

    pub fn set_step(&self, step: Option<i64>) {
        self.header(STEP).store(step.map_or(0, |step| step as u64 + 1), Relaxed);
    }

    /// The last batch that is known to have reached the spool.
    pub fn sealed(&self) -> &AtomicU64 {
        self.header(SEALED)
    }

    /// Set by a descendant that has taken over the owner's rank.
    pub fn superseded(&self) -> &AtomicU64 {
        self.header(SUPERSEDED)
    }

    /// How often the program has paused or resumed, so odd while it is paused.
    pub fn pause_changes(&self) -> &AtomicU64 {
        self.header(PAUSE_CHANGES)
    }

    pub fn alive_ticks(&self) -> &AtomicU64 {
        self.header(ALIVE_TICKS)
    }

    /// The status that the process passed to `exit`.
    pub fn exit_code(&self) -> Option<i32> {
        self.header(EXIT).load(Acquire).checked_sub(1).map(|code| code as i32)
    }

    pub fn set_exit_code(&self, code: u8) {
        self.header(EXIT).store(u64::from(code) + 1, Release);
    }

    pub fn losses(&self, source: Source, loss: Loss) -> &AtomicU64 {
        self.header(LOSSES + source as usize * LOSSES_PER_SOURCE + loss as usize)
    }
}
