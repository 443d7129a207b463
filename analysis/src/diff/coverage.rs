//! Which of a side's steps have which rows. A total is for the steps that could have added to it.

use std::collections::BTreeSet;

use foldhash::HashSet;
use gputrace_schema::{CaptureRow, KernelRow, SummaryRow, Table};
use gputrace_store::Scan;

use crate::Result;
use crate::load::{Source, for_each_row};
use crate::untimed::is_at_or_beside;

/// What CUPTI gives, or adds to.
pub const OF_THE_PROFILER: [&str; 3] = ["kernel", "copy", "call"];

/// A process, and the first and last step of one step or window.
pub type Stretch = (usize, i64, i64);

pub fn count_steps(stretches: &BTreeSet<Stretch>) -> usize {
    stretches.iter().map(|&(_, first, last)| first.abs_diff(last) as usize + 1).sum()
}

pub fn of_window(steps: &HashSet<(usize, i64)>, index: usize, row: &SummaryRow<'_>) -> Option<Stretch> {
    let (first, last) = row.first_step.zip(row.last_step)?;
    [first, last].iter().all(|&step| steps.contains(&(index, step))).then_some((index, first, last))
}

/// Whether per-event rows are missing for some steps, so that summaries must be read.
pub async fn lacks_detail(source: &Source<'_>) -> Result<bool> {
    let mut was_summarised = false;
    for_each_row!(source, source.scan(Table::Captures, &["reason", "end_ns"]), |_index, row: CaptureRow| {
        was_summarised |= row.reason == CaptureRow::FULL && row.end_ns.is_some();
    })?;
    Ok(was_summarised || source.listing.expired(source.attempt).detail_ns.is_some())
}

/// Those whose kernels were timed throughout. `None` if that is all of them, or there is no device.
pub async fn timed(
    source: &Source<'_>,
    steps: &HashSet<(usize, i64)>,
    from_summaries: bool,
) -> Result<Option<BTreeSet<Stretch>>> {
    let numbers = || steps.iter().map(|&(_, step)| step);
    let Some((first, last)) =
        numbers().min().zip(numbers().max()).filter(|_| source.rows(Table::Devices) > 0)
    else {
        return Ok(None);
    };
    let (mut all, mut timed) = (HashSet::default(), HashSet::default());
    if from_summaries {
        let scan = source.scan(Table::Summaries, &["kind", "first_step", "last_step"]);
        for_each_row!(source, scan, |index, row: SummaryRow| {
            let window = of_window(steps, index, &row);
            all.extend(window);
            timed.extend(window.filter(|_| row.kind == "kernel"));
        })?;
    } else {
        all.extend(steps.iter().map(|&(index, step)| (index, step, step)));
        let scan = Scan { bounds: vec![("step", first..=last)], ..source.scan(Table::Kernels, &["step"]) };
        for_each_row!(source, scan, |index, row: KernelRow| {
            timed.extend(row.step.map(|step| (index, step, step)).filter(|step| all.contains(step)));
        })?;
    }
    if timed.len() == all.len() {
        return Ok(None);
    }
    let (all, mut whole) = (Vec::from_iter(BTreeSet::from_iter(all)), BTreeSet::new());
    for own in all.chunk_by(|one, next| one.0 == next.0) {
        let is_whole = |&at: &usize| !is_at_or_beside(own, at, |one| !timed.contains(one));
        whole.extend((0..own.len()).filter(is_whole).map(|at| own[at]));
    }
    Ok(Some(if whole.is_empty() { timed.into_iter().collect() } else { whole }))
}
