//! The ranks that are slower than their equals, and in what.

use std::ops::RangeInclusive;

use super::comparison::{Comparison, MIN_COST};
use super::lags;
use crate::job::Operation;
use crate::periods::Periods;
use crate::stats::median;
use crate::study::Study;
use crate::what_if::WhatIf;

const MIN_EXCESS_ACROSS_STAGES: f64 = 0.15;
const MAX_REPLAYED: usize = 12;

/// With kernels untimed, a slow device, a slow host and more work look alike.
pub const UNKNOWN_CAUSE: &str = "unknown";

pub struct Suspect {
    pub rank: usize,
    /// `compute`, `host`, `UNKNOWN_CAUSE`, or one of `Doing`'s causes.
    pub cause: &'static str,
    pub steps: RangeInclusive<i32>,
    pub since_ns: i64,
    pub is_from_the_start: bool,
    /// Nanoseconds in a slow step: over its equals, and what they take.
    pub excess: f64,
    pub usual: f64,
    pub step_length: f64,
    /// Of `steps`.
    pub slow_share: f64,
    pub is_intermittent: bool,
    pub equals: usize,
    pub from_summaries: bool,
    pub is_untimed: bool,
}

#[derive(Default)]
pub struct Suspects {
    pub slow: Vec<Suspect>,
    /// With kernels untimed: others wait for these, but perhaps only beside their own compute.
    pub late: Vec<Suspect>,
}

/// A rank may be idle because it waits in something that was not recorded. It is at fault only if the
/// job would be faster without that: by a replay, or else if no other class has more time of its own.
fn holds_up_the_job(
    study: &Study<'_>,
    what_if: Option<&WhatIf>,
    periods: &Periods,
    suspect: &Suspect,
) -> bool {
    let covers = |what_if: &&WhatIf| {
        suspect.steps.contains(what_if.steps().start()) && suspect.steps.contains(what_if.steps().end())
    };
    let (known, nobody) = (what_if.filter(covers), vec![false; study.job.ranks.len()]);
    let own = what_if
        .filter(|_| known.is_none() && !suspect.from_summaries)
        .and_then(|_| WhatIf::of(study, suspect.steps.clone()));
    if let Some(what_if) = known.or(own.as_ref()) {
        let alone: Vec<_> = (0..nobody.len()).map(|rank| rank == suspect.rank).collect();
        let cost = what_if.step_time(&nobody, &alone) - what_if.step_time(&nobody, &nobody);
        return cost
            >= (suspect.excess * suspect.slow_share / 4.0)
                .max(MIN_COST * suspect.step_length * suspect.slow_share);
    }
    // What it waited for may be among the ranks that have no rows.
    let is_unseen =
        |operation: &Operation| operation.peer.get().is_some_and(|peer| study.job.index_of(peer).is_none());
    let is_alone = study.equals.classes[study.equals.class_of[suspect.rank]].len() == 1;
    if is_alone || (suspect.cause == "host" && study.job.ranks[suspect.rank].operations.iter().any(is_unseen))
    {
        return false;
    }
    let own_time = |rank: usize| {
        let in_stretch = periods.ranks[rank].iter().filter(|period| suspect.steps.contains(&period.step));
        crate::stats::mean(in_stretch.map(|period| f64::from(period.length - period.waiting))).unwrap_or(0.0)
    };
    let usual = |class: &Vec<usize>| median(class.iter().map(|&rank| own_time(rank))).unwrap_or(0.0);
    study
        .equals
        .classes
        .iter()
        .all(|class| own_time(suspect.rank) >= usual(class) + suspect.excess * suspect.slow_share / 4.0)
}

/// Every stage of one pipeline being slow is more likely longer samples than as many bad machines.
pub fn spare_whole_pipelines(study: &Study<'_>, suspects: &mut Vec<Suspect>) {
    let (job, pipeline_of) = (study.job, &study.equals.pipeline_of);
    let slow: foldhash::HashSet<_> = suspects.iter().map(|suspect| suspect.rank).collect();
    suspects.retain(|suspect| {
        let stages: Vec<_> =
            (0..job.ranks.len()).filter(|&rank| pipeline_of[rank] == pipeline_of[suspect.rank]).collect();
        let shares_host = |&rank: &usize| {
            job.ranks[rank].host.is_some() && job.ranks[rank].host == job.ranks[suspect.rank].host
        };
        stages.len() == 1 || stages.iter().all(shares_host) || !stages.iter().all(|rank| slow.contains(rank))
    });
}

/// So many slow ranks that they may be one heavier stage accuse nobody.
pub fn unless_a_stage(study: &Study<'_>, found: Vec<Suspect>) -> Vec<Suspect> {
    let is_stage = study.equals.doubtful_stage_size.is_some_and(|size| found.len().is_multiple_of(size));
    if is_stage { Vec::new() } else { found }
}

pub fn find(study: &Study<'_>, what_if: Option<&WhatIf>) -> Suspects {
    // Processes with no ranks and nothing in common may be different programs.
    if study.job.ranks.iter().all(|rank| rank.rank.is_none()) && study.lining.shared().next().is_none() {
        return Suspects::default();
    }
    let mut suspects = Suspects { slow: by_kernels(study, what_if), late: Vec::new() };
    // Summaries first, since they reach further back.
    for periods in [&study.summarised, &study.periods] {
        lags::add(study, periods, &mut suspects);
    }
    suspects.late.retain(|late| suspects.slow.iter().all(|slow| slow.rank != late.rank));
    suspects
}

impl Suspect {
    pub fn reach_back_to(&mut self, earlier: &Self) {
        if earlier.steps.start() < self.steps.start() {
            self.steps = *earlier.steps.start()..=*self.steps.end();
            (self.since_ns, self.is_from_the_start) = (earlier.since_ns, earlier.is_from_the_start);
        }
    }
}

/// Also where there is no device.
fn by_kernels(study: &Study<'_>, what_if: Option<&WhatIf>) -> Vec<Suspect> {
    let mut suspects = Vec::<Suspect>::new();
    for periods in [&study.periods, &study.summarised] {
        let (mut devices, mut hosts) = (Vec::new(), Vec::new());
        for comparison in
            study.equals.classes.iter().filter_map(|class| Comparison::of(periods, class, false))
        {
            devices.extend(unless_a_stage(study, comparison.slow_devices()));
            hosts.extend(unless_a_stage(study, comparison.slow_hosts()));
        }
        // Stages differ in compute, but with a device none should idle much more than the others.
        let alone: Vec<_> =
            study.equals.classes.iter().filter(|class| class.len() == 1).map(|class| class[0]).collect();
        let across_stages = Comparison::of(periods, &alone, false)
            .filter(|_| periods.has_compute())
            .into_iter()
            .flat_map(|comparison| comparison.slow_hosts());
        hosts.extend(
            across_stages.filter(|suspect| suspect.excess >= MIN_EXCESS_ACROSS_STAGES * suspect.step_length),
        );
        spare_whole_pipelines(study, &mut devices);
        hosts.sort_by(|one, other| other.excess.total_cmp(&one.excess));
        let mut replays = (0..MAX_REPLAYED).map(|_| what_if);
        hosts.retain(|suspect| holds_up_the_job(study, replays.next().flatten(), periods, suspect));
        for found in devices.into_iter().chain(hosts) {
            match suspects.iter_mut().find(|known| known.rank == found.rank) {
                // Summaries reach further back than the rows that were read.
                Some(known)
                    if found.from_summaries && !known.from_summaries && found.cause == known.cause =>
                {
                    known.reach_back_to(&found)
                }
                Some(known)
                    if found.excess > known.excess && found.from_summaries == known.from_summaries =>
                {
                    *known = found
                }
                Some(_) => {}
                None => suspects.push(found),
            }
        }
    }
    suspects
}

/// By rank, whether it is among these.
pub fn marks<'a>(study: &Study<'_>, suspects: impl IntoIterator<Item = &'a Suspect>) -> Vec<bool> {
    let mut marks = vec![false; study.job.ranks.len()];
    suspects.into_iter().for_each(|suspect| marks[suspect.rank] = true);
    marks
}
