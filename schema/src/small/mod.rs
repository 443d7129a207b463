//! Tables of a few rows, kept as they came off the wire. Thousands of ranks send several each second, and making
//! Arrow arrays of each costs many times what its rows do.
//!
//! Only what `ipc::encode` writes is read here. Anything else, sound or not, is left to `ipc::decode`.

mod head;
mod merge;
mod messages;
mod texts;

use std::sync::Arc;

use arrow_array::RecordBatch;
pub(crate) use head::Head;
pub(crate) use messages::head_bytes;
use messages::{END, Messages, bit, int32, size};
use texts::Texts;

use crate::cell::ColumnType;
use crate::{OWNER_COLUMNS, Table};

/// From about here on, whole columns are quicker than single cells.
const MAX_ROWS: usize = 2048;

/// Where a column's buffers begin in the stream.
#[derive(Clone, Copy, Debug, Default)]
struct Place {
    has_values: bool,
    validity: Option<u32>,
    values: u32,
    /// With whether they are in the head.
    texts: Option<(Texts, bool)>,
}

/// Every place and key in it has been checked.
#[derive(Debug)]
pub struct SmallRows {
    head: Arc<Head>,
    /// What follows the head.
    stream: Vec<u8>,
    rows: usize,
    places: Vec<Place>,
}

impl SmallRows {
    /// Gives the stream back if it is not for this.
    pub(crate) fn of(table: Table, head: &Arc<Head>, stream: Vec<u8>) -> Result<Self, Vec<u8>> {
        match Self::places(table, head, &stream) {
            Some((rows, places)) => Ok(Self { head: head.clone(), stream, rows, places }),
            None => Err(stream),
        }
    }

    fn places(table: Table, head: &Head, stream: &[u8]) -> Option<(usize, Vec<Place>)> {
        let (known, columns, mut messages) =
            (head.texts.as_ref()?, table.columns(), Messages { stream, at: 0 });
        let (mut places, mut id) = (vec![Place::default(); columns.len()], 0);
        for (_, place) in
            columns.iter().zip(&mut places).filter(|(column, _)| column.kind == ColumnType::Text)
        {
            let texts = known.get(id).copied().or_else(|| Texts::next(&mut messages, id))?;
            (place.texts, id) = (Some((texts, id < known.len())), id + 1);
        }
        let mut body = messages.next(|message| message.header_as_record_batch())?;
        let rows = size(body.batch.length()).filter(|rows| (1..=MAX_ROWS).contains(rows))?;
        for (at, (column, place)) in columns.iter().zip(&mut places).enumerate() {
            let (nulls, validity) =
                body.validity(at, rows).filter(|&(nulls, _)| nulls == 0 || column.nullable)?;
            let (values, bytes) = body.buffer(match column.kind {
                ColumnType::Bool => rows.div_ceil(8),
                ColumnType::Int32 | ColumnType::Text => 4 * rows,
                ColumnType::Int64 => 8 * rows,
            })?;
            *place = Place { has_values: nulls < rows, validity, values, ..*place };
            let is_stray = |row, count| place.is_valid(stream, row) && int32(bytes, row) as u32 >= count;
            if let Some((texts, _)) = place.texts
                && place.has_values
                && (0..rows).any(|row| is_stray(row, texts.count))
            {
                return None;
            }
        }
        (known.len() <= id && stream[messages.at..] == END).then_some((rows, places))
    }

    pub fn count(&self) -> usize {
        self.rows
    }

    /// As it would have been by `ipc::decode`, but for the order.
    pub fn to_batch(&self, table: Table) -> RecordBatch {
        let stored = Self::merged(table, std::iter::once((String::new(), None, 0, vec![self])));
        RecordBatch::try_new(table.wire_schema(), stored.columns()[OWNER_COLUMNS.len()..].into())
            .expect("they are the same columns")
    }
}

impl Place {
    #[inline]
    fn is_valid(&self, stream: &[u8], row: usize) -> bool {
        self.validity.is_none_or(|at| bit(&stream[at as usize..], row))
    }
}
