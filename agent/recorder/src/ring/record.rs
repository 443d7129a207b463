//! The records in a chunk: a head word, a fixed body, and the name itself if it is not interned.

use super::atomic::AtomicU64;
use super::atomic::Ordering::Relaxed;

use bytemuck::Pod;

pub use super::bodies::*;
use super::names::NameId;
use super::words::{WORD, store_bytes};
use crate::loss::Source;

pub const MAX_NAME_BYTES: usize = 4096;

/// Stands for null in a body's signed fields.
pub const UNKNOWN: i64 = -1;

pub fn known(value: i64) -> Option<i64> {
    (value != UNKNOWN).then_some(value)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SpanKind {
    #[default]
    User,
    Mark,
    Data,
    Optimizer,
    /// Its name is the framework's, such as `gloo:all_reduce`.
    Collective,
    /// A user's range that marks a step.
    Step,
    /// These two are no ranges. An operation's slot holds its `OperationBody` in place of a name.
    Operation,
    Call,
    Gc,
    Compile,
    Checkpoint,
}

impl SpanKind {
    const ALL: [Self; 11] = [
        Self::User,
        Self::Mark,
        Self::Data,
        Self::Optimizer,
        Self::Collective,
        Self::Step,
        Self::Operation,
        Self::Call,
        Self::Gc,
        Self::Compile,
        Self::Checkpoint,
    ];

    pub fn is_collective(self) -> bool {
        matches!(self, Self::Collective | Self::Operation)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::User | Self::Step => "user",
            Self::Mark => "mark",
            Self::Data => "data",
            Self::Optimizer => "optimizer",
            Self::Collective | Self::Operation => "collective",
            Self::Call => "call",
            Self::Gc => "gc",
            Self::Compile => "compile",
            Self::Checkpoint => "checkpoint",
        }
    }
}

/// All that a record says of itself in one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head(pub u64);

impl Head {
    // Bits: tag 0-3, kind 4-7, source 8-13, cut 14, pushed 15, inline bytes 16-31, name id 32-63.
    const CUT: u64 = 1 << 14;
    const PUSHED: u64 = 1 << 15;
    const INLINE: u64 = 0xffff << 16;

    #[inline]
    pub fn new(source: Source, kind: SpanKind, name: Option<NameId>, cut: bool) -> Self {
        let name = u64::from(name.map_or(0, NameId::get));
        Self((kind as u64) << 4 | (source as u64) << 8 | (u64::from(cut) * Self::CUT) | name << 32)
    }

    #[inline]
    pub fn kind(self) -> SpanKind {
        SpanKind::ALL.get((self.0 >> 4 & 15) as usize).copied().unwrap_or_default()
    }

    #[inline]
    pub fn is(self, kind: SpanKind) -> bool {
        self.0 >> 4 & 15 == kind as u64
    }

    #[inline]
    pub fn source(self) -> Source {
        Source::ALL.get((self.0 >> 8 & 63) as usize).copied().unwrap_or(Source::Nvtx)
    }

    #[inline]
    pub fn name(self) -> Option<NameId> {
        NameId::new((self.0 >> 32) as u32)
    }

    #[inline]
    pub fn is_cut(self) -> bool {
        self.0 & Self::CUT != 0
    }

    #[inline]
    pub fn pushed(self) -> Self {
        Self(self.0 | Self::PUSHED)
    }

    /// Whether the span is on its thread's stack, so that no other thread may end it.
    pub fn is_pushed(self) -> bool {
        self.0 & Self::PUSHED != 0
    }

    #[inline]
    pub fn inline_bytes(self) -> usize {
        ((self.0 & Self::INLINE) >> 16) as usize
    }

    #[inline]
    pub fn with_inline_bytes(self, bytes: usize) -> Self {
        Self(self.0 & !Self::INLINE | (bytes as u64) << 16)
    }
}

pub trait Body: Pod {
    const TAG: u64;
    /// Whether it may use the pool's reserve.
    const ESSENTIAL: bool;
}

macro_rules! records {
    ($($variant:ident($body:ident) = $tag:literal, essential: $essential:literal;)+) => {
        $(impl Body for $body {
            const TAG: u64 = $tag;
            const ESSENTIAL: bool = $essential;
        })+

        #[derive(Clone, Copy, Debug)]
        pub enum Record<'a> {
            $($variant(&'a $body),)+
        }

        fn split_body(tag: u64, words: &[u64]) -> Option<(Record<'_>, &[u64])> {
            match tag {
                $($tag => {
                    let (body, rest) = words.split_at_checked(size_of::<$body>() / WORD)?;
                    Some((Record::$variant(bytemuck::from_bytes(bytemuck::cast_slice(body))), rest))
                })+
                _ => None,
            }
        }
    };
}

records! {
    Span(SpanBody) = 1, essential: false;
    Step(StepBody) = 2, essential: true;
    Kernel(KernelBody) = 3, essential: false;
    Copy(CopyBody) = 4, essential: false;
    Call(CallBody) = 5, essential: false;
    Note(NoteBody) = 6, essential: true;
    HookedCall(HookedCallBody) = 7, essential: false;
    Memory(MemoryBody) = 8, essential: false;
    Operation(OperationBody) = 9, essential: true;
    Metric(MetricBody) = 10, essential: true;
    Op(OpBody) = 11, essential: false;
    PlacedCall(PlacedCallBody) = 12, essential: false;
    Frame(FrameBody) = 13, essential: false;
    Snapshot(SnapshotBody) = 14, essential: true;
}

#[inline]
pub fn words_for<B: Body>(inline: &[u8]) -> usize {
    1 + size_of::<B>() / WORD + inline.len().div_ceil(WORD)
}

#[inline(always)]
pub fn write<B: Body>(place: &[AtomicU64], head: Head, body: &B, inline: &[u8]) {
    let body: &[u64] = bytemuck::cast_slice(std::slice::from_ref(body));
    let (fixed, rest) = place.split_at(1 + body.len());
    fixed[0].store(head.with_inline_bytes(inline.len()).0 | B::TAG, Relaxed);
    for (at, &word) in body.iter().enumerate() {
        fixed[1 + at].store(word, Relaxed);
    }
    if !inline.is_empty() {
        store_bytes(rest, inline);
    }
}

/// Visits each record with its inline name. False means that the rest made no sense.
pub fn read_all(mut words: &[u64], mut visit: impl FnMut(Head, Record<'_>, &[u8])) -> bool {
    while let Some((&head, rest)) = words.split_first() {
        let length = Head(head).inline_bytes();
        let Some((record, rest)) = split_body(head & 15, rest).filter(|_| length <= MAX_NAME_BYTES) else {
            return false;
        };
        let Some((inline, rest)) = rest.split_at_checked(length.div_ceil(WORD)) else { return false };
        visit(Head(head), record, &bytemuck::cast_slice(inline)[..length]);
        words = rest;
    }
    true
}
