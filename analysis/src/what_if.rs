//! The ways in which a replay changes the ranks' work.

use std::ops::RangeInclusive;

use crate::periods::Period;
use crate::replay::{Replay, Segment};
use crate::stats::{mean, median};
use crate::study::Study;

pub struct WhatIf {
    replay: Replay,
    /// By rank, and by step from the first replayed. Empty for a rank with no rows.
    periods: Vec<Vec<Period>>,
    /// By step. More idle time than this is taken for a fault, or for a wait that was not recorded.
    usual_idle: Vec<f64>,
    /// By class and step: the median of compute over expected compute, and of idle time.
    usual_in_class: Vec<Vec<(f64, f64)>>,
    class_of: Vec<usize>,
}

fn shrink(from: f64, to: f64) -> f64 {
    if from > to { to / from } else { 1.0 }
}

impl WhatIf {
    pub fn of(study: &Study<'_>, steps: RangeInclusive<i32>) -> Option<Self> {
        let replay = Replay::of(study, steps)?;
        let replayed = |periods: &Vec<Period>| {
            periods.iter().filter(|period| replay.steps.contains(&period.step)).copied().collect()
        };
        let periods: Vec<Vec<_>> = study.periods.ranks.iter().map(replayed).collect();
        let usual_idle = |step: usize| {
            let all = || periods.iter().filter_map(|own| own.get(step));
            // Nobody makes the rank with the most compute wait, so its idle time is all its own.
            let busiest = all()
                .filter(|period| period.compute > 0.0)
                .max_by(|one, other| one.compute.total_cmp(&other.compute));
            median(all().map(|period| period.idle().into()))
                .unwrap_or(0.0)
                .min(busiest.map_or(f64::MAX, |period| period.idle().into()))
        };
        let usual_in = |class: &Vec<usize>, step: usize| {
            let all = || class.iter().filter_map(|&rank| periods[rank].get(step));
            let pace = median(all().map(|period| f64::from(period.compute / period.expected)));
            let idle = median(all().map(|period| period.idle().into())).filter(|_| class.len() > 1);
            (pace.unwrap_or(1.0), idle.unwrap_or_else(|| usual_idle(step)))
        };
        let steps = 0..replay.step_count();
        Some(Self {
            usual_idle: steps.clone().map(usual_idle).collect(),
            usual_in_class: study
                .equals
                .classes
                .iter()
                .map(|class| steps.clone().map(|step| usual_in(class, step)).collect())
                .collect(),
            class_of: study.equals.class_of.clone(),
            replay,
            periods,
        })
    }

    pub fn steps(&self) -> &RangeInclusive<i32> {
        &self.replay.steps
    }

    fn evened_idle(&self, segment: &Segment) -> f64 {
        segment.idle
            * shrink(self.periods[segment.rank][segment.step].idle().into(), self.usual_idle[segment.step])
    }

    /// What a rank's compute is multiplied by if it is as fast as its equals.
    fn mending(&self, rank: usize, step: usize) -> f64 {
        let period = &self.periods[rank][step];
        shrink(
            period.compute.into(),
            f64::from(period.expected) * self.usual_in_class[self.class_of[rank]][step].0,
        )
    }

    /// By rank: what its `part` is multiplied by for all to have the same total.
    fn levelling(&self, part: impl Fn(usize, usize) -> f64) -> Vec<f64> {
        let total =
            |(rank, own): (usize, &Vec<Period>)| (0..own.len()).map(|step| part(rank, step)).sum::<f64>();
        let totals: Vec<_> = self.periods.iter().enumerate().map(total).collect();
        let level = mean(totals.iter().copied().filter(|&total| total > 0.0)).unwrap_or(0.0);
        totals.iter().map(|&total| if total > 0.0 { level / total } else { 1.0 }).collect()
    }

    /// Step time over what it would be with every kernel at its mean, every rank's total alike, idle time
    /// evened and every transfer at its median.
    pub fn slowdown(&self) -> Option<f64> {
        let levelling = self.levelling(|rank, step| self.periods[rank][step].expected.into());
        let even = self.replay.step_time(true, |segment| {
            segment.expected * levelling[segment.rank] + self.evened_idle(segment)
        });
        let real = self.replay.step_time(false, |segment| segment.compute + segment.idle);
        (even > 0.0).then(|| (real / even).max(1.0))
    }

    /// The time of a step with the `mended` ranks' compute as fast as their equals', and with idle time
    /// evened, except for the excess that the `idle` ranks have over their equals.
    pub fn step_time(&self, mended: &[bool], idle: &[bool]) -> f64 {
        self.replay.step_time(false, |segment| {
            let Segment { rank, step, .. } = *segment;
            let excess = 1.0
                - shrink(
                    self.periods[rank][step].idle().into(),
                    self.usual_in_class[self.class_of[rank]][step].1,
                );
            let idle = (self.evened_idle(segment) + if idle[rank] { segment.idle * excess } else { 0.0 })
                .min(segment.idle);
            segment.compute * if mended[rank] { self.mending(rank, step) } else { 1.0 } + idle
        })
    }

    /// With the `mended` ranks as above: the time of a step if all ranks had the same total compute, and
    /// if also no kernel varied.
    pub fn balanced_step_times(&self, mended: &[bool]) -> [f64; 2] {
        let mending = |rank: usize, step: usize| if mended[rank] { self.mending(rank, step) } else { 1.0 };
        let compute =
            |rank: usize, step: usize| f64::from(self.periods[rank][step].compute) * mending(rank, step);
        let (levelling, by_shape) =
            (self.levelling(compute), self.levelling(|rank, step| self.periods[rank][step].expected.into()));
        // The means include the ranks that are mended.
        let all = || {
            self.periods
                .iter()
                .enumerate()
                .flat_map(|(rank, own)| (0..own.len()).map(move |step| (rank, step)))
        };
        let kept = all().map(|(rank, step)| compute(rank, step)).sum::<f64>()
            / all().map(|(rank, step)| f64::from(self.periods[rank][step].expected)).sum::<f64>().max(1.0);
        [
            self.replay.step_time(false, |segment| {
                segment.compute * mending(segment.rank, segment.step) * levelling[segment.rank]
                    + self.evened_idle(segment)
            }),
            self.replay.step_time(false, |segment| {
                segment.expected * by_shape[segment.rank] * kept + self.evened_idle(segment)
            }),
        ]
    }
}
