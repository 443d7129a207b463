//! A store's attempts, as their commits describe them.

use std::collections::{BTreeMap, BTreeSet};

use gputrace_schema::{JobName, ProcessRow, Row, Table, owners};
use gputrace_store::{Ending, Ledger, Member, Progress, Scan, Store, now_ns};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::words::number;

/// Heartbeats come every 2 s.
const SILENT_AFTER_NS: i64 = 60_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Silent,
    Lost,
    Exited,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub job: JobName,
    pub attempt: i32,
    pub state: State,
    pub ranks: u64,
    pub world_size: Option<i32>,
    pub processes: u64,
    pub hosts: u64,
    pub started_ns: i64,
    pub last_seen_ns: i64,
    pub rows: u64,
    pub dropped: u64,
}

#[derive(Debug, Default)]
pub struct Jobs {
    /// Newest first.
    pub attempts: Vec<Attempt>,
    /// A sentence for each job that could not be read.
    pub left_out: Vec<String>,
}

/// An attempt must meet all of these.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Any of these, or if there are none any state.
    pub states: Vec<State>,
    pub user: Option<String>,
    /// Keys, each with the value that it must have, if any.
    pub labels: Vec<(String, Option<String>)>,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Running, Self::Silent, Self::Lost, Self::Exited];

    pub fn as_str(self) -> &'static str {
        ["running", "silent", "lost", "exited"][self as usize]
    }

    /// Helpers usually end with no goodbye, so they count only where there is nothing else.
    fn of(processes: &[(&Member, Progress)]) -> Self {
        let (now_ns, only_helpers) = (now_ns(), processes.iter().all(|(member, _)| member.helper));
        let any = |test: &dyn Fn(&Progress) -> bool| {
            processes.iter().any(|(member, progress)| member.helper == only_helpers && test(progress))
        };
        if any(&|progress| {
            progress.ending.is_none() && now_ns.saturating_sub(progress.alive_ns) < SILENT_AFTER_NS
        }) {
            Self::Running
        } else if any(&|progress| progress.ending.is_none()) {
            Self::Silent
        } else if any(&|progress| progress.ending == Some(Ending::Lost)) {
            Self::Lost
        } else {
            Self::Exited
        }
    }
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
            state: State::of(processes),
            ranks: members().filter_map(|member| member.rank).collect::<BTreeSet<_>>().len() as u64,
            world_size: members().find_map(|member| member.world_size),
            processes: processes.len() as u64,
            hosts: members().map(|member| &member.host).collect::<BTreeSet<_>>().len() as u64,
            // An imported dump with no entries has no time.
            started_ns: members().map(|member| member.started_ns).filter(|&ns| ns != 0).min().unwrap_or(0),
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

impl Filter {
    fn admits(&self, process: &ProcessRow<'_>) -> bool {
        let labels: BTreeMap<String, String> =
            process.labels.and_then(|labels| serde_json::from_str(labels).ok()).unwrap_or_default();
        let has = |(key, wanted): &(String, Option<String>)| {
            labels.get(key).is_some_and(|value| wanted.as_ref().is_none_or(|wanted| wanted == value))
        };
        self.user.as_ref().is_none_or(|user| process.user == Some(user)) && self.labels.iter().all(has)
    }

    /// The commits do not hold users and labels, so those are read only when they are asked for.
    async fn attempts_of(&self, store: &Store, job: &JobName) -> Result<Vec<Attempt>> {
        let mut attempts = Attempt::all(job, &store.ledger(job).await?, |_| true);
        attempts.retain(|attempt| self.states.is_empty() || self.states.contains(&attempt.state));
        if attempts.is_empty() || (self.user.is_none() && self.labels.is_empty()) {
            return Ok(attempts);
        }
        let mut admitted = BTreeSet::new();
        let visit = |batch: &_| {
            for (owner, process) in owners(batch)?.zip(ProcessRow::read_some(batch)?) {
                if !admitted.contains(&owner.attempt) && self.admits(&process) {
                    admitted.insert(owner.attempt);
                }
            }
            Ok(())
        };
        let scan = Scan { columns: Some(&["user", "labels"]), ..Scan::of(Table::Processes) };
        store.scan(&store.listing(job).await?, &scan, visit).await?;
        attempts.retain(|attempt| admitted.contains(&attempt.attempt));
        Ok(attempts)
    }
}

pub async fn list(store: &Store) -> Result<Jobs> {
    select(store, &Filter::default()).await
}

pub async fn select(store: &Store, filter: &Filter) -> Result<Jobs> {
    let mut jobs = Jobs::default();
    for job in store.jobs().await? {
        match filter.attempts_of(store, &job).await {
            Ok(attempts) => jobs.attempts.extend(attempts),
            Err(error) => jobs.left_out.push(format!("job {job} is left out: {error}")),
        }
    }
    jobs.attempts.sort_by_key(|attempt| std::cmp::Reverse(attempt.started_ns));
    Ok(jobs)
}
