//! Decides which attempt a process belongs to. In doubt it starts a new one: two attempts never mix.

use std::collections::{HashMap, HashSet};

use gputrace_store::{Ledger, Member, Progress};

const SECOND: i64 = 1_000_000_000;

/// How far apart in time two processes may be and still have run together. Clocks differ between
/// hosts, a launcher may stagger its ranks, and one that has not ended may just be cut off.
const SLACK_NS: i64 = 10 * SECOND;
const SAME_LAUNCHER_SLACK_NS: i64 = 60 * SECOND;
const SILENT_SLACK_NS: i64 = 600 * SECOND;

/// The span in which a process is known to have lived.
#[derive(Clone, Copy)]
struct Life {
    started_ns: i64,
    alive_ns: i64,
}

impl Life {
    fn of(member: &Member, progress: &Progress) -> Self {
        Self { started_ns: member.started_ns, alive_ns: progress.alive_ns.max(member.started_ns) }
    }
}

struct Attempt {
    started_ns: i64,
    /// When its last process may still have been alive.
    until_ns: i64,
    world_size: Option<i32>,
    coordinator: String,
    launchers: HashSet<String>,
    seats: HashMap<String, String>,
    ranks: HashMap<i32, (String, Life)>,
}

impl Attempt {
    fn admits(&self, member: &Member, life: Life) -> bool {
        let slack = if self.launchers.contains(&member.launcher) { SAME_LAUNCHER_SLACK_NS } else { SLACK_NS };
        let together = life.started_ns <= self.until_ns.saturating_add(slack)
            && self.started_ns <= life.alive_ns.saturating_add(slack);
        together
            && self.meets_with(member)
            && self.seats.get(&member.seat).is_none_or(|launcher| *launcher == member.launcher)
            && member.rank.is_none_or(|rank| !self.ranks.contains_key(&rank))
    }

    fn meets_with(&self, member: &Member) -> bool {
        let unknown = self.coordinator.is_empty() || member.coordinator.is_empty();
        (unknown || self.coordinator == member.coordinator)
            && self.world_size.zip(member.world_size).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

#[derive(Default)]
pub struct Attempts(HashMap<i32, Attempt>);

impl Attempts {
    pub fn of(ledger: &Ledger) -> Self {
        let mut attempts = Self::default();
        ledger.processes().for_each(|(_, member, progress)| attempts.add(member, &progress));
        attempts
    }

    /// Its launcher's attempt if that has room, else the one that began nearest to it, else a new one.
    pub fn choose(&self, member: &Member, progress: &Progress) -> i32 {
        let life = Life::of(member, progress);
        let open = self.0.iter().filter(|(_, attempt)| attempt.admits(member, life));
        let best = open.min_by_key(|&(&number, attempt)| {
            (
                !attempt.launchers.contains(&member.launcher),
                attempt.started_ns.abs_diff(life.started_ns),
                number,
            )
        });
        best.map_or(self.0.len() as i32, |(&number, _)| number)
    }

    /// Whether its rank is held in its own attempt, or by a sibling that ran beside it.
    pub fn is_duplicate(&self, member: &Member, progress: &Progress) -> bool {
        let (Some(rank), life) = (member.rank, Life::of(member, progress)) else { return false };
        self.0.iter().any(|(&number, attempt)| {
            attempt.ranks.get(&rank).is_some_and(|(launcher, other)| {
                let overlaps = life.started_ns < other.alive_ns && other.started_ns < life.alive_ns;
                number == member.attempt
                    || (*launcher == member.launcher && attempt.meets_with(member) && overlaps)
            })
        })
    }

    pub fn add(&mut self, member: &Member, progress: &Progress) {
        let life = Life::of(member, progress);
        let attempt = self.0.entry(member.attempt).or_insert_with(|| Attempt {
            started_ns: i64::MAX,
            until_ns: i64::MIN,
            world_size: None,
            coordinator: String::new(),
            launchers: HashSet::new(),
            seats: HashMap::new(),
            ranks: HashMap::new(),
        });
        let grace = if progress.ending.is_none() { SILENT_SLACK_NS } else { 0 };
        attempt.started_ns = attempt.started_ns.min(life.started_ns);
        attempt.until_ns = attempt.until_ns.max(life.alive_ns.saturating_add(grace));
        attempt.world_size = attempt.world_size.or(member.world_size);
        if attempt.coordinator.is_empty() {
            attempt.coordinator.clone_from(&member.coordinator);
        }
        if !member.launcher.is_empty() {
            attempt.launchers.insert(member.launcher.clone());
        }
        if !member.seat.is_empty() {
            attempt.seats.entry(member.seat.clone()).or_insert_with(|| member.launcher.clone());
        }
        if let Some(rank) = member.rank {
            attempt.ranks.insert(rank, (member.launcher.clone(), life));
        }
    }
}

#[cfg(test)]
mod tests {
    use gputrace_store::Ending;

    use super::*;

    /// `(rank, coordinator, launcher, seat, first second, last second)`, in order of arrival.
    type Arrival = (i32, &'static str, &'static str, &'static str, i64, i64);

    fn place(arrivals: &[Arrival]) -> (Vec<i32>, usize) {
        let (mut attempts, mut duplicates) = (Attempts::default(), 0);
        let numbers = arrivals.iter().map(|&(rank, coordinator, launcher, seat, first, last)| {
            let mut member = Member {
                rank: Some(rank),
                coordinator: coordinator.into(),
                launcher: launcher.into(),
                seat: seat.into(),
                started_ns: first * SECOND,
                ..Member::default()
            };
            let progress =
                Progress { alive_ns: last * SECOND, ending: Some(Ending::Exited), ..Progress::default() };
            member.attempt = attempts.choose(&member, &progress);
            duplicates += usize::from(attempts.is_duplicate(&member, &progress));
            attempts.add(&member, &progress);
            member.attempt
        });
        (numbers.collect(), duplicates)
    }

    #[test]
    fn hosts_that_meet_are_one_attempt_and_a_rerun_is_another() {
        let arrivals = [
            (0, "c", "a", "", 0, 5),
            (1, "c", "b", "", 1, 5),
            (1, "c", "e", "", 6, 9),
            (0, "c", "d", "", 6, 9),
        ];
        assert_eq!(place(&arrivals), (vec![0, 0, 1, 1], 0));
    }

    #[test]
    fn a_restart_does_not_fill_the_place_of_a_rank_that_never_reported() {
        let by_seat = [(0, "c", "round0", "node-0", 0, 5), (1, "c", "round1", "node-0", 6, 9)];
        let by_time = [(0, "c", "a", "", 0, 5), (1, "c", "b", "", 100, 105)];
        assert_eq!(place(&by_seat).0, [0, 1]);
        assert_eq!(place(&by_time).0, [0, 1]);
    }

    #[test]
    fn replicas_stay_apart_however_their_ranks_interleave() {
        let by_coordinator = [
            (0, "x", "a", "", 0, 9),
            (1, "y", "a", "", 0, 9),
            (0, "y", "a", "", 0, 9),
            (1, "x", "a", "", 0, 9),
        ];
        let by_launcher =
            [(0, "", "a", "", 0, 9), (0, "", "b", "", 0, 9), (1, "", "b", "", 0, 9), (1, "", "a", "", 0, 9)];
        assert_eq!(place(&by_coordinator), (vec![0, 1, 1, 0], 0));
        assert_eq!(place(&by_launcher), (vec![0, 1, 1, 0], 0));
    }

    #[test]
    fn a_rank_recovered_late_joins_its_own_run() {
        let arrivals = [
            (0, "c", "a", "", 0, 5),
            (0, "c", "d", "", 7, 9),
            (1, "c", "b", "", 0, 4),
            (1, "c", "e", "", 7, 9),
        ];
        assert_eq!(place(&arrivals).0, [0, 1, 0, 1]);
    }

    #[test]
    fn siblings_with_one_rank_are_kept_apart_and_flagged() {
        assert_eq!(place(&[(0, "c", "a", "", 0, 5), (0, "c", "a", "", 1, 5)]), (vec![0, 1], 1));
        assert_eq!(place(&[(0, "c", "a", "", 0, 5), (0, "c", "a", "", 6, 9)]), (vec![0, 1], 0));
    }
}
