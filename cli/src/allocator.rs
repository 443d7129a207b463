//! mimalloc, since glibc gives each batch's memory back to the kernel, and the page faults cost the aggregator a tenth.

use std::alloc::{GlobalAlloc, Layout};

use mimalloc::MiMalloc;

/// The HTTP/2 library gives each connection a buffer of this size to write from, and acknowledgements touch only its
/// first page. Made of memory that was in use before, as it is once agents connect again, all of it would be
/// resident: up to 12 KiB more for each rank.
const WRITE_BUFFER: Layout = Layout::new::<[u8; 16 << 10]>();

pub struct Allocator;

/// Gives the kernel the pages that lie wholly in a block. They come back as zeros when touched.
///
/// # Safety
/// The caller must own the block, and have no use for its contents.
unsafe fn discard(block: *mut u8, size: usize) {
    // SAFETY: it takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (start, end) = (block.addr().next_multiple_of(page), (block.addr() + size) / page * page);
    if start < end {
        // SAFETY: the range lies in the caller's block. A failure leaves it as it was.
        unsafe { libc::madvise(block.with_addr(start).cast(), end - start, libc::MADV_DONTNEED) };
    }
}

// SAFETY: every call goes to mimalloc unchanged.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        let block = unsafe { MiMalloc.alloc(layout) };
        if layout == WRITE_BUFFER && !block.is_null() {
            // SAFETY: it is new, so its contents are undefined.
            unsafe { discard(block, layout.size()) };
        }
        block
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        unsafe { MiMalloc.realloc(block, layout, size) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { MiMalloc.dealloc(block, layout) }
    }
}

#[test]
fn only_the_whole_pages_of_a_block_are_discarded() {
    // SAFETY: it takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    for (start, size, zeroed) in
        [(0, 2 * page, 0..2 * page), (1, 3 * page, page..3 * page), (0, page - 1, 0..0), (9, page, 0..0)]
    {
        let mut memory = vec![1u8; 6 * page];
        let to_edge = memory.as_ptr().align_offset(page);
        let memory = &mut memory[to_edge..];
        // SAFETY: the block is part of this test's vector.
        unsafe { discard(memory[start..].as_mut_ptr(), size) };
        assert!(memory.iter().enumerate().all(|(at, &byte)| (byte == 0) == zeroed.contains(&at)));
    }
}
