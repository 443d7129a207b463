//! The ranks that a blocked job is waiting for.

use std::collections::{BTreeMap, BTreeSet};

use gputrace_schema::Table;
use serde_json::json;

use super::stuck::{SILENT_AFTER_NS, Stuck, now_ns, stale_dumps};
use super::wait_graph::{self, Roots};
use super::{Finding, Kind, crash, quiet, rows_of, subject, verb};
use crate::job::{End, Job, Rank};
use crate::study::Study;
use crate::words::{self, counted, duration};

/// A rank that was on its way has arrived by this long after the others.
const ARRIVING_NS: i64 = 1_000_000_000;

struct Hang<'a> {
    study: &'a Study<'a>,
    stuck: &'a [Option<Stuck>],
    /// When the first rank was blocked, and when the last was last seen so.
    since_ns: i64,
    until_ns: Option<i64>,
}

pub fn find(study: &Study<'_>, stuck: &[Option<Stuck>]) -> Vec<Finding> {
    let long = || stuck.iter().flatten().filter(|stuck| stuck.is_long);
    let Some(since_ns) = long().map(|stuck| stuck.since_ns).min() else {
        return Vec::from_iter(quiet::find(study.job));
    };
    let hang = Hang { study, stuck, since_ns, until_ns: long().filter_map(|stuck| stuck.until_ns).max() };
    let roots = wait_graph::roots(study.job, stuck).unwrap_or_else(|| hang.roots_without_groups());
    let all_blocked_ns = long().map(|stuck| stuck.since_ns).fold(since_ns, i64::max);
    hang.describe(hang.count_frozen_as_absent(roots, all_blocked_ns))
}

pub fn pending_query(job: &Job) -> String {
    let last = "QUALIFY time_ns = max(time_ns) OVER (PARTITION BY process)";
    format!(
        "SELECT rank, kind, name, step, (time_ns - start_ns) / 1e9 AS seconds {} {last} ORDER BY ALL;",
        rows_of(job, Table::Pending)
    )
}

pub fn last_operations_query(job: &Job) -> String {
    let last = "QUALIFY row_number() OVER (PARTITION BY process ORDER BY start_ns DESC) <= 3";
    let rows = rows_of(job, Table::Collectives);
    format!(
        "SELECT rank, step, comm, seq, op, bytes, dtype, duration_ns / 1e9 AS seconds {rows} {last} ORDER BY rank, start_ns;"
    )
}

impl Hang<'_> {
    fn last_seen_ns(&self, rank: usize) -> i64 {
        self.study.clocks.aligned(rank, self.study.job.ranks[rank].alive_ns)
    }

    /// Its heartbeats stopped while the others' went on.
    fn is_silent(&self, rank: usize) -> bool {
        let (end, until_ns) = (self.study.job.ranks[rank].end, self.until_ns.unwrap_or(i64::MIN));
        // Once it has ended, its last moment is known to a few milliseconds.
        let margin_ns = if end == End::NotYet { SILENT_AFTER_NS } else { ARRIVING_NS };
        !end.is_import() && self.last_seen_ns(rank).saturating_add(margin_ns) < until_ns
    }

    /// One that went silent in an operation, before its peers had begun to wait long, only seems to be blocked.
    fn count_frozen_as_absent(&self, mut roots: Roots, all_blocked_ns: i64) -> Roots {
        let is_frozen = |&rank: &usize| {
            self.stuck[rank].as_ref().is_some_and(|stuck| !stuck.is_long)
                && self.is_silent(rank)
                && self.last_seen_ns(rank) < all_blocked_ns + ARRIVING_NS
        };
        for blocked in [&mut roots.left_behind, &mut roots.inside, &mut roots.out_of_order] {
            roots.absent.extend(blocked.iter().copied().filter(is_frozen));
            blocked.retain(|rank| !is_frozen(rank));
        }
        roots
    }

    /// All ranks are taken to be one group.
    fn roots_without_groups(&self) -> Roots {
        let (job, mut roots, mut long_unheard) = (self.study.job, Roots::default(), BTreeSet::new());
        // If the wait ended as somebody arrived, it was only long.
        let ended_it = |(index, rank): (usize, &Rank)| {
            let mut starts = rank
                .operations
                .iter()
                .rev()
                .take(64)
                .map(|operation| self.study.clocks.aligned(index, operation.start_ns));
            self.stuck[index].is_none()
                && starts.any(|start_ns| {
                    self.until_ns
                        .is_some_and(|until_ns| (until_ns - ARRIVING_NS..until_ns).contains(&start_ns))
                })
        };
        if self.stuck.iter().flatten().all(|stuck| stuck.gave_up || !stuck.is_long)
            && job.ranks.iter().enumerate().any(ended_it)
        {
            return roots;
        }
        for (index, rank) in job.ranks.iter().enumerate() {
            let is_long = self.stuck[index].as_ref().is_some_and(|stuck| stuck.is_long);
            let last_began_ns =
                rank.operations.last().map(|last| self.study.clocks.aligned(index, last.start_ns));
            if is_long || last_began_ns > Some(self.since_ns + ARRIVING_NS) {
                // It waits too, or it did arrive.
            } else if self.last_seen_ns(index) < self.since_ns - 2 * SILENT_AFTER_NS {
                // The job went on without hearing from it, so it may only have lost its collector.
                long_unheard.insert(index);
            } else if self.is_silent(index)
                || (self.stuck[index].is_none() && self.last_seen_ns(index) > self.since_ns + ARRIVING_NS)
            {
                roots.absent.insert(index);
            }
        }
        let is_settled = |rank: usize| {
            self.stuck[rank].as_ref().is_some_and(|stuck| stuck.is_long) || long_unheard.contains(&rank)
        };
        if roots.absent.is_empty() && (0..job.ranks.len()).all(is_settled) {
            let is_over = self.stuck.iter().flatten().all(|stuck| stuck.gave_up)
                && job.ranks.iter().all(|rank| !crash::has_failed(rank));
            let seen = |rank: &i32| job.index_of(*rank).is_some();
            roots
                .missing
                .extend((0..job.world_size.unwrap_or(0).min(1 << 20)).filter(|rank| !is_over && !seen(rank)));
            roots.inside.extend((0..job.ranks.len()).filter(|rank| !is_over && !long_unheard.contains(rank)));
            roots.absent.extend(long_unheard.into_iter().filter(|_| !is_over));
        }
        roots
    }

    /// Such as `3 ranks have waited 1.2 min in all_reduce`.
    fn waiting(&self, culprits: &[usize]) -> (String, Vec<usize>, BTreeMap<String, Vec<usize>>) {
        let (job, mut by_operation) = (self.study.job, BTreeMap::<_, Vec<_>>::new());
        for (index, stuck) in self.stuck.iter().enumerate().filter(|(index, _)| !culprits.contains(index)) {
            if let Some(stuck) = stuck {
                by_operation.entry(self.operation(index, stuck)).or_default().push(index);
            }
        }
        let ranks: Vec<_> = by_operation.values().flatten().copied().collect();
        let is_running = job.ranks.iter().any(|rank| rank.end == End::NotYet)
            && self.stuck.iter().flatten().any(|stuck| !stuck.gave_up);
        let how_long = match self.until_ns.map(|until_ns| duration(until_ns - self.since_ns)) {
            Some(time) if is_running => format!("{} waited {time}", verb(ranks.len(), "has", "have")),
            Some(time) => format!("waited {time}"),
            None => format!("{} blocked", verb(ranks.len(), "is", "are")),
        };
        let place = match by_operation.iter().max_by_key(|(_, ranks)| ranks.len()) {
            Some((operation, _)) if by_operation.len() == 1 => format!(" in {operation}"),
            Some((operation, most)) => format!(", {} of them in {operation}", most.len()),
            None => String::new(),
        };
        (format!("{} {how_long}{place}", counted(ranks.len() as u64, "rank", "ranks")), ranks, by_operation)
    }

    fn operation(&self, rank: usize, stuck: &Stuck) -> String {
        let (job, operation) = (self.study.job, &self.study.job.ranks[rank].operations[stuck.open[0]]);
        let number = operation.seq.get().map(|seq| format!(" {seq}"));
        let group = job.comm(operation).map(|comm| format!(" of group {}", comm.label()));
        let step = operation.step.get().map(|step| format!(" of step {step}"));
        let code = job.ranks[rank].code.as_ref().map(|code| format!(" at {code}"));
        [Some(job.text(operation.op).into()), number, group.or(step), code].into_iter().flatten().collect()
    }

    fn finding(
        &self,
        kind: Kind,
        cause: &'static str,
        culprits: &[usize],
        what: &str,
        action: impl Fn(&str) -> String,
    ) -> Finding {
        let (job, (waiting, ranks, by_operation)) = (self.study.job, self.waiting(culprits));
        let mut finding = Finding::new(job, kind, cause, culprits);
        finding.summary = match culprits {
            [] => format!("{waiting}, {what}."),
            _ if ranks.is_empty() => format!("{} {what}.", subject(job, culprits)),
            _ => format!("{} {what}, and {waiting}.", subject(job, culprits)),
        };
        finding.action = action(&finding.place());
        (finding.since_ns, finding.lost_ns) =
            (Some(self.since_ns), self.until_ns.map(|until_ns| until_ns - self.since_ns));
        finding.query = match self.until_ns {
            Some(_) if !job.infers_open && self.stuck.iter().flatten().any(|stuck| !stuck.gave_up) => {
                pending_query(job)
            }
            Some(_) => last_operations_query(job),
            None => format!(
                "SELECT rank, comm, seq, op, peer {} AND flags & 4 > 0 QUALIFY start_ns = min(start_ns) OVER (PARTITION BY process) ORDER BY ALL;",
                rows_of(job, Table::Collectives)
            ),
        };
        let each = |(operation, ranks): (&String, &Vec<usize>)| json!({"operation": operation, "ranks": words::rank_numbers(&job.numbers(ranks.iter().copied()))});
        let mut places = Vec::from_iter(&by_operation);
        places.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
        finding.evidence = json!({"waiting_ranks": job.numbers(ranks), "blocked": places.into_iter().take(64).map(each).collect::<Vec<_>>()});
        finding
    }

    /// A server's workers wait for its first rank to hand out the next request.
    fn is_idle_server(&self, absent: &[usize]) -> bool {
        let job = self.study.job;
        let is_handout = |(rank, stuck): (&Rank, &Option<Stuck>)| {
            stuck.as_ref().is_none_or(|stuck| {
                !stuck.gave_up
                    && matches!(job.text(rank.operations[stuck.open[0]].op), "broadcast" | "scatter" | "recv")
            })
        };
        let trains = |rank: &Rank| {
            rank.step_source == Some("optimizer")
                || rank.doing[crate::job::Doing::Optimizer as usize].total() > 0
        };
        absent == [0]
            && job.ranks[0].end != End::Dump
            && job.ranks.iter().zip(self.stuck).all(is_handout)
            && !job.ranks.iter().any(trains)
    }

    fn absent(&self, cause: &'static str, culprits: &[usize]) -> Finding {
        let (job, count) = (self.study.job, culprits.len());
        let first = &job.ranks[culprits[0]];
        match cause {
            "died" | "error" => {
                self.finding(Kind::Crash, cause, culprits, &crash::how_it_ended(first), crash::action(first))
            }
            "exited" => self.finding(Kind::Hang, cause, culprits, "exited without arriving", |_| {
                "Give every rank the same number of steps; uneven data is the usual cause.".into()
            }),
            "silent" => {
                let what = format!(
                    "went silent {} before the others were last heard from",
                    duration(now_ns(self.study) - self.last_seen_ns(culprits[0]))
                );
                self.finding(Kind::Hang, cause, culprits, &what, |place| {
                    format!("Check whether the process is stopped or frozen, and whether {place} is up.")
                })
            }
            _ if self.is_idle_server(culprits) => {
                let what = "for rank 0, as the workers of a server do while it has no requests";
                self.finding(Kind::Idle, "no_requests", &[], what, |_| {
                    "If it should be busy, take rank 0's stack with py-spy.".into()
                })
            }
            _ => {
                let range = first
                    .pulse
                    .as_ref()
                    .and_then(|pulse| pulse.call.as_ref().or(pulse.range.as_ref()))
                    .filter(|_| count == 1);
                let range = range
                    .map(|(_, name)| {
                        format!(" (it was last in {:?})", name.chars().take(80).collect::<String>())
                    })
                    .unwrap_or_default();
                let action = |place: &str| match first.pid.filter(|_| count == 1 && first.end == End::NotYet)
                {
                    Some(pid) => format!(
                        "See what it does instead, with `py-spy dump --pid {pid}` on {place}; the waiting ranks are not at fault."
                    ),
                    None => format!(
                        "Look at the last lines that {} logged on {place}; the waiting ranks are not at fault.",
                        verb(count, "it", "they")
                    ),
                };
                self.finding(Kind::Hang, cause, culprits, &format!("never arrived{range}"), action)
            }
        }
    }

    fn describe(&self, roots: Roots) -> Vec<Finding> {
        let (job, mut by_cause) = (self.study.job, BTreeMap::<_, Vec<_>>::new());
        // A dump that is early or cut off lacks the operations that would show its rank to have arrived.
        let (stale, is_cut) = (stale_dumps(job), |index: usize| {
            job.gaps.iter().any(|gap| gap.reason == "truncated" && gap.rank == job.ranks[index].rank)
        });
        for &index in roots.absent.iter().filter(|&&index| !stale[index] && !is_cut(index)) {
            let rank = &job.ranks[index];
            // One that was stopped, and killed with the rest, was not found dead while they waited.
            let found_dead_ns =
                rank.found_dead_ns.map(|time_ns| self.study.clocks.aligned(index, time_ns) + ARRIVING_NS);
            let raised_ns =
                rank.raised.as_ref().map(|&(time_ns, _)| self.study.clocks.aligned(index, time_ns));
            let cause = match rank.end {
                _ if raised_ns.is_some_and(|raised_ns| raised_ns <= self.since_ns + ARRIVING_NS) => "error",
                _ if !self.is_silent(index) => "never_arrived",
                End::Exit(0) => "exited",
                End::Exit(_) => "died",
                End::Signal(_) | End::Lost if found_dead_ns.is_some() && found_dead_ns < self.until_ns => {
                    "died"
                }
                _ => "silent",
            };
            by_cause.entry(cause).or_default().push(index);
        }
        let mut findings: Vec<_> =
            by_cause.iter().map(|(cause, culprits)| self.absent(cause, culprits)).collect();
        let [behind, out_of_order] = [roots.left_behind, roots.out_of_order].map(Vec::from_iter);
        if !behind.is_empty() {
            let what = format!(
                "{} stuck in an operation that {} peers have finished",
                verb(behind.len(), "is", "are"),
                verb(behind.len(), "its", "their")
            );
            findings.push(self.finding(Kind::Hang, "device", &behind, &what, |place| {
                format!("Look for Xid errors and failed links on {place}, and drain what has them.")
            }));
        }
        // A rank may be in several operations at once, so a cycle is believed only if nothing else explains it.
        if findings.is_empty() && roots.missing.is_empty() && !out_of_order.is_empty() {
            let action = |_: &str| "Call the groups' operations in the same order on every rank.".into();
            findings.push(self.finding(
                Kind::Hang,
                "deadlock",
                &out_of_order,
                "began operations in another order than the ranks waited for",
                action,
            ));
        }
        // If many are missing, they were more likely left out of the import than all at fault.
        let missing = Vec::from_iter(roots.missing);
        if !missing.is_empty() && (findings.is_empty() || missing.len() <= job.ranks.len() / 4) {
            let is_few = missing.len() <= (job.ranks.len() / 3).max(1);
            let what = format!(
                "and nothing was recorded of {}, which {} waited for",
                words::ranks(&missing),
                verb(missing.len(), "is", "are")
            );
            let action = if is_few {
                "Look at its log and its node: it died or froze before it could write."
            } else {
                "Import the other ranks' files too."
            };
            let finding = self.finding(Kind::Hang, "no_data", &[], &what, |_| action.into());
            findings.push(Finding { ranks: if is_few { missing } else { Vec::new() }, ..finding });
        }
        if findings.is_empty() && !roots.unstarted.is_empty() {
            let action =
                |place: &str| format!("Look for a kernel that never ends, and for Xid errors on {place}.");
            findings.push(self.finding(
                Kind::Hang,
                "device",
                &Vec::from_iter(roots.unstarted),
                "enqueued an operation that the device never began",
                action,
            ));
        }
        if findings.is_empty() && !roots.inside.is_empty() {
            let action = |_: &str| "Check the network between them, and that all pass the same sizes.".into();
            findings.push(self.finding(
                Kind::Hang,
                "inside",
                &[],
                "which every member has reached, so no rank stands out",
                action,
            ));
        }
        findings
    }
}
