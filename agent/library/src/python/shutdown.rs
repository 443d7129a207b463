//! Python 3.10 frees its interpreter while daemon threads still wait for the GIL, and each reads it when its wait times
//! out. An exit usually wins that race, but not one that waits for the last batch. So they are given time to leave.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::time::Duration;

use crate::loader::Library;

type Object = *mut c_void;

/// For a thread to be run once its wait is over.
const MARGIN: Duration = Duration::from_millis(15);
const MAX_PAUSE: Duration = Duration::from_millis(300);

struct Api {
    is_initialized: unsafe extern "C" fn() -> c_int,
    call_soon: unsafe extern "C" fn(extern "C" fn(Object) -> c_int, Object) -> c_int,
    main_interpreter: unsafe extern "C" fn() -> Object,
    private_dictionary: unsafe extern "C" fn(Object) -> Object,
    capsule: unsafe extern "C" fn(*const Api, *const c_char, extern "C" fn(Object)) -> Object,
    insert: unsafe extern "C" fn(Object, *const c_char, Object) -> c_int,
    release: unsafe extern "C" fn(Object),
    clear_error: unsafe extern "C" fn(),
    switch_interval_us: unsafe extern "C" fn() -> c_ulong,
}

static API: OnceLock<Api> = OnceLock::new();

/// Only 3.10 needs it: 3.9 does not read the interpreter there, and later versions never free it.
pub(super) fn find(version: &str) -> Option<()> {
    let python = version.starts_with("3.10.").then_some(Library::ANY)?;
    // SAFETY: these are the signatures of `Python.h`.
    let api = unsafe {
        Api {
            is_initialized: python.function(c"Py_IsInitialized")?,
            call_soon: python.function(c"Py_AddPendingCall")?,
            main_interpreter: python.function(c"PyInterpreterState_Main")?,
            private_dictionary: python.function(c"PyInterpreterState_GetDict")?,
            capsule: python.function(c"PyCapsule_New")?,
            insert: python.function(c"PyDict_SetItemString")?,
            release: python.function(c"Py_DecRef")?,
            clear_error: python.function(c"PyErr_Clear")?,
            switch_interval_us: python.function(c"_PyEval_GetSwitchInterval")?,
        }
    };
    API.set(api).ok()
}

/// From any thread, with or without the GIL.
pub fn prepare() {
    let Some(api) = API.get() else { return };
    // SAFETY: neither needs the GIL, and the second is asked only of a running interpreter.
    unsafe { ((api.is_initialized)() != 0).then(|| (api.call_soon)(leave_capsule, ptr::null_mut())) };
}

/// That dictionary is cleared after threads are told to leave, and before the interpreter is freed.
extern "C" fn leave_capsule(_: Object) -> c_int {
    let Some(api) = API.get() else { return 0 };
    // SAFETY: a pending call holds the GIL, and each object is checked for null. `Py_DecRef` takes null too.
    unsafe {
        let dictionary = (api.private_dictionary)((api.main_interpreter)());
        let capsule = (api.capsule)(api, ptr::null(), pause);
        if dictionary.is_null()
            || capsule.is_null()
            || (api.insert)(dictionary, c"gputrace".as_ptr(), capsule) != 0
        {
            (api.clear_error)();
        }
        (api.release)(capsule);
    }
    0
}

extern "C" fn pause(_: Object) {
    // A forked child replaces its parent's capsule while it still runs.
    // SAFETY: both only read the runtime's static state.
    let interval_us = API
        .get()
        .and_then(|api| unsafe { ((api.is_initialized)() == 0).then(|| (api.switch_interval_us)()) });
    if let Some(interval_us) = interval_us {
        std::thread::sleep(MAX_PAUSE.min(Duration::from_micros(interval_us) + MARGIN));
    }
}
