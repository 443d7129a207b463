//! Compaction and retention beside `serve`.

use std::time::Duration;

use gputrace_monitor::Background;
use gputrace_store::{Compaction, Policy, Retention, Upkeep};

use crate::upkeep::{RetentionChoice, age, deeds};

const MAX_WARNINGS: usize = 5;
const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[group(id = "upkeep")]
pub struct Arguments {
    /// Leave small files as they are
    #[arg(long)]
    no_compact: bool,
    /// Compact an hour this long after it has closed or its job has ended
    #[arg(long, value_name = "AGE", value_parser = age, default_value = "5m")]
    compact_after: Duration,
    /// The time between passes of compaction and retention
    #[arg(long, value_name = "TIME", value_parser = age, default_value = "1m")]
    compact_every: Duration,
    #[command(flatten)]
    retention: RetentionChoice,
}

/// Runs until the process ends, which may be at any moment.
pub fn start(
    background: &Background,
    arguments: &Arguments,
    tell: impl Fn(&str) + Send + 'static,
    warn: impl Fn(&str) + Send + 'static,
) {
    let compaction = (!arguments.no_compact).then_some(Compaction::After(arguments.compact_after));
    let (retention, every) = (arguments.retention.retention(), arguments.compact_every);
    if compaction.is_none() && retention == Retention::default() {
        return;
    }
    let mut upkeep = Upkeep::new(
        background.store.clone(),
        Policy {
            compaction,
            retention,
            job: None,
            time_limit: Some(TIME_LIMIT),
            turns: background.turns.clone(),
        },
    );
    background.runtime.spawn(async move {
        // With a limit on size the disk may be full already.
        let (mut is_urgent, mut last_causes) = (retention.bytes.is_some(), Vec::new());
        loop {
            if !is_urgent {
                // Replicas that started together drift apart.
                tokio::time::sleep(every.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            }
            let outcome = upkeep.pass().await;
            deeds(&outcome).iter().for_each(|deed| tell(deed));
            // Errors name a file, and each pass has new ones.
            let errors = Vec::from_iter(outcome.errors.iter().map(ToString::to_string));
            let cause = |error: &String| error.rsplit(": ").next().unwrap_or_default().to_string();
            let new = errors.iter().filter(|error| !last_causes.contains(&cause(error)));
            new.take(MAX_WARNINGS)
                .for_each(|error| warn(&format!("compaction or retention is held up: {error}")));
            (is_urgent, last_causes) =
                (outcome.is_cut_short && outcome.merged.files > 0, errors.iter().map(cause).collect());
        }
    });
}
