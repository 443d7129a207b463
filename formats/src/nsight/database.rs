//! Reading an export's tables. Their columns vary with the version, and the file may be cut off.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};

use crate::{Error, Result};

pub struct Database {
    connection: Connection,
    /// Only plain tables: reading a view or a virtual table runs what the file says.
    tables: BTreeSet<String>,
    pub damage: Vec<String>,
}

/// A missing column, or a value of another type, reads as nothing.
pub struct Cells<'a>(&'a rusqlite::Row<'a>);

impl Cells<'_> {
    pub fn int<T: TryFrom<i64>>(&self, at: usize) -> Option<T> {
        self.0.get_ref(at).ok()?.as_i64().ok()?.try_into().ok()
    }

    pub fn text(&self, at: usize) -> Option<std::borrow::Cow<'_, str>> {
        let ValueRef::Text(bytes) = self.0.get_ref(at).ok()? else { return None };
        Some(String::from_utf8_lossy(bytes))
    }
}

impl Database {
    pub fn open(path: &Path) -> Result<Self> {
        let mut uri = String::from("file:");
        for byte in std::path::absolute(path)?.as_os_str().as_bytes() {
            let _ = if *byte == b'/' { write!(uri, "/") } else { write!(uri, "%{byte:02x}") };
        }
        let open = || {
            // `immutable` keeps SQLite from locking it or writing beside it.
            let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
            let connection = Connection::open_with_flags(format!("{uri}?immutable=1"), flags)?;
            // The last lets it read a file that is shorter than its header says.
            connection.execute_batch(
                "PRAGMA trusted_schema = OFF; PRAGMA cell_size_check = ON; PRAGMA writable_schema = ON",
            )?;
            let mut tables = BTreeSet::new();
            let mut query =
                connection.prepare("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")?;
            tables.extend(query.query_map([], |row| row.get::<_, String>(0))?.map_while(|name| name.ok()));
            drop(query);
            Ok(Self { connection, tables, damage: Vec::new() })
        };
        open().map_err(|error: rusqlite::Error| {
            Error::Unreadable(format!("its SQLite database cannot be opened: {error}"))
        })
    }

    pub fn has(&self, prefix: &str) -> bool {
        self.tables.iter().any(|table| table.starts_with(prefix))
    }

    /// Visits as many rows as can be read. `columns` are separated by spaces.
    pub fn for_each(
        &mut self,
        table: &str,
        columns: &str,
        mut visit: impl FnMut(&Cells<'_>) -> Result<()>,
    ) -> Result<()> {
        if !self.tables.contains(table) {
            return Ok(());
        }
        let (mut count, mut outcome) = (0, Ok(()));
        let mut read = || {
            let mut query = self.connection.prepare("SELECT name FROM pragma_table_info(?)")?;
            let present = query
                .query_map([table], |row| row.get(0))?
                .collect::<rusqlite::Result<BTreeSet<String>>>()?;
            let quoted =
                |column: &str| if present.contains(column) { format!("[{column}]") } else { "NULL".into() };
            let list: Vec<_> = columns.split_whitespace().map(quoted).collect();
            let mut query = self.connection.prepare(&format!("SELECT {} FROM {table}", list.join(", ")))?;
            let mut rows = query.query([])?;
            while let Some(row) = rows.next()?.filter(|_| outcome.is_ok()) {
                (count, outcome) = (count + 1, visit(&Cells(row)));
            }
            Ok::<_, rusqlite::Error>(())
        };
        if let Err(error) = read() {
            self.damage.push(format!("{table} cannot be read past row {count} ({error})"));
        }
        outcome
    }
}
