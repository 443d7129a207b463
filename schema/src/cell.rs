//! How one Rust value maps to an Arrow column, for writing and for reading.

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, BooleanArray, Int32Array, Int64Array, StringArray};
use arrow_schema::DataType;

use crate::builder::ColumnBuilder;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnType {
    Int32,
    Int64,
    Bool,
    Text,
}

impl ColumnType {
    /// Text is a dictionary in memory and on the wire. Parquet files show it as plain strings.
    pub fn arrow(self) -> DataType {
        match self {
            Self::Int32 => DataType::Int32,
            Self::Int64 => DataType::Int64,
            Self::Bool => DataType::Boolean,
            Self::Text => DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8)),
        }
    }

    pub fn sql(self) -> &'static str {
        match self {
            Self::Int32 => "int32",
            Self::Int64 => "int64",
            Self::Bool => "bool",
            Self::Text => "text",
        }
    }
}

/// A column downcast once, so that reading a cell is a match and an index.
pub enum ColumnView<'a> {
    Int32(&'a Int32Array),
    Int64(&'a Int64Array),
    Bool(&'a BooleanArray),
    Text(&'a StringArray),
    Dictionary(&'a Int32Array, &'a StringArray),
    Absent,
}

impl<'a> ColumnView<'a> {
    pub fn of(array: &'a ArrayRef, expected: ColumnType) -> Option<Self> {
        Some(match expected {
            ColumnType::Int32 => Self::Int32(array.as_primitive_opt()?),
            ColumnType::Int64 => Self::Int64(array.as_primitive_opt()?),
            ColumnType::Bool => Self::Bool(array.as_boolean_opt()?),
            ColumnType::Text => match array.as_dictionary_opt::<Int32Type>() {
                Some(dictionary) => Self::Dictionary(dictionary.keys(), dictionary.values().as_string_opt()?),
                None => Self::Text(array.as_string_opt()?),
            },
        })
    }
}

pub trait Cell<'a>: Copy + Default {
    const TYPE: ColumnType;
    const NULLABLE: bool = false;
    fn write(self, column: &mut ColumnBuilder, row: usize);
    fn read(column: &ColumnView<'a>, row: usize) -> Option<Self>;
}

macro_rules! scalar_cell {
    ($type:ty, $variant:ident) => {
        impl<'a> Cell<'a> for $type {
            const TYPE: ColumnType = ColumnType::$variant;

            #[inline]
            fn write(self, column: &mut ColumnBuilder, row: usize) {
                if let ColumnBuilder::$variant(builder) = column {
                    builder.set(row, self);
                }
            }

            #[inline]
            fn read(column: &ColumnView<'a>, row: usize) -> Option<Self> {
                match column {
                    ColumnView::$variant(array) if array.is_valid(row) => Some(array.value(row)),
                    _ => None,
                }
            }
        }
    };
}

scalar_cell!(i32, Int32);
scalar_cell!(i64, Int64);
scalar_cell!(bool, Bool);

impl<'a> Cell<'a> for &'a str {
    const TYPE: ColumnType = ColumnType::Text;

    #[inline]
    fn write(self, column: &mut ColumnBuilder, row: usize) {
        if let ColumnBuilder::Text(builder) = column {
            builder.set(row, self);
        }
    }

    #[inline]
    fn read(column: &ColumnView<'a>, row: usize) -> Option<Self> {
        match column {
            ColumnView::Text(array) if array.is_valid(row) => Some(array.value(row)),
            ColumnView::Dictionary(keys, values) if keys.is_valid(row) => {
                Some(values.value(keys.value(row) as usize))
            }
            _ => None,
        }
    }
}

impl<'a, T: Cell<'a>> Cell<'a> for Option<T> {
    const TYPE: ColumnType = T::TYPE;
    const NULLABLE: bool = true;

    #[inline]
    fn write(self, column: &mut ColumnBuilder, row: usize) {
        if let Some(value) = self {
            value.write(column, row);
        }
    }

    #[inline]
    fn read(column: &ColumnView<'a>, row: usize) -> Option<Self> {
        Some(T::read(column, row))
    }
}
