//! One job that is being followed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gputrace_analysis::Finding;
use gputrace_analysis::recent::{self, Look};
use gputrace_store::{Ledger, Listing, Store, now_ns};

use crate::attempt::Attempt;
use crate::hearing::{self, Hearing};
use crate::incidents::is_news;
use crate::noting::{self, Note};
use crate::pacer::Request;
use crate::webhook::{self, Outbox};
use crate::{Alert, Event, Result, Shared};

/// Older faults are no news, and a watcher that is new to a store must not raise them all.
const LOOK_BACK: Duration = Duration::from_secs(3600);

pub struct Job {
    pub listing: Arc<Listing>,
    pub attempts: BTreeMap<i32, Attempt>,
    /// Those that need no watching, for as long as they have these batches.
    settled: BTreeMap<i32, u64>,
    followed_head: Option<u64>,
    /// The findings that the outbox has been given.
    offered: BTreeSet<String>,
    pub failures: u32,
    pub resting_until: Instant,
}

/// By attempt, the batches of those that are too old to watch.
fn old_attempts(ledger: &Ledger) -> BTreeMap<i32, u64> {
    let (attempts, back_ns) = (hearing::attempts(ledger), LOOK_BACK.as_nanos() as i64);
    let newest_ns = attempts.values().map(hearing::alive_ns).max().unwrap_or(0);
    let is_idle = now_ns().saturating_sub(ledger.time_ns) > back_ns;
    let old = attempts
        .iter()
        .filter(|(_, all)| is_idle || newest_ns.saturating_sub(hearing::alive_ns(all)) > back_ns);
    old.map(|(&attempt, processes)| (attempt, hearing::batches(processes))).collect()
}

pub fn needs_watching(ledger: &Ledger, has_webhook: bool) -> bool {
    let old = old_attempts(ledger);
    let is_open = |(attempt, processes): (i32, hearing::Processes<'_>)| {
        !old.contains_key(&attempt) && ledger.examined.get(&attempt) != Some(&hearing::batches(&processes))
    };
    hearing::attempts(ledger).into_iter().any(is_open)
        || (has_webhook && ledger.findings.values().any(webhook::is_owed))
}

impl Job {
    pub fn new(listing: Listing) -> Self {
        Self {
            settled: old_attempts(&listing.ledger),
            listing: Arc::new(listing),
            attempts: BTreeMap::new(),
            followed_head: None,
            offered: BTreeSet::new(),
            failures: 0,
            resting_until: Instant::now(),
        }
    }

    pub async fn follow(&mut self, store: &Store) -> Result<()> {
        store.refresh(Arc::make_mut(&mut self.listing)).await?;
        let (listing, ledger) = (&self.listing, &self.listing.ledger);
        // Its last looks have failed for all this time.
        self.attempts.retain(|_, attempt| attempt.hearing.changed.elapsed() < LOOK_BACK);
        if self.followed_head == Some(ledger.head) {
            return Ok(());
        }
        for (number, processes) in hearing::attempts(ledger) {
            let batches = hearing::batches(&processes);
            if [&self.settled, &ledger.examined].iter().any(|done| done.get(&number) == Some(&batches)) {
                self.attempts.remove(&number);
                continue;
            }
            let new = || Attempt::new(Hearing::new(ledger, &processes));
            let hearing = &mut self.attempts.entry(number).or_insert_with(new).hearing;
            hearing.follow(ledger, &processes);
            hearing.read_heartbeats(store, listing, number).await?;
        }
        self.followed_head = Some(ledger.head);
        Ok(())
    }

    pub async fn look_for_stops(&mut self, shared: &Shared, outbox: &mut Option<Outbox>) -> Result<()> {
        let due = self.attempts.iter().filter(|(_, attempt)| attempt.wants_look());
        for number in Vec::from_iter(due.map(|(&number, _)| number)) {
            let Some(attempt) = self.attempts.get_mut(&number) else { continue };
            let (view, began) = (attempt.view(&self.listing, number), Instant::now());
            let Look { sightings, is_undecided, is_import, step } =
                recent::stops(&shared.store, &view).await?;
            let took = began.elapsed();
            shared.metrics.note_look(took);
            // It tells of another time, and `gputrace nodes` analyses it.
            if is_import {
                self.settled.insert(number, attempt.hearing.batches);
                self.attempts.remove(&number);
                continue;
            }
            let seen = sightings.len();
            let believed = attempt.stop_doubts.weigh(sightings, attempt.hearing.clock_ns);
            self.tell(shared, outbox, (number, step), &believed, None).await?;
            if let Some(attempt) = self.attempts.get_mut(&number) {
                attempt.note_look(&view, took, is_undecided || believed.len() < seen);
            }
        }
        Ok(())
    }

    pub async fn take_pace(
        &mut self,
        shared: &Shared,
        outbox: &mut Option<Outbox>,
        request: &Request,
        look: Look,
    ) -> Result<()> {
        let Some(attempt) = self.attempts.get_mut(&request.attempt) else { return Ok(()) };
        let believed = attempt.pace_doubts.weigh(look.sightings, request.clock_ns);
        let examined = request.is_over.then_some((request.attempt, request.batches));
        self.tell(shared, outbox, (request.attempt, look.step), &believed, examined).await
    }

    async fn tell(
        &mut self,
        shared: &Shared,
        outbox: &mut Option<Outbox>,
        (attempt, step): (i32, Option<i64>),
        findings: &[Finding],
        examined: Option<(i32, u64)>,
    ) -> Result<()> {
        let Listing { job, ledger, .. } = &*self.listing;
        let mut notes = Vec::from_iter(findings.iter().map(|finding| Note::of(job, attempt, step, finding)));
        notes.retain(|note| is_news(&note.noted, ledger.findings.values()));
        if notes.is_empty() && examined.is_none() {
            return Ok(());
        }
        for alert in noting::note(&shared.store, job, notes, examined).await? {
            (shared.log)(Event::Found(&alert));
            shared.metrics.note_finding(&alert.kind);
            if let Some(outbox) = outbox.as_mut().filter(|outbox| outbox.has_room()) {
                self.offered.insert(alert.id.clone());
                outbox.send(alert, true);
            }
        }
        Ok(())
    }

    fn unoffered(&self) -> impl Iterator<Item = &String> {
        let findings = self.listing.ledger.findings.iter();
        findings
            .filter(|(id, noted)| webhook::is_owed(noted) && !self.offered.contains(*id))
            .map(|(id, _)| id)
    }

    /// Takes up what another replica, or an earlier run, found and has not delivered.
    pub async fn settle_debts(&mut self, store: &Store, outbox: &mut Outbox) -> Result<()> {
        let delivered = self.listing.ledger.findings.iter().filter(|(_, noted)| noted.delivered);
        delivered.for_each(|(id, _)| outbox.forget(id));
        let ids = Vec::from_iter(self.unoffered().cloned());
        if !ids.is_empty() && outbox.has_room() {
            Alert::read(store, &self.listing, &ids)
                .await?
                .into_iter()
                .for_each(|alert| outbox.send(alert, false));
            self.offered.extend(ids);
        }
        Ok(())
    }

    pub fn is_done(&self, has_webhook: bool) -> bool {
        self.followed_head.is_some()
            && self.attempts.is_empty()
            && (!has_webhook || self.unoffered().next().is_none())
    }
}
