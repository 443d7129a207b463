//! Decodes a stored file, a row group at a time: a batch that spanned two dictionaries would have to be hashed anew.

use std::sync::Arc;

use arrow_array::{RecordBatch, new_null_array};
use arrow_schema::{ArrowError, DataType};
use bytes::Bytes;
use gputrace_schema::Table;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Encoding;
use parquet::column::page::Page;
use parquet::errors::Result;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

pub const BATCH_ROWS: usize = 8192;
/// With its header.
const MAX_EMPTY_PAGE_BYTES: i64 = 32;

pub struct StoredFile {
    bytes: Bytes,
    footer: ArrowReaderMetadata,
}

impl StoredFile {
    pub fn open(table: Table, bytes: Bytes) -> Result<Self> {
        // With this schema text stays a dictionary, and a long name is not copied for every row.
        let options = ArrowReaderOptions::new().with_schema(table.stored_schema());
        Ok(Self { footer: ArrowReaderMetadata::load(&bytes, options)?, bytes })
    }

    pub fn groups(&self) -> &[RowGroupMetaData] {
        self.footer.metadata().row_groups()
    }

    /// `columns` are places in the table's stored schema, in rising order.
    pub fn batches(
        &self,
        group: usize,
        columns: &[usize],
    ) -> Result<impl Iterator<Item = std::result::Result<RecordBatch, ArrowError>> + Send + use<>> {
        let schema = Arc::new(self.footer.schema().project(columns)?);
        let are_null = Vec::from_iter(columns.iter().map(|&column| self.is_text_of_nulls(group, column)));
        let read = columns.iter().zip(&are_null).filter(|(_, is_null)| !**is_null).map(|(&column, _)| column);
        let reader =
            ParquetRecordBatchReaderBuilder::new_with_metadata(self.bytes.clone(), self.footer.clone())
                .with_row_groups(vec![group])
                .with_projection(ProjectionMask::roots(self.footer.parquet_schema(), read))
                .with_batch_size(BATCH_ROWS)
                .build()?;
        Ok(reader.map(move |batch| {
            let (_, read, rows) = batch?.into_parts();
            let mut read = read.into_iter();
            let columns = schema.fields().iter().zip(&are_null).filter_map(|(field, &is_null)| {
                if is_null { Some(new_null_array(field.data_type(), rows)) } else { read.next() }
            });
            RecordBatch::try_new(schema.clone(), columns.collect())
        }))
    }

    /// As `attrs` mostly is. The library would hash and compare each of its rows as an empty text, which on some
    /// processors takes longer than all other columns together. Damage is left for the library to report.
    fn is_text_of_nulls(&self, group: usize, column: usize) -> bool {
        let (field, group) = (self.footer.schema().field(column), &self.groups()[group]);
        let chunk = group.column(column);
        let is_short = |start| {
            (0..chunk.data_page_offset()).contains(&start)
                && chunk.data_page_offset() - start <= MAX_EMPTY_PAGE_BYTES
        };
        let has_no_text = |page: Result<Page>| match page {
            Ok(Page::DictionaryPage { num_values, .. }) => num_values == 0,
            page => page.is_ok_and(|page| page.encoding() == Encoding::RLE_DICTIONARY),
        };
        field.is_nullable()
            && matches!(field.data_type(), DataType::Dictionary(..))
            && chunk.dictionary_page_offset().is_some_and(is_short)
            && SerializedPageReader::new(self.bytes.clone().into(), chunk, group.num_rows() as usize, None)
                .is_ok_and(|mut pages| pages.all(has_no_text))
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::StringArray;
    use arrow_array::cast::AsArray;
    use arrow_array::types::Int32Type;
    use gputrace_schema::{RangeRow, Rows};
    use uuid::Uuid;

    use super::*;
    use crate::{Part, encode};

    #[test]
    fn only_a_column_with_no_text_at_all_is_passed_over() {
        let (rows, long) = (2 * BATCH_ROWS + 5, "x".repeat(60_000));
        for last in [None, Some(""), Some("a"), Some(long.as_str())] {
            let expected = Vec::from_iter((1..=rows).map(|row| last.filter(|_| row == rows)));
            let mut made = Rows::default();
            expected.iter().for_each(|&attrs| made.push(&RangeRow { attrs, ..RangeRow::default() }));
            let part = |(_, rows)| Part { process: Uuid::nil(), rank: None, attempt: 0, rows };
            let bytes = encode(Table::Ranges, made.finish().map(part).collect()).unwrap().bytes;
            let file = StoredFile::open(Table::Ranges, bytes).unwrap();
            let attrs = Table::Ranges.stored_schema().index_of("attrs").unwrap();
            assert_eq!(file.is_text_of_nulls(0, attrs), last.is_none());
            for columns in [vec![attrs], Vec::from_iter(0..=attrs)] {
                let batches = Vec::from_iter(file.batches(0, &columns).unwrap().map(|batch| batch.unwrap()));
                let found = batches.iter().flat_map(|batch| {
                    batch["attrs"].as_dictionary::<Int32Type>().downcast_dict::<StringArray>().unwrap()
                });
                assert!(found.eq(expected.iter().copied()));
            }
        }
    }
}
