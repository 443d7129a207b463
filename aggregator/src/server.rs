//! Starting and stopping the server, and the state that its tasks share.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use gputrace_schema::{JobName, printable};
use gputrace_store::{Store, Turns};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use uuid::Uuid;

use crate::job::Inbox;
use crate::room::Room;
use crate::{Metrics, Tls, listen};

const FLUSH_LIMIT: Duration = Duration::from_secs(20);
const GOODBYE_LIMIT: Duration = Duration::from_millis(500);
const REPEAT_REFUSAL_AFTER: Duration = Duration::from_secs(60);
/// In that time. The rest are only counted.
const MAX_REFUSALS_TOLD: usize = 100;

pub trait Observer: Send + Sync {
    /// A refusal or a store failure, in a line. Text from the network in it is escaped.
    fn warn(&self, message: &str);

    /// A batch of this process is in the store.
    fn stored(&self, _job: &JobName, _process: Uuid) {}
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub streams: usize,
    pub jobs: usize,
    /// For decoded rows that wait for a commit. Past it the server stops reading.
    pub memory_bytes: usize,
}

impl Limits {
    pub const DEFAULT: Self = Self { streams: 20_000, jobs: 1000, memory_bytes: 512 << 20 };
}

pub struct Options {
    pub token: Option<String>,
    pub observer: Arc<dyn Observer>,
    pub tls: Option<Arc<Tls>>,
    /// The mode of agents that have not chosen one.
    pub summary: bool,
    pub limits: Limits,
    pub metrics: Metrics,
    /// They are told whenever a batch has to wait for memory.
    pub turns: Turns,
}

impl Options {
    pub fn new(token: Option<String>, observer: Arc<dyn Observer>) -> Self {
        let metrics = Metrics::in_registry(&mut Registry::default());
        Self {
            token,
            observer,
            tls: None,
            summary: false,
            limits: Limits::DEFAULT,
            metrics,
            turns: Turns::default(),
        }
    }
}

/// The server stopped with batches that the store would not take. Their agents still hold them.
#[derive(Debug)]
pub struct Unflushed;

pub(crate) struct Shared {
    pub store: Store,
    pub options: Options,
    pub authorization: Option<String>,
    pub jobs: DashMap<JobName, Inbox>,
    pub room: Room,
    pub streams: Arc<Semaphore>,
    stop: watch::Sender<bool>,
    failed_while_stopping: AtomicBool,
    refusals_told: Mutex<HashMap<String, Instant>>,
}

impl Shared {
    pub async fn stopping(&self) {
        let _ = self.stop.subscribe().wait_for(|&stop| stop).await;
    }

    pub fn note_failure(&self) {
        self.options.metrics.failed_commits.inc();
        self.failed_while_stopping.fetch_or(*self.stop.borrow(), SeqCst);
    }

    /// Thousands of agents with one fault would otherwise flood the log.
    pub fn report_refusal(&self, peer: Option<IpAddr>, cause: &str) {
        self.options.metrics.refusals.inc();
        let Ok(mut told) = self.refusals_told.lock() else { return };
        told.retain(|_, at| at.elapsed() < REPEAT_REFUSAL_AFTER);
        if told.len() < MAX_REFUSALS_TOLD && !told.contains_key(cause) {
            told.insert(cause.into(), Instant::now());
            let peer = peer.map_or("an agent".into(), |peer| peer.to_string());
            self.options.observer.warn(&format!("from {peer}: {}", printable(cause)));
        }
    }
}

/// Serves until `shutdown` ends, then commits what it has received.
pub async fn serve(
    listener: TcpListener,
    store: Store,
    options: Options,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Unflushed> {
    let Limits { streams, jobs, memory_bytes } = options.limits;
    let shared = Arc::new(Shared {
        store,
        authorization: options.token.as_deref().map(gputrace_proto::bearer),
        room: Room::new(memory_bytes, jobs, options.turns.clone()),
        options,
        jobs: DashMap::new(),
        streams: Arc::new(Semaphore::new(streams.min(Semaphore::MAX_PERMITS))),
        stop: watch::Sender::new(false),
        failed_while_stopping: false.into(),
        refusals_told: Mutex::default(),
    });
    for error in shared.store.finish_commits().await {
        shared.options.observer.warn(&format!("a commit is left unfinished: {error}"));
    }
    let mut server = tokio::spawn(listen::run(listener, shared.clone()));
    shutdown.await;
    shared.stop.send_replace(true);
    let flushed = timeout(FLUSH_LIMIT, shared.room.emptied()).await.is_ok();
    shared.room.close();
    let _ = timeout(GOODBYE_LIMIT, &mut server).await;
    server.abort();
    if flushed && !shared.failed_while_stopping.load(SeqCst) { Ok(()) } else { Err(Unflushed) }
}
