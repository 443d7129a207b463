//! The shipping thread's three loops: sealing, sending, and recovering dead neighbours.

use std::cell::{Cell, OnceCell};
use std::fs;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use gputrace_proto::Ack;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::link::{self, LinkError, Outbox};
use super::pace;
use super::seal::{Occasion, Sealer};
use super::spool::Spool;
use super::tracker::Tracker;
use crate::clock::monotonic_ns;
use crate::hook::process::{Life, life};
use crate::hook::recorder::Recorder;
use crate::log::log;
use crate::loss::{Loss, Source};
use crate::recovery::{Scope, Sweep, housekeeping, sweep};
use crate::ring::chunks::Cursor;
use crate::ring::record::SpanKind;
use crate::{Collector, Config};

const SEAL_AT_FILL: f32 = 0.2;
const HEARTBEAT: Duration = Duration::from_secs(2);
/// Times as long as they took, so that a program that asks at every step does not fill its ring.
const REST_AFTER_STACKS: u32 = 9;
const SWEEP_EVERY: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(3);
/// The shipping thread stops this long before the exiting thread would stop waiting for it.
const EXIT_MARGIN_NS: i64 = 50_000_000;

pub struct Shipper {
    sealing: Sealing,
    shared: Shared,
}

struct Shared {
    config: &'static Config,
    recorder: &'static Recorder,
    /// The last batch's number and cursor, once it is sealed.
    last: OnceCell<(u64, Cursor)>,
    outbox: Outbox,
    /// Notified when sending may begin, and again when the process exits.
    go: Notify,
    released: Cell<bool>,
}

struct Sealing {
    life: &'static Life,
    recorder: &'static Recorder,
    tracker: Tracker,
    sealer: Sealer,
}

enum Stop {
    Exit,
    /// A rank that arrived late is not among `GPUTRACE_RANKS`.
    Excluded,
}

impl Shipper {
    pub fn new(
        config: &'static Config,
        life: &'static Life,
        recorder: &'static Recorder,
        tracker: Tracker,
        sealer: Sealer,
        spool: Spool,
    ) -> Self {
        let shared = Shared {
            config,
            recorder,
            last: OnceCell::new(),
            outbox: Outbox::new(spool),
            go: Notify::new(),
            released: false.into(),
        };
        Self { sealing: Sealing { life, recorder, tracker, sealer }, shared }
    }

    pub async fn run(self) {
        let Self { mut sealing, shared } = self;
        let Some(collector) = &shared.config.collector else { return };
        let live_then_wait = async {
            match sealing.run(&shared).await {
                Stop::Exit => {
                    let left_ns =
                        sealing.life.exit_deadline_ns.load(Relaxed) - EXIT_MARGIN_NS - monotonic_ns();
                    sleep(Duration::from_nanos(left_ns.max(0) as u64)).await;
                }
                Stop::Excluded => shared.remove_files(),
            }
        };
        let send_and_recover = async { tokio::join!(shared.send(collector), shared.recover(collector)) };
        tokio::select! {
            () = live_then_wait => {}
            _ = send_and_recover => {}
        }
    }
}

impl Sealing {
    async fn run(&mut self, shared: &Shared) -> Stop {
        let (recorder, mut heartbeat_due) = (self.recorder, Instant::now());
        // The fill after the last seal is chunks that quiet threads hold, which no seal can free.
        let (mut resting_fill, mut stacks_allowed) = (0.0, Instant::now());
        let needs_seal = |resting: f32| recorder.fill() - resting > SEAL_AT_FILL * (1.0 - resting);
        let mut nap = pace::SHORTEST;
        loop {
            if needs_seal(resting_fill) || self.sealer.has_backlog() {
                nap = pace::SHORTEST;
            }
            let fill = recorder.fill();
            sleep(nap).await;
            nap = pace::next_nap(nap, recorder.fill() - fill);
            recorder.ring.alive_ticks().store(recorder.ticker.now(), Relaxed);
            let exit_code = recorder.ring.exit_code();
            if !self.follow_identity(shared) {
                return Stop::Excluded;
            }
            let was_ordered = self.follow_orders(shared);
            let may_ask = Instant::now() >= stacks_allowed || exit_code.is_some();
            let is_asked = may_ask && recorder.asks_for_stacks.swap(false, Relaxed);
            if is_asked {
                let began = Instant::now();
                self.sealer.take_stacks(&recorder.ring);
                stacks_allowed = Instant::now() + began.elapsed() * REST_AFTER_STACKS;
            }
            if let Some(code) = exit_code {
                self.finish(shared, code);
                return Stop::Exit;
            }
            let is_due = Instant::now() >= heartbeat_due;
            if is_due
                || is_asked
                || was_ordered
                || self.sealer.describe
                || !recorder.objects.is_empty()
                || needs_seal(resting_fill)
            {
                if is_due {
                    heartbeat_due = Instant::now() + HEARTBEAT;
                    self.evict_leaked_spans();
                }
                self.seal(shared, if is_due { Occasion::Heartbeat } else { Occasion::Drain });
                resting_fill =
                    self.sealer.cursor().open_chunks() as f32 / recorder.ring.chunks().len() as f32;
            } else if self.sealer.has_backlog() {
                self.seal_backlog(shared);
            }
        }
    }

    /// Whether there was a new one.
    fn follow_orders(&mut self, shared: &Shared) -> bool {
        let Some(Ack { summary, orders, .. }) = shared.outbox.word.take() else { return false };
        let mut was_ordered = false;
        for order in orders.iter().filter(|order| self.sealer.obey(order)) {
            self.recorder.asks_for_stacks.fetch_or(order.stacks, Relaxed);
            was_ordered = true;
        }
        self.sealer.choose_detail(shared.config.summary.or(Some(summary)));
        was_ordered
    }

    fn seal_backlog(&mut self, shared: &Shared) {
        shared.outbox.spool.borrow_mut().add(self.sealer.seal_backlog(&self.recorder.ring));
        self.recorder.ring.sealed().store(self.sealer.seq(), Release);
        shared.outbox.changed.notify_one();
    }

    /// False if the process turns out not to be wanted.
    fn follow_identity(&mut self, shared: &Shared) -> bool {
        let mut spool = shared.outbox.spool.borrow_mut();
        if let Some(manifest) = self.tracker.revise(self.recorder, spool.manifest()) {
            if !self.tracker.released && Tracker::is_excluded(shared.config, &manifest) {
                return false;
            }
            self.sealer.describe |= manifest.row(0, 0, None) != spool.manifest().row(0, 0, None)
                || manifest.identity.placement != spool.manifest().identity.placement;
            spool.set_manifest(manifest);
        }
        self.tracker.release_if_due(spool.manifest(), self.sealer.has_events());
        if self.tracker.released && !shared.released.replace(true) {
            shared.go.notify_waiters();
        }
        true
    }

    fn spool_next(&mut self, shared: &Shared, occasion: Occasion) {
        for source in Source::ALL {
            self.recorder.count_loss(
                source,
                Loss::NotReady,
                self.life.missed[source as usize].swap(0, Relaxed),
            );
        }
        let mut spool = shared.outbox.spool.borrow_mut();
        self.sealer.describe |= spool.take_loss();
        self.sealer.objects = self.recorder.objects.take_for_one_batch();
        let sealed = self.sealer.seal(&self.recorder.ring, spool.manifest(), occasion);
        shared.outbox.alive_ns.set(sealed.time_ns);
        spool.add(sealed);
        shared.outbox.changed.notify_one();
    }

    fn seal(&mut self, shared: &Shared, occasion: Occasion) {
        let Recorder { ring, pool, .. } = self.recorder;
        self.spool_next(shared, occasion);
        ring.sealed().store(self.sealer.seq(), Release);
        pool.release(ring.chunks(), self.sealer.cursor());
    }

    fn finish(&mut self, shared: &Shared, code: i32) {
        while !self.recorder.objects.is_empty() {
            self.seal(shared, Occasion::Drain);
        }
        self.sealer.prepare_to_end(shared.outbox.spool.borrow().manifest());
        while self.sealer.has_backlog() {
            self.seal_backlog(shared);
        }
        self.spool_next(shared, Occasion::Exit(code));
        shared.last.get_or_init(|| (self.sealer.seq(), self.sealer.cursor().clone()));
        if shared.outbox.spool.borrow().is_durable() {
            shared.last_batch_is_safe();
        }
        shared.outbox.finished.set(true);
        shared.released.set(true);
        shared.go.notify_waiters();
    }

    /// A program that never ends its ranges must not crowd out those that it does end.
    fn evict_leaked_spans(&self) {
        let slots = self.recorder.ring.slots();
        let mut open = slots.open_spans();
        if open.len() > slots.count() * 3 / 4 {
            let excess = open.len() - slots.count() / 2;
            open.retain(|open| !open.head.is_pushed() && !open.head.is(SpanKind::Operation));
            open.sort_by_key(|open| (open.head.kind() != SpanKind::User, open.body.start));
            open.iter().take(excess).for_each(|open| self.recorder.abandon(open.span, Loss::TooManyOpen));
        }
    }
}

impl Shared {
    /// Until then the ring stays, so that whoever recovers it can make that batch again.
    fn last_batch_is_safe(&self) {
        let path = self.outbox.spool.borrow().manifest().ring.clone();
        if let Some(((seq, cursor), path)) = self.last.get().zip(path) {
            self.recorder.ring.sealed().store(*seq, Release);
            self.recorder.spent.get_or_init(|| (path.into(), cursor.clone()));
        }
    }

    fn remove_files(&self) {
        let mut spool = self.outbox.spool.borrow_mut();
        spool.manifest().ring.as_ref().map(fs::remove_file);
        spool.remove_all();
    }

    async fn send(&self, collector: &Collector) {
        while !self.released.get() {
            self.go.notified().await;
        }
        let (mut retry, mut last_error, mut has_warned) = (FIRST_RETRY, String::new(), false);
        loop {
            let (began, began_after_exit) = (Instant::now(), self.outbox.finished.get());
            let Err(error) = link::deliver(collector, &self.outbox).await else {
                self.last_batch_is_safe();
                return self.outbox.spool.borrow_mut().remove_all();
            };
            if matches!(error, LinkError::Denied(_)) && !std::mem::replace(&mut has_warned, true) {
                life().inspect(|life| life.warn_soon(format!("cannot send to {collector}: {error}")));
            }
            if error.to_string() != last_error {
                last_error = error.to_string();
                log!("cannot send to {collector}: {error}");
            }
            if matches!(error, LinkError::Refused(_)) {
                continue;
            }
            // An exit is not held up for an absent collector, if the spool can wait for it instead.
            if began_after_exit
                && !matches!(error, LinkError::Moved)
                && self.outbox.spool.borrow().is_durable()
            {
                return;
            }
            if began.elapsed() > 2 * LONGEST_RETRY || self.outbox.finished.get() {
                retry = FIRST_RETRY;
            }
            // Spread out, so that thousands of ranks do not return to an aggregator at one instant.
            let jitter = 0.5 + (monotonic_ns() % 1000) as f64 / 2000.0;
            let _ = timeout(retry.mul_f64(jitter), self.go.notified()).await;
            retry = (retry * 2).min(LONGEST_RETRY);
        }
    }

    async fn recover(&self, collector: &Collector) {
        let own = self.outbox.spool.borrow().manifest().process;
        for round in 0u64.. {
            let is_last = self.outbox.finished.get();
            let report = sweep(&Sweep {
                config: self.config,
                collector,
                scope: Scope::SameCollector,
                job: None,
                own: Some(own),
                witnessed: None,
            })
            .await;
            report.sent.iter().for_each(|process| log!("sent what process {} left", process.pid));
            // After the first sweep, which may deliver what this would shed.
            if round == 0 {
                let config = self.config;
                let _ = tokio::task::spawn_blocking(move || housekeeping(config)).await;
            }
            if is_last {
                return;
            }
            let pause = async {
                while !self.outbox.finished.get() {
                    self.go.notified().await;
                }
            };
            let _ = timeout(SWEEP_EVERY, pause).await;
        }
    }
}
