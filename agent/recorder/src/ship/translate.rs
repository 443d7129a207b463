//! Turns a ring's records into rows and summary samples.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::HashMap;
use gputrace_schema::classify::{self, Category};
use gputrace_schema::{
    CallRow, CollectiveRow, CopyRow, DeviceRow, DeviceTime, KernelRow, PendingRow, RangeRow, Row, Rows,
    Sample, StepRow, SummaryKind, Window, flags,
};
use serde::{Deserialize, Serialize};

use super::seal::gap;
use super::windows::Windows;
use crate::clock::Clock;
use crate::loss::Source;
use crate::ring::Ring;
use crate::ring::names::{self, NameId};
use crate::ring::record::{
    Activity, CallBody, CopyBody, Head, KernelBody, Note, Record, SpanBody, SpanKind, known,
};
use crate::ring::slots::OpenSpan;

/// What the records have said of the process so far.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    pub events: i64,
    pub progress_ns: Option<i64>,
    pub versions: BTreeMap<String, String>,
    pub buffering_sources: BTreeSet<String>,
    /// Collectives already written as unfinished, by their start. One may yet end while the process exits.
    unfinished: BTreeSet<u64>,
}

/// What is worth keeping between batches, and can be rebuilt.
#[derive(Default)]
pub struct Caches {
    names: HashMap<NameId, Rc<str>>,
    categories: HashMap<NameId, Category>,
    device_time: DeviceTime,
}

pub struct Translator<'a> {
    pub ring: &'a Ring,
    pub clock: &'a Clock,
    pub caches: &'a mut Caches,
    pub facts: &'a mut Facts,
    pub rows: &'a mut Rows,
    pub detail: bool,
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

impl Activity {
    fn has(&self, wanted: i32) -> bool {
        self.flags as i32 & wanted != 0
    }

    fn start(&self) -> Option<i64> {
        (!self.has(flags::UNTIMED)).then_some(self.start_ns)
    }

    fn duration(&self) -> Option<i64> {
        (!self.has(flags::UNTIMED | flags::UNFINISHED)).then(|| self.end_ns.saturating_sub(self.start_ns))
    }

    fn usable_duration(&self) -> Option<i64> {
        self.duration().filter(|&duration| duration >= 0 && !self.has(flags::NO_USABLE_TIME))
    }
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

    fn push_detail<'r>(&mut self, row: &impl Row<'r>) {
        if self.detail {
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
            Record::Note(body) => self.note(head.source(), self.clock.at(body.ticks).wall_ns, &name),
            Record::Step(body) => {
                let (start_ns, duration_ns) = self.clock.span(body.start, body.end);
                self.rows.push(&StepRow {
                    start_ns,
                    duration_ns,
                    source: &name,
                    step: body.step,
                    ..StepRow::default()
                });
                self.account(Some(start_ns.saturating_add(duration_ns))).0.add_step(body.step);
            }
        }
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
                self.push_detail(&CollectiveRow {
                    start_ns,
                    duration_ns,
                    op,
                    timing,
                    backend,
                    thread,
                    step,
                    flags,
                    ..Default::default()
                });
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
                self.push_detail(&RangeRow { kind: kind.as_str(), ..row });
                match kind {
                    SpanKind::Data => (SummaryKind::Data, name),
                    SpanKind::Optimizer => (SummaryKind::Optimizer, name),
                    _ => (SummaryKind::Range, name),
                }
            }
        };
        self.account(end_ns).0.add(Sample { kind, name, device: None, duration_ns, bytes: None });
    }

    /// A collective that its process ended in.
    pub fn add_unfinished(&mut self, open: &OpenSpan) {
        let name = self.name(open.head, &open.inline);
        self.span(open.head, &open.body, &name, false);
    }

    pub fn add_pending(&mut self, time_ns: i64, open: &OpenSpan) {
        let name = self.name(open.head, &open.inline);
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

    /// A kernel, or with no category a copy.
    fn device_work(
        &mut self,
        source: Source,
        activity: &Activity,
        category: Option<Category>,
        sample: Sample<'_>,
    ) {
        self.untimed[source as usize] += i64::from(activity.has(flags::UNTIMED));
        let (window, device_time) = self.account(sample.duration_ns.map(|_| activity.end_ns));
        window.add(sample);
        if let (Some(device), Some(_)) = (sample.device, sample.duration_ns) {
            window.cover(device_time, device, category, activity.start_ns, activity.end_ns);
        }
    }

    fn kernel(&mut self, head: Head, body: &KernelBody, name: &str) {
        let KernelBody { activity, queue, grid, block, .. } = body;
        let category = match head.name() {
            Some(id) => *self.caches.categories.entry(id).or_insert_with(|| classify::kernel_category(name)),
            None => classify::kernel_category(name),
        };
        let ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]) = (grid.map(Some), block.map(Some));
        let device = Some(queue.device);
        self.push_detail(&KernelRow {
            start_ns: activity.start(),
            duration_ns: activity.duration(),
            name,
            category: category.as_str(),
            device,
            stream: Some(queue.stream.into()),
            correlation: known(activity.correlation),
            grid_x,
            grid_y,
            grid_z,
            block_x,
            block_y,
            block_z,
            registers: Some(body.registers),
            shared_bytes: Some(body.shared_bytes),
            graph: known(queue.graph),
            step: known(activity.step),
            flags: activity.flags as i32 | name_flag(head),
            ..KernelRow::default()
        });
        let sample = Sample {
            kind: SummaryKind::Kernel,
            name,
            device,
            duration_ns: activity.usable_duration(),
            bytes: None,
        };
        self.device_work(head.source(), activity, Some(category), sample);
    }

    fn copy(&mut self, head: Head, body: &CopyBody, kind: &str) {
        let CopyBody { activity, queue, .. } = body;
        let (device, bytes) = (Some(queue.device), Some(body.bytes));
        self.push_detail(&CopyRow {
            start_ns: activity.start(),
            duration_ns: activity.duration(),
            kind,
            bytes,
            device,
            peer_device: known(body.peer_device).map(|device| device as i32),
            stream: Some(queue.stream.into()),
            correlation: known(activity.correlation),
            graph: known(queue.graph),
            step: known(activity.step),
            flags: activity.flags as i32,
            attrs: None,
        });
        let sample = Sample {
            kind: SummaryKind::Copy,
            name: kind,
            device,
            duration_ns: activity.usable_duration(),
            bytes,
        };
        self.device_work(head.source(), activity, None, sample);
    }

    fn call(&mut self, head: Head, body: &CallBody, kernel: &str) {
        let (activity, function) = (&body.activity, self.term(body.function as u32));
        let name = function.as_deref().unwrap_or_default();
        self.push_detail(&CallRow {
            start_ns: activity.start(),
            duration_ns: activity.duration(),
            name,
            thread: Some(body.thread.into()),
            correlation: known(activity.correlation),
            result: Some(body.result),
            kernel: Some(kernel).filter(|kernel| !kernel.is_empty()),
            step: known(activity.step),
            flags: activity.flags as i32 | name_flag(head),
            ..CallRow::default()
        });
        let duration_ns = activity.usable_duration();
        let sample = Sample { kind: SummaryKind::Call, name, device: None, duration_ns, bytes: None };
        self.account(duration_ns.map(|_| activity.end_ns)).0.add(sample);
    }

    fn note(&mut self, source: Source, time_ns: i64, json: &str) {
        let source = source.as_str();
        match serde_json::from_str(json) {
            Ok(Note::Version { library, version }) => drop(self.facts.versions.insert(library, version)),
            Ok(Note::Buffering) => drop(self.facts.buffering_sources.insert(source.into())),
            Ok(Note::Unavailable(why)) => self.rows.push(&gap(time_ns, source, "unavailable", None, &why)),
            Ok(Note::Device(device)) => self.rows.push(&DeviceRow {
                time_ns,
                device: device.index,
                vendor: Some(&device.vendor),
                name: device.name.as_deref(),
                uuid: device.uuid.as_deref(),
                memory_bytes: Some(device.memory_bytes),
                architecture: Some(&device.architecture),
                compute_units: Some(device.compute_units),
                ..DeviceRow::default()
            }),
            Err(_) => self.rows.push(&gap(
                time_ns,
                source,
                "dropped",
                Some(1),
                "A note in the ring could not be read.",
            )),
        }
    }
}
