//! CUPTI's activity records: kernels, copies, calls and devices, for CUDA 12 and 13.
//!
//! The driver calls in from `cuInit`. CUPTI is never unloaded or finalised, and no timestamp callback
//! is registered: each has crashed jobs or zeroed times in some release.

mod api;
mod buffers;
mod find;
mod join;
mod names;
mod reader;
mod records;

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use gputrace_recorder::{Config, Source, record};

/// The process that attached. A forked child makes no CUPTI call for its parent.
static OWNER: AtomicU32 = AtomicU32::new(0);

fn is_owner() -> bool {
    OWNER.load(Relaxed) == std::process::id()
}

/// It reports success whatever happens, so that the job runs on.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> c_int {
    let config = gputrace_recorder::config().filter(|config| config.wanted.kernels || config.wanted.calls);
    if let Some(config) = config.filter(|_| !gputrace_recorder::is_launcher()) {
        let _ = std::panic::catch_unwind(|| gputrace_recorder::discreetly(|| attach(config)));
    }
    1
}

fn attach(config: &'static Config) {
    if OWNER.compare_exchange(0, std::process::id(), Relaxed, Relaxed).is_err() {
        return;
    }
    record(Source::Cupti, |_| ());
    if gputrace_recorder::is_running() {
        reader::start(config, find::library(config).and_then(api::Cupti::start));
    }
}
