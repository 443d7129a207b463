//! Holes in the evidence.

use std::collections::BTreeMap;

use gputrace_schema::Table;
use serde_json::json;

use super::stuck::now_ns;
use super::{Finding, Kind, rows_of};
use crate::job::{End, Rank};
use crate::study::Study;
use crate::words::{self, counted};

const UNHEARD_NS: i64 = 20_000_000_000;

/// Numbers that a rank skips within a group. It issued those operations, so their records were lost.
fn skipped_numbers(rank: &Rank) -> u64 {
    let mut by_comm = BTreeMap::<_, Vec<_>>::new();
    for operation in &rank.operations {
        by_comm.entry(operation.comm).or_default().push(operation.seq.get());
    }
    // Sends and receives take numbers in some versions, and a dump may hold only what is unfinished.
    let numbered = by_comm
        .into_values()
        .filter_map(|numbers| numbers.into_iter().collect::<Option<Vec<_>>>())
        .filter(|_| rank.end != End::Dump);
    let skipped = |mut numbers: Vec<i64>| {
        numbers.sort_unstable();
        numbers.windows(2).map(|pair| (pair[1] - pair[0] - 1).max(0) as u64).sum::<u64>()
    };
    numbered.map(skipped).fold(0, u64::saturating_add)
}

pub fn find(study: &Study<'_>) -> Option<Finding> {
    let (job, mut holes) = (study.job, Vec::new());
    let mut add = |what: &str, sentence: String, ranks: Vec<i32>, count: Option<i64>| {
        holes.push((
            sentence.clone(),
            json!({"what": what, "summary": sentence, "ranks": ranks, "count": count}),
        ));
    };
    let unseen: Vec<_> =
        (0..job.world_size.unwrap_or(0).min(1 << 20)).filter(|&rank| job.index_of(rank).is_none()).collect();
    if !unseen.is_empty() {
        add(
            "missing_ranks",
            format!("there are no rows of {}", words::ranks(&unseen)),
            Vec::new(),
            Some(unseen.len() as i64),
        );
    }
    let now_ns = now_ns(study);
    let is_unheard = |&index: &usize| {
        job.ranks[index].end == End::NotYet
            && study.clocks.aligned(index, job.ranks[index].alive_ns) < now_ns - UNHEARD_NS
    };
    let unheard = job.numbers((0..job.ranks.len()).filter(is_unheard));
    if !unheard.is_empty() {
        add(
            "silent_ranks",
            format!("nothing recent has come from {}", words::ranks(&unheard)),
            unheard,
            None,
        );
    }
    let lost: Vec<_> = job.ranks.iter().map(skipped_numbers).collect();
    let (ranks, count) = (
        job.numbers((0..lost.len()).filter(|&index| lost[index] > 0)),
        lost.into_iter().fold(0, u64::saturating_add),
    );
    if count > 0 {
        let sentence = format!(
            "the records of {} are missing on {}",
            counted(count, "collective", "collectives"),
            words::ranks(&ranks)
        );
        add("lost_records", sentence, ranks, count.try_into().ok());
    }
    let mut gaps = BTreeMap::<_, (Vec<i32>, Option<i64>, &str)>::new();
    for gap in &job.gaps {
        let (ranks, count, _) =
            gaps.entry((&gap.reason, &gap.source)).or_insert((Vec::new(), None, &gap.detail));
        ranks.extend(gap.rank);
        *count = [*count, gap.count].into_iter().flatten().reduce(i64::saturating_add);
    }
    for ((reason, source), (mut ranks, count, detail)) in gaps {
        ranks.sort_unstable();
        ranks.dedup();
        let count_text =
            count.map(|count| format!("{} ", words::number(count.max(0) as u64))).unwrap_or_default();
        let on = if ranks.is_empty() { String::new() } else { format!(" on {}", words::ranks(&ranks)) };
        add(
            reason,
            format!("a gap in {source}{on}, {count_text}{reason} ({})", detail.trim_end_matches('.')),
            ranks,
            count,
        );
    }
    let (sentences, evidence): (Vec<_>, Vec<_>) = holes.into_iter().unzip();
    let more = if sentences.len() > 1 {
        format!(", and {}", counted(sentences.len() as u64 - 1, "more hole", "more holes"))
    } else {
        String::new()
    };
    let mut finding = Finding::new(job, Kind::Incomplete, "gaps", &[]);
    finding.summary = format!("The evidence has holes: {}{more}.", sentences.first()?);
    finding.action =
        "A fault in what is missing cannot be seen; the other findings hold for what was recorded.".into();
    finding.query = match job.gaps.is_empty() {
        true => format!(
            "SELECT rank, comm, count(*), max(seq) - min(seq) + 1 AS issued {} GROUP BY ALL ORDER BY ALL;",
            rows_of(job, Table::Collectives)
        ),
        false => format!(
            "SELECT rank, source, reason, sum(count) AS count, any_value(detail) {} GROUP BY ALL ORDER BY ALL;",
            rows_of(job, Table::Gaps)
        ),
    };
    finding.evidence = json!({"holes": evidence});
    Some(finding)
}
