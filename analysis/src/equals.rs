//! Which ranks should take equally long: those at one pipeline stage, on one model of device.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use crate::job::{Class, Job, Operation, Pattern, Rank};
use crate::stats::mode;

pub struct Equals {
    /// Indexes of ranks.
    pub classes: Vec<Vec<usize>>,
    pub class_of: Vec<usize>,
    /// The rank that each one's pipeline begins with, where sends and receives name their peers.
    pub pipeline_of: Vec<usize>,
}

/// For each step, its sends and receives.
fn exchanges(rank: &Rank) -> impl Iterator<Item = impl Iterator<Item = &Operation>> {
    let steps = rank.operations.chunk_by(|one, next| one.step == next.step);
    steps
        .filter(|step| step.iter().any(Operation::is_pairwise))
        .map(|step| step.iter().filter(|operation| operation.is_pairwise()))
}

/// A stage begins a step by receiving from the one before it, and the first by sending.
fn upstream(job: &Job, rank: &Rank) -> Option<usize> {
    let source = |first: &Operation| first.peer.get().filter(|_| first.pattern == Pattern::Receive);
    job.index_of(mode(exchanges(rank).map(|mut step| step.next().and_then(source)))??)
}

/// Where stages cannot be followed, ranks are equals only if they send and receive in the same order
/// and run the same kernels.
fn habits(job: &Job, rank: &Rank) -> u64 {
    let hash = FixedState::default();
    let order = mode(
        exchanges(rank)
            .map(|step| hash.hash_one(step.map(|operation| operation.pattern).collect::<Vec<_>>())),
    );
    let detailed = rank.work.iter().filter(|work| work.class == Class::Compute).map(|work| work.shape);
    let summarised = rank.windows.iter().flat_map(|window| &window.kernels).map(|&(shape, ..)| shape);
    let shapes: foldhash::HashSet<_> = detailed.chain(summarised).collect();
    hash.hash_one((
        order,
        shapes.into_iter().map(|shape| job.shapes[shape as usize].name).collect::<BTreeSet<_>>(),
    ))
}

fn has_unknown_peers(job: &Job, rank: &Rank) -> bool {
    let is_blind = |operation: &Operation| match operation.is_pairwise() {
        true => operation.peer.get().and_then(|peer| job.index_of(peer)).is_none(),
        false => operation.pattern == Pattern::Loose && job.text(operation.op) == "send_recv",
    };
    let is_send_recv =
        |&(shape, ..): &(u32, f32, f32)| job.text(job.shapes[shape as usize].name).contains("SendRecv");
    match rank.operations.iter().any(|operation| !operation.is_open) {
        true => rank.operations.iter().any(is_blind),
        false => {
            rank.windows.iter().any(|window| window.has_pairwise || window.kernels.iter().any(is_send_recv))
        }
    }
}

impl Equals {
    pub fn of(job: &Job) -> Self {
        let upstreams: Vec<_> = job.ranks.iter().map(|rank| upstream(job, rank)).collect();
        let is_blind = job.ranks.iter().any(|rank| has_unknown_peers(job, rank));
        let (mut classes, mut pipeline_of) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (index, rank) in job.ranks.iter().enumerate() {
            // A ring, as in context parallelism, has no first stage.
            let chain: Vec<_> = std::iter::successors(Some(index), |&at| upstreams[at]).take(257).collect();
            let stage = (chain.len() - 1) % 256;
            pipeline_of.push(chain[stage]);
            let device = rank.work.first().and_then(|work| rank.devices.get(&work.device.into()));
            let model = device.or(rank.devices.values().next()).and_then(|device| device.name.as_deref());
            classes.entry((stage, is_blind.then(|| habits(job, rank)), model)).or_default().push(index);
        }
        let (classes, mut class_of) = (Vec::from_iter(classes.into_values()), vec![0; job.ranks.len()]);
        for (class, members) in classes.iter().enumerate() {
            members.iter().for_each(|&index| class_of[index] = class);
        }
        Self { classes, class_of, pipeline_of }
    }
}
