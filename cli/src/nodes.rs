//! `gputrace nodes`.

use std::process::ExitCode;

use clap::builder::PossibleValuesParser;
use gputrace_analysis::nodes::{Node, Nodes, OF_MACHINES, list};
use gputrace_analysis::words::{self, number};
use gputrace_analysis::{Kind, Since};
use gputrace_store::Store;
use serde::{Deserialize, Serialize};

use crate::choice::{self, StoreChoice};
use crate::remote::{self, Answer, Form, Question, each, parameter};
use crate::terminal;

/// List the nodes and devices that were at fault, across a store's jobs
///
/// Those at fault in the most jobs come first. It reads what `serve` found, and analyses the ended jobs
/// that no server watched.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  gputrace nodes /data/traces --since 7d\n  gputrace nodes https://gputrace.example.org --kind straggler --json"
)]
pub struct Arguments {
    #[command(flatten)]
    store: StoreChoice,
    /// Only faults of the last 2h or 7d, or only from a time such as 2026-03-01T12:00:00Z
    #[arg(long, value_name = "T", value_parser = choice::since)]
    since: Option<Since>,
    /// Only these kinds of fault [default: crash,hang,straggler]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(faults().map(Kind::as_str)))]
    kind: Vec<String>,
    /// Print a JSON list, with each node's findings
    #[arg(long)]
    json: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Asked {
    since: Option<String>,
    kind: Option<String>,
}

/// Those that name ranks.
fn faults() -> impl Iterator<Item = Kind> {
    Kind::ALL.into_iter().map(|(kind, _)| kind).filter(|&kind| kind <= Kind::Straggler)
}

impl Question for Asked {
    const ROUTE: &str = "nodes";

    async fn answer(&self, store: &Store, form: Form) -> anyhow::Result<Answer> {
        let kind =
            |name: &str| faults().find(|kind| kind.as_str() == name).ok_or("no such fault names a node");
        let kinds = parameter("kind", &self.kind, |text| each(text, kind))?.filter(|kinds| !kinds.is_empty());
        let since_ns = match parameter("since", &self.since, choice::since)? {
            Some(Since::BackNs(back_ns)) => gputrace_store::now_ns().saturating_sub(back_ns),
            Some(Since::UnixNs(time_ns)) => time_ns,
            None => i64::MIN,
        };
        let Nodes { nodes, left_out, remarks } =
            list(store, kinds.as_deref().unwrap_or(&OF_MACHINES), since_ns).await?;
        let header = ["NODE", "JOBS", "FAULTS", "DEVICES", "LAST (UTC)", "IN JOB", "RANKS", "CAUSE"];
        let lines = match form {
            Form::Json => vec![serde_json::to_string(&nodes)?],
            Form::Text if nodes.is_empty() => vec!["no node was at fault".into()],
            Form::Text => terminal::table(header, nodes.iter().map(line).collect()),
        };
        Ok(Answer { lines, errors: left_out, remarks, ..Answer::default() })
    }
}

fn line(node: &Node) -> [String; 8] {
    let kinds = Vec::from_iter(node.kinds.iter().map(|(kind, count)| format!("{count} {kind}")));
    let (devices, last) = (Vec::from_iter(node.device_uuids.iter().cloned()), &node.findings[0]);
    [
        node.node.as_deref().map(|name| terminal::shortened(name, 64)).unwrap_or_default(),
        number(node.jobs as u64),
        kinds.join(", "),
        words::some(&devices),
        crate::jobs::in_utc(node.last_ns),
        last.job.to_string(),
        words::rank_numbers(&last.ranks),
        last.cause.clone(),
    ]
    .map(|cell| if cell.is_empty() { "-".into() } else { cell })
}

pub fn nodes(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let asked = Asked { since: arguments.since.map(choice::spelled), kind: Some(arguments.kind.join(",")) };
    crate::runtime(1)?
        .block_on(remote::ask(arguments.store.location(), &asked, Form::of(arguments.json)))?
        .print()
}
