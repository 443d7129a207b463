//! Each rank's time in each step, against that of its equals.
//!
//! Ranks that wait for each other all have the same step time. What tells the culprit is the time
//! that it does not spend waiting.

use std::collections::BTreeSet;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::equals::Equals;
use crate::job::{Rank, Window};
use crate::load::glance::Glance;
use crate::periods::{Period, Periods};
use crate::stats::median;

/// A step is taken from per-event rows if this share of its ranks has them all.
const MIN_EXACT: f64 = 0.9;
const UNKNOWN: Split = Split { length: f32::NAN, own: f32::NAN, compute: f32::NAN };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// All but waiting in collectives.
    Own,
    Compute,
    /// Neither computing nor waiting.
    Host,
    Step,
}

impl Measure {
    pub const ALL: [Self; 4] = [Self::Own, Self::Compute, Self::Host, Self::Step];
}

/// Nanoseconds, and NaN where unknown.
#[derive(Clone, Copy)]
struct Pace {
    step: f32,
    split: Split,
}

#[derive(Clone, Copy)]
struct Split {
    /// On the device, or the window's mean. A host that runs ahead has steps shorter than that.
    length: f32,
    own: f32,
    compute: f32,
}

pub struct Paces {
    pub steps: Vec<i32>,
    /// By step: whether it is from per-event rows, and not its window's mean.
    pub is_exact: Vec<bool>,
    /// Indexes of ranks. Those with no equal are compared with all ranks, in the last class.
    pub classes: Vec<Vec<usize>>,
    pub class_of: Vec<usize>,
    /// By rank and step.
    ranks: Vec<Vec<Pace>>,
}

impl Pace {
    fn of(self, measure: Measure) -> f32 {
        match measure {
            Measure::Own => self.split.own,
            Measure::Compute => self.split.compute,
            Measure::Host => self.split.own - self.split.compute,
            Measure::Step => self.step,
        }
    }
}

/// The mean step of each window, with its first and last step. Windows in which none ends join the next.
fn window_means(rank: &Rank) -> Vec<(i64, i64, Split)> {
    let works_on_a_device = rank.works_on_a_device();
    let mean = |windows: &[Window]| {
        let closing = windows.last()?;
        let (first, last) = closing.steps?;
        let step = |number: i64| Some(rank.steps[rank.step_index(number as i32)?]);
        // The job's start-up and its exit are no part of a step.
        let from_ns = step(first).filter(|_| first == 0).map_or(windows[0].start_ns, |step| step.start_ns);
        let to_ns = step(last).map_or(closing.start_ns + closing.duration_ns, |step| step.end_ns);
        let covered = |at: usize| -> i64 {
            let busiest = |window: &Window| window.covered_ns.values().map(|covered| covered[at]).max();
            windows.iter().filter_map(busiest).sum()
        };
        let waiting = match covered(1) {
            0 => windows.iter().map(|window| window.collective_ns).sum(),
            _ => covered(2) - covered(0),
        };
        let a_step = |time_ns: i64| time_ns as f32 / (last - first + 1) as f32;
        let [length, compute, waiting] = [to_ns - from_ns, covered(0), waiting].map(a_step);
        let own = (length - waiting).max(compute);
        let compute = if works_on_a_device && covered(3) == 0 { f32::NAN } else { compute };
        Some((first, last, Split { length, own, compute }))
    };
    rank.windows.split_inclusive(|window| window.steps.is_some()).filter_map(mean).collect()
}

/// What one rank's rows say of one step.
#[derive(Clone, Copy, Default)]
struct Evidence {
    step_ns: Option<f32>,
    detail: Option<Split>,
    /// In summary mode the per-event rows begin and end in the middle of a step.
    is_whole: bool,
    mean: Option<Split>,
}

fn evidence(rank: &Rank, periods: &[Period], steps: &[i32]) -> Vec<Evidence> {
    let means = window_means(rank);
    let detail = |number: i32| {
        let at = periods.binary_search_by_key(&number, |period| period.step).ok()?;
        let Period { length, compute, waiting, operations, is_untimed, .. } = periods[at];
        let split =
            Split { length, own: length - waiting, compute: if is_untimed { f32::NAN } else { compute } };
        (compute > 0.0 || operations > 0).then_some(split)
    };
    let lacks_detail = |number: i32| rank.step_index(number).is_some() && detail(number).is_none();
    let of_step = |&number: &i32| {
        let Some(step) = rank.step_index(number).map(|at| rank.steps[at]) else { return Evidence::default() };
        let (mean, detail) =
            (means.get(means.partition_point(|mean| mean.1 < number.into())), detail(number));
        Evidence {
            step_ns: Some((step.end_ns - step.start_ns) as f32),
            detail,
            is_whole: detail.is_some()
                && !lacks_detail(number - 1)
                && !lacks_detail(number.saturating_add(1)),
            mean: mean.filter(|mean| mean.0 <= number.into()).map(|mean| mean.2),
        }
    };
    steps.iter().map(of_step).collect()
}

/// The first of the latest steps, whose window this rank has not closed yet.
fn open_from(own: &[Evidence]) -> Option<usize> {
    let first = own.iter().rposition(|one| one.detail.or(one.mean).is_some())? + 1;
    let open_ns: f32 = own[first..].iter().filter_map(|one| one.step_ns).sum();
    let is_current =
        own.last()?.step_ns.is_some() && open_ns < 2.0 * gputrace_schema::Window::LONGEST_NS as f32;
    is_current.then_some(first)
}

/// A rank with no equal would always look ordinary.
fn classes(glance: &Glance) -> (Vec<Vec<usize>>, Vec<usize>) {
    let (mut classes, count) = (Equals::of(&glance.job).classes, glance.job.ranks.len());
    classes.retain(|members| members.len() > 1);
    let mut class_of = vec![classes.len(); count];
    for (class, members) in classes.iter().enumerate() {
        members.iter().for_each(|&index| class_of[index] = class);
    }
    classes.extend(class_of.contains(&classes.len()).then(|| (0..count).collect()));
    (classes, class_of)
}

impl Paces {
    pub fn of(glance: &Glance) -> Self {
        let job = &glance.job;
        let numbers: foldhash::HashSet<_> =
            job.ranks.iter().flat_map(|rank| &rank.steps).map(|step| step.number).collect();
        let asked = numbers.into_iter().filter(|&number| glance.steps.contains(&number.into()));
        let (steps, periods) = (Vec::from_iter(BTreeSet::from_iter(asked)), Periods::from_detail(job));
        let found: Vec<_> = (job.ranks.par_iter().zip(&periods.ranks))
            .map(|(rank, periods)| evidence(rank, periods, &steps))
            .collect();

        let mut counts = vec![(0.0, 0.0); steps.len()];
        for own in &found {
            for (one, (exact, all)) in own.iter().zip(&mut counts) {
                *exact += f64::from(one.is_whole || (one.detail.is_some() && one.mean.is_none()));
                *all += f64::from(one.detail.or(one.mean).is_some());
            }
        }
        let is_exact =
            Vec::from_iter(counts.iter().map(|&(exact, all)| exact > 0.0 && exact >= MIN_EXACT * all));
        // Without the slow rank's window, its row would look as if it had recovered.
        let known = found.iter().filter_map(|own| open_from(own)).min().unwrap_or(steps.len());
        let pace = |(at, one): (usize, Evidence)| {
            let split = one.detail.filter(|_| is_exact[at] && one.is_whole).or(one.mean).or(one.detail);
            Pace {
                step: one.step_ns.unwrap_or(f32::NAN),
                split: split.filter(|_| at < known).unwrap_or(UNKNOWN),
            }
        };
        let ranks =
            found.into_par_iter().map(|own| own.into_iter().enumerate().map(pace).collect()).collect();
        let (classes, class_of) = classes(glance);
        Self { steps, is_exact, classes, class_of, ranks }
    }

    pub fn time(&self, measure: Measure, rank: usize, at: usize) -> f64 {
        self.ranks[rank][at].of(measure).into()
    }

    pub fn times(&self, measure: Measure, rank: usize) -> impl Iterator<Item = f64> {
        self.ranks[rank].iter().map(move |pace| pace.of(measure).into())
    }

    pub fn has(&self, measure: Measure) -> bool {
        let told_by = if measure == Measure::Host { Measure::Compute } else { measure };
        self.ranks.iter().flatten().any(|pace| pace.of(told_by) > 0.0)
    }

    /// By class and step.
    pub fn medians(&self, measure: Measure) -> Vec<Vec<f64>> {
        self.medians_of(|pace| pace.of(measure))
    }

    /// Likewise, what an excess is a share of.
    pub fn lengths(&self) -> Vec<Vec<f64>> {
        self.medians_of(|pace| if pace.split.length.is_nan() { pace.step } else { pace.split.length })
    }

    fn medians_of(&self, time: impl Fn(Pace) -> f32 + Sync) -> Vec<Vec<f64>> {
        let of_class = |members: &Vec<usize>| {
            let of_step = |at: usize| median(members.iter().map(|&rank| time(self.ranks[rank][at]).into()));
            (0..self.steps.len()).into_par_iter().map(|at| of_step(at).unwrap_or(f64::NAN)).collect()
        };
        self.classes.iter().map(of_class).collect()
    }
}

#[test]
fn steps_at_the_edges_of_a_stretch_of_detail_are_not_taken_for_whole() {
    let step = |number: i32| {
        let (start_ns, end_ns) = (100 * i64::from(number), 100 * i64::from(number + 1));
        crate::job::Step { number, start_ns, end_ns, drained_ns: end_ns }
    };
    let window = Window { duration_ns: 600, steps: Some((0, 5)), collective_ns: 120, ..Window::default() };
    let rank = Rank { steps: (0..8).map(step).collect(), windows: vec![window], ..Rank::default() };
    let period = |step| Period { step, length: 100.0, waiting: 30.0, operations: 1, ..Period::default() };
    let found = evidence(&rank, &[1, 2, 3, 4].map(period), &Vec::from_iter(0..8));
    assert_eq!(Vec::from_iter((0..8).filter(|&at| found[at].is_whole)), [2, 3]);
    assert_eq!([found[2].detail, found[2].mean].map(|split| split.unwrap().own), [70.0, 80.0]);
    assert_eq!(open_from(&found), Some(6));
}
