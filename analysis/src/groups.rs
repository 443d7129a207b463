//! Each group's operations, split into waiting for the last member and transferring.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;

use crate::job::{Job, Operation, Pattern};
use crate::lining::{Lining, Part};

/// One kind of operation in one group. Times are totals, for one member on average.
#[derive(Debug, Serialize)]
pub struct GroupTime {
    /// Null where the rows name no communicator.
    pub comm: Option<String>,
    pub name: Option<String>,
    pub op: String,
    pub timing: &'static str,
    pub size: Option<usize>,
    /// Those that were recorded.
    pub ranks: Vec<i32>,
    pub count: u64,
    pub bytes: Option<i64>,
    pub total_ns: i64,
    /// Null with one member recorded, since it takes two to tell them apart.
    pub wait_ns: Option<i64>,
    pub transfer_ns: Option<i64>,
    /// In GB/s, as nccl-tests reckons it. With one member recorded, it is a lower bound.
    pub bus_bandwidth: Option<f64>,
    /// The rank that the others waited for most, and its share of their waiting.
    pub last_rank: Option<i32>,
    pub last_share: Option<f64>,
}

/// The last to arrive has the shortest duration, and that is the transfer.
pub(crate) fn last_arrival(job: &Job, parts: &[Part]) -> Option<(usize, i64)> {
    let timed = parts.iter().filter_map(|part| Some((part.rank as usize, part.of(job).duration_ns.get()?)));
    timed.min_by_key(|&(_, duration_ns)| duration_ns)
}

fn bus_factor(op: &str, size: usize) -> Option<f64> {
    let others = (size as f64 - 1.0) / size as f64;
    match op {
        "all_reduce" => Some(2.0 * others),
        "all_gather" | "reduce_scatter" | "all_to_all" => Some(others),
        "broadcast" | "reduce" | "send" | "recv" => Some(1.0),
        _ => None,
    }
}

#[derive(Default)]
struct Totals {
    count: u64,
    total_ns: f64,
    shared_ns: f64,
    transfer_ns: f64,
    /// Of the operations whose size is known.
    bytes: f64,
    sized_ns: f64,
    /// By rank, the waiting that it caused.
    caused_ns: HashMap<usize, f64>,
}

impl Totals {
    fn add(&mut self, job: &Job, parts: &[Part]) {
        let Some((last, transfer_ns)) = last_arrival(job, parts) else { return };
        let durations = parts.iter().filter_map(|part| part.of(job).duration_ns.get());
        let mean_ns = crate::stats::mean(durations.map(|duration_ns| duration_ns as f64)).unwrap_or(0.0);
        (self.count, self.total_ns) = (self.count + 1, self.total_ns + mean_ns);
        if let Some(bytes) = parts[0].of(job).bytes.get() {
            (self.bytes, self.sized_ns) = (self.bytes + bytes as f64, self.sized_ns + transfer_ns as f64);
        }
        if parts.len() > self.caused_ns.len() || parts[0].of(job).is_pairwise() {
            parts.iter().for_each(|part| _ = self.caused_ns.entry(part.rank as usize).or_default());
        }
        if parts.len() > 1 {
            (self.shared_ns, self.transfer_ns) =
                (self.shared_ns + mean_ns, self.transfer_ns + transfer_ns as f64);
            *self.caused_ns.entry(last).or_default() += mean_ns - transfer_ns as f64;
        }
    }
}

pub(crate) fn group_times(job: &Job, lining: &Lining, class_of: &[usize]) -> Vec<GroupTime> {
    let (mut totals, mut examples) = (HashMap::<_, Totals>::default(), BTreeMap::new());
    let mut add = |parts: &[Part]| {
        let operation = parts
            .iter()
            .map(|part| part.of(job))
            .find(|one| one.pattern != Pattern::Receive)
            .unwrap_or(parts[0].of(job));
        let key =
            (operation.comm.get().ok_or(class_of[parts[0].rank as usize]), operation.op, operation.on_device);
        totals
            .entry(key)
            .or_insert_with(|| (examples.insert(key, *operation), Totals::default()).1)
            .add(job, parts);
    };
    lining.all().for_each(&mut add);
    for (index, rank) in job.ranks.iter().enumerate() {
        let unmatched = (0..rank.operations.len()).filter(|&at| lining.instance(index, at).is_none());
        unmatched.for_each(|at| add(&[Part { rank: index as u32, operation: at as u32 }]));
    }
    let mut times: Vec<_> = examples
        .iter()
        .map(|(key, example)| describe(job, example, &totals[key]))
        .filter(|time| time.count > 0)
        .collect();
    times.sort_by_key(|time| -time.total_ns);
    times
}

fn describe(job: &Job, example: &Operation, totals: &Totals) -> GroupTime {
    let (comm, op, wait_ns) =
        (job.comm(example), job.text(example.op), totals.shared_ns - totals.transfer_ns);
    let size = comm.and_then(|comm| comm.size);
    let worst = totals
        .caused_ns
        .iter()
        .max_by(|one, other| one.1.total_cmp(other.1).then(other.0.cmp(one.0)))
        .filter(|_| wait_ns >= 1.0);
    let factor = size
        .or(example.is_pairwise().then_some(2))
        .filter(|&size| size > 1)
        .and_then(|size| bus_factor(op, size));
    GroupTime {
        comm: comm.map(|comm| comm.name.clone()),
        name: comm.and_then(|comm| comm.description.clone()),
        op: op.into(),
        timing: if example.on_device { "device" } else { "host" },
        size,
        ranks: job.numbers(totals.caused_ns.keys().copied()),
        count: totals.count,
        bytes: (totals.bytes > 0.0).then_some(totals.bytes as i64),
        total_ns: totals.total_ns as i64,
        wait_ns: (totals.shared_ns > 0.0).then_some(wait_ns as i64),
        transfer_ns: (totals.shared_ns > 0.0).then_some(totals.transfer_ns as i64),
        bus_bandwidth: factor
            .filter(|_| totals.sized_ns > 0.0)
            .map(|factor| factor * totals.bytes / totals.sized_ns),
        last_rank: worst.and_then(|(&index, _)| job.ranks[index].rank),
        last_share: worst.map(|(_, caused_ns)| (caused_ns / wait_ns).min(1.0)),
    }
}
