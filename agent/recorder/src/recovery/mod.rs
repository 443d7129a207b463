//! Survivors ship for the dead: finding rings and spools whose owners are gone, and sending them.

mod housekeeping;
mod leftover;

use std::cell::RefCell;
use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use gputrace_schema::JobName;
pub(crate) use housekeeping::housekeeping;
use leftover::{Found, Leftover, Paths};
use uuid::Uuid;

use crate::folders::{self, Stem};
pub use crate::manifest::End;
use crate::{Collector, Config, obituary};

const AT_ONCE: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Only what was meant for this collector.
    SameCollector,
    Everything,
}

pub struct Sweep<'a> {
    /// For its folders.
    pub config: &'a Config,
    pub collector: &'a Collector,
    pub scope: Scope,
    /// Only this job's.
    pub job: Option<&'a JobName>,
    /// The sweeping process, if it is recording.
    pub own: Option<Uuid>,
    /// A pid, and how its parent saw it end.
    pub witnessed: Option<(i32, End)>,
}

#[derive(Debug)]
pub struct Recovered {
    pub job: JobName,
    pub pid: i32,
}

#[derive(Debug, Default)]
pub struct Report {
    pub sent: Vec<Recovered>,
    /// Dead processes that could not be sent. They are kept.
    pub kept: usize,
    /// Why, a line a cause.
    pub problems: Vec<String>,
    /// Processes that are still running.
    pub alive: usize,
    /// Processes that someone else is recovering.
    pub taken: usize,
}

fn candidates(config: &Config) -> BTreeMap<Stem, Paths> {
    let mut found = BTreeMap::<Stem, Paths>::new();
    for (stem, path) in
        folders::entries(&folders::rings(config)).into_iter().filter(|(_, path)| folders::is_ring(path))
    {
        found.entry(stem).or_default().ring = Some(path);
    }
    for (stem, path) in folders::spools(config).iter().flat_map(|root| folders::entries(root)) {
        found.entry(stem).or_default().spool = Some(path);
    }
    found
}

pub async fn sweep(sweep: &Sweep<'_>) -> Report {
    obituary::install(sweep.config);
    let destination = sweep.collector.key();
    let mut found = candidates(sweep.config);
    found.retain(|stem, _| {
        Some(stem.process) != sweep.own
            && (sweep.scope == Scope::Everything || stem.destination == destination)
    });
    // After `exec` one pid has several leftovers, and what its parent saw is the end of only the last.
    let witnessed =
        sweep.witnessed.filter(|(pid, _)| found.keys().filter(|stem| stem.pid == *pid).count() == 1);

    let (report, collector_is_down) = (RefCell::new(Report::default()), std::cell::Cell::new(false));
    let recover = async |(stem, paths): (Stem, Paths)| {
        if collector_is_down.get() && paths.ring.is_none() && sweep.own.is_some() {
            return;
        }
        let end = witnessed.filter(|&(pid, _)| pid == stem.pid).map(|(_, end)| end);
        let mut leftover =
            match Leftover::claim(&paths, sweep.config.spool.is_some().then_some(sweep.config), end) {
                Ok(Found::Dead(leftover)) => leftover,
                Ok(Found::Alive) => return report.borrow_mut().alive += 1,
                Ok(Found::Taken) => return report.borrow_mut().taken += 1,
                Ok(Found::Nothing) => return,
                Err(problem) => return report.borrow_mut().keep(Some(problem)),
            };
        if sweep.job.is_some_and(|job| *job != leftover.spool().manifest().identity.job) {
            return;
        }
        if collector_is_down.get() {
            return report.borrow_mut().keep(None);
        }
        match leftover.send(sweep.collector).await {
            Ok(recovered) => report.borrow_mut().sent.push(recovered),
            Err(error) => {
                let is_first = !collector_is_down.replace(true);
                report
                    .borrow_mut()
                    .keep(is_first.then(|| format!("cannot send to {}: {error}", sweep.collector)));
            }
        }
    };
    stream::iter(found).for_each_concurrent(AT_ONCE, recover).await;
    report.into_inner()
}

impl Report {
    fn keep(&mut self, problem: Option<String>) {
        self.kept += 1;
        self.problems.extend(problem);
    }
}
