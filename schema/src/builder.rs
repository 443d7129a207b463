//! Turns typed rows into Arrow batches. Many cells are null, so a null costs nothing when it is pushed:
//! a column notices the rows that it missed at its next value.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow_array::{
    ArrayRef, BooleanArray, DictionaryArray, Int32Array, Int64Array, RecordBatch, StringArray,
};
use arrow_buffer::{NullBuffer, NullBufferBuilder};
use foldhash::fast::FixedState;
use hashbrown::HashTable;

use crate::cell::ColumnType;
use crate::recent::Recent;
use crate::{Row, Table};

/// Rows of any tables, waiting to become one batch a table.
#[derive(Default)]
pub struct Rows {
    tables: [(usize, Vec<ColumnBuilder>); Table::ALL.len()],
}

impl Rows {
    #[inline]
    pub fn push<'a, R: Row<'a>>(&mut self, row: &R) {
        let (count, columns) = &mut self.tables[R::TABLE as usize];
        if columns.is_empty() {
            columns.extend(R::TABLE.columns().iter().map(|column| ColumnBuilder::new(column.kind)));
        }
        row.write(columns, *count);
        *count += 1;
    }

    /// The tables that have rows, without the owner columns.
    pub fn finish(self) -> impl Iterator<Item = (Table, RecordBatch)> {
        Table::ALL.into_iter().zip(self.tables).filter(|&(_, (count, _))| count > 0).map(
            |(table, (count, columns))| {
                let arrays = columns.into_iter().map(|column| column.finish(count)).collect();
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
    Int32(Values<i32>),
    Int64(Values<i64>),
    Bool(Values<bool>),
    Text(TextBuilder),
}

impl ColumnBuilder {
    pub(crate) fn new(kind: ColumnType) -> Self {
        match kind {
            ColumnType::Int32 => Self::Int32(Values::new()),
            ColumnType::Int64 => Self::Int64(Values::new()),
            ColumnType::Bool => Self::Bool(Values::new()),
            ColumnType::Text => Self::Text(TextBuilder {
                keys: Values::new(),
                texts: Vec::new(),
                index: HashTable::new(),
                recent: Recent::default(),
            }),
        }
    }

    pub(crate) fn finish(self, rows: usize) -> ArrayRef {
        match self {
            Self::Int32(values) => {
                Arc::new(values.finish(rows, |values, nulls| Int32Array::new(values.into(), nulls)))
            }
            Self::Int64(values) => {
                Arc::new(values.finish(rows, |values, nulls| Int64Array::new(values.into(), nulls)))
            }
            Self::Bool(values) => {
                Arc::new(values.finish(rows, |values, nulls| BooleanArray::new(values.into(), nulls)))
            }
            Self::Text(TextBuilder { keys, texts, .. }) => {
                let keys = keys.finish(rows, |keys, nulls| Int32Array::new(keys.into(), nulls));
                Arc::new(DictionaryArray::new(keys, Arc::new(StringArray::from_iter_values(&texts))))
            }
        }
    }
}

pub struct Values<T> {
    values: Vec<T>,
    /// It lags behind: the values past its end are all valid.
    validity: NullBufferBuilder,
}

impl<T: Copy + Default> Values<T> {
    fn new() -> Self {
        Self { values: Vec::new(), validity: NullBufferBuilder::new(0) }
    }

    #[inline]
    pub fn set(&mut self, row: usize, value: T) {
        if self.values.len() < row {
            self.fill_with_nulls(row);
        }
        self.values.push(value);
    }

    #[cold]
    fn fill_with_nulls(&mut self, rows: usize) {
        self.validity.append_n_non_nulls(self.values.len() - self.validity.len());
        if rows > self.values.len() {
            self.validity.append_n_nulls(rows - self.values.len());
            self.values.resize(rows, T::default());
        }
    }

    fn finish<A>(mut self, rows: usize, make: impl FnOnce(Vec<T>, Option<NullBuffer>) -> A) -> A {
        self.fill_with_nulls(rows);
        make(self.values, self.validity.finish())
    }
}

pub struct TextBuilder {
    keys: Values<i32>,
    texts: Vec<Box<str>>,
    index: HashTable<i32>,
    recent: Recent,
}

impl TextBuilder {
    #[inline]
    pub fn set(&mut self, row: usize, text: &str) {
        let guess = *self.recent.guess(text) as i32;
        let key = self.guessed_key_of(text.as_bytes(), guess);
        if key != guess {
            *self.recent.guess(text) = key as u32;
        }
        self.keys.set(row, key);
    }

    #[inline]
    pub(crate) fn set_key(&mut self, row: usize, key: i32) {
        self.keys.set(row, key);
    }

    /// A right guess saves hashing the text.
    #[inline]
    pub(crate) fn guessed_key_of(&mut self, text: &[u8], guess: i32) -> i32 {
        let is_right = self.texts.get(guess as usize).is_some_and(|guessed| guessed.as_bytes() == text);
        if is_right { guess } else { self.key_of(text) }
    }

    pub(crate) fn key_of(&mut self, text: &[u8]) -> i32 {
        let hash = |text: &[u8]| FixedState::default().hash_one(text);
        let texts = &self.texts;
        let next = texts.len() as i32;
        let known = |&key: &i32| texts[key as usize].as_bytes();
        let entry = self.index.entry(hash(text), |key| known(key) == text, |key| hash(known(key)));
        let key = *entry.or_insert(next).get();
        if key == next {
            self.texts.push(String::from_utf8_lossy(text).into());
        }
        key
    }
}
