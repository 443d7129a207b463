//! The thread that flushes CUPTI and reads its buffers. It is not the shipping thread, because calls
//! into the driver need the application's descriptors.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::sleep;
use std::time::Duration;

use foldhash::HashMap;
use gputrace_recorder::{
    Config, Loss, Note, Source, UNKNOWN, Writer, monotonic_ns, record_if_running, running,
};

use super::api::{Cupti, Layer};
use super::join::{Call, Joined, Joiner, Work};
use super::names::{self, KernelNames};
use super::records::{self, Record};
use super::turns::{self, Started};
use super::{buffers, callbacks};
use crate::{nvml, vendor};

const POLL: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_millis(1);
/// CUPTI's own timer hands over only full buffers.
const FLUSH_EVERY_NS: i64 = 500_000_000;
/// How much of the exit's time is left for sending.
const LEAVE_AT_EXIT_NS: i64 = 1_000_000_000;
/// This thread, unlike the application's, can wait for room in the ring.
const WAIT_ABOVE_FILL: f32 = 0.8;
const ROOM_LIMIT_NS: i64 = 200_000_000;

static EXITING: AtomicBool = AtomicBool::new(false);
static DONE: AtomicBool = AtomicBool::new(false);

fn write(work: impl FnOnce(&mut Writer)) {
    record_if_running(Source::Cupti, work);
}

/// Starts the thread, which also reports a failure to attach: the ring may not be ready yet.
pub fn start(config: &'static Config, started: Result<Started, String>) {
    let spawned = gputrace_recorder::spawn(c"gputrace-cupti", move || {
        vendor::observe::pass_over_this_thread();
        while running().is_none() && gputrace_recorder::is_running() {
            sleep(NAP);
        }
        match started {
            Ok((cupti, refusals)) => Reader::new(config, cupti).run(refusals),
            Err(why) => write(|writer| writer.unavailable(&why)),
        }
        DONE.store(true, Release);
    });
    match spawned {
        Ok(()) => gputrace_recorder::before_last_batch(Source::Cupti, finish),
        Err(error) => write(|writer| writer.unavailable(&format!("Cannot start a thread: {error}."))),
    }
}

fn finish(exit_deadline_ns: i64) {
    if !super::is_owner() {
        return;
    }
    EXITING.store(true, Release);
    while !DONE.load(Acquire) {
        if monotonic_ns() >= exit_deadline_ns - LEAVE_AT_EXIT_NS {
            return write(|writer| {
                writer.unavailable("The last flush did not end in time, so the last records are lost.")
            });
        }
        sleep(NAP);
    }
}

struct Reader {
    config: &'static Config,
    cupti: &'static Cupti,
    kernel_names: KernelNames,
    /// A function's name and whether it launches; `None` for a query.
    functions: HashMap<(Layer, u32), Option<(&'static str, bool)>>,
    joiner: Joiner,
    reported: BTreeSet<String>,
}

impl Reader {
    fn new(config: &'static Config, cupti: &'static Cupti) -> Self {
        let (kernel_names, functions, joiner, reported) = Default::default();
        Self { config, cupti, kernel_names, functions, joiner, reported }
    }

    fn report_once(&mut self, failure: String) {
        if !self.reported.contains(&failure) {
            write(|writer| writer.unavailable(&failure));
            self.reported.insert(failure);
        }
    }

    fn run(mut self, refusals: Vec<String>) {
        write(|writer| {
            writer.note(&Note::Version { library: "cupti".into(), version: self.cupti.version.to_string() });
            writer.note(&Note::Buffering);
        });
        refusals.into_iter().for_each(|refusal| self.report_once(refusal));
        let mut flush_at_ns = monotonic_ns() + FLUSH_EVERY_NS;
        let mut has_begun = turns::if_ours(|| ()).is_some();
        loop {
            sleep(POLL);
            let is_last = EXITING.load(Acquire);
            self.config = gputrace_recorder::config().unwrap_or(self.config);
            let refusals = turns::follow(self.cupti, self.config).unwrap_or_else(|failure| vec![failure]);
            refusals.into_iter().for_each(|refusal| self.report_once(refusal));
            if !has_begun && turns::if_ours(|| ()).is_some() {
                // A session that starts late has registered CUPTI's exit handlers, and ours must come before them.
                gputrace_recorder::before_last_batch(Source::Cupti, finish);
                has_begun = true;
            }
            if is_last || monotonic_ns() >= flush_at_ns {
                self.read_buffers();
                self.flush(is_last);
                flush_at_ns = monotonic_ns() + FLUSH_EVERY_NS;
                self.release(monotonic_ns());
            }
            self.read_buffers();
            if is_last {
                return self.release(i64::MAX);
            }
        }
    }

    fn flush(&mut self, forced: bool) {
        match turns::if_ours(|| self.cupti.flush(forced).and_then(|()| self.cupti.dropped())).unwrap_or(Ok(0))
        {
            Ok(dropped) => write(|writer| writer.recorder().count_loss(Source::Cupti, Loss::Vendor, dropped)),
            Err(failure) => self.report_once(failure),
        }
        self.read_buffers();
    }

    fn read_buffers(&mut self) {
        let (cupti, filled, now_ns) = (self.cupti, buffers::take_filled(), monotonic_ns());
        // After the buffers are taken, so that no record in them is of a hooked launch that is yet to come.
        std::iter::from_fn(|| callbacks::launches().pop()).for_each(|launch| self.joiner.add_hooked(launch));
        for buffer in filled {
            let add = |record| records::read(record).into_iter().for_each(|record| self.add(record, now_ns));
            if let Err(failure) = cupti.walk(buffer.bytes(), add) {
                self.report_once(failure);
            }
            buffer.recycle();
            // Nothing stops waiting here: its other half may be in the next buffer.
            self.release(i64::MIN);
        }
    }

    fn add(&mut self, record: Record<'_>, now_ns: i64) {
        match record {
            Record::Kernel(mut body, name) => {
                vendor::devices::note_use(body.queue.device);
                if self.config.wanted.code && body.grid[0] > 0 {
                    body.code = vendor::code::of_kernel(None, name).unwrap_or(0).into();
                }
                self.joiner.add_work(Work::Kernel(body, self.kernel_names.get(name)), now_ns)
            }
            Record::Copy(body, kind) => self.joiner.add_work(Work::Copy(body, kind), now_ns),
            Record::Call(mut body, layer, id) => {
                let describe = || {
                    let function = self.cupti.function_name(layer, id).unwrap_or("(unknown)");
                    (!names::is_query(function)).then(|| (function, names::is_launch(function)))
                };
                if let Some((function, is_launch)) =
                    *self.functions.entry((layer, id)).or_insert_with(describe)
                {
                    body.activity.step = running()
                        .and_then(|recorder| recorder.step_at(body.activity.start_ns))
                        .unwrap_or(UNKNOWN);
                    self.joiner.add_call(Call { body, layer, function, is_launch, kernel: None }, now_ns);
                }
            }
            Record::Device(device) => nvml::describe(device),
        }
    }

    fn release(&mut self, now_ns: i64) {
        let Config { wanted, devices, .. } = self.config;
        let keeps = |device| devices.contains(device);
        let mut patience_ns = ROOM_LIMIT_NS;
        self.joiner.release(now_ns, |joined| {
            while patience_ns > 0 && running().is_some_and(|recorder| recorder.fill() > WAIT_ABOVE_FILL) {
                sleep(NAP);
                patience_ns -= NAP.as_nanos() as i64;
            }
            write(|writer| match joined {
                Joined::Work(Work::Kernel(body, name)) if keeps(body.queue.device) => {
                    writer.kernel(&body, &name)
                }
                Joined::Work(Work::Copy(body, kind)) if keeps(body.queue.device) => writer.copy(&body, kind),
                Joined::Call(mut call) if wanted.calls => {
                    call.body.function = writer.term(Some(call.function.as_bytes())).into();
                    writer.call(&call.body, call.kernel.as_deref().unwrap_or_default());
                }
                _ => {}
            });
        });
    }
}
