//! What a thread knows of the interposed call that it is in.

use std::cell::Cell;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use crate::ring::record::UNKNOWN;

/// Far above any that a vendor reaches.
static NEXT_BLOCK: AtomicI64 = AtomicI64::new(1 << 52);
/// A thread takes correlations this many at a time.
const BLOCK: i64 = 1 << 16;

pub struct CallState {
    /// The vendor, or another interposer, may call a hook from within one.
    pub is_inside: Cell<bool>,
    /// The id that the vendor's profiling library has given the call.
    pub vendors_correlation: Cell<i64>,
    next: Cell<i64>,
}

impl CallState {
    pub(super) const fn new() -> Self {
        Self { is_inside: Cell::new(false), vendors_correlation: Cell::new(UNKNOWN), next: Cell::new(0) }
    }

    #[inline(always)]
    pub fn new_correlation(&self) -> i64 {
        let mut next = self.next.get();
        let taken = take_correlation(&mut next);
        self.next.set(next);
        taken
    }
}

/// `next` starts as 0.
#[inline(always)]
pub(super) fn take_correlation(next: &mut i64) -> i64 {
    let taken = if *next % BLOCK == 0 { NEXT_BLOCK.fetch_add(BLOCK, Relaxed) } else { *next };
    *next = taken + 1;
    taken
}

/// The same, unless the thread's block has run out.
#[inline(always)]
pub(super) fn take_reserved_correlation(next: &mut i64) -> Option<i64> {
    (*next % BLOCK != 0).then(|| take_correlation(next))
}
