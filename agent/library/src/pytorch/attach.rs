//! Registers the callbacks. PyTorch promises no ABI, so this is done only for versions whose layout
//! is known.

use std::ffi::{c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use gputrace_recorder::{Config, Source, record};

use super::{allocator, operators, ranges, schemas, thread_state};
use crate::loader::{self, Library};

const KNOWN_VERSIONS: RangeInclusive<(u32, u32)> = (2, 0)..=(2, 16);
/// Of `at::RecordScope`.
const OPERATOR_SCOPES: [usize; 2] = [0, 1];
const USER_SCOPES: [usize; 1] = [7];

/// `at::RecordFunction`.
pub type RecordFunction = c_void;

/// `at::RecordFunctionCallback`. `start` returns a `unique_ptr`, which on x86-64 means through a
/// pointer that comes first.
#[repr(C)]
struct Callback {
    start: *const c_void,
    end: *const c_void,
    sampling_probability: f64,
    scopes: [bool; 10],
    needs_inputs_outputs_ids: [bool; 3],
}

impl Callback {
    fn new(start: *const c_void, end: *const c_void, scopes: &[usize], needs_values: bool) -> Self {
        let scopes = std::array::from_fn(|scope| scopes.contains(&scope));
        Self {
            start,
            end,
            sampling_probability: 1.0,
            scopes,
            needs_inputs_outputs_ids: [needs_values, needs_values, false],
        }
    }
}

/// It returns a handle, which is never 0.
type AddCallback = unsafe extern "C" fn(Callback) -> u64;

pub struct Attached {
    /// The backward pass that this thread is in or else -1, and how many nodes it has made.
    pub autograd: Option<(unsafe extern "C" fn() -> c_int, unsafe extern "C" fn() -> u64)>,
    pub name_of: unsafe extern "C" fn(*const RecordFunction) -> *const c_char,
    pub version: String,
    add_callback: AddCallback,
    remove_callback: Option<unsafe extern "C" fn(u64)>,
}

pub static ATTACHED: OnceLock<Attached> = OnceLock::new();

pub fn attach() {
    let Some(config) = gputrace_recorder::config() else { return };
    if !gputrace_recorder::is_launcher()
        && let Err(why) = register(config)
    {
        record(Source::Pytorch, |writer| writer.unavailable(&why));
    }
}

fn register(config: &Config) -> Result<(), String> {
    if !cfg!(target_arch = "x86_64") {
        return Err("PyTorch's ranges are recorded only on x86-64.".into());
    }
    let torch = Library::already_loaded(c"libtorch_cpu.so").ok_or("This PyTorch has no libtorch_cpu.so.")?;
    // SAFETY: the mangled names state the signatures.
    let functions = unsafe {
        let add = torch.function::<AddCallback>(c"_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE");
        add.zip(torch.function(c"_ZNK2at14RecordFunction4nameEv"))
    };
    let (add_callback, name_of) = functions.ok_or("This PyTorch lacks the RecordFunction symbols.")?;
    let version = stated_version(torch)
        .or_else(|| version_file(add_callback as *const c_void))
        .unwrap_or("of no known version".into());
    if !config.trust_pytorch
        && !major_and_minor(&version).is_some_and(|found| KNOWN_VERSIONS.contains(&found))
    {
        let ((major, minor), (last_major, last_minor)) = KNOWN_VERSIONS.into_inner();
        return Err(format!(
            "PyTorch {version} is not among the known {major}.{minor} to {last_major}.{last_minor}, so its steps, \
             ranges and memory are not recorded. GPUTRACE_TRUST_PYTORCH=1 attaches anyway."
        ));
    }
    // SAFETY: their headers state the signatures.
    let autograd = unsafe {
        torch
            .function(c"_ZN5torch8autograd25get_current_graph_task_idEv")
            .zip(torch.function(c"_ZN2at15sequence_number4peekEv"))
    };
    // SAFETY: as above.
    let remove_callback = unsafe { torch.function(c"_ZN2at14removeCallbackEm") };
    if ATTACHED.set(Attached { autograd, name_of, version, add_callback, remove_callback }).is_ok() {
        // SAFETY: the version is one with this layout.
        unsafe { add_callback(Callback::new(ranges::start as _, ranges::end as _, &USER_SCOPES, false)) };
        follow_orders();
    }
    if !config.trust_pytorch {
        // SAFETY: the version is a known one.
        unsafe {
            thread_state::pass_over_needless_settings(torch);
            schemas::listen_for_deregistrations(torch);
        }
    }
    if config.wanted.shapes && !config.wanted.adapters {
        return Err("Shapes need the adapters, which are turned off.".into());
    }
    Ok(())
}

/// An order may have changed what is wanted. Whatever its header says, PyTorch 2 adds and removes callbacks under a
/// lock, and ends an operator with the callbacks that it began with.
#[inline]
pub fn follow_orders() {
    static LEVEL: AtomicU8 = AtomicU8::new(0);
    static HANDLE: Mutex<Option<u64>> = Mutex::new(None);
    let Some(wanted) = gputrace_recorder::config().map(|config| &config.wanted) else { return };
    if allocator::FOLLOWS_HOST.load(Relaxed) != wanted.host_memory {
        allocator::FOLLOWS_HOST.store(wanted.host_memory, Relaxed);
    }
    let level = u8::from(wanted.ops) + u8::from(wanted.shapes);
    if LEVEL.load(Relaxed) != level
        && let (Some(attached), Ok(mut handle)) = (ATTACHED.get(), HANDLE.try_lock())
        && (handle.is_none() || attached.remove_callback.is_some())
    {
        let (start, end) = match wanted.shapes {
            true => (operators::start_with_shapes as _, operators::end_with_shapes as _),
            false => (operators::start::<()> as _, operators::end as _),
        };
        let callback = Callback::new(start, end, &OPERATOR_SCOPES, wanted.shapes);
        // SAFETY: the version is one with this layout, and the handle is one that it gave.
        unsafe {
            handle.take().zip(attached.remove_callback).inspect(|(handle, remove)| remove(*handle));
            *handle = wanted.ops.then(|| (attached.add_callback)(callback));
        }
        LEVEL.store(level, Relaxed);
    }
}

/// Recent versions can say, which saves opening a file.
fn stated_version(torch: Library) -> Option<String> {
    // SAFETY: it is part of PyTorch's stable C interface.
    let packed = unsafe { torch.function::<unsafe extern "C" fn() -> u64>(c"aoti_torch_abi_version")?() };
    let [major, minor, patch, ..] = packed.to_be_bytes();
    (major > 0).then(|| format!("{major}.{minor}.{patch}"))
}

fn version_file(inside_torch: *const c_void) -> Option<String> {
    let text =
        std::fs::read_to_string(loader::file_of(inside_torch)?.parent()?.join("../version.py")).ok()?;
    let line = text.lines().find(|line| line.starts_with("__version__"))?;
    Some(line.split(['\'', '"']).nth(1)?.chars().take(64).collect())
}

fn major_and_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
