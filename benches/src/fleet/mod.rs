//! A job of many ranks in summary mode. Each has its own connection and numbering. To leave the cores to the
//! aggregator, the ranks of a cohort send the same rows.

mod rank;
mod story;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use serde_json::{Value, json};
use story::{Plot, Story};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

const COHORTS: i32 = 100;
/// The job begins once this process can have made and connected all its ranks.
const SETTING_UP_A_RANK: Duration = Duration::from_micros(1500);
const HEARTBEAT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Arguments {
    address: String,
    /// JSON: a list of kernels, each a name and the durations that it was seen to take
    kernels: PathBuf,
    #[arg(long)]
    ranks: i32,
    #[arg(long)]
    seconds: u32,
    /// From this step on, the middle rank stays away from its collective
    #[arg(long)]
    hang_at: Option<i64>,
    /// As GPUTRACE_STALL
    #[arg(long, default_value_t = 10)]
    stall: i64,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<Value> {
    let Arguments { address, kernels, ranks, seconds, hang_at, stall } = arguments;
    let kernels = serde_json::from_slice(&std::fs::read(&kernels).with_context(|| format!("{kernels:?}"))?)?;
    let lead = SETTING_UP_A_RANK * ranks.unsigned_abs();
    let (began, plot): (_, &Plot) =
        (Instant::now() + lead, Box::leak(Plot::new(kernels, ranks, hang_at, stall, lead).into()));
    let (mut senders, mut cohorts) = (JoinSet::new(), vec![Vec::new(); COHORTS as usize + 1]);
    for rank in 0..ranks {
        let (outbox, batches) = mpsc::unbounded_channel();
        outbox.send(rank::Sealed { at: began, ..plot.introduction(rank)? })?;
        senders.spawn(rank::send(address.clone(), plot.sender(rank), batches));
        cohorts[if rank == plot.culprit { COHORTS } else { rank % COHORTS } as usize].push(outbox);
        tokio::task::yield_now().await;
    }
    let mut stories =
        Vec::from_iter((0..=COHORTS).map(|cohort| Story::new(plot, cohort as u64, cohort == COHORTS)));
    let rounds = seconds / HEARTBEAT.as_secs() as u32;
    for round in 1..=rounds {
        for (at, (story, cohort)) in (0..).zip(stories.iter_mut().zip(&cohorts)) {
            sleep_until(began + HEARTBEAT * round + HEARTBEAT * at / cohorts.len() as u32).await;
            let batch = story.next_batch(round == rounds)?;
            for outbox in cohort {
                outbox.send(batch.clone())?;
            }
        }
    }
    drop(cohorts);
    let sent = senders.join_all().await.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
    let mut worst_by_minute = vec![0f32; seconds as usize / 60 + 1];
    for (round, &wait) in sent.iter().flat_map(|sent| sent.waits.iter().enumerate()) {
        let worst = &mut worst_by_minute[round * HEARTBEAT.as_secs() as usize / 60];
        *worst = worst.max(wait);
    }
    let mut waits: Vec<_> = sent.iter().flat_map(|sent| &sent.waits).collect();
    waits.sort_by(|one, other| one.total_cmp(other));
    Ok(json!({
        "rows": sent.iter().map(|sent| sent.rows).sum::<u64>(),
        "connections": sent.iter().map(|sent| sent.connections).sum::<u64>(),
        "median_s": waits[waits.len() / 2],
        "p99_s": waits[waits.len() * 99 / 100],
        "worst_s_by_minute": worst_by_minute,
        "culprit": plot.culprit,
        "stall_passed_ns": plot.hang_ns().map(|hang_ns| hang_ns + plot.stall_ns),
    }))
}
