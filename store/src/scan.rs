//! Reading a job's rows by its commits, so that a commit is seen whole or not at all.

use std::ops::RangeInclusive;

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use gputrace_schema::{JobName, OWNER_COLUMNS, Table};
use object_store::path::Path;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::Statistics;

use crate::error::Doing;
use crate::listing::{FileEntry, by_partition};
use crate::reading::{BATCH_ROWS, StoredFile};
use crate::{Listing, Result, Store, StoreError, layout};

/// Fetched before any of it is visited. An hour that fits can be compacted at any moment of a scan.
const AHEAD_BYTES: u64 = 64 << 20;
const CONCURRENT_READS: usize = 16;

#[derive(Clone)]
pub struct Scan<'a> {
    pub table: Table,
    /// Beside the owner's. `None` is all.
    pub columns: Option<&'a [&'a str]>,
    /// These only save work: rows outside them are still visited if they lie beside rows inside.
    pub attempt: Option<i32>,
    pub bounds: Vec<(&'a str, RangeInclusive<i64>)>,
    /// Older files are passed over once newer ones hold this many rows.
    pub newest_rows: u64,
    /// Files whose rows were all committed before this, by their writers' clocks, are passed over.
    /// A compacted file holds many commits, so older rows may still be visited.
    pub committed_since_ns: Option<i64>,
}

impl Scan<'_> {
    pub fn of(table: Table) -> Self {
        Self {
            table,
            columns: None,
            attempt: None,
            bounds: Vec::new(),
            newest_rows: u64::MAX,
            committed_since_ns: None,
        }
    }

    fn files<'l>(&self, listing: &'l Listing) -> Vec<&'l FileEntry> {
        let (mut files, mut newer_rows) = (Vec::new(), 0);
        for file in listing.files_of(self.table, self.attempt).rev() {
            if newer_rows < self.newest_rows
                && self.committed_since_ns.is_none_or(|since| file.time_ns >= since)
            {
                files.push(file);
            }
            newer_rows += file.rows_of(self.attempt);
        }
        files.reverse();
        files
    }

    fn may_want(&self, group: &RowGroupMetaData) -> bool {
        let attempt = self.attempt.map(|attempt| ("attempt", attempt.into()..=attempt.into()));
        self.bounds.iter().chain(&attempt).all(|(name, wanted)| {
            let column = group.columns().iter().find(|column| column.column_descr().name() == *name);
            let (min, max) = match column.and_then(|column| column.statistics()) {
                Some(Statistics::Int64(bounds)) => (bounds.min_opt().copied(), bounds.max_opt().copied()),
                Some(Statistics::Int32(bounds)) => {
                    (bounds.min_opt().map(|&min| min.into()), bounds.max_opt().map(|&max| max.into()))
                }
                _ => (None, None),
            };
            min.is_none_or(|min| min <= *wanted.end()) && max.is_none_or(|max| max >= *wanted.start())
        })
    }

    fn batches(
        &self,
        bytes: Bytes,
    ) -> parquet::errors::Result<
        impl Iterator<Item = std::result::Result<RecordBatch, ArrowError>> + Send + use<>,
    > {
        let (file, schema) = (StoredFile::open(self.table, bytes)?, self.table.stored_schema());
        let is_wanted = |&at: &usize| {
            at < OWNER_COLUMNS.len()
                || self.columns.is_none_or(|columns| columns.contains(&schema.field(at).name().as_str()))
        };
        let columns = Vec::from_iter((0..schema.fields().len()).filter(is_wanted));
        let groups = file.groups().iter().enumerate().filter(|(_, group)| self.may_want(group));
        let readers = groups.map(|(at, _)| file.batches(at, &columns));
        Ok(readers.collect::<parquet::errors::Result<Vec<_>>>()?.into_iter().flatten())
    }
}

/// A large file is decoded on a second thread meanwhile.
fn visit_all(
    mut batches: impl Iterator<Item = std::result::Result<RecordBatch, ArrowError>> + Send,
    rows: u64,
    visit: &mut impl FnMut(&RecordBatch) -> std::result::Result<(), ArrowError>,
) -> std::result::Result<(), ArrowError> {
    if rows < 4 * BATCH_ROWS as u64 {
        return batches.try_for_each(|batch| visit(&batch?));
    }
    std::thread::scope(|scope| {
        let (sender, receiver) = std::sync::mpsc::sync_channel(4);
        scope.spawn(move || batches.try_for_each(|batch| sender.send(batch).ok()));
        receiver.into_iter().try_for_each(|batch| visit(&batch?))
    })
}

impl Store {
    /// Visits a table's rows, an hour at a time and in the order of their commits. Files that have
    /// been compacted since the listing are read in their new place; where that would change the rows,
    /// the error is `Moved`.
    pub async fn scan(
        &self,
        listing: &Listing,
        scan: &Scan<'_>,
        mut visit: impl FnMut(&RecordBatch) -> std::result::Result<(), ArrowError>,
    ) -> Result<()> {
        let mut newer = Listing::empty(listing.job.clone());
        for mut files in by_partition(scan.files(listing)) {
            let mut visited = 0;
            while visited < files.len() {
                let ahead = within(&files[visited..], AHEAD_BYTES);
                let contents = match self.fetch(&listing.job, ahead).await {
                    Ok(contents) => contents,
                    Err(error) => {
                        self.refresh(&mut newer).await?;
                        if ahead.iter().all(|file| newer.file(file.id).is_some()) {
                            return Err(error);
                        }
                        let successors =
                            successors(listing, &newer, scan, &files[0]).filter(|_| visited == 0);
                        files = successors.ok_or_else(|| StoreError::Moved(listing.job.clone()))?;
                        continue;
                    }
                };
                for (file, bytes) in ahead.iter().zip(contents) {
                    let place = self.at(&file.path.as_str().into());
                    let batches = scan.batches(bytes).doing("read", &place)?;
                    visit_all(batches, file.rows, &mut visit).doing("read", &place)?;
                }
                visited += ahead.len();
            }
        }
        Ok(())
    }

    pub(crate) async fn fetch(&self, job: &JobName, files: &[FileEntry]) -> Result<Vec<Bytes>> {
        let reads = Vec::from_iter(files.iter().map(|file| self.committed_file(job, file)));
        stream::iter(reads).buffered(CONCURRENT_READS).try_collect().await
    }

    async fn committed_file(&self, job: &JobName, file: &FileEntry) -> Result<Bytes> {
        let (published, staged) = (Path::from(file.path.as_str()), layout::staged(job, file.turn(), file.id));
        // It may be moved between the first two looks.
        for path in [&published, &staged, &published] {
            if let Some(bytes) = self.get(path).await? {
                return Ok(bytes);
            }
        }
        Err("a commit lists it, but it is gone").doing("read", self.at(&published))
    }
}

/// The first files, and at least one.
fn within(files: &[FileEntry], limit: u64) -> &[FileEntry] {
    let mut bytes = 0;
    let fit = files.iter().take_while(|file| {
        bytes += file.bytes;
        bytes <= limit
    });
    &files[..fit.count().max(1)]
}

/// The files that now hold a partition's rows from `first` on, unless rows have been added to them or lost.
fn successors(old: &Listing, new: &Listing, scan: &Scan<'_>, first: &FileEntry) -> Option<Vec<FileEntry>> {
    let [before, after] = [old, new].map(|listing| {
        let is_of_partition =
            |file: &&FileEntry| file.partition() == first.partition() && file.commit <= old.ledger.head;
        Vec::from_iter(listing.files_of(scan.table, scan.attempt).filter(is_of_partition))
    });
    let rows = |files: &[&FileEntry]| files.iter().map(|file| file.rows_of(scan.attempt)).sum::<u64>();
    (rows(&before) == rows(&after))
        .then(|| after.into_iter().filter(|file| file.commit >= first.commit).cloned().collect())
}
