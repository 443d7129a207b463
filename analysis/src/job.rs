//! One attempt of a job, as the analyses see it. Times are on each rank's own clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gputrace_schema::JobName;
use uuid::Uuid;

use crate::cover::Cover;
use crate::memory::Heap;
use crate::memory::events::Events;

/// An index into `Job::names`.
pub type Name = u32;

pub struct Job {
    pub store: String,
    pub name: JobName,
    pub attempt: i32,
    pub attempts: usize,
    pub world_size: Option<i32>,
    /// By rank. Where no process has one, all but the helpers.
    pub ranks: Vec<Rank>,
    pub other_processes: usize,
    pub names: Vec<Arc<str>>,
    pub comms: Vec<Comm>,
    pub shapes: Vec<Shape>,
    pub gaps: Vec<Gap>,
    /// Each with its innermost frame first.
    pub stacks: BTreeMap<i64, Vec<Frame>>,
    /// By step, as the lowest rank that tells has it.
    pub batches: foldhash::HashMap<i32, Batch>,
    /// The share of per-event rows that was read, if there were too many for all.
    pub detail_share: Option<f64>,
    /// False if the steps that were asked for end before the job does.
    pub includes_end: bool,
    /// Whether some operations are open only by inference, and so are not in `pending`.
    pub infers_open: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Batch {
    pub phase: Option<Name>,
    pub size: Option<i64>,
    pub tokens: Option<i64>,
}

pub struct Comm {
    pub name: String,
    pub description: Option<String>,
    pub size: Option<usize>,
    pub members: Option<Vec<i32>>,
}

/// A kernel with one grid, which is taken to be one amount of work.
pub struct Shape {
    pub name: Name,
    pub is_compute: bool,
    pub count: i64,
    pub total_ns: i64,
    /// For a grid too rare to have a mean of its own: its blocks, at its kernel's time for one.
    pub estimate_ns: Option<f64>,
}

pub struct Gap {
    pub rank: Option<i32>,
    pub source: String,
    pub reason: String,
    pub count: Option<i64>,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum End {
    #[default]
    NotYet,
    Exit(i32),
    Signal(i32),
    /// With no goodbye, and nobody saw how.
    Lost,
    /// An import, which does not tell.
    Trace,
    /// An import that shows the operations in flight when it was taken.
    Dump,
}

#[derive(Default)]
pub struct Rank {
    pub process: Uuid,
    pub rank: Option<i32>,
    pub pid: Option<i32>,
    pub host: Option<String>,
    pub node: Option<String>,
    pub end: End,
    pub alive_ns: i64,
    /// When a survivor found it dead.
    pub found_dead_ns: Option<i64>,
    /// The process under the agent that sent it SIGKILL.
    pub killer_pid: Option<i32>,
    /// Another process killed it, along with or after all other ranks.
    pub was_dismissed: bool,
    /// An exception of its own that it has not got over, with its time. Its engine may have kept it alive.
    pub raised: Option<(i64, String)>,
    pub devices: BTreeMap<i32, Device>,
    pub steps: Vec<Step>,
    pub step_source: Option<&'static str>,
    /// Each by start.
    pub work: Vec<Work>,
    pub operations: Vec<Operation>,
    /// Its first operations were not read, so counting them tells nothing.
    pub is_cut: bool,
    pub doing: [Cover; Doing::ALL.len()],
    pub has_launched: bool,
    /// By communicator: the last operation that a dump says was finished.
    pub completed: BTreeMap<u32, i64>,
    /// Where its first unfinished operation was called.
    pub code: Option<String>,
    pub pulse: Option<Pulse>,
    pub windows: Vec<Window>,
    /// In summary mode, the stretch of time that its per-event rows are of.
    pub captured: Option<std::ops::RangeInclusive<i64>>,
    /// By time.
    pub readings: Vec<Reading>,
    /// Devices that it is known to use, though their work was not timed or not read.
    pub other_use: BTreeSet<i32>,
    pub device_code: DeviceCode,
    /// Its main thread's, since its last progress. The first is Python's, where it has one.
    pub stack: Option<i64>,
    pub native_stack: Option<i64>,
    pub heaps: Vec<Heap>,
    /// Only where memory was asked for in full.
    pub memory_events: Option<Events>,
}

pub struct Frame {
    pub function: String,
    pub file: String,
    pub line: Option<i32>,
    pub address: Option<i64>,
}

/// From `metrics`.
pub struct Reading {
    pub time_ns: i64,
    pub value: i64,
    pub name: Name,
    pub link: Option<Name>,
    pub device: Option<i32>,
}

#[derive(Default)]
pub struct DeviceCode {
    /// By hash.
    pub archs: BTreeMap<Name, Name>,
    /// Kernels, each with a hash that it ran from.
    pub ran: foldhash::HashSet<(Name, Name)>,
    pub compiled: Vec<Compiled>,
}

/// PTX that the driver had to compile.
pub struct Compiled {
    pub time_ns: i64,
    pub duration_ns: i64,
    pub sha256: Name,
    pub device_arch: String,
    pub cubin_archs: Option<String>,
}

pub struct Device {
    pub is_nvidia: bool,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub memory_bytes: Option<i64>,
}

#[derive(Clone, Copy)]
pub struct Step {
    pub number: i32,
    pub start_ns: i64,
    pub end_ns: i64,
    /// The end of the device work that it launched, which may be long after its own.
    pub drained_ns: i64,
}

/// A kernel or copy with a usable time.
#[derive(Clone, Copy)]
pub struct Work {
    pub start_ns: i64,
    pub end_ns: i64,
    /// An index into `Job::shapes`; 0 for a copy.
    pub shape: u32,
    pub device: i16,
    pub class: Class,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Compute,
    Communication,
    Copy,
}

/// An `Option` of a number that is never negative, in half the room. There are millions of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Known<T>(T);

impl<T: Copy + PartialOrd + From<i8>> Known<T> {
    pub fn new(value: Option<T>) -> Self {
        Self(value.filter(|&value| value >= 0.into()).unwrap_or((-1).into()))
    }

    pub fn get(self) -> Option<T> {
        (self.0 >= 0.into()).then_some(self.0)
    }
}

/// One rank's part in a collective, send or receive, over the time in which it may wait for peers.
#[derive(Clone, Copy)]
pub struct Operation {
    pub start_ns: i64,
    pub duration_ns: Known<i64>,
    pub seq: Known<i64>,
    pub bytes: Known<i64>,
    pub op: Name,
    pub dtype: Known<i32>,
    /// An index into `Job::comms`.
    pub comm: Known<i32>,
    pub peer: Known<i32>,
    pub step: Known<i32>,
    pub pattern: Pattern,
    pub on_device: bool,
    pub is_open: bool,
    /// A dump says that the device has reached it. Many never say.
    pub has_started: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pattern {
    /// Nobody finishes before everybody has begun.
    Together,
    /// Some may: a broadcast's root, for one.
    Loose,
    Send,
    Receive,
}

/// What a host thread was in, most telling first.
#[derive(Clone, Copy)]
pub enum Doing {
    Data,
    Gc,
    Compile,
    Checkpoint,
    Collective,
    Allocating,
    Synchronizing,
    Launching,
    Optimizer,
    Operators,
}

/// From the last heartbeat.
#[derive(Default)]
pub struct Pulse {
    pub time_ns: i64,
    pub progress_ns: Option<i64>,
    pub is_stalled: bool,
    /// The last heartbeat that said so.
    pub stalled_ns: Option<i64>,
    /// The newest range that was open.
    pub range: Option<(i64, String)>,
    /// The newest call that was waiting for the device.
    pub call: Option<(i64, String)>,
}

/// From `summaries`.
#[derive(Default)]
pub struct Window {
    pub start_ns: i64,
    pub duration_ns: i64,
    pub steps: Option<(i64, i64)>,
    /// By `Doing`.
    pub causes_ns: [i64; Doing::CAUSES],
    pub collective_ns: i64,
    /// Sends and receives aside.
    pub longest_collective_ns: i64,
    /// Likewise, by the name of their group.
    pub groups: Vec<(Option<Name>, f32)>,
    /// Sends and receives: their number, their time and their groups.
    pub pairwise: i64,
    pub pairwise_ns: i64,
    pub pairwise_in: Vec<Name>,
    /// By device: the time covered by compute, by communication, by either, and by anything.
    pub covered_ns: BTreeMap<i32, [i64; 4]>,
    /// Kernels by shape, which here is only their name: how many, and their total time.
    pub kernels: Vec<(u32, f32, f32)>,
}

impl Job {
    pub fn text(&self, name: Name) -> &str {
        &self.names[name as usize]
    }

    pub fn comm(&self, operation: &Operation) -> Option<&Comm> {
        Some(&self.comms[operation.comm.get()? as usize])
    }

    /// When any rank was last heard from.
    pub fn alive_ns(&self) -> i64 {
        self.ranks.iter().map(|rank| rank.alive_ns).max().unwrap_or(0)
    }

    pub fn is_running(&self) -> bool {
        self.ranks.iter().any(|rank| rank.end == End::NotYet)
    }

    pub fn index_of(&self, rank: i32) -> Option<usize> {
        self.ranks.binary_search_by_key(&Some(rank), |found| found.rank).ok()
    }

    /// The ranks at these indexes.
    pub fn numbers(&self, indexes: impl IntoIterator<Item = usize>) -> Vec<i32> {
        let mut numbers: Vec<_> = indexes.into_iter().filter_map(|index| self.ranks[index].rank).collect();
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }
}

impl Comm {
    pub fn label(&self) -> String {
        self.description
            .as_ref()
            .map_or_else(|| self.name.clone(), |description| format!("{} ({description})", self.name))
    }
}

impl Shape {
    pub fn mean_ns(&self) -> f64 {
        self.estimate_ns.unwrap_or(self.total_ns as f64 / self.count.max(1) as f64)
    }
}

impl End {
    pub fn is_import(self) -> bool {
        matches!(self, Self::Trace | Self::Dump)
    }
}

impl Rank {
    pub fn ended_well(&self) -> bool {
        self.end == End::Exit(0) && self.raised.is_none()
    }

    pub fn step_index(&self, number: i32) -> Option<usize> {
        let guess = usize::try_from(number.checked_sub(self.steps.first()?.number)?).ok()?;
        match self.steps.get(guess) {
            Some(step) if step.number == number => Some(guess),
            _ => self.steps.binary_search_by_key(&number, |step| step.number).ok(),
        }
    }

    /// Whether its totals are to be taken from `windows`.
    pub fn is_summarised(&self) -> bool {
        self.work.is_empty() || (self.captured.is_some() && !self.windows.is_empty())
    }

    /// Having a device does not tell: a job on the CPU may have asked how many there are.
    pub fn works_on_a_device(&self) -> bool {
        let has_only_summaries =
            self.operations.is_empty() && self.windows.iter().any(|window| window.collective_ns > 0);
        self.has_launched
            || self.operations.iter().any(|operation| operation.on_device)
            || (has_only_summaries && !self.devices.is_empty())
    }

    /// Whether its per-event rows go on to its last progress.
    pub fn has_last_events(&self) -> bool {
        let progress_ns = self.pulse.as_ref().and_then(|pulse| pulse.progress_ns);
        self.captured
            .as_ref()
            .is_none_or(|stretch| progress_ns.is_some_and(|time_ns| stretch.contains(&time_ns)))
    }

    pub fn median_step_ns(&self) -> Option<i64> {
        crate::stats::median(self.steps.iter().map(|step| (step.end_ns - step.start_ns) as f64))
            .map(|ns| ns as i64)
    }

    /// A rank often sees all of its node's, and is to bring suspicion only on those that it uses.
    pub fn devices_in_use(&self) -> impl Iterator<Item = (i32, &Device)> {
        let summarised = self.windows.iter().flat_map(|window| window.covered_ns.keys().copied());
        let mut used: BTreeSet<_> =
            self.work.iter().rev().take(4096).map(|work| work.device.into()).chain(summarised).collect();
        if used.is_empty() {
            used.extend(self.heaps.iter().filter_map(|heap| heap.key.device).chain(self.other_use.clone()));
        }
        self.devices
            .iter()
            .filter(move |(index, _)| self.devices.len() == 1 || used.contains(index))
            .map(|(&index, device)| (index, device))
    }
}

impl Work {
    pub fn span(&self) -> (i64, i64) {
        (self.start_ns, self.end_ns)
    }
}

impl Operation {
    pub fn span(&self) -> Option<(i64, i64)> {
        Some((self.start_ns, self.start_ns + self.duration_ns.get()?))
    }

    pub fn is_untimed(&self) -> bool {
        self.duration_ns.get().is_none() && !self.is_open
    }

    pub fn is_pairwise(&self) -> bool {
        matches!(self.pattern, Pattern::Send | Pattern::Receive)
    }
}

impl Pattern {
    pub fn of(op: &str) -> Self {
        match op {
            "all_reduce" | "all_gather" | "reduce_scatter" | "barrier" => Self::Together,
            "send" => Self::Send,
            "recv" => Self::Receive,
            _ => Self::Loose,
        }
    }
}

impl Doing {
    /// What a rank's host may be held up by. They come first in `ALL`.
    pub const CAUSES: usize = 4;
    pub const ALL: [(Self, &str); 10] = [
        (Self::Data, "data"),
        (Self::Gc, "gc"),
        (Self::Compile, "compile"),
        (Self::Checkpoint, "checkpoint"),
        (Self::Collective, "collective"),
        (Self::Allocating, "allocating"),
        (Self::Synchronizing, "synchronizing"),
        (Self::Launching, "launching"),
        (Self::Optimizer, "optimizer"),
        (Self::Operators, "operators"),
    ];
}
