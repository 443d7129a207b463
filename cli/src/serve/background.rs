//! The threads for compaction, retention and the looks at jobs' pace. Those can wait, and the agents' batches cannot.

use std::sync::LazyLock;

use gputrace_monitor::Background;
use gputrace_store::{Store, Turns};

/// Not a step down from its own, which a thread has from the one that started it.
static NICENESS: LazyLock<i32> = LazyLock::new(|| {
    // SAFETY: it takes no pointer.
    unsafe { libc::getpriority(libc::PRIO_PROCESS, std::process::id()) + 10 }
});

fn give_way() {
    // SAFETY: it takes no pointer. On Linux it changes only this thread.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, *NICENESS) };
}

pub async fn start(store: &str) -> anyhow::Result<Background> {
    let store = Store::create(store).await?;
    let runtime =
        crate::runtime_builder(1).thread_name("gputrace-upkeep").on_thread_start(give_way).build()?;
    Ok(Background {
        store,
        runtime: Box::leak(Box::new(runtime)).handle().clone(),
        give_way,
        turns: Turns::default(),
    })
}
