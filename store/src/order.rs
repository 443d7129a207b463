//! Puts one process's rows in order of time. Only the order is worked out here: columns are then
//! moved one at a time, while they are in the processor's cache.

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow_schema::ArrowError;
use arrow_select::concat::concat_batches;
use arrow_select::take::take;

/// Some rows of a batch, in order.
pub struct Stretch {
    batch: RecordBatch,
    /// `None` is the whole batch as it is.
    order: Option<UInt32Array>,
}

impl Stretch {
    pub fn rows(&self) -> usize {
        self.order.as_ref().map_or(self.batch.num_rows(), Array::len)
    }

    pub fn slice(&self, start: usize, rows: usize) -> Self {
        match &self.order {
            Some(order) => Self { batch: self.batch.clone(), order: Some(order.slice(start, rows)) },
            None => Self { batch: self.batch.slice(start, rows), order: None },
        }
    }

    pub fn column(&self, at: usize) -> Result<ArrayRef, ArrowError> {
        let column = self.batch.column(at);
        match &self.order {
            Some(order) if column.null_count() < column.len() => take(column, order, None),
            _ => Ok(column.slice(0, self.rows())),
        }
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
        return Ok(batches.iter().map(|&batch| Stretch { batch: batch.clone(), order: None }).collect());
    }
    sort_nearly_sorted(&mut keys);
    let batch = concat_batches(batches[0].schema_ref(), batches.iter().copied())?;
    Ok(vec![Stretch {
        batch,
        order: Some(UInt32Array::from_iter_values(keys.into_iter().map(|(_, row)| row))),
    }])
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
