//! The agent's life in a process: asleep after loading, started by the first event, reset by `fork`.

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use gputrace_identity::{Variables, rank_fingerprint};

use super::recorder::Recorder;
use super::{exit, local, threads};
use crate::clock::{monotonic_ns, wall_ns};
use crate::loss::Source;
use crate::wanted::Change;
use crate::{Config, log, ship, sys};

/// The first event waits this long for the ring. It takes a few milliseconds.
const START_LIMIT_NS: i64 = 1_000_000_000;
const NAP: Duration = Duration::from_micros(200);

const ASLEEP: u8 = 0;
const STARTING: u8 = 1;
const RUNNING: u8 = 2;
/// Ended, not wanted for this rank, or unable to run.
const STOPPED: u8 = 3;

/// All that a forked child must forget. Zero is its starting state.
pub(crate) struct Life {
    state: AtomicU8,
    recorder: AtomicPtr<Recorder>,
    start_deadline_ns: AtomicI64,
    /// On the monotonic clock. Zero until the exit begins.
    pub exit_deadline_ns: AtomicI64,
    /// What the user must hear of, for an application thread to print.
    warning: AtomicPtr<String>,
    /// Events that came while the ring was not ready.
    pub missed: [AtomicU64; Source::ALL.len()],
    pub agent_threads: AtomicU32,
    pub main_thread_ended: AtomicBool,
    pub watching: AtomicBool,
}

struct Installed {
    config: Config,
    argv: Vec<String>,
    pid: u32,
    life: &'static Life,
    /// These two are as they were at loading or at the last `fork`.
    started_ns: AtomicI64,
    fingerprint: AtomicU64,
}

static INSTALLED: OnceLock<Installed> = OnceLock::new();
/// Apart from the rest, since every hook starts from it.
static LIFE: AtomicPtr<Life> = AtomicPtr::new(ptr::null_mut());

/// The installed one, or a copy whose sources an order has changed.
static CONFIG: AtomicPtr<Config> = AtomicPtr::new(ptr::null_mut());

static HAS_FORKED: AtomicBool = AtomicBool::new(false);

/// What the shipping thread cannot safely find out for itself.
pub(crate) struct Start {
    pub config: &'static Config,
    pub life: &'static Life,
    pub argv: Vec<String>,
    pub forked: bool,
    pub started_ns: i64,
    pub environment: Environment,
}

pub(crate) struct Environment {
    pub variables: Variables,
    pub fingerprint: u64,
    pub changed_since_start: bool,
}

impl Environment {
    /// Only for application threads: in the background it would race with their `setenv`.
    pub fn capture() -> Self {
        let fingerprint = rank_fingerprint();
        let changed_since_start =
            INSTALLED.get().is_some_and(|installed| installed.fingerprint.load(Relaxed) != fingerprint);
        Self { variables: Variables::capture(), fingerprint, changed_since_start }
    }
}

/// Call once, as the library is loaded. It starts no thread and opens no file.
pub fn install(config: Config, argv: Vec<String>) {
    let Some(life) = new_life() else { return };
    crate::obituary::install(&config);
    let (started_ns, fingerprint) = (wall_ns().into(), rank_fingerprint().into());
    if INSTALLED
        .set(Installed { config, argv, pid: std::process::id(), life, started_ns, fingerprint })
        .is_err()
    {
        return;
    }
    INSTALLED.get().inspect(|installed| set_config(&installed.config));
    LIFE.store(ptr::from_ref(life).cast_mut(), Release);
    // This library has its own copy of the standard library, so the hook is only ours.
    std::panic::set_hook(Box::new(|_| {}));
    threads::notice_main_thread_end();
    local::prepare_for_thread_ends();
    exit::install();
    // SAFETY: the handler stays valid, since the library is linked never to be unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
}

/// In a page that the kernel wipes in a child, which covers forks that skip `pthread_atfork`.
fn new_life() -> Option<&'static Life> {
    let (bytes, flags) = (size_of::<Life>(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new, aligned and never unmapped, and all zeros is a valid `Life`.
    unsafe {
        let page = libc::mmap(ptr::null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        (page != libc::MAP_FAILED).then(|| {
            libc::madvise(page, bytes, libc::MADV_WIPEONFORK);
            &*page.cast()
        })
    }
}

extern "C" fn in_forked_child() {
    let Some(installed) = INSTALLED.get() else { return };
    // SAFETY: the child has one thread, and all zeros is a valid `Life`, whose fields are all atomics.
    unsafe { ptr::from_ref(installed.life).cast_mut().write_bytes(0, 1) };
    set_config(&installed.config);
    HAS_FORKED.store(true, Relaxed);
    installed.started_ns.store(wall_ns(), Relaxed);
    installed.fingerprint.store(rank_fingerprint(), Relaxed);
    threads::notice_main_thread_end();
}

#[inline]
pub fn config() -> Option<&'static Config> {
    // SAFETY: it is null or came from `set_config`, which takes a reference that lives for ever.
    unsafe { CONFIG.load(Acquire).as_ref() }
}

fn set_config(config: &'static Config) {
    CONFIG.store(ptr::from_ref(config).cast_mut(), Release);
}

/// Hooks may still be reading the settings before, so those are never freed.
pub(crate) fn change_sources(text: &str, is_paused: bool) -> Option<Change> {
    let (first, now) = (&INSTALLED.get()?.config, config()?);
    let change = first.wanted.change(&now.wanted, text, is_paused)?;
    if change.wanted != now.wanted {
        set_config(Box::leak(Box::new(Config { wanted: change.wanted.clone(), ..first.clone() })));
    }
    Some(change)
}

pub fn began_with_cupti() -> bool {
    INSTALLED.get().is_some_and(|installed| installed.config.wanted.cupti)
}

/// Launchers import PyTorch and may ask CUDA how many devices there are, which is no reason to start.
pub fn is_launcher() -> bool {
    INSTALLED.get().is_some_and(|installed| gputrace_identity::is_launcher(&installed.argv))
}

/// A data loader's worker allocates tensors and runs operators, which is no reason to start either.
pub fn may_be_helper() -> bool {
    static BY_COMMAND: AtomicU8 = AtomicU8::new(0);
    if BY_COMMAND.load(Relaxed) == 0 {
        let is_worker =
            INSTALLED.get().is_some_and(|installed| gputrace_identity::is_worker(&installed.argv));
        BY_COMMAND.store(1 + u8::from(is_worker || is_launcher()), Relaxed);
    }
    BY_COMMAND.load(Relaxed) == 2 || HAS_FORKED.load(Relaxed)
}

fn is_forked_child() -> bool {
    INSTALLED.get().is_some_and(|installed| installed.pid != std::process::id())
}

/// Whether the agent has started and not stopped. Its ring may not be ready yet.
pub fn is_running() -> bool {
    life().is_some_and(Life::is_running)
}

#[inline]
pub(crate) fn life() -> Option<&'static Life> {
    // SAFETY: it is null or came from `new_life`, whose page is never unmapped.
    unsafe { LIFE.load(Acquire).as_ref() }
}

impl Life {
    #[inline]
    pub fn recorder(&self) -> Option<&'static Recorder> {
        // SAFETY: it is null or came from `started`, which takes a reference that lives for ever.
        unsafe { self.recorder.load(Acquire).as_ref() }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state.load(Acquire), STARTING | RUNNING)
    }

    pub fn started(&self, recorder: &'static Recorder) {
        self.recorder.store(ptr::from_ref(recorder).cast_mut(), Release);
        self.state.store(RUNNING, Release);
    }

    /// At an exit the recorder stays, since handlers and destructors may still record.
    pub fn stopped(&self, failure: Option<String>) {
        if failure.is_some() || self.exit_deadline_ns.load(Relaxed) == 0 {
            self.recorder.store(ptr::null_mut(), Release);
        }
        failure.inspect(|failure| self.warn_soon(format!("recording is off: {failure}")));
        self.state.store(STOPPED, Release);
    }

    /// The shipping thread has no stderr.
    pub fn warn_soon(&self, warning: String) {
        self.warning.store(Box::into_raw(Box::new(warning)), Release);
        self.recorder().inspect(|recorder| recorder.environment_due.store(true, Relaxed));
    }

    pub fn print_warning(&self) {
        let warning = self.warning.swap(ptr::null_mut(), Acquire);
        if !warning.is_null() {
            // SAFETY: it came from `Box::into_raw`, and the swap made it this thread's alone.
            log::warn(&unsafe { Box::from_raw(warning) });
        }
    }

    pub fn wait_until_started(&self, deadline_ns: i64) {
        self.wait_while(STARTING, deadline_ns);
    }

    pub fn wait_until_stopped(&self, deadline_ns: i64) {
        self.wait_while(RUNNING, deadline_ns);
    }

    fn wait_while(&self, state: u8, deadline_ns: i64) {
        while self.state.load(Acquire) == state && monotonic_ns() < deadline_ns {
            std::thread::sleep(NAP);
        }
    }
}

/// Starts the agent, or waits for the thread that is starting it.
#[cold]
pub(crate) fn start(source: Source) -> Option<&'static Recorder> {
    let installed = INSTALLED.get()?;
    let life = installed.life;
    if life.state.load(Acquire) == STOPPED {
        return None;
    }
    sys::discreetly(|| {
        let _ = life.start_deadline_ns.compare_exchange(0, monotonic_ns() + START_LIMIT_NS, Relaxed, Relaxed);
        if life.state.compare_exchange(ASLEEP, STARTING, Acquire, Relaxed).is_ok() {
            begin(installed);
        }
        life.wait_until_started(life.start_deadline_ns.load(Relaxed));
        life.print_warning();
    });
    life.recorder().or_else(|| {
        life.missed[source as usize].fetch_add(1, Relaxed);
        None
    })
}

fn begin(installed: &'static Installed) {
    let Installed { config, life, .. } = installed;
    let forked = is_forked_child();
    config.warnings.iter().filter(|_| !forked).for_each(|warning| log::warn(warning));
    let environment = Environment::capture();
    gputrace_identity::warnings(&environment.variables)
        .iter()
        .filter(|_| !forked)
        .for_each(|warning| log::warn(warning));
    let started_ns = installed.started_ns.load(Relaxed);
    let start = Start { config, life, argv: installed.argv.clone(), forked, started_ns, environment };
    exit::register_flush();
    (config.at_start)();
    match threads::spawn(c"gputrace", move || ship::run(start)) {
        Ok(()) => threads::watch_for_last_thread(life),
        Err(error) => life.stopped(Some(format!("cannot start a thread: {error}"))),
    }
}
