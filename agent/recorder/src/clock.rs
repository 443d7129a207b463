//! Ticks, which are cheap to read, and their conversion to Unix time.
//!
//! A tick that has been converted once converts to the same time ever after, so spans nest and steps
//! abut across batches. Durations come from the monotonic clock, so a step of the wall clock leaves
//! them alone.

use serde::{Deserialize, Serialize};

use crate::sys::clock_ns;

const MAX_ANCHORS: usize = 256;
const ANCHOR_EVERY_NS: i64 = 1_000_000_000;
/// A smaller change between the wall and monotonic clocks is noise of reading them one by one.
const CLOCK_STEP_NS: u64 = 50_000;

pub fn wall_ns() -> i64 {
    clock_ns(libc::CLOCK_REALTIME)
}

pub fn monotonic_ns() -> i64 {
    clock_ns(libc::CLOCK_MONOTONIC)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ticker {
    #[default]
    Monotonic,
    Tsc,
}

impl Ticker {
    /// The time-stamp counter is used only where the kernel trusts it across cores.
    pub fn best() -> Self {
        let source = std::fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
        let trusted = cfg!(target_arch = "x86_64") && source.is_ok_and(|name| name.trim_ascii() == b"tsc");
        if trusted { Self::Tsc } else { Self::Monotonic }
    }

    #[inline]
    pub fn now(self) -> u64 {
        self.now_quickly().unwrap_or_else(Self::by_system_clock)
    }

    /// `None` if it would take a call.
    #[inline(always)]
    pub fn now_quickly(self) -> Option<u64> {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Tsc {
            // SAFETY: every x86-64 processor has the instruction.
            return Some(unsafe { std::arch::x86_64::_rdtsc() });
        }
        None
    }

    #[cold]
    fn by_system_clock() -> u64 {
        monotonic_ns() as u64
    }

    /// The tightest of a few readings, since any one may be interrupted.
    pub fn anchor(self) -> Anchor {
        let read = |_| {
            let (before, monotonic_ns, between, wall_ns, after) =
                (self.now(), monotonic_ns(), self.now(), wall_ns(), self.now());
            let anchor =
                Anchor { ticks: before.midpoint(between), monotonic_ns, offset_ns: wall_ns - monotonic_ns };
            (after.wrapping_sub(before), anchor)
        };
        (0..5).map(read).min_by_key(|&(width, _)| width).map(|(_, anchor)| anchor).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Anchor {
    pub ticks: u64,
    monotonic_ns: i64,
    /// Wall time less monotonic time, from here to the next anchor.
    offset_ns: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    pub wall_ns: i64,
    pub monotonic_ns: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Clock {
    pub ticker: Ticker,
    /// Each with the nanoseconds a tick from there on.
    earlier: Vec<(Anchor, f64)>,
    last: (Anchor, f64),
    /// Ticks up to here may have been converted.
    horizon: u64,
}

impl Anchor {
    fn rate_to(&self, later: &Self) -> f64 {
        (later.monotonic_ns - self.monotonic_ns) as f64 / (later.ticks - self.ticks) as f64
    }
}

impl Clock {
    pub fn starting_at(ticker: Ticker, first: Anchor) -> Self {
        Self { ticker, earlier: Vec::new(), last: (first, 1.0), horizon: first.ticks }
    }

    pub fn is_calibrated(&self) -> bool {
        !self.earlier.is_empty()
    }

    /// Prepares to convert ticks up to `now`.
    pub fn advance(&mut self, mut now: Anchor) {
        let (last, rate) = self.last;
        if now.ticks <= self.horizon {
            return;
        }
        let stepped = now.offset_ns.abs_diff(last.offset_ns) > CLOCK_STEP_NS;
        // Past the last anchor times are extrapolated, but no further than the rate was measured over.
        let measured_ns = self.earlier.first().map_or(0, |(first, _)| last.monotonic_ns - first.monotonic_ns);
        if stepped || now.monotonic_ns - last.monotonic_ns >= measured_ns.min(ANCHOR_EVERY_NS) {
            let pinned =
                Anchor { ticks: self.horizon, monotonic_ns: self.at(self.horizon).monotonic_ns, ..last };
            now.monotonic_ns = now.monotonic_ns.max(pinned.monotonic_ns);
            now.offset_ns = if stepped { now.offset_ns } else { last.offset_ns };
            if pinned.ticks > last.ticks {
                self.earlier.push((last, rate));
            }
            self.earlier.push((pinned, pinned.rate_to(&now)));
            self.last = (now, last.rate_to(&now));
            self.thin();
        }
        self.horizon = now.ticks;
    }

    /// Drops every other anchor of the older half. Only spans open for minutes notice, by microseconds.
    fn thin(&mut self) {
        if self.earlier.len() > MAX_ANCHORS {
            for at in 0..MAX_ANCHORS / 4 {
                self.earlier.remove(at + 1);
                self.earlier[at].1 = self.earlier[at].0.rate_to(&self.earlier[at + 1].0);
            }
        }
    }

    #[inline]
    pub fn at(&self, ticks: u64) -> Moment {
        let (anchor, rate) = match self.earlier.last() {
            _ if ticks >= self.last.0.ticks => &self.last,
            Some(recent) if ticks >= recent.0.ticks => recent,
            _ => {
                let after = self.earlier.partition_point(|(anchor, _)| anchor.ticks <= ticks);
                self.earlier.get(after.saturating_sub(1)).unwrap_or(&self.last)
            }
        };
        let since = (ticks.wrapping_sub(anchor.ticks) as i64 as f64 * rate) as i64;
        let monotonic_ns = anchor.monotonic_ns.saturating_add(since);
        Moment { wall_ns: monotonic_ns.saturating_add(anchor.offset_ns), monotonic_ns }
    }

    /// The start and the duration.
    #[inline]
    pub fn span(&self, start: u64, end: u64) -> (i64, i64) {
        let (start, end) = (self.at(start), self.at(end));
        (start.wall_ns, end.monotonic_ns.saturating_sub(start.monotonic_ns).max(0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Three ticks a nanosecond.
    fn anchor(true_ns: i64, noise_ns: i64, offset_ns: i64) -> Anchor {
        Anchor { ticks: 3 * true_ns as u64, monotonic_ns: true_ns + noise_ns, offset_ns }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn times_are_close_ordered_and_never_revised(reads in prop::collection::vec((5..2000i64, -50..50i64), 1..100)) {
            let (mut clock, mut now, mut given) = (Clock::starting_at(Ticker::Tsc, anchor(0, 0, 7)), 0, Vec::new());
            for (gap_ms, noise_ns) in reads {
                let events = [now + 1, now + gap_ms * 500_000, now + gap_ms * 1_000_000];
                now = events[2];
                clock.advance(anchor(now, noise_ns, 7 + noise_ns));
                given.extend(events.map(|true_ns| (true_ns, clock.at(3 * true_ns as u64).wall_ns)));
            }
            prop_assert!(given.is_sorted_by_key(|&(_, wall_ns)| wall_ns));
            for (true_ns, wall_ns) in given {
                prop_assert!(wall_ns.abs_diff(true_ns + 7) < 500);
                prop_assert!(clock.at(3 * true_ns as u64).wall_ns.abs_diff(wall_ns) <= 1);
            }
        }
    }

    #[test]
    fn a_step_of_the_wall_clock_changes_no_duration_and_anchors_stay_few() {
        const SECOND: i64 = 1_000_000_000;
        let mut clock = Clock::starting_at(Ticker::Tsc, anchor(0, 0, 0));
        (1..2000).for_each(|second| {
            clock.advance(anchor(second * SECOND, 0, if second < 1990 { 0 } else { -60 * SECOND }))
        });
        let (start_ns, duration_ns) = clock.span(3 * SECOND as u64, 3 * 1995 * SECOND as u64);
        assert!(start_ns.abs_diff(SECOND) <= 1 && duration_ns.abs_diff(1994 * SECOND) <= 1);
        assert!(clock.at(3 * 1995 * SECOND as u64).wall_ns.abs_diff(1935 * SECOND) <= 1);
        assert!(clock.earlier.len() <= MAX_ANCHORS);
    }
}
