//! Some ranks and steps of an attempt, to be read row by row, with what puts them on one clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;
use foldhash::HashMap;
use foldhash::quality::FixedState;
use gputrace_schema::{CollectiveRow, JobName, Table, owners};
use gputrace_store::{Scan, Store};

use super::{Names, Part, Selection, Source, comms, detail, expired, for_each_row, members, operations};
use crate::clocks::Clocks;
use crate::equals::Equals;
use crate::job::{Job, Pattern, Rank};
use crate::lining::Lining;
use crate::{Error, Result, words};

/// The most collectives, and the most kernels in their place, that are held to align clocks by.
const MAX_OPERATIONS: usize = 1_000_000;

pub struct Process {
    /// `None` for a helper too.
    pub rank: Option<i32>,
    pub is_helper: bool,
    pub host: Option<String>,
    /// From the first rank's clock. `None` where nothing links the two.
    pub offset_ns: Option<i64>,
    pub alive_ns: i64,
    pub has_ended: bool,
    /// Its index in the job, unless it is a helper.
    index: Option<usize>,
    part: Part,
}

pub struct Excerpt<'a> {
    /// The ranks in order, and then the helpers.
    pub processes: Vec<Process>,
    source: Source<'a>,
    /// It has only the operations, and of a large job only the latest.
    job: Job,
    lining: Lining,
    by_id: HashMap<String, usize>,
    comms_by_name: HashMap<String, Vec<usize>>,
}

impl Process {
    /// Whether a row of it is in the excerpt. A helper's steps are not the job's.
    pub fn has(&self, step: Option<i64>, time_ns: Option<i64>) -> bool {
        let step = step.filter(|_| !self.is_helper);
        self.part.has(step, time_ns.unwrap_or(i64::MIN))
    }
}

/// Narrows each rank's part to its share of the latest rows of a table of spans.
async fn latest(source: &Source<'_>, table: Table, wanted: &[Part]) -> Result<Vec<Part>> {
    if source.rows(table) <= MAX_OPERATIONS as u64 {
        return Ok(wanted.into());
    }
    let (share, mut starts) = (MAX_OPERATIONS.div_ceil(wanted.len()), vec![BinaryHeap::new(); wanted.len()]);
    let scan = detail::scan_of(source, table, &["start_ns", "step"], wanted);
    for_each_row!(source, scan, |index, row: CollectiveRow| {
        let start_ns = row.start_ns.filter(|&start_ns| wanted[index].has(row.step, start_ns));
        starts[index].extend(start_ns.map(Reverse));
        if starts[index].len() > share {
            starts[index].pop();
        }
    })?;
    let narrow = |(part, starts): (&Part, BinaryHeap<Reverse<i64>>)| Part {
        captured: starts.peek().map(|&Reverse(from_ns)| from_ns..=i64::MAX),
        ..part.clone()
    };
    Ok(wanted.iter().zip(starts).map(narrow).collect())
}

/// With the part of each rank that is wanted.
async fn load_operations(source: &Source<'_>, selection: &Selection) -> Result<(Job, Vec<Part>)> {
    let (mut job, mut names) = (members::load(source).await?, Names::default());
    super::load_steps(source, &mut job, &mut names).await?;
    expired::note(source, &mut job);
    let since_ns = super::since_ns(&job, selection)?;
    let (asked, _) = super::steps_asked(&job, selection, since_ns)?;
    let wanted: Vec<_> = job.ranks.iter().map(|rank| Part::of(rank, asked.clone(), since_ns)).collect();
    let mut known = comms::load(source, &mut job, &mut names).await?;
    let parts = latest(source, Table::Collectives, &wanted).await?;
    operations::load(source, &mut job, &mut names, &mut known, &parts).await?;
    if job.ranks.len() > 1
        && job.ranks.iter().any(|rank| rank.operations.iter().all(|one| one.span().is_none()))
    {
        let parts = latest(source, Table::Kernels, &wanted).await?;
        detail::load_kernels(source, &mut job, &mut names, &parts).await?;
    }
    for rank in &mut job.ranks {
        rank.steps = Vec::new();
        super::order_operations(rank);
    }
    job.names = names.into_texts();
    Ok((job, wanted))
}

/// All other processes of the attempt, over the time that the ranks' parts cover.
fn helpers(source: &Source<'_>, ranks: &[Process]) -> Vec<(String, Process)> {
    let from_ns = ranks.iter().map(|rank| *rank.part.time_ns.start()).min().unwrap_or(i64::MIN);
    let to_ns = ranks.iter().map(|rank| *rank.part.time_ns.end()).max().unwrap_or(i64::MAX);
    let offsets: HashMap<_, _> =
        ranks.iter().filter_map(|rank| rank.host.as_deref().zip(rank.offset_ns)).collect();
    let members = source.listing.ledger.processes().filter(|(_, member, _)| member.attempt == source.attempt);
    let members = members.map(|(id, member, progress)| (id.to_string(), member, progress));
    let mut others = Vec::from_iter(members.filter(|(id, ..)| source.index_of(id).is_none()));
    others.sort_by_key(|(_, member, _)| member.started_ns);
    (others.into_iter())
        .map(|(id, member, progress)| {
            let helper = Process {
                rank: None,
                is_helper: true,
                host: Some(member.host.clone()).filter(|host| !host.is_empty()),
                offset_ns: offsets.get(member.host.as_str()).copied(),
                alive_ns: progress.alive_ns,
                has_ended: progress.ending.is_some(),
                index: None,
                part: Part { steps: i64::MIN..=i64::MAX, time_ns: from_ns..=to_ns, captured: None },
            };
            (id, helper)
        })
        .collect()
}

impl<'a> Excerpt<'a> {
    /// With no `ranks`, it has all processes of the attempt.
    pub async fn open(store: &'a Store, selection: &Selection, ranks: Option<&[i32]>) -> Result<Self> {
        let source = Source::open(store, selection).await?;
        let (job, parts) = load_operations(&source, selection).await?;
        let lining = Lining::of(&job, &Equals::of(&job));
        let clocks = Clocks::of(&job, &lining);
        let process = |(index, (rank, part)): (usize, (&Rank, Part))| Process {
            rank: rank.rank,
            is_helper: false,
            host: rank.host.clone(),
            offset_ns: clocks.0[index].map(|offset| offset.offset_ns),
            alive_ns: rank.alive_ns,
            has_ended: source.progress[index].ending.is_some(),
            index: Some(index),
            part,
        };
        let all = Vec::from_iter(job.ranks.iter().zip(parts).enumerate().map(process));
        let helpers = helpers(&source, &all);
        let mut chosen =
            Vec::from_iter(source.processes.iter().map(ToString::to_string).zip(all).chain(helpers));
        if let Some(ranks) = ranks {
            let ranks: foldhash::HashSet<_> = ranks.iter().collect();
            chosen.retain(|(_, process)| process.rank.is_some_and(|rank| ranks.contains(&rank)));
        }
        if chosen.is_empty() {
            let present = job.numbers(0..job.ranks.len());
            let present =
                if present.is_empty() { "no process with a rank".into() } else { words::ranks(&present) };
            return Err(Error::NotFound(format!(
                "job {} has none of those ranks; it has {present}",
                job.name
            )));
        }
        let mut comms_by_name = HashMap::<_, Vec<_>>::default();
        for (index, comm) in job.comms.iter().enumerate() {
            comms_by_name.entry(comm.name.clone()).or_default().push(index);
        }
        let (ids, processes): (Vec<_>, _) = chosen.into_iter().unzip();
        Ok(Self { processes, source, job, lining, by_id: ids.into_iter().zip(0..).collect(), comms_by_name })
    }

    pub fn job(&self) -> &JobName {
        &self.job.name
    }

    pub fn attempt(&self) -> i32 {
        self.job.attempt
    }

    pub fn world_size(&self) -> Option<i32> {
        self.job.world_size
    }

    /// What retention has deleted of the job, in a clause.
    pub fn expired(&self) -> Option<&str> {
        self.job.gaps.iter().find(|gap| gap.reason == "expired").map(|gap| gap.detail.as_str())
    }

    /// Visits a table's batches, with each row's index in `processes` if it has one. `Process::has` is
    /// left to the visitor.
    pub async fn scan(
        &self,
        table: Table,
        mut visit: impl FnMut(&RecordBatch, &[Option<usize>]) -> std::result::Result<(), ArrowError>,
    ) -> Result<()> {
        let parts = Vec::from_iter(self.processes.iter().map(|process| process.part.clone()));
        // Other tables have rows that are wanted whatever their step, as the last heartbeat is.
        let scan = if table.is_detail() {
            detail::scan_of(&self.source, table, &[], &parts)
        } else {
            self.source.scan(table, &[])
        };
        let with_indexes = |batch: &RecordBatch| {
            let mut last = ("", None);
            let indexes = Vec::from_iter(owners(batch)?.map(|owner| {
                if !std::ptr::eq(owner.process, last.0) {
                    last = (owner.process, self.by_id.get(owner.process).copied());
                }
                last.1
            }));
            if indexes.iter().any(Option::is_some) { visit(batch, &indexes) } else { Ok(()) }
        };
        Ok(self
            .source
            .store
            .scan(&self.source.listing, &Scan { columns: None, ..scan }, with_indexes)
            .await?)
    }

    /// A number that all ranks' parts of this operation share. One with no `seq` has it only if it is held.
    pub fn instance(&self, process: usize, row: &CollectiveRow<'_>) -> Option<u64> {
        let (Process { index, rank, .. }, hasher) = (&self.processes[process], FixedState::default());
        let is_pairwise = matches!(Pattern::of(row.op), Pattern::Send | Pattern::Receive);
        if let Some((comm, seq)) = row.comm.zip(row.seq).filter(|_| !is_pairwise) {
            // Groups that were split from one may share a name.
            let lists_it = |&&comm: &&usize| {
                self.job.comms[comm]
                    .members
                    .as_ref()
                    .zip(*rank)
                    .is_some_and(|(members, rank)| members.contains(&rank))
            };
            let namesakes = self.comms_by_name.get(comm).filter(|namesakes| namesakes.len() > 1);
            return Some(hasher.hash_one((comm, namesakes.and_then(|all| all.iter().find(lists_it)), seq)));
        }
        let (index, start_ns) = index.zip(row.start_ns)?;
        let operations = &self.job.ranks[index].operations;
        let at = (operations.partition_point(|operation| operation.start_ns < start_ns)..operations.len())
            .take_while(|&at| operations[at].start_ns == start_ns)
            .find(|&at| {
                let operation = &operations[at];
                self.job.text(operation.op) == row.op
                    && operation.on_device == (row.timing == "device")
                    && row.peer.is_none_or(|peer| operation.peer.get() == Some(peer))
            })?;
        Some(hasher.hash_one(self.lining.instance(index, at)?))
    }
}
