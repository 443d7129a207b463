//! The machinery behind `tables.rs`: what a table, a column and a row type are.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, Field, Schema, SchemaRef};

use crate::builder::ColumnBuilder;
use crate::cell::{Cell, ColumnType, ColumnView};
pub use crate::tables::Table;

#[derive(Clone, Copy, Debug)]
pub struct Column {
    pub name: &'static str,
    pub kind: ColumnType,
    pub nullable: bool,
    pub doc: &'static str,
}

/// The columns that lead every stored table. The aggregator adds them, so batches do not carry them.
pub const OWNER_COLUMNS: [Column; 3] = [
    Column { name: "process", kind: ColumnType::Text, nullable: false, doc: "The process's random id." },
    Column {
        name: "rank",
        kind: ColumnType::Int32,
        nullable: true,
        doc: "The rank known when the row was sent. Null for helpers and where no launcher gives one.",
    },
    Column {
        name: "attempt",
        kind: ColumnType::Int32,
        nullable: false,
        doc: "Which set of ranks under this job name, from 0.",
    },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner<'a> {
    pub process: &'a str,
    pub rank: Option<i32>,
    pub attempt: i32,
}

/// The owner of each row of a stored batch.
pub fn owners(batch: &RecordBatch) -> Result<impl Iterator<Item = Owner<'_>>, ArrowError> {
    let views = views(batch, &OWNER_COLUMNS)?;
    Ok((0..batch.num_rows()).map(move |row| Owner {
        process: Cell::read(&views[0], row).unwrap_or_default(),
        rank: Cell::read(&views[1], row),
        attempt: Cell::read(&views[2], row).unwrap_or_default(),
    }))
}

pub trait Row<'a>: Sized {
    const TABLE: Table;

    #[doc(hidden)]
    fn write(&self, columns: &mut [ColumnBuilder], row: usize);

    #[doc(hidden)]
    fn from_views(columns: &[ColumnView<'a>], row: usize) -> Self;

    /// The rows of a batch of this table, from the wire or from a store.
    fn read(batch: &'a RecordBatch) -> Result<impl Iterator<Item = Self>, ArrowError> {
        let views = views(batch, Self::TABLE.columns())?;
        Ok((0..batch.num_rows()).map(move |row| Self::from_views(&views, row)))
    }

    /// The rows of a batch that has only some of the columns. The rest read as their defaults.
    fn read_some(batch: &'a RecordBatch) -> Result<impl Iterator<Item = Self>, ArrowError> {
        let view_or_absent = |column: &Column| match batch.column_by_name(column.name) {
            Some(_) => view(batch, column),
            None => Ok(ColumnView::Absent),
        };
        let views = Self::TABLE.columns().iter().map(view_or_absent).collect::<Result<Vec<_>, _>>()?;
        Ok((0..batch.num_rows()).map(move |row| Self::from_views(&views, row)))
    }
}

fn view<'a>(batch: &'a RecordBatch, column: &Column) -> Result<ColumnView<'a>, ArrowError> {
    let found = batch.column_by_name(column.name).and_then(|array| ColumnView::of(array, column.kind));
    found.ok_or_else(|| ArrowError::SchemaError(format!("no {} column `{}`", column.kind.sql(), column.name)))
}

fn views<'a>(batch: &'a RecordBatch, columns: &[Column]) -> Result<Vec<ColumnView<'a>>, ArrowError> {
    columns.iter().map(|column| view(batch, column)).collect()
}

impl Table {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|table| table.name() == name)
    }

    /// Per-event tables, which are the first to go when the spool is full.
    pub fn is_detail(self) -> bool {
        matches!(
            self,
            Self::Kernels | Self::Copies | Self::Calls | Self::Ranges | Self::Collectives | Self::Memory
        )
    }

    pub fn wire_schema(self) -> SchemaRef {
        schema(self.columns().iter())
    }

    pub fn stored_schema(self) -> SchemaRef {
        schema(OWNER_COLUMNS.iter().chain(self.columns()))
    }
}

fn schema<'a>(columns: impl Iterator<Item = &'a Column>) -> SchemaRef {
    let fields = columns.map(|column| Field::new(column.name, column.kind.arrow(), column.nullable));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// Declares tables. A table's first column is its time, by which files are sorted. Each gets `attrs`.
macro_rules! tables {
    ($(
        #[doc = $table_doc:literal]
        $variant:ident, $name:literal, $row:ident<$a:lifetime> {
            $( $(#[doc = $doc:literal])+ $column:ident: $type:ty, )+
        }
    )+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Table {
            $( #[doc = $table_doc] $variant, )+
        }

        impl Table {
            pub const ALL: [Self; [$($name),+].len()] = [$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            pub fn doc(self) -> &'static str {
                match self { $(Self::$variant => $table_doc.trim(),)+ }
            }

            pub fn columns(self) -> &'static [$crate::Column] {
                match self { $(Self::$variant => $row::COLUMNS,)+ }
            }
        }

        $(
            #[doc = $table_doc]
            #[derive(Clone, Copy, Debug, Default, PartialEq)]
            pub struct $row<$a> {
                $( $(#[doc = $doc])+ pub $column: $type, )+
                pub attrs: Option<&$a str>,
            }

            impl<$a> $row<$a> {
                const COLUMNS: &'static [$crate::Column] = &[
                    $( $crate::Column {
                        name: stringify!($column),
                        kind: <$type as $crate::cell::Cell>::TYPE,
                        nullable: <$type as $crate::cell::Cell>::NULLABLE,
                        doc: concat!($($doc),+),
                    }, )+
                    $crate::Column {
                        name: "attrs",
                        kind: $crate::cell::ColumnType::Text,
                        nullable: true,
                        doc: "Further fields, as a JSON object. Usually null.",
                    },
                ];
            }

            impl<$a> $crate::Row<$a> for $row<$a> {
                const TABLE: Table = Table::$variant;

                #[inline]
                fn write(&self, columns: &mut [$crate::builder::ColumnBuilder], row: usize) {
                    let [$($column,)+ attrs] = columns else { unreachable!("one builder a column") };
                    $( $crate::cell::Cell::write(self.$column, $column, row); )+
                    $crate::cell::Cell::write(self.attrs, attrs, row);
                }

                #[inline]
                fn from_views(columns: &[$crate::cell::ColumnView<$a>], row: usize) -> Self {
                    let [$($column,)+ attrs] = columns else { unreachable!("one view a column") };
                    Self {
                        $( $column: $crate::cell::Cell::read($column, row).unwrap_or_default(), )+
                        attrs: $crate::cell::Cell::read(attrs, row),
                    }
                }
            }
        )+
    };
}

pub(crate) use tables;
