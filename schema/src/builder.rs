//! Turns typed rows into Arrow batches.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow_array::builder::{BooleanBuilder, Int32Builder, Int64Builder};
use arrow_array::{ArrayRef, DictionaryArray, Int32Array, RecordBatch, StringArray, new_null_array};
use foldhash::fast::FixedState;
use hashbrown::HashTable;

use crate::cell::ColumnType;
use crate::{Row, Table};

/// Rows of any tables, waiting to become one batch a table.
#[derive(Default)]
pub struct Rows {
    tables: [Vec<ColumnBuilder>; Table::ALL.len()],
}

impl Rows {
    #[inline]
    pub fn push<'a, R: Row<'a>>(&mut self, row: &R) {
        let columns = &mut self.tables[R::TABLE as usize];
        if columns.is_empty() {
            columns.extend(R::TABLE.columns().iter().map(|column| ColumnBuilder::new(column.kind)));
        }
        row.write(columns);
    }

    /// The tables that have rows, without the owner columns.
    pub fn finish(self) -> impl Iterator<Item = (Table, RecordBatch)> {
        Table::ALL.into_iter().zip(self.tables).filter(|(_, columns)| !columns.is_empty()).map(
            |(table, columns)| {
                let arrays = columns.into_iter().map(ColumnBuilder::finish).collect();
                let batch = RecordBatch::try_new(table.wire_schema(), arrays)
                    .expect("the row type and the schema come from one declaration");
                (table, batch)
            },
        )
    }
}

/// A text column that holds `value` in every row.
pub fn constant_text(value: &str, rows: usize) -> ArrayRef {
    Arc::new(DictionaryArray::new(Int32Array::from_value(0, rows), Arc::new(StringArray::from(vec![value]))))
}

pub enum ColumnBuilder {
    Int32(Int32Builder),
    Int64(Int64Builder),
    Bool(BooleanBuilder),
    Text(TextBuilder),
}

impl ColumnBuilder {
    fn new(kind: ColumnType) -> Self {
        match kind {
            ColumnType::Int32 => Self::Int32(Int32Builder::with_capacity(0)),
            ColumnType::Int64 => Self::Int64(Int64Builder::with_capacity(0)),
            ColumnType::Bool => Self::Bool(BooleanBuilder::with_capacity(0)),
            ColumnType::Text => Self::Text(TextBuilder::new()),
        }
    }

    #[inline]
    pub fn append_null(&mut self) {
        match self {
            Self::Int32(builder) => builder.append_null(),
            Self::Int64(builder) => builder.append_null(),
            Self::Bool(builder) => builder.append_null(),
            Self::Text(builder) => builder.keys.append_null(),
        }
    }

    fn finish(self) -> ArrayRef {
        match self {
            Self::Int32(mut builder) => Arc::new(builder.finish()),
            Self::Int64(mut builder) => Arc::new(builder.finish()),
            Self::Bool(mut builder) => Arc::new(builder.finish()),
            Self::Text(builder) => builder.finish(),
        }
    }
}

/// A dictionary builder that skips the hash when a value repeats, as most text columns' values do.
pub struct TextBuilder {
    keys: Int32Builder,
    values: Vec<Box<str>>,
    index: HashTable<i32>,
    last: i32,
}

impl TextBuilder {
    fn new() -> Self {
        Self { keys: Int32Builder::with_capacity(0), values: Vec::new(), index: HashTable::new(), last: 0 }
    }

    #[inline]
    pub fn append(&mut self, value: &str) {
        if self.values.get(self.last as usize).is_none_or(|last| **last != *value) {
            self.last = self.key_of(value);
        }
        self.keys.append_value(self.last);
    }

    fn key_of(&mut self, value: &str) -> i32 {
        let hash = |text: &str| FixedState::default().hash_one(text);
        let values = &self.values;
        let next = values.len() as i32;
        let entry = self.index.entry(
            hash(value),
            |&key| *values[key as usize] == *value,
            |&key| hash(&values[key as usize]),
        );
        let key = *entry.or_insert(next).get();
        if key == next {
            self.values.push(value.into());
        }
        key
    }

    fn finish(mut self) -> ArrayRef {
        let keys = self.keys.finish();
        if self.values.is_empty() {
            return new_null_array(&ColumnType::Text.arrow(), keys.len());
        }
        Arc::new(DictionaryArray::new(keys, Arc::new(StringArray::from_iter_values(&self.values))))
    }
}
