//! Which ranks take longer than their equals, by more than chance and the spread among healthy ones.
//!
//! Values are by rank and step, in nanoseconds, with NaN for one that is missing.

use std::ops::Range;

use crate::stats::{deviation, jitter, median};

/// Persistence: this share of the steps must show at least a third of the typical excess.
const MIN_SHARE: f64 = 0.85;
const MIN_STANDARD_ERRORS: f64 = 6.0;
/// More, for a stretch that was picked for being slow.
const MIN_STANDARD_ERRORS_IN_A_STRETCH: f64 = 8.0;
const MIN_DEVIATIONS_AMONG_RANKS: f64 = 5.0;
const MIN_SPIKES: usize = 5;

pub struct Rules {
    /// The smallest excess that matters.
    pub floor: f64,
    pub floor_in_a_stretch: f64,
    /// What the slow steps must add up to, if they are not all of them or the latest.
    pub floor_in_all: f64,
    pub floor_of_a_spike: f64,
    pub max_chance_of_spikes: f64,
    pub min_steps: usize,
    pub min_stretch: usize,
    /// Noise lasts for a while, so more steps than this are no more proof.
    pub max_independent: usize,
}

#[derive(Clone, Debug)]
pub struct Excess {
    pub row: usize,
    pub columns: Range<usize>,
    /// In a slow step.
    pub typical: f64,
    /// The slow ones among `columns`.
    pub slow: Vec<usize>,
    pub is_intermittent: bool,
}

/// For each value, the lower median of the other ranks' in that step.
pub fn of_the_others(values: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let middles: Vec<_> = (0..values.first().map_or(0, Vec::len))
        .map(|column| {
            let mut known: Vec<_> =
                values.iter().map(|row| row[column]).filter(|value| !value.is_nan()).collect();
            known.len().checked_sub(2).map_or([f64::NAN; 2], |spare| {
                let (_, &mut low, above) = known.select_nth_unstable_by(spare / 2, f64::total_cmp);
                [low, above.iter().copied().fold(f64::MAX, f64::min)]
            })
        })
        .collect();
    let row = |row: &Vec<f64>| {
        row.iter().zip(&middles).map(|(&value, &[low, high])| if value <= low { high } else { low }).collect()
    };
    values.iter().map(row).collect()
}

/// The columns with the most values above `bar`, less half as many again for each below it.
fn slowest_stretch(excess: &[f64], bar: f64) -> Range<usize> {
    let (mut best, mut best_score, mut from, mut score) = (0..0, 0, 0, 0);
    for (at, &value) in excess.iter().enumerate().filter(|(_, value)| !value.is_nan()) {
        if score <= 0 {
            (from, score) = (at, 0);
        }
        score += if value > bar { 2 } else { -3 };
        if score > best_score {
            (best, best_score) = (from..at + 1, score);
        }
    }
    best
}

struct Judge<'a> {
    rules: &'a Rules,
    noise: f64,
    floor: f64,
}

impl Judge<'_> {
    fn lasting(&self, row: usize, excess: &[f64], columns: Range<usize>) -> Option<Excess> {
        let known = |columns: Range<usize>| columns.filter(|&at| !excess[at].is_nan()).count();
        let (count, typical) = (known(columns.clone()), median(excess[columns.clone()].iter().copied())?);
        let slow: Vec<_> = columns.clone().filter(|&at| excess[at] > typical / 3.0).collect();
        let (min_count, standard_errors, floor) = match 5 * count >= 4 * known(0..excess.len()) {
            true => (self.rules.min_steps, MIN_STANDARD_ERRORS, self.floor),
            false => (
                self.rules.min_stretch,
                MIN_STANDARD_ERRORS_IN_A_STRETCH,
                self.floor.max(self.rules.floor_in_a_stretch),
            ),
        };
        let matters =
            known(columns.end..excess.len()) <= 1 || typical * count as f64 >= self.rules.floor_in_all;
        let bar =
            floor.max(standard_errors * self.noise / (count.min(self.rules.max_independent) as f64).sqrt());
        (count >= min_count && typical >= bar && matters && slow.len() as f64 >= MIN_SHARE * count as f64)
            .then_some(Excess { row, columns, typical, slow, is_intermittent: false })
    }

    /// Slow now and then, and nearly alone in that.
    fn intermittent(&self, row: usize, excess: &[f64], spikes: &[Vec<usize>]) -> Option<Excess> {
        let (own, all) = (&spikes[row], spikes.iter().map(Vec::len).sum::<usize>());
        let next = spikes
            .iter()
            .enumerate()
            .filter(|&(other, _)| other != row)
            .map(|(_, spikes)| spikes.len())
            .max()?;
        if own.len() < MIN_SPIKES.max(4 * next) {
            return None;
        }
        // A bound on any one rank getting so many, were they spread by chance.
        let (count, ranks) = (own.len() as f64, spikes.len() as f64);
        let log_ways: f64 = (0..own.len()).map(|at| ((all - at) as f64 / (at + 1) as f64).ln()).sum();
        let chance = (log_ways - (count - 1.0) * ranks.ln()).exp();
        let total: f64 = own.iter().map(|&at| excess[at]).sum();
        (chance <= self.rules.max_chance_of_spikes && total >= self.floor * excess.len() as f64).then(|| {
            Excess {
                row,
                columns: own[0]..own[own.len() - 1] + 1,
                typical: total / count,
                slow: own.clone(),
                is_intermittent: true,
            }
        })
    }
}

/// `excess` is each rank's time over its equals'.
pub fn find(excess: &[Vec<f64>], rules: &Rules) -> Vec<Excess> {
    let levels: Vec<_> = excess.iter().map(|row| median(row.iter().copied()).unwrap_or(f64::NAN)).collect();
    let spread = deviation(&levels).filter(|_| excess.len() >= 5).unwrap_or(0.0);
    let noise = jitter(excess.iter().map(Vec::as_slice)).unwrap_or(0.0);
    let judge = Judge { rules, noise, floor: rules.floor.max(MIN_DEVIATIONS_AMONG_RANKS * spread) };
    // By what ranks have over the others, not under: one rank's spikes in every other step would
    // otherwise pass for everyone's noise.
    let jitter_above = |row: &Vec<f64>| {
        jitter([&row.iter().map(|&value| if value < 0.0 { 0.0 } else { value }).collect::<Vec<_>>()[..]])
    };
    let bar =
        rules.floor_of_a_spike.max(12.0 * median(excess.iter().filter_map(jitter_above)).unwrap_or(0.0));
    let spikes: Vec<Vec<_>> =
        excess.iter().map(|row| (0..row.len()).filter(|&at| row[at] > bar).collect()).collect();
    let judge_row = |(row, own): (usize, &Vec<f64>)| {
        let stretch = slowest_stretch(own, (judge.floor / 2.0).max(noise));
        (judge.lasting(row, own, stretch))
            .or_else(|| judge.lasting(row, own, 0..own.len()))
            .or_else(|| judge.intermittent(row, own, &spikes))
    };
    excess.iter().enumerate().filter_map(judge_row).collect()
}
