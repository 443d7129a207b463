//! Collectives.

use gputrace_schema::{CollectiveRow, Table, classify, flags};

use super::comms::Comms;
use super::detail::{drain_until, scan_of, step_number};
use super::members::attributes;
use super::{Names, Part, Source, for_each_row, usable_span};
use crate::Result;
use crate::job::{Doing, End, Job, Known, Name, Operation, Pattern};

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

pub(super) async fn load(
    source: &Source<'_>,
    job: &mut Job,
    names: &mut Names,
    known: &mut Comms,
    parts: &[Part],
) -> Result<()> {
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
            let is_open = row.flags & flags::UNFINISHED != 0 && rank.end != End::Trace;
            if !is_open && !parts[index].has_event(row.step, span.unwrap_or((start_ns, start_ns))) {
                continue;
            }
            if on_device {
                span.inspect(|&(_, end_ns)| drain_until(rank, row.step, end_ns));
            } else {
                span.inspect(|&span| rank.doing[Doing::Collective as usize].add(span));
                if !row.backend.is_none_or(classify::waits_on_the_host) {
                    continue;
                }
            }
            let comm = row.comm.map(|comm| known.find(&mut job.comms, names, (index, rank.rank), comm));
            let attributes = attributes(
                row.attrs.filter(|_| is_open || (row.peer.is_none() && matches!(row.op, "send" | "recv"))),
            );
            rank.code = rank.code.take().or(attributes["code"].as_str().filter(|_| is_open).map(Into::into));
            rank.is_cut |= source.reaches.trim(Table::Collectives, &mut rank.operations);
            rank.operations.push(Operation {
                duration_ns: Known::new(span.and(row.duration_ns)),
                seq: Known::new(row.seq),
                bytes: Known::new(row.bytes),
                dtype: Known::new(row.dtype.map(|dtype| names.in_batch(dtype) as i32)),
                comm: Known::new(comm.map(|comm| comm as i32)),
                peer: Known::new(row.peer.or_else(|| known.peer(comm, &attributes))),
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
