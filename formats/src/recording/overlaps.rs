//! Finds kernels whose duration cannot be true: they outlast the next kernel of their stream.

use foldhash::{HashMap, HashSet};
use gputrace_schema::KernelRow;

/// Real kernels of one stream overlap by a few microseconds.
const TOLERANCE_NS: i64 = 100_000;
/// Files hold a stream roughly in order, so this many at a time are sorted and checked.
const BLOCK: usize = 16 << 10;

type Lane = (Option<i32>, i64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Run {
    start_ns: i64,
    end_ns: i64,
    correlation: Option<i64>,
}

#[derive(Default)]
pub struct Overlaps {
    lanes: HashMap<Lane, Vec<Run>>,
    impossible: HashSet<(Lane, i64, i64)>,
}

fn check(lane: Lane, runs: &mut [Run], impossible: &mut HashSet<(Lane, i64, i64)>) {
    runs.sort_unstable();
    for (run, next) in runs.iter().zip(runs.iter().skip(1)) {
        // The branches of a graph run side by side, and may all be given its stream.
        let is_one_launch = run.correlation.is_some() && run.correlation == next.correlation;
        if run.end_ns - TOLERANCE_NS > next.end_ns && !is_one_launch {
            impossible.insert((lane, run.start_ns, run.end_ns));
        }
    }
}

impl Overlaps {
    pub fn add(&mut self, kernel: &KernelRow<'_>, (start_ns, end_ns): (i64, i64)) {
        let Some(stream) = kernel.stream else { return };
        let runs = self.lanes.entry((kernel.device, stream)).or_default();
        runs.push(Run { start_ns, end_ns, correlation: kernel.correlation });
        if runs.len() >= BLOCK {
            check((kernel.device, stream), runs, &mut self.impossible);
            runs.drain(..BLOCK - BLOCK / 8);
        }
    }

    /// Once, before any is looked up.
    pub fn check_the_rest(&mut self) {
        for (lane, mut runs) in self.lanes.drain() {
            check(lane, &mut runs, &mut self.impossible);
        }
    }

    pub fn is_impossible(
        &self,
        device: Option<i32>,
        stream: Option<i64>,
        (start_ns, end_ns): (i64, i64),
    ) -> bool {
        stream.is_some_and(|stream| self.impossible.contains(&((device, stream), start_ns, end_ns)))
    }
}
