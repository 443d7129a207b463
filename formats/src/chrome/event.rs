//! The fields that all events have.

use std::borrow::Cow;

use gputrace_schema::{CallRow, CopyRow, KernelRow, RangeRow};

use crate::json::Node;

#[derive(Default)]
pub struct Event<'a> {
    pub phase: &'a [u8],
    pub category: Cow<'a, str>,
    pub name: Cow<'a, str>,
    pub start_ns: Option<i64>,
    pub duration_ns: Option<i64>,
    pub pid: Node<'a>,
    pub tid: Node<'a>,
    pub id: Node<'a>,
    pub args: Node<'a>,
    /// Writers end a list with `{}` to be rid of the last comma.
    pub is_empty: bool,
}

impl<'a> Event<'a> {
    pub fn of(node: Node<'a>) -> Self {
        let mut event = Self { is_empty: true, ..Self::default() };
        for (key, value) in node.fields() {
            event.is_empty = false;
            match key {
                b"ph" => event.phase = value.raw(),
                b"cat" => event.category = value.text().unwrap_or_default(),
                b"name" => event.name = value.text().unwrap_or_default(),
                b"ts" => event.start_ns = value.microseconds_as_ns(),
                b"dur" => event.duration_ns = value.microseconds_as_ns(),
                b"pid" => event.pid = value,
                b"tid" => event.tid = value,
                b"id" | b"id2" => event.id = value,
                b"args" => event.args = value,
                _ => {}
            }
        }
        event
    }

    pub fn kernel(&self) -> KernelRow<'_> {
        KernelRow {
            start_ns: self.start_ns,
            duration_ns: self.duration_ns,
            name: &self.name,
            ..KernelRow::default()
        }
    }

    pub fn shaped_kernel(&self) -> KernelRow<'_> {
        let [[grid_x, grid_y, grid_z], [block_x, block_y, block_z]] = ["grid", "block"].map(|key| {
            let mut items = self.args.get(key).items();
            [(); 3].map(|()| items.next()?.int())
        });
        let (registers, shared_bytes) =
            (self.args.get("registers per thread").int(), self.args.get("shared memory").int());
        KernelRow {
            grid_x,
            grid_y,
            grid_z,
            block_x,
            block_y,
            block_z,
            registers,
            shared_bytes,
            ..self.kernel()
        }
    }

    pub fn copy(&self, kind: &'static str) -> CopyRow<'static> {
        CopyRow { start_ns: self.start_ns, duration_ns: self.duration_ns, kind, ..CopyRow::default() }
    }

    pub fn call(&self, correlation: Option<i64>) -> CallRow<'_> {
        let Self { start_ns, duration_ns, .. } = *self;
        CallRow {
            start_ns,
            duration_ns,
            name: &self.name,
            thread: self.tid.int(),
            correlation,
            ..CallRow::default()
        }
    }

    pub fn range(&self, kind: &'static str, source: &'static str) -> RangeRow<'_> {
        let (Self { start_ns, duration_ns, .. }, source) = (self, Some(source));
        let (start_ns, duration_ns) = (*start_ns, *duration_ns);
        RangeRow {
            start_ns,
            duration_ns,
            name: &self.name,
            kind,
            thread: self.tid.int(),
            source,
            ..RangeRow::default()
        }
    }
}
