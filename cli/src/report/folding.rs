//! Folds ranks that behave alike, and groups of one kind, so that any job fits a screen.

use std::collections::{BTreeMap, BTreeSet};

use gputrace_analysis::{GroupTime, RankReport, Report};

const MAX_FOLDS: usize = 8;
const FIRST_TOLERANCE: f64 = 0.04;

/// Shares of the rank's time, and its step on a scale where 0.04 is about 4%.
fn behaviour(rank: &RankReport) -> [f64; 5] {
    let share =
        |part: Option<i64>, whole: Option<i64>| part.unwrap_or(0) as f64 / whole.unwrap_or(1).max(1) as f64;
    let time = &rank.device_time;
    [
        share(time.compute_ns, time.span_ns),
        share(time.idle_ns, time.span_ns),
        rank.waiting_share.unwrap_or(0.0),
        share(rank.data_ns, rank.step_ns),
        (rank.step_ns.unwrap_or(1).max(1) as f64).ln(),
    ]
}

/// Culprits come first, and are never folded with the rest.
pub fn ranks(report: &Report) -> Vec<Vec<&RankReport>> {
    let culprits: BTreeSet<_> = report.findings.iter().flat_map(|finding| &finding.ranks).collect();
    let fold_within = |tolerance: f64| {
        let mut folds = Vec::<(bool, [f64; 5], Vec<_>)>::new();
        for rank in &report.ranks {
            let (is_innocent, own) =
                (rank.rank.is_none_or(|rank| !culprits.contains(&rank)), behaviour(rank));
            let is_near =
                |first: &[f64; 5]| first.iter().zip(own).all(|(first, own)| (first - own).abs() <= tolerance);
            match folds.iter().position(|fold| fold.0 == is_innocent && is_near(&fold.1)) {
                Some(at) => folds[at].2.push(rank),
                None if folds.len() == MAX_FOLDS => return None,
                None => folds.push((is_innocent, own, vec![rank])),
            }
        }
        folds.sort_by_key(|fold| fold.0);
        Some(folds.into_iter().map(|fold| fold.2).collect())
    };
    (0..200).find_map(|widenings| fold_within(FIRST_TOLERANCE * 1.5f64.powi(widenings))).unwrap_or_default()
}

/// By purpose, size and operation, the longest first.
pub fn groups(report: &Report) -> Vec<Vec<&GroupTime>> {
    let mut folds = BTreeMap::<_, Vec<_>>::new();
    for group in &report.collectives {
        let purpose = group
            .name
            .as_deref()
            .or(group.comm.as_deref())
            .map(|name| name.trim_end_matches(|c: char| c.is_ascii_digit()));
        folds.entry((purpose, group.size, &group.op, group.timing)).or_default().push(group);
    }
    let mut folds = Vec::from_iter(folds.into_values());
    folds.sort_by_key(|fold| -fold[0].total_ns);
    folds
}
