//! What several analyses need to know of a job, worked out once.

use crate::clocks::Clocks;
use crate::equals::Equals;
use crate::groups::{GroupTime, group_times};
use crate::job::Job;
use crate::lining::Lining;
use crate::periods::Periods;

pub struct Study<'a> {
    pub job: &'a Job,
    pub equals: Equals,
    pub lining: Lining,
    pub clocks: Clocks,
    pub groups: Vec<GroupTime>,
    pub periods: Periods,
    /// Empty unless summaries were read.
    pub summarised: Periods,
}

impl<'a> Study<'a> {
    pub fn of(job: &'a Job) -> Self {
        let equals = Equals::of(job);
        let by_operation = || {
            let lining = Lining::of(job, &equals);
            let (clocks, groups) =
                rayon::join(|| Clocks::of(job, &lining), || group_times(job, &lining, &equals.class_of));
            (lining, clocks, groups)
        };
        let ((lining, clocks, groups), periods) = rayon::join(by_operation, || Periods::from_detail(job));
        Self { job, equals, lining, clocks, groups, periods, summarised: Periods::from_summaries(job) }
    }
}
