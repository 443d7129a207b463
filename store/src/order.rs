//! Puts one process's rows in order of time. Only the order is worked out here: columns are then
//! moved one at a time, while they are in the processor's cache.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, RecordBatch, UInt32Array};
use arrow_schema::ArrowError;
use arrow_select::concat::concat;
use arrow_select::take::take;

#[derive(Clone)]
pub enum Column {
    /// Numbers that are all alike, or all null, as about half of a kernel's are. They need no moving.
    Same(Option<i64>),
    Values(ArrayRef),
}

/// Some rows, in order.
pub struct Stretch {
    columns: Arc<[Column]>,
    rows: Range<usize>,
    /// `None` is the order that they are in.
    order: Option<UInt32Array>,
}

impl Column {
    fn of(arrays: &[&dyn Array]) -> Result<Self, ArrowError> {
        match only_number::<Int32Type>(arrays).or_else(|| only_number::<Int64Type>(arrays)) {
            Some(number) => Ok(Self::Same(number)),
            None => concat(arrays).map(Self::Values),
        }
    }
}

fn only_number<T: ArrowPrimitiveType<Native: Into<i64>>>(arrays: &[&dyn Array]) -> Option<Option<i64>> {
    let first = arrays.first()?.as_primitive_opt::<T>()?.iter().next()?;
    let is_alike = |array: &&dyn Array| match first {
        // By blocks, so that the comparison is vectorised and still ends early.
        Some(first) => {
            let is_same = |block: &[T::Native]| block.iter().fold(true, |all, &value| all & (value == first));
            array.null_count() == 0 && array.as_primitive::<T>().values().chunks(256).all(is_same)
        }
        None => array.null_count() == array.len(),
    };
    arrays.iter().all(is_alike).then(|| first.map(Into::into))
}

impl Stretch {
    fn of(batches: &[&RecordBatch], order: Option<UInt32Array>) -> Result<Self, ArrowError> {
        let column =
            |at| Column::of(&batches.iter().map(|batch| batch.column(at).as_ref()).collect::<Vec<_>>());
        let columns = (0..batches[0].num_columns()).map(column).collect::<Result<_, _>>()?;
        Ok(Self { columns, rows: 0..batches.iter().map(|batch| batch.num_rows()).sum(), order })
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn slice(&self, start: usize, rows: usize) -> Self {
        let start = self.rows.start + start;
        Self { columns: self.columns.clone(), rows: start..start + rows, order: self.order.clone() }
    }

    pub fn column(&self, at: usize) -> Result<Column, ArrowError> {
        let Column::Values(values) = &self.columns[at] else { return Ok(self.columns[at].clone()) };
        Ok(Column::Values(match &self.order {
            Some(order) if values.null_count() < values.len() => {
                take(values, &order.slice(self.rows.start, self.rows()), None)?
            }
            _ => values.slice(self.rows.start, self.rows()),
        }))
    }
}

/// The time is the first column. Rows with none come last.
pub fn in_time_order(batches: &[&RecordBatch]) -> Result<Vec<Stretch>, ArrowError> {
    let mut keys: Vec<(i64, u32)> = Vec::with_capacity(batches.iter().map(|batch| batch.num_rows()).sum());
    for batch in batches {
        let times = batch.column(0).as_primitive::<Int64Type>().iter();
        keys.extend(times.map(|time| time.unwrap_or(i64::MAX)).zip(keys.len() as u32..));
    }
    if keys.is_sorted() {
        return batches.iter().map(|&batch| Stretch::of(&[batch], None)).collect();
    }
    sort_nearly_sorted(&mut keys);
    Ok(vec![Stretch::of(batches, Some(UInt32Array::from_iter_values(keys.into_iter().map(|(_, row)| row))))?])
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
