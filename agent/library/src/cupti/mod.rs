//! CUPTI's activity records: kernels, graphs, copies, calls and devices, for CUDA 12 and 13.
//!
//! The driver calls in from `cuInit`, or an order starts it later. CUPTI is never unloaded or finalised, and keeps
//! its own clock unless another tool has replaced that: each has crashed jobs or zeroed times in some release.

mod api;
mod buffers;
mod callbacks;
mod find;
mod join;
mod names;
mod others;
mod reader;
mod records;
mod session;
mod turns;

use std::ffi::{CStr, c_int};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

pub use callbacks::note_launch;
use gputrace_identity::nvidia_tool;
use gputrace_recorder::{Config, Source, is_exiting, record, record_if_running};
pub use others::HOOKS;
pub use session::records_calls;

use crate::interpose::quietly;
use crate::{kernel_names, startup};

pub const INJECTION: &CStr = c"CUDA_INJECTION64_PATH";

/// The process that attached. A forked child makes no CUPTI call for its parent.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// CUPTI was wanted from the start, and the driver has yet to call.
static IS_AWAITED: AtomicBool = AtomicBool::new(false);

fn is_owner() -> bool {
    OWNER.load(Relaxed) == std::process::id()
}

fn become_owner() -> bool {
    OWNER.compare_exchange(0, std::process::id(), Relaxed, Relaxed).is_ok()
}

pub fn await_the_driver() {
    IS_AWAITED.store(true, Relaxed);
}

pub fn taken_by(tool: &str) -> String {
    format!("The job runs under {tool}, which needs CUPTI to itself.")
}

/// For once the driver has long been running.
pub fn report_if_never_called(config: &Config) {
    let is_explained = config.unavailable.iter().any(|(source, _)| *source == Source::Cupti.as_str());
    if IS_AWAITED.load(Relaxed) && !is_explained {
        let why =
            "The driver did not call the agent through CUDA_INJECTION64_PATH, so kernels are not recorded.";
        record_if_running(Source::Cupti, |writer| writer.unavailable(why));
    }
}

/// It reports success whatever happens, so that the job runs on.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> c_int {
    if let Some(config) = gputrace_recorder::config().filter(|_| !gputrace_recorder::is_launcher()) {
        quietly(|| attach(config));
    }
    1
}

fn load(config: &Config) -> Result<&'static api::Cupti, String> {
    find::library(config).and_then(api::Cupti::load)
}

fn attach(config: &'static Config) {
    record(Source::Cupti, |_| ());
    if gputrace_recorder::is_running() {
        if config.wanted.cupti && nvidia_tool().is_none() && become_owner() {
            // Here and now, so that the first kernel is seen.
            let started = load(config).and_then(|cupti| turns::begin(cupti, config));
            kernel_names::find_demangler();
            reader::start(config, started);
        }
        crate::nvml::start();
    }
    IS_AWAITED.store(false, Relaxed);
}

/// Why an order must leave CUPTI alone. Call it on an application thread.
pub fn other_holder() -> Option<String> {
    nvidia_tool().map(taken_by).or_else(|| startup::other_tool(INJECTION))
}

/// Starts CUPTI once an order wants it. It loads a library, so no `fork` may be under way.
pub fn start_if_ordered(other_holder: Option<&String>) {
    let Some(config) = gputrace_recorder::config().filter(|config| config.wanted.cupti) else { return };
    if IS_AWAITED.load(Relaxed) || is_exiting() || !become_owner() {
        return;
    }
    let cupti = other_holder.cloned().map_or_else(|| load(config), Err);
    reader::start(config, cupti.and_then(turns::begin_resting));
}
