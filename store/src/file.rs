//! Merges many processes' rows of one table into one Parquet file, sorted by rank and time.

use std::collections::BTreeMap;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{ArrowPrimitiveType, RecordBatch};
use arrow_schema::{ArrowError, DataType};
use bytes::Bytes;
use gputrace_schema::ipc::Received;
use gputrace_schema::{OWNER_COLUMNS, SmallRows, Table, constant_text};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowWriterOptions, compute_leaves};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::data_type as parquet_types;
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedRowGroupWriter;
use uuid::Uuid;

use crate::Result;
use crate::error::Doing;
use crate::order::{Column, Stretch, in_time_order};

/// A reader who wants one rank skips most of a large file, but parses what its footer says of every group.
pub(crate) const ROW_GROUP_ROWS: usize = 3 * PAGE_ROWS;
const PAGE_ROWS: usize = 128 << 10;
const WRITE_ROWS: usize = 8192;
/// With the time, the columns whose bounds let a reader skip row groups. Others' would only cost.
const PRUNED_BY: [&str; 4] = ["rank", "attempt", "step", "duration_ns"];

/// Some rows of one process, with the table's wire schema.
#[derive(Clone, Debug)]
pub struct Part<R = RecordBatch> {
    pub process: Uuid,
    pub rank: Option<i32>,
    pub attempt: i32,
    pub rows: R,
}

#[derive(Clone, Debug)]
pub struct EncodedFile {
    pub(crate) table: Table,
    /// Its rows, by attempt.
    pub(crate) attempts: BTreeMap<i32, u64>,
    pub(crate) bytes: Bytes,
}

impl EncodedFile {
    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

impl<R> Part<R> {
    fn order(&self) -> (bool, Option<i32>, i32, Uuid) {
        (self.rank.is_none(), self.rank, self.attempt, self.process)
    }
}

pub fn count_rows(parts: &[Part<Received>]) -> usize {
    parts.iter().map(|part| part.rows.count()).sum()
}

/// This is processor work: call it off an async runtime's threads.
pub fn encode(table: Table, mut parts: Vec<Part>) -> Result<EncodedFile> {
    parts.sort_by_key(Part::order);
    let mut attempts = BTreeMap::new();
    parts.iter().for_each(|part| *attempts.entry(part.attempt).or_default() += part.rows.num_rows() as u64);
    let bytes = write(table, &parts).doing("encode the table", table.name())?;
    Ok(EncodedFile { table, attempts, bytes: bytes.into() })
}

/// The same, and quick for thousands of small parts.
pub fn encode_received(table: Table, mut parts: Vec<Part<Received>>) -> Result<EncodedFile> {
    if parts.iter().any(|part| matches!(part.rows, Received::Batch(_))) {
        let whole = |Part { process, rank, attempt, rows }: Part<Received>| Part {
            process,
            rank,
            attempt,
            rows: rows.to_batch(table),
        };
        return encode(table, parts.into_iter().map(whole).collect());
    }
    parts.sort_by_key(Part::order);
    let mut attempts = BTreeMap::new();
    parts.iter().for_each(|part| *attempts.entry(part.attempt).or_default() += part.rows.count() as u64);
    let bytes = write_small(table, &parts).doing("encode the table", table.name())?;
    Ok(EncodedFile { table, attempts, bytes: bytes.into() })
}

/// About a page at a time, so that the rows are never all in memory twice.
fn write_small(table: Table, parts: &[Part<Received>]) -> std::result::Result<Vec<u8>, ParquetError> {
    let mut processes = parts.chunk_by(|one, other| one.order() == other.order()).peekable();
    let mut file = writer(table)?;
    while processes.peek().is_some() {
        let mut taken = 0;
        let next = || {
            let own = processes.next_if(|own| taken == 0 || taken + count_rows(own) <= PAGE_ROWS)?;
            taken += count_rows(own);
            let small = own.iter().filter_map(|part| match &part.rows {
                Received::Small(rows) => Some(&**rows),
                Received::Batch(_) => None,
            });
            Some((own[0].process.to_string(), own[0].rank, own[0].attempt, small.collect()))
        };
        let rows = SmallRows::merged(table, std::iter::from_fn(next));
        for start in (0..rows.num_rows()).step_by(ROW_GROUP_ROWS) {
            file.write(&rows.slice(start, ROW_GROUP_ROWS.min(rows.num_rows() - start)))?;
            file.flush()?;
        }
    }
    file.into_inner()
}

type RowGroup<'a> = Vec<(&'a Part, Stretch)>;

fn row_groups(parts: &[Part]) -> std::result::Result<Vec<RowGroup<'_>>, ArrowError> {
    let (mut groups, mut room) = (Vec::<RowGroup<'_>>::new(), 0);
    for process in parts.chunk_by(|one, other| one.order() == other.order()) {
        for stretch in in_time_order(&process.iter().map(|part| &part.rows).collect::<Vec<_>>())? {
            let mut start = 0;
            while start < stretch.rows() {
                if room == 0 {
                    groups.push(Vec::new());
                    room = ROW_GROUP_ROWS;
                }
                let (rows, last) = (room.min(stretch.rows() - start).min(WRITE_ROWS), groups.len() - 1);
                groups[last].push((&process[0], stretch.slice(start, rows)));
                (start, room) = (start + rows, room - rows);
            }
        }
    }
    Ok(groups)
}

fn stored_column(at: usize, owner: &Part, stretch: &Stretch) -> std::result::Result<Column, ArrowError> {
    Ok(match at {
        0 => Column::Values(constant_text(&owner.process.to_string(), stretch.rows())),
        1 => Column::Same(owner.rank.map(Into::into)),
        2 => Column::Same(Some(owner.attempt.into())),
        _ => stretch.column(at - OWNER_COLUMNS.len())?,
    })
}

pub(crate) fn writer(table: Table) -> std::result::Result<ArrowWriter<Vec<u8>>, ParquetError> {
    // Without Arrow's own schema in the file, readers see dictionaries as plain strings.
    let options = ArrowWriterOptions::new().with_properties(properties(table)).with_skip_arrow_metadata(true);
    ArrowWriter::try_new_with_options(Vec::new(), table.stored_schema(), options)
}

/// A column at a time, so that it is encoded and compressed while it is in the processor's cache.
fn write(table: Table, parts: &[Part]) -> std::result::Result<Vec<u8>, ParquetError> {
    let schema = table.stored_schema();
    let (mut file, factory) = writer(table)?.into_serialized_writer()?;
    for (number, group) in row_groups(parts)?.into_iter().enumerate() {
        let mut row_group = file.next_row_group()?;
        for (at, (field, mut column)) in
            schema.fields().iter().zip(factory.create_column_writers(number)?).enumerate()
        {
            let pieces =
                group.iter().map(|(owner, stretch)| Ok((stored_column(at, owner, stretch)?, stretch.rows())));
            match field.data_type() {
                DataType::Int32 => {
                    write_numbers::<Int32Type, parquet_types::Int32Type>(&mut row_group, pieces)?
                }
                DataType::Int64 => {
                    write_numbers::<Int64Type, parquet_types::Int64Type>(&mut row_group, pieces)?
                }
                _ => {
                    for piece in pieces {
                        let (Column::Values(values), _) = piece? else {
                            unreachable!("only numbers are `Same`")
                        };
                        compute_leaves(field, &values)?.iter().try_for_each(|leaf| column.write(leaf))?;
                    }
                    column.close()?.append_to_row_group(&mut row_group)?;
                }
            }
        }
        row_group.close()?;
    }
    file.into_inner()
}

/// In one call, and past Arrow's writer, which lists and gathers the valid rows even if all are.
fn write_numbers<A: ArrowPrimitiveType<Native: TryFrom<i64>>, P: parquet_types::DataType<T = A::Native>>(
    row_group: &mut SerializedRowGroupWriter<'_, Vec<u8>>,
    pieces: impl Iterator<Item = std::result::Result<(Column, usize), ArrowError>>,
) -> std::result::Result<(), ParquetError> {
    let (mut values, mut defined) = (Vec::with_capacity(ROW_GROUP_ROWS), Vec::with_capacity(ROW_GROUP_ROWS));
    for piece in pieces {
        let piece = match piece? {
            (Column::Values(piece), _) => piece,
            (Column::Same(number), rows) => {
                if let Some(number) = number.and_then(|number| number.try_into().ok()) {
                    values.resize(values.len() + rows, number);
                }
                defined.resize(defined.len() + rows, i16::from(number.is_some()));
                continue;
            }
        };
        let numbers = piece.as_primitive::<A>();
        match piece.null_count() {
            0 => {
                values.extend_from_slice(numbers.values());
                defined.resize(defined.len() + piece.len(), 1);
            }
            nulls if nulls == piece.len() => defined.resize(defined.len() + nulls, 0),
            _ => {
                values.extend(numbers.iter().flatten());
                defined.extend(numbers.iter().map(|number| i16::from(number.is_some())));
            }
        }
    }
    let mut column = row_group.next_column()?.ok_or(ParquetError::General("the schema ends early".into()))?;
    let writer = column.typed::<P>();
    let is_nullable = writer.get_descriptor().max_def_level() > 0;
    writer.write_batch(&values, is_nullable.then_some(&defined), None)?;
    column.close()
}

fn properties(table: Table) -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_data_page_row_count_limit(PAGE_ROWS)
        .set_write_batch_size(PAGE_ROWS)
        .set_statistics_enabled(EnabledStatistics::None);
    for (at, field) in table.stored_schema().fields().iter().enumerate() {
        let name = field.name().as_str();
        if at == OWNER_COLUMNS.len() || PRUNED_BY.contains(&name) {
            properties = properties.set_column_statistics_enabled(name.into(), EnabledStatistics::Chunk);
        }
        // zstd finds the repeats of a step in plain 32-bit numbers, and for less than a dictionary costs.
        // In plain 64-bit ones it finds a short match for every value, which is thirty times as slow.
        let encoding = match field.data_type() {
            DataType::Int32 => Encoding::PLAIN,
            DataType::Int64 => Encoding::DELTA_BINARY_PACKED,
            _ => continue,
        };
        properties = properties
            .set_column_dictionary_enabled(name.into(), false)
            .set_column_encoding(name.into(), encoding);
    }
    properties.build()
}

#[cfg(test)]
mod tests {
    use gputrace_schema::ipc::{self, Frames};
    use gputrace_schema::{RangeRow, Row, Rows, owners};
    use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

    use super::*;

    fn part(rank: Option<i32>, starts: &[Option<i64>]) -> Part {
        let mut rows = Rows::default();
        for &start_ns in starts {
            rows.push(&RangeRow { start_ns, name: &format!("{rank:?} {start_ns:?}"), ..RangeRow::default() });
        }
        Part { process: Uuid::nil(), rank, attempt: 0, rows: rows.finish().next().unwrap().1 }
    }

    #[test]
    fn rows_cross_the_edges_of_row_groups_in_order() {
        let count = ROW_GROUP_ROWS as i64 + 1000;
        let (rising, falling): (Vec<_>, Vec<_>) =
            (0..count).map(|at| (Some(at), Some(count - 1 - at))).unzip();
        let file = encode(Table::Ranges, vec![part(Some(0), &rising), part(Some(1), &falling)]).unwrap();
        assert_in_order(file, &[count, count]);
    }

    #[test]
    fn so_do_small_parts() {
        let (counts, mut parts) = ([1000, ROW_GROUP_ROWS as i64 + 1000, 3, 2000], Vec::new());
        for (rank, count) in (0..).zip(counts) {
            for starts in Vec::from_iter((0..count).rev().map(Some)).chunks(2000) {
                let Part { process, rank, attempt, rows } = part(Some(rank), starts);
                let rows = Frames::of(ipc::encode(&rows).unwrap()).unwrap().receive(Table::Ranges).unwrap();
                assert!(matches!(rows, Received::Small(_)));
                parts.push(Part { process, rank, attempt, rows });
            }
        }
        parts.reverse();
        assert_in_order(encode_received(Table::Ranges, parts).unwrap(), &counts);
    }

    fn assert_in_order(file: EncodedFile, counts_by_rank: &[i64]) {
        let rows_of = |(rank, &count)| (0..count).map(move |at| (Some(rank), Some(at)));
        let mut expected = (0..).zip(counts_by_rank).flat_map(rows_of);
        for batch in ParquetRecordBatchReader::try_new(file.bytes, 5000).unwrap().map(|batch| batch.unwrap())
        {
            for (owner, row) in owners(&batch).unwrap().zip(RangeRow::read(&batch).unwrap()) {
                assert_eq!(Some((owner.rank, row.start_ns)), expected.next());
                assert_eq!(row.name, format!("{:?} {:?}", owner.rank, row.start_ns));
            }
        }
        assert_eq!(expected.next(), None);
    }

    #[test]
    fn a_file_is_sorted_by_rank_and_time_and_holds_plain_strings() {
        let parts = vec![
            part(None, &[Some(1)]),
            part(Some(1), &[Some(9), None, Some(3)]),
            part(Some(0), &[Some(7), Some(8)]),
            part(Some(1), &[Some(5)]),
        ];
        let file = encode(Table::Ranges, parts).unwrap();
        let batch = ParquetRecordBatchReader::try_new(file.bytes, 100).unwrap().next().unwrap().unwrap();
        assert_eq!(batch.column_by_name("name").unwrap().data_type(), &DataType::Utf8);
        let found: Vec<_> = (owners(&batch).unwrap().zip(RangeRow::read(&batch).unwrap()))
            .inspect(|(owner, row)| assert_eq!(row.name, format!("{:?} {:?}", owner.rank, row.start_ns)))
            .map(|(owner, row)| (owner.rank.unwrap_or(-1), row.start_ns.unwrap_or(-1)))
            .collect();
        assert_eq!(found, [(0, 7), (0, 8), (1, 3), (1, 5), (1, 9), (1, -1), (-1, 1)]);
    }
}
