//! Merges Parquet files of one table into one, sorted by rank and time. Only one column is decoded at a
//! time, so it needs 13 bytes a row beside the files themselves.

mod cells;

use std::collections::{BTreeMap, HashMap};
use std::iter::repeat_n;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int32Array, RecordBatch};
use bytes::Bytes;
use cells::{Cells, Texts};
use gputrace_schema::{OWNER_COLUMNS, Table, owners};
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::Type;
use parquet::errors::{ParquetError, Result};

use crate::EncodedFile;
use crate::file::{ROW_GROUP_ROWS, writer};
use crate::reading::StoredFile;

const RANK: usize = 1;
const TIME: usize = OWNER_COLUMNS.len();
/// Uncompressed. Text that compresses well could otherwise take any amount of memory.
const MAX_TEXT_BYTES: i64 = 128 << 20;
/// A damaged footer may claim any number.
const MAX_RESERVED_ROWS: i64 = 1 << 24;
const FOOTER_BYTES: usize = 1 << 20;

/// By process. Rows of the others keep their rank.
pub type Ranks = HashMap<String, Option<i32>>;

struct Inputs {
    table: Table,
    files: Vec<StoredFile>,
}

/// In the order of a file's rows: ranks first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Owner {
    has_no_rank: bool,
    rank: Option<i32>,
    attempt: i32,
    process: String,
}

struct Order {
    /// Which row goes where.
    rows: Vec<u32>,
    /// With their numbers of rows.
    owners: Vec<(Owner, usize)>,
}

impl Inputs {
    /// The first few that fit, and at least one.
    fn open(table: Table, contents: &[Bytes]) -> Result<Self> {
        let (mut files, mut text_bytes) = (Vec::new(), 0i64);
        for bytes in contents {
            let file = StoredFile::open(table, bytes.clone())?;
            let columns = file.groups().iter().flat_map(|group| group.columns());
            let texts = columns.filter(|column| column.column_type() == Type::BYTE_ARRAY);
            text_bytes = texts.map(|column| column.uncompressed_size()).fold(text_bytes, i64::saturating_add);
            if text_bytes > MAX_TEXT_BYTES && !files.is_empty() {
                break;
            }
            files.push(file);
        }
        Ok(Self { table, files })
    }

    fn read(&self, columns: &[usize], mut visit: impl FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        for file in &self.files {
            for group in 0..file.groups().len() {
                file.batches(group, columns)?.try_for_each(|batch| visit(batch?))?;
            }
        }
        Ok(())
    }

    /// Gives the column's texts.
    fn load(&self, column: usize, rows: usize, cells: &mut Cells) -> Result<ArrayRef> {
        let mut texts = Texts::default();
        cells.clear();
        self.read(&[column], |batch| Ok(cells.append(batch.column(0), &mut texts)?))?;
        if cells.count() != rows {
            let name = self.table.stored_schema().field(column).name().clone();
            return Err(ParquetError::General(format!("the column `{name}` has too few or too many rows")));
        }
        Ok(texts.finish())
    }

    /// Each owner's rows are in the order that they were read in.
    fn by_owner(&self, ranks: &Ranks) -> Result<Order> {
        let groups = self.files.iter().flat_map(StoredFile::groups);
        let claimed = groups.map(|group| group.num_rows()).fold(0, i64::saturating_add);
        let mut by_row = Vec::<u32>::with_capacity(claimed.clamp(0, MAX_RESERVED_ROWS) as usize);
        let mut numbers = BTreeMap::<Owner, u32>::new();
        self.read(&Vec::from_iter(0..OWNER_COLUMNS.len()), |batch| {
            let mut last = None;
            for owner in owners(&batch)? {
                let number = match last {
                    Some((same, number)) if same == owner => number,
                    _ => {
                        let rank = ranks.get(owner.process).copied().unwrap_or(owner.rank);
                        let (attempt, process, next) =
                            (owner.attempt, owner.process.into(), numbers.len() as u32);
                        *numbers
                            .entry(Owner { has_no_rank: rank.is_none(), rank, attempt, process })
                            .or_insert(next)
                    }
                };
                last = Some((owner, number));
                by_row.push(number);
            }
            Ok(())
        })?;
        let mut counts = vec![0; numbers.len()];
        by_row.iter().for_each(|&number| counts[number as usize] += 1);
        let (mut next_places, mut placed) = (vec![0; numbers.len()], 0);
        for &number in numbers.values() {
            next_places[number as usize] = placed;
            placed += counts[number as usize];
        }
        let mut rows = vec![0; by_row.len()];
        for (row, number) in (0..).zip(by_row) {
            rows[next_places[number as usize]] = row;
            next_places[number as usize] += 1;
        }
        let owners = numbers.into_iter().map(|(owner, number)| (owner, counts[number as usize])).collect();
        Ok(Order { rows, owners })
    }

    /// Each row group's columns.
    fn encode(
        &self,
        mut order: Order,
        factory: &ArrowRowGroupWriterFactory,
    ) -> Result<Vec<Vec<ArrowColumnChunk>>> {
        let mut cells = Cells::with_capacity(order.rows.len());
        self.load(TIME, order.rows.len(), &mut cells)?;
        order.sort_each_owners(&cells);
        let mut ranks = order.owners.iter().flat_map(|(owner, rows)| repeat_n(owner.rank, *rows));
        let mut groups = Vec::from_iter(order.rows.chunks(ROW_GROUP_ROWS).map(|rows| (rows, Vec::new())));
        for (at, field) in self.table.stored_schema().fields().iter().enumerate() {
            let texts = (at != RANK).then(|| self.load(at, order.rows.len(), &mut cells)).transpose()?;
            for (number, (rows, chunks)) in groups.iter_mut().enumerate() {
                let sorted = match &texts {
                    Some(texts) => cells.take(rows, field.data_type(), texts)?,
                    None => Arc::new(Int32Array::from_iter(ranks.by_ref().take(rows.len()))),
                };
                let mut writer = factory.create_column_writers(number)?.swap_remove(at);
                compute_leaves(field, &sorted)?.iter().try_for_each(|leaf| writer.write(leaf))?;
                chunks.push(writer.close()?);
            }
        }
        Ok(groups.into_iter().map(|(_, chunks)| chunks).collect())
    }
}

impl Order {
    /// Rows with no time come last.
    fn sort_each_owners(&mut self, times: &Cells) {
        let mut start = 0;
        for (_, count) in &self.owners {
            self.rows[start..start + count].sort_by_key(|&row| times.get(row).unwrap_or(i64::MAX));
            start += count;
        }
    }
}

/// Also tells how many of the files went into it. This is processor work.
pub fn merge(table: Table, files: &[Bytes], ranks: &Ranks) -> Result<(EncodedFile, usize)> {
    let inputs = Inputs::open(table, files)?;
    let (order, mut attempts) = (inputs.by_owner(ranks)?, BTreeMap::new());
    for (owner, rows) in &order.owners {
        *attempts.entry(owner.attempt).or_default() += *rows as u64;
    }
    let (mut file, factory) = writer(table)?.into_serialized_writer()?;
    let groups = inputs.encode(order, &factory)?;
    // Growing by steps would take twice the memory.
    let bytes: u64 = groups.iter().flatten().map(|chunk| chunk.close().bytes_written).sum();
    file.inner_mut().reserve(bytes as usize + FOOTER_BYTES);
    for chunks in groups {
        let mut row_group = file.next_row_group()?;
        chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut row_group))?;
        row_group.close()?;
    }
    Ok((EncodedFile { table, attempts, bytes: file.into_inner()?.into() }, inputs.files.len()))
}

#[cfg(test)]
mod tests {
    use gputrace_schema::{RangeRow, Row, Rows};
    use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
    use uuid::Uuid;

    use super::*;
    use crate::{Part, encode};

    #[test]
    fn rows_keep_their_values_take_the_latest_rank_and_are_sorted_across_row_groups() {
        let (mut random, mut expected) = (fastrand::Rng::with_seed(1), Vec::new());
        let latest = [Some(2), Some(0), None];
        let files = Vec::from_iter((0..5).map(|_| {
            let parts = (0..3).map(|process| {
                let mut rows = Rows::default();
                for _ in 0..ROW_GROUP_ROWS / 10 {
                    let (start_ns, step) =
                        ((random.u8(..) > 0).then(|| random.i64(..1 << 60)), random.i64(0..9));
                    let (name, attrs) = (random.u16(..999).to_string(), (step == 3).then_some("{}"));
                    rows.push(&RangeRow {
                        start_ns,
                        name: &name,
                        step: Some(step),
                        attrs,
                        ..RangeRow::default()
                    });
                    expected.push((latest[process], start_ns, name, Some(step), attrs.is_some()));
                }
                let rows = rows.finish().next().unwrap().1;
                Part {
                    process: Uuid::from_u128(process as u128),
                    rank: random.bool().then_some(7),
                    attempt: 0,
                    rows,
                }
            });
            encode(Table::Ranges, parts.collect()).unwrap().bytes
        }));
        let ranks = (0..).map(|process| Uuid::from_u128(process).to_string()).zip(latest).collect();
        let (file, taken) = merge(Table::Ranges, &files, &ranks).unwrap();
        assert_eq!((taken, file.attempts[&0]), (5, expected.len() as u64));

        expected.sort_by_key(|&(rank, start_ns, ..)| (rank.is_none(), rank, start_ns.unwrap_or(i64::MAX)));
        let mut found = Vec::new();
        for batch in ParquetRecordBatchReader::try_new(file.bytes, 5000).unwrap().map(|batch| batch.unwrap())
        {
            let rows = owners(&batch).unwrap().zip(RangeRow::read(&batch).unwrap());
            found.extend(rows.map(|(owner, row)| {
                (owner.rank, row.start_ns, row.name.to_string(), row.step, row.attrs.is_some())
            }));
        }
        assert!(found == expected);
    }
}
