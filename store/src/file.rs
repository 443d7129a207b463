//! Merges many processes' rows of one table into one Parquet file, sorted by rank and time.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, Int32Array, RecordBatch, UInt32Array};
use arrow_schema::ArrowError;
use arrow_select::concat::concat;
use arrow_select::take::take;
use bytes::Bytes;
use gputrace_schema::{OWNER_COLUMNS, Table, constant_text};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use uuid::Uuid;

use crate::Result;
use crate::error::Doing;

/// Small enough that a reader who wants one rank skips most of a large file.
const ROW_GROUP_ROWS: usize = 128 << 10;
const WRITE_ROWS: usize = 4096;
/// With the time, the columns whose bounds let a reader skip row groups. Others' would only cost.
const PRUNED_BY: [&str; 4] = ["rank", "attempt", "step", "duration_ns"];

/// Some rows of one process, with the table's wire schema.
#[derive(Clone, Debug)]
pub struct Part {
    pub process: Uuid,
    pub rank: Option<i32>,
    pub attempt: i32,
    pub rows: RecordBatch,
}

#[derive(Clone, Debug)]
pub struct EncodedFile {
    pub(crate) table: Table,
    pub(crate) rows: u64,
    pub(crate) bytes: Bytes,
}

impl Part {
    fn order(&self) -> (bool, Option<i32>, i32, Uuid) {
        (self.rank.is_none(), self.rank, self.attempt, self.process)
    }
}

/// This is processor work: call it off an async runtime's threads.
pub fn encode(table: Table, mut parts: Vec<Part>) -> Result<EncodedFile> {
    parts.sort_by_key(Part::order);
    let rows = parts.iter().map(|part| part.rows.num_rows() as u64).sum();
    let bytes = write(table, &parts).doing("encode the table", table.name())?;
    Ok(EncodedFile { table, rows, bytes: bytes.into() })
}

fn write(table: Table, parts: &[Part]) -> std::result::Result<Vec<u8>, ParquetError> {
    let schema = table.stored_schema();
    // Without Arrow's own schema in the file, readers see dictionaries as plain strings.
    let options = ArrowWriterOptions::new().with_properties(properties(table)).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options)?;
    for process in parts.chunk_by(|one, other| one.order() == other.order()) {
        for batch in in_time_order(process)? {
            let (owner, rows) = (&process[0], batch.num_rows());
            let mut columns: Vec<ArrayRef> = vec![
                constant_text(&owner.process.to_string(), rows),
                Arc::new(
                    owner.rank.map_or(Int32Array::new_null(rows), |rank| Int32Array::from_value(rank, rows)),
                ),
                Arc::new(Int32Array::from_value(owner.attempt, rows)),
            ];
            columns.extend_from_slice(batch.columns());
            writer.write(&RecordBatch::try_new(schema.clone(), columns)?)?;
        }
    }
    writer.into_inner()
}

/// Rows with no time come last.
fn in_time_order(parts: &[Part]) -> std::result::Result<Vec<RecordBatch>, ArrowError> {
    let mut keys: Vec<(i64, u32)> = Vec::with_capacity(parts.iter().map(|part| part.rows.num_rows()).sum());
    for part in parts {
        let times = part.rows.column(0).as_primitive::<Int64Type>().iter();
        keys.extend(times.map(|time| time.unwrap_or(i64::MAX)).zip(keys.len() as u32..));
    }
    if keys.is_sorted() {
        return Ok(parts.iter().map(|part| part.rows.clone()).collect());
    }
    sort_nearly_sorted(&mut keys);
    let order = UInt32Array::from_iter_values(keys.into_iter().map(|(_, row)| row));
    let reorder = |at: usize| {
        let pieces: Vec<&dyn Array> = parts.iter().map(|part| part.rows.column(at).as_ref()).collect();
        let column = concat(&pieces)?;
        if column.null_count() == column.len() { Ok(column) } else { take(&column, &order, None) }
    };
    let columns = (0..parts[0].rows.num_columns()).map(reorder).collect::<std::result::Result<_, _>>()?;
    Ok(vec![RecordBatch::try_new(parts[0].rows.schema(), columns)?])
}

/// Rows come in the order of their ends, so most are only a few places out. Insertion sort is several
/// times faster on those, and gives way to the general sort if it has to move too much.
fn sort_nearly_sorted(keys: &mut [(i64, u32)]) {
    let mut moves_left = 8 * keys.len();
    for next in 1..keys.len() {
        let (key, mut at) = (keys[next], next);
        while at > 0 && keys[at - 1].0 > key.0 {
            keys[at] = keys[at - 1];
            at -= 1;
        }
        keys[at] = key;
        match moves_left.checked_sub(next - at) {
            Some(left) => moves_left = left,
            None => return keys.sort_by_key(|&(time, _)| time),
        }
    }
}

fn properties(table: Table) -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .set_data_page_row_count_limit(ROW_GROUP_ROWS)
        .set_write_batch_size(WRITE_ROWS)
        .set_statistics_enabled(EnabledStatistics::None);
    for (at, field) in table.stored_schema().fields().iter().enumerate() {
        let name = field.name().as_str();
        if at == OWNER_COLUMNS.len() || PRUNED_BY.contains(&name) {
            properties = properties.set_column_statistics_enabled(name.into(), EnabledStatistics::Chunk);
        }
        // Numbers get no dictionary: zstd finds the repeats of a step in plain ones, and for less.
        if field.data_type().is_integer() {
            let encoding = if name.ends_with("_ns") || name == "correlation" {
                Encoding::DELTA_BINARY_PACKED
            } else {
                Encoding::PLAIN
            };
            properties = properties
                .set_column_dictionary_enabled(name.into(), false)
                .set_column_encoding(name.into(), encoding);
        }
    }
    properties.build()
}

#[cfg(test)]
mod tests {
    use arrow_schema::DataType;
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
    fn sorting_is_stable_however_far_rows_are_out() {
        for spread in [1, 5, 10_000] {
            let mut keys: Vec<_> =
                (0..2000u32).map(|row| (i64::from(row / 2 + row * 7919 % spread), row)).collect();
            let mut expected = keys.clone();
            expected.sort();
            sort_nearly_sorted(&mut keys);
            assert_eq!(keys, expected);
        }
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
