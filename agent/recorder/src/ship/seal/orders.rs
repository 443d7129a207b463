//! Carrying out what the aggregator orders, and the windows that a rank sends by itself.

use gputrace_proto::{Order, Settings};
use gputrace_schema::{CaptureRow, GapRow};

use super::{Sealer, gap};
use crate::clock::wall_ns;
use crate::hook::process;
use crate::loss::Source;
use crate::manifest::Manifest;
use crate::ship::detail::Window;
use crate::wanted::{Change, Muted};

const SOURCE: &str = "capture";

impl Sealer {
    pub fn has_backlog(&self) -> bool {
        self.state.detail.has_backlog()
    }

    /// An order counts first, then the process's variable, then the aggregator's choice.
    pub fn choose_detail(&mut self, summary: Option<bool>) {
        if let Some(summary) = self.state.ordered_summary.or(summary) {
            self.state.detail.choose(summary, self.state.sealed_ns, &mut self.rows);
        }
    }

    /// False for one that it has had before. Stacks are left to the caller, who rations them.
    pub fn obey(&mut self, order: &Order) -> bool {
        if order.id <= self.state.last_order {
            return false;
        }
        self.state.last_order = order.id;
        order.settings.iter().for_each(|settings| self.change_settings(settings));
        if order.snapshot {
            crate::record_if_running(Source::Memory, |writer| writer.snapshot("request"));
        }
        let time = order.time.map(|span| Window::Time(span.first..=span.last));
        let window = time.or(order.steps.map(|span| Window::Steps(span.first..=span.last)));
        self.capture(Some(order.id), &order.reason, window);
        true
    }

    fn capture(&mut self, id: Option<i64>, reason: &str, window: Option<Window>) {
        let mut row = CaptureRow { time_ns: wall_ns(), id, reason, ..CaptureRow::default() };
        match window.map(|window| self.state.detail.open(window, &mut self.shelf)) {
            Some(Window::Time(times)) if !times.is_empty() => {
                (row.start_ns, row.end_ns) =
                    (Some(*times.start()), Some(*times.end()).filter(|&end| end < i64::MAX));
            }
            Some(Window::Steps(steps)) if !steps.is_empty() => {
                (row.first_step, row.last_step) = (Some(*steps.start()), Some(*steps.end()));
            }
            _ => {}
        }
        self.rows.push(&row);
    }

    /// What led up to its last progress. At a stall or an end, an order might come too late.
    pub(super) fn capture_last_moments(&mut self, manifest: &Manifest, reason: &str, until_ns: i64) {
        if self.state.detail.is_summary() {
            let progress_ns = self.state.facts.progress_ns.unwrap_or(manifest.started_ns);
            let from_ns = progress_ns.saturating_sub(self.window_ns(manifest));
            self.capture(None, reason, Some(Window::Time(from_ns..=until_ns)));
        }
    }

    /// Call it before the last batch, and seal the backlog in between.
    pub fn prepare_to_end(&mut self, manifest: &Manifest) {
        if !std::mem::replace(&mut self.state.is_ending, true) {
            self.capture_last_moments(manifest, gputrace_proto::reason::END, i64::MAX);
        }
    }

    fn change_settings(&mut self, settings: &Settings) {
        let now_ns = wall_ns();
        self.state.ordered_summary = settings.summary;
        let Some(Change { muted, too_late, .. }) = process::change_sources(&settings.record, settings.paused)
        else {
            let detail = format!("This agent does not know all of the sources in {:?}.", settings.record);
            return self.note_unavailable(now_ns, SOURCE, &detail);
        };
        if !too_late.is_empty() {
            let detail = format!("These cannot be changed so in a running process: {}.", too_late.join(", "));
            self.note_unavailable(now_ns, SOURCE, &detail);
        }
        // Back at what it began with, nothing is missing. CUPTI stops, so no row needs dropping either.
        let lacked_kernels = self.state.facts.is_on_nvidia && !process::began_with_cupti();
        let muted = Muted { kernels: muted.kernels && !lacked_kernels, ..muted };
        let (before, since_ns) = (self.state.facts.muted, self.state.muted_ns);
        if muted == before {
            return;
        }
        for (muted, time_ns, duration_ns) in
            [(before, since_ns, Some(now_ns - since_ns)), (muted, now_ns, None)]
        {
            if muted != Muted::default() {
                let detail = format!("An operator turned off the rows of {}.", muted.names().join(", "));
                self.rows.push(&GapRow { duration_ns, ..gap(time_ns, SOURCE, "paused", None, &detail) });
            }
        }
        (self.state.facts.muted, self.state.muted_ns) = (muted, now_ns);
    }
}
