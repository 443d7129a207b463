//! Work that can wait, and takes much memory, goes one piece at a time.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};
use tokio::time::sleep;

const CALM: Duration = Duration::from_secs(2);
/// Times `CALM`. Under a flood that never ends, files must still be merged.
const MOST_WAITS: usize = 15;

/// Clones take turns with each other.
#[derive(Clone, Debug, Default)]
pub struct Turns {
    taken: Arc<Mutex<()>>,
    were_writers_behind: Arc<AtomicBool>,
}

impl Turns {
    pub fn note_writers_behind(&self) {
        self.were_writers_behind.store(true, Relaxed);
    }

    pub async fn take(&self) -> MutexGuard<'_, ()> {
        self.taken.lock().await
    }

    /// A low priority is not enough: it still takes a share of a busy core, and a backlog then lasts.
    pub(crate) async fn take_once_writers_keep_up(&self) -> MutexGuard<'_, ()> {
        for () in self.waits() {
            sleep(CALM).await;
        }
        self.take().await
    }

    fn waits(&self) -> impl Iterator<Item = ()> {
        std::iter::from_fn(|| self.were_writers_behind.swap(false, Relaxed).then_some(())).take(MOST_WAITS)
    }
}

#[tokio::test]
async fn a_turn_waits_for_another_and_for_writers_but_not_for_ever() {
    let turns = Turns::default();
    let waits = [0, 4, 99].map(|times| {
        let mut behind_for = 0..times;
        let mut note = || behind_for.next().map(|_| turns.clone().note_writers_behind());
        note();
        turns.waits().map(|()| note()).count()
    });
    assert_eq!(waits, [0, 4, MOST_WAITS]);
    let _taken = turns.take().await;
    assert!(futures_util::FutureExt::now_or_never(turns.clone().take()).is_none());
}
