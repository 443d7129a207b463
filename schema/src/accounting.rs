//! How both ends of a stream count what it carries, so that the difference is what was lost.

use arrow_array::RecordBatch;

use crate::{GapRow, Row, Table};

/// The events or rows that a table's rows say were dropped.
pub fn dropped(table: Table, rows: &RecordBatch) -> u64 {
    let gaps = (table == Table::Gaps).then(|| GapRow::read(rows).ok()).flatten().into_iter().flatten();
    let counts = gaps.filter(|gap| gap.reason == "dropped").filter_map(|gap| u64::try_from(gap.count?).ok());
    counts.fold(0, u64::saturating_add)
}

/// The rows, and the drops that they report: if a row of `gaps` is lost, so is its count.
pub fn weight(table: Table, rows: &RecordBatch) -> u64 {
    dropped(table, rows).saturating_add(rows.num_rows() as u64)
}
