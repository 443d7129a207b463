//! The split of a device's time: how much of it each class of work covers, overlaps counted once.

use std::collections::{BTreeMap, VecDeque};

use crate::classify::Category;

/// Disjoint intervals remembered per class. Work that arrives later than this many others is still
/// counted, but its overlap with them is not seen.
const REMEMBERED: usize = 8192;

#[derive(Default)]
struct IntervalSet(VecDeque<(i64, i64)>);

impl IntervalSet {
    /// Adds an interval and returns how much of it was not covered before. A damaged ring may give any times.
    fn add(&mut self, mut start: i64, mut end: i64) -> i64 {
        if end <= start {
            return 0;
        }
        let first = match self.0.back() {
            Some(&(_, last_end)) if last_end >= start => self.0.partition_point(|&(_, end)| end < start),
            _ => self.0.len(),
        };
        let mut covered = 0;
        while let Some(&(other_start, other_end)) = self.0.get(first).filter(|other| other.0 <= end) {
            covered += other_end.abs_diff(other_start);
            (start, end) = (start.min(other_start), end.max(other_end));
            self.0.remove(first);
        }
        self.0.insert(first, (start, end));
        if self.0.len() >= REMEMBERED {
            self.0.pop_front();
        }
        (end.abs_diff(start) - covered).try_into().unwrap_or(i64::MAX)
    }
}

pub(crate) const CLASSES: [&str; 4] = ["compute", "communication", "kernel", "busy"];

/// Recent device activity. It outlives a window, since overlaps cross the edge between two.
#[derive(Default)]
pub struct DeviceTime(BTreeMap<i32, [IntervalSet; CLASSES.len()]>);

impl DeviceTime {
    /// Adds a kernel, or with no category a copy. Returns the newly covered time of each class.
    pub(crate) fn add(&mut self, device: i32, category: Option<Category>, start: i64, end: i64) -> [i64; 4] {
        let member = [
            category == Some(Category::Compute),
            category == Some(Category::Communication),
            category.is_some(),
            true,
        ];
        let sets = self.0.entry(device).or_default();
        std::array::from_fn(|class| if member[class] { sets[class].add(start, end) } else { 0 })
    }
}
