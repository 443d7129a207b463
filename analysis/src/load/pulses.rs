//! Each rank's last heartbeat, and what was open then.

use gputrace_schema::{HeartbeatRow, PendingRow, Table};
use gputrace_store::Scan;

use super::detail::step_number;
use super::{Names, Source, for_each_row, operations, usable_span};
use crate::Result;
use crate::job::{Job, Operation, Pattern};

/// A rank's last heartbeat is looked for this long before the last that the ledger knows of it.
const RECENT_NS: i64 = 120_000_000_000;

pub(super) async fn load(source: &Source<'_>, job: &mut Job, names: &mut Names) -> Result<()> {
    let ranks = &mut job.ranks;
    let from_ns = ranks.iter().map(|rank| rank.alive_ns - RECENT_NS).min().unwrap_or(0);
    let recent = |table, columns| Scan {
        bounds: vec![("time_ns", from_ns..=i64::MAX)],
        ..source.scan(table, columns)
    };
    for_each_row!(
        source,
        recent(Table::Heartbeats, &["time_ns", "progress_ns", "stalled"]),
        |index, row: HeartbeatRow| {
            let Some((time_ns, _)) = usable_span(Some(row.time_ns), Some(0)) else { continue };
            let (pulse, is_stalled) = (ranks[index].pulse.get_or_insert_default(), row.stalled == Some(true));
            pulse.stalled_ns = pulse.stalled_ns.max(is_stalled.then_some(time_ns));
            if time_ns >= pulse.time_ns {
                let progress_ns = usable_span(row.progress_ns, Some(0)).map(|(time_ns, _)| time_ns);
                (pulse.time_ns, pulse.progress_ns, pulse.is_stalled) = (time_ns, progress_ns, is_stalled);
            }
        }
    )?;
    let columns = ["time_ns", "start_ns", "name", "op", "step"];
    for_each_row!(source, recent(Table::Pending, &columns), |index, row: PendingRow| {
        let rank = &mut ranks[index];
        let pulse = rank.pulse.as_mut().filter(|pulse| pulse.time_ns == row.time_ns);
        let Some((pulse, (start_ns, _))) = pulse.zip(usable_span(row.start_ns, Some(0))) else { continue };
        match row.op {
            // It may have ended since, or have been written as unfinished when its process did.
            Some(_) if rank.operations.iter().rev().take(1024).any(|known| known.start_ns == start_ns) => {}
            Some(op) => {
                let bare = operations::bare(start_ns, names.of(op), Pattern::of(op));
                rank.operations.push(Operation { step: step_number(row.step), is_open: true, ..bare });
            }
            None => pulse.range = pulse.range.take().max(Some((start_ns, row.name.into()))),
        }
    })?;
    Ok(())
}
