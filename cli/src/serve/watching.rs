//! The watcher's part of `gputrace serve`.

use anyhow::anyhow;
use gputrace_monitor::{Background, Event, Watcher, Webhook};
use gputrace_store::Store;
use prometheus_client::registry::Registry;

#[derive(clap::Args)]
#[group(id = "watching")]
pub struct Arguments {
    /// Do not analyse live jobs
    #[arg(long)]
    no_watch: bool,
    /// Post each finding to this URL as JSON, at least once
    // Taken as text, since clap would repeat a value that it refuses, secret and all.
    #[arg(long, value_name = "URL", env = "GPUTRACE_WEBHOOK", hide_env_values = true)]
    webhook: Option<String>,
}

/// To be called within the server's runtime. The metrics' names begin with `gputrace_` already.
pub fn start(
    arguments: &Arguments,
    store: &Store,
    background: Background,
    registry: &mut Registry,
    log: impl Fn(Event<'_>) + Send + Sync + 'static,
) -> anyhow::Result<Option<Watcher>> {
    let url = arguments.webhook.as_deref().map(str::trim).filter(|url| !url.is_empty());
    if arguments.no_watch {
        if url.is_some() {
            log(Event::Warning("warning: with --no-watch, this replica posts nothing to the webhook"));
        }
        return Ok(None);
    }
    let webhook =
        url.map(Webhook::new).transpose().map_err(|cause| anyhow!("cannot use the webhook: {cause}"))?;
    let started = Watcher::start(store.clone(), background, webhook, registry, Box::new(log));
    started.map(Some).map_err(|error| anyhow!("cannot start the watcher: {error}"))
}
