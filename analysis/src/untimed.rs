//! When ranks worked on a device whose kernels were not timed, as on NVIDIA by default.

use serde::Serialize;

use crate::cover::Cover;
use crate::job::{Doing, Job, Rank};
use crate::periods::Period;
use crate::stats::mean;
use crate::study::Study;
use crate::words::percent;

#[derive(Debug, Serialize)]
pub struct Untimed {
    /// Of the ranks' steps.
    pub share: f64,
    pub summary: String,
}

/// What would time them, to follow "with".
pub(crate) fn remedy(job: &Job) -> String {
    let is_asked_for = |rank: &Rank| rank.devices.values().all(|device| device.is_nvidia);
    if job.gaps.iter().any(|gap| gap.source == "cupti" && gap.reason == "unavailable") {
        return "a CUPTI that works (`gaps` says why this one did not)".into();
    }
    match (job.ranks.iter().all(is_asked_for), job.is_running()) {
        (true, true) => format!("`gputrace capture --job {} --record +kernels` for a minute", job.name),
        (true, false) => "GPUTRACE_RECORD=+kernels".into(),
        (false, _) => "the vendor's profiler, which `gputrace doctor` looks for".into(),
    }
}

/// Whether the stretch at `at` is untimed or beside one that is. Timing began or ended somewhere inside the latter.
pub(crate) fn is_at_or_beside<T>(stretches: &[T], at: usize, is_untimed: impl Fn(&T) -> bool) -> bool {
    stretches[at.saturating_sub(1)..stretches.len().min(at + 2)].iter().any(is_untimed)
}

/// A step with no launch and no operation may really have had no kernel.
pub(crate) fn stretches(rank: &Rank, periods: &[Period]) -> Cover {
    let span = |period: &Period| (period.start_ns, period.start_ns + period.length as i64);
    let had_work = |period: &&Period| {
        period.operations > 0
            || rank.doing[Doing::Launching as usize].between(span(period).0, span(period).1) > 0
    };
    periods.iter().filter(|period| period.is_untimed).filter(had_work).map(span).collect()
}

fn share(study: &Study<'_>, index: usize) -> Option<f64> {
    let rank = &study.job.ranks[index];
    // Loaded late, the agent sees no launches.
    let may_use_one = !rank.devices.is_empty() && rank.operations.is_empty();
    if rank.end.is_import() || !(rank.works_on_a_device() || may_use_one) {
        return None;
    }
    if rank.work.is_empty() && rank.windows.iter().all(|window| window.covered_ns.is_empty()) {
        return Some(1.0);
    }
    let periods = if rank.is_summarised() { &study.summarised } else { &study.periods };
    mean(periods.ranks[index].iter().map(|period| f64::from(period.is_untimed)))
}

impl Untimed {
    pub(crate) fn of(study: &Study<'_>) -> Option<Self> {
        let share = mean((0..study.job.ranks.len()).filter_map(|index| share(study, index)))?;
        let summary = match share >= 1.0 {
            true => format!("Kernels were not timed. For that, record with {}.", remedy(study.job)),
            false => format!("Kernels were not timed in {} of the steps.", percent(share)),
        };
        (share > 0.0).then_some(Self { share, summary })
    }

    pub fn is_total(&self) -> bool {
        self.share >= 1.0
    }
}
