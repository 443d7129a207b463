//! PyTorch: steps, ranges, collectives, operators and tensors' memory.
//!
//! `import torch` reports itself to c10's usage log, which is the moment to attach: PyTorch is loaded,
//! and has run nothing yet.

mod allocator;
mod attach;
mod groups;
mod observer;
mod operators;
mod ranges;
mod schemas;
mod shapes;
mod stand_in;
mod tensors;
mod thread_state;

pub use allocator::purpose;
use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use gputrace_recorder::{Source, Writer, may_be_helper, record, running};

use crate::loader::{Library, c_bytes};

/// For what a data loader's worker does too, and which therefore does not start the agent in one.
#[inline]
fn record_unless_helper<R>(source: Source, work: impl FnOnce(&mut Writer) -> R) -> Option<R> {
    (running().is_some() || !may_be_helper()).then(|| record(source, work))?
}

/// Under both of libstdc++'s ABIs, a `std::string` starts with a pointer to its C string.
type StdString = *const c_char;

/// "C-unwind", so that an exception from the real function passes through as it would without us.
type LogUsage = unsafe extern "C-unwind" fn(*const StdString) -> bool;

macro_rules! interpose_usage_log {
    ($function:ident, $symbol:literal) => {
        /// `c10::detail::LogAPIUsageFakeReturn(const std::string&)`.
        #[unsafe(export_name = $symbol)]
        unsafe extern "C-unwind" fn $function(event: *const StdString) -> bool {
            static REAL: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
            // SAFETY: c10 passes a string, and the real function has this one's signature.
            unsafe {
                observe(event, &REAL, concat!($symbol, "\0").as_ptr().cast()).is_none_or(|real| real(event))
            }
        }
    };
}

interpose_usage_log!(
    log_usage,
    "_ZN3c106detail21LogAPIUsageFakeReturnERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
);
interpose_usage_log!(log_usage_old_abi, "_ZN3c106detail21LogAPIUsageFakeReturnERKSs");

/// Attaches if this is the import, and returns the real function. It is a frame of its own so that no
/// cleanup of ours lies in an exception's way.
#[inline(never)]
unsafe extern "C" fn observe(
    event: *const StdString,
    real: &AtomicPtr<std::ffi::c_void>,
    symbol: *const c_char,
) -> Option<LogUsage> {
    // SAFETY: the caller passes c10's string and a C string.
    let (event, symbol) = unsafe { (c_bytes(*event, 32), CStr::from_ptr(symbol)) };
    let look = || {
        if real.load(Relaxed).is_null() {
            // Python loads c10 privately, where `RTLD_NEXT` does not look.
            let found = Library::already_loaded(c"libc10.so")
                .and_then(|c10| c10.address(symbol))
                .or_else(|| Library::NEXT.address(symbol));
            real.store(found.map_or(std::ptr::null_mut(), |address| address.as_ptr()), Relaxed);
        }
        if event == Some(b"torch.python.import") {
            attach::attach();
            crate::python::adapters::install();
            if gputrace_recorder::config().is_some_and(|config| config.wanted.ranges)
                && !gputrace_recorder::is_launcher()
            {
                crate::python::gc::watch();
            }
        }
    };
    let _ = std::panic::catch_unwind(|| gputrace_recorder::discreetly(look));
    // SAFETY: it is null or the address of the function that this one stands in for.
    unsafe { std::mem::transmute::<*mut std::ffi::c_void, Option<LogUsage>>(real.load(Relaxed)) }
}
