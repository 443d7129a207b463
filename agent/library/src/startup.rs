//! The constructor. It runs in every shell and launcher, so it does little: with no collector it does
//! nothing, and with one it starts no thread and opens no file.

use std::ffi::{CStr, CString, OsString, c_char, c_int};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use gputrace_recorder::{Config, Source};

use crate::loader::{self, Library};
use crate::{cupti, late, native, nccl, python};

/// Enough for every flag that matters, and a bound on the copy of a huge command line.
const MAX_ARGUMENTS: usize = 1024;
const MAX_ARGUMENT_BYTES: usize = 4096;

/// Nsight Compute refuses to start beside another injection. What these launch sets what they have left unset.
const TOOL_LAUNCHERS: [&str; 3] = ["ncu", "nv-nsight-cu-cli", "nsys"];

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, *const *const c_char) = construct;

/// glibc passes `main`'s arguments, also to a library that is loaded late.
unsafe extern "C" fn construct(count: c_int, arguments: *const *const c_char) {
    let copy_argument = |at| {
        // SAFETY: `arguments` has `count` entries, each null or a C string.
        let argument = unsafe { loader::c_bytes(*arguments.add(at), MAX_ARGUMENT_BYTES) };
        argument.map(|argument| String::from_utf8_lossy(argument).into_owned())
    };
    let count = if arguments.is_null() { 0 } else { usize::try_from(count).unwrap_or(0).min(MAX_ARGUMENTS) };
    let _ = std::panic::catch_unwind(|| {
        gputrace_recorder::discreetly(|| start((0..count).map_while(copy_argument)))
    });
}

fn start(argv: impl Iterator<Item = String>) {
    crate::children::find_next();
    if variable(b"GPUTRACE_COLLECTOR").is_none() {
        return;
    }
    let mut config = Config::from_environment();
    python::find();
    config.read_stacks = &[python::stacks, native::stacks];
    config.at_start = python::shutdown::prepare;
    let tool = gputrace_identity::nvidia_tool();
    if config.wanted.cupti {
        cupti::await_the_driver();
        config.unavailable.extend(tool.map(|tool| (Source::Cupti.as_str(), cupti::taken_by(tool))));
    }
    let is_late = late::is_late();
    config.unavailable.extend(is_late.then(|| ("preload", late::COST.into())));
    // Without `dlsym`, the agent could not hand NCCL on to that plugin.
    let plugin = (is_late && config.wanted.collectives).then(nccl::named_in_settings).flatten();
    let kept = |name| {
        (
            Source::Nccl.as_str(),
            format!("NCCL has another profiler plugin, {name:?}, which is left in place."),
        )
    };
    config.unavailable.extend(plugin.as_ref().map(kept));
    let wanted = [
        // Even with no ranges wanted, one may mark a step.
        (Source::Nvtx, c"NVTX_INJECTION64_PATH", true),
        // With no hook on `cuInit`, only that call tells that the driver has started.
        (Source::Cupti, cupti::INJECTION, (config.wanted.cupti || is_late) && tool.is_none()),
        (Source::Nccl, c"NCCL_PROFILER_PLUGIN", config.wanted.collectives && plugin.is_none()),
    ];
    let argv = Vec::from_iter(argv);
    let program = argv.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    for (source, name, _) in wanted.into_iter().filter(|&(.., wanted)| wanted) {
        match TOOL_LAUNCHERS.contains(&program) {
            true => withdraw(name),
            false => config.unavailable.extend(inject(name).err().map(|why| (source.as_str(), why))),
        }
    }
    gputrace_recorder::install(config, argv);
    crate::rccl::attach();
}

/// Only for application threads: in the background it would race with their `setenv`.
pub fn variable(wanted: &[u8]) -> Option<Vec<u8>> {
    let mut found = None;
    gputrace_identity::for_each_variable(|name, value| {
        if name == wanted && !value.is_empty() {
            found = Some(value.to_vec());
        }
    });
    found
}

fn path_in(name: &CStr) -> Option<PathBuf> {
    variable(name.to_bytes()).map(|value| OsString::from_vec(value).into())
}

/// A sentence, unless the variable's value is a copy of this library.
fn left_in_place(name: &CStr, value: &Path, own: &Path) -> Option<String> {
    (value.file_name() != own.file_name())
        .then(|| format!("{} names another tool, {value:?}, which is left in place.", name.to_string_lossy()))
}

pub fn other_tool(name: &CStr) -> Option<String> {
    left_in_place(name, &path_in(name)?, &loader::file_of(start_address())?)
}

/// Points a vendor's variable at this library, unless another tool has it.
fn inject(name: &CStr) -> Result<(), String> {
    let own = loader::file_of(start_address()).ok_or("The library cannot find its own path.")?;
    let own = std::path::absolute(&own).unwrap_or(own);
    if let Some(value) = path_in(name) {
        if value == own {
            return Ok(());
        }
        // A parent's copy of this library is replaced: it would be loaded beside this one, and both would record.
        left_in_place(name, &value, &own).map_or(Ok(()), Err)?;
    }
    let own = CString::new(own.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    type Setenv = unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> c_int;
    // SAFETY: that is `setenv`'s signature, and both are C strings. The C library's own is looked
    // up because bash replaces it with one that does not work before `main`.
    let code = unsafe {
        Library::NEXT.function::<Setenv>(c"setenv").unwrap_or(libc::setenv)(name.as_ptr(), own.as_ptr(), 1)
    };
    if code == 0 { Ok(()) } else { Err(format!("Cannot set {}.", name.to_string_lossy())) }
}

/// Takes back what a parent injected.
fn withdraw(name: &CStr) {
    if variable(name.to_bytes()).is_some() && inject(name).is_ok() {
        // SAFETY: the name is a C string, and before `main` there is no other thread.
        unsafe { libc::unsetenv(name.as_ptr()) };
    }
}

fn start_address() -> *const std::ffi::c_void {
    (&raw const CONSTRUCTOR).cast()
}
