//! What one rank does in one step: a 1F1B pipeline schedule, with gradients reduced beside the last backward pass.

use fastrand::Rng;

use crate::scenario::{Fault, Scenario, normal};

const FORWARD_NS: f64 = 60e6;
const BACKWARD_NS: f64 = 120e6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Group {
    Tensor,
    Data,
    Pipeline,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub group: Group,
    pub op: &'static str,
    pub peer: Option<usize>,
    pub dtype: &'static str,
}

#[derive(Clone, Copy)]
pub enum Action {
    Compute(&'static str, f64),
    /// A `kind` of `ranges`, or none for time that no range covers.
    Host(Option<&'static str>, f64),
    Begin(Call),
    /// For the operation that was begun last and is still open.
    Wait,
    Stop,
}

impl Group {
    pub const ALL: [Self; 3] = [Self::Tensor, Self::Data, Self::Pipeline];

    /// The first member, the distance between members, and their number.
    pub fn of(self, scenario: &Scenario, rank: usize) -> (usize, usize, usize) {
        let (stride, size) = match self {
            Self::Tensor => (1, scenario.tensor),
            Self::Data => (scenario.tensor, scenario.data),
            Self::Pipeline => (scenario.tensor * scenario.data, scenario.pipeline),
        };
        (rank - rank / stride % size * stride, stride, size)
    }

    pub fn transfer_ns(self, scenario: &Scenario) -> f64 {
        if self == Self::Data { 40e6 / scenario.buckets as f64 } else { 3e6 }
    }
}

struct Step<'a> {
    scenario: &'a Scenario,
    rank: usize,
    number: usize,
    is_faulty: bool,
    rng: &'a mut Rng,
    actions: Vec<Action>,
}

impl Step<'_> {
    fn compute(&mut self, name: &'static str, time_ns: f64) {
        let Scenario { seed, spread, noise, fault, .. } = *self.scenario;
        let device = 1.0 + spread * normal(&mut Rng::with_seed(seed << 20 | self.rank as u64));
        let slow = match fault {
            Fault::SlowDevice(factor) | Fault::SlowNode(factor) if self.is_faulty => factor,
            Fault::LongLastStage(factor) if self.scenario.stage(self.rank) + 1 == self.scenario.pipeline => {
                factor
            }
            _ => 1.0,
        };
        self.actions.push(Action::Compute(name, time_ns * device * slow * (noise * normal(self.rng)).exp()));
    }

    fn begin(&mut self, group: Group, op: &'static str, peer: Option<usize>) {
        let is_wrong = self.is_faulty && self.scenario.fault == Fault::WrongType && group == Group::Data;
        self.actions.push(Action::Begin(Call {
            group,
            op,
            peer,
            dtype: if is_wrong { "float16" } else { "bfloat16" },
        }));
    }

    fn pass(&mut self, name: &'static str, time_ns: f64, micro_batch: usize, reduces: bool) {
        let length = match self.scenario.fault {
            Fault::UnevenBatches(deviation) => {
                let batch = (self.number * 64 + micro_batch) * 1024 + self.scenario.replica(self.rank);
                (deviation * normal(&mut Rng::with_seed(self.scenario.seed << 40 | batch as u64))).exp()
            }
            _ => 1.0,
        };
        if reduces {
            for _ in 0..self.scenario.buckets {
                self.compute(name, time_ns * length * 0.8 / self.scenario.buckets as f64);
                self.begin(Group::Data, "all_reduce", None);
            }
            self.compute("embedding_backward", time_ns * length * 0.2);
        } else {
            self.compute(name, time_ns * length);
        }
        if self.scenario.tensor > 1 {
            self.begin(Group::Tensor, "all_reduce", None);
            self.actions.push(Action::Wait);
        }
    }

    /// With the stage before (-1) or after (1), if there is one.
    fn exchange(&mut self, side: isize, ops: &[&'static str]) {
        let (_, stride, stages) = Group::Pipeline.of(self.scenario, self.rank);
        if self.scenario.stage(self.rank).checked_add_signed(side).is_some_and(|stage| stage < stages) {
            let peer = self.rank.wrapping_add_signed(side * stride as isize);
            ops.iter().for_each(|op| self.begin(Group::Pipeline, op, Some(peer)));
            self.actions.extend(ops.iter().map(|_| Action::Wait));
        }
    }

    fn delays(&mut self) {
        let compute_ns = (FORWARD_NS + BACKWARD_NS) * self.scenario.micro_batches as f64;
        let loading_ns = 2e6 * (0.5 * normal(self.rng)).exp();
        self.actions.push(Action::Host(Some("data"), loading_ns));
        // Any host stumbles now and then.
        self.actions.extend(
            (self.rng.f64() < 0.05 / self.scenario.ranks() as f64).then_some(Action::Host(None, compute_ns)),
        );
        self.actions.extend(match self.scenario.fault {
            _ if !self.is_faulty => None,
            Fault::SlowHost(share) => Some(Action::Host(None, share * compute_ns)),
            Fault::SlowData(share) => Some(Action::Host(Some("data"), share * compute_ns)),
            Fault::Gc(share) if self.number.is_multiple_of(3) => {
                Some(Action::Host(Some("gc"), share * compute_ns))
            }
            _ => None,
        });
    }

    fn schedule(&mut self) {
        let count = self.scenario.micro_batches;
        let warm_up = (self.scenario.pipeline - self.scenario.stage(self.rank) - 1).min(count);
        for batch in 0..warm_up {
            self.exchange(-1, &["recv"]);
            self.pass("forward", FORWARD_NS, batch, false);
            self.exchange(1, &["send"]);
        }
        self.exchange(-1, if warm_up < count { &["recv"] } else { &[] });
        for batch in 0..count {
            let is_steady = batch + warm_up < count;
            if is_steady {
                self.pass("forward", FORWARD_NS, batch + warm_up, false);
            }
            self.exchange(1, if is_steady { &["send", "recv"] } else { &["recv"] });
            // Here no stage has time to spare, so a delay is a fault.
            if batch == 0 {
                self.delays();
            }
            if self.is_faulty && matches!(self.scenario.fault, Fault::NeverArrives | Fault::Killed) {
                self.actions.push(Action::Stop);
            }
            self.pass("backward", BACKWARD_NS, batch, batch + 1 == count);
            self.exchange(-1, if batch + warm_up + 1 < count { &["send", "recv"] } else { &["send"] });
        }
        self.actions.extend((0..self.scenario.buckets).map(|_| Action::Wait));
        self.compute("optimizer", 15e6);
    }
}

pub fn step(scenario: &Scenario, rank: usize, number: usize, rng: &mut Rng) -> Vec<Action> {
    let is_faulty = scenario.is_culprit(rank) && number >= scenario.from_step;
    let mut step = Step { scenario, rank, number, is_faulty, rng, actions: Vec::new() };
    step.schedule();
    step.actions
}
