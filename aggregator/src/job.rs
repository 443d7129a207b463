//! One task a job gathers its deliveries and commits them together.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gputrace_proto::{Ack, Order};
use gputrace_schema::ipc::Received;
use gputrace_schema::{JobName, Table};
use gputrace_store::{Committed, EncodedFile, JobLog, Part, count_rows, encode_received};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};

use crate::delivery::Delivery;
use crate::plan::plan;
use crate::room::Reserved;
use crate::server::Shared;
use crate::{Metrics, captures};

/// With the agent's 2 s between batches, a row is visible within about 5 s.
const GATHER: Duration = Duration::from_secs(3);
/// Ranks exit together, so even those that wait are worth gathering for a moment.
const GATHER_URGENT: Duration = Duration::from_millis(50);
const COMMIT_BYTES: usize = 112 << 20;
const IDLE: Duration = Duration::from_secs(60);
/// After a failure a job is refused for this long, so that it cannot hold the memory that others need.
const REST: Duration = Duration::from_secs(3);

/// A delivery, the memory that it holds, and where its acknowledgement goes.
pub struct Waiting {
    pub delivery: Delivery,
    pub memory: Reserved,
    pub read_at: Instant,
    pub acknowledged: Acknowledged,
}

/// A stream's last stored batch. `None` is for good: a batch was given back, so none after it may be stored.
pub type Acknowledged = watch::Sender<Option<Ack>>;

pub type Inbox = mpsc::UnboundedSender<Waiting>;

/// The inbox is bounded by the memory permits that its items hold.
pub fn submit(shared: &Arc<Shared>, waiting: Waiting) {
    let job = waiting.delivery.job.clone();
    let start = || {
        let (inbox, receiver) = mpsc::unbounded_channel();
        tokio::spawn(run(shared.clone(), job.clone(), receiver));
        inbox
    };
    // Sent under the entry's lock, so that the task cannot retire in between.
    let mut inbox = shared.jobs.entry(job.clone()).or_insert_with(start);
    if let Err(unsent) = inbox.send(waiting) {
        *inbox = start();
        let _ = inbox.send(unsent.0);
    }
}

async fn run(shared: Arc<Shared>, job: JobName, mut inbox: mpsc::UnboundedReceiver<Waiting>) {
    let mut log = JobLog::new(shared.store.clone(), job.clone());
    let (mut resting_until, mut last_cause) = (Instant::now(), String::new());
    let metrics = &shared.options.metrics;
    loop {
        metrics.jobs.set(shared.jobs.len() as i64);
        metrics.waiting_bytes.set(shared.room.used_bytes() as i64);
        let Ok(Some(first)) = timeout(IDLE, inbox.recv()).await else {
            match shared.jobs.remove_if(&job, |_, _| inbox.is_empty()) {
                Some(_) => {
                    metrics.jobs.set(shared.jobs.len() as i64);
                    return;
                }
                None => continue,
            }
        };
        if Instant::now() < resting_until {
            first.acknowledged.send_replace(None);
            continue;
        }
        let mut gathered = gather(&shared, first, &mut inbox).await;
        gathered.retain(|waiting| waiting.acknowledged.borrow().is_some());
        // A second try tells whether the first got through, and gets past a race with another writer.
        let mut outcome = commit(&mut log, &gathered, metrics).await;
        if outcome.is_err() {
            outcome = commit(&mut log, &gathered, metrics).await;
        }
        match &outcome {
            Ok(_) => last_cause.clear(),
            Err(error) => {
                // Errors name a file, and each try has new ones.
                let cause = error.rsplit(": ").next().unwrap_or_default();
                if std::mem::replace(&mut last_cause, cause.into()) != cause {
                    shared
                        .options
                        .observer
                        .warn(&format!("job {job} is held back until the store works: {error}"));
                }
                shared.note_failure();
                resting_until = Instant::now() + REST;
            }
        }
        let mut orders = outcome.ok().map(Vec::into_iter);
        for Waiting { delivery, acknowledged, read_at, .. } in gathered {
            let orders = orders.as_mut().and_then(Iterator::next);
            if orders.is_some() {
                shared.options.observer.stored(&job, delivery.process);
                metrics.acknowledge_seconds.observe(read_at.elapsed().as_secs_f64());
            }
            acknowledged.send_replace(orders.map(|orders| Ack {
                seq: delivery.seq,
                orders,
                ..Ack::default()
            }));
        }
    }
}

async fn gather(
    shared: &Shared,
    first: Waiting,
    inbox: &mut mpsc::UnboundedReceiver<Waiting>,
) -> Vec<Waiting> {
    let (mut gathered, mut bytes, mut deadline) = (Vec::new(), 0, Instant::now() + GATHER);
    let mut next = Some(first);
    while let Some(waiting) = next {
        if waiting.delivery.urgent {
            deadline = deadline.min(Instant::now() + GATHER_URGENT);
        }
        bytes += waiting.memory.bytes;
        gathered.push(waiting);
        if bytes >= COMMIT_BYTES {
            break;
        }
        next = tokio::select! {
            biased;
            waiting = inbox.recv() => waiting,
            () = sleep_until(deadline) => None,
            () = shared.stopping() => None,
            () = shared.room.is_short.notified() => None,
        };
    }
    gathered
}

/// The largest table has a thread to itself, since a job's next commit waits for this one.
async fn encode(
    tables: impl IntoIterator<Item = (Table, Vec<Part<Received>>)>,
) -> Result<Vec<EncodedFile>, String> {
    let mut others = Vec::from_iter(tables);
    others.sort_by_cached_key(|(_, parts)| count_rows(parts));
    let (largest, mut files) = (Vec::from_iter(others.pop()), Vec::new());
    let start = |tables: Vec<(Table, _)>| {
        spawn_blocking(|| {
            Vec::from_iter(tables.into_iter().map(|(table, parts)| encode_received(table, parts)))
        })
    };
    for task in Vec::from_iter([largest, others].into_iter().filter(|tables| !tables.is_empty()).map(start)) {
        files.extend(task.await.map_err(|error| error.to_string())?);
    }
    files.into_iter().collect::<Result<_, _>>().map_err(|error| error.to_string())
}

/// Gives each delivery's orders.
async fn commit(
    log: &mut JobLog,
    gathered: &[Waiting],
    metrics: &Metrics,
) -> Result<Vec<Vec<Order>>, String> {
    let began = Instant::now();
    loop {
        let ledger = log.catch_up().await.map_err(|error| error.to_string())?;
        let now_ns = gputrace_store::now_ns();
        let plan = plan(ledger, gathered.iter().map(|waiting| &waiting.delivery), now_ns);
        let (mut book, mut by_attempt) = (ledger.orders.clone(), BTreeMap::new());
        book.append(plan.changes.orders.clone());
        let orders_of = |Waiting { delivery, .. }: &Waiting| {
            let member =
                plan.changes.members.get(&delivery.process).or(ledger.members.get(&delivery.process));
            let attempt = member.map_or(-1, |member| member.attempt);
            by_attempt.entry(attempt).or_insert_with(|| captures::current(&book, attempt, now_ns)).clone()
        };
        let orders = gathered.iter().map(orders_of).collect();
        if plan.changes.progress.is_empty() {
            return Ok(orders);
        }
        let rows: usize = plan.parts.values().map(|parts| count_rows(parts)).sum();
        let files = encode(plan.parts).await?;
        let bytes: usize = files.iter().map(EncodedFile::size).sum();
        if log.commit(files, plan.changes).await.map_err(|error| error.to_string())? == Committed::Yes {
            metrics.rows.inc_by(rows as u64);
            metrics.stored_bytes.inc_by(bytes as u64);
            metrics.commit_seconds.observe(began.elapsed().as_secs_f64());
            return Ok(orders);
        }
    }
}
