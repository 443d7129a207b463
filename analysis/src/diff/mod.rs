//! What got slower, what appeared and what went, between two jobs, two ranks or two runs of steps.

mod coverage;

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use gputrace_schema::{
    CallRow, CollectiveRow, CopyRow, JobName, KernelRow, RangeRow, StepRow, SummaryRow, Table, flags,
};
use gputrace_store::{Scan, Store};
use serde::Serialize;

use self::coverage::{OF_THE_PROFILER, Stretch};
use crate::load::{Names, Selection, Source, for_each_row};
use crate::stats::median;
use crate::{Error, Result, words};

/// Smaller changes are noise: of the name's own time, and of the largest total on either side.
const MIN_CHANGE: f64 = 0.05;
const MIN_SHARE: f64 = 0.002;

#[derive(Clone, Debug, Default)]
pub struct Side {
    pub selection: Selection,
    pub rank: Option<i32>,
}

/// Its JSON is a public contract: only add fields.
#[derive(Debug, Serialize)]
pub struct Diff {
    pub before: Described,
    pub after: Described,
    /// What times and counts are for: `step` of one rank, or `process` where a side has no steps.
    pub per: &'static str,
    /// Largest first.
    pub changes: Vec<Change>,
}

#[derive(Debug, Serialize)]
pub struct Described {
    pub job: JobName,
    pub attempt: i32,
    pub rank: Option<i32>,
    pub processes: usize,
    pub steps: Option<[i64; 2]>,
    /// The median.
    pub step_ns: Option<i64>,
    /// It has a device, and no kernel was timed in these steps.
    pub untimed: bool,
}

#[derive(Debug, Serialize)]
pub struct Change {
    /// `slower`, `faster`, `appeared` or `went`.
    pub change: &'static str,
    /// `kernel`, `copy`, `call`, `range` or `collective`.
    pub kind: &'static str,
    pub name: String,
    pub before_ns: i64,
    pub after_ns: i64,
    pub before_count: f64,
    pub after_count: f64,
}

/// A count and a total time, by kind and name.
type Totals = BTreeMap<(&'static str, String), (f64, f64)>;

struct Reader<'a> {
    source: Source<'a>,
    side: &'a Side,
    /// By rank and step: those that are compared.
    steps: HashSet<(usize, i64)>,
    from_summaries: bool,
    /// Of those steps, if not all had their kernels timed.
    timed: Option<BTreeSet<Stretch>>,
    described: Described,
}

/// `ProfilerStep#7` and `ProfilerStep#8` are one range.
fn without_counters(name: &str) -> String {
    let is_counter = |at: usize| {
        name[..at].ends_with(['#', ' ', '=', ':']) && name[at..].bytes().all(|byte| byte.is_ascii_digit())
    };
    let digits_from = name.trim_end_matches(|c: char| c.is_ascii_digit()).len();
    if digits_from < name.len() && is_counter(digits_from) {
        format!("{}N", &name[..digits_from])
    } else {
        name.into()
    }
}

impl<'a> Reader<'a> {
    async fn open(store: &'a Store, side: &'a Side) -> Result<Self> {
        let source = Source::open(store, &side.selection).await?;
        let (job, attempt, wants) =
            (source.listing.job.clone(), source.attempt, |index: usize| side.wants(&source, index));
        let processes = (0..source.members.len()).filter(|&index| wants(index)).count();
        if let (0, Some(rank)) = (processes, side.rank) {
            let ranks: Vec<_> = source.members.iter().filter_map(|member| member.rank).collect();
            let has = if ranks.is_empty() { "none".into() } else { words::ranks(&ranks) };
            return Err(Error::NotFound(format!("job {job} has no rank {rank}; it has {has}")));
        }
        let (mut steps, mut times) = (HashSet::default(), Vec::new());
        for_each_row!(source, source.scan(Table::Steps, &["duration_ns", "step"]), |index, row: StepRow| {
            if wants(index) && side.selection.steps.as_ref().is_none_or(|steps| steps.contains(&row.step)) {
                steps.insert((index, row.step));
                times.push(row.duration_ns as f64);
            }
        })?;
        if let Some(asked) = side.selection.steps.as_ref().filter(|_| steps.is_empty()) {
            return Err(Error::NotFound(format!(
                "job {job} has no marked step in {}-{}",
                asked.start(),
                asked.end()
            )));
        }
        let numbers = || steps.iter().map(|&(_, step)| step);
        let (range, step_ns) =
            (numbers().min().zip(numbers().max()).map(Into::into), median(times).map(|ns| ns as i64));
        let from_summaries = coverage::lacks_detail(&source).await?;
        let timed = coverage::timed(&source, &steps, from_summaries).await?;
        let untimed = timed.as_ref().is_some_and(BTreeSet::is_empty);
        let described =
            Described { job, attempt, rank: side.rank, processes, steps: range, step_ns, untimed };
        Ok(Self { source, side, steps, from_summaries, timed: timed.filter(|_| !untimed), described })
    }

    async fn totals(&self, per_step: bool) -> Result<Totals> {
        let (source, mut names, mut sums) =
            (&self.source, Names::default(), HashMap::<_, (f64, f64)>::default());
        let bounds = self.side.selection.steps.clone().map(|steps| ("step", steps));
        let only_in =
            |kind: &str| self.timed.as_ref().filter(|_| per_step && OF_THE_PROFILER.contains(&kind));
        let counts =
            |kind: &str, stretch: Stretch| only_in(kind).is_none_or(|timed| timed.contains(&stretch));
        macro_rules! add_table {
            ($table:ident, $type:ident, $kind:literal, $name:ident) => {
                let columns = ["duration_ns", stringify!($name), "step", "flags"];
                let scan = Scan {
                    bounds: bounds.clone().into_iter().collect(),
                    ..source.scan(Table::$table, &columns)
                };
                for_each_row!(source, scan, names.begin_batch(), |index, row: $type| {
                    let is_in_steps = row.step.is_some_and(|step| {
                        self.steps.contains(&(index, step)) && counts($kind, (index, step, step))
                    });
                    if is_in_steps || (!per_step && bounds.is_none() && self.side.wants(source, index)) {
                        let sum = sums.entry(($kind, names.in_batch(row.$name))).or_default();
                        let duration_ns = row.duration_ns.filter(|_| row.flags & flags::NO_USABLE_TIME == 0);
                        *sum = (sum.0 + 1.0, sum.1 + duration_ns.unwrap_or(0) as f64);
                    }
                })?;
            };
        }
        if !self.from_summaries {
            add_table!(Kernels, KernelRow, "kernel", name);
            add_table!(Copies, CopyRow, "copy", kind);
            add_table!(Calls, CallRow, "call", name);
            add_table!(Ranges, RangeRow, "range", name);
            add_table!(Collectives, CollectiveRow, "collective", op);
        }
        let mut units = if per_step { self.steps.len() } else { self.described.processes };
        if sums.is_empty() {
            let mut windows = BTreeSet::new();
            let columns = ["kind", "name", "first_step", "last_step", "count", "total_ns"];
            for_each_row!(
                source,
                source.scan(Table::Summaries, &columns),
                names.begin_batch(),
                |index, row: SummaryRow| {
                    let window = coverage::of_window(&self.steps, index, &row);
                    let kind = ["kernel", "copy", "call", "collective", "device"]
                        .into_iter()
                        .find(|&kind| kind == row.kind)
                        .unwrap_or("range");
                    windows.extend(window);
                    if kind != "device"
                        && (window.is_some_and(|window| counts(kind, window))
                            || (!per_step && bounds.is_none() && self.side.wants(source, index)))
                    {
                        let sum = sums.entry((kind, names.in_batch(row.name))).or_default();
                        *sum =
                            (sum.0 + row.count.unwrap_or(0) as f64, sum.1 + row.total_ns.unwrap_or(0) as f64);
                    }
                }
            )?;
            units = if per_step { coverage::count_steps(&windows) } else { units };
        }
        let (texts, mut totals) = (names.into_texts(), Totals::new());
        let timed_units = self.timed.as_ref().map(coverage::count_steps);
        for ((kind, name), (count, total_ns)) in sums {
            let units = only_in(kind).and(timed_units).unwrap_or(units);
            let name = &texts[name as usize];
            let total = totals
                .entry((kind, if kind == "range" { without_counters(name) } else { name.to_string() }))
                .or_default();
            *total = (total.0 + count / units as f64, total.1 + total_ns / units as f64);
        }
        Ok(totals)
    }
}

impl Side {
    fn wants(&self, source: &Source<'_>, index: usize) -> bool {
        self.rank.is_none() || source.members[index].rank == self.rank
    }
}

pub async fn diff(store: &Store, before: &Side, after: &Side) -> Result<Diff> {
    crate::load::expired::afresh_if_moved(|| read_and_compare(store, before, after)).await
}

async fn read_and_compare(store: &Store, before: &Side, after: &Side) -> Result<Diff> {
    let (before, after) = (Reader::open(store, before).await?, Reader::open(store, after).await?);
    let per_step = !before.steps.is_empty() && !after.steps.is_empty();
    let (mut old, mut new) = (before.totals(per_step).await?, after.totals(per_step).await?);
    if before.described.untimed != after.described.untimed {
        [&mut old, &mut new]
            .into_iter()
            .for_each(|side| side.retain(|key, _| !OF_THE_PROFILER.contains(&key.0)));
    }
    let largest_ns = old.values().chain(new.values()).map(|total| total.1).fold(0.0, f64::max);
    let compare = |key: &(&'static str, String)| {
        let [(before_count, before_ns), (after_count, after_ns)] =
            [&old, &new].map(|side| side.get(key).copied().unwrap_or_default());
        let change = match (after_ns - before_ns).abs() {
            _ if before_count == 0.0 => "appeared",
            _ if after_count == 0.0 => "went",
            by if by <= (MIN_CHANGE * before_ns).max(MIN_SHARE * largest_ns) => return None,
            _ if after_ns > before_ns => "slower",
            _ => "faster",
        };
        let [before_ns, after_ns] = [before_ns, after_ns].map(|ns| ns.round() as i64);
        Some(Change {
            change,
            kind: key.0,
            name: key.1.clone(),
            before_ns,
            after_ns,
            before_count,
            after_count,
        })
    };
    let mut changes: Vec<_> =
        old.keys().chain(new.keys().filter(|key| !old.contains_key(key))).filter_map(compare).collect();
    changes.sort_by_key(|change| std::cmp::Reverse(change.after_ns.abs_diff(change.before_ns)));
    Ok(Diff {
        before: before.described,
        after: after.described,
        per: if per_step { "step" } else { "process" },
        changes,
    })
}
