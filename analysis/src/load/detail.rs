//! Kernels, copies, and what the host was doing.

use foldhash::HashMap;
use gputrace_schema::classify::{self, Category};
use gputrace_schema::{CallRow, CopyRow, KernelRow, RangeRow, Table, flags};
use gputrace_store::Scan;

use super::{Names, Part, Source, for_each_row, operations, usable_span};
use crate::Result;
use crate::job::{Class, Doing, Job, Known, Name, Operation, Pattern, Rank, Shape, Work};

const LONGEST_EVENT_NS: i64 = 60_000_000_000;

pub(super) fn scan_of<'c>(
    source: &Source<'_>,
    table: Table,
    columns: &'c [&'c str],
    parts: &[Part],
) -> Scan<'c> {
    // Files are passed over by their rows' starts, and the one collective that matters may have begun long before.
    let captured_ns = |part: &Part| {
        let stretch = part.captured.as_ref().filter(|_| table != Table::Collectives);
        stretch.map_or(i64::MIN, |stretch| stretch.start().saturating_sub(LONGEST_EVENT_NS))
    };
    let from_ns =
        parts.iter().map(|part| captured_ns(part).max(*part.time_ns.start())).min().unwrap_or(i64::MIN);
    let last_step = parts.iter().map(|part| *part.steps.end()).max().unwrap_or(i64::MAX);
    Scan {
        bounds: vec![("start_ns", from_ns..=i64::MAX), ("step", i64::MIN..=last_step)],
        ..source.scan(table, columns)
    }
}

/// A row's start and end, if they are usable and it is wanted.
macro_rules! wanted_span {
    ($row:ident, $part:expr) => {
        usable_span($row.start_ns, $row.duration_ns)
            .filter(|&span| $row.flags & flags::NO_USABLE_TIME == 0 && $part.has_event($row.step, span))
    };
}

pub(super) fn step_number(step: Option<i64>) -> Known<i32> {
    Known::new(step.and_then(|step| step.try_into().ok()))
}

fn add_work(
    rank: &mut Rank,
    (start_ns, end_ns): (i64, i64),
    step: Option<i64>,
    device: Option<i32>,
    shape: u32,
    class: Class,
) {
    rank.work.push(Work { start_ns, end_ns, shape, device: device.unwrap_or(0) as i16, class });
    drain_until(rank, step, end_ns);
}

/// A host that runs ahead has left the step long before its device has.
pub(super) fn drain_until(rank: &mut Rank, step: Option<i64>, end_ns: i64) {
    if let Some(index) = step_number(step).get().and_then(|number| rank.step_index(number)) {
        rank.steps[index].drained_ns = rank.steps[index].drained_ns.max(end_ns);
    }
}

pub(super) async fn load(
    source: &Source<'_>,
    job: &mut Job,
    names: &mut Names,
    parts: &[Part],
) -> Result<()> {
    load_kernels(source, job, names, parts).await?;
    let columns = ["start_ns", "duration_ns", "device", "step", "flags"];
    for_each_row!(source, scan_of(source, Table::Copies, &columns, parts), |index, row: CopyRow| {
        if let Some(span) = wanted_span!(row, parts[index]) {
            add_work(&mut job.ranks[index], span, row.step, row.device, 0, Class::Copy);
        }
    })?;
    load_host(source, &mut job.ranks, parts).await?;
    for rank in &mut job.ranks {
        rank.work.sort_by_key(|work| work.start_ns);
        rank.doing.iter_mut().for_each(|cover| cover.settle());
    }
    Ok(())
}

pub(super) async fn load_kernels(
    source: &Source<'_>,
    job: &mut Job,
    names: &mut Names,
    parts: &[Part],
) -> Result<()> {
    let Job { ranks, shapes, .. } = job;
    // Where no source gives a device's collectives, its communication kernels stand in for them.
    let lacks_operations: Vec<_> = ranks
        .iter()
        .map(|rank| rank.operations.iter().all(|operation| !operation.on_device || operation.is_untimed()))
        .collect();
    let (mut known, mut ops) = (HashMap::default(), HashMap::<Name, (Name, Pattern)>::default());
    let columns = [
        "start_ns",
        "duration_ns",
        "name",
        "category",
        "device",
        "grid_x",
        "grid_y",
        "grid_z",
        "step",
        "flags",
    ];
    for_each_row!(
        source,
        scan_of(source, Table::Kernels, &columns, parts),
        names.begin_batch(),
        |index, row: KernelRow| {
            let Some(span) = wanted_span!(row, parts[index]) else { continue };
            let (name, is_compute) = (names.in_batch(row.name), row.category == Category::Compute.as_str());
            let shape = *known
                .entry((name, [row.grid_x, row.grid_y, row.grid_z].map(|size| size.unwrap_or(0))))
                .or_insert_with(|| {
                    shapes.push(Shape { name, is_compute, count: 0, total_ns: 0, estimate_ns: None });
                    shapes.len() - 1
                });
            shapes[shape].count += 1;
            shapes[shape].total_ns = shapes[shape].total_ns.saturating_add(span.1 - span.0);
            let class = if is_compute { Class::Compute } else { Class::Communication };
            add_work(&mut ranks[index], span, row.step, row.device, shape as u32, class);
            if !is_compute && lacks_operations[index] {
                let (op, pattern) = *ops.entry(name).or_insert_with(|| {
                    let op = classify::kernel_operation(row.name);
                    (names.of(op), Pattern::of(op))
                });
                let (duration_ns, step) = (Known::new(row.duration_ns), step_number(row.step));
                ranks[index].operations.push(Operation {
                    duration_ns,
                    step,
                    on_device: true,
                    ..operations::bare(span.0, op, pattern)
                });
            }
        }
    )?;
    let blocks = known.into_iter().map(|((_, grid), shape)| (shape, grid.map(f64::from).iter().product()));
    estimate_rare_shapes(
        shapes,
        blocks.collect(),
        ranks.iter().map(|rank| rank.steps.len()).max().unwrap_or(0),
    );
    Ok(())
}

/// With sizes that change from step to step, a slow rank's own runs would be most of a grid's mean.
fn estimate_rare_shapes(shapes: &mut [Shape], mut blocks: Vec<(usize, f64)>, steps: usize) {
    blocks.retain(|&(shape, blocks)| blocks > 0.0 && shapes[shape].count < steps as i64);
    let mut totals = HashMap::<Name, (f64, f64)>::default();
    for &(shape, blocks) in &blocks {
        let total = totals.entry(shapes[shape].name).or_default();
        *total = (total.0 + shapes[shape].total_ns as f64, total.1 + blocks * shapes[shape].count as f64);
    }
    for (shape, blocks) in blocks {
        shapes[shape].estimate_ns =
            totals.get(&shapes[shape].name).map(|(total_ns, all_blocks)| blocks * total_ns / all_blocks);
    }
}

pub(super) fn is_launch(call: &str) -> bool {
    call.contains("Launch") || call.contains("launch")
}

fn doing_in_call(name: &str) -> Doing {
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    if is_launch(name) {
        Doing::Launching
    } else if has(&[
        "Malloc",
        "Alloc",
        "Free",
        "MemCreate",
        "MemMap",
        "MemUnmap",
        "MemRelease",
        "HostRegister",
    ]) {
        Doing::Allocating
    } else if has(&["Synchronize", "Memcpy"]) {
        Doing::Synchronizing
    } else {
        Doing::Launching
    }
}

async fn load_host(source: &Source<'_>, ranks: &mut [Rank], parts: &[Part]) -> Result<()> {
    let columns = ["start_ns", "duration_ns", "kind", "step", "flags"];
    for_each_row!(source, scan_of(source, Table::Ranges, &columns, parts), |index, row: RangeRow| {
        let doing = match row.kind {
            "data" => Doing::Data,
            "gc" => Doing::Gc,
            "compile" => Doing::Compile,
            "checkpoint" => Doing::Checkpoint,
            "optimizer" => Doing::Optimizer,
            "op" => Doing::Operators,
            _ => continue,
        };
        wanted_span!(row, parts[index]).inspect(|&span| ranks[index].doing[doing as usize].add(span));
    })?;
    let (columns, mut known) = (["start_ns", "duration_ns", "name", "step", "flags"], HashMap::default());
    for_each_row!(
        source,
        scan_of(source, Table::Calls, &columns, parts),
        known.clear(),
        |index, row: CallRow| {
            let doing = *known
                .entry((row.name.as_ptr().addr(), row.name.len()))
                .or_insert_with(|| doing_in_call(row.name));
            ranks[index].has_launched |= matches!(doing, Doing::Launching);
            wanted_span!(row, parts[index]).inspect(|&span| ranks[index].doing[doing as usize].add(span));
        }
    )?;
    Ok(())
}
