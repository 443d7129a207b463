//! Lines up the ranks' parts of each operation. No clock is used.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::equals::Equals;
use crate::job::{Job, Known, Operation, Pattern};

/// A rank's index, and the index of its operation.
#[derive(Clone, Copy, Default)]
pub struct Part {
    pub rank: u32,
    pub operation: u32,
}

/// Each *instance* is one operation of a group, with the parts that were recorded of it.
pub struct Lining {
    parts: Vec<Part>,
    /// Where each instance's parts begin, and where the last ends.
    starts: Vec<u32>,
    /// By rank and operation.
    instances: Vec<Vec<Known<i32>>>,
}

/// Operations whose order is the same on all who take part.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    Comm(i32),
    /// With no communicator recorded, equals are taken to form one.
    Class {
        class: usize,
        on_device: bool,
    },
    Pair {
        comm: Known<i32>,
        from: i32,
        to: i32,
    },
}

fn lane(operation: &Operation, own: Option<i32>, class: usize) -> Option<Lane> {
    let Operation { comm, on_device, .. } = *operation;
    Some(match operation.pattern {
        Pattern::Send => Lane::Pair { comm, from: own?, to: operation.peer.get()? },
        Pattern::Receive => Lane::Pair { comm, from: operation.peer.get()?, to: own? },
        _ => comm.get().map_or(Lane::Class { class, on_device }, Lane::Comm),
    })
}

impl Lining {
    /// By number where there is one. Otherwise by order within the step, among ranks whose step has the
    /// same operations, so that a lost record unmatches one step of one rank and shifts nothing.
    pub fn of(job: &Job, equals: &Equals) -> Self {
        let (mut numbered, mut ordered, mut sizes) =
            (HashMap::default(), HashMap::default(), Vec::<(u32, usize)>::new());
        let mut instances = Vec::new();
        for (index, rank) in job.ranks.iter().enumerate() {
            let lane = |operation: &Operation| lane(operation, rank.rank, equals.class_of[index]);
            let number = |operation: &Operation| {
                operation.comm.get().zip(operation.seq.get()).filter(|_| !operation.is_pairwise())
            };
            let mut runs = HashMap::<_, (u64, usize)>::default();
            for operation in
                rank.operations.iter().filter(|operation| number(operation).is_none() && !operation.is_open)
            {
                let (signature, count) = runs.entry((lane(operation), operation.step)).or_default();
                let op = Some(operation.op).filter(|_| !operation.is_pairwise());
                (*signature, *count) = (FixedState::default().hash_one((*signature, op)), *count + 1);
            }
            let mut reserve = |count: usize| {
                sizes.resize(sizes.len() + count, (0, usize::MAX));
                sizes.len() - count
            };
            let mut next: HashMap<_, usize> = (runs.into_iter().filter(|((lane, _), _)| lane.is_some()))
                .map(|(key, (signature, count))| {
                    (key, *ordered.entry((key, signature)).or_insert_with(|| reserve(count)))
                })
                .collect();
            let found: Vec<_> = (rank.operations.iter())
                .map(|operation| match number(operation) {
                    Some(key) => Some(*numbered.entry(key).or_insert_with(|| reserve(1))),
                    None if operation.is_open => None,
                    None => next
                        .get_mut(&(lane(operation), operation.step))
                        .map(|next| std::mem::replace(next, *next + 1)),
                })
                .collect();
            // Of several rows with one number, as a batch has, the first stands for the rank.
            let join = |instance: Option<usize>| {
                let instance = instance.filter(|&instance| sizes[instance].1 != index);
                instance.inspect(|&instance| sizes[instance] = (sizes[instance].0 + 1, index));
                Known::new(instance.map(|instance| instance as i32))
            };
            instances.push(found.into_iter().map(join).collect());
        }
        Self::gather(instances, sizes.into_iter().map(|(size, _)| size))
    }

    fn gather(instances: Vec<Vec<Known<i32>>>, sizes: impl Iterator<Item = u32>) -> Self {
        let ends = sizes.scan(0, |end, size| {
            *end += size;
            Some(*end)
        });
        let starts: Vec<_> = std::iter::once(0).chain(ends).collect();
        let (mut parts, mut next) =
            (vec![Part::default(); starts[starts.len() - 1] as usize], starts.clone());
        for (rank, own) in (0..).zip(&instances) {
            for (operation, instance) in
                (0..).zip(own).filter_map(|(at, instance)| Some((at, instance.get()? as usize)))
            {
                parts[next[instance] as usize] = Part { rank, operation };
                next[instance] += 1;
            }
        }
        Self { parts, starts, instances }
    }

    pub fn parts(&self, instance: usize) -> &[Part] {
        &self.parts[self.starts[instance] as usize..self.starts[instance + 1] as usize]
    }

    /// Those with more than one part.
    pub fn shared(&self) -> impl Iterator<Item = &[Part]> {
        self.all().filter(|parts| parts.len() > 1)
    }

    pub fn all(&self) -> impl Iterator<Item = &[Part]> {
        (0..self.starts.len() - 1).map(|instance| self.parts(instance)).filter(|parts| !parts.is_empty())
    }

    pub fn instance(&self, rank: usize, operation: usize) -> Option<usize> {
        Some(self.instances[rank][operation].get()? as usize)
    }
}

impl Part {
    pub fn of(self, job: &Job) -> &Operation {
        &job.ranks[self.rank as usize].operations[self.operation as usize]
    }
}
