//! Rows in, findings out. `docs/analysis.md` has the methods and their thresholds.
//!
//! `load` reads one attempt into a `Job`. `Study` derives what several analyses share, `findings`
//! judges, and `report` puts it all together. Nothing here prints.

mod clocks;
mod cover;
mod device_time;
pub mod diff;
mod equals;
mod findings;
mod groups;
mod job;
pub mod jobs;
mod lining;
mod load;
mod memory;
pub mod nodes;
mod outliers;
mod periods;
mod places;
pub mod recent;
mod replay;
mod report;
mod stats;
mod steps;
mod study;
mod untimed;
pub mod views;
mod what_if;
pub mod words;

pub use device_time::DeviceTime;
pub use findings::{Culprit, Finding, Kind};
pub use groups::GroupTime;
pub use load::excerpt::{Excerpt, Process as ExcerptProcess};
pub use load::{MemoryDetail, Selection, Since, newest_job};
pub use memory::{Comparison, HeapReport, Segments, Waste};
pub use report::{RankReport, Report, report};
pub use steps::StepTimes;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] gputrace_store::StoreError),
    /// What was asked for is not in the store.
    #[error("{0}")]
    NotFound(String),
}
