//! A framework's operators. There are many and they are short, so they take no slot and are never in `pending`.
//!
//! Each operator pushes this code out of the processor's nearest cache, so its cost is mostly its length. The quick
//! forms therefore call nothing, and decline whatever is unusual.

use std::ffi::CStr;

use super::{Writer, cut};
use crate::hook::call_state;
use crate::hook::definitions::{DefinedNames, Definition};
use crate::loss::{Loss, Source};
use crate::ring::record::{Head, MAX_NAME_BYTES, OpBody, SpanKind, UNKNOWN};

const MAX_DEPTH: usize = 256;

#[derive(Clone, Copy)]
struct Open {
    /// What the source knows it by.
    key: usize,
    start: u64,
    step: i64,
    correlation: i64,
}

#[derive(Default)]
pub(super) struct Ops {
    open: Vec<Open>,
    next_correlation: i64,
    names: DefinedNames,
}

impl Ops {
    pub fn innermost(&self) -> i64 {
        self.open.last().map_or(UNKNOWN, |open| open.correlation)
    }
}

impl Writer {
    /// `begin_op`. False if it did nothing.
    #[inline(always)]
    pub fn begin_op_quickly(&mut self, key: usize) -> bool {
        if self.ops.open.len() < self.ops.open.capacity()
            && let Some(start) = self.ticker.now_quickly()
            && let Some(correlation) = call_state::take_reserved_correlation(&mut self.ops.next_correlation)
        {
            self.ops.open.push(Open { key, start, step: self.step(), correlation });
            return true;
        }
        false
    }

    pub fn begin_op(&mut self, key: usize) {
        // This deep, they are being ended on another thread.
        if self.ops.open.len() >= MAX_DEPTH {
            self.ops.open.drain(..MAX_DEPTH / 2);
        }
        let correlation = call_state::take_correlation(&mut self.ops.next_correlation);
        self.ops.open.push(Open { key, step: self.step(), correlation, start: self.ticker.now() });
    }

    #[inline(always)]
    fn op_body(&self, Open { start, step, correlation, .. }: Open, end: u64) -> OpBody {
        OpBody { start, end, step, correlation, thread: self.thread.into() }
    }

    /// `end_op` with no attributes, for a definition that was lately given. False if it did nothing.
    #[inline(always)]
    pub fn end_defined_op_quickly(&mut self, source: Source, key: usize, definition: Definition) -> bool {
        let Some(name) = self.ops.names.get(definition) else { return false };
        self.end_innermost_op(key, Head::new(source, SpanKind::User, Some(name), false), &[])
    }

    /// The same for a name alone, which is quicker to copy into the record than to look up.
    #[inline(always)]
    pub fn end_op_quickly(&mut self, source: Source, key: usize, name: &[u8]) -> bool {
        name.len() <= MAX_NAME_BYTES
            && self.end_innermost_op(key, Head::new(source, SpanKind::User, None, false), name)
    }

    #[inline(always)]
    fn end_innermost_op(&mut self, key: usize, head: Head, inline: &[u8]) -> bool {
        if let Some((&open, outer)) = self.ops.open.split_last()
            && let depth = outer.len()
            && open.key == key
            && let Some(end) = self.ticker.now_quickly()
            && self.append_quickly(head, &self.op_body(open, end), inline)
        {
            self.ops.open.truncate(depth);
            return true;
        }
        false
    }

    /// `attrs` is JSON, or empty.
    pub fn end_op(&mut self, key: usize, name: &CStr, definition: Option<Definition>, attrs: &[u8]) {
        let end = self.ticker.now();
        let Some(at) = self.ops.open.iter().rposition(|open| open.key == key) else {
            return self.recorder.count_loss(self.source, Loss::OtherThread, 1);
        };
        let (open, (text, is_cut)) = (self.ops.open.remove(at), cut(name.to_bytes()));
        let known = definition.and_then(|definition| self.ops.names.get(definition));
        let id = known.or_else(|| self.recorder.interner.name(self.names, text));
        if let Some((definition, id)) = definition.zip(id).filter(|_| !is_cut) {
            self.ops.names.insert(definition, id);
        }
        let inline = if id.is_none() {
            text
        } else {
            Some(attrs).filter(|attrs| attrs.len() <= MAX_NAME_BYTES).unwrap_or_default()
        };
        self.append(Head::new(self.source, SpanKind::User, id, is_cut), &self.op_body(open, end), inline);
    }
}
