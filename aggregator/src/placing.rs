//! Places a commit's processes in attempts. A process keeps the attempt that its first batch got.

use std::collections::{BTreeMap, BTreeSet};

use gputrace_store::{Ledger, Member, Progress};
use uuid::Uuid;

use crate::attempts::{Attempts, Process};

/// A process as its latest batch shows it.
pub struct Arrival<'a> {
    pub member: &'a Member,
    pub parent: Option<Uuid>,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Places {
    pub attempts: BTreeMap<Uuid, i32>,
    pub duplicates: BTreeSet<Uuid>,
}

pub fn place(ledger: &Ledger, arrivals: &BTreeMap<Uuid, Arrival<'_>>) -> Places {
    let mut places = Places::default();
    let mut waiting = Vec::new();
    for (&id, arrival) in arrivals {
        let known = ledger.members.get(&id);
        places.attempts.extend(known.map(|known| (id, known.attempt)));
        if known.is_none_or(|known| known.rank != arrival.member.rank && arrival.member.rank.is_some()) {
            waiting.push((id, arrival));
        }
    }
    // The index takes time in proportion to the job, and most commits need none.
    if waiting.is_empty() {
        return places;
    }
    let mut attempts = Attempts::default();
    let unplaced: BTreeSet<_> = waiting.iter().map(|&(id, _)| id).collect();
    for (id, known, progress) in ledger.processes() {
        let now = arrivals.get(&id).filter(|_| !unplaced.contains(&id));
        attempts.add(known.attempt, now.map_or(Process { member: known, progress }, Arrival::process));
    }

    // First those that fit nowhere. The attempts that they open may suit the others better.
    waiting.sort_by_key(|(_, arrival)| (arrival.parent.is_some(), arrival.member.started_ns));
    for only_openers in [true, false] {
        waiting.retain(|&(id, arrival)| {
            let attempt_of =
                |id| places.attempts.get(&id).copied().or_else(|| Some(ledger.members.get(&id)?.attempt));
            let fitting = attempt_of(id)
                .or_else(|| attempt_of(arrival.parent?))
                .or_else(|| attempts.choose(arrival.process()));
            if only_openers && (fitting.is_some() || arrival.parent.is_some()) {
                return true;
            }
            let number = fitting.unwrap_or_else(|| attempts.next_number());
            places.duplicates.extend(attempts.is_duplicate(number, arrival.process()).then_some(id));
            places.attempts.insert(id, number);
            attempts.add(number, arrival.process());
            false
        });
    }
    places
}

impl<'a> Arrival<'a> {
    fn process(&self) -> Process<'a> {
        Process { member: self.member, progress: self.progress }
    }
}

#[cfg(test)]
mod tests {
    use gputrace_store::Ending;

    use super::*;

    const SECOND: i64 = 1_000_000_000;

    /// Commits are separated by `|` and processes by `;`. A process is its rank or `-`, its first and
    /// last second (`..` if it goes on), its launcher, and any of `worked`, `seat:X` and meeting keys.
    fn placed(commits: &str) -> (Vec<i32>, usize) {
        let (mut ledger, mut duplicates, mut count) = (Ledger::default(), 0, 0);
        for commit in commits.split('|') {
            let parsed: Vec<_> = commit.split(';').map(parse).collect();
            let arrivals = parsed.iter().map(|(member, progress)| {
                count += 1;
                (Uuid::from_u128(count), Arrival { member, parent: None, progress: *progress })
            });
            let arrivals: BTreeMap<_, _> = arrivals.collect();
            let places = place(&ledger, &arrivals);
            duplicates += places.duplicates.len();
            for (id, arrival) in arrivals {
                ledger.members.insert(id, Member { attempt: places.attempts[&id], ..arrival.member.clone() });
                ledger.progress.insert(id, arrival.progress);
            }
        }
        (ledger.members.values().map(|member| member.attempt).collect(), duplicates)
    }

    fn parse(process: &str) -> (Member, Progress) {
        let words: Vec<_> = process.split_whitespace().collect();
        let seconds = |at: usize| words[at].parse::<i64>().ok().map(|seconds| seconds * SECOND);
        let member = Member {
            rank: words[0].parse().ok(),
            started_ns: seconds(1).unwrap(),
            launcher: words[3].into(),
            worked: words.contains(&"worked"),
            seat: words.iter().find_map(|word| word.strip_prefix("seat:")).unwrap_or_default().into(),
            coordinator: words.iter().find(|word| word.contains('=')).copied().unwrap_or_default().into(),
            ..Member::default()
        };
        let ending = seconds(2).map(|_| Ending::Exited);
        (member, Progress { alive_ns: seconds(2).or(seconds(1)).unwrap(), ending, ..Progress::default() })
    }

    #[test]
    fn processes_land_in_the_attempt_that_they_ran_in() {
        for (case, commits, attempts) in [
            (
                "a rerun on two hosts",
                "0 0 5 a at=c | 1 1 5 b at=c | 1 6 9 e at=c | 0 6 9 d at=c",
                &[0, 0, 1, 1][..],
            ),
            ("short ranks, one after another", "0 0 1 a | 1 2 3 a | 2 4 5 b", &[0, 0, 0]),
            ("a restart, after a rank never reported", "0 0 5 a at=c seat:0 | 1 6 9 b at=c seat:0", &[0, 1]),
            ("a later rerun, likewise", "0 0 5 a at=c | 1 30 35 a at=c", &[0, 1]),
            ("a quick rerun, likewise", "0 0 5 a at=c | 1 6 .. a at=c ; 0 7 .. a at=c", &[0, 1, 1]),
            (
                "replicas by address",
                "0 0 9 a at=x | 1 0 9 a at=y | 0 0 9 a at=y | 1 0 9 a at=x",
                &[0, 1, 1, 0],
            ),
            ("replicas by launcher", "0 0 9 a | 0 0 9 b | 1 0 9 b | 1 0 9 a", &[0, 1, 1, 0]),
            (
                "a rank recovered late",
                "0 0 5 a at=c | 0 7 9 d at=c | 1 0 4 b at=c | 1 7 9 e at=c",
                &[0, 1, 0, 1],
            ),
            (
                "a rank that woke before its address was set",
                "0 0 .. a step=s | 1 0 .. a at=c,step=s",
                &[0, 0],
            ),
            ("one srun a node", "0 0 .. a at=c,step=1 | 1 0 .. b at=c,step=2", &[0, 0]),
            ("a clock that is behind", "0 100 .. a at=c | 1 40 .. b at=c", &[0, 0]),
            (
                "a prelude",
                "0 0 1 a launch=x | 1 0 .. a launch=x worked | 0 2 .. a launch=x worked",
                &[0, 0, 0],
            ),
            ("training, then evaluation", "0 0 1 a launch=x worked | 0 2 3 a launch=x worked", &[0, 1]),
            (
                "reruns with no ranks",
                "- 0 2 a at=c seat:h ; - 0 2 a at=c seat:h | - 3 5 b at=c seat:h",
                &[0, 0, 1],
            ),
            ("one process, then a launch", "- 0 2 a seat:h | 0 3 5 b at=c seat:0", &[0, 1]),
        ] {
            assert_eq!(placed(commits), (attempts.into(), 0), "{case}");
        }
    }

    #[test]
    fn siblings_with_one_rank_are_kept_apart_and_flagged() {
        assert_eq!(placed("0 0 5 a at=c | 0 1 5 a at=c"), (vec![0, 1], 1));
        assert_eq!(placed("0 0 5 a at=c | 0 6 9 a at=c"), (vec![0, 1], 0));
    }
}
