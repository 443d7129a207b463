//! The lines that end a run: ranks seen, rows, losses, step times, and a query to paste.

use std::collections::{BTreeMap, BTreeSet};

use gputrace_analysis::jobs::Attempt;
use gputrace_analysis::words::{counted, duration, number};
use gputrace_schema::reference::read_parquet_sql;
use gputrace_schema::{GapRow, JobName, ProcessRow, Row, StepRow, Table, owners};
use gputrace_store::{Ledger, Listing, Scan, Store};
use uuid::Uuid;

use crate::terminal;

const MAX_RANK_LINES: usize = 16;
const MAX_GAP_LINES: usize = 8;

#[derive(Default)]
struct Process {
    steps_ns: Vec<i64>,
    revision: i32,
    pid: Option<i32>,
    ending: String,
    /// By source, reason and detail.
    gaps: BTreeMap<[String; 3], Option<i64>>,
}

type Processes = BTreeMap<Uuid, Process>;

/// Returns the last attempt that has ranks, or else the last.
pub async fn print(store: &Store, job: &JobName, ids: &BTreeSet<Uuid>) -> anyhow::Result<Option<i32>> {
    let listing = store.listing(job).await?;
    let (ledger, processes) = (&listing.ledger, read(store, &listing, ids).await?);
    let attempts = Attempt::all(job, ledger, |process| ids.contains(&process));
    for attempt in &attempts {
        let own: Vec<_> = processes
            .iter()
            .filter(|(id, _)| ledger.members.get(id).is_some_and(|member| member.attempt == attempt.attempt))
            .collect();
        terminal::say(&headline(attempt, &own));
        rank_lines(ledger, &own)
            .iter()
            .chain(&gap_lines(&own))
            .for_each(|line| terminal::say_more(&format!("  {line}")));
    }
    if let Some(attempt) = attempts.last() {
        terminal::say("to see more, paste this into DuckDB:");
        terminal::say_more(&format!("  {}", query(store, &listing, attempt, &processes)));
    }
    Ok(attempts.iter().max_by_key(|attempt| attempt.ranks > 0).map(|attempt| attempt.attempt))
}

/// Visits the rows of one table that belong to `processes`.
macro_rules! for_each_row {
    ($store:expr, $job:expr, $processes:expr, |$process:ident, $row:ident: $type:ident| $body:expr) => {
        $store.scan($job, &Scan::of($type::TABLE), |batch| {
            for (owner, $row) in owners(batch)?.zip($type::read(batch)?) {
                if let Some($process) =
                    owner.process.parse().ok().and_then(|id: Uuid| $processes.get_mut(&id))
                {
                    $body;
                }
            }
            Ok(())
        })
    };
}

async fn read(store: &Store, job: &Listing, ids: &BTreeSet<Uuid>) -> anyhow::Result<Processes> {
    let mut processes: Processes = ids.iter().map(|&id| (id, Process::default())).collect();
    for_each_row!(store, job, processes, |process, row: StepRow| process.steps_ns.push(row.duration_ns))
        .await?;
    for_each_row!(store, job, processes, |process, row: ProcessRow| process.revise(&row)).await?;
    for_each_row!(store, job, processes, |process, row: GapRow| {
        add_gap(
            &mut process.gaps,
            [row.source, row.reason, row.detail.unwrap_or_default()].map(Into::into),
            row.count,
        )
    })
    .await?;
    processes.values_mut().for_each(|process| process.steps_ns.sort_unstable());
    Ok(processes)
}

fn add_gap(gaps: &mut BTreeMap<[String; 3], Option<i64>>, key: [String; 3], count: Option<i64>) {
    let total = gaps.entry(key).or_default();
    *total = [*total, count].into_iter().flatten().reduce(i64::saturating_add);
}

impl Process {
    fn revise(&mut self, row: &ProcessRow<'_>) {
        if row.revision >= self.revision {
            (self.revision, self.pid) = (row.revision, row.pid);
            self.ending = match (row.exit_code, row.signal, row.state) {
                (Some(code), ..) => format!("exit {code}"),
                (_, Some(signal), _) => format!("signal {signal}"),
                (.., "lost") => "no goodbye".into(),
                _ => "not yet".into(),
            };
        }
    }

    fn median_ns(&self) -> Option<i64> {
        self.steps_ns.get(self.steps_ns.len().saturating_sub(1) / 2).copied()
    }
}

fn headline(attempt: &Attempt, processes: &[(&Uuid, &Process)]) -> String {
    let others = attempt.processes - attempt.ranks;
    let ranks = format!(
        "{} {}",
        attempt.ranks_seen(),
        if attempt.world_size.map_or(attempt.ranks, |size| size as u64) == 1 { "rank" } else { "ranks" }
    );
    let who = match (attempt.ranks, others) {
        (0, _) => format!("{} with no rank", counted(others, "process", "processes")),
        (_, 0) => ranks,
        _ => format!("{ranks} and {}", counted(others, "other process", "other processes")),
    };
    let losses = match attempt.dropped {
        0 if processes.iter().all(|(_, process)| process.gaps.is_empty()) => "nothing lost".into(),
        0 => "with gaps".into(),
        dropped => format!("{} lost", number(dropped)),
    };
    format!(
        "job {}, attempt {}: {who}, {}, {losses}",
        attempt.job,
        attempt.attempt,
        counted(attempt.rows, "row", "rows")
    )
}

/// Of many ranks, those that ended badly and then the slowest.
fn rank_lines(ledger: &Ledger, processes: &[(&Uuid, &Process)]) -> Vec<String> {
    let with_member = processes.iter().filter_map(|&(id, process)| Some((ledger.members.get(id)?, process)));
    let mut shown: Vec<_> = with_member.filter(|(member, _)| !member.helper).collect();
    shown.sort_by_key(|(_, process)| (process.ending == "exit 0", std::cmp::Reverse(process.median_ns())));
    let hidden = shown.split_off(shown.len().min(MAX_RANK_LINES));
    shown.sort_by_key(|(member, process)| (member.rank.is_none(), member.rank, process.pid));
    let time = |time_ns: Option<i64>| time_ns.map_or("-".into(), duration);
    let rows: Vec<_> = (shown.iter())
        .map(|(member, process)| {
            [
                member.rank.map_or(format!("pid {}", process.pid.unwrap_or(0)), |rank| rank.to_string()),
                number(process.steps_ns.len() as u64),
                time(process.median_ns()),
                time(process.steps_ns.last().copied()),
                process.ending.clone(),
            ]
        })
        .collect();
    let mut lines = if rows.is_empty() {
        Vec::new()
    } else {
        terminal::table(["rank", "steps", "median step", "slowest step", "ended"], rows)
    };
    if !hidden.is_empty() {
        let medians = || hidden.iter().filter_map(|(_, process)| process.median_ns());
        lines.push(format!(
            "and {} more, with medians from {} to {}",
            hidden.len(),
            time(medians().min()),
            time(medians().max())
        ));
    }
    lines
}

fn gap_lines(processes: &[(&Uuid, &Process)]) -> Vec<String> {
    let mut gaps = BTreeMap::new();
    processes
        .iter()
        .flat_map(|(_, process)| &process.gaps)
        .for_each(|(key, &count)| add_gap(&mut gaps, key.clone(), count));
    let line = |([source, reason, detail], count): (&[String; 3], &Option<i64>)| {
        let count = count.map(|count| format!("{} ", number(count.max(0) as u64))).unwrap_or_default();
        format!("gap in {source}, {count}{reason}: {detail}")
    };
    let more = (gaps.len() > MAX_GAP_LINES)
        .then(|| format!("and {} more in the table `gaps`", gaps.len() - MAX_GAP_LINES));
    gaps.iter().take(MAX_GAP_LINES).map(line).chain(more).collect()
}

fn query(store: &Store, listing: &Listing, attempt: &Attempt, processes: &Processes) -> String {
    let from = |table| {
        format!(
            "FROM {} WHERE attempt = {}",
            read_parquet_sql(store.location(), table, Some(attempt.job.as_str())),
            attempt.attempt
        )
    };
    let totals = "sum(count) AS count, sum(total_ns) / 1e6 AS total_ms";
    if listing.rows(Table::Kernels, attempt.attempt) > 0 {
        format!(
            "SELECT name, {totals} {} AND kind = 'kernel' GROUP BY ALL ORDER BY total_ms DESC LIMIT 20;",
            from(Table::Summaries)
        )
    } else if processes.values().any(|process| !process.steps_ns.is_empty()) {
        format!(
            "SELECT rank, count(*) AS steps, median(duration_ns) / 1e6 AS median_ms {} GROUP BY rank ORDER BY rank;",
            from(Table::Steps)
        )
    } else {
        // A table with no rows for this job has no folder for it, and every table has one for `none`.
        let summaries = read_parquet_sql(store.location(), Table::Summaries, None);
        let (job, attempt) = (&attempt.job, attempt.attempt);
        format!(
            "SELECT rank, name, {totals} FROM {summaries} WHERE job = '{job}' AND attempt = {attempt} GROUP BY ALL ORDER BY total_ms DESC LIMIT 20;"
        )
    }
}
