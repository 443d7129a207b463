//! Where a rank's device time goes, and what the host was doing while the device was idle.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::cover::Cover;
use crate::job::{Class, Doing, Job, Rank, Window, Work};
use crate::stats::ratio;
use crate::untimed::is_at_or_beside;

const TOP_KERNELS: usize = 20;

/// Compute, exposed communication, exposed copies and idle time add up to the span, which leaves out steps
/// whose kernels were not timed.
#[derive(Clone, Debug, Default, Serialize)]
pub struct DeviceTime {
    pub span_ns: Option<i64>,
    pub idle_ns: Option<i64>,
    pub compute_ns: Option<i64>,
    pub communication_ns: Option<i64>,
    pub exposed_communication_ns: Option<i64>,
    pub exposed_copy_ns: Option<i64>,
    pub overlap: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct KernelTime {
    pub name: String,
    pub category: &'static str,
    pub count: i64,
    pub total_ns: i64,
    /// Of all kernels' time.
    pub share: f64,
}

impl DeviceTime {
    fn from_covered(span_ns: i64, [compute_ns, communication_ns, kernel_ns, busy_ns]: [i64; 4]) -> Self {
        Self {
            span_ns: Some(span_ns),
            idle_ns: Some((span_ns - busy_ns).max(0)),
            compute_ns: Some(compute_ns),
            communication_ns: Some(communication_ns),
            exposed_communication_ns: Some(kernel_ns - compute_ns),
            exposed_copy_ns: Some(busy_ns - kernel_ns),
            overlap: ratio(compute_ns + communication_ns - kernel_ns, communication_ns),
        }
    }

    fn of_work<'a>(work: impl Iterator<Item = &'a Work> + Clone, untimed: &Cover) -> Self {
        let (Some(first), Some(end_ns)) = (work.clone().next(), work.clone().map(|work| work.end_ns).max())
        else {
            return Self::default();
        };
        let covered = |classes: &[Class]| {
            work.clone()
                .filter(|work| classes.contains(&work.class))
                .map(Work::span)
                .collect::<Cover>()
                .total()
        };
        let all = [Class::Compute, Class::Communication, Class::Copy];
        let span_ns = end_ns - first.start_ns - untimed.between(first.start_ns, end_ns);
        Self::from_covered(span_ns, [&all[..1], &all[1..2], &all[..2], &all].map(covered))
    }

    /// Summaries tell only which windows had work, so the span is theirs.
    fn of_windows(rank: &Rank, device: i32) -> Self {
        let all = &rank.windows;
        let is_untimed = |one: &Window| one.covered_ns.is_empty() && one.collective_ns > 0;
        let has_work = |one: &Window| one.covered_ns.contains_key(&device);
        let (Some(first), Some(last)) = (all.iter().position(has_work), all.iter().rposition(has_work))
        else {
            return Self::default();
        };
        let is_whole = |&at: &usize| !is_at_or_beside(all, at, is_untimed);
        let left_out_ns: i64 = (first..=last).filter(|at| !is_whole(at)).map(|at| all[at].duration_ns).sum();
        let covered = || (first..=last).filter(is_whole).filter_map(|at| all[at].covered_ns.get(&device));
        let span_ns = all[last].start_ns + all[last].duration_ns - all[first].start_ns - left_out_ns;
        match covered().next() {
            Some(_) => {
                Self::from_covered(span_ns, std::array::from_fn(|at| covered().map(|one| one[at]).sum()))
            }
            None => Self::default(),
        }
    }

    /// The whole rank's, and each device's if it has several.
    pub(crate) fn of(rank: &Rank, untimed: &Cover) -> (Self, BTreeMap<i32, Self>) {
        let mut devices: BTreeSet<_> = rank
            .work
            .chunk_by(|one, next| one.device == next.device)
            .map(|run| run[0].device.into())
            .collect();
        if rank.is_summarised() {
            devices.extend(rank.windows.iter().flat_map(|window| window.covered_ns.keys()));
        }
        let of_device = |&device: &i32| match rank.is_summarised() {
            true => (device, Self::of_windows(rank, device)),
            false => (
                device,
                Self::of_work(rank.work.iter().filter(move |work| i32::from(work.device) == device), untimed),
            ),
        };
        let mut each: BTreeMap<_, _> = devices.iter().map(of_device).collect();
        match each.len() {
            0 | 1 => (each.pop_first().unwrap_or_default().1, each),
            _ if rank.is_summarised() => (Self::default(), each),
            _ => (Self::of_work(rank.work.iter(), untimed), each),
        }
    }
}

/// Each moment goes to the most telling thing that any thread was in.
pub(crate) fn host_during_idle(rank: &Rank, untimed: &Cover) -> BTreeMap<&'static str, i64> {
    if rank.is_summarised() {
        return BTreeMap::new();
    }
    let busy: Cover = rank.work.iter().map(Work::span).collect();
    let whole: Cover = rank
        .work
        .first()
        .map(|first| first.start_ns)
        .zip(rank.work.iter().map(|work| work.end_ns).max())
        .into_iter()
        .collect();
    let (mut idle, mut shares) = (whole.minus(&busy).minus(untimed), BTreeMap::new());
    for (doing, name) in Doing::ALL.into_iter().filter(|&(doing, _)| rank.doing[doing as usize].total() > 0) {
        let rest = idle.minus(&rank.doing[doing as usize]);
        shares.insert(name, idle.total() - rest.total());
        idle = rest;
    }
    shares.insert("other", idle.total());
    shares.retain(|_, &mut total_ns| total_ns > 0);
    shares
}

pub(crate) fn top_kernels(job: &Job) -> Vec<KernelTime> {
    let mut by_shape = vec![(0.0, 0.0); job.shapes.len()];
    let mut add = |shape: u32, count: f64, total_ns: f64| {
        let totals = &mut by_shape[shape as usize];
        *totals = (totals.0 + count, totals.1 + total_ns);
    };
    for rank in &job.ranks {
        rank.work
            .iter()
            .filter(|work| work.class != Class::Copy && !rank.is_summarised())
            .for_each(|work| add(work.shape, 1.0, (work.end_ns - work.start_ns) as f64));
        let summarised =
            rank.windows.iter().filter(|_| rank.is_summarised()).flat_map(|window| &window.kernels);
        summarised.for_each(|&(shape, count, total_ns)| add(shape, count.into(), total_ns.into()));
    }
    let mut by_name = BTreeMap::<_, (i64, i64)>::new();
    for (shape, &(count, total_ns)) in job.shapes.iter().zip(&by_shape).filter(|(_, totals)| totals.0 > 0.0) {
        let totals = by_name.entry((shape.name, shape.is_compute)).or_default();
        *totals = (totals.0 + count as i64, totals.1.saturating_add(total_ns as i64));
    }
    let (all_ns, mut totals) =
        (by_shape.iter().map(|totals| totals.1).sum::<f64>().max(1.0), Vec::from_iter(by_name));
    totals.sort_by_key(|&(_, (_, total_ns))| -total_ns);
    let describe = |((name, is_compute), (count, total_ns))| {
        let category = if is_compute { "compute" } else { "communication" };
        KernelTime { name: job.text(name).into(), category, count, total_ns, share: total_ns as f64 / all_ns }
    };
    totals.into_iter().take(TOP_KERNELS).map(describe).collect()
}
