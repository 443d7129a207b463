//! `gputrace report`.

mod folding;
mod text;

use std::process::ExitCode;

use clap::builder::PossibleValuesParser;
use gputrace_analysis::Kind;
use gputrace_store::Store;

use crate::choice::{JobChoice, StoreChoice};
use crate::terminal;

/// 1 is for errors, and 2 for bad arguments.
const FOUND: u8 = 3;
const ANY_FAULT: &str = "any";

/// Say what is wrong with a job, who is at fault, what it costs and what to do
///
/// It works while the job runs. The exit status is 0 whatever it finds, unless --fail-on says otherwise.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  gputrace report\n  gputrace report /data/traces --job slurm-48211 --since 10m --fail-on hang,crash"
)]
pub struct Arguments {
    #[command(flatten)]
    store: StoreChoice,
    #[command(flatten)]
    job: JobChoice,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Exit with 3 if there is a finding of one of these kinds; `any` is all but `idle` and `incomplete`
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = kinds())]
    fail_on: Vec<String>,
}

fn kinds() -> PossibleValuesParser {
    Kind::ALL.iter().map(|&(_, name)| name).chain([ANY_FAULT]).collect::<Vec<_>>().into()
}

pub fn report(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let report = crate::runtime(1)?.block_on(async {
        let store = Store::open(arguments.store.location()).await?;
        anyhow::Ok(gputrace_analysis::report(&store, &arguments.job.selection()).await?)
    })?;
    terminal::print(&if arguments.json {
        serde_json::to_string(&report)?
    } else {
        text::lines(&report).join("\n")
    })?;
    let fails = |kind: Kind| {
        arguments
            .fail_on
            .iter()
            .any(|wanted| wanted == kind.as_str() || (wanted == ANY_FAULT && kind.is_fault()))
    };
    Ok(if report.findings.iter().any(|finding| fails(finding.kind)) {
        FOUND.into()
    } else {
        ExitCode::SUCCESS
    })
}
