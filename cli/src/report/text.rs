//! A report for a terminal: the verdict, then what bears it out.

use std::collections::BTreeMap;

use gputrace_analysis::words::{self, counted, duration, percent};
use gputrace_analysis::{DeviceTime, Finding, GroupTime, Kind, RankReport, Report};

use super::{folding, memory};
use crate::terminal::{printable, shortened, table};

const MAX_FINDINGS: usize = 5;
const MAX_KERNELS: usize = 5;
const MAX_PHASES: usize = 6;
const MAX_GROUPS: usize = 6;
const MAX_HOLES: usize = 6;
const NAME_WIDTH: usize = 72;
/// A smaller offset changes no reading of a timeline.
const NOTABLE_OFFSET_NS: i64 = 100_000;

pub fn lines(report: &Report, memory_in_full: bool) -> Vec<String> {
    let mut findings = report.findings.iter().filter(|finding| finding.kind != Kind::Incomplete);
    let mut lines = vec![report.verdict.clone()];
    lines.extend(findings.next().into_iter().flat_map(advice));
    for finding in findings.take(MAX_FINDINGS) {
        lines
            .extend([String::new(), format!("Also: {}", finding.summary)].into_iter().chain(advice(finding)));
    }
    let sections = [
        (heading(report), steps(report)),
        ("Ranks".into(), ranks(report)),
        ("Top kernels".into(), kernels(report)),
    ];
    let more = [
        ("Collectives, for one member of one group".into(), collectives(report)),
        ("Memory".into(), memory::overview(report)),
    ];
    let in_full = if memory_in_full { memory::in_full(report) } else { Vec::new() };
    let sections =
        sections.into_iter().chain(more).chain(in_full).chain([("Evidence".into(), evidence(report))]);
    for (title, body) in sections.filter(|(_, body)| !body.is_empty()) {
        lines.extend([String::new(), title].into_iter().chain(body.iter().map(|line| format!("  {line}"))));
    }
    lines.iter().map(|line| printable(line.trim_end())).collect()
}

fn advice(finding: &Finding) -> Vec<String> {
    let hop = |hop: &serde_json::Value| {
        let ranks = hop["ranks"].as_str()?;
        Some(format!("{} {ranks}", if ranks.parse::<i32>().is_ok() { "rank" } else { "ranks" }))
    };
    let hops: Vec<_> = finding.evidence["waits"].as_array().into_iter().flatten().filter_map(hop).collect();
    let waits = (hops.len() > 1).then(|| format!("  Waits: {}", hops.join(", and for those ")));
    let place = |place: &serde_json::Value| {
        Some(format!("{} in {}", place["ranks"].as_str()?, place["operation"].as_str()?))
    };
    let places: Vec<_> =
        finding.evidence["blocked"].as_array().into_iter().flatten().filter_map(place).collect();
    let waits = waits
        .or((places.len() > 1).then(|| format!("  Waits: {}", places[..places.len().min(3)].join("; "))));
    let stack = |group: &serde_json::Value| {
        Some(format!("{} at {}", group["ranks"].as_str()?, group["place"].as_str()?))
    };
    let stacks: Vec<_> =
        finding.evidence["stacks"].as_array().into_iter().flatten().filter_map(stack).collect();
    let stacks = (stacks.len() > 1).then(|| format!("  Where: {}", stacks[..stacks.len().min(3)].join("; ")));
    [Some(format!("  Do:    {}", finding.action)), waits, stacks, Some(format!("  See:   {}", finding.query))]
        .into_iter()
        .flatten()
        .collect()
}

pub fn heading(report: &Report) -> String {
    let of = if report.attempts > 1 { format!(" (of {})", report.attempts) } else { String::new() };
    let who = match (report.ranks[0].rank, report.world_size) {
        (None, _) => format!("{} with no rank", counted(report.ranks.len() as u64, "process", "processes")),
        (_, Some(size)) if size as usize != report.ranks.len() => {
            format!("{} of {size} ranks", report.ranks.len())
        }
        _ => counted(report.ranks.len() as u64, "rank", "ranks"),
    };
    let others = (report.other_processes > 0).then(|| {
        format!(" and {}", counted(report.other_processes as u64, "other process", "other processes"))
    });
    format!(
        "Job {}, attempt {}{of}, {}: {who}{}",
        report.job,
        report.attempt,
        report.state,
        others.unwrap_or_default()
    )
}

fn steps(report: &Report) -> Vec<String> {
    let Some(steps) = &report.steps else { return vec!["No steps are marked, and nothing repeats.".into()] };
    let mut lines = vec![format!(
        "{} ({}-{}, {}): median {}, slowest {} (step {})",
        counted(steps.count as u64, "step", "steps"),
        steps.first,
        steps.last,
        steps.source,
        duration(steps.median_ns),
        duration(steps.max_ns),
        steps.slowest
    )];
    lines.extend(steps.phases.iter().take(MAX_PHASES).map(|phase| {
        let (name, count) = (shortened(&phase.phase, 24), counted(phase.count as u64, "step", "steps"));
        format!(
            "{name}: {count}, median {}, 99th percentile {}",
            duration(phase.median_ns),
            duration(phase.p99_ns)
        )
    }));
    if let Some(tail) = steps.tail.as_ref().filter(|tail| !tail.in_common.is_empty()) {
        let traits = Vec::from_iter(tail.in_common.iter().map(|shared| shared.summary.as_str()));
        lines.push(format!(
            "The slowest 1% take {}, {:.1} times their like: {}",
            duration(tail.median_ns),
            tail.against_alike,
            traits.join("; ")
        ));
    }
    for change in &steps.changes {
        let time =
            change.time_ns.and_then(|time_ns| chrono::DateTime::from_timestamp(time_ns / 1_000_000_000, 0));
        let time = time.map(|time| format!(" ({} UTC)", time.naive_utc())).unwrap_or_default();
        lines.push(format!(
            "At step {}{time} they went from {} to {}",
            change.step,
            duration(change.before_ns),
            duration(change.after_ns)
        ));
    }
    lines.extend(
        report
            .slowdown
            .map(|slowdown| format!("Slowdown: {slowdown:.2} times as long as with all ranks even")),
    );
    lines
}

fn mean(values: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let known: Vec<_> = values.flatten().collect();
    (!known.is_empty()).then(|| known.iter().sum::<f64>() / known.len() as f64)
}

pub fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".into())
}

fn who(fold: &[&RankReport]) -> String {
    let pid = |rank: &&RankReport| rank.pid.map_or("-".into(), |pid| format!("pid {pid}"));
    match fold.iter().map(|rank| rank.rank).collect::<Option<Vec<_>>>() {
        Some(ranks) => words::rank_numbers(&ranks),
        None => words::some(&fold.iter().map(pid).collect::<Vec<_>>()),
    }
}

fn host_during_idle(fold: &[&RankReport]) -> String {
    let mut totals = BTreeMap::<_, f64>::new();
    fold.iter()
        .flat_map(|rank| &rank.host_during_idle_ns)
        .for_each(|(name, &ns)| *totals.entry(name).or_default() += ns as f64);
    let (all, mut totals) = (totals.values().sum::<f64>(), Vec::from_iter(totals));
    totals.sort_by(|one, other| other.1.total_cmp(&one.1));
    let shown = totals.iter().take(3).filter(|(_, total)| total / all >= 0.1);
    shown.map(|(name, total)| format!("{name} {}", percent(total / all))).collect::<Vec<_>>().join(", ")
}

fn ranks(report: &Report) -> Vec<String> {
    let folds = folding::ranks(report);
    let time = |fold: &[&RankReport], part: fn(&RankReport) -> Option<i64>| {
        or_dash(mean(fold.iter().map(|&rank| part(rank).map(|ns| ns as f64))).map(|ns| duration(ns as i64)))
    };
    if report.ranks.iter().any(|rank| rank.device_time.span_ns.is_some()) {
        let row = |fold: &Vec<&RankReport>| {
            let share = |part: fn(&DeviceTime) -> Option<i64>| {
                let of_rank = |rank: &&RankReport| {
                    Some(part(&rank.device_time)? as f64 / rank.device_time.span_ns?.max(1) as f64)
                };
                or_dash(mean(fold.iter().map(of_rank)).map(percent))
            };
            [
                who(fold),
                time(fold, |rank| rank.step_ns),
                share(|time| time.compute_ns),
                share(|time| time.exposed_communication_ns),
                share(|time| Some(time.communication_ns? - time.exposed_communication_ns?)),
                share(|time| time.exposed_copy_ns),
                share(|time| time.idle_ns),
                host_during_idle(fold),
            ]
        };
        let header =
            ["ranks", "step", "compute", "exposed comm", "hidden comm", "copies", "idle", "host while idle"];
        return table(header, folds.iter().map(row).collect());
    }
    let row = |fold: &Vec<&RankReport>| {
        [
            who(fold),
            time(fold, |rank| rank.step_ns),
            time(fold, |rank| rank.waiting_ns),
            time(fold, |rank| rank.data_ns),
        ]
    };
    let lines = table(
        ["ranks", "median step", "in collectives", "waiting for data"],
        folds.iter().map(row).collect(),
    );
    if report.steps.is_some() { lines } else { Vec::new() }
}

fn kernels(report: &Report) -> Vec<String> {
    let rows: Vec<_> = (report.kernels.iter().take(MAX_KERNELS))
        .map(|kernel| {
            [
                percent(kernel.share),
                duration(kernel.total_ns),
                words::number(kernel.count as u64),
                shortened(&kernel.name, NAME_WIDTH),
            ]
        })
        .collect();
    if rows.is_empty() { Vec::new() } else { table(["share", "all ranks", "count", "name"], rows) }
}

fn group_row(fold: &Vec<&GroupTime>) -> [String; 8] {
    let (first, each) =
        (fold[0], |part: &dyn Fn(&GroupTime) -> Option<f64>| mean(fold.iter().map(|&group| part(group))));
    let time = |part: fn(&GroupTime) -> Option<i64>| {
        or_dash(each(&|group| part(group).map(|ns| ns as f64)).map(|ns| duration(ns as i64)))
    };
    let name = shortened(first.name.as_deref().or(first.comm.as_deref()).unwrap_or("(not recorded)"), 30);
    let like_it = if fold.len() > 1 { format!(" and {} like it", fold.len() - 1) } else { String::new() };
    let last =
        fold.iter().max_by_key(|group| group.wait_ns).and_then(|group| group.last_rank.zip(group.last_share));
    [
        name + &like_it,
        shortened(&first.op, 20),
        words::number(each(&|group| Some(group.count as f64)).unwrap_or(0.0).round() as u64),
        time(|group| Some(group.total_ns)),
        time(|group| group.wait_ns),
        time(|group| group.transfer_ns),
        or_dash(each(&|group| group.bus_bandwidth).map(|bandwidth| format!("{bandwidth:.1}"))),
        or_dash(last.map(|(rank, share)| format!("{rank} ({})", percent(share)))),
    ]
}

fn collectives(report: &Report) -> Vec<String> {
    let folds = folding::groups(report);
    if folds.is_empty() {
        return Vec::new();
    }
    let header = ["group", "op", "count", "total", "wait", "transfer", "bus GB/s", "waited for most"];
    let more = (folds.len() > MAX_GROUPS).then(|| format!("and {} more in --json", folds.len() - MAX_GROUPS));
    table(header, folds.iter().take(MAX_GROUPS).map(group_row).collect()).into_iter().chain(more).collect()
}

fn evidence(report: &Report) -> Vec<String> {
    let incomplete = report.findings.iter().find(|finding| finding.kind == Kind::Incomplete);
    let holes = incomplete.and_then(|finding| finding.evidence["holes"].as_array()).into_iter().flatten();
    let mut lines: Vec<_> = holes
        .take(MAX_HOLES)
        .filter_map(|hole| Some(format!("{}.", words::capitalised(hole["summary"].as_str()?))))
        .collect();
    lines.extend(incomplete.is_none().then(|| "Complete: no rank or record is known to be missing.".into()));
    lines.extend(report.untimed.as_ref().map(|untimed| untimed.summary.clone()));
    lines.extend(report.detail_share.map(|share| {
        format!("Only the latest {} of the per-event rows were read, with summaries for the rest; --steps picks others.", percent(share))
    }));
    let furthest = report
        .ranks
        .iter()
        .filter_map(|rank| Some((rank.clock_offset_ns?, rank)))
        .max_by_key(|(offset_ns, _)| offset_ns.unsigned_abs());
    if let Some((offset_ns, rank)) =
        furthest.filter(|(offset_ns, _)| offset_ns.saturating_abs() >= NOTABLE_OFFSET_NS)
    {
        lines.push(format!(
            "Clocks differ by up to {} (rank {}), which is allowed for; `gputrace clocks` lists them.",
            duration(offset_ns.saturating_abs()),
            who(&[rank])
        ));
    }
    lines
}
