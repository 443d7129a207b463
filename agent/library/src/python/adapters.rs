//! Runs `adapters/` inside the interpreter, for what only Python objects can tell, and answers its calls.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gputrace_identity::{Framework, Teller, World};
use gputrace_recorder::{Note, Source, SpanKind, record, record_if_running};

use crate::api::text;
use crate::loader::Library;

type Object = *mut c_void;

macro_rules! modules {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../adapters/", $name, ".py")))),+] };
}

/// Each may import those before it.
const MODULES: [(&str, &str); 8] =
    modules!["__init__", "native", "patching", "ranks", "pytorch", "compiling", "serving", "start"];
const MAX_ERROR_CHARS: usize = 200;
const FILE_INPUT: c_int = 257;

/// Extension modules that show a framework other than PyTorch being imported.
pub const SIGNS: [&[u8]; 3] = [b"PyInit__jax", b"PyInit_xla_extension", b"PyInit__c_expression"];

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static IS_ACTIVE: AtomicBool = AtomicBool::new(false);

pub fn are_active() -> bool {
    IS_ACTIVE.load(Relaxed)
}

/// Does nothing unless this thread holds the GIL.
pub fn install() {
    let is_wanted = gputrace_recorder::config().is_some_and(|config| config.wanted.adapters);
    if is_wanted && !gputrace_recorder::is_launcher() && super::holds_gil() && !HAS_BEGUN.swap(true, Relaxed)
    {
        match run_modules() {
            Some(()) => IS_ACTIVE.store(true, Relaxed),
            None => {
                _ = record(Source::Python, |writer| {
                    writer.unavailable("The adapters cannot run in this Python.")
                })
            }
        }
    }
}

fn run_modules() -> Option<()> {
    let python = Library::ANY;
    // SAFETY: these are the signatures of `Python.h`, the GIL is held, and each object is checked for null. The
    // references are kept, since the modules last as long as the interpreter.
    unsafe {
        let compile: unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> Object =
            python.function(c"Py_CompileString")?;
        let run: unsafe extern "C" fn(*const c_char, Object) -> Object =
            python.function(c"PyImport_ExecCodeModule")?;
        let clear_error: unsafe extern "C" fn() = python.function(c"PyErr_Clear")?;
        let is_interrupt: unsafe extern "C" fn(Object) -> c_int =
            python.function(c"PyErr_ExceptionMatches")?;
        let interrupt: unsafe extern "C" fn() = python.function(c"PyErr_SetInterrupt")?;
        let set: unsafe extern "C" fn(Object, *const c_char, Object) -> c_int =
            python.function(c"PyObject_SetAttrString")?;
        let keyboard_interrupt = python.address(c"PyExc_KeyboardInterrupt")?.cast::<Object>().read();
        for (name, source) in MODULES {
            let module = format!("_gputrace.{name}").replace(".__init__", "");
            let [module, file, source] = [module, format!("<gputrace>/{name}.py"), source.into()]
                .map(|text| CString::new(text).unwrap_or_default());
            let code = compile(source.as_ptr(), file.as_ptr(), FILE_INPUT);
            let module = if code.is_null() { code } else { run(module.as_ptr(), code) };
            // Dynamo reads the source of any module that names a file.
            if module.is_null() || set(module, c"__file__".as_ptr(), std::ptr::null_mut()) != 0 {
                // Ctrl-C was meant for the program.
                let was_interrupted = is_interrupt(keyboard_interrupt) != 0;
                clear_error();
                was_interrupted.then(|| interrupt());
                return None;
            }
        }
    }
    Some(())
}

/// # Safety
/// Here and below, only `adapters/native.py` calls, and each text is null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn gputrace_adapter_join(
    name: *const c_char,
    rank: c_int,
    size: c_int,
    local_rank: c_int,
    meeting: *const c_char,
) {
    // SAFETY: by the caller's promise.
    let [name, meeting] = [name, meeting].map(|given| str::from_utf8(unsafe { text(given) }?).ok());
    let Some(framework) = name.and_then(Framework::named).filter(|_| (0..size).contains(&rank)) else {
        return;
    };
    let (meeting, local_rank) = (meeting.map(number_for), (local_rank >= 0).then_some(local_rank));
    record(Source::Python, |writer| {
        let teller = Teller::Framework(Framework { meeting, local_rank, ..framework });
        writer.recorder().join(World { teller, size, rank: Some(rank) });
        writer.works_as_rank();
    });
}

/// The same on every host.
pub fn number_for(text: &str) -> u64 {
    u64::from_str_radix(&gputrace_identity::digest(&[text]), 16).unwrap_or_default()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gputrace_adapter_begin(kind: *const c_char, name: *const c_char) -> u64 {
    // SAFETY: by the caller's promise.
    let [kind, name] = [kind, name].map(|given| unsafe { text(given) }.unwrap_or_default());
    let kinds = [SpanKind::Compile, SpanKind::Checkpoint, SpanKind::Optimizer];
    let kind = kinds.into_iter().find(|known| known.as_str().as_bytes() == kind).unwrap_or_default();
    record(Source::Python, |writer| writer.enter(kind, name)).flatten().map_or(0, |span| span.0.get())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gputrace_adapter_begin_run(phase: *const c_char, batch_size: i64, tokens: i64) {
    // SAFETY: by the caller's promise.
    let phase = unsafe { text(phase) };
    record(Source::Python, |writer| {
        writer.describe_step(phase, batch_size, tokens);
        writer.begin_engine_step();
    });
}

#[unsafe(no_mangle)]
extern "C" fn gputrace_adapter_end_run() {
    record_if_running(Source::Python, |writer| writer.end_engine_step());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gputrace_adapter_unavailable(why: *const c_char) {
    // SAFETY: by the caller's promise.
    let why = unsafe { CStr::from_ptr(why) }.to_string_lossy();
    record(Source::Python, |writer| writer.unavailable(&why));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gputrace_adapter_raised(error: *const c_char) {
    // SAFETY: by the caller's promise.
    let error = unsafe { CStr::from_ptr(error) }.to_string_lossy().chars().take(MAX_ERROR_CHARS).collect();
    record_if_running(Source::Python, |writer| writer.note(&Note::Raised(error)));
}
