//! The rows of a data-parallel rank with one-second steps, as an agent in summary mode makes them.

use std::time::Duration;

use gputrace_proto::{Batch, Ending, Sender, TableRows};
use gputrace_schema::classify::{Category, kernel_category};
use gputrace_schema::{
    CaptureRow, DeviceRow, DeviceTime, GroupRow, HeartbeatRow, KernelRow, MetricRow, PendingRow, ProcessRow,
    Rows, Sample, SnapshotRow, StepRow, SummaryKind, Window, ipc,
};
use gputrace_store::now_ns;

use super::rank::Sealed;

const SECOND: i64 = 1_000_000_000;
const COMM: &str = "00000000c0ffee00";
const COLLECTIVES_A_STEP: i64 = 8;
const RUNS_A_STEP: usize = 12;
/// As in the agent: the rows of all ranks in one capture, and its longest here.
const CAPTURED_ROWS: usize = 12_000_000;
const CAPTURED_STEPS: usize = 5;
const WARM_AT_STEP: i64 = 16;
const CALLS: [&str; 4] = ["cudaLaunchKernel", "cuLaunchKernelEx", "cudaMemcpyAsync", "cudaStreamSynchronize"];
/// Each with its usual reading, and how much that varies.
const METRICS: [(&str, i64, i64); 12] = [
    ("memory_used_bytes", 70 << 30, 1),
    ("utilization_percent", 90, 10),
    ("memory_utilization_percent", 40, 20),
    ("sm_clock_mhz", 1700, 280),
    ("memory_clock_mhz", 2619, 1),
    ("throttle_reasons", 0, 1),
    ("temperature_celsius", 60, 8),
    ("power_milliwatts", 550_000, 150_000),
    ("ecc_corrected_errors", 0, 1),
    ("ecc_uncorrected_errors", 0, 1),
    ("process_cpu_ns", 1 << 40, 1 << 30),
    ("process_rss_bytes", 8 << 30, 1 << 20),
];

fn seal(rows: Rows, time_ns: i64) -> anyhow::Result<Sealed> {
    let mut batch = Batch::default();
    for (table, rows) in rows.finish() {
        batch.rows_sealed += rows.num_rows() as u64;
        batch.tables.push(TableRows { table: table.name().into(), rows: ipc::encode(&rows)?.into() });
    }
    Ok(Sealed { batch, time_ns, at: tokio::time::Instant::now() })
}

pub struct Plot {
    kernels: Vec<(String, Vec<i64>)>,
    categories: Vec<Category>,
    ranks: i32,
    started_ns: i64,
    hang_at: Option<i64>,
    pub stall_ns: i64,
    pub culprit: i32,
}

impl Plot {
    pub fn new(
        kernels: Vec<(String, Vec<i64>)>,
        ranks: i32,
        hang_at: Option<i64>,
        stall_s: i64,
        lead: Duration,
    ) -> Self {
        Self {
            categories: kernels.iter().map(|(name, _)| kernel_category(name)).collect(),
            kernels,
            ranks,
            started_ns: now_ns() + lead.as_nanos() as i64,
            hang_at,
            stall_ns: stall_s * SECOND,
            culprit: ranks / 2,
        }
    }

    pub fn hang_ns(&self) -> Option<i64> {
        self.hang_at.map(|step| self.started_ns + step * SECOND)
    }

    pub fn sender(&self, rank: i32) -> Sender {
        Sender {
            process: uuid::Uuid::new_v4().to_string(),
            job: "fleet".into(),
            rank: Some(rank),
            world_size: Some(self.ranks),
            host: format!("node{:04}", rank / 8),
            coordinator: "launch=fleet".into(),
            launcher: format!("launcher{}", rank / 8),
            seat: (rank / 8).to_string(),
            started_ns: self.started_ns,
            worked: true,
            ..Sender::default()
        }
    }

    pub fn introduction(&self, rank: i32) -> anyhow::Result<Sealed> {
        let (mut rows, time_ns, host) = (Rows::default(), self.started_ns, self.sender(rank).host);
        let (host, size, at) = (Some(host.as_str()), Some(self.ranks), Some(time_ns));
        let process = ProcessRow {
            time_ns,
            host,
            node: host,
            world_size: size,
            state: "running",
            ..Default::default()
        };
        rows.push(&ProcessRow { role: Some("rank"), local_rank: Some(rank % 8), ..process });
        rows.push(&DeviceRow { time_ns, name: Some("NVIDIA H100 80GB HBM3"), ..DeviceRow::default() });
        rows.push(&GroupRow { time_ns, comm: COMM, size, group_rank: Some(rank), ..GroupRow::default() });
        rows.push(&CaptureRow {
            time_ns,
            reason: CaptureRow::FULL,
            start_ns: at,
            end_ns: at,
            ..Default::default()
        });
        seal(rows, time_ns)
    }
}

pub struct Story {
    plot: &'static Plot,
    is_culprit: bool,
    random: fastrand::Rng,
    step: i64,
    window: Window,
    device_time: DeviceTime,
    /// The latest, up to what a capture takes: which kernel, its step, start and duration.
    held: std::collections::VecDeque<(usize, i64, i64, i64)>,
    has_stalled: bool,
}

impl Story {
    pub fn new(plot: &'static Plot, seed: u64, is_culprit: bool) -> Self {
        // Ranks start at different times, so their windows do not all close together.
        let window = Window::starting_at(plot.started_ns - seed as i64 % 5 * SECOND);
        let (random, (device_time, held)) = (fastrand::Rng::with_seed(seed), Default::default());
        Self { plot, is_culprit, random, step: 0, window, device_time, held, has_stalled: false }
    }

    fn run_kernels(&mut self, start_ns: i64) {
        let (kernels, mut at_ns) = (&self.plot.kernels, start_ns);
        for (index, (name, seen)) in (0..RUNS_A_STEP).flat_map(|_| kernels.iter().enumerate()) {
            let seen_ns = seen[self.random.usize(..seen.len())].min(SECOND / 4 / RUNS_A_STEP as i64 / 20);
            let duration_ns = seen_ns + self.random.i64(0..=seen_ns / 50 + 64);
            self.window
                .add(Sample { device: Some(0), ..Sample::of(SummaryKind::Kernel, name, Some(duration_ns)) });
            self.window.cover(
                &mut self.device_time,
                0,
                Some(self.plot.categories[index]),
                at_ns,
                at_ns + duration_ns,
            );
            self.held.push_back((index, self.step, at_ns, duration_ns));
            at_ns += duration_ns + self.random.i64(1000..3000);
        }
        let most =
            (CAPTURED_ROWS / self.plot.ranks as usize).min(CAPTURED_STEPS * RUNS_A_STEP * kernels.len());
        self.held.drain(..self.held.len().saturating_sub(most));
    }

    fn run_step(&mut self, rows: &mut Rows) {
        let (step, start_ns) =
            (self.step, self.plot.started_ns + self.step * SECOND + self.random.i64(0..50_000));
        self.run_kernels(start_ns);
        for name in CALLS {
            self.window.add(Sample::of(SummaryKind::Call, name, Some(self.random.i64(3000..9000))));
        }
        for _ in 0..COLLECTIVES_A_STEP {
            let wait = Sample::of(
                SummaryKind::Collective,
                "all_reduce",
                Some(self.random.i64(2_000_000..2_200_000)),
            );
            self.window.add(Sample { comm: Some(COMM), bytes: Some(25 << 20), ..wait });
        }
        let duration_ns = SECOND - self.random.i64(50_000..100_000);
        rows.push(&StepRow { start_ns, duration_ns, source: "optimizer", step, ..StepRow::default() });
        let time_ns = start_ns + duration_ns;
        for owner in
            ["weights", "gradients", "optimizer", "activations"].into_iter().filter(|_| step % 30 == 0)
        {
            let whole =
                SnapshotRow { allocated_bytes: 64 << 30, peak_bytes: 70 << 30, ..SnapshotRow::default() };
            let (owner, step, bytes) = (Some(owner), Some(step), 16 << 30);
            rows.push(&SnapshotRow {
                time_ns,
                reason: "step",
                allocator: "pytorch",
                owner,
                bytes,
                step,
                ..whole
            });
        }
        self.window.add_step(step);
        if self.window.closes_with_step_at(time_ns + SECOND / 100) {
            std::mem::replace(&mut self.window, Window::starting_at(time_ns)).close(time_ns, rows);
        }
        if step == WARM_AT_STEP {
            self.capture("warm_up", time_ns, rows);
        }
        self.step += 1;
    }

    fn capture(&mut self, reason: &str, time_ns: i64, rows: &mut Rows) {
        let start_ns = self.held.front().map(|&(_, _, start_ns, _)| start_ns);
        rows.push(&CaptureRow { time_ns, reason, start_ns, end_ns: Some(time_ns), ..CaptureRow::default() });
        for (index, step, start_ns, duration_ns) in self.held.drain(..) {
            let name = &self.plot.kernels[index].0;
            rows.push(&KernelRow {
                start_ns: Some(start_ns),
                duration_ns: Some(duration_ns),
                name,
                category: self.plot.categories[index].as_str(),
                device: Some(0),
                step: Some(step),
                ..KernelRow::default()
            });
        }
    }

    pub fn next_batch(&mut self, is_last: bool) -> anyhow::Result<Sealed> {
        let (mut rows, time_ns, plot) = (Rows::default(), now_ns(), self.plot);
        let progress_ns = plot.hang_ns().map_or(time_ns, |hang_ns| hang_ns.min(time_ns));
        while plot.started_ns + (self.step + 1) * SECOND <= progress_ns {
            self.run_step(&mut rows);
        }
        let (step, is_stalled) = (Some(self.step), time_ns - progress_ns >= plot.stall_ns);
        if is_stalled && !std::mem::replace(&mut self.has_stalled, true) {
            self.capture("stall", time_ns, &mut rows);
        }
        for (time_ns, (name, usual, spread)) in
            [time_ns - SECOND, time_ns].map(|at| METRICS.map(|one| (at, one))).concat()
        {
            let (device, value) =
                ((!name.starts_with("process")).then_some(0), usual + self.random.i64(0..spread));
            rows.push(&MetricRow { time_ns, device, name, value, step, ..MetricRow::default() });
        }
        if !(is_last || (self.is_culprit && progress_ns < time_ns)) {
            let (op, seq) = (Some("all_reduce"), Some(self.step * COLLECTIVES_A_STEP));
            let open =
                PendingRow { time_ns, kind: "collective", name: "all_reduce", op, seq, ..Default::default() };
            rows.push(&PendingRow { start_ns: Some(progress_ns), comm: Some(COMM), step, ..open });
        }
        let beat = HeartbeatRow { time_ns, progress_ns: Some(progress_ns), step, ..HeartbeatRow::default() };
        rows.push(&HeartbeatRow {
            monotonic_ns: Some(time_ns - plot.started_ns),
            stalled: Some(is_stalled),
            ..beat
        });
        if is_last {
            rows.push(&ProcessRow {
                time_ns,
                revision: 1,
                state: "exited",
                exit_code: Some(0),
                ..Default::default()
            });
        }
        let mut sealed = seal(rows, time_ns)?;
        sealed.batch.set_ending(if is_last { Ending::Exited } else { Ending::None });
        Ok(sealed)
    }
}
