//! The last lines of a run: what the report makes of it.

use gputrace_analysis::Selection;
use gputrace_schema::JobName;
use gputrace_store::Store;

use crate::terminal::{self, quoted};

pub async fn print(store: &Store, job: &JobName, attempt: i32) -> anyhow::Result<()> {
    terminal::say(&format!(
        "the full report: gputrace report {} --job {job} --attempt {attempt}",
        quoted(store.location())
    ));
    let selection = Selection { job: Some(job.clone()), attempt: Some(attempt), ..Selection::default() };
    // On a thread of its own, so that a signal can still cut the wrapping up short.
    let (store, runtime) = (store.clone(), tokio::runtime::Handle::current());
    let report =
        tokio::task::spawn_blocking(move || runtime.block_on(gputrace_analysis::report(&store, &selection)))
            .await??;
    let action = report
        .findings
        .first()
        .filter(|finding| finding.kind.is_fault())
        .map(|finding| format!(" {}", finding.action));
    if let Some(untimed) = report.untimed.as_ref().filter(|untimed| untimed.is_total()) {
        terminal::say(&untimed.summary);
    }
    terminal::say(&format!("verdict: {}{}", report.verdict, action.unwrap_or_default()));
    Ok(())
}
