//! Ranks that others wait for, where only kernels' times could tell whether that costs anything.

use serde_json::json;

use super::straggler::query;
use super::suspects::{Suspect, UNKNOWN_CAUSE};
use super::{Finding, Kind, subject, verb};
use crate::study::Study;
use crate::untimed;
use crate::words::duration;

pub fn describe(study: &Study<'_>, late: &[Suspect]) -> Option<Finding> {
    let worst = late.iter().max_by(|one, other| one.excess.total_cmp(&other.excess))?;
    let (job, ranks) = (study.job, Vec::from_iter(late.iter().map(|suspect| suspect.rank)));
    let mut finding = Finding::new(job, Kind::Late, UNKNOWN_CAUSE, &[]);
    finding.summary = format!(
        "{} {} {} a step behind {} equals. Kernels were not timed, so that may be hidden behind compute and cost nothing.",
        subject(job, &ranks),
        verb(ranks.len(), "is", "are up to"),
        duration(worst.excess as i64),
        verb(ranks.len(), "its", "their"),
    );
    finding.action = format!("Time the kernels with {}, and report again.", untimed::remedy(job));
    (finding.query, finding.since_ns) = (query(study, worst), late.iter().map(|one| one.since_ns).min());
    finding.evidence = json!({"late_ranks": job.numbers(ranks), "behind_ns": worst.excess as i64});
    Some(finding)
}
