//! The server's memory, and each job's share of it. Pushing back is waiting here: the stream is not read, so the
//! agent's spool holds the rest.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use gputrace_schema::JobName;
use gputrace_store::Turns;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tonic::Status;

/// Permits count these, since a semaphore hands out at most 2^32 at once.
const UNIT: usize = 1024;

/// Those who wait get their turns in order.
#[derive(Clone)]
pub struct Pool {
    permits: Arc<Semaphore>,
    units: u32,
}

impl Pool {
    fn of(bytes: usize) -> Self {
        let units = u32::try_from(bytes / UNIT).unwrap_or(u32::MAX).max(1);
        Self { permits: Arc::new(Semaphore::new(units as usize)), units }
    }

    /// One that is larger than the pool takes all of it.
    fn units_for(&self, bytes: usize) -> u32 {
        u32::try_from(bytes.div_ceil(UNIT)).unwrap_or(u32::MAX).min(self.units)
    }

    fn lacks(&self, bytes: usize) -> bool {
        self.permits.available_permits() < self.units_for(bytes) as usize
    }

    pub async fn take(self, bytes: usize) -> Result<OwnedSemaphorePermit, Status> {
        let units = self.units_for(bytes);
        self.permits
            .acquire_many_owned(units)
            .await
            .map_err(|_| Status::unavailable("the aggregator is stopping"))
    }
}

/// A job queues for its own share first, so however many streams it has, another waits behind no more than that.
pub struct Share {
    decoded: Pool,
    pub arriving: Pool,
}

pub struct Reserved {
    pub bytes: usize,
    _permits: [OwnedSemaphorePermit; 2],
    _share: Arc<Share>,
}

pub struct Room {
    bytes: usize,
    /// Rows that wait for a commit.
    decoded: Pool,
    /// Large messages on their way in, from streams whose job is not yet known.
    pub arriving: Pool,
    pub is_short: Notify,
    turns: Turns,
    max_jobs: usize,
    shares: Mutex<HashMap<JobName, Weak<Share>>>,
}

impl Room {
    pub fn new(bytes: usize, max_jobs: usize, turns: Turns) -> Self {
        let (decoded, arriving) = (Pool::of(bytes), Pool::of(bytes / 4));
        Self { bytes, decoded, arriving, is_short: Notify::new(), turns, max_jobs, shares: Mutex::default() }
    }

    pub fn share_of(&self, job: &JobName) -> Result<Arc<Share>, Status> {
        let mut shares = self.shares.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(share) = shares.get(job).and_then(Weak::upgrade) {
            return Ok(share);
        }
        shares.retain(|_, share| share.strong_count() > 0);
        if shares.len() >= self.max_jobs {
            let most = self.max_jobs;
            return Err(Status::resource_exhausted(format!(
                "it has {most} jobs, and --max-jobs allows no more"
            )));
        }
        let share =
            Arc::new(Share { decoded: Pool::of(self.bytes / 2), arriving: Pool::of(self.bytes / 16) });
        shares.insert(job.clone(), Arc::downgrade(&share));
        Ok(share)
    }

    pub async fn reserve(&self, share: &Arc<Share>, bytes: usize) -> Result<Reserved, Status> {
        let take = async |pool: &Pool| {
            if pool.lacks(bytes) {
                self.is_short.notify_waiters();
                self.turns.note_writers_behind();
            }
            pool.clone().take(bytes).await
        };
        Ok(Reserved {
            bytes,
            _permits: [take(&share.decoded).await?, take(&self.decoded).await?],
            _share: share.clone(),
        })
    }

    pub fn used_bytes(&self) -> usize {
        (self.decoded.units as usize - self.decoded.permits.available_permits()) * UNIT
    }

    /// Ends when no rows wait.
    pub async fn emptied(&self) {
        let _ = self.decoded.clone().take(usize::MAX).await;
    }

    pub fn close(&self) {
        self.decoded.permits.close();
    }
}

#[tokio::test]
async fn a_job_that_floods_leaves_room_for_another() {
    let room = Room::new(64 * UNIT, 2, Turns::default());
    let share = |name: &str| room.share_of(&name.parse().unwrap());
    let (flood, other, mut held) = (share("flood").unwrap(), share("other").unwrap(), Vec::new());
    let at_once = async |share| {
        tokio::select! {
            biased;
            reserved = room.reserve(share, 8 * UNIT) => reserved.ok(),
            () = std::future::ready(()) => None,
        }
    };
    while let Some(reserved) = at_once(&flood).await {
        held.push(reserved);
    }
    assert!(held.len() == 4 && at_once(&other).await.is_some());
    assert!(share("third").is_err_and(|refusal| refusal.message().contains("--max-jobs")));
    drop(other);
    assert!(share("third").is_ok());
}
