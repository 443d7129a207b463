//! Starting and stopping the server, and the state that its tasks share.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use gputrace_proto::MAX_MESSAGE_BYTES;
use gputrace_proto::ingest_server::IngestServer;
use gputrace_schema::JobName;
use gputrace_store::Store;
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::transport::Server;
use tonic::{Code, Status};
use uuid::Uuid;

use crate::job::Inbox;
use crate::stream::Service;

/// Decoded rows that may wait for a commit. Past this the server stops reading.
const MEMORY_BYTES: u32 = 512 << 20;
/// What a connection may send ahead while the server is not reading it.
const WINDOW_BYTES: u32 = 256 << 10;
const MAX_STREAMS_PER_CONNECTION: u32 = 128;
const FLUSH_LIMIT: Duration = Duration::from_secs(20);
const GOODBYE_LIMIT: Duration = Duration::from_millis(500);
const KEEPALIVE: Duration = Duration::from_secs(60);
const REPEAT_REFUSAL_AFTER: Duration = Duration::from_secs(60);

pub trait Observer: Send + Sync {
    /// A refusal or a store failure, in a line. Text from the network in it is escaped.
    fn warn(&self, message: &str);

    /// A batch of this process is in the store.
    fn stored(&self, _job: &JobName, _process: Uuid) {}
}

pub struct Options {
    pub token: Option<String>,
    pub observer: Arc<dyn Observer>,
}

/// The server stopped with batches that the store would not take. Their agents still hold them.
#[derive(Debug)]
pub struct Unflushed;

pub(crate) struct Shared {
    pub store: Store,
    pub authorization: Option<String>,
    pub observer: Arc<dyn Observer>,
    pub jobs: DashMap<JobName, Inbox>,
    pub memory: Arc<Semaphore>,
    pub short_of_memory: Notify,
    stop: watch::Sender<bool>,
    failed_while_stopping: AtomicBool,
    last_refusal: Mutex<Option<(String, Instant)>>,
}

impl Shared {
    pub async fn stopping(&self) {
        let _ = self.stop.subscribe().wait_for(|&stop| stop).await;
    }

    pub fn note_failure(&self) {
        self.failed_while_stopping.fetch_or(*self.stop.borrow(), SeqCst);
    }

    /// Thousands of agents with one fault would otherwise flood the log.
    pub fn report_refusal(&self, peer: &str, status: &Status) {
        let Ok(mut last) = self.last_refusal.lock() else { return };
        let is_repeat = |(message, at): &(String, Instant)| {
            message == status.message() && at.elapsed() < REPEAT_REFUSAL_AFTER
        };
        if status.code() != Code::Unavailable && !last.as_ref().is_some_and(is_repeat) {
            *last = Some((status.message().into(), Instant::now()));
            self.observer.warn(&format!("from {peer}: {}", gputrace_schema::printable(status.message())));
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
    let shared = Arc::new(Shared {
        store,
        authorization: options.token.as_deref().map(gputrace_proto::bearer),
        observer: options.observer,
        jobs: DashMap::new(),
        memory: Arc::new(Semaphore::new(MEMORY_BYTES as usize)),
        short_of_memory: Notify::new(),
        stop: watch::Sender::new(false),
        failed_while_stopping: false.into(),
        last_refusal: Mutex::new(None),
    });
    for error in shared.store.finish_commits().await {
        shared.observer.warn(&format!("a commit is left unfinished: {error}"));
    }
    let mut server = tokio::spawn(accept(listener, shared.clone()));
    shutdown.await;
    shared.stop.send_replace(true);
    let flushed = timeout(FLUSH_LIMIT, shared.memory.acquire_many(MEMORY_BYTES)).await.is_ok();
    shared.memory.close();
    let _ = timeout(GOODBYE_LIMIT, &mut server).await;
    server.abort();
    if flushed && !shared.failed_while_stopping.load(SeqCst) { Ok(()) } else { Err(Unflushed) }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let observer = shared.observer.clone();
    let connections = TcpListenerStream::new(listener).then(move |accepted| {
        let observer = observer.clone();
        async move {
            match accepted {
                Ok(connection) => connection.set_nodelay(true).ok().map(|()| connection),
                // Out of descriptors, most likely. That passes, so it must not end the server.
                Err(error) => {
                    observer.warn(&format!("cannot accept a connection: {error}"));
                    sleep(Duration::from_secs(1)).await;
                    None
                }
            }
        }
    });
    let connections = connections.filter_map(|connection| connection.map(Ok::<_, std::io::Error>));
    let service = IngestServer::new(Service(shared.clone())).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let served = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_keepalive_timeout(Some(KEEPALIVE))
        .serve_with_incoming_shutdown(service, connections, shared.stopping());
    if let Err(error) = served.await {
        shared.observer.warn(&format!("the server failed: {error}"));
    }
}
