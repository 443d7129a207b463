//! Who the ranks are, how they ended, and what they say they missed.

use std::collections::BTreeSet;

use gputrace_schema::{DeviceRow, GapRow, ProcessRow, Row, Table, owners};
use gputrace_store::Scan;
use serde_json::Value;

use super::{Source, for_each_row};
use crate::Result;
use crate::job::{Device, End, Gap, Job, Rank};

/// In what Gloo, NCCL and vLLM's queues raise once a peer has gone.
const OF_A_PEERS_END: [&str; 5] =
    [" by peer", " by remote peer", "remote process exited", "Broken pipe", "RuntimeError: cancelled"];
/// How much longer another rank may seem to live: if it was killed too or its end is not yet known, and otherwise.
const KILLED_TOGETHER_NS: i64 = 1_000_000_000;
const ENDED_TOGETHER_NS: i64 = 50_000_000;

pub fn attributes(attrs: Option<&str>) -> Value {
    attrs.and_then(|attrs| serde_json::from_str(attrs).ok()).unwrap_or_default()
}

fn revise(rank: &mut Rank, row: &ProcessRow<'_>) {
    let attributes = attributes(row.attrs);
    (rank.pid, rank.host, rank.node) = (row.pid, row.host.map(Into::into), row.node.map(Into::into));
    rank.found_dead_ns = attributes["found_dead_ns"].as_i64();
    let raised_ns = attributes["raised_ns"].as_i64().map(|time_ns| time_ns.clamp(-(1 << 60), 1 << 62));
    let is_own = |error: &&str| !OF_A_PEERS_END.iter().any(|sign| error.contains(sign));
    rank.raised = raised_ns.zip(attributes["raised"].as_str().filter(is_own).map(Into::into));
    rank.end = match (attributes["format"].as_str(), row.exit_code, row.signal) {
        (Some("flight_recorder"), ..) => End::Dump,
        (Some(_), ..) => End::Trace,
        (_, Some(code), _) => End::Exit(code),
        (.., Some(signal)) => End::Signal(signal),
        _ if row.state == "running" => End::NotYet,
        _ => End::Lost,
    };
    // One that is dumping core may be killed too, and keeps its own signal.
    let killer_pid = attributes["killer_pid"].as_i64().and_then(|pid| pid.try_into().ok());
    rank.killer_pid = killer_pid.filter(|_| matches!(rank.end, End::Signal(9) | End::Lost));
}

/// A rank that was killed while others ran on is their cause of death, whoever killed it.
fn note_dismissals(ranks: &mut [Rank]) {
    let surely_alive_ns = |rank: &Rank| match rank.killer_pid.is_some() || rank.end == End::NotYet {
        true => rank.alive_ns - KILLED_TOGETHER_NS,
        false => rank.alive_ns - ENDED_TOGETHER_NS,
    };
    let last_ns = ranks.iter().map(surely_alive_ns).max();
    for rank in ranks {
        rank.was_dismissed =
            rank.killer_pid.is_some() && rank.killer_pid != rank.pid && Some(rank.alive_ns) >= last_ns;
    }
}

pub async fn load(source: &Source<'_>) -> Result<Job> {
    let (ledger, all) = (&source.listing.ledger, |table| Scan { columns: None, ..source.scan(table, &[]) });
    let new = |index: usize| Rank {
        process: source.processes[index],
        rank: source.members[index].rank,
        alive_ns: source.progress[index].alive_ns.clamp(-(1 << 60), 1 << 62),
        ..Rank::default()
    };
    let mut ranks: Vec<_> = (0..source.processes.len()).map(new).collect();
    let mut revisions = vec![i32::MIN; ranks.len()];
    for_each_row!(
        source,
        all(Table::Processes),
        |index, row: ProcessRow| if row.revision >= revisions[index] {
            revisions[index] = row.revision;
            revise(&mut ranks[index], &row);
        }
    )?;
    note_dismissals(&mut ranks);
    for_each_row!(source, all(Table::Devices), |index, row: DeviceRow| {
        ranks[index].devices.insert(
            row.device,
            Device {
                is_nvidia: row.vendor.is_none_or(|vendor| vendor == "nvidia"),
                name: row.name.map(Into::into),
                uuid: row.uuid.map(Into::into),
                memory_bytes: row.memory_bytes.filter(|&bytes| bytes > 0),
            },
        )
    })?;

    let mut gaps = Vec::new();
    let add_gaps = |batch: &_| {
        for (owner, row) in
            owners(batch)?.zip(GapRow::read(batch)?).filter(|(owner, _)| owner.attempt == source.attempt)
        {
            let rank = source.index_of(owner.process).and_then(|index| ranks[index].rank);
            let [source, reason, detail] =
                [row.source, row.reason, row.detail.unwrap_or_default()].map(Into::into);
            gaps.push(Gap { rank, source, reason, count: row.count, detail });
        }
        Ok(())
    };
    source.store.scan(&source.listing, &source.reaches.narrow(&all(Table::Gaps)), add_gaps).await?;

    Ok(Job {
        store: source.store.location().into(),
        name: source.listing.job.clone(),
        attempt: source.attempt,
        attempts: ledger.members.values().map(|member| member.attempt).collect::<BTreeSet<_>>().len(),
        world_size: source.members.iter().filter_map(|member| member.world_size).max(),
        other_processes: ledger.members.values().filter(|member| member.attempt == source.attempt).count()
            - ranks.len(),
        ranks,
        names: Vec::new(),
        comms: Vec::new(),
        shapes: Vec::new(),
        gaps,
        stacks: Default::default(),
        batches: Default::default(),
        detail_share: None,
        includes_end: true,
        infers_open: false,
    })
}
