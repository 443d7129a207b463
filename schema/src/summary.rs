//! Totals by name over one window: the rows of `summaries`.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};

use crate::classify::{self, Category, OTHER};
use crate::histogram::Histogram;
use crate::intervals::{CLASSES, DeviceTime};
use crate::recent::Recent;
use crate::{Rows, SummaryRow};

const MAX_NAMES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SummaryKind {
    Kernel,
    Copy,
    Call,
    Range,
    Data,
    Optimizer,
    Collective,
    Gc,
    Compile,
    Checkpoint,
}

impl SummaryKind {
    /// For a `kind` of `ranges`.
    pub fn of_range(kind: &str) -> Self {
        [Self::Data, Self::Optimizer, Self::Gc, Self::Compile, Self::Checkpoint]
            .into_iter()
            .find(|own| own.as_str() == kind)
            .unwrap_or(Self::Range)
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Copy => "copy",
            Self::Call => "call",
            Self::Range => "range",
            Self::Data => "data",
            Self::Optimizer => "optimizer",
            Self::Collective => "collective",
            Self::Gc => "gc",
            Self::Compile => "compile",
            Self::Checkpoint => "checkpoint",
        }
    }

    /// The kinds whose names a program can multiply. The others are few, and faults are found by them.
    fn is_capped(self) -> bool {
        matches!(self, Self::Kernel | Self::Range)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    pub kind: SummaryKind,
    pub name: &'a str,
    pub device: Option<i32>,
    pub comm: Option<&'a str>,
    /// `None` for an event that is counted but has no usable time.
    pub duration_ns: Option<i64>,
    pub bytes: Option<i64>,
}

impl<'a> Sample<'a> {
    /// One with no device, communicator or size.
    #[inline]
    pub fn of(kind: SummaryKind, name: &'a str, duration_ns: Option<i64>) -> Self {
        Self { kind, name, device: None, comm: None, duration_ns, bytes: None }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Totals {
    kind: SummaryKind,
    name: String,
    device: Option<i32>,
    comm: Option<String>,
    count: i64,
    total_ns: i64,
    extremes: Option<(i64, i64)>,
    bytes: Option<i64>,
    histogram: Histogram,
}

/// What sets one row of a window apart from the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key<'a> {
    kind: SummaryKind,
    device: Option<i32>,
    name: &'a str,
    comm: Option<&'a str>,
}

impl Totals {
    #[inline]
    fn key(&self) -> Key<'_> {
        Key { kind: self.kind, device: self.device, name: &self.name, comm: self.comm.as_deref() }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Window {
    start_ns: i64,
    steps: Option<(i64, i64)>,
    totals: Vec<Totals>,
    covered: BTreeMap<i32, [i64; CLASSES.len()]>,
    #[serde(skip)]
    index: HashTable<usize>,
    #[serde(skip)]
    recent: Recent,
}

fn hash(key: Key<'_>) -> u64 {
    FixedState::default().hash_one(key)
}

impl Window {
    const SHORTEST_NS: i64 = 5_000_000_000;
    pub const LONGEST_NS: i64 = 10_000_000_000;

    pub fn starting_at(start_ns: i64) -> Self {
        Self { start_ns, ..Self::default() }
    }

    /// Whether a step that ends then closes this window.
    pub fn closes_with_step_at(&self, end_ns: i64) -> bool {
        end_ns.saturating_sub(self.start_ns) >= Self::SHORTEST_NS
    }

    /// When this window closes if no step's end does it first.
    pub fn deadline_ns(&self) -> i64 {
        self.start_ns.saturating_add(Self::LONGEST_NS)
    }

    pub fn add_step(&mut self, step: i64) {
        self.steps = Some(self.steps.map_or((step, step), |(first, last)| (first.min(step), last.max(step))));
    }

    #[inline]
    pub fn add(&mut self, sample: Sample<'_>) {
        let Sample { kind, name, device, comm, .. } = sample;
        let key = Key { kind, device, name, comm };
        let mut at = *self.recent.guess(name) as usize;
        if !self.totals.get(at).is_some_and(|guessed| guessed.key() == key) {
            let plain = (kind == SummaryKind::Range).then(|| classify::without_numbers(name));
            at = self.position_of(Key { name: plain.as_deref().unwrap_or(name), ..key });
            *self.recent.guess(name) = at as u32;
        }
        let totals = &mut self.totals[at];
        totals.count += 1;
        if let Some(bytes) = sample.bytes {
            totals.bytes = Some(totals.bytes.unwrap_or(0).saturating_add(bytes));
        }
        if let Some(duration) = sample.duration_ns.filter(|&duration| duration >= 0) {
            totals.total_ns = totals.total_ns.saturating_add(duration);
            let (min, max) = totals.extremes.unwrap_or((duration, duration));
            totals.extremes = Some((min.min(duration), max.max(duration)));
            totals.histogram.add(duration as u64);
        }
    }

    /// Counts a kernel, or with no category a copy, towards the split of its device's time.
    pub fn cover(
        &mut self,
        seen: &mut DeviceTime,
        device: i32,
        category: Option<Category>,
        start: i64,
        end: i64,
    ) {
        let added = seen.add(device, category, start, end);
        for (total, added) in self.covered.entry(device).or_default().iter_mut().zip(added) {
            *total = total.saturating_add(added);
        }
    }

    fn position_of(&mut self, key: Key<'_>) -> usize {
        let Key { kind, device, name, comm } = key;
        let totals = &self.totals;
        let hash_at = |&at: &usize| hash(totals[at].key());
        // This also rebuilds the index of a window that was read back from a checkpoint.
        for at in self.index.len()..totals.len() {
            self.index.insert_unique(hash_at(&at), at, hash_at);
        }
        let same = |&at: &usize| totals[at].key() == key;
        if let Some(&at) = self.index.find(hash(key), same) {
            return at;
        }
        let cap = if kind.is_capped() { MAX_NAMES } else { 2 * MAX_NAMES };
        if totals.len() >= cap && name != OTHER {
            return self.position_of(Key { name: OTHER, comm: None, ..key });
        }
        self.totals.push(Totals {
            kind,
            name: name.into(),
            device,
            comm: comm.map(Into::into),
            count: 0,
            total_ns: 0,
            extremes: None,
            bytes: None,
            histogram: Histogram::default(),
        });
        self.totals.len() - 1
    }

    pub fn close(mut self, end_ns: i64, rows: &mut Rows) {
        // Windows with the same names then send the same dictionary, which the aggregator reads only once.
        self.totals
            .sort_by(|one, other| (one.kind.as_str(), &one.name).cmp(&(other.kind.as_str(), &other.name)));
        let window = SummaryRow {
            start_ns: self.start_ns,
            duration_ns: end_ns.saturating_sub(self.start_ns),
            first_step: self.steps.map(|(first, _)| first),
            last_step: self.steps.map(|(_, last)| last),
            ..SummaryRow::default()
        };
        for totals in &self.totals {
            let percentile = |percent| {
                let (min, max) = totals.extremes?;
                Some((totals.histogram.percentile(percent)? as i64).max(min).min(max))
            };
            rows.push(&SummaryRow {
                kind: totals.kind.as_str(),
                name: &totals.name,
                device: totals.device,
                comm: totals.comm.as_deref(),
                count: Some(totals.count),
                total_ns: totals.extremes.map(|_| totals.total_ns),
                min_ns: totals.extremes.map(|(min, _)| min),
                p50_ns: percentile(50),
                p90_ns: percentile(90),
                p99_ns: percentile(99),
                max_ns: totals.extremes.map(|(_, max)| max),
                bytes: totals.bytes,
                ..window
            });
        }
        for (&device, covered) in &self.covered {
            for (name, &total) in CLASSES.iter().zip(covered) {
                rows.push(&SummaryRow {
                    kind: "device",
                    name,
                    device: Some(device),
                    total_ns: Some(total),
                    ..window
                });
            }
        }
    }
}
