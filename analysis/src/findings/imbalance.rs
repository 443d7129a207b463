//! Work that is split unevenly. No machine is at fault, so no rank is named as a culprit.

use gputrace_schema::Table;
use serde_json::json;

use super::suspects::{Suspect, marks};
use super::{Finding, Kind, rows_of};
use crate::job::Doing;
use crate::periods::Periods;
use crate::stats::{mean, median};
use crate::study::Study;
use crate::what_if::WhatIf;
use crate::words::{self, duration, percent};

/// Of a step.
const MIN_COST: f64 = 0.08;
/// The heaviest ranks' compute over the mean.
const MIN_HEAVIEST: f64 = 0.10;
/// How much a rank's compute must vary against its equals'. Less is the noise of any job.
const MIN_VARIATION: f64 = 0.06;

struct Uneven {
    cause: &'static str,
    what: String,
    action: &'static str,
    cost: f64,
    heaviest: Vec<i32>,
}

/// The mean over steps of how far one rank's value is from its class's, and how far the highest is.
fn variation(
    study: &Study<'_>,
    periods: &Periods,
    innocent: &[bool],
    value: impl Fn(&crate::periods::Period) -> f32,
) -> (f64, f64) {
    let (mut deviations, mut worst) = (Vec::new(), 0.0f64);
    for class in &study.equals.classes {
        let (steps, rows) =
            periods.table(&class.iter().copied().filter(|&rank| innocent[rank]).collect::<Vec<_>>(), false);
        let mut excesses = Vec::new();
        for column in (0..steps.len()).filter(|_| rows.len() > 1) {
            let values = || rows.iter().filter_map(|row| row[column]).map(|period| f64::from(value(period)));
            let usual = mean(values()).unwrap_or(0.0);
            deviations.extend(mean(values().map(|value| (value / usual - 1.0).powi(2))).map(f64::sqrt));
            excesses.push(values().fold(0.0, f64::max) - median(values()).unwrap_or(0.0));
        }
        worst = worst.max(mean(excesses).unwrap_or(0.0));
    }
    (median(deviations).unwrap_or(0.0), worst)
}

fn uneven_compute(
    study: &Study<'_>,
    what_if: Option<&WhatIf>,
    periods: &Periods,
    mended: &[bool],
    innocent: &[bool],
) -> Option<Uneven> {
    let compute = |rank: usize| {
        let timed = periods.ranks[rank].iter().filter(|period| period.is_timed());
        mean(timed.map(|period| period.compute.into())).filter(|&ns| innocent[rank] && ns > 0.0)
    };
    let loads: Vec<_> = (0..innocent.len()).filter_map(|rank| Some((rank, compute(rank)?))).collect();
    let (usual, most) =
        (mean(loads.iter().map(|load| load.1))?, loads.iter().map(|load| load.1).fold(0.0, f64::max));
    let (varies_by, highest) = variation(study, periods, innocent, |period| period.compute);
    let is_lasting = most >= (1.0 + MIN_HEAVIEST) * usual;
    if !is_lasting && varies_by < MIN_VARIATION {
        return None;
    }
    let (lasting, cost) = match what_if {
        Some(what_if) => {
            let (now, [level, even]) =
                (what_if.step_time(mended, &marks(study, [])), what_if.balanced_step_times(mended));
            (now - level, now - even.min(level))
        }
        // Ranks that never wait for each other lose nothing by differing.
        None if periods.ranks.iter().flatten().all(|period| period.waiting == 0.0) => return None,
        None => (most - usual, (most - usual).max(highest)),
    };
    let heavy: Vec<_> =
        loads.iter().filter(|load| load.1 > usual.midpoint(most)).map(|load| load.0).collect();
    let is_stage = study
        .equals
        .classes
        .iter()
        .any(|class| class.iter().filter(|&&rank| innocent[rank]).all(|rank| heavy.contains(rank)));
    let heaviest = study.job.numbers(heavy);
    let heavier = format!(
        "{} {} more compute than the mean",
        words::ranks(&heaviest),
        if heaviest.len() == 1 { "has" } else { "have" }
    );
    let heavier = heavier.replace("more", &format!("{} more", percent(most / usual - 1.0)));
    if varies_by >= MIN_VARIATION && !(is_lasting && lasting >= 0.75 * cost) {
        let also = if is_lasting { format!(", and {heavier}") } else { String::new() };
        let what =
            format!("equal ranks' compute differs by about {} from step to step{also}", percent(varies_by));
        return Some(Uneven {
            cause: "varying_work",
            what,
            action: "Balance the batches by sequence length, or the tokens among experts.",
            cost,
            heaviest,
        });
    }
    let (cause, action) = match is_stage {
        true => ("stages", "Move layers off the heaviest pipeline stage, or give slower devices less work."),
        false => ("ranks", "Even out the shards of data, embeddings or experts."),
    };
    is_lasting.then_some(Uneven { cause, what: heavier, action, cost, heaviest })
}

pub fn find(study: &Study<'_>, what_if: Option<&WhatIf>, suspects: &[Suspect]) -> Vec<Finding> {
    let (job, from_detail) = (study.job, study.periods.ranks.iter().any(|periods| !periods.is_empty()));
    let periods = if from_detail { &study.periods } else { &study.summarised };
    let innocent: Vec<_> = marks(study, suspects).into_iter().map(|is_suspect| !is_suspect).collect();
    let mended = marks(study, suspects.iter().filter(|suspect| suspect.cause == "compute"));
    let pauses = Uneven {
        cause: "gc",
        what: "ranks stop to collect garbage at different steps".into(),
        action: "Collect garbage at the same step on all ranks: gc.disable(), and gc.collect() every so many steps.",
        cost: variation(study, periods, &innocent, |period| period.spent(Doing::Gc)).1,
        heaviest: Vec::new(),
    };
    let (length, steps) =
        (periods.typical_length(), job.ranks.iter().map(|rank| rank.steps.len()).max().unwrap_or(0).max(1));
    let describe = |uneven: Uneven| {
        let (mut finding, lost_ns) =
            (Finding::new(job, Kind::Imbalance, uneven.cause, &[]), (uneven.cost * steps as f64) as i64);
        let (about, share) = (
            if what_if.is_some() && uneven.cause != "gc" { "" } else { "about " },
            percent((uneven.cost / length).min(1.0)),
        );
        finding.summary = format!(
            "The work is uneven, and no machine is at fault: {}, which costs the job {about}{share} of its time, {} in all.",
            uneven.what,
            duration(lost_ns)
        );
        let filter =
            if uneven.cause == "gc" { "kind = 'gc'" } else { "kind = 'device' AND name = 'compute'" };
        finding.query = match uneven.cause {
            "varying_work" if from_detail => format!(
                "SELECT step, min(ms), median(ms), max(ms) FROM (SELECT step, rank, sum(duration_ns) / 1e6 AS ms {} AND category = 'compute' GROUP BY ALL) GROUP BY step ORDER BY step;",
                rows_of(job, Table::Kernels)
            ),
            _ => format!(
                "SELECT rank, sum(total_ns) / 1e6 AS ms {} AND {filter} GROUP BY rank ORDER BY ms DESC;",
                rows_of(job, Table::Summaries)
            ),
        };
        (finding.action, finding.lost_ns) = (uneven.action.into(), Some(lost_ns));
        finding.since_ns = periods.ranks.iter().find_map(|periods| Some(periods.first()?.start_ns));
        finding.evidence = json!({"heaviest_ranks": uneven.heaviest, "cost_per_step_ns": uneven.cost as i64});
        finding
    };
    let found = uneven_compute(study, what_if, periods, &mended, &innocent).into_iter().chain([pauses]);
    found.filter(|uneven| uneven.cost > 0.0 && uneven.cost >= MIN_COST * length).map(describe).collect()
}
