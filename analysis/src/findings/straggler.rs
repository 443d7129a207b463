//! Puts slow ranks into words, with what they cost and who waits for them.

use std::collections::{BTreeMap, BTreeSet};

use gputrace_schema::Table;
use serde_json::{Value, json};

use super::suspects::{Suspect, UNKNOWN_CAUSE, marks};
use super::{Finding, Kind, rows_of, subject, verb};
use crate::groups::last_arrival;
use crate::study::Study;
use crate::untimed;
use crate::what_if::WhatIf;
use crate::words::{self, duration, percent};

const MAX_HOPS: usize = 4;
/// Once this many wait, the rest of the chain tells nothing.
const MAX_FOLLOWED: usize = 64;

pub fn describe(study: &Study<'_>, what_if: Option<&WhatIf>, suspects: &[Suspect]) -> Vec<Finding> {
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    suspects.iter().for_each(|suspect| by_cause.entry(suspect.cause).or_default().push(suspect));
    by_cause.values().filter_map(|alike| describe_alike(study, what_if, suspects, alike)).collect()
}

/// What a step would gain without these, were the other suspects already mended.
fn cost_by_replay(
    study: &Study<'_>,
    what_if: Option<&WhatIf>,
    all: &[Suspect],
    alike: &[&Suspect],
    worst: &Suspect,
) -> Option<f64> {
    let is_inside = |what_if: &&WhatIf| {
        worst.steps.contains(what_if.steps().start()) && worst.steps.contains(what_if.steps().end())
    };
    let known = what_if.filter(is_inside);
    let own = what_if.filter(|_| known.is_none()).and_then(|_| WhatIf::of(study, worst.steps.clone()));
    let (what_if, these, nobody) =
        (known.or(own.as_ref())?, marks(study, alike.iter().copied()), marks(study, []));
    let slow_devices = marks(study, all.iter().filter(|suspect| suspect.cause == "compute"));
    let with_these = match worst.cause {
        "compute" => what_if.step_time(&nobody, &nobody),
        _ => what_if.step_time(&slow_devices, &these),
    };
    Some((with_these - what_if.step_time(&slow_devices, &nobody)).max(0.0))
}

/// Who waits for the culprits, who waits for those in turn, and so on.
fn chain_of_waits(study: &Study<'_>, culprits: &[usize], worst: &Suspect) -> Vec<Value> {
    let (job, mut reached) = (study.job, BTreeSet::from_iter(culprits.iter().copied()));
    let (mut front, mut hops) = (reached.clone(), Vec::new());
    while (1..=MAX_FOLLOWED).contains(&front.len()) && hops.len() < MAX_HOPS {
        let (mut waits, mut comms) = (BTreeMap::<usize, i64>::new(), BTreeSet::new());
        let own =
            front.iter().flat_map(|&rank| (0..job.ranks[rank].operations.len()).map(move |at| (rank, at)));
        let instances: foldhash::HashSet<_> =
            own.filter_map(|(rank, at)| study.lining.instance(rank, at)).collect();
        for parts in instances.into_iter().map(|instance| study.lining.parts(instance)) {
            let Some((_, transfer_ns)) = last_arrival(job, parts).filter(|(last, _)| front.contains(last))
            else {
                continue;
            };
            for part in parts.iter().filter(|part| !reached.contains(&(part.rank as usize))) {
                let wait_ns =
                    part.of(job).duration_ns.get().map_or(0, |duration_ns| duration_ns - transfer_ns);
                *waits.entry(part.rank as usize).or_default() += wait_ns;
                comms.extend(part.of(job).comm.get());
            }
        }
        let slow_steps = study.periods.ranks[worst.rank]
            .iter()
            .filter(|period| worst.steps.contains(&period.step))
            .count();
        waits.retain(|_, &mut wait_ns| {
            wait_ns as f64 > worst.excess * worst.slow_share * slow_steps as f64 / 4.0
        });
        if !waits.is_empty() {
            let groups: Vec<_> =
                comms.into_iter().take(8).map(|comm| job.comms[comm as usize].label()).collect();
            let [waiting, waited_for] = [job.numbers(waits.keys().copied()), job.numbers(front)]
                .map(|ranks| words::rank_numbers(&ranks));
            hops.push(json!({"ranks": waiting, "wait_for": waited_for, "groups": groups}));
        }
        front = waits.into_keys().collect();
        reached.extend(&front);
    }
    hops
}

fn describe_alike(
    study: &Study<'_>,
    what_if: Option<&WhatIf>,
    all: &[Suspect],
    alike: &[&Suspect],
) -> Option<Finding> {
    let (job, culprits) = (study.job, Vec::from_iter(alike.iter().map(|suspect| suspect.rank)));
    let worst = *alike
        .iter()
        .max_by(|one, other| (one.excess * one.slow_share).total_cmp(&(other.excess * other.slow_share)))?;
    let host_cause = Some(worst.cause).filter(|&cause| matches!(cause, "compile" | "checkpoint"));
    let mut finding =
        Finding::new(job, Kind::Straggler, host_cause.map_or(worst.cause, |_| "host"), &culprits);
    let replayed = cost_by_replay(study, what_if.filter(|_| !worst.is_untimed), all, alike, worst);
    let (cost, steps) = (replayed.unwrap_or(worst.excess * worst.slow_share), worst.steps.clone().count());
    let lost_ns = (cost * steps as f64) as i64;

    let (count, excess) = (culprits.len(), duration(worst.excess as i64));
    let (at_most, equals) = (verb(count, "", "up to "), verb(count, "its equals", "their equals"));
    let what = match worst.cause {
        "compute" => format!(
            "{} {at_most}{} longer than {equals} over the same kernels",
            verb(count, "takes", "take"),
            percent(worst.excess / worst.usual)
        ),
        "data" => {
            format!("{} {at_most}{excess} a step longer than {equals} for data", verb(count, "waits", "wait"))
        }
        UNKNOWN_CAUSE => {
            format!("{} {at_most}{excess} a step behind {equals}", verb(count, "is", "are"))
        }
        cause => {
            let activity = match cause {
                "gc" => "collecting garbage",
                "compile" => "in torch.compile",
                "checkpoint" => "saving checkpoints",
                _ => "on the host",
            };
            format!(
                "{} {at_most}{excess} a step more than {equals} {activity}",
                verb(count, "spends", "spend")
            )
        }
    };
    let last_step = job.ranks[worst.rank].steps.last().map_or(0, |step| step.number);
    let when = match (worst.is_from_the_start, *worst.steps.end() >= last_step - 2 || worst.from_summaries) {
        _ if worst.is_intermittent => format!(" in {} of steps", percent(worst.slow_share)),
        (true, true) => String::new(),
        (false, true) => format!(" since step {}", worst.steps.start()),
        _ => format!(" in steps {}-{}", worst.steps.start(), worst.steps.end()),
    };
    let share =
        percent(cost / (worst.step_length - worst.excess * (1.0 - worst.slow_share)).max(cost).max(1.0));
    let about = match (replayed, worst.is_untimed) {
        (Some(_), _) => "",
        (None, true) => "about ",
        (None, false) => "up to ",
    };
    let in_all = duration(lost_ns);
    finding.summary = format!(
        "{} {what}{when}, which costs the job {about}{share} of its time{}, {in_all} in all.",
        subject(job, &culprits),
        if when.is_empty() || worst.is_intermittent { "" } else { " then" }
    );
    let place = finding.place();
    finding.action = match worst.cause {
        "compute" => format!("Drain {place}, and check the device for throttling, errors and other users."),
        "data" => format!("Check the data loader's workers, its shard and the path to storage on {place}."),
        UNKNOWN_CAUSE => format!("Before draining {place}, time the kernels with {}: without them a slow device, a slow host and more work look alike.", untimed::remedy(job)),
        "gc" => "Collect garbage at the same step on all ranks: gc.disable(), and gc.collect() every so many steps.".into(),
        "compile" => "Run it with TORCH_LOGS=recompiles to see what keeps changing, and mark those sizes as dynamic.".into(),
        "checkpoint" => "Save in the background or in shards, as torch.distributed.checkpoint.async_save does, or less often.".into(),
        _ => format!("Look for work that only this rank does, such as logging, and for busy or badly bound cores on {place}."),
    };
    finding.query = query(study, worst);
    (finding.since_ns, finding.lost_ns) = (alike.iter().map(|suspect| suspect.since_ns).min(), Some(lost_ns));
    finding.evidence = json!({
        "host_cause": host_cause,
        "excess_ns": worst.excess as i64,
        "usual_ns": worst.usual as i64,
        "cost_per_step_ns": cost as i64,
        "cost_by": if replayed.is_some() { "replay" } else { "excess" },
        "first_step": worst.steps.start(),
        "last_step": worst.steps.end(),
        "slow_share": worst.slow_share,
        "equals": worst.equals,
        "from_summaries": worst.from_summaries,
        "waits": chain_of_waits(study, &culprits, worst),
    });
    Some(finding)
}

pub fn query(study: &Study<'_>, worst: &Suspect) -> String {
    let (job, from) = (study.job, |table| rows_of(study.job, table));
    let steps = match job.ranks[worst.rank].step_source {
        Some("inferred") | None => String::new(),
        Some(_) => format!(" AND step BETWEEN {} AND {}", worst.steps.start(), worst.steps.end()),
    };
    let (label, filter, order) = match worst.cause {
        "compute" if worst.from_summaries => ("compute", "kind = 'device' AND name = 'compute'", "DESC"),
        "compute" => ("compute", "category = 'compute'", "DESC"),
        "data" => ("data", "kind = 'data'", "DESC"),
        "gc" => ("gc", "kind = 'gc'", "DESC"),
        "compile" => ("compile", "kind = 'compile'", "DESC"),
        "checkpoint" => ("checkpoint", "kind = 'checkpoint'", "DESC"),
        // The rank that waits least is the one that the others wait for.
        _ if worst.from_summaries && !worst.is_untimed && study.summarised.has_compute() => {
            ("waiting", "kind = 'device' AND name = 'communication'", "ASC")
        }
        _ if worst.from_summaries => ("waiting", "kind = 'collective'", "ASC"),
        _ if !worst.is_untimed
            && study.periods.has_compute()
            && job.shapes.iter().any(|shape| !shape.is_compute) =>
        {
            ("waiting", "category = 'communication'", "ASC")
        }
        _ => ("waiting", "duration_ns >= 0", "ASC"),
    };
    let (time, rows) = match filter.split(' ').next() {
        _ if worst.from_summaries => ("total_ns", from(Table::Summaries)),
        Some("category") => ("duration_ns", from(Table::Kernels) + &steps),
        Some("kind") => ("duration_ns", from(Table::Ranges) + &steps),
        _ => ("duration_ns", from(Table::Collectives) + &steps),
    };
    format!(
        "SELECT rank, sum({time}) / 1e6 AS {label}_ms {rows} AND {filter} GROUP BY rank ORDER BY 2 {order} LIMIT 20;"
    )
}
