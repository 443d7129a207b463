//! A recording's `summaries`. Rows come in any order, so all windows stay open until the end.

use std::collections::BTreeMap;

use gputrace_schema::classify::Category;
use gputrace_schema::{DeviceTime, Rows, Sample, Window};

type Spans = Vec<(i64, i64)>;

struct Open {
    window: Window,
    /// By device and class, in any order.
    work: BTreeMap<(i32, Option<Category>), Spans>,
}

pub struct Windows {
    /// The first moment, and the ends of the steps that close a window.
    edges: Vec<i64>,
    last_ns: i64,
    open: BTreeMap<i64, Open>,
}

impl Windows {
    /// `steps` are their ends and numbers.
    pub fn new((first_ns, last_ns): (i64, i64), steps: impl Iterator<Item = (i64, i64)>) -> Self {
        let mut windows = Self { edges: vec![first_ns], last_ns, open: BTreeMap::new() };
        for (end_ns, step) in steps {
            let open = windows.of(end_ns);
            open.window.add_step(step);
            if open.window.closes_with_step_at(end_ns) && windows.edges.last() < Some(&end_ns) {
                windows.edges.push(end_ns);
            }
        }
        windows
    }

    /// An event belongs where it ends.
    fn of(&mut self, end_ns: i64) -> &mut Open {
        let edge = self.edges[self.edges.partition_point(|&edge| edge < end_ns).saturating_sub(1)];
        let start_ns =
            edge + (end_ns.saturating_sub(edge) - 1).max(0) / Window::LONGEST_NS * Window::LONGEST_NS;
        self.open
            .entry(start_ns)
            .or_insert_with(|| Open { window: Window::starting_at(start_ns), work: BTreeMap::new() })
    }

    /// With no usable times, it is counted in the first window.
    pub fn add(&mut self, times: Option<(i64, i64)>, sample: Sample<'_>) {
        let duration_ns = times.map(|(start_ns, end_ns)| end_ns - start_ns);
        self.of(times.map_or(self.edges[0], |(_, end_ns)| end_ns))
            .window
            .add(Sample { duration_ns, ..sample });
    }

    /// A kernel, or with no category a copy.
    pub fn add_work(&mut self, times: Option<(i64, i64)>, sample: Sample<'_>, category: Option<Category>) {
        self.add(times, sample);
        if let Some((times, device)) = times.zip(sample.device) {
            self.of(times.1).work.entry((device, category)).or_default().push(times);
        }
    }

    pub fn close(self, rows: &mut Rows) {
        let mut seen = DeviceTime::default();
        for (start_ns, Open { mut window, mut work }) in self.open {
            work.values_mut().for_each(|runs| runs.sort_unstable_by(|one, other| other.cmp(one)));
            // In order of time on each device, which is how `DeviceTime` sees every overlap.
            while let Some((&(device, category), runs)) = work
                .iter_mut()
                .filter(|(_, runs)| !runs.is_empty())
                .min_by_key(|(_, runs)| runs.last().copied())
            {
                runs.pop().inspect(|&(start, end)| window.cover(&mut seen, device, category, start, end));
            }
            let next_edge = self.edges.get(self.edges.partition_point(|&edge| edge <= start_ns));
            let end_ns = window.deadline_ns().min(next_edge.copied().unwrap_or(self.last_ns));
            window.close(end_ns.max(start_ns), rows);
        }
    }
}
