//! What comes before a table's rows: its schema and most texts. A job's ranks send the same ones again and again,
//! and kernels' names are most of a summary, so each is decompressed and checked once.

use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use arrow_buffer::Buffer;
use arrow_ipc::writer::StreamWriter;
use foldhash::HashMap;

use super::messages::{END, Messages};
use super::texts::Texts;
use crate::Table;
use crate::ipc::{IpcError, split_schema};

const MAX_KEPT_BYTES: usize = 16 << 20;
/// What keeping one costs besides its bytes.
const OVERHEAD_BYTES: usize = 1024;

/// By table, the message that its streams begin with.
static SCHEMAS: LazyLock<[Option<Vec<u8>>; Table::ALL.len()]> = LazyLock::new(|| {
    Table::ALL.map(|table| {
        let writer = StreamWriter::try_new(Vec::new(), &split_schema(&table.wire_schema())).ok()?;
        Some(writer.into_inner().ok()?.strip_suffix(&END)?.into())
    })
});

#[derive(Debug)]
pub(crate) struct Head {
    pub stream: Buffer,
    /// The first dictionaries. `None` if it is not what `ipc::encode` writes.
    pub(super) texts: Option<Vec<Texts>>,
}

#[derive(Default)]
struct Kept {
    by_frame: [HashMap<Box<[u8]>, Arc<Head>>; Table::ALL.len()],
    bytes: usize,
}

impl Kept {
    fn add(&mut self, table: Table, frame: &[u8], head: &Arc<Head>) {
        let bytes = frame.len() + head.stream.len() + OVERHEAD_BYTES;
        if bytes > MAX_KEPT_BYTES / 8 {
            return;
        }
        if self.bytes + bytes > MAX_KEPT_BYTES {
            *self = Self::default();
        }
        self.bytes += bytes;
        self.by_frame[table as usize].insert(frame.into(), head.clone());
    }
}

impl Head {
    pub fn new(table: Table, stream: Vec<u8>) -> Arc<Self> {
        Arc::new(Self { texts: all_texts(table, &stream), stream: Buffer::from_vec(stream) })
    }

    pub fn of(
        table: Table,
        frame: &[u8],
        decompress: impl FnOnce(&[u8]) -> Result<Vec<u8>, IpcError>,
    ) -> Result<Arc<Self>, IpcError> {
        static KEPT: LazyLock<RwLock<Kept>> = LazyLock::new(RwLock::default);
        let kept = KEPT.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(head) = kept.by_frame[table as usize].get(frame) {
            return Ok(head.clone());
        }
        drop(kept);
        let head = Self::new(table, decompress(frame)?);
        KEPT.write().unwrap_or_else(PoisonError::into_inner).add(table, frame, &head);
        Ok(head)
    }
}

fn all_texts(table: Table, stream: &[u8]) -> Option<Vec<Texts>> {
    let schema = SCHEMAS[table as usize].as_ref().filter(|schema| stream.starts_with(schema))?;
    let (mut all, mut messages) = (Vec::new(), Messages { stream, at: schema.len() });
    while messages.at < stream.len() {
        all.push(Texts::next(&mut messages, all.len())?);
    }
    Some(all)
}

#[test]
fn what_is_kept_is_bounded_and_a_large_one_displaces_nothing() {
    let head = |bytes| Arc::new(Head { stream: Buffer::from_vec(vec![0u8; bytes]), texts: None });
    let (mut kept, usual) = (Kept::default(), head(MAX_KEPT_BYTES / 10));
    let count = |kept: &Kept| kept.by_frame[Table::Steps as usize].len();
    let counts = Vec::from_iter((0..11).map(|frame| {
        kept.add(Table::Steps, &[frame], &usual);
        count(&kept)
    }));
    assert_eq!(counts, [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2]);
    kept.add(Table::Steps, b"large", &head(MAX_KEPT_BYTES));
    assert_eq!(count(&kept), 2);
}
