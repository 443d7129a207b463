//! All that is known of one attempt. Its JSON is a public contract: only add fields.

use std::collections::BTreeMap;

use gputrace_schema::JobName;
use gputrace_store::Store;
use serde::Serialize;
use uuid::Uuid;

use crate::Result;
use crate::device_time::{self, DeviceTime, KernelTime};
use crate::findings::{self, Finding};
use crate::groups::GroupTime;
use crate::job::{Doing, Job};
use crate::load::{Selection, expired, load};
use crate::memory::{self, HeapReport};
use crate::stats::mean;
use crate::steps::{self, StepTimes};
use crate::study::Study;
use crate::untimed::{self, Untimed};
use crate::what_if::WhatIf;
use crate::words::{self, counted};

const NOTABLE_SLOWDOWN: f64 = 1.3;

#[derive(Debug, Serialize)]
pub struct Report {
    pub job: JobName,
    pub attempt: i32,
    pub attempts: usize,
    /// `running`, `ended` or `imported`.
    pub state: &'static str,
    pub world_size: Option<i32>,
    /// The worst finding's summary, or that there is none.
    pub verdict: String,
    pub findings: Vec<Finding>,
    pub slowdown: Option<f64>,
    pub steps: Option<StepTimes>,
    pub ranks: Vec<RankReport>,
    /// Helpers, and processes with no rank in a job that has ranks.
    pub other_processes: usize,
    pub kernels: Vec<KernelTime>,
    pub untimed: Option<Untimed>,
    pub collectives: Vec<GroupTime>,
    pub memory: Vec<HeapReport>,
    /// The latest share of the per-event rows that was read, where there were too many for all.
    pub detail_share: Option<f64>,
    /// The first and last step that `slowdown` is of.
    pub replayed_steps: Option<[i32; 2]>,
}

#[derive(Debug, Serialize)]
pub struct RankReport {
    pub rank: Option<i32>,
    pub process: Uuid,
    pub pid: Option<i32>,
    pub node: Option<String>,
    #[serde(flatten)]
    pub device_time: DeviceTime,
    /// Only if it has several.
    pub devices: Vec<DeviceReport>,
    pub host_during_idle_ns: BTreeMap<&'static str, i64>,
    pub steps: usize,
    /// The median.
    pub step_ns: Option<i64>,
    /// Means for a step: in operations with no compute beside them, and waiting for data.
    pub waiting_ns: Option<i64>,
    pub data_ns: Option<i64>,
    /// The share of a step that `waiting_ns` is.
    pub waiting_share: Option<f64>,
    /// Its clock less the first rank's.
    pub clock_offset_ns: Option<i64>,
    pub clock_error_ns: Option<i64>,
}

#[derive(Debug, Serialize)]
pub struct DeviceReport {
    pub device: i32,
    #[serde(flatten)]
    pub time: DeviceTime,
}

fn rank_report(study: &Study<'_>, index: usize) -> RankReport {
    let (rank, offset) = (&study.job.ranks[index], study.clocks.0[index]);
    let unseen = untimed::stretches(rank, &study.periods.ranks[index]);
    let (device_time, devices) = DeviceTime::of(rank, &unseen);
    let periods = [&study.periods, &study.summarised]
        .map(|periods| &periods.ranks[index])
        .into_iter()
        .find(|own| !own.is_empty());
    let are_all_untimed = periods.is_some_and(|periods| periods.iter().all(|period| period.is_untimed));
    let per_step = |part: fn(&crate::periods::Period) -> f32| {
        mean(
            periods?
                .iter()
                .filter(|period| period.is_untimed == are_all_untimed)
                .map(|period| part(period).into()),
        )
    };
    let in_steps =
        |time_ns: Option<f64>| time_ns.filter(|_| rank.step_source.is_some()).map(|time_ns| time_ns as i64);
    let waiting_ns = per_step(|period| period.waiting);
    RankReport {
        rank: rank.rank,
        process: rank.process,
        pid: rank.pid,
        node: rank.node.clone(),
        device_time,
        devices: devices.into_iter().map(|(device, time)| DeviceReport { device, time }).collect(),
        host_during_idle_ns: device_time::host_during_idle(rank, &unseen),
        steps: rank.steps.len(),
        step_ns: rank.median_step_ns(),
        waiting_ns: in_steps(waiting_ns),
        data_ns: in_steps(per_step(|period| period.spent(Doing::Data))),
        waiting_share: waiting_ns
            .zip(per_step(|period| period.length).filter(|&length| length > 0.0))
            .map(|(waiting, length)| waiting / length),
        clock_offset_ns: offset.map(|offset| offset.offset_ns),
        clock_error_ns: offset.map(|offset| offset.error_ns),
    }
}

fn verdict(job: &Job, findings: &[Finding], steps: Option<&StepTimes>, slowdown: Option<f64>) -> String {
    if let Some(worst) = findings.first().filter(|finding| finding.kind != findings::Kind::Incomplete) {
        return worst.summary.clone();
    }
    let who = match job.ranks[0].rank {
        Some(_) => counted(job.ranks.len() as u64, "rank", "ranks"),
        None => counted(job.ranks.len() as u64, "process", "processes"),
    };
    let pace = steps.map(|steps| {
        format!(
            " over {} of {}",
            counted(steps.count as u64, "step", "steps"),
            words::duration(steps.median_ns)
        )
    });
    let caveat = if findings.is_empty() { "" } else { ", but the evidence has holes" };
    // Ranks that share cores are always uneven.
    let uneven = slowdown.filter(|&slowdown| slowdown >= NOTABLE_SLOWDOWN && !job.shapes.is_empty());
    let uneven = uneven.map(|slowdown| format!(", though even ranks would be {slowdown:.1} times as fast"));
    format!("No fault was found in {who}{}{}{caveat}.", pace.unwrap_or_default(), uneven.unwrap_or_default())
}

pub async fn report(store: &Store, selection: &Selection) -> Result<Report> {
    let mut job = expired::afresh_if_moved(|| load(store, selection)).await?;
    steps::infer(&mut job);
    let (study, steps) = rayon::join(|| Study::of(&job), || StepTimes::of(&job));
    let judge = || {
        let what_if = WhatIf::of(&study, i32::MIN..=i32::MAX);
        let (findings, slowdown) = rayon::join(
            || findings::find(&study, what_if.as_ref()),
            || what_if.as_ref().and_then(WhatIf::slowdown),
        );
        (findings, slowdown, what_if.map(|what_if| [*what_if.steps().start(), *what_if.steps().end()]))
    };
    let describe = || {
        (
            (0..job.ranks.len()).map(|index| rank_report(&study, index)).collect(),
            device_time::top_kernels(&job),
        )
    };
    let ((findings, slowdown, replayed_steps), (ranks, kernels)) = rayon::join(judge, describe);
    Ok(Report {
        job: job.name.clone(),
        attempt: job.attempt,
        attempts: job.attempts,
        state: match job.is_running() {
            true => "running",
            false if job.ranks.iter().all(|rank| rank.end.is_import()) => "imported",
            false => "ended",
        },
        world_size: job.world_size,
        verdict: verdict(&job, &findings, steps.as_ref(), slowdown),
        findings,
        slowdown,
        steps,
        ranks,
        other_processes: job.other_processes,
        kernels,
        untimed: Untimed::of(&study),
        memory: memory::report(&job, selection.memory.as_ref().and_then(|detail| detail.compared)),
        detail_share: job.detail_share,
        replayed_steps,
        collectives: study.groups,
    })
}
