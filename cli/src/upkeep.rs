//! What `serve` and `compact` share: the flags of retention, and the words for a pass.

use std::time::Duration;

use gputrace_analysis::words::{bytes, counted};
use gputrace_store::{Amount, Outcome, Retention};

#[derive(clap::Args)]
#[group(id = "retention")]
pub struct RetentionChoice {
    /// Delete rows that were stored longer ago than this, as in 30d [default: keep all]
    #[arg(long, value_name = "AGE", value_parser = age)]
    retain_age: Option<Duration>,
    /// The same for per-event rows alone, as in 3d
    #[arg(long, value_name = "AGE", value_parser = age)]
    retain_detail_age: Option<Duration>,
    /// Delete the oldest rows, per-event ones first, until the store is this small, as in 90GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    retain_size: Option<u64>,
}

impl RetentionChoice {
    pub fn retention(&self) -> Retention {
        Retention { age: self.retain_age, detail_age: self.retain_detail_age, bytes: self.retain_size }
    }
}

/// Zero and a bare number are refused: a misreading of either would delete everything. So is `6M`, which may mean months.
pub fn age(text: &str) -> Result<Duration, &'static str> {
    let units = [
        ("ms", 0.001),
        ("s", 1.0),
        ("m", 60.0),
        ("min", 60.0),
        ("h", 3600.0),
        ("d", 86_400.0),
        ("w", 604_800.0),
    ];
    gputrace_recorder::number_and_unit(text)
        .and_then(|(number, unit)| Some(number * units.iter().find(|(name, _)| *name == unit)?.1))
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a length above zero with its unit, such as 90s, 10m, 12h or 30d")
}

/// As in the agent's settings, `G`, `GB` and `GiB` all mean 1,024³.
fn size(text: &str) -> Result<u64, &'static str> {
    gputrace_recorder::parse_size(text)
        .filter(|&bytes| bytes >= 64 << 10)
        .ok_or("expected a size of at least 64KiB, such as 500MiB or 90GiB")
}

fn files(amount: Amount) -> String {
    format!("{} ({})", counted(amount.files, "file", "files"), bytes(amount.bytes as i64))
}

/// A line for each thing that was done.
pub fn deeds(outcome: &Outcome) -> Vec<String> {
    let merged = (outcome.merged.files > 0)
        .then(|| format!("compacted {} into {}", files(outcome.merged), files(outcome.made)));
    let jobs = (outcome.expired_jobs > 0)
        .then(|| format!(", the last of {}", counted(outcome.expired_jobs, "job", "jobs")));
    let expired = (outcome.expired.files + outcome.expired_jobs > 0)
        .then(|| format!("expired {}{}", files(outcome.expired), jobs.unwrap_or_default()));
    merged.into_iter().chain(expired).collect()
}

#[test]
fn an_age_that_could_be_misread_is_refused() {
    assert_eq!(["6m", " 1.5 d "].map(age), [360, 129_600].map(|seconds| Ok(Duration::from_secs(seconds))));
    assert!(["6M", "6", "0d", "-1d", "1y"].into_iter().all(|text| age(text).is_err()));
}
