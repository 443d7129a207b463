//! `gputrace run`.

mod library;
mod nothing;
mod summary;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::anyhow;
use gputrace_recorder::recovery::{End, Scope, Sweep};
use gputrace_recorder::{Collector, Config};
use gputrace_schema::JobName;
use library::Library;

use crate::embedded::{Embedded, LOOPBACK};
use crate::recover::sweep_until_settled;
use crate::signals::{self, Signals};
use crate::terminal::{self, counted};

const FORWARDED: [libc::c_int; 7] =
    [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM];
/// Ranks may outlive their launcher by a moment.
const DYING: Duration = Duration::from_secs(2);

/// Run a command under the agent
///
/// Unless GPUTRACE_COLLECTOR is set, an aggregator runs alongside and a summary is printed to stderr
/// at the end. Signals and the exit status are passed on.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  gputrace run -- torchrun --nproc-per-node 4 train.py")]
pub struct Arguments {
    /// The folder to write to [default: ./gputrace-store]
    #[arg(long)]
    store: Option<String>,
    /// The job's name [default: the scheduler's, else the program and the time]
    #[arg(long)]
    job: Option<JobName>,
    /// Where the aggregator listens; use 0.0.0.0:0 for ranks on other hosts
    #[arg(long, value_name = "ADDR", default_value = LOOPBACK)]
    listen: String,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let signals = Signals::block(&[&FORWARDED[..], &[libc::SIGCHLD]].concat());
    let (library, config) = (Library::find()?, Config::from_environment());
    let runtime = crate::runtime(2)?;
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]).env("LD_PRELOAD", library.preload());
    signals.undo_in(&mut command);

    let mut job = arguments.job.clone();
    let (collector, embedded) =
        match std::env::var_os("GPUTRACE_COLLECTOR").filter(|address| !address.is_empty()) {
            Some(address) => {
                let token = crate::serve::token_from_environment()?;
                let collector = Collector::new(&address.to_string_lossy(), token.as_deref());
                let collector = collector.map_err(|cause| anyhow!("GPUTRACE_COLLECTOR: {cause}"))?;
                if arguments.store.is_some() {
                    terminal::say(&format!(
                        "--store is not used, since GPUTRACE_COLLECTOR sends the rows to {collector}"
                    ));
                }
                (collector, None)
            }
            None => {
                let store = arguments.store.as_deref().unwrap_or(crate::DEFAULT_STORE);
                let embedded = runtime.block_on(Embedded::start(store, &arguments.listen))?;
                command
                    .env("GPUTRACE_COLLECTOR", embedded.collector.to_string())
                    .env("GPUTRACE_TOKEN", &embedded.token);
                job = job.or_else(|| mint_job(&arguments.command));
                (embedded.collector.clone(), Some(embedded))
            }
        };
    command.envs(job.iter().map(|job| ("GPUTRACE_JOB", job.as_str())));

    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            terminal::say(&format!("cannot run {:?}: {error}", arguments.command[0]));
            return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
        }
    };
    let status = wait(&mut child, &signals)?;
    runtime.block_on(async {
        recover_ranks(&config, &collector, child.id(), status, embedded.is_some()).await;
        // Whatever goes wrong from here on, the status stays the job's.
        if let Some(embedded) = embedded
            && let Err(error) = conclude(embedded, &arguments.command[0], status).await
        {
            terminal::say(&format!("{error:#}"));
        }
    });
    runtime.shutdown_background();
    drop(library);
    status.signal().map(signals::die_by);
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
}

/// A name for a job that no scheduler or coordinator names.
fn mint_job(command: &[OsString]) -> Option<JobName> {
    let context = crate::identify::context_for(command);
    let (identity, argv) = (gputrace_identity::identify(&context), &context.lineage.own.argv);
    // Where this command is itself one rank of several, they must all keep the name that they derive.
    if identity.job_source != "local" || identity.placement.source.is_some() {
        return None;
    }
    let script = argv.iter().find_map(|argument| argument.strip_suffix(".py")?.rsplit('/').next());
    let program: String = script.unwrap_or(gputrace_identity::program_name(argv)).chars().take(64).collect();
    let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let time = chrono::DateTime::from_timestamp(seconds as i64, 0)?.format("%Y%m%d-%H%M%S");
    Some(JobName::sanitize(&format!("{program}-{time}-{:04x}", uuid::Uuid::new_v4().as_fields().1)))
}

fn wait(child: &mut Child, signals: &Signals) -> std::io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let signal = signals.next();
        if signal.number != libc::SIGCHLD && !signal.from_terminal {
            signals::send(child.id(), signal.number);
        }
    }
}

async fn recover_ranks(
    config: &Config,
    collector: &Collector,
    pid: u32,
    status: ExitStatus,
    is_embedded: bool,
) {
    let end = status.code().map(End::Exited).or(status.signal().map(End::Signalled));
    let witnessed = end.map(|end| (pid as i32, end));
    let request = Sweep { config, collector, scope: Scope::SameCollector, own: None, witnessed };
    // Another collector may be stuck, and a process that exited has already waited for it. It may
    // also be serving other jobs on this host, whose processes are not ours to wait for.
    let (dying, limit) = match (is_embedded, status.code()) {
        (true, _) => (DYING, Duration::from_secs(120)),
        (false, Some(_)) => (Duration::ZERO, Duration::from_millis(400)),
        (false, None) => (Duration::ZERO, Duration::from_millis(2500)),
    };
    let Ok(report) = tokio::time::timeout(limit, sweep_until_settled(&request, dying)).await else {
        return terminal::say(&format!(
            "{collector} is slow to answer; `gputrace recover` sends what is left"
        ));
    };
    report.problems.iter().for_each(|problem| terminal::say(problem));
    let unsent = report.kept + report.taken + if is_embedded { report.alive } else { 0 };
    if unsent > 0 {
        let (processes, why) = (
            counted(unsent as u64, "process", "processes"),
            if report.kept > 0 { "" } else { ", still running," },
        );
        terminal::say(&format!("rows of {processes}{why} are not stored yet; `gputrace recover` sends them"));
    }
}

async fn conclude(embedded: Embedded, program: &OsString, status: ExitStatus) -> anyhow::Result<()> {
    let store = embedded.store.clone();
    let seen = embedded.stop().await?;
    if seen.is_empty() {
        terminal::say(&format!("nothing was recorded: {}", nothing::reason(program, status)));
    }
    for (job, processes) in &seen {
        summary::print(&store, job, processes).await?;
    }
    Ok(())
}
