//! Bits of the `flags` column.

pub const UNTIMED: i32 = 1;
pub const IMPOSSIBLE_TIME: i32 = 2;
pub const UNFINISHED: i32 = 4;
pub const NAME_CUT: i32 = 8;
pub const LAUNCH_UNSEEN: i32 = 16;

/// Rows with any of these are counted but left out of time statistics.
pub const NO_USABLE_TIME: i32 = UNTIMED | IMPOSSIBLE_TIME | UNFINISHED;

pub(crate) const DESCRIPTIONS: [(i32, &str); 5] = [
    (UNTIMED, "The vendor gave no times, so `start_ns` and `duration_ns` are null."),
    (
        IMPOSSIBLE_TIME,
        "It ends before it starts, or starts over 1 s before its launch. The raw times are kept.",
    ),
    (UNFINISHED, "It had not ended when recording stopped, so `duration_ns` is null."),
    (NAME_CUT, "The name was cut: at 4,096 bytes, or in `pending` at 80 once the name table is full."),
    (LAUNCH_UNSEEN, "The launching call was not reported, so `step` is unknown."),
];
