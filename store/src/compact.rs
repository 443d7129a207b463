//! Compaction: runs of a partition's files become one each. A run is of consecutive commits, so memory is
//! bounded, and readers and retention can still tell old files from new.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gputrace_schema::Table;
use uuid::Uuid;

use crate::error::Doing;
use crate::layout::Turn;
use crate::listing::{FileEntry, by_partition};
use crate::merge::{Ranks, merge};
use crate::rewrite::Draft;
use crate::{Amount, JobLog, Listing, Outcome, Result, Turns, layout, nanoseconds};

const RUN_ROWS: u64 = 4 << 20;
const RUN_BYTES: u64 = 64 << 20;
const RUN_FILES: usize = 4096;
/// What one rewrite stages at most, and so the room that compaction needs.
const REWRITE_BYTES: u64 = 256 << 20;
const REWRITE_FILES: usize = 16 << 10;
const HOUR_NS: i64 = 3_600_000_000_000;

#[derive(Clone, Copy, Debug)]
pub enum Compaction {
    /// Hours that closed, and jobs that ended, at least this long ago.
    After(Duration),
    /// Also what is still being written.
    All,
}

impl Compaction {
    fn is_ripe(self, job_ended_ns: Option<i64>, file: &FileEntry, now_ns: i64) -> bool {
        let Self::After(delay) = self else { return true };
        let hour_ends_ns = (file.time_ns / HOUR_NS + 1).saturating_mul(HOUR_NS);
        // With no delay, a writer whose clock is ahead holds nothing up.
        job_ended_ns.is_some_and(|ended_ns| delay.is_zero() || now_ns - ended_ns >= nanoseconds(delay))
            || now_ns.saturating_sub(hour_ends_ns) >= nanoseconds(delay)
    }
}

fn runs(files: Vec<FileEntry>) -> Vec<Vec<FileEntry>> {
    let (mut runs, mut rows, mut bytes) = (Vec::<Vec<_>>::new(), 0, 0);
    for file in files {
        (rows, bytes) = (rows + file.rows, bytes + file.bytes);
        match runs.last_mut().filter(|run| run.len() < RUN_FILES && rows <= RUN_ROWS && bytes <= RUN_BYTES) {
            Some(run) => run.push(file),
            None => {
                (rows, bytes) = (file.rows, file.bytes);
                runs.push(vec![file]);
            }
        }
    }
    runs.retain(|run| run.iter().any(|file| file.merged_by.is_none()));
    runs
}

/// The oldest runs, as many as one rewrite takes.
fn next_runs(listing: &Listing, is_wanted: impl Fn(&FileEntry) -> bool) -> Vec<Vec<FileEntry>> {
    let files = listing.files.iter().filter(|file| Table::named(&file.table).is_some() && is_wanted(file));
    let (mut bytes, mut count) = (0, 0);
    let fits = |run: &Vec<FileEntry>| {
        let is_first = count == 0;
        (bytes, count) = (bytes + Amount::of(run).bytes, count + run.len());
        is_first || (bytes <= REWRITE_BYTES && count <= REWRITE_FILES)
    };
    by_partition(files).into_iter().flat_map(runs).take_while(fits).collect()
}

impl JobLog {
    /// With a deadline, it also leaves the job to anyone who is at it already.
    pub(crate) async fn compact(
        &mut self,
        compaction: Compaction,
        now_ns: i64,
        deadline: Option<Instant>,
        turns: &Turns,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let (head, mut damaged) = (self.listing.ledger.head, HashSet::new());
        let ended_ns = self.listing.has_ended().then_some(self.listing.ledger.time_ns);
        let is_late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        loop {
            let runs = next_runs(&self.listing, |file| {
                file.commit <= head
                    && compaction.is_ripe(ended_ns, file, now_ns)
                    && !damaged.contains(file.partition())
            });
            if runs.is_empty() || (deadline.is_some() && self.is_being_rewritten().await?) {
                return Ok(());
            }
            if is_late() {
                outcome.is_cut_short = true;
                return Ok(());
            }
            let members = self.listing.ledger.members.iter();
            let ranks = Arc::new(members.map(|(id, member)| (id.to_string(), member.rank)).collect());
            let (mut draft, mut merged, mut failure) = (self.draft().await?, Amount::default(), None);
            for run in &runs {
                let _turn = turns.take_once_writers_keep_up().await;
                if let Err(error) = self.merge_run(run, &ranks, &mut draft, &mut merged).await {
                    failure = Some((run[0].partition().to_string(), error));
                    break;
                }
                if is_late() {
                    break;
                }
            }
            let (made, number) = (Amount::of(&draft.files), draft.number);
            let has_landed = if draft.files.is_empty() {
                self.abandon(&draft).await?;
                self.catch_up().await.map(|_| false)?
            } else {
                self.rewrite(draft).await?
            };
            if has_landed {
                outcome.merged += merged;
                outcome.made += made;
            }
            // Files that another's rewrite took away are no trouble.
            if let Some((partition, error)) = failure.filter(|_| has_landed || self.listing.rewrites < number)
            {
                if error.is_disk_full() {
                    return Err(error);
                }
                damaged.insert(partition);
                outcome.errors.push(error);
            }
        }
    }

    async fn merge_run(
        &self,
        mut run: &[FileEntry],
        ranks: &Arc<Ranks>,
        draft: &mut Draft,
        merged: &mut Amount,
    ) -> Result<()> {
        let (store, job, partition) = (&self.store, &self.listing.job, run[0].partition());
        let place = store.at(&partition.into());
        let table = Table::named(&run[0].table).ok_or("its table is unknown").doing("compact", &place)?;
        // A revision keeps the rank that it told.
        let ranks = if table == Table::Processes { Arc::default() } else { ranks.clone() };
        let mut contents = store.fetch(job, run).await?;
        while !run.is_empty() {
            let (inputs, ranks) = (contents.clone(), ranks.clone());
            let (file, count) =
                store.blocking(move || merge(table, &inputs, &ranks)).await?.doing("compact", &place)?;
            let (taken, id) = (&run[..count], Uuid::now_v7());
            let entry = FileEntry {
                commit: taken[count - 1].commit,
                time_ns: taken.iter().map(|file| file.time_ns).max().unwrap_or(0),
                merged_by: Some(draft.number),
                ..FileEntry::of(&file, id, format!("{partition}/{id}.parquet"))
            };
            if entry.rows != taken.iter().map(|file| file.rows).sum::<u64>() {
                return Err("its files do not hold the rows that their commits count")
                    .doing("compact", &place);
            }
            store.put(&layout::staged(job, Turn::Rewrite(draft.number), id), file.bytes).await?;
            draft.files.push(entry);
            draft.rewrite.removed.extend(taken.iter().map(|file| file.path.clone()));
            *merged += Amount::of(taken);
            (run, contents) = (&run[count..], contents.split_off(count));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_bounded_and_those_that_are_done_are_left_alone() {
        let file = |rows, merged_by| FileEntry { rows, merged_by, ..FileEntry::default() };
        let files =
            [(RUN_ROWS, Some(1)), (5, Some(1)), (RUN_ROWS - 5, None), (1, None), (2 * RUN_ROWS, None)];
        let found = runs(files.map(|(rows, merged_by)| file(rows, merged_by)).into());
        assert_eq!(Vec::from_iter(found.iter().map(Vec::len)), [2, 1, 1]);
    }

    #[test]
    fn an_hour_is_ripe_once_it_has_closed_or_its_job_has_ended() {
        let (file, minute) = (FileEntry { time_ns: HOUR_NS + 5, ..FileEntry::default() }, HOUR_NS / 60);
        let is_ripe =
            |ended_ns, now_ns| Compaction::After(Duration::from_secs(60)).is_ripe(ended_ns, &file, now_ns);
        assert!(!is_ripe(None, 2 * HOUR_NS + minute - 1) && is_ripe(None, 2 * HOUR_NS + minute));
        assert!(!is_ripe(Some(HOUR_NS), HOUR_NS + minute - 1) && is_ripe(Some(HOUR_NS), HOUR_NS + minute));
    }
}
