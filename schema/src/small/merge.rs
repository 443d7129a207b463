//! Many processes' small tables as one batch.

use arrow_array::RecordBatch;

use super::SmallRows;
use super::messages::{bit, int32};
use crate::builder::{ColumnBuilder, TextBuilder};
use crate::byte_split::append_joined;
use crate::{OWNER_COLUMNS, Table};

const TIME: usize = 0;
const UNMAPPED: i32 = -1;

/// One column of one process, in the order of its parts. Text is its key in the column that is being built.
#[derive(Default)]
struct Cells {
    values: Vec<i64>,
    valid: Vec<bool>,
}

/// One text column's keys, by those of the last part that was read. Most share their texts with the one before.
#[derive(Default)]
struct Keys<'a> {
    stream: &'a [u8],
    by_own: Vec<i32>,
}

impl<'a> Keys<'a> {
    fn map<'v>(
        &mut self,
        values: impl Iterator<Item = &'v mut i64>,
        part: &'a SmallRows,
        at: usize,
        texts: &mut TextBuilder,
    ) {
        let Some((own, is_in_head)) = part.places[at].texts else { unreachable!("the column is text") };
        let stream: &[u8] = if is_in_head { &part.head.stream } else { &part.stream };
        if !std::ptr::eq(self.stream, stream) {
            self.stream = stream;
            self.by_own.clear();
            self.by_own.resize(own.count as usize, UNMAPPED);
        }
        let mut last = UNMAPPED;
        for value in values {
            let key = &mut self.by_own[*value as usize];
            if *key == UNMAPPED {
                // Ranks come upon the same names in the same order.
                last = texts.guessed_key_of(own.get(stream, *value as usize), last + 1);
                *key = last;
            }
            *value = (*key).into();
        }
    }
}

impl Cells {
    fn read<'a>(
        &mut self,
        parts: &[&'a SmallRows],
        at: usize,
        builder: &mut ColumnBuilder,
        keys: &mut Keys<'a>,
    ) {
        self.values.clear();
        self.valid.clear();
        for part in parts {
            let (place, rows, first) = (&part.places[at], 0..part.rows, self.values.len());
            match place.validity {
                Some(bits) => {
                    self.valid.extend(rows.clone().map(|row| bit(&part.stream[bits as usize..], row)))
                }
                None => self.valid.resize(first + part.rows, true),
            }
            let bytes = &part.stream[place.values as usize..];
            match builder {
                ColumnBuilder::Bool(_) => self.values.extend(rows.map(|row| i64::from(bit(bytes, row)))),
                ColumnBuilder::Int64(_) => append_joined(&mut self.values, bytes, part.rows),
                _ => self.values.extend(rows.map(|row| i64::from(int32(bytes, row)))),
            }
            if let ColumnBuilder::Text(texts) = builder {
                let cells = self.values[first..].iter_mut().zip(&self.valid[first..]);
                keys.map(cells.filter_map(|(value, valid)| valid.then_some(value)), part, at, texts);
            }
        }
    }

    fn get(&self, row: usize) -> Option<i64> {
        self.valid[row].then(|| self.values[row])
    }

    /// Those that are not null, each with the row that it goes to.
    fn in_order(&self, order: &[usize], first: usize) -> impl Iterator<Item = (usize, i64)> {
        (first..).zip(order).filter_map(|(to, &row)| Some((to, self.get(row)?)))
    }
}

fn write(builder: &mut ColumnBuilder, cells: impl Iterator<Item = (usize, i64)>) {
    match builder {
        ColumnBuilder::Bool(values) => cells.for_each(|(to, value)| values.set(to, value != 0)),
        ColumnBuilder::Int32(values) => cells.for_each(|(to, value)| values.set(to, value as i32)),
        ColumnBuilder::Int64(values) => cells.for_each(|(to, value)| values.set(to, value)),
        ColumnBuilder::Text(texts) => cells.for_each(|(to, key)| texts.set_key(to, key as i32)),
    }
}

impl SmallRows {
    /// One batch of the table's stored schema. The processes keep their order, and each one's rows are put in that of time.
    pub fn merged<'a>(
        table: Table,
        processes: impl Iterator<Item = (String, Option<i32>, i32, Vec<&'a Self>)>,
    ) -> RecordBatch {
        let kinds = OWNER_COLUMNS.iter().chain(table.columns()).map(|column| column.kind);
        let mut builders = Vec::from_iter(kinds.map(ColumnBuilder::new));
        let (mut count, mut order, mut cells) = (0, Vec::new(), Cells::default());
        let mut keys = Vec::from_iter(table.columns().iter().map(|_| Keys::default()));
        for (process, rank, attempt, parts) in processes {
            let (owners, own) = builders.split_at_mut(OWNER_COLUMNS.len());
            cells.read(&parts, TIME, &mut own[TIME], &mut keys[TIME]);
            order.clear();
            order.extend(0..cells.values.len());
            order.sort_by_key(|&row| cells.get(row).unwrap_or(i64::MAX));
            write(&mut own[TIME], cells.in_order(&order, count));
            for at in (TIME + 1..own.len()).filter(|&at| parts.iter().any(|part| part.places[at].has_values))
            {
                cells.read(&parts, at, &mut own[at], &mut keys[at]);
                write(&mut own[at], cells.in_order(&order, count));
            }
            let ColumnBuilder::Text(ids) = &mut owners[0] else { unreachable!("a process's id is text") };
            let owner = [Some(ids.key_of(process.as_bytes())), rank, Some(attempt)];
            for (builder, value) in
                owners.iter_mut().zip(owner).filter_map(|(builder, value)| Some((builder, value?)))
            {
                write(builder, (count..count + order.len()).map(|to| (to, value.into())));
            }
            count += order.len();
        }
        let arrays = builders.into_iter().map(|builder| builder.finish(count)).collect();
        RecordBatch::try_new(table.stored_schema(), arrays).expect("nulls are only where the table has them")
    }
}
