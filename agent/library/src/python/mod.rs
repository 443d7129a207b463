//! CPython: its garbage collections, the adapters that run in it, and its threads' stacks. Those are read as
//! plain memory, with no GIL.

pub mod adapters;
pub mod gc;
mod layout;
mod lines;
pub mod shutdown;
mod stacks;

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use gputrace_recorder::{Threads, UNKNOWN, Writer};

use crate::loader::{Library, c_bytes};

struct Interpreter {
    runtime: usize,
    code_type: usize,
    /// Such as `3.11.7`.
    version: String,
    is_initialized: unsafe extern "C" fn() -> c_int,
    own_thread: unsafe extern "C" fn() -> usize,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// At loading: later, the loader's lock may be held by the very thread that hangs.
pub fn find() {
    let address = |name| Library::ANY.address(name).map(|found| found.as_ptr().addr());
    let found = || {
        let (runtime, code_type) = (address(c"_PyRuntime")?, address(c"PyCode_Type")?);
        // SAFETY: that is its signature, and it is documented as safe before Python has started.
        let version = unsafe {
            c_bytes(
                Library::ANY.function::<unsafe extern "C" fn() -> *const c_char>(c"Py_GetVersion")?(),
                32,
            )?
        };
        // SAFETY: those are their signatures.
        let (is_initialized, own_thread) = unsafe {
            (
                Library::ANY.function(c"Py_IsInitialized")?,
                Library::ANY.function(c"PyGILState_GetThisThreadState")?,
            )
        };
        Some(Interpreter {
            is_initialized,
            own_thread,
            runtime,
            code_type,
            version: String::from_utf8_lossy(version).split(' ').next()?.into(),
        })
    };
    if let Some(interpreter) = found() {
        shutdown::find(&interpreter.version);
        let _ = INTERPRETER.set(interpreter);
    }
}

pub fn is_present() -> bool {
    INTERPRETER.get().is_some()
}

fn holds_gil() -> bool {
    // SAFETY: that is the signature of both, and the second is asked only of a running interpreter.
    let says_yes = |name| unsafe {
        Library::ANY.function::<unsafe extern "C" fn() -> c_int>(name).is_some_and(|ask| ask() != 0)
    };
    says_yes(c"Py_IsInitialized") && says_yes(c"PyGILState_Check")
}

/// Of a program that is not Python, none.
pub fn stacks() -> Threads {
    let read = INTERPRETER.get().map_or(Ok(Vec::new()), stacks::read);
    Threads { hindrance: read.as_ref().err().cloned(), stacks: read.unwrap_or_default() }
}

/// The calling thread's.
pub fn own_stack(writer: &mut Writer) -> i64 {
    INTERPRETER.get().and_then(|interpreter| stacks::own(interpreter, writer)).unwrap_or(UNKNOWN)
}
