//! Turns deliveries into the next commit: what is new, whose it is, and what went missing on the way.

use std::collections::BTreeMap;

use gputrace_schema::{GapRow, Rows, Table, accounting};
use gputrace_store::{Changes, Ledger, Member, Part, Progress};
use uuid::Uuid;

use crate::attempts::Attempts;
use crate::delivery::Delivery;

#[derive(Default)]
pub struct Plan {
    pub parts: BTreeMap<Table, Vec<Part>>,
    pub changes: Changes,
}

struct Planner<'a> {
    ledger: &'a Ledger,
    /// Built when a process first needs a place, since that takes time in proportion to the job.
    attempts: Option<Attempts>,
    plan: Plan,
}

pub fn plan<'a>(ledger: &Ledger, deliveries: impl IntoIterator<Item = &'a Delivery>) -> Plan {
    let mut planner = Planner { ledger, attempts: None, plan: Plan::default() };
    deliveries.into_iter().for_each(|delivery| planner.add(delivery));
    planner.plan
}

impl Planner<'_> {
    fn member(&self, process: Uuid) -> Option<&Member> {
        self.plan.changes.members.get(&process).or_else(|| self.ledger.members.get(&process))
    }

    fn add(&mut self, delivery: &Delivery) {
        let process = delivery.process;
        let known = self.plan.changes.progress.get(&process).or_else(|| self.ledger.progress.get(&process));
        let before = known.copied().unwrap_or_default();
        let is_repeat = if delivery.seq == 0 { before.ending.is_some() } else { delivery.seq <= before.seq };
        if is_repeat {
            return;
        }
        let mut progress = Progress {
            seq: before.seq.max(delivery.seq),
            sealed: before.sealed.max(delivery.rows_sealed),
            alive_ns: before.alive_ns.max(delivery.alive_ns),
            ending: delivery.ending.or(before.ending),
            ..before
        };
        let mut gaps = Rows::default();
        let attempt = self.place(delivery, &progress, &mut gaps);
        note_missing_rows(delivery, progress.sealed - before.sealed, &mut gaps);
        for (table, rows) in delivery.tables.iter().cloned().chain(gaps.finish()) {
            progress.rows += rows.num_rows() as u64;
            progress.dropped = progress.dropped.saturating_add(accounting::dropped(table, &rows));
            let part = Part { process, rank: delivery.member.rank, attempt, rows };
            self.plan.parts.entry(table).or_default().push(part);
        }
        self.plan.changes.progress.insert(process, progress);
    }

    /// A process keeps the attempt that its first batch got.
    fn place(&mut self, delivery: &Delivery, progress: &Progress, gaps: &mut Rows) -> i32 {
        let before = self.member(delivery.process).cloned();
        let settled = before.as_ref().or_else(|| self.member(delivery.parent?)).map(|member| member.attempt);
        let mut member = Member { attempt: settled.unwrap_or(0), ..delivery.member.clone() };
        if before.as_ref() == Some(&member) {
            return member.attempt;
        }
        let attempts = self.attempts.get_or_insert_with(|| Attempts::of(self.ledger));
        member.attempt = settled.unwrap_or_else(|| attempts.choose(&member, progress));
        if before.is_none_or(|before| before.rank != member.rank) && attempts.is_duplicate(&member, progress)
        {
            gaps.push(&GapRow {
                time_ns: delivery.alive_ns,
                source: "identity",
                reason: "duplicate_rank",
                detail: Some("Another process of this launch claims the same rank; it may be inherited."),
                ..GapRow::default()
            });
        }
        attempts.add(&member, progress);
        let attempt = member.attempt;
        self.plan.changes.members.insert(delivery.process, member);
        attempt
    }
}

fn note_missing_rows(delivery: &Delivery, newly_sealed: u64, gaps: &mut Rows) {
    let weights = delivery.tables.iter().map(|(table, rows)| accounting::weight(*table, rows));
    let arrived = weights.fold(0, u64::saturating_add);
    let missing = newly_sealed.saturating_sub(arrived);
    let detail = match delivery.unknown_tables.as_slice() {
        [] if missing == 0 => return,
        [] => "Rows were recorded but never arrived: the spool was full or damaged, or a batch was refused."
            .into(),
        names => format!("The aggregator is older than the agent, and has no table for {names:?}."),
    };
    gaps.push(&GapRow {
        time_ns: delivery.alive_ns,
        source: "delivery",
        reason: "dropped",
        count: (missing > 0).then_some(missing as i64),
        detail: Some(&detail),
        ..GapRow::default()
    });
}

#[cfg(test)]
mod tests {
    use gputrace_schema::{Row, StepRow};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Batch `seq` holds the one step `seq`.
    fn delivery(seq: u64) -> Delivery {
        let mut rows = Rows::default();
        rows.push(&StepRow { step: seq as i64, ..StepRow::default() });
        Delivery {
            job: "job".parse().unwrap(),
            process: Uuid::nil(),
            parent: None,
            member: Member::default(),
            alive_ns: 0,
            seq,
            rows_sealed: seq,
            ending: None,
            urgent: false,
            tables: rows.finish().collect(),
            unknown_tables: Vec::new(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn through_any_repeats_and_holes_each_row_is_stored_once_or_counted(
            commits in prop::collection::vec(prop::collection::vec(1..30u64, 1..6), 1..8),
        ) {
            let (mut ledger, mut steps) = (Ledger::default(), Vec::new());
            for seqs in &commits {
                let plan = plan(&ledger, &seqs.iter().map(|&seq| delivery(seq)).collect::<Vec<_>>());
                for part in plan.parts.get(&Table::Steps).into_iter().flatten() {
                    steps.extend(StepRow::read(&part.rows).unwrap().map(|row| row.step));
                }
                ledger.members.extend(plan.changes.members);
                ledger.progress.extend(plan.changes.progress);
            }
            prop_assert!(steps.is_sorted_by(|one, next| one < next));
            let sealed = *commits.iter().flatten().max().unwrap();
            prop_assert_eq!(steps.len() as u64 + ledger.progress[&Uuid::nil()].dropped, sealed);
        }
    }
}
