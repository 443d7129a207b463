//! How long the shipping thread sleeps between looks at the ring. Each waking costs as much as many events.

use std::time::Duration;

pub const SHORTEST: Duration = Duration::from_millis(2);
/// At a million events a second, the usual ring lasts 100 ms.
const LONGEST: Duration = Duration::from_millis(15);
const FILL_PER_NAP: f32 = 0.04;

/// `gain` is the share of the ring that filled during the last nap. A nap at most doubles, since a lull may be brief.
pub fn next_nap(last: Duration, gain: f32) -> Duration {
    last.mul_f32(FILL_PER_NAP / gain.max(FILL_PER_NAP / 2.0)).clamp(SHORTEST, LONGEST)
}

#[test]
fn naps_follow_the_rate_at_which_the_ring_fills() {
    let naps = |first: Duration, ring_lasts_ms: f32| {
        let next = |nap: &Duration| Some(next_nap(*nap, nap.as_secs_f32() * 1e3 / ring_lasts_ms));
        let naps = std::iter::successors(Some(first), next).skip(1).take(4);
        Vec::from_iter(naps.map(|nap| (nap.as_secs_f32() * 1e3).round()))
    };
    assert_eq!(naps(SHORTEST, f32::INFINITY), [4.0, 8.0, 15.0, 15.0]);
    assert_eq!(naps(LONGEST, 1000.0), [15.0; 4]);
    assert_eq!(naps(LONGEST, 100.0), [4.0; 4]);
    assert_eq!(naps(LONGEST, 20.0), [2.0; 4]);
}
