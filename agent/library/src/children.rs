//! `kill` and the `wait` functions, passed on unchanged. What they tell of another process's end is noted for its recovery.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use gputrace_recorder::{note_child, note_killing};
use libc::{id_t, idtype_t, pid_t, rusage, siginfo_t};

use crate::loader::Library;

const NAMES: [&CStr; 6] = [c"wait", c"waitpid", c"wait3", c"wait4", c"waitid", c"kill"];
static NEXT: [AtomicPtr<c_void>; NAMES.len()] = [const { AtomicPtr::new(std::ptr::null_mut()) }; NAMES.len()];

/// At loading, since the first call may be in a signal handler, where the loader cannot be asked.
pub fn find_next() {
    (0..NAMES.len()).for_each(|at| _ = next(at));
}

fn next(at: usize) -> *mut c_void {
    if NEXT[at].load(Relaxed).is_null() {
        NEXT[at].store(
            Library::NEXT.address(NAMES[at]).map_or(std::ptr::null_mut(), |found| found.as_ptr()),
            Relaxed,
        );
    }
    NEXT[at].load(Relaxed)
}

/// They unwind, since a thread may be cancelled in any of them.
macro_rules! pass_on {
    ($at:literal, $name:ident($($argument:ident: $type:ty),*), $afterwards:expr) => {
        /// # Safety
        /// As for the C library's.
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: it is null or the C library's function of this name, which has this signature.
            let real = unsafe { std::mem::transmute::<*mut c_void, Option<unsafe extern "C-unwind" fn($($type),*) -> c_int>>(next($at)) };
            // SAFETY: the arguments are the caller's, and the call has filled what it succeeded in.
            unsafe {
                let result = real.map_or(-1, |real| real($($argument),*));
                $afterwards(result);
                result
            }
        }
    };
}

/// A parent that does not ask for the status learns none, and so neither do we.
unsafe fn reaped(pid: pid_t, status: *const c_int) {
    if pid > 0 && !status.is_null() {
        // SAFETY: the call has just written it.
        note_child(pid, unsafe { *status });
    }
}

unsafe fn described(result: c_int, info: *const siginfo_t) {
    // SAFETY: a call that succeeded has filled it, with a pid of 0 if no child was ready.
    unsafe {
        match info
            .as_ref()
            .filter(|_| result == 0)
            .map(|info| (info.si_code, info.si_pid(), info.si_status()))
        {
            Some((libc::CLD_EXITED, pid, code)) => note_child(pid, code << 8),
            Some((libc::CLD_KILLED | libc::CLD_DUMPED, pid, signal)) => note_child(pid, signal),
            _ => {}
        }
    }
}

pass_on!(0, wait(status: *mut c_int), |pid| reaped(pid, status));
pass_on!(1, waitpid(pid: pid_t, status: *mut c_int, options: c_int), |pid| reaped(pid, status));
pass_on!(2, wait3(status: *mut c_int, options: c_int, usage: *mut rusage), |pid| reaped(pid, status));
pass_on!(3, wait4(pid: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage), |pid| reaped(pid, status));
pass_on!(4, waitid(kind: idtype_t, id: id_t, info: *mut siginfo_t, options: c_int), |result| described(result, info));

/// It unwinds, since a handler of a signal that a process sends itself may throw.
#[unsafe(no_mangle)]
extern "C-unwind" fn kill(pid: pid_t, signal: c_int) -> c_int {
    // First, or the end might be stored before its cause.
    if signal == libc::SIGKILL {
        note_killing(pid);
    }
    // SAFETY: it is null or the C library's `kill`.
    let real = unsafe {
        std::mem::transmute::<*mut c_void, Option<extern "C-unwind" fn(pid_t, c_int) -> c_int>>(next(5))
    };
    real.map_or(-1, |real| real(pid, signal))
}
