//! Collectives, and the communicators that they name.

use foldhash::HashMap;
use gputrace_schema::{CollectiveRow, GroupRow, Table, classify, flags, rank_list};
use gputrace_store::Scan;

use super::detail::{scan_of, step_number};
use super::members::attributes;
use super::{Names, Part, Source, for_each_row, usable_span};
use crate::Result;
use crate::job::{Comm, Doing, End, Job, Known, Name, Operation, Pattern};

pub(super) fn bare(start_ns: i64, op: Name, pattern: Pattern) -> Operation {
    let (long, short) = (Known::new(None), Known::new(None));
    let (duration_ns, seq, bytes, dtype, comm, peer, step) = (long, long, long, short, short, short, short);
    Operation {
        start_ns,
        duration_ns,
        seq,
        bytes,
        op,
        dtype,
        comm,
        peer,
        step,
        pattern,
        on_device: false,
        is_open: false,
        has_started: false,
    }
}

/// Groups that were split from one may share a name, so their members tell them apart.
#[derive(Default)]
struct Comms {
    by_members: HashMap<(Name, Option<Name>), u32>,
    by_rank: HashMap<(usize, Name), u32>,
}

impl Comms {
    fn with_members(
        &mut self,
        comms: &mut Vec<Comm>,
        names: &mut Names,
        name: &str,
        members: Option<&str>,
    ) -> u32 {
        *self.by_members.entry((names.of(name), members.map(|members| names.of(members)))).or_insert_with(
            || {
                let members = members.and_then(rank_list::parse);
                comms.push(Comm {
                    name: name.into(),
                    description: None,
                    size: members.as_ref().map(Vec::len),
                    members,
                });
                comms.len() as u32 - 1
            },
        )
    }

    /// For a rank that does not list the members itself.
    fn as_peers_know_it(
        &mut self,
        comms: &mut Vec<Comm>,
        names: &mut Names,
        name: &str,
        rank: Option<i32>,
    ) -> u32 {
        let lists_it = |comm: &Comm| {
            comm.name == name
                && comm.members.as_ref().zip(rank).is_some_and(|(members, rank)| members.contains(&rank))
        };
        comms
            .iter()
            .position(lists_it)
            .map_or_else(|| self.with_members(comms, names, name, None), |at| at as u32)
    }
}

async fn load_groups(source: &Source<'_>, job: &mut Job, names: &mut Names) -> Result<Comms> {
    let (mut known, Job { comms, ranks, .. }) = (Comms::default(), job);
    for has_members in [true, false] {
        for_each_row!(
            source,
            Scan { columns: None, ..source.scan(Table::Groups, &[]) },
            |index, row: GroupRow| {
                let comm = match row.members {
                    members if members.is_some() != has_members => continue,
                    Some(_) => known.with_members(comms, names, row.comm, row.members),
                    None => known.as_peers_know_it(comms, names, row.comm, ranks[index].rank),
                };
                known.by_rank.insert((index, names.of(row.comm)), comm);
                ranks[index]
                    .completed
                    .extend(attributes(row.attrs)["completed"].as_i64().map(|seq| (comm, seq)));
                let Comm { description, size, .. } = &mut comms[comm as usize];
                *description = description.take().or(row.name.map(Into::into));
                *size = size.or(row.size.and_then(|size| size.try_into().ok()));
            }
        )?;
    }
    Ok(known)
}

pub(super) async fn load(
    source: &Source<'_>,
    job: &mut Job,
    names: &mut Names,
    parts: &[Part],
) -> Result<()> {
    let mut known = load_groups(source, job, names).await?;
    let columns = [
        "start_ns",
        "duration_ns",
        "op",
        "comm",
        "seq",
        "peer",
        "bytes",
        "dtype",
        "timing",
        "backend",
        "step",
        "flags",
        "attrs",
    ];
    for_each_row!(
        source,
        scan_of(source, Table::Collectives, &columns, parts),
        names.begin_batch(),
        |index, row: CollectiveRow| {
            let (rank, on_device) = (&mut job.ranks[index], row.timing == "device");
            let Some((start_ns, _)) =
                usable_span(row.start_ns, Some(0)).filter(|span| parts[index].has(row.step, span.0))
            else {
                continue;
            };
            let span =
                usable_span(row.start_ns, row.duration_ns).filter(|_| row.flags & flags::NO_USABLE_TIME == 0);
            if !on_device {
                span.inspect(|&span| rank.doing[Doing::Collective as usize].add(span));
                if !row.backend.is_none_or(classify::waits_on_the_host) {
                    continue;
                }
            }
            let comm = row.comm.map(|comm| {
                let key = (index, names.in_batch(comm));
                known.by_rank.get(&key).copied().unwrap_or_else(|| {
                    let found = known.as_peers_know_it(&mut job.comms, names, comm, rank.rank);
                    *known.by_rank.entry(key).or_insert(found)
                })
            });
            let is_open = row.flags & flags::UNFINISHED != 0 && rank.end != End::Trace;
            let attributes = attributes(row.attrs.filter(|_| is_open));
            rank.code = rank.code.take().or(attributes["code"].as_str().map(Into::into));
            rank.operations.push(Operation {
                duration_ns: Known::new(span.and(row.duration_ns)),
                seq: Known::new(row.seq),
                bytes: Known::new(row.bytes),
                dtype: Known::new(row.dtype.map(|dtype| names.in_batch(dtype) as i32)),
                comm: Known::new(comm.map(|comm| comm as i32)),
                peer: Known::new(row.peer),
                step: step_number(row.step),
                on_device,
                is_open,
                has_started: attributes["started"] == true,
                ..bare(start_ns, names.in_batch(row.op), Pattern::of(row.op))
            });
        }
    )?;
    Ok(())
}
