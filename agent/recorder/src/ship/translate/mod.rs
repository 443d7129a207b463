//! Turns a ring's records into rows and summary samples.

mod activity;
mod hooked;
mod memory;
mod notes;
mod operations;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::HashMap;
use gputrace_schema::classify::{self, Category};
use gputrace_schema::{
    CollectiveRow, DeviceTime, PendingRow, RangeRow, Row, Rows, Sample, StepRow, SummaryKind, Table, Window,
    flags,
};
use serde::{Deserialize, Serialize};

use super::pauses::Pauses;
use super::sampler::Sampler;
use super::windows::Windows;
use crate::clock::Clock;
use crate::loss::Source;
use crate::manifest::Manifest;
use crate::ring::Ring;
use crate::ring::names::{self, NameId};
use crate::ring::record::{FrameBody, Head, OpBody, Record, SpanBody, SpanKind, StepBody, UNKNOWN, known};
use crate::ring::slots::OpenSpan;
use crate::stack::Frame;
use crate::wanted::Muted;

/// An engine's worker goes on with the steps that were queued. After more than these, it has got over its exception.
const QUEUED_STEPS: i64 = 16;

#[derive(Debug, Serialize, Deserialize)]
pub struct Raised {
    pub error: String,
    pub time_ns: i64,
    steps_since: i64,
}

/// What the records have said of the process so far.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    pub events: i64,
    pub progress_ns: Option<i64>,
    pub versions: BTreeMap<String, String>,
    pub buffering_sources: BTreeSet<String>,
    pub pauses: Pauses,
    pub muted: Muted,
    #[serde(default)]
    pub is_on_nvidia: bool,
    /// The last step that ended, and its length.
    pub step: Option<i64>,
    pub step_ns: i64,
    pub oom_ns: Option<i64>,
    pub raised: Option<Raised>,
    /// Collectives already written as unfinished, by their start. One may yet end while the process exits.
    unfinished: BTreeSet<u64>,
    /// In ticks, and as it was written.
    last_snapshot: Option<(u64, i64)>,
}

impl Facts {
    /// It changes when the process's row should.
    pub fn as_described(&self) -> (usize, Option<i64>) {
        (self.versions.len(), self.raised.as_ref().map(|raised| raised.time_ns))
    }
}

/// What is worth keeping between batches, and can be rebuilt.
#[derive(Default)]
pub struct Caches {
    names: HashMap<NameId, Rc<str>>,
    categories: HashMap<NameId, Category>,
    shapes: HashMap<[u32; 7], Rc<str>>,
    owners: HashMap<(u32, u32), Rc<str>>,
    device_time: DeviceTime,
}

pub struct Translator<'a> {
    pub ring: &'a Ring,
    pub clock: &'a Clock,
    pub caches: &'a mut Caches,
    pub facts: &'a mut Facts,
    pub rows: &'a mut Rows,
    pub sampler: &'a mut Sampler,
    pub manifest: &'a Manifest,
    pub windows: &'a mut Windows,
    /// Device work with no time, by source.
    pub untimed: [i64; Source::ALL.len()],
}

fn name_flag(head: Head) -> i32 {
    if head.is_cut() { flags::NAME_CUT } else { 0 }
}

fn operation(name: &str) -> (Option<&str>, &str) {
    classify::collective(name).map_or((None, name), |(backend, op)| (Some(backend), op))
}

impl Translator<'_> {
    fn text(&mut self, id: NameId) -> Rc<str> {
        let read = || String::from_utf8_lossy(&names::read(self.ring.names(), id).unwrap_or_default()).into();
        self.caches.names.entry(id).or_insert_with(read).clone()
    }

    fn name(&mut self, head: Head, inline: &[u8]) -> Rc<str> {
        head.name().map_or_else(|| String::from_utf8_lossy(inline).into(), |id| self.text(id))
    }

    fn term(&mut self, id: u32) -> Option<Rc<str>> {
        NameId::new(id).map(|id| self.text(id))
    }

    fn push_detail<'r, R: Row<'r>>(&mut self, start_ns: Option<i64>, row: &R) {
        let muted = &self.facts.muted;
        let is_muted = match R::TABLE {
            Table::Kernels | Table::Copies => muted.kernels,
            Table::Calls => muted.calls,
            Table::Collectives => muted.collectives,
            Table::Memory => muted.memory,
            _ => muted.ranges,
        };
        if !is_muted {
            self.push_unless_paused(start_ns, row);
        }
    }

    fn push_unless_paused<'r>(&mut self, start_ns: Option<i64>, row: &impl Row<'r>) {
        if !self.facts.pauses.include(start_ns) {
            self.rows.push(row);
        }
    }

    /// Counts an event, and gives the window that its end falls in.
    fn account(&mut self, end_ns: Option<i64>) -> (&mut Window, &mut DeviceTime) {
        self.facts.events += 1;
        self.facts.progress_ns = self.facts.progress_ns.max(end_ns);
        (self.windows.of(end_ns), &mut self.caches.device_time)
    }

    pub fn add(&mut self, head: Head, record: Record<'_>, inline: &[u8]) {
        let name = self.name(head, inline);
        match record {
            Record::Span(body) => self.span(head, body, &name, true),
            Record::Kernel(body) => self.kernel(head, body, &name),
            Record::Copy(body) => self.copy(head, body, &name),
            Record::Call(body) => self.call(head, body, &name),
            Record::HookedCall(body) => self.hooked_call(head, body, &name, UNKNOWN, UNKNOWN),
            Record::PlacedCall(body) => self.hooked_call(head, &body.call, &name, body.op, body.stack),
            Record::Op(body) => self.op(head, body, &name, inline),
            Record::Frame(body) => self.frame(body, &name),
            Record::Snapshot(body) => self.snapshot(body, &name),
            Record::Memory(body) => self.memory(body, &name),
            Record::Metric(body) => self.metric(body, &name),
            Record::Operation(body) => self.operation(head.source(), body, &name),
            Record::Note(body) => self.note(head.source(), self.clock.at(body.ticks).wall_ns, &name),
            Record::Step(body) => self.step(body, &name),
        }
    }

    fn step(&mut self, body: &StepBody, source: &str) {
        let (start_ns, duration_ns) = match body.start {
            0 => (
                self.manifest.started_ns,
                (self.clock.at(body.end).wall_ns - self.manifest.started_ns).max(0),
            ),
            start => self.clock.span(start, body.end),
        };
        (self.facts.step, self.facts.step_ns) = (Some(body.step), duration_ns);
        self.facts.raised.take_if(|raised| {
            raised.steps_since += i64::from(start_ns > raised.time_ns);
            raised.steps_since > QUEUED_STEPS
        });
        let phase = self.term(body.batch.phase as u32);
        self.rows.push(&StepRow {
            start_ns,
            duration_ns,
            source,
            phase: phase.as_deref(),
            batch_size: known(body.batch.size),
            tokens: known(body.batch.tokens),
            step: body.step,
            ..StepRow::default()
        });
        self.account(Some(start_ns.saturating_add(duration_ns))).0.add_step(body.step);
    }

    fn op(&mut self, head: Head, body: &OpBody, name: &str, inline: &[u8]) {
        let (start_ns, duration_ns) = self.clock.span(body.start, body.end);
        self.push_unless_paused(
            Some(start_ns),
            &RangeRow {
                start_ns: Some(start_ns),
                duration_ns: Some(duration_ns),
                name,
                kind: "op",
                thread: Some(body.thread as i64),
                source: Some(head.source().as_str()),
                domain: None,
                correlation: Some(body.correlation),
                step: known(body.step),
                flags: name_flag(head),
                attrs: head.name().filter(|_| !inline.is_empty()).and_then(|_| str::from_utf8(inline).ok()),
            },
        );
        let sample = Sample::of(SummaryKind::Range, name, Some(duration_ns));
        self.account(Some(start_ns.saturating_add(duration_ns))).0.add(sample);
    }

    fn frame(&mut self, body: &FrameBody, name: &str) {
        let (function, file) = name.split_once('\0').unwrap_or((name, ""));
        let (line, address) = ((body.line > 0).then_some(body.line), known(body.address));
        let frame = Frame { function: function.into(), file: file.into(), line, address };
        self.sampler.write_frame(
            self.clock.at(body.ticks).wall_ns,
            body.stack,
            body.depth,
            &frame,
            self.rows,
        );
    }

    fn span(&mut self, head: Head, body: &SpanBody, name: &str, finished: bool) {
        let (start_ns, duration_ns) = self.clock.span(body.start, body.end);
        let (start_ns, duration_ns, end_ns) = (
            Some(start_ns),
            finished.then_some(duration_ns),
            finished.then(|| start_ns.saturating_add(duration_ns)),
        );
        let (thread, step) = (Some(body.thread.into()), known(body.step));
        let flags = name_flag(head) | if finished { 0 } else { flags::UNFINISHED };
        let (kind, name) = match head.kind() {
            SpanKind::Collective => {
                if self.facts.unfinished.contains(&body.start) {
                    return;
                }
                self.facts.unfinished.extend((!finished).then_some(body.start));
                let (backend, op) = operation(name);
                let timing = "host";
                self.push_detail(
                    start_ns,
                    &CollectiveRow {
                        start_ns,
                        duration_ns,
                        op,
                        timing,
                        backend,
                        thread,
                        step,
                        flags,
                        ..Default::default()
                    },
                );
                (SummaryKind::Collective, op)
            }
            kind => {
                let (domain, source) = (self.term(body.domain), Some(head.source().as_str()));
                let domain = domain.as_deref();
                let row = RangeRow {
                    start_ns,
                    duration_ns,
                    name,
                    thread,
                    source,
                    domain,
                    step,
                    flags,
                    ..Default::default()
                };
                self.push_detail(start_ns, &RangeRow { kind: kind.as_str(), ..row });
                match kind {
                    // It is no progress: any thread that polls in Python causes some.
                    SpanKind::Gc => {
                        return self.windows.of(end_ns).add(Sample::of(SummaryKind::Gc, name, duration_ns));
                    }
                    SpanKind::User => (SummaryKind::Range, name),
                    _ => (SummaryKind::of_range(kind.as_str()), name),
                }
            }
        };
        self.account(end_ns).0.add(Sample::of(kind, name, duration_ns));
    }

    /// A collective that its process ended in.
    pub fn add_unfinished(&mut self, open: &OpenSpan) {
        let name = self.name(open.head, &open.inline);
        match operations::in_slot(open) {
            Some(body) => self.operation(open.head.source(), &body, &name),
            None => self.span(open.head, &open.body, &name, false),
        }
    }

    pub fn add_pending(&mut self, time_ns: i64, open: &OpenSpan) {
        let name = self.name(open.head, &open.inline);
        if let Some(body) = operations::in_slot(open) {
            return self.pending_operation(time_ns, &body, &name);
        }
        let op = (open.head.kind() == SpanKind::Collective).then(|| operation(&name).1);
        let is_cut = open.head.inline_bytes() > open.inline.len();
        self.rows.push(&PendingRow {
            time_ns,
            start_ns: Some(self.clock.at(open.body.start).wall_ns),
            kind: open.head.kind().as_str(),
            name: op.unwrap_or(&name),
            thread: Some(open.body.thread.into()),
            op,
            step: known(open.body.step),
            flags: name_flag(open.head) | if is_cut { flags::NAME_CUT } else { 0 },
            ..PendingRow::default()
        });
    }
}
