//! Stragglers among ranks whose kernels were not timed, from their time in operations alone.
//!
//! That time overstates a delay in two ways. Where operations run beside compute, one small lag is waited for in
//! each of them, so only the lag within a single collective is counted. And a rank that is barely slower falls
//! behind by as much as the schedule allows, at no cost, so a small lag needs more evidence.

use foldhash::HashMap;

use super::comparison::{
    Comparison, MIN_COMPUTE_EXCESS, MIN_HOST_EXCESS, Values, combine, excess_by_cause, named_cause,
    over_the_others, total,
};
use super::suspects::{Suspect, Suspects, UNKNOWN_CAUSE, spare_whole_pipelines, unless_a_stage};
use crate::job::Job;
use crate::outliers::Excess;
use crate::periods::{Period, Periods};
use crate::stats::{median, quantile};
use crate::study::Study;

/// The share of a step that a rank may be behind with nobody held up.
const MAX_SLACK: f64 = 0.15;
/// So many timed steps are enough to find a rank that is still slow, and why.
const TIMED_STEPS: usize = 5;
const MIN_USUAL_STEPS: usize = 3;

/// By row and column, each rank's time in operations over that of others.
struct Waits {
    /// Over the equal that waits least in each of its groups.
    in_groups: Values,
    /// Over its equals' usual, in sends, receives and groups with no equal in them.
    elsewhere: Values,
}

impl Waits {
    fn of(job: &Job, comparison: &Comparison<'_>) -> Self {
        let Comparison { periods, ranks, rows, .. } = comparison;
        let mut in_groups = vec![vec![f64::NAN; rows[0].len()]; rows.len()];
        let mut elsewhere = in_groups.clone();
        for column in 0..rows[0].len() {
            let of_row =
                |row: usize| Some((row, periods.by_group(&job.ranks[ranks[row]], rows[row][column]?)));
            let times = Vec::from_iter((0..rows.len()).filter_map(of_row));
            let mut least = HashMap::<_, (usize, f64)>::default();
            for (&group, &time) in times.iter().flat_map(|(_, times)| &times.collectives) {
                let (members, least) = least.entry(group).or_insert((0, time));
                (*members, *least) = (*members + 1, least.min(time));
            }
            for (row, times) in times {
                (in_groups[row][column], elsewhere[row][column]) = (0.0, times.pairwise);
                for (group, time) in times.collectives {
                    match least[&group] {
                        (1, _) => elsewhere[row][column] += time,
                        (_, least) => in_groups[row][column] += time - least,
                    }
                }
            }
        }
        Self { in_groups, elsewhere: over_the_others(&elsewhere) }
    }
}

/// How much longer its slow steps are than its others, if nearly all of them are longer by `floor`.
fn growth(comparison: &Comparison<'_>, slow: &Excess, floor: f64) -> Option<f64> {
    let row = &comparison.rows[slow.row];
    let length = |at: usize| Some(f64::from(row[at]?.length));
    let is_usual = |at: &usize| match slow.is_intermittent {
        true => slow.slow.binary_search(at).is_err(),
        false => !slow.columns.contains(at),
    };
    let usual = || (0..row.len()).filter(is_usual).filter_map(length);
    let slowed = || slow.slow.iter().copied().filter_map(length);
    let is_clear =
        usual().count() >= MIN_USUAL_STEPS && quantile(slowed(), 0.25)? - median(usual())? >= floor;
    is_clear.then_some(median(slowed())? - median(usual())?)
}

/// Those who surely hold the job up, with the delay as their excess, and those who may.
fn late_ranks(job: &Job, comparison: &Comparison<'_>) -> (Vec<Suspect>, Vec<Suspect>) {
    let (excess_in, length) = (comparison.excess_in_whole_steps(), comparison.length);
    let (own, operations) = (excess_in(&Period::idle), &job.ranks[comparison.ranks[0]].operations);
    let rules = match operations.is_empty() || operations.iter().any(|one| one.on_device) {
        true => comparison.rules(MIN_COMPUTE_EXCESS * length),
        false => comparison.rules_on_cores(),
    };
    let (found, mut sure, mut unsure) = (comparison.outliers(&own, rules), Vec::new(), Vec::new());
    if found.is_empty() {
        return (sure, unsure);
    }
    let (waits, causes) = (Waits::of(job, comparison), excess_by_cause(&excess_in));
    let lags = combine(&excess_in(&|period| -period.longest_collective), &own, f64::min);
    let delays = combine(&lags, &waits.elsewhere, |lag, elsewhere| lag.max(-elsewhere));
    for slow in &found {
        let typical =
            |values: &Values| median(slow.slow.iter().map(|&at| values[slow.row][at])).unwrap_or(0.0);
        // So much of its delay may be that of others, passed on.
        let passed_on = typical(&waits.in_groups) + typical(&waits.elsewhere).max(0.0);
        let (delay, floor) = (typical(&delays), MIN_HOST_EXCESS * length);
        let cause = named_cause(&causes, slow, total(&delays, slow));
        if delay < floor || (cause.is_none() && passed_on > delay / 2.0) {
            continue;
        }
        let suspect =
            comparison.suspect(slow, cause.unwrap_or(UNKNOWN_CAUSE), comparison.usual_idle(&own, slow));
        let growth = growth(comparison, slow, floor);
        let excess = match (growth, cause, typical(&lags)) {
            (Some(growth), ..) => Some(growth.min(delay)),
            (None, Some(_), lag) if lag >= floor => Some(lag),
            (None, _, lag) => Some(lag).filter(|lag| lag - passed_on >= MAX_SLACK * length),
        };
        match excess {
            Some(excess) => sure.push(Suspect { excess, ..suspect }),
            None => unsure.push(Suspect { excess: delay, ..suspect }),
        }
    }
    (sure, unsure)
}

/// Whether kernels were timed while it was slow, or right after. Then those steps have the last word,
/// unless they may have missed its slow moments or have nothing to add.
fn was_then_timed(study: &Study<'_>, suspect: &Suspect) -> bool {
    if suspect.is_intermittent || suspect.cause != UNKNOWN_CAUSE {
        return false;
    }
    [&study.periods, &study.summarised].iter().any(|periods| {
        let own = &periods.ranks[suspect.rank];
        let [from, to] = [suspect.steps.start(), suspect.steps.end()]
            .map(|&step| own.partition_point(|period| period.step <= step));
        let near = own[from..].iter().take(to - from + 2 * TIMED_STEPS);
        near.filter(|period| period.is_timed()).count() >= TIMED_STEPS
    })
}

pub fn add(study: &Study<'_>, periods: &Periods, suspects: &mut Suspects) {
    let (mut slow, mut late) = (Vec::new(), Vec::new());
    for class in &study.equals.classes {
        let Some(comparison) = Comparison::of(periods, class, true) else { continue };
        let (sure, unsure) = late_ranks(study.job, &comparison);
        slow.extend(unless_a_stage(study, sure));
        late.extend(unless_a_stage(study, unsure));
    }
    spare_whole_pipelines(study, &mut slow);
    for found in slow {
        match suspects.slow.iter_mut().find(|known| known.rank == found.rank) {
            Some(known) if known.is_from_the_start && !known.is_untimed => known.reach_back_to(&found),
            Some(_) => {}
            None if was_then_timed(study, &found) => {}
            None => suspects.slow.push(found),
        }
    }
    for found in late.into_iter().filter(|found| !was_then_timed(study, found)) {
        if suspects.late.iter().all(|known| known.rank != found.rank) {
            suspects.late.push(found);
        }
    }
}
