//! Output for people. Text from jobs never reaches a terminal with its control characters.

use std::io::{ErrorKind, Write};

use anyhow::Context;

pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { '?' } else { c }).collect()
}

/// A line on stderr, which a job's own output does not share a pipe with.
pub fn say(message: &str) {
    say_more(&format!("gputrace: {message}"));
}

pub fn say_more(line: &str) {
    let _ = std::io::stderr().write_all(format!("{}\n", printable(line)).as_bytes());
}

/// A line on stdout. A reader that has gone away is no error.
pub fn print(line: &str) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write the output"),
        _ => Ok(()),
    }
}

/// As one word of a shell command.
pub fn quoted(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub fn table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> Vec<String> {
    let rows: Vec<_> = std::iter::once(header.map(String::from)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| -> String {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect()
    };
    rows.iter().map(|row| printable(line(row).trim_end())).collect()
}

pub fn number(value: u64) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

pub fn counted(value: u64, one: &str, many: &str) -> String {
    format!("{} {}", number(value), if value == 1 { one } else { many })
}

pub fn duration(nanoseconds: i64) -> String {
    let units = [("h", 3600e9), ("min", 60e9), ("s", 1e9), ("ms", 1e6), ("µs", 1e3)];
    match units.into_iter().find(|&(_, size)| nanoseconds as f64 >= size) {
        Some((unit, size)) => format!("{:.1} {unit}", nanoseconds as f64 / size),
        None => format!("{nanoseconds} ns"),
    }
}

#[test]
fn numbers_and_times_read_well() {
    assert_eq!([0, 999, 1000, 1234567].map(number), ["0", "999", "1,000", "1,234,567"]);
    assert_eq!([5, 12_340_000, 90_000_000_000].map(duration), ["5 ns", "12.3 ms", "1.5 min"]);
}
