//! `gputrace import`.

mod attempts;
mod files;
mod storing;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;

use anyhow::{anyhow, bail};
use attempts::Attempts;
use files::Input;
use gputrace_analysis::words::{self, counted};
use gputrace_formats::{ACCEPTED, Error};
use gputrace_schema::JobName;
use gputrace_store::{JobLog, Store};
use indicatif::{ProgressBar, ProgressStyle};
use storing::{Gathered, Process};

use crate::terminal::{self, quoted};

/// Each may hold a few hundred MiB.
const MAX_WORKERS: usize = 8;
/// Of thousands of files, the first few say it all. Failures are always named.
const MAX_NOTES: u64 = 40;

/// Bring other tools' traces into a store
///
/// It reads PyTorch and Chrome traces, Flight Recorder dumps, Nsight Systems SQLite exports and
/// rocprofv3 JSON, each plain or in gzip or zstd. A file that is already in the job adds nothing.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  gputrace import traces/run-7 && gputrace report")]
pub struct Arguments {
    /// The folder or s3:// URL to write to
    #[arg(long, default_value = crate::DEFAULT_STORE)]
    store: String,
    /// The job's name [default: after the path]
    #[arg(long)]
    job: Option<JobName>,
    /// Refuse a file that holds more than this, decompressed
    #[arg(long, value_name = "MIB", default_value_t = 64 << 10, value_parser = clap::value_parser!(u32).range(1..))]
    max_mib: u32,
    /// Files, or folders to look through
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

/// What became of the files so far.
#[derive(Default)]
struct Outcome {
    files: u64,
    repeats: u64,
    failures: u64,
    other_kinds: u64,
    notes: u64,
    rows: u64,
    rankless: u64,
    ranks: BTreeSet<i32>,
    rank_sources: BTreeSet<&'static str>,
    attempts: BTreeSet<i32>,
}

pub fn import(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (inputs, problems) = files::find(&arguments.paths);
    problems.iter().for_each(|problem| terminal::say(problem));
    if inputs.is_empty() {
        bail!("there is no file to import");
    }
    let (job, runtime) =
        (arguments.job.unwrap_or_else(|| files::job_name(&arguments.paths)), crate::runtime(1)?);
    let store = runtime.block_on(Store::create(&arguments.store))?;
    let mut log = JobLog::new(store.clone(), job.clone());
    let attempts = Attempts::of(runtime.block_on(log.catch_up())?);
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar = ProgressBar::new(inputs.iter().map(|input| input.bytes).sum()).with_style(style);

    let (mut outcome, mut gathered) =
        (Outcome { failures: problems.len() as u64, ..Outcome::default() }, Gathered::default());
    let (next, max_bytes) = (AtomicUsize::new(0), u64::from(arguments.max_mib) << 20);
    let stored = std::thread::scope(|scope| {
        let (sender, receiver) = mpsc::sync_channel(0);
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS) {
            let (sender, inputs, next, attempts, bar) = (sender.clone(), &inputs, &next, &attempts, &bar);
            scope.spawn(move || {
                let mut turns = std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .take_while(|&turn| turn < inputs.len());
                turns.try_for_each(|turn| {
                    sender.send((turn, read(&inputs[turn], turn, max_bytes, attempts, bar))).ok()
                })
            });
        }
        drop(sender);
        for (turn, read) in receiver {
            bar.suspend(|| outcome.add(&inputs[turn], &read));
            if gathered.add(read.unwrap_or_default()) {
                runtime.block_on(gathered.commit(&mut log))?;
            }
        }
        runtime.block_on(gathered.commit(&mut log))
    });
    bar.finish_and_clear();
    stored?;
    outcome.conclude(&store, &job)
}

/// The file's processes that are new.
fn read(
    input: &Input,
    turn: usize,
    max_bytes: u64,
    attempts: &Attempts,
    bar: &ProgressBar,
) -> anyhow::Result<Vec<Process>> {
    // The files after this one wait for its turn, so that must come whatever happens.
    let read = catch_unwind(AssertUnwindSafe(|| {
        gputrace_formats::read(&input.path, max_bytes, &|bytes| bar.inc(bytes))
    }));
    let members = attempts.place(turn, if let Ok(Ok(recordings)) = &read { recordings } else { &[] });
    let recordings = read.map_err(|_| anyhow!("gputrace failed on it, which is a bug"))??;
    recordings
        .into_iter()
        .zip(members)
        .filter_map(|(recording, member)| Some(Process::of(recording, member?)))
        .collect()
}

impl Outcome {
    fn note(&mut self, input: &Input, note: &str) {
        self.notes += 1;
        if self.notes <= MAX_NOTES {
            terminal::say(&format!("{}: {note}", input.path.display()));
        }
    }

    fn add(&mut self, input: &Input, read: &anyhow::Result<Vec<Process>>) {
        match read {
            Ok(processes) if processes.is_empty() => self.repeats += 1,
            Ok(processes) => {
                self.files += 1;
                for process in processes {
                    process.notes.iter().for_each(|note| self.note(input, note));
                    self.rows += process.progress.rows;
                    self.rankless += u64::from(process.member.rank.is_none());
                    self.ranks.extend(process.member.rank);
                    self.rank_sources.extend(process.rank_source);
                    self.attempts.insert(process.member.attempt);
                }
            }
            Err(error) => {
                let is_other_kind = matches!(error.downcast_ref(), Some(Error::OtherKind(_)));
                self.other_kinds += u64::from(is_other_kind);
                // Folders of traces hold logs and notes too.
                if is_other_kind && !input.is_named {
                    return self.note(input, &format!("not imported: {error}"));
                }
                self.failures += 1;
                terminal::say(&format!("{}: not imported: {error:#}", input.path.display()));
            }
        }
    }

    fn conclude(&self, store: &Store, job: &JobName) -> anyhow::Result<ExitCode> {
        if self.notes > MAX_NOTES {
            terminal::say(&format!(
                "and {} more such notes; the table `gaps` has all that lost rows",
                self.notes - MAX_NOTES
            ));
        }
        if self.other_kinds > 0 {
            terminal::say(&format!("the accepted kinds are {ACCEPTED}"));
        }
        if self.repeats > 0 {
            terminal::print(&format!(
                "{} already in job {job}",
                counted(self.repeats, "file was", "files were")
            ))?;
        }
        if self.files > 0 {
            let (ranks, sources) = (
                Vec::from_iter(self.ranks.iter().copied()),
                Vec::from_iter(self.rank_sources.iter().copied()),
            );
            let parts = [
                (!ranks.is_empty())
                    .then(|| format!("{} (by {})", words::ranks(&ranks), sources.join(" and "))),
                (self.rankless > 0)
                    .then(|| format!("{} with no rank", counted(self.rankless, "process", "processes"))),
                Some(counted(self.rows, "row", "rows")),
                (self.attempts != [0].into()).then(|| {
                    let attempts = Vec::from_iter(self.attempts.iter().copied());
                    format!(
                        "as {} {}",
                        if attempts.len() == 1 { "attempt" } else { "attempts" },
                        words::rank_numbers(&attempts)
                    )
                }),
            ];
            let parts = Vec::from_iter(parts.into_iter().flatten()).join(", ");
            terminal::print(&format!(
                "imported {} into job {job}: {parts}",
                counted(self.files, "file", "files")
            ))?;
            terminal::print(&terminal::printable(&format!(
                "next: gputrace report {} --job {job}",
                quoted(store.location())
            )))?;
        }
        Ok(if self.failures == 0 && self.files + self.repeats > 0 {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}
