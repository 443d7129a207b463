//! Which ranks were blocked when the job was last seen, and in what.

use std::collections::BTreeMap;

use crate::job::{End, Job, Operation, Pattern, Rank};
use crate::study::Study;

/// A job that has ended need not have reached `GPUTRACE_STALL`: a wait this long counts too.
const LONG_NS: i64 = 5_000_000_000;
const LONG_STEPS: i64 = 20;
/// Heartbeats come every 2 s, and a commit gathers them for 3.
pub const SILENT_AFTER_NS: i64 = 6_000_000_000;
/// Operations that were queued behind one that timed out fail at once.
const LAST_OPERATIONS: usize = 16;

#[derive(Clone)]
pub struct Stuck {
    /// Indexes of its operations that had not ended, oldest first. There is at least one.
    pub open: Vec<usize>,
    /// On the first rank's clock. A dump does not tell when it was taken.
    pub since_ns: i64,
    pub until_ns: Option<i64>,
    /// Whether it has waited long enough to call this a hang.
    pub is_long: bool,
    /// The operation did end, perhaps only by a timeout or a lost connection.
    pub gave_up: bool,
}

/// The last sign of life of any rank, on the first rank's clock.
pub fn now_ns(study: &Study<'_>) -> i64 {
    study
        .job
        .ranks
        .iter()
        .enumerate()
        .map(|(index, rank)| study.clocks.aligned(index, rank.alive_ns))
        .max()
        .unwrap_or(0)
}

/// By rank, whether its dump was taken before the others': they finished what it had not yet begun.
pub fn stale_dumps(job: &Job) -> Vec<bool> {
    let (mut finished, mut begun) = (BTreeMap::new(), vec![BTreeMap::new(); job.ranks.len()]);
    for (rank, begun) in job.ranks.iter().zip(&mut begun).filter(|(rank, _)| rank.end == End::Dump) {
        for operation in rank.operations.iter().filter(|operation| operation.seq.get().is_some()) {
            begun.insert(operation.comm, operation.seq);
            if !operation.is_open && operation.pattern == Pattern::Together {
                finished
                    .entry(operation.comm)
                    .and_modify(|last| *last = operation.seq.max(*last))
                    .or_insert(operation.seq);
            }
        }
    }
    begun.iter().map(|own| own.iter().any(|(comm, last)| finished.get(comm) > Some(last))).collect()
}

pub fn find(study: &Study<'_>) -> Vec<Option<Stuck>> {
    let all_ended_well = study.job.ranks.iter().all(Rank::ended_well);
    let stale = stale_dumps(study.job);
    let of_rank = |(index, rank): (usize, &Rank)| {
        let open = still_open(rank).filter(|_| !stale[index]);
        let stuck = match open {
            Some(Stuck { is_long: true, .. }) => open,
            _ => given_up(rank).filter(|_| !all_ended_well).or(open),
        }?;
        let aligned = |time_ns| study.clocks.aligned(index, time_ns);
        Some(Stuck { since_ns: aligned(stuck.since_ns), until_ns: stuck.until_ns.map(aligned), ..stuck })
    };
    study.job.ranks.iter().enumerate().map(of_rank).collect()
}

fn long_ns(rank: &Rank) -> i64 {
    LONG_NS.max(LONG_STEPS.saturating_mul(rank.median_step_ns().unwrap_or(0)))
}

fn still_open(rank: &Rank) -> Option<Stuck> {
    let open: Vec<_> = (0..rank.operations.len()).filter(|&at| rank.operations[at].is_open).collect();
    let start_ns = rank.operations[*open.first()?].start_ns;
    if rank.end == End::Dump {
        return Some(Stuck { open, since_ns: start_ns, until_ns: None, is_long: true, gave_up: false });
    }
    // A receive may be posted long before it is needed, so the wait counts from the last progress.
    let pulse = rank.pulse.as_ref()?;
    let since_ns = start_ns.max(pulse.progress_ns.unwrap_or(i64::MIN));
    let is_long = pulse.is_stalled || (rank.end != End::NotYet && rank.alive_ns - since_ns >= long_ns(rank));
    Some(Stuck { open, since_ns, until_ns: Some(rank.alive_ns), is_long, gave_up: false })
}

fn given_up(rank: &Rank) -> Option<Stuck> {
    let pulse = rank.pulse.as_ref().filter(|_| rank.end != End::NotYet)?;
    let (long_ns, last_step_ns) = (long_ns(rank), rank.steps.last().map_or(i64::MIN, |step| step.end_ns));
    let was_long = |operation: &Operation| {
        operation.span().is_some_and(|(start_ns, end_ns)| {
            end_ns > last_step_ns
                && (end_ns - start_ns >= long_ns
                    || pulse.stalled_ns.is_some_and(|time_ns| (start_ns..end_ns).contains(&time_ns)))
        })
    };
    let at = (rank.operations.len().saturating_sub(LAST_OPERATIONS)..rank.operations.len())
        .find(|&at| was_long(&rank.operations[at]))?;
    let (since_ns, until_ns) = rank.operations[at].span()?;
    Some(Stuck { open: vec![at], since_ns, until_ns: Some(until_ns), is_long: true, gave_up: true })
}
