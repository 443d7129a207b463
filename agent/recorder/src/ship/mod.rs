//! The shipping thread. It has its own descriptors and shares no channel or waker with another
//! thread: a wake-up by descriptor would write into one of the application's files. So it polls.

pub mod connect;
pub mod detail;
pub mod link;
mod pace;
mod pauses;
mod sampler;
pub mod seal;
mod setup;
mod shipper;
pub mod spool;
mod tracker;
mod translate;
mod triggers;
mod windows;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::config::LogTarget;
use crate::hook::process::Start;
use crate::hook::threads;
use crate::sys;

pub fn run(start: Start) {
    let life = start.life;
    let outcome = catch_unwind(AssertUnwindSafe(|| ship(start)));
    life.stopped(outcome.unwrap_or_else(|_| Err("the shipping thread failed, which is a bug".into())).err());
}

fn ship(start: Start) -> Result<(), String> {
    sys::detach_descriptors(start.config.log == Some(LogTarget::Stderr))
        .map_err(|error| format!("this system gives a thread no descriptors of its own: {error}"))?;
    let Some(shipper) = setup::prepare(start)? else { return Ok(()) };
    // Its other threads look up host names and tidy leftovers. They inherit the descriptors and signal mask.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(2)
        .thread_name("gputrace-aid")
        .thread_stack_size(threads::STACK_BYTES)
        .thread_keep_alive(Duration::from_millis(100))
        .on_thread_start(threads::count_agent_thread)
        .on_thread_stop(threads::uncount_agent_thread)
        .build()
        .map_err(|error| format!("cannot start the shipping thread's event loop: {error}"))?;
    runtime.block_on(shipper.run());
    runtime.shutdown_background();
    Ok(())
}
