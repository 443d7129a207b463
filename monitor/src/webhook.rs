//! Posts each finding until it is taken. What is owed is in the commit logs, and so outlives this process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use gputrace_schema::JobName;
use gputrace_store::{Noted, now_ns};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Url};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::{Alert, Shared, http};

const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(120);
const OWED_FOR_NS: i64 = 24 * 3600 * 1_000_000_000;
/// The replica that made a finding gets this long to deliver it, before the others try too.
const HEAD_START: Duration = Duration::from_secs(30);
const MAX_WAITING: usize = 1000;
const POSTS_AT_ONCE: usize = 8;

/// It has no `Debug`, since its URL is often its password.
pub struct Webhook {
    url: Url,
    client: Client,
}

impl Webhook {
    pub fn new(url: &str) -> Result<Self, String> {
        let url = Url::parse(url).map_err(|cause| format!("it is not a URL: {cause}"))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err("it must begin with http:// or https://".into());
        }
        Ok(Self { client: http::client(&url, None, ANSWER_WITHIN)?, url })
    }

    async fn post(&self, alert: &Alert) -> Result<(), String> {
        let body = serde_json::to_vec(alert).map_err(|error| error.to_string())?;
        let request = self.client.post(self.url.clone()).header(CONTENT_TYPE, "application/json");
        let response = request.header("idempotency-key", &alert.id).body(body).send().await;
        let status = response.map_err(http::cause)?.status();
        if status.is_success() { Ok(()) } else { Err(format!("it answered {status}")) }
    }
}

fn is_recent(time_ns: i64) -> bool {
    now_ns().saturating_sub(time_ns) < OWED_FOR_NS
}

pub fn is_owed(noted: &Noted) -> bool {
    !noted.delivered && is_recent(noted.time_ns)
}

struct Poster {
    shared: Arc<Shared>,
    webhook: Webhook,
    turns: Semaphore,
}

struct Delivery {
    job: JobName,
    task: JoinHandle<()>,
    is_taken: Arc<AtomicBool>,
}

pub struct Outbox {
    poster: Arc<Poster>,
    /// By id.
    deliveries: BTreeMap<String, Delivery>,
    started_ns: i64,
}

impl Poster {
    async fn deliver(&self, alert: &Alert) -> bool {
        let mut retry = FIRST_RETRY;
        while is_recent(alert.time_ns) {
            let posted = {
                let _turn = self.turns.acquire().await;
                self.webhook.post(alert).await
            };
            self.shared.metrics.note_post(posted.is_ok());
            let Err(cause) = posted else { return true };
            if retry == FIRST_RETRY {
                self.shared.warn(&format!(
                    "the webhook did not take finding {}, and will be tried again: {cause}",
                    alert.id
                ));
            }
            sleep(retry).await;
            retry = (2 * retry).min(LONGEST_RETRY);
        }
        self.shared
            .warn(&format!("the webhook has not taken finding {} in a day, and will not get it", alert.id));
        false
    }
}

impl Outbox {
    pub(crate) fn new(shared: Arc<Shared>, webhook: Webhook) -> Self {
        let poster = Arc::new(Poster { shared, webhook, turns: Semaphore::new(POSTS_AT_ONCE) });
        Self { poster, deliveries: BTreeMap::new(), started_ns: now_ns() }
    }

    pub fn has_room(&self) -> bool {
        self.deliveries.len() < MAX_WAITING
    }

    pub fn send(&mut self, alert: Alert, is_own: bool) {
        if self.deliveries.contains_key(&alert.id) {
            return;
        }
        let wait = if is_own || alert.time_ns < self.started_ns { Duration::ZERO } else { HEAD_START };
        let (id, job, is_taken) = (alert.id.clone(), alert.job.clone(), Arc::new(AtomicBool::new(false)));
        let (poster, outcome) = (self.poster.clone(), is_taken.clone());
        let task = self.poster.shared.runtime.spawn(async move {
            sleep(wait).await;
            outcome.store(poster.deliver(&alert).await, Relaxed);
        });
        self.deliveries.insert(id, Delivery { job, task, is_taken });
    }

    /// Those that have been taken and not yet forgotten.
    pub fn delivered(&mut self) -> Vec<(JobName, String)> {
        self.deliveries.retain(|_, delivery| !delivery.task.is_finished() || delivery.is_taken.load(Relaxed));
        self.poster.shared.metrics.note_owed(self.deliveries.len());
        let taken = self.deliveries.iter().filter(|(_, delivery)| delivery.is_taken.load(Relaxed));
        taken.map(|(id, delivery)| (delivery.job.clone(), id.clone())).collect()
    }

    pub fn forget(&mut self, id: &str) {
        self.deliveries.remove(id).inspect(|delivery| delivery.task.abort());
    }
}
