//! Runs some steps again with other durations, to learn what a rank or an imbalance costs.
//!
//! A rank is a list of points, each reached after some compute and idle time: it begins an operation,
//! or waits for one to end. An operation ends at its last member's start plus its transfer.

use std::ops::RangeInclusive;

use foldhash::HashMap;

use crate::job::Known;
use crate::lining::Part;
use crate::periods::{Timeline, bounds};
use crate::stats::median;
use crate::study::Study;

/// The latest steps are replayed, up to this many operations.
const MAX_OPERATIONS: usize = 400_000;
/// An operation that was not lined up keeps its waiting, so too many make the answer too low.
const MIN_LINED_UP: f64 = 0.7;
/// How far off clocks may be though they are aligned, as a share of a step.
const CLOCK_TOLERANCE: f64 = 0.002;

#[derive(Clone, Copy)]
enum Action {
    Begin(u32),
    Wait(u32),
    EndStep,
}

struct Point {
    compute: f32,
    expected: f32,
    idle: f32,
    action: Action,
}

struct Transfer {
    instance: Known<i32>,
    /// False for one that ended before the last member began, as a buffered send does.
    waits: bool,
    real: f32,
    /// Which operations should take equally long.
    kind: u32,
}

#[derive(Default)]
struct Track {
    start_ns: i64,
    points: Vec<Point>,
    transfers: Vec<Transfer>,
}

/// The work between two points.
pub struct Segment {
    pub rank: usize,
    /// From the first step replayed.
    pub step: usize,
    pub compute: f64,
    pub expected: f64,
    pub idle: f64,
}

pub struct Replay {
    pub steps: RangeInclusive<i32>,
    tracks: Vec<Track>,
    /// By instance.
    sizes: Vec<u32>,
    /// By kind.
    typical_transfers: Vec<f32>,
}

#[derive(Default)]
struct Builder {
    instances: HashMap<usize, i32>,
    sizes: Vec<u32>,
    kinds: HashMap<(u32, Known<i64>, Option<usize>, u32), u32>,
    /// By instance: its last start, and its transfer.
    meetings: HashMap<usize, (i64, i64)>,
    tolerance_ns: i64,
    total_ns: f64,
    lined_up_ns: f64,
}

/// The latest run of steps that all ranks have, without a first that is slow to warm up.
fn choose_steps(study: &Study<'_>, wanted: RangeInclusive<i32>) -> Option<RangeInclusive<i32>> {
    let ranks: Vec<_> =
        (0..study.job.ranks.len()).filter(|&rank| !study.periods.ranks[rank].is_empty()).collect();
    let (steps, rows) = study.periods.table(&ranks, false);
    let is_whole = |at: usize| wanted.contains(&steps[at]) && rows.iter().all(|row| row[at].is_some());
    let whole: Vec<_> = (0..steps.len()).filter(|&at| is_whole(at)).collect();
    let mut run = whole.chunk_by(|&one, &next| steps[one] + 1 == steps[next]).max_by_key(|run| run.len())?;
    let periods = |at: usize| rows.iter().filter_map(move |row| row[at]);
    let usual = median(run.iter().flat_map(|&at| periods(at).take(1)).map(|period| period.length.into()))?;
    if run.len() > 2 && periods(run[0]).any(|period| f64::from(period.length) > 1.5 * usual) {
        run = &run[1..];
    }
    let per_step: usize = periods(*run.last()?).map(|period| period.operations as usize + 1).sum();
    Some(steps[run[run.len().saturating_sub((MAX_OPERATIONS / per_step).max(3))]]..=steps[*run.last()?])
}

impl Builder {
    fn transfer(&mut self, study: &Study<'_>, rank: usize, at: usize, place_in_step: u32) -> Transfer {
        let (Study { job, lining, clocks, .. }, operation) = (study, &study.job.ranks[rank].operations[at]);
        let duration_ns = operation.duration_ns.get().unwrap_or(0);
        let instance = lining.instance(rank, at).filter(|&instance| lining.parts(instance).len() > 1);
        let tolerance_ns = self.tolerance_ns;
        // Clocks only tell who waited. How long the transfer took needs none: it is their shortest duration.
        let wait_of = |part: Part, latest_ns: i64| {
            let (rank, (start_ns, end_ns)) = (part.rank as usize, part.of(job).span()?);
            let error_ns = clocks.0[rank].unwrap_or_default().error_ns.saturating_mul(4);
            let early_ns = latest_ns.saturating_sub(clocks.aligned(rank, end_ns));
            (early_ns <= tolerance_ns.max(error_ns).max((end_ns - start_ns) / 4)).then_some(end_ns - start_ns)
        };
        let transfer_ns = instance.and_then(|instance| {
            let parts = lining.parts(instance);
            let (latest_ns, transfer_ns) = *self.meetings.entry(instance).or_insert_with(|| {
                let starts =
                    parts.iter().map(|part| clocks.aligned(part.rank as usize, part.of(job).start_ns));
                let latest_ns = starts.max().unwrap_or(0);
                (latest_ns, parts.iter().filter_map(|&part| wait_of(part, latest_ns)).min().unwrap_or(0))
            });
            wait_of(Part { rank: rank as u32, operation: at as u32 }, latest_ns).map(|_| transfer_ns)
        });
        self.total_ns += duration_ns as f64;
        self.lined_up_ns += instance.map_or(0.0, |_| duration_ns as f64);
        let instance = instance.map(|instance| {
            let own = *self.instances.entry(instance).or_insert(self.sizes.len() as i32);
            self.sizes.resize(self.instances.len(), 0);
            self.sizes[own as usize] += 1;
            own
        });
        let (key, next) = (
            (operation.op, operation.bytes, job.comm(operation).and_then(|comm| comm.size), place_in_step),
            self.kinds.len(),
        );
        Transfer {
            instance: Known::new(instance),
            waits: transfer_ns.is_some(),
            real: transfer_ns.unwrap_or(duration_ns) as f32,
            kind: *self.kinds.entry(key).or_insert(next as u32),
        }
    }

    fn track(&mut self, study: &Study<'_>, index: usize, steps: &RangeInclusive<i32>) -> Track {
        let rank = &study.job.ranks[index];
        let bounds: Vec<_> = bounds(rank).into_iter().filter(|(step, ..)| steps.contains(step)).collect();
        let (Some(&(_, from_ns, _)), Some(&(.., to_ns))) = (bounds.first(), bounds.last()) else {
            return Track::default();
        };
        let mut track = Track { start_ns: study.clocks.aligned(index, from_ns), ..Track::default() };
        // At one instant, what ends comes before what begins.
        let mut moments: Vec<_> = bounds.iter().map(|&(.., end_ns)| (end_ns, 1, Action::EndStep)).collect();
        let mut places = HashMap::default();
        for (at, operation) in rank.operations.iter().enumerate() {
            let Some((start_ns, end_ns)) = operation.span().filter(|span| (from_ns..to_ns).contains(&span.0))
            else {
                continue;
            };
            // Where sizes are unknown, the place in the step stands for the size.
            let place = places
                .entry((operation.step, operation.comm, operation.op))
                .and_modify(|place| *place += 1)
                .or_insert(0);
            let own = track.transfers.len() as u32;
            track.transfers.push(self.transfer(
                study,
                index,
                at,
                if operation.bytes.get().is_some() { 0 } else { *place },
            ));
            moments.extend([
                (start_ns, 2, Action::Begin(own)),
                (end_ns.min(to_ns), if end_ns > start_ns { 0 } else { 3 }, Action::Wait(own)),
            ]);
        }
        moments.sort_by_key(|&(time_ns, order, _)| (time_ns, order));

        let (timeline, mut reached_ns, mut hidden) =
            (Timeline::of(study.job, rank, from_ns), from_ns, Vec::new());
        for (time_ns, _, action) in moments {
            // One that ended behind compute is not needed until the rank next waits.
            if matches!(action, Action::Wait(_)) && !timeline.is_waiting_until(time_ns) {
                hidden.push(action);
                continue;
            }
            let part = timeline.between(std::mem::replace(&mut reached_ns, time_ns), time_ns);
            track.points.push(Point {
                compute: part.compute,
                expected: part.expected,
                idle: part.idle(),
                action,
            });
            if matches!(action, Action::Wait(_)) {
                track.points.extend(hidden.drain(..).map(|action| Point {
                    compute: 0.0,
                    expected: 0.0,
                    idle: 0.0,
                    action,
                }));
            }
        }
        track
    }
}

#[derive(Clone, Default)]
struct Runner {
    point: usize,
    step: usize,
    time: f64,
    has_arrived: bool,
}

impl Replay {
    /// `None` where the rows do not allow one.
    pub fn of(study: &Study<'_>, wanted: RangeInclusive<i32>) -> Option<Self> {
        let (steps, tolerance_ns) =
            (choose_steps(study, wanted)?, (CLOCK_TOLERANCE * study.periods.typical_length()) as i64);
        let mut builder = Builder { tolerance_ns, ..Builder::default() };
        let tracks: Vec<_> =
            (0..study.job.ranks.len()).map(|index| builder.track(study, index, &steps)).collect();
        let is_aligned = tracks
            .iter()
            .zip(&study.clocks.0)
            .all(|(track, offset)| track.points.is_empty() || offset.is_some());
        if !is_aligned || builder.lined_up_ns <= MIN_LINED_UP * builder.total_ns {
            return None;
        }
        let mut by_kind = vec![Vec::new(); builder.kinds.len()];
        tracks
            .iter()
            .flat_map(|track| &track.transfers)
            .for_each(|transfer| by_kind[transfer.kind as usize].push(f64::from(transfer.real)));
        let typical_transfers =
            by_kind.into_iter().map(|times| median(times).unwrap_or(0.0) as f32).collect();
        Some(Self { steps, tracks, sizes: builder.sizes, typical_transfers })
    }

    pub fn step_count(&self) -> usize {
        (self.steps.end() - self.steps.start()) as usize + 1
    }

    /// The time of a step if each segment takes what `work` says.
    pub fn step_time(&self, evens_transfers: bool, work: impl Fn(&Segment) -> f64) -> f64 {
        let origin_ns = self
            .tracks
            .iter()
            .filter(|track| !track.points.is_empty())
            .map(|track| track.start_ns)
            .min()
            .unwrap_or(0);
        let start = |track: &Track| track.start_ns.saturating_sub(origin_ns) as f64;
        let mut runners: Vec<_> =
            self.tracks.iter().map(|track| Runner { time: start(track), ..Runner::default() }).collect();
        let mut begun: Vec<_> = self.tracks.iter().map(|track| vec![0.0; track.transfers.len()]).collect();
        let (mut absent, mut latest) = (self.sizes.clone(), vec![0.0f64; self.sizes.len()]);
        let (mut ready, mut waiting) =
            (Vec::from_iter(0..runners.len()), HashMap::<usize, Vec<usize>>::default());
        loop {
            while let Some(rank) = ready.pop() {
                let (track, runner) = (&self.tracks[rank], &mut runners[rank]);
                while let Some(point) = track.points.get(runner.point) {
                    if !std::mem::replace(&mut runner.has_arrived, true) {
                        let [compute, expected, idle] =
                            [point.compute, point.expected, point.idle].map(f64::from);
                        runner.time += work(&Segment {
                            rank,
                            step: runner.step.min(self.step_count() - 1),
                            compute,
                            expected,
                            idle,
                        });
                    }
                    match point.action {
                        Action::EndStep => runner.step += 1,
                        Action::Begin(own) => {
                            begun[rank][own as usize] = runner.time;
                            if let Some(instance) =
                                track.transfers[own as usize].instance.get().map(|instance| instance as usize)
                            {
                                (absent[instance], latest[instance]) =
                                    (absent[instance].saturating_sub(1), latest[instance].max(runner.time));
                                ready.extend(
                                    (absent[instance] == 0)
                                        .then(|| waiting.remove(&instance))
                                        .flatten()
                                        .into_iter()
                                        .flatten(),
                                );
                            }
                        }
                        Action::Wait(own) => {
                            let transfer = &track.transfers[own as usize];
                            let instance = transfer
                                .instance
                                .get()
                                .filter(|_| transfer.waits)
                                .map(|instance| instance as usize);
                            if let Some(instance) = instance.filter(|&instance| absent[instance] > 0) {
                                waiting.entry(instance).or_default().push(rank);
                                break;
                            }
                            let from =
                                instance.map_or(begun[rank][own as usize], |instance| latest[instance]);
                            let takes = if evens_transfers {
                                self.typical_transfers[transfer.kind as usize]
                            } else {
                                transfer.real
                            };
                            runner.time = runner.time.max(from + f64::from(takes));
                        }
                    }
                    (runner.point, runner.has_arrived) = (runner.point + 1, false);
                }
            }
            // Parts that were lined up wrongly can wait for each other. The earliest goes on alone.
            let earliest = waiting
                .keys()
                .copied()
                .min_by(|&one, &other| latest[one].total_cmp(&latest[other]).then(one.cmp(&other)));
            let Some(instance) = earliest else { break };
            (absent[instance], ready) = (0, waiting.remove(&instance).unwrap_or_default());
        }
        let times = self
            .tracks
            .iter()
            .zip(&runners)
            .filter(|(track, _)| !track.points.is_empty())
            .map(|(track, runner)| runner.time - start(track));
        crate::stats::mean(times).unwrap_or(0.0) / self.step_count() as f64
    }
}
