//! Which of an attempt's ranks are being heard, and what their heartbeats say.
//!
//! Silence is measured on a clock that runs only while rows of the attempt arrive. So neither the ranks'
//! clocks nor an outage of the store makes any rank stand out.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use gputrace_analysis::recent::UNHEARD_AFTER_NS;
use gputrace_schema::{HeartbeatRow, Row, Table, owners};
use gputrace_store::{Ending, Ledger, Listing, Member, Progress, Scan, Store, now_ns};
use uuid::Uuid;

use crate::Result;

/// A longer time between two commits is an outage, and counts only as this.
const LONGEST_TICK: Duration = Duration::from_secs(5);
/// As for `gputrace jobs`.
pub const SILENT_AFTER: Duration = Duration::from_secs(60);
const HEARTBEATS_A_RANK: u64 = 8;

pub type Processes<'a> = Vec<(Uuid, &'a Member, Progress)>;

/// By attempt, the processes that count as its ranks.
pub fn attempts(ledger: &Ledger) -> BTreeMap<i32, Processes<'_>> {
    let mut attempts = BTreeMap::<_, Processes<'_>>::new();
    ledger.processes().for_each(|process| attempts.entry(process.1.attempt).or_default().push(process));
    for processes in attempts.values_mut() {
        let standing = |member: &Member| (member.rank.is_some(), !member.helper);
        let best = processes.iter().map(|(_, member, _)| standing(member)).max();
        processes.retain(|(_, member, _)| Some(standing(member)) == best);
    }
    attempts
}

/// It grows whenever anything arrives.
pub fn batches(processes: &Processes<'_>) -> u64 {
    processes.iter().map(|(.., progress)| own_batches(progress)).fold(0, u64::wrapping_add)
}

fn own_batches(progress: &Progress) -> u64 {
    progress.seq.wrapping_add(progress.ending.is_some().into())
}

pub fn alive_ns(processes: &Processes<'_>) -> i64 {
    processes.iter().map(|(.., progress)| progress.alive_ns).max().unwrap_or(0)
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    pub running: usize,
    pub stalled: usize,
    pub unheard: usize,
    pub ended: usize,
}

#[derive(Default)]
struct Running {
    batches: u64,
    heard_at_ns: i64,
    heartbeat_ns: i64,
    is_stalled: bool,
}

pub struct Hearing {
    pub clock_ns: i64,
    pub batches: u64,
    pub changed: Instant,
    /// When the latest sign of life was committed, if that was seen.
    pub heard_ns: Option<i64>,
    pub step: Option<i64>,
    pub dropped: u64,
    /// More may come of it though all have ended: a rank's first rows, or how one died.
    pub may_lack_word: bool,
    running: HashMap<Uuid, Running>,
    ended: usize,
    alive_ns: i64,
    heartbeat_rows: u64,
}

impl Hearing {
    pub fn new(ledger: &Ledger, processes: &Processes<'_>) -> Self {
        let idle = Duration::from_nanos(now_ns().saturating_sub(ledger.time_ns).max(0) as u64);
        let mut hearing = Self {
            clock_ns: 0,
            batches: 0,
            changed: Instant::now().checked_sub(idle.min(SILENT_AFTER)).unwrap_or_else(Instant::now),
            heard_ns: None,
            step: None,
            dropped: 0,
            may_lack_word: false,
            running: HashMap::new(),
            ended: 0,
            alive_ns: alive_ns(processes),
            heartbeat_rows: 0,
        };
        hearing.count(processes);
        // Only the ranks' own clocks tell of the time before, so of a live job little is believed.
        let longest_ns = if idle < SILENT_AFTER { UNHEARD_AFTER_NS } else { i64::MAX };
        for (id, _, progress) in processes {
            if let Some(running) = hearing.running.get_mut(id) {
                running.heard_at_ns = -hearing.alive_ns.saturating_sub(progress.alive_ns).min(longest_ns);
            }
        }
        hearing
    }

    pub fn follow(&mut self, ledger: &Ledger, processes: &Processes<'_>) {
        if batches(processes) == self.batches {
            return;
        }
        self.clock_ns += self.changed.elapsed().min(LONGEST_TICK).as_nanos() as i64;
        self.changed = Instant::now();
        if alive_ns(processes) > self.alive_ns {
            (self.alive_ns, self.heard_ns) = (alive_ns(processes), Some(ledger.time_ns));
        }
        self.count(processes);
    }

    fn count(&mut self, processes: &Processes<'_>) {
        let mut before = std::mem::take(&mut self.running);
        for (id, _, progress) in processes.iter().filter(|(.., progress)| progress.ending.is_none()) {
            let mut running = before.remove(id).unwrap_or_default();
            if running.batches != own_batches(progress) {
                (running.batches, running.heard_at_ns) = (own_batches(progress), self.clock_ns);
            }
            self.running.insert(*id, running);
        }
        (self.batches, self.ended) = (batches(processes), processes.len() - self.running.len());
        self.dropped = processes.iter().map(|(.., progress)| progress.dropped).fold(0, u64::saturating_add);
        self.may_lack_word = processes.iter().any(|(_, member, progress)| {
            progress.ending == Some(Ending::Lost) || member.world_size > Some(processes.len() as i32)
        });
    }

    /// Those that have come since the last time.
    pub async fn read_heartbeats(&mut self, store: &Store, listing: &Listing, attempt: i32) -> Result<()> {
        let rows = listing.rows(Table::Heartbeats, attempt);
        let scan = Scan {
            columns: Some(&["time_ns", "stalled", "step"]),
            attempt: Some(attempt),
            newest_rows: rows
                .abs_diff(self.heartbeat_rows)
                .min(HEARTBEATS_A_RANK * self.running.len() as u64),
            ..Scan::of(Table::Heartbeats)
        };
        let visit = |batch: &_| {
            for (owner, row) in owners(batch)?.zip(HeartbeatRow::read_some(batch)?) {
                let running = owner.process.parse().ok().and_then(|id: Uuid| self.running.get_mut(&id));
                if let Some(running) = running.filter(|running| running.heartbeat_ns <= row.time_ns) {
                    (running.heartbeat_ns, running.is_stalled) = (row.time_ns, row.stalled == Some(true));
                    self.step = self.step.max(row.step);
                }
            }
            Ok(())
        };
        if scan.newest_rows > 0 {
            store.scan(listing, &scan, visit).await?;
        }
        self.heartbeat_rows = rows;
        Ok(())
    }

    /// With how long each has been.
    pub fn unheard(&self) -> impl Iterator<Item = (Uuid, i64)> {
        let silences =
            self.running.iter().map(|(id, one)| (*id, self.clock_ns.saturating_sub(one.heard_at_ns)));
        silences.filter(|&(_, silence_ns)| silence_ns >= UNHEARD_AFTER_NS)
    }

    pub fn counts(&self) -> Counts {
        Counts {
            running: self.running.len(),
            stalled: self.running.values().filter(|running| running.is_stalled).count(),
            unheard: self.unheard().count(),
            ended: self.ended,
        }
    }
}
