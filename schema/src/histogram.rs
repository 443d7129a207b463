//! A sparse histogram of durations, with eight buckets an octave.

use serde::{Deserialize, Serialize};

const SUB_BITS: u32 = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Histogram {
    /// `(bucket, count)`, sorted.
    buckets: Vec<(u16, u64)>,
}

fn bucket_of(value: u64) -> u16 {
    let shift = value.checked_ilog2().unwrap_or(0).saturating_sub(SUB_BITS);
    ((shift << SUB_BITS) + (value >> shift) as u32) as u16
}

fn middle_of(bucket: u16) -> u64 {
    let shift = (u32::from(bucket) >> SUB_BITS).saturating_sub(1);
    let low = u64::from(u32::from(bucket) - (shift << SUB_BITS)).wrapping_shl(shift);
    low.saturating_add(1u64.wrapping_shl(shift) / 2)
}

impl Histogram {
    pub fn add(&mut self, value: u64) {
        let bucket = bucket_of(value);
        match self.buckets.binary_search_by_key(&bucket, |&(bucket, _)| bucket) {
            Ok(at) => self.buckets[at].1 += 1,
            Err(at) => self.buckets.insert(at, (bucket, 1)),
        }
    }

    /// The nearest-rank percentile, within 1/16 of its true value.
    pub fn percentile(&self, percent: u64) -> Option<u64> {
        let total: u64 = self.buckets.iter().map(|&(_, count)| count).sum();
        let wanted = (total * percent).div_ceil(100);
        let mut seen = 0;
        let (bucket, _) = self.buckets.iter().find(|&&(_, count)| {
            seen += count;
            seen >= wanted
        })?;
        Some(middle_of(*bucket))
    }
}
