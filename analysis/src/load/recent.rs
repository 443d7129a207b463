//! Reads only the end of an attempt, in time and memory that do not grow with its length.
//!
//! Files are chosen by when they were committed, which is on the servers' clocks. So a rank's times
//! are turned into ages, and those are counted back from the commit that last showed the attempt alive.

use gputrace_schema::{HeartbeatRow, SummaryRow, Table};

use super::reach::Reach;
use super::{
    Names, Part, Selection, Source, captures, comms, for_each_row, health, load_from, load_steps, members,
    memory, operations, order_operations, pulses, stacks, untimed, windows,
};
use crate::Result;
use crate::job::{Job, Rank};
use crate::stats::median;

const SECOND_NS: i64 = 1_000_000_000;
/// For the way from a rank to a commit, and for servers' clocks that differ.
const MARGIN_NS: i64 = 15 * SECOND_NS;
/// What a rank did last is looked for up to this long before what the others did.
const LONGEST_LAG_NS: i64 = 180 * SECOND_NS;
const PACE_NS: i64 = 600 * SECOND_NS;
/// An attempt within both is read whole.
const SHORT_NS: i64 = 900 * SECOND_NS;
const FEW_ROWS: u64 = 4_000_000;
const STEPS_OF_STOPS: i64 = 4;
const STEPS_OF_PACE: i64 = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Stops,
    Pace,
}

struct Tail<'a> {
    source: Source<'a>,
    job: Job,
    names: Names,
    /// When the attempt's latest sign of life was committed.
    heard_ns: i64,
}

pub fn is_small(source: &Source<'_>) -> bool {
    let ages = source.members.iter().zip(&source.progress);
    ages.map(|(member, progress)| progress.alive_ns.saturating_sub(member.started_ns))
        .all(|age| age < SHORT_NS)
        && Table::ALL.into_iter().map(|table| source.rows(table)).sum::<u64>() < FEW_ROWS
}

pub async fn whole(source: Source<'_>) -> Result<Job> {
    load_from(source, &Selection::default()).await
}

pub async fn load(mut source: Source<'_>, heard_ns: Option<i64>, purpose: Purpose) -> Result<Job> {
    source.reaches.set(Table::Gaps, Reach { rows: 200_000, ..Reach::ALL });
    source.reaches.set(Table::Stacks, Reach { rows: 5_000_000, ..Reach::ALL });
    let job = members::load(&source).await?;
    let alive_ns = job.alive_ns();
    let heard_ns = heard_ns.unwrap_or(alive_ns.min(source.listing.ledger.time_ns));
    let mut tail = Tail { source, job, names: Names::default(), heard_ns };

    let still_ns = tail.since_last_progress(alive_ns).await?;
    tail.load_last_steps(still_ns).await?;
    let whole = Part { steps: i64::MIN..=i64::MAX, time_ns: i64::MIN..=i64::MAX, captured: None };
    let all = vec![whole; tail.job.ranks.len()];
    if tail.source.rows(Table::Collectives) > 0 {
        tail.source.reaches.set(Table::Captures, Reach { kept: 16, ..Reach::ALL });
        captures::load(&tail.source, &mut tail.job, &all).await?;
    }
    let mut comms = comms::load(&tail.source, &mut tail.job, &mut tail.names).await?;
    let steps = if purpose == Purpose::Stops { STEPS_OF_STOPS } else { STEPS_OF_PACE };
    tail.load_last_operations(&mut comms, still_ns, steps).await?;
    pulses::load(&tail.source, &mut tail.job, &mut tail.names, &mut comms).await?;
    captures::drop_stale(&mut tail.job);
    untimed::reopen(&mut tail.job);

    let (snapshots, readings) = (tail.share(200_000, 16, 512), tail.share(1_000_000, 32, 4096));
    if purpose == Purpose::Stops {
        tail.reach(Table::Samples, still_ns, 2_000_000, usize::MAX);
        stacks::load_samples(&tail.source, &mut tail.job).await?;
        tail.find_used_devices(still_ns).await?;
        tail.reach(Table::Snapshots, still_ns + MARGIN_NS, 1_000_000, snapshots);
        tail.reach(Table::Metrics, still_ns + 60 * SECOND_NS, 1_000_000, readings);
    } else {
        tail.reach(Table::Summaries, still_ns + PACE_NS, 12_000_000, tail.share(100_000, 8, 128));
        windows::load(&tail.source, &mut tail.job, &mut tail.names, &all).await?;
        tail.source.reaches.set(Table::Snapshots, Reach { rows: 1_000_000, kept: snapshots, ..Reach::ALL });
        tail.reach(Table::Metrics, still_ns + PACE_NS, 2_000_000, readings);
    }
    let Tail { source, mut job, mut names, .. } = tail;
    health::load(&source, &mut job, &mut names).await?;
    memory::load_snapshots(&source, &mut job, &mut names, &all).await?;
    for rank in &mut job.ranks {
        order_operations(rank);
        // Nothing would tell that it got over a refusal.
        if rank.pulse.is_none() {
            rank.heaps.clear();
        }
    }
    stacks::load_frames(&source, &mut job).await?;
    job.names = names.into_texts();
    Ok(job)
}

impl Tail<'_> {
    fn reach(&mut self, table: Table, back_ns: i64, rows: u64, kept: usize) {
        let committed_since_ns = Some(self.heard_ns.saturating_sub(back_ns).saturating_sub(MARGIN_NS));
        self.source.reaches.set(table, Reach { committed_since_ns, rows, kept });
    }

    /// One rank's part of a budget.
    fn share(&self, budget: usize, least: usize, most: usize) -> usize {
        (budget / self.job.ranks.len()).clamp(least, most)
    }

    fn typical(&self, measure: impl Fn(&Rank) -> Option<i64>) -> i64 {
        median(self.job.ranks.iter().filter_map(measure).map(|value| value as f64)).unwrap_or(0.0) as i64
    }

    /// How far back the ranks' last progress lies. It also sets how far back their heartbeats are read.
    async fn since_last_progress(&mut self, alive_ns: i64) -> Result<i64> {
        let lag_ns = |rank: &Rank| alive_ns - rank.alive_ns;
        let longest_ns = self.job.ranks.iter().map(lag_ns).max().unwrap_or(0).min(LONGEST_LAG_NS);
        // With no limit on rows: a heartbeat without what was open at it would show its rank as absent.
        self.reach(Table::Heartbeats, longest_ns, u64::MAX, usize::MAX);
        self.reach(Table::Pending, longest_ns, u64::MAX, usize::MAX);
        let (source, mut last) = (&self.source, vec![None; self.job.ranks.len()]);
        let scan = source.scan(Table::Heartbeats, &["progress_ns"]);
        for_each_row!(source, scan, |index, row: HeartbeatRow| last[index] =
            last[index].max(row.progress_ns))?;
        let age = |(rank, progress_ns): (&Rank, Option<i64>)| {
            let quiet_ns = rank.alive_ns.saturating_sub(progress_ns?).clamp(0, 1 << 60);
            Some((quiet_ns + lag_ns(rank).min(LONGEST_LAG_NS)) as f64)
        };
        let ages = Vec::from_iter(self.job.ranks.iter().zip(last).filter_map(age));
        let oldest = ages.iter().copied().fold(0.0, f64::max);
        Ok(oldest.min(median(ages).unwrap_or(0.0) + LONGEST_LAG_NS as f64) as i64)
    }

    /// The last minute's, or if those are few the last hour's.
    async fn load_last_steps(&mut self, still_ns: i64) -> Result<()> {
        for back_ns in [60 * SECOND_NS, 3600 * SECOND_NS] {
            self.job.ranks.iter_mut().for_each(|rank| rank.steps.clear());
            self.reach(Table::Steps, still_ns + back_ns, 8_000_000, 32);
            load_steps(&self.source, &mut self.job, &mut self.names).await?;
            if self.typical(|rank| Some(rank.steps.len() as i64)) > STEPS_OF_STOPS {
                break;
            }
        }
        // Ranks whose steps were passed over would seem to be behind the others.
        if self.source.reaches.ran_out(Table::Steps) {
            self.job.ranks.iter_mut().for_each(|rank| rank.steps.clear());
        }
        Ok(())
    }

    async fn load_last_operations(
        &mut self,
        comms: &mut comms::Comms,
        still_ns: i64,
        steps: i64,
    ) -> Result<()> {
        let last = self.job.ranks.iter().filter_map(|rank| rank.steps.last()).map(|step| step.number).min();
        let first = last.map_or(i64::MIN, |last| i64::from(last) + 1 - steps);
        let parts =
            Vec::from_iter(self.job.ranks.iter().map(|rank| Part::of(rank, first..=i64::MAX, i64::MIN)));
        let back_ns = match last {
            Some(_) => still_ns.saturating_add(self.typical(Rank::median_step_ns).saturating_mul(steps + 2)),
            None => still_ns + 60 * SECOND_NS,
        };
        self.reach(Table::Collectives, back_ns, 4_000_000, self.share(1_000_000, 32, 20_000));
        operations::load(&self.source, &mut self.job, &mut self.names, comms, &parts).await?;
        let ran_out = self.source.reaches.ran_out(Table::Collectives);
        for (rank, member) in self.job.ranks.iter_mut().zip(&self.source.members) {
            rank.is_cut |= ran_out
                || rank.captured.is_some()
                || first > 0
                || rank.alive_ns.saturating_sub(member.started_ns) > back_ns;
            // Then the heartbeats must do, as in summary mode.
            rank.operations.retain(|operation| operation.is_open || !ran_out);
        }
        Ok(())
    }

    async fn find_used_devices(&mut self, still_ns: i64) -> Result<()> {
        if self.job.ranks.iter().all(|rank| rank.devices.len() <= 1) {
            return Ok(());
        }
        self.reach(Table::Summaries, still_ns, 3_000_000, usize::MAX);
        let (source, ranks) = (&self.source, &mut self.job.ranks);
        for_each_row!(source, source.scan(Table::Summaries, &["device"]), |index, row: SummaryRow| {
            ranks[index].other_use.extend(row.device)
        })?;
        Ok(())
    }
}
