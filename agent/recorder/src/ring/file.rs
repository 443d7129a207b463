//! A ring as a file: making one, and opening another process's.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::{Layout, Ring};
use crate::lock;
use crate::sys::{self, Mapping};

const USUAL_EVENT_BYTES: usize = 4 << 20;
/// Containers give 64 MiB of shared memory by default, and NCCL needs most of it.
const PLENTY_BYTES: u64 = 256 << 20;
const LEAVE_FREE_BYTES: u64 = 40 << 20;

/// Rings are made under this extension and renamed once they can be recovered.
pub const UNFINISHED: &str = "new";

pub fn usual_layout(asked: Option<usize>) -> Layout {
    Layout::for_events(asked.unwrap_or(USUAL_EVENT_BYTES))
}

/// Makes a ring at `path` with the extension `UNFINISHED`. It is locked for as long as it is mapped.
pub fn create(path: &Path, asked: Option<usize>) -> io::Result<Ring> {
    let free = sys::free_bytes(path.parent().unwrap_or(path))?;
    let layout = usual_layout(asked.or((free < PLENTY_BYTES).then_some(Layout::SMALLEST_EVENT_BYTES)));
    if asked.is_none() && free < LEAVE_FREE_BYTES + layout.bytes() as u64 {
        return Err(io::Error::other(format!("only {} MiB are free", free >> 20)));
    }
    let path = path.with_extension(UNFINISHED);
    let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
    // Allocated now: a page that could not be had later would be a SIGBUS in the application.
    let mapping = lock::own(&file)
        .and_then(|()| sys::allocate(&file, layout.bytes()))
        .and_then(|()| Mapping::of(&file, layout.bytes(), true));
    mapping.map(|mapping| Ring::format(mapping, layout)).inspect_err(|_| drop(fs::remove_file(&path)))
}

pub fn open(file: &File) -> io::Result<Ring> {
    Ring::existing(Mapping::of(file, file.metadata()?.len() as usize, false)?)
}
