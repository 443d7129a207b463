//! The buffers that CUPTI fills. Its callbacks may run on application threads, so they only move a
//! buffer between lists.

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gputrace_recorder::{Loss, Source};

use super::api::CUPTI;

const BUFFER_WORDS: usize = (1 << 20) / size_of::<u64>();
const MAX_SPARE: usize = 4;
const MAX_FILLED_WORDS: usize = 16 * BUFFER_WORDS;

/// Words, for CUPTI's alignment.
type Memory = Vec<u64>;

pub struct Filled {
    memory: Memory,
    bytes: usize,
}

struct Lists {
    spare: Vec<Memory>,
    lent: Vec<Memory>,
    filled: Vec<Filled>,
}

static LISTS: Mutex<Lists> = Mutex::new(Lists { spare: Vec::new(), lent: Vec::new(), filled: Vec::new() });

/// Never held across a call into CUPTI.
fn lists() -> MutexGuard<'static, Lists> {
    LISTS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Filled {
    pub fn bytes(&self) -> &[u8] {
        let all: &[u8] = bytemuck::cast_slice(&self.memory);
        &all[..self.bytes.min(all.len())]
    }

    pub fn recycle(self) {
        let mut lists = lists();
        if lists.spare.len() < MAX_SPARE && self.memory.len() == BUFFER_WORDS {
            lists.spare.push(self.memory);
        }
    }
}

pub fn take_filled() -> Vec<Filled> {
    std::mem::take(&mut lists().filled)
}

/// It never refuses, which could crash CUPTI before 12.9.
///
/// # Safety
/// Only CUPTI calls it, with three valid pointers.
pub unsafe extern "C" fn requested(buffer: *mut *mut u8, bytes: *mut usize, max_records: *mut usize) {
    // A forked child may have inherited the lock held.
    let mut lists = super::is_owner().then(lists);
    let mut memory =
        lists.as_mut().and_then(|lists| lists.spare.pop()).unwrap_or_else(|| vec![0; BUFFER_WORDS]);
    // SAFETY: by the caller's promise. The memory stays in place until CUPTI gives it back.
    unsafe { (*buffer, *bytes, *max_records) = (memory.as_mut_ptr().cast(), size_of_val(&*memory), 0) };
    match &mut lists {
        Some(lists) => lists.lent.push(memory),
        None => std::mem::forget(memory),
    }
}

pub extern "C" fn completed(
    _context: *mut c_void,
    _stream: u32,
    buffer: *mut u8,
    _size: usize,
    bytes: usize,
) {
    if !super::is_owner() {
        return;
    }
    let mut lists = lists();
    // Another tool may have registered callbacks too, and its buffers are not ours to read or free.
    let Some(at) = lists.lent.iter().position(|memory| memory.as_ptr().addr() == buffer.addr()) else {
        return;
    };
    let mut filled = Filled { memory: lists.lent.swap_remove(at), bytes };
    // Each thread has a buffer, and a flush returns them all at once, most of them nearly empty.
    let words = bytes.div_ceil(size_of::<u64>());
    if words < BUFFER_WORDS / 4 {
        let copy = filled.memory[..words].to_vec();
        let whole = std::mem::replace(&mut filled.memory, copy);
        if lists.spare.len() < MAX_SPARE {
            lists.spare.push(whole);
        }
    }
    if lists.filled.iter().map(|filled| filled.memory.len()).sum::<usize>() < MAX_FILLED_WORDS {
        return lists.filled.push(filled);
    }
    drop(lists);
    if let (Some(cupti), Some(recorder)) = (CUPTI.get(), gputrace_recorder::running()) {
        let mut records = 0;
        let _ = cupti.walk(filled.bytes(), |_| records += 1);
        recorder.count_loss(Source::Cupti, Loss::Backlog, records);
    }
    filled.recycle();
}
