//! Parquet on `object_store`: the layout, the commit protocol, scans, compaction and retention.
//! See `docs/store.md`.

mod access;
#[cfg(test)]
mod chaos;
mod commit;
mod compact;
mod error;
mod file;
mod folder;
mod layout;
mod ledger;
mod listing;
mod log;
mod merge;
mod objects;
mod order;
mod order_book;
mod reading;
mod retention;
mod rewrite;
mod s3;
mod scan;
mod settle;
mod store;
mod turns;
mod upkeep;

pub use commit::{Committed, JobLog};
pub use compact::Compaction;
pub use error::{Result, StoreError};
pub use file::{EncodedFile, Part, count_rows, encode, encode_received};
pub use ledger::{Changes, Ending, Ledger, Member, Noted, Progress};
pub use listing::{Expired, Listing};
pub use objects::ObjectName;
pub use order_book::{Order, OrderBook, Settings};
pub use retention::Retention;
pub use scan::Scan;
pub use store::Store;
pub use turns::Turns;
pub use upkeep::{Amount, Outcome, Policy, Upkeep};

fn nanoseconds(duration: std::time::Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

pub fn now_ns() -> i64 {
    nanoseconds(std::time::UNIX_EPOCH.elapsed().unwrap_or_default())
}
