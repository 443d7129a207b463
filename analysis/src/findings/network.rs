//! Groups whose transfers are slower than those of groups like them, and the rank that they share.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use gputrace_schema::Table;
use serde_json::json;

use super::suspects::Suspect;
use super::{Finding, Kind, rows_of, subject, verb};
use crate::groups::last_arrival;
use crate::stats::{deviation, median};
use crate::study::Study;
use crate::words::{self, duration};

const MIN_RATIO: f64 = 1.5;
const MIN_OPERATIONS: usize = 5;
/// Of the job's time.
const MIN_COST: f64 = 0.03;

struct SlowGroup {
    members: Vec<u32>,
    name: String,
    ratio: f64,
    excess_ns: f64,
    since_ns: i64,
}

fn slow_groups(study: &Study<'_>) -> Vec<SlowGroup> {
    let (job, mut sets) = (study.job, HashMap::<_, (usize, Vec<u32>)>::default());
    let mut transfers = HashMap::<_, (Vec<f64>, _)>::default();
    for parts in study.lining.shared() {
        let operation = parts[0].of(job);
        let size =
            if operation.is_pairwise() { Some(2) } else { job.comm(operation).and_then(|comm| comm.size) };
        // With a member missing, the shortest duration may still hold a wait.
        let Some((_, transfer_ns)) = last_arrival(job, parts).filter(|_| size == Some(parts.len())) else {
            continue;
        };
        let (next, pair) = (sets.len(), operation.is_pairwise().then(|| (parts[0].rank, parts[1].rank)));
        let set = sets
            .entry((operation.comm, pair))
            .or_insert_with(|| (next, parts.iter().map(|part| part.rank).collect()))
            .0;
        transfers
            .entry((set, operation.op, operation.bytes))
            .or_insert_with(|| (Vec::new(), operation))
            .0
            .push(transfer_ns as f64);
    }
    let members: BTreeMap<_, _> = sets.into_values().collect();
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (&(set, op, bytes), (times, operation)) in
        transfers.iter().filter(|(_, (times, _))| times.len() >= MIN_OPERATIONS)
    {
        let ranks = || members[&set].iter().map(|&rank| rank as usize);
        // Stages may differ in sizes that were not recorded, and in how far apart their neighbours are.
        let needs_equals = operation.is_pairwise() || bytes.get().is_none();
        let classes: BTreeSet<_> =
            ranks().filter(|_| needs_equals).map(|rank| study.equals.class_of[rank]).collect();
        let hosts = ranks().map(|rank| &job.ranks[rank].host).collect::<BTreeSet<_>>().len();
        let description = job.comm(operation).and_then(|comm| comm.description.as_ref());
        let group = (set, median(times.iter().copied()).unwrap_or(0.0), times, *operation);
        alike
            .entry((op, bytes, operation.on_device, members[&set].len(), classes, hosts, description))
            .or_default()
            .push(group);
    }
    let mut slow = BTreeMap::<_, SlowGroup>::new();
    for groups in alike.values() {
        let usual = median(groups.iter().map(|group| group.1)).unwrap_or(0.0).max(1.0);
        for &(set, typical, times, operation) in groups {
            let standard_error = deviation(times).unwrap_or(0.0) / (times.len() as f64).sqrt();
            if typical >= MIN_RATIO * usual && typical - usual >= 6.0 * standard_error {
                let name = job.comm(operation).map(|comm| comm.label()).unwrap_or_default();
                let new = || SlowGroup {
                    members: members[&set].clone(),
                    name,
                    ratio: 0.0,
                    excess_ns: 0.0,
                    since_ns: operation.start_ns,
                };
                let group = slow.entry(&members[&set]).or_insert_with(new);
                (group.ratio, group.excess_ns) = (
                    group.ratio.max(typical / usual),
                    group.excess_ns + (typical - usual) * times.len() as f64,
                );
            }
        }
    }
    slow.into_values().collect()
}

/// Takes out the groups of the rank that is in the most, if at least two are and only it is in them all.
fn take_culprit(slow: &mut Vec<SlowGroup>) -> Option<(usize, Vec<SlowGroup>)> {
    let mut groups_of = BTreeMap::<u32, Vec<usize>>::new();
    for (at, group) in slow.iter().enumerate() {
        group.members.iter().for_each(|&rank| groups_of.entry(rank).or_default().push(at));
    }
    let is_alone = |rank: u32, own: &[usize]| {
        slow[own[0]]
            .members
            .iter()
            .all(|&other| other == rank || own.iter().any(|at| !groups_of[&other].contains(at)))
    };
    let (&rank, _) = groups_of
        .iter()
        .filter(|&(&rank, own)| own.len() > 1 && is_alone(rank, own))
        .max_by_key(|(_, own)| own.len())?;
    Some((rank as usize, slow.extract_if(.., |group| group.members.contains(&rank)).collect()))
}

pub fn find(study: &Study<'_>, suspects: &[Suspect]) -> Vec<Finding> {
    let job = study.job;
    let span = |rank: &crate::job::Rank| {
        Some((rank.operations.last()?.start_ns - rank.operations.first()?.start_ns) as f64)
    };
    let least_ns = MIN_COST * median(job.ranks.iter().filter_map(span)).unwrap_or(f64::MAX);
    let mut slow = slow_groups(study);
    // A busy device is slow to communicate too, and has been named already.
    slow.retain(|group| suspects.iter().all(|suspect| !group.members.contains(&(suspect.rank as u32))));
    let (mut culprits, mut theirs) = (Vec::new(), Vec::new());
    while let Some((rank, groups)) = take_culprit(&mut slow) {
        if groups.iter().map(|group| group.excess_ns).sum::<f64>() >= least_ns {
            culprits.push(rank);
            theirs.extend(groups);
        }
    }
    slow.retain(|group| group.excess_ns >= least_ns);
    let describe = |kind: Kind, culprits: &[usize], groups: &[SlowGroup]| {
        let worst = groups.iter().max_by(|one, other| one.excess_ns.total_cmp(&other.excess_ns))?;
        let (mut finding, ranks) = (Finding::new(job, kind, "network", culprits), |group: &SlowGroup| {
            job.numbers(group.members.iter().map(|&rank| rank as usize))
        });
        let how = format!(
            "{:.1} times as long to transfer as groups like it, which costs up to {}",
            worst.ratio,
            duration(worst.excess_ns as i64)
        );
        (finding.summary, finding.action) = match culprits.len() {
            0 => (
                format!(
                    "Group {} ({}) takes {how}; nothing tells which member is at fault.",
                    worst.name,
                    words::ranks(&ranks(worst))
                ),
                "Run nccl-tests between those ranks' nodes, and check how the group is placed.".into(),
            ),
            count => (
                format!(
                    "{} {} what {} slow groups share: group {} takes {how}.",
                    subject(job, culprits),
                    verb(count, "is", "are"),
                    groups.len(),
                    worst.name
                ),
                format!(
                    "Check the links and network cards of {}, and drain it if they show errors.",
                    finding.place()
                ),
            ),
        };
        let rows = rows_of(job, Table::Collectives);
        finding.query = format!(
            "SELECT comm, op, bytes, quantile_cont(duration_ns, 0.1) / 1e6 AS transfer_ms {rows} GROUP BY ALL ORDER BY op, bytes, transfer_ms DESC;"
        );
        (finding.since_ns, finding.lost_ns) = (Some(worst.since_ns), Some(worst.excess_ns as i64));
        let each = |group: &SlowGroup| json!({"group": group.name, "ranks": words::rank_numbers(&ranks(group)), "ratio": group.ratio});
        finding.evidence = json!({"groups": groups.iter().take(32).map(each).collect::<Vec<_>>()});
        Some(finding)
    };
    describe(Kind::Straggler, &culprits, &theirs)
        .into_iter()
        .chain(describe(Kind::SlowGroup, &[], &slow))
        .collect()
}
