//! `gputrace jobs`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;

use gputrace_analysis::words::{duration, number};
use gputrace_schema::JobName;
use gputrace_store::{Ending, Ledger, Member, Progress, Store};
use serde::Serialize;

use crate::choice::StoreChoice;
use crate::terminal;

/// Heartbeats come every 2 s.
const SILENT_AFTER_NS: i64 = 60_000_000_000;

/// List a store's jobs, a line an attempt, newest first
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    store: StoreChoice,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub struct Attempt {
    pub job: JobName,
    pub attempt: i32,
    state: &'static str,
    pub ranks: u64,
    pub world_size: Option<i32>,
    pub processes: u64,
    hosts: u64,
    started_ns: i64,
    last_seen_ns: i64,
    pub rows: u64,
    pub dropped: u64,
}

impl Attempt {
    pub fn all(job: &JobName, ledger: &Ledger, wanted: impl Fn(uuid::Uuid) -> bool) -> Vec<Self> {
        let mut by_attempt = BTreeMap::<i32, Vec<_>>::new();
        for (_, member, progress) in ledger.processes().filter(|&(process, ..)| wanted(process)) {
            by_attempt.entry(member.attempt).or_default().push((member, progress));
        }
        by_attempt.into_iter().map(|(attempt, processes)| Self::of(job, attempt, &processes)).collect()
    }

    fn of(job: &JobName, attempt: i32, processes: &[(&Member, Progress)]) -> Self {
        let (members, progress) = (
            || processes.iter().map(|(member, _)| member),
            || processes.iter().map(|(_, progress)| progress),
        );
        Self {
            job: job.clone(),
            attempt,
            state: state(processes),
            ranks: members().filter_map(|member| member.rank).collect::<BTreeSet<_>>().len() as u64,
            world_size: members().find_map(|member| member.world_size),
            processes: processes.len() as u64,
            hosts: members().map(|member| &member.host).collect::<BTreeSet<_>>().len() as u64,
            started_ns: members().map(|member| member.started_ns).min().unwrap_or(0),
            last_seen_ns: progress().map(|progress| progress.alive_ns).max().unwrap_or(0),
            rows: progress().map(|progress| progress.rows).sum(),
            dropped: progress().map(|progress| progress.dropped).fold(0, u64::saturating_add),
        }
    }

    pub fn ranks_seen(&self) -> String {
        number(self.ranks)
            + &self.world_size.map(|size| format!(" of {}", number(size as u64))).unwrap_or_default()
    }
}

/// Helpers usually end with no goodbye, so they count only where there is nothing else.
fn state(processes: &[(&Member, Progress)]) -> &'static str {
    let now_ns = gputrace_recorder::wall_ns();
    let only_helpers = processes.iter().all(|(member, _)| member.helper);
    let any = |test: &dyn Fn(&Progress) -> bool| {
        processes.iter().any(|(member, progress)| member.helper == only_helpers && test(progress))
    };
    if any(&|progress| {
        progress.ending.is_none() && now_ns.saturating_sub(progress.alive_ns) < SILENT_AFTER_NS
    }) {
        "running"
    } else if any(&|progress| progress.ending.is_none()) {
        "silent"
    } else if any(&|progress| progress.ending == Some(Ending::Lost)) {
        "lost"
    } else {
        "exited"
    }
}

pub fn jobs(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (mut attempts, mut status) = (Vec::new(), ExitCode::SUCCESS);
    crate::runtime(1)?.block_on(async {
        let store = Store::open(arguments.store.location()).await?;
        for job in store.jobs().await? {
            match store.ledger(&job).await {
                Ok(ledger) => attempts.extend(Attempt::all(&job, &ledger, |_| true)),
                Err(error) => {
                    terminal::say(&format!("job {job} is left out: {error}"));
                    status = ExitCode::FAILURE;
                }
            }
        }
        anyhow::Ok(())
    })?;
    attempts.sort_by_key(|attempt| std::cmp::Reverse(attempt.started_ns));
    if arguments.json {
        terminal::print(&serde_json::to_string(&attempts)?)?;
    } else if attempts.is_empty() {
        terminal::print("no jobs yet")?;
    } else {
        let header = ["JOB", "ATTEMPT", "STATE", "RANKS", "STARTED (UTC)", "DURATION", "ROWS", "DROPPED"];
        terminal::print(&terminal::table(header, attempts.iter().map(line).collect()).join("\n"))?;
    }
    Ok(status)
}

fn line(attempt: &Attempt) -> [String; 8] {
    let started = chrono::DateTime::from_timestamp(attempt.started_ns / 1_000_000_000, 0).unwrap_or_default();
    [
        attempt.job.to_string(),
        attempt.attempt.to_string(),
        attempt.state.into(),
        attempt.ranks_seen(),
        started.naive_utc().to_string(),
        duration(attempt.last_seen_ns.saturating_sub(attempt.started_ns).max(0)),
        number(attempt.rows),
        number(attempt.dropped),
    ]
}
