//! Compares one class of equals, step by step.

use super::suspects::Suspect;
use crate::job::Doing;
use crate::outliers::{self, Excess, Rules, of_the_others};
use crate::periods::{Period, Periods};
use crate::stats::{median, mode, quantile};

/// Healthy devices of one model differ by a few percent.
pub const MIN_COMPUTE_EXCESS: f64 = 0.08;
const MIN_COMPUTE_EXCESS_IN_FEW_STEPS: f64 = 0.25;
/// These are shares of a step.
pub const MIN_COST: f64 = 0.015;
pub const MIN_HOST_EXCESS: f64 = 0.05;
/// Ranks with no device share cores, and the scheduler favours some for a while.
const MIN_EXCESS_ON_CORES: f64 = 0.10;
const MIN_EXCESS_ON_CORES_NS: f64 = 10e6;

pub struct Comparison<'a> {
    pub periods: &'a Periods,
    pub ranks: &'a [usize],
    steps: Vec<i32>,
    pub rows: Vec<Vec<Option<&'a Period>>>,
    pub length: f64,
    is_untimed: bool,
}

pub type Values = Vec<Vec<f64>>;

pub fn combine(one: &Values, other: &Values, join: impl Fn(f64, f64) -> f64) -> Values {
    one.iter()
        .zip(other)
        .map(|(one, other)| one.iter().zip(other).map(|(&one, &other)| join(one, other)).collect())
        .collect()
}

pub fn over_the_others(values: &Values) -> Values {
    combine(values, &of_the_others(values), |own, usual| own - usual)
}

impl<'a> Comparison<'a> {
    pub fn of(periods: &'a Periods, ranks: &'a [usize], is_untimed: bool) -> Option<Self> {
        let (steps, rows) = periods.table(ranks, is_untimed);
        let length = median(rows.iter().take(16).flatten().flatten().map(|period| period.length.into()))?;
        (ranks.len() > 1).then_some(Self { periods, ranks, steps, rows, length, is_untimed })
    }

    /// `value` is told the row and the column.
    fn values(&self, value: impl Fn((usize, usize), &Period) -> Option<f32>) -> Values {
        let cell = |row: usize, column: usize| {
            self.rows[row][column].and_then(|period| value((row, column), period))
        };
        let row = |row: usize| {
            (0..self.steps.len()).map(|column| cell(row, column).map_or(f64::NAN, f64::from)).collect()
        };
        (0..self.rows.len()).map(row).collect()
    }

    pub fn rules(&self, floor: f64) -> Rules {
        Rules {
            floor,
            floor_in_a_stretch: floor,
            floor_in_all: 0.01 * self.length * self.steps.len() as f64,
            floor_of_a_spike: (2.0 * floor).max(0.2 * self.length),
            max_chance_of_spikes: 1e-3,
            min_steps: 3,
            // A window averages many steps.
            min_stretch: if self.periods.from_summaries { 4 } else { 10 },
            max_independent: 100,
        }
    }

    pub fn rules_on_cores(&self) -> Rules {
        let rules = self.rules((MIN_EXCESS_ON_CORES * self.length).max(MIN_EXCESS_ON_CORES_NS));
        Rules {
            floor_in_a_stretch: 2.0 * rules.floor,
            max_chance_of_spikes: 1e-5,
            min_steps: 4,
            min_stretch: rules.min_stretch * 3 / 2,
            max_independent: 30,
            ..rules
        }
    }

    pub fn suspect(&self, excess: &Excess, cause: &'static str, usual: f64) -> Suspect {
        let (row, columns) = (&self.rows[excess.row], excess.columns.clone());
        Suspect {
            rank: self.ranks[excess.row],
            cause,
            steps: self.steps[columns.start]..=self.steps[columns.end - 1],
            since_ns: row[columns.clone()].iter().flatten().next().map_or(0, |period| period.start_ns),
            is_from_the_start: columns.start <= 2,
            excess: excess.typical,
            usual,
            step_length: median(excess.slow.iter().filter_map(|&at| Some(row[at]?.length.into())))
                .unwrap_or(self.length),
            slow_share: if excess.is_intermittent {
                excess.slow.len() as f64 / columns.len() as f64
            } else {
                1.0
            },
            is_intermittent: excess.is_intermittent,
            equals: self.ranks.len() - 1,
            from_summaries: self.periods.from_summaries,
            is_untimed: self.is_untimed,
        }
    }

    /// The same kernels, taking longer. More or larger kernels are no fault of the device.
    pub fn slow_devices(&self) -> Vec<Suspect> {
        let has_work = |period: &Period| period.expected > 0.0;
        let compute = self.values(|_, period| has_work(period).then_some(period.compute));
        let expected = self.values(|_, period| has_work(period).then_some(period.expected));
        let usual_pace = of_the_others(&combine(&compute, &expected, |compute, expected| compute / expected));
        let usual = combine(&expected, &usual_pace, |expected, pace| expected * pace);
        let excess = combine(&compute, &usual, |compute, usual| compute - usual);
        let Some(typical) = median(usual.iter().take(16).flatten().copied()) else { return Vec::new() };
        let has_few_steps = self.steps.len() < 3;
        let share = if has_few_steps { MIN_COMPUTE_EXCESS_IN_FEW_STEPS } else { MIN_COMPUTE_EXCESS };
        let rules = self.rules((share * typical).max(MIN_COST * self.length));
        let rules = Rules { min_steps: if has_few_steps { 1 } else { rules.min_steps }, ..rules };
        let (found, usual_work) = (outliers::find(&excess, &rules), of_the_others(&expected));
        let level = |row: usize| median(excess[row].iter().copied()).unwrap_or(0.0).abs();
        let is_proven = |slow: &&Excess| {
            // Kernels whose grid does not grow with their work would make more work look like less speed.
            let more_work =
                median(slow.slow.iter().map(|&at| expected[slow.row][at] - usual_work[slow.row][at]))
                    .unwrap_or(0.0);
            let mut others = (0..self.ranks.len()).filter(|&row| found.iter().all(|slow| slow.row != row));
            let stands_out =
                || others.clone().count() >= 2 && others.all(|row| level(row) < slow.typical / 4.0);
            slow.typical > 2.0 * more_work && (!has_few_steps || { stands_out }())
        };
        let usual_of =
            |slow: &Excess| median(slow.slow.iter().map(|&at| usual[slow.row][at])).unwrap_or(typical);
        found.iter().filter(is_proven).map(|slow| self.suspect(slow, "compute", usual_of(slow))).collect()
    }

    /// Gives each rank's excess in a part of its steps, leaving out those in which it lost records: the wait in
    /// such an operation would look like the rank's own time.
    pub fn excess_in_whole_steps(&self) -> impl Fn(&dyn Fn(&Period) -> f32) -> Values {
        let counts =
            |column: usize| self.rows.iter().filter_map(move |row| Some(f64::from(row[column]?.operations)));
        let whole: Vec<_> = (0..self.steps.len())
            .map(|column| quantile(counts(column).map(|count| -count), 0.25).map_or(0.0, |count| -count))
            .collect();
        // A rank that nearly always has fewer is in fewer groups, and has lost nothing.
        let habit = |row: &Vec<Option<&Period>>| {
            let counts = || row.iter().flatten().map(|period| period.operations);
            mode(counts()).filter(|&usual| {
                10 * counts().filter(|&count| count == usual).count() >= 9 * counts().count()
            })
        };
        let habits: Vec<_> = self.rows.iter().map(habit).collect();
        let is_whole = move |(row, column): (usize, usize), period: &Period| {
            f64::from(period.operations) >= whole[column] || habits[row] == Some(period.operations)
        };
        move |part| {
            over_the_others(&self.values(|place, period| is_whole(place, period).then(|| part(period))))
        }
    }

    /// Among few ranks, one is soon the slowest several times running by chance.
    pub fn outliers(&self, excess: &Values, rules: Rules) -> Vec<Excess> {
        let min_steps = rules.min_steps.max(8usize.saturating_sub(self.ranks.len() + 1));
        outliers::find(excess, &Rules { min_steps, ..rules })
    }

    /// More time in which the rank neither computes nor waits for peers.
    pub fn slow_hosts(&self) -> Vec<Suspect> {
        let excess_in = self.excess_in_whole_steps();
        // A faster device idles more under the same host, and lost kernels leave idle time too.
        let (idle, own) = (excess_in(&Period::idle), excess_in(&|period| period.idle() + period.compute));
        let excess = combine(&idle, &own, |idle, own| if own < idle { own } else { idle });
        let rules = if self.periods.has_compute() {
            self.rules(MIN_HOST_EXCESS * self.length)
        } else {
            self.rules_on_cores()
        };
        let found = self.outliers(&excess, rules);
        let causes = if found.is_empty() { Vec::new() } else { excess_by_cause(&excess_in) };
        let describe = |slow: &Excess| {
            let cause = named_cause(&causes, slow, total(&excess, slow)).unwrap_or("host");
            self.suspect(slow, cause, self.usual_idle(&idle, slow))
        };
        found.iter().map(describe).collect()
    }

    pub fn usual_idle(&self, excess: &Values, slow: &Excess) -> f64 {
        let usual = |&at: &usize| Some(f64::from(self.rows[slow.row][at]?.idle()) - excess[slow.row][at]);
        median(slow.slow.iter().filter_map(usual)).unwrap_or(0.0)
    }
}

pub fn total(values: &Values, slow: &Excess) -> f64 {
    slow.slow.iter().map(|&at| values[slow.row][at]).sum()
}

pub fn excess_by_cause(
    excess_in: &impl Fn(&dyn Fn(&Period) -> f32) -> Values,
) -> Vec<(&'static str, Values)> {
    let causes = Doing::ALL[..Doing::CAUSES].iter();
    causes.map(|&(doing, name)| (name, excess_in(&|period| period.spent(doing)))).collect()
}

/// The first whose ranges cover half of the `excess`.
pub fn named_cause(causes: &[(&'static str, Values)], slow: &Excess, excess: f64) -> Option<&'static str> {
    causes.iter().find(|(_, part)| total(part, slow) >= excess / 2.0).map(|&(cause, _)| cause)
}
