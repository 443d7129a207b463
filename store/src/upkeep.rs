//! One pass of compaction and retention over a store. Any number may run at once, beside writers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gputrace_schema::JobName;

use crate::error::Doing;
use crate::listing::FileEntry;
use crate::retention::{Holdings, on_disk};
use crate::{Compaction, JobLog, Result, Retention, Store, StoreError, Turns, layout, nanoseconds, now_ns};

/// How often a job is read that is over and needs nothing. Its name may be used again.
const RESTING_NS: i64 = 900_000_000_000;
/// A job that is over keeps a log of this many records as it is.
const SHORT_LOG: u64 = 16;
const EXPIRY_ROUNDS: usize = 8;
const ORPHAN_NS: i64 = 86_400_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub compaction: Option<Compaction>,
    pub retention: Retention,
    /// Only this one, which then has all of the size to itself.
    pub job: Option<JobName>,
    /// For passes that repeat: how long one may compact, so that retention is not kept waiting.
    pub time_limit: Option<Duration>,
    /// Each merge takes one.
    pub turns: Turns,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub files: u64,
    pub bytes: u64,
}

impl Amount {
    pub(crate) fn of(files: &[FileEntry]) -> Self {
        Self { files: files.len() as u64, bytes: files.iter().map(|file| file.bytes).sum() }
    }
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        (self.files, self.bytes) = (self.files + other.files, self.bytes + other.bytes);
    }
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub merged: Amount,
    /// What those became.
    pub made: Amount,
    pub expired: Amount,
    pub expired_jobs: u64,
    /// As `Retention::bytes` counts them.
    pub kept_bytes: u64,
    /// There was more to compact when the time ran out.
    pub is_cut_short: bool,
    /// One job's trouble does not stop the rest.
    pub errors: Vec<StoreError>,
}

#[derive(Default)]
struct Known {
    holdings: Holdings,
    rests_until_ns: i64,
    /// The job's rewrites at the last sweep.
    swept: u64,
}

pub struct Upkeep {
    store: Store,
    policy: Policy,
    known: BTreeMap<JobName, Known>,
}

impl Upkeep {
    /// The store must be writable.
    pub fn new(store: Store, policy: Policy) -> Self {
        Self { store, policy, known: BTreeMap::new() }
    }

    pub async fn pass(&mut self) -> Outcome {
        self.pass_at(now_ns()).await
    }

    pub(crate) async fn pass_at(&mut self, now_ns: i64) -> Outcome {
        let mut outcome = Outcome::default();
        if let Err(error) = self.try_pass(now_ns, &mut outcome).await {
            outcome.errors.push(error);
        }
        outcome.kept_bytes = self.known.values().map(|known| known.holdings.bytes).sum();
        outcome
    }

    async fn try_pass(&mut self, now_ns: i64, outcome: &mut Outcome) -> Result<()> {
        let (mut jobs, staging) = (self.store.jobs().await?, self.store.jobs_with_staged_files().await?);
        jobs.retain(|job| self.policy.job.as_ref().is_none_or(|only| only == job));
        jobs.sort();
        self.known.retain(|job, _| jobs.binary_search(job).is_ok());
        jobs.retain(|job| {
            staging.contains(job) || self.known.get(job).is_none_or(|known| known.rests_until_ns <= now_ns)
        });
        // From another job each time, so that a large one cannot use up every pass.
        let first = (now_ns / 1000) as usize % jobs.len().max(1);
        jobs.rotate_left(first);
        let deadline = self.policy.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        for job in jobs {
            let tended = self.tend(job, now_ns, deadline, outcome).await;
            outcome.errors.extend(tended.err());
        }
        // After compaction, which may have made room enough. Again if its own records took the room.
        for _ in 0..EXPIRY_ROUNDS {
            let (expired, errors) = (outcome.expired, outcome.errors.len());
            self.expire(now_ns, outcome).await;
            if outcome.expired == expired || outcome.errors.len() > errors {
                break;
            }
        }
        self.delete_orphans(now_ns).await
    }

    async fn expire(&mut self, now_ns: i64, outcome: &mut Outcome) {
        let holdings = self.known.iter().map(|(job, known)| (job, &known.holdings));
        for (job, cut) in self.policy.retention.cuts(holdings, now_ns) {
            let mut log = JobLog::new(self.store.clone(), job);
            let expired = match log.expire(cut, outcome).await {
                Ok(()) => self.note(&mut log, now_ns).await,
                failed => failed,
            };
            outcome.errors.extend(expired.err());
        }
    }

    async fn tend(
        &mut self,
        job: JobName,
        now_ns: i64,
        deadline: Option<Instant>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let mut log = JobLog::new(self.store.clone(), job.clone());
        log.catch_up().await?;
        // A pass after the rewrite, since it looks for what came late.
        let known = self.known.entry(job).or_default();
        if known.swept != log.listing.rewrites {
            self.store.sweep(&mut log.listing).await?;
            known.swept = log.listing.rewrites;
        }
        if let Some(compaction) = self.policy.compaction {
            let compacted = log.compact(compaction, now_ns, deadline, &self.policy.turns, outcome).await;
            outcome.errors.extend(compacted.err());
        }
        self.note(&mut log, now_ns).await
    }

    /// Notes what a job holds, and shortens its log if it is over.
    async fn note(&mut self, log: &mut JobLog, now_ns: i64) -> Result<()> {
        let job = &log.listing.job.clone();
        let compacts = self.policy.compaction.is_some();
        let delay_ns = match self.policy.compaction {
            Some(Compaction::After(delay)) => nanoseconds(delay),
            _ => 0,
        };
        let is_done = log.listing.is_over(now_ns)
            && (delay_ns == 0 || now_ns - log.listing.ledger.time_ns >= delay_ns)
            && log.listing.files.iter().all(|file| !compacts || file.merged_by.is_some());
        // On a full disk this fails, and retention must still learn of the job.
        let tidied = if is_done { self.tidy(log).await } else { Ok(()) };
        let log_bytes = match self.policy.retention.bytes {
            Some(_) => {
                self.store.all_under(&layout::log(job)).await?.iter().map(|file| on_disk(file.size)).sum()
            }
            None => 0,
        };
        let known = self.known.entry(job.clone()).or_default();
        known.holdings = Holdings::of(&log.listing, log_bytes, now_ns);
        let rests = is_done && tidied.is_ok() && known.swept == log.listing.rewrites;
        known.rests_until_ns = if rests { now_ns + RESTING_NS } else { 0 };
        tidied
    }

    async fn tidy(&self, log: &mut JobLog) -> Result<()> {
        let (job, head) = (&log.listing.job.clone(), log.listing.ledger.head);
        let records = head.saturating_sub(self.store.snapshots(job).await?.floor());
        let names = self.store.names(&layout::staging(job)).await?;
        let has_leftovers = names.iter().any(|name| layout::parse_staged(name).is_some());
        if head > 0 && (has_leftovers || records > if log.listing.is_forgotten() { 1 } else { SHORT_LOG }) {
            log.shorten().await?;
        } else {
            self.store.trim(job).await?;
        }
        if log.listing.is_forgotten() {
            self.store.remove_empty_folders(vec![layout::staging(job), layout::claims(job)]).await?;
        }
        Ok(())
    }

    /// What killed writers staged outside any job.
    async fn delete_orphans(&self, now_ns: i64) -> Result<()> {
        let folder = layout::STAGING.into();
        let found = self
            .store
            .objects
            .list_with_delimiter(Some(&folder))
            .await
            .doing("list", self.store.at(&folder))?;
        let old = found.objects.into_iter().filter(|object| {
            object.last_modified.timestamp_nanos_opt().is_some_and(|made_ns| now_ns - made_ns > ORPHAN_NS)
        });
        self.store.delete(old.map(|object| object.location).collect()).await
    }
}
