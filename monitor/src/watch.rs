//! The watcher's round: find the jobs, follow their commits, look into them, and tell.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use gputrace_schema::JobName;

use crate::job::Job;
use crate::metrics::Gauges;
use crate::pacer::{Pacer, Request};
use crate::roster::Roster;
use crate::webhook::Outbox;
use crate::{Background, Result, Shared, Webhook, locked, noting};

const ROUND: Duration = Duration::from_secs(1);
const FOLLOWED_AT_ONCE: usize = 16;
/// A job that has failed this often is read afresh: it may have been deleted and begun again.
const MAX_FAILURES: u32 = 6;
const WARN_EVERY: Duration = Duration::from_secs(60);

pub struct Watch {
    shared: Arc<Shared>,
    roster: Roster,
    jobs: BTreeMap<JobName, Job>,
    pacer: Pacer,
    outbox: Option<Outbox>,
    warned: Option<Instant>,
}

impl Watch {
    pub fn new(shared: Arc<Shared>, background: Background, webhook: Option<Webhook>) -> Result<Self> {
        Ok(Self {
            roster: Roster::new(webhook.is_some()),
            jobs: BTreeMap::new(),
            pacer: Pacer::start(shared.clone(), background)?,
            outbox: webhook.map(|webhook| Outbox::new(shared.clone(), webhook)),
            warned: None,
            shared,
        })
    }

    pub fn run(mut self) {
        while !self.shared.is_stopped() {
            let began = Instant::now();
            self.find_jobs();
            self.follow_jobs();
            self.look_at_pace();
            self.mark_deliveries();
            self.drop_done_jobs();
            self.shared.metrics.show(self.jobs.values().flat_map(Gauges::of).collect());
            // At least as long as it worked, which leaves it half of one core.
            std::thread::sleep(began.elapsed().max(ROUND.saturating_sub(began.elapsed())));
        }
    }

    /// An outage fails every job in every round.
    fn warn(&mut self, what: &str, error: &dyn std::fmt::Display) {
        self.shared.metrics.note_error();
        if self.warned.is_none_or(|warned| warned.elapsed() >= WARN_EVERY) {
            self.warned = Some(Instant::now());
            self.shared.warn(&format!("the watcher cannot {what}: {error}"));
        }
    }

    fn find_jobs(&mut self) {
        let Self { shared, roster, jobs, .. } = self;
        let found = shared.run(async {
            roster.list(&shared.store).await?;
            jobs.retain(|job, _| roster.has(job));
            let woken = std::mem::take(&mut *locked(&shared.woken));
            woken.into_iter().for_each(|job| roster.wake(job));
            Ok(roster.poll(&shared.store).await)
        });
        for (job, listing) in found.inspect_err(|error| self.warn("list the jobs", error)).unwrap_or_default()
        {
            match listing {
                Ok(listing) => _ = self.jobs.insert(job, Job::new(listing)),
                Err(error) => self.warn(&format!("read job {job}"), &error),
            }
        }
    }

    fn follow_jobs(&mut self) {
        let (shared, now) = (self.shared.clone(), Instant::now());
        let awake = self.jobs.iter_mut().filter(|(_, job)| job.resting_until <= now);
        let store = &shared.store;
        let each = awake.map(|(name, job)| async move { (name.clone(), job.follow(store).await) });
        let all = futures_util::stream::iter(each).buffer_unordered(FOLLOWED_AT_ONCE).collect::<Vec<_>>();
        for (name, followed) in shared.run(async { Ok(all.await) }).unwrap_or_default() {
            let Some(job) = self.jobs.get_mut(&name) else { continue };
            let outcome = shared.run(async {
                followed?;
                job.look_for_stops(&shared, &mut self.outbox).await?;
                match &mut self.outbox {
                    Some(outbox) => job.settle_debts(store, outbox).await,
                    None => Ok(()),
                }
            });
            job.failures = if outcome.is_ok() { 0 } else { job.failures + 1 };
            if let Err(error) = outcome {
                job.resting_until = Instant::now() + ROUND * (1 << (job.failures - 1));
                // Once may be a file that was compacted meanwhile.
                if job.failures > 1 {
                    self.warn(&format!("follow job {name}"), &error);
                }
            }
        }
    }

    fn look_at_pace(&mut self) {
        for (request, look) in self.pacer.answers() {
            let Some(job) = self.jobs.get_mut(&request.job) else { continue };
            job.attempts.get_mut(&request.attempt).into_iter().for_each(|attempt| attempt.note_pace());
            let taken = async { job.take_pace(&self.shared, &mut self.outbox, &request, look?).await };
            if let Err(error) = self.shared.run(taken) {
                self.warn(&format!("analyse job {}", request.job), &error);
            }
        }
        if !self.pacer.is_ready() {
            return;
        }
        let mut waiting = Vec::new();
        for (name, job) in self.jobs.iter().filter(|(_, job)| job.failures == 0) {
            for (&number, attempt) in &job.attempts {
                waiting.extend(attempt.wants_pace().map(|since| (since, name, job, number, attempt)));
            }
        }
        waiting.sort_by_key(|&(since, .., attempt)| (Reverse(attempt.is_over()), since));
        self.pacer.ask(waiting.into_iter().map(|(_, name, job, number, attempt)| {
            let (view, hearing) = (attempt.view(&job.listing, number), &attempt.hearing);
            let request = Request {
                job: name.clone(),
                attempt: number,
                ranks: hearing.counts().running + hearing.counts().ended,
                batches: hearing.batches,
                clock_ns: hearing.clock_ns,
                is_over: view.is_over,
            };
            (request, view)
        }));
    }

    fn mark_deliveries(&mut self) {
        let Some(outbox) = &mut self.outbox else { return };
        let marked = self.shared.run(async {
            for (job, id) in outbox.delivered() {
                noting::mark_delivered(&self.shared.store, &job, &id).await?;
                outbox.forget(&id);
            }
            Ok(())
        });
        if let Err(error) = marked {
            self.warn("note a delivery, so the webhook may get it again", &error);
        }
    }

    fn drop_done_jobs(&mut self) {
        self.jobs.retain(|name, job| {
            let head = match job.failures {
                MAX_FAILURES.. => 0,
                0 if job.is_done(self.outbox.is_some()) => job.listing.ledger.head,
                _ => return true,
            };
            self.roster.put_to_rest(name, head);
            false
        });
    }
}
