//! `gputrace compact`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use gputrace_analysis::words::bytes;
use gputrace_schema::JobName;
use gputrace_store::{Compaction, Policy, Store, Upkeep};

use crate::choice::StoreChoice;
use crate::terminal;
use crate::upkeep::{RetentionChoice, deeds};

/// Merge a store's small files, and delete old rows if asked
///
/// Each closed hour and each ended job becomes a few files a table. It is safe beside writers and
/// other compactions, and may be killed at any time. `serve` does the same in the background.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  gputrace compact s3://traces/prod --retain-age 30d --retain-detail-age 3d"
)]
pub struct Arguments {
    #[command(flatten)]
    store: StoreChoice,
    /// Only this job [default: all]
    #[arg(long)]
    job: Option<JobName>,
    /// Also the current hour of jobs that are running
    #[arg(long)]
    running: bool,
    /// Only apply the retention flags
    #[arg(long, conflicts_with = "running")]
    no_compact: bool,
    #[command(flatten)]
    retention: RetentionChoice,
}

pub fn compact(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let compaction = if arguments.running { Compaction::All } else { Compaction::After(Duration::ZERO) };
    let (compaction, retention) =
        ((!arguments.no_compact).then_some(compaction), arguments.retention.retention());
    let outcome = crate::runtime(2)?.block_on(async {
        let store = Store::open(arguments.store.location()).await?;
        if let Some(job) = &arguments.job {
            ensure!(store.jobs().await?.contains(job), "{:?} has no job {job}", store.location());
        }
        store.make_writable().await?;
        Ok(Upkeep::new(store, Policy { compaction, retention, job: arguments.job, ..Policy::default() })
            .pass()
            .await)
    })?;
    let mut lines = deeds(&outcome);
    if lines.is_empty() && outcome.errors.is_empty() {
        lines.push("nothing to do".into());
    }
    lines.extend(retention.bytes.map(|_| format!("{} are kept", bytes(outcome.kept_bytes as i64))));
    lines.iter().try_for_each(|line| terminal::print(line))?;
    outcome.errors.iter().for_each(|error| terminal::say(&error.to_string()));
    Ok(if outcome.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
