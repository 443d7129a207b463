//! The metrics that can explain a slow rank.

use std::collections::BTreeSet;

use gputrace_schema::{MetricRow, Table};
use gputrace_store::Scan;

use super::{Names, Source, for_each_row};
use crate::Result;
use crate::job::{Job, Rank, Reading};

const MAX_ROWS: u64 = 10_000_000;
/// Rounds of readings begin a second apart.
const ROUND_NS: i64 = 900_000_000;
const OF_DEVICES: [&str; 5] = ["throttle_reasons", "sm_clock_mhz", "xid", "ecc_uncorrected_errors", "lost"];

pub(super) async fn load(source: &Source<'_>, job: &mut Job, names: &mut Names) -> Result<()> {
    let columns = ["time_ns", "device", "link", "name", "value"];
    let scan = Scan { newest_rows: MAX_ROWS, ..source.scan(Table::Metrics, &columns) };
    for_each_row!(source, scan, names.begin_batch(), |index, row: MetricRow| {
        // Nearly always 0.
        let is_dull = row.name == "ecc_uncorrected_errors" && row.value == 0;
        if row.link.is_some() || (row.device.is_some() && OF_DEVICES.contains(&row.name) && !is_dull) {
            let (name, link) = (names.in_batch(row.name), row.link.map(|link| names.in_batch(link)));
            source.reaches.trim(Table::Metrics, &mut job.ranks[index].readings);
            job.ranks[index].readings.push(Reading {
                time_ns: row.time_ns,
                value: row.value,
                name,
                link,
                device: row.device,
            });
        }
    })?;
    for rank in &mut job.ranks {
        rank.readings.sort_by_key(|reading| reading.time_ns);
        keep_to_own_devices(rank);
    }
    Ok(())
}

/// The agent reads all the devices that it sees until it has used one, and from then on only those that it uses.
fn keep_to_own_devices(rank: &mut Rank) {
    let of_devices = || rank.readings.iter().rev().filter_map(|one| Some((one.time_ns, one.device?)));
    let Some((last_ns, _)) = of_devices().next() else { return };
    let last_round = of_devices().take_while(|&(time_ns, _)| last_ns.saturating_sub(time_ns) < ROUND_NS);
    let read = BTreeSet::from_iter(last_round.map(|(_, device)| device));
    if read.len() < rank.devices.len() {
        rank.readings.retain(|reading| reading.device.is_none_or(|device| read.contains(&device)));
        rank.other_use.extend(read);
    }
}
