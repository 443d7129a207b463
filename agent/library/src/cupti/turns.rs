//! Taking turns at CUPTI with another tool in the process, such as `torch.profiler`.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use gputrace_recorder::{Config, Note, Source, is_exiting, monotonic_ns, record_if_running};

use super::api::Cupti;
use super::session::{Leftovers, Session};

/// The other tool reads its last buffers after it stops, and may be about to start again.
const QUIET_NS: i64 = 1_000_000_000;

/// What is known of the other tool.
#[derive(Default)]
pub struct Other {
    pub left: Leftovers,
    pub kinds: BTreeSet<u32>,
    pub has_traced: bool,
    pub is_willing_to_share: bool,
    calls_under_way: u32,
    last_call_ns: Option<i64>,
}

#[derive(Default)]
struct Turns {
    session: Option<Session>,
    paused_ns: Option<i64>,
    is_pause_written: bool,
    /// There is no session until an order wants one.
    is_resting: bool,
    other: Other,
}

/// CUPTI, and a line for each thing that it refused.
pub type Started = (&'static Cupti, Vec<String>);

thread_local! {
    /// CUPTI may call its own exported functions, or `cuInit`, from within ours.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// `None` in a forked child, which must leave its parent's CUPTI alone.
fn with<R>(work: impl FnOnce(&mut Turns) -> R) -> Option<R> {
    static TURNS: Mutex<Option<Turns>> = Mutex::new(None);
    static PROCESS: AtomicU32 = AtomicU32::new(0);
    let own = std::process::id();
    let is_ours = PROCESS.compare_exchange(0, own, Relaxed, Relaxed).unwrap_or_else(|other| other) == 0
        || PROCESS.load(Relaxed) == own;
    if !is_ours || IS_INSIDE.replace(true) {
        return None;
    }
    let result = work(TURNS.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default());
    IS_INSIDE.set(false);
    Some(result)
}

impl Other {
    /// One that has subscribed and never traced may be using CUPTI in a way that we cannot follow.
    fn is_busy(&self) -> bool {
        let is_recent = self.last_call_ns.is_some_and(|last_ns| monotonic_ns() - last_ns < QUIET_NS);
        self.calls_under_way > 0
            || (!self.is_willing_to_share
                && (is_recent || !self.kinds.is_empty() || (self.left.is_subscribed && !self.has_traced)))
    }
}

impl Turns {
    fn start(&mut self, cupti: &'static Cupti, config: &Config) -> Result<Vec<String>, String> {
        if self.other.is_busy() {
            self.paused_ns.get_or_insert_with(monotonic_ns);
            return Ok(Vec::new());
        }
        let (session, refusals) = Session::start(cupti, config, self.other.left)?;
        self.session = Some(session);
        Ok(refusals)
    }

    /// Stops or starts as an order has it, which writes its own gaps.
    fn rest(&mut self, cupti: &'static Cupti, config: &Config) -> Result<Vec<String>, String> {
        if crate::vendor::capture::is_under_way_or_likely() || is_exiting() {
            return Ok(Vec::new());
        }
        if !config.wanted.cupti {
            if let Some(session) = self.session.take() {
                session.stop(self.other.left);
            }
            self.is_resting = self.paused_ns.is_none();
            return Ok(Vec::new());
        }
        self.is_resting = false;
        self.start(cupti, config)
    }
}

const IN_PARENT: &str = "The parent of this process has used CUPTI.";

pub fn begin(cupti: &'static Cupti, config: &Config) -> Result<Started, String> {
    let started = with(|turns| turns.start(cupti, config));
    Ok((cupti, started.ok_or(IN_PARENT)??))
}

/// In a job that is under way: `follow` starts the session, once no graph is being captured.
pub fn begin_resting(cupti: &'static Cupti) -> Result<Started, String> {
    with(|turns| turns.is_resting = true).ok_or(IN_PARENT)?;
    Ok((cupti, Vec::new()))
}

/// Before a call by another tool. One that belongs to CUPTI's shared interface needs no room made for it.
pub fn before_other(is_shared_call: bool) -> bool {
    let step_aside = |turns: &mut Turns| {
        turns.other.calls_under_way += 1;
        if let Some(session) = turns.session.take_if(|session| !(session.is_shared && is_shared_call)) {
            turns.paused_ns = Some(monotonic_ns());
            session.stop(turns.other.left);
        }
    };
    with(step_aside).is_some()
}

pub fn after_other(note: impl FnOnce(&mut Other)) {
    with(|Turns { other, .. }| {
        (other.calls_under_way, other.last_call_ns) = (other.calls_under_way - 1, Some(monotonic_ns()));
        note(other);
    });
}

/// Resumes if the other tool is done, and writes the gaps. Returns what CUPTI refused.
pub fn follow(cupti: &'static Cupti, config: &Config) -> Result<Vec<String>, String> {
    let write = |why: &str, duration_ns| {
        record_if_running(Source::Cupti, |writer| {
            writer.note(&Note::Paused { why: why.into(), duration_ns })
        });
    };
    let follow = |turns: &mut Turns| {
        if !config.wanted.cupti || turns.is_resting {
            return turns.rest(cupti, config);
        }
        let Some(paused_ns) = turns.paused_ns else { return Ok(Vec::new()) };
        if !std::mem::replace(&mut turns.is_pause_written, true) {
            write(
                "Another profiler has CUPTI, so kernels and copies are not recorded until it is done.",
                None,
            );
        }
        if crate::vendor::capture::is_under_way() {
            return Ok(Vec::new());
        }
        let refusals = turns.start(cupti, config).inspect_err(|_| turns.paused_ns = None)?;
        if turns.session.is_some() {
            write("Another profiler had CUPTI for this long.", Some(monotonic_ns() - paused_ns));
            (turns.paused_ns, turns.is_pause_written) = (None, false);
        }
        Ok(refusals)
    };
    with(follow).unwrap_or(Ok(Vec::new()))
}

/// Does nothing while the other tool has CUPTI, and keeps it from taking it meanwhile.
pub fn if_ours<R>(work: impl FnOnce() -> R) -> Option<R> {
    with(|turns| turns.session.is_some().then(work))?
}
