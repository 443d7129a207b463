//! Rows that wait for the end of their file: the first in memory, the rest in a temporary file.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use arrow_array::RecordBatch;
use gputrace_schema::{Row, Rows, Table, ipc};

use crate::{Error, Result};

/// With names of up to 4 KiB, a batch stays within what `ipc` decodes.
const BATCH_ROWS: usize = 6000;
const IN_MEMORY_BYTES: usize = 24 << 20;

enum Held {
    InMemory(RecordBatch),
    OnDisk { offset: u64, length: usize },
}

#[derive(Default)]
pub struct Spill {
    rows: Rows,
    waiting: usize,
    batches: Vec<(Table, Held)>,
    memory_bytes: usize,
    file: Option<(File, u64)>,
}

impl Spill {
    pub fn push<'a>(&mut self, row: &impl Row<'a>) -> Result<()> {
        self.rows.push(row);
        self.waiting += 1;
        if self.waiting >= BATCH_ROWS { self.seal() } else { Ok(()) }
    }

    fn seal(&mut self) -> Result<()> {
        self.waiting = 0;
        for (table, batch) in std::mem::take(&mut self.rows).finish() {
            self.memory_bytes += batch.get_array_memory_size();
            let held =
                if self.memory_bytes < IN_MEMORY_BYTES { Held::InMemory(batch) } else { self.write(&batch)? };
            self.batches.push((table, held));
        }
        Ok(())
    }

    fn write(&mut self, batch: &RecordBatch) -> Result<Held> {
        let (file, end) = match &mut self.file {
            Some(open) => open,
            none => none.insert((tempfile::tempfile().map_err(Error::scratch)?, 0)),
        };
        let frame = ipc::encode(batch).map_err(Error::scratch)?;
        file.write_all(&frame).map_err(Error::scratch)?;
        let offset = std::mem::replace(end, *end + frame.len() as u64);
        Ok(Held::OnDisk { offset, length: frame.len() })
    }

    /// In the order of the tables, so kernels come before the calls that launched them.
    pub fn into_batches(mut self) -> Result<impl Iterator<Item = Result<(Table, RecordBatch)>>> {
        self.seal()?;
        self.batches.sort_by_key(|&(table, _)| table);
        Ok(self.batches.into_iter().map(move |(table, held)| match held {
            Held::InMemory(batch) => Ok((table, batch)),
            Held::OnDisk { offset, length } => {
                let mut frame = vec![0; length];
                let read = self.file.as_ref().map(|(file, _)| file.read_exact_at(&mut frame, offset));
                read.transpose().map_err(Error::scratch)?;
                Ok((table, ipc::decode(table, &frame).map_err(Error::scratch)?))
            }
        }))
    }
}
