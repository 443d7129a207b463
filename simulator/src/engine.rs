//! Runs all ranks' programs against each other, and commits what they record.

use std::collections::BTreeMap;

use fastrand::Rng;
use foldhash::HashMap;
use gputrace_schema::JobName;
use gputrace_store::{Changes, Committed, JobLog, Part, Store, encode};

use crate::program::{self, Action, Call, Group};
use crate::recorder::{Begun, Recorder};
use crate::scenario::{Fault, Scenario, normal};

/// Rank-steps a commit.
const COMMIT_EVERY: usize = 20_000;
/// A job that has stopped is looked at this much later.
const STALL_NS: f64 = 90e9;

/// A group's first member, or a pair's sender and receiver.
type Lane = (Group, usize, Option<usize>);

#[derive(Default)]
struct Meeting {
    arrived: usize,
    latest_ns: f64,
    slowed_by: f64,
    dtype: Option<&'static str>,
    is_mismatched: bool,
    end_ns: Option<f64>,
}

struct Runner {
    time_ns: f64,
    actions: std::vec::IntoIter<Action>,
    counters: HashMap<Lane, i64>,
    open: Vec<(Lane, Begun)>,
    recorder: Recorder,
}

struct Engine<'a> {
    scenario: &'a Scenario,
    rng: Rng,
    meetings: HashMap<(Lane, i64), Meeting>,
}

impl Engine<'_> {
    /// Buckets share a stream, so each begins once the one before has ended.
    fn end_of_previous_bucket(&self, lane: Lane, seq: i64) -> f64 {
        let previous = self.meetings.get(&(lane, seq - 1)).filter(|_| lane.0 == Group::Data);
        previous.and_then(|meeting| meeting.end_ns).unwrap_or(0.0)
    }

    fn record(&self, recorder: &mut Recorder, (lane, begun): &(Lane, Begun), end_ns: Option<f64>) {
        let start_ns = begun.start_ns.max(self.end_of_previous_bucket(*lane, begun.seq));
        recorder.operation(&Begun { start_ns, ..*begun }, end_ns);
    }

    fn begin(&mut self, rank: usize, runner: &mut Runner, call: Call) {
        let (first, _, size) = call.group.of(self.scenario, rank);
        let (lane, size) = match call.peer {
            Some(peer) if call.op == "send" => ((call.group, rank, Some(peer)), 2),
            Some(peer) => ((call.group, peer, Some(rank)), 2),
            None => ((call.group, first, None), size),
        };
        let seq = *runner.counters.entry(lane).and_modify(|seq| *seq += 1).or_insert(1);
        let start_ns = runner.time_ns.max(self.end_of_previous_bucket(lane, seq));
        let meeting = self.meetings.entry((lane, seq)).or_default();
        (meeting.arrived, meeting.latest_ns) = (meeting.arrived + 1, meeting.latest_ns.max(start_ns));
        meeting.is_mismatched |= *meeting.dtype.get_or_insert(call.dtype) != call.dtype;
        if let Fault::SlowLink(factor) = self.scenario.fault
            && self.scenario.is_culprit(rank)
            && call.group != Group::Tensor
        {
            meeting.slowed_by = factor;
        }
        if meeting.arrived == size && !meeting.is_mismatched {
            let transfer_ns = call.group.transfer_ns(self.scenario)
                * meeting.slowed_by.max(1.0)
                * (0.1 * normal(&mut self.rng)).exp();
            meeting.end_ns = Some(meeting.latest_ns + transfer_ns);
        }
        runner.open.push((lane, Begun { call, seq, start_ns: runner.time_ns }));
    }

    /// As far as it can go. False if that is nowhere.
    fn advance(&mut self, rank: usize, runner: &mut Runner) -> bool {
        let left = runner.actions.len();
        while let Some(&action) = runner.actions.as_slice().first() {
            match action {
                Action::Compute(name, time_ns) => {
                    runner.time_ns = runner.recorder.kernel(name, runner.time_ns, time_ns) + 10e3
                }
                Action::Host(kind, time_ns) => {
                    runner.time_ns = runner.recorder.range(kind, runner.time_ns, time_ns)
                }
                Action::Begin(call) => self.begin(rank, runner, call),
                Action::Wait => {
                    let end = runner
                        .open
                        .last()
                        .and_then(|(lane, begun)| self.meetings[&(*lane, begun.seq)].end_ns);
                    let Some((end_ns, open)) = end.and_then(|end_ns| Some((end_ns, runner.open.pop()?)))
                    else {
                        break;
                    };
                    // Members of a ring finish a little apart.
                    let end_ns = end_ns + 30e3 * self.rng.f64();
                    self.record(&mut runner.recorder, &open, Some(end_ns));
                    runner.time_ns = runner.time_ns.max(end_ns) + 10e3;
                }
                Action::Stop => break,
            }
            runner.actions.next();
        }
        runner.actions.len() < left
    }
}

async fn commit(log: &mut JobLog, runners: &mut [Runner]) -> anyhow::Result<()> {
    let (mut parts, mut changes) = (BTreeMap::<_, Vec<Part>>::new(), Changes::default());
    for runner in runners {
        runner
            .recorder
            .take(&mut changes)
            .for_each(|(table, part)| parts.entry(table).or_default().push(part));
    }
    let files = parts.into_iter().map(|(table, parts)| encode(table, parts)).collect::<Result<_, _>>()?;
    log.catch_up().await?;
    anyhow::ensure!(log.commit(files, changes).await? == Committed::Yes, "something else writes to this job");
    Ok(())
}

pub async fn write(store: &Store, job: &JobName, scenario: &Scenario) -> anyhow::Result<()> {
    let mut engine = Engine { scenario, rng: Rng::with_seed(scenario.seed), meetings: HashMap::default() };
    let runner = |rank| {
        let (actions, counters, open) = Default::default();
        Runner { time_ns: 0.0, actions, counters, open, recorder: Recorder::new(scenario, rank) }
    };
    let (mut runners, mut log) =
        (Vec::from_iter((0..scenario.ranks()).map(runner)), JobLog::new(store.clone(), job.clone()));
    // Ranks that get through the step of a fault are blocked in the next.
    for step in 0..scenario.steps + usize::from(scenario.fault.stops_the_job()) {
        for (rank, runner) in runners.iter_mut().enumerate().filter(|(_, runner)| runner.actions.len() == 0) {
            runner.actions = program::step(scenario, rank, step, &mut engine.rng).into_iter();
            runner.recorder.begin_step(step, runner.time_ns);
        }
        while runners
            .iter_mut()
            .enumerate()
            .map(|(rank, runner)| engine.advance(rank, runner))
            .filter(|&moved| moved)
            .count()
            > 0
        {}
        for runner in runners.iter_mut().filter(|runner| runner.actions.len() == 0) {
            runner.recorder.end_step(runner.time_ns);
        }
        if runners.iter().all(|runner| runner.actions.len() == 0) {
            engine.meetings.clear();
        }
        if (step + 1).is_multiple_of(COMMIT_EVERY.div_ceil(scenario.ranks())) {
            commit(&mut log, &mut runners).await?;
        }
    }
    let has_stopped = runners.iter().any(|runner| runner.actions.len() > 0);
    anyhow::ensure!(has_stopped == scenario.fault.stops_the_job(), "the schedule went wrong: {scenario:?}");
    let now_ns = runners.iter().map(|runner| runner.time_ns).fold(0.0, f64::max) + STALL_NS;
    for (rank, runner) in runners.iter_mut().enumerate() {
        for open @ (lane, begun) in &runner.open {
            engine.record(&mut runner.recorder, open, engine.meetings[&(*lane, begun.seq)].end_ns);
        }
        let is_killed = scenario.fault == Fault::Killed && scenario.is_culprit(rank);
        runner.recorder.end(runner.time_ns, (has_stopped && !is_killed).then_some(now_ns), is_killed);
    }
    commit(&mut log, &mut runners).await
}
