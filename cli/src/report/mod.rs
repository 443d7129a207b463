//! `gputrace report`.

mod asked;
mod folding;
mod heat;
mod memory;
mod text;
mod watch;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
pub use asked::Asked;
use clap::builder::PossibleValuesParser;
use gputrace_analysis::{Kind, MemoryDetail, Selection};
pub use watch::Frame;

use crate::choice::{JobChoice, StoreChoice};
use crate::remote::{self, Answer, Form};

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
    /// Memory in full, of these ranks [default: the four with the highest peaks]
    #[arg(long, value_name = "RANKS", num_args = 0.., require_equals = true, value_delimiter = ',')]
    memory: Option<Vec<i32>>,
    /// The two steps whose memory is compared [default: the highest and the one before]
    #[arg(long, value_name = "A,B", value_parser = two_steps, requires = "memory")]
    compare: Option<[i64; 2]>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write the web page as one file, which needs no server
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Follow the job until it ends, with the verdict and a small heat map
    #[arg(long, conflicts_with_all = ["html", "memory"])]
    watch: bool,
    /// Exit with 3 if there is a finding of one of these kinds; `any` is all but `idle`, `late`,
    /// `incomplete`, `different_builds` and `jit`
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = kinds())]
    fail_on: Vec<String>,
}

fn kinds() -> PossibleValuesParser {
    Kind::ALL.iter().map(|&(_, name)| name).chain([ANY_FAULT]).collect::<Vec<_>>().into()
}

fn two_steps(text: &str) -> Result<[i64; 2], &'static str> {
    let step = |text: &str| text.trim().parse::<u32>().ok().map(i64::from);
    let steps = text.split_once(',').and_then(|(one, other)| Some([step(one)?, step(other)?]));
    steps.ok_or("expected two steps, as in 10,500")
}

pub fn report(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let memory = arguments.memory.clone().map(|ranks| MemoryDetail { ranks, compared: arguments.compare });
    let selection = Selection { memory, ..arguments.job.selection() };
    let fails = |kind: Kind| {
        arguments
            .fail_on
            .iter()
            .any(|wanted| wanted == kind.as_str() || (wanted == ANY_FAULT && kind.is_fault()))
    };
    let has_failed = |answer: &Answer| {
        Kind::ALL
            .into_iter()
            .any(|(kind, name)| fails(kind) && answer.kinds.iter().any(|found| found == name))
    };
    let (runtime, form) = (crate::runtime(1)?, Form::of(arguments.json));
    let ask = |asked: &Asked| runtime.block_on(remote::ask(arguments.store.location(), asked, form));
    if arguments.watch {
        let has_failed = watch::watch(selection, form, ask, has_failed)?;
        return Ok(if has_failed { FOUND.into() } else { ExitCode::SUCCESS });
    }
    let mut asked = Asked::of(&selection);
    asked.html = arguments.html.as_ref().map(|_| true);
    let answer = ask(&asked)?;
    if let Some(path) = &arguments.html {
        let html = answer.html.as_ref().context("the server is too old for --html")?;
        std::fs::write(path, html).with_context(|| format!("cannot write {path:?}"))?;
    }
    let status = answer.print()?;
    Ok(if has_failed(&answer) { FOUND.into() } else { status })
}
