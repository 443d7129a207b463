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
/// SIGILL, SIGBUS, SIGFPE, SIGKILL and SIGSEGV. Gloo aborts when a peer goes, so SIGABRT is not among them.
const OUTRIGHT: [i32; 5] = [4, 7, 8, SIGKILL, 11];
const TOGETHER_NS: i64 = 1_000_000_000;
/// A rank notes that it is alive every 15 ms, and less often on a busy host.
const BLUR_NS: i64 = 50_000_000;

fn was_asked_to_stop(rank: &Rank) -> bool {
    match rank.end {
        _ if rank.raised.is_some() => false,
        _ if rank.was_dismissed => true,
        End::Signal(signal) => REQUESTS.contains(&signal),
        End::Exit(code) => REQUESTS.contains(&code.saturating_sub(128)),
        _ => false,
    }
}

pub fn has_failed(rank: &Rank) -> bool {
    let ended_badly = matches!(rank.end, End::Signal(_) | End::Exit(_)) && rank.end != End::Exit(0);
    (rank.raised.is_some() && rank.end != End::NotYet) || (ended_badly && !was_asked_to_stop(rank))
}

/// By a signal that neither a peer's end nor its own job can account for.
fn was_killed_outright(rank: &Rank) -> bool {
    matches!(rank.end, End::Signal(signal) if OUTRIGHT.contains(&signal))
        && rank.raised.is_none()
        && !was_asked_to_stop(rank)
}

pub fn how_it_ended(rank: &Rank) -> String {
    let name = |signal| {
        SIGNALS
            .iter()
            .find(|known| known.0 == signal)
            .map_or(format!("signal {signal}"), |known| known.1.into())
    };
    if let Some((_, error)) = &rank.raised {
        return format!("raised {error:?}");
    }
    match rank.end {
        End::Exit(code) => format!("exited with status {code}"),
        End::Signal(signal) => format!("was killed by {}", name(signal)),
        _ => "died with no goodbye".into(),
    }
}

pub fn action(rank: &Rank) -> impl Fn(&str) -> String {
    let (end, killer_pid) = (rank.raised.is_none().then_some(rank.end), rank.killer_pid);
    move |place| match (end, killer_pid) {
        (Some(End::Exit(0)), _) => {
            "Give every rank the same number of steps; uneven data is the usual cause.".into()
        }
        (Some(_), Some(pid)) => format!("Read the log of process {pid} on {place}, which sent the signal."),
        (Some(End::Signal(SIGKILL) | End::Lost), _) => {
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
    let last_event_ns = last_event_ns.filter(|_| rank.end != End::Signal(SIGKILL));
    let raised_ns = rank.raised.as_ref().map(|&(time_ns, _)| time_ns);
    study.clocks.aligned(index, raised_ns.or(last_event_ns).unwrap_or(rank.alive_ns))
}

/// How far it got: its steps, and the collectives that it began after them.
fn progress(rank: &Rank) -> (Option<i32>, usize) {
    let last = rank.steps.last().filter(|_| rank.step_source != Some("inferred"));
    let later = rank.operations.iter().filter(|operation| {
        !operation.is_pairwise() && last.map_or(!rank.is_cut, |step| operation.start_ns >= step.end_ns)
    });
    (last.map(|step| step.number), later.count())
}

/// The failure that had got least far, and what else is needed to tell who ended before it.
struct FirstFailure<'a> {
    study: &'a Study<'a>,
    rank: usize,
    /// Of all failures, the earliest.
    stopped_ns: i64,
}

impl<'a> FirstFailure<'a> {
    fn of(study: &'a Study<'a>) -> Option<Self> {
        let ranks = &study.job.ranks;
        let failed = || (0..ranks.len()).filter(|&index| has_failed(&ranks[index]));
        // Stages differ in how many operations they have, so only equals' progress can be compared.
        // A rank that raised goes on with queued steps, but its time is exact.
        let is_comparable = study.equals.classes.len() == 1 && ranks.iter().all(|rank| rank.raised.is_none());
        let got_to = |index: usize| is_comparable.then(|| progress(&ranks[index]));
        let rank = failed().min_by_key(|&index| (got_to(index), stopped_ns(study, index)))?;
        Some(Self { study, rank, stopped_ns: failed().map(|index| stopped_ns(study, index)).min()? })
    }

    fn is_behind(&self, index: usize) -> bool {
        progress(&self.study.job.ranks[index]) < progress(&self.study.job.ranks[self.rank])
    }

    fn comes_after(&self, index: usize) -> bool {
        // A peer's end never fails a rank like this, so it must be plainly earlier to count.
        let rank = &self.study.job.ranks[self.rank];
        let is_own = was_killed_outright(rank) || rank.raised.is_some();
        let margin_ns = if is_own { -BLUR_NS } else { BLUR_NS * i64::from(self.is_behind(index)) };
        stopped_ns(self.study, index) < self.stopped_ns + margin_ns
    }

    /// Its last event was an operation, or its operations are not seen.
    fn may_be_a_peers_doing(&self) -> bool {
        let rank = &self.study.job.ranks[self.rank];
        let last_ns = rank
            .operations
            .iter()
            .rev()
            .take(8)
            .map(|last| last.span().map_or(i64::MAX, |span| span.1))
            .max();
        last_ns
            .zip(rank.pulse.as_ref().and_then(|pulse| pulse.progress_ns))
            .is_none_or(|(last_ns, progress_ns)| last_ns.saturating_add(BLUR_NS) >= progress_ns)
    }
}

fn first_to_die(study: &Study<'_>) -> Option<Vec<usize>> {
    let (ranks, failure) = (&study.job.ranks, FirstFailure::of(study)?);
    let all = |test: &dyn Fn(&Rank) -> bool| -> Vec<_> {
        (0..ranks.len()).filter(|&index| test(&ranks[index])).collect()
    };
    let killed = all(&was_killed_outright);
    // An end with no goodbye may be an ordinary `_exit`.
    let stopped = all(&|rank| {
        was_asked_to_stop(rank)
            || (rank.end == End::Lost && !has_failed(rank) && failure.may_be_a_peers_doing())
    });
    let (early, late): (Vec<usize>, Vec<_>) = stopped.iter().partition(|&&index| failure.comes_after(index));
    if !early.is_empty() {
        // Ranks that are all told to stop fail on each other as they go, and a launcher kills the slow ones.
        let others_were_too = early.iter().any(|&index| was_asked_to_stop(&ranks[index]))
            && !(late.is_empty() && killed.is_empty());
        return (2 * early.len() <= ranks.len() && !others_were_too).then_some(early);
    }
    let first_killed_ns = killed.iter().map(|&index| stopped_ns(study, index)).min();
    if let Some(first_ns) = first_killed_ns.filter(|&first_ns| first_ns < failure.stopped_ns + TOGETHER_NS) {
        let first: Vec<_> =
            killed.into_iter().filter(|&index| stopped_ns(study, index) < first_ns + TOGETHER_NS).collect();
        let is_cancelled = first.len() > 1
            && ranks.iter().all(|rank| rank.end == End::Signal(SIGKILL))
            && first.len() == ranks.len();
        return (!is_cancelled).then_some(first);
    }
    let mut leavers =
        all(&|rank| rank.ended_well() && study.equals.classes.len() == 1 && failure.may_be_a_peers_doing());
    leavers.retain(|&index| failure.comes_after(index) && failure.is_behind(index));
    Some(if leavers.is_empty() { vec![failure.rank] } else { leavers })
}

pub fn find(study: &Study<'_>) -> Option<Finding> {
    let (job, culprits) = (study.job, first_to_die(study)?);
    let first = &job.ranks[*culprits.iter().min_by_key(|&&index| stopped_ns(study, index))?];
    let cause = match first.end {
        _ if first.raised.is_some() => "error",
        End::Exit(0) => "exited",
        End::Exit(_) => "error",
        _ => "died",
    };
    let mut finding = Finding::new(job, Kind::Crash, cause, &culprits);
    let step = match &first.raised {
        Some((time_ns, _)) => first
            .steps
            .iter()
            .rfind(|step| step.start_ns <= *time_ns)
            .map(|step| format!(" at step {}", step.number)),
        None => progress(first).0.map(|step| format!(" after step {step}")),
    };
    let step = step.unwrap_or_default();
    let followed = |&index: &usize| {
        !culprits.contains(&index) && job.ranks[index].end != End::NotYet && !job.ranks[index].ended_well()
    };
    let followers: Vec<_> = (0..job.ranks.len()).filter(followed).collect();
    let is_alike =
        |rank: &Rank| how_it_ended(rank) == how_it_ended(first) && progress(rank) == progress(first);
    let rest = match followers.len() {
        0 => String::new(),
        _ if job.ranks.iter().all(is_alike) => ", as all the others then did at the same point".into(),
        count => format!(", and {} ended after that", counted(count as u64, "other rank", "other ranks")),
    };
    let how = how_it_ended(first);
    let how = how
        .strip_prefix("was ")
        .map_or(how.clone(), |rest| format!("{} {rest}", super::verb(culprits.len(), "was", "were")));
    finding.summary = format!("{} {how}{step}{rest}.", subject(job, &culprits));
    (finding.action, finding.since_ns) = (action(first)(&finding.place()), Some(first.alive_ns));
    let rows = rows_of(job, Table::Processes);
    finding.query = format!(
        "SELECT rank, node, state, exit_code, signal, attrs, make_timestamp(time_ns // 1000) AS ended {rows} AND state != 'running' AND rank IS NOT NULL ORDER BY time_ns;"
    );
    finding.evidence = json!({"ended": how_it_ended(first), "last_step": progress(first).0, "followed_by": job.numbers(followers)});
    Some(finding)
}
