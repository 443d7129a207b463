//! What a source records through: one `Writer` a thread.

mod marks;
mod memory;
mod ops;
mod stacks;
mod steps;
mod vendor;

use std::ffi::c_char;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::recorder::Recorder;
use crate::clock::Ticker;
use crate::loss::{Loss, Source};
use crate::ring::StepWord;
use crate::ring::chunks::{Appender, Chunk};
use crate::ring::names::{self, NameId};
use crate::ring::note::Note;
use crate::ring::record::{self, Batch, Body, Head, MAX_NAME_BYTES, NoteBody, SpanBody, SpanKind, UNKNOWN};
use crate::ring::slots::{Held, INLINE_BYTES, Slots, Span};

const STEP_NAME: &[u8] = gputrace_schema::classify::STEP_RANGE.as_bytes();
/// Slots that a thread keeps between spans, which saves it a compare-and-swap a span.
const SPARE_SLOTS: usize = 4;
const MAX_ENTERED: usize = 256;
const RECENT_NAMES: usize = 64;

pub struct Writer {
    recorder: &'static Recorder,
    /// These are the recorder's, looked up once.
    ticker: Ticker,
    step: StepWord<'static>,
    names: &'static [AtomicU64],
    slots: Slots<'static>,
    chunks: &'static [Chunk],
    source: Source,
    thread: u32,
    is_main_thread: bool,
    wants_ranges: bool,
    /// `None` for a thread that uses the shared ones.
    appender: Option<Appender<'static>>,
    spare_slots: Vec<Held<'static>>,
    slot_hint: usize,
    /// Pushed ranges, each with the key of its stack. `None` keeps the place of one that was dropped.
    stack: Vec<(usize, Option<Held<'static>>)>,
    /// By a name's address, the id that was there last. Programs pass the same few strings.
    recent_names: [Option<NameId>; RECENT_NAMES],
    /// Spans that it has entered, which like the pushed ones own what is allocated in them. Some have ended.
    entered: Vec<Span>,
    /// For the next step that it ends.
    batch: Batch,
    ops: ops::Ops,
    /// By a key that stands for the frames, the stacks that it has written.
    stacks: foldhash::HashMap<u64, i64>,
}

/// Cuts between characters.
#[inline]
fn cut(name: &[u8]) -> (&[u8], bool) {
    if name.len() <= MAX_NAME_BYTES {
        return (name, false);
    }
    let end = (MAX_NAME_BYTES - 3..=MAX_NAME_BYTES).rfind(|&at| name[at] & 0xc0 != 0x80);
    (&name[..end.unwrap_or(MAX_NAME_BYTES)], true)
}

#[inline(always)]
fn place_of(name: *const u8) -> usize {
    let address = name.addr();
    (address ^ address >> 6) % RECENT_NAMES
}

/// It never waits: an appender that is in use is passed over.
#[cold]
fn append_to_shared(
    recorder: &Recorder,
    append_to: &dyn Fn(&mut Appender<'static>) -> Option<()>,
) -> Option<()> {
    append_to(&mut *recorder.shared_appenders.iter().find_map(|appender| appender.try_lock().ok())?)
}

impl Writer {
    pub(super) fn new(recorder: &'static Recorder, thread: u32) -> Self {
        let one_more = |writers| (writers < recorder.ring.chunks().len() / 2).then_some(writers + 1);
        let is_private = recorder.private_writers.fetch_update(Relaxed, Relaxed, one_more).is_ok();
        Self {
            recorder,
            ticker: recorder.ticker,
            step: recorder.ring.step_word(),
            names: recorder.ring.names(),
            slots: recorder.ring.slots(),
            chunks: recorder.ring.chunks(),
            source: Source::Nvtx,
            thread,
            is_main_thread: thread == std::process::id(),
            wants_ranges: crate::config().is_some_and(|config| config.wanted.ranges),
            appender: is_private.then(Appender::default),
            spare_slots: Vec::with_capacity(SPARE_SLOTS),
            slot_hint: (thread as usize).wrapping_mul(61),
            stack: Vec::with_capacity(32),
            recent_names: [None; RECENT_NAMES],
            entered: Vec::new(),
            batch: Batch::default(),
            ops: ops::Ops::default(),
            stacks: Default::default(),
        }
    }

    /// Gives back what it holds, as its thread ends.
    pub(super) fn retire(mut self) {
        if let Some(appender) = &mut self.appender {
            appender.close();
            self.recorder.private_writers.fetch_sub(1, Relaxed);
        }
        self.abandon_oldest(self.stack.len(), Loss::ThreadEnded);
        self.spare_slots.into_iter().for_each(Held::free);
    }

    #[cold]
    fn abandon_oldest(&mut self, count: usize, loss: Loss) {
        let oldest = self.stack.drain(..count).filter_map(|(_, slot)| slot);
        oldest.for_each(|slot| self.recorder.abandon_held(slot, loss));
    }

    #[inline]
    pub(super) fn set_source(&mut self, source: Source) {
        self.source = source;
    }

    pub(super) fn is_main_thread(&self) -> bool {
        self.is_main_thread
    }

    #[inline]
    pub fn recorder(&self) -> &'static Recorder {
        self.recorder
    }

    /// The head for a name, and the text that has to travel with the record.
    #[inline(always)]
    fn head<'a>(&mut self, kind: SpanKind, name: &'a [u8]) -> (Head, &'a [u8]) {
        match self.recent_name(name) {
            Some(id) => (Head::new(self.source, kind, Some(id), false), &[]),
            None => self.intern(kind, name),
        }
    }

    #[inline(always)]
    fn recent_name(&self, name: &[u8]) -> Option<NameId> {
        self.recent_names[place_of(name.as_ptr())].filter(|&id| names::holds(self.names, id, name))
    }

    #[inline(never)]
    fn intern<'a>(&mut self, kind: SpanKind, name: &'a [u8]) -> (Head, &'a [u8]) {
        let (name, is_cut) = cut(name);
        let id = self.recorder.interner.name(self.names, name);
        // `push` takes any recent name for that of an ordinary, wanted range.
        self.recent_names[place_of(name.as_ptr())] =
            id.filter(|_| self.wants_ranges && name != STEP_NAME && !name.contains(&0));
        (Head::new(self.source, kind, id, is_cut), if id.is_some() { &[] } else { name })
    }

    /// The id of a word from a small vocabulary; 0 for none.
    #[inline(always)]
    pub fn term(&self, text: Option<&[u8]>) -> u32 {
        text.and_then(|text| self.recorder.interner.term(self.names, cut(text).0)).map_or(0, NameId::get)
    }

    /// False if it was dropped, which is counted.
    #[inline(always)]
    fn append<B: Body>(&mut self, head: Head, body: &B, inline: &[u8]) -> bool {
        self.append_quickly(head, body, inline) || self.append_slowly(head, *body, inline)
    }

    /// False if it did nothing.
    #[inline(always)]
    fn append_quickly<B: Body>(&mut self, head: Head, body: &B, inline: &[u8]) -> bool {
        let words = record::words_for::<B>(inline);
        if let Some(appender) = &mut self.appender
            && let Some(place) = appender.room(words)
        {
            record::write(place, head, body, inline);
            appender.commit(words);
            return true;
        }
        false
    }

    #[cold]
    fn append_slowly<B: Body>(&mut self, head: Head, body: B, inline: &[u8]) -> bool {
        let (recorder, chunks, words) = (self.recorder, self.chunks, record::words_for::<B>(inline));
        let append_to = |appender: &mut Appender<'static>| {
            record::write(
                appender.reserve(&recorder.pool, chunks, words, B::ESSENTIAL)?,
                head,
                &body,
                inline,
            );
            appender.commit(words);
            Some(())
        };
        let appended = match &mut self.appender {
            Some(appender) => append_to(appender),
            None => append_to_shared(recorder, &append_to),
        };
        if appended.is_none() {
            recorder.count_loss(head.source(), Loss::RingFull, 1);
        }
        appended.is_some()
    }

    #[inline]
    fn append_named<B: Body>(&mut self, kind: SpanKind, body: &B, name: &[u8]) {
        let (head, inline) = self.head(kind, name);
        self.append(head, body, inline);
    }

    #[inline(always)]
    fn span_from_now(&self, domain: Option<&[u8]>) -> SpanBody {
        let (domain, step) = (self.term(domain), self.step.get().unwrap_or(UNKNOWN));
        let start = self.ticker.now();
        SpanBody { start, end: start, step, thread: self.thread, domain }
    }

    /// Opens a span that any thread may end.
    #[inline]
    pub fn begin(&mut self, kind: SpanKind, name: &[u8], domain: Option<&[u8]>) -> Option<Span> {
        self.open(kind, name, domain, false)?.share()
    }

    /// `begin`, for a span around this thread's own work.
    pub fn enter(&mut self, kind: SpanKind, name: &[u8]) -> Option<Span> {
        let slots = self.slots;
        while self.entered.pop_if(|span| slots.peek(*span).is_none()).is_some() {}
        if self.entered.len() >= MAX_ENTERED {
            self.entered.drain(..MAX_ENTERED / 2);
        }
        self.begin(kind, name, None).inspect(|&span| self.entered.push(span))
    }

    /// Returns when it ended, in ticks.
    #[inline]
    pub fn end(&mut self, span: Span) -> Option<u64> {
        let end = self.ticker.now();
        self.close(self.slots.take(span)?, end);
        Some(end)
    }

    /// Opens a span on one of this thread's stacks.
    #[inline(always)]
    pub fn push(&mut self, stack: usize, name: &[u8], domain: Option<&[u8]>) {
        if !self.recent_name(name).is_some_and(|id| self.push_known(self.source, stack, id, domain)) {
            self.push_any(stack, name, domain);
        }
    }

    /// `push` with no domain, for a name that was lately at this address. False if it did nothing.
    ///
    /// # Safety
    /// `name` is a C string.
    #[inline(always)]
    pub unsafe fn push_again(&mut self, source: Source, stack: usize, name: *const c_char) -> bool {
        match self.recent_names[place_of(name.cast())] {
            // SAFETY: by the caller's promise, and the id is this arena's.
            Some(id) if unsafe { names::holds_c_string(self.names, id, name) } => {
                self.push_known(source, stack, id, None)
            }
            _ => false,
        }
    }

    /// The usual case is spelled out apart from the rest, which keeps it in registers: a known name, a
    /// spare slot, and room on the stack.
    #[inline(always)]
    fn push_known(&mut self, source: Source, stack: usize, name: NameId, domain: Option<&[u8]>) -> bool {
        if self.stack.len() < self.stack.capacity()
            && let Some(slot) = self.spare_slots.pop()
        {
            slot.open(
                Head::new(source, SpanKind::User, Some(name), false).pushed(),
                self.span_from_now(domain),
                &[],
            );
            self.stack.push((stack, Some(slot)));
            return true;
        }
        false
    }

    /// `pop`, for an ordinary span on top of the stack. False if it did nothing.
    #[inline(always)]
    pub fn pop_plainly(&mut self, stack: usize) -> bool {
        let end = self.ticker.now();
        if let Some((key, Some(slot))) = self.stack.last()
            && *key == stack
            && let (head, body) = slot.contents()
            && let Some(place) = self.room_for_plain(head, &body)
            && let Some((_, Some(slot))) = self.stack.pop()
        {
            slot.withdraw();
            self.close_plain(slot, place, head, SpanBody { end, ..body });
            return true;
        }
        false
    }

    #[inline(never)]
    fn push_any(&mut self, stack: usize, name: &[u8], domain: Option<&[u8]>) {
        // This deep, a thread is pushing without popping.
        if self.stack.len() >= self.slots.count() / 4 {
            self.abandon_oldest(self.stack.len() / 2, Loss::TooManyOpen);
        }
        let slot = self.open(SpanKind::User, name, domain, true);
        self.stack.push((stack, slot));
    }

    #[inline(always)]
    pub fn pop(&mut self, stack: usize) {
        let end = self.ticker.now();
        let top = self.stack.pop_if(|(key, _)| *key == stack);
        if let Some(slot) = top.map_or_else(|| self.pop_from_below(stack), |(_, slot)| slot) {
            slot.withdraw();
            self.close(slot, end);
        }
    }

    #[cold]
    fn pop_from_below(&mut self, stack: usize) -> Option<Held<'static>> {
        self.stack.remove(self.stack.iter().rposition(|&(key, _)| key == stack)?).1
    }

    #[inline(always)]
    fn open(
        &mut self,
        mut kind: SpanKind,
        name: &[u8],
        domain: Option<&[u8]>,
        pushed: bool,
    ) -> Option<Held<'static>> {
        let recorder = self.recorder;
        if kind == SpanKind::User && name == STEP_NAME {
            kind = SpanKind::Step;
        } else if !self.wants_ranges && kind != SpanKind::Collective {
            return None;
        }
        let slot = self.spare_slots.pop().or_else(|| self.claim_slot())?;
        if kind == SpanKind::Step {
            recorder.steps.begin_explicit(&recorder.ring);
        }
        let (head, inline) = self.head(kind, name);
        if inline.len() > INLINE_BYTES {
            recorder.swap_long_name(slot.index(), Some(inline));
        }
        slot.open(if pushed { head.pushed() } else { head }, self.span_from_now(domain), inline);
        Some(slot)
    }

    fn claim_slot(&mut self) -> Option<Held<'static>> {
        let slot = self.slots.claim(self.slot_hint);
        match &slot {
            Some(slot) => self.slot_hint = slot.index() + 1,
            None => self.recorder.count_loss(self.source, Loss::TooManyOpen, 1),
        }
        slot
    }

    /// Where a span's record goes, if it needs no more than to be written and its slot can be kept.
    #[inline(always)]
    fn room_for_plain(&self, head: Head, body: &SpanBody) -> Option<&'static [AtomicU64]> {
        let is_plain = head.inline_bytes() == 0
            && !head.is(SpanKind::Step)
            && (body.step != UNKNOWN || !self.recorder.steps.first_began_since(body.start))
            && self.spare_slots.len() < self.spare_slots.capacity();
        self.appender.as_ref().filter(|_| is_plain)?.room(record::words_for::<SpanBody>(&[]))
    }

    #[inline(always)]
    fn close_plain(&mut self, slot: Held<'static>, place: &[AtomicU64], head: Head, body: SpanBody) {
        record::write(place, head, &body, &[]);
        if let Some(appender) = &mut self.appender {
            appender.commit(record::words_for::<SpanBody>(&[]));
        }
        self.spare_slots.push(slot.renew());
    }

    #[inline(always)]
    fn close(&mut self, slot: Held<'static>, end: u64) {
        let (head, body) = slot.contents();
        match self.room_for_plain(head, &body) {
            Some(place) => self.close_plain(slot, place, head, SpanBody { end, ..body }),
            None => self.close_any(slot, end),
        }
    }

    #[inline(never)]
    fn close_any(&mut self, slot: Held<'static>, end: u64) {
        let (head, mut body) = slot.contents();
        body.end = end;
        if body.step == UNKNOWN && self.recorder.steps.first_began_since(body.start) {
            body.step = 0;
        }
        match head.inline_bytes() {
            _ if head.is(SpanKind::Operation) => self.finish_on_host(head, &slot.inline_name(), end),
            0 => self.append(head, &body, &[]),
            length @ ..=INLINE_BYTES => self.append(head, &body, &slot.inline_name()[..length]),
            _ => self.append(
                head,
                &body,
                &self.recorder.swap_long_name(slot.index(), None).unwrap_or_default(),
            ),
        };
        if self.spare_slots.len() < SPARE_SLOTS && self.appender.is_some() {
            self.spare_slots.push(slot.renew());
        } else {
            self.slot_hint = slot.index();
            slot.free();
        }
        if head.kind() == SpanKind::Step {
            self.end_explicit_step(&body);
        }
    }

    /// Says that the process does what only a rank does. Its variables are set by now.
    #[inline]
    pub fn works_as_rank(&mut self) {
        if !self.recorder.works_as_rank.load(Relaxed) {
            self.recorder.check_environment();
            self.recorder.works_as_rank.store(true, Relaxed);
        }
    }

    pub fn note(&mut self, note: &Note) {
        let head = Head::new(self.source, SpanKind::User, None, false);
        match serde_json::to_vec(note) {
            Ok(json) if json.len() <= MAX_NAME_BYTES => {
                self.append(head, &NoteBody { ticks: self.ticker.now() }, &json);
            }
            _ => self.recorder.count_loss(self.source, Loss::RingFull, 1),
        }
    }

    /// Says, in `gaps`, why this source gives nothing or less than was wanted.
    pub fn unavailable(&mut self, why: &str) {
        self.note(&Note::Unavailable(why.chars().take(600).collect()));
    }
}
