//! When summary windows close, and which one an event belongs to.

use gputrace_schema::{Rows, Window};
use serde::{Deserialize, Serialize};

/// How long a closed window stays open to a source that holds events back.
const LATE_NS: i64 = 3_000_000_000;

#[derive(Serialize, Deserialize)]
pub struct Windows {
    open: Window,
    /// The one before, with its end, until its rows are written.
    closed: Option<(i64, Window)>,
}

impl Windows {
    pub fn starting_at(start_ns: i64) -> Self {
        Self { open: Window::starting_at(start_ns), closed: None }
    }

    /// Closes the open window if it is due. `step_ends` is called only if it may be.
    pub fn roll(&mut self, now_ns: i64, step_ends: impl FnOnce() -> Vec<i64>, rows: &mut Rows) {
        if !self.open.closes_with_step_at(now_ns) {
            return;
        }
        let closing_steps = step_ends().into_iter().filter(|&end_ns| self.open.closes_with_step_at(end_ns));
        let end_ns = closing_steps.fold(self.open.deadline_ns(), i64::min);
        if end_ns <= now_ns {
            // After a long stop, one long window stands for all those that were missed.
            let is_far_behind = Window::starting_at(end_ns).closes_with_step_at(now_ns);
            self.close_at(if is_far_behind { now_ns } else { end_ns }, rows);
        }
    }

    fn close_at(&mut self, end_ns: i64, rows: &mut Rows) {
        self.write_closed(rows);
        self.closed = Some((end_ns, std::mem::replace(&mut self.open, Window::starting_at(end_ns))));
    }

    fn write_closed(&mut self, rows: &mut Rows) {
        if let Some((end_ns, window)) = self.closed.take() {
            window.close(end_ns, rows);
        }
    }

    /// An event belongs where it ends.
    #[inline]
    pub fn of(&mut self, end_ns: Option<i64>) -> &mut Window {
        match &mut self.closed {
            Some((closed_ns, window)) if end_ns.is_some_and(|end_ns| end_ns <= *closed_ns) => window,
            _ => &mut self.open,
        }
    }

    pub fn write_settled(&mut self, now_ns: i64, expects_late_events: bool, rows: &mut Rows) {
        let is_settled = |&(end_ns, _): &(i64, Window)| now_ns.saturating_sub(end_ns) >= LATE_NS;
        if !expects_late_events || self.closed.as_ref().is_some_and(is_settled) {
            self.write_closed(rows);
        }
    }

    pub fn write_all(&mut self, now_ns: i64, rows: &mut Rows) {
        self.close_at(now_ns, rows);
        self.write_closed(rows);
    }
}
