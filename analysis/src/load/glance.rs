//! Reads only what one view needs, which takes a fraction of a report's time.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use gputrace_schema::classify::{self, Category};
use gputrace_schema::{StepRow, SummaryRow, Table};
use gputrace_store::Scan;

use super::{
    Names, Part, ROW_COSTS, Selection, Source, comms, detail, for_each_row, members, memory, operations,
    stacks, usable_span,
};
use crate::Result;
use crate::job::{Job, Rank, Shape, Step, Window};

const MAX_STEP_ROWS: u64 = 4_000_000;
const MAX_SUMMARY_ROWS: u64 = 16_000_000;
const MIN_STEPS: u64 = 8;
/// In the units of `ROW_COSTS`: about a second.
const DETAIL_BUDGET: f64 = 2.5e6;
/// Steps on each side of those asked for. A step's bounds, and whether it is whole, depend on its neighbours.
const MARGIN: i64 = 2;

/// Some steps of a job with their summaries, and with their per-event rows if those are few.
pub struct Glance {
    pub job: Job,
    /// Without the margin, and without steps that there was no room for.
    pub steps: RangeInclusive<i64>,
    pub is_cut: bool,
}

pub async fn members(source: &Source<'_>) -> Result<Job> {
    members::load(source).await
}

pub async fn steps(source: &Source<'_>, asked: RangeInclusive<i64>) -> Result<Glance> {
    let step_rows = source.rows(Table::Steps);
    if step_rows == 0 {
        return inferred(source, asked).await;
    }
    let (mut job, mut names) = (members::load(source).await?, Names::default());
    let affordable = step_rows.saturating_mul(MAX_SUMMARY_ROWS) / source.rows(Table::Summaries).max(1);
    let room = (affordable.min(MAX_STEP_ROWS) / job.ranks.len() as u64).max(MIN_STEPS);
    load_steps(source, &mut job.ranks, &asked, room + 2 * MARGIN as u64).await?;

    let numbers = || job.ranks.iter().flat_map(|rank| &rank.steps).map(|step| i64::from(step.number));
    let last = numbers().filter(|number| asked.contains(number)).max().unwrap_or(*asked.end());
    let first = last.saturating_sub(room as i64 - 1).max(*asked.start());
    let is_cut = numbers().any(|number| (*asked.start()..first).contains(&number));
    let around = first.saturating_sub(MARGIN)..=last.saturating_add(MARGIN);
    job.ranks.iter_mut().for_each(|rank| rank.steps.retain(|step| around.contains(&step.number.into())));

    let times = Vec::from_iter(job.ranks.iter().map(time_of_steps));
    let cost: f64 = ROW_COSTS.iter().map(|&(table, cost)| source.rows(table) as f64 * cost).sum();
    let share = job.ranks.iter().map(|rank| rank.steps.len()).sum::<usize>() as f64 / step_rows as f64;
    if share > 0.0 && cost * share <= DETAIL_BUDGET {
        let part = |time_ns: &RangeInclusive<i64>| Part {
            steps: around.clone(),
            time_ns: time_ns.clone(),
            captured: None,
        };
        load_detail(source, &mut job, &mut names, &Vec::from_iter(times.iter().map(part))).await?;
    }
    load_windows(source, &mut job, &mut names, &times).await?;
    job.names = names.into_texts();
    Ok(Glance { job, steps: first..=last, is_cut })
}

/// Finding steps that nobody marked takes all that a report reads.
async fn inferred(source: &Source<'_>, steps: RangeInclusive<i64>) -> Result<Glance> {
    let (job, attempt) = (Some(source.listing.job.clone()), Some(source.attempt));
    let mut job = super::load(source.store, &Selection { job, attempt, ..Selection::default() }).await?;
    crate::steps::infer(&mut job);
    Ok(Glance { is_cut: job.detail_share.is_some(), job, steps })
}

fn time_of_steps(rank: &Rank) -> RangeInclusive<i64> {
    let ends = rank.steps.first().zip(rank.steps.last());
    ends.map_or(RangeInclusive::new(i64::MAX, i64::MIN), |(first, last)| first.start_ns..=last.end_ns)
}

/// The latest `room` of each rank.
async fn load_steps(
    source: &Source<'_>,
    ranks: &mut [Rank],
    asked: &RangeInclusive<i64>,
    room: u64,
) -> Result<()> {
    let wanted = asked.start().saturating_sub(MARGIN).max(0)..=asked.end().saturating_add(MARGIN);
    let scan = Scan {
        bounds: vec![("step", wanted.clone())],
        newest_rows: if *asked.end() == i64::MAX { room * ranks.len() as u64 } else { u64::MAX },
        ..source.scan(Table::Steps, &["start_ns", "duration_ns", "step"])
    };
    let keep_latest = |steps: &mut Vec<Step>| {
        steps.sort_by_key(|step| step.number);
        steps.dedup_by_key(|step| step.number);
        steps.drain(..steps.len().saturating_sub(room as usize));
    };
    for_each_row!(source, scan, |index, row: StepRow| {
        let number = i32::try_from(row.step).ok().filter(|_| wanted.contains(&row.step));
        let Some(((start_ns, end_ns), number)) =
            usable_span(Some(row.start_ns), Some(row.duration_ns)).zip(number)
        else {
            continue;
        };
        let steps = &mut ranks[index].steps;
        steps.push(Step { number, start_ns, end_ns, drained_ns: end_ns });
        if steps.len() as u64 >= 2 * room {
            keep_latest(steps);
        }
    })?;
    for rank in ranks {
        keep_latest(&mut rank.steps);
        rank.step_source = Some("explicit");
    }
    Ok(())
}

async fn load_detail(source: &Source<'_>, job: &mut Job, names: &mut Names, parts: &[Part]) -> Result<()> {
    let mut comms = comms::load(source, job, names).await?;
    operations::load(source, job, names, &mut comms, parts).await?;
    detail::load(source, job, names, parts).await?;
    job.ranks.iter_mut().for_each(super::order_operations);
    Ok(())
}

/// Kernels are kept only of a rank's first windows, which is enough to tell pipeline stages apart.
async fn load_windows(
    source: &Source<'_>,
    Job { ranks, shapes, .. }: &mut Job,
    names: &mut Names,
    times: &[RangeInclusive<i64>],
) -> Result<()> {
    let from_ns = times.iter().map(|time| *time.start()).min().unwrap_or(i64::MAX);
    let until_ns = times.iter().map(|time| *time.end()).max().unwrap_or(i64::MIN);
    let scan = Scan {
        bounds: vec![(
            "start_ns",
            from_ns.saturating_sub(2 * gputrace_schema::Window::LONGEST_NS)..=until_ns,
        )],
        ..source.scan(Table::Summaries, &Window::COLUMNS)
    };
    let mut known = HashMap::default();
    for_each_row!(source, scan, names.begin_batch(), |index, row: SummaryRow| {
        let windows = &mut ranks[index].windows;
        if windows.last().is_none_or(|window| window.start_ns != row.start_ns) {
            let overlaps = |(from, to)| from < *times[index].end() && to > *times[index].start();
            if !usable_span(Some(row.start_ns), Some(row.duration_ns)).is_some_and(overlaps) {
                continue;
            }
            windows.push(Window::of(&row));
        }
        let count = windows.len();
        let window = &mut windows[count - 1];
        let total_ns = window.add(&row);
        match row.kind {
            "collective" if count <= 2 => window.add_group(&row, total_ns, names),
            "kernel" if count <= 2 => {
                let name = names.in_batch(row.name);
                let shape = *known.entry(name).or_insert_with(|| {
                    let is_compute = classify::kernel_category(row.name) == Category::Compute;
                    shapes.push(Shape { name, is_compute, count: 0, total_ns: 0, estimate_ns: None });
                    shapes.len() as u32 - 1
                });
                window.kernels.push((shape, 0.0, total_ns as f32));
            }
            _ => {}
        }
    })?;
    ranks.iter_mut().for_each(|rank| rank.windows.sort_by_key(|window| window.start_ns));
    Ok(())
}

/// The snapshots of every rank that the source has kept.
pub async fn heaps(source: &Source<'_>) -> Result<Job> {
    let (mut job, mut names) = (members::load(source).await?, Names::default());
    let whole = Part { steps: i64::MIN..=i64::MAX, time_ns: i64::MIN..=i64::MAX, captured: None };
    let parts = vec![whole; job.ranks.len()];
    memory::load(source, &mut job, &mut names, &parts, None).await?;
    job.names = names.into_texts();
    Ok(job)
}

/// Of the stacks that the ranks have been given.
pub async fn frames(source: &Source<'_>, job: &mut Job) -> Result<()> {
    stacks::load_frames(source, job).await
}
