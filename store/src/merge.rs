//! Merges Parquet files of one table into one, sorted by rank and time. Only one column is decoded at a
//! time, so it needs about 30 bytes a row beside the files themselves.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow_array::builder::{Int32Builder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef, DictionaryArray, Int32Array, RecordBatch, UInt32Array};
use arrow_schema::DataType;
use arrow_select::concat::concat;
use arrow_select::take::take;
use bytes::Bytes;
use gputrace_schema::{OWNER_COLUMNS, Table, owners};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::arrow::arrow_writer::compute_leaves;
use parquet::basic::Type;
use parquet::errors::{ParquetError, Result};

use crate::EncodedFile;
use crate::file::{ROW_GROUP_ROWS, writer};

const RANK: usize = 1;
/// Uncompressed. Text that compresses well could otherwise take any amount of memory.
const MAX_TEXT_BYTES: i64 = 128 << 20;

/// By process. Rows of the others keep their rank.
pub type Ranks = HashMap<String, Option<i32>>;

struct Inputs(Vec<(Bytes, ArrowReaderMetadata)>);

/// In the order of a file's rows: ranks first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Owner {
    has_no_rank: bool,
    rank: Option<i32>,
    attempt: i32,
    process: String,
}

impl Inputs {
    /// The first few that fit, and at least one.
    fn open(table: Table, files: &[Bytes]) -> Result<Self> {
        let (mut inputs, mut text_bytes, schema) = (Vec::new(), 0i64, table.stored_schema());
        for bytes in files {
            let file =
                ArrowReaderMetadata::load(bytes, ArrowReaderOptions::new().with_schema(schema.clone()))?;
            let columns = file.metadata().row_groups().iter().flat_map(|group| group.columns());
            let texts = columns.filter(|column| column.column_type() == Type::BYTE_ARRAY);
            text_bytes = texts.map(|column| column.uncompressed_size()).fold(text_bytes, i64::saturating_add);
            if text_bytes > MAX_TEXT_BYTES && !inputs.is_empty() {
                break;
            }
            inputs.push((bytes.clone(), file));
        }
        Ok(Self(inputs))
    }

    /// A row group at a time: in a batch that spanned two dictionaries, every row's text would be copied.
    fn read(&self, columns: &[usize], mut visit: impl FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        for (bytes, file) in &self.0 {
            let mask = ProjectionMask::roots(file.parquet_schema(), columns.iter().copied());
            for group in 0..file.metadata().num_row_groups() {
                let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(bytes.clone(), file.clone());
                let builder = builder.with_row_groups(vec![group]).with_projection(mask.clone());
                for batch in builder.with_batch_size(ROW_GROUP_ROWS).build()? {
                    visit(batch?)?;
                }
            }
        }
        Ok(())
    }

    fn values(&self, column: usize) -> Result<ArrayRef> {
        let mut pieces = Vec::new();
        self.read(&[column], |batch| {
            pieces.push(batch.column(0).clone());
            Ok(())
        })?;
        Ok(concat(&Vec::from_iter(pieces.iter().map(AsRef::as_ref)))?)
    }

    /// With one dictionary for all files.
    fn texts(&self, column: usize, rows: usize) -> Result<ArrayRef> {
        let (mut keys, mut values) = (Int32Builder::with_capacity(rows), StringBuilder::new());
        let mut known = HashMap::<Box<str>, i32>::new();
        self.read(&[column], |batch| {
            let piece = batch.column(0).as_dictionary::<Int32Type>();
            let (texts, mut mapped) = (piece.values().as_string::<i32>(), vec![None; piece.values().len()]);
            let mut key_of = |text: &str| {
                known.get(text).copied().unwrap_or_else(|| {
                    let key = known.len() as i32;
                    values.append_value(text);
                    known.insert(text.into(), key);
                    key
                })
            };
            for key in piece.keys_iter() {
                keys.append_option(
                    key.map(|key| *mapped[key].get_or_insert_with(|| key_of(texts.value(key)))),
                );
            }
            Ok(())
        })?;
        Ok(Arc::new(DictionaryArray::try_new(keys.finish(), Arc::new(values.finish()))?))
    }

    /// Which row goes where, and the owners in that order with their numbers of rows.
    fn order(&self, ranks: &Ranks) -> Result<(UInt32Array, Vec<(Owner, usize)>)> {
        let rows: i64 = self.0.iter().map(|(_, file)| file.metadata().file_metadata().num_rows()).sum();
        let mut keys = Vec::<(i64, u32, u32)>::with_capacity(rows.clamp(0, 1 << 24) as usize);
        let mut numbers = BTreeMap::<Owner, u32>::new();
        self.read(&Vec::from_iter(0..=OWNER_COLUMNS.len()), |batch| {
            let (times, mut last) = (batch.column(OWNER_COLUMNS.len()).as_primitive::<Int64Type>(), None);
            for (owner, time) in owners(&batch)?.zip(times) {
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
                keys.push((time.unwrap_or(i64::MAX), number, keys.len() as u32));
            }
            Ok(())
        })?;
        let mut places = vec![0; numbers.len()];
        numbers.values().zip(0u32..).for_each(|(&number, place)| places[number as usize] = place);
        keys.iter_mut().for_each(|(_, owner, _)| *owner = places[*owner as usize]);
        keys.sort_unstable_by_key(|&(time, owner, row)| (owner, time, row));
        let counts = keys.chunk_by(|one, next| one.1 == next.1).map(<[_]>::len);
        let owners = numbers.into_keys().zip(counts).collect();
        Ok((UInt32Array::from_iter_values(keys.iter().map(|&(.., row)| row)), owners))
    }
}

/// Also tells how many of the files went into it. This is processor work.
pub fn merge(table: Table, files: &[Bytes], ranks: &Ranks) -> Result<(EncodedFile, usize)> {
    let inputs = Inputs::open(table, files)?;
    let (order, owners) = inputs.order(ranks)?;
    let (mut file, factory) = writer(table)?.into_serialized_writer()?;
    let mut groups = Vec::new();
    for (number, start) in (0..order.len()).step_by(ROW_GROUP_ROWS).enumerate() {
        let rows = ROW_GROUP_ROWS.min(order.len() - start);
        groups.push((start, rows, factory.create_column_writers(number)?.into_iter(), Vec::new()));
    }
    for (at, field) in table.stored_schema().fields().iter().enumerate() {
        let column: ArrayRef = match field.data_type() {
            _ if at == RANK => {
                let ranks = owners.iter().flat_map(|(owner, rows)| std::iter::repeat_n(owner.rank, *rows));
                Arc::new(Int32Array::from(Vec::from_iter(ranks)))
            }
            DataType::Dictionary(..) => inputs.texts(at, order.len())?,
            _ => inputs.values(at)?,
        };
        if column.len() != order.len() {
            return Err(ParquetError::General(format!(
                "the column `{}` has too few or too many rows",
                field.name()
            )));
        }
        for (start, rows, writers, chunks) in &mut groups {
            let sorted = match at {
                RANK => column.slice(*start, *rows),
                _ => take(&column, &order.slice(*start, *rows), None)?,
            };
            let mut writer = writers.next().ok_or(ParquetError::General("the schema ends early".into()))?;
            compute_leaves(field, &sorted)?.iter().try_for_each(|leaf| writer.write(leaf))?;
            chunks.push(writer.close()?);
        }
    }
    for (.., chunks) in groups {
        let mut row_group = file.next_row_group()?;
        chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut row_group))?;
        row_group.close()?;
    }
    let mut attempts = BTreeMap::new();
    owners.iter().for_each(|(owner, rows)| *attempts.entry(owner.attempt).or_default() += *rows as u64);
    Ok((EncodedFile { table, attempts, bytes: file.into_inner()?.into() }, inputs.0.len()))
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
