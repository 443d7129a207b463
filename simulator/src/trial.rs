//! Reports on a simulated job, and judges the report.

use std::collections::BTreeSet;
use std::sync::Mutex;

use gputrace_analysis::{Kind, Report, Selection};
use gputrace_store::Store;

use crate::scenario::{Fault, Scenario};

pub struct Trial {
    pub scenario: Scenario,
    pub report: Report,
}

pub fn trial(scenario: Scenario) -> anyhow::Result<Trial> {
    let folder = tempfile::tempdir()?;
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        let store = Store::create(&folder.path().to_string_lossy()).await?;
        crate::write(&store, &"simulated".parse()?, &scenario).await?;
        Ok(Trial { report: gputrace_analysis::report(&store, &Selection::default()).await?, scenario })
    })
}

impl Trial {
    /// An innocent rank is named, or a healthy job is said to have a fault.
    fn accuses_falsely(&self) -> bool {
        let faults = || self.report.findings.iter().filter(|finding| finding.kind.is_fault());
        faults().flat_map(|finding| &finding.ranks).any(|&rank| !self.scenario.is_culprit(rank as usize))
            || (self.scenario.fault == Fault::None && faults().next().is_some())
    }

    /// The verdict has the right kind and cause, and exactly the culprits.
    pub fn is_right(&self) -> bool {
        let expected = match self.scenario.fault {
            Fault::None => return !self.accuses_falsely(),
            Fault::SlowDevice(_) | Fault::SlowNode(_) | Fault::SlowHost(_)
                if self.scenario.timed_steps.is_empty() =>
            {
                (Kind::Straggler, "unknown")
            }
            Fault::SlowDevice(_) | Fault::SlowNode(_) => (Kind::Straggler, "compute"),
            Fault::SlowHost(_) => (Kind::Straggler, "host"),
            Fault::SlowData(_) => (Kind::Straggler, "data"),
            Fault::Gc(_) => (Kind::Straggler, "gc"),
            Fault::SlowLink(_) => (Kind::Straggler, "network"),
            Fault::NeverArrives => (Kind::Hang, "never_arrived"),
            Fault::Killed => (Kind::Crash, "died"),
            Fault::WrongType => (Kind::Mismatch, "dtype"),
            Fault::LongLastStage(_) => (Kind::Imbalance, "stages"),
            Fault::UnevenBatches(_) => (Kind::Imbalance, "varying_work"),
        };
        self.report.findings.first().is_some_and(|worst| {
            (worst.kind, worst.cause) == expected && self.culprits().eq(worst.ranks.iter().copied())
        })
    }

    fn culprits(&self) -> impl Iterator<Item = i32> {
        (0..self.scenario.ranks()).filter(|&rank| self.scenario.is_culprit(rank)).map(|rank| rank as i32)
    }

    /// If the verdict is only that some ranks are late: whether they are the culprits.
    fn hint(&self) -> Option<bool> {
        let late = self.report.findings.first().filter(|worst| worst.kind == Kind::Late)?;
        let ranks = late.evidence["late_ranks"].as_array()?.iter().map(|rank| rank.as_i64());
        Some(ranks.eq(self.culprits().map(|rank| Some(rank.into()))))
    }
}

#[derive(Debug, Default)]
pub struct Rates {
    pub healthy: usize,
    pub faulty: usize,
    /// Of the faulty.
    pub right: usize,
    pub false_accusations: usize,
    /// Verdicts of `late`, which accuse nobody: about exactly the culprits, and about others.
    pub right_hints: usize,
    pub wrong_hints: usize,
    pub most_ranks: usize,
    /// A line for each report that was not right.
    pub failures: BTreeSet<String>,
}

impl Rates {
    pub fn of(scenarios: impl Iterator<Item = Scenario> + Send) -> anyhow::Result<Self> {
        let (scenarios, rates) = (Mutex::new(scenarios), Mutex::new(Self::default()));
        let work = || {
            while let Some(scenario) = scenarios.lock().ok().and_then(|mut scenarios| scenarios.next()) {
                let trial = trial(scenario)?;
                rates.lock().map_err(|_| anyhow::anyhow!("a trial panicked"))?.add(&trial);
            }
            anyhow::Ok(())
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(work);
            work().and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        Ok(rates.into_inner()?)
    }

    fn add(&mut self, trial: &Trial) {
        let (is_healthy, is_false) = (trial.scenario.fault == Fault::None, trial.accuses_falsely());
        *(if is_healthy { &mut self.healthy } else { &mut self.faulty }) += 1;
        self.right += usize::from(!is_healthy && trial.is_right());
        self.false_accusations += usize::from(is_false);
        self.right_hints += usize::from(trial.hint() == Some(true));
        self.wrong_hints += usize::from(trial.hint() == Some(false));
        self.most_ranks = self.most_ranks.max(trial.scenario.ranks());
        let failure = || {
            format!(
                "{} {}: {:?}: {}",
                if is_false { "FALSE" } else { "MISSED" },
                trial.scenario.fault.label(),
                trial.scenario,
                trial.report.verdict
            )
        };
        self.failures.extend((is_false || !(trial.is_right() || trial.hint() == Some(true))).then(failure));
    }
}

#[test]
fn what_retention_has_deleted_accuses_nobody() -> anyhow::Result<()> {
    use gputrace_store::{Policy, Retention, Upkeep};

    let scenarios = (0..).map(Scenario::numbered).filter(|scenario| scenario.ranks() <= 32).take(24);
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        for scenario in scenarios {
            let folder = tempfile::tempdir()?;
            let store = Store::create(&folder.path().to_string_lossy()).await?;
            crate::write(&store, &"simulated".parse()?, &scenario).await?;
            let retention = Retention { detail_age: Some(std::time::Duration::ZERO), ..Retention::default() };
            let outcome = Upkeep::new(store.clone(), Policy { retention, ..Policy::default() }).pass().await;
            assert!(outcome.expired.files > 0 && outcome.errors.is_empty());
            let report = gputrace_analysis::report(&store, &Selection::default()).await?;
            let trial = Trial { report, scenario };
            assert!(!trial.accuses_falsely(), "{:?}: {}", trial.scenario, trial.report.verdict);
        }
        Ok(())
    })
}
