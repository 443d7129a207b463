//! How far each rank's clock is from the first rank's. Members of a collective finish together, so
//! their ends tell. Their starts do not: aligning those would erase a straggler.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;

use crate::job::{End, Job, Pattern};
use crate::lining::Lining;

const MAX_SAMPLES: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub struct Offset {
    /// Subtract it from the rank's times.
    pub offset_ns: i64,
    /// The median deviations along the chain of ranks that it was found by, added up.
    pub error_ns: i64,
}

/// `None` where no chain of operations links a rank to the first.
pub struct Clocks(pub Vec<Option<Offset>>);

/// Evenly spread over the job, however long that is.
#[derive(Default)]
struct Samples {
    seen: usize,
    shift: u32,
    kept: Vec<i64>,
}

impl Samples {
    fn add(&mut self, value: i64) {
        self.kept.extend(self.seen.is_multiple_of(1 << self.shift).then_some(value));
        self.seen += 1;
        if self.kept.len() >= MAX_SAMPLES {
            (self.kept, self.shift) = (self.kept.iter().copied().step_by(2).collect(), self.shift + 1);
        }
    }

    fn offset(mut self) -> Offset {
        let middle = |values: &mut [i64]| *values.select_nth_unstable(values.len() / 2).1;
        let offset_ns = middle(&mut self.kept);
        self.kept.iter_mut().for_each(|value| *value = value.saturating_sub(offset_ns).saturating_abs());
        Offset { offset_ns, error_ns: middle(&mut self.kept) }
    }
}

impl Clocks {
    pub fn of(job: &Job, lining: &Lining) -> Self {
        // Live ranks of one host have one clock. A file's times may have been moved since.
        let mut hosts = HashMap::default();
        let clock_of: Vec<_> = (job.ranks.iter().enumerate())
            .map(|(index, rank)| {
                rank.host
                    .as_ref()
                    .filter(|_| !rank.end.is_import())
                    .map_or(index, |host| *hosts.entry(host).or_insert(index))
            })
            .collect();
        let mut pairs = HashMap::<_, Samples>::default();
        for parts in lining.shared().filter(|parts| job.ranks[parts[0].rank as usize].end != End::Dump) {
            let is_doubtful = parts[0].of(job).pattern != Pattern::Together;
            let mut ends =
                parts.iter().filter_map(|part| Some((clock_of[part.rank as usize], part.of(job).span()?.1)));
            let Some((first, first_end_ns)) = ends.next() else { continue };
            for (other, end_ns) in ends.filter(|&(other, _)| other != first) {
                pairs.entry((is_doubtful, first, other)).or_default().add(end_ns - first_end_ns);
            }
        }
        let mut links = vec![Vec::new(); job.ranks.len()];
        for ((is_doubtful, first, other), samples) in pairs {
            let (is_scant, Offset { offset_ns, error_ns }) = (samples.seen < 3, samples.offset());
            let doubt = u32::from(is_doubtful) * 2 + u32::from(is_scant);
            links[first].push((doubt, error_ns, other, offset_ns));
            links[other].push((doubt, error_ns, first, -offset_ns));
        }
        let (mut offsets, mut nearest) =
            (vec![None; job.ranks.len()], BinaryHeap::from([Reverse((0, 0, 0, 0))]));
        while let Some(Reverse((doubt, error_ns, clock, offset_ns))) = nearest.pop() {
            if offsets[clock].is_none() {
                offsets[clock] = Some(Offset { offset_ns, error_ns });
                let onward = |&(more_doubt, more_error_ns, other, more_ns): &(u32, i64, usize, i64)| {
                    Reverse((
                        doubt + more_doubt,
                        error_ns.saturating_add(more_error_ns),
                        other,
                        offset_ns.saturating_add(more_ns),
                    ))
                };
                nearest.extend(links[clock].iter().map(onward));
            }
        }
        Self(clock_of.into_iter().map(|clock| offsets[clock]).collect())
    }

    /// On the first rank's clock, as far as that is known.
    pub fn aligned(&self, rank: usize, time_ns: i64) -> i64 {
        time_ns.saturating_sub(self.0[rank].unwrap_or_default().offset_ns)
    }
}
