//! The spans that are open. They are in the ring so that a heartbeat, or a dead process's survivor,
//! can list them; and they are shared so that one thread can end what another began.
//!
//! A slot's first word is its generation and state. Whoever swaps it to *held* has the slot alone.
//! A pushed span is only ever ended by its own thread, which therefore needs no swap.

use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicU64, fence};
use std::num::NonZeroU64;

use super::record::{Head, OperationBody, SpanBody};
use super::words::{WORD, load_bytes, store_bytes};

pub const SLOT_WORDS: usize = 16;
pub const INLINE_BYTES: usize = 80;
const INLINE_START: usize = SLOT_WORDS - INLINE_BYTES / WORD;

const _: () = assert!(size_of::<OperationBody>() <= INLINE_BYTES);

const FREE: u64 = 0;
const HELD: u64 = 1;
const OPEN: u64 = 2;
const STATE: u64 = 3;
/// A handle is an open slot's first word with the slot's index in place of its state.
const GENERATION: u64 = 1 << 16;

const PROBES: usize = 64;
/// Odd, so that it visits every slot, and large, so that it leaves a crowded stretch.
const STRIDE: usize = 389;

/// An open span. A stale or foreign one ends nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub NonZeroU64);

impl Span {
    #[inline]
    pub fn index(self) -> usize {
        (self.0.get() % GENERATION) as usize
    }
}

#[derive(Clone, Copy)]
pub struct Slots<'a>(pub(super) &'a [[AtomicU64; SLOT_WORDS]]);

/// A slot that one thread has to itself.
pub struct Held<'a> {
    slot: &'a [AtomicU64; SLOT_WORDS],
    /// The generation and the index, as in a `Span`. One word keeps this in registers.
    handle: u64,
}

pub struct OpenSpan {
    pub span: Span,
    pub head: Head,
    pub body: SpanBody,
    pub inline: Vec<u8>,
}

impl<'a> Slots<'a> {
    #[inline]
    pub fn count(self) -> usize {
        self.0.len()
    }

    /// A random first generation keeps a forked child from ending spans by its parent's handles.
    pub fn seed(self, random: u32) {
        self.0.iter().for_each(|slot| slot[0].store((u64::from(random) + 1) * GENERATION, Relaxed));
    }

    #[inline]
    pub fn claim(self, hint: usize) -> Option<Held<'a>> {
        (0..PROBES).find_map(|probe| {
            let index = (hint + probe * STRIDE) & (self.0.len() - 1);
            let slot = &self.0[index];
            let word = slot[0].load(Relaxed);
            let won =
                word & STATE == FREE && slot[0].compare_exchange(word, word | HELD, Acquire, Relaxed).is_ok();
            won.then_some(Held { slot, handle: word | index as u64 })
        })
    }

    #[inline]
    pub fn take(self, span: Span) -> Option<Held<'a>> {
        let index = span.index();
        let (slot, generation) = (self.0.get(index)?, span.0.get() - index as u64);
        slot[0].compare_exchange(generation | OPEN, generation | HELD, Acquire, Relaxed).ok()?;
        Some(Held { slot, handle: span.0.get() })
    }

    /// The head and start of a span that is still open.
    #[inline]
    pub fn peek(self, span: Span) -> Option<(Head, u64)> {
        let slot = self.0.get(span.index())?;
        let (head, body) = contents(slot);
        fence(Acquire);
        (slot[0].load(Relaxed) == (span.0.get() - span.index() as u64) | OPEN).then_some((head, body.start))
    }

    /// As much as its slot holds of a name that is not interned.
    pub fn inline_name(self, span: Span, head: Head) -> Vec<u8> {
        self.0.get(span.index()).map(|slot| inline_name(slot, head)).unwrap_or_default()
    }

    pub fn open_spans(self) -> Vec<OpenSpan> {
        let read = |(index, slot): (usize, &[AtomicU64; SLOT_WORDS])| {
            let word = Some(slot[0].load(Acquire)).filter(|word| word & STATE == OPEN)?;
            let (head, body) = contents(slot);
            let inline = inline_name(slot, head);
            fence(Acquire);
            let span = Span(NonZeroU64::new((word - OPEN) | index as u64)?);
            (slot[0].load(Relaxed) == word).then_some(OpenSpan { span, head, body, inline })
        };
        self.0.iter().enumerate().filter_map(read).collect()
    }
}

#[inline]
fn contents(slot: &[AtomicU64; SLOT_WORDS]) -> (Head, SpanBody) {
    let body: [u64; 4] = std::array::from_fn(|at| slot[2 + at].load(Relaxed));
    (Head(slot[1].load(Relaxed)), bytemuck::cast(body))
}

fn inline_name(slot: &[AtomicU64; SLOT_WORDS], head: Head) -> Vec<u8> {
    load_bytes(&slot[INLINE_START..], head.inline_bytes().min(INLINE_BYTES)).unwrap_or_default()
}

impl Held<'_> {
    #[inline]
    pub fn index(&self) -> usize {
        (self.handle % GENERATION) as usize
    }

    #[inline]
    fn set_state(&self, state: u64) {
        self.slot[0].store(self.handle & !(GENERATION - 1) | state, Release);
    }

    /// Keeps only the first `INLINE_BYTES` of `inline`, though the head states its whole length.
    #[inline(always)]
    pub fn open(&self, head: Head, body: SpanBody, inline: &[u8]) {
        // Orders these stores after the change to *held*, for a reader that checks the word twice.
        fence(Release);
        self.slot[1].store(head.with_inline_bytes(inline.len()).0, Relaxed);
        for (at, word) in bytemuck::cast::<_, [u64; 4]>(body).into_iter().enumerate() {
            self.slot[2 + at].store(word, Relaxed);
        }
        if !inline.is_empty() {
            store_bytes(&self.slot[INLINE_START..], inline);
        }
        self.set_state(OPEN);
    }

    /// Lets any thread end the open span.
    #[inline]
    pub fn share(self) -> Option<Span> {
        self.span()
    }

    /// For looking at it only.
    #[inline]
    pub fn span(&self) -> Option<Span> {
        NonZeroU64::new(self.handle).map(Span)
    }

    /// Hides an open span that was never shared.
    #[inline]
    pub fn withdraw(&self) {
        self.set_state(HELD);
    }

    #[inline]
    pub fn contents(&self) -> (Head, SpanBody) {
        contents(self.slot)
    }

    pub fn inline_name(&self) -> [u8; INLINE_BYTES] {
        bytemuck::cast::<[u64; INLINE_BYTES / WORD], _>(std::array::from_fn(|at| {
            self.slot[INLINE_START + at].load(Relaxed)
        }))
    }

    /// Keeps the slot for another span.
    #[inline]
    pub fn renew(self) -> Self {
        Self { handle: self.handle.wrapping_add(GENERATION), ..self }
    }

    #[inline]
    pub fn free(self) {
        self.renew().set_state(FREE);
    }
}
