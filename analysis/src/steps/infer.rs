//! Finds steps that nobody marked, from what repeats.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::job::{Class, End, Job, Known, Rank, Step};
use crate::stats::{mode, quantile};

const MIN_STEPS: usize = 3;
/// Of the steps, those with the usual number of events; and of all events, those in such steps.
const MIN_REGULAR: f64 = 0.75;
const MIN_COVERED: f64 = 0.4;
const LENGTH_TOLERANCE: f64 = 0.02;
/// The rarest kinds of event are tried, each as coming up to this many times a step.
const MAX_TRIED: usize = 256;
const MAX_PER_STEP: usize = 4;
const MAX_PER_STEP_BY_TIME: usize = 16;

/// An event's start and end, and what it is.
type Event = (i64, i64, u64);

pub fn infer(job: &mut Job) {
    if job.ranks.iter().any(|rank| rank.step_source.is_some() || rank.end == End::Dump) {
        return;
    }
    let hash = FixedState::default();
    let by_kernels = |rank: &Rank| -> Vec<Event> {
        let kernels = rank.work.iter().filter(|work| work.class == Class::Compute);
        kernels
            .map(|work| (work.start_ns, work.end_ns, job.shapes[work.shape as usize].name.into()))
            .collect()
    };
    let by_operations = |rank: &Rank| -> Vec<Event> {
        let collectives = rank.operations.iter().filter(|operation| !operation.is_pairwise());
        collectives
            .filter_map(|one| {
                one.span().map(|span| (span.0, span.1, hash.hash_one((one.op, one.comm, one.bytes))))
            })
            .collect()
    };
    // One way for all ranks, so that their steps are the same ones. Of two that work, the one with
    // fewer steps is taken: the other has found the layers or micro-batches inside them.
    let count = |events: &dyn Fn(&Rank) -> Vec<Event>| {
        mode(job.ranks.iter().take(8).map(|rank| steps(&events(rank)).len())).filter(|&count| count > 0)
    };
    // Kernels that were timed for only a while have fewer steps for that reason.
    let length =
        |events: Vec<Event>| events.first().zip(events.last()).map_or(0, |(first, last)| last.1 - first.0);
    let is_timed = || {
        job.ranks.iter().take(8).all(|rank| length(by_kernels(rank)) >= length(by_operations(rank)) / 10 * 8)
    };
    let events: &dyn Fn(&Rank) -> Vec<Event> = match (count(&by_kernels), count(&by_operations)) {
        (None, None) => return,
        (Some(kernels), operations)
            if operations.is_none_or(|operations| kernels + 1 < operations && is_timed()) =>
        {
            &by_kernels
        }
        _ => &by_operations,
    };
    let found: Vec<_> = job.ranks.iter().map(|rank| steps(&events(rank))).collect();
    for (rank, steps) in job.ranks.iter_mut().zip(found).filter(|(_, steps)| !steps.is_empty()) {
        for operation in &mut rank.operations {
            let step = steps[..steps.partition_point(|step| step.start_ns <= operation.start_ns)].last();
            operation.step =
                Known::new(step.filter(|step| operation.start_ns < step.end_ns).map(|step| step.number));
        }
        (rank.steps, rank.step_source) = (steps, Some("inferred"));
    }
}

/// The places of an event that comes once in every so many others. Their order is not looked at, since
/// streams interleave differently from step to step.
struct Marker {
    places: Vec<usize>,
    length: usize,
    regular: f64,
}

impl Marker {
    fn of(places: Vec<usize>, events: usize) -> Option<Self> {
        let lengths: Vec<_> = places.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let length = mode(lengths.iter().copied()).filter(|_| places.len() >= MIN_STEPS)?;
        let usual = lengths
            .iter()
            .filter(|other| other.abs_diff(length) as f64 <= LENGTH_TOLERANCE * length as f64)
            .count();
        let (regular, covered) =
            (usual as f64 / lengths.len() as f64, ((usual + 1) * length) as f64 / events as f64);
        (regular >= MIN_REGULAR && covered >= MIN_COVERED).then_some(Self { places, length, regular })
    }
}

fn marker(events: &[Event]) -> Option<Marker> {
    let mut by_kind = HashMap::<u64, Vec<usize>>::default();
    events.iter().enumerate().for_each(|(at, event)| by_kind.entry(event.2).or_default().push(at));
    let mut kinds: Vec<_> = by_kind.into_values().filter(|places| places.len() >= MIN_STEPS).collect();
    kinds.sort_by_key(|places| (places.len(), std::cmp::Reverse(places[0])));
    let of_kind = |places: &Vec<usize>| {
        (1..=MAX_PER_STEP).find_map(|every| {
            Marker::of(places.iter().copied().skip(every - 1).step_by(every).collect(), events.len())
        })
    };
    let mut markers: Vec<_> = kinds.iter().take(MAX_TRIED).filter_map(of_kind).collect();
    markers.sort_by_key(|marker| std::cmp::Reverse(marker.length));
    // What comes every tenth step is no step, and steps are as regular as it is. Layers are less so.
    markers.into_iter().reduce(|longer, shorter| {
        if 2 * shorter.length <= longer.length + 1 && shorter.regular >= longer.regular {
            shorter
        } else {
            longer
        }
    })
}

/// Events that all look alike, as a step's gradient buckets do, may still come in a rhythm.
fn per_step_by_time(ends: &[i64]) -> usize {
    let unevenness = |every: usize| {
        let times: Vec<_> = ends
            .iter()
            .step_by(every)
            .zip(ends.iter().step_by(every).skip(1))
            .map(|(one, next)| (next - one) as f64)
            .collect();
        let [low, high] = [0.1, 0.95].map(|share| quantile(times.iter().copied(), share));
        Some(1.0 - low? / high?).filter(|_| times.len() >= 2 * MIN_STEPS)
    };
    let is_even = |&every: &usize| unevenness(every).is_some_and(|unevenness| unevenness < 0.4);
    Some(1)
        .filter(|_| unevenness(1) < Some(0.7))
        .or_else(|| (2..=MAX_PER_STEP_BY_TIME).find(is_even))
        .unwrap_or(1)
}

/// Each runs from the end of one marker to the end of the next.
fn steps(events: &[Event]) -> Vec<Step> {
    let Some(marker) = marker(events) else { return Vec::new() };
    let mut ends: Vec<_> = marker.places.iter().map(|&at| events[at].1).collect();
    ends.sort_unstable();
    let ends: Vec<_> = ends.iter().copied().step_by(per_step_by_time(&ends)).collect();
    let step = |(pair, number): (&[i64], i32)| Step {
        number,
        start_ns: pair[0],
        end_ns: pair[1],
        drained_ns: pair[1],
    };
    ends.windows(2).zip(0..).map(step).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lengths(kinds: Vec<u64>, time_of: impl Fn(i64) -> i64) -> Vec<i64> {
        let events: Vec<_> =
            kinds.into_iter().zip(0..).map(|(kind, at)| (time_of(at), time_of(at) + 1, kind)).collect();
        steps(&events).iter().map(|step| step.end_ns - step.start_ns).collect()
    }

    #[test]
    fn steps_are_not_taken_for_layers_warm_up_or_logging() {
        let step: Vec<u64> = [vec![1], [2, 3, 4].repeat(40), vec![5, 6]].concat();
        assert_eq!(lengths([(100..130).collect(), step.repeat(10)].concat(), |at| at), [123; 9]);
        let found = lengths([step.repeat(5), vec![7]].concat().repeat(4), |at| at);
        assert!(found.len() == 19 && found.iter().all(|length| (123..=124).contains(length)), "{found:?}");
        assert_eq!(lengths((0..500).collect(), |at| at), [0; 0]);
    }

    #[test]
    fn events_that_are_all_alike_are_grouped_by_their_rhythm() {
        assert_eq!(lengths(vec![1; 30], |at| at / 3 * 1000 + at % 3 * 10), [1000; 9]);
    }
}
