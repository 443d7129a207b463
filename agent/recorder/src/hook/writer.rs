//! What a source records through: one `Writer` a thread.

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use super::process;
use super::recorder::{Recorder, running};
use super::threads::ThreadEnd;
use crate::loss::{Loss, Source};
use crate::ring::chunks::Appender;
use crate::ring::names::NameId;
use crate::ring::record::{
    self, Body, CallBody, CopyBody, Head, KernelBody, MAX_NAME_BYTES, Note, NoteBody, SpanBody, SpanKind,
    StepBody, UNKNOWN,
};
use crate::ring::slots::{INLINE_BYTES, Span};
use crate::sys;

/// A range with this name is a step.
const STEP_NAME: &[u8] = b"gputrace.step";
/// Deeper than this, a thread is pushing without popping.
const MAX_DEPTH: usize = 8192;

pub struct Writer {
    recorder: &'static Recorder,
    source: Source,
    thread: u32,
    appender: Appender<'static>,
    slot_hint: usize,
    /// Pushed ranges, each with the key of its stack. `None` keeps the place of one that was dropped.
    stack: Vec<(usize, Option<Span>)>,
}

/// Small, constant and without a destructor: it is carved out of every thread's stack, and it must
/// work in a library that is loaded late and in a thread that is ending.
struct Local {
    writer: Cell<*mut Writer>,
    busy: Cell<bool>,
}

thread_local! {
    static LOCAL: Local = const { Local { writer: Cell::new(ptr::null_mut()), busy: Cell::new(false) } };
}

/// Runs `work` with this thread's writer, and starts the agent if this is the process's first event.
#[inline]
pub fn record<R>(source: Source, work: impl FnOnce(&mut Writer) -> R) -> Option<R> {
    let started = || catch_unwind(|| process::start(source)).ok()?;
    enter(running().or_else(started)?, source, true, work)
}

/// For a source's own thread, and for the end of a span, which is no reason to start: a forked child
/// ends its parent's spans.
#[inline]
pub fn record_if_running<R>(source: Source, work: impl FnOnce(&mut Writer) -> R) -> Option<R> {
    enter(running()?, source, false, work)
}

#[inline]
fn enter<R>(
    recorder: &'static Recorder,
    source: Source,
    is_event: bool,
    work: impl FnOnce(&mut Writer) -> R,
) -> Option<R> {
    LOCAL.with(|local| {
        if local.busy.replace(true) {
            recorder.count_loss(source, Loss::NotReady, is_event.into());
            return None;
        }
        // The fences keep the flag set around the work, as a signal handler on this thread sees it.
        compiler_fence(SeqCst);
        let result = catch_unwind(AssertUnwindSafe(|| {
            // SAFETY: the pointer is null or this thread's own box, and `busy` rules out a second borrow.
            let writer = match unsafe { local.writer.get().as_mut() } {
                Some(writer) if ptr::eq(writer.recorder, recorder) => writer,
                _ => Writer::adopt(local, recorder),
            };
            writer.source = source;
            if is_event && recorder.environment_due.load(Relaxed) {
                recorder.check_environment();
            }
            work(writer)
        }));
        compiler_fence(SeqCst);
        local.busy.set(false);
        result.ok()
    })
}

static THREAD_END: std::sync::OnceLock<Option<ThreadEnd>> = std::sync::OnceLock::new();

/// Done at loading, so that no fork can catch it half made.
pub(super) fn prepare_for_thread_ends() {
    THREAD_END.get_or_init(|| ThreadEnd::new(thread_ended));
}

extern "C" fn thread_ended(_: *mut c_void) {
    let writer = LOCAL.with(|local| local.writer.replace(ptr::null_mut()));
    if writer.is_null() {
        return;
    }
    // SAFETY: it is this thread's own box, and nothing else points to it now.
    let mut writer = unsafe { Box::from_raw(writer) };
    if running().is_some_and(|recorder| ptr::eq(recorder, writer.recorder)) {
        writer.appender.close();
        let unpopped = writer.stack.iter().filter_map(|&(_, span)| span);
        unpopped.for_each(|span| writer.recorder.abandon(span, Loss::ThreadEnded));
    }
}

/// Cuts between characters.
fn cut(name: &[u8]) -> (&[u8], bool) {
    if name.len() <= MAX_NAME_BYTES {
        return (name, false);
    }
    let end = (MAX_NAME_BYTES - 3..=MAX_NAME_BYTES).rfind(|&at| name[at] & 0xc0 != 0x80);
    (&name[..end.unwrap_or(MAX_NAME_BYTES)], true)
}

impl Writer {
    /// A writer from before a fork is left behind: its ring is not mapped here.
    #[cold]
    fn adopt<'a>(local: &Local, recorder: &'static Recorder) -> &'a mut Self {
        sys::discreetly(|| {
            let thread = sys::thread_id();
            let (appender, stack) = (Appender::default(), Vec::with_capacity(32));
            let slot_hint = (thread as usize).wrapping_mul(61);
            let writer = Box::into_raw(Box::new(Self {
                recorder,
                source: Source::Nvtx,
                thread,
                appender,
                slot_hint,
                stack,
            }));
            local.writer.set(writer);
            THREAD_END.get().and_then(Option::as_ref).map(ThreadEnd::arm);
            // SAFETY: it was just made, and the caller has set `busy`.
            unsafe { &mut *writer }
        })
    }

    pub fn recorder(&self) -> &'static Recorder {
        self.recorder
    }

    /// The head for a name, and the text that has to travel with the record.
    #[inline]
    fn head<'a>(&self, kind: SpanKind, name: &'a [u8]) -> (Head, &'a [u8]) {
        let (name, is_cut) = cut(name);
        let id = self.recorder.interner.name(self.recorder.ring.names(), name);
        (Head::new(self.source, kind, id, is_cut), if id.is_some() { &[] } else { name })
    }

    /// The id of a word from a small vocabulary; 0 for none.
    #[inline]
    pub fn term(&self, text: Option<&[u8]>) -> u32 {
        text.and_then(|text| self.recorder.interner.term(self.recorder.ring.names(), cut(text).0))
            .map_or(0, NameId::get)
    }

    #[inline]
    fn append<B: Body>(&mut self, head: Head, body: &B, inline: &[u8]) {
        let (recorder, words) = (self.recorder, record::words_for::<B>(inline));
        match self.appender.reserve(&recorder.pool, recorder.ring.chunks(), words, B::ESSENTIAL) {
            Some(place) => {
                record::write(place, head, body, inline);
                self.appender.commit(words);
            }
            None => recorder.count_loss(head.source(), Loss::RingFull, 1),
        }
    }

    #[inline]
    fn append_named<B: Body>(&mut self, kind: SpanKind, body: &B, name: &[u8]) {
        let (head, inline) = self.head(kind, name);
        self.append(head, body, inline);
    }

    #[inline]
    fn span_from_now(&self, domain: Option<&[u8]>) -> SpanBody {
        let (domain, step) = (self.term(domain), self.recorder.ring.step().unwrap_or(UNKNOWN));
        let start = self.recorder.ticker.now();
        SpanBody { start, end: start, step, thread: self.thread, domain }
    }

    pub fn mark(&mut self, name: &[u8], domain: Option<&[u8]>) {
        self.append_named(SpanKind::Mark, &self.span_from_now(domain), name);
    }

    /// Opens a span that any thread may end.
    #[inline]
    pub fn begin(&mut self, mut kind: SpanKind, name: &[u8], domain: Option<&[u8]>) -> Option<Span> {
        let recorder = self.recorder;
        let Some(slot) = recorder.ring.slots().claim(self.slot_hint) else {
            recorder.count_loss(self.source, Loss::TooManyOpen, 1);
            return None;
        };
        self.slot_hint = slot.index + 1;
        if kind == SpanKind::User && name == STEP_NAME {
            kind = SpanKind::Step;
            recorder.steps.begin_explicit(&recorder.ring);
        }
        let (head, inline) = self.head(kind, name);
        if inline.len() > INLINE_BYTES {
            recorder.swap_long_name(slot.index, Some(inline));
        }
        slot.open(head, self.span_from_now(domain), inline)
    }

    /// Returns when it ended, in ticks.
    #[inline]
    pub fn end(&mut self, span: Span) -> Option<u64> {
        let recorder = self.recorder;
        let end = recorder.ticker.now();
        let slot = recorder.ring.slots().take(span)?;
        let (head, mut body) = slot.contents();
        body.end = end;
        if body.step == UNKNOWN && recorder.steps.first_began_since(body.start) {
            body.step = 0;
        }
        match head.inline_bytes() {
            0 => self.append(head, &body, &[]),
            length @ ..=INLINE_BYTES => self.append(head, &body, &slot.inline_name()[..length]),
            _ => self.append(head, &body, &recorder.swap_long_name(slot.index, None).unwrap_or_default()),
        }
        self.slot_hint = slot.index;
        slot.free();
        if head.kind() == SpanKind::Step {
            recorder.steps.end_explicit(&recorder.ring, body.step);
            self.append_step(&StepBody { start: body.start, end, step: body.step }, b"explicit");
        }
        Some(end)
    }

    /// Opens a span on one of this thread's stacks.
    #[inline]
    pub fn push(&mut self, stack: usize, name: &[u8], domain: Option<&[u8]>) {
        if self.stack.len() == MAX_DEPTH {
            let oldest = self.stack.drain(..MAX_DEPTH / 2).filter_map(|(_, span)| span);
            oldest.for_each(|span| self.recorder.abandon(span, Loss::TooManyOpen));
        }
        let span = self.begin(SpanKind::User, name, domain);
        self.stack.push((stack, span));
    }

    #[inline]
    pub fn pop(&mut self, stack: usize) {
        let top = self.stack.pop_if(|(key, _)| *key == stack);
        let entry =
            top.or_else(|| Some(self.stack.remove(self.stack.iter().rposition(|&(key, _)| key == stack)?)));
        if let Some((_, Some(span))) = entry {
            self.end(span);
        }
    }

    /// Step 0 begins with the training loop's first sign of life.
    #[inline]
    pub fn begin_first_step(&mut self) {
        let Recorder { steps, ring, ticker, .. } = self.recorder;
        if !steps.has_begun() {
            steps.begin_first(ring, ticker.now());
        }
    }

    /// Ends the step under way at `ticks`, or now, unless the program marks its own steps.
    pub fn end_optimizer_step(&mut self, ticks: Option<u64>) {
        let Recorder { steps, ring, ticker, .. } = self.recorder;
        if let Some(step) = steps.end_by_optimizer(ring, ticks.unwrap_or_else(|| ticker.now())) {
            self.append_step(&step, b"optimizer");
        }
    }

    fn append_step(&mut self, step: &StepBody, source: &[u8]) {
        self.works_as_rank();
        self.append_named(SpanKind::User, step, source);
    }

    /// Says that the process does what only a rank does. Its variables are set by now.
    #[inline]
    pub fn works_as_rank(&mut self) {
        if !self.recorder.works_as_rank.load(Relaxed) {
            self.recorder.check_environment();
            self.recorder.works_as_rank.store(true, Relaxed);
        }
    }

    pub fn kernel(&mut self, body: &KernelBody, name: &[u8]) {
        self.append_named(SpanKind::User, body, name);
    }

    pub fn copy(&mut self, body: &CopyBody, kind: &str) {
        self.append_named(SpanKind::User, body, kind.as_bytes());
    }

    pub fn call(&mut self, body: &CallBody, kernel: &[u8]) {
        self.append_named(SpanKind::User, body, kernel);
    }

    pub fn note(&mut self, note: &Note) {
        let head = Head::new(self.source, SpanKind::User, None, false);
        match serde_json::to_vec(note) {
            Ok(json) if json.len() <= MAX_NAME_BYTES => {
                self.append(head, &NoteBody { ticks: self.recorder.ticker.now() }, &json)
            }
            _ => self.recorder.count_loss(self.source, Loss::RingFull, 1),
        }
    }

    /// Says, in `gaps`, why this source gives nothing or less than was wanted.
    pub fn unavailable(&mut self, why: &str) {
        self.note(&Note::Unavailable(why.chars().take(600).collect()));
    }
}
