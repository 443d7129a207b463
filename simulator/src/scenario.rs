//! A job's shape, how well it is recorded, and what is wrong with it.

use std::ops::Range;

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// Its compute takes this many times as long.
    SlowDevice(f64),
    /// So does that of all its tensor group.
    SlowNode(f64),
    /// These add a share of a step's compute.
    SlowHost(f64),
    SlowData(f64),
    /// In every third step.
    Gc(f64),
    /// Transfers that leave its node take this many times as long.
    SlowLink(f64),
    NeverArrives,
    Killed,
    WrongType,
    /// These two are no machine's fault.
    LongLastStage(f64),
    UnevenBatches(f64),
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub tensor: usize,
    pub data: usize,
    pub pipeline: usize,
    pub micro_batches: usize,
    /// Gradients are reduced in this many parts, each beside the rest of the last backward pass.
    pub buckets: usize,
    pub steps: usize,
    /// Standard deviations: of each kernel's time, and of each device's lasting speed.
    pub noise: f64,
    pub spread: f64,
    pub max_skew_ns: i64,
    /// The share of records that an eighth of the ranks lose.
    pub loss: f64,
    pub has_numbers: bool,
    /// Kernels are timed in these steps.
    pub timed_steps: Range<usize>,
    pub summaries_only: bool,
    /// The host waits for its device once in so many steps, and races through the others.
    pub syncs_every: i64,
    pub fault: Fault,
    pub victim: usize,
    pub from_step: usize,
}

pub fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
}

impl Fault {
    pub fn label(self) -> String {
        format!("{self:?}").split('(').next().unwrap_or_default().into()
    }

    pub fn stops_the_job(self) -> bool {
        matches!(self, Self::NeverArrives | Self::Killed | Self::WrongType)
    }
}

impl Scenario {
    pub fn healthy(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let pick = |rng: &mut Rng, sizes: &[usize]| sizes[rng.usize(..sizes.len())];
        let (tensor, data, pipeline) = match seed % 50 {
            7 => (8, 32, 4),
            23 => (4, 32, 2),
            _ => {
                (pick(&mut rng, &[1, 1, 2, 4]), pick(&mut rng, &[3, 4, 4, 8]), pick(&mut rng, &[1, 1, 2, 4]))
            }
        };
        Self {
            seed,
            tensor,
            data,
            pipeline,
            micro_batches: if pipeline > 1 { pipeline.max(3) } else { rng.usize(1..3) },
            buckets: 1,
            steps: if tensor * data * pipeline > 200 { 24 } else { rng.usize(24..60) },
            noise: 0.005 + 0.045 * rng.f64(),
            spread: 0.015 * rng.f64(),
            max_skew_ns: [0, 1_000_000, 200_000_000, 30_000_000_000][rng.usize(..4)],
            loss: [0.0, 0.0, 0.002, 0.02][rng.usize(..4)],
            has_numbers: rng.u8(..4) > 0,
            timed_steps: 0..usize::MAX,
            summaries_only: false,
            syncs_every: 1,
            fault: Fault::None,
            victim: rng.usize(..tensor * data * pipeline),
            from_step: 0,
        }
    }

    /// A third are healthy.
    pub fn numbered(seed: u64) -> Self {
        let (mut scenario, mut rng) = (Self::healthy(seed), Rng::with_seed(!seed));
        let size = rng.f64();
        scenario.fault = match seed / 3 % 12 {
            _ if seed.is_multiple_of(3) => Fault::None,
            0 | 1 => Fault::SlowDevice(1.15 + size * size),
            2 => Fault::SlowNode(1.15 + size),
            3 => Fault::SlowHost(0.25 + size),
            4 => Fault::SlowData(0.25 + size),
            5 => Fault::Gc(1.0 + size),
            6 => Fault::SlowLink(4.0 + 6.0 * size),
            7 => Fault::NeverArrives,
            8 => Fault::Killed,
            9 => Fault::WrongType,
            10 => Fault::LongLastStage(1.4 + size),
            _ => Fault::UnevenBatches(0.25 + 0.2 * size),
        };
        match scenario.fault {
            Fault::SlowDevice(_) | Fault::SlowHost(_) | Fault::SlowData(_) if rng.bool() => {
                scenario.from_step = scenario.steps / 2
            }
            // It takes two groups to tell which member is slow, and two stages for one to be longer.
            Fault::SlowLink(_) | Fault::LongLastStage(_) if scenario.pipeline == 1 => {
                (scenario.pipeline, scenario.micro_batches) = (2, 4)
            }
            // Only numbered operations tell a hang's groups apart.
            fault if fault.stops_the_job() => {
                (scenario.from_step, scenario.has_numbers) = (scenario.steps - 1, true)
            }
            _ => {}
        }
        scenario
    }

    /// Half of them reduce in many buckets, where a small lag is waited for many times over.
    pub fn without_kernels(self) -> Self {
        Self { timed_steps: 0..0, buckets: if self.seed % 4 < 2 { 1 } else { 24 }, ..self }
    }

    pub fn ranks(&self) -> usize {
        self.tensor * self.data * self.pipeline
    }

    pub fn stage(&self, rank: usize) -> usize {
        rank / (self.tensor * self.data)
    }

    pub fn replica(&self, rank: usize) -> usize {
        rank / self.tensor % self.data
    }

    pub fn is_culprit(&self, rank: usize) -> bool {
        match self.fault {
            Fault::None | Fault::LongLastStage(_) | Fault::UnevenBatches(_) => false,
            Fault::SlowNode(_) => rank / self.tensor == self.victim / self.tensor,
            _ => rank == self.victim,
        }
    }
}
