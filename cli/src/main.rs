//! The `gputrace` command: arguments, wiring and terminal output.

mod allocator;
mod capture;
mod choice;
mod clocks;
mod compact;
mod completions;
mod diff;
mod doctor;
mod embedded;
mod export;
mod folders;
mod identify;
mod import;
mod jobs;
mod nodes;
mod objects;
mod recover;
mod remote;
mod report;
mod run;
mod serve;
mod signals;
mod terminal;
mod ui;
mod upkeep;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

const DEFAULT_STORE: &str = "./gputrace-store";

/// A flight recorder for distributed accelerator jobs.
#[derive(Parser)]
#[command(name = "gputrace", version)]
#[command(after_help = "Example:\n  gputrace run -- torchrun --nproc-per-node 4 train.py\n  gputrace report")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Arguments),
    Serve(serve::Arguments),
    Import(import::Arguments),
    Report(report::Arguments),
    Ui(ui::Arguments),
    Capture(capture::Arguments),
    Diff(diff::Arguments),
    Clocks(clocks::Arguments),
    Compact(compact::Arguments),
    Identify(identify::Arguments),
    Recover(recover::Arguments),
    Jobs(jobs::Arguments),
    Nodes(nodes::Arguments),
    Objects(objects::Arguments),
    Export(export::Arguments),
    Doctor(doctor::Arguments),
    Completions(completions::Arguments),
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    // Not for `run`, whose job would inherit it.
    if matches!(command, Command::Serve(_) | Command::Import(_) | Command::Report(_)) {
        refuse_huge_pages();
    }
    let outcome = match command {
        Command::Run(arguments) => run::run(arguments),
        Command::Serve(arguments) => serve::serve(arguments),
        Command::Import(arguments) => import::import(arguments),
        Command::Report(arguments) => report::report(arguments),
        Command::Ui(arguments) => ui::ui(arguments),
        Command::Capture(arguments) => capture::capture(arguments),
        Command::Diff(arguments) => diff::diff(arguments),
        Command::Clocks(arguments) => clocks::clocks(arguments),
        Command::Compact(arguments) => compact::compact(arguments),
        Command::Identify(arguments) => identify::identify(arguments),
        Command::Recover(arguments) => recover::recover(arguments),
        Command::Jobs(arguments) => jobs::jobs(arguments),
        Command::Nodes(arguments) => nodes::nodes(arguments),
        Command::Objects(arguments) => objects::objects(arguments),
        Command::Export(arguments) => export::export(arguments),
        Command::Doctor(arguments) => doctor::doctor(arguments),
        Command::Completions(arguments) => completions::completions(arguments),
    };
    outcome.unwrap_or_else(|error| {
        terminal::say(&format!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Most of a buffer is often untouched, so they double the memory in use.
fn refuse_huge_pages() {
    // SAFETY: it takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1_usize, 0_usize, 0_usize, 0_usize) };
}

fn runtime(workers: usize) -> anyhow::Result<tokio::runtime::Runtime> {
    Ok(runtime_builder(workers).build()?)
}

fn runtime_builder(workers: usize) -> tokio::runtime::Builder {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // What an idle thread allocated stays its own once others have freed it: a gigabyte, in a busy aggregator.
    builder.worker_threads(workers).thread_keep_alive(std::time::Duration::from_millis(20)).enable_all();
    builder
}
