//! Ends a command that runs out of memory with a message, where Rust would abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

/// The Python package shares its allocator with jobs, which must not be ended like this.
pub(super) static IS_COMMAND: AtomicBool = AtomicBool::new(false);

/// The global allocator of each program that holds the command.
pub struct Allocator;

#[inline]
fn checked(pointer: *mut u8) -> *mut u8 {
    if pointer.is_null() && IS_COMMAND.load(Ordering::Relaxed) {
        _ = std::io::stderr().write_all(
            b"shapewise: error: out of memory; raise the limit, or choose a part with --function\n",
        );
        // SAFETY: it only ends the process. Exit handlers could need memory.
        unsafe { libc::_exit(2) }
    }
    pointer
}

// SAFETY: every call goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        checked(unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        checked(unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        checked(unsafe { System.realloc(pointer, layout, size) })
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}
