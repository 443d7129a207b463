//! Which rank died first. The others usually follow within moments: their operations fail, or their
//! launcher stops them.

use gputrace_schema::Table;
use serde_json::json;

use super::{Finding, Kind, rows_of, subject};
use crate::job::{End, Rank};
use crate::study::Study;
use crate::words::counted;

/// SIGHUP, SIGINT and SIGTERM: somebody asked.
const REQUESTS: [i32; 3] = [1, 2, 15];
const SIGKILL: i32 = 9;
const SIGNALS: [(i32, &str); 9] = [
    (1, "SIGHUP"),
    (2, "SIGINT"),
    (4, "SIGILL"),
    (6, "SIGABRT"),
    (7, "SIGBUS"),
    (8, "SIGFPE"),
    (9, "SIGKILL"),
    (11, "SIGSEGV"),
    (15, "SIGTERM"),
];
const TOGETHER_NS: i64 = 1_000_000_000;

fn was_asked_to_stop(rank: &Rank) -> bool {
    match rank.end {
        End::Signal(signal) => REQUESTS.contains(&signal),
        End::Exit(code) => REQUESTS.contains(&code.saturating_sub(128)),
        _ => false,
    }
}

pub fn has_failed(rank: &Rank) -> bool {
    matches!(rank.end, End::Signal(_) | End::Exit(_)) && rank.end != End::Exit(0) && !was_asked_to_stop(rank)
}

pub fn how_it_ended(rank: &Rank) -> String {
    let name = |signal| {
        SIGNALS
            .iter()
            .find(|known| known.0 == signal)
            .map_or(format!("signal {signal}"), |known| known.1.into())
    };
    match rank.end {
        End::Exit(code) => format!("exited with status {code}"),
        End::Signal(signal) => format!("was killed by {}", name(signal)),
        _ => "died with no goodbye".into(),
    }
}

pub fn action(rank: &Rank) -> impl Fn(&str) -> String {
    let end = rank.end;
    move |place| match end {
        End::Exit(0) => "Give every rank the same number of steps; uneven data is the usual cause.".into(),
        End::Signal(SIGKILL) | End::Lost => {
            format!("Look for the out-of-memory killer in `dmesg` on {place}, and for an eviction.")
        }
        _ => "Read that rank's log first: the other ranks' errors follow from its end.".into(),
    }
}

/// When it stopped taking part. A process that raises an error exits only some time later, while its
/// peers' last event is the operation that failed because of it.
fn stopped_ns(study: &Study<'_>, index: usize) -> i64 {
    let rank = &study.job.ranks[index];
    let last_event_ns = rank
        .pulse
        .as_ref()
        .and_then(|pulse| pulse.progress_ns)
        .filter(|_| has_failed(rank) || rank.end == End::Exit(0));
    study
        .clocks
        .aligned(index, last_event_ns.filter(|_| rank.end != End::Signal(SIGKILL)).unwrap_or(rank.alive_ns))
}

/// How far it got: its steps, and the collectives that it began after them.
fn progress(rank: &Rank) -> (Option<i32>, usize) {
    let last = rank.steps.last().filter(|_| rank.step_source != Some("inferred"));
    let later = rank.operations.iter().filter(|operation| {
        !operation.is_pairwise() && last.is_none_or(|step| operation.start_ns >= step.end_ns)
    });
    (last.map(|step| step.number), later.count())
}

fn first_to_die(study: &Study<'_>) -> Option<Vec<usize>> {
    let (ranks, stopped) = (&study.job.ranks, |index: &usize| stopped_ns(study, *index));
    let all = |test: &dyn Fn(&Rank) -> bool| -> Vec<_> {
        (0..ranks.len()).filter(|&index| test(&ranks[index])).collect()
    };
    let failed = all(&has_failed);
    let first_failed =
        failed.iter().copied().min_by_key(|index| (progress(&ranks[*index]), stopped(index)))?;
    let (first_failure_ns, ended_ns) =
        (failed.iter().map(stopped).min()?, study.clocks.aligned(first_failed, ranks[first_failed].alive_ns));
    // Liveness is noted every 15 ms, so one that was killed for a failure may seem to come just before its end.
    let before_failure = |index: &usize| {
        stopped(index) < first_failure_ns
            || (progress(&ranks[*index]) < progress(&ranks[first_failed])
                && stopped(index) < ended_ns
                && stopped(index) < first_failure_ns + 50_000_000)
    };
    let stopped_by_others = all(&|rank| rank.end == End::Lost || was_asked_to_stop(rank));
    let (early, late): (Vec<usize>, Vec<_>) =
        stopped_by_others.iter().partition(|index| before_failure(index));
    let killed = all(&|rank| rank.end == End::Signal(SIGKILL));
    let together = |group: &[usize], first_ns: i64| {
        group.iter().copied().filter(|index| stopped(index) < first_ns + TOGETHER_NS).collect::<Vec<_>>()
    };

    if !early.is_empty() {
        // Ranks that are all told to stop fail on each other as they go, and a launcher kills the slow ones.
        let is_shutdown = 2 * early.len() > ranks.len()
            || early
                .iter()
                .any(|&index| was_asked_to_stop(&ranks[index]) && !(late.is_empty() && killed.is_empty()));
        return (!is_shutdown).then_some(early);
    }
    // No rank kills another outright, so these were not made to fail by a peer.
    if let Some(first_ns) =
        killed.iter().map(stopped).min().filter(|&first_ns| first_ns < first_failure_ns + TOGETHER_NS)
    {
        let first = together(&killed, first_ns);
        return (first.len() < ranks.len() || ranks.len() == 1).then_some(first);
    }
    let left =
        |index: &usize| before_failure(index) && progress(&ranks[*index]) < progress(&ranks[first_failed]);
    let leavers: Vec<_> = all(&|rank| rank.end == End::Exit(0)).into_iter().filter(left).collect();
    let failed_in_an_operation =
        ranks[first_failed].operations.last().and_then(|last| last.span()).map(|span| span.1)
            >= ranks[first_failed].pulse.as_ref().and_then(|pulse| pulse.progress_ns);
    if !leavers.is_empty() && failed_in_an_operation && study.equals.classes.len() == 1 {
        return Some(leavers);
    }
    Some(vec![if study.equals.classes.len() == 1 {
        first_failed
    } else {
        failed.into_iter().min_by_key(stopped)?
    }])
}

pub fn find(study: &Study<'_>) -> Option<Finding> {
    let (job, culprits) = (study.job, first_to_die(study)?);
    let first = &job.ranks[*culprits.iter().min_by_key(|&&index| stopped_ns(study, index))?];
    let cause = match first.end {
        End::Exit(0) => "exited",
        End::Exit(_) => "error",
        _ => "died",
    };
    let mut finding = Finding::new(job, Kind::Crash, cause, &culprits);
    let step = progress(first).0.map(|step| format!(" after step {step}")).unwrap_or_default();
    let followed = |&index: &usize| {
        !culprits.contains(&index) && !matches!(job.ranks[index].end, End::NotYet | End::Exit(0))
    };
    let followers: Vec<_> = (0..job.ranks.len()).filter(followed).collect();
    let is_alike = |rank: &Rank| rank.end == first.end && progress(rank) == progress(first);
    let rest = match followers.len() {
        0 => String::new(),
        _ if job.ranks.iter().all(is_alike) => ", as all the others then did at the same point".into(),
        count => format!(", and {} ended after that", counted(count as u64, "other rank", "other ranks")),
    };
    let how = how_it_ended(first).replace("was ", super::verb(culprits.len(), "was ", "were "));
    finding.summary = format!("{} {how}{step}{rest}.", subject(job, &culprits));
    (finding.action, finding.since_ns) = (action(first)(&finding.place()), Some(first.alive_ns));
    let rows = rows_of(job, Table::Processes);
    finding.query = format!(
        "SELECT rank, node, state, exit_code, signal, make_timestamp(time_ns // 1000) AS ended {rows} AND state != 'running' AND rank IS NOT NULL ORDER BY time_ns;"
    );
    finding.evidence = json!({"ended": how_it_ended(first), "last_step": progress(first).0, "followed_by": job.numbers(followers)});
    Some(finding)
}
