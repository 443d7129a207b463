//! The thread that looks at jobs' pace, so that a hang never waits behind that.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use gputrace_analysis::recent::{self, Look, View};
use gputrace_schema::JobName;

use crate::{Background, Result, Shared, on_own_thread};

/// Times as long as the looks took, which leaves them a fifth of one core.
const REST: u32 = 4;
/// A look that took longer has mostly been giving way.
const LONGEST_REST: Duration = Duration::from_secs(60);
/// Small jobs are asked for together, or a thousand would take a thousand rounds.
const RANKS_AT_ONCE: usize = 256;
const JOBS_AT_ONCE: usize = 32;

/// An attempt as it was when the look was asked for.
pub struct Request {
    pub job: JobName,
    pub attempt: i32,
    pub ranks: usize,
    pub batches: u64,
    pub clock_ns: i64,
    pub is_over: bool,
}

pub type Answer = (Request, Result<Look>);

pub struct Pacer {
    requests: Sender<Vec<(Request, View)>>,
    answers: Receiver<(Vec<Answer>, Duration)>,
    /// `None` while it works.
    ready: Option<Instant>,
}

impl Pacer {
    pub fn start(shared: Arc<Shared>, background: Background) -> Result<Self> {
        let Background { store, runtime, give_way, turns } = background;
        let ((requests, asked), (answered, answers)) = (channel::<Vec<(Request, View)>>(), channel());
        on_own_thread("gputrace-pace", move || {
            give_way();
            for batch in asked {
                let _turn = runtime.block_on(turns.take());
                let began = Instant::now();
                let look = |(request, view)| {
                    (request, shared.run_on(&runtime, async { Ok(recent::pace(&store, &view).await?) }))
                };
                let looks = Vec::from_iter(batch.into_iter().map(look));
                shared.metrics.note_pace(began.elapsed());
                let _ = answered.send((looks, began.elapsed()));
            }
        })?;
        Ok(Self { requests, answers, ready: Some(Instant::now()) })
    }

    pub fn is_ready(&self) -> bool {
        self.ready.is_some_and(|ready| ready <= Instant::now())
    }

    /// Takes as many of these as make one round.
    pub fn ask(&mut self, mut wanted: impl Iterator<Item = (Request, View)>) {
        let (mut batch, mut ranks) = (Vec::new(), 0);
        while ranks < RANKS_AT_ONCE
            && batch.len() < JOBS_AT_ONCE
            && let Some((request, view)) = wanted.next()
        {
            ranks += request.ranks;
            batch.push((request, view));
        }
        if !batch.is_empty() && self.requests.send(batch).is_ok() {
            self.ready = None;
        }
    }

    pub fn answers(&mut self) -> Vec<Answer> {
        let Ok((answers, took)) = self.answers.try_recv() else { return Vec::new() };
        self.ready = Some(Instant::now() + LONGEST_REST.min(REST * took));
        answers
    }
}
