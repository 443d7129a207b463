//! Reading a job's rows by its commits, so that a commit is seen whole or not at all.

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;
use bytes::Bytes;
use gputrace_schema::{JobName, Table};
use object_store::path::Path;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::error::Doing;
use crate::ledger::{Commit, FileEntry};
use crate::{Result, Store, layout};

const BATCH_ROWS: usize = 8192;

impl Store {
    /// Visits a table's rows in the order of their commits.
    pub async fn scan(
        &self,
        job: &JobName,
        table: Table,
        mut visit: impl FnMut(&RecordBatch) -> std::result::Result<(), ArrowError>,
    ) -> Result<()> {
        for number in 1.. {
            let Some(commit) = self.get_json::<Commit>(&layout::commit(job, number)).await? else { break };
            for file in commit.files.iter().filter(|file| file.table == table.name()) {
                let place = self.at(&file.path.as_str().into());
                let bytes = self.committed_file(job, number, file).await?;
                for batch in ParquetRecordBatchReader::try_new(bytes, BATCH_ROWS).doing("read", &place)? {
                    batch.and_then(|batch| visit(&batch)).doing("read", &place)?;
                }
            }
        }
        Ok(())
    }

    async fn committed_file(&self, job: &JobName, number: u64, file: &FileEntry) -> Result<Bytes> {
        let (published, staged) = (Path::from(file.path.as_str()), layout::staged(job, number, file.id));
        // It may be moved between the first two looks.
        for path in [&published, &staged, &published] {
            if let Some(bytes) = self.get(path).await? {
                return Ok(bytes);
            }
        }
        Err("a commit lists it, but it is gone").doing("read", self.at(&published))
    }
}
