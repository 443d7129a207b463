//! `gputrace serve`.

mod background;
mod http;
mod log;
mod upkeep;
mod watching;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use gputrace_aggregator::{Limits, Metrics, Observer, Options, Tls};
use gputrace_recorder::Collector;
use gputrace_store::Store;
use log::Log;
use prometheus_client::registry::Registry;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;

use crate::signals::Signals;
use crate::terminal;

/// All ranks of a job connect at once. The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
const LEAST_MEMORY: u64 = 16 << 20;

pub const UNFLUSHED: &str = "the store did not take the last batches; their agents' spools still hold them";

/// Run the aggregator
///
/// It takes batches from agents and writes Parquet. With GPUTRACE_TOKEN set, agents must have the
/// same token. SIGTERM or SIGINT makes it commit what it has and exit 0.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  gputrace serve --store /data/traces --http 127.0.0.1:4781\n  \
    gputrace serve --store s3://traces/prod --detail summary")]
pub struct Arguments {
    /// The folder or s3:// URL to write to
    #[arg(long, default_value = crate::DEFAULT_STORE)]
    store: String,
    /// The address to listen on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:4780")]
    listen: String,
    /// Also serve the page, the commands' routes, /metrics, /healthz and /readyz here
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,
    /// The mode of agents that have no GPUTRACE_DETAIL
    #[arg(long, default_value = "full", value_parser = ["full", "summary"])]
    detail: String,
    /// Use TLS on both ports, with this certificate chain in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How the log on stderr is written
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Log,
    /// The most agents at once
    #[arg(long, value_name = "N", default_value_t = Limits::DEFAULT.streams, value_parser = count)]
    max_streams: usize,
    /// The most jobs at once
    #[arg(long, value_name = "N", default_value_t = Limits::DEFAULT.jobs, value_parser = count)]
    max_jobs: usize,
    /// The room for rows that wait for a commit, of which one job gets half
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = memory)]
    max_memory: usize,
    #[command(flatten)]
    upkeep: upkeep::Arguments,
    #[command(flatten)]
    watching: watching::Arguments,
}

fn count(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a number from 1")
}

fn memory(text: &str) -> Result<usize, &'static str> {
    let bytes = gputrace_recorder::parse_size(text).filter(|&bytes| bytes >= LEAST_MEMORY);
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or("expected a size from 16MiB")
}

pub fn authorities_from_environment() -> Option<PathBuf> {
    std::env::var_os("GPUTRACE_CA").filter(|path| !path.is_empty()).map(Into::into)
}

fn token_in(variable: &str) -> anyhow::Result<Option<String>> {
    let token = std::env::var_os(variable).filter(|token| !token.is_empty());
    let checked = token.map(|token| Collector::check_token(&token.to_string_lossy()));
    checked.transpose().map_err(|cause| anyhow!("{variable}: {cause}"))
}

pub fn token_from_environment() -> anyhow::Result<Option<String>> {
    token_in("GPUTRACE_TOKEN")
}

pub fn read_token_from_environment() -> anyhow::Result<Option<String>> {
    token_in("GPUTRACE_READ_TOKEN")
}

pub async fn bind(address: &str) -> anyhow::Result<TcpListener> {
    let address = address
        .strip_prefix(':')
        .filter(|port| !port.contains(':'))
        .map_or(address.into(), |port| format!("0.0.0.0:{port}"));
    let listen = async {
        let mut outcome = Err(std::io::Error::other("it has no address"));
        for found in tokio::net::lookup_host(&address).await? {
            outcome = outcome.or_else(|_| {
                let socket = if found.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_reuseaddr(true)?;
                socket.bind(found)?;
                socket.listen(BACKLOG)
            });
        }
        outcome
    };
    listen.await.with_context(|| format!("cannot listen on {address:?}"))
}

/// With the token that readers need.
async fn bind_for_readers(address: &str) -> anyhow::Result<(TcpListener, Option<String>)> {
    let (token, listener) = (read_token_from_environment()?, bind(address).await?);
    let address = listener.local_addr()?;
    ensure!(
        token.is_some() || address.ip().is_loopback(),
        "anyone who can reach {address} could read every job: set GPUTRACE_READ_TOKEN, or give --http a loopback address"
    );
    Ok((listener, token))
}

/// Each rank has a connection, and the usual soft limit is 1,024.
fn allow_many_connections() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is valid for both calls that take it.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
    }
}

async fn run(arguments: Arguments, mut is_stopping: watch::Receiver<bool>) -> anyhow::Result<()> {
    let (token, log, mut registry) = (token_from_environment()?, arguments.log_format, Registry::default());
    let tls = arguments.tls_cert.zip(arguments.tls_key).map(|(certificate, key)| Tls::load(certificate, key));
    let tls = tls.transpose().map_err(anyhow::Error::msg)?;
    let listener = bind(&arguments.listen).await?;
    let page = match &arguments.http {
        Some(address) => Some(bind_for_readers(address).await?),
        None => None,
    };
    let (store, address) = (Store::create(&arguments.store).await?, listener.local_addr()?);
    if token.is_none() && !address.ip().is_loopback() {
        log.warn(&format!(
            "warning: anyone who can reach {address} can write to the store; set GPUTRACE_TOKEN"
        ));
    }
    let (note, warn) =
        (move |line: &str| log.write("info", line, json!({})), move |line: &str| log.warn(line));
    let background = background::start(&arguments.store).await?;
    let turns = background.turns.clone();
    upkeep::start(&background, &arguments.upkeep, note, warn);
    let watcher = watching::start(&arguments.watching, &store, background, &mut registry, move |event| {
        log.tell(event)
    })?;
    let options = Options {
        token,
        observer: Arc::new(log::Observers(log, watcher)),
        tls: tls.clone(),
        summary: arguments.detail == "summary",
        limits: Limits {
            streams: arguments.max_streams,
            jobs: arguments.max_jobs,
            memory_bytes: arguments.max_memory,
        },
        metrics: Metrics::in_registry(&mut registry),
        turns,
    };
    terminal::print(&format!("listening on {address}"))?;
    if let Some((page, read_token)) = page {
        let scheme = if tls.is_some() { "https" } else { "http" };
        terminal::print(&format!("page on {scheme}://{}", page.local_addr()?))?;
        let readers = gputrace_web::router(store.clone()).merge(crate::remote::router(store.clone()));
        let routes = gputrace_web::guard(readers.merge(http::metrics(registry)), read_token);
        let routes = routes.merge(http::probes(is_stopping.clone()));
        tokio::spawn(http::serve(page, routes, tls, log));
    }
    let stopping = async move { drop(is_stopping.wait_for(|&stop| stop).await) };
    gputrace_aggregator::serve(listener, store, options, stopping).await.map_err(|_| anyhow!(UNFLUSHED))
}

pub fn serve(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (signals, log) = (Signals::block(&[libc::SIGTERM, libc::SIGINT]), arguments.log_format);
    allow_many_connections();
    let (stop, is_stopping) = watch::channel(false);
    std::thread::spawn(move || stop.send_replace(signals.next() > 0));
    let runtime = crate::runtime(std::thread::available_parallelism().map_or(2, usize::from))?;
    let outcome = runtime.block_on(run(arguments, is_stopping));
    // Cancelling its tasks would have the watcher warn of a store that works.
    std::mem::forget(runtime);
    let failed = outcome.inspect_err(|error| log.write("error", &format!("{error:#}"), json!({}))).is_err();
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
