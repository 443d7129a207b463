//! Summaries, for ranks that sent no per-event rows and for jobs that sent too many to read.

use foldhash::HashMap;
use gputrace_schema::classify::{self, Category};
use gputrace_schema::{SummaryRow, Table};
use gputrace_store::Scan;

use super::detail::is_launch;
use super::{Names, Part, Source, for_each_row, usable_span};
use crate::Result;
use crate::job::{Doing, Job, Rank, Shape, Window};

const MAX_ROWS: u64 = 10_000_000;
const COVERED: [&str; 4] = ["compute", "communication", "kernel", "busy"];

fn is_pairwise(op: &str) -> bool {
    op.starts_with("send") || op == "recv"
}

impl Window {
    /// All that these functions read but `max_ns`, which only findings need.
    pub(super) const COLUMNS: [&str; 10] = [
        "start_ns",
        "duration_ns",
        "kind",
        "name",
        "comm",
        "device",
        "first_step",
        "last_step",
        "count",
        "total_ns",
    ];

    pub(super) fn of(row: &SummaryRow<'_>) -> Self {
        let steps = row.first_step.zip(row.last_step);
        let steps = steps.filter(|&(first, last)| (0..=last).contains(&first) && last < i32::MAX.into());
        Self { start_ns: row.start_ns, duration_ns: row.duration_ns, steps, ..Self::default() }
    }

    /// Counts a row of collectives or of a device's time. Of any row, it gives the total.
    #[inline]
    pub(super) fn add(&mut self, row: &SummaryRow<'_>) -> i64 {
        let total_ns = row.total_ns.unwrap_or(0).clamp(0, 1 << 50);
        match row.kind {
            "collective" => {
                self.collective_ns += total_ns;
                if is_pairwise(row.name) {
                    self.pairwise += row.count.unwrap_or(1).clamp(1, 1 << 40);
                    self.pairwise_ns += total_ns;
                } else {
                    self.longest_collective_ns = self.longest_collective_ns.max(row.max_ns.unwrap_or(0));
                }
            }
            "device" => {
                let covered_ns = self.covered_ns.entry(row.device.unwrap_or(0)).or_default();
                COVERED.iter().position(|&name| name == row.name).inspect(|&at| covered_ns[at] += total_ns);
            }
            _ => {}
        }
        total_ns
    }

    pub(super) fn add_group(&mut self, row: &SummaryRow<'_>, total_ns: i64, names: &mut Names) {
        let group = row.comm.map(|comm| names.in_batch(comm));
        match is_pairwise(row.name) {
            true => self.pairwise_in.extend(group),
            false => self.groups.push((group, total_ns as f32)),
        }
    }
}

pub(super) async fn load(
    source: &Source<'_>,
    job: &mut Job,
    names: &mut Names,
    parts: &[Part],
) -> Result<()> {
    let (Job { ranks, shapes, .. }, mut known) = (job, HashMap::default());
    let columns = [&Window::COLUMNS[..], &["max_ns"]].concat();
    let until_ns = parts.iter().map(|part| *part.time_ns.end()).max().unwrap_or(i64::MAX);
    let scan = Scan {
        bounds: vec![("start_ns", i64::MIN..=until_ns)],
        newest_rows: if until_ns == i64::MAX { MAX_ROWS } else { u64::MAX },
        ..source.scan(Table::Summaries, &columns)
    };
    for_each_row!(source, scan, names.begin_batch(), |index, row: SummaryRow| {
        let middle = usable_span(Some(row.start_ns), Some(row.duration_ns / 2));
        if !middle.is_some_and(|(_, middle_ns)| parts[index].has(None, middle_ns)) {
            continue;
        }
        let Rank { windows, has_launched, .. } = &mut ranks[index];
        if windows.last().is_none_or(|window| window.start_ns != row.start_ns) {
            source.reaches.trim(Table::Summaries, windows);
            windows.last_mut().into_iter().for_each(|last| last.kernels.shrink_to_fit());
            windows.push(Window::of(&row));
        }
        let Some(window) = windows.last_mut() else { continue };
        let total_ns = window.add(&row);
        match row.kind {
            "kernel" => {
                let (name, count) = (names.in_batch(row.name), row.count.unwrap_or(0).clamp(0, 1 << 40));
                let shape = *known.entry(name).or_insert_with(|| {
                    let is_compute = classify::kernel_category(row.name) == Category::Compute;
                    shapes.push(Shape { name, is_compute, count: 0, total_ns: 0, estimate_ns: None });
                    shapes.len() - 1
                });
                shapes[shape].count += count;
                shapes[shape].total_ns = shapes[shape].total_ns.saturating_add(total_ns);
                window.kernels.push((shape as u32, count as f32, total_ns as f32));
            }
            "collective" => window.add_group(&row, total_ns, names),
            "call" => *has_launched = *has_launched || is_launch(row.name),
            kind => {
                let cause = Doing::ALL[..Doing::CAUSES].iter().position(|&(_, name)| name == kind);
                cause.inspect(|&at| window.causes_ns[at] += total_ns);
            }
        }
    })?;
    ranks.iter_mut().for_each(|rank| rank.windows.sort_by_key(|window| window.start_ns));
    Ok(())
}
