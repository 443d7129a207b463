//! Seals what a ring has gained into the next batch. The owner and a recoverer run the same code.
//!
//! For batch N the owner writes checkpoint N, then spools the batch, then sets the ring's `sealed`
//! to N, and only then frees chunks or sends. Whenever it dies, the ring and the spool agree on one
//! checkpoint from which nothing is lost or doubled. A process that has exited can get a batch more,
//! for what its exit handlers recorded.

mod orders;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use arrow_array::RecordBatch;
use gputrace_proto::{Batch, CodeObject, TableRows, Trigger, reason};
use gputrace_schema::{GapRow, HeartbeatRow, ProcessRow, Rows, Table, accounting, ipc};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::detail::{Detail, Mark, Shelf, Tables};
use super::sampler::Sampler;
use super::translate::{Caches, Facts, Translator};
use super::triggers::Triggers;
use super::windows::Windows;
use crate::clock::{Clock, Moment, Ticker, wall_ns};
use crate::loss::{Loss, Source};
use crate::manifest::{End, Manifest, json_object};
use crate::obituary;
use crate::ring::Ring;
use crate::ring::chunks::Cursor;
use crate::ring::record::{self, Record, SpanKind};
use crate::ring::slots::OpenSpan;

const MAX_PENDING: usize = 128;
/// By how much the checkpoint may grow once its size has been taken.
const LATE_GROWTH_BYTES: usize = 96;
/// Beyond the time that it takes to notice a stall, for an order to come back.
const HOLD_NS: i64 = 60_000_000_000;

/// The checkpoint. It is part of the ring's format.
#[derive(Serialize, Deserialize)]
struct State {
    seq: u64,
    rows_sealed: u64,
    revision: i32,
    cursor: Cursor,
    clock: Clock,
    windows: Windows,
    facts: Facts,
    losses_reported: BTreeMap<(usize, usize), u64>,
    sealed_ns: i64,
    detail: Detail,
    triggers: Triggers,
    last_order: i64,
    ordered_summary: Option<bool>,
    muted_ns: i64,
    is_ending: bool,
}

pub struct Sealer {
    state: State,
    pub shelf: Shelf,
    caches: Caches,
    rows: Rows,
    /// Whether the next batch needs a row of `processes`.
    pub describe: bool,
    /// These go with the next batch.
    pub objects: Vec<CodeObject>,
    /// It reads nothing for a recoverer, whose own stacks are of no interest.
    pub sampler: Sampler,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// The ring is filling.
    Drain,
    Heartbeat,
    Exit(i32),
    /// The owner is dead. Its ticks mean something here only if the host has not restarted since.
    Recovery {
        end: End,
        same_boot: bool,
    },
}

#[derive(Clone)]
pub struct Sealed {
    pub batch: Batch,
    pub time_ns: i64,
}

pub(super) fn gap<'a>(
    time_ns: i64,
    source: &'a str,
    reason: &'a str,
    count: Option<i64>,
    detail: &'a str,
) -> GapRow<'a> {
    GapRow { time_ns, source, reason, count, detail: Some(detail), ..GapRow::default() }
}

impl Sealer {
    pub fn new(ring: &Ring, ticker: Ticker, manifest: &Manifest) -> Self {
        let first = ticker.anchor();
        let clock = Clock::starting_at(ticker, first);
        ring.alive_ticks().store(first.ticks, Relaxed);
        let state = State {
            seq: 0,
            rows_sealed: 0,
            revision: 0,
            cursor: Cursor::default(),
            windows: Windows::starting_at(clock.at(first.ticks).wall_ns),
            clock,
            facts: Facts::default(),
            losses_reported: BTreeMap::new(),
            sealed_ns: manifest.started_ns,
            detail: Detail::full_since(manifest.started_ns, manifest.stall_ns.saturating_add(HOLD_NS)),
            triggers: Triggers::default(),
            last_order: 0,
            ordered_summary: None,
            muted_ns: 0,
            is_ending: false,
        };
        ring.checkpoint().write(0, &postcard::to_stdvec(&state).unwrap_or_default());
        Self::resuming(state)
    }

    /// Goes on from where a dead owner stopped. `spooled` is the last batch in its spool.
    pub fn restore(ring: &Ring, spooled: u64) -> Option<Self> {
        let checkpoint = ring.checkpoint().read(ring.sealed().load(Acquire).max(spooled))?;
        postcard::from_bytes(&checkpoint).ok().map(Self::resuming)
    }

    fn resuming(state: State) -> Self {
        Self {
            state,
            shelf: Shelf::default(),
            caches: Caches::default(),
            rows: Rows::default(),
            describe: true,
            objects: Vec::new(),
            sampler: Sampler::new(&[]),
        }
    }

    pub fn seq(&self) -> u64 {
        self.state.seq
    }

    pub fn has_events(&self) -> bool {
        self.state.facts.events > 0
    }

    pub fn cursor(&self) -> &Cursor {
        &self.state.cursor
    }

    pub fn note_unavailable(&mut self, time_ns: i64, source: &str, detail: &str) {
        self.rows.push(&gap(time_ns, source, "unavailable", None, detail));
    }

    pub fn take_stacks(&mut self, ring: &Ring) {
        self.sampler.take("request", ring.step(), &mut self.rows);
    }

    pub fn seal(&mut self, ring: &Ring, manifest: &Manifest, occasion: Occasion) -> Sealed {
        let end = match occasion {
            Occasion::Drain | Occasion::Heartbeat => None,
            Occasion::Exit(code) => Some(End::Exited(code)),
            Occasion::Recovery { end, .. } => Some(end),
        };
        // In this order, a span that ends meanwhile is never both finished and open.
        let cursor = Cursor::now(ring.chunks());
        let open = if occasion == Occasion::Drain { Vec::new() } else { ring.slots().open_spans() };
        let now = self.read_clock(ring, occasion);
        let described = self.state.facts.as_described();
        let now = self.translate(ring, manifest, &cursor, open.as_slice(), now, end);
        self.state.cursor = cursor;
        self.report_losses(ring, now.wall_ns);
        let is_stalled = occasion != Occasion::Drain && self.heartbeat(ring, manifest, now, &open);
        let trigger = (occasion == Occasion::Heartbeat)
            .then(|| self.trigger(manifest, now.wall_ns, is_stalled))
            .flatten();
        if end.is_some() && ring.exit_code().is_none() {
            for source in &std::mem::take(&mut self.state.facts.buffering_sources) {
                let detail = "The process ended with no goodbye, so what the vendor still buffered is lost.";
                self.rows.push(&gap(now.wall_ns, source, "dropped", None, detail));
            }
        }
        if std::mem::take(&mut self.describe) || end.is_some() || self.state.facts.as_described() != described
        {
            self.describe_process(manifest, now.wall_ns, end, matches!(occasion, Occasion::Recovery { .. }));
        }
        let size = postcard::experimental::serialized_size(&self.state).unwrap_or(usize::MAX);
        if end.is_some() || !ring.checkpoint().fits(size.saturating_add(LATE_GROWTH_BYTES)) {
            self.state.windows.write_all(now.wall_ns, &mut self.rows);
        }

        let step = ring.step().or(self.state.facts.step);
        let (tables, mark) = (std::mem::take(&mut self.rows).finish(), Mark { time_ns: now.wall_ns, step });
        let tables = self.state.detail.sift(tables.collect(), self.state.seq + 1, mark, &mut self.shelf);
        self.state.sealed_ns = now.wall_ns;
        let batch = Batch {
            ending: end.map(End::on_the_wire).unwrap_or_default().into(),
            objects: std::mem::take(&mut self.objects),
            trigger,
            window_ns: if self.state.detail.is_summary() { self.window_ns(manifest) } else { 0 },
            ..Batch::default()
        };
        self.number(ring, batch, tables)
    }

    /// A batch of rows that were held back. Nothing is read from the ring.
    pub fn seal_backlog(&mut self, ring: &Ring) -> Sealed {
        let tables = self.state.detail.take_backlog(&self.shelf).unwrap_or_else(|| {
            let detail = "Some rows that were held for a capture are gone or damaged.";
            self.rows.push(&gap(self.state.sealed_ns, "spool", "dropped", None, detail));
            Vec::new()
        });
        let own = std::mem::take(&mut self.rows).finish();
        self.number(ring, Batch::default(), own.chain(tables).collect())
    }

    fn number(&mut self, ring: &Ring, batch: Batch, tables: Tables) -> Sealed {
        let (tables, rows) = encode(tables);
        self.state.seq += 1;
        self.state.rows_sealed += rows + batch.objects.len() as u64;
        ring.checkpoint().write(self.state.seq, &postcard::to_stdvec(&self.state).unwrap_or_default());
        let State { seq, rows_sealed, sealed_ns, .. } = self.state;
        Sealed { batch: Batch { seq, rows_sealed, tables, ..batch }, time_ns: sealed_ns }
    }

    fn window_ns(&self, manifest: &Manifest) -> i64 {
        self.state.triggers.window_ns(&self.state.facts, manifest.identity.placement.world_size)
    }

    fn trigger(&mut self, manifest: &Manifest, now_ns: i64, is_stalled: bool) -> Option<Trigger> {
        let State { triggers, facts, detail, .. } = &mut self.state;
        let trigger = triggers.at_heartbeat(facts, now_ns, now_ns - manifest.recording_ns, is_stalled);
        let trigger = trigger.filter(|_| detail.is_summary())?;
        if trigger.reason == reason::STALL {
            self.capture_last_moments(manifest, reason::STALL, now_ns);
        }
        Some(trigger)
    }

    /// Now, or when a dead owner was last known to be alive.
    fn read_clock(&mut self, ring: &Ring, occasion: Occasion) -> Moment {
        let clock = &mut self.state.clock;
        let anchor = clock.ticker.anchor();
        if let Occasion::Recovery { same_boot, .. } = occasion {
            if same_boot && !clock.is_calibrated() {
                clock.advance(anchor);
            }
            return clock.at(ring.alive_ticks().load(Relaxed));
        }
        clock.advance(anchor);
        clock.at(anchor.ticks)
    }

    /// Returns `now`, moved on if a dead owner recorded something after it was last seen alive.
    fn translate(
        &mut self,
        ring: &Ring,
        manifest: &Manifest,
        cursor: &Cursor,
        open: &[OpenSpan],
        mut now: Moment,
        end: Option<End>,
    ) -> Moment {
        let State { clock, facts, windows, cursor: before, .. } = &mut self.state;
        windows.roll(now.wall_ns, || step_ends(ring, clock, before, cursor), &mut self.rows);
        if ring.pause_changes().load(Relaxed) != facts.pauses.changes {
            facts.pauses.follow(ring, clock, before, cursor, &mut self.rows);
        }
        let mut translator = Translator {
            ring,
            clock,
            caches: &mut self.caches,
            facts,
            rows: &mut self.rows,
            sampler: &mut self.sampler,
            manifest,
            windows,
            untimed: Default::default(),
        };
        let (mut intact, mut last_ticks) = (true, open.iter().map(|open| open.body.start).max().unwrap_or(0));
        cursor.read_since(before, ring.chunks(), |words| {
            intact &= record::read_all(words, |head, record, inline| {
                if let Record::Span(span) = record {
                    last_ticks = last_ticks.max(span.end);
                }
                translator.add(head, record, inline);
            });
        });
        if last_ticks > 0 && clock.at(last_ticks).monotonic_ns > now.monotonic_ns {
            now = clock.at(last_ticks);
        }

        let mut open: Vec<_> = open.iter().collect();
        open.sort_by_key(|open| (!open.head.kind().is_collective(), open.body.start));
        open.iter().take(MAX_PENDING).for_each(|open| translator.add_pending(now.wall_ns, open));
        let unfinished = open.iter().filter(|open| end.is_some() && open.head.kind().is_collective());
        unfinished.for_each(|open| translator.add_unfinished(open));

        for (source, count) in Source::ALL.into_iter().zip(translator.untimed).filter(|&(_, count)| count > 0)
        {
            let detail = "The vendor gave no times for some device work. The rows are kept, and flagged.";
            self.rows.push(&gap(now.wall_ns, source.as_str(), "untimed", Some(count), detail));
        }
        if !intact {
            self.rows.push(&gap(now.wall_ns, "ring", "dropped", None, "Part of the ring was overwritten."));
        }
        windows.write_settled(now.wall_ns, !facts.buffering_sources.is_empty(), &mut self.rows);
        now
    }

    fn report_losses(&mut self, ring: &Ring, time_ns: i64) {
        for (source, loss) in Source::ALL.into_iter().flat_map(|source| Loss::ALL.map(|loss| (source, loss)))
        {
            let (key, total) = ((source as usize, loss as usize), ring.losses(source, loss).load(Relaxed));
            let count = total.saturating_sub(self.state.losses_reported.get(&key).copied().unwrap_or(0));
            if count > 0 {
                self.state.losses_reported.insert(key, total);
                self.rows.push(&gap(time_ns, source.as_str(), "dropped", Some(count as i64), loss.detail()));
            }
        }
    }

    /// Returns whether the process has stalled.
    fn heartbeat(&mut self, ring: &Ring, manifest: &Manifest, now: Moment, open: &[OpenSpan]) -> bool {
        let Facts { events, progress_ns, .. } = self.state.facts;
        // A wait that has just begun is no hang, however long the data took to load before it.
        let is_wait = |open: &&OpenSpan| open.head.kind().is_collective() || open.head.is(SpanKind::Call);
        let first_wait = open.iter().filter(is_wait).map(|open| open.body.start).min();
        let wait_ns = first_wait.map_or(i64::MIN, |ticks| self.state.clock.at(ticks).wall_ns);
        let since_ns = progress_ns.unwrap_or(manifest.recording_ns).max(wait_ns);
        let quiet_ns = now.wall_ns.saturating_sub(since_ns);
        // With its device's work unseen, a process may be busy and show nothing.
        let Facts { muted, is_on_nvidia, .. } = self.state.facts;
        let lacks_cupti = is_on_nvidia && crate::config().is_some_and(|config| !config.wanted.cupti);
        let is_blind = (muted.kernels || lacks_cupti) && muted.calls && open.is_empty();
        let is_stalled = quiet_ns >= manifest.stall_ns && !is_blind;
        if is_stalled {
            self.sampler.follow_stall(since_ns, quiet_ns, ring.step(), &mut self.rows);
        }
        self.rows.push(&HeartbeatRow {
            time_ns: now.wall_ns,
            monotonic_ns: Some(now.monotonic_ns),
            progress_ns,
            stalled: Some(is_stalled),
            events: Some(events),
            open: Some(open.len() as i32),
            step: ring.step(),
            attrs: None,
        });
        is_stalled
    }

    fn describe_process(&mut self, manifest: &Manifest, time_ns: i64, end: Option<End>, is_recovery: bool) {
        let mut versions = self.state.facts.versions.clone();
        versions.insert("gputrace".into(), env!("CARGO_PKG_VERSION").into());
        let versions = json_object(&versions);
        let raised = self.state.facts.raised.as_ref();
        let attrs = [
            // Its last sign of life may be long before its death, if it was stopped.
            ("found_dead_ns", is_recovery.then(|| json!(wall_ns()))),
            ("killer_pid", is_recovery.then(|| obituary::killer(manifest)).flatten().map(|pid| json!(pid))),
            ("raised", raised.map(|raised| json!(raised.error))),
            ("raised_ns", raised.map(|raised| json!(raised.time_ns))),
        ];
        let attrs = Map::from_iter(attrs.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
        self.rows.push(&ProcessRow {
            versions: versions.as_deref(),
            attrs: (!attrs.is_empty()).then(|| Value::Object(attrs).to_string()).as_deref(),
            ..manifest.row(time_ns, self.state.revision, end)
        });
        self.state.revision += 1;
    }
}

fn step_ends(ring: &Ring, clock: &Clock, before: &Cursor, after: &Cursor) -> Vec<i64> {
    let mut ends = Vec::new();
    after.read_since(before, ring.chunks(), |words| {
        record::read_all(words, |_, record, _| {
            if let Record::Step(step) = record {
                let (start_ns, duration_ns) = clock.span(step.start, step.end);
                ends.push(start_ns.saturating_add(duration_ns));
            }
        });
    });
    ends
}

pub(super) fn table_rows(table: Table, rows: &RecordBatch) -> Option<TableRows> {
    Some(TableRows { table: table.name().into(), rows: ipc::encode(rows).ok()?.into() })
}

/// A table that cannot be encoded still counts as sealed, so the aggregator reports it as lost.
fn encode(tables: Tables) -> (Vec<TableRows>, u64) {
    let weights = tables.iter().map(|(table, rows)| accounting::weight(*table, rows));
    let frames = tables.iter().filter_map(|(table, rows)| table_rows(*table, rows));
    (frames.collect(), weights.fold(0, u64::saturating_add))
}

/// The batch that closes a process whose ring, and so whose numbering, is gone.
pub fn closing_without_ring(manifest: &Manifest, time_ns: i64, rows_sealed: u64, end: End) -> Sealed {
    let mut rows = Rows::default();
    rows.push(&manifest.row(time_ns, i32::MAX, Some(end)));
    let detail = "The process's ring did not outlive it, so its last 2 s and its open summaries are lost.";
    rows.push(&gap(time_ns, "ring", "dropped", None, detail));
    Sealed {
        batch: Batch {
            seq: 0,
            rows_sealed,
            tables: encode(rows.finish().collect()).0,
            ending: end.on_the_wire().into(),
            ..Batch::default()
        },
        time_ns,
    }
}
