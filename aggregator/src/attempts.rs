//! Decides which attempt a process belongs to. In doubt it starts a new one: two attempts never mix.

use std::collections::{BTreeMap, HashMap, HashSet};

use gputrace_store::{Member, Progress};

const SECOND: i64 = 1_000_000_000;

/// How far apart in time two processes may be and still have run together: ranks may be staggered.
const SLACK_NS: i64 = 10 * SECOND;
const SAME_LAUNCH_SLACK_NS: i64 = 600 * SECOND;
/// How long past its last sign of life a process that has not ended may live. A member may be cut
/// off; a newcomer's clock may be behind.
const SILENT_MEMBER_NS: i64 = 600 * SECOND;
const SILENT_NEWCOMER_NS: i64 = 120 * SECOND;

const KINDS_OF_ONE_LAUNCH: [&str; 2] = ["launch", "step"];

#[derive(Clone, Copy)]
pub struct Process<'a> {
    pub member: &'a Member,
    pub progress: Progress,
}

impl<'a> Process<'a> {
    fn alive_ns(self) -> i64 {
        self.progress.alive_ns.max(self.member.started_ns)
    }

    fn until_ns(self, if_silent_ns: i64) -> i64 {
        self.alive_ns().saturating_add(if self.progress.ending.is_none() { if_silent_ns } else { 0 })
    }

    fn meetings(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.member
            .coordinator
            .split_terminator(',')
            .map(|entry| entry.split_once('=').unwrap_or(("", entry)))
    }

    /// Whether it was only a program that its rank's script ran before `next`.
    fn was_prelude_to(self, next: Self) -> bool {
        self.member.launcher == next.member.launcher
            && !self.member.worked
            && self.progress.ending.is_some()
            && self.alive_ns() <= next.member.started_ns
    }
}

struct Attempt<'a> {
    started_ns: i64,
    /// When its last process may still have been alive.
    until_ns: i64,
    world_size: Option<i32>,
    meetings: HashMap<&'a str, &'a str>,
    launchers: HashSet<&'a str>,
    seats: HashMap<&'a str, &'a str>,
    /// The latest holder of each.
    ranks: HashMap<i32, Process<'a>>,
}

impl Attempt<'_> {
    /// `None` if nothing tells.
    fn meets(&self, process: Process<'_>) -> Option<bool> {
        let sizes = self.world_size.zip(process.member.world_size);
        let agrees = process.meetings().find_map(|(kind, key)| Some(*self.meetings.get(kind)? == key));
        if sizes.is_some_and(|(ours, theirs)| ours != theirs) { Some(false) } else { agrees }
    }

    fn is_same_launch(&self, process: Process<'_>) -> bool {
        let Member { seat, launcher, .. } = process.member;
        let shares =
            |(kind, key)| KINDS_OF_ONE_LAUNCH.contains(&kind) && self.meetings.get(kind) == Some(&key);
        self.seats.get(seat.as_str()) == Some(&launcher.as_str()) || process.meetings().any(shares)
    }

    /// The time between its life and the process's; 0 if they overlap.
    fn distance_ns(&self, process: Process<'_>) -> i64 {
        let after = process.member.started_ns.saturating_sub(self.until_ns);
        after.max(self.started_ns.saturating_sub(process.until_ns(SILENT_NEWCOMER_NS))).max(0)
    }

    fn admits(&self, process: Process<'_>) -> bool {
        let Member { rank, launcher, seat, .. } = process.member;
        let (meets, is_same_launch) = (self.meets(process), self.is_same_launch(process));
        let is_related = meets == Some(true)
            || self.launchers.contains(launcher.as_str())
            || (rank.is_some() && !self.ranks.is_empty());
        let slack_ns = if is_same_launch { SAME_LAUNCH_SLACK_NS } else { i64::from(is_related) * SLACK_NS };
        let holder = rank.and_then(|rank| self.ranks.get(&rank));
        meets != Some(false)
            && self.distance_ns(process) <= slack_ns
            && self.seats.get(seat.as_str()).is_none_or(|seated| seated == launcher)
            && holder.is_none_or(|holder| is_same_launch && holder.was_prelude_to(process))
    }
}

#[derive(Default)]
pub struct Attempts<'a>(BTreeMap<i32, Attempt<'a>>);

impl<'a> Attempts<'a> {
    /// The best of the attempts that have room for it.
    pub fn choose(&self, process: Process<'_>) -> Option<i32> {
        let Member { rank, launcher, started_ns, .. } = process.member;
        let open = self.0.iter().filter(|(_, attempt)| attempt.admits(process));
        let best = open.min_by_key(|(_, attempt)| {
            let has_no_peer = rank.is_some() && attempt.ranks.is_empty();
            let is_stranger = !attempt.launchers.contains(launcher.as_str());
            (has_no_peer, is_stranger, attempt.distance_ns(process), attempt.started_ns.abs_diff(*started_ns))
        });
        best.map(|(&number, _)| number)
    }

    pub fn next_number(&self) -> i32 {
        self.0.last_key_value().map_or(0, |(last, _)| last + 1)
    }

    /// Whether its rank is held in its own attempt, or by a sibling that ran beside it.
    pub fn is_duplicate(&self, own: i32, process: Process<'_>) -> bool {
        let Some(rank) = process.member.rank else { return false };
        self.0.iter().any(|(&number, attempt)| {
            attempt.ranks.get(&rank).is_some_and(|&holder| {
                let overlaps = process.member.started_ns < holder.alive_ns()
                    && holder.member.started_ns < process.alive_ns();
                let is_sibling = holder.member.launcher == process.member.launcher
                    && attempt.meets(process) != Some(false);
                (number == own && !holder.was_prelude_to(process)) || (is_sibling && overlaps)
            })
        })
    }

    pub fn add(&mut self, number: i32, process: Process<'a>) {
        let member = process.member;
        let attempt = self.0.entry(number).or_insert_with(|| Attempt {
            started_ns: i64::MAX,
            until_ns: i64::MIN,
            world_size: None,
            meetings: HashMap::new(),
            launchers: HashSet::new(),
            seats: HashMap::new(),
            ranks: HashMap::new(),
        });
        attempt.started_ns = attempt.started_ns.min(member.started_ns);
        attempt.until_ns = attempt.until_ns.max(process.until_ns(SILENT_MEMBER_NS));
        attempt.world_size = attempt.world_size.or(member.world_size);
        for (kind, key) in process.meetings() {
            attempt.meetings.entry(kind).or_insert(key);
        }
        attempt.launchers.extend(Some(member.launcher.as_str()).filter(|launcher| !launcher.is_empty()));
        if !member.seat.is_empty() {
            attempt.seats.entry(&member.seat).or_insert(&member.launcher);
        }
        if let Some(rank) = member.rank {
            let holder = attempt.ranks.entry(rank).or_insert(process);
            *holder = if holder.member.started_ns <= member.started_ns { process } else { *holder };
        }
    }
}
