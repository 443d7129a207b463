//! What is wrong with a job. A false accusation drains a good node, so in doubt no rank is named.

mod code;
mod comparison;
mod crash;
mod hang;
mod health;
mod imbalance;
mod incomplete;
mod lags;
mod late;
mod leak;
mod mismatch;
mod network;
mod oom;
mod quiet;
mod stacks;
mod straggler;
mod stuck;
mod suspects;
mod wait_graph;

use gputrace_schema::Table;
use gputrace_schema::reference::read_parquet_sql;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::suspects::Suspects;
use crate::job::{Job, Rank};
use crate::study::Study;
use crate::what_if::WhatIf;
use crate::words;

/// Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Oom,
    Mismatch,
    Crash,
    Hang,
    Leak,
    Straggler,
    SlowGroup,
    Imbalance,
    Idle,
    Late,
    DifferentBuilds,
    Jit,
    Incomplete,
}

impl Kind {
    pub const ALL: [(Self, &str); 13] = [
        (Self::Oom, "oom"),
        (Self::Mismatch, "mismatch"),
        (Self::Crash, "crash"),
        (Self::Hang, "hang"),
        (Self::Leak, "leak"),
        (Self::Straggler, "straggler"),
        (Self::SlowGroup, "slow_group"),
        (Self::Imbalance, "imbalance"),
        (Self::Idle, "idle"),
        (Self::Late, "late"),
        (Self::DifferentBuilds, "different_builds"),
        (Self::Jit, "jit"),
        (Self::Incomplete, "incomplete"),
    ];

    pub fn as_str(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    pub fn is_fault(self) -> bool {
        self < Self::Idle
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    /// Only the culprits.
    pub ranks: Vec<i32>,
    pub cause: &'static str,
    pub summary: String,
    pub nodes: Vec<String>,
    pub device_uuids: Vec<String>,
    pub since_ns: Option<i64>,
    /// Of the job's time, so far.
    pub lost_ns: Option<i64>,
    pub action: String,
    /// For DuckDB.
    pub query: String,
    pub evidence: Value,
    #[serde(skip)]
    pub culprits: Vec<Culprit>,
}

/// This JSON is stored, in `findings`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Culprit {
    pub process: uuid::Uuid,
    pub rank: Option<i32>,
    pub node: Option<String>,
    pub device_uuids: Vec<String>,
}

impl Finding {
    /// `culprits` are indexes of ranks.
    fn new(job: &Job, kind: Kind, cause: &'static str, culprits: &[usize]) -> Self {
        let distinct =
            |texts: Vec<&String>| std::collections::BTreeSet::from_iter(texts).into_iter().cloned().collect();
        let describe = |rank: &Rank| Culprit {
            process: rank.process,
            rank: rank.rank,
            node: rank.node.clone(),
            device_uuids: rank.devices_in_use().filter_map(|(_, device)| device.uuid.clone()).collect(),
        };
        let mut each = Vec::from_iter(culprits.iter().map(|&index| describe(&job.ranks[index])));
        each.sort_by_key(|culprit| culprit.rank);
        Self {
            kind,
            ranks: job.numbers(culprits.iter().copied()),
            cause,
            summary: String::new(),
            nodes: distinct(each.iter().filter_map(|culprit| culprit.node.as_ref()).collect()),
            device_uuids: distinct(each.iter().flat_map(|culprit| &culprit.device_uuids).collect()),
            since_ns: None,
            lost_ns: None,
            action: String::new(),
            query: String::new(),
            evidence: Value::Null,
            culprits: each,
        }
    }

    /// Where the culprits run, for a sentence that says what to look at.
    fn place(&self) -> String {
        match self.nodes.len() {
            0 => verb(self.ranks.len().max(1), "its node", "their nodes").into(),
            count => format!("{} {}", verb(count, "node", "nodes"), words::some(&self.nodes)),
        }
    }
}

/// As a sentence begins: `Rank 5 (node gpu07, device 0: NVIDIA H100)`.
fn subject(job: &Job, culprits: &[usize]) -> String {
    let (known, mut details) = (Finding::new(job, Kind::Idle, "", culprits), Vec::new());
    details.extend((!known.nodes.is_empty()).then(|| known.place()));
    if let [only] = *culprits
        && let [(index, device)] = job.ranks[only].devices_in_use().collect::<Vec<_>>()[..]
    {
        let model = device.name.as_ref().map(|name| format!(": {name}")).unwrap_or_default();
        details.push(format!("device {index}{model}"));
    }
    let pids: Vec<_> = culprits
        .iter()
        .map(|&index| job.ranks[index].pid.map_or("?".into(), |pid| pid.to_string()))
        .collect();
    let who = if known.ranks.is_empty() {
        format!("process {}", words::some(&pids))
    } else {
        words::ranks(&known.ranks)
    };
    words::capitalised(&who)
        + &if details.is_empty() { String::new() } else { format!(" ({})", details.join(", ")) }
}

/// The form that agrees with `count` subjects.
fn verb(count: usize, one: &'static str, many: &'static str) -> &'static str {
    if count == 1 { one } else { many }
}

/// A `FROM` and the start of a `WHERE`, for this attempt's rows of a table.
fn rows_of(job: &Job, table: Table) -> String {
    format!(
        "FROM {} WHERE job = '{}' AND attempt = {}",
        read_parquet_sql(&job.store, table, None),
        job.name,
        job.attempt
    )
}

pub(crate) fn find(study: &Study<'_>, what_if: Option<&WhatIf>) -> Vec<Finding> {
    let stopped = || if study.job.includes_end { how_it_stopped(study) } else { Vec::new() };
    let (mut findings, Suspects { slow: suspects, late }) =
        rayon::join(stopped, || suspects::find(study, what_if));
    let (stragglers, others) = rayon::join(
        || straggler::describe(study, what_if, &suspects),
        || [network::find(study, &suspects), imbalance::find(study, what_if, &suspects)],
    );
    findings
        .extend(stragglers.into_iter().chain(others.into_iter().flatten()).chain(incomplete::find(study)));
    findings.extend(code::find(study.job).chain(leak::find(study.job)).chain(late::describe(study, &late)));
    complete(study, findings)
}

/// Only what stops a job: `oom`, `mismatch`, `crash`, `hang` and `idle`.
pub(crate) fn find_stops(study: &Study<'_>) -> Vec<Finding> {
    complete(study, how_it_stopped(study))
}

fn complete(study: &Study<'_>, mut findings: Vec<Finding>) -> Vec<Finding> {
    if let Some(oom) = oom::find(study.job) {
        // That is why it ended, and need not be told twice.
        let is_told = |finding: &Finding| {
            finding.kind == Kind::Crash && finding.ranks.iter().all(|rank| oom.ranks.contains(rank))
        };
        findings.retain(|finding| !is_told(finding));
        findings.push(oom);
    }
    for finding in &mut findings {
        stacks::cite(study.job, finding);
        health::cite(study.job, finding);
    }
    findings
        .sort_by_key(|finding| (finding.kind, finding.ranks.is_empty(), std::cmp::Reverse(finding.lost_ns)));
    findings
}

/// A mismatch hangs or kills its peers, and a hang ends in their timeouts. Only the first is the cause.
fn how_it_stopped(study: &Study<'_>) -> Vec<Finding> {
    let stuck = stuck::find(study);
    let (hangs, crash) = (hang::find(study, &stuck), crash::find(study));
    let is_in_trouble = crash.is_some() || hangs.iter().any(|finding| finding.kind.is_fault());
    let by_order = || {
        Some((
            mismatch::by_pair(study.job)
                .or_else(|| mismatch::by_order(study.job, &stuck))
                .filter(|_| is_in_trouble)?,
            true,
        ))
    };
    let mismatch = mismatch::by_number(study).or_else(by_order);
    let mut findings = match crash {
        _ if mismatch.as_ref().is_some_and(|&(_, is_last)| is_last) => Vec::new(),
        Some(crash) if hangs.iter().all(|finding| !finding.kind.is_fault()) => vec![crash],
        _ => hangs,
    };
    findings.extend(mismatch.map(|(finding, _)| finding));
    findings
}
