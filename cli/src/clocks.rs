//! `gputrace clocks`.

use std::process::ExitCode;

use gputrace_store::Store;

use crate::choice::{JobChoice, StoreChoice};
use crate::terminal;

/// Print each process's clock offset, as CSV
///
/// Subtract `offset_ns` from a process's times to put them on the first rank's clock. It is empty
/// where no collectives link the two.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  gputrace clocks > clocks.csv\n  \
    SELECT k.rank, start_ns - offset_ns FROM kernels k JOIN 'clocks.csv' USING (process)")]
pub struct Arguments {
    #[command(flatten)]
    store: StoreChoice,
    #[command(flatten)]
    job: JobChoice,
}

pub fn clocks(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let report = crate::runtime(1)?.block_on(async {
        let store = Store::open(arguments.store.location()).await?;
        anyhow::Ok(gputrace_analysis::report(&store, &arguments.job.selection()).await?)
    })?;
    let mut lines = vec!["process,rank,offset_ns,error_ns".to_string()];
    for rank in &report.ranks {
        let cells = [rank.rank.map(i64::from), rank.clock_offset_ns, rank.clock_error_ns];
        lines.push(format!(
            "{},{}",
            rank.process,
            cells.map(|cell| cell.map(|number| number.to_string()).unwrap_or_default()).join(",")
        ));
    }
    terminal::print(&lines.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
