//! Reads one attempt from a store.

mod captures;
mod code;
mod comms;
mod detail;
pub mod excerpt;
pub mod expired;
pub mod glance;
mod health;
mod members;
mod memory;
mod names;
mod operations;
mod pulses;
mod reach;
pub mod recent;
mod source;
mod stacks;
mod untimed;
mod windows;

use std::ops::RangeInclusive;

use gputrace_schema::{JobName, StepRow, Table};
use gputrace_store::Store;
pub use names::Names;
pub(crate) use source::for_each_row;
pub use source::{Source, newest_job};

use crate::job::{Batch, Job, Known, Rank, Step};
use crate::{Error, Result};

/// What a row costs in memory and time, and how much of that a report may spend: about 700 MiB.
const ROW_COSTS: [(Table, f64); 5] = [
    (Table::Kernels, 1.0),
    (Table::Copies, 1.0),
    (Table::Collectives, 3.0),
    (Table::Calls, 0.7),
    (Table::Ranges, 0.7),
];
const BUDGET: f64 = 21e6;

/// Which part of a store to look at. The default is the newest job's last attempt, whole.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub job: Option<JobName>,
    pub attempt: Option<i32>,
    pub steps: Option<RangeInclusive<i64>>,
    pub since: Option<Since>,
    pub memory: Option<MemoryDetail>,
}

/// Asks for the allocators' events to be replayed.
#[derive(Clone, Debug, Default)]
pub struct MemoryDetail {
    /// By default, the few that have most to show.
    pub ranks: Vec<i32>,
    pub compared: Option<[i64; 2]>,
}

#[derive(Clone, Copy, Debug)]
pub enum Since {
    UnixNs(i64),
    /// Before the job's last sign of life.
    BackNs(i64),
}

/// Which of a rank's rows are wanted: by their step, or by their time if they have none.
#[derive(Clone)]
struct Part {
    steps: RangeInclusive<i64>,
    time_ns: RangeInclusive<i64>,
    /// In summary mode, only the events that end within this.
    captured: Option<RangeInclusive<i64>>,
}

impl Part {
    fn has(&self, step: Option<i64>, start_ns: i64) -> bool {
        step.map_or_else(|| self.time_ns.contains(&start_ns), |step| self.steps.contains(&step))
    }

    fn has_event(&self, step: Option<i64>, (start_ns, end_ns): (i64, i64)) -> bool {
        self.has(step, start_ns) && self.captured.as_ref().is_none_or(|stretch| stretch.contains(&end_ns))
    }

    fn of(rank: &Rank, steps: RangeInclusive<i64>, since_ns: i64) -> Self {
        let before = rank.steps.iter().rfind(|step| i64::from(step.number) < *steps.start());
        let after = rank.steps.iter().find(|step| i64::from(step.number) > *steps.end());
        let from_ns = before.map_or(i64::MIN, |step| step.end_ns).max(if rank.steps.is_empty() {
            since_ns
        } else {
            i64::MIN
        });
        Self {
            steps,
            time_ns: from_ns..=after.map_or(i64::MAX, |step| step.start_ns - 1),
            captured: rank.captured.clone(),
        }
    }
}

/// The start and end, unless they are so far out that they must be damage and could overflow.
fn usable_span(start_ns: Option<i64>, duration_ns: Option<i64>) -> Option<(i64, i64)> {
    let start_ns = start_ns.filter(|start_ns| (-(1 << 60)..1 << 62).contains(start_ns))?;
    Some((start_ns, start_ns + duration_ns.filter(|duration_ns| (0..1 << 55).contains(duration_ns))?))
}

pub async fn load(store: &Store, selection: &Selection) -> Result<Job> {
    load_from(Source::open(store, selection).await?, selection).await
}

async fn load_from(source: Source<'_>, selection: &Selection) -> Result<Job> {
    let mut job = members::load(&source).await?;
    let mut names = Names::default();
    load_steps(&source, &mut job, &mut names).await?;

    let since_ns = since_ns(&job, selection)?.max(expired::note(&source, &mut job));
    let (asked, share_asked) = steps_asked(&job, selection, since_ns)?;
    let parts_of =
        |job: &Job| Vec::from_iter(job.ranks.iter().map(|rank| Part::of(rank, asked.clone(), since_ns)));
    let wanted = parts_of(&job);
    let share_asked = share_asked.min(captures::load(&source, &mut job, &wanted).await?);
    let wanted = parts_of(&job);
    let all_steps = || job.ranks.iter().flat_map(|rank| &rank.steps).map(|step| i64::from(step.number));
    job.includes_end = all_steps().all(|number| number <= *asked.end());

    let cost: f64 = ROW_COSTS.iter().map(|&(table, cost)| source.rows(table) as f64 * cost).sum();
    job.detail_share = Some(BUDGET / (cost * share_asked)).filter(|&share| share < 1.0);
    let numbers = all_steps().filter(|number| asked.contains(number));
    let (first, last) =
        numbers.fold((i64::MAX, i64::MIN), |(first, last), number| (first.min(number), last.max(number)));
    for (stretch, alive_ns) in
        job.ranks.iter_mut().filter_map(|rank| Some((rank.captured.as_mut()?, rank.alive_ns)))
    {
        let end_ns = alive_ns.min(*stretch.end());
        let too_much_ns =
            end_ns.saturating_sub(*stretch.start()) as f64 * (1.0 - job.detail_share.unwrap_or(1.0));
        *stretch = stretch.start().saturating_add(too_much_ns as i64)..=*stretch.end();
    }
    let latest = |(index, rank): (usize, &Rank), share: f64| {
        let back = |length: i64| (length as f64 * share) as i64;
        let from = if first <= last { last - back(last - first) } else { i64::MIN };
        let from_ns = rank
            .alive_ns
            .saturating_sub(back(rank.alive_ns.saturating_sub(source.members[index].started_ns)));
        match rank.captured {
            Some(_) => Part::of(rank, asked.clone(), since_ns),
            None => Part::of(rank, from..=*asked.end(), since_ns.max(from_ns)),
        }
    };
    let detailed = job
        .detail_share
        .map(|share| job.ranks.iter().enumerate().map(|rank| latest(rank, share)).collect::<Vec<_>>());
    let detailed = expired::with_detail(&source, &job, detailed.as_ref().unwrap_or(&wanted)).or(detailed);

    let (mut comms, parts) =
        (comms::load(&source, &mut job, &mut names).await?, detailed.as_ref().unwrap_or(&wanted));
    operations::load(&source, &mut job, &mut names, &mut comms, parts).await?;
    detail::load(&source, &mut job, &mut names, parts).await?;
    health::load(&source, &mut job, &mut names).await?;
    code::load(&source, &mut job, &mut names).await?;
    if job.includes_end {
        pulses::load(&source, &mut job, &mut names, &mut comms).await?;
        captures::drop_stale(&mut job);
        untimed::reopen(&mut job);
        stacks::load_samples(&source, &mut job).await?;
    }
    memory::load(&source, &mut job, &mut names, &wanted, selection.memory.as_ref()).await?;
    stacks::load_frames(&source, &mut job).await?;
    let lacks_detail = |rank: &Rank| {
        rank.captured.is_some()
            || (rank.work.is_empty() && rank.operations.iter().all(|operation| operation.is_open))
    };
    if detailed.is_some() || job.ranks.iter().any(lacks_detail) {
        windows::load(&source, &mut job, &mut names, &wanted).await?;
    }
    for rank in &mut job.ranks {
        rank.steps.retain(|step| asked.contains(&step.number.into()));
        order_operations(rank);
    }
    job.names = names.into_texts();
    Ok(job)
}

fn since_ns(job: &Job, selection: &Selection) -> Result<i64> {
    match selection.since {
        // An empty choice would pass for a healthy job.
        Some(Since::UnixNs(time_ns)) if time_ns > job.alive_ns() => {
            let before = crate::words::duration(time_ns.saturating_sub(job.alive_ns()));
            Err(Error::NotFound(format!("job {} was last heard from {before} before that time", job.name)))
        }
        Some(Since::UnixNs(time_ns)) => Ok(time_ns),
        Some(Since::BackNs(back_ns)) => Ok(job.alive_ns().saturating_sub(back_ns)),
        None => Ok(i64::MIN),
    }
}

fn order_operations(rank: &mut Rank) {
    rank.operations.sort_by_key(|operation| operation.start_ns);
    // Their numbers are no part of the group's.
    rank.operations
        .iter_mut()
        .filter(|operation| operation.is_pairwise())
        .for_each(|operation| operation.seq = Known::new(None));
}

async fn load_steps(
    source: &Source<'_>,
    Job { ranks, batches, .. }: &mut Job,
    names: &mut Names,
) -> Result<()> {
    let columns = ["start_ns", "duration_ns", "source", "phase", "batch_size", "tokens", "step"];
    let mut told = foldhash::HashMap::<i32, (usize, Batch)>::default();
    for_each_row!(
        source,
        source.scan(Table::Steps, &columns),
        names.begin_batch(),
        |index, row: StepRow| {
            let number = i32::try_from(row.step).ok().filter(|&number| number >= 0);
            if let Some(((start_ns, end_ns), number)) =
                usable_span(Some(row.start_ns), Some(row.duration_ns)).zip(number)
            {
                source.reaches.trim(Table::Steps, &mut ranks[index].steps);
                ranks[index].steps.push(Step { number, start_ns, end_ns, drained_ns: end_ns });
                ranks[index].step_source = ["optimizer", "engine"]
                    .into_iter()
                    .find(|&known| known == row.source)
                    .or(Some("explicit"));
                let batch = Batch {
                    phase: row.phase.map(|phase| names.in_batch(phase)),
                    size: row.batch_size,
                    tokens: row.tokens,
                };
                if batch != Batch::default() && told.get(&number).is_none_or(|&(teller, _)| index < teller) {
                    told.insert(number, (index, batch));
                }
            }
        }
    )?;
    batches.extend(told.into_iter().map(|(number, (_, batch))| (number, batch)));
    for rank in ranks {
        rank.steps.sort_by_key(|step| step.number);
        rank.steps.dedup_by_key(|step| step.number);
    }
    Ok(())
}

/// With the share of all steps that they are.
fn steps_asked(job: &Job, selection: &Selection, since_ns: i64) -> Result<(RangeInclusive<i64>, f64)> {
    let steps =
        job.ranks.iter().map(|rank| &rank.steps[..]).max_by_key(|steps| steps.len()).unwrap_or_default();
    let asked = selection.steps.clone().unwrap_or(i64::MIN..=i64::MAX);
    let (Some(first), Some(last)) = (steps.first(), steps.last()) else {
        return match selection.steps {
            Some(_) => Err(Error::NotFound(format!("job {} has no marked steps to choose from", job.name))),
            None => Ok((asked, 1.0)),
        };
    };
    let is_asked = |step: &&Step| asked.contains(&step.number.into());
    if !steps.iter().any(|step| is_asked(&step)) {
        return Err(Error::NotFound(format!(
            "job {} has only steps {}-{}",
            job.name, first.number, last.number
        )));
    }
    let too_early = steps
        .iter()
        .rfind(|step| step.start_ns < since_ns)
        .map_or(i64::MIN, |step| i64::from(step.number) + 1);
    if selection.since.is_some() && too_early > *asked.end() {
        return Err(Error::NotFound(format!("those steps of job {} all began before that time", job.name)));
    }
    let count = steps.iter().filter(is_asked).filter(|step| i64::from(step.number) >= too_early).count();
    Ok((too_early.max(*asked.start())..=*asked.end(), count as f64 / steps.len() as f64))
}
