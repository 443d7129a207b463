//! Which attempt each imported process joins. A second file of a rank begins another attempt.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Condvar, Mutex, PoisonError};

use gputrace_formats::Recording;
use gputrace_store::{Ledger, Member};
use uuid::Uuid;

/// A file joins what an earlier command imported only if it was recorded this near to it.
const NEAR_NS: u64 = 3_600_000_000_000;

#[derive(Default)]
struct Attempt {
    kind: String,
    started_ns: i64,
    world_size: Option<i32>,
    ranks: BTreeSet<i32>,
    is_of_this_command: bool,
}

#[derive(Default)]
struct State {
    turn: usize,
    attempts: BTreeMap<i32, Attempt>,
    known: HashMap<Uuid, i32>,
}

pub struct Attempts(Mutex<State>, Condvar);

pub fn id_of(recording: &Recording) -> Uuid {
    uuid::Builder::from_custom_bytes(recording.id).into_uuid()
}

impl State {
    fn add(&mut self, id: Uuid, member: &Member) {
        let new = || Attempt {
            kind: member.coordinator.clone(),
            started_ns: member.started_ns,
            ..Attempt::default()
        };
        let attempt = self.attempts.entry(member.attempt).or_insert_with(new);
        attempt.world_size = attempt.world_size.or(member.world_size);
        attempt.ranks.extend(member.rank);
        self.known.insert(id, member.attempt);
    }

    fn choose(&self, member: &Member) -> i32 {
        let distance_ns = |attempt: &Attempt| attempt.started_ns.abs_diff(member.started_ns);
        let admits = |attempt: &Attempt| {
            // A dump with no entries has no time.
            let is_near = member.rank.is_some()
                && (distance_ns(attempt) <= NEAR_NS || attempt.started_ns == 0 || member.started_ns == 0);
            attempt.kind == member.coordinator
                && (attempt.is_of_this_command || is_near)
                && attempt.world_size.zip(member.world_size).is_none_or(|(theirs, own)| theirs == own)
                && member.rank.is_none_or(|rank| !attempt.ranks.contains(&rank))
        };
        let open = self.attempts.iter().filter(|(_, attempt)| admits(attempt));
        // In order where the times differ by more than a clock would, since then they tell nothing.
        let best =
            open.min_by_key(|(_, attempt)| (!attempt.is_of_this_command, distance_ns(attempt).min(NEAR_NS)));
        best.map_or_else(
            || self.attempts.last_key_value().map_or(0, |(last, _)| last + 1),
            |(&number, _)| number,
        )
    }

    fn place(&mut self, recording: &Recording) -> Option<Member> {
        let (id, facts) = (id_of(recording), &recording.facts);
        let mut member = Member {
            rank: facts.rank.map(|(rank, _)| rank),
            world_size: facts.world_size,
            host: facts.host.iter().flat_map(|host| host.chars()).take(256).collect(),
            coordinator: format!("import={}", recording.format.as_str()),
            started_ns: recording.span_ns().0,
            worked: true,
            ..Member::default()
        };
        let known = self.known.get(&id).copied();
        member.attempt = known.unwrap_or_else(|| self.choose(&member));
        self.add(id, &member);
        self.attempts.entry(member.attempt).or_default().is_of_this_command = true;
        known.is_none().then_some(member)
    }
}

impl Attempts {
    pub fn of(ledger: &Ledger) -> Self {
        let mut state = State::default();
        ledger.members.iter().for_each(|(&id, member)| state.add(id, member));
        Self(Mutex::new(state), Condvar::new())
    }

    /// `None` for one that the job has already. Files take turns, so that the outcome does not depend on
    /// which was read first.
    pub fn place(&self, turn: usize, recordings: &[Recording]) -> Vec<Option<Member>> {
        let state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state =
            self.1.wait_while(state, |state| state.turn != turn).unwrap_or_else(PoisonError::into_inner);
        state.turn += 1;
        self.1.notify_all();
        recordings.iter().map(|recording| state.place(recording)).collect()
    }
}
