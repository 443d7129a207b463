//! The analyses for a watcher: on the end of an attempt, and wary of ranks whose rows are only late.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use gputrace_store::{Listing, Store};
use uuid::Uuid;

use crate::findings::{self, Finding, Kind};
use crate::job::{End, Job, Rank};
use crate::load::Source;
use crate::load::recent::{self, Purpose};
use crate::study::Study;
use crate::what_if::WhatIf;
use crate::{Result, steps, words};

/// Heartbeats come every 2 s, and a commit gathers them for 3.
pub const UNHEARD_AFTER_NS: i64 = 7_000_000_000;
/// By then a rank whose replica was killed has found another.
const GRACE_OF_A_MACHINE_NS: i64 = 12_000_000_000;
/// And by then one whose replica froze or was cut off.
const GRACE_NS: i64 = 60_000_000_000;
/// Beside a few steps, how long before its peers began to wait a rank that froze may last have been heard.
const FROZE_WITHIN_NS: i64 = 10_000_000_000;
const MIN_STEPS_OF_OPERATIONS: usize = 4;

/// An attempt as a watcher knows it.
#[derive(Clone)]
pub struct View {
    pub listing: Arc<Listing>,
    pub attempt: i32,
    /// When its latest sign of life was committed, if the watcher saw that.
    pub heard_ns: Option<i64>,
    /// The processes from which nothing has come while the others were heard, and for how long.
    pub unheard: HashMap<Uuid, i64>,
    /// Nothing more is expected of it.
    pub is_over: bool,
}

pub struct Sighting {
    pub finding: Finding,
    /// If not, it is to be believed only if later rows show it too.
    pub is_certain: bool,
}

#[derive(Default)]
pub struct Look {
    /// Only faults.
    pub sightings: Vec<Sighting>,
    /// A fault is held back until more is known.
    pub is_undecided: bool,
    pub is_import: bool,
    /// The last that any rank has finished.
    pub step: Option<i64>,
}

impl Look {
    fn of(job: &Job) -> Self {
        let marked = job.ranks.iter().filter(|rank| rank.step_source != Some("inferred"));
        Self {
            is_import: job.ranks.iter().any(|rank| rank.end.is_import()),
            step: marked.filter_map(|rank| rank.steps.last()).map(|step| step.number.into()).max(),
            ..Self::default()
        }
    }
}

/// Hangs, mismatches, crashes and ranks out of memory.
pub async fn stops(store: &Store, view: &View) -> Result<Look> {
    let source = Source::of(store, view.listing.clone(), Some(view.attempt)).await?;
    let mut job = recent::load(source, view.heard_ns, Purpose::Stops).await?;
    // What they were last seen to wait for may have come long since.
    for rank in job.ranks.iter_mut().filter(|rank| is_unheard(view, rank)) {
        rank.operations.retain(|operation| !operation.is_open);
        rank.pulse = None;
        rank.heaps.clear();
    }
    steps::infer(&mut job);
    let (mut look, judge) = (Look::of(&job), Judge { job: &job, view });
    for finding in findings::find_stops(&Study::of(&job)).into_iter().filter(|found| found.kind.is_fault()) {
        match judge.weigh(finding) {
            Some(sighting) => look.sightings.push(sighting),
            None => look.is_undecided = true,
        }
    }
    // A hang that accuses nobody adds nothing to a fault that does.
    let is_vague = |found: &Sighting| found.finding.kind == Kind::Hang && found.finding.culprits.is_empty();
    if !look.sightings.iter().all(is_vague) {
        look.sightings.retain(|found| !is_vague(found));
    }
    Ok(look)
}

/// Stragglers, slow groups, imbalance, leaks, and ranks out of memory that have neither ended nor stalled.
pub async fn pace(store: &Store, view: &View) -> Result<Look> {
    let source = Source::of(store, view.listing.clone(), Some(view.attempt)).await?;
    let is_whole = recent::is_small(&source);
    let mut job = match is_whole {
        true => recent::whole(source).await?,
        false => recent::load(source, view.heard_ns, Purpose::Pace).await?,
    };
    let is_scant = |rank: &Rank| {
        rank.operations.chunk_by(|one, next| one.step == next.step).count() < MIN_STEPS_OF_OPERATIONS
    };
    // A part of a step would put a rank among the wrong equals.
    if !is_whole && job.ranks.iter().any(is_scant) {
        job.ranks.iter_mut().for_each(|rank| rank.operations.clear());
    }
    job.includes_end = false;
    steps::infer(&mut job);
    let mut study = Study::of(&job);
    // With no kernels read, all of a step but its operations would pass for the host's time.
    if !is_whole {
        study.periods.ranks.iter_mut().for_each(Vec::clear);
    }
    let found = findings::find(&study, WhatIf::of(&study, i32::MIN..=i32::MAX).as_ref());
    let faults = found.into_iter().filter(|finding| finding.kind.is_fault());
    let sightings = faults.map(|finding| Sighting { finding, is_certain: view.is_over }).collect();
    Ok(Look { sightings, ..Look::of(&job) })
}

fn is_unheard(view: &View, rank: &Rank) -> bool {
    rank.end == End::NotYet && (rank.pulse.is_none() || view.unheard.contains_key(&rank.process))
}

fn accuse_nobody(finding: &mut Finding) {
    (finding.ranks, finding.nodes, finding.device_uuids, finding.culprits) = Default::default();
}

struct Judge<'a> {
    job: &'a Job,
    view: &'a View,
}

impl Judge<'_> {
    /// `None` if it is too early to tell.
    fn weigh(&self, mut finding: Finding) -> Option<Sighting> {
        let accused = BTreeSet::from_iter(finding.culprits.iter().map(|culprit| culprit.process));
        let unheard = Vec::from_iter(self.job.ranks.iter().filter(|rank| is_unheard(self.view, rank)));
        let silent = Vec::from_iter(unheard.iter().copied().filter(|rank| accused.contains(&rank.process)));
        let who = |ranks: &[&Rank]| words::ranks(&Vec::from_iter(ranks.iter().filter_map(|rank| rank.rank)));
        let is_certain = match finding.kind {
            Kind::Hang if !silent.is_empty() => {
                if !self.has_had_time(&unheard) {
                    return None;
                }
                if !silent.iter().all(|rank| self.fell_silent_with(rank, &finding)) {
                    finding.summary = format!(
                        "Ranks are blocked in an operation, and nothing tells by whom: the job had gone on \
                         without word from {}.",
                        who(&silent)
                    );
                    finding.action = "Look at those ranks' logs, and at their way to the collector.".into();
                    accuse_nobody(&mut finding);
                }
                true
            }
            // They may be unable to reach the collector.
            Kind::Hang if finding.cause == "no_data" => {
                accuse_nobody(&mut finding);
                false
            }
            Kind::Hang => self.is_at_a_standstill(&finding, &accused),
            Kind::Crash if !unheard.is_empty() && !self.view.is_over && !self.has_had_time(&unheard) => {
                return None;
            }
            // A node that vanishes says nothing, and its peers fail.
            Kind::Crash if !unheard.is_empty() && self.may_have_followed(&accused) => {
                finding.summary +=
                    &format!(" Nothing has come from {}, which may be the cause.", who(&unheard));
                finding.action = "Check first whether the silent ranks' nodes are up.".into();
                accuse_nobody(&mut finding);
                true
            }
            // Word of an earlier death may still be on its way, or a refused rank may get over it.
            Kind::Crash | Kind::Oom => false,
            _ => true,
        };
        Some(Sighting { finding, is_certain: is_certain || self.view.is_over })
    }

    /// The ranks of one replica lie anywhere, so only one rank or one whole host is soon taken for frozen.
    fn has_had_time(&self, unheard: &[&Rank]) -> bool {
        let host = &unheard[0].host;
        let on_that_host = self.job.ranks.iter().filter(|rank| rank.host == *host).count();
        let is_one_machine = unheard.len() == 1
            || (unheard.len() == on_that_host && unheard.iter().all(|rank| rank.host == *host));
        let grace_ns = if is_one_machine { GRACE_OF_A_MACHINE_NS } else { GRACE_NS };
        unheard.iter().all(|rank| self.view.unheard.get(&rank.process).is_some_and(|&ns| ns >= grace_ns))
    }

    /// If the job made steps after a rank's last word, that rank only lost its collector.
    fn fell_silent_with(&self, rank: &Rank, finding: &Finding) -> bool {
        let step_ns = self.job.ranks.iter().find_map(Rank::median_step_ns).unwrap_or(0);
        let reach_ns = FROZE_WITHIN_NS.saturating_add(step_ns.saturating_mul(2));
        finding.since_ns.is_some_and(|since_ns| since_ns.saturating_sub(rank.alive_ns) <= reach_ns)
    }

    fn may_have_followed(&self, accused: &BTreeSet<Uuid>) -> bool {
        const SIGABRT: i32 = 6;
        let mut culprits = self.job.ranks.iter().filter(|rank| accused.contains(&rank.process));
        culprits.any(|rank| rank.raised.is_some() || matches!(rank.end, End::Exit(_) | End::Signal(SIGABRT)))
    }

    /// Ranks' last heartbeats are seconds apart. If a wait has just ended, some show it and others show
    /// ranks that have gone on, which would look absent.
    fn is_at_a_standstill(&self, finding: &Finding, accused: &BTreeSet<Uuid>) -> bool {
        let quiet_ns = (finding.lost_ns.unwrap_or(i64::MAX) / 2).min(UNHEARD_AFTER_NS);
        let is_moving = |rank: &&Rank| {
            let pulse = rank.pulse.as_ref().filter(|pulse| rank.end == End::NotYet && !pulse.is_stalled);
            pulse.is_some_and(|pulse| pulse.progress_ns.is_some_and(|ns| pulse.time_ns - ns < quiet_ns))
        };
        let mut moving = self.job.ranks.iter().filter(is_moving);
        !accused.is_empty() && moving.all(|rank| accused.len() == 1 && accused.contains(&rank.process))
    }
}
