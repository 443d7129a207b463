//! Each rank's time, step by step, split into computing, waiting for peers, and the rest.
//!
//! A wait in any group counts as waiting. So a rank that is late only because it waited elsewhere has
//! an ordinary amount of its own time, and the one at the end of every chain of waits has more.

use std::collections::BTreeMap;

use rayon::prelude::*;

use crate::cover::Cover;
use crate::job::{Class, Doing, End, Job, Rank, Step, Window};
use crate::untimed::is_at_or_beside;

/// From the start of one step to that of the next. Times are nanoseconds.
#[derive(Clone, Copy, Default)]
pub struct Period {
    pub step: i32,
    pub start_ns: i64,
    pub length: f32,
    pub compute: f32,
    /// What the same kernels take on the job's average rank.
    pub expected: f32,
    /// In an operation, with no compute beside it.
    pub waiting: f32,
    /// The parts of `idle` spent on these, by `Doing`. If `is_untimed`, all of their time.
    pub causes: [f32; Doing::CAUSES],
    pub operations: u32,
    /// Sends and receives aside.
    pub longest_collective: f32,
    /// The rank works on a device whose kernels were not timed, so `idle` and `waiting` both hide compute.
    pub is_untimed: bool,
    /// Timing may have begun or ended inside it.
    pub is_edge: bool,
}

impl Period {
    pub fn is_timed(&self) -> bool {
        !self.is_untimed && !self.is_edge
    }

    pub fn spent(&self, doing: Doing) -> f32 {
        self.causes[doing as usize]
    }

    /// Neither computing nor waiting for peers. On a rank with no device, that is all its own work.
    pub fn idle(&self) -> f32 {
        (self.length - self.compute - self.waiting).max(0.0)
    }
}

/// One rank's compute and waiting, to be asked about any stretch of time.
pub struct Timeline {
    /// Disjoint, each with its kernel's expected time over its real one.
    compute: Vec<(i64, i64, f32)>,
    waiting: Cover,
}

impl Timeline {
    /// Of all that ends after `from_ns`.
    pub fn of(job: &Job, rank: &Rank, from_ns: i64) -> Self {
        let (mut compute, mut covered_ns) = (Vec::new(), from_ns);
        for work in
            rank.work.iter().filter(|work| work.class == Class::Compute && work.start_ns < work.end_ns)
        {
            if work.end_ns > covered_ns {
                let pace = job.shapes[work.shape as usize].mean_ns() / (work.end_ns - work.start_ns) as f64;
                compute.push((work.start_ns.max(covered_ns), work.end_ns, pace as f32));
                covered_ns = work.end_ns;
            }
        }
        let in_operations: Cover = rank
            .operations
            .iter()
            .filter_map(|operation| operation.span())
            .filter(|span| span.1 > from_ns)
            .collect();
        let waiting =
            in_operations.minus(&compute.iter().map(|&(start_ns, end_ns, _)| (start_ns, end_ns)).collect());
        Self { compute, waiting }
    }

    pub fn between(&self, from_ns: i64, to_ns: i64) -> Period {
        let later = &self.compute[self.compute.partition_point(|piece| piece.1 <= from_ns)..];
        let (mut compute, mut expected) = (0, 0.0);
        for &(start_ns, end_ns, pace) in later.iter().take_while(|piece| piece.0 < to_ns) {
            let part = end_ns.min(to_ns) - start_ns.max(from_ns);
            (compute, expected) = (compute + part, expected + part as f64 * f64::from(pace));
        }
        let [length, compute, waiting] =
            [to_ns - from_ns, compute, self.waiting.between(from_ns, to_ns)].map(|ns| ns as f32);
        Period { start_ns: from_ns, length, compute, expected: expected as f32, waiting, ..Period::default() }
    }

    pub fn is_waiting_until(&self, time_ns: i64) -> bool {
        self.waiting.between(time_ns - 1, time_ns) > 0
    }
}

/// A step's number, start and end on the device. With no steps, all of the rank's time is one.
pub fn bounds(rank: &Rank) -> Vec<(i32, i64, i64)> {
    let spans = || {
        rank.work
            .iter()
            .map(|work| work.span())
            .chain(rank.operations.iter().filter_map(|operation| operation.span()))
    };
    let Some((first_ns, last_ns)) = spans().reduce(|all, span| (all.0.min(span.0), all.1.max(span.1))) else {
        return Vec::new();
    };
    if rank.step_source.is_none() {
        return vec![(0, first_ns, last_ns)];
    }
    let (mut bounds, mut reached_ns) = (Vec::<(i32, i64, i64)>::new(), i64::MIN);
    let is_whole = |step: &&Step| {
        rank.captured
            .as_ref()
            .is_none_or(|stretch| stretch.contains(&step.start_ns) && stretch.contains(&step.drained_ns))
    };
    for step in rank
        .steps
        .iter()
        .filter(|step| step.drained_ns > first_ns && step.start_ns < last_ns)
        .filter(is_whole)
    {
        let start_ns = step.start_ns.max(reached_ns);
        if let Some(previous) = bounds.last_mut().filter(|previous| previous.0 + 1 == step.number) {
            previous.2 = start_ns;
        }
        reached_ns = step.drained_ns.max(start_ns);
        bounds.push((step.number, start_ns, reached_ns));
    }
    bounds
}

/// With `is_open`, timing that has stopped before may have just stopped again.
fn mark_edges(mut periods: Vec<Period>, is_open: bool) -> Vec<Period> {
    let is_untimed = |period: &Period| period.is_untimed;
    let may_have_stopped = is_open && periods.iter().any(is_untimed);
    for at in 0..periods.len() {
        let is_near =
            is_at_or_beside(&periods, at, is_untimed) || (may_have_stopped && at + 1 == periods.len());
        periods[at].is_edge = is_near && !periods[at].is_untimed;
    }
    periods
}

/// The sum of a period's operations, whatever ran beside them.
#[derive(Default)]
pub struct ByGroup {
    pub collectives: BTreeMap<Option<u32>, f64>,
    pub pairwise: f64,
}

/// By rank. They are in order of step, and a rank may lack some.
pub struct Periods {
    pub ranks: Vec<Vec<Period>>,
    /// Each is then the average step of one window.
    pub from_summaries: bool,
}

impl Periods {
    pub fn from_detail(job: &Job) -> Self {
        let of_rank = |rank: &Rank| {
            let timeline = Timeline::of(job, rank, i64::MIN);
            let busy: Cover = timeline
                .compute
                .iter()
                .map(|&(start_ns, end_ns, _)| (start_ns, end_ns))
                .chain(timeline.waiting.spans())
                .collect();
            let causes: [_; Doing::CAUSES] = std::array::from_fn(|doing| rank.doing[doing].minus(&busy));
            let begun_before =
                |time_ns: i64| rank.operations.partition_point(|operation| operation.start_ns < time_ns);
            let work_before = |time_ns: i64| rank.work.partition_point(|work| work.start_ns < time_ns);
            let works_on_a_device = rank.works_on_a_device();
            let period = |(step, from_ns, to_ns)| {
                let timed = rank.operations[begun_before(from_ns)..begun_before(to_ns)]
                    .iter()
                    .filter(|one| one.span().is_some());
                let collectives = timed.clone().filter(|one| !one.is_pairwise());
                let period = timeline.between(from_ns, to_ns);
                let is_untimed =
                    works_on_a_device && period.compute == 0.0 && work_before(from_ns) == work_before(to_ns);
                // Less the waits, the same range would count only on the rank that does not wait.
                let cause = |at: usize| if is_untimed { &rank.doing[at] } else { &causes[at] };
                Period {
                    step,
                    causes: std::array::from_fn(|at| cause(at).between(from_ns, to_ns) as f32),
                    operations: timed.count() as u32,
                    longest_collective: collectives.filter_map(|one| one.duration_ns.get()).max().unwrap_or(0)
                        as f32,
                    is_untimed,
                    ..period
                }
            };
            mark_edges(
                bounds(rank).into_iter().filter(|_| rank.end != End::Dump).map(period).collect(),
                false,
            )
        };
        Self { ranks: job.ranks.par_iter().map(of_rank).collect(), from_summaries: false }
    }

    /// Ranks close their windows at different steps, so each is asked about the middle steps of one rank's.
    pub fn from_summaries(job: &Job) -> Self {
        let averaged: Vec<_> = job.ranks.iter().map(|rank| average_steps(job, rank)).collect();
        let fullest = averaged.iter().max_by_key(|windows| windows.len());
        let steps: Vec<_> =
            fullest.into_iter().flatten().map(|(&last, period)| period.step.midpoint(last)).collect();
        let of_rank = |windows: &BTreeMap<i32, Period>| {
            let covering = |&step: &i32| {
                Some(Period {
                    step,
                    ..*windows.range(step..).next().filter(|(_, period)| period.step <= step)?.1
                })
            };
            steps.iter().filter_map(covering).collect()
        };
        Self { ranks: averaged.iter().map(of_rank).collect(), from_summaries: true }
    }

    pub fn by_group(&self, rank: &Rank, period: &Period) -> ByGroup {
        let mut times = ByGroup::default();
        if self.from_summaries {
            let later = &rank.windows[rank.windows.partition_point(|one| one.start_ns < period.start_ns)..];
            let windows = later.split_inclusive(|window| window.steps.is_some()).next().unwrap_or_default();
            let steps = windows.last().and_then(|window| window.steps);
            let steps = steps.map_or(1.0, |(first, last)| (last - first + 1) as f64);
            for window in windows {
                times.pairwise += window.pairwise_ns as f64 / steps;
                for &(group, total_ns) in &window.groups {
                    *times.collectives.entry(group).or_default() += f64::from(total_ns) / steps;
                }
            }
            return times;
        }
        let later = &rank.operations[rank.operations.partition_point(|one| one.start_ns < period.start_ns)..];
        for one in later.iter().take_while(|one| one.start_ns - period.start_ns < period.length as i64) {
            let time = match one.is_pairwise() {
                true => &mut times.pairwise,
                false => times.collectives.entry(one.comm.get().map(|comm| comm as u32)).or_default(),
            };
            *time += one.duration_ns.get().unwrap_or(0) as f64;
        }
        times
    }

    pub fn has_compute(&self) -> bool {
        self.ranks.iter().flatten().any(|period| period.compute > 0.0)
    }

    pub fn typical_length(&self) -> f64 {
        crate::stats::median(self.ranks.iter().take(64).flatten().map(|period| period.length.into()))
            .unwrap_or(0.0)
    }

    /// Every step that any of these ranks has, and for each rank its period or nothing. Timed and untimed
    /// periods are never compared.
    pub fn table(&self, ranks: &[usize], untimed: bool) -> (Vec<i32>, Vec<Vec<Option<&Period>>>) {
        let of_rank = |rank: usize| {
            self.ranks[rank].iter().filter(move |period| period.is_untimed == untimed && !period.is_edge)
        };
        let steps: foldhash::HashSet<_> =
            ranks.iter().flat_map(|&rank| of_rank(rank)).map(|period| period.step).collect();
        let mut steps = Vec::from_iter(steps);
        steps.sort_unstable();
        let row = |&rank: &usize| {
            let mut own = of_rank(rank).peekable();
            steps.iter().map(|&step| own.next_if(|period| period.step == step)).collect()
        };
        let rows = ranks.iter().map(row).collect();
        (steps, rows)
    }
}

/// By last step. Windows in which no step ends join the next; one that holds the start-up is left out.
fn average_steps(job: &Job, rank: &Rank) -> BTreeMap<i32, Period> {
    let works_on_a_device = rank.works_on_a_device();
    let average = |windows: &[Window]| {
        let (first, last) = windows.last()?.steps.filter(|&(first, _)| first > 0)?;
        let sum = |part: &dyn Fn(&Window) -> f64| {
            (windows.iter().map(part).sum::<f64>() / (last - first + 1) as f64) as f32
        };
        let covered = |at: usize| {
            sum(&|window| window.covered_ns.values().map(|covered| covered[at]).max().unwrap_or(0) as f64)
        };
        let kernels = |part: &dyn Fn(f64, f32, f32) -> f64| {
            let each = |&(shape, count, total_ns): &(u32, f32, f32)| {
                Some(&job.shapes[shape as usize])
                    .filter(|shape| shape.is_compute)
                    .map(|shape| part(shape.mean_ns(), count, total_ns))
            };
            sum(&|window| window.kernels.iter().filter_map(each).sum())
        };
        let pace = kernels(&|mean_ns, count, _| mean_ns * f64::from(count))
            / kernels(&|_, _, total_ns| total_ns.into()).max(1.0);
        let (length, compute) = (sum(&|window| window.duration_ns as f64), covered(0));
        let period = Period {
            step: first as i32,
            start_ns: windows[0].start_ns,
            length,
            compute,
            expected: compute * pace,
            waiting: if covered(1) > 0.0 {
                covered(2) - compute
            } else {
                sum(&|window| window.collective_ns as f64).min(length)
            },
            causes: std::array::from_fn(|doing| sum(&|window| window.causes_ns[doing] as f64)),
            operations: 0,
            longest_collective: windows.iter().map(|window| window.longest_collective_ns).max()? as f32,
            is_untimed: works_on_a_device && covered(3) == 0.0,
            is_edge: false,
        };
        Some((last as i32, period))
    };
    let (lasts, periods): (Vec<_>, _) =
        rank.windows.split_inclusive(|window| window.steps.is_some()).filter_map(average).unzip();
    lasts.into_iter().zip(mark_edges(periods, true)).collect()
}
