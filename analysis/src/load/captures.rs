//! For ranks in summary mode: the latest stretch for which each has sent its per-event rows.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use gputrace_schema::{CaptureRow, Table};

use super::{Part, Source, for_each_row};
use crate::Result;
use crate::job::{End, Job, Rank};

#[derive(Default)]
struct Sent {
    /// By start, the ends of its times outside summary mode.
    full: BTreeMap<i64, i64>,
    windows: Vec<(i64, i64)>,
}

/// From the end of the step before, since an event belongs where it ends.
fn time_of(rank: &Rank, first: i64, last: i64) -> Option<(i64, i64)> {
    let from_ns = rank.steps.iter().find(|step| (first..=last).contains(&step.number.into()))?.start_ns;
    Some((
        from_ns,
        rank.steps.iter().find(|step| i64::from(step.number) > last).map_or(i64::MAX, |next| next.start_ns),
    ))
}

/// The latest that holds a whole step or the rank's end, and the share of all that was sent that it is.
fn latest(
    rank: &Rank,
    mut spans: Vec<(i64, i64)>,
    within: &RangeInclusive<i64>,
) -> (RangeInclusive<i64>, f64) {
    spans.sort_unstable();
    spans.dedup_by(|next, before| {
        let touches = next.0 <= before.1;
        before.1 = if touches { before.1.max(next.1) } else { before.1 };
        touches
    });
    let length =
        |&(from_ns, to_ns): &(i64, i64)| to_ns.min(rank.alive_ns).saturating_sub(from_ns).max(0) as f64;
    let has_step = |&&(from_ns, to_ns): &&(i64, i64)| {
        let first = rank.steps.get(rank.steps.partition_point(|step| step.start_ns < from_ns));
        first.is_some_and(|step| step.end_ns <= to_ns)
    };
    let mut begun =
        spans.iter().filter(|span| span.0 <= rank.alive_ns.min(*within.end()) && span.1 >= *within.start());
    let last = begun.next_back();
    let is_aftermath = |span: &&(i64, i64)| span.0 >= rank.steps.last().map_or(i64::MIN, |step| step.end_ns);
    let is_telling = |span: &&(i64, i64)| {
        has_step(span) || is_aftermath(span) || rank.steps.last().is_some_and(|step| step.end_ns <= span.1)
    };
    let chosen =
        last.filter(is_telling).or_else(|| begun.rfind(has_step)).or(last).copied().unwrap_or((0, 0));
    (chosen.0..=chosen.1, length(&chosen) / spans.iter().map(length).sum::<f64>().max(1.0))
}

/// Sets each rank's `captured`. It gives the largest share of a rank's rows that lies in that.
pub(super) async fn load(source: &Source<'_>, job: &mut Job, wanted: &[Part]) -> Result<f64> {
    let mut sent: Vec<_> = job.ranks.iter().map(|_| Sent::default()).collect();
    let columns = ["reason", "start_ns", "end_ns", "first_step", "last_step"];
    for_each_row!(source, source.scan(Table::Captures, &columns), |index, row: CaptureRow| {
        let (own, end_ns) = (&mut sent[index], row.end_ns.unwrap_or(i64::MAX));
        source.reaches.trim(Table::Captures, &mut own.windows);
        match (row.start_ns, row.first_step.zip(row.last_step)) {
            (Some(start_ns), _) if row.reason == CaptureRow::FULL => {
                own.full.entry(start_ns).and_modify(|known| *known = end_ns.min(*known)).or_insert(end_ns);
            }
            (Some(start_ns), _) => own.windows.push((start_ns, end_ns)),
            (None, steps) => {
                own.windows.extend(steps.and_then(|(first, last)| time_of(&job.ranks[index], first, last)))
            }
        }
    })?;
    let mut largest: f64 = 0.0;
    for ((rank, Sent { full, mut windows }), part) in job.ranks.iter_mut().zip(sent).zip(wanted) {
        let Some((&born_ns, _)) = full.first_key_value() else {
            largest = 1.0;
            continue;
        };
        windows.extend(full);
        let (stretch, share) = latest(rank, windows, &part.time_ns);
        let first_ns = rank.steps.first().map_or(born_ns, |step| step.start_ns);
        rank.captured =
            Some(stretch).filter(|stretch| *stretch.start() > first_ns || *stretch.end() < rank.alive_ns);
        largest = largest.max(if rank.captured.is_some() { share } else { 1.0 });
    }
    Ok(largest)
}

/// What a rank did some time ago would pass for the last that it did before it stopped.
pub(super) fn drop_stale(job: &mut Job) {
    let has_stopped = |rank: &Rank| {
        (rank.end != End::NotYet && !rank.ended_well())
            || rank.pulse.as_ref().is_some_and(|pulse| pulse.is_stalled)
    };
    if job.ranks.iter().any(has_stopped) {
        for rank in job.ranks.iter_mut().filter(|rank| !rank.has_last_events()) {
            rank.operations.retain(|operation| operation.is_open);
            (rank.work, rank.doing) = Default::default();
        }
    }
}
