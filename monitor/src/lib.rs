//! What runs beside a live store: the watcher and its alerts. See `docs/watching.md`.
//!
//! One thread follows the jobs' commits and looks into those that stall or lose ranks. Another looks at
//! their pace, which takes longer. Replicas share only the store, so a finding exists once it is in the
//! job's commit log, and whichever replica puts it there tells of it.

mod alert;
mod attempt;
mod hearing;
pub mod http;
mod incidents;
mod job;
mod metrics;
mod noting;
mod pacer;
mod roster;
#[cfg(test)]
mod tests;
mod watch;
mod webhook;

use std::collections::BTreeSet;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use alert::Alert;
use gputrace_schema::JobName;
use gputrace_store::{Store, Turns};
use prometheus_client::registry::Registry;
use tokio::runtime::Handle;
pub use webhook::Webhook;

/// Its text comes from jobs, and has not been made safe for a terminal.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    Found(&'a Alert),
    Warning(&'a str),
}

pub type Log = Box<dyn Fn(Event<'_>) + Send + Sync>;

/// Where the work runs that can wait.
pub struct Background {
    /// With connections of its own, so that no commit waits on these threads.
    pub store: Store,
    /// A thread passes its priority on to those that it starts, so this is not the server's.
    pub runtime: Handle,
    /// Lowers the calling thread's priority.
    pub give_way: fn(),
    pub turns: Turns,
}

/// It watches until it is dropped.
#[must_use]
pub struct Watcher(Arc<Shared>);

struct Shared {
    store: Store,
    /// The server's, so that the store's connections are never left waiting on a thread that computes.
    runtime: Handle,
    log: Log,
    metrics: Arc<metrics::Metrics>,
    woken: Mutex<BTreeSet<JobName>>,
    is_stopped: AtomicBool,
}

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

impl fmt::Display for Event<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Found(alert) => write!(formatter, "{} (finding {})", alert.text, alert.id),
            Self::Warning(warning) => formatter.write_str(warning),
        }
    }
}

impl Watcher {
    /// To be called within a multi-threaded runtime.
    pub fn start(
        store: Store,
        background: Background,
        webhook: Option<Webhook>,
        registry: &mut Registry,
        log: Log,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            store,
            runtime: Handle::current(),
            log,
            metrics: Arc::default(),
            woken: Mutex::default(),
            is_stopped: false.into(),
        });
        registry.register_collector(Box::new(shared.metrics.clone()));
        let watch = watch::Watch::new(shared.clone(), background, webhook)?;
        on_own_thread("gputrace-watch", || watch.run())?;
        Ok(Self(shared))
    }

    /// Tells it of a job that has new rows. It would find that out, but slowly among thousands of old jobs.
    pub fn wake(&self, job: &JobName) {
        let mut woken = locked(&self.0.woken);
        if !woken.contains(job) {
            woken.insert(job.clone());
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.0.is_stopped.store(true, Ordering::Relaxed);
    }
}

impl Shared {
    fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }

    fn warn(&self, warning: &str) {
        if !self.is_stopped() {
            (self.log)(Event::Warning(warning));
        }
    }

    fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.run_on(&self.runtime, work)
    }

    /// One job's strange rows must not end the watching of all.
    fn run_on<T>(&self, runtime: &Handle, work: impl Future<Output = Result<T>>) -> Result<T> {
        if self.is_stopped() {
            return Err("the server is stopping".into());
        }
        catch_unwind(AssertUnwindSafe(|| runtime.block_on(work)))
            .unwrap_or_else(|_| Err("it panicked".into()))
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// In a pool of one, since the analyses would otherwise take every core.
fn on_own_thread(name: &'static str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(1).thread_name(move |_| name.into()).build()?.spawn(work);
    Ok(())
}
