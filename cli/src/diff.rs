//! `gputrace diff`.

use std::process::ExitCode;

use anyhow::anyhow;
use gputrace_analysis::diff::{Change, Described, Diff, Side};
use gputrace_analysis::words::{self, duration, percent};
use gputrace_schema::JobName;
use gputrace_store::Store;

use crate::terminal::{self, shortened};

const LINES_A_KIND: usize = 10;
const NAME_WIDTH: usize = 70;

/// Compare two jobs, two ranks or two runs of steps
///
/// A side is a job's name, or any of job=J, attempt=N, rank=R and steps=A-B, joined by commas.
/// Times are for one step of one rank.
#[derive(clap::Args)]
#[command(
    override_usage = "gputrace diff [OPTIONS] [STORE] <BEFORE> <AFTER>",
    after_help = "Examples:\n  gputrace diff monday tuesday\n  gputrace diff rank=0 rank=5\n  \
        gputrace diff /data/traces steps=100-200 steps=900-1000 --job slurm-48211"
)]
pub struct Arguments {
    #[arg(required = true, num_args = 2..=3, hide = true, value_name = "SIDE")]
    words: Vec<String>,
    /// The same as STORE [default: ./gputrace-store]
    #[arg(long)]
    store: Option<String>,
    /// The job of a side that names none [default: the one written to last]
    #[arg(long)]
    job: Option<JobName>,
    /// Print JSON, with every change
    #[arg(long)]
    json: bool,
}

fn side(text: &str, job: Option<&JobName>) -> anyhow::Result<Side> {
    let mut side = Side::default();
    side.selection.job = job.cloned();
    for part in text.split(',') {
        let number = |value: &str| value.parse().map_err(|_| anyhow!("{part:?}: expected a whole number"));
        match part.trim().split_once('=').unwrap_or(("job", part.trim())) {
            ("job", value) => side.selection.job = Some(value.parse()?),
            ("attempt", value) => side.selection.attempt = Some(number(value)?),
            ("rank", value) => side.rank = Some(number(value)?),
            ("steps", value) => {
                side.selection.steps =
                    Some(crate::choice::steps(value).map_err(|cause| anyhow!("{part:?}: {cause}"))?)
            }
            _ => return Err(anyhow!("{part:?}: expected job=J, attempt=N, rank=R or steps=A-B")),
        }
    }
    Ok(side)
}

pub fn diff(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (folder, sides) = arguments.words.split_at(arguments.words.len() - 2);
    anyhow::ensure!(
        folder.len() + usize::from(arguments.store.is_some()) <= 1,
        "expected one store and two sides"
    );
    let location = folder.first().or(arguments.store.as_ref()).map_or(crate::DEFAULT_STORE, String::as_str);
    let (before, after) =
        (side(&sides[0], arguments.job.as_ref())?, side(&sides[1], arguments.job.as_ref())?);
    let diff = crate::runtime(1)?.block_on(async {
        anyhow::Ok(gputrace_analysis::diff::diff(&Store::open(location).await?, &before, &after).await?)
    })?;
    terminal::print(&if arguments.json { serde_json::to_string(&diff)? } else { text(&diff).join("\n") })?;
    Ok(ExitCode::SUCCESS)
}

fn describe(side: &Described) -> String {
    let who = side
        .rank
        .map_or(words::counted(side.processes as u64, "process", "processes"), |rank| format!("rank {rank}"));
    let steps = side.steps.map(|[first, last]| format!(", steps {first}-{last}")).unwrap_or_default();
    format!("job {}, attempt {}, {who}{steps}", side.job, side.attempt)
}

fn row(change: &Change) -> [String; 6] {
    let count = |count: f64| format!("{count:.*}", if count.fract() == 0.0 { 0 } else { 2 });
    let by = change.after_ns.saturating_sub(change.before_ns);
    [
        format!("{}{}", if by > 0 { "+" } else { "" }, duration(by)),
        duration(change.before_ns),
        duration(change.after_ns),
        format!("{} -> {}", count(change.before_count), count(change.after_count)),
        change.kind.into(),
        shortened(&change.name, NAME_WIDTH),
    ]
}

fn text(diff: &Diff) -> Vec<String> {
    let mut lines =
        vec![format!("before: {}", describe(&diff.before)), format!("after:  {}", describe(&diff.after))];
    if let Some((before_ns, after_ns)) = diff.before.step_ns.zip(diff.after.step_ns) {
        let by = percent(after_ns as f64 / before_ns.max(1) as f64 - 1.0);
        lines.push(format!(
            "step:   {} -> {} ({}{by})",
            duration(before_ns),
            duration(after_ns),
            if after_ns >= before_ns { "+" } else { "" }
        ));
    }
    lines.extend(match (diff.before.untimed, diff.after.untimed) {
        (false, false) => None,
        (true, true) => Some("Kernels were timed on neither side.".into()),
        _ => Some("Kernels were timed on one side only, so they, copies and calls are not compared.".into()),
    });
    for kind in ["slower", "appeared", "went", "faster"] {
        let changes: Vec<_> = diff.changes.iter().filter(|change| change.change == kind).collect();
        if !changes.is_empty() {
            lines.extend([String::new(), format!("{}, for one {}", words::capitalised(kind), diff.per)]);
            let rows = changes.iter().take(LINES_A_KIND).map(|change| row(change)).collect();
            lines.extend(
                terminal::table(["change", "before", "after", "count", "kind", "name"], rows)
                    .iter()
                    .map(|line| format!("  {line}")),
            );
            lines.extend(
                (changes.len() > LINES_A_KIND)
                    .then(|| format!("  and {} more", changes.len() - LINES_A_KIND)),
            );
        }
    }
    lines
        .extend(diff.changes.is_empty().then(|| "Nothing that was compared changed by more than 5%.".into()));
    lines
}
