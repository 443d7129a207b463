//! The watcher's commits. Each is decided afresh on top of all before it, so replicas never double a row.

use gputrace_analysis::Finding;
use gputrace_schema::{FindingRow, JobName, Rows, Table, rank_list};
use gputrace_store::{Changes, EncodedFile, JobLog, Ledger, Noted, Part, Store, encode, now_ns};
use serde_json::json;
use uuid::Uuid;

use crate::incidents::is_news;
use crate::{Alert, Result};

/// A busy job's own commits may win the race several times over.
const MAX_TRIES: usize = 32;

/// A finding, ready to be committed.
pub struct Note {
    pub noted: Noted,
    pub alert: Alert,
    part: Part,
}

impl Note {
    pub fn of(job: &JobName, attempt: i32, step: Option<i64>, finding: &Finding) -> Self {
        let (id, ranks) = (Uuid::now_v7().to_string(), rank_list::format(&finding.ranks));
        let [nodes, device_uuids, culprits] =
            [json!(finding.nodes), json!(finding.device_uuids), json!(finding.culprits)]
                .map(|list| list.to_string());
        let evidence = finding.evidence.to_string();
        let row = FindingRow {
            time_ns: now_ns(),
            id: &id,
            kind: finding.kind.as_str(),
            cause: finding.cause,
            ranks: (!ranks.is_empty()).then_some(&ranks),
            nodes: &nodes,
            device_uuids: &device_uuids,
            culprits: &culprits,
            since_ns: finding.since_ns,
            lost_ns: finding.lost_ns,
            summary: &finding.summary,
            action: &finding.action,
            query: Some(&finding.query),
            evidence: Some(&evidence),
            step,
            attrs: None,
        };
        let mut rows = Rows::default();
        rows.push(&row);
        let (_, rows) = rows.finish().next().expect("a row was pushed");
        let (process, rank) =
            finding.culprits.first().map_or((Uuid::nil(), None), |one| (one.process, one.rank));
        Self {
            noted: Noted {
                time_ns: row.time_ns,
                attempt,
                kind: row.kind.into(),
                cause: row.cause.into(),
                ranks: ranks.clone(),
                since_ns: row.since_ns,
                step,
                delivered: false,
            },
            alert: Alert::of(job, attempt, &row),
            part: Part { process, rank, attempt, rows },
        }
    }
}

async fn commit(
    store: &Store,
    job: &JobName,
    mut plan: impl FnMut(&Ledger) -> Result<(Vec<EncodedFile>, Changes)>,
) -> Result<()> {
    let (mut log, mut has_failed) = (JobLog::new(store.clone(), job.clone()), false);
    for _ in 0..MAX_TRIES {
        let ledger = log.catch_up().await?;
        let (files, changes) = plan(ledger)?;
        // A job that has been deleted is not to be brought back.
        if ledger.members.is_empty() || changes == Changes::default() {
            return Ok(());
        }
        match log.commit(files, changes).await {
            Err(error) if has_failed => return Err(error.into()),
            // The next round tells whether it got through.
            outcome => has_failed |= outcome.is_err(),
        }
    }
    Err("other commits kept coming first".into())
}

/// Returns those that were news. `examined` is an attempt that is over, with its batches.
pub async fn note(
    store: &Store,
    job: &JobName,
    notes: Vec<Note>,
    examined: Option<(i32, u64)>,
) -> Result<Vec<Alert>> {
    let mut stored = Vec::new();
    let plan = |ledger: &Ledger| {
        let is_stored = |note: &&Note| ledger.findings.contains_key(&note.alert.id);
        stored = notes.iter().filter(is_stored).map(|note| note.alert.clone()).collect();
        let is_wanted = |note: &&Note| !is_stored(note) && is_news(&note.noted, ledger.findings.values());
        let news = Vec::from_iter(notes.iter().filter(is_wanted));
        let is_unmarked = |(attempt, batches): &(i32, u64)| ledger.examined.get(attempt) < Some(batches);
        let changes = Changes {
            findings: news.iter().map(|note| (note.alert.id.clone(), note.noted.clone())).collect(),
            examined: examined.into_iter().filter(is_unmarked).collect(),
            ..Changes::default()
        };
        let parts = Vec::from_iter(news.iter().map(|note| note.part.clone()));
        let file = (!parts.is_empty()).then(|| encode(Table::Findings, parts)).transpose()?;
        Ok((Vec::from_iter(file), changes))
    };
    commit(store, job, plan).await?;
    Ok(stored)
}

pub async fn mark_delivered(store: &Store, job: &JobName, id: &str) -> Result<()> {
    let plan = |ledger: &Ledger| {
        let owed = ledger.findings.get(id).filter(|noted| !noted.delivered);
        let marked = owed.map(|noted| (id.into(), Noted { delivered: true, ..noted.clone() }));
        Ok((Vec::new(), Changes { findings: marked.into_iter().collect(), ..Changes::default() }))
    };
    commit(store, job, plan).await
}
