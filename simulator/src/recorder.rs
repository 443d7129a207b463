//! One rank's rows, on its host's clock, less those that it loses.

use fastrand::Rng;
use gputrace_schema::classify::Category;
use gputrace_schema::{
    CollectiveRow, DeviceTime, GroupRow, HeartbeatRow, KernelRow, ProcessRow, RangeRow, Row, Rows, Sample,
    StepRow, SummaryKind, Table, Window, flags, rank_list,
};
use gputrace_store::{Changes, Member, Part, Progress};
use uuid::Uuid;

use crate::program::{Call, Group};
use crate::scenario::Scenario;

const EPOCH_NS: i64 = 1_800_000_000_000_000_000;
const ENQUEUEING_NS: i64 = 5_000_000;

pub struct Begun {
    pub call: Call,
    pub seq: i64,
    pub start_ns: f64,
}

pub struct Recorder {
    scenario: Scenario,
    rank: usize,
    host: String,
    comms: [String; 3],
    zero_ns: i64,
    loss: f64,
    rng: Rng,
    rows: Rows,
    step: (i64, i64),
    /// When the host left its last step.
    host_ns: i64,
    alive_ns: i64,
    window: Window,
    device_time: DeviceTime,
}

impl Recorder {
    pub fn new(scenario: &Scenario, rank: usize) -> Self {
        let (node, mut rng) = (rank / scenario.tensor, Rng::with_seed(scenario.seed << 24 ^ rank as u64));
        let zero_ns = EPOCH_NS
            + Rng::with_seed(scenario.seed << 32 ^ node as u64)
                .i64(-scenario.max_skew_ns..=scenario.max_skew_ns);
        let mut recorder = Self {
            scenario: scenario.clone(),
            rank,
            host: format!("node{node}"),
            comms: Group::ALL.map(|group| format!("{group:?}{}", group.of(scenario, rank).0)),
            zero_ns,
            loss: if rng.u8(..8) == 0 { scenario.loss } else { 0.0 },
            rng,
            rows: Rows::default(),
            step: (0, zero_ns),
            host_ns: zero_ns,
            alive_ns: zero_ns,
            window: Window::starting_at(zero_ns),
            device_time: DeviceTime::default(),
        };
        for (group, comm) in Group::ALL.into_iter().zip(&recorder.comms) {
            let (first, stride, size) = group.of(scenario, rank);
            let members =
                rank_list::format(&Vec::from_iter((0..size).map(|at| (first + at * stride) as i32)));
            recorder.rows.push(&GroupRow {
                time_ns: zero_ns,
                comm,
                members: Some(&members),
                ..GroupRow::default()
            });
        }
        recorder
    }

    fn at(&self, time_ns: f64) -> i64 {
        self.zero_ns + time_ns as i64
    }

    fn times_kernels(&self) -> bool {
        self.scenario.timed_steps.contains(&(self.step.0 as usize))
    }

    /// Whether the next record is lost.
    fn loses(&mut self) -> bool {
        self.rng.f64() < self.loss
    }

    fn detail<'a>(rows: &mut Rows, scenario: &Scenario, row: &impl Row<'a>) {
        if !scenario.summaries_only {
            rows.push(row);
        }
    }

    fn device_work(&mut self, name: &str, category: Category, start_ns: i64, end_ns: i64) {
        if !self.times_kernels() {
            return;
        }
        let (duration_ns, device, step) = (Some(end_ns - start_ns), Some(0), Some(self.step.0));
        let row = KernelRow {
            start_ns: Some(start_ns),
            duration_ns,
            name,
            category: category.as_str(),
            device,
            step,
            ..KernelRow::default()
        };
        Self::detail(&mut self.rows, &self.scenario, &row);
        self.window.add(Sample { device, ..Sample::of(SummaryKind::Kernel, name, duration_ns) });
        self.window.cover(&mut self.device_time, 0, Some(category), start_ns, end_ns);
    }

    /// Returns its end, as does `range`.
    pub fn kernel(&mut self, name: &str, start_ns: f64, duration_ns: f64) -> f64 {
        if !self.loses() {
            self.device_work(name, Category::Compute, self.at(start_ns), self.at(start_ns + duration_ns));
        }
        start_ns + duration_ns
    }

    pub fn range(&mut self, kind: Option<&str>, start_ns: f64, time_ns: f64) -> f64 {
        if let Some(kind) = kind {
            let (duration_ns, step) = (Some(time_ns as i64), Some(self.step.0));
            let row = RangeRow {
                start_ns: Some(self.at(start_ns)),
                duration_ns,
                name: kind,
                kind,
                step,
                ..RangeRow::default()
            };
            Self::detail(&mut self.rows, &self.scenario, &row);
            self.window.add(Sample {
                comm: None,
                kind: SummaryKind::of_range(kind),
                name: kind,
                device: None,
                duration_ns,
                bytes: None,
            });
        }
        start_ns + time_ns
    }

    pub fn operation(&mut self, begun: &Begun, end_ns: Option<f64>) {
        let (Begun { call, seq, .. }, start_ns, end_ns) =
            (begun, self.at(begun.start_ns), end_ns.map(|end_ns| self.at(end_ns)));
        if let Some(end_ns) = end_ns {
            if self.loses() {
                return;
            }
            let name = if call.peer.is_some() { "ncclDevKernel_SendRecv" } else { "ncclDevKernel_AllReduce" };
            self.device_work(name, Category::Communication, start_ns, end_ns);
            if !self.times_kernels() {
                self.window.add(Sample::of(SummaryKind::Call, "cuLaunchKernel", Some(5000)));
                let comm = Some(self.comms[call.group as usize].as_str());
                self.window.add(Sample {
                    comm,
                    ..Sample::of(SummaryKind::Collective, call.op, Some(end_ns - start_ns))
                });
            }
        }
        let row = CollectiveRow {
            start_ns: Some(start_ns),
            duration_ns: end_ns.map(|end_ns| end_ns - start_ns),
            op: call.op,
            comm: Some(&self.comms[call.group as usize]),
            seq: Some(*seq).filter(|_| self.scenario.has_numbers && call.peer.is_none()),
            peer: call.peer.map(|peer| peer as i32),
            bytes: Some(call.group.transfer_ns(&self.scenario) as i64 * 20),
            dtype: Some(call.dtype),
            timing: "device",
            step: Some(self.step.0),
            flags: if end_ns.is_some() { 0 } else { flags::UNFINISHED },
            ..CollectiveRow::default()
        };
        Self::detail(&mut self.rows, &self.scenario, &row);
    }

    pub fn begin_step(&mut self, step: usize, time_ns: f64) {
        self.step = (step as i64, self.at(time_ns));
    }

    pub fn end_step(&mut self, time_ns: f64) {
        let ((step, start_ns), end_ns) = (self.step, self.at(time_ns));
        let every = self.scenario.syncs_every;
        let start_ns = if step % every == 0 { start_ns } else { self.host_ns };
        self.host_ns = if (step + 1) % every == 0 { end_ns } else { start_ns + ENQUEUEING_NS };
        self.rows.push(&StepRow {
            start_ns,
            duration_ns: self.host_ns - start_ns,
            source: "optimizer",
            step,
            ..StepRow::default()
        });
        self.alive_ns = end_ns;
        self.window.add_step(step);
        if self.window.closes_with_step_at(end_ns) {
            std::mem::replace(&mut self.window, Window::starting_at(end_ns)).close(end_ns, &mut self.rows);
        }
    }

    /// `stalled_until_ns` is for a rank that is still running.
    pub fn end(&mut self, progress_ns: f64, stalled_until_ns: Option<f64>, is_killed: bool) {
        let time_ns = self.at(stalled_until_ns.unwrap_or(progress_ns));
        self.alive_ns = time_ns;
        let (progress_ns, stalled) = (Some(self.at(progress_ns)), Some(stalled_until_ns.is_some()));
        self.rows.push(&HeartbeatRow { time_ns, progress_ns, stalled, ..HeartbeatRow::default() });
        let (process, found_dead) = (
            ProcessRow { time_ns, host: Some(&self.host), node: Some(&self.host), ..ProcessRow::default() },
            format!(r#"{{"found_dead_ns":{time_ns}}}"#),
        );
        self.rows.push(&match stalled_until_ns {
            Some(_) => ProcessRow { state: "running", ..process },
            None if is_killed => {
                ProcessRow { state: "lost", signal: Some(9), attrs: Some(&found_dead), ..process }
            }
            None => ProcessRow { state: "exited", exit_code: Some(0), ..process },
        });
    }

    pub fn take(&mut self, changes: &mut Changes) -> impl Iterator<Item = (Table, Part)> + use<> {
        let (process, rank) = (Uuid::from_u128(self.rank as u128 + 1), Some(self.rank as i32));
        let world_size = Some(self.scenario.ranks() as i32);
        changes.members.insert(
            process,
            Member {
                rank,
                world_size,
                host: self.host.clone(),
                started_ns: self.zero_ns,
                ..Member::default()
            },
        );
        changes.progress.insert(process, Progress { alive_ns: self.alive_ns, ..Progress::default() });
        std::mem::take(&mut self.rows)
            .finish()
            .map(move |(table, rows)| (table, Part { process, rank, attempt: 0, rows }))
    }
}
