//! Commits imported processes. Each lands whole or not at all, and small ones share files.

use std::collections::BTreeMap;

use anyhow::ensure;
use gputrace_formats::Recording;
use gputrace_schema::{Table, accounting};
use gputrace_store::{Changes, Committed, EncodedFile, Ending, JobLog, Member, Part, Progress, encode};
use uuid::Uuid;

use super::attempts::id_of;

/// Of one table, in memory, before it is made into a file.
const FILE_BYTES: usize = 32 << 20;
const COMMIT_BYTES: usize = 64 << 20;

pub struct Process {
    id: Uuid,
    pub member: Member,
    pub progress: Progress,
    pub rank_source: Option<&'static str>,
    pub notes: Vec<String>,
    files: Vec<EncodedFile>,
    /// Rows too few for a file of their own, with their size.
    parts: BTreeMap<Table, (Vec<Part>, usize)>,
}

impl Process {
    pub fn of(recording: Recording, member: Member) -> anyhow::Result<Self> {
        let (id, rank_source) = (id_of(&recording), recording.facts.rank.map(|(_, source)| source));
        let mut progress = Progress {
            seq: 1,
            alive_ns: recording.span_ns().1,
            ending: Some(Ending::Exited),
            ..Progress::default()
        };
        let (mut files, mut parts) = (Vec::new(), BTreeMap::<_, (Vec<_>, usize)>::new());
        let notes = recording.finish(|table, rows| {
            progress.rows += rows.num_rows() as u64;
            progress.dropped = progress.dropped.saturating_add(accounting::dropped(table, &rows));
            let (waiting, bytes) = parts.entry(table).or_default();
            *bytes += rows.get_array_memory_size();
            waiting.push(Part { process: id, rank: member.rank, attempt: member.attempt, rows });
            if *bytes >= FILE_BYTES {
                files.push(encode(table, parts.remove(&table).unwrap_or_default().0)?);
            }
            anyhow::Ok(())
        })?;
        Ok(Self { id, member, progress, rank_source, notes, files, parts })
    }

    fn bytes(&self) -> usize {
        self.files.iter().map(EncodedFile::size).chain(self.parts.values().map(|&(_, bytes)| bytes)).sum()
    }
}

#[derive(Default)]
pub struct Gathered {
    processes: Vec<Process>,
    bytes: usize,
}

impl Gathered {
    /// True once there is enough to commit.
    pub fn add(&mut self, processes: Vec<Process>) -> bool {
        self.bytes += processes.iter().map(Process::bytes).sum::<usize>();
        self.processes.extend(processes);
        self.bytes >= COMMIT_BYTES
    }

    pub async fn commit(&mut self, log: &mut JobLog) -> anyhow::Result<()> {
        let mut processes = std::mem::take(self).processes;
        loop {
            let ledger = log.catch_up().await?;
            processes.retain(|process| !ledger.members.contains_key(&process.id));
            if processes.is_empty() {
                return Ok(());
            }
            let held: std::collections::HashSet<_> =
                ledger.members.values().filter_map(|member| Some((member.attempt, member.rank?))).collect();
            let clashes = |process: &Process| {
                process.member.rank.is_some_and(|rank| held.contains(&(process.member.attempt, rank)))
            };
            ensure!(
                !processes.iter().any(clashes),
                "something else wrote the same ranks to this job meanwhile: import again"
            );

            let (mut files, mut parts, mut changes) =
                (Vec::new(), BTreeMap::<_, Vec<_>>::new(), Changes::default());
            for process in &processes {
                files.extend(process.files.iter().cloned());
                process.parts.iter().for_each(|(&table, (own, _))| {
                    parts.entry(table).or_default().extend(own.iter().cloned())
                });
                changes.members.insert(process.id, process.member.clone());
                changes.progress.insert(process.id, process.progress);
            }
            for (table, parts) in parts {
                files.push(encode(table, parts)?);
            }
            if log.commit(files, changes).await? == Committed::Yes {
                return Ok(());
            }
        }
    }
}
