//! One column of all the files that are merged. Each column uses the memory of the one before.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::builder::StringBuilder;
use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef, BooleanArray, DictionaryArray, Int32Array, Int64Array};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_schema::{ArrowError, DataType};

type Result<T> = std::result::Result<T, ArrowError>;

pub struct Cells {
    /// Text is its key in `Texts`.
    values: Vec<i64>,
    valid: Vec<bool>,
    has_nulls: bool,
}

/// One dictionary for all files.
#[derive(Default)]
pub struct Texts {
    values: StringBuilder,
    keys: HashMap<Box<str>, i64>,
    /// The dictionary of the last batch, and the keys of those of its texts that were met.
    last: Option<(ArrayRef, Vec<Option<i64>>)>,
}

impl Texts {
    fn keys_of<'a>(&'a mut self, piece: &'a DictionaryArray<Int32Type>) -> impl Iterator<Item = i64> {
        self.last.take_if(|(last, _)| !Arc::ptr_eq(last, piece.values()));
        let texts = piece.values().as_string::<i32>();
        let (_, mapped) = self.last.get_or_insert_with(|| (piece.values().clone(), vec![None; texts.len()]));
        let mut key_of = |text: &str| {
            self.keys.get(text).copied().unwrap_or_else(|| {
                let key = self.keys.len() as i64;
                self.values.append_value(text);
                self.keys.insert(text.into(), key);
                key
            })
        };
        piece
            .keys_iter()
            .map(move |own| own.map_or(0, |own| *mapped[own].get_or_insert_with(|| key_of(texts.value(own)))))
    }

    pub fn finish(mut self) -> ArrayRef {
        Arc::new(self.values.finish())
    }
}

fn unknown(kind: &DataType) -> ArrowError {
    ArrowError::SchemaError(format!("no table has a column of {kind}"))
}

impl Cells {
    pub fn with_capacity(rows: usize) -> Self {
        Self { values: Vec::with_capacity(rows), valid: Vec::with_capacity(rows), has_nulls: false }
    }

    pub fn clear(&mut self) {
        self.values.clear();
        self.valid.clear();
        self.has_nulls = false;
    }

    pub fn count(&self) -> usize {
        self.values.len()
    }

    pub fn get(&self, row: u32) -> Option<i64> {
        self.valid[row as usize].then(|| self.values[row as usize])
    }

    pub fn append(&mut self, piece: &dyn Array, texts: &mut Texts) -> Result<()> {
        let values = &mut self.values;
        match piece.data_type() {
            DataType::Int64 => values.extend_from_slice(piece.as_primitive::<Int64Type>().values()),
            DataType::Int32 => values
                .extend(piece.as_primitive::<Int32Type>().values().iter().map(|&value| i64::from(value))),
            DataType::Boolean => values.extend(piece.as_boolean().values().iter().map(i64::from)),
            DataType::Dictionary(..) => values.extend(texts.keys_of(piece.as_dictionary())),
            other => return Err(unknown(other)),
        }
        match piece.nulls().filter(|nulls| (1..piece.len()).contains(&nulls.null_count())) {
            Some(nulls) => self.valid.extend(nulls.iter()),
            None => self.valid.resize(values.len(), piece.null_count() == 0),
        }
        self.has_nulls |= piece.null_count() > 0;
        Ok(())
    }

    pub fn take(&self, rows: &[u32], kind: &DataType, texts: &ArrayRef) -> Result<ArrayRef> {
        let values = rows.iter().map(|&row| self.values[row as usize]);
        let valid = || BooleanBuffer::collect_bool(rows.len(), |at| self.valid[rows[at] as usize]);
        let nulls = self.has_nulls.then(valid).map(NullBuffer::new);
        let narrow = |nulls| Int32Array::new(values.clone().map(|value| value as i32).collect(), nulls);
        Ok(match kind {
            DataType::Int64 => Arc::new(Int64Array::new(values.collect(), nulls)),
            DataType::Int32 => Arc::new(narrow(nulls)),
            DataType::Boolean => Arc::new(BooleanArray::new(values.map(|value| value != 0).collect(), nulls)),
            DataType::Dictionary(..) => Arc::new(DictionaryArray::try_new(narrow(nulls), texts.clone())?),
            other => return Err(unknown(other)),
        })
    }
}
