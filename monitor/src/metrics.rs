//! What Prometheus sees of the jobs and of the watcher. No label names a rank or a node.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use gputrace_analysis::Kind;
use gputrace_store::now_ns;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::job::Job;
use crate::locked;

const MAX_ATTEMPTS: usize = 200;

/// Label values are written unescaped, so they must be names of ours or of jobs.
type Labels = Vec<(&'static str, String)>;

const OF_ATTEMPTS: [(&str, &str); 5] = [
    ("gputrace_job_ranks", "Ranks that have not ended."),
    ("gputrace_job_stalled_ranks", "Ranks that have finished nothing for GPUTRACE_STALL."),
    ("gputrace_job_unheard_ranks", "Ranks from which nothing comes while the others are heard."),
    ("gputrace_job_step", "The highest step that is under way."),
    ("gputrace_job_dropped_rows", "Events and rows that were lost."),
];

/// Of one attempt.
#[derive(Clone, Debug)]
pub struct Gauges {
    labels: Labels,
    /// As `OF_ATTEMPTS` names them.
    values: [Option<i64>; OF_ATTEMPTS.len()],
    findings: BTreeMap<&'static str, i64>,
}

#[derive(Clone, Debug, Default)]
struct Values {
    attempts: Vec<Gauges>,
    watched: usize,
    round_ns: i64,
    findings: BTreeMap<String, u64>,
    /// For stops and for pace.
    worked: [Duration; 2],
    errors: u64,
    /// Failed and taken.
    posts: [u64; 2],
    owed: usize,
}

#[derive(Debug, Default)]
pub struct Metrics(Mutex<Values>);

fn faults() -> impl Iterator<Item = &'static str> {
    Kind::ALL.into_iter().filter(|(kind, _)| kind.is_fault()).map(|(_, name)| name)
}

impl Gauges {
    pub fn of(job: &Job) -> impl Iterator<Item = Self> {
        job.attempts.iter().filter(|(_, attempt)| !attempt.is_over()).map(|(&number, attempt)| {
            let (hearing, counts) = (&attempt.hearing, attempt.hearing.counts());
            let noted = || job.listing.ledger.findings.values().filter(|noted| noted.attempt == number);
            let [running, stalled, unheard] =
                [counts.running, counts.stalled, counts.unheard].map(|count| Some(count as i64));
            let findings =
                faults().map(|kind| (kind, noted().filter(|noted| noted.kind == kind).count() as i64));
            Self {
                // Prometheus keeps `job` for itself.
                labels: vec![("job_name", job.listing.job.to_string()), ("attempt", number.to_string())],
                values: [running, stalled, unheard, hearing.step, hearing.dropped.try_into().ok()],
                findings: findings.filter(|&(_, count)| count > 0).collect(),
            }
        })
    }
}

impl Metrics {
    /// Those with findings, and then the largest.
    pub fn show(&self, mut attempts: Vec<Gauges>) {
        let watched = attempts.len();
        attempts.sort_by_key(|gauges| (gauges.findings.is_empty(), Reverse(gauges.values[0])));
        attempts.truncate(MAX_ATTEMPTS);
        let mut values = locked(&self.0);
        (values.attempts, values.watched, values.round_ns) = (attempts, watched, now_ns());
    }

    pub fn note_finding(&self, kind: &str) {
        *locked(&self.0).findings.entry(kind.into()).or_default() += 1;
    }

    pub fn note_look(&self, took: Duration) {
        locked(&self.0).worked[0] += took;
    }

    pub fn note_pace(&self, took: Duration) {
        locked(&self.0).worked[1] += took;
    }

    pub fn note_error(&self) {
        locked(&self.0).errors += 1;
    }

    pub fn note_post(&self, is_taken: bool) {
        locked(&self.0).posts[usize::from(is_taken)] += 1;
    }

    pub fn note_owed(&self, count: usize) {
        locked(&self.0).owed = count;
    }
}

fn family<M: EncodeMetric>(
    encoder: &mut DescriptorEncoder<'_>,
    (name, help): (&str, &str),
    kind: MetricType,
    series: impl IntoIterator<Item = (Labels, M)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    series.into_iter().try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
}

fn single(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    metric: impl EncodeMetric,
) -> fmt::Result {
    metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (values, encoder) = (locked(&self.0).clone(), &mut encoder);
        for (at, about) in OF_ATTEMPTS.into_iter().enumerate() {
            let gauge = |of: &Gauges| Some((of.labels.clone(), ConstGauge::new(of.values[at]?)));
            family(encoder, about, MetricType::Gauge, values.attempts.iter().filter_map(gauge))?;
        }
        let label = |name: &'static str, value: &str| vec![(name, value.to_string())];
        let found = values.attempts.iter().flat_map(|of| {
            of.findings.iter().map(|(kind, &count)| {
                ([of.labels.clone(), label("kind", kind)].concat(), ConstGauge::new(count))
            })
        });
        family(encoder, ("gputrace_job_findings", "Findings so far."), MetricType::Gauge, found)?;

        let count =
            |kind| (label("kind", kind), ConstCounter::new(values.findings.get(kind).copied().unwrap_or(0)));
        let about = ("gputrace_findings", "Findings that this replica made.");
        family(encoder, about, MetricType::Counter, faults().map(count))?;
        let worked = ["stops", "pace"].into_iter().zip(values.worked);
        let worked = worked.map(|(look, time)| (label("look", look), ConstCounter::new(time.as_secs_f64())));
        family(encoder, ("gputrace_watch_seconds", "Time spent in analyses."), MetricType::Counter, worked)?;
        let posts = ["failed", "taken"].into_iter().zip(values.posts);
        let posts = posts.map(|(outcome, count)| (label("outcome", outcome), ConstCounter::new(count)));
        family(encoder, ("gputrace_webhook_posts", "Requests to the webhook."), MetricType::Counter, posts)?;

        let gauge = |value: usize| ConstGauge::new(value as i64);
        single(encoder, "gputrace_webhook_owed", "Findings that wait for the webhook.", gauge(values.owed))?;
        single(encoder, "gputrace_watched_attempts", "Live attempts, shown or not.", gauge(values.watched))?;
        single(
            encoder,
            "gputrace_watch_errors",
            "Failures to read or note.",
            ConstCounter::new(values.errors),
        )?;
        let round = ConstGauge::new(values.round_ns / 1_000_000_000);
        single(encoder, "gputrace_watch_round_timestamp_seconds", "When the last round ended.", round)
    }
}
