//! Which ranks should take equally long: those at one pipeline stage, on one model of device.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use crate::job::{Class, Job, Operation, Pattern, Rank};
use crate::stats::mode;

const MAX_STAGES: usize = 256;

pub struct Equals {
    /// Indexes of ranks.
    pub classes: Vec<Vec<usize>>,
    pub class_of: Vec<usize>,
    /// The rank that each one's pipeline begins with, where sends and receives name their peers.
    pub pipeline_of: Vec<usize>,
    /// Where a class may hold several stages: how many ranks one of them may have.
    pub doubtful_stage_size: Option<usize>,
}

/// NCCL's kernel for sends, receives and all-to-all, with nothing to say which it was.
fn is_bare(job: &Job, operation: &Operation) -> bool {
    operation.pattern == Pattern::Loose && job.text(operation.op) == "send_recv"
}

/// For each step, its sends and receives.
fn exchanges<'a>(job: &Job, rank: &'a Rank) -> Vec<Vec<&'a Operation>> {
    let all: Vec<_> = rank
        .operations
        .iter()
        .filter(|operation| operation.is_pairwise() || is_bare(job, operation))
        .collect();
    all.chunk_by(|one, next| one.step == next.step).map(Vec::from).collect()
}

/// How a rank's usual step begins, and how many sends and receives it has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Habit {
    first: Pattern,
    count: usize,
}

#[derive(Default)]
struct Conduct {
    habit: Option<Habit>,
    /// A stage begins a step by receiving from the one before it, and the first by sending.
    upstream: Option<usize>,
    /// Its peers are not named, or have no rows.
    is_blind: bool,
}

impl Conduct {
    /// `is_send_recv` is by shape.
    fn of(job: &Job, rank: &Rank, is_send_recv: &[bool]) -> Self {
        if rank.operations.iter().all(|operation| operation.is_open) {
            let is_blind = rank.windows.iter().any(|window| {
                window.pairwise > 0 || window.kernels.iter().any(|&(shape, ..)| is_send_recv[shape as usize])
            });
            return Self { is_blind, ..Self::default() };
        }
        let (steps, peer) =
            (exchanges(job, rank), |operation: &Operation| job.index_of(operation.peer.get()?));
        let first = mode(steps.iter().map(|step| step[0].pattern));
        Self {
            habit: first.zip(mode(steps.iter().map(Vec::len))).map(|(first, count)| Habit { first, count }),
            upstream: mode(
                steps.iter().map(|step| peer(step[0]).filter(|_| step[0].pattern == Pattern::Receive)),
            )
            .flatten(),
            is_blind: steps.iter().flatten().any(|operation| peer(operation).is_none()),
        }
    }
}

/// Ranks that share a group whose members all have one habit, as tensor and data groups do and groups
/// across stages do not. Each gets the least index among them. `None` if some rank is in no such group.
fn by_groups(job: &Job, conducts: &[Conduct]) -> Option<Vec<usize>> {
    let mut groups = BTreeMap::<_, BTreeSet<usize>>::new();
    for (index, rank) in job.ranks.iter().enumerate() {
        let together = rank.operations.iter().filter(|operation| operation.pattern == Pattern::Together);
        for comm in together.filter_map(|operation| operation.comm.get()).collect::<BTreeSet<_>>() {
            groups.entry(comm).or_default().insert(index);
        }
    }
    groups.retain(|_, members| {
        let is_across =
            |&rank: &usize| conducts[rank].upstream.is_some_and(|upstream| members.contains(&upstream));
        members.iter().map(|&rank| conducts[rank].habit).collect::<BTreeSet<_>>().len() == 1
            && !members.iter().any(is_across)
    });
    joined(job, &groups)
}

/// The same from summaries, which name no peers: a group is across stages if two members exchange in one group.
fn by_summarised_groups(job: &Job) -> Option<Vec<usize>> {
    let mut groups = BTreeMap::<_, BTreeSet<usize>>::new();
    for (index, rank) in job.ranks.iter().enumerate() {
        let names = rank.windows.iter().flat_map(|window| &window.groups).filter_map(|&(name, _)| name);
        BTreeSet::from_iter(names)
            .into_iter()
            .for_each(|name| _ = groups.entry(name).or_default().insert(index));
    }
    let pipelines =
        |rank: &Rank| BTreeSet::from_iter(rank.windows.iter().flat_map(|one| one.pairwise_in.clone()));
    let pipelines = Vec::from_iter(job.ranks.iter().map(pipelines));
    groups.retain(|_, members| {
        let mut seen = BTreeSet::new();
        members.iter().flat_map(|&rank| &pipelines[rank]).all(|name| seen.insert(name))
    });
    joined(job, &groups)
}

fn joined<K>(job: &Job, groups: &BTreeMap<K, BTreeSet<usize>>) -> Option<Vec<usize>> {
    let mut least: Vec<_> = (0..job.ranks.len()).collect();
    let join = |least: &mut [usize], members: &BTreeSet<usize>| {
        let first = members.iter().map(|&rank| least[rank]).min().unwrap_or(0);
        members.iter().filter(|&&rank| std::mem::replace(&mut least[rank], first) != first).count()
    };
    while groups.values().map(|members| join(&mut least, members)).sum::<usize>() > 0 {}
    (groups.values().flatten().collect::<BTreeSet<_>>().len() == job.ranks.len()).then_some(least)
}

fn kernel_names(job: &Job, rank: &Rank) -> BTreeSet<u32> {
    let detailed = rank.work.iter().filter(|work| work.class == Class::Compute).map(|work| work.shape);
    let summarised = rank.windows.iter().flat_map(|window| &window.kernels).map(|&(shape, ..)| shape);
    let shapes: foldhash::HashSet<_> = detailed.chain(summarised).collect();
    shapes.into_iter().map(|shape| job.shapes[shape as usize].name).collect()
}

/// The first and the last stage exchange half as often as the others. This is a step's number, as a power of two.
fn exchanges_in_summaries(rank: &Rank) -> Option<i32> {
    let steps = rank.windows.iter().filter_map(|window| window.steps).map(|(first, last)| last - first + 1);
    let exchanges = rank.windows.iter().map(|window| window.pairwise as f64).sum::<f64>();
    (exchanges > 0.0).then(|| (exchanges / steps.sum::<i64>().max(1) as f64).log2().round() as i32)
}

impl Equals {
    /// Stages are told by who receives from whom; failing that by groups; failing that by habits and kernels.
    pub fn of(job: &Job) -> Self {
        let is_send_recv =
            Vec::from_iter(job.shapes.iter().map(|shape| job.text(shape.name).contains("SendRecv")));
        let conducts: Vec<_> = job.ranks.iter().map(|rank| Conduct::of(job, rank, &is_send_recv)).collect();
        let is_blind = conducts.iter().any(|conduct| conduct.is_blind);
        let grouped = is_blind.then(|| by_groups(job, &conducts)).flatten();
        // Only a hint, since a group of the first and the last stage may not show.
        let has_no_other_sign = is_blind && grouped.is_none() && job.shapes.is_empty();
        let summarised = has_no_other_sign.then(|| by_summarised_groups(job)).flatten();
        let (mut classes, mut pipeline_of) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (index, rank) in job.ranks.iter().enumerate() {
            // A ring, as in context parallelism, has no first stage.
            let chain: Vec<_> = std::iter::successors(Some(index), |&at| conducts[at].upstream)
                .take(MAX_STAGES + 1)
                .collect();
            let depth = (chain.len() - 1) % MAX_STAGES;
            pipeline_of.push(chain[depth]);
            let stage = match &grouped {
                Some(least) => least[index] as u64,
                None if is_blind => {
                    let (habit, names) = (conducts[index].habit, kernel_names(job, rank));
                    let exchanges = exchanges_in_summaries(rank).filter(|_| habit.is_none());
                    FixedState::default().hash_one((
                        habit,
                        exchanges,
                        names,
                        summarised.as_ref().map(|least| least[index]),
                    ))
                }
                None => depth as u64,
            };
            let device = rank.devices_in_use().map(|(_, device)| device).chain(rank.devices.values()).next();
            let model = device.and_then(|device| device.name.as_deref());
            classes.entry((stage, model)).or_default().push(index);
        }
        let (mut classes, mut class_of) = (Vec::from_iter(classes.into_values()), vec![0; job.ranks.len()]);
        classes.sort();
        for (class, members) in classes.iter().enumerate() {
            members.iter().for_each(|&index| class_of[index] = class);
        }
        // With no directions, the first and the last stage are one class.
        let has_directions =
            conducts.iter().any(|conduct| conduct.habit.is_some_and(|habit| habit.first != Pattern::Loose));
        let smallest = classes
            .iter()
            .map(Vec::len)
            .min()
            .map(|size| if has_directions { size } else { size.div_ceil(2) });
        Self {
            classes,
            class_of,
            pipeline_of,
            doubtful_stage_size: smallest.filter(|_| is_blind && grouped.is_none()),
        }
    }
}
